"""Compiles Numba programs, and runs them on torch's own threads.

A program is a C function of one pointer. The pointer leads to a job: int64 cells that hold a shared counter of blocks,
and the addresses of everything else.

A second pool would compete with torch's, whose threads spin for a while after each op, and would not survive a fork.
So a program is handed to the OpenMP runtime that torch has loaded, with `torch.get_num_threads()` threads.
"""

from __future__ import annotations

import array
import contextlib
import ctypes
import functools
import struct
import threading
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import torch
from llvmlite import ir
from numba import types
from numba.core.caching import FunctionCache
from numba.core.registry import cpu_target
from numba.extending import intrinsic, register_jitable

from ampfx._dtypes import BF16, FP16, FP32
from ampfx._torch.ops import torch_library

AS_FP32, AS_FP16, AS_BF16 = range(3)
NEXT_BLOCK, BLOCKS, ROWS, CELLS, OWNERS, SERIAL, FIRST_EXTRA = range(7)

_TRIPLE, _, FEATURES = cpu_target.target_context.codegen().magic_tuple()
CONVERTS_FP16 = "+f16c" in FEATURES or _TRIPLE.startswith(("aarch64", "arm64"))
_KINDS = {FP32: AS_FP32, FP16: AS_FP16, BF16: AS_BF16}
_BLOCKS_PER_THREAD = 4  # With fewer, waking a thread costs more than it saves.

inlined = register_jitable(forceinline=True, error_model="numpy")
called = register_jitable(error_model="numpy")


def kind_of(dtype: torch.dtype) -> int:
    if dtype is FP16 and not CONVERTS_FP16:
        raise NotImplementedError("this CPU has no instructions that convert fp16")
    return _KINDS[dtype]


def _pointer_to(element: Any) -> Any:
    @intrinsic
    def pointer(typing: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

        return types.CPointer(element)(types.int64), generate

    return pointer


f32s, f64s, i16s, i32s, i64s = map(_pointer_to, (types.float32, types.float64, types.int16, types.int32, types.int64))
i8s, u8s = map(_pointer_to, (types.int8, types.uint8))


@intrinsic
def take_block(typing: Any, job: Any) -> Any:
    """Add one to the cell that a pointer leads to, and give what it held."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", args[0], ir.Constant(ir.IntType(64), 1), "monotonic")

    return types.int64(job), generate


def _cells_after(skipped: int) -> Any:
    @intrinsic(prefer_literal=True)
    def read(typing: Any, pointer: Any, first: Any, count: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            places = (ir.IntType(64)(skipped + first.literal_value + at) for at in range(count.literal_value))
            values = [builder.load(builder.gep(args[0], [place])) for place in places]
            return context.make_tuple(builder, signature.return_type, values)

        return types.UniTuple(types.int64, count.literal_value)(pointer, first, count), generate

    return read


cells, extras = _cells_after(0), _cells_after(FIRST_EXTRA)
"""`count` cells from the one at `first` on, as a tuple. `extras` counts from the first value that `run` was given."""


@intrinsic
def real(typing: Any, cell: Any) -> Any:
    """A float that `run` was given."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fptrunc(builder.bitcast(args[0], ir.DoubleType()), ir.FloatType())

    return types.float32(types.int64), generate


@functools.cache
def _fingerprint() -> int:
    """Of all the kernels' source: a program inlines helpers and constants from other folders."""
    return zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))))


def compiled(program: Callable[[Any], None], *variant: int) -> Any:
    """A program's machine code, from the disk cache if it is there."""
    # The cache watches only the program's own file, and names its entries after the function. With entries of their
    # own, variants that several processes compile at once cannot be mixed up.
    program.__qualname__ = "_".join(map(str, (program.__qualname__, *variant, _fingerprint())))
    signature = types.void(types.CPointer(types.int64))
    compile_program = functools.partial(numba.cfunc, signature, error_model="numpy")
    with contextlib.suppress(Exception):  # Unpickling a damaged entry raises many kinds.
        return compile_program(cache=True)(program)
    with contextlib.suppress(RuntimeError, OSError):  # There may be nowhere to keep a cache.
        FunctionCache(program).flush()
        return compile_program(cache=True)(program)
    return compile_program()(program)


@functools.cache
def _openmp() -> Any:
    """`GOMP_parallel`, which GNU's, LLVM's and Intel's runtimes export, or None."""
    try:
        parallel = torch_library().GOMP_parallel
    except (AttributeError, OSError):
        return None
    parallel.argtypes, parallel.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
    return parallel


@functools.cache
def _callable(address: int) -> Any:
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)  # ctypes releases the GIL for the call.


def share(program: Any, job: array.array[int], threads: int) -> None:
    address, work = job.buffer_info()[0], _callable(program.address)
    if threads < 2:
        work(address)
    elif _openmp() is not None:
        _openmp()(program.address, address, threads, 0)
    else:
        helpers = [threading.Thread(target=work, args=(address,)) for _ in range(threads - 1)]
        for helper in helpers:
            helper.start()
        try:
            work(address)
        finally:
            for helper in helpers:
                helper.join()


def team_for(blocks: int) -> int:
    """All or one: OpenMP ends the threads that a smaller team leaves out, and torch would start them again."""
    return torch.get_num_threads() if blocks >= 2 * _BLOCKS_PER_THREAD else 1


def run(program: Any, blocks: int, *values: Any, threads: int | None = None) -> None:
    """Run a program on tensors, dtypes, whole numbers and floats. None is the address 0."""
    share(program, array.array("q", (0, blocks, 0, 0, 0, 0, *map(_cell, values))), threads or team_for(blocks))


def _cell(value: Any) -> int:
    if isinstance(value, int):
        return value
    if isinstance(value, torch.Tensor):
        return value.data_ptr()
    if isinstance(value, torch.dtype):
        return kind_of(value)
    return 0 if value is None else int(struct.unpack("q", struct.pack("d", value))[0])
