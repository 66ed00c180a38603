"""Keeps a model's head from a compiler. The nodes that are marked for it run before and after the compiled graph.

A compiler cannot have sizes that depend on the labels, and would make a gradient of zeros for logits that nobody reads.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

from torch.fx import Graph, GraphModule, Node

from ampfx._torch.fx import is_grad_mode_switch, recompile_now
from ampfx.passes._aliases import is_barrier
from ampfx.passes._node_info import ENDS_MODEL, info, subgraphs_of
from ampfx.rules._catalog import Kind

Run = Callable[..., Any]


def may_run_eagerly(graph: GraphModule, head: Node) -> bool:
    """Whether a matmul, with all that must then follow it, can be taken out of the graph, and is the last in that."""
    switches = sum(is_grad_mode_switch(node.target) for node in graph.graph.nodes if node < head)
    if ENDS_MODEL not in graph.meta or switches % 2:  # Not from a checkpoint, nor from a block of another grad mode.
        return False
    late = _eager_nodes(graph.graph, head)[1]
    return not any(node > head and (info(node).op.kind is Kind.ALLOW or subgraphs_of(node)) for node in late)


def take_out_eager_nodes(graph: GraphModule) -> Callable[[Run], Run]:
    """Leave the rest, and its inputs. Gives a function that makes the whole from a way to run that rest."""
    early, late = _eager_nodes(graph.graph)
    placeholders = graph.graph.find_nodes(op="placeholder")
    marked = [node for node in placeholders if info(node).runs_eagerly]
    if not (early or late or marked):
        return lambda run: run
    output, whole, eager = graph.graph.output_node(), Graph(), {*early, *late}
    rest = whole.placeholder("rest")
    nodes = {node: whole.placeholder(f"input_{at}") for at, node in enumerate(placeholders)}
    read = (each for node in (*late, output) for each in node.all_input_nodes)
    results = list(dict.fromkeys(each for each in read if each not in eager and each not in nodes))
    for node in early:
        nodes[node] = whole.node_copy(node, nodes.__getitem__)
    call = whole.call_method("__call__", (rest, *(nodes[each] for each in placeholders if each not in marked)))
    nodes |= {node: whole.call_function(operator.getitem, (call, at)) for at, node in enumerate(results)}
    for node in (*late, output):
        nodes[node] = whole.node_copy(node, nodes.__getitem__)
    output.args = (tuple(results),)
    for node in reversed([*marked, *early, *late]):
        graph.graph.erase_node(node)
    recompile_now(graph)
    module = GraphModule({}, whole)
    recompile_now(module)
    return lambda run: functools.partial(module.forward, run)


def _eager_nodes(graph: Graph, also: Node | None = None) -> tuple[list[Node], list[Node]]:
    """Those that begin the graph, and the others. No node may pass a write that comes after one of the others."""
    early: list[Node] = []
    late: dict[Node, None] = {}
    has_begun = has_barrier = False
    for node in (node for node in graph.nodes if node.op.startswith("call")):
        has_begun |= not info(node).runs_eagerly
        has_barrier |= bool(late) and is_barrier(node)
        if not has_begun:
            early.append(node)
        elif (
            info(node).runs_eagerly
            or node is also
            or has_barrier
            or any(each in late or each in early for each in node.all_input_nodes)
        ):
            late[node] = None
    return early, list(late)
