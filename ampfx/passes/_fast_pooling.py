"""On a CPU, runs the max pooling of large channels-last half images on our kernel.

max_pool2d(x, 3, 2, 1)      ->      max_pool(x, (3, 3), (2, 2), (1, 1), False)
"""

from __future__ import annotations

import math

from torch.fx import GraphModule

from ampfx._dtypes import HALF
from ampfx.kernels.layers._max_pool import FEWEST, MOST_TAPS, max_pool
from ampfx.passes._notes import planned
from ampfx.passes._patterns import (
    arguments,
    call_instead,
    for_each_axis,
    is_channels_last,
    is_dense_float,
    mark,
    may_be_large,
    may_use_cpu_kernel,
    name_of,
)

_NAME = "fast_pooling"


def fast_pooling(graph: GraphModule) -> None:
    for node in graph.graph.nodes:
        if name_of(node) != "max_pool2d" or not is_dense_float(node) or not may_use_cpu_kernel(node, _NAME, least=1):
            continue
        x, taps, stride, padding, dilation, ceil_mode = arguments(
            node, input=None, kernel_size=None, stride=None, padding=0, dilation=1, ceil_mode=False
        )
        if not (is_dense_float(x) and planned(x).dtype in HALF and is_channels_last(x) and type(ceil_mode) is bool):
            continue
        taps, stride, padding = (for_each_axis(each, 2) for each in (taps, stride or taps, padding))
        if taps is None or stride is None or padding is None or for_each_axis(dilation, 2) != (1, 1):
            continue
        if math.prod(taps) <= MOST_TAPS and may_be_large(*planned(x).shape, least=FEWEST):
            call_instead(node, max_pool, (x, taps, stride, padding, ceil_mode))
            mark(node, _NAME, "ampfx's CPU pooling")
