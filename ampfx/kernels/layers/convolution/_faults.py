"""The shapes for which torch's half convolution on a CPU gives wrong numbers, without an error, or crashes.

They were found by comparing random convolutions with fp32 on oneDNN 3.12, which `benchmarks/convolutions.py` repeats.
Each rule is somewhat wider than the failures seen. A comparison with a varying size becomes a guard of the graph, so
constants are compared first. The faults with a stride are known upstream: https://github.com/pytorch/pytorch/issues/169688
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ampfx import _hardware

_DIRECT = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_TRANSPOSED = (*_DIRECT[:5], "output_padding", "groups", "dilation")
_EITHER = (*_DIRECT[:6], "transposed", "output_padding", "groups")
SIGNATURES = {
    **{f"conv{count}d": _DIRECT for count in (1, 2, 3)},
    **{f"conv_transpose{count}d": _TRANSPOSED for count in (1, 2, 3)},
    **dict.fromkeys(("convolution", "_convolution"), _EITHER),
}


class _Axis(NamedTuple):
    """The sizes and options of a convolution along one spatial axis."""

    size: Any
    results: Any
    taps: Any
    stride: Any
    padding: Any
    dilation: Any

    @property
    def reach(self) -> Any:
        return self.dilation * (self.taps - 1) + 1


class Geometry(NamedTuple):
    """The sizes of a convolution, or of the one whose gradient a transposed one is. The same kernels run both."""

    images: Any
    channels: Any
    """Those of one group."""
    groups: Any
    axes: tuple[_Axis, ...]
    operands: tuple[torch.Tensor, torch.Tensor]


def geometry_of(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Geometry | None:
    """None for another op or device, and for arguments that torch is to refuse."""
    if name not in SIGNATURES:
        return None
    given = dict(zip(SIGNATURES[name], args, strict=False)) | dict(kwargs)
    x, weight = given.get("input"), given.get("weight")
    if not (isinstance(x, torch.Tensor) and isinstance(weight, torch.Tensor) and x.is_cpu) or x.is_nested:
        return None
    count = weight.ndim - 2
    if count < 1 or x.ndim - count not in (1, 2):
        return None
    options = [given.get(*item) for item in (("stride", 1), ("padding", 0), ("dilation", 1), ("output_padding", 0))]
    options = [each if isinstance(each, (tuple, list)) else [each] for each in options]
    if any(len(each) not in (1, count) for each in options):
        return None
    axes = []
    for at in range(count):
        stride, padding, dilation, extra = (each[at % len(each)] for each in options)
        size, taps = x.shape[at - count], weight.shape[at - count]
        if any(each is None or isinstance(each, str) for each in (stride, dilation, extra)) or stride < 1:
            return None
        span = dilation * (taps - 1)
        if isinstance(padding, str):
            size, padding = (size + span % 2, span // 2) if padding == "same" else (size, 0)
        if given.get("transposed", "transpose" in name):
            size, results = (size - 1) * stride - 2 * padding + span + extra + 1, size
        else:
            results = (size + 2 * padding - span - 1) // stride + 1
        axes.append(_Axis(size, results, taps, stride, padding, dilation))
    images = x.shape[0] if x.ndim == weight.ndim else 1
    return Geometry(images, weight.shape[1], given.get("groups", 1), tuple(axes), (x, weight))


def fault(geometry: Geometry, *, layout_is_known: bool) -> str | None:
    """What in a convolution puts its result or its gradients at risk."""
    *outer, row = geometry.axes
    if (risk := channels_last_fault(geometry)) and (
        not layout_is_known or any(each.stride(-len(outer) - 2) <= each.stride(-1) for each in geometry.operands)
    ):
        return f"{risk} in channels-last layout"
    for axis in outer:
        if axis.dilation > 1 and axis.taps % 2 == 0 and axis.size < axis.dilation:
            return "an input smaller than the dilation"
        if (border := axis.padding // axis.dilation) > 1 and (axis.size <= border or axis.results <= border):
            return "an input smaller than its padding"
    if row.dilation == 1 and _packs_wrongly(geometry.channels, row.taps):
        return "a wide filter on few channels"
    if any(axis.stride > 1 and (axis.dilation > 1 or axis.padding >= axis.reach) for axis in geometry.axes):
        return "a stride with a dilation or a wide padding"
    if row.stride > 1 and row.results <= (2 if row.stride > 2 and row.padding else 1):
        return "a stride on so narrow an input"
    if len(outer) == 2:
        if outer[0].stride > 1 and outer[0].taps > 2:
            return "a stride in depth"
        if any(axis.size < axis.reach for axis in outer):
            return "a volume smaller than the filter"
        return _wide_depthwise(geometry)
    return None


def channels_last_fault(geometry: Geometry) -> str | None:
    """What would be at risk in that layout, which torch never gives a 1-d convolution."""
    if any(axis.dilation > 1 for axis in geometry.axes[:-1]):
        return "a dilation"  # The weight's gradient is wrong.
    return _wide_depthwise(geometry) if len(geometry.axes) > 1 else None


def _wide_depthwise(geometry: Geometry) -> str | None:
    """It never returns."""
    is_depthwise = geometry.channels == 1 and geometry.groups > 1
    return "a wide depthwise filter" if is_depthwise and geometry.axes[-1].taps > 13 else None


def may_fail_twice_derived(geometry: Geometry) -> bool:
    """A second derivative convolves with the result's gradient as the filter, and the images as the channels.

    Varying sizes may fail, and add no guard.
    """
    row = geometry.axes[-1]
    if not _hardware.has_amx():
        return False
    if row.dilation > 1 and row.taps == 1:
        return True
    if isinstance(geometry.images, torch.SymInt):
        return bool(row.stride == 1)
    return row.stride == 1 and _packs_wrongly(
        geometry.images, 32 if isinstance(row.results, torch.SymInt) else row.results
    )


def _packs_wrongly(channels: Any, taps: Any) -> bool:
    """With AMX, a row of the filter on few channels is packed into one vector, and misread if it fills whole tiles."""
    numbers = channels * taps
    return _hardware.has_amx() and channels < 16 and channels % 2 == 0 and numbers > 32 and numbers % 32 == 0  # type: ignore[no-any-return]
