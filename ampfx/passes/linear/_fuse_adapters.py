"""Makes an adapter of low rank, such as LoRA's, a part of the layer that it is added to.

    y = linear(x, w) + linear(linear(x, a), b) * 2.0      ->      y = linear(x, Layer(w, down=a, up=b, scale=2.0))

The scale and the sum go into the matmuls, and so do those of the input's gradient.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ampfx.passes._node_info import info, planned
from ampfx.passes._patterns import (
    before_cast_to_half,
    before_no_ops,
    both_ways,
    is_dense_float,
    is_number,
    path_from,
    shape_of,
)
from ampfx.passes._rewrite import Rewrite, begin_rewrite, erase_unread
from ampfx.passes.linear._node import Linear, add_linear, linear_of

_NAME = "fuse_adapters"
_HIGHEST_RANK = 256


def fuse_adapters(graph: GraphModule) -> None:
    for node in [node for node in graph.graph.nodes if info(node).op.name == "add" and not node.kwargs]:
        if len(node.args) != 2 or not all(map(is_dense_float, (node, *node.args))):
            continue
        policy, (one, other) = info(node).policy, node.args
        is_wanted = policy.activation_memory == 1 and (policy.eager or planned(node).is_cuda)  # Else Inductor's work.
        if is_wanted and one is not other and not _fuse(node, one, other):
            _fuse(node, other, one)


def _fuse(total: Node, first: Any, term: Any) -> bool:
    base, product = linear_of(before_no_ops(first)), before_no_ops(term)
    if base is None or base.layer.up is not None or base.layer.multiple > 1:
        return False
    parts, scale = [total, base.node, *path_from(base.node, first), *path_from(product, term)], 1.0
    for factor, number in both_ways(product, "mul"):
        if is_number(number) and math.isfinite(number):
            parts += product, *path_from(before_no_ops(factor), factor)
            product, scale = before_no_ops(factor), float(number)
    up = _small_layer(product)
    if up is None or not shape_of(up.node) == shape_of(base.node) == shape_of(total):
        return False
    outputs, rank = shape_of(up.node)[-1], shape_of(up.x)[-1]
    if rank > min(_HIGHEST_RANK, outputs // 2) or planned(up.node).dtype is not planned(base.node).dtype:
        return False
    down = _small_layer(before_no_ops(up.x))
    shares_input = down is not None and source_of_input(down) is source_of_input(base)
    if (
        down is not None
        and shares_input
        and _commit([*parts, *path_from(down.node, up.x), down.node], base, up, down, scale)
    ):
        return True
    return _commit(parts, base, up, None, scale)


def source_of_input(found: Linear) -> Node:
    """Layers on one input may each have a cast of it."""
    return before_no_ops(before_cast_to_half(before_no_ops(found.x)))


def _small_layer(node: Node) -> Linear | None:
    found = linear_of(node)
    is_fixed = found is not None and all(isinstance(size, int) for size in found.values.sides)
    return found if found is not None and is_fixed and found.is_plain and found.layer.bias is None else None


def _commit(parts: list[Node], base: Linear, up: Linear, down: Linear | None, scale: float) -> bool:
    rewrite = begin_rewrite(_NAME, [*parts, up.node])
    if rewrite is None:
        return False
    low = up.x if down is None else _weight_of(down, rewrite)
    fused = base.changed(down=low, up=_weight_of(up, rewrite), scale=scale, is_projected=down is None)
    casts = [] if down is None else path_from(source_of_input(down), down.x)
    is_done = rewrite.commit(add_linear(rewrite, fused, "its matmuls scale and add its adapter"), saves_result=False)
    erase_unread(casts)
    return is_done


def _weight_of(found: Linear, rewrite: Rewrite) -> Node:
    weight: Node = found.layer.weight
    return rewrite.add(torch.t, weight) if found.layer.is_transposed else weight
