"""Runs a layer norm or an RMS norm and the casts around it as one kernel.

torch's half kernel sums the weights' gradients in half, and its fp32 one needs a copy of the input.

    layer_norm(x.to(float32), shape, w, b).to(bfloat16)      ->      norm(x, w, b, shape, eps, True, bfloat16)
"""

from __future__ import annotations

import torch
from torch.fx import GraphModule, Node

from ampfx._dtypes import FP32
from ampfx.kernels.layers.norm import NORM
from ampfx.passes._node_info import info, planned
from ampfx.passes._patterns import (
    arguments,
    before_widening,
    may_use_kernel,
    name_of,
    with_narrowing,
)
from ampfx.passes._rewrite import begin_rewrite

_NAME = "fast_norms"


def fast_norms(graph: GraphModule) -> None:
    for node in [node for node in graph.graph.nodes if name_of(node) in ("layer_norm", "rms_norm")]:
        if may_use_kernel(node, NORM, _NAME):
            x = arguments(node, input=None)[0]
            # The cast is also a copy, so the kernel still reads that if the half input is written to later.
            if not _fuse(node, before_widening(x), skipped=[x] if before_widening(x) is not x else []):
                _fuse(node, x, skipped=[])


def _fuse(node: Node, x: Node, skipped: list[Node]) -> bool:
    centre, bias = name_of(node) == "layer_norm", None
    if centre:
        _, shape, weight, bias, eps = arguments(
            node, input=None, normalized_shape=None, weight=None, bias=None, eps=1e-5
        )
    else:
        _, shape, weight, eps = arguments(node, input=None, normalized_shape=None, weight=None, eps=None)
    last = with_narrowing(node) if info(with_narrowing(node)).added else node
    rewrite = begin_rewrite(_NAME, [node, last], shared=skipped) if isinstance(shape, (tuple, list)) else None
    if rewrite is None:
        return False
    affine = [None if part is None else rewrite.cast(part, FP32) for part in (weight, bias)]
    options = tuple(shape), torch.finfo(FP32).eps if eps is None else eps, centre, planned(last).dtype
    return rewrite.commit(
        rewrite.add(NORM, x, *affine, *options, like=node, remark="one CPU kernel"), saves_result=False
    )
