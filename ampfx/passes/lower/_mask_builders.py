"""Copies the nodes that build an attention mask into a function of their own, which need not run at every call."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from ampfx.kernels.layers.attention._masks import MaskBuilder
from ampfx.passes._aliases import hides_effects, is_barrier, may_alias, writes_of, written_by
from ampfx.passes._node_info import draws_numbers, info, is_opaque, is_tensor, tensor_inputs

_BUILDERS: dict[tuple[str, tuple[bool, ...]], MaskBuilder] = {}
"""By their code, so that the layers of a model share one, and what it remembers."""


class Recipe(NamedTuple):
    """How a mask is built."""

    steps: list[Node]
    """In the graph's order."""
    inputs: dict[Node, bool]
    """Each with whether its numbers are read, and not only its shape."""
    is_certain: bool = True
    """Nothing else writes to what it reads, so an equal recipe on the same inputs gives the same mask."""


def recipe_for(mask: Node, reader: Node) -> Recipe:
    """All that makes `mask` what it is when `reader` runs. Where that is not certain, the mask is the only input."""
    steps: set[Node] = set()
    inputs: dict[Node, bool] = {}
    waiting = [mask]
    while waiting:
        node = waiting.pop()
        if node in steps or inputs.get(node):
            continue
        writers = _writers(node, reader)
        if writers is None or (writers and not all(map(_can_repeat, (node, *writers)))):
            return Recipe([], {mask: True}, is_certain=False)
        if not _can_repeat(node):
            inputs[node] = True
            continue
        steps.add(node)
        inputs |= {source: inputs.get(source, False) for source in node.all_input_nodes}
        numbers = [source for source in node.all_input_nodes if not is_tensor(source)]
        waiting += [*tensor_inputs(node), *numbers, *writers]
    return Recipe(sorted(steps), {node: inputs[node] for node in sorted(inputs.keys() - steps)})


def _can_repeat(node: Node) -> bool:
    """Whether a node makes a tensor from its arguments alone, none of which is a weight or an activation."""
    own = info(node)
    if not node.op.startswith("call") or is_opaque(node) or draws_numbers(node) or own.op.is_extension:
        return False
    if "functorch" in (getattr(own.function, "__module__", None) or ""):  # It needs the levels that vmap has entered.
        return False
    # A node that a pass added is marked as fed whatever it reads, so it is judged by its own inputs in its turn.
    if any(info(source).depends_on_parameter and not info(source).added for source in tensor_inputs(node)):
        return False
    return written_by(node) is not None or own.added or (is_tensor(node) and not is_barrier(node))


def _writers(node: Node, reader: Node) -> list[Node] | None:
    """The in-place writes to a value or its aliases before `reader`; None if other code may write to it."""
    found = []
    for user in node.users:
        if not user < reader or node not in tensor_inputs(user):
            continue
        if written_by(user) is node:
            found.append(user)
        elif node in writes_of(user) or hides_effects(user):
            return None
        elif not may_alias(user, node):
            continue
        more = _writers(user, reader)
        if more is None:
            return None
        found += more
    return found


def builder_of(recipe: Recipe, mask: Node) -> MaskBuilder:
    graph = Graph()
    copies: dict[Node, Node] = {node: graph.placeholder(f"input_{at}") for at, node in enumerate(recipe.inputs)}
    for at, node in enumerate(recipe.steps):
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = graph.create_node(node.op, node.target, args, kwargs, name=f"step_{at}")
    graph.output(copies[mask])
    module, reads = GraphModule(torch.nn.Module(), graph), tuple(recipe.inputs.values())
    if (module.code, reads) not in _BUILDERS:
        _BUILDERS[module.code, reads] = MaskBuilder(module.forward, reads)
    return _BUILDERS[module.code, reads]


def erase_unread(steps: list[Node]) -> None:
    """Drop the steps of recipes that nothing else needs. A write stays as long as any of them is read."""
    inside = set(steps)
    is_closed = all(user in inside for node in steps for user in node.users)
    for node in sorted(inside, reverse=True):
        if not node.users and (is_closed or written_by(node) is None):
            node.graph.erase_node(node)
