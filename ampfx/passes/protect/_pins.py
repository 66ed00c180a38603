"""What the protecting passes do to a node."""

from __future__ import annotations

from torch.fx import Node

from ampfx.passes._node_info import info, is_view, tensor_inputs


def pin(node: Node, reason: str) -> None:
    """Have a node run in fp32. An earlier reason stands."""
    info(node).pinned = info(node).pinned or reason


def before_views(node: Node) -> Node:
    while is_view(node):
        node = tensor_inputs(node)[0]
    return node
