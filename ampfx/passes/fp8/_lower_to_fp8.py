"""Has large products with a weight multiply in FP8, and notes for each other half product why it does not.

q = linear(x16, wq.to(bfloat16))             casts = cast_input(x16)
k = x16 @ wk.to(bfloat16)           ->       q = fp8_linear(x16, wq, None, casts=casts)
                                             k = fp8_linear(x16, wk.t(), None, casts=casts)
"""

from __future__ import annotations

import operator
import re
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from ampfx._dtypes import FP32, HALF
from ampfx._hardware import has_fp8
from ampfx.kernels.layers.fp8 import cast_input, fp8_linear
from ampfx.kernels.layers.fp8._casts import ALIGNMENT, Recipe
from ampfx.passes._aliases import is_barrier
from ampfx.passes._node_info import all_graphs, info, is_added_cast, planned, traced
from ampfx.passes._patterns import add_before, arguments, is_dense_float, name_of, operands, shape_of
from ampfx.passes._rewrite import begin_rewrite, fake_call
from ampfx.passes.fp8._roles import Roles
from ampfx.rules._catalog import Kind
from ampfx.rules._marks import Feed

ENDS_MODEL = "ampfx_ends_model"
"""A key of a graph's `meta`: what it returns is the model's output."""
NARROWEST = 1024
"""Of a weight's two sides. In torchao's timings on an H100, FP8 tied with bf16 at 512, and gained from here on."""
_NAME = "lower_to_fp8"
_EINSUM = re.compile(r"(\.\.\.\w*|\w+)(\w),(?:\2(\w)|(\w)\2)->\1(\w)")


class _Layer(NamedTuple):
    """A product as `F.linear` would take it."""

    x: Node
    weight: Node
    bias: Node | None
    is_transposed: bool


def lower_to_fp8(graph: GraphModule) -> None:
    nodes = [node for part in all_graphs(graph) for node in part.graph.nodes]
    products = [node for node in nodes if info(node).policy.fp8 and _is_half_product(node)]
    if not products:
        return
    roles = Roles(nodes, ends_model=graph.meta.get(ENDS_MODEL, False))
    # All are judged before any is rewritten.
    for node, why_not in [(node, _why_not(node, roles)) for node in products]:
        if why_not is None and not _rewrite(node):
            why_not = "the model writes to one of its operands"
        if why_not is not None:
            info(node).aside = "; ".join(filter(None, (info(node).aside, f"not FP8: {why_not}")))
    for part in all_graphs(graph):
        _share_casts(part)


def _is_half_product(node: Node) -> bool:
    return info(node).op.kind is Kind.ALLOW and info(node).decision.dtype in HALF


def _layer_of(node: Node) -> _Layer | None:
    name = name_of(node)
    found: Any = None
    if name == "linear":
        found = *arguments(node, input=None, weight=None, bias=None), False
    elif name == "addmm" and len(node.args) == 3 and not node.kwargs:
        found = *node.args[1:], node.args[0], True
    elif name in ("matmul", "mm") and (pair := operands(node, name)) is not None:
        found = *pair, None, True
    elif name == "einsum" and len(node.args) == 3 and isinstance(node.args[0], str):
        match = _EINSUM.fullmatch(node.args[0].replace(" ", ""))
        if match and match[5] in (match[3], match[4]):
            letters = match[1].removeprefix("...") + match[2] + match[5]
            found = (*node.args[1:], None, match[3] is not None) if len(set(letters)) == len(letters) else None
    return None if found is None else _Layer(*found)


def _why_not(node: Node, roles: Roles) -> str | None:
    layer = _layer_of(node)
    if "attention" in info(node).op.name:
        return "it is attention"
    if layer is None:
        return "it is no linear layer"
    if not all(map(is_dense_float, (layer.x, layer.weight))):
        return "an operand is sparse, nested or of a subclass"
    sizes, feeds = planned(layer.weight).shape, [info(_before_cast(each)).feed for each in (layer.x, layer.weight)]
    if feeds[1] is not Feed.WEIGHTS or len(sizes) != 2:
        return "its second factor is no matrix of weights"
    if feeds[0] is Feed.WEIGHTS:
        return "both its factors are weights"
    if not all(isinstance(size, int) for size in sizes):
        return "its weight's size varies"
    if (role := roles.why_not(node, layer.x)) is not None:
        return role
    if min(sizes) < NARROWEST:
        return f"it is too small to gain, with a side under {NARROWEST:,}"
    if any(size % ALIGNMENT for size in sizes):
        return f"its sides are not multiples of {ALIGNMENT}"
    if shape_of(layer.x)[-1] != sizes[not layer.is_transposed] or not all(shape_of(layer.x)):
        return "its input is empty or broadcast"
    return None


def _rewrite(node: Node) -> bool:
    layer, rewrite = _layer_of(node), begin_rewrite(_NAME, [node])
    if layer is None or rewrite is None:
        return False
    weight = _before_cast(layer.weight)
    weight = rewrite.add(torch.t, weight) if layer.is_transposed else weight
    is_row = layer.bias is None or shape_of(layer.bias) == shape_of(node)[-1:]
    recipe = Recipe(info(node).policy.fp8 == "rowwise", not has_fp8(planned(node).device))
    operands = layer.x, weight, layer.bias if is_row else None
    fused = rewrite.add(fp8_linear, *operands, *recipe, like=node, fake=lambda *args: planned(node))
    info(fused).fp8 = recipe
    result = fused if is_row else rewrite.add(torch.add, fused, layer.bias)
    return rewrite.commit(result, saves_result=False)


def _before_cast(node: Node) -> Node:
    """An fp32 weight is rounded once, and gets its gradient in fp32."""
    return node.all_input_nodes[0] if is_added_cast(node) and planned(node.args[0]).dtype is FP32 else node


def _share_casts(graph: GraphModule) -> None:
    groups: dict[tuple[Node, int], list[Node]] = {}
    barriers = 0
    for node in graph.graph.nodes:
        barriers += is_barrier(node)
        if info(node).fp8 is not None:
            groups.setdefault((_before_cast(node.all_input_nodes[0]), barriers), []).append(node)
    for first, *others in (group for group in groups.values() if len(group) > 1):
        args: Any = first.args[0], *first.args[3:]
        trains = any(traced(each).requires_grad and planned(each.args[1]).requires_grad for each in (first, *others))
        values = fake_call(cast_input, args, {"both_ways": trains})
        call = add_before(first, cast_input, args, values, both_ways=trains)
        # Only tensors can pass from one of DDP's parts of a graph to the next.
        casts = tuple(add_before(first, operator.getitem, (call, at), value) for at, value in enumerate(values))
        for each in (first, *others):
            each.update_kwarg("casts", casts)
