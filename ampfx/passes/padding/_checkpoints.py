"""Puts the bodies of checkpoints in line, so that tokens can be followed through them, and takes them out again."""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections.abc import Callable
from typing import Any

from torch.fx import Graph, GraphModule, Node

from ampfx._torch.ops import checkpoint_op
from ampfx.passes._aliases import written_by
from ampfx.passes._node_info import add_info, checkpointed, info, is_tensor, subgraphs_of
from ampfx.passes._parts import call_in_place_of, part_of
from ampfx.passes.lower._run_checkpoints import run_checkpoints
from ampfx.rules._policy import Policy

CHECKPOINTS = "ampfx_checkpoints"
"""A key of a node's `meta`: the checkpoints that it came out of, from the outermost."""


def copy_into(graph: Graph, node: Node, source: Callable[[Node], Any]) -> Node:
    """A copy whose `NodeInfo` is its own."""
    copied = graph.node_copy(node, source)
    copied.meta["ampfx"] = dataclasses.replace(info(node))
    return copied


def flattened(graph: GraphModule) -> GraphModule:
    """A copy without checkpoints, in which what reads a tensor after a write reads that write's result."""
    flat = Graph()
    attributes: dict[str, Any] = {}

    def inline(part: GraphModule, copies: dict[Node, Any], around: tuple[Node, ...]) -> Any:
        for node in (node for node in part.graph.nodes if node not in copies):
            if (found := checkpointed(node)) is not None:
                inputs = {inner: copies.get(outer, outer) for inner, outer in found[1]}
                results = inline(found[0], inputs, (*around, node))
                copies |= {item: results[item.args[1]] for item in node.users}
            elif node.op == "output" and around:
                return [copies.get(each, each) for each in node.args[0]]
            elif node.op != "get_attr" or not any(map(checkpointed, node.users)):
                copied = copies[node] = copy_into(flat, node, copies.__getitem__)
                copied.meta[CHECKPOINTS] = around
                if node.op in ("get_attr", "call_module"):
                    copied.target = f"attribute_{len(attributes)}"
                    attributes[copied.target] = operator.attrgetter(node.target)(part)
        return None

    inline(graph, {}, ())
    module = GraphModule(attributes, flat)
    module.meta |= graph.meta
    for node in flat.nodes:
        if (target := written_by(node)) is not None and is_tensor(node):
            target.replace_all_uses_with(node, node.__lt__)
    return module


def restore_checkpoints(graph: GraphModule, depth: int = 0) -> None:
    def owner(node: Node) -> Any:
        return next(iter(node.meta.get(CHECKPOINTS, ())[depth:]), None)

    for original, nodes in [(key, [*group]) for key, group in itertools.groupby([*graph.graph.nodes], owner)]:
        if original is not None:
            part = part_of(graph, nodes)
            part.body.meta |= subgraphs_of(original)[0].meta
            for node in part.body.graph.nodes:
                if node.op in ("placeholder", "output"):
                    _forget_op(node, info(original).policy)
            restore_checkpoints(part.body, depth + 1)
            for item in call_in_place_of(graph, nodes, part, checkpoint_op, dict(original.kwargs)).users:
                _forget_op(item, info(original).policy)
    run_checkpoints(graph)
    graph.recompile()


def _forget_op(node: Node, policy: Policy) -> None:
    """For a node that only passes on another's value, and was given that one's `NodeInfo`."""
    other = node.meta.get("ampfx")
    add_info(node, policy)
    if other is not None:
        info(node).value, info(node).feed, info(node).is_deferred = other.value, other.feed, other.is_deferred
