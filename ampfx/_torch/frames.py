"""Running a function under Dynamo with a handler of our own for each frame."""

from __future__ import annotations

import contextlib
import inspect
import logging
import os
import sys
import types
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NamedTuple, Protocol, TypeVar

import torch._dynamo

from ampfx._quiet import logs_ignored, warnings_ignored
from ampfx._torch import private
from ampfx._torch.dynamo import skipping
from ampfx._torch.modules import running_ddp, unwrap_model

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Libraries add methods of their own, such as `warning_once`.
_LOG_LEVELS = {"debug": logging.DEBUG, "info": logging.INFO, "warning": logging.WARNING}

ConvertFrameReturn = Any
"""Dynamo's answer for a frame."""
_SMALLEST_BUCKET = 1 << 20  # Dynamo raises under a DDP wrapper with smaller ones.
DynamoRestart = private("_dynamo.exc.RestartAnalysis")
lookup_backend: Callable[[Any], Callable[..., Any]] = private("_dynamo.lookup_backend")


class Compiler(NamedTuple):
    """What a user has asked of `torch.compile`."""

    backend: Any
    """It holds the mode and the options."""
    is_fullgraph: bool


def compiler_of(callback: Any) -> Compiler | None:
    """The `torch.compile` behind one of Dynamo's callbacks. None for ampfx's own, and for an export."""
    converter = getattr(callback, "_torchdynamo_orig_backend", None)
    while hasattr(converter, "hooks"):  # A stance wraps the callback once more.
        converter = converter._torchdynamo_orig_backend  # type: ignore[union-attr]
    if converter is None or isinstance(converter, _Converter) or getattr(converter, "_export", False):
        return None
    backend = converter
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    return Compiler(backend, getattr(converter, "_one_graph", False))


def compiler_of_module(module: torch.nn.Module) -> Compiler | None:
    """The `torch.compile` that has wrapped a module, or that its `compile` has called."""
    context = getattr(module, "dynamo_ctx", None) if unwrap_model(module) is not module else None
    if inspect.isfunction(module._compiled_call_impl):
        context = inspect.getclosurevars(module._compiled_call_impl).nonlocals.get("self")
    return compiler_of(getattr(context, "callback", None))


def uses_cuda_graphs(backend: Any) -> bool:
    from torch._inductor import config

    asked = getattr(backend, "config", {}).get("triton.cudagraphs", config.triton.cudagraphs)
    return bool(asked) or getattr(backend, "compiler_name", backend) == "cudagraphs"


def split_for_ddp(backend: Callable[..., Any]) -> Callable[..., Any]:
    """Inside DDP, a backend that compiles a graph for each bucket, so that the all-reduce overlaps the backward."""
    wrapper = running_ddp()
    if wrapper is None or torch._dynamo.utils.get_optimize_ddp_mode() != "ddp_optimizer":
        return backend
    from torch._dynamo.backends.distributed import DDPOptimizer

    class Splitter(DDPOptimizer):
        """It also finds the weights inside a call's tuples, where a linear node has them."""

        def add_param_args(self, bucket: Any, node: Any) -> None:
            flat: Any = types.SimpleNamespace(args=node.all_input_nodes)
            super().add_param_args(bucket, flat)

    return Splitter(max(wrapper.bucket_bytes_cap, _SMALLEST_BUCKET), backend).compile_fn


def graph_breaks(since: int) -> list[tuple[str, list[Any]]]:
    """The graph breaks after the first `since` of this process, with the user's frames at that point."""
    return [(found.reason, list(found.user_stack)) for found in torch._dynamo.utils.graph_break_reasons[since:]]


def count_graph_breaks() -> int:
    return len(torch._dynamo.utils.graph_break_reasons)


def is_crash(error: BaseException) -> bool:
    """Whether a capture has failed in a way that Dynamo does not foresee."""
    return type(error).__name__ in ("InternalTorchDynamoError", "AssertionError")


def failure_stack(error: BaseException) -> list[Any]:
    """The user's frames at which a capture failed."""
    return list(getattr(error, "real_stack", None) or ())


def compiler_options(**options: Any) -> contextlib.AbstractContextManager[Any]:
    """Inside, Inductor and AOTAutograd's cache have these of `torch.compile`'s `options`. A dict adds to the user's."""
    from torch._inductor import config

    joined = {name: getattr(config, name) | value for name, value in options.items() if isinstance(value, dict)}
    return config.patch(options | joined)  # type: ignore[no-any-return]


def leave_frame(*, and_below: bool = False) -> ConvertFrameReturn:
    """A frame handler's answer: run this one call without a graph."""
    return torch._dynamo.types.ConvertFrameReturn(
        frame_exec_strategy=skipping(and_below=and_below), apply_to_code=False
    )


