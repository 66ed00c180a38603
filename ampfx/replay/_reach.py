"""Finds all on the host that a function may read or change.

The user's own code is followed name by name: of `self.model(x)`, only the attribute `model` counts. An object that is
then called or passed on counts whole, with all that it holds. A library's code is not followed, and its objects count
whole. So too much may be found, which costs replays, and never gives a wrong result.
"""

from __future__ import annotations

import collections
import dis
import functools
import inspect
import logging
import random
import site
import sysconfig
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LRScheduler

from ampfx._errors import is_library_file
from ampfx._sources import Source
from ampfx._torch.modules import is_fully_sharded
from ampfx.replay._obstacles import Obstacle
from ampfx.replay._values import ATOMS

_MOST_OBJECTS = 500_000
_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), "<frozen")
_OPAQUE_MODULES = ("ampfx.", "torch._dynamo.", "torch._inductor.")
_ATTRIBUTE_OPS = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR")
_CALLED_UNNAMED = ("forward", "backward", "__call__", "__getitem__", "__enter__", "__exit__")
_CLOCKS = ("time", "datetime")
_EVER_NEW = "gives something new at each use. Use it outside, and pass a tensor"
_SENT_TO_REPLAYS = ("lr", "betas", "momentum", "eps", "weight_decay")
_MISSING = object()


class Place(NamedTuple):
    """How the code gets to an object, and the line where it sets out."""

    path: str
    source: Source

    def below(self, name: object) -> Place:
        is_hidden = name in ("_modules", "_parameters", "_buffers")
        return self if is_hidden else Place(f"{self.path}.{name}" if isinstance(name, str) else self.path, self.source)


def first_line(function: Any) -> Source:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return Source() if code is None else Source(code.co_filename, code.co_firstlineno)


