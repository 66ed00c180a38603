"""Every private torch name that ampfx uses, for torch 2.11 to 2.14.

Nothing here changes torch. It edits only objects that ampfx made for itself, such as its own Dynamo callback.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple, TypeVar

import torch
import torch._dynamo
from torch._C._dynamo import eval_frame
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy  # type: ignore[attr-defined]
from torch._guards import TracingContext
from torch._higher_order_ops.flex_attention import flex_attention as flex_attention_op
from torch._higher_order_ops.wrap import tag_activation_checkpoint as checkpoint_op
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.modules.module import _forward_unimplemented as missing_forward
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.overrides import _get_current_function_mode_stack as function_modes
from torch.utils._python_dispatch import _disable_current_modes as no_dispatch_modes
from torch.utils._pytree import tree_leaves, tree_map

from ampfx._errors import is_library_file, is_own_file

__all__ = [
    "BatchNorm",
    "FakeTensor",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "checkpoint_op",
    "flex_attention_op",
    "function_modes",
    "missing_forward",
    "no_dispatch_modes",
    "tree_leaves",
    "tree_map",
]

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Modes and autocast

push_function_mode: Callable[[Any], None] = torch._C._push_on_torch_function_stack
pop_function_mode: Callable[[], Any] = torch._C._pop_torch_function_stack
count_function_modes: Callable[[], int] = torch._C._len_torch_function_stack
count_dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack
no_function_modes = torch._C.DisableTorchFunction
any_autocast_enabled: Callable[[], bool] = torch._C._is_any_autocast_enabled


def plainly(function: _Function) -> _Function:
    """Run ampfx's own tensor work without gradients, and out of reach of the scope and of Dynamo."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        grad_enabled = torch.is_grad_enabled()
        with no_function_modes():
            torch._C._set_grad_enabled(False)
            try:
                return function(*args, **kwargs)
            finally:
                torch._C._set_grad_enabled(grad_enabled)

    return never_captured(run)  # type: ignore[return-value]


def autocast_devices() -> list[str]:
    """The device types for which autocast is switched on."""
    return [kind for kind in ("cpu", "cuda", "xpu", "mps") if torch.is_autocast_enabled(kind)]


def autocast_depth() -> int:
    """How many `torch.autocast` blocks, enabled or not, surround the caller."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def dynamo_is_watching() -> bool:
    return eval_frame.get_eval_frame_callback() is not None


def under_another_tracer() -> bool:
    """Whether torch.compile, torch.export, torch.jit, torch.func or fake tensors own the running call."""
    return (
        eval_frame.get_eval_frame_callback() not in (None, False)
        or torch.compiler.is_exporting()
        or torch._C._is_tracing()
        or torch.fx._symbolic_trace.is_fx_symbolic_tracing()
        or torch._C._functorch.peek_interpreter_stack() is not None
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    )


def transforms_ops() -> bool:
    """Whether a tracer or forward-mode autograd has to see every op, so that a kernel of ours may not hide any."""
    return torch.autograd.forward_ad._current_level >= 0 or torch.compiler.is_compiling() or under_another_tracer()


@contextlib.contextmanager
def out_of_sight() -> Iterator[None]:
    """For a trial run, with gradients, that no mode and no checkpoint may notice."""
    with (
        no_dispatch_modes(),
        no_function_modes(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved),
    ):
        yield


# Tensors and ops


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this one is a view of, or itself."""
    base = tensor._base
    return tensor if base is None else base


def is_plain_memory(tensor: torch.Tensor) -> bool:
    """Whether a tensor's numbers are those at its address: it is not sparse, nested, batched by vmap, or lazy."""
    strided = tensor.layout is torch.strided and not tensor.is_nested and torch._C._has_storage(tensor)
    return strided and not (tensor.is_neg() or tensor._is_zerotensor())


def ordinary_alias(tensor: torch.Tensor) -> torch.Tensor:
    """An inference tensor as an ordinary one, whose views know their base."""
    with torch.inference_mode(False):
        empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return empty.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


def storage_id(tensor: torch.Tensor) -> int:
    """What tells one run of memory from another, read without touching it."""
    return int(torch._C._storage_address(tensor))  # type: ignore[attr-defined]


