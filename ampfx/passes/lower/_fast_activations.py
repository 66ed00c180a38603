"""Runs a half GELU or SiLU, with the product that it gates, as one kernel.

silu(gate) * up      ->      activation(gate, up, "silu")
"""

from __future__ import annotations

from torch.fx import GraphModule, Node

from ampfx._dtypes import HALF
from ampfx.kernels.layers.activation import ACTIVATION, GELU, GELU_TANH, SILU
from ampfx.passes._node_info import planned
from ampfx.passes._patterns import (
    arguments,
    both_ways,
    is_dense_float,
    may_use_kernel,
    name_of,
    sole_user,
)
from ampfx.passes._rewrite import begin_rewrite

_NAME = "fast_activations"


def fast_activations(graph: GraphModule) -> None:
    for node in [node for node in graph.graph.nodes if name_of(node) in ("gelu", "silu")]:
        if not may_use_kernel(node, ACTIVATION, _NAME) or planned(node).dtype not in HALF:
            continue
        x, approximate = arguments(node, input=None, approximate="none")
        name = SILU if name_of(node) == "silu" else {"none": GELU, "tanh": GELU_TANH}[approximate]
        product = sole_user(node)
        gated = next(
            (b for a, b in both_ways(product, "mul") if a is node and b is not node and is_dense_float(b)), None
        )
        if product is None or gated is None or not _fuse([node, product], x, gated, name):
            _fuse([node], x, None, name)


def _fuse(parts: list[Node], x: Node, gated: Node | None, name: str) -> bool:
    rewrite = begin_rewrite(_NAME, parts)
    if rewrite is None:
        return False
    remark = "one CPU kernel" if gated is None else "one CPU kernel with the product that it gates"
    return rewrite.commit(rewrite.add(ACTIVATION, x, gated, name, like=parts[0], remark=remark), saves_result=False)
