"""The two passes on the step's graphs.

`fuse_step` merges chains of small ops into operations that pass over memory once:

    sum_squares(b, accumulate(b, multiply(b, factor)))                 ->  unscale(b, factor)
    write_weights(b, apply_rule(b, s, clip(b, s, total)), total)       ->  update(b, s, total)

`lower_step` points those at their device's kernels:

    unscale(batch, factor)                                             ->  self.triton_cuda_0.unscale(batch, factor)
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule, Node

from ampfx.kernels.step import _reference
from ampfx.kernels.step._select import kernels_for

_OPERATIONS = (_reference.seed, _reference.unscale, _reference.update, _reference.update_scale)


def fuse_step(graph: GraphModule) -> None:
    for node in list(graph.graph.nodes):
        if node.target is _reference.sum_squares:
            results = _sole_input(node, 1, _reference.accumulate)
            values = results and _sole_input(results, 1, _reference.multiply)
            if results and values:
                _merge(node, _reference.unscale, values.args, [results, values])
        elif node.target is _reference.write_weights:
            stepped = _sole_input(node, 1, _reference.apply_rule)
            grads = stepped and _sole_input(stepped, 2, _reference.clip)
            if stepped and grads:
                _merge(node, _reference.update, grads.args, [stepped, grads])
    graph.recompile()


def _sole_input(node: Node, position: int, target: Any) -> Node | None:
    """The argument at a position, if it is this op on the same batch and nothing else reads it."""
    found = node.args[position]
    matches = isinstance(found, Node) and found.target is target and found.args[0] is node.args[0]
    return found if isinstance(found, Node) and matches and len(found.users) == 1 else None


def _merge(last: Node, fused: Any, args: tuple[Any, ...], parts: list[Node]) -> None:
    with last.graph.inserting_before(last):
        node = last.graph.call_function(fused, args)
    node.meta = last.meta
    last.replace_all_uses_with(node)
    for part in (last, *parts):
        node.graph.erase_node(part)


def lower_step(graph: GraphModule) -> None:
    for node in list(graph.graph.nodes):
        if node.target in _OPERATIONS:
            kernels = kernels_for(node.meta["device"])
            name = re.sub(r"\W", "_", f"{kernels.name}_{node.meta['device']}".lower())
            setattr(graph, name, kernels)
            with graph.graph.inserting_before(node):
                owner = graph.graph.create_node("get_attr", name)
            node.op, node.target, node.args = "call_method", node.target.__name__, (owner, *node.args)
    graph.recompile()


@functools.lru_cache(maxsize=256)
def compiled(build: Callable[[Any], GraphModule], shape: Any) -> GraphModule:
    """One of the step's graphs, fused and lowered."""
    graph = build(shape)
    fuse_step(graph)
    lower_step(graph)
    return graph
