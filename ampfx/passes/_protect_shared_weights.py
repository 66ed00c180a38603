"""Has the gradients of a weight that is used many times meet at the weight.

Gradients that meet at a view are summed in half. At the weight they are summed in fp32.

    wt = w.t()                      h = h @ w.t()
    h = h @ wt          ->          h = h @ w.t()
    h = h @ wt  ...                 ...
"""

from __future__ import annotations

import copy

import torch
from torch.fx import GraphModule, Node

from ampfx._dtypes import HALF, MOST_HALF_SUMS
from ampfx.passes._notes import is_view, note, tensor_inputs, written_by


def protect_shared_weights(graph: GraphModule) -> None:
    _split_views(graph)
    for node in graph.graph.find_nodes(op="placeholder"):
        value = note(node).value
        if isinstance(value, torch.nn.Parameter) and value.requires_grad:
            readers = _readers(node)
            for reader in readers if len(readers) > MOST_HALF_SUMS else ():
                note(reader).aside = f"its weight is used {len(readers)} times, so its gradient is summed in fp32"


def _readers(node: Node) -> list[Node]:
    return [reader for user in node.users for reader in (_readers(user) if is_view(user) else [user])]


def _split_views(graph: GraphModule) -> None:
    views: list[Node] = []
    weights: set[Node] = set()
    for node in graph.graph.nodes:
        value = note(node).value
        if isinstance(value, torch.nn.Parameter) and value.dtype in HALF and value.requires_grad:
            weights.add(node)
        elif is_view(node) and tensor_inputs(node)[0] in weights and note(node).op.name not in ("clone", "contiguous"):
            weights.add(node)
            views.append(node)
    if any(written_by(node) in weights for node in graph.graph.nodes):
        return
    for view in reversed(views):
        if len(view.users) <= MOST_HALF_SUMS or not isinstance(note(view).value, torch.Tensor):
            continue
        for user in list(view.users)[1:]:
            with graph.graph.inserting_after(view):
                twin = graph.graph.node_copy(view)
            twin.meta["ampfx"] = copy.copy(note(view))
            user.replace_input_with(view, twin)
