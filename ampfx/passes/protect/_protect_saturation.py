"""Keeps a saturating activation in fp32 when a loss or an output reads it.

sigmoid(10) is exactly 1 in bf16, so `log(1 - p)` is infinite and its gradient is lost.

    p = sigmoid(h)        # half     ->     p = sigmoid(h)        # fp32
    loss = log(1 - p)                       loss = log(1 - p)

A gate, `sigmoid(g) * h`, and attention weights on their way into a matmul stay half.
"""

from __future__ import annotations

from torch.fx import GraphModule, Node

from ampfx.passes._node_info import info, subgraphs_of, tensor_inputs
from ampfx.passes._origins import origin_of
from ampfx.passes.protect._pins import pin
from ampfx.rules import _lists
from ampfx.rules._catalog import Kind
from ampfx.rules._provenance import Origin


def protect_saturation(graph: GraphModule) -> None:
    carriers: set[Node] = set()  # Values computed from saturating activations and data alone.
    for node in graph.graph.nodes:
        op = info(node).op
        fed = [n for n in tensor_inputs(node) if info(n).depends_on_parameter] if node.op.startswith("call") else []
        combine = any if op.name in _lists.JOINS else all
        if op.name in _lists.SATURATING or (fed and op.kind is not Kind.ALLOW and combine(n in carriers for n in fed)):
            carriers.add(node)

    read: set[Node] = set()
    for node in reversed(graph.graph.nodes):
        own = info(node)
        if node in read and own.op.name in _lists.SATURATING:
            pin(node, "it saturates in half, and a loss or an output reads it")
        elif node in read or _is_reader(node):
            read.update(n for n in node.all_input_nodes if n in carriers)


def _is_reader(node: Node) -> bool:
    op = info(node).op
    # A write into another tensor, or a subgraph, takes the value where this pass cannot follow.
    hidden = op.name in ("setitem", "copy") or bool(subgraphs_of(node))
    if op.kind is Kind.ALLOW:  # Such as a soft argmax, whose coordinates magnify the rounding of its weights.
        return origin_of(node) in (Origin.FILTER, Origin.GEOMETRY)
    return node.op == "output" or op.kind in (Kind.DENY, Kind.UNLISTED) or hidden
