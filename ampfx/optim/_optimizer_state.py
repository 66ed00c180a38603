"""Keeps an optimizer's state in fp32 although its weights are half, also through `load_state_dict`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from ampfx._dtypes import FP16, FP32, HALF
from ampfx._errors import ArgumentError, ArgumentTypeError, UsageError, brief, warn
from ampfx._torch.modules import runs_load_hooks
from ampfx._torch.tensors import tree_leaves, tree_map
from ampfx.optim import _update_plan

_HOOKED = "_ampfx_hooked"
_CHECKED = "_ampfx_checked"
_MAKES_HALF = "_ampfx_makes_half_state"
_ATTACH = "Call scaler.attach(optimizer) before optimizer.load_state_dict(...)"


def params_of(optimizer: Any) -> list[torch.Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def half_weights_of(optimizer: Any) -> list[torch.Tensor]:
    """Those for which `trains_in_half` holds."""
    halves = [param for param in params_of(optimizer) if param.dtype in HALF]
    return [param for param in halves if param.requires_grad or param.grad is not None]


def trains_in_half(value: object) -> bool:
    """A frozen base is never stepped, and so never widened."""
    return isinstance(value, torch.Tensor) and value.dtype in HALF and (value.requires_grad or value.grad is not None)


def check_optimizer(optimizer: object) -> None:
    if isinstance(optimizer, type) or not (hasattr(optimizer, "param_groups") and hasattr(optimizer, "step")):
        raise ArgumentTypeError(
            f"An optimizer must have param_groups and step, but got {brief(optimizer)}. Pass a torch optimizer, such "
            "as torch.optim.AdamW(model.parameters())."
        )


def check_optimizers(given: Any) -> list[Any]:
    """An optimizer, or a list or tuple of them, as a list."""
    optimizers = list(given) if type(given) in (list, tuple) else [given]
    for optimizer in optimizers:
        check_optimizer(optimizer)
    if not optimizers or len(set(map(id, optimizers))) < len(optimizers):
        raise ArgumentError(
            f"A step takes one or more optimizers, each once, but got {[type(each).__name__ for each in optimizers]}. "
            "List each optimizer of the model once."
        )
    return optimizers


def with_wrapped(optimizer: Any, seen: set[int]) -> Iterator[Any]:
    """An optimizer, and those that it holds as attributes."""
    seen.add(id(optimizer))
    yield optimizer
    if _update_plan.is_fused_type(optimizer):  # It wraps nothing, and this is asked at every step.
        return
    for value in list(getattr(optimizer, "__dict__", {}).values()):
        for item in value if type(value) in (list, tuple) else (value,):
            if isinstance(item, torch.optim.Optimizer) and id(item) not in seen:
                yield from with_wrapped(item, seen)


def keep_state_in_fp32(optimizer: Any) -> None:
    """Widen the state that it has now, and see that `load_state_dict` does not round what it loads."""
    own = vars(optimizer)
    is_new = not own.get(_HOOKED)
    if is_new and runs_load_hooks(optimizer):
        own[_HOOKED], loader = True, _Loader()
        optimizer.register_load_state_dict_pre_hook(loader.keep)
        optimizer.register_load_state_dict_post_hook(loader.restore, prepend=True)
    if chooses_half_state(optimizer):
        if is_new:
            _check_loaded_choice(optimizer)
    elif not own.get(_CHECKED):
        check_state(optimizer)
        own[_CHECKED] = _update_plan.is_fused_type(optimizer)  # Others may make half state for a new group.


def chooses_half_state(optimizer: Any) -> bool:
    """Whether it makes half state even for fp32 weights: by an option such as `momentum_dtype`, or as was seen."""
    options = (*getattr(optimizer, "defaults", {}).values(), *vars(optimizer).values())
    return _MAKES_HALF in vars(optimizer) or any(isinstance(each, torch.dtype) and each in HALF for each in options)


def note_half_state(optimizer: Any) -> None:
    """After a step on fp32 weights."""
    for each in with_wrapped(optimizer, set()):
        if _half_state_in(each):
            vars(each)[_MAKES_HALF] = True


def _half_state_in(optimizer: Any) -> bool:
    states = (state for param, state in getattr(optimizer, "state", {}).items() if trains_in_half(param))
    return any(getattr(each, "dtype", None) in HALF for state in states for each in tree_leaves(state))


def _check_loaded_choice(optimizer: Any) -> None:
    """torch has cast all its loaded state to half, and nothing tells which of it was meant to be."""
    if _half_state_in(optimizer) and _MAKES_HALF not in vars(optimizer):
        warn(f"the state of {type(optimizer).__name__} may have been rounded to half when it was loaded. {_ATTACH}.")


def check_state(optimizer: Any) -> None:
    """Widen state that is in half. In fp16 a loaded moment has underflowed by now, so that is refused."""
    found, rounded = [], None
    for param, state in optimizer.state.items():
        if not (trains_in_half(param) and isinstance(state, dict)):
            continue
        for name, value in state.items():
            if isinstance(value, torch.Tensor) and value.dtype in HALF:
                was_loaded = float(state.get("step", 1)) != 0
                found.append((state, name, not was_loaded))
                if was_loaded and (rounded is None or value.dtype is FP16):
                    rounded = name, value.dtype
    if rounded is not None:
        problem = f"{rounded[0]!r} was rounded to {rounded[1]} when it was loaded"
        if rounded[1] is FP16:
            raise UsageError(
                f"Optimizer state must stay fp32 for half weights, but {problem}. {_ATTACH}, and load again."
            )
        warn(f"the optimizer's {problem}. Training goes on, but not bit for bit as it would have. {_ATTACH}.")
    for state, name, unused in found:
        state[name] = state[name].float()
        if unused and name == "sum" and "initial_accumulator_value" in optimizer.defaults:
            state[name].fill_(optimizer.defaults["initial_accumulator_value"])  # Adagrad's, made in half.


class _Loader:
    """A pair of hooks that put the saved values back, after `load_state_dict` has cast them to each weight's dtype."""

    def __init__(self) -> None:
        self._saved: dict[str, Any] = {}

    def keep(self, optimizer: Any, saved: dict[str, Any]) -> None:
        self._saved = saved

    def restore(self, optimizer: Any) -> None:
        saved, self._saved = self._saved, {}
        keeps_dtypes = chooses_half_state(optimizer)
        keys = [key for group in saved.get("param_groups", ()) for key in group["params"]]
        for key, param in zip(keys, params_of(optimizer), strict=False):
            if param.dtype not in HALF:
                continue

            def widen(value: Any, device: torch.device = param.device) -> Any:
                floating = isinstance(value, torch.Tensor) and value.is_floating_point()
                return value.to(device, value.dtype if keeps_dtypes else FP32, copy=True) if floating else value

            for name, value in (saved["state"].get(key) or {}).items():
                if name != "step":
                    optimizer.state[param][name] = tree_map(widen, value)
