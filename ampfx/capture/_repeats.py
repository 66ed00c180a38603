"""Traces like modules once. A later one's call repeats the first one's nodes, on its own weights.

    h = block_0(x)      # traced, and kept as a sample
    h = block_1(h)      # repeated(h, *weights of block_1), which the backend expands

The passes then see the graph that tracing every call would have given. A call that changes an object is traced as
usual, and the modules in it may still be repeated. The exception is an argument, such as a cache, of which only
methods are called: the sample is given a stand-in for it, which tells of each call.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ampfx._torch.dynamo import constant_folded, in_functorch_transform, traced_pass
from ampfx._torch.modes import autocast_devices
from ampfx._torch.ops import enabled_attention_kernels
from ampfx._torch.side_effects import changed_variables
from ampfx._torch.traced_calls import NotRepeatableError, TracedCall
from ampfx._torch.variables import (
    Variable,
    flatten,
    is_ordinary,
    object_in,
    reachable_from,
    traced_local,
    variable_for_object,
)
from ampfx.capture._eager_rules import EagerRules
from ampfx.capture._samples import Method, Recording, Sample, Steps, form_of, marks_of
from ampfx.capture._traced import is_left_to_own_compile, traced_line
from ampfx.capture._twins import Plan
from ampfx.rules._modes import author_key, current_scope
from ampfx.rules._operands import Args, Kwargs


class _Thread(threading.local):
    """What each thread has for itself: the repeats of the capture that it is running."""

    repeats: Any = None


_THREAD = _Thread()


class _Arguments(NamedTuple):
    """What a call was given."""

    leaves: list[Variable]
    spec: Any
    operands: dict[Node, Variable]
    """Its tensors, and its sizes that vary."""
    objects: dict[int, type]
    """By place among the leaves."""
    setting: tuple[Any, ...]
    context: tuple[Any, ...]
    """All else but the module that may steer the trace, and the caller's line, which a node keeps."""


class _Open(NamedTuple):
    """A call that is being traced, or repeated."""

    key: tuple[Any, ...]
    arguments: _Arguments
    recording: Recording | None = None
    steps: Steps | None = None


