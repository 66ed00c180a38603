"""Gives each use of a half weight's view its own view, so that their gradients meet at the weight.

Gradients that meet at a view are summed in half. At the weight they can be summed in fp32.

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


def protect_weight_views(graph: GraphModule) -> None:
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
