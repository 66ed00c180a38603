"""Moves the cast of a large fp32 weight into its linear layer.

    y = linear(x16, w.to(bfloat16), b.to(bfloat16))      ->      y = linear(x16, Layer(w, b))

Its matmul then writes the weight's gradient in fp32, with no pass to widen it.
"""

from __future__ import annotations

from torch.fx import GraphModule

from ampfx.passes._node_info import info
from ampfx.passes.linear._node import linear_of, set_fields
from ampfx.rules._substitutes import FUSE_WEIGHT_CASTS, casts_its_weight


def fuse_weight_casts(graph: GraphModule) -> None:
    for node in list(graph.graph.nodes):
        policy = info(node).policy
        found = linear_of(node) if policy.activation_memory == 1 else None  # Its checkpoints drop the cast too.
        if found is not None and found.precision.fp8 is None and casts_its_weight(policy, found.values):
            set_fields(found, FUSE_WEIGHT_CASTS, "it writes its weight's gradient in fp32")
