"""Launches a Triton program, and converts between fp32 and the half types in one.

Triton's interpreter truncates to bf16. So there, and in the step, bf16 is converted with integer arithmetic.
"""

# ruff: noqa: N803
import contextlib
import functools
from typing import Any

import torch
import triton
import triton.language as tl

from ampfx.kernels.runtime._recorder import RECORDER, Recorder

THREADS = 128
COMPILED: dict[tuple[Any, ...], tuple[Any, ...]] = {}
"""By program, device, and arguments with dtypes for tensors."""
_MOST_COMPILED = 4096
_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@functools.cache
def warp_size(device: torch.device) -> int:
    """32 threads on NVIDIA's GPUs, and 64 on most of AMD's."""
    return int(torch.cuda.get_device_properties(device).warp_size) if device.type == "cuda" else 32


def launch(program: Any, programs_needed: int, device: torch.device, *args: Any, threads: int = THREADS) -> None:
    """A call like an earlier one goes straight to the compiled kernel. Triton's own look-up costs more than that."""
    if not programs_needed:
        return
    if (recorder := RECORDER.get()) is not None:
        _record(recorder, program, programs_needed, device, args, threads)
        return
    index, (key, values, known) = device.index, _look_up(program, device, args)
    if known is not None:
        run, stream_of, *handles = known
        run(programs_needed, 1, 1, stream_of(index), *handles, None, None, None, *values)
        return
    with contextlib.nullcontext() if index is None else torch.cuda.device(device):
        kernel = program[(programs_needed,)](*args, num_warps=max(1, threads // warp_size(device)))
    if isinstance(kernel, triton.compiler.CompiledKernel) and key is not None:
        if len(COMPILED) >= _MOST_COMPILED:
            COMPILED.clear()
        stream_of = triton.runtime.driver.active.get_current_stream
        COMPILED[key] = kernel.run, stream_of, kernel.function, kernel.packed_metadata


def _look_up(program: Any, device: torch.device, args: tuple[Any, ...]) -> tuple[Any, list[Any], Any]:
    """A call's key if it is aligned, its arguments with addresses for tensors, and its kernel if that is known."""
    values, key, low_bits = [*args], [id(program), device, *args], 0
    for at, arg in enumerate(args):
        if isinstance(arg, torch.Tensor):
            values[at], key[at + 2] = arg.data_ptr(), arg.dtype
            low_bits |= values[at]
    if low_bits % 16:
        return None, values, None
    is_here = device.index is None or device.index == torch.cuda.current_device()
    return tuple(key), values, COMPILED.get(tuple(key)) if is_here else None


def _record(recorder: Recorder, program: Any, count: int, device: torch.device, args: Any, threads: int) -> None:
    """Launch, and write the line that does so again."""
    with recorder.paused() as lines:
        launch(program, count, device, *args, threads=threads)
        if (known := _look_up(program, device, args)[2]) is None:
            lines.append(recorder.call_of(launch, program, count, device, *args, threads=threads))
            return
        run, stream_of, *handles = known
        recorder.constants["current_stream"] = functools.partial(stream_of, device.index)
        values = [
            recorder.address_of(each) if isinstance(each, torch.Tensor) else recorder.source(each) for each in args
        ]
        given = f"{count}, 1, 1, stream", *map(recorder.source, handles), "None, None, None", *values
        lines.append(f"{recorder.source(run)}({', '.join(given)})")


def power_of_two(size: int) -> int:
    """The least that is no smaller."""
    return 1 << (size - 1).bit_length()


@triton.jit
def widen(stored: tl.tensor) -> tl.tensor:
    if stored.dtype == tl.int16:
        return (stored.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        return stored.to(tl.float32)


@triton.jit
def narrow(value: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    if tl.int16 == TYPE:
        bits = value.to(tl.int32, bitcast=True)
        rounded = bits + 0x7FFF + ((bits >> 16) & 1)
        return tl.where((bits & 0x7FFFFFFF) > 0x7F800000, 0x7FC0, rounded >> 16).to(tl.int16)
    else:
        return value.to(TYPE)


@triton.jit
def _widened(stored: tl.tensor) -> tl.tensor:
    if _IS_INTERPRETED and stored.dtype == tl.bfloat16:
        stored = stored.to(tl.int16, bitcast=True)
    return widen(stored)


@triton.jit
def read(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Numbers in fp32, with zeros outside the mask."""
    return _widened(tl.load(pointers, mask=mask, other=0.0))


@triton.jit
def write(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Store fp32 numbers, and give them as they have been rounded."""
    if _IS_INTERPRETED and pointers.dtype.element_ty == tl.bfloat16:
        stored = narrow(values, tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        stored = values.to(pointers.dtype.element_ty)
    tl.store(pointers, stored, mask=mask)
    return _widened(stored)
