"""The paths of `Scaler.step`: the fused one, and the general one on which the optimizer's own step does the update."""

from __future__ import annotations

import contextlib
import copy
import inspect
import math
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ampfx._dtypes import FP32
from ampfx._errors import ArgumentTypeError, brief
from ampfx._interrupts import uninterrupted
from ampfx._torch.modes import no_grad_no_modes
from ampfx._torch.modules import count_as_stepped, has_own_step, step_hooks
from ampfx.kernels.step._batches import Mode
from ampfx.kernels.step._reference import clip_factor
from ampfx.optim._cuda_graphs import refuse_capture
from ampfx.optim._grad_scales import GRAD_SCALES
from ampfx.optim._half_weights import record_of, widen_grad
from ampfx.optim._monitor import Outcome
from ampfx.optim._optimizer_hooks import OWN_HOOKS, has_step_guard, step_in_fp32
from ampfx.optim._step import Step, StepInputs
from ampfx.optim._unscale_batches import UnscaleBatches, separate_gradients
from ampfx.optim._update_plan import is_fused_type, why_not_fused
from ampfx.rules._operands import Args, Kwargs

_EVALUATES_ONCE: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
"""Most optimizers call their closure once, before they change anything. Those need no copy of the weights to undo."""


class Stepped(NamedTuple):
    """The result of a path."""

    total: torch.Tensor
    outcome: Outcome | None
    why_not_fused: str | None


class _NotFiniteError(Exception):
    """Raised to leave an optimizer's step from inside its closure."""


def why_general_path(optimizer: Any) -> str | None:
    """Why `Scaler.step` would leave the update to this optimizer, as it is now."""
    return _why_its_step_must_run(optimizer) or why_not_fused(optimizer)


def _why_its_step_must_run(optimizer: Any) -> str | None:
    is_replaced = is_fused_type(optimizer) and has_own_step(optimizer) and not has_step_guard(optimizer)
    return "its step was replaced" if is_replaced else None


def bound_step(optimizer: Any, first: Any, args: Args, kwargs: Kwargs) -> tuple[Any, Callable[..., Any]]:
    """The closure among the arguments of `Scaler.step`, and the optimizer's own step with the others."""
    closure = first if callable(first) else None
    given = (first, *args) if closure is None and (args or first is not None) else args
    if given or kwargs:
        try:
            signature = inspect.signature(types.MethodType(type(optimizer).step, optimizer))
            bound = signature.bind(*([] if closure is None else [closure]), *given, **kwargs)
        except TypeError as error:
            raise ArgumentTypeError(
                f"Further arguments of step go to {type(optimizer).__name__}.step, which refuses them: {error}. To "
                "clip, name the limit: max_grad_norm=1.0."
            ) from None
        if closure is None and bound.arguments.get("closure") is not None:
            raise ArgumentTypeError(
                f"closure must be a function or None, but got {brief(first)}. To clip, name the limit: "
                "max_grad_norm=1.0."
            )
    return closure, lambda *evaluate: step_in_fp32(optimizer, *evaluate, *given, **kwargs)


def take_step(
    inputs: StepInputs, own_step: Callable[..., Any], closure: Callable[[], Any] | None, *, can_skip: bool
) -> Stepped:
    optimizer = inputs.optimizer
    if closure is not None:
        refuse_capture("this one has a closure")
        return _with_closure(inputs, own_step, closure, can_skip=can_skip)
    reason = _why_its_step_must_run(optimizer) if can_skip else "the scaler is disabled"
    # The fused path calls the hooks that torch's step would have. It never waits, so they run on a skip too.
    before: list[Any] = []
    after: list[Any] = []
    if reason is None and is_fused_type(optimizer):
        before, after = ([hook for hook in hooks if hook not in OWN_HOOKS] for hooks in step_hooks(optimizer))
    if before and (reason := why_not_fused(optimizer)) is None:
        GRAD_SCALES.unscale(inputs.params)
        for hook in before:
            hook(optimizer, (optimizer,), {})
    if reason is not None:
        refuse_capture(reason)
    step = Step(inputs, fuses=reason is None).run()
    reason = reason or step.why_not_fused
    if reason is None:
        count_as_stepped(optimizer)
        for hook in after:
            hook(optimizer, (optimizer,), {})
    elif can_skip and not math.isfinite(step.total.item()):
        count_as_stepped(optimizer)
    else:
        _clip(inputs, step.total)
        uninterrupted(own_step)()
    return Stepped(step.total, step.outcome, reason)


def _with_closure(
    inputs: StepInputs, own_step: Callable[..., Any], closure: Callable[[], Any], *, can_skip: bool
) -> Stepped:
    """For optimizers that may evaluate the loss many times. One overflow undoes the whole step."""
    optimizer = inputs.optimizer
    undo = _snapshot(optimizer, inputs.params) if can_skip and not _EVALUATES_ONCE.get(optimizer) else None
    totals: list[torch.Tensor] = []
    outcome = None

    def evaluate() -> Any:
        nonlocal outcome, undo
        if totals and can_skip and undo is None:
            undo = _snapshot(optimizer, inputs.params)
        loss, step = closure(), Step(inputs, fuses=False).run()
        totals.append(step.total)
        outcome = step.outcome or outcome
        if can_skip and not math.isfinite(step.total.item()):
            raise _NotFiniteError
        _clip(inputs, step.total)
        return loss

    try:
        with inputs.scale.held():
            own_step(evaluate)
        if optimizer not in _EVALUATES_ONCE or len(totals) > 1:
            _EVALUATES_ONCE[optimizer] = len(totals) == 1 and not isinstance(optimizer, torch.optim.LBFGS)
    except _NotFiniteError:
        if undo is not None:
            undo()
        del totals[:-1]
    except BaseException:
        if undo is not None:  # The weights are at some trial point of a line search.
            undo()
        raise
    return Stepped(totals[0] if totals else torch.zeros(()), outcome, why_general_path(inputs.optimizer))


@uninterrupted
@no_grad_no_modes
def _clip(inputs: StepInputs, total: torch.Tensor) -> None:
    if inputs.max_norm == math.inf:
        return
    batches, factor = UnscaleBatches(), clip_factor(total, inputs.max_norm).to(FP32)
    separate_gradients(inputs.params)
    for param in inputs.params:
        if record_of(param) is not None:
            widen_grad(param)
        if param.grad is not None:
            batches.add(param, Mode.WRITE, grad := param.grad.detach(), grad, factor)
    batches.run()


@no_grad_no_modes
def _snapshot(optimizer: Any, params: list[torch.Tensor]) -> Callable[[], None]:
    """A function that puts weights and optimizer state back as they are now."""
    weights = [param.clone() for param in params]

    def keep(value: Any) -> Any:
        # Items of lists, such as LBFGS's long history, are replaced and never written to.
        return value.clone() if isinstance(value, torch.Tensor) else copy.copy(value)

    states = {
        key: {name: keep(value) for name, value in state.items()} if isinstance(state, dict) else keep(state)
        for key, state in getattr(optimizer, "state", {}).items()
    }

    @uninterrupted
    @no_grad_no_modes
    def undo() -> None:
        for param, weight in zip(params, weights, strict=True):
            param.copy_(weight)
        with contextlib.suppress(AttributeError):
            optimizer.state.clear()
            optimizer.state.update(states)

    return undo
