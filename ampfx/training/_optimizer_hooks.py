"""Hooks that make a plain `optimizer.step()` and `load_state_dict` right for half weights."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ampfx._dtypes import FP32, HALF
from ampfx._errors import ArgumentTypeError, UsageError, brief
from ampfx._hardware import widest_dtype
from ampfx._torch.modes import no_grad_no_modes
from ampfx._torch.modules import place_step_hooks, runs_step_hooks
from ampfx._torch.tensors import tree_map
from ampfx.masters._master_weight import any_masters, master_of
from ampfx.passes.step._lower_step import compiled
from ampfx.passes.step._step_graph import Shape, step_graph
from ampfx.rules._modes import outside_any_scope
from ampfx.training import _update_plan
from ampfx.training._cuda_graphs import refuse_capture
from ampfx.training._fp32_shadow import Fp32Shadow

_HOOKED = "_ampfx_hooked"
_CHECKED = "_ampfx_checked"
_FP32_SHADOW = "_ampfx_stand_ins"
_Call = tuple[tuple[Any, ...], dict[str, Any]]


def params_of(optimizer: Any) -> list[torch.Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def check_optimizer(optimizer: object) -> None:
    if isinstance(optimizer, type) or not (hasattr(optimizer, "param_groups") and hasattr(optimizer, "step")):
        raise ArgumentTypeError(
            f"An optimizer must have param_groups and step, but got {brief(optimizer)}. Pass a torch optimizer, such "
            "as torch.optim.AdamW(model.parameters())."
        )


def with_wrapped(optimizer: Any, seen: set[int]) -> Iterator[Any]:
    seen.add(id(optimizer))
    yield optimizer
    for value in [] if _update_plan.is_fused_type(optimizer) else list(getattr(optimizer, "__dict__", {}).values()):
        for item in value if type(value) in (list, tuple) else (value,):
            if isinstance(item, torch.optim.Optimizer) and id(item) not in seen:
                yield from with_wrapped(item, seen)


def attach(optimizer: Any) -> None:
    """Keep the state of an optimizer, and of those that it wraps, in fp32."""
    if getattr(optimizer, "__dict__", {}).get(_CHECKED):
        return
    for each in with_wrapped(optimizer, set()):
        if runs_step_hooks(each):
            if not vars(each).get(_HOOKED):
                vars(each)[_HOOKED] = True
                loader = _Loader()
                each.register_load_state_dict_pre_hook(loader.keep)
                each.register_load_state_dict_post_hook(loader.restore, prepend=True)
            if not vars(each).get(_CHECKED):
                check_state(each)
                vars(each)[_CHECKED] = _update_plan.is_fused_type(each)  # Others may make half state for a new group.


def check_state(optimizer: Any) -> None:
    """Refuse state that was rounded to half, and widen state that has not been used yet."""
    found = []
    for param, state in optimizer.state.items():
        if isinstance(param, torch.Tensor) and param.dtype in HALF and isinstance(state, dict):
            for name, value in state.items():
                if isinstance(value, torch.Tensor) and value.dtype in HALF and (master := master_of(param)) is not None:
                    if master.exact and float(state.get("step", 1)) != 0:
                        raise UsageError(
                            f"Optimizer state must stay fp32 at O2, but {name!r} was rounded to {value.dtype} when it "
                            "was loaded. Call scaler.attach(optimizer) before optimizer.load_state_dict(...), and load "
                            "again."
                        )
                    found.append((state, name, master.exact))
    for state, name, unused in found:
        state[name] = state[name].float()
        if unused and name == "sum" and "initial_accumulator_value" in optimizer.defaults:
            state[name].fill_(optimizer.defaults["initial_accumulator_value"])  # Adagrad's, made in half.


class _Loader:
    """`load_state_dict` casts state to each weight's dtype; this puts the saved values back."""

    def __init__(self) -> None:
        self._saved: dict[str, Any] = {}

    def keep(self, optimizer: Any, saved: dict[str, Any]) -> None:
        self._saved = saved

    def restore(self, optimizer: Any) -> None:
        saved, self._saved = self._saved, {}
        keys = [key for group in saved.get("param_groups", ()) for key in group["params"]]
        for key, param in zip(keys, params_of(optimizer), strict=False):
            if master_of(param) is None:
                continue

            def widen(value: Any, device: torch.device = param.device) -> Any:
                floating = isinstance(value, torch.Tensor) and value.is_floating_point()
                return value.to(device, FP32, copy=True) if floating else value

            for name, value in saved["state"].get(key, {}).items():
                if name != "step":
                    optimizer.state[param][name] = tree_map(widen, value)


@functools.cache
def watch_all_optimizers() -> None:
    """Register the one global hook. It is inert for optimizers without half weights of ours."""
    register_optimizer_step_pre_hook(_before_any_step)


def _before_any_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_dynamo_compiling() or _has_half_weights(optimizer):  # Leave others' compiled steps whole.
        _prepare_step(optimizer)


def _has_half_weights(optimizer: Any) -> bool:
    return any(param.dtype in HALF for param in params_of(optimizer))


@outside_any_scope
def _prepare_step(optimizer: Any) -> None:
    if any_masters() and any(master_of(param) is not None for param in params_of(optimizer)):
        refuse_capture("optimizer.step on half weights")
        attach(optimizer)
        place_step_hooks(optimizer, _before_step, _after_step)


@outside_any_scope
def _before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call | None:
    """Hand the step a shadow of the optimizer: with fp32 weights, or with nothing left to do after the fused update."""
    is_skipped = args[0] is not optimizer  # An earlier hook has already handed the step a shadow.
    if is_skipped or all(master_of(param) is None for param in params_of(optimizer)):
        return None
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if (
        closure is None
        and _update_plan.why_not_fused(optimizer, in_its_step=True) is None
        and not hasattr(optimizer, "found_inf")
    ):
        _update_unchecked(optimizer)
        idle = object.__new__(type(optimizer))
        vars(idle).update(vars(optimizer), param_groups=[])
        return (idle, *args[1:]), kwargs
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


OWN_HOOKS = (_before_any_step, _before_step, _after_step)


@no_grad_no_modes
def _update_unchecked(optimizer: Any) -> None:
    """A plain step neither checks nor clips."""
    update = _update_plan.prepare(optimizer)
    if update.batches:
        devices = tuple(batch.device for batch in update.batches)
        total = torch.zeros((), dtype=widest_dtype(devices[0]), device=devices[0])
        graph = compiled(step_graph, Shape((), devices))
        graph.forward([], [], lambda squares: total, update.batches, update.settings, None, None, None)
        _update_plan.mark_written(update)
