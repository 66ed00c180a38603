"""Replaces a rotary position embedding with one kernel. The angles stay fp32, but `x` is not widened.

y = (x * cos + cat((-x[..., h:], x[..., :h]), -1) * sin).to(bfloat16)      ->      y = rotation(x, cos, sin, bfloat16)
"""

from __future__ import annotations

import itertools
from typing import Any

from torch.fx import GraphModule, Node

from ampfx.kernels.layers.rotation import ROTATION
from ampfx.passes._node_info import info, planned
from ampfx.passes._patterns import (
    arguments,
    before_widening,
    both_ways,
    changes_dtype_only,
    is_dense_float,
    may_use_kernel,
    name_of,
    with_narrowing,
)
from ampfx.passes._rewrite import begin_rewrite
from ampfx.rules._catalog import Kind, Op
from ampfx.rules._decide import Decision

_NAME = "fuse_rotary"
_OP = Op("rotary_embedding", Kind.PROMOTE)


def fuse_rotary(graph: GraphModule) -> None:
    for node in [
        node for node in graph.graph.nodes if name_of(node) == "add" and may_use_kernel(node, ROTATION, _NAME)
    ]:
        found = _match(node)
        if found is None:
            continue
        (x, cos, sin, parts), last = found, with_narrowing(node)
        # Another op may read the widened `x` too.
        casts = [part for part in parts if changes_dtype_only(part) and part.args[0] is x]
        rewrite = begin_rewrite(_NAME, {*parts, node, last}.difference(casts), shared=casts)
        if rewrite is not None:
            fused = rewrite.add(ROTATION, x, cos, sin, planned(last).dtype, remark="one kernel")
            info(fused).op, info(fused).decision = _OP, Decision(planned(last).dtype, "fp32 arithmetic inside")
            rewrite.commit(fused, saves_result=False)


def _match(node: Node) -> tuple[Node, Node, Node, list[Node]] | None:
    """`x`, the cosines, the sines, and the nodes between those and the sum."""
    for straight, crossed in both_ways(node, "add"):
        for (swapped, sin), (wide, cos) in itertools.product(both_ways(crossed, "mul"), both_ways(straight, "mul")):
            found = _swapped(swapped) if all(map(is_dense_float, (sin, wide, cos))) else None
            if found is not None and found[0] in (wide, before_widening(wide)):
                x, parts = found
                return x, cos, sin, [straight, crossed, *parts, *({wide} - {x})]
    return None


def _swapped(node: Any) -> tuple[Node, list[Node]] | None:
    """`x` and the nodes of `cat((-second_half, first_half), -1)`."""
    joined = before_widening(node) if is_dense_float(node) else None
    if joined is None or name_of(joined) != "cat":
        return None
    pieces, dim = arguments(joined, tensors=None, dim=0)
    if not isinstance(pieces, (tuple, list)) or len(pieces) != 2 or name_of(pieces[0]) != "neg":
        return None
    second, first = _half(pieces[0].args[0], 1), _half(pieces[1], 0)
    if dim not in (-1, planned(joined).ndim - 1) or first is None or second is None or first[0] is not second[0]:
        return None
    return first[0], [node, joined, pieces[0], *first[1], *second[1]]


def _half(node: Any, which: int) -> tuple[Node, list[Node]] | None:
    """The tensor of which a node is the first or the second half along the last dimension, and the nodes between."""
    if not isinstance(node, Node) or getattr(info(node).function, "__name__", "").strip("_") != "getitem":
        return None
    whole, index = arguments(node, input=None, index=None)
    parts = [node]
    if name_of(whole) == "chunk":
        parts.append(whole)
        whole, count, dim = arguments(whole, input=None, chunks=None, dim=0)
        fits = count == 2 and index == which and dim in (-1, planned(whole).ndim - 1)
    else:
        fits = isinstance(index, tuple) and len(index) == 2 and index[0] is Ellipsis and isinstance(index[1], slice)
    width = planned(whole).shape[-1] if fits and is_dense_float(whole) else None
    if not isinstance(width, int) or width % 2:
        return None
    if len(parts) == 1:
        cut = index[1]
        constant = all(end is None or isinstance(end, int) for end in (cut.start, cut.stop, cut.step))
        if not constant or cut.indices(width) != (which * width // 2, (which + 1) * width // 2, 1):
            return None
    return whole, parts
