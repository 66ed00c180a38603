"""On a CPU, runs a layer norm or an RMS norm and the casts around it as one kernel.

torch's half kernel sums the weights' gradients in half, and its fp32 one needs a copy of the input.

    layer_norm(x.to(float32), shape, w, b).to(bfloat16)      ->      norm(x, w, b, shape, eps, True, bfloat16)
"""

from __future__ import annotations

import torch
from torch.fx import GraphModule

from ampfx._dtypes import FP32
from ampfx.kernels.layers.norm import norm
from ampfx.passes._node_info import info, is_written, planned
from ampfx.passes._patterns import (
    arguments,
    before_widening,
    call_instead,
    cast_before,
    is_contiguous,
    is_dense_float,
    mark,
    may_use_cpu_kernel,
    name_of,
    replace,
    with_narrowing,
)


def fast_norms(graph: GraphModule) -> None:
    for node in [node for node in graph.graph.nodes if name_of(node) in ("layer_norm", "rms_norm")]:
        centre = name_of(node) == "layer_norm"
        if centre:
            x, shape, weight, bias, eps = arguments(
                node, input=None, normalized_shape=None, weight=None, bias=None, eps=1e-5
            )
        else:
            (x, shape, weight, eps), bias = (
                arguments(node, input=None, normalized_shape=None, weight=None, eps=None),
                None,
            )
        if not (may_use_cpu_kernel(node, "fast_norms") and is_contiguous(node) and isinstance(shape, (tuple, list))):
            continue
        if not all(part is None or is_dense_float(part) for part in (x, weight, bias)):
            continue
        # A cast is also a copy, which a later write to the input leaves alone.
        source, last = (
            x if is_written(before_widening(x)) or is_written(x) else before_widening(x),
            with_narrowing(node),
        )
        affine = [None if part is None else cast_before(node, part, FP32) for part in (weight, bias)]
        eps = torch.finfo(FP32).eps if eps is None else eps
        dtype = planned(last).dtype if info(last).added else info(node).decision.dtype
        call_instead(node, norm, (source, *affine, tuple(shape), eps, centre, dtype))
        mark(node, "fast_norms", "one CPU kernel")
        if last is not node and info(last).added:
            info(node).value = planned(last)
            replace(last, node)
