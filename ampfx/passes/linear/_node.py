"""The linear node, which is all that the passes know of a linear layer, however its author spelled it.

    addmm(b.to(bfloat16), x16, w.to(bfloat16))      ->      linear(x16, Layer(w, b, is_transposed=True), Precision())

A layer becomes one when a pass first sets a field. Until then it is torch's op, which costs the host less.
"""

from __future__ import annotations

import dataclasses
import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ampfx._dtypes import HALF
from ampfx._torch.tensors import size_hint
from ampfx.kernels.layers.linear import Layer, Precision, linear, linear_layers
from ampfx.passes._aliases import is_written
from ampfx.passes._node_info import add_call, info, planned
from ampfx.passes._patterns import (
    add_before,
    before_cast_to_half,
    before_no_ops,
    is_dense_float,
    keeps_last_dim,
    mark,
    name_of,
    path_from,
)
from ampfx.passes._rewrite import Rewrite, begin_rewrite, erase_unread, fake_call
from ampfx.rules._catalog import Kind
from ampfx.rules._substitutes import has_linear_shapes, precision_of, spelled_as_linear


class Linear(NamedTuple):
    """A half linear layer in a graph. The layer's tensors are nodes, from before their casts."""

    node: Node
    x: Node
    layer: Layer
    precision: Precision

    @property
    def values(self) -> Layer:
        return Layer(*planned(tuple(self.layer)))

    @property
    def is_plain(self) -> bool:
        """Whether it has no adapter, no padding and no FP8."""
        return self.layer.up is None and self.layer.multiple == 1 and self.precision.fp8 is None

    @property
    def weights_per_row(self) -> int:
        weights = self.layer.weight, None if self.layer.is_projected else self.layer.down, self.layer.up
        return sum(size_hint(planned(each).numel()) for each in filter(None, weights))

    def changed(self, **fields: Any) -> Linear:
        return self._replace(layer=self.layer._replace(**fields))


def spelling_of(node: Node) -> tuple[Any, Layer] | None:
    """The input and the layer of a half product that is spelled as one."""
    if node.target is linear:
        return node.args[0], Layer(*node.args[1])  # type: ignore[misc]
    own = info(node)
    if own.op.kind is not Kind.ALLOW or own.decision.dtype not in HALF or own.decision.fp32_inside:
        return None
    if own.weights_per_row or own.rewrites:  # It stands for its op, but has other arguments.
        return None
    return spelled_as_linear(name_of(node), own.function, node.args, dict(node.kwargs))


def linear_of(node: Node, *, has_bias: bool = True) -> Linear | None:
    """Without `has_bias`, the layer is taken to have none."""
    found = spelling_of(node)
    if found is None:
        return None
    if node.target is linear:
        return Linear(node, *found, Precision(*node.args[2]))  # type: ignore[misc]
    x, layer = found
    weight, bias = layer.weight, layer.bias if has_bias else None
    if not all(map(is_dense_float, (x, weight, bias or x))):
        return None
    layer = layer._replace(weight=before_cast_to_half(weight), bias=bias and before_cast_to_half(bias))
    own, values = info(node), (planned(x), Layer(*planned(tuple(layer))))
    return (
        Linear(node, x, layer, precision_of(own.policy, own.op, own.decision, *values))
        if has_linear_shapes(*values)
        else None
    )


def add_linear(rewrite: Rewrite, found: Linear, remark: str | None = None) -> Node:
    fields, value = (tuple(found.layer), tuple(found.precision)), planned(found.node)
    node = rewrite.add(linear, found.x, *fields, like=found.node, remark=remark, fake=lambda *args: value)
    info(node).fp8, info(node).weights_per_row = found.precision.recipe, found.weights_per_row
    return node


def set_fields(found: Linear, name: str, remark: str | None = None) -> Linear | None:
    """Make a layer what `found` says, if that is safe, and give it with its new node."""
    node = found.node
    if node.target is linear:
        unread = node.all_input_nodes
        node.args, info(node).fp8 = (found.x, tuple(found.layer), tuple(found.precision)), found.precision.recipe
        erase_unread(each for each in unread if each.op != "placeholder")
        if remark is not None:
            mark(node, name, remark)
        return found
    casts = [each for each in node.all_input_nodes if each is not found.x and each not in found.layer.tensors]
    rewrite = begin_rewrite(name, [node], shared=casts)
    if rewrite is None:
        return None
    node = add_linear(rewrite, found, remark)
    return found._replace(node=node) if rewrite.commit(node, saves_result=False) else None


def add_results(group: list[Linear]) -> list[Node]:
    """Add one call of all these layers before the first, and a node for each result. A layer's first stands for it."""
    first = group[0]
    results: list[Node] = []
    values = [
        fake_call(torch.split, (each.node, each.layer.pieces, -1), {}) if each.layer.pieces else [planned(each.node)]
        for each in group
    ]
    args = first.x, [tuple(each.layer) for each in group], tuple(first.precision)
    call = add_before(first.node, linear_layers, args, tuple(value for own in values for value in own))
    for each, own in zip(group, values, strict=True):
        for at, value in enumerate(own):
            with call.graph.inserting_before(first.node):
                results.append(add_call(each.node, operator.getitem, (call, len(results)), {}, value))
            if not at:
                results[-1].meta["ampfx"] = dataclasses.replace(info(each.node), value=value)
    return results


def layer_with_bias(x: Node, name: str) -> Linear | None:
    """The layer whose result this is and is nothing else, if the one reader of `x` can add its bias in its place.

    That reader's backward then sums the bias's gradient on its way. The caller takes the bias with `set_fields`.
    """
    source = before_no_ops(x)
    while keeps_last_dim(source):
        source = source.all_input_nodes[0]
    found = linear_of(source)
    if (
        found is None
        or found.layer.bias is None
        or any(len(each.users) > 1 for each in (source, *path_from(source, x)))
    ):
        return None
    has_use = planned(found.layer.bias).requires_grad and info(source).policy.activation_memory == 1
    return set_fields(found, name) if has_use and not (is_written(found.layer.bias) or is_written(source)) else None
