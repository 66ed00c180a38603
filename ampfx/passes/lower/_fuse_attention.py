"""Replaces attention that is written out by hand with the fused op, which never holds all the scores.

    s = (q @ k.mT * scale).masked_fill(hidden, -inf)
    y = dropout(softmax(s, -1), p) @ v      ->      y = scaled_dot_product_attention(q, k, v, ~hidden, p, scale=scale)

Both products must have been planned in half. The same model code may run once here and once in the scope, as under a
reentrant checkpoint, and must draw the same mask. So dropout is fused only on a CPU, where our kernel sees to that.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node

from ampfx._dtypes import FP32, HALF
from ampfx._torch.tensors import size_hint
from ampfx.kernels.layers.attention import attention, differentiable_attention
from ampfx.kernels.layers.attention._gpu import half_bias, has_fused_kernel, queries_for_bias
from ampfx.kernels.layers.attention._masks import HIDES
from ampfx.kernels.runtime._fused_op import has_kernels
from ampfx.passes._node_info import info, is_written, planned
from ampfx.passes._patterns import (
    add_before,
    arguments,
    both_ways,
    cast_before,
    changes_dtype_only,
    is_contiguous,
    is_dense_float,
    is_number,
    mark,
    may_fuse,
    name_of,
    operands,
    replace,
    shape_of,
    sole_user,
)
from ampfx.rules._catalog import op_of

_STILL_HIDES = -100  # A fill no longer hides a key if a later factor shrinks it to more than this.


@dataclasses.dataclass
class _Scores:
    """`q @ k.mT`, and the steps from it to softmax: ("mul", number), ("add", bias), ("fill", mask, hides, number)."""

    q: Node
    k: Node
    k_is_transposed: bool
    parts: list[Node]
    steps: list[tuple[Any, ...]] = dataclasses.field(default_factory=list)


def fuse_attention(graph: GraphModule) -> None:
    for softmax in [node for node in graph.graph.nodes if name_of(node) == "softmax"]:
        source, dim = arguments(softmax, input=None, dim=None)
        if (
            not is_dense_float(softmax)
            or planned(softmax).ndim not in (3, 4)
            or dim not in (-1, planned(softmax).ndim - 1)
        ):
            continue
        scores, after = _scores(source), _weights(softmax)
        if scores is None or after is None:
            continue
        (p, v, later), last = after, after[2][-1]
        parts = [*scores.parts, softmax, *later]
        if _fits(scores, softmax, v, last, p) and may_fuse(parts, last, "fuse_attention"):
            replace(last, _fused(scores, v, last, p), parts)


def _product(node: Any) -> tuple[Node, Node, bool] | None:
    """A half `a @ b`, or `a @ b.mT` as an einsum, with which of the two it is."""
    if name_of(node) not in ("matmul", "bmm", "einsum") or info(node).decision.dtype not in HALF or node.kwargs:
        return None
    if name_of(node) != "einsum":
        pair = operands(node, name_of(node))
        return None if pair is None else (*pair, False)
    equation, *tensors = node.args
    inputs, _, out = str(equation).replace(" ", "").partition("->")
    a, _, b = inputs.partition(",")
    letters = (out + a[-1:]).replace(".", "")
    if (
        len(tensors) != 2
        or len(out) < 3
        or len(set(letters)) < len(letters)
        or a[:-1] != out[:-1]
        or b[:-2] != out[:-2]
    ):
        return None
    return (tensors[0], tensors[1], b[-1] == a[-1]) if {*b[-2:]} == {a[-1], out[-1]} else None


def _constant(value: Any) -> float | None:
    while changes_dtype_only(value):
        value = value.args[0]
    if name_of(value) in ("tensor", "scalar_tensor", "full") and not planned(value).ndim and not is_written(value):
        value = value.args[-1] if value.args else None
    return value if is_number(value) else None


def _ways_back(node: Node) -> list[tuple[Any, tuple[Any, ...] | None]]:
    """Each way to read a node as one step from earlier scores."""
    if changes_dtype_only(node):
        return [(node.args[0], None)]
    if name_of(node) in ("masked_fill", "where") and len(node.args) == 3:
        is_function = info(node).function is torch.where
        scores, mask, value = (node.args[1], node.args[0], node.args[2]) if is_function else node.args
        fill, hides = _constant(value), name_of(node) == "masked_fill"
        return [(scores, ("fill", mask, hides, fill))] if fill is not None and fill <= HIDES else []
    ways: list[tuple[Any, tuple[Any, ...] | None]] = []
    ways += [(a, ("mul", b)) for a, b in both_ways(node, "mul") if is_number(b) and b > 0]
    ways += [(a, ("mul", 1 / b)) for a, b in filter(None, [operands(node, "div")]) if is_number(b) and b > 0]
    return ways + [(a, ("add", b)) for a, b in both_ways(node, "add") if is_dense_float(b)]


def _scores(node: Any, reach: int = 10) -> _Scores | None:
    if not (isinstance(node, Node) and reach and len(node.users) == 1):
        return None
    product = _product(node)
    if product is not None:
        return _Scores(product[0], product[1], not product[2], [node])
    for earlier, step in _ways_back(node):
        found = _scores(earlier, reach - 1)
        if found is not None:
            found.parts.append(node)
            found.steps += [] if step is None else [step]
            return found
    return None


def _weights(softmax: Node) -> tuple[float, Node, list[Node]] | None:
    """The dropout's rate, the values, and the nodes after softmax up to the second product."""
    p, parts = 0.0, [softmax]
    while (user := sole_user(parts[-1])) is not None and user.args:
        product = _product(user)
        if product is not None:
            fits = product[0] is parts[-1] and product[1] is not parts[-1] and not product[2]
            return (p, product[1], [*parts[1:], user]) if fits else None
        if info(user).function is F.dropout and name_of(user) and not p:
            _, rate, training = arguments(user, input=None, p=0.5, training=True)
            if not is_number(rate) or not 0 <= rate < 1:
                return None
            p = float(rate) if training else 0.0
        elif not changes_dtype_only(user) or user.args[0] is not parts[-1]:
            return None
        parts.append(user)
    return None


