"""Keeps an optimizer's state in fp32 although its weights are half, also through `load_state_dict`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from ampfx._dtypes import FP16, FP32, HALF
from ampfx._errors import ArgumentTypeError, UsageError, brief, warn
from ampfx._torch.modules import runs_step_hooks
from ampfx._torch.tensors import tree_map
from ampfx.masters._master_weight import master_of
from ampfx.training import _update_plan

_HOOKED = "_ampfx_hooked"
_CHECKED = "_ampfx_checked"


def params_of(optimizer: Any) -> list[torch.Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def check_optimizer(optimizer: object) -> None:
    if isinstance(optimizer, type) or not (hasattr(optimizer, "param_groups") and hasattr(optimizer, "step")):
        raise ArgumentTypeError(
            f"An optimizer must have param_groups and step, but got {brief(optimizer)}. Pass a torch optimizer, such "
            "as torch.optim.AdamW(model.parameters())."
        )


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


def attach(optimizer: Any) -> None:
    """Keep the state of an optimizer, and of those that it wraps, in fp32."""
    if getattr(optimizer, "__dict__", {}).get(_CHECKED):
        return
    for each in with_wrapped(optimizer, set()):
        if runs_step_hooks(each) and not _update_plan.has_8bit_moments(each):
            if not vars(each).get(_HOOKED):
                vars(each)[_HOOKED] = True
                loader = _Loader()
                each.register_load_state_dict_pre_hook(loader.keep)
                each.register_load_state_dict_post_hook(loader.restore, prepend=True)
            if not vars(each).get(_CHECKED):
                check_state(each)
                vars(each)[_CHECKED] = _update_plan.is_fused_type(each)  # Others may make half state for a new group.


def check_state(optimizer: Any) -> None:
    """Widen state that is in half. In fp16 a loaded moment has underflowed by now, so that is refused."""
    found, rounded = [], None
    for param, state in optimizer.state.items():
        master = master_of(param) if isinstance(param, torch.Tensor) and isinstance(state, dict) else None
        if master is None:
            continue
        for name, value in state.items():
            if isinstance(value, torch.Tensor) and value.dtype in HALF:
                was_loaded = master.exact and float(state.get("step", 1)) != 0
                found.append((state, name, master.exact and not was_loaded))
                if was_loaded and (rounded is None or value.dtype is FP16):
                    rounded = name, value.dtype
    if rounded is not None:
        problem = f"{rounded[0]!r} was rounded to {rounded[1]} when it was loaded"
        fix = "Call scaler.attach(optimizer) before optimizer.load_state_dict(...)"
        if rounded[1] is FP16:
            raise UsageError(f"Optimizer state must stay fp32 at O2, but {problem}. {fix}, and load again.")
        warn(f"the optimizer's {problem}. Training goes on, but not bit for bit as it would have. {fix}.")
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
