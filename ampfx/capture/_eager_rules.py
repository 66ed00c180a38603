"""Runs one op by the lists, with what can be known of it without a graph."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from ampfx._dtypes import FP32
from ampfx._torch.tensors import base_of
from ampfx.kernels.layers._rnn_weights import with_flat_weights
from ampfx.kernels.layers.convolution._second_derivative import with_fp32_second_derivative
from ampfx.rules import _lists
from ampfx.rules._apply import EAGERLY, apply, with_fp32_inside
from ampfx.rules._catalog import Kind, Op
from ampfx.rules._decide import Decision, Origin, cast_target, decide, depends_on_parameter
from ampfx.rules._operands import Args, Kwargs, tensors_in
from ampfx.rules._policy import Policy
from ampfx.rules._provenance import main_operands, narrows_by_hand, widens_by_hand
from ampfx.rules._substitutes import SUBSTITUTES, emulated_attention, guards_second_derivative, is_emulated, substitute


def _in_its_place(policy: Policy, decision: Decision, op: Op, function: Any, args: Args, kwargs: Kwargs) -> Any:
    if guards_second_derivative(policy, op, decision, args, kwargs):
        return with_fp32_second_derivative(function, op.name)
    chosen = substitute(policy, function, tensors_in(args, kwargs)[0].device) if function in SUBSTITUTES else function
    if not is_emulated(policy, op, decision, args, kwargs):
        return chosen
    if op.name == "multi_head_attention_forward":
        return emulated_attention(chosen)
    return lambda *args, **kwargs: with_fp32_inside(EAGERLY, decision.dtype, op, chosen, args, kwargs)


class EagerRules:
    """One for each model call, because it remembers which tensors their author widened."""

    def __init__(self, source_line: Callable[[], str], *, in_graph: bool = False) -> None:
        self._source_line = source_line
        self._in_graph = in_graph
        self._widened: weakref.WeakValueDictionary[int, torch.Tensor] | None = None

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
        if op.kind is Kind.CAST:
            if getattr(result, "dtype", None) is FP32 and widens_by_hand(op, args, kwargs, self._source_line):
                self._remember(result)
        elif self._widened and op.name in ("mul", "div", "normalize"):
            operands = tensors_in(args, kwargs)
            if operands and all(map(self._is_widened, operands)):
                self._remember(result)
        return result

    def _remember(self, tensor: object) -> None:
        if self._widened is None:
            self._widened = weakref.WeakValueDictionary()
        if isinstance(tensor, torch.Tensor):
            self._widened[id(base_of(tensor))] = base_of(tensor)

    def _is_widened(self, tensor: torch.Tensor) -> bool:
        return self._widened is not None and id(base_of(tensor)) in self._widened

    def _origin(self, policy: Policy, op: Op, args: Args, kwargs: Kwargs) -> Origin:
        if op.kind is Kind.ALLOW:
            tensors = tensors_in(args, kwargs)
            if self._widened and all(self._is_widened(tensors[at]) for at in main_operands(op, tensors)):
                return Origin.BY_HAND
            return Origin.MODEL if any(map(depends_on_parameter, tensors)) else Origin.DATA
        if op.kind in (Kind.CAST, Kind.FACTORY) and cast_target(op, args, kwargs) is policy.half:
            if narrows_by_hand(op, self._source_line):
                return Origin.BY_HAND
            return Origin.MODEL if op.kind is Kind.CAST and depends_on_parameter(args[0]) else Origin.DATA
        return Origin.MODEL