def pass_as_parameter(tensor: torch.Tensor) -> None:
    """Make `isinstance(tensor, Parameter)` true of a tensor, and of the one that it is a view of."""
    for each in (tensor, base_of(tensor)):
        if not isinstance(each, torch.nn.Parameter):
            each._is_param = True  # type: ignore[attr-defined]


def is_module_state(tensor: torch.Tensor) -> bool:
    """Whether Dynamo has met this tensor as a module's parameter, buffer or attribute."""
    return hasattr(tensor, "_dynamo_static_input_type")


def watch_for_writes(tensor: torch.Tensor) -> None:
    """Make a tensor's memory copy-on-write. Nothing shares it, so its next write only ends that, and copies nothing."""
    with contextlib.suppress(RuntimeError):  # Memory that torch did not allocate stays as it is, and counts as written.
        torch._lazy_clone(tensor.detach())


is_unwritten: Callable[[torch.Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]
"""Whether nothing has written to a tensor since `watch_for_writes`. Unlike its version, this sees `.data`."""
attention_backend: Callable[..., int] = torch._fused_sdp_choice


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def sparse_values(tensor: torch.Tensor) -> torch.Tensor:
    """A sparse tensor's values, sharing its memory."""
    return tensor._values() if tensor.is_sparse else tensor.values()


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a DTensor, or a plain tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def embedding_backward(grad: torch.Tensor, indices: torch.Tensor, rows: int) -> torch.Tensor:
    """The sum of the gradients of each row. Unlike `index_add`, it gives the same bits each time on a GPU."""
    return torch.ops.aten.embedding_dense_backward(grad, indices, rows, -1, False)  # type: ignore[no-any-return]


def copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    torch._foreach_copy_(list(targets), list(sources))


add_to_all: Callable[..., None] = torch._foreach_add_
multiply_all: Callable[..., None] = torch._foreach_mul_
fused_adamw = functools.partial(torch._fused_adamw_, amsgrad=False, maximize=False)
fused_sgd = functools.partial(torch._fused_sgd_, weight_decay=0.0, dampening=0.0, maximize=False, is_first_step=False)


def norm_of_each(tensors: list[torch.Tensor], dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    return torch._foreach_norm(tensors, 2, dtype=dtype)


def schemas(op: OpOverload | OpOverloadPacket) -> list[torch.FunctionSchema]:
    return [op._schema] if isinstance(op, OpOverload) else list(op._schemas.values())


def is_dispatched(op: OpOverloadPacket) -> bool:
    """Whether an op has kernels. TorchScript's builtins, such as `aten::device`, share the namespace and do not."""
    names = (f"{schema.name}.{schema.overload_name}".rstrip(".") for schema in schemas(op))
    return any(map(torch._C._dispatch_has_kernel, names))


def qualified_name(op: OpOverload | OpOverloadPacket) -> str:
    """Such as `aten::mm` or `torchvision::nms`."""
    return str((op.overloadpacket if isinstance(op, OpOverload) else op)._qualified_op_name)


def with_globals(function: _Function, **names: Any) -> _Function:
    """A copy of one of torch's Python functions in which some names mean other things. The original is untouched."""
    source: Any = function
    namespace = {**source.__globals__, **names, "__name__": __name__}
    copy = FunctionType(source.__code__, namespace, source.__name__, source.__defaults__, source.__closure__)
    copy.__kwdefaults__, namespace[source.__name__] = source.__kwdefaults__, copy  # It names itself to other modes.
    return copy  # type: ignore[return-value]


def size_hint(size: int | torch.SymInt) -> int:
    """A size's value in the call being traced, read without adding a guard."""
    return size if isinstance(size, int) else int(size.node.hint or 1)


def value_hint(number: torch.SymInt | torch.SymFloat) -> int | float:
    """As `size_hint`, for any number."""
    hint: Any = number.node.hint
    return 1 if hint is None else hint  # type: ignore[no-any-return]


def example_value(node: torch.fx.Node) -> Any:
    """The fake value that Dynamo traced for a node."""
    return node.meta.get("example_value")


def recompile_now(graph: torch.fx.GraphModule) -> None:
    """Dynamo's graphs write their code lazily, and a `forward` that was taken before that stays slow."""
    graph.recompile()
    torch.fx._lazy_graph_module._LazyGraphModule.force_recompile(graph)


def is_checkpoint_op(target: object) -> bool:
    """Whether a node's target runs its subgraph once, on the node's other arguments."""
    return target is checkpoint_op


def selective_options(body: torch.fx.GraphModule) -> dict[str, Any]:
    """The `context_fn` that a captured checkpoint was given, as a keyword argument."""
    return {"context_fn": body.meta["_checkpoint_context_fn"]} if "_checkpoint_context_fn" in body.meta else {}


def enables_autocast(node: torch.fx.Node) -> bool:
    return node.target is torch.amp._enter_autocast and (len(node.args) < 3 or bool(node.args[2]))  # type: ignore[attr-defined]


def sets_grad_enabled(target: object) -> bool:
    return target is torch._C._set_grad_enabled


def is_bookkeeping(target: object) -> bool:
    """Whether a node only counts a use of torch's API, or enters or leaves a block with autocast off."""
    return target in (torch._C._log_api_usage_once, torch.amp._enter_autocast, torch.amp._exit_autocast)  # type: ignore[attr-defined]


traceable_assert = torch._assert


def let_sizes_vary(tensor: torch.Tensor) -> None:
    """Have Dynamo trace this input with any sizes that the model allows."""
    torch._dynamo.maybe_mark_dynamic(tensor, list(range(tensor.ndim)))


def call_with_containers(graph: torch.fx.Graph, names: list[str], args: Any, kwargs: Any, result: Any) -> None:
    """Have a graph of flat inputs and outputs take, and give, the containers of this call."""
    structure = torch.utils._pytree.tree_structure
    info = torch.fx.graph._PyTreeInfo(names, structure((args, kwargs)), structure(result))
    graph.set_codegen(torch.fx.graph._PyTreeCodeGen(info))


def is_grad_mode_switch(target: object) -> bool:
    return sets_grad_enabled(target) or "inference_mode" in getattr(target, "__name__", "")


# Autograd

forward_ad_enabled: Callable[[], bool] = torch._C._is_fwd_grad_enabled
profiled_as = torch._C._profiler._RecordFunctionFast  # A tenth of the cost of `record_function`.
next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr
pop_saved_tensor_hooks: Callable[[], None] = torch._C._autograd._pop_saved_tensors_default_hooks
push_saved_tensor_hooks: Callable[[Any, Any], None] = torch._C._autograd._push_saved_tensors_default_hooks
top_saved_tensor_hooks: Callable[[bool], Any] = torch._C._autograd._top_saved_tensors_default_hooks


def in_function_forward() -> bool:
    """Whether the caller is inside the forward of a custom autograd Function, such as a reentrant checkpoint."""
    return not (forward_ad_enabled() or torch.is_inference_mode_enabled())


def in_reentrant_backward() -> bool:
    """Whether a backward is running model code again, and not for a non-reentrant checkpoint."""
    hooks = top_saved_tensor_hooks(False)
    is_recomputation = hooks is not None and getattr(hooks[1], "__qualname__", "").startswith("_recomputation_hook.")
    return torch._C._current_graph_task_id() != -1 and not is_recomputation


def running_function_asks_for_fp32() -> bool:
    """Whether the caller is inside a Function's `custom_fwd(cast_inputs=torch.float32)`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == "decorate_fwd" and frame.f_locals.get("cast_inputs") is torch.float32:
            return True
        frame = frame.f_back
    return False


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass: run `callback` at its end, after DDP's and FSDP's own callbacks."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(callback))


# Modules, optimizers and ranks


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    return module._parameters


def own_buffers(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


def rnn_weights(rnn: torch.nn.RNNBase) -> list[Any]:
    return list(rnn._flat_weights)


def is_compiled_in_place(module: torch.nn.Module) -> bool:
    """Whether `module.compile()` was called."""
    return module._compiled_call_impl is not None


def has_forward_pre_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_pre_hooks)


# `nn.Module` methods that ampfx overrides on an instance.
APPLY, SAVE, LOAD, REPLICATE = "_apply", "_save_to_state_dict", "_load_from_state_dict", "_replicate_for_data_parallel"


def unwrap_model(model: torch.nn.Module) -> torch.nn.Module:
    """The model inside DDP, DataParallel and torch.compile wrappers."""
    while True:
        if isinstance(model, torch._dynamo.OptimizedModule):
            model = model._orig_mod
        elif isinstance(model, (DistributedDataParallel, torch.nn.DataParallel)):
            model = model.module
        else:
            return model


def place_step_hooks(optimizer: Any, last_before: Callable[..., Any], first_after: Callable[..., Any]) -> None:
    """Make two hooks the closest to an optimizer's own step, on either side of it."""
    for table, hook, last in (
        (optimizer._optimizer_step_pre_hooks, last_before, True),
        (optimizer._optimizer_step_post_hooks, first_after, False),
    ):
        table["ampfx"] = hook
        table.move_to_end("ampfx", last=last)


def runs_step_hooks(optimizer: object) -> bool:
    """Whether `optimizer.step` calls step hooks. A wrapper that skips `Optimizer.__init__` does not."""
    hooked = getattr(getattr(type(optimizer), "step", None), "hooked", False)
    return hooked and "_optimizer_step_pre_hooks" in vars(optimizer)


def step_hooks(optimizer: Any) -> tuple[list[Callable[..., Any]], list[Callable[..., Any]]]:
    """The hooks that run before and after an optimizer's step, in torch's order."""
    return (
        [*_global_optimizer_pre_hooks.values(), *optimizer._optimizer_step_pre_hooks.values()],
        [*optimizer._optimizer_step_post_hooks.values(), *_global_optimizer_post_hooks.values()],
    )


def has_own_step(optimizer: object) -> bool:
    """Whether something other than a scheduler has replaced `step` on this instance."""
    step = vars(optimizer).get("step")
    return step is not None and getattr(step, "__code__", None) is not _scheduler_step_code()


@functools.cache
def _scheduler_step_code() -> CodeType:
    optimizer = torch.optim.SGD([torch.zeros((), device="cpu")])
    torch.optim.lr_scheduler.ConstantLR(optimizer)
    return optimizer.step.__code__


def count_as_stepped(optimizer: Any) -> None:
    """Tell schedulers that the optimizer has had its step."""
    optimizer._opt_called = True


def is_fully_sharded(module: torch.nn.Module) -> bool:
    return hasattr(module, "_get_fsdp_state")


def running_ddp() -> DistributedDataParallel | None:
    """The DDP wrapper whose forward is running."""
    return DistributedDataParallel._active_ddp_module


# Hardware


def cpu_has(feature: str) -> bool:
    return bool(torch.cpu.get_capabilities().get(feature, False))


def cudnn_runs_rnns(device: torch.device) -> bool:
    return device.type == "cuda" and torch.backends.cudnn.enabled and torch._use_cudnn_rnn_flatten_weight()


cudnn_flatten_weights: Callable[..., torch.Tensor] = torch._cudnn_rnn_flatten_weight


def torch_library() -> ctypes.CDLL:
    """torch's extension module, through which the symbols of its OpenMP runtime resolve."""
    return ctypes.CDLL(torch._C.__file__)


# Dynamo

# Calls a function whose side effect is undone before the enclosing checkpoint ends, which Dynamo would otherwise
# refuse.
undone_later: Callable[..., Any] = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer
DynamoRestart = torch._dynamo.exc.RestartAnalysis
mark_static: Callable[..., None] = torch._dynamo.mark_static
graph_break: Callable[..., None] = torch._dynamo.graph_break
lookup_backend: Callable[[Any], Callable[..., Any]] = torch._dynamo.lookup_backend


def never_captured(function: _Function) -> _Function:
    """Dynamo starts no graph in this function or below it, but may still trace through it."""
    eval_frame.set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    return function


def captured_below(function: _Function) -> _Function:
    """Dynamo starts no graph in this function itself, but does in those that it calls."""
    eval_frame.set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.DEFAULT))
    return function


