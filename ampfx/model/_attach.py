"""Puts wrappers on a module and takes them off again.

Besides those of its own methods, there are overrides of `nn.Module`'s: for DataParallel, for an RNN's check of its
input, and for apex's state dict.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ampfx._dtypes import FP32, HALF
from ampfx._torch.dynamo import never_captured
from ampfx._torch.modules import REPLICATE
from ampfx.model._method_wrapper import MethodWrapper, wrapped_method_names
from ampfx.model._model_state import ATTRIBUTE, ModuleState
from ampfx.model._replica import borrow_wrappers


def attach(state: ModuleState) -> None:
    module, attributes = state.module, vars(state.module)
    attributes[ATTRIBUTE] = state
    if state.is_script:
        if hasattr(module, "forward"):
            attributes["forward"] = MethodWrapper(state, "forward", module.forward)
        return
    names = wrapped_method_names(type(module))  # type: ignore[arg-type]
    if "forward" in attributes and "forward" not in names:  # Its class has none, and the instance was given one.
        names = ("forward", *names)
    for name in names:
        if callable(attributes.get(name, callable)):
            attributes[name] = MethodWrapper(state, name, attributes.get(name))
    for name in (REPLICATE, "check_input") if isinstance(module, torch.nn.RNNBase) else (REPLICATE,):
        attributes[name] = ModuleOverride(state, name, attributes.get(name))


def detach(state: ModuleState) -> None:
    _remove_attributes(vars(state.module))
    state.retire()


def save_in_fp32(state: ModuleState) -> None:
    """Have `state_dict` give half weights in fp32, as apex's did."""
    if state.model.has_half_weights:
        state.model.saves_fp32, attributes = True, vars(state.module)
        attributes["state_dict"] = ModuleOverride(state, "state_dict", attributes.get("state_dict"))


def _remove_attributes(attributes: dict[str, Any]) -> None:
    attributes.pop(ATTRIBUTE, None)
    for name, value in list(attributes.items()):
        if isinstance(value, (MethodWrapper, ModuleOverride)) and value.name == name:
            if value.inner is None:
                del attributes[name]
            else:
                attributes[name] = value.inner


class ModuleOverride:
    """A callable in the place of one of `nn.Module`'s own methods on one instance."""

    def __init__(self, state: ModuleState, name: str, inner: Callable[..., Any] | None) -> None:
        self.state, self.name, self.inner = state, name, inner

    @never_captured
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.state.module
        original = self.inner or getattr(type(module), self.name).__get__(module)
        override = _OVERRIDES.get(self.name)  # A pickle of version 3 or less names others too.
        return original(*args, **kwargs) if override is None else override(self.state, original, *args, **kwargs)


def _state_dict(state: ModuleState, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """With fp32 copies for the half tensors. Tied weights get one."""
    saved = original(*args, **kwargs)
    wide: dict[object, torch.Tensor] = {}
    for key, value in saved.items() if state.model.saves_fp32 and not kwargs.get("keep_vars") else ():
        if key.startswith(kwargs.get("prefix", "")) and isinstance(value, torch.Tensor) and value.dtype in HALF:
            place = value.data_ptr(), value.shape, value.stride()
            saved[key] = wide[place] = wide[place] if place in wide else value.float()
    return saved


def _replicate(state: ModuleState, original: Callable[..., Any]) -> torch.nn.Module:
    """DataParallel's shallow copy must run its own weights, not the original's."""
    replica: torch.nn.Module = original()
    attributes, own = vars(replica), vars(state.module)
    wrappers = {name: value for name, value in own.items() if isinstance(value, MethodWrapper) and value.name == name}
    checks = {name: attributes[name] for name in ("check_input",) if name in attributes}  # It reads no weight.
    _remove_attributes(attributes)
    for name in wrappers:
        attributes.pop(name, None)  # What a wrapper wrapped would hide the class's method.
    attributes |= checks
    borrow_wrappers(replica, state.module, wrappers)
    return replica


def _check_input(state: ModuleState, original: Callable[..., Any], input: torch.Tensor, batch_sizes: Any) -> None:
    """An RNN refuses input that is not in its weights' dtype. Here the op casts both, so only the shape matters."""
    dtype = next(state.module.parameters()).dtype
    mixed = input.dtype is not dtype and {input.dtype, dtype} <= {FP32, *HALF}
    original(torch.empty(input.shape, dtype=dtype, device="meta") if mixed else input, batch_sizes)


_OVERRIDES: dict[str, Callable[..., Any]] = {
    "state_dict": _state_dict,
    REPLICATE: _replicate,
    "check_input": _check_input,
}