class Repeats:
    """The samples of one capture."""

    def __init__(self, root: torch.nn.Module, rules: EagerRules, refused: set[type]) -> None:
        self._counts = collections.Counter(type(each) for each in root.modules() if not _is_single_op(each))
        self._rules = rules
        self._refused = refused
        """The model's classes of modules that get no stand-in, and of objects that have none. `object` stops all."""
        self._at_stake: set[type] = set()
        """What is refused if the trace ends now. A stand-in, or a part of a repeat, cannot be taken back."""
        self._pass: Any = None
        self._called: set[torch.nn.Module] = set()
        self._samples: dict[tuple[Any, ...], list[Sample]] = {}
        self._repeated: dict[int, Plan] = {}
        self._open: list[_Open] = []

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        before, _THREAD.repeats = _THREAD.repeats, self
        try:
            yield
        finally:
            _THREAD.repeats = before

    def must_start_again(self) -> bool:
        """After a try at the capture: whether a stand-in may have spoilt it. The next try does without."""
        is_spoilt = not self._at_stake <= self._refused
        self._refused |= self._at_stake
        return is_spoilt

    def stop(self) -> bool:
        """After a crash: have the model do without repeats, if it may have been their fault."""
        has_tried = bool(self._open) and object not in self._refused
        self._refused |= {object} if has_tried else set()
        return has_tried

    def start(self, key: int, depth: int) -> tuple[int, Any]:
        """The call's number, and its arguments if it is to be traced as a sample. Its number is -1 if it is neither."""
        if self._pass is not traced_pass():  # Dynamo starts again after it has met a graph break.
            self._pass, self._called, self._samples, self._repeated = traced_pass(), set(), {}, {}
        module = traced_local("module").value
        # One module that is called again and again is a loop, which the capture's limits must see.
        is_new = self._counts[type(module)] > 1 and module not in self._called
        self._called.add(module)
        if is_new and object not in self._refused and not in_functorch_transform() and not is_left_to_own_compile():
            call = TracedCall(traced_local("module"))
            with contextlib.suppress(NotRepeatableError):
                return self._start(call, self._arguments_of(call, key, depth))
        return -1, None

    def _start(self, call: TracedCall, arguments: _Arguments) -> tuple[int, Any]:
        number, leaves = len(self._open), list(arguments.leaves)
        key = type(call.module), marks_of(arguments.operands, self._rules), arguments.setting, arguments.context
        if arguments.objects:
            self._at_stake.add(type(call.module))
        for sample in self._samples.get(key, ()):
            with contextlib.suppress(NotRepeatableError):
                steps = sample.repeat(call, arguments.operands, self._rules)
                self._repeated[id(call.module)] = sample.plan
                self._open.append(_Open(key, arguments, steps=steps))
                return number, None
        for place, kind in arguments.objects.items():
            stand_in: Any = object.__new__(_stand_in_class(kind))
            vars(stand_in)["_ampfx_place"] = number, place
            leaves[place] = variable_for_object(stand_in)
        self._open.append(_Open(key, arguments, Recording(call, list(arguments.operands), self._rules)))
        return number, arguments.spec.unflatten(leaves) if arguments.objects else ()

    def _arguments_of(self, call: TracedCall, key: int, depth: int) -> _Arguments:
        leaves, spec = flatten(traced_local("arguments"))
        operands: dict[Node, Variable] = {}
        objects = {at: type(value) for at, each in enumerate(leaves) if (value := object_in(each)) is not None}
        if objects and (len(objects) > 1 or not self._can_stand_in(type(call.module), *objects.values())):
            raise NotRepeatableError
        forms = [objects.get(at) or form_of(each, operands) for at, each in enumerate(leaves)]
        inputs = [node for node in operands if node.op == "placeholder"]  # The module may hold those too.
        context = str(spec), *forms, *inputs, call.surroundings(list(operands)), traced_line()
        return _Arguments(leaves, spec, operands, objects, _setting(key, depth), context)

    def _can_stand_in(self, owner: type, kind: Any) -> bool:
        is_plain = is_ordinary(kind) and kind.__getattribute__ is object.__getattribute__
        return is_plain and not issubclass(kind, _StandIn) and self._refused.isdisjoint((owner, kind))

    def finish(self, number: int, key: int, depth: int) -> None:
        """After a call has been traced that may be a sample."""
        found, result = self._open[number], traced_local("result")
        assert found.recording is not None
        if found.arguments.objects:
            older = [each for each in changed_variables() if each.source is not None]
            kept = map(object_in, reachable_from([result, traced_local("arguments"), *older]))
            if any(isinstance(each, _StandIn) for each in kept):
                raise NotRepeatableError
        self._close(found.arguments)
        with contextlib.suppress(NotRepeatableError):
            after = self._arguments_of(found.recording.call, key, depth)
            if (after.setting, after.context) == found.key[2:]:
                self._samples.setdefault(found.key, []).append(found.recording.finish(result, self._repeated))
        found.recording.guard_on_attributes()

    def next_step(self, number: int, is_first: bool) -> tuple[Any, ...]:
        """Of a repeat: an object, the name of its method and the arguments, or at the end the result alone."""
        found = self._open[number]
        assert found.steps is not None
        method, given = found.steps.send(None if is_first else traced_local("result"))
        if method is None:
            self._close(found.arguments)
            return (given,)
        return found.arguments.leaves[method.place], method.name, *given

    def _close(self, arguments: _Arguments) -> None:
        if arguments.objects:
            self._at_stake.discard(type(traced_local("module").value))

    def enter_method(self, name: str, key: int, depth: int) -> tuple[Any, ...]:
        """A stand-in's: the object itself, and the arguments."""
        number, place = vars(traced_local("self").value)["_ampfx_place"]
        found: Any = self._open[number]
        if _setting(key, depth) != found.arguments.setting:  # A repeat calls the method in the setting of the call.
            raise NotRepeatableError
        args, kwargs = found.recording.end_stretch(traced_local("arguments"), Method(place, name))
        return found.arguments.leaves[place], args, kwargs

    def leave_method(self) -> None:
        found: Any = self._open[vars(traced_local("self").value)["_ampfx_place"][0]]
        found.recording.start_stretch(traced_local("result"))

    def refuse_object(self) -> None:
        """More than its methods is used."""
        self._at_stake.add(type(traced_local("self").value).__bases__[1])
        raise NotRepeatableError


