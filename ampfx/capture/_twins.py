"""Tells which modules are twins: built alike, so that they differ only in their tensors' numbers."""

from __future__ import annotations

import collections
import enum
import functools
import inspect
import types
from typing import Any

import torch

from ampfx._torch.modules import own_modules

_FEWEST_BLOCKS = 8
_FEWEST_WEIGHTS = 4  # Entering the graph of a smaller block would cost more than running it.
_BY_VALUE = (type(None), bool, int, float, str, torch.Size, torch.dtype, torch.device)


class Layout:
    """How a module is built."""

    def __init__(self, root: torch.nn.Module) -> None:
        self.modules: list[torch.nn.Module] = []
        self.objects: list[object] = []
        """Those of other classes that it holds. Twins must hold the same one only where it is read."""
        self.places: dict[int, int] = {}
        """By the ids of its modules and tensors, the order in which they were met."""
        self.kind = self._kind_of(root)
        """Equal for twins. An int or a string that has a name may differ too, as a layer's place does."""

    def _kind_of(self, value: Any) -> Any:
        kind = type(value)
        if kind in _BY_VALUE:
            return kind, value
        if kind in (tuple, list):
            return kind, *map(self._kind_of, value)
        if kind in (set, frozenset):
            return kind, frozenset(map(self._kind_of, value))
        if kind in (dict, collections.OrderedDict):
            return kind, *self._named(value)
        if isinstance(value, torch.nn.Module) or kind in (torch.Tensor, torch.nn.Parameter):
            return self.places[id(value)] if id(value) in self.places else self._kind_of_part(value)
        if kind is types.MethodType:
            return value.__func__, self._kind_of(value.__self__)
        if kind is functools.partial:
            return kind, self._kind_of((value.func, value.args, tuple(value.keywords.items())))
        if kind is types.FunctionType and not value.__closure__:
            return value.__code__, id(value.__globals__), self._kind_of(value.__defaults__)
        if kind.__module__.startswith("ampfx."):
            return kind, self._kind_of(getattr(value, "inner", None))
        if inspect.isroutine(value) or isinstance(value, (type, enum.Enum, types.ModuleType)):
            return kind, id(value)
        self.objects.append(value)
        return kind

    def _kind_of_part(self, part: torch.nn.Module | torch.Tensor) -> Any:
        self.places[id(part)] = len(self.places)
        if isinstance(part, torch.nn.Module):
            self.modules.append(part)
        form = () if isinstance(part, torch.nn.Module) else (part.dtype, part.device, part.layout, part.requires_grad)
        own = {name: value for name, value in vars(part).items() if not name.startswith("_dynamo")}
        return type(part), *form, *self._named(own)

    def _named(self, values: dict[Any, Any]) -> list[Any]:
        return [
            (self._kind_of(name), type(value) if type(value) in (int, str) else self._kind_of(value))
            for name, value in values.items()
        ]


def ids_of_blocks(root: torch.nn.Module) -> set[int]:
    """The blocks of each deep stack: many children of one class. Convolutions keep their layout only in one graph."""
    found = set()
    for container in root.modules():
        counts = collections.Counter(map(type, own_modules(container).values()))
        for block in container.children():
            weights = list(block.parameters()) if counts[type(block)] >= _FEWEST_BLOCKS else []
            if len(weights) >= _FEWEST_WEIGHTS and all(weight.ndim < 4 for weight in weights):
                found.add(id(block))
    return found
