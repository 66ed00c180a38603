"""Makes checkpoints of stretches of a graph, so that it keeps only a share of its activations for backward.

    a = gelu(h)                  ->      y = checkpoint(lambda h, w: linear(gelu(h), w), h, w)
    y = linear(a, w)

The recomputation stops as soon as it has `a`, so that one costs no matmul.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torch.fx import Graph, GraphModule, Node

from ampfx._torch.fx import is_bookkeeping, recompile_now
from ampfx.passes._aliases import is_barrier
from ampfx.passes._node_info import draws_numbers, info
from ampfx.passes._parts import block_of, call_in_place_of, part_of
from ampfx.passes._patterns import sole_user
from ampfx.passes.recompute._checkpoint import recomputed
from ampfx.passes.recompute._profile import profile, saved_bytes
from ampfx.passes.recompute._segments import choose_segments
from ampfx.rules._catalog import Kind


class Recomputing(NamedTuple):
    """What a graph with checkpoints needs, and what it gains."""

    copied: list[int]
    """The places of the inputs that it must be given copies of. A compiler would remove a copy inside the graph."""
    saved: int
    """The bytes that it saved without them, on the inputs that it was planned for."""
    kept: int


def recomputing(
    graph: GraphModule, inputs: Sequence[Any], share: float, *, is_compiled: bool, blocks: Collection[int] = ()
) -> Recomputing:
    """Rewrite a graph in place. No checkpoint spans two of `blocks`, the ids of modules that are compiled apart."""
    _move_activations_to_their_readers(graph.graph)
    profiles = profile(graph, inputs, is_compiled=is_compiled)
    segments, kept = choose_segments(profiles, share, [block_of(each.node, blocks) for each in profiles])
    states = {each.node for each in profiles if any(one.is_state and one.last_write >= 0 for one in each.results)}
    changing = {memory for each in segments for memory in each.held if memory.may_change and memory.can_be_copied}
    placeholders = [each for each in profiles if each.node.op == "placeholder"]
    for segment in reversed(segments):  # From the end, so that each still reads the nodes that were profiled.
        _make_checkpoint(graph, [each.node for each in profiles[segment.first : segment.last + 1]], states)
    recompile_now(graph)
    copied = [at for at, each in enumerate(placeholders) if each.results & changing]
    return Recomputing(copied, saved_bytes(profiles), kept)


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


def _make_checkpoint(graph: GraphModule, nodes: list[Node], states: set[Node]) -> None:
    part = part_of(graph, nodes)
    options = {
        "states": tuple(at for at, node in enumerate(part.inputs) if node in states),
        "has_attention": any("attention" in info(node).op.name or info(node).rewrites for node in nodes),
    }
    call_in_place_of(graph, nodes, part, recomputed, options)
