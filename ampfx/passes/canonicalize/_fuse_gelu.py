"""Replaces a GELU or a SiLU that is written out by hand with torch's one op.

    0.5 * x * (1 + tanh(0.79788 * (x + 0.044715 * x**3)))      ->      gelu(x, approximate="tanh")

There are too many spellings to list. So a smooth expression in one tensor is evaluated on a range of numbers, and is
replaced if it gives the op's values.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from ampfx._torch.modes import isolated
from ampfx.passes._node_info import info, planned
from ampfx.passes._patterns import is_dense_float, is_number, name_of, sole_user
from ampfx.passes._rewrite import begin_rewrite
from ampfx.rules import _lists

_OPS: tuple[tuple[Any, dict[str, Any]], ...] = ((F.gelu, {}), (F.gelu, {"approximate": "tanh"}), (F.silu, {}))
_REACH = 7
_TOLERANCE = 1e-5  # Admits constants cut to six digits. The two GELUs differ by 5e-4.


def fuse_gelu(graph: GraphModule) -> None:
    for core in [node for node in graph.graph.nodes if name_of(node) in _lists.S_CURVES]:
        for last, x in itertools.product(list(_results(core)), list(_sources(core, _REACH))):
            if _fuse(x, last):
                break


def _results(core: Node) -> Iterator[Node]:
    node = sole_user(core)
    while node is not None and name_of(node) in _lists.SMOOTH:
        yield node
        node = sole_user(node)


def _sources(node: Node, reach: int) -> Iterator[Node]:
    """The values from which a node is computed, and that are read more than once, as a GELU's input is."""
    if not reach or name_of(node) not in _lists.SMOOTH:
        return
    for source in node.all_input_nodes:
        if len(source.users) > 1 and is_dense_float(source):
            yield source
        yield from _sources(source, reach - 1)


def _fuse(x: Node, last: Node) -> bool:
    with isolated():
        near, far = torch.linspace(-8, 8, 129, dtype=torch.float64, device="cpu"), torch.tensor([30, 1e3], device="cpu")
        values = {x: torch.cat([near, far, -far])}
        if not _evaluate(last, values, 2 * _REACH) or not values[last].ndim:
            return False
        equal = [
            (function, options)
            for function, options in _OPS
            if torch.allclose(values[last], function(values[x], **options), rtol=_TOLERANCE, atol=_TOLERANCE)
        ]
    parts = [node for node in values if node is not x and values[node].ndim]
    constants = [node for node in values if not values[node].ndim]
    rewrite = begin_rewrite("fuse_gelu", parts, shared=constants) if equal else None
    if rewrite is None:
        return False
    function, options = equal[0]
    return rewrite.commit(rewrite.add(function, x, remark="it was written out by hand", **options), saves_result=False)


def _evaluate(node: Node, values: dict[Node, torch.Tensor], reach: int) -> bool:
    """Add a node's values, if it depends on constants and on what is already there alone."""
    if node in values:
        return True
    if name_of(node) == "tensor" and node.args and is_number(node.args[0]) and len(node.users) == 1:
        values[node] = torch.tensor(node.args[0], dtype=planned(node).dtype, device="cpu")
    elif (
        reach and name_of(node) in _lists.SMOOTH and all(_evaluate(n, values, reach - 1) for n in node.all_input_nodes)
    ):
        values[node] = info(node).function(*map_arg(node.args, values.get), **map_arg(node.kwargs, values.get))
    return isinstance(values.get(node), torch.Tensor)