def _fills_hide(scores: _Scores) -> bool:
    return all(
        step[3] * math.prod(later[1] for later in scores.steps[at:] if later[0] == "mul") <= _STILL_HIDES
        for at, step in enumerate(scores.steps)
        if step[0] == "fill"
    )


def _fits(scores: _Scores, softmax: Node, v: Node, last: Node, p: float) -> bool:
    tensors, policy, device = (scores.q, scores.k, v), info(last).policy, planned(last).device
    if not all(is_dense_float(each) and shape_of(each)[:-2] == shape_of(softmax)[:-2] for each in tensors):
        return False
    if (
        shape_of(scores.parts[0]) != shape_of(softmax)
        or not is_contiguous(last)
        or any(map(is_written, (*tensors, last)))
    ):
        return False
    masks = [step for step in scores.steps if step[0] != "mul"]
    if any(planned(step[1]).device != device for step in masks):
        return False
    if len(masks) > 1 and any(step[0] == "fill" and step[3] > -math.inf for step in masks):
        return False  # Which keys a fully masked row attends to would depend on the numbers.
    if not _fills_hide(scores):
        return False
    if device.type == "cpu":
        rewrites = ("fast_attention", "fast_dropout") if p else ("fast_attention",)
        return policy.eager and has_kernels("cpu") and all(map(policy.allows, rewrites))
    if device.type != "cuda" or p:
        return False
    if masks and all(shape_of(step[1])[-1:] != shape_of(softmax)[-1:] for step in masks):
        return False  # The kernels take no mask that is one number for all keys.
    # On its math path torch would hold the scores in fp32, which is twice what the model did.
    q, k, values = planned(tensors)
    operands = q, k.mT if scores.k_is_transposed else k, values
    return has_fused_kernel(*(each.new_empty(each.shape if each.ndim == 4 else (1, *each.shape)) for each in operands))


