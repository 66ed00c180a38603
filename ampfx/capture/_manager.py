"""Runs a model's methods under Dynamo, within bounds. Whatever cannot be captured goes on in the scope."""

from __future__ import annotations

import collections
import contextlib
import gc
import inspect
import itertools
import linecache
import logging
import math
import os
import re
import time
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ampfx._errors import brief, is_library_file, is_own_file
from ampfx._progress import progress
from ampfx._sources import Source, python_stack, users_line
from ampfx._torch.autograd import in_function_forward
from ampfx._torch.frames import (
    Compiler,
    capturing,
    compiler_of,
    count_graph_breaks,
    failure_stack,
    graph_breaks,
    is_crash,
    leave_frame,
)
from ampfx.capture._backend import backend_for
from ampfx.capture._by_block import compiler_of_blocks
from ampfx.capture._leaves import LeafIsReadError
from ampfx.capture._reasons import REPORT, reason_for, reason_for_error
from ampfx.capture._repeats import Repeats
from ampfx.capture._traced import Capture, Limits
from ampfx.optim._half_weights import wide_grads_hidden
from ampfx.passes._pipeline import OPTIONAL, PassError
from ampfx.rules._modes import current_scope
from ampfx.rules._policy import policy_of
from ampfx.rules._probe import trials_without_memory

MOST_CAPTURES = 12
"""Of one function, for one model and device. Training and evaluation at changing shapes take up to 8."""
BASE_OPS, OPS_PER_WEIGHT = 1000, 40
"""A graph may hold BASE_OPS ops, and OPS_PER_WEIGHT more for each parameter tensor. More means an unrolled loop."""
_RECAPTURE_SECONDS, _RECAPTURE_FACTOR = 20.0, 5.0
MOST_SECONDS = 300.0
"""Of processor time, for all the tracing of one model for one compiler. A user's backend compiles on top of that."""

_OUT_OF_TIME = f"capturing this model has used up its {MOST_SECONDS:.0f} s"
_LOGGING_FOLDER = os.path.dirname(logging.__file__) + os.sep
_NUMBERS = itertools.count()