captured_below(under_another_tracer)
captured_below(dynamo_is_watching)


def tracing_custom_function() -> bool:
    """Whether Dynamo is now inside a `torch.autograd.Function`."""
    output = InstructionTranslator.current_tx().output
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
    frames: list[Any] = [InstructionTranslator.current_tx().output.current_tx]
    while frames[-1].parent is not None:
        frames.append(frames[-1].parent)
    is_called_by_root = True
    for frame in reversed(frames[:-1]):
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


def is_compiled(function: object) -> bool:
    """Whether `torch.compile` made this function. TorchScript's have only the first of these marks."""
    return hasattr(function, "_torchdynamo_inline") and hasattr(function, "get_compiler_config")


def tracing_one_graph() -> bool:
    """Whether the compiler that is tracing was told `fullgraph=True`."""
    return bool(InstructionTranslator.current_tx().one_graph)


def traced_stack() -> list[Any]:
    """The user's frames that Dynamo is now inside, outermost first."""
    return list(TracingContext.extract_stack())


def graph_breaks(since: int) -> list[tuple[str, list[Any]]]:
    """The graph breaks after the first `since` of this process, with the user's frames at that point."""
    return [(found.reason, list(found.user_stack)) for found in torch._dynamo.utils.graph_break_reasons[since:]]


