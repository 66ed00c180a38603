"""Writes the packed form of a graph.

    h = norm(x)                         h = norm(pack(x, rows))
    a = attention(linear(h), mask)  ->  a = by_sequence(linear(h), lengths)
    return linear(a)                    return returned(linear(a), places)

It takes the graph's own inputs, and then those of a `Selection`.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ampfx.kernels.layers.attention._gpu import built_mask, chosen_mask
from ampfx.kernels.layers.attention._masks import Pattern
from ampfx.kernels.layers.packing import pack, padded_shape, unpack
from ampfx.kernels.layers.packing._returned import refuse_gradients, returned
from ampfx.passes._aliases import is_barrier, written_in
from ampfx.passes._node_info import add_call, add_info, draws_numbers, info, planned
from ampfx.passes._patterns import arguments
from ampfx.passes.lower._fuse_linear_cross_entropy import LAZY_OUTPUTS
from ampfx.passes.padding._analysis import ATTENTION_ARGUMENTS, Analysis, is_reshape, read_by
from ampfx.passes.padding._checkpoints import CHECKPOINTS, copy_into, restore_checkpoints
from ampfx.passes.padding._dims import full_index
from ampfx.passes.padding._grids import Grid, first_tensor
from ampfx.passes.padding._selection import Form, Selector
from ampfx.passes.padding._sequences import call_by_sequence


def packed_graph(analysis: Analysis, selector: Selector, form: Form) -> GraphModule:
    """Its nodes keep the values that they have when padded, which stand for all but their sizes."""
    graph = GraphModule(analysis.graph, _Packer(analysis, selector, form).graph)
    graph.meta |= analysis.graph.meta
    restore_checkpoints(graph)
    return graph


class _Packer:
    """Copies a graph node by node."""

    def __init__(self, analysis: Analysis, selector: Selector, form: Form) -> None:
        self.graph = Graph()
        self._analysis, self._form, self._selector = analysis, form, selector
        self._written = written_in(analysis.graph.graph)
        self._moved: dict[tuple[Any, ...], Node] = {}
        nodes = list(analysis.graph.graph.nodes)
        self._copies = {
            node: copy_into(self.graph, node, lambda each: each) for node in nodes if node.op == "placeholder"
        }
        self._node = nodes[-1]
        """The one that is being copied."""
        self._add_inputs()
        for self._node in nodes[:-1]:
            if self._node not in self._copies:
                self._copies[self._node] = self._copy(self._node)
        self._node = nodes[-1]
        self._add_output(nodes[-1])
        for node in reversed(nodes):  # Such as the masks that attention no longer takes.
            is_unread = node.op.startswith("call") and node.users and not self._copies[node].users
            if is_unread and self._copies[node].op != "placeholder" and not (is_barrier(node) or draws_numbers(node)):
                self.graph.erase_node(self._copies[node])

    def _add_inputs(self) -> None:
        like: Any = first_tensor(next(iter(self._analysis.packed)))

        def add(name: str, *, is_tensor: bool = True, is_eager: bool = False) -> Node:
            node = self.graph.placeholder(f"{name}_{len(self.graph.nodes)}")
            node.meta["example_value"] = like.new_empty(0, dtype=torch.int64) if is_tensor else None
            add_info(node, info(self._node).policy)
            info(node).runs_eagerly = is_eager
            return node

        sets = self._selector.sets
        self._rows = {each: (add("count", is_tensor=False), add("rows"), add("places"))[1:] for each in sets}
        self._lengths = {need: add("lengths") for need in self._selector.masks}
        self._is_skipped = {each: add("is_skipped", is_eager=True) for each in sets}
        self._copies |= {node: add("labelled", is_eager=True) for node in self._selector.labels}

    def _add(self, like: Node, function: Any, *args: Any) -> Node:
        """A node for the one that is being copied, whose value is that of `like`."""
        node = add_call(args[0], function, args, {}, planned(like))
        node.meta[CHECKPOINTS] = self._node.meta[CHECKPOINTS]
        node.meta |= {name: self._node.meta[name] for name in ("nn_module_stack",) if name in self._node.meta}
        info(node).runs_eagerly = self._node.op == "output"
        return node

    def _move(self, function: Any, node: Node, grid: Grid) -> Node:
        key = function, node, grid.tokens.root, grid.factors
        if key not in self._moved or node in self._written:
            self._moved[key] = self._add(node, function, self._copies[node], grid.factors, *self._rows[key[2]])
        return self._moved[key]

    def _is_packed(self, node: Node) -> bool:
        return node in self._analysis.packed and node in self._analysis.grids

    def _packed(self, node: Node, grid: Grid) -> Node:
        return self._copies[node] if self._is_packed(node) else self._move(pack, node, grid)

    def _padded(self, node: Node, function: Any = unpack) -> Node:
        return (
            self._move(function, node, self._analysis.grids[node][0]) if self._is_packed(node) else self._copies[node]
        )

    def _copy(self, node: Node) -> Node:
        packed, read = self._analysis.packed.get(node), read_by(node)
        if packed is not None and not packed.operands:
            return self._attention(node)
        if packed is None:
            sources = {
                each: self._padded(each, unpack if each in read else padded_shape) for each in node.all_input_nodes
            }
        else:
            sources = {each: self._packed(each, grid) for each, grid in packed.operands.items()}
        copied = copy_into(self.graph, node, lambda each: sources.get(each) or self._copies[each])
        name = info(node).op.name
        if packed is not None:
            copied.meta.pop("example_value", None)
            info(copied).aside = "; ".join(filter(None, (info(node).aside, "padding is skipped")))
        if packed is not None and packed.sizes is not None:
            copied.op, copied.target = "call_method", "reshape" if is_reshape(node) else "expand"
            copied.args, copied.kwargs = (copied.args[0], packed.sizes), {}
        elif packed is not None and name == "getitem" and _is_basic_index(node):
            copied.update_arg(1, _with_whole_slices(copied.args[1], *packed.operands.values()))
        elif node.target is chosen_mask and self._depends_on_built_mask(node):
            copied.target = built_mask  # Reading it would be a second wait.
        elif name in ("view", "view_as") and is_reshape(node) and node not in self._written:
            copied.target = name.replace("view", "reshape")  # What has been unpacked may have other strides.
        if packed is not None and node in self._written and (name == "contiguous" or is_reshape(node)):
            return self._add(node, torch.clone, copied)  # With a batch of one, it may no longer copy.
        return copied

    def _depends_on_built_mask(self, node: Node) -> bool:
        way = self._analysis.finder.way_to(node, node)
        return way is not None and way.is_nested and way.varies

    def _attention(self, node: Node) -> Node:
        grid, need = self._analysis.grids[node][0], self._selector.mask_of.get(node)
        pattern = None if need is None else self._form.patterns[self._selector.masks.index(need)]
        rows, places = self._rows[grid.tokens.root]
        if need is None or pattern is None:
            sources = {each: self._padded(each) for each in node.all_input_nodes}
            return self._add(node, pack, copy_into(self.graph, node, sources.__getitem__), grid.factors, rows, places)
        *tensors, _, dropout_p, _ = arguments(node, **ATTENTION_ARGUMENTS)
        tensors = [self._packed(each, grid) for each in tensors]
        options = self._copies.get(dropout_p, dropout_p), pattern is Pattern.CAUSAL, self._form.needs_zeros
        copied = copy_into(self.graph, node, self._copies.__getitem__)
        copied.target, copied.args, copied.kwargs = call_by_sequence(
            copied, tensors, self._lengths[need], places, *options
        )
        info(copied).aside = "each sequence has its own length"
        return copied

    def _add_output(self, output: Node) -> None:
        values: Any = output.args[0]
        heads = {values[each.position] for each in self._analysis.graph.meta[LAZY_OUTPUTS]}
        results = {}
        for node in output.all_input_nodes:
            grids, result = self._analysis.grids.get(node, []), self._copies[node]
            if self._is_packed(node):
                is_read = any(user is not output and node in read_by(user) for user in node.users) and node not in heads
                result = self._add(node, returned, result, is_read, grids[0].factors, *self._rows[grids[0].tokens.root])
            for grid in (each for each in grids if not (each.is_zero or node in self._analysis.exact)):
                check = self._add(
                    node, refuse_gradients, result, grid.factors, grid.slices, self._is_skipped[grid.tokens.root]
                )
                info(check).value = check.meta["example_value"] = None
            results[node] = result
        self._copies[output] = copy_into(self.graph, output, results.__getitem__)


def _is_basic_index(node: Node) -> bool:
    return isinstance(planned(node.args[0]), torch.Tensor) and not isinstance(node.args[1], Node)


def _with_whole_slices(index: Any, grid: Grid) -> tuple[Any, ...]:
    """A slice that spans an axis of the grid may name its padded size."""
    dims = iter(grid.factors)
    entries = full_index(index, len(grid.factors))
    return tuple(slice(None) if each is not None and next(dims) else each for each in entries)
