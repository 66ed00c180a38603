"""Judges a probe's graph: whether a pass would do less if the graph were cut around the owner's calls."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ampfx._dtypes import HALF
from ampfx._sources import source_of
from ampfx._torch.fx import module_calls
from ampfx.capture._stacks import Stack, Traced
from ampfx.passes._node_info import (
    Narrowing,
    all_graphs,
    checkpointed,
    info,
    is_added_cast,
    is_float,
    is_view,
    subgraphs_of,
)
from ampfx.rules._catalog import Kind

_LOSSES = ("cross_entropy", "nll_loss")
_SUMS, _PRODUCTS = ("add", "sub"), ("mul", "addcmul", "lerp", "where")


def can_be_cut(graph: GraphModule, root: torch.nn.Module, stack: Stack) -> bool:
    """For a graph that has its plan and its casts."""
    pieces = _Pieces(graph, root, stack)
    return pieces.is_plain and not any(_loses(pieces, node) for node in pieces.sources)


def traced_in(graph: GraphModule) -> Traced:
    """For a graph that no pass has changed."""
    nodes = [node for part in all_graphs(graph) for node in part.graph.nodes]
    return Traced(frozenset(map(source_of, nodes)), frozenset(each for node in nodes for each in module_calls(node)))


class _Pieces:
    """The nodes of a graph and its checkpoints, each with the graph, or the run of the scope, that it would be in."""

    def __init__(self, graph: GraphModule, root: torch.nn.Module, stack: Stack) -> None:
        self._owner = None if stack.owner is root else id(stack.owner)
        self._modules = {id(module): module for module in root.modules()}
        self.is_plain = True
        self.sources: dict[Node, list[Node]] = {}
        self._aliases: dict[Node, Any] = {}
        self._flatten(graph)
        self.readers: dict[Node, list[Node]] = {}
        for node, sources in self.sources.items():
            for source in sources:
                self.readers.setdefault(source, []).append(node)

        blocks = set(map(id, stack.blocks))
        self.block = {node: each for node in self.sources for each in module_calls(node) if each in blocks}
        in_cache = {node for node in self.block if source_of(node) in stack.cache_lines}
        # A graph break cuts each of the calls that it is in.
        broken = {each for node in in_cache for each in module_calls(node)}
        broken |= {each for node in self.block for each in module_calls(node) if each not in self._below_owner(node)}
        self.in_scope = in_cache | set(filter(self._is_owners, self.sources))
        self.number: dict[Node, int] = {}
        last, count = None, 0
        for node in self.sources:
            place = node in self.in_scope, self._below_owner(node)[:1], broken.intersection(module_calls(node))
            last, count = place, count + (place != last)
            self.number[node] = count

    def _flatten(self, graph: GraphModule) -> None:
        for node in graph.graph.nodes:
            first = node.args[0] if node.args else None
            if (found := checkpointed(node)) is not None:
                self._aliases |= {inner: self._resolved(outer) for inner, outer in found[1]}
                self._flatten(found[0])
                self._aliases[node] = found[0].graph.output_node().args[0]
                # Dynamo traces nothing in a checkpoint that has a graph break.
                holds_owner = any(self._owner in module_calls(inner) for inner in found[0].graph.nodes)
                self.is_plain &= self._owner in module_calls(node) or not holds_owner
            elif node.target is operator.getitem and isinstance(self._aliases.get(first), (tuple, list)):  # type: ignore[arg-type]
                self._aliases[node] = self._resolved(self._aliases[first][node.args[1]])  # type: ignore[index]
            elif node.op.startswith("call"):
                self.is_plain &= not subgraphs_of(node)
                self.sources[node] = [each for each in map(self._resolved, node.all_input_nodes) if _holds_floats(each)]

    def _resolved(self, node: Any) -> Any:
        return self._aliases.get(node, node) if isinstance(node, Node) else node

    def _below_owner(self, node: Node) -> list[int]:
        calls = module_calls(node)
        if self._owner is None:
            return calls
        return calls[calls.index(self._owner) + 1 :] if self._owner in calls else []

    def _is_owners(self, node: Node) -> bool:
        is_inside = self._owner is None or self._owner in module_calls(node)
        return is_inside and (not self._below_owner(node) or self.is_single_op(node))

    def is_single_op(self, node: Node) -> bool:
        """Whether the owner calls it as one of torch's modules, which gets no graph of its own."""
        module = self._modules.get(next(iter(self._below_owner(node)), 0))
        return module is not None and type(module).__module__.startswith("torch.nn.") and not any(module.children())

    def crossing(self, node: Node) -> Iterator[Node]:
        """The node's sources that another piece computes."""
        return (each for each in self.sources[node] if self.number.get(each, self.number[node]) != self.number[node])


