"""Keeps the arithmetic that forms the argument of a periodic function in fp32.

bf16 spaces numbers near 1,000 by 4, which is most of a turn.

    angle = t @ basis * 6.28     # half     ->     angle = t @ basis * 6.28     # fp32
    sin(angle)                                     sin(angle)

A matmul is included only if it reads data directly, as in Fourier features.
"""

from __future__ import annotations

from torch.fx import GraphModule, Node

from ampfx.passes._node_info import info, is_float, is_view, tensor_inputs
from ampfx.passes.protect._pins import pin
from ampfx.rules import _lists
from ampfx.rules._catalog import Kind

_REACH = 6  # Ops to go back through; further would climb a residual stream.
_REASON = "it forms the argument of a periodic function"


def protect_phases(graph: GraphModule) -> None:
    reach: dict[Node, int] = {}
    for node in reversed(graph.graph.nodes):
        own = info(node)
        left = reach.get(node, 0)
        if own.op.name in _lists.PERIODIC:
            left = _REACH
        elif left and own.op.kind is Kind.ALLOW:
            if any(is_float(info(n).value) and not info(n).depends_on_parameter for n in tensor_inputs(node)):
                pin(node, _REASON)
            continue
        elif left and (
            own.op.kind in (Kind.PROMOTE, Kind.CAST) or own.op.name in (*_lists.REPARAMETRIZING, "embedding")
        ):
            pin(node, _REASON)
            left -= 1
        elif not is_view(node):
            continue
        for source in tensor_inputs(node):
            reach[source] = max(reach.get(source, 0), left)
