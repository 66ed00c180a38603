"""Notes on tensors, most for one call of a model. Autograd's records cannot serve: they depend on the grad mode."""

from __future__ import annotations

import enum
import weakref
from collections.abc import Iterable
from typing import Any, Generic, TypeVar

import torch

from ampfx._dtypes import HALF
from ampfx._torch.modules import own_parameters
from ampfx._torch.tensors import base_of, storage_id, with_storage

_Value = TypeVar("_Value")
_WIDE: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()


def mark_wide(params: Iterable[torch.Tensor], *, is_wide: bool = True) -> None:
    """Note for as long as they live that these weights widen a half activation, at O2 too, and may be filters."""
    for param in params:
        if is_wide:
            _WIDE[id(param)] = param
        else:
            _WIDE.pop(id(param), None)


def is_wide(param: torch.Tensor) -> bool:
    return id(param) in _WIDE


class StorageTable(Generic[_Value]):
    """A mapping from tensors, in which all views of one storage are one key. It keeps no tensor alive."""

    def __init__(self) -> None:
        self.entries: dict[int, tuple[weakref.ref[Any], _Value]] = {}

    def get(self, tensor: torch.Tensor) -> _Value | None:
        inner = with_storage(tensor) if self.entries else None
        entry = None if inner is None else self.entries.get(storage_id(inner))
        return None if entry is None or entry[0]() is None else entry[1]

    def set(self, tensor: torch.Tensor, value: _Value) -> None:
        inner = with_storage(tensor)
        if inner is not None:
            self.entries[storage_id(inner)] = weakref.ref(inner.untyped_storage()), value


class Feed(enum.IntEnum):
    """The part that parameters have in a value."""

    DATA = 0  # inputs, buffers and constants alone
    WEIGHTS = 1  # parameters, to which no layer has been applied
    ACTIVATIONS = 2


def evident_feed(tensor: torch.Tensor) -> Feed:
    """As far as the tensor itself shows it."""
    if isinstance(base_of(tensor), torch.nn.Parameter):
        return Feed.WEIGHTS
    return Feed.ACTIVATIONS if tensor.dtype in HALF else Feed.DATA


class Feeds:
    """The `Feed` of the tensors that one call has made, outside graphs or as their results."""

    def __init__(self) -> None:
        self._table: StorageTable[Feed] = StorageTable()
        self.narrowable: StorageTable[bool] = StorageTable()

    def of(self, tensor: torch.Tensor) -> Feed:
        return self._table.get(tensor) or evident_feed(tensor)

    def is_parameter(self, tensor: torch.Tensor) -> bool:
        return evident_feed(tensor) is Feed.WEIGHTS

    def is_narrowable(self, tensor: torch.Tensor) -> bool:
        base = base_of(tensor)
        return not is_wide(base) if isinstance(base, torch.nn.Parameter) else bool(self.narrowable.get(tensor))

    def mark(self, tensor: torch.Tensor, feed: Feed) -> None:
        is_evident = feed is Feed.ACTIVATIONS and tensor.dtype in HALF
        if feed and not is_evident and (tensor.is_floating_point() or tensor.is_complex()):
            self._table.set(tensor, feed)

    def mark_weights(self, module: torch.nn.Module) -> None:
        """`functional_call`, FSDP and hooks such as `weight_norm`'s put plain tensors in the place of parameters."""
        weight = vars(module).get("weight")
        if isinstance(weight, torch.Tensor):
            self.mark(weight, Feed.WEIGHTS)
        for param in own_parameters(module).values():
            if param is not None and not isinstance(param, torch.nn.Parameter):
                for each in module.parameters():
                    self.mark(each, Feed.WEIGHTS)
                return


class FeedsByAutograd(Feeds):
    """For an outer compiler, which traces each op several times, on tensors of its own that nothing can mark."""

    def of(self, tensor: torch.Tensor) -> Feed:
        return Feed.WEIGHTS if self.is_parameter(tensor) else Feed.DATA

    def is_parameter(self, tensor: torch.Tensor) -> bool:
        """Any value that a parameter feeds may be one, since some traces lose its class."""
        return bool(evident_feed(tensor)) or tensor.requires_grad

    def is_narrowable(self, tensor: torch.Tensor) -> bool:
        return False

    def mark(self, tensor: torch.Tensor, feed: Feed) -> None:
        pass
