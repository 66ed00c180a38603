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

from ampfx._errors import ArgumentTypeError, brief
from ampfx._interrupts import uninterrupted
from ampfx._torch.modes import no_grad_no_modes
from ampfx._torch.modules import count_as_stepped, has_own_step, step_hooks
from ampfx.optim._clipping import clip
from ampfx.optim._cuda_graphs import refuse_capture
from ampfx.optim._grad_scales import GRAD_SCALES
from ampfx.optim._monitor import Outcome
from ampfx.optim._optimizer_hooks import OWN_HOOKS, has_step_guard, step_in_fp32
from ampfx.optim._optimizer_state import params_of
from ampfx.optim._registry import distinct
from ampfx.optim._step import Step, StepInputs
from ampfx.optim._update_plan import is_fused_type, why_not_fused
from ampfx.rules._operands import Args, Kwargs

_EVALUATES_ONCE: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
"""Most optimizers call their closure once, before they change anything. Those need no copy of the weights to undo."""


class Stepped(NamedTuple):
    """The result of a path."""

    total: torch.Tensor
    outcome: Outcome | None
    why_not_fused: dict[Any, str | None]
    """By optimizer."""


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


def take_step(inputs: StepInputs, own_steps: list[Callable[..., Any]], *, can_skip: bool) -> Stepped:
    """`own_steps` has each optimizer's own, for the general path."""
    reasons: dict[Any, str | None] = {}
    later_hooks: dict[Any, list[Any]] = {}
    for optimizer in inputs.optimizers:
        reason = _why_its_step_must_run(optimizer) if can_skip else "the scaler is disabled"
        # The fused path calls the hooks that torch's step would have. It never waits, so they run on a skip too.
        hooks = step_hooks(optimizer) if reason is None and is_fused_type(optimizer) else ([], [])
        before, later_hooks[optimizer] = ([hook for hook in each if hook not in OWN_HOOKS] for each in hooks)
        if before and (reason := why_not_fused(optimizer)) is None:
            GRAD_SCALES.unscale(inputs.params)
            for hook in before:
                hook(optimizer, (optimizer,), {})
        if reason is not None:
            refuse_capture(reason)
        reasons[optimizer] = reason
    step = Step(inputs, [optimizer for optimizer, reason in reasons.items() if reason is None]).run()
    reasons |= step.why_not_fused
    general = {each: own for each, own in zip(reasons, own_steps, strict=True) if reasons[each] is not None}
    is_taken = bool(general) and (not can_skip or math.isfinite(step.total.item()))
    if is_taken:
        _take_own_steps(general, inputs.max_norm, step.total)
    for optimizer, reason in reasons.items():
        if reason is None or not is_taken:
            count_as_stepped(optimizer)
        for hook in later_hooks[optimizer] if reason is None else ():
            hook(optimizer, (optimizer,), {})
    return Stepped(step.total, step.outcome, reasons)


@uninterrupted
def _take_own_steps(steps: dict[Any, Callable[..., Any]], max_norm: float, total: torch.Tensor) -> None:
    clip(distinct(*map(params_of, steps)), max_norm, total)
    for own_step in steps.values():
        own_step()


def take_step_with_closure(
    inputs: StepInputs, own_step: Callable[..., Any], closure: Callable[[], Any], *, can_skip: bool
) -> Stepped:
    """For optimizers that may evaluate the loss many times. One overflow undoes the whole step."""
    refuse_capture("this one has a closure")
    (optimizer,) = inputs.optimizers
    undo = _snapshot(optimizer, inputs.params) if can_skip and not _EVALUATES_ONCE.get(optimizer) else None
    totals: list[torch.Tensor] = []
    outcome = None

    def evaluate() -> Any:
        nonlocal outcome, undo
        if totals and can_skip and undo is None:
            undo = _snapshot(optimizer, inputs.params)
        loss, step = closure(), Step(inputs).run()
        totals.append(step.total)
        outcome = step.outcome or outcome
        if can_skip and not math.isfinite(step.total.item()):
            raise _NotFiniteError
        clip(inputs.params, inputs.max_norm, step.total)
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
    return Stepped(totals[0] if totals else torch.zeros(()), outcome, {optimizer: why_general_path(optimizer)})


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
