"""Hooks that make a plain `optimizer.step()` right for half weights."""

from __future__ import annotations

import functools
import types
import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ampfx._dtypes import HALF
from ampfx._hardware import widest_dtype
from ampfx._interrupts import uninterrupted
from ampfx._torch.modes import no_grad_no_modes
from ampfx._torch.modules import place_step_hooks, runs_step_hooks
from ampfx.masters._master_weight import master_of
from ampfx.optim._cuda_graphs import refuse_capture
from ampfx.optim._fp32_shadow import Fp32Shadow
from ampfx.optim._optimizer_state import attach, params_of
from ampfx.optim._step_graph import Shape, step_graph
from ampfx.optim._step_passes import compiled
from ampfx.optim._update_plan import Update, has_8bit_moments, plan_update
from ampfx.rules._modes import outside_any_scope

STEP_GUARD = "_ampfx_step_guard"
_FP32_SHADOW = "_ampfx_fp32_shadow"
_Call = tuple[tuple[Any, ...], dict[str, Any]]


_MODELS: weakref.WeakSet[Any] = weakref.WeakSet()
_FOREIGN: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()


def watch_all_optimizers(model: Any) -> None:
    """See that any optimizer's step is right for this model's half weights, those that it gets later included."""
    _MODELS.add(model)
    _register_hook()


@functools.cache
def _register_hook() -> None:
    """The one global hook. It is inert for optimizers without half weights of ours."""
    register_optimizer_step_pre_hook(_before_any_step)


def _before_any_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_dynamo_compiling() or _has_half_weights(optimizer):  # Leave others' compiled steps whole.
        _prepare_step(optimizer)


def _has_half_weights(optimizer: Any) -> bool:
    return any(param.dtype in HALF for param in params_of(optimizer))


@outside_any_scope
def _prepare_step(optimizer: Any) -> None:
    halves = [param for param in params_of(optimizer) if param.dtype in HALF]
    # A weight without a record is new in a model of ours, or is another model's. Each is looked for once.
    unknown = {id(param) for param in halves if master_of(param) is None}
    if unknown and unknown != _FOREIGN.get(optimizer):
        for model in list(_MODELS):
            model.adopt_half_weights()
        _FOREIGN[optimizer] = {id(param) for param in halves if master_of(param) is None}
    if any(map(master_of, halves)):
        attach(optimizer)
        place_step_hooks(optimizer, _before_step, _after_step)


@outside_any_scope
def _before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call | None:
    """Hand the step a shadow of the optimizer: with fp32 weights, or with nothing left to do after the fused update."""
    is_skipped = args[0] is not optimizer  # An earlier hook has already handed the step a shadow.
    if is_skipped or has_8bit_moments(optimizer) or all(master_of(param) is None for param in params_of(optimizer)):
        return None
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    # With `found_inf`, a GradScaler has left the skip to torch's own fused step.
    update = plan_update(optimizer) if closure is None and not hasattr(optimizer, "found_inf") else None
    if isinstance(update, Update):
        run_unchecked(update)
        idle = object.__new__(type(optimizer))
        vars(idle).update(vars(optimizer), param_groups=[])
        return (idle, *args[1:]), kwargs
    refuse_capture(update or "it has a closure, or a GradScaler steps it")
    fp32 = Fp32Shadow(optimizer)
    vars(fp32.shadow)[_FP32_SHADOW] = fp32
    rest = args[1:]
    if callable(closure):
        if rest:
            rest = (fp32.around(closure), *rest[1:])
        else:
            kwargs = {**kwargs, "closure": fp32.around(closure)}
    return (fp32.shadow, *rest), kwargs


@outside_any_scope
def _after_step(optimizer: Any, args: tuple[Any, ...], kwargs: Any) -> None:
    if args[0] is not optimizer and _FP32_SHADOW in vars(args[0]):
        vars(args[0]).pop(_FP32_SHADOW).commit()


def has_step_guard(optimizer: Any) -> bool:
    """Whether `amp` has put a function in the place of its next step."""
    step = vars(optimizer).get("step")
    return isinstance(step, types.MethodType) and hasattr(step, STEP_GUARD)  # A wrapper of it is a plain function.


def step_in_fp32(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """`optimizer.step`. A wrapper that runs no hooks gets fp32 weights here, if it has state and so may edit them."""
    has_state = not runs_step_hooks(optimizer) and hasattr(optimizer, "state") and hasattr(optimizer, "__dict__")
    if not (has_state and any(map(master_of, params_of(optimizer)))):
        return optimizer.step(*args, **kwargs)
    fp32 = Fp32Shadow(optimizer)
    result = fp32.shadow.step(*(fp32.around(each) if callable(each) else each for each in args), **kwargs)
    fp32.commit()
    return result


OWN_HOOKS = (_before_any_step, _before_step, _after_step)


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
