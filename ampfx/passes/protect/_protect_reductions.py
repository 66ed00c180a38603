"""Keeps reductions that are written out by hand in fp32.

    total = a + b + c + ...      # eight terms or more: each sum would be rounded to half
    (a * b).sum()                # in fp16 the products can overflow or vanish before they are added

A residual stream is no such chain: other ops read each of its sums.
"""

from __future__ import annotations

from torch.fx import GraphModule, Node

from ampfx._dtypes import FP16, LONG_CHAIN
from ampfx.passes._node_info import info, tensor_inputs
from ampfx.passes.protect._pins import before_views, pin
from ampfx.rules import _lists
from ampfx.rules._decide import LONG_SUM


def protect_reductions(graph: GraphModule) -> None:
    previous: dict[Node, Node] = {}
    length: dict[Node, int] = {}
    for node in graph.graph.nodes:
        own = info(node)
        if own.op.name in ("add", "sub") and not own.op.in_place:
            links = [n for n in tensor_inputs(node) if n in length and len(n.users) == 1]
            if links:
                previous[node] = max(links, key=length.__getitem__)
            length[node] = length[previous[node]] + 1 if links else 1
            link = node if length[node] >= LONG_CHAIN else None
            while link is not None and info(link).pinned is None:
                info(link).pinned = LONG_SUM
                link = previous.get(link)
        elif own.op.name in _lists.REDUCTIONS and own.policy.half is FP16:
            for term in map(before_views, tensor_inputs(node)):
                if info(term).op.name in ("mul", "div"):
                    pin(term, "its products are summed, and can leave fp16's range")
