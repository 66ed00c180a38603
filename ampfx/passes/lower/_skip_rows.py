"""Has a fused head, and the layers before it that work row by row, run only on the rows that have a label.

                                             count = start_count(labels)    # Before all else.
h = layer_norm(gelu(linear(h, w1)))    ->    rows = labelled_rows(count)
loss = linear_cross_entropy(h, w2, labels)   h = layer_norm(gelu(linear(take_rows(h, rows), w1)))
                                             loss = linear_cross_entropy(h, w2, take_rows(labels, rows))
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from ampfx.kernels.layers.linear_cross_entropy._rows import labelled_rows, start_count, take_rows
from ampfx.passes._aliases import is_barrier, is_written
from ampfx.passes._eager_nodes import may_run_eagerly
from ampfx.passes._node_info import (
    add_call,
    draws_numbers,
    info,
    is_float,
    is_tensor,
    planned,
)
from ampfx.passes._patterns import (
    arguments,
    changes_dtype_only,
    is_dense_float,
    may_rewrite,
    name_of,
    rate_of_dropout,
    shape_of,
)
from ampfx.passes._rewrite import fake_call
from ampfx.passes.lower._fuse_cross_entropy import Loss

_NAME = "fuse_linear_cross_entropy"
_LEAST_WORK = {"cuda": 1 << 32, "cpu": 1 << 26}
"""Multiplications. On a GPU, a smaller head takes less time than the launches that find its rows."""
_ROW_BY_ROW = ("linear", "gelu", "silu", "relu", "tanh", "layer_norm", "rms_norm", "add", "mul")


class Skipping(NamedTuple):
    """How a head is to leave out rows."""

    loss: Loss
    labels: list[Node]
    """The nodes that make the labels from the graph's inputs. Empty where counting them late costs nothing."""
    transform: list[Node]
    """The nodes before the head that can leave them out too."""


def plan_skipping(graph: GraphModule, loss: Loss, product: Node, hidden: Node) -> Skipping | None:
    value, policy = planned(product), info(product).policy
    if math.prod(shape_of(product)) * shape_of(hidden)[-1] < _LEAST_WORK.get(value.device.type, math.inf):
        return None
    if policy.compiled and not may_run_eagerly(graph, product):
        return None
    labels = [] if value.is_cpu else _made_from_inputs(loss.target)
    return None if labels is None else Skipping(loss, labels, _transform_before(hidden))


def _made_from_inputs(labels: Node) -> list[Node] | None:
    """The labels and all that they come from, in order, if that could as well be the graph's first work."""
    found, waiting = set(), [labels]
    while waiting:
        node = waiting.pop()
        if is_float(planned(node)) or is_barrier(node) or draws_numbers(node) or (is_tensor(node) and is_written(node)):
            return None
        found.add(node)
        waiting += set(node.all_input_nodes) - found
    return sorted(found)


def _transform_before(hidden: Node) -> list[Node]:
    chain: list[Node] = []
    node = hidden
    while _works_row_by_row(node):
        chain, node = [node, *chain], node.all_input_nodes[0]
    # Without a matmul there is little to save, and a norm is better fused with the sum before it.
    return chain[next((at for at, each in enumerate(chain) if name_of(each) == "linear"), len(chain)) :]


def _works_row_by_row(node: Node) -> bool:
    """Whether each row of its result, which has one reader, comes from that row of its first operand alone."""
    name = name_of(node)
    is_known = name in _ROW_BY_ROW or changes_dtype_only(node) or rate_of_dropout(node) == 0
    if not (is_known and len(node.users) == 1 and node.args and is_dense_float(node.args[0])):
        return False
    x, *others = node.all_input_nodes
    shape = arguments(node, input=None, normalized_shape=None)[1] if "norm" in name else [0]
    most_dims = 2 if name == "linear" else 1
    fits = all(is_dense_float(each) and planned(each).ndim <= most_dims for each in others)
    fits &= isinstance(shape, (tuple, list)) and len(shape) == 1 and planned(x).ndim > 1 and x not in node.args[1:]
    return fits and may_rewrite(node, _NAME) and not any(map(is_written, (node, *node.all_input_nodes)))


def add_labelled_rows(skipping: Skipping, hidden: Node, added: list[Node]) -> tuple[Node, Node, Node, Node]:
    """Add nodes before the loss, given the input of the transform. The old transform stays for its caller to erase.

    Gives the head's input and labels in the rows that are kept, the places of those rows, and all the labels.
    """
    loss, graph = skipping.loss, hidden.graph
    end = loss.parts[0]
    start = next(node for node in graph.nodes if node.op != "placeholder") if skipping.labels else end

    def add(before: Node, function: Any, *args: Any, value: Any = None) -> Node:
        with graph.inserting_before(before):
            added.append(add_call(end, function, args, {}, value))
        info(added[-1]).runs_eagerly = True
        return added[-1]

    def copy(before: Node, node: Node, sources: dict[Node, Node], value: Any) -> Node:
        with graph.inserting_before(before):
            added.append(graph.node_copy(node, lambda each: sources.get(each, each)))
        added[-1].meta["ampfx"] = dataclasses.replace(info(node), value=value, runs_eagerly=True)
        return added[-1]

    copies: dict[Node, Node] = {}  # The labels are made again, since a compiled part may need the first ones.
    for node in (node for node in skipping.labels if node.op != "placeholder"):
        copies[node] = copy(start, node, copies, planned(node))
    labels = copies.get(loss.target, loss.target)
    rows = add(end, labelled_rows, add(start, start_count, labels, loss.ignored))
    hidden, kept = (
        add(end, take_rows, source, rows, inner_dims, value=fake_call(take_rows, (source, None, inner_dims), {}))
        for source, inner_dims in ((hidden, 1), (labels, 0))
    )
    for node in skipping.transform:
        value = fake_call(torch.Tensor.new_empty, (node, (planned(hidden).shape[0], planned(node).shape[-1])), {})
        hidden = copy(end, node, {node.all_input_nodes[0]: hidden}, value.requires_grad_(planned(node).requires_grad))
    return hidden, kept, rows, labels
