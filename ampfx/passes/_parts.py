"""Takes a run of nodes out of a graph, as a graph of its own."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from torch.fx import Graph, GraphModule, Node

from ampfx._torch.fx import module_calls, recompile_now
from ampfx.passes._node_info import add_info, info, subgraphs_of


class Part(NamedTuple):
    """A copy of some nodes, with the nodes that it takes and those that it gives."""

    body: GraphModule
    inputs: list[Node]
    outputs: list[Node]


def block_of(node: Node, blocks: Collection[int]) -> int | None:
    """Of these ids of modules, the outermost in whose call a node, or its body, was traced."""
    inner = (each for part in subgraphs_of(node) for each in part.graph.nodes if each.op.startswith("call"))
    return next(
        (call for each in itertools.chain([node], inner) for call in module_calls(each) if call in blocks), None
    )


def part_of(graph: GraphModule, nodes: list[Node], unread: Sequence[Node] = ()) -> Part:
    """`unread` are further inputs."""
    inside = set(nodes)
    read = (each for node in nodes for each in node.all_input_nodes if each not in inside)
    inputs = list(dict.fromkeys([*unread, *read]))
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
) -> Node:
    """Replace the nodes by `function(body, *inputs, **options)`, and give that call."""
    name, inside = f"part_{len(list(graph.children()))}", set(nodes)
    graph.add_module(name, part.body)
    with graph.graph.inserting_before(nodes[0]):
        body = graph.graph.get_attr(name)
        call = graph.graph.call_function(function, (body, *part.inputs), options)
        results = [graph.graph.call_function(operator.getitem, (call, at)) for at in range(len(part.outputs))]
    for node in (body, call):
        add_info(node, info(nodes[0]).policy)
        info(node).added = True
    for node, result in zip(part.outputs, results, strict=True):
        result.meta = {name: value for name, value in node.meta.items() if name in ("ampfx", "example_value")}
        node.replace_all_uses_with(result, lambda user: user not in inside)
    for node in reversed(nodes):
        graph.graph.erase_node(node)
    return call
