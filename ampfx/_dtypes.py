"""The floating types that ampfx moves between."""

from __future__ import annotations

import functools
import math
import struct

import torch

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16
HALF = (FP16, BF16)
CASTABLE = (FP32, FP16, BF16)
WIDE_INTEGERS = (torch.int64, torch.int32, torch.int16)
"""Half cannot hold all their values."""

# A sum of this many gradients in half is within a rounding or two. At 1,000 it was 47% wrong.
MOST_HALF_SUMS = 4
# A sum or a product of this many terms, each rounded to half, has lost a digit.
LONG_CHAIN = 8

_SHORT_NAMES = {FP32: "fp32", FP16: "fp16", BF16: "bf16", torch.float64: "fp64"}


def short_name(dtype: torch.dtype) -> str:
    return _SHORT_NAMES.get(dtype) or str(dtype).removeprefix("torch.")


@functools.lru_cache(maxsize=4096)
def holds(dtype: torch.dtype, value: float) -> bool:
    """Whether a constant still does its job in a half type.

    It does not if it overflows, falls below the normal range (an epsilon), or rounds to the whole number that it was
    written to stay clear of (`1 - 1e-7`).
    """
    if value == 0 or not math.isfinite(value):
        return True
    limits = torch.finfo(dtype)
    if not limits.tiny <= abs(value) <= limits.max:
        return False
    return not 0 < abs(abs(value) - 1) <= limits.eps / 2


def is_exact(dtype: torch.dtype, value: float) -> bool:
    """Whether a half type stores this number without rounding."""
    if not holds(dtype, value):
        return False
    if dtype is FP16:
        return bool(struct.unpack("e", struct.pack("e", value))[0] == value)
    return struct.pack("<f", value)[:2] == b"\0\0"


def fit(dtype: torch.dtype, value: float) -> float:
    """The nearest number that a half type holds and that is neither infinite, zero nor one."""
    limits = torch.finfo(dtype)
    size = abs(value)
    if size == 0 or not size < math.inf:
        return value
    if size > limits.max:
        return limits.max if value > 0 else -limits.max
    smallest = limits.tiny * limits.eps
    if size < smallest:
        return smallest if value > 0 else -smallest
    if 0 < 1 - size <= limits.eps / 2:
        return 1 - limits.eps / 2 if value > 0 else limits.eps / 2 - 1
    return value