def count_graph_breaks() -> int:
    return len(torch._dynamo.utils.graph_break_reasons)


def folded(function: _Function) -> _Function:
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


def is_checkpoint_hook(unpack: object) -> bool:
    """Whether this saved-tensor hook recomputes a non-reentrant checkpoint."""
    return getattr(unpack, "__qualname__", "").startswith("_checkpoint_hook.")


def failure_stack(error: BaseException) -> list[Any]:
    """The user's frames at which a capture failed."""
    return list(getattr(error, "real_stack", None) or ())


def leave_frame(*, and_below: bool = False) -> ConvertFrameReturn:
    """A frame handler's answer: run this one call without a graph."""
    below = FrameAction.SKIP if and_below else FrameAction.DEFAULT
    return ConvertFrameReturn(frame_exec_strategy=FrameExecStrategy(FrameAction.SKIP, below), apply_to_code=False)


FrameHandler = Callable[[CodeType, Callable[[], ConvertFrameReturn]], ConvertFrameReturn]


class _Converter:
    """Stands where Dynamo's `ConvertFrame` would, and gives each frame that needs a graph to a handler."""

    def __init__(self, original: Any, handler: FrameHandler) -> None:
        self._torchdynamo_orig_backend = original._torchdynamo_orig_backend
        self._convert = original._inner_convert
        self._handler = handler

    def _clone_with_backend(self, _splitter: Any) -> _Converter:
        return self  # Under DDP, Dynamo offers to split graphs by bucket; the passes need them whole.

    def __call__(self, frame: Any, cache: Any, hooks: Any, state: Any, skip: int = 0) -> ConvertFrameReturn:
        def convert() -> ConvertFrameReturn:
            # The handler keeps its own count of captures, for each model and not for each class.
            limits = {"recompile_limit": 1 << 20, "accumulated_recompile_limit": 1 << 20}
            faithful = {
                "skip_nnmodule_hook_guards": False,  # Notice hooks that are added later,
                "skip_tensor_guards_with_matching_dict_tags": False,  # and weights whose dtype changes in place.
                "use_numpy_random_stream": True,
            }
            with torch._dynamo.config.patch({**faithful, **limits}), _quiet_dynamo():
                return self._convert(frame, cache, hooks, state, skip=skip + 1)  # type: ignore[no-any-return]

        return self._handler(frame.f_code, convert)


@contextlib.contextmanager
def _quiet_dynamo() -> Iterator[None]:
    """Hold back Dynamo's advice on graph breaks, which `explain` reports instead."""
    before = logging.root.manager.disable
    if not os.environ.get("TORCH_LOGS"):
        logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?!ampfx:)")  # Ours may come from another of DataParallel's threads.
            yield
    finally:
        logging.disable(before)


def capturing(function: _Function, backend: Callable[..., Any], handler: FrameHandler) -> _Function | None:
    """`function` under Dynamo, or None where Dynamo is switched off or does not support this Python."""
    if not torch._dynamo.eval_frame.is_dynamo_supported():
        return None
    context: Any = torch._dynamo.optimize(backend)
    callback = getattr(context, "callback", None)
    if callback is None:
        return None
    callback._torchdynamo_orig_backend = _Converter(callback._torchdynamo_orig_backend, handler)
    return context(function)  # type: ignore[no-any-return]
