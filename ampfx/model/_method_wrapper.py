"""The ways into a transformed model: `forward` and the public methods of each of its modules.

A `MethodWrapper` is an attribute of the instance, so the module's class, hooks and state-dict keys stay as they were.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from ampfx._errors import warn
from ampfx._torch.autograd import top_saved_tensor_hooks
from ampfx._torch.dynamo import (
    captured_below,
    constant_folded,
    dynamo_callback,
    graph_break,
    is_allowed_in_graph,
    is_compiled,
    never_captured,
    tracing_one_graph,
    under_another_tracer,
)
from ampfx._torch.modes import autocast_depth, autocast_devices, transforms_ops
from ampfx._torch.modules import is_compiled_in_place, is_fully_sharded, module_being_called
from ampfx.capture._call import OUTER_TRACER, OUTER_TRACER_WARNING, RECORDING, Call, RunningMethod, signature_of
from ampfx.capture._late_widening import UsersTensors
from ampfx.capture._manager import StartAgainError
from ampfx.capture._region import REGION
from ampfx.capture._repeats import trace_forward
from ampfx.capture._scope import Scope
from ampfx.capture._traced import OWN_COMPILE, leaves_to_its_compiler
from ampfx.kernels.layers.attention._masks import start_call
from ampfx.kernels.runtime._cuda_graphs import is_capturing
from ampfx.model._graphed_gradients import watch_captured_call
from ampfx.model._model_state import ModuleState, adopt_copies
from ampfx.model._outputs import convert_outputs, reachable_tensors
from ampfx.model._replica import mark_weights
from ampfx.optim._running_stats import RunningStats
from ampfx.rules._catalog import op_of
from ampfx.rules._modes import current_scope, only_scope, set_autocast, set_key
from ampfx.rules._operands import Args, Kwargs
from ampfx.rules._policy import compiled_key, fp32_key, policy_of


@functools.lru_cache(maxsize=1024)
def wrapped_method_names(kind: type) -> tuple[str, ...]:
    """The methods of a module class through which model code can be reached."""
    names = [] if inspect.getattr_static(kind, "forward", None) in (None, torch.nn.Module.forward) else ["forward"]
    for name in dir(kind):
        found = inspect.getattr_static(kind, name, None)
        # Through a wrapper, a graph can end at a method that has its own torch.compile, and leave that intact.
        is_private = name.startswith("_") and not is_compiled(found)
        if is_private or hasattr(torch.nn.Module, name) or not inspect.isfunction(found):
            continue
        runs_later = inspect.isgeneratorfunction(found) or inspect.iscoroutinefunction(found)
        if not runs_later and not _is_torchs(found):
            names.append(name)
    return tuple(names)


def _is_torchs(thing: Any) -> bool:
    return (getattr(thing, "__module__", None) or "").startswith("torch.")


@functools.lru_cache(maxsize=1024)
def _drives_the_model(kind: type, name: str) -> bool:
    """Whether a method is a driver, like `generate`: it loops, or comes from a base class that is no model itself.

    Capturing it would unroll the model many times over. It runs in the scope; the forwards that it calls are captured.
    """
    owner = next((base for base in kind.__mro__ if name in vars(base)), kind)
    code = getattr(inspect.unwrap(getattr(kind, name)), "__code__", None)
    if code is None or getattr(owner, "forward", torch.nn.Module.forward) is torch.nn.Module.forward:
        return True
    jumps = (step for step in dis.get_instructions(code) if step.opcode in (*dis.hasjrel, *dis.hasjabs))
    return any(step.argval <= step.offset for step in jumps)


@constant_folded
def _nested_key(outer: int, own: int) -> int:
    """A region in fp32, and a compiler, hold for the modules that are called in them."""
    policy = policy_of(outer)
    return outer if policy.fp32_reason else compiled_key(own) if policy.compiled else own


@constant_folded
def _warn_of_outer_compiler(level: str, fp8: str | None) -> None:
    if level in ("O1", "O2") or fp8:
        warn(OUTER_TRACER_WARNING + " Until then, fp8 has no effect." * bool(fp8))


_autocast_depth = constant_folded(lambda: autocast_depth())
# Traced by torch 2.11, `is_exporting` is true under torch.compile too.
_must_be_one_graph = constant_folded(lambda: tracing_one_graph() or torch.compiler.is_exporting())


@functools.lru_cache(maxsize=8192)
def _signature(function: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(types.MethodType(function, object()))


@never_captured
def _after_unpickling(state: ModuleState) -> bool:
    """Whether that has given the module new wrappers."""
    while state.model.at_first_call:
        state.model.at_first_call.pop()()
    return not state.attached


class MethodWrapper:
    """A callable in the place of one method of one module. The outermost enters the scope and starts Dynamo."""

    def __init__(self, state: ModuleState, name: str, inner: Callable[..., Any] | None) -> None:
        self.state = state
        self.name = name
        self.inner = inner
        """The instance attribute that was here before, if there was one."""
        self.class_method = None
        if inner is None and is_allowed_in_graph(type(state.module)):
            self.class_method = state.model.class_method(type(state.module), name)
        # Models inspect their own methods as they run. Dynamo can follow that only through plain attributes.
        self.__wrapped__ = inner or types.MethodType(getattr(type(state.module), name), state.module)
        with contextlib.suppress(TypeError, ValueError):  # Not every callable has a signature.
            self.__signature__ = inspect.signature(inner) if inner else _signature(getattr(type(state.module), name))

    @captured_below
    def invoke(self, module: torch.nn.Module, args: Args, kwargs: Kwargs) -> Any:
        if self.inner is not None:
            return self.inner(*args, **kwargs)
        if self.class_method is not None and torch.compiler.is_dynamo_compiling():
            return self.class_method.function(module, *args, **kwargs)
        return getattr(type(self.state.module), self.name)(module, *args, **kwargs)

    @captured_below
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.run(self.state.module, args, kwargs)

    @captured_below
    def run(self, module: torch.nn.Module, args: Args, kwargs: Kwargs) -> Any:
        """Call the method of this wrapper's own module, or of one of DataParallel's replicas of it."""
        if not self.state.attached:
            return self.invoke(module, args, kwargs)
        scope = current_scope()
        if torch.compiler.is_dynamo_compiling():
            if scope is None or not scope.in_model:
                return self._traced_outermost(module, args, kwargs)
            if is_compiled_in_place(module) and leaves_to_its_compiler(type(module)):
                graph_break(msg=OWN_COMPILE)
            if scope.key != self.state.key and (key := _nested_key(scope.key, self.state.key)) != scope.key:
                return self._traced_with(key, module, scope, args, kwargs)
            if self.name == "forward":
                return trace_forward(scope, self.invoke, module, (args, kwargs))
            return self.invoke(module, args, kwargs)
        if scope is not None and scope.in_model:
            return self._nested(module, scope, args, kwargs)
        if self.state.model.at_first_call and _after_unpickling(self.state):
            return getattr(module, self.name)(*args, **kwargs)
        if self.name == "forward" and (copy := self._adopted_copy(module)) is not None:
            return copy.forward(*args, **kwargs)
        return self._outermost(module, scope, args, kwargs)

    @never_captured
    def _adopted_copy(self, module: torch.nn.Module) -> torch.nn.Module | None:
        """The module that was called, if that is a shallow copy, which holds this wrapper of the original's."""
        called = module_being_called(sys._getframe(3))
        if called is None or called is module or vars(called).get("forward") is not self:
            return None
        adopt_copies(called)
        return called

    def _traced_with(self, key: int, module: torch.nn.Module, scope: Scope, args: Args, kwargs: Kwargs) -> Any:
        outer = scope.key
        set_key(scope, key)
        try:
            return self.invoke(module, args, kwargs)
        finally:
            set_key(scope, outer)

    @captured_below
    def _outermost(self, module: torch.nn.Module, region: Scope | None, args: Args, kwargs: Kwargs) -> Any:
        """The call with which a user enters the model. `region` is the scope of an `ampfx.fp32()` around it."""
        scope, stats, failures, autocast = self._begin(module, region, args, kwargs)
        try:
            with only_scope(scope):
                result = self._nested(module, scope, args, kwargs)
        except BaseException:
            self._fail(stats, failures)
            raise
        finally:
            if autocast:
                set_autocast(autocast, enabled=True)
        return self._end(module, scope, stats, result)

    def _traced_outermost(self, module: torch.nn.Module, args: Args, kwargs: Kwargs) -> Any:
        """Another compiler is tracing the caller."""
        if not _must_be_one_graph():
            # The call is then made outside that graph, with all its duties. Its graphs go to the same backend.
            graph_break(msg="a model that ampfx has transformed")
        _warn_of_outer_compiler(self.state.model.options.level, self.state.model.options.fp8)
        with Scope(self.state.key, in_model=True, depth=_autocast_depth()):
            result = self.invoke(module, args, kwargs)
        dtype = self.state.model.options.output_dtype
        return result if dtype is None else convert_outputs(result, dtype, parameters=self.name == "forward")

    @never_captured
    def _begin(
        self, module: torch.nn.Module, region: Scope | None, args: Args, kwargs: Kwargs
    ) -> tuple[Scope, RunningStats | None, int, list[str]]:
        model, key = self.state.model, self.state.key
        model.before_call(self.state, module)
        start_call()
        model.replayed.start_call()
        scope = Scope(key if region is None else fp32_key(key, REGION), in_model=True, depth=autocast_depth())
        hooks = top_saved_tensor_hooks(False)
        scope.call = Call(
            model.manager, model.notices, model.minds_fallbacks, hooks and hooks[1], model.replayed.before_replay
        )
        scope.call.signature = signature_of(module, self.name, args, kwargs)
        scope.call.root = module if self.state.is_root else None
        scope.users_own = UsersTensors(module, args, kwargs)
        scope.call.results = None if model.gradients is None else []
        scope.recorder = RECORDING.get()
        if self._is_driver:
            scope.rules().casts.expects_repeats = True
        stats = model.statistics_below(self.state, module)
        autocast = autocast_devices()
        set_autocast(autocast, enabled=False)  # A surrounding autocast would cast again what the lists have decided.
        return scope, stats, model.manager.mark(), autocast

    @never_captured
    def _fail(self, stats: RunningStats | None, failures_before: int) -> None:
        self.state.model.manager.forget_since(failures_before)
        if stats is not None:
            stats.repair()

    @never_captured
    def _end(self, module: torch.nn.Module, scope: Scope, stats: RunningStats | None, result: Any) -> Any:
        call, model = scope.call, self.state.model
        assert call is not None
        if stats is not None:
            model.keep_finite(self.state, module, stats)
        if scope.saw_functions:
            scope.hook_functions(reachable_tensors(result))
        model.manager.collect_garbage()
        call.warn(self.state.is_root and self.name == "forward", model.options.fp8 is not None)
        if model.has_memory_options and torch.is_grad_enabled():
            model.check_memory(call, module, reachable_tensors(result, depth=3))
        for compiled in list(model.manager.own_compiles):
            if compiled not in model.manager.compiled_with_passes:
                model.note_own_compile(compiled)
        dtype = model.options.output_dtype
        converted = result if dtype is None else convert_outputs(result, dtype, parameters=self.name == "forward")
        if scope.recorder is not None:
            for old, new in zip(reachable_tensors(result), reachable_tensors(converted), strict=False):
                scope.recorder.after_op(op_of(torch.Tensor.to), None, (old,), {}, new)
        if model.gradients is not None and torch.is_grad_enabled() and not transforms_ops():
            model.gradients.watch_outputs(reachable_tensors(converted, depth=3), call)
        if is_capturing():
            watch_captured_call(module, reachable_tensors(converted, depth=3))
        return converted

    @captured_below
    def _nested(self, module: torch.nn.Module, scope: Scope, args: Args, kwargs: Kwargs) -> Any:
        key, method = scope.key, scope.method
        try:
            start, args, kwargs = self._enter(module, scope, dynamo_callback(), args, kwargs)
            if method.module is None and scope.call is not None:
                scope.call.method = scope.method
            return self.invoke(module, args, kwargs) if start is None else start(self, module, args, kwargs)
        except StartAgainError:
            pass
        finally:
            scope.key, scope.method = key, method
        return self._nested(module, scope, args, kwargs)

    @never_captured
    def _enter(
        self, module: torch.nn.Module, scope: Scope, callback: Any, args: Args, kwargs: Kwargs
    ) -> tuple[Any, Args, Kwargs]:
        """Point the scope at this method. Gives the function through which Dynamo is to run it, if it is to."""
        state, outer, start = self.state, scope.method, None
        scope.arrange_resumption()
        scope.key = _nested_key(scope.policy_key(), state.key)
        if not state.has_run_forward and self.name == "forward":
            state.has_run_forward = True
            if is_fully_sharded(module):
                state.model.mark_gathered_weights(module)
        if module is not state.module:
            mark_weights(module)
        if not state.is_script:
            scope.feeds().mark_weights(module)
        if state.is_script:
            args, kwargs = convert_outputs((args, kwargs), torch.float32)
        is_single_op, manager = state.is_single_op and not state.is_root, state.model.manager
        has_other_tracer = under_another_tracer()
        if (
            callback
            and not has_other_tracer
            and outer.not_captured != OUTER_TRACER
            and self._why_not_captured(False, args, kwargs) is None
        ):
            start = manager.start_for_users_compile(callback, type(state.module), self.name)
        elif not (callback or has_other_tracer or outer.is_capturing) and scope.recorder is None:
            start = manager.start_for_blocks_compiler(state.module, self.name)
            start = start if start is None or self._why_not_captured(False, args, kwargs) is None else None
        if start is not None:
            scope.key, scope.method = compiled_key(scope.key), RunningMethod(module, state.module, True, manager)
            return start, args, kwargs
        if outer.is_capturing:
            scope.method = outer._replace(module=module, original=state.module)
            # Dynamo begins no graph in torch's own code. The scope serves those layers as well, but has no FP8.
            if state.model.options.fp8 and state.is_torchs_own and not is_single_op and not state.is_root:
                start = manager.start_for_running_compiler(type(state.module), self.name) if callback else None
            return start, args, kwargs
        why_not = self._why_not_captured(is_single_op, args, kwargs)
        if callback or has_other_tracer:
            if why_not is None and outer.module is None:
                start = manager.start_for_running_compiler(type(state.module), self.name)
                state.model.note_outer_tracer()
            why_not = OUTER_TRACER
        elif why_not is None:
            start = manager.start_for(type(state.module), self.name)
            why_not = None if start else "torch.compile is switched off, or does not support this Python"
        is_captured = why_not is None
        may_be_maintenance = outer.is_maintenance or (outer.module is None and scope.resumed is None)
        is_maintenance = (
            may_be_maintenance and self.name != "forward" and not reachable_tensors((args, kwargs), depth=3)
        )
        scope.method = RunningMethod(
            module, state.module, is_captured, manager if is_captured else None, why_not, is_single_op, is_maintenance
        )
        return start, args, kwargs

    def _why_not_captured(self, is_single_op: bool, args: Args, kwargs: Kwargs) -> str | None:
        state = self.state
        if not state.model.options.capture:
            return "capture=False"
        if is_single_op or state.is_script:
            return "a single op was called directly"
        if self.name == "forward":
            return None
        if self.inner is not None or self._is_driver:
            return f"{self.name} loops or is inherited; only the forwards that it calls are captured"
        if not reachable_tensors((args, kwargs), depth=3):
            return f"{self.name} was given no tensor; only the forwards that it calls are captured"
        return None

    @functools.cached_property
    def _is_driver(self) -> bool:
        """Also if a module below has a driver of this name, to which an adapter's `generate` hands the call."""
        kinds: set[type] = set() if self.name == "forward" else set(map(type, self.state.module.modules()))
        return any(self.name in wrapped_method_names(kind) and _drives_the_model(kind, self.name) for kind in kinds)

    def __getattr__(self, name: str) -> Any:
        if name in ("__name__", "__qualname__", "__self__", "__code__", "__annotations__", "__globals__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)

    def __repr__(self) -> str:
        return f"<ampfx wrapper of {type(self.state.module).__name__}.{self.name}>"
