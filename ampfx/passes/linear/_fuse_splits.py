"""Has a linear layer give the pieces into which its result is split, so that backward need not join their gradients.

h = linear(x, Layer(w)).view(b, t, 3, heads, d)            q, k, v = linear_layers(x, [Layer(w, pieces=(n, n, n))])
q, k, v = h.permute(2, 0, 3, 1, 4).unbind(0)       ->      q = q.reshape(b, t, heads, d).permute(0, 2, 1, 3)
"""

from __future__ import annotations

import math
import operator
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from ampfx._dtypes import MOST_HALF_SUMS
from ampfx.passes._aliases import is_barrier, is_written
from ampfx.passes._node_info import info, planned
from ampfx.passes._patterns import (
    RESHAPES,
    TRANSPOSES,
    add_before,
    arguments,
    mark,
    may_rewrite,
    moved_dims,
    name_of,
    nodes_between,
    sizes_of,
    sole_user,
)
from ampfx.passes._rewrite import erase_unread, fake_call, hand_over
from ampfx.passes.linear._node import Linear, add_results, linear_of, set_fields
from ampfx.rules._substitutes import is_large

_NAME = "fuse_splits"
_MULTIPLE = 8  # Or the matmuls of the pieces would be unaligned.


class _Split(NamedTuple):
    """Views that cut one dimension of a tensor into pieces, with nothing left over."""

    dim: int
    views: list[Node]
    sizes: list[Any]
    drops_dim: bool


def fuse_splits(graph: GraphModule) -> None:
    for node in list(graph.graph.nodes):
        found, policy = linear_of(node), info(node).policy
        if found is None or not (found.is_plain and may_rewrite(node, _NAME) and policy.activation_memory == 1):
            continue
        if planned(node).requires_grad and is_large(policy, found.values.weight):
            _fuse(found)


def _fuse(found: Linear) -> None:
    chain, user = [found.node], sole_user(found.node)
    if user is not None and len(user.args) > 1 and user.args[0] is found.node and _is_reshape(user):
        chain.append(user)
    reshaped, order = chain[-1], list(range(planned(chain[-1]).ndim))
    while (user := sole_user(chain[-1])) is not None and name_of(user) in TRANSPOSES and (moved := moved_dims(user)):
        chain, order = [*chain, user], [order[dim] for dim in moved]
    split = _split_of(chain[-1])
    if split is None or not 2 <= len(split.views) <= MOST_HALF_SUMS:  # Each adds to the input's gradient in half.
        return
    outer = order[split.dim]
    size, *inner = planned(reshaped).shape[outer:]
    numbers = size, *inner, *split.sizes, found.values.sides[0]
    if not all(type(each) is int and each for each in numbers) or sum(split.sizes) != size:
        return
    widths = tuple(each * math.prod(inner) for each in split.sizes)
    between = nodes_between(found.node, max(split.views))
    is_aligned = sum(widths) == found.values.sides[0] and not any(each % _MULTIPLE for each in widths)
    if not is_aligned or is_written(found.node) or any(map(is_barrier, between)):
        return
    layer = set_fields(found, _NAME)
    if layer is None:
        return
    rows = sizes_of(reshaped)[:outer] if name_of(reshaped) in RESHAPES else None
    order = [dim - (dim > outer) for dim in order if dim != outer] if split.drops_dim else order
    pieces = add_results([layer.changed(pieces=widths)])
    mark(pieces[0], _NAME, "backward takes the gradients of its pieces apart")
    parents = [view.all_input_nodes[0] for view in split.views]
    for view, piece, length in zip(split.views, pieces, split.sizes, strict=True):
        columns = inner if split.drops_dim else [length, *inner]
        steps: list[tuple[Any, ...]] = [
            (torch.unflatten, -1, columns) if rows is None else (torch.reshape, [*rows, *columns])
        ]
        for function, *args in steps + [(torch.permute, order)] * (order != sorted(order)):
            piece = add_before(view, function, (piece, *args), fake_call(function, (piece, *args), {}))
        info(piece).feed = info(view).feed
        hand_over(view, piece)
    erase_unread([*parents, *chain, layer.node])


def _is_reshape(node: Node) -> bool:
    if name_of(node) == "unflatten":
        return node.args[1] in (-1, planned(node.args[0]).ndim - 1)
    return name_of(node) in RESHAPES and len(sizes_of(node)) == planned(node).ndim


def _split_of(whole: Node) -> _Split | None:
    user, shape = sole_user(whole), planned(whole).shape
    if user is not None and name_of(user) in ("split", "chunk", "unbind") and user.all_input_nodes == [whole]:
        is_unbind = name_of(user) == "unbind"
        dim = (arguments(user, input=None, dim=0) if is_unbind else arguments(user, input=None, sizes=None, dim=0))[-1]
        items = {
            each.args[1]: each for each in user.users if each.target is operator.getitem and type(each.args[1]) is int
        }
        if len(items) != len(user.users) or set(items) != set(range(len(planned(user)))):
            return None
        sizes = [1 if is_unbind else each.shape[dim] for each in planned(user)]
        return _Split(dim % len(shape), [items[at] for at in sorted(items)], sizes, is_unbind)
    views: Any = list(whole.users)
    if not all(each.target is operator.getitem and each.all_input_nodes == [whole] for each in views):
        return None
    if all(type(each.args[1]) is int for each in views):
        views.sort(key=lambda each: each.args[1])
        return (
            _Split(0, views, [1] * len(views), True)
            if [each.args[1] for each in views] == list(range(len(views)))
            else None
        )
    cuts = {
        each: index[1]
        for each in views
        if isinstance(index := each.args[1], tuple) and len(index) == 2 and index[0] is Ellipsis
    }
    if len(cuts) < len(views) or not all(isinstance(cut, slice) for cut in cuts.values()) or type(shape[-1]) is not int:
        return None
    ranges = sorted(((range(shape[-1])[cut], each) for each, cut in cuts.items()), key=lambda pair: pair[0].start)
    ends = [0, *(own.stop for own, _ in ranges)]
    is_tiled = all((own.start, own.step) == (end, 1) for (own, _), end in zip(ranges, ends, strict=False))
    return (
        _Split(len(shape) - 1, [each for _, each in ranges], [len(own) for own, _ in ranges], False)
        if is_tiled
        else None
    )
