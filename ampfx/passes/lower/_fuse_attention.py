"""Replaces attention that is written out by hand with the fused op, which never holds all the scores.

    s = (q @ k.mT * scale).masked_fill(hidden, -inf)
    y = dropout(softmax(s, -1), p) @ v      ->      y = attention_by_hand(q, k, v, ~hidden, p, scale=scale)

Both products must have been planned in half. The same model code may run once here and once in the scope, as under a
reentrant checkpoint, and must draw the same mask. So dropout is fused only on a CPU, where our kernel sees to that.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node

from ampfx._dtypes import FP32, HALF
from ampfx.kernels.layers.attention import ATTENTION
from ampfx.kernels.layers.attention._by_hand import attention_by_hand
from ampfx.kernels.layers.attention._choice import has_fused_kernel
from ampfx.kernels.layers.attention._masks import HIDES
from ampfx.passes._aliases import is_written
from ampfx.passes._node_info import info, planned
from ampfx.passes._patterns import (
    arguments,
    both_ways,
    changes_dtype_only,
    is_contiguous,
    is_dense_float,
    is_number,
    name_of,
    operands,
    shape_of,
    sole_user,
)
from ampfx.passes._rewrite import Rewrite, begin_rewrite
from ampfx.rules._catalog import Kind, op_of

_NAME = "fuse_attention"
_STILL_HIDES = -100  # A fill no longer hides a key if a later factor shrinks it to more than this.


class _Scale(NamedTuple):
    """A product of the scores with a positive number."""

    factor: float


class _Bias(NamedTuple):
    """A sum of the scores with a tensor."""

    tensor: Node


class _Fill(NamedTuple):
    """A `masked_fill` or a `where` that puts a very negative number in the place of some scores."""

    mask: Node
    hides_where_true: bool
    value: float


_Step = _Scale | _Bias | _Fill


@dataclasses.dataclass
class _Scores:
    """`q @ k.mT`, and the steps from it to softmax."""

    q: Node
    k: Node
    k_is_transposed: bool
    parts: list[Node]
    steps: list[_Step] = dataclasses.field(default_factory=list)

    @property
    def has_finite_fill(self) -> bool:
        return any(isinstance(step, _Fill) and step.value > -math.inf for step in self.steps)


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
        p, v, later = after
        rewrite = (
            begin_rewrite(_NAME, [*scores.parts, softmax, *later]) if _fits(scores, softmax, v, later[-1], p) else None
        )
        if rewrite is not None:
            _fuse(rewrite, scores, v, p)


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


def _ways_back(node: Node) -> list[tuple[Any, _Step | None]]:
    """Each way to read a node as one step from earlier scores."""
    if changes_dtype_only(node):
        return [(node.args[0], None)]
    if name_of(node) in ("masked_fill", "where") and len(node.args) == 3:
        is_function = info(node).function is torch.where
        mask: Any
        scores, mask, value = (node.args[1], node.args[0], node.args[2]) if is_function else node.args
        fill, hides = _constant(value), name_of(node) == "masked_fill"
        return [(scores, _Fill(mask, hides, fill))] if fill is not None and fill <= HIDES else []
    ways: list[tuple[Any, _Step | None]] = []
    ways += [(a, _Scale(b)) for a, b in both_ways(node, "mul") if is_number(b) and b > 0]
    ways += [(a, _Scale(1 / b)) for a, b in filter(None, [operands(node, "div")]) if is_number(b) and b > 0]
    return ways + [(a, _Bias(b)) for a, b in both_ways(node, "add") if is_dense_float(b)]


def _scores(node: Any, reach: int = 10) -> _Scores | None:
    if not (isinstance(node, Node) and reach and len(node.users) == 1):
        return None
    product = _product(node)
    if product is not None:
        q, k, einsum_transposes = product
        return _Scores(q, k, not einsum_transposes, [node])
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
            left, right, is_transposed = product
            fits = left is parts[-1] and right is not parts[-1] and not is_transposed
            return (p, right, [*parts[1:], user]) if fits else None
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
        step.value * math.prod(later.factor for later in scores.steps[at:] if isinstance(later, _Scale)) <= _STILL_HIDES
        for at, step in enumerate(scores.steps)
        if isinstance(step, _Fill)
    )


def _fits(scores: _Scores, softmax: Node, v: Node, last: Node, p: float) -> bool:
    tensors, policy, device = (scores.q, scores.k, v), info(last).policy, planned(last).device
    if not all(is_dense_float(each) and shape_of(each)[:-2] == shape_of(softmax)[:-2] for each in tensors):
        return False
    if shape_of(scores.parts[0]) != shape_of(softmax) or not is_contiguous(last):  # A mask may widen the scores.
        return False
    key_width = shape_of(scores.k)[-2 if scores.k_is_transposed else -1]
    if (shape_of(scores.q)[-1], shape_of(v)[-2]) != (key_width, shape_of(softmax)[-1]):  # An einsum broadcasts.
        return False
    masks = [
        step.tensor if isinstance(step, _Bias) else step.mask for step in scores.steps if not isinstance(step, _Scale)
    ]
    if any(planned(mask).device != device for mask in masks):
        return False
    if len(masks) > 1 and scores.has_finite_fill:
        return False  # Which keys a fully masked row attends to would depend on the numbers.
    if not _fills_hide(scores):
        return False
    if device.type == "cpu":
        rewrites = ("fast_attention", "fast_dropout") if p else ("fast_attention",)
        return ATTENTION.has_kernels(device) and all(map(policy.allows, rewrites))
    # A GPU's fused backward adds with atomics, where the model's own ops gave the same bits each time.
    if device.type != "cuda" or p or torch.are_deterministic_algorithms_enabled():
        return False
    if masks and all(shape_of(mask)[-1:] != shape_of(softmax)[-1:] for mask in masks):
        return False  # The kernels take no mask that is one number for all keys.
    # On its math path torch would hold the scores in fp32, which is twice what the model did.
    q, k, values = planned(tensors)
    operands = q, k.mT if scores.k_is_transposed else k, values
    return has_fused_kernel(*(each.new_empty(each.shape if each.ndim == 4 else (1, *each.shape)) for each in operands))


def _mask(rewrite: Rewrite, scores: _Scores) -> tuple[Node | None, float]:
    """The mask and the scale that give the same weights."""
    mask, scale, is_bias, call = None, 1.0, False, rewrite.add
    for step in scores.steps:
        if isinstance(step, _Scale):
            scale, mask = scale * step.factor, call(torch.mul, mask, step.factor) if is_bias else mask
        elif isinstance(step, _Bias):
            bias = rewrite.cast(step.tensor, FP32)
            if mask is not None:
                bias = call(torch.add, mask, bias) if is_bias else call(torch.where, mask, bias, -math.inf)
            mask, is_bias = bias, True
        else:
            seen = call(torch.logical_not, step.mask) if step.hides_where_true else step.mask
            if mask is not None:
                seen = call(torch.where, seen, mask, -math.inf) if is_bias else call(torch.logical_and, mask, seen)
            mask = seen
    return None if mask is None else call(torch.atleast_2d, mask), scale


def _is_learned(bias: Node) -> bool:
    """Whether a bias holds nothing but numbers of a weight that trains, as a table of relative positions does."""
    op = info(bias).op
    if is_written(bias):
        return False
    if op.kind is Kind.LOOKUP or op.keeps_numbers or changes_dtype_only(bias):
        return all(map(_is_learned, filter(is_dense_float, bias.all_input_nodes)))
    return isinstance(info(bias).value, torch.nn.Parameter) and info(bias).value.requires_grad


def _without_unused_keys(rewrite: Rewrite, scores: _Scores, k: Node) -> Node:
    """A fill hides even a NaN, as in the unused end of a cache, but the fused op adds its mask.

    A square mask is left out: it is causal, so that each key is used, and a pass over it would cost most.
    """
    for step in scores.steps:
        shape = (1, 1, *shape_of(step.mask))[-2:] if isinstance(step, _Fill) else (1, 1)
        if isinstance(step, _Fill) and shape[0] != shape[1] > 1:
            hidden = step.mask if step.hides_where_true else rewrite.add(torch.logical_not, step.mask)
            unused = rewrite.add(torch.all, rewrite.add(torch.atleast_2d, hidden), -2)
            k = rewrite.add(torch.Tensor.masked_fill, k, rewrite.add(torch.unsqueeze, unused, -1), 0)
    return k


def _fuse(rewrite: Rewrite, scores: _Scores, v: Node, p: float) -> None:
    last, q, (mask, scale) = rewrite.last, scores.q, _mask(rewrite, scores)
    k = rewrite.add(torch.Tensor.transpose, scores.k, -1, -2) if scores.k_is_transposed else scores.k
    k = _without_unused_keys(rewrite, scores, k)
    lacks_heads = planned(last).ndim == 3
    tensors = [rewrite.add(torch.Tensor.unsqueeze, each, 0) if lacks_heads else each for each in (q, k, v)]
    result = rewrite.add(
        attention_by_hand,
        *tensors,
        mask,
        p,
        scale=scale,
        remark="it was written out by hand",
        fake=lambda q, k, v, *others, **options: q.new_empty((*q.shape[:-1], v.shape[-1])),
        is_filled=scores.has_finite_fill,
        is_learned=all(_is_learned(step.tensor) for step in scores.steps if isinstance(step, _Bias)),
    )
    info(result).op, info(result).decision = op_of(F.scaled_dot_product_attention), info(last).decision
    if lacks_heads:
        result = rewrite.add(torch.Tensor.squeeze, result, 0)
    # The product was contiguous, and the fused op may not be. Only a view would notice.
    user = sole_user(last)
    if not (name_of(user) in ("transpose", "permute") and name_of(sole_user(user)) in ("contiguous", "reshape")):
        result = rewrite.add(torch.Tensor.contiguous, result)
    rewrite.commit(result)
