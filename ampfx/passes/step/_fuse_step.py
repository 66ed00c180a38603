"""Fuses the step's chains of small ops into operations that pass over memory once.

sum_squares(b, accumulate(b, multiply(b, factor)))                            ->  unscale(b, factor)
write_weights(b, apply_rule(b, s, read_masters(b), clip(b, s, total)), total)  ->  update(b, s, total)
"""

from __future__ import annotations

from typing import Any

from torch.fx import GraphModule, Node

from ampfx.kernels.step import _reference


def fuse_step(graph: GraphModule) -> None:
    for node in list(graph.graph.nodes):
        if node.target is _reference.sum_squares:
            results = _sole_input(node, 1, _reference.accumulate)
            values = results and _sole_input(results, 1, _reference.multiply)
            if results and values:
                _merge(node, _reference.unscale, values.args, [results, values])
        elif node.target is _reference.write_weights:
            stepped = _sole_input(node, 1, _reference.apply_rule)
            masters = stepped and _sole_input(stepped, 2, _reference.read_masters)
            grads = stepped and _sole_input(stepped, 3, _reference.clip)
            if stepped and masters and grads:
                _merge(node, _reference.update, grads.args, [stepped, masters, grads])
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