def _setting(key: int, depth: int) -> tuple[Any, ...]:
    """The policy, and torch's own switches that traced code can turn."""
    autocast = [(device, torch.get_autocast_dtype(device)) for device in autocast_devices()]
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), *autocast, *enabled_attention_kernels()
    return author_key(key, depth), *modes


def _is_single_op(module: torch.nn.Module) -> bool:
    """Such a one is traced as quickly as it is repeated."""
    return type(module).__module__.startswith("torch.") and not any(True for _ in module.children())


# Dynamo traces the functions below, and runs these. They read their caller's locals by name.
_start = constant_folded(lambda *args: _THREAD.repeats.start(*args) if _THREAD.repeats else (-1, None))
_finish = constant_folded(lambda *args: _THREAD.repeats.finish(*args))
_next_step = constant_folded(lambda *args: _THREAD.repeats.next_step(*args))
_enter_method = constant_folded(lambda *args: _THREAD.repeats.enter_method(*args))
_leave_method = constant_folded(lambda: _THREAD.repeats.leave_method())
_refuse_object = constant_folded(lambda: _THREAD.repeats.refuse_object())


def trace_forward(
    scope: Any, invoke: Callable[..., Any], module: torch.nn.Module, arguments: tuple[Args, Kwargs]
) -> Any:
    """Trace `invoke(module, args, kwargs)`, or repeat an earlier trace."""
    number, with_stand_ins = _start(scope.key, scope.depth)
    if number < 0:
        return invoke(module, *arguments)
    if with_stand_ins is not None:
        result = invoke(module, *(with_stand_ins or arguments))
        _finish(number, scope.key, scope.depth)
        return result
    step = _next_step(number, True)
    while len(step) > 1:
        result = getattr(step[0], step[1])(*step[2], **step[3])
        step = _next_step(number, False)
    return step[0]


class _StandIn:
    """The first base of a stand-in's class. The second is the object's, so that `isinstance` holds."""

    def __init_subclass__(cls) -> None:
        """The class's own hook, which may fill a registry, is not told of this one."""

    def __getattr__(self, name: str) -> Any:
        return _refuse_object() if torch.compiler.is_dynamo_compiling() else object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        _refuse_object()


@functools.lru_cache(maxsize=64)
def _stand_in_class(kind: type) -> type:
    names = [name for name in dir(kind) if name not in vars(_StandIn) and name != "__init__"]
    found = {name: inspect.getattr_static(kind, name) for name in names}
    methods = {name: _told_method(name) for name, value in found.items() if inspect.isfunction(value)}
    # An instance may hide a class's default.
    others = {name: property(_refused) for name in found.keys() - methods if not name.startswith(("__", "_abc"))}
    return type(kind)(kind.__name__, (_StandIn, kind), methods | others)  # type: ignore[misc, no-any-return]


def _refused(self: Any) -> None:
    _refuse_object()


def _told_method(name: str) -> Callable[..., Any]:
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        scope, arguments = current_scope(), (args, kwargs)  # noqa: F841
        target, args, kwargs = _enter_method(name, scope.key, scope.depth)
        result = getattr(target, name)(*args, **kwargs)
        _leave_method()
        return result

    return method
