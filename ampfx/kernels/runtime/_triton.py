"""Launches a Triton program, and converts between fp32 and the half types in one.

bf16 is read and written as int16 and converted with integer arithmetic. That rounds alike on every GPU and in Triton's
interpreter, whose own conversion truncates.
"""

# ruff: noqa: N803
import contextlib
import functools
from typing import Any

import torch
import triton
import triton.language as tl

THREADS = 128


@functools.cache
def warp_size(device: torch.device) -> int:
    """32 threads on NVIDIA's GPUs, and 64 on most of AMD's."""
    return int(torch.cuda.get_device_properties(device).warp_size) if device.type == "cuda" else 32


def launch(program: Any, programs_needed: int, device: torch.device, *args: Any, one_warp: bool = False) -> None:
    if programs_needed:
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            program[(programs_needed,)](*args, num_warps=1 if one_warp else THREADS // warp_size(device))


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
