"""The hooks by which an attached optimizer's own `step` updates half weights in fp32, and rounds them."""

from __future__ import annotations

import types
from typing import Any

import torch

from ampfx._hardware import widest_dtype
from ampfx._interrupts import uninterrupted
from ampfx._torch.modes import no_grad_no_modes
from ampfx._torch.modules import place_step_hooks, runs_step_hooks
from ampfx.optim._cuda_graphs import refuse_capture, refuse_own_step
from ampfx.optim._fp32_shadow import Fp32Shadow, shadow_of, step_one_at_a_time, steps_weights_apart
from ampfx.optim._half_weights import track
from ampfx.optim._optimizer_state import half_weights_of, keep_state_in_fp32, with_wrapped
from ampfx.optim._step_graph import Shape, step_graph
from ampfx.optim._step_passes import compiled
from ampfx.optim._update_plan import Update, has_8bit_moments, plan_update
from ampfx.rules._modes import outside_any_scope

STEP_GUARD = "_ampfx_step_guard"
_FP32_SHADOW = "_ampfx_fp32_shadow"
_Call = tuple[tuple[Any, ...], dict[str, Any]]


def attach(optimizer: Any) -> None:
    """Prepare an optimizer, and those that it wraps, for its half weights."""
    halves = half_weights_of(optimizer)
    track(halves, is_attached=True)
    for each in with_wrapped(optimizer, set()) if halves else ():
        if runs_step_hooks(each) and not has_8bit_moments(each):
            keep_state_in_fp32(each)
            place_step_hooks(each, _before_step, _after_step)


@outside_any_scope
def _before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call | None:
    """Hand the step a shadow of the optimizer: with fp32 weights, or with none if `_after_step` is to update them."""
    is_skipped = args[0] is not optimizer  # An earlier hook has already handed the step a shadow.
    if is_skipped or not half_weights_of(optimizer):
        return None
    if steps_weights_apart(optimizer):  # Its step only evaluates the closure, so later hooks still precede the update.
        return (shadow_of(optimizer, param_groups=[], **{_FP32_SHADOW: None}), *args[1:]), kwargs
    refuse_capture(f"{type(optimizer).__name__} is not fused")
    fp32 = Fp32Shadow(optimizer)
    vars(fp32.shadow)[_FP32_SHADOW] = fp32
    closure, rest = args[1] if len(args) > 1 else kwargs.get("closure"), args[1:]
    if callable(closure):
        if rest:
            rest = (fp32.around(closure), *rest[1:])
        else:
            kwargs = {**kwargs, "closure": fp32.around(closure)}
    return (fp32.shadow, *rest), kwargs


@outside_any_scope
def _after_step(optimizer: Any, args: tuple[Any, ...], kwargs: Any) -> None:
    if args[0] is optimizer or _FP32_SHADOW not in vars(args[0]):
        return
    fp32 = vars(args[0]).pop(_FP32_SHADOW)
    if fp32 is not None:
        fp32.commit()
        place_step_hooks(optimizer, _before_step)  # The user may have added one since.
        return
    # With `found_inf`, a GradScaler has left the skip to torch's own fused step.
    update = "a GradScaler steps it" if hasattr(optimizer, "found_inf") else plan_update(optimizer)
    if isinstance(update, Update):
        run_unchecked(update)
    else:
        refuse_capture(update)
        step_one_at_a_time(optimizer)


def has_step_guard(optimizer: Any) -> bool:
    """Whether `amp` has put a function in the place of its next step."""
    step = vars(optimizer).get("step")
    return isinstance(step, types.MethodType) and hasattr(step, STEP_GUARD)  # A wrapper of it is a plain function.


def step_in_fp32(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """`optimizer.step`. A wrapper that runs no hooks gets fp32 weights here, if it has state and so may edit them."""
    has_state = not runs_step_hooks(optimizer) and hasattr(optimizer, "state") and hasattr(optimizer, "__dict__")
    if not (has_state and half_weights_of(optimizer)):
        return optimizer.step(*args, **kwargs)
    fp32 = Fp32Shadow(optimizer)
    result = fp32.shadow.step(*(fp32.around(each) if callable(each) else each for each in args), **kwargs)
    fp32.commit()
    return result


OWN_HOOKS = (_before_step, _after_step, refuse_own_step)


@uninterrupted
@no_grad_no_modes
def run_unchecked(update: Update) -> None:
    """A plain step neither checks nor clips."""
    if update.batches:
        total = torch.zeros((), dtype=widest_dtype(update.devices[0]), device=update.devices[0])
        graph = compiled(step_graph, Shape((), update.devices))
        update.begin()

        def launch() -> None:
            graph.forward([], [], lambda squares: total, update.batches, update.settings, None, None, None)
            update.finish()

        update.all_or_nothing(launch)
