"""On a CPU, runs a half GELU or SiLU, with the product that it gates, as one kernel.

silu(gate) * up      ->      activation(gate, up, "silu")
"""

from __future__ import annotations

from torch.fx import GraphModule

from ampfx._dtypes import HALF
from ampfx.kernels.layers.activation import GELU, GELU_TANH, SILU, activation
from ampfx.kernels.runtime._fused_op import SMALLEST
from ampfx.passes._node_info import info, planned
from ampfx.passes._patterns import (
    arguments,
    both_ways,
    call_instead,
    is_contiguous,
    is_dense_float,
    mark,
    may_fuse,
    may_use_cpu_kernel,
    name_of,
    replace,
    shape_of,
    sole_user,
)

_NAME = "fast_activations"


def fast_activations(graph: GraphModule) -> None:
    for node in [node for node in graph.graph.nodes if name_of(node) in ("gelu", "silu")]:
        # torch's own kernels are not far behind, so it takes more elements to pay for the launch.
        if not may_use_cpu_kernel(node, _NAME, least=4 * SMALLEST) or planned(node).dtype not in HALF:
            continue
        x, approximate = arguments(node, input=None, approximate="none")
        name = SILU if name_of(node) == "silu" else GELU if approximate == "none" else GELU_TANH
        product = sole_user(node)
        other = next(
            (b for a, b in both_ways(product, "mul") if a is node and b is not node and is_dense_float(b)), None
        )
        if other is None or shape_of(other) != shape_of(node) or planned(other).dtype is not planned(node).dtype:
            product = None
        if (
            product is not None
            and is_contiguous(node)
            and is_contiguous(product)
            and may_fuse([node, product], product, _NAME)
        ):
            product.prepend(node)
            call_instead(node, activation, (x, other, name))
            mark(node, _NAME, "one CPU kernel with the product that it gates")
            info(node).value = planned(product)
            replace(product, node)
        else:
            call_instead(node, activation, (x, None, name))
            mark(node, _NAME, "one CPU kernel")
