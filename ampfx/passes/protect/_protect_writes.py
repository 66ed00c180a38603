"""Widens a tensor where it is made, if a later in-place write to it needs fp32.

A write cannot change its destination's dtype, and a cast at the write would cut it off from its aliases.

    h = linear(x, w)                     h = linear(x, w).to(float32)
    h[0].masked_fill_(m, -1e9)    ->     h[0].masked_fill_(m, -1e9)

The same holds when the author casts a tensor that is written later: in the fp32 model that cast returned the tensor
itself, so both names saw the write.
"""

from __future__ import annotations

import collections

import torch
from torch.fx import GraphModule, Node

from ampfx._dtypes import FP16, FP32, LONG_CHAIN, WIDE_INTEGERS
from ampfx.passes._aliases import written_by
from ampfx.passes._node_info import add_call, info, is_float, is_view, planned, tensor_inputs
from ampfx.passes.protect._pins import before_views
from ampfx.rules import _lists
from ampfx.rules._catalog import DENY_FP16_REASONS, Kind
from ampfx.rules._decide import cast_target, fragile_constant, names_half, scatters_a_sum, writes_integers
from ampfx.rules._marks import Feed


def protect_writes(graph: GraphModule) -> None:
    roots: dict[Node, Node] = {}
    casts: dict[Node, list[Node]] = collections.defaultdict(list)
    sums: collections.Counter[Node] = collections.Counter()
    reasons: dict[Node, str] = {}
    for node in graph.graph.nodes:
        own = info(node)
        target = written_by(node)
        if target is not None:
            root = roots[node] = roots.get(target, target)
            sums[root] += own.op.name in _lists.ACCUMULATING
            reason = _needs_fp32(node, root, sums[root], bool(casts[root]))
            if reason is not None:
                reasons.setdefault(root, f"{own.op.name}_ later writes to it: {reason}")
        elif is_view(node) or _aliased_in_fp32(node):
            source = tensor_inputs(node)[0]
            if own.op.name not in _lists.COPIES:
                roots[node] = roots.get(source, source)
            if own.op.kind is Kind.CAST and cast_target(own.op, planned(node.args), planned(node.kwargs)) is not None:
                casts[roots[node]].append(node)

    for root, reason in reasons.items():
        if root.op.startswith("call") and is_float(info(root).value):
            _widen(root, reason)
            for cast in casts[root]:
                info(cast).pinned = reason


def _aliased_in_fp32(node: Node) -> bool:
    """Whether this is a cast that gave the fp32 model its operand itself. One that names half made a copy."""
    is_to_half = info(node).op.name in ("half", "bfloat16") or names_half(node.args, node.kwargs)
    return info(node).op.kind is Kind.CAST and is_float(planned(node.args[0])) and not is_to_half


def _needs_fp32(node: Node, root: Node, sums: int, was_cast: bool) -> str | None:
    own = info(node)
    if own.op.kind is Kind.INERT:
        return None
    fragile = fragile_constant(own.policy.half, own.op, planned(node.args), planned(node.kwargs))
    if fragile or own.policy.fp32_reason or own.policy.everything_half:
        return own.policy.fp32_reason or fragile
    if own.op.name in own.policy.allow:
        return None
    denied = own.op.kind is Kind.DENY or (own.policy.half is FP16 and own.op.name in DENY_FP16_REASONS)
    if denied or own.op.name in own.policy.deny or own.op.name in _lists.SATURATING:
        return "that op runs in fp32"
    if sums >= LONG_CHAIN or scatters_a_sum(own.op, node.args, node.kwargs):
        return "a long sum loses digits in half"
    if writes_integers(own.op, planned(node.args), planned(node.kwargs)) or any(
        map(_holds_integers, tensor_inputs(node)[1:])
    ):
        return "half would round the integers written"
    if own.op.name in ("setitem", "copy") and any(info(n).pinned for n in tensor_inputs(node)):
        return "the value written needs fp32"
    data = [
        n
        for n in tensor_inputs(node)[1:]
        if is_float(value := info(n).value) and value.dtype is FP32 and not info(n).depends_on_parameter
    ]
    # A mask beyond fp16, a table of positions, or a position bias of scores.
    is_scores = own.op.name in ("add", "sub") and _is_product_of_activations(root)
    if data and (own.policy.half is FP16 or not tensor_inputs(root) or is_scores):
        return "no parameter feeds the value written"
    return own.pinned or ("a cast must not part it from its aliases" if was_cast else None)


def _holds_integers(node: Node) -> bool:
    """Whether this is a cast of integers to a floating type."""
    cast = before_views(node)
    is_cast = info(cast).op.kind is Kind.CAST and is_float(planned(cast))
    return is_cast and getattr(planned(cast.args[0]), "dtype", None) in WIDE_INTEGERS


def _is_product_of_activations(node: Node) -> bool:
    inputs = tensor_inputs(node)
    if info(node).op.name in ("mul", "div") and len(inputs) == 1:
        return _is_product_of_activations(before_views(inputs[0]))
    return info(node).op.name in _lists.PRODUCTS and all(info(each).feed is Feed.ACTIVATIONS for each in inputs)


def _widen(root: Node, reason: str) -> None:
    users = list(root.users)
    with root.graph.inserting_after(root):
        wide = add_call(root, torch.Tensor.to, (root, FP32), {}, info(root).value)
    info(wide).remark = reason
    for user in users:
        user.replace_input_with(root, wide)
