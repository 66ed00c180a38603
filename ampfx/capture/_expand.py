"""Puts a copy of a sample's nodes in the place of each node that repeats them."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from ampfx._torch.fx import drop_unread_outputs_of_bodies, example_value, module_stack, modules_of_twin
from ampfx._torch.tensors import expression_of
from ampfx.passes._node_info import all_graphs

REPEAT = "ampfx_repeat"
"""In a `repeated` node's `meta`: its `Repeat`, and the number of its stretch."""
BODY = "ampfx_body"
"""In a `get_attr` node's `meta`, until a module can hold it: the graph of a checkpoint or a branch."""


class Repeat(NamedTuple):
    """One call that repeats a sample."""

    graph: Graph
    """The sample's. Each stretch has its inputs, its nodes and an output."""
    depth: int
    """How many modules' calls the sample was traced in."""
    twins: dict[str, str]
    """For the id of each of the sample's modules, that of the one in its place."""
    copies: dict[Node, Node]


def repeated(*inputs: Any) -> Any:
    """The target of a node that is yet to be expanded."""
    raise AssertionError("A repeated call was not expanded.")


def expand_repeats(graph: GraphModule) -> None:
    _expand_all(graph)
    drop_unread_outputs_of_bodies(graph)
    for part in all_graphs(graph):
        _tidy(part.graph)


def _tidy(graph: Graph) -> None:
    """As Dynamo has for the nodes that it traced. To a pass, a tensor whose size is asked for has a second reader."""
    sizes: dict[Any, Node] = {}
    for node in graph.nodes:
        if isinstance(value := example_value(node), torch.SymInt):
            first = sizes.setdefault(expression_of(value), node)
            if first is not node and _only_looks_up(node):
                node.replace_all_uses_with(first)
    for node in reversed(graph.nodes):
        if not node.users and _only_looks_up(node):
            graph.erase_node(node)


def _only_looks_up(node: Node) -> bool:
    """Whether it gives a size, a test of one, or one of another node's results."""
    is_item = node.target is operator.getitem and isinstance(map_arg(node.args[0], example_value), (tuple, list))
    is_size = isinstance(example_value(node), (torch.SymInt, torch.SymBool, torch.Size)) and not node.meta.get(
        "unbacked_bindings"
    )
    return node.op.startswith("call") and (is_item or is_size)


def _expand_all(graph: GraphModule) -> None:
    for part in list(all_graphs(graph)):
        expand(part.graph)
        _hold_bodies(part)


def expand(graph: Graph) -> None:
    for call in graph.find_nodes(op="call_function", target=repeated):
        with graph.inserting_before(call):
            outputs = _copy_stretch(call, *call.meta[REPEAT])
        for item in list(call.users):
            item.replace_all_uses_with(outputs[item.args[1]])  # type: ignore[index]
            graph.erase_node(item)
        graph.erase_node(call)


def _copy_stretch(call: Node, repeat: Repeat, at: int) -> list[Node]:
    def modules_of(node: Node) -> Any:
        inner = modules_of_twin(module_stack(node), repeat.depth, repeat.twins)
        return module_stack(call) | inner

    ends, inputs, copies = repeat.graph.find_nodes(op="output"), iter(call.args), repeat.copies
    node = ends[at - 1].next if at else next(iter(repeat.graph.nodes))
    while node is not ends[at]:
        copies[node] = next(inputs) if node.op == "placeholder" else _copy_of(node, call.graph, copies, modules_of)  # type: ignore[assignment]
        node = node.next
    return [copies[each] for each in node.args[0]]


def _copy_of(node: Node, graph: Graph, copies: dict[Node, Node], modules_of: Callable[[Node], Any]) -> Node:
    copy = graph.node_copy(node, copies.__getitem__)
    copy.meta["nn_module_stack"] = modules_of(node)
    if node.op == "get_attr":  # Each call needs a body of its own, since the passes rewrite it.
        body = node.meta.get(BODY) or getattr(node.graph.owning_module, str(node.target))
        copy.meta[BODY] = copy_of_body(body, modules_of)
    return copy


def copy_of_body(body: GraphModule, modules_of: Callable[[Node], Any] = module_stack) -> GraphModule:
    _expand_all(body)
    own, copies = GraphModule(torch.nn.Module(), Graph()), dict[Node, Node]()
    for node in body.graph.nodes:
        copies[node] = _copy_of(node, own.graph, copies, modules_of)
    _hold_bodies(own)
    own.meta = dict(body.meta)
    return own


def _hold_bodies(graph: GraphModule) -> None:
    for node in graph.graph.find_nodes(op="get_attr"):
        if BODY in node.meta:
            name = f"repeated_body_{len(list(graph.children()))}"
            graph.add_module(name, node.meta.pop(BODY))
            with graph.graph.inserting_before(node):
                node.replace_all_uses_with(graph.graph.get_attr(name), propagate_meta=True)
            graph.graph.erase_node(node)