class FrameHandler(Protocol):
    """What decides on each frame for which Dynamo has no graph."""

    def decline(self, code: CodeType) -> ConvertFrameReturn | None:
        """The answer, if the frame is to get none. Other threads may be capturing meanwhile."""

    def convert(self, code: CodeType, convert: Callable[[], ConvertFrameReturn]) -> ConvertFrameReturn: ...


class _Callback(private("_dynamo.convert_frame.CatchErrorsWrapper")):  # type: ignore[misc]
    """Dynamo's callback, with a short way for code that has been here before. The long one disassembles it."""

    def __call__(self, frame: Any, cache: Any, state: Any) -> ConvertFrameReturn:
        converter: Any = self._torchdynamo_orig_backend
        answer = converter.handler.decline(frame.f_code) if id(frame.f_code) in converter.offered else None
        wrapper = running_ddp()
        if answer or wrapper is None:
            return answer or super().__call__(frame, cache, state)
        cap, wrapper.bucket_bytes_cap = wrapper.bucket_bytes_cap, max(wrapper.bucket_bytes_cap, _SMALLEST_BUCKET)
        try:
            return super().__call__(frame, cache, state)  # type: ignore[no-any-return]
        finally:
            wrapper.bucket_bytes_cap = cap


class _LoggedWhileTraced(set[Any]):
    """The logging functions that Dynamo is to leave out of a graph. A logger's call is made when Dynamo asks about it.

    Such a call would cut the graph in two. Dynamo's option to move it to the end loses it, except in the root frame.
    """

    def __contains__(self, method: Any) -> bool:
        logger, asked = getattr(method, "__self__", None), sys._getframe(1).f_locals
        level = _LOG_LEVELS.get(asked.get("name", "").partition("_")[0]) if isinstance(logger, logging.Logger) else None
        if level is None or super().__contains__(method) or super().__contains__(getattr(method, "__func__", None)):
            return super().__contains__(method)
        is_constant = not asked["kwargs"] and all(each.is_python_constant() for each in asked["args"])
        if is_constant:
            method(*[each.as_python_constant() for each in asked["args"]])
        return is_constant or not logger.isEnabledFor(level)  # type: ignore[union-attr]


class _Converter:
    """A replacement for Dynamo's `ConvertFrame`, which gives each frame that needs a graph to a handler."""

    def __init__(self, original: Any, handler: FrameHandler) -> None:
        self._torchdynamo_orig_backend = original._torchdynamo_orig_backend
        self._convert = getattr(original, "_inner_convert", original)
        self.handler = handler
        self.offered: dict[int, CodeType] = {}  # By id, since the hash of code is that of all its contents.

    def _clone_with_backend(self, _splitter: Any) -> _Converter:
        return self  # Under DDP, Dynamo offers to split graphs by bucket; that must follow the passes.

    def __call__(self, frame: Any, cache: Any, hooks: Any, state: Any, skip: int = 0) -> ConvertFrameReturn:
        def convert() -> ConvertFrameReturn:
            # The handler keeps its own count of captures, for each model and not for each class.
            limits = {"recompile_limit": 1 << 20, "accumulated_recompile_limit": 1 << 20}
            faithful = {
                "skip_nnmodule_hook_guards": False,  # Notice hooks that are added later,
                "skip_tensor_guards_with_matching_dict_tags": False,  # and weights whose dtype changes in place.
                "skip_guards_on_constant_func_defaults": False,  # Or torch 2.11 loses writes to a default list.
                "use_numpy_random_stream": True,
            }
            logs = {"ignore_logging_functions": _LoggedWhileTraced(torch._dynamo.config.ignore_logging_functions)}
            with torch._dynamo.config.patch({**faithful, **limits, **logs}), _quiet_dynamo():
                return self._convert(frame, cache, hooks, state, skip=skip + 1)  # type: ignore[no-any-return]

        self.offered[id(frame.f_code)] = frame.f_code
        return self.handler.convert(frame.f_code, convert)


@contextlib.contextmanager
def _quiet_dynamo() -> Iterator[None]:
    """Hold back Dynamo's advice on graph breaks, which `explain` reports instead."""
    with warnings_ignored(), contextlib.nullcontext() if os.environ.get("TORCH_LOGS") else logs_ignored("torch"):
        yield


def capturing(
    function: _Function, backend: Callable[..., Any], handler: FrameHandler, *, is_fullgraph: bool
) -> _Function | None:
    """`function` under Dynamo, or None where Dynamo is switched off or does not support this Python."""
    if not torch._dynamo.eval_frame.is_dynamo_supported():
        return None
    context: Any = torch._dynamo.optimize(backend, nopython=is_fullgraph)
    callback = getattr(context, "callback", None)
    if callback is None:
        return None
    converter: Any = _Converter(callback._torchdynamo_orig_backend, handler)
    context.callback = _Callback(converter, callback.hooks)
    return context(function)  # type: ignore[no-any-return]
