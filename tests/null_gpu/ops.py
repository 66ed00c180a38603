"""Gives the null GPU its numbers.

Each op first runs torch's real CUDA host code, with its checks, its allocations and its launches, which do nothing.
Then the CPU's kernel fills in the results, through aliases of the same memory. Tensors are plain tensors on `cuda`,
and no mode is active. Unlike ampfx itself, this replaces parts of torch and Triton, for the whole process.
"""

import contextlib
import functools
import re
import threading
import warnings

import torch
from torch._C._dynamo import eval_frame
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._inductor import config as inductor
from torch.nn.parallel import comm
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from null_gpu import counters, interpreter, replay
from null_gpu.references import REFERENCES

observers = []
"""Each is called after every op that Python or autograd asked for, with (op, args, kwargs, result, launches)."""

_CPU = torch.device("cpu")
_CONVOLUTIONS = ("convolution", "convolution_backward")
# Their host code reads what cuSOLVER should have written.
_SOLVERS = re.compile("_?linalg_(?!vector_norm|cross)")
_COMPUTE_NOTHING = (
    *("empty", "set_", "resize_", "record_stream", "is_set_to"),
    *("_fused_sdp_choice", "_efficientzerotensor", "_nested"),
)
_libraries = []  # A library's kernels last as long as it does.
_thread = threading.local()


def install(*, floats=True):
    """Without `floats`, only integers and masks are computed, which lets a model of any size run."""
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)  # Its stand-in launches nothing to count. A test may turn it on.
    counters.copies.value = 0
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That a kernel is overridden.
        _stand_in_for_cudnn()
        for op in _cuda_ops():
            library.impl(op, _kernel(op, floats), "CUDA", with_keyset=True, allow_override=True)

    interpreter.adapt()
    replay.adapt()

    # Inductor must not choose between kernels by timing them.
    inductor.triton.autotune_pointwise = inductor.shape_padding = inductor.dynamic_scale_rblock = False
    inductor.compile_threads = 1

    # DataParallel's copies between devices, without NCCL.
    comm.nccl.is_available = lambda tensors: False
    comm.broadcast_coalesced = lambda tensors, devices, *_: [
        [each.detach() if each.device.index == index else each.to(index) for each in tensors] for index in devices
    ]


def uninstall():
    """Leave only torch's own host code, whose time can then be measured. Nothing is computed any more."""
    _libraries.pop()._destroy()


@contextlib.contextmanager
def replaying_reads(works):
    """Inside, nothing is computed, but each of these functions reads from the device what it read before."""
    read, current = {name: [] for name in works}, []

    def replayed(name):
        current[:] = reversed(read[name])
        works[name]()

    for name, work in works.items():
        observers.append(
            lambda op, args, kwargs, result, _, name=name: (
                op is torch.ops.aten._local_scalar_dense.default and read[name].append(result)
            )
        )
        work()
        observers.pop()
    uninstall()
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl("_local_scalar_dense", lambda tensor: current.pop(), "CUDA", allow_override=True)
    yield {name: functools.partial(replayed, name) for name in works}
    library._destroy()
    install(floats=False)


def _cuda_ops():
    registered = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
    names = {name.removeprefix("aten::") for name in registered if name.startswith("aten::")}
    for name in sorted({*names, "copy_", *_CONVOLUTIONS}):
        packet, _, overload = name.partition(".")
        op = getattr(getattr(torch.ops.aten, packet), overload or "default")
        # `2 ** x` reaches that overload with a number that cannot be boxed again, and is filled in by its caller.
        if not (op.is_view or packet.startswith(_COMPUTE_NOTHING) or name == "pow.Tensor_Tensor_out"):
            yield op


