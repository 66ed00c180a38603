"""Keeps the gradients of a value that is used many times from being added up one by one in half.

A weight's gradients are summed in fp32 at the weight; this pass only says so. Any other value, such as `w.t()` or
`w * mask` ahead of a loop, is handed out through a tree of aliases. Autograd then sums a few terms at each branch,
which costs no copy and loses a few roundings in all.

    h = h @ v                   v1, v2 = v.view_as(v), v.view_as(v)
    h = h @ v  ...      ->      h = h @ v1  ...
    h = h @ v                   h = h @ v2
"""

from __future__ import annotations

import torch
from torch.fx import GraphModule, Node

from ampfx._dtypes import MOST_HALF_SUMS
from ampfx.passes._aliases import is_written
from ampfx.passes._node_info import add_call, info, is_float, is_view
from ampfx.rules import _lists
from ampfx.rules._catalog import Kind

_MANY_USES = 4 * MOST_HALF_SUMS
_COMPUTES = (Kind.ALLOW, Kind.DENY, Kind.FOLLOW, Kind.PROMOTE, Kind.CAST, Kind.VIEW)


def protect_gradient_sums(graph: GraphModule) -> None:
    first_call = next((node for node in graph.graph.nodes if node.op != "placeholder"), None)
    for node in list(graph.graph.nodes):
        value = info(node).value
        if not is_float(value) or not value.requires_grad or value.layout is not torch.strided:
            continue
        if isinstance(value, torch.nn.Parameter) and value.is_leaf:  # DataParallel's copies are not.
            readers = _readers(node)
            if len(node.users) > MOST_HALF_SUMS:
                _tell(readers, f"its weight is used {len(readers)} times, so its gradient is summed in fp32")
            continue
        users = [user for user in node.users if info(user).op.kind in _COMPUTES or _rearranges(user)]
        # An alias that is made while gradients are off would cut them.
        if len(users) > _MANY_USES and not is_written(node) and (node.op != "placeholder" or torch.is_grad_enabled()):
            _tell(users, f"an operand is used {len(users)} times, so its gradients are summed a few at a time")
            with graph.graph.inserting_before(first_call if node.op == "placeholder" else node.next):
                _share_out(node, node, users)


def _rearranges(node: Node) -> bool:
    """A view of all of its input. The gradients of slices do not overlap, and add up exactly."""
    return is_view(node) and info(node).op.name not in _lists.SLICING


def _readers(node: Node) -> list[Node]:
    return [reader for user in node.users for reader in (_readers(user) if is_view(user) else [user])]


def _tell(nodes: list[Node], aside: str) -> None:
    for node in nodes:
        info(node).aside = aside


def _share_out(original: Node, source: Node, users: list[Node]) -> None:
    if len(users) <= MOST_HALF_SUMS:
        for user in users:
            user.replace_input_with(original, source)
        return
    size = -(-len(users) // MOST_HALF_SUMS)
    for start in range(0, len(users), size):
        alias = add_call(original, torch.Tensor.view_as, (source, source), {}, info(original).value)
        info(alias).widened = info(original).widened
        _share_out(original, alias, users[start : start + size])
