"""On a CPU, runs large bf16 linear layers on our matrix product, where that is faster than torch's.

    linear(x, w, b)        ->      linear(x, w, b)
    addmm(b, x, m)         ->      matmul(x, m, b)

The same goes for `x @ m`, and for the projections inside `nn.MultiheadAttention`.
"""

from __future__ import annotations

import math

from torch.fx import GraphModule, Node

from ampfx.kernels.layers._linear import linear, matmul, pays, with_our_projections
from ampfx.passes._notes import planned
from ampfx.passes._patterns import (
    arguments,
    call_instead,
    is_contiguous,
    is_dense_float,
    mark,
    may_use_our_product,
    name_of,
    operands,
    shape_of,
)

_NAME = "fast_linear"


def fast_linear(graph: GraphModule) -> None:
    for node in graph.graph.nodes:
        name = name_of(node)
        if name == "multi_head_attention_forward" and may_use_our_product(node, _NAME):
            *rows, width = planned(node)[0].shape
            if pays(math.prod(rows), width, width):
                node.target = with_our_projections(node.target)  # type: ignore[arg-type]
                mark(node, _NAME, "ampfx's CPU matmul")
        elif (factors := _factors(node, name)) is not None and may_use_our_product(node, _NAME):
            x, matrix, bias = factors
            if not (is_dense_float(x) and is_dense_float(matrix) and planned(matrix).ndim == 2 and is_contiguous(node)):
                continue
            is_row = bias is None or (is_dense_float(bias) and shape_of(bias) == shape_of(node)[-1:])
            if is_row and pays(math.prod(planned(x).shape[:-1]), *planned(matrix).shape):
                call_instead(node, linear if name == "linear" else matmul, factors)
                mark(node, _NAME, "ampfx's CPU matmul")


def _factors(node: Node, name: str) -> tuple[Node, Node, Node | None] | None:
    if name == "linear" and "out" not in node.kwargs:
        x, weight, bias = arguments(node, input=None, weight=None, bias=None)
        return x, weight, bias
    if name == "addmm" and len(node.args) == 3 and not node.kwargs:
        return node.args[1], node.args[2], node.args[0]  # type: ignore[return-value]
    pair = operands(node, name) if name in ("matmul", "mm") and not node.kwargs else None
    return None if pair is None else (*pair, None)
