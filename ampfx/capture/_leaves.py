"""Leaves out a `requires_grad_()` whose gradient nobody can read, since it would end the graph.

Libraries make a frozen embedding's result require a gradient, for the sake of reentrant checkpoints. `skip_padding`
needs that model in one graph.
"""

from __future__ import annotations

import torch
from torch.fx import GraphModule, Node

from ampfx._torch.fx import example_value
from ampfx._torch.tensors import tree_leaves


class LeafIsReadError(Exception):
    """Raised to capture again, with a graph break at `requires_grad_()`."""


@torch.compiler.allow_in_graph
def mark_leaf(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach()


def remove_leaf_marks(graph: GraphModule) -> None:
    """Code outside the graph must get no tensor that the leaf alone would have made require a gradient."""
    for mark in graph.graph.find_nodes(op="call_function", target=mark_leaf):
        reached = set(mark.all_input_nodes)
        graph.graph.erase_node(mark)
        for node in graph.graph.nodes:
            if not reached.isdisjoint(node.all_input_nodes) and (node.op == "output" or _lacks_gradient(node)):
                reached.add(node)
        if not all(node.op.startswith("call") for node in reached):
            raise LeafIsReadError


def _lacks_gradient(node: Node) -> bool:
    tensors = (each for each in tree_leaves(example_value(node)) if isinstance(each, torch.Tensor))
    return any(each.is_floating_point() and not each.requires_grad for each in tensors)
