"""What Dynamo skips, folds and is tracing."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import torch
import torch._dynamo

from ampfx._errors import is_library_file, is_own_file
from ampfx._torch import private
from ampfx._torch.ops import OpOverload, OpOverloadPacket

_Function = TypeVar("_Function", bound=Callable[..., Any])


dynamo_callback: Callable[[], Any] = private("_C._dynamo.eval_frame.get_eval_frame_callback")
"""What handles new frames, if anything. Below a function that is never captured, nothing does."""


def dynamo_is_watching() -> bool:
    return dynamo_callback() is not None


def in_compile() -> bool:
    """Whether this thread is inside Dynamo or a backend of its."""
    return torch._guards.CompileContext.try_get() is not None


def is_compiling() -> bool:
    """`torch.compiler.is_compiling` for this thread alone. torch's is also true while any other thread compiles."""
    return torch.compiler.is_dynamo_compiling() or (
        torch.compiler.is_compiling() and (torch.compiler.is_exporting() or in_compile())
    )


def in_functorch_transform() -> bool:
    return torch._C._functorch.peek_interpreter_stack() is not None


def under_another_tracer() -> bool:
    """Whether torch.compile, torch.export, torch.jit, torch.func or fake tensors own the running call."""
    return (
        dynamo_callback() not in (None, False)
        or torch.compiler.is_exporting()
        or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        or torch.fx._symbolic_trace.is_fx_symbolic_tracing()
        or in_functorch_transform()
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    )


def let_sizes_vary(tensor: torch.Tensor, dims: Iterable[int]) -> None:
    """Have Dynamo trace this input with any of these sizes that the model allows."""
    torch._dynamo.maybe_mark_dynamic(tensor, list(dims))


# Calls a function whose side effect is undone before the enclosing checkpoint ends, which Dynamo would otherwise
# refuse.
allow_side_effects: Callable[..., Any] = private(
    "_dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer"
)
dict_version: Callable[[dict[Any, Any]], int] = private("_C._dynamo.guards.dict_version")
mark_static: Callable[..., None] = private("_dynamo.mark_static")
graph_break: Callable[..., None] = private("_dynamo.graph_break")


_set_strategy = private("_C._dynamo.eval_frame.set_code_exec_strategy")


def skipping(*, and_below: bool) -> Any:
    """What has Dynamo run a frame without a graph."""
    types: Any = torch._dynamo.types
    return types.FrameExecStrategy(
        types.FrameAction.SKIP, types.FrameAction.SKIP if and_below else types.FrameAction.DEFAULT
    )


def never_captured(function: _Function) -> _Function:
    """Dynamo starts no graph in this function or below it, but may still trace through it."""
    _set_strategy(function.__code__, skipping(and_below=True))
    return function


def captured_below(function: _Function) -> _Function:
    """Dynamo starts no graph in this function itself, but does in those that it calls."""
    _set_strategy(function.__code__, skipping(and_below=False))
    return function


captured_below(under_another_tracer)
captured_below(in_functorch_transform)
captured_below(in_compile)
captured_below(dynamo_is_watching)


def tracing_custom_function() -> bool:
    """Whether Dynamo is now inside a `torch.autograd.Function`."""
    output = traced_pass()
    frame: Any = output.current_tx
    while frame is not None:  # Without gradients, Dynamo just inlines the forward.
        if frame.f_code.co_name == "decorate_fwd":
            return True
        frame = frame.parent
    return any(tracer.source_target == "autograd.Function" for tracer in output.tracers)


class OwnCompile(NamedTuple):
    """Code with a `torch.compile` of its own, which Dynamo has stepped through."""

    target: Any
    """The function, or the module's class."""
    survives_break: bool
    """After a graph break, the root frame would call the wrapper. Of a module or a method, Dynamo forgets it."""


def traced_through_compile() -> OwnCompile | None:
    """The outermost such code around the op that is being traced."""
    is_called_by_root = True
    for frame in reversed(traced_frames()[:-1]):
        name, owner = frame.f_code.co_name, getattr(frame.funcvar, "obj", None)
        if name.startswith("getattr_and_trace"):  # Dynamo's stand-in for the wrapper of a function.
            if is_compiled(wrapper := frame.symbolic_locals["args"].items[0].wrapper_obj):
                return OwnCompile(wrapper, survives_break=True)
        elif owner is not None:
            if frame.nn_module_stack and "._orig_mod" in getattr(owner.source, "name", ""):
                return OwnCompile([*frame.nn_module_stack.values()][-1][1], survives_break=not is_called_by_root)
            if is_compiled(method := getattr(type(getattr(owner, "value", None)), name, None)):
                return OwnCompile(method, survives_break=not is_called_by_root)
        is_called_by_root = is_called_by_root and is_library_file(frame.f_code.co_filename)
    return None


