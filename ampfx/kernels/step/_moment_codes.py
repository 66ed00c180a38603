"""Adam's two moments as a byte each, in torch ops. This is version 1 of AdamW8bit's saved state.

Each row of a weight is cut into groups of `GROUP` elements, and each group has three fp32 scales.

- The second moment is kept as its root. Code 255 is the group's largest root, and each lower code takes an equal pitch
  off its bits, which is about a constant factor, down to the smallest. Code 0 is for an exact zero alone.
- The first moment is kept as its ratio to that root, in a linear code. That ratio is Adam's update, so each element's
  update has the same precision whatever the size of its gradients, and none can explode.

Both are rounded stochastically, with the noise of `_rounding`, since a step changes them by less than a code.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F

from ampfx._dtypes import FP32
from ampfx.kernels.step._rounding import hashed

GROUP = 128
SCALES = 3
LARGEST_RATIO, LARGEST_ROOT, SMALLEST_ROOT = range(SCALES)
MOST_RATIO, TOP_CODE = 127, 255
NARROWEST_RANGE, SHARE_OF_EPS = 20 << 23, 2.0**-6
"""The codes leave out a root only if it is below both 2**-20 of its group's largest, here in a float's bits, and this
share of Adam's eps, beside which it does not count. So a dead unit does not make its neighbours' codes coarse."""
LARGEST_GRADIENT = 2.0**63
"""A larger one counts as this. Its square would be inf, which no group's scale could hold."""


class Codes(NamedTuple):
    """One weight's moments. The codes are (rows, width), and the scales (rows, groups in a row, 3)."""

    first: torch.Tensor
    second: torch.Tensor
    scales: torch.Tensor


def groups_in(width: int) -> int:
    return -(-width // GROUP)


def zero_codes(rows: int, width: int, device: torch.device) -> Codes:
    first, second = (torch.zeros(rows, width, dtype=dtype, device=device) for dtype in (torch.int8, torch.uint8))
    return Codes(first, second, torch.zeros(rows, groups_in(width), SCALES, dtype=FP32, device=device))


def _grouped(values: torch.Tensor) -> torch.Tensor:
    return F.pad(values, (0, -values.shape[1] % GROUP)).reshape(len(values), groups_in(values.shape[1]), GROUP)


def _ladder(largest: torch.Tensor, smallest: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The bits of the top code, and the pitch."""
    top = largest.view(torch.int32)
    return top, (top - smallest.view(torch.int32)) // (TOP_CODE - 1) + 1


def _roots(codes: torch.Tensor, top: torch.Tensor, pitch: torch.Tensor) -> torch.Tensor:
    return torch.where(codes == 0, 0, top - (TOP_CODE - codes) * pitch).view(FP32)


def decode(codes: Codes) -> tuple[torch.Tensor, torch.Tensor]:
    """Both moments in fp32, as (rows, width)."""
    ratio, largest, smallest = codes.scales.split(1, -1)
    roots = _roots(_grouped(codes.second).int(), *_ladder(largest, smallest))
    first = _grouped(codes.first) * (ratio * (1 / MOST_RATIO)) * roots
    width = codes.first.shape[1]
    return first.flatten(1)[:, :width], roots.square_().flatten(1)[:, :width]


def _noise(like: torch.Tensor, step: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Two numbers from 0 to 1 for each element."""
    bits = hashed(torch.arange(like.numel(), device=like.device), step).view(like.shape)
    one, other = (_grouped(each & 0xFFFF).float() * 2.0**-16 for each in (bits >> 16, bits))
    return one, other


def encode(first: torch.Tensor, second: torch.Tensor, step: torch.Tensor, eps: float = 0.0) -> Codes:
    """For fp32 moments of (rows, width), after this many steps."""
    noise, bits = _noise(first, step), _grouped(second.sqrt()).view(torch.int32)
    top = bits.amax(-1, keepdim=True)
    floor = (top - NARROWEST_RANGE).minimum(second.new_full((), eps * SHARE_OF_EPS).view(torch.int32))
    bottom = torch.where(bits == 0, top, bits).amin(-1, keepdim=True).maximum(floor)
    pitch = _ladder(top, bottom)[1]
    rungs = ((top - bits.maximum(bottom)).float() * pitch.float().reciprocal() + noise[0]).int()
    root_codes = torch.where(bits == 0, 0, TOP_CODE - rungs.clamp(max=TOP_CODE - 1))
    ratios = torch.where(bits == 0, 0, _grouped(first) / _roots(root_codes, top, pitch))
    ratio = ratios.abs().amax(-1, keepdim=True)
    gain = torch.where(ratio > 2.0**-100, MOST_RATIO / ratio, 0)
    ratio_codes = (ratios * gain + noise[1]).floor().clamp(-MOST_RATIO, MOST_RATIO)
    ratio_codes, root_codes = (each.flatten(1)[:, : first.shape[1]] for each in (ratio_codes, root_codes))
    scales = torch.cat([ratio, top.view(FP32), bottom.view(FP32)], -1)
    return Codes(ratio_codes.to(torch.int8).contiguous(), root_codes.to(torch.uint8).contiguous(), scales)


def are_sound(codes: Codes) -> bool:
    """Whether `encode` could have written these. It waits for the device."""
    first, second = _grouped(codes.first), _grouped(codes.second)
    ratio, largest, smallest = codes.scales.unbind(-1)
    lowest, highest = (each.int() for each in first.aminmax(dim=-1))
    widest, is_unused = highest.maximum(-lowest), largest == 0
    holds = [
        largest.square().isfinite() & ratio.isfinite() & ~codes.scales.signbit().any(-1),
        (smallest <= largest) & (is_unused | (smallest >= 2.0**-80)),  # The root of the least fp32 number is more.
        # Each scale is that of some element, which then has the last code.
        second.amax(-1) == torch.where(is_unused, 0, TOP_CODE),
        torch.where(ratio > 2.0**-100, (widest == MOST_RATIO) | (widest == MOST_RATIO - 1), widest == 0),
        ~((second == 0) & (first != 0)).any(-1),
    ]
    return bool(torch.stack(holds).all())
