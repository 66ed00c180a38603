"""Runs one op by the lists, with what can be known of it without a graph."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from ampfx._dtypes import FP32
from ampfx._sources import Source
from ampfx._torch.tensors import base_of
from ampfx.kernels.layers._rnn_weights import with_flat_weights
from ampfx.kernels.layers.convolution._second_derivative import with_fp32_second_derivative
from ampfx.rules import _lists
from ampfx.rules._apply import EAGERLY, apply, with_fp32_inside
from ampfx.rules._catalog import Kind, Op
from ampfx.rules._decide import Decision, cast_target, decide
from ampfx.rules._operands import Args, Kwargs, operands_read, tensors_in
from ampfx.rules._policy import Policy
from ampfx.rules._provenance import Operand, Origin, origin_of, result_is_widened, shows_a_parameter
from ampfx.rules._substitutes import SUBSTITUTES, emulated_attention, guards_second_derivative, is_emulated, substitute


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


class EagerRules:
    """The op lists, applied to tensors. It remembers which ones were widened, so each model call has its own."""

    def __init__(self, source: Callable[[], Source], *, in_graph: bool = False) -> None:
        self._source = source
        self._in_graph = in_graph
        self._widened: weakref.WeakValueDictionary[int, torch.Tensor] | None = None
        """By the id of their base, so that views need no entries."""

    def decide(self, policy: Policy, op: Op, function: Any, args: Args, kwargs: Kwargs) -> Decision:
        return decide(
            policy, op, function, args, kwargs, self._origin(policy, op, args, kwargs), in_graph=self._in_graph
        )

    def run(self, policy: Policy, decision: Decision, op: Op, function: Any, args: Args, kwargs: Kwargs) -> Any:
        if decision.dtype is not None and (op.kind is Kind.ALLOW or function in SUBSTITUTES) and not self._in_graph:
            function = _in_its_place(policy, decision, op, function, args, kwargs)
        if op.name in _lists.RECURRENT and decision.dtype is not None and not self._in_graph:
            args = with_flat_weights(op.name, decision.dtype, args)
        result = apply(EAGERLY, policy, decision, op, function, args, kwargs)
        self.follow(op, args, kwargs, result)
        return result

    def follow(self, op: Op, args: Args, kwargs: Kwargs, result: Any) -> None:
        """Note where the result of a call came from."""
        if (
            not (self._widened or op.kind is Kind.CAST)
            or not isinstance(result, torch.Tensor)
            or result.dtype is not FP32
        ):
            return
        if result_is_widened(op, args, kwargs, self._operands(op, args, kwargs), self._source):
            if self._widened is None:
                self._widened = weakref.WeakValueDictionary()
            self._widened[id(base_of(result))] = base_of(result)

    def _operands(self, op: Op, args: Args, kwargs: Kwargs) -> list[Operand]:
        widened = self._widened or ()
        return [
            Operand(tensor, shows_a_parameter(tensor), id(base_of(tensor)) in widened)
            for tensor in operands_read(op, tensors_in(args, kwargs))
        ]

    def _origin(self, policy: Policy, op: Op, args: Args, kwargs: Kwargs) -> Origin:
        asks_for_half = op.kind in (Kind.CAST, Kind.FACTORY) and cast_target(op, args, kwargs) is policy.half
        if op.kind is Kind.ALLOW or asks_for_half:
            return origin_of(op, self._operands(op, args, kwargs), self._source)
        return Origin.MODEL  # No other rule asks.
