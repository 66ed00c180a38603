"""Runs one op by the lists, with what can be known of it without a graph."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ampfx._dtypes import CASTABLE, FP32, HALF, LONG_CHAIN
from ampfx._torch.modes import transforms_ops
from ampfx._torch.tensors import base_of, is_plain
from ampfx.capture._sums import RunningSums
from ampfx.capture._weight_casts import WeightCasts
from ampfx.kernels.layers._rnn_weights import with_flat_weights
from ampfx.kernels.layers.convolution._second_derivative import with_fp32_second_derivative
from ampfx.kernels.layers.linear import linear
from ampfx.rules import _lists
from ampfx.rules._apply import EAGERLY, Eagerly, apply, with_fp32_inside
from ampfx.rules._catalog import Kind, Op
from ampfx.rules._decide import LONG_SUM, Decision, cast_target, decide, result_is_narrowable
from ampfx.rules._marks import Feed, Feeds, StorageTable, is_wide
from ampfx.rules._operands import Args, Kwargs, operands_read, tensors_in
from ampfx.rules._policy import Policy
from ampfx.rules._provenance import Operand, Origin, feed_of_result, narrows_weights, origin_of, result_is_widened
from ampfx.rules._substitutes import (
    SUBSTITUTES,
    casts_its_weight,
    emulated_attention,
    guards_second_derivative,
    has_linear_shapes,
    is_emulated,
    padding_multiple,
    precision_of,
    spelled_as_linear,
    substitute,
)


def _in_its_place(policy: Policy, decision: Decision, op: Op, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if guards_second_derivative(policy, op, decision, args, kwargs):
        return with_fp32_second_derivative(function, op.name)
    chosen = substitute(policy, function, tensors_in(args, kwargs)[0].device) if function in SUBSTITUTES else function
    dtype = decision.dtype
    if dtype is None or not is_emulated(policy, op, decision, args, kwargs):
        return chosen
    if op.name == "multi_head_attention_forward":
        return emulated_attention(chosen)
    return lambda *args, **kwargs: with_fp32_inside(EAGERLY, dtype, op, chosen, args, kwargs)


class _SharingCasts(Eagerly):
    """The builder for a matmul outside a graph."""

    def __init__(self, casts: WeightCasts) -> None:
        self._casts = casts

    def cast(self, operand: Any, dtype: torch.dtype) -> Any:
        return self._casts.cast(operand, dtype) if isinstance(operand, torch.Tensor) else operand


class EagerRules:
    """The op lists, applied to tensors. It remembers where they came from, so each model call has its own."""

    def __init__(self, feeds: Feeds, *, in_graph: bool = False) -> None:
        self._feeds = feeds
        self._in_graph = in_graph
        self._widened: StorageTable[bool] = StorageTable()
        self.sums = RunningSums()
        self.casts = WeightCasts()
        self._sharing = _SharingCasts(self.casts)

    def decide(
        self, policy: Policy, op: Op, function: Any, args: Args, kwargs: Kwargs, *, is_maintenance: bool = False
    ) -> Decision:
        origin, pinned = self._origin(policy, op, args, kwargs), None
        if (
            is_maintenance
            and op.kind is Kind.ALLOW
            and set(map(self._feeds.of, tensors_in(args, kwargs))) == {Feed.WEIGHTS}
        ):
            pinned = "a product of weights alone, outside any forward, may become a weight"
        if self.sums.chains and op.name in ("add", "sub") and self.sums.additions_behind(args) + 1 >= LONG_CHAIN:
            pinned = LONG_SUM
        return decide(policy, op, function, args, kwargs, origin, pinned=pinned, in_graph=self._in_graph)

    def run(self, policy: Policy, decision: Decision, op: Op, function: Any, args: Args, kwargs: Kwargs) -> Any:
        chosen, given = function, args
        if decision.dtype is not None and not self._in_graph:
            if op.kind is Kind.ALLOW or function in SUBSTITUTES:
                chosen = _in_its_place(policy, decision, op, function, args, kwargs)
            if op.name in _lists.RECURRENT:
                given = with_flat_weights(op.name, decision.dtype, args)
        is_sum = op.name in _lists.ACCUMULATING and decision.dtype in HALF and self._protects_sums(policy)
        if is_sum and op.in_place:
            in_half = functools.partial(apply, EAGERLY, policy, decision, op, chosen, given, kwargs)
            result = self.sums.add_in_place(function, args, kwargs, in_half)
        elif (layer := self._as_linear(policy, decision, op, function, args, kwargs)) is not None:
            result = linear(*layer)
        else:
            shares = op.kind is Kind.ALLOW and not self._in_graph and policy.allows("remove_casts")
            result = apply(self._sharing if shares else EAGERLY, policy, decision, op, chosen, given, kwargs)
        self.note_writes(op, args, kwargs)
        if is_sum and not op.in_place and op.name in ("add", "sub"):
            self.sums.note_addition(args, result)
        elif self.sums.chains:
            self.sums.note_read(args)
        self.follow(policy, op, args, kwargs, result)
        return result

    def _as_linear(
        self, policy: Policy, decision: Decision, op: Op, function: Any, args: Args, kwargs: Kwargs
    ) -> Args | None:
        """The arguments of `linear`, if that is to run this call."""
        half = decision.dtype
        if op.kind is not Kind.ALLOW or self._in_graph or op.in_place or half not in HALF or decision.fp32_inside:
            return None
        found = spelled_as_linear(op.name, function, args, kwargs)
        if found is None or half is None or transforms_ops():
            return None
        x, layer = found
        tensors = [each for each in (x, layer.weight, layer.bias) if each is not None]
        if not (all(is_plain(each) and each.dtype in CASTABLE for each in tensors) and has_linear_shapes(x, layer)):
            return None
        multiple = padding_multiple(policy, x, x.shape[:-1].numel(), *layer.sides)
        if multiple == 1 and not casts_its_weight(policy, layer):
            return None
        weight = self.casts.shared_cast(layer.weight, half) if policy.allows("remove_casts") else layer.weight
        precision = precision_of(policy, op, decision, x, layer)
        return self._sharing.cast(x, half), layer._replace(weight=weight, multiple=multiple), precision

    def note_writes(self, op: Op, args: Args, kwargs: Kwargs) -> None:
        if self.casts.table.entries and (op.in_place or op.written or op.kind is Kind.OPAQUE or "out" in kwargs):
            self.casts.note_writes(tensors_in(args, kwargs))

    def _protects_sums(self, policy: Policy) -> bool:
        return not (self._in_graph or policy.everything_half) and "protect_reductions" not in policy.disabled

    def follow(self, policy: Policy, op: Op, args: Args, kwargs: Kwargs, result: Any) -> None:
        """Note where the results of a call came from."""
        results = tensors_in((args[0] if op.name == "setitem" else result,), {})
        if not results or op.name in _lists.VIEWS_OF_EACH:  # They share their operands' storages, and so their marks.
            return
        read = operands_read(op, tensors_in(args, kwargs))
        feed = feed_of_result(op, list(map(self._feeds.of, read)))
        is_widened = (
            (self._widened.entries or op.kind is Kind.CAST)
            and results[0].dtype is FP32
            and result_is_widened(op, args, kwargs, self._operands(read))
        )
        is_narrowable = (
            feed is Feed.WEIGHTS
            and policy.narrows_weights
            and results[0].dtype is FP32
            and result_is_narrowable(policy, op, args, kwargs, self._operands(read))
        )
        for each in results:
            self.set_marks(each, (feed, bool(is_widened), is_narrowable))

    def marks_of(self, tensor: torch.Tensor) -> tuple[Feed, bool, bool]:
        """All that `follow` has noted of a tensor."""
        return self._feeds.of(tensor), bool(self._widened.get(tensor)), self._feeds.is_narrowable(tensor)

    def set_marks(self, tensor: torch.Tensor, marks: tuple[Feed, bool, bool]) -> None:
        feed, is_widened, is_narrowable = marks
        self._feeds.mark(tensor, feed)
        if is_widened:
            self._widened.set(tensor, True)
        if is_narrowable:
            self._feeds.narrowable.set(tensor, True)

    def _operands(self, tensors: list[torch.Tensor]) -> list[Operand]:
        feeds, widened = self._feeds, self._widened
        return [
            Operand(
                each,
                feeds.of(each),
                bool(widened.get(each)),
                feeds.is_parameter(each),
                feeds.is_narrowable(each),
                is_wide(base_of(each)),
            )
            for each in tensors
        ]

    def _origin(self, policy: Policy, op: Op, args: Args, kwargs: Kwargs) -> Origin:
        asks_for_half = op.kind in (Kind.CAST, Kind.FACTORY) and cast_target(op, args, kwargs) is policy.half
        if op.kind is Kind.ALLOW or asks_for_half:
            return origin_of(op, self._operands(operands_read(op, tensors_in(args, kwargs))))
        if policy.narrows_weights and op.kind in (Kind.PROMOTE, Kind.LOOKUP):
            tensors = tensors_in(args, kwargs)
            if any(each.dtype is FP32 for each in tensors) and narrows_weights(op, self._operands(tensors)):
                return Origin.WEIGHTS
        return Origin.MODEL  # No other rule asks.
