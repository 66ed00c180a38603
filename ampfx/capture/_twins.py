"""Twins: modules that are alike in all that a trace has read of one of them, but for their tensors' numbers.

Dynamo guards on the module that it traced, and `TwinGuard` on the others being its twins. Dynamo's own guards for each
block would take a second to build, and with an adapter on each layer longer to check than a token takes to decode.
"""

from __future__ import annotations

import collections
import functools
import itertools
import operator
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import torch

from ampfx._torch.dynamo import dict_version
from ampfx._torch.modules import COMPILED_CALL
from ampfx._torch.traced_calls import NotRepeatableError, Reads
from ampfx._torch.variables import CONSTANTS
from ampfx.rules._modes import current_scope

Plan: TypeAlias = "dict[Any, Plan] | None"
"""What to compare of a value: these of its attributes or items, or if None the value as a whole."""

_CONTAINERS = (tuple, list, dict, collections.OrderedDict)
_FIELDS = {
    functools.partial: ("func", "args", "keywords"),
    types.MethodType: ("__func__", "__self__"),
    types.FunctionType: ("__code__", "__defaults__", "__kwdefaults__", "__closure__", "__module__"),
}
_MISSING = object()
_MOST_WATCHES = 4096


def _items_of(value: Any) -> dict[Any, Any]:
    if isinstance(value, (tuple, list)):
        return dict(enumerate(value))
    if type(value) in _FIELDS:
        return {name: getattr(value, name) for name in _FIELDS[type(value)]}
    return value if isinstance(value, dict) else vars(value)


def plan_for(root: torch.nn.Module, reads: Reads, repeated: dict[int, Plan]) -> Plan:
    """`repeated` has, by id, the plans of modules whose calls were repeats, which Dynamo did not see being read."""
    seen = set()

    def plan_of(value: Any) -> Plan:
        if type(value) in _CONTAINERS or type(value) in _FIELDS:
            items = _items_of(value).items()
            return {
                key: plan_of(each) for key, each in items if not isinstance(each, torch.nn.Module) or reads.has(each)
            }
        names = reads.attributes_of(value)
        if names is None and isinstance(value, torch.nn.Module) and any(each is root for each in value.modules()):
            raise NotRepeatableError  # Through its parent it may have read itself, where a twin would not.
        if names is None or id(value) in seen:
            return None if names is None else {}
        seen.add(id(value))
        return _joined({name: plan_of(vars(value).get(name, _MISSING)) for name in names}, repeated.get(id(value), {}))

    plan = plan_of(root)
    if plan is not None:
        plan.pop(COMPILED_CALL, None)  # The call has passed it, under Dynamo's own guards.
    return plan


def _joined(one: Plan, other: Plan) -> Plan:
    if one is None or other is None:
        return None
    return {key: _joined(one.get(key, {}), other.get(key, {})) for key in one | other}


class Comparison:
    """One of a module with a sample's, by the sample's plan."""

    def __init__(self, sample: torch.nn.Module, module: torch.nn.Module, plan: Plan) -> None:
        self.counterparts: dict[int, Any] = {}
        """By the id of each of the sample's parts, the module's."""
        self.compared: list[Any] = []
        self.are_twins = self._are_alike(sample, module, plan)

    def _are_alike(self, one: Any, other: Any, plan: Plan) -> bool:
        if type(one) is not type(other):
            return False
        if one is other and not (plan and type(one) in _CONTAINERS):  # A list that all share may hold the sample.
            return self.counterparts.setdefault(id(one), other) is other
        if plan is None:
            self.compared += (one, other) if type(one) is set else ()
            return type(one) in (*CONSTANTS, set, frozenset, torch.Size) and bool(one == other)
        self.compared += one, other
        first, second = _items_of(one), _items_of(other)
        if type(one) in _CONTAINERS:
            is_alike = list(first) == list(second)
        else:  # What the sample holds twice, its twin must.
            is_alike = type(one) in _FIELDS or self.counterparts.setdefault(id(one), other) is other
        return is_alike and all(
            self._are_alike(first.get(key, _MISSING), second.get(key, _MISSING), inner) for key, inner in plan.items()
        )


class Watch:
    """A quick test that some objects still have the classes, attributes and items that they had."""

    def __init__(self, objects: Iterable[Any]) -> None:
        found = list({id(each): each for each in objects}.values())
        self._objects = found  # So that no other object gets the id of one.
        self._modules = [each for each in found if isinstance(each, torch.nn.Module)]
        dicts = (each if isinstance(each, dict) else getattr(each, "__dict__", None) for each in found)
        self._dicts = [each for each in dicts if isinstance(each, dict)]
        self._others = [each for each in found if isinstance(each, (list, set))]
        self._items = list(itertools.chain.from_iterable(self._others))
        self._state = self._state_now()

    def _state_now(self) -> list[Any]:
        return [*map(type, self._modules), *map(dict_version, self._dicts), *map(len, self._others)]

    def is_unchanged(self) -> bool:
        items = itertools.chain.from_iterable(self._others)
        return self._state_now() == self._state and all(map(operator.is_, items, self._items))


class _Known(NamedTuple):
    """Modules that have been found to be twins."""

    modules: list[torch.nn.Module]
    way: Watch
    inside: Watch


class TwinGuard:
    """Dynamo calls it on an object that holds a sample's module and its twins. It keeps none of them alive."""

    def __init__(self, plan: Plan, sample: Callable[[Any], list[Any]]) -> None:
        self._plan, self._sample = plan, sample
        self.twins: list[Callable[[Any], list[Any]]] = []
        """Each gives the objects on the way from the holder to a module, and that last."""

    def __call__(self, holder: Any) -> bool:
        method = getattr(current_scope(), "method", None)
        is_kept = method is not None and method.manager is not None and method.module is method.original
        watches = method.manager.watches if is_kept else {}  # type: ignore[union-attr]
        known = watches.pop((self, id(holder)), None)
        if known is None or not (known.way.is_unchanged() and known.inside.is_unchanged()):
            known = self._look(holder, known)
        if known is not None and len(watches) < _MOST_WATCHES:
            watches[self, id(holder)] = known
        return known is not None

    def _look(self, holder: Any, known: _Known | None) -> _Known | None:
        ways = [way(holder) for way in (self._sample, *self.twins)]
        modules, way = [each[-1] for each in ways], Watch(itertools.chain.from_iterable(ways))
        # A block that stores a result in each call is on the way to its parts, which are still the same.
        if known is not None and all(map(operator.is_, modules, known.modules)) and known.inside.is_unchanged():
            return known._replace(way=way)
        found = [Comparison(modules[0], module, self._plan) for module in modules[1:]]
        inside = Watch(part for each in found for part in each.compared)
        return _Known(modules, way, inside) if all(each.are_twins for each in found) else None