def _holds_floats(node: Any) -> bool:
    return isinstance(node, Node) and (is_float(value := info(node).value) or isinstance(value, (tuple, list)))


def _loses(pieces: _Pieces, node: Node) -> bool:
    own, crossing = info(node), list(pieces.crossing(node))
    if node in pieces.in_scope:
        is_matmul = own.op.kind is Kind.ALLOW and own.decision.dtype in HALF and not pieces.is_single_op(node)
        if is_matmul or _is_protected(node):
            return True
    if own.op.name in _LOSSES and (node in pieces.in_scope or _is_parted_from_its_head(pieces, node)):
        return True
    if crossing and any(map(_is_protected, (node, *crossing))):
        return True
    # A residual stream that a norm has narrowed would be fp32 in every block.
    if any(
        info(each).narrowing is Narrowing.IF_INPUT_IS_HALF and info(each).decision.dtype in HALF for each in crossing
    ):
        return True
    return node in pieces.block and any(_adds_up(pieces, each, pieces.block[node]) for each in pieces.sources[node])


def _is_protected(node: Node) -> bool:
    """Arithmetic on data alone is fp32 without any pass, but its casts are not."""
    own = info(node)
    return bool(own.pinned or own.remark) and (own.depends_on_parameter or own.op.kind is Kind.CAST)


def _is_parted_from_its_head(pieces: _Pieces, loss: Node) -> bool:
    node = loss
    while info(node).op.kind is not Kind.ALLOW and pieces.sources[node] and pieces.sources[node][0] in pieces.sources:
        node = pieces.sources[node][0]
    return pieces.number[node] != pieces.number[loss]


def _adds_up(pieces: _Pieces, value: Node, block: int) -> bool:
    """Whether a half input of a block would gather an error with each block, which two of them are too few to show."""
    own = info(value)
    is_half = getattr(own.value, "dtype", None) in HALF and not isinstance(own.value, torch.nn.Parameter)
    if not (is_half and own.depends_on_parameter) or pieces.block.get(value) == block:
        return False
    blocks = {pieces.block[reader] for reader in pieces.readers[value] if reader in pieces.block}
    readers = [reader for reader in pieces.readers[value] if pieces.block.get(reader) == block]
    is_running_sum = all(info(reader).op.name in _SUMS for reader in readers)
    return len(blocks) > 1 or is_running_sum or _is_gated(pieces, value, block)


def _is_gated(pieces: _Pieces, value: Node, block: int) -> bool:
    """Whether it leaves the block again through nothing but sums and at least one product."""
    waiting, seen = [(value, False)], set()
    while waiting:
        node, is_gated = waiting.pop()
        for reader in pieces.readers.get(node, ()):
            name = info(reader).op.name
            if pieces.block.get(reader) != block:
                if is_gated:
                    return True
            elif name in (*_SUMS, *_PRODUCTS) or is_view(reader) or is_added_cast(reader):
                step = reader, is_gated or name in _PRODUCTS
                waiting += [] if step in seen else [step]
                seen.add(step)
    return False
