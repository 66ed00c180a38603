"""What the protecting passes do to a node."""

from __future__ import annotations

import torch
from torch.fx import Node

from ampfx._dtypes import HALF
from ampfx.passes._aliases import is_written
from ampfx.passes._node_info import info, is_view, tensor_inputs


def pin(node: Node, reason: str) -> None:
    """Have a node run in fp32. An earlier reason stands."""
    info(node).pinned = info(node).pinned or reason


def before_views(node: Node) -> Node:
    while is_view(node):
        node = tensor_inputs(node)[0]
    return node


def read_masters(node: Node) -> None:
    """Give the graph the fp32 master of each half weight that this node reads."""
    for source in map(before_views, tensor_inputs(node)):
        own = info(source)
        is_weight = source.op == "placeholder" and isinstance(own.value, torch.nn.Parameter) and own.value.dtype in HALF
        if is_weight and not is_written(source):
            own.reads_master = True
