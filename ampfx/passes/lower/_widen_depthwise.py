"""On a CPU, computes a strided depthwise convolution in fp32. Its half backward is more than ten times slower.

y = conv2d(x, w, stride=2, groups=c)      ->      y = conv2d(x.to(float32), w.to(float32), ...).to(bfloat16)
"""

from __future__ import annotations

from torch.fx import GraphModule

from ampfx._dtypes import HALF
from ampfx.passes._node_info import info, planned
from ampfx.passes._patterns import (
    arguments,
    is_dense_float,
    mark,
    may_be_large,
    may_rewrite,
    name_of,
    shape_of,
)
from ampfx.passes.casts._insert_casts import compute_in_fp32

_NAME = "widen_depthwise"


def widen_depthwise(graph: GraphModule) -> None:
    for node in [node for node in graph.graph.nodes if name_of(node) == "conv2d" and may_rewrite(node, _NAME)]:
        x, weight, _, stride = arguments(node, input=None, weight=None, bias=None, stride=1)
        if not (
            is_dense_float(x) and planned(x).is_cpu and planned(x).requires_grad and info(node).decision.dtype in HALF
        ):
            continue
        if info(node).decision.fp32_inside:
            continue
        is_strided = any(step != 1 for step in (stride if isinstance(stride, (tuple, list)) else [stride]))
        if is_strided and shape_of(weight)[1] == 1 < shape_of(x)[-3] and may_be_large(*planned(x).shape):
            compute_in_fp32(node)
            mark(node, _NAME, "computed in fp32, which is faster here")