def _kernel(op, floats):
    original, name = torch.library.get_kernel(op, "CUDA"), op.overloadpacket.__name__
    # The packet chooses the overload anew, since a number may have arrived in a tensor's place.
    reference = REFERENCES.get(name, op) if op._overloadname == "default" else op.overloadpacket
    if op._overloadname in ("dtype", "dtype_out") and name.endswith("mm"):
        reference = functools.partial(_product_in_out_dtype, op.overloadpacket)
    is_on_cpu_alone = name in _CONVOLUTIONS or (_SOLVERS.match(name) and not op._schema.is_mutable)

    def run(keys, args, kwargs):
        if replay.is_recording():
            result = original.call_boxed(keys, *_boxed(op, args), **kwargs)
            if floats:
                replay.record(op if op._overloadname == "default" else op.overloadpacket, args, kwargs, result)
            return result
        if is_on_cpu_alone and floats:
            return _on_cpu_alone(op, reference, args, kwargs)
        draws = _drawing_as_cuda() if torch.Tag.nondeterministic_seeded in op.tags else contextlib.nullcontext()
        with draws:
            result = original.call_boxed(keys, *_boxed(op, args), **kwargs)
            if floats or not any(each.is_floating_point() for each in _tensors((args, kwargs, result))):
                return _filled(result, reference, args, kwargs)
        for each in _tensors(result):
            if each.numel() == 1:  # The host may read it, and must not find stale memory.
                _on_host(each).zero_()
        return result

    def kernel(keys, *args, **kwargs):
        with torch._C.DisableTorchFunction():
            if getattr(_thread, "is_in_op", False):
                # The outer op's results will be filled in whole, but its host code may need a size from this one.
                result = original.call_boxed(keys, *_boxed(op, args), **kwargs)
                return _filled(result, reference, args, kwargs) if name == "nonzero" else result
            _thread.is_in_op, before = True, counters.launches.value
            try:
                result = run(keys, args, kwargs)
                for observer in observers:
                    observer(op, args, kwargs, result, counters.launches.value - before)
                return result
            finally:
                _thread.is_in_op = False

    # Dynamo must no more see this frame than it sees a kernel in C++.
    eval_frame.set_code_exec_strategy(kernel.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    return kernel


def _cudnn_attention_results(query, key, value, *_, **__):
    """What cuDNN's op allocates. Its own host code needs the real library."""
    batch, heads, length, _ = query.shape
    is_by_token = query.stride(1) < query.stride(2)
    shape, order = (batch, heads, length, value.shape[3]), (0, 2, 1, 3) if is_by_token else (0, 1, 2, 3)
    out = torch.empty_permuted(shape, order, dtype=query.dtype, device=query.device)
    logsumexp = query.new_empty((batch, heads, length, 1), dtype=torch.float32)
    seed, offset = (query.new_empty((), dtype=torch.int64) for _ in range(2))
    return out, logsumexp, None, None, length, key.shape[2], seed, offset, None


def _cudnn_attention_gradients(grad, query, key, value, *_, **__):
    return tuple(map(torch.empty_like, (query, key, value)))


def _convolution_results(op, *args):
    """Likewise. cuDNN's results are channels-last if an operand is."""
    x, weight = args[op is torch.ops.aten.convolution_backward :][:2]
    is_last = any(each.ndim == 4 and each.stride(1) == 1 < each.shape[1] for each in (x, weight))

    def allocate(like):
        layout = torch.channels_last if is_last and like.ndim == 4 else torch.contiguous_format
        return torch.empty(like.shape, dtype=like.dtype, device=x.device, memory_format=layout)

    blanks = tree_map_only(torch.Tensor, lambda each: torch.empty_like(each, device="meta"), args)
    return tree_map_only(torch.Tensor, allocate, op(*blanks))


@functools.cache
def _stand_in_for_cudnn():
    """These stay when nothing is computed."""
    library = torch.library.Library("aten", "IMPL")
    for name, stand_in in {
        **{name: functools.partial(_convolution_results, getattr(torch.ops.aten, name)) for name in _CONVOLUTIONS},
        "_scaled_dot_product_cudnn_attention": _cudnn_attention_results,
        "_scaled_dot_product_cudnn_attention_backward": _cudnn_attention_gradients,
    }.items():
        library.impl(name, torch.compiler.disable(stand_in), "CUDA", allow_override=True)
    return library


def _product_in_out_dtype(product, *args, out=None, **kwargs):
    """A CPU has no matmul that writes fp32 from half factors."""
    *operands, dtype = args
    result = product(*(each.float() for each in operands), **kwargs).to(dtype)
    return result if out is None else out.copy_(result)


@contextlib.contextmanager
def _drawing_as_cuda():
    """Have the CPU's random numbers follow the state of CUDA's generator, which checkpoints save and restore."""
    if torch.cuda.is_current_stream_capturing():  # Its state cannot be read then.
        yield
        return
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(_seed_of(torch.cuda.default_generators[torch.cuda.current_device()]))
        yield


def _seed_of(generator):
    return hash((generator.initial_seed(), generator.get_offset()))


def _tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _on_host(value):
    """A CPU tensor over a CUDA tensor's memory, the CPU for a device, and for a generator one in its state."""
    if isinstance(value, torch.device):
        return _CPU
    if isinstance(value, torch.Generator):
        return torch.Generator(_CPU).manual_seed(_seed_of(value))
    if not (isinstance(value, torch.Tensor) and value.is_cuda):
        return value
    return replay.at_address(value, _CPU)


def _boxed(op, args):
    """A Python kernel gets the 2.0 of `x + 2.0` as a number, and the original wants a tensor of the right dtype."""

    def boxed(value, argument):
        if not (isinstance(value, (int, float)) and isinstance(argument.type, torch.TensorType)):
            return value
        other = next(each for each in args if isinstance(each, torch.Tensor))
        return torch.ones((), dtype=torch.result_type(other, value), device=_CPU)

    return list(map(boxed, args, op._schema.arguments))


def _filled(result, reference, args, kwargs):
    with torch.no_grad(), torch._C._DisableAutocast():
        values = reference(*tree_map(_on_host, args), **tree_map(_on_host, kwargs))
        for out, value in zip(tree_leaves(result), tree_leaves(values), strict=False):
            if isinstance(out, torch.Tensor) and value is not None and value.data_ptr() != out.data_ptr():
                if out.numel() != value.numel():  # A size that depends on the numbers, as `nonzero`'s does.
                    out.resize_(value.shape)
                _on_host(out).copy_(value.reshape(out.shape))
    return values if isinstance(result, (bool, int, float)) else result


def _on_cpu_alone(op, reference, args, kwargs):
    """For ops whose host code needs cuDNN or cuSOLVER. Its checks of devices and dtypes are made here instead."""
    first, *others = _tensors(args)
    kinds = {(each.device, each.dtype) for each in (first, *others) if each.is_floating_point()}
    if len(kinds) > 1:
        raise RuntimeError(f"The operands of {op} should have the same device and dtype, but have {kinds}")

    def on_device(value):
        was_widened = value.dtype is torch.float32 and first.is_floating_point()
        moved = torch.empty_like(value, device=first.device, dtype=first.dtype if was_widened else None)
        _on_host(moved).copy_(value)
        return moved

    with torch._C._DisableAutocast():
        return tree_map_only(torch.Tensor, on_device, reference(*tree_map(_on_host, args), **kwargs))
