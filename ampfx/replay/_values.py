"""A function's arguments or results, as the tensors that change from call to call and the form that stays."""

from __future__ import annotations

import collections
import dataclasses
import enum
import numbers
import types
from typing import Any

import torch

from ampfx._torch.tensors import is_plain
from ampfx.kernels.step._batches import is_dense

ATOMS = (numbers.Number, str, bytes, type(None), enum.Enum, range, torch.dtype, torch.device)
"""Immutable, and the same whenever they are equal."""


class Values:
    """All that is in a value, through the containers that `map_tensors` can rebuild."""

    def __init__(self, value: Any) -> None:
        self.tensors: list[torch.Tensor] = []
        self.objects: list[Any] = []
        """Those that are no data, such as a model or `self`."""
        self._places: dict[int, int] = {}
        self.form = self._form_of(value)

    def _form_of(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, torch.Tensor) and not isinstance(value, torch.nn.Parameter):
            if id(value) in self._places:
                return self._places[id(value)]
            self._places[id(value)] = len(self.tensors)
            self.tensors.append(value)
            layout = (value.shape, value.stride()) if is_plain(value) else None
            return kind, layout, value.dtype, value.device, value.requires_grad
        if isinstance(value, (tuple, list)):
            return kind, *map(self._form_of, value)
        if isinstance(value, (dict, collections.UserDict)):
            return kind, *value, *map(self._form_of, value.values())
        if isinstance(value, ATOMS):
            return kind, value
        if kind is types.SimpleNamespace:
            return kind, self._form_of(vars(value))
        if dataclasses.is_dataclass(kind) and not isinstance(value, torch.nn.Module):
            return kind, *(self._form_of(getattr(value, each.name, None)) for each in dataclasses.fields(kind))
        self.objects.append(value)
        return "object", id(value)


def why_not_inputs(tensors: list[torch.Tensor]) -> str | None:
    """Why a graph could not take copies of these in their place."""
    for tensor in tensors:
        if not tensor.is_cuda:
            return f"an argument is on {tensor.device}. Move it to the GPU before the call"
        if tensor.requires_grad:
            return "an argument requires a gradient. Detach it, or make it a Parameter"
        if not is_plain(tensor):
            return "an argument is sparse or nested, or a tensor subclass. Pass an ordinary tensor"
    return None


def stand_in_for(tensor: torch.Tensor) -> torch.Tensor:
    """With its strides, which a compiled graph has been made for, unless those repeat an element."""
    if is_dense(tensor) or 0 in tensor.stride():
        return torch.empty_like(tensor)
    return tensor.new_empty_strided(tensor.shape, tensor.stride())
