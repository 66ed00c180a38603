"""On a GPU, has ampfx choose the kernel of each half attention, since torch's first choice is wrong for some calls.

    scaled_dot_product_attention(q, k, v, ...)      ->      gpu_attention(q, k, v, ...)

The choice is made when the graph runs, or when a compiler traces it, and so within any `sdpa_kernel` block.
"""

from __future__ import annotations

from torch.fx import GraphModule

from ampfx._dtypes import HALF
from ampfx.passes._node_info import info, planned
from ampfx.passes._patterns import arguments
from ampfx.rules._substitutes import ON_GPU


def choose_attention_kernels(graph: GraphModule) -> None:
    for node in graph.graph.nodes:
        own = info(node)
        is_half_attention = node.op == "call_function" and node.target in ON_GPU and own.decision.dtype in HALF
        if is_half_attention and planned(arguments(node, query=None)[0]).is_cuda:
            node.target = ON_GPU[node.target]
