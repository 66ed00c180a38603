"""Converts the floating tensors that a model returns, in their own containers. Other objects are left alone."""

from __future__ import annotations

import collections
import copy
import dataclasses
import types
from collections.abc import Callable
from typing import Any

import torch

from ampfx._dtypes import CASTABLE
from ampfx.kernels.runtime._copies import with_shared_hooks
from ampfx.kernels.runtime._pages import converted


def convert_outputs(value: Any, dtype: torch.dtype, *, parameters: bool = True) -> Any:
    def change(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype not in CASTABLE or (not parameters and isinstance(tensor, torch.nn.Parameter)):
            return tensor
        if torch.compiler.is_dynamo_compiling():
            return tensor.to(dtype)
        return with_shared_hooks(tensor, converted(tensor, dtype))

    return map_tensors(value, change)


def map_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """A container is copied only if something in it changes: the model may still hold it."""
    if isinstance(value, torch.Tensor):
        return change(value)
    seen: dict[int, Any] = {}

    def convert(item: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return _converted(item, change, convert)
        if id(item) not in seen:
            seen[id(item)] = item  # A container may hold itself.
            seen[id(item)] = _converted(item, change, convert)
        return seen[id(item)]

    try:
        return convert(value)
    finally:
        convert = None  # type: ignore[assignment]  # It refers to itself, and would wait for a garbage collection.


def _converted(value: Any, change: Any, convert: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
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