def _chains(code: types.CodeType) -> Iterator[tuple[bool, str, list[str], Source]]:
    """Each use of a variable: whether it is global, its name, and the attributes that are then taken in a row."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("EXTENDED_ARG", "MAKE_CELL")]
    lines = {offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2)}
    for at, step in enumerate(steps):
        if any(word in step.opname for word in ("GLOBAL", "DEREF", "FAST")):
            attributes: list[str] = []
            source = Source(code.co_filename, lines.get(step.offset) or code.co_firstlineno)
            while steps[at + len(attributes) + 1].opname in _ATTRIBUTE_OPS:
                attributes.append(steps[at + len(attributes) + 1].argval)
            *others, last = step.argval if isinstance(step.argval, tuple) else [step.argval]
            yield from ((False, name, [], source) for name in others)
            yield "GLOBAL" in step.opname, last, attributes, source
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _chains(constant)


class Reach:
    """The variables, containers, tensors and other objects that a function gets to, given these objects."""

    def __init__(self, function: Callable[..., Any], objects: list[Any]) -> None:
        self.slots: list[tuple[Callable[[], Any], Place]] = []
        """Single variables and attributes, each as a function that reads it."""
        self.containers: list[tuple[Any, Place]] = []
        self.tensors: list[tuple[torch.Tensor, Place]] = []
        self.arrays: list[tuple[Any, Place]] = []
        self.schedulers: list[LRScheduler] = []
        self.generators: list[Any] = []
        """Of random numbers: torch's, NumPy's and Python's."""
        self.files: set[str] = set()
        """Those of the user's code."""
        self.obstacle: Obstacle | None = None
        self.names: dict[str, Source] = dict.fromkeys(_CALLED_UNNAMED, first_line(function))
        """Each attribute or global that the user's code names, with a line that does."""

        self._package = (getattr(function, "__module__", None) or "").partition(".")[0]
        self._seen: dict[Any, Any] = {}
        self._waiting: collections.deque[tuple[Any, Place]] = collections.deque()
        self._classes: dict[type, Place] = {}
        self._groups: list[tuple[dict[str, Any], Place]] = []
        self._iterator: Place | None = None
        self._start(function, objects)
        while self._waiting and self.obstacle is None:
            self._visit(*self._waiting.popleft())
            if not self._waiting:
                self._add_named_members()
            if not self._waiting:
                self._add_groups()
        self._seen.clear()
        if self._iterator is not None and "next" in self.names:
            self._refuse(f"{self._iterator.path} {_EVER_NEW}", Place("", self.names["next"]))

    def _start(self, function: Any, objects: list[Any]) -> None:
        inner, source = inspect.unwrap(function), first_line(function)
        is_method = inspect.isfunction(inner) and inner.__code__.co_varnames[:1] == ("self",) and bool(objects)
        if is_method:
            self._follow_function(inner, objects[0])
        self._add(function, Place(getattr(function, "__name__", "it"), source))
        for each in objects[is_method:]:
            self._follow(each, [], Place(f"its {type(each).__name__}", source))

    def _is_new(self, *things: Any) -> bool:
        key = tuple(each if isinstance(each, str) else id(each) for each in things)
        return self._seen.setdefault(key, things) is things

    def _is_users(self, module: str | None, file: str | None) -> bool:
        if not file or is_library_file(file):
            return False
        return (module or "").partition(".")[0] == self._package or not file.startswith(_INSTALLED)

    def _is_users_function(self, value: Any) -> bool:
        return isinstance(value, types.FunctionType) and self._is_users(value.__module__, value.__code__.co_filename)

    def _refuse(self, reason: str, place: Place) -> None:
        self.obstacle = self.obstacle or Obstacle(reason, place.source)

    def _add(self, value: Any, place: Place) -> None:
        if not isinstance(value, ATOMS) and value is not _MISSING and self._is_new(value):
            self._waiting.append((value, place))
            if len(self._seen) > _MOST_OBJECTS:
                self._refuse(f"{place.path} holds too many objects to watch. Give it only what it needs", place)

    def _read(self, table: Any, name: str, place: Place) -> Any:
        if self._is_new(table, name):
            self.slots.append((functools.partial(table.get, name, _MISSING), place))
        return table.get(name, _MISSING)

    def _follow_function(self, function: types.FunctionType, owner: Any = _MISSING) -> None:
        """`owner` is its `self`."""
        if not self._is_new(function, owner):
            return
        code = function.__code__
        self.files.add(code.co_filename)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for is_global, name, attributes, source in _chains(code):
            place = Place(name, source)
            for each in (name, *attributes) if is_global else attributes:
                self.names.setdefault(each, source)
            if owner is not _MISSING and (name == "super" or name in code.co_varnames[:1]):
                self._follow(owner, attributes, place)
            elif is_global:
                self._follow(self._read(function.__globals__, name, place), attributes, place)
            elif name in cells:
                self.slots.append((read := functools.partial(_contents, cells[name]), place))
                self._follow(read(), attributes, place)
        for name in code.co_names:  # Such as those that are taken of a call's result.
            self.names.setdefault(name, first_line(function))
        self._add((function.__defaults__, function.__kwdefaults__), Place(function.__name__, first_line(function)))

    def _follow(self, value: Any, attributes: list[str], place: Place) -> None:
        """Go from an object through these attributes, as far as it is certain where they lead."""
        is_module = isinstance(value, types.ModuleType)
        home = value.__name__ if is_module else getattr(value, "__module__", None) if callable(value) else None
        if home in _CLOCKS or isinstance(value, Iterator):
            self._refuse(f"{place.path} {_EVER_NEW}", place)
        elif not attributes or _is_opaque(value) or (is_module and not self._is_users(home, _file_of(value))):
            self._add(value, place)
        else:
            (name, *rest), own = attributes, getattr(value, "__dict__", {})
            member = inspect.getattr_static(value, name, None)
            method = member.fget if isinstance(member, property) else member
            if name in own and own[name] is member:
                self._follow(self._read(own, name, place.below(name)), rest, place.below(name))
            elif self._is_users_function(method) and not hasattr(method, "__wrapped__") and not rest:
                self._follow_function(method, value)  # type: ignore[arg-type]
                if member is not method:  # What a property gives is used in ways that this cannot follow.
                    self._add(value, place)
            else:
                self._add(value, place)

    def _visit(self, value: Any, place: Place) -> None:
        """Take an object whole."""
        if isinstance(value, (types.FunctionType, staticmethod, classmethod)) or _is_opaque(value):
            if self._is_users_function(value):
                self._follow_function(value)  # type: ignore[arg-type]
            self._add(getattr(value, "__dict__", {}).get("__wrapped__", getattr(value, "__func__", None)), place)
        elif isinstance(value, types.MethodType) and self._is_users_function(value.__func__):
            self._follow_function(value.__func__, value.__self__)  # type: ignore[arg-type]
        elif isinstance(value, (types.MethodType, types.BuiltinMethodType)):
            self._add((value.__self__, getattr(value, "__func__", None)), place)
        elif isinstance(value, functools.partial):
            self._add((value.func, value.args, value.keywords), place)
        elif isinstance(value, property):
            self._add(value.fget, place)
        elif isinstance(value, type):
            for base in value.__mro__:
                if self._is_users(base.__module__, _file_of(inspect.getmodule(base))):
                    self._classes.setdefault(base, place)
        elif isinstance(value, LRScheduler):  # A replay steps it, and reads the options that it has set.
            self.schedulers.append(value)
        elif isinstance(value, (torch.Generator, random.Random)) or type(value).__module__.startswith("numpy.random"):
            self.generators.append(value)
        elif isinstance(value, Iterator):
            self._iterator = place
        elif isinstance(value, DistributedDataParallel) or (
            isinstance(value, torch.nn.Module) and is_fully_sharded(value)
        ):
            self._refuse(f"{place.path} is shared with other ranks, whose steps are not replayed", place)
        elif not isinstance(value, (types.ModuleType, logging.Logger)):
            self._visit_data(value, place)

    def _visit_data(self, value: Any, place: Place) -> None:
        if isinstance(value, torch.Tensor):
            self.tensors.append((value, place))
            if type(value) in (torch.Tensor, torch.nn.Parameter):
                return
        elif type(value).__name__ == "ndarray":
            self.arrays.append((value, place))
        elif isinstance(value, torch.optim.Optimizer):
            self._groups += [(group, place) for group in value.param_groups if self._is_new(group)]
        elif isinstance(value, (dict, list, set, collections.deque, tuple, frozenset)):
            if not isinstance(value, (tuple, frozenset)):
                self.containers.append((value, place))
            for key, item in dict.items(value) if isinstance(value, dict) else enumerate(value):
                if not isinstance(item, ATOMS):
                    self._add(item, place.below(key))
        self._add(type(value), place)
        self._add(getattr(value, "__dict__", None) if type(value) is not collections.OrderedDict else None, place)
        for name in _slot_names(type(value)):
            self.slots.append((read := functools.partial(getattr, value, name, None), place.below(name)))
            self._add(read(), place.below(name))

    def _add_named_members(self) -> None:
        """Of the user's classes, the methods and attributes that any code so far has named."""
        for kind, place in self._classes.items():
            for name in vars(kind).keys() & self.names.keys():
                if self._is_new(kind, name):
                    self._add(self._read(vars(kind), name, place.below(name)), place.below(name))

    def _add_groups(self) -> None:
        """A step's options are sent to each replay, and so may change, unless the function itself reads them."""
        are_read = not self.names.keys().isdisjoint(["param_groups", "get_last_lr"])
        while self._groups:
            group, place = self._groups.pop()
            is_on_device = isinstance(group.get("lr"), torch.Tensor) and group["lr"].is_cuda
            for name, value in group.items():
                is_frozen = (name == "momentum" and not value) or (name in ("lr", "weight_decay") and is_on_device)
                if are_read or is_frozen or name not in _SENT_TO_REPLAYS:
                    self._add(self._read(group, name, place.below(name)), place.below(name))


def _is_opaque(value: Any) -> bool:
    """ampfx's own state is put right after each replay, and a compiler's does not change what it computes."""
    home = f"{type(value).__module__}."
    is_watched = isinstance(value, (torch.nn.Module, torch.optim.Optimizer)) or home.startswith("ampfx.cli.")
    return home.startswith(_OPAQUE_MODULES) and not is_watched


def _file_of(module: Any) -> str | None:
    """A notebook has none, and is the user's."""
    return "<main>" if getattr(module, "__name__", None) == "__main__" else getattr(module, "__file__", None)


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return _MISSING


def _slot_names(kind: type) -> list[str]:
    bases = (base for base in kind.__mro__ if "__slots__" in vars(base))
    return [name for base in bases for name, each in vars(base).items() if isinstance(each, types.MemberDescriptorType)]
