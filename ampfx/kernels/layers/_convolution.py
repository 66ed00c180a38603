"""A bf16 convolution without groups, on the matrix product of `_linear.py`."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ampfx import _hardware
from ampfx._dtypes import BF16
from ampfx.kernels._convolution_faults import fault, geometry_of, may_fail_twice_derived
from ampfx.kernels.layers._linear import Optional, are_bf16, pays, unread_factors
from ampfx.kernels.layers._operation import Operation, wave
from ampfx.kernels.layers._twice_derived import in_fp32

FEWEST_WEIGHTS = 1 << 17
"""With bf16 instructions, torch's kernel is the faster until laying out the weight takes much of its time."""


class Axis(NamedTuple):
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    def results(self, size: int, taps: int) -> int:
        return (size + 2 * self.padding - self.dilation * (taps - 1) - 1) // self.stride + 1


def convolution_pays(images: Any, pixels: Sequence[Any], weight: Sequence[Any]) -> bool:
    """For the result's sizes and the weight's."""
    size = math.prod(weight)
    if isinstance(size, int) and size < FEWEST_WEIGHTS and _hardware.is_native(torch.device("cpu"), BF16):
        return False
    return pays(images * math.prod(pixels), math.prod(weight[1:]), weight[0])


def _on_torch(
    x: torch.Tensor, weight: torch.Tensor, bias: Optional, axes: tuple[Axis, Axis], channels_last: bool
) -> torch.Tensor:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    stride, padding, dilation = zip(*axes, strict=True)
    return F.conv2d(x, weight, bias, stride, padding, dilation).contiguous(memory_format=layout)


def _torch_is_right(x: torch.Tensor, weight: torch.Tensor, axes: tuple[Axis, Axis]) -> bool:
    geometry = geometry_of("conv2d", (x, weight, None, *zip(*axes, strict=True)), {})
    return geometry is not None and not (fault(geometry, layout_is_known=False) or may_fail_twice_derived(geometry))


def _reference(
    x: torch.Tensor, weight: torch.Tensor, bias: Optional, axes: tuple[Axis, Axis], channels_last: bool
) -> torch.Tensor:
    """In fp32, because torch's half kernel is wrong for some shapes."""
    return in_fp32(functools.partial(_on_torch, axes=axes, channels_last=channels_last), x, weight, bias)


def _samples(x: torch.Tensor, *others: Any) -> tuple[Any, ...]:
    return wave((2, 19, 7, 6), x, 0), wave((21, 19, 3, 3), x, 1), wave((21,), x, 2), (Axis(2, 1), Axis(1, 1)), True


CONVOLUTION = Operation("convolution", _reference, _samples, unread=unread_factors)


def convolution(
    x: torch.Tensor, weight: torch.Tensor, bias: Optional, steps: Sequence[Sequence[int]], channels_last: bool
) -> torch.Tensor:
    """`F.conv1d` or `F.conv2d` on a batch. `steps` has the fields of an `Axis` for each axis.

    In a graph for varying sizes a call may be too small for our kernel. It goes to torch's, if that is right for it.
    """
    if len(steps) == 1:
        return convolution(x.unsqueeze(2), weight.unsqueeze(2), bias, (Axis(), *steps), False).squeeze(2)
    axes = Axis(*steps[0]), Axis(*steps[1])
    pixels = list(map(Axis.results, axes, x.shape[2:], weight.shape[2:]))
    if not (x.shape[1] == weight.shape[1] and min(pixels) > 0 and are_bf16(x, weight, bias)):
        return _reference(x, weight, bias, axes, channels_last)
    is_ours = convolution_pays(len(x), pixels, weight.shape) or not _torch_is_right(x, weight, axes)
    return (CONVOLUTION if is_ours else _on_torch)(x, weight, bias, axes, channels_last)
