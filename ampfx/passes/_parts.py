"""Takes a run of nodes out of a graph, as a graph of its own."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.fx import Graph, GraphModule, Node

from ampfx._torch.fx import recompile_now


class Part(NamedTuple):
    """A copy of some nodes, with the nodes that it takes and those that it gives."""

    body: GraphModule
    inputs: list[Node]
    outputs: list[Node]


def part_of(graph: GraphModule, nodes: list[Node]) -> Part:
    inside = set(nodes)
    inputs = list(dict.fromkeys(each for node in nodes for each in node.all_input_nodes if each not in inside))
    outputs = [node for node in nodes if not inside.issuperset(node.users)]
    body = Graph()
    copies = {node: body.placeholder(f"input_{at}") for at, node in enumerate(inputs)}
    for node, placeholder in copies.items():
        placeholder.meta = {name: value for name, value in node.meta.items() if name in ("ampfx", "example_value")}
    for node in nodes:
        copies[node] = body.node_copy(node, copies.__getitem__)
    body.output(tuple(copies[node] for node in outputs))
    module = GraphModule(graph, body)
    recompile_now(module)
    return Part(module, inputs, outputs)


def call_in_place_of(
    graph: GraphModule, nodes: list[Node], part: Part, function: Callable[..., Any], options: dict[str, Any]
) -> None:
    """Replace the nodes by `function(body, *inputs, **options)`."""
    name, inside = f"part_{len(list(graph.children()))}", set(nodes)
    graph.add_module(name, part.body)
    with graph.graph.inserting_before(nodes[0]):
        call = graph.graph.call_function(function, (graph.graph.get_attr(name), *part.inputs), options)
        results = [graph.graph.call_function(operator.getitem, (call, at)) for at in range(len(part.outputs))]
    for node, result in zip(part.outputs, results, strict=True):
        result.meta = {name: value for name, value in node.meta.items() if name in ("ampfx", "example_value")}
        node.replace_all_uses_with(result, lambda user: user not in inside)
    for node in reversed(nodes):
        graph.graph.erase_node(node)
