"""Stochastic rounding to half, in torch ops.

A value is rounded away from zero with a chance equal to its distance from the half number below, so an update that is
smaller than their spacing still counts on average. The noise is a hash of the step and of the element's place in its
tensor's memory, so ranks and resumed runs agree, and torch's generators are left alone.
"""

from __future__ import annotations

import torch

from ampfx._dtypes import BF16, FP16
from ampfx.kernels.step._batches import memory_order

PLACE_FACTOR, STEP_FACTOR, FIRST_MIX, SECOND_MIX = -0x61C8864F, -0x7A143589, 0x7FEB352D, -0x7B935975
"""As int32. The last two are those of Chris Wellons's lowbias32, which is in the public domain."""
BF16_LACKS, FP16_LACKS = 0xFFFF, 0x1FFF
"""The low bits of an fp32 number that each half type has no room for."""
FP16_SMALLEST_NORMAL = 2.0**-14


def hashed(places: torch.Tensor, step: torch.Tensor) -> torch.Tensor:
    """32 bits of noise for each place."""
    bits = places.int() * PLACE_FACTOR + step.int() * STEP_FACTOR
    for shift, factor in ((16, FIRST_MIX), (15, SECOND_MIX)):
        bits = bits.bitwise_xor_((bits >> shift) & ((1 << 32 - shift) - 1)).mul_(factor)  # torch's shift keeps a sign.
    return bits.bitwise_xor_((bits >> 16) & 0xFFFF)


def round_with(values: torch.Tensor, noise: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """fp32 values in a half type. The noise is added to the bits that are then cut off."""
    lacks = BF16_LACKS if dtype is BF16 else FP16_LACKS
    shifted = values
    if dtype is FP16:  # Its subnormal numbers are spaced as its smallest normal ones are, and are rounded among those.
        shift = (values.abs() < FP16_SMALLEST_NORMAL) * values.sign() * FP16_SMALLEST_NORMAL
        shifted = values + shift
    rounded = (noise & lacks).add_(shifted.view(torch.int32)).bitwise_and_(~lacks).view(torch.float32)
    if dtype is FP16:
        rounded -= shift
    return torch.where(values.isnan(), values, rounded).to(dtype)


def rounded_like(weight: torch.Tensor, values: torch.Tensor, step: torch.Tensor) -> torch.Tensor:
    """A half weight's new fp32 values, as it is to store them after this many steps."""
    order = memory_order(weight)
    places = torch.arange(weight.numel(), dtype=torch.int32, device=weight.device)
    noise = hashed(places, step).view([weight.shape[dim] for dim in order]).movedim(list(range(weight.ndim)), order)
    return round_with(values, noise, weight.dtype)