def _start(wrapper: Any, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return wrapper.invoke(module, args, kwargs)


def _new_start(name: str) -> Callable[..., Any]:
    """Dynamo keeps graphs and shape history by code object. With a copy, they are one model's and die with it."""
    code = _start.__code__.replace(co_name=f"ampfx_{next(_NUMBERS)}", co_filename=f"<ampfx {name}>")
    # torch 2.11 wraps a function without a source file in one of its own, which every compiled model shares.
    linecache.cache[code.co_filename] = 0, None, [], code.co_filename
    return types.FunctionType(code, {"__name__": "ampfx_capture", "__builtins__": __builtins__})


def _is_start(code: types.CodeType) -> bool:
    return code.co_filename.startswith("<ampfx ")


def _is_forward(code: types.CodeType, module: torch.nn.Module) -> bool:
    """Whether this is a module's own `forward`, or what Dynamo has made of it to resume after a break."""
    own = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    if own is None or code.co_filename != own.co_filename:
        return False
    is_named = re.fullmatch(rf"(torch_dynamo_resume_in_)*{own.co_name}(_at_\d+)*", code.co_name) is not None
    return is_named and own.co_firstlineno <= code.co_firstlineno <= max(line or 0 for *_, line in own.co_lines())


def _hands_call_on(code: types.CodeType) -> bool:
    """Whether a function is a start, or the wrapper that a decorator has made."""
    is_variadic = code.co_flags & inspect.CO_VARARGS and code.co_flags & inspect.CO_VARKEYWORDS
    return _is_start(code) or bool(is_variadic and set(code.co_freevars) - {"__class__"} and code.co_name != "forward")


@contextlib.contextmanager
def _rare_collections() -> Iterator[None]:
    """Nearly all that a trace allocates lives to its end, and looking for garbage would take a fifth of its time."""
    before = gc.get_threshold()
    gc.set_threshold(before[0] and max(before[0], 1_000_000), *before[1:])
    try:
        yield
    finally:
        gc.set_threshold(*before)


class StartAgainError(Exception):
    """Raised before a method runs, if it is to be entered in another way.

    Either it cannot be the one graph that `fullgraph=True` asks for, or its blocks have a compiler.
    """


class _Target:
    """A compiler that one model's graphs go to, with the functions through which they are captured."""

    def __init__(self, compiler: Compiler, disabled: frozenset[str], *, is_users: bool) -> None:
        self.compiler = compiler
        self.backend = backend_for(compiler.backend, disabled, compiler.is_fullgraph)
        self.takes_own_compiles = is_users or compiler.backend == "inductor"
        """Code with a `torch.compile` of its own joins the graph, as it does under plain torch."""
        self.starts: dict[tuple[type, str], Callable[..., Any] | None] = {}
        self.captures: collections.Counter[tuple[types.CodeType, type, int]] = collections.Counter()
        self.seconds = 0.0
        self.is_refused = False
        """It wants one graph, which a capture has failed to give."""


class CaptureManager:
    """The policy of one transformed model on what Dynamo captures, and its record of what could not be."""

    def __init__(self, lower: Any, disabled: frozenset[str], modules: Callable[[], Iterable[torch.nn.Module]]) -> None:
        self._modules = modules
        self._disabled = disabled
        self._own = _Target(Compiler(lower, is_fullgraph=False), disabled, is_users=False)
        self._users: list[_Target] = []
        self._by_callback: weakref.WeakKeyDictionary[Any, _Target | None] = weakref.WeakKeyDictionary()
        self._regional: weakref.WeakKeyDictionary[torch.nn.Module, _Target] = weakref.WeakKeyDictionary()
        self._outer_starts: dict[tuple[type, str], Callable[..., Any]] = {}
        self._first_seconds: dict[types.CodeType, float] = {}
        self.failures: dict[tuple[str, str, int], str] = {}
        """Why a function gets no new graphs, by file, name and first line."""
        self.first_stop: tuple[Source, str] | None = None
        """Where, and why, a graph first ended before its function did."""
        self.own_compiles: dict[Any, None] = {}
        """The functions and module classes that were left to the model's own `torch.compile`."""
        self.compiled_with_passes: set[type] = set()
        """The classes of the modules that were captured for a user's `torch.compile`."""
        self.warnings: dict[str, str] = {}
        """Crashes of a pass that no graph can do without."""
        self.watches: dict[Any, Any] = {}
        """What each `TwinGuard` has last found of this model."""
        self._left_garbage = False
        self._loops: set[Source] = set()
        self._without_stand_ins: set[type] = set()
        self._broken: set[Any] = set()
        """The functions that have had a graph break, each with the class of its module and the call's signature."""
        self._unrolled: dict[tuple[str, str], str] = {}

    def start_for(self, owner: type, name: str) -> Callable[..., Any] | None:
        """The function through which a method is captured, or None if Dynamo is not available."""
        return _start_in(self._own, owner, name)

    def start_for_users_compile(self, callback: Any, owner: type, name: str) -> Callable[..., Any] | None:
        """Likewise for the `torch.compile` that set this callback. Its backend gets the graphs after the passes."""
        if callback not in self._by_callback:
            compiler = compiler_of(callback)
            self._by_callback[callback] = compiler and self._target_for(compiler)
        target = self._by_callback[callback]
        if target is None:
            return None
        if target.is_refused:
            self.compiled_with_passes.discard(owner)
            return None
        self.compiled_with_passes.add(owner)
        return _start_in(target, owner, name)

    def start_for_blocks_compiler(self, module: torch.nn.Module, name: str) -> Callable[..., Any] | None:
        """Likewise if the module's blocks were compiled one by one. Each would enter Dynamo, and see only itself."""
        target = self._regional.get(module) if self._regional else None
        return None if target is None else _start_in(target, type(module), name)

    def _target_for(self, compiler: Compiler) -> _Target:
        if all(each.compiler != compiler for each in self._users):
            self._users.append(_Target(compiler, self._disabled, is_users=True))
        # Threads that came at once have each added one, and all take the first.
        return next(each for each in self._users if each.compiler == compiler)

    def start_for_running_compiler(self, owner: type, name: str) -> Callable[..., Any]:
        """A frame in which the compiler in force can begin a graph, even if the method is torch's own."""
        if (owner, name) not in self._outer_starts:
            self._outer_starts.setdefault((owner, name), _new_start(name))
        return self._outer_starts[owner, name]

    def decline(self, target: _Target, code: types.CodeType, scope: Any) -> Any:
        """The answer for a frame that is to get no graph, or else None. A warm call asks this too."""
        place = code.co_filename, code.co_name, code.co_firstlineno
        if place[:2] in self._unrolled:
            self.failures[place] = self._unrolled[place[:2]]
        # It would trace all up to that break again, for a graph that holds nothing.
        if ((type(scope.method.original), scope.signature), place[:2]) in self._broken and _hands_call_on(code):
            return leave_frame()
        # The functions that it calls would most likely do the same.
        if target.captures[_counted_as(code, scope)] >= MOST_CAPTURES:
            self.failures[place] = f"it was captured {MOST_CAPTURES} times and keeps changing"
            return leave_frame(and_below=True)
        if target.seconds >= MOST_SECONDS:
            self.failures[place] = _OUT_OF_TIME
            return leave_frame(and_below=True)
        return leave_frame() if place in self.failures else None

    def convert(self, target: _Target, code: types.CodeType, scope: Any, convert: Callable[[], Any]) -> Any:
        """Dynamo has no graph that fits this call of a function. Make one, if that is wise."""
        may_adopt = _is_start(code) and not target.takes_own_compiles and scope.recorder is None
        if may_adopt and (compiler := compiler_of_blocks(scope.method.original)) is not None:
            self._regional[scope.method.original] = self._target_for(compiler)
            raise StartAgainError
        must_capture = target.compiler.is_fullgraph and _is_start(code)  # In a later frame, the method has already run.
        before = (dict(self.failures), dict(self._unrolled)) if must_capture else None
        result = self.decline(target, code, scope) or self._capture(target, code, scope, convert)
        if before is not None and result.guarded_code is None:
            (self.failures, self._unrolled), target.is_refused = before, True
            raise StartAgainError
        return result

    def _capture(self, target: _Target, code: types.CodeType, scope: Any, convert: Callable[[], Any]) -> Any:
        place = code.co_filename, code.co_name, code.co_firstlineno
        call = type(scope.method.original), scope.signature
        started, breaks = time.thread_time(), count_graph_breaks()
        allowed = _RECAPTURE_SECONDS + _RECAPTURE_FACTOR * self._first_seconds.get(code, math.inf)
        most_ops = BASE_OPS + OPS_PER_WEIGHT * sum(1 for _ in scope.method.original.parameters())
        own_compiles = None if target.takes_own_compiles else self.own_compiles
        too_slow = "capturing it again, for other shapes, takes too long"
        seconds, why = min((allowed, too_slow), (MOST_SECONDS - target.seconds, _OUT_OF_TIME))
        limits = Limits(most_ops, started + seconds, why, self._loops)
        capture = Capture(policy_of(scope.key), scope.method.module, limits, own_compiles, {}, scope.feeds())
        capture.is_root = scope.call is not None and scope.call.root is scope.method.module
        capture.is_method = _is_start(code) or _is_forward(code, scope.method.original)
        capture.is_in_loop = scope.rules().casts.expects_repeats
        verb = "capturing" if target.compiler.backend == "eager" else "capturing and compiling"
        activity = f"{verb} {type(scope.method.original).__name__}"
        lacked_memory = trials_without_memory()
        try:
            with (
                capture.running(),
                _rare_collections(),
                wide_grads_hidden(self._weights(scope.method.original)),
                progress(activity),
            ):
                result = self._try_until_sound(capture, convert)
        except Exception as error:  # If the user's code is at fault, it will raise again, as itself, in the scope.
            if trials_without_memory() > lacked_memory:
                return leave_frame(and_below=True)
            self.failures[place] = capture.exceeded or reason_for_error(error)
            self._note_stop(capture.stack or failure_stack(error), self.failures[place])
            if capture.exceeded:  # The functions around the loop would each unroll it again.
                self._unrolled |= {(frame.filename, frame.name): capture.exceeded for frame in capture.stack}
            return leave_frame()
        finally:
            target.seconds += (capture.traced_at or time.thread_time()) - started
            self._left_garbage |= not _is_start(code)
            for why, frames in graph_breaks(breaks):
                self._own.backend.breaks |= {(frame.filename, frame.lineno): reason_for(why) for frame in frames}
                self._note_stop(frames, reason_for(why))
                self._broken |= {(call, (frame.filename, frame.name)) for frame in frames}
        if trials_without_memory() > lacked_memory:  # The graph would keep that op in fp32 for good.
            return leave_frame(and_below=True)
        if result.guarded_code is not None:
            target.captures[_counted_as(code, scope)] += 1
            self._first_seconds.setdefault(code, time.thread_time() - started)
        return result

    def _weights(self, module: torch.nn.Module) -> list[torch.Tensor]:
        """Those that a method of this model may read. Another model's are another thread's to step meanwhile."""
        return [*module.parameters(), *(param for each in self._modules() for param in each.parameters(recurse=False))]

    def _try_until_sound(self, capture: Capture, convert: Callable[[], Any]) -> Any:
        """Capture again without a pass that has crashed and left its graph half rewritten, or without a stand-in."""
        fault = None
        while True:
            repeats = Repeats(capture.module, capture.rules, self._without_stand_ins)
            try:
                with repeats.running():
                    result = convert()
                if fault is not None:  # Without them it has worked.
                    self.warnings["repeats"] = f"{fault}, so each module is traced, which is slower. {REPORT}"
                if not repeats.must_start_again():
                    return result
            except Exception as error:
                crash = getattr(error, "inner_exception", None)
                if isinstance(crash, LeafIsReadError):
                    capture.needs_leaves = True
                elif isinstance(crash, PassError) and crash.name in OPTIONAL:
                    without = f"{crash}, so part of the model runs without that pass. {REPORT}"
                    capture.failed_passes[crash.name] = without
                elif isinstance(crash, PassError):
                    self.warnings[crash.name] = f"{crash}, so part of the model gets the op lists alone. {REPORT}"
                    raise
                elif not repeats.must_start_again():
                    if capture.exceeded or not is_crash(error) or not repeats.stop():
                        raise
                    fault = f"repeating a module's trace failed ({brief(error)})"
            capture.start_again()

    def _note_stop(self, frames: list[Any], why: str) -> None:
        if self.first_stop is None or not self.first_stop[0].file or is_library_file(self.first_stop[0].file):
            self.first_stop = users_line(Source(frame.filename, frame.lineno) for frame in reversed(frames)), why

    def why_outside(self) -> str:
        """Why the op that is now running is in no graph."""
        if in_function_forward():
            return "it is in a custom autograd Function or a reentrant checkpoint"
        frames = [(frame.f_code, frame.f_lineno) for frame in python_stack()]
        reasons = [self.failures.get((code.co_filename, code.co_name, code.co_firstlineno)) for code, _ in frames]
        # Other models' breaks are known too, and pass through the same lines of torch and ampfx.
        places = [(code.co_filename, line) for code, line in frames if not is_library_file(code.co_filename)]
        reasons += map(self._own.backend.breaks.get, places)
        return next(filter(None, reasons), "torch does not trace this code")

    def collect_garbage(self) -> None:
        """Dynamo's cycles hold the locals of an inner frame, and so a whole autograd graph with its weights' shapes."""
        if self._left_garbage:
            self._left_garbage = False
            gc.collect()

    def mark(self) -> int:
        return len(self.failures)

    def forget_since(self, mark: int) -> None:
        """The call raised, so its failures say nothing about calls with good input."""
        while len(self.failures) > mark:
            self.failures.popitem()


def _start_in(target: _Target, owner: type, name: str) -> Callable[..., Any] | None:
    if (owner, name) not in target.starts:
        handler, is_fullgraph = _Handler(target), target.compiler.is_fullgraph
        start = capturing(_new_start(name), target.backend, handler, is_fullgraph=is_fullgraph)
        target.starts.setdefault((owner, name), start)  # Another thread may have made one, and captured through it.
    return target.starts[owner, name]


def _counted_as(code: types.CodeType, scope: Any) -> tuple[types.CodeType, type, int]:
    """A decorator's code serves many classes. Each of DataParallel's replicas has its own device current."""
    return code, type(scope.method.original), torch.cuda.current_device() if torch.cuda.is_initialized() else 0


class _Handler:
    """The `FrameHandler` of one target. Dynamo keeps it for good, so it finds the model through the running scope."""

    def __init__(self, target: _Target) -> None:
        self._target: Callable[[], Any] = weakref.ref(target)

    def decline(self, code: types.CodeType) -> Any:
        scope: Any = current_scope()
        target = self._target()
        if (answer := _outside_capture(code, scope)) is not None or target.compiler.is_fullgraph:
            return answer
        return scope.method.manager.decline(target, code, scope)

    def convert(self, code: types.CodeType, convert: Callable[[], Any]) -> Any:
        scope: Any = current_scope()
        return _outside_capture(code, scope) or scope.method.manager.convert(self._target(), code, scope, convert)


def _outside_capture(code: types.CodeType, scope: Any) -> Any:
    # Below, one of DataParallel's threads would wait for Dynamo's lock while it holds logging's, which a capture needs.
    if code.co_filename.startswith(_LOGGING_FOLDER):
        return leave_frame(and_below=True)
    if is_own_file(code.co_filename) or scope is None or scope.method.manager is None:
        return leave_frame()
    return leave_frame(and_below=True) if in_function_forward() else None
