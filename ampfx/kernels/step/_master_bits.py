"""A master weight as a half weight and its low bits, in torch ops.

The half weight is the truth. The low bits only refine it, so an edit by hand wins, to half a unit in the last place.
"""

from __future__ import annotations

import torch

from ampfx._dtypes import BF16, FP32

_EXPONENT = 0x7F80


def split(master: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A bf16 weight, with ties rounded away from zero, and 16 signed spare bits."""
    bits = master.view(torch.int32)
    high = torch.where(master.isnan(), 0x7FC0, (bits + 0x8000) >> 16)
    return high.to(torch.int16).view(BF16), bits.to(torch.int16)


def join(weight: torch.Tensor, low_bits: torch.Tensor | None) -> torch.Tensor:
    """The fp32 master of a weight, as a new tensor."""
    if low_bits is None:
        return weight.to(FP32, copy=True)
    if low_bits.dtype is FP32:
        return torch.where(low_bits.to(weight.dtype) == weight, low_bits, weight.float())
    high = weight.view(torch.int16).int()
    # Old spare bits must not turn a weight that was set to zero or infinity into something else.
    ordinary = ((high & 0x7FFF) != 0) & ((high & _EXPONENT) != _EXPONENT)
    return ((high << 16) + torch.where(ordinary, low_bits, 0)).view(FP32)


def store(master: torch.Tensor, weight: torch.Tensor, low_bits: torch.Tensor | None) -> None:
    """Write an fp32 value into a weight and its low bits."""
    if low_bits is None or low_bits.dtype is FP32:
        high = low = master
    else:
        high, low = split(master)
    weight.copy_(high)
    if low_bits is not None:
        low_bits.copy_(low)
