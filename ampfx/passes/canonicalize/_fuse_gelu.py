"""Replaces a GELU or a SiLU that is written out by hand with torch's one op.

    0.5 * x * (1 + tanh(0.79788 * (x + 0.044715 * x**3)))      ->      gelu(x, approximate="tanh")

There are too many spellings to list. So a smooth expression in one tensor is evaluated on a range of numbers, and is
replaced if it gives the op's values.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from ampfx._torch.modes import isolated
from ampfx.passes._node_info import info, planned
from ampfx.passes._patterns import add_before, is_dense_float, is_number, mark, may_fuse, name_of, replace, sole_user

_CORES = ("erf", "tanh", "sigmoid")
# No clamp and no `where`, which could differ from the op only where it is not tried.
_SMOOTH = (*_CORES, "add", "sub", "mul", "div", "neg", "pow", "square", "sqrt")
_OPS: tuple[tuple[Any, dict[str, Any]], ...] = ((F.gelu, {}), (F.gelu, {"approximate": "tanh"}), (F.silu, {}))
_REACH = 7
_TOLERANCE = 1e-5  # Admits constants cut to six digits. The two GELUs differ by 5e-4.


def fuse_gelu(graph: GraphModule) -> None:
    for core in [node for node in graph.graph.nodes if name_of(node) in _CORES]:
        with isolated():
            found = next(
                filter(None, (_match(x, last) for last in _results(core) for x in _sources(core, _REACH))), None
            )
        if found is not None:
            x, parts, last, function, options = found
            fused = add_before(last, function, (x,), planned(last), **options)
            mark(fused, "fuse_gelu", "it was written out by hand")
            replace(last, fused, parts)


def _results(core: Node) -> Iterator[Node]:
    node = sole_user(core)
    while node is not None and name_of(node) in _SMOOTH:
        yield node
        node = sole_user(node)


def _sources(node: Node, reach: int) -> Iterator[Node]:
    for source in node.all_input_nodes if reach and name_of(node) in _SMOOTH else ():
        if len(source.users) > 1 and is_dense_float(source):
            yield source
        yield from _sources(source, reach - 1)


def _match(x: Node, last: Node) -> tuple[Node, list[Node], Node, Any, dict[str, Any]] | None:
    near, far = torch.linspace(-8, 8, 129, dtype=torch.float64, device="cpu"), torch.tensor([30, 1e3], device="cpu")
    samples = torch.cat([near, far, -far])
    values = {x: samples}
    if not _evaluate(last, values, 2 * _REACH) or planned(last).ndim != planned(x).ndim:
        return None
    parts = [node for node in values if node is not x]
    if may_fuse([part for part in parts if values[part].ndim], last, "fuse_gelu"):
        for function, options in _OPS:
            if torch.allclose(values[last], function(samples, **options), rtol=_TOLERANCE, atol=_TOLERANCE):
                return x, parts, last, function, options
    return None


def _evaluate(node: Node, values: dict[Node, torch.Tensor], reach: int) -> bool:
    """Add a node's values, if it depends on constants and on what is already there alone."""
    if node in values:
        return True
    if name_of(node) == "tensor" and node.args and is_number(node.args[0]) and len(node.users) == 1:
        values[node] = torch.tensor(node.args[0], dtype=planned(node).dtype, device="cpu")
    elif reach and name_of(node) in _SMOOTH and all(_evaluate(n, values, reach - 1) for n in node.all_input_nodes):
        values[node] = info(node).function(*map_arg(node.args, values.get), **map_arg(node.kwargs, values.get))
    return isinstance(values.get(node), torch.Tensor)
