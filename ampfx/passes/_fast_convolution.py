"""On a CPU, runs large bf16 convolutions without groups on our matrix product, where that is faster than torch's.

conv2d(x, w, b, stride, padding, dilation)      ->      convolution(x, w, b, axes, channels_last)
"""

from __future__ import annotations

from typing import Any

from torch.fx import GraphModule, Node

from ampfx import _hardware
from ampfx._dtypes import BF16
from ampfx.kernels.layers._convolution import convolution, convolution_pays
from ampfx.passes._notes import note, planned
from ampfx.passes._patterns import (
    arguments,
    call_instead,
    for_each_axis,
    is_contiguous,
    is_dense_float,
    mark,
    may_use_our_product,
    memory_order,
    name_of,
    shape_of,
)

_NAME = "fast_convolution"
_DIMENSIONS = {"conv1d": 1, "conv2d": 2}


def fast_convolution(graph: GraphModule) -> None:
    for node in graph.graph.nodes:
        args = _arguments(node)
        if args is None:
            continue
        channels_last = not is_contiguous(node) or "channels_last" in dict(note(node).rewrites)
        # Beside native bf16, changing the layout at each call would cost more than the kernel gains.
        if channels_last or not _hardware.is_native(planned(node).device, BF16):
            call_instead(node, convolution, (*args, channels_last))
            mark(node, _NAME, "ampfx's CPU convolution")


def suits_our_kernel(node: Node) -> bool:
    """Whether this pass takes the node once it is channels-last. It then reads the weight in any layout."""
    return _arguments(node) is not None


def _arguments(node: Node) -> tuple[Any, ...] | None:
    count = _DIMENSIONS.get(name_of(node))
    if count is None or not may_use_our_product(node, _NAME):
        return None
    x, weight, bias, stride, padding, dilation, groups = arguments(
        node, input=None, weight=None, bias=None, stride=1, padding=0, dilation=1, groups=1
    )
    if groups != 1 or not (is_dense_float(x) and is_dense_float(weight) and planned(x).ndim == count + 2):
        return None
    if not (is_contiguous(node) or (count == 2 and memory_order(node) in ([0, 2, 3, 1], [2, 3, 1]))):
        return None
    strides, dilations = for_each_axis(stride, count), for_each_axis(dilation, count)
    if padding == "same" and dilations is not None and all(isinstance(size, int) for size in planned(weight).shape):
        reaches = [step * (taps - 1) for step, taps in zip(dilations, shape_of(weight)[2:], strict=True)]
        padding = None if any(reach % 2 for reach in reaches) else [reach // 2 for reach in reaches]
    paddings = for_each_axis(0 if padding == "valid" else padding, count)
    images, _, *pixels = planned(node).shape
    if strides is None or paddings is None or dilations is None:
        return None
    axes = tuple(zip(strides, paddings, dilations, strict=True))
    return (x, weight, bias, axes) if convolution_pays(images, pixels, planned(weight).shape) else None
