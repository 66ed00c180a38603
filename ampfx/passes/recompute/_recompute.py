"""Makes checkpoints of stretches of a graph, so that it keeps only a share of its activations for backward.

    a = gelu(h)                  ->      y = checkpoint(lambda h, w: linear(gelu(h), w), h, w)
    y = linear(a, w)

The recomputation stops as soon as it has `a`, so that one costs no matmul.
"""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import checkpoint

from ampfx._torch.fx import is_bookkeeping, recompile_now
from ampfx._torch.modes import unseen_by_dispatch_modes
from ampfx.passes._aliases import is_barrier
from ampfx.passes._node_info import draws_numbers, info
from ampfx.passes._patterns import sole_user
from ampfx.passes.recompute._profile import NodeProfile, profile, saved_bytes
from ampfx.passes.recompute._segments import choose_segments
from ampfx.rules._catalog import Kind


class Recomputing(NamedTuple):
    """A graph with its checkpoints."""

    run: Callable[..., Any]
    saved: int
    """The bytes that it saved without them, on the inputs that it was planned for."""
    kept: int


def recomputing(graph: GraphModule, inputs: Sequence[Any], share: float, repeats: int) -> Recomputing:
    """The graph itself is left as it is."""
    graph = GraphModule(graph, copy.deepcopy(graph.graph))
    _move_activations_to_their_readers(graph.graph)
    profiles = profile(graph, inputs)
    segments, kept = choose_segments(profiles, share, repeats)
    states = {each.node for each in profiles if any(one.is_state and one.last_write >= 0 for one in each.results)}
    for segment in reversed(segments):  # From the end, so that each still reads the nodes that were profiled.
        _make_checkpoint(graph.graph, profiles[segment.first : segment.last + 1], states)
    recompile_now(graph)
    return Recomputing(graph.forward, saved_bytes(profiles), kept)


def _move_activations_to_their_readers(graph: Graph) -> None:
    """In `silu(gate(x)) * up(x)`, a matmul would lie in the way of recomputing the SiLU with its product."""
    for node in reversed(list(graph.nodes)):
        reader, between = sole_user(node), node.next
        is_movable = info(node).op.kind is Kind.FOLLOW and not (is_barrier(node) or draws_numbers(node))
        if reader is None or reader.op == "output" or not is_movable:
            continue
        while between is not reader and not (is_barrier(between) or is_bookkeeping(between.target)):
            between = between.next
        if between is reader and node.next is not reader:
            reader.prepend(node)


def _make_checkpoint(graph: Graph, profiles: list[NodeProfile], states: set[Node]) -> None:
    nodes = [each.node for each in profiles]
    inside = set(nodes)
    inputs = list(dict.fromkeys(each for node in nodes for each in node.all_input_nodes if each not in inside))
    outputs = [node for node in nodes if not inside.issuperset(node.users)]
    body = Graph()
    copies = {node: body.placeholder(f"input_{at}") for at, node in enumerate(inputs)}
    for node in nodes:
        copies[node] = body.node_copy(node, copies.__getitem__)
    body.output([copies[node] for node in outputs])
    module = GraphModule(torch.nn.Module(), body)
    recompile_now(module)
    run = _checkpointed(module.forward, [at for at, node in enumerate(inputs) if node in states])
    with graph.inserting_before(nodes[0]):
        call = graph.call_function(run, tuple(inputs))
        results = [graph.call_function(operator.getitem, (call, at)) for at in range(len(outputs))]
    for node, result in zip(outputs, results, strict=True):
        node.replace_all_uses_with(result, lambda user: user not in inside)
    for node in reversed(nodes):
        graph.erase_node(node)


def _checkpointed(body: Callable[..., Any], states: list[int]) -> Callable[..., Any]:
    """`states` are the inputs that it writes to, such as running statistics. Its recomputation gets copies of them."""

    def recomputed(*args: Any) -> Any:
        real = {at: args[at] for at in states}
        with unseen_by_dispatch_modes():
            before = {at: state.clone() for at, state in real.items()}

        def run(*inputs: Any) -> Any:
            own = dict(real) or {at: state.clone() for at, state in before.items()}
            real.clear()
            return body(*[own.get(at, value) for at, value in enumerate(inputs)])

        inputs = [None if at in real else value for at, value in enumerate(args)]
        return checkpoint(run, *inputs, use_reentrant=False)

    return recomputed