def _call(last: Node, function: Any, *args: Any) -> Node:
    """A new node with its fake value, from which its shape and strides can be read."""
    with torch.enable_grad(), planned(last).fake_mode:
        return add_before(last, function, args, function(*planned(args)))


def _with_dense_rows(last: Node, tensor: Node) -> Node:
    """A GPU's fused kernels take only tensors whose last dimension is innermost, the mask included."""
    if planned(tensor).is_cpu or size_hint(planned(tensor).stride(-1)) == 1:
        return tensor
    return _call(last, torch.Tensor.contiguous, tensor)


def _call_sees_to_blind_rows(scores: _Scores, last: Node) -> bool:
    """Whether that is left until the graph runs, when there is nothing to do if the mask has turned out causal."""
    is_finite = any(step[0] == "add" or (step[0] == "fill" and step[3] > -math.inf) for step in scores.steps)
    return is_finite and info(last).policy.eager and planned(last).is_cuda


def _mask(scores: _Scores, last: Node) -> tuple[Node, Node | None, float]:
    """The queries, the mask and the scale that give the same weights."""
    q, mask, scale, is_bias = scores.q, None, 1.0, False
    call = functools.partial(_call, last)
    for kind, operand, *fill in scores.steps:
        if kind == "mul":
            scale, mask = scale * operand, call(torch.mul, mask, operand) if is_bias else mask
        elif kind == "add":
            bias = cast_before(last, operand, FP32)
            if mask is not None:
                bias = call(torch.add, mask, bias) if is_bias else call(torch.where, mask, bias, -math.inf)
            mask, is_bias = bias, True
        else:
            seen = call(torch.logical_not, operand) if fill[0] else operand
            # A row that is all filled gives each key the same weight, and no score a gradient.
            if fill[1] > -math.inf and not _call_sees_to_blind_rows(scores, last):
                blind = call(torch.logical_not, call(torch.any, seen, -1, True))
                q, seen = call(torch.Tensor.masked_fill, q, blind, 0), call(torch.logical_or, seen, blind)
            if mask is not None:
                seen = call(torch.where, seen, mask, -math.inf) if is_bias else call(torch.logical_and, mask, seen)
            mask = seen
    if is_bias and not planned(last).is_cpu and not _call_sees_to_blind_rows(scores, last):
        q, mask = call(queries_for_bias, q, mask), call(half_bias, mask, planned(last).dtype)
    return q, None if mask is None else call(torch.atleast_2d, mask), scale


def _fused(scores: _Scores, v: Node, last: Node, p: float) -> Node:
    q, mask, scale = _mask(scores, last)
    k = _call(last, torch.Tensor.transpose, scores.k, -1, -2) if scores.k_is_transposed else scores.k
    value, lacks_heads = planned(last), planned(last).ndim == 3
    tensors = [_call(last, torch.Tensor.unsqueeze, each, 0) if lacks_heads else each for each in (q, k, v)]
    tensors, mask = [_with_dense_rows(last, each) for each in tensors], mask and _with_dense_rows(last, mask)
    function = (
        attention if p else differentiable_attention if info(last).policy.eager else F.scaled_dot_product_attention
    )
    options = {"is_by_hand": True} if _call_sees_to_blind_rows(scores, last) else {}
    result = add_before(last, function, (*tensors, mask, *([p] if p else [])), value, scale=scale, **options)
    info(result).op, info(result).decision = op_of(F.scaled_dot_product_attention), info(last).decision
    mark(result, "fuse_attention", "it was written out by hand")
    result = add_before(last, torch.Tensor.squeeze, (result, 0), value) if lacks_heads else result
    # The product was contiguous, which only a view needs.
    user = sole_user(last)
    is_laid_out_again = name_of(user) in ("transpose", "permute") and name_of(sole_user(user)) in (
        "contiguous",
        "reshape",
    )
    return result if is_laid_out_again else add_before(last, torch.Tensor.contiguous, (result,), value)