is_allowed_in_graph: Callable[[Any], bool] = private("_dynamo.trace_rules.is_callable_allowed")


def is_compiled(function: object) -> bool:
    """Whether `torch.compile` made this function. TorchScript's have only the first of these marks."""
    return hasattr(function, "_torchdynamo_inline") and hasattr(function, "get_compiler_config")


def tracing_one_graph() -> bool:
    """Whether the compiler that is tracing was told `fullgraph=True`."""
    return bool(_translator().one_graph)


def traced_stack() -> list[Any]:
    """The user's frames that Dynamo is now inside, outermost first."""
    return list(torch._guards.TracingContext.extract_stack())


def traced_place() -> tuple[Any, ...]:
    """What tells the op that is being traced from all others but its own repeats: the module, and each instruction.

    Dynamo's restarts of one capture count as other places.
    """
    frame: Any = traced_pass().current_tx
    place = [id(frame.output), next(reversed(frame.nn_module_stack), "").partition("@")[0]]
    while frame is not None:
        place += id(frame.f_code), frame.current_instruction.offset
        frame = frame.parent
    return tuple(place)


def _translator() -> Any:
    return torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()


def traced_pass() -> Any:
    """An object that stands for this pass over a function. Dynamo starts a new one after it meets a graph break."""
    return _translator().output


def traced_frames() -> list[Any]:
    """Innermost first."""
    frames = [traced_pass().current_tx]
    while frames[-1].parent is not None:
        frames.append(frames[-1].parent)
    return frames


def traced_modules() -> dict[str, Any]:
    """The modules' calls that Dynamo is inside, as it notes them on a node."""
    return dict(traced_pass().current_tx.nn_module_stack)


def set_traced_modules(stack: dict[str, Any]) -> None:
    """For the rest of the function that is being traced."""
    traced_pass().current_tx.nn_module_stack = dict(stack)


def constant_folded(function: _Function) -> _Function:
    """While tracing, Dynamo calls this function on its constant arguments instead of tracing it."""

    def traced(*args: Any) -> Any:
        return function(*args)

    torch.compiler.substitute_in_graph(function, can_constant_fold_through=True, skip_signature_check=True)(traced)
    return never_captured(function)


def is_compiled_code(function: object, caller: FrameType | None) -> bool:
    """Whether a torch call comes from a graph that torch.compile has built, whose dtypes are settled."""
    if caller is None or not (
        isinstance(function, (OpOverload, OpOverloadPacket)) or "extern_kernels" in caller.f_globals
    ):
        return False
    for _ in range(16):
        if "_aot_autograd" in caller.f_code.co_filename or "extern_kernels" in caller.f_globals:
            return True
        if caller.f_back is None or is_own_file(caller.f_code.co_filename):
            break
        caller = caller.f_back
    return False


def value_of_source(source: Any, known: dict[Any, Any]) -> Any:
    """The object behind one of Dynamo's expressions in the call that is being captured. `known` is a cache."""
    output = traced_pass()
    names = {"L": output.local_scope, "G": output.global_scope, **torch._dynamo.guards._get_closure_vars()}
    return source.get_value(names, {}, known)


def way_between(start: Any, end: Any) -> Callable[[Any], list[Any]]:
    """For two of Dynamo's expressions: a function from the first one's object to all on the way to the second's."""

    def way(holder: Any) -> list[Any]:
        known = {start: holder}
        found = end.get_value(dict(torch._dynamo.guards._get_closure_vars()), {}, known)
        return [*known.values(), found]

    return way


def guard_on(source: Any, holds: Callable[[Any], bool], text: str) -> None:
    """Have Dynamo use the graph that it is building only while this is true of the object behind an expression."""

    def add_guard(builder: Any, guard: Any) -> None:
        builder.get_guard_manager(guard).add_lambda_guard(holds, [f"{text}: {guard.name}"], guard.user_stack)

    traced_pass().guards.add(source.make_guard(add_guard))


def share_graph_between_instances(is_interchangeable: Callable[[Any], bool]) -> None:
    """Drop the running capture's guards on the identity of an instance's own `forward`, where that says nothing.

    Dynamo has traced through such a callable, and so guards on its type and on all of it that was read.
    """
    output = traced_pass()
    values: dict[Any, Any] = {}
    for guard in list(output.guards):
        is_on_forward = guard.create_fn is torch._dynamo.guards.GuardBuilder.CLOSURE_MATCH and guard.name.endswith(
            ".forward"
        )
        if is_on_forward and is_interchangeable(value_of_source(guard.originating_source, values)):
            output.guards.inner.discard(guard)
