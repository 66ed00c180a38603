"""Tells whether anything on the host has changed that a CUDA graph has frozen."""

from __future__ import annotations

import itertools
import operator
import pickle
import random
import sys
import zlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from ampfx._errors import is_users_hook
from ampfx._torch.autograd import hooks_of
from ampfx._torch.ops import enabled_attention_kernels
from ampfx._torch.tensors import guard_metadata, is_plain, versions_of
from ampfx.replay._reach import Place, Reach
from ampfx.replay._values import ATOMS
from ampfx.rules._modes import current_scope

_LARGEST_ARRAY = 1 << 20  # Bytes. A larger one is data, which reaches the device only by a copy that waits.


class _Probe(NamedTuple):
    """Some objects, and a way to read a number or a list from each of them at once."""

    read: Callable[[Any], Iterable[Any]]
    objects: list[Any]
    places: list[Place]
    expected: list[Any]


class HostState:
    """All that is in a `Reach`, as it is now. The usual test of it makes no Python call for each object."""

    def __init__(self, reach: Reach) -> None:
        self._slots, self._containers = reach.slots, reach.containers
        self._views = [_view_of(each) for each, _ in reach.containers if len(each)]
        self._empty = [each for each, _ in reach.containers if not len(each)]
        self._contents = [list(_view_of(each)) for each, _ in reach.containers]
        self._items = self._items_now()

        plain = [pair for pair in reach.tensors if is_plain(pair[0])]
        self._on_device = [pair for pair in plain if pair[0].is_cuda]
        self.tensors = [tensor for tensor, _ in self._on_device]
        self.weights = [each for each in self.tensors if each.requires_grad and each.is_leaf]
        self._hooks = self._hooks_now()
        self._has_metadata = guard_metadata(self.tensors) if self.tensors else lambda: True
        arrays = [pair for pair in reach.arrays if pair[0].nbytes <= _LARGEST_ARRAY]
        self._probes = [
            _probe(lambda tensors: map(torch.Tensor.data_ptr, tensors), self._on_device),
            _probe(lambda tensors: map(operator.attrgetter("requires_grad"), tensors), self._on_device),
            _probe(versions_of, [pair for pair in plain if not pair[0].is_cuda]),
            _probe(lambda arrays: [zlib.crc32(each.tobytes()) for each in arrays], arrays),
        ]

    def _items_now(self) -> list[Any]:
        return [*[read() for read, _ in self._slots], *itertools.chain.from_iterable(self._views)]

    def _hooks_now(self) -> list[Any]:
        return list(filter(is_users_hook, hooks_of(*self.weights)))

    def change(self) -> Place | None:
        """The place of something that has changed."""
        items = self._items_now()
        if (
            len(items) != len(self._items)
            or not all(map(operator.is_, items, self._items))
            or any(map(len, self._empty))
        ):
            place = self._changed_item(items)
            if place is not None:
                return place
        for read, objects, places, expected in self._probes:
            if (found := list(read(objects))) != expected:
                return next(place for place, *pair in zip(places, found, expected, strict=True) if operator.ne(*pair))
        if self._hooks_now() != self._hooks or not self._has_metadata(*self.tensors):
            return Place("the hooks or the layout of a tensor", self._on_device[0][1].source)
        return None

    def _changed_item(self, items: list[Any]) -> Place | None:
        """Another object may have taken the place of an equal one, which is no change."""
        for (_, place), now, before in zip(self._slots, items, self._items, strict=False):
            if not _is_same(now, before):
                return place
        for (container, place), contents in zip(self._containers, self._contents, strict=True):
            if len(container) != len(contents):
                return place
            keys = container if isinstance(container, dict) else itertools.count()
            for key, now, before in zip(keys, _view_of(container), contents, strict=False):
                if now is not before and not _is_same(now, before):
                    return place.below(key)
        self._items = items
        return None


def _view_of(container: Any) -> Any:
    return dict.values(container) if isinstance(container, dict) else container


def _probe(read: Callable[[Any], Iterable[Any]], pairs: list[tuple[Any, Place]]) -> _Probe:
    objects = [each for each, _ in pairs]
    return _Probe(read, objects, [place for _, place in pairs], list(read(objects)))


def _is_same(one: Any, other: Any) -> bool:
    if type(one) is tuple and type(other) is tuple:
        return len(one) == len(other) and all(map(_is_same, one, other))
    return one is other or (type(one) is type(other) and isinstance(one, ATOMS) and one == other)


def torchs_settings() -> tuple[Any, ...]:
    """Those that choose kernels or dtypes."""
    scope = current_scope()
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        torch.get_default_dtype(),
        torch.backends.cuda.matmul.fp32_precision,
        torch.are_deterministic_algorithms_enabled(),
        tuple(enabled_attention_kernels()),
        scope and scope.key,
    )


def random_states(generators: list[Any]) -> list[Any]:
    """Those of the host's default generators, and of any of these that are the host's."""
    torchs = [each for each in (torch.default_generator, *generators) if isinstance(each, torch.Generator)]
    others = [each for each in generators if not isinstance(each, (torch.Generator, random.SystemRandom))]
    numpy = sys.modules.get("numpy.random")
    states = pickle.dumps((random.getstate(), numpy and numpy.get_state(), others))
    return [states, *(each.get_state().tolist() for each in torchs if each.device.type == "cpu")]
