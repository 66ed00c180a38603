"""Has cross-entropy read half logits, so that no fp32 copy of them is made or kept for backward.

    cross_entropy(logits.float().view(-1, n), labels)      ->      fused_cross_entropy(logits.view(-1, n), labels)

`nll_loss` of a `log_softmax` is the same loss, and is fused too.
"""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch.fx import GraphModule, Node

from ampfx._dtypes import FP32
from ampfx.kernels.layers.cross_entropy import cross_entropy
from ampfx.kernels.runtime._fused_op import has_kernels
from ampfx.passes._node_info import info, is_view, is_written, planned, retyped, tensor_inputs
from ampfx.passes._patterns import (
    arguments,
    before_widening,
    call_instead,
    is_contiguous,
    is_dense_float,
    mark,
    may_be_large,
    may_fuse,
    memory_order,
    name_of,
    replace,
)

_NAME = "fuse_cross_entropy"
_ARGUMENTS: dict[str, Any] = {
    "input": None,
    "target": None,
    "weight": None,
    "size_average": None,
    "ignore_index": -100,
    "reduce": None,
    "reduction": "mean",
    "label_smoothing": 0.0,
}


def fuse_cross_entropy(graph: GraphModule) -> None:
    for node in [node for node in graph.graph.nodes if info(node).function in (F.cross_entropy, F.nll_loss)]:
        logits, target, weight, average, ignored, reduce, reduction, smoothing = arguments(node, **_ARGUMENTS)
        parts = [node]
        if info(node).function is F.nll_loss:
            if name_of(logits) != "log_softmax":
                continue
            parts.append(logits)
            logits, dim = arguments(logits, input=None, dim=None)
            if dim not in (1, 1 - planned(logits).ndim):
                continue
        if not (is_dense_float(logits) and info(node).policy.eager and average is None and reduce is None):
            continue
        value = planned(logits)
        if memory_order(logits)[-1:] != [1] or planned(target).is_floating_point() or not may_be_large(*value.shape):
            continue
        views, cast = _views_before(logits)
        half = before_widening(cast)
        if (
            half is cast
            or (views and not is_contiguous(half))
            or is_written(half)
            or not has_kernels(value.device.type)
        ):
            continue
        if may_fuse([*parts, *views, cast], node, _NAME):
            replace(cast, half)
            for view in views:
                info(view).value = retyped(planned(view), planned(half).dtype)
            call_instead(
                node, cross_entropy, (logits if views else half, target, weight, ignored, reduction, smoothing)
            )
            for part in parts[1:]:
                graph.graph.erase_node(part)
            mark(node, _NAME, "it reads the half logits, and keeps no fp32 copy")


def _views_before(node: Node) -> tuple[list[Node], Node]:
    views = []
    while is_view(node) and len(tensor_inputs(node)) == 1 and getattr(planned(node.args[0]), "dtype", None) is FP32:
        views.append(node)
        node = node.all_input_nodes[0]
    return views, node
