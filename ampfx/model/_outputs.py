"""Converts the floating tensors that a model returns, in their own containers. Other objects are left alone."""

from __future__ import annotations

import collections
import copy
import dataclasses
import types
import weakref
from typing import Any

import torch

from ampfx._dtypes import CASTABLE
from ampfx._errors import is_users_hook
from ampfx._torch.autograd import take_over_hooks
from ampfx._torch.modes import transforms_ops
from ampfx.kernels.runtime._pages import converted


def convert_outputs(value: Any, dtype: torch.dtype, *, parameters: bool = True) -> Any:
    """A container is copied only if something in it changes: the model may still hold it."""
    if isinstance(value, torch.Tensor):
        return _converted(value, dtype, None, parameters)
    seen: dict[int, Any] = {}

    def convert(item: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return _converted(item, dtype, convert, parameters)
        if id(item) not in seen:
            seen[id(item)] = item  # A container may hold itself.
            seen[id(item)] = _converted(item, dtype, convert, parameters)
        return seen[id(item)]

    try:
        return convert(value)
    finally:
        seen.clear()  # `convert` refers to itself, and would keep the outputs until the next garbage collection.


def _converted(value: Any, dtype: torch.dtype, convert: Any, parameters: bool) -> Any:
    if isinstance(value, torch.Tensor):
        changes = value.dtype in CASTABLE and (parameters or not isinstance(value, torch.nn.Parameter))
        if not changes:
            return value
        if torch.compiler.is_dynamo_compiling():
            return value.to(dtype)
        return _copy_with_shared_hooks(value, dtype)
    if isinstance(value, (tuple, list)):
        items = [convert(item) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        if isinstance(value, list) and type(value) is not list:
            copied = copy.copy(value)
            copied[:] = items
            return copied
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if isinstance(value, (dict, collections.UserDict)):
        changed = {key: new for key, old in value.items() if (new := convert(old)) is not old}
        if changed:
            value = copy.copy(value)
            for key, new in changed.items():
                value[key] = new
        return value
    if isinstance(value, types.SimpleNamespace) or (dataclasses.is_dataclass(value) and not isinstance(value, type)):
        names = (
            list(vars(value))
            if isinstance(value, types.SimpleNamespace)
            else [f.name for f in dataclasses.fields(value)]
        )
        changed = {name: new for name in names if (new := convert(old := getattr(value, name, None))) is not old}
        if changed:
            value = copy.copy(value)
            for name, new in changed.items():
                object.__setattr__(value, name, new)  # A dataclass may be frozen.
    return value


def _copy_with_shared_hooks(original: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    result = converted(original, dtype)
    if result is not original and original.grad_fn is not None and result.grad_fn is not None and not transforms_ops():
        hooks = _HooksOfCopy(result)
        original.register_hook(hooks.at_original)
        result.grad_fn.register_prehook(hooks.at_copy)
    return result


class _HooksOfCopy:
    """Runs the hooks of a returned copy on the gradient of its original, which the model's own loss also reads."""

    def __init__(self, copied: torch.Tensor) -> None:
        self._hooks, self._copy, self._dtype = take_over_hooks(copied), weakref.ref(copied), copied.dtype
        self._retained: torch.Tensor | None = None
        """The part of the gradient that `retain_grad` has already added to the copy's."""

    def at_copy(self, grads: tuple[torch.Tensor | None, ...]) -> None:
        self._retained = grads[0] if getattr(self._copy(), "retains_grad", False) else None

    def at_original(self, grad: torch.Tensor | None) -> torch.Tensor | None:
        copied, hooks, retained, self._retained = self._copy(), list(self._hooks.values()), self._retained, None
        retains = copied is not None and copied.retains_grad
        if grad is None or not (hooks or retains):
            return None
        # FSDP's hooks and ampfx's are not worth a copy.
        seen = grad.to(self._dtype) if retains or any(map(is_users_hook, hooks)) else grad
        for hook in hooks:
            seen = seen if (changed := hook(seen)) is None else changed
        if copied is not None and retains:
            earlier = copied.grad if copied.grad is None or retained is None else copied.grad - retained
            copied.grad = seen.clone() if earlier is None else earlier + seen
        return seen.to(grad.dtype)


def reachable_tensors(value: Any, depth: int = 4) -> list[torch.Tensor]:
    """The tensors in any object, its containers and its attributes, to some depth. It changes nothing."""
    if isinstance(value, torch.Tensor):
        return [value]
    if depth == 0 or isinstance(value, (torch.nn.Module, type, types.ModuleType)):
        return []
    items = value.values() if isinstance(value, dict) else value if isinstance(value, (tuple, list)) else None
    if items is None:
        items = getattr(value, "__dict__", {}).values()
    return [tensor for item in items for tensor in reachable_tensors(item, depth - 1)]
