"""Has cross-entropy read half logits, so that no fp32 copy of them is made or kept for backward.

    cross_entropy(logits.float().view(-1, n), labels)      ->      fused_cross_entropy(logits.view(-1, n), labels)

`nll_loss` of a `log_softmax` is the same loss, and is fused too.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch.fx import GraphModule, Node

from ampfx._dtypes import FP32
from ampfx.kernels.layers.cross_entropy import ROW_LOSSES, cross_entropy
from ampfx.passes._eager_nodes import may_run_eagerly
from ampfx.passes._node_info import info, is_view, planned, tensor_inputs
from ampfx.passes._patterns import (
    RESHAPES,
    TRANSPOSES,
    arguments,
    before_widening,
    changes_dtype_only,
    is_contiguous,
    is_dense_float,
    memory_order,
    name_of,
    operands,
)
from ampfx.passes._rewrite import begin_rewrite
from ampfx.passes.linear._node import linear_of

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


class Loss(NamedTuple):
    """A cross-entropy in a graph, with its arguments."""

    parts: list[Node]
    """The loss, and any `log_softmax` before it."""
    logits: Node
    target: Node
    weight: Node | None
    ignored: Any
    reduction: Any
    smoothing: Any


def losses_in(graph: GraphModule) -> Iterator[Loss]:
    for node in [node for node in graph.graph.nodes if node.target in (F.cross_entropy, F.nll_loss)]:
        logits, target, weight, average, ignored, reduce, reduction, smoothing = arguments(node, **_ARGUMENTS)
        parts = [node]
        if info(node).function is F.nll_loss:
            if name_of(logits) != "log_softmax":
                continue
            parts.append(logits)
            logits, dim = arguments(logits, input=None, dim=None)
            if dim not in (1, 1 - planned(logits).ndim):
                continue
        if is_dense_float(logits) and average is None and reduce is None:
            yield Loss(parts, logits, target, weight, ignored, reduction, smoothing)


def chain_before(logits: Node) -> list[Node]:
    """The nodes that rearrange, scale and shift some logits, from the op that made them to these."""
    source = _source_of(logits)
    return [logits] if source is None else [*chain_before(source), logits]


def _source_of(node: Node) -> Node | None:
    """The one large tensor from which a node may have made its logits."""
    name = name_of(node)
    if name in ("add", "mul", "div") and (pair := operands(node, name)) is not None:
        tensors = [each for each in pair if is_dense_float(each)]
        return max(tensors, key=lambda each: planned(each).ndim, default=None)  # type: ignore[no-any-return]
    passes_on = name in (*RESHAPES, *TRANSPOSES, "flatten", "contiguous", "getitem", "tanh") or changes_dtype_only(node)
    return node.args[0] if passes_on and node.args and is_dense_float(node.args[0]) else None  # type: ignore[return-value]


def fuse_cross_entropy(graph: GraphModule) -> None:
    for parts, logits, target, weight, ignored, reduction, smoothing in losses_in(graph):
        node, head = parts[0], None if info(parts[0]).policy.eager else _head_to_run_eagerly(graph, logits)
        if not info(node).policy.eager and head is None:
            continue
        value = planned(logits)
        if memory_order(logits)[-1:] != [1] or planned(target).is_floating_point() or not ROW_LOSSES.pays_for(value):
            continue
        views, cast = _views_before(logits)
        half = before_widening(cast)
        if half is cast or (views and not is_contiguous(half)):  # The cast may be what made the views possible.
            continue
        rewrite = begin_rewrite(_NAME, [*parts, *views, cast])
        if rewrite is None:
            continue
        for view in reversed(views):
            options: dict[str, Any] = view.kwargs
            half = rewrite.add(info(view).function, half, *view.args[1:], like=view, **options)
        remark = "it reads the half logits, and keeps no fp32 copy"
        loss = rewrite.add(cross_entropy, half, target, weight, ignored, reduction, smoothing, like=node, remark=remark)
        if rewrite.commit(loss, saves_result=False) and head is not None:
            info(head).runs_eagerly = True


def _head_to_run_eagerly(graph: GraphModule, logits: Node) -> Node | None:
    """In a compiled graph for a GPU, the layer that gives these logits, if they are also returned as they are."""
    head, *chain = chain_before(logits)
    is_plain = all(is_view(each) or changes_dtype_only(each) for each in chain) and linear_of(head) is not None
    is_returned = any(info(each).is_deferred for each in (head, *chain))
    return head if is_plain and is_returned and planned(head).is_cuda and may_run_eagerly(graph, head) else None


def _views_before(node: Node) -> tuple[list[Node], Node]:
    views = []
    while is_view(node) and len(tensor_inputs(node)) == 1 and getattr(planned(node.args[0]), "dtype", None) is FP32:
        views.append(node)
        node = node.all_input_nodes[0]
    return views, node
