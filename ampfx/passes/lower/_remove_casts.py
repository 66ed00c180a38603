"""Removes the casts that change nothing.

    q = linear(x.to(bfloat16), wq)          x16 = x.to(bfloat16)
    k = linear(x.to(bfloat16), wk)    ->    q, k = linear(x16, wq), linear(x16, wk)
    y = residual + q.to(float32)            y = residual + q              # torch promotes inside the kernel
    z = linear(q.float().to(bfloat16), w)   z = linear(q, w)

A shared cast goes stale at an in-place write and at a change of grad mode. Its gradients are summed in its dtype, so
a cast to half is shared by a few uses at most.
"""

from __future__ import annotations

import torch
from torch.fx import GraphModule, Node

from ampfx._dtypes import FP32, HALF, MOST_HALF_SUMS
from ampfx.passes._aliases import is_barrier, written_by
from ampfx.passes._node_info import info, is_added_cast, is_float, is_opaque, planned
from ampfx.passes._patterns import is_returned
from ampfx.rules._apply import promotes_itself
from ampfx.rules._catalog import Kind


def remove_casts(graph: GraphModule) -> None:
    shared: dict[tuple[Node, torch.dtype], tuple[Node, int]] = {}
    widenings: set[Node] = set()
    for node in list(graph.graph.nodes):
        if is_barrier(node):
            shared.clear()
            widenings.clear()
        if info(node).op.kind is not Kind.CAST:
            continue
        source = node.args[0]
        assert isinstance(source, Node)
        before = planned(source)
        if not is_added_cast(node):
            widens = is_float(before) and before.dtype in HALF and planned(node).dtype is FP32
            if widens and _only_changes_dtype(node) and not is_returned(node):
                widenings.add(node)
            continue
        dtype = node.args[1]
        assert isinstance(dtype, torch.dtype)
        if info(node).remark is not None:
            if before.dtype is dtype:
                _replace(node, source)
        elif dtype is FP32 and all(_promotes(user) for user in node.users):
            _replace(node, source)
        elif source in widenings and planned(source.args[0]).dtype is dtype:
            _replace(node, source.all_input_nodes[0])
        elif not any(_is_written(node, user) for user in node.users):
            earlier, uses = shared.get((source, dtype), (node, 0))
            if dtype in HALF and uses >= MOST_HALF_SUMS and getattr(before, "requires_grad", True):
                earlier, uses = node, 0
            shared[source, dtype] = earlier, uses + 1
            if earlier is not node:
                _replace(node, earlier)
    for node in reversed(graph.graph.nodes):
        if info(node).op.kind is Kind.CAST and not node.users and _only_changes_dtype(node):
            graph.graph.erase_node(node)


def _replace(cast: Node, other: Node) -> None:
    cast.replace_all_uses_with(other)
    cast.graph.erase_node(cast)


def _only_changes_dtype(node: Node) -> bool:
    return all(isinstance(value, torch.dtype) for value in (*node.args[1:], *node.kwargs.values()))


def _promotes(user: Node) -> bool:
    uncast = [planned(n) for n in user.all_input_nodes if not is_added_cast(n) or info(n).remark is not None]
    return written_by(user) is None and promotes_itself(info(user).op, [v for v in uncast if is_float(v)])


def _is_written(cast: Node, user: Node) -> bool:
    """Whether the op may write to the cast or return it, as dropout does in eval mode."""
    own = info(user)
    return (
        written_by(user) is cast or bool(own.op.written) or own.op.kind in (Kind.FOLLOW, Kind.VIEW) or is_opaque(user)
    )
