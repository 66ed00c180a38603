"""Fuses the last linear layer with its cross-entropy, so that the logits are never all in memory.

    logits = linear(h, w)[:, :-1].float()            ->      loss = linear_cross_entropy(h[:, :-1], w, labels)
    loss = cross_entropy(logits.view(-1, n), labels)

What rearranges the rows of the logits is done to those of `h` instead. Under `lazy_logits` the graph may also return
the logits. It then returns their operands, and `LazyOutput` tells its caller how to put the logits back.

A large head runs only on the rows that have a label, as do the layers before it that work row by row and feed it alone.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from ampfx._dtypes import FP32, short_name
from ampfx._torch.fx import save_for_backward
from ampfx.kernels.layers.linear_cross_entropy import Head, linear_cross_entropy
from ampfx.kernels.layers.linear_cross_entropy._lazy import LazyHead
from ampfx.kernels.layers.linear_cross_entropy._rows import put_rows
from ampfx.passes._aliases import is_written
from ampfx.passes._node_info import info, is_added_cast, planned
from ampfx.passes._parts import part_of
from ampfx.passes._patterns import (
    RESHAPES,
    TRANSPOSES,
    add_before,
    arguments,
    before_cast_to_half,
    both_ways,
    changes_dtype_only,
    is_dense_float,
    is_number,
    may_rewrite,
    moved_dims,
    name_of,
    operands,
    reads_only_sizes,
    shape_of,
    sizes_of,
)
from ampfx.passes._rewrite import begin_rewrite, erase_unread, fake_call
from ampfx.passes.linear._node import linear_of
from ampfx.passes.lower._fuse_cross_entropy import Loss, chain_before, losses_in
from ampfx.passes.lower._skip_rows import add_labelled_rows, plan_skipping

NAME = "fuse_linear_cross_entropy"
LAZY_OUTPUTS = "ampfx_lazy_outputs"
"""A key of a graph's `meta`. If its caller has put a list there, the graph may return lazy logits."""
_FEWEST_LOGITS, _FEWEST_CLASSES = 1 << 18, 256  # The second is for a number of rows that varies.


class LazyOutput(NamedTuple):
    """An output that holds the hidden states in the place of their logits."""

    position: int
    operands: tuple[int | None, ...]
    """The positions of further outputs: the weight, any bias, and the weights of the transform."""
    head: LazyHead


class _Step(NamedTuple):
    """A node on the way from the linear layer to the loss."""

    node: Node
    head: Head
    class_dim: int
    moves_rows: bool


def fuse_linear_cross_entropy(graph: GraphModule) -> None:
    for loss in losses_in(graph):
        chain = chain_before(loss.logits)
        layer, steps = _layer_of(chain), None
        if layer is not None:
            chain = chain[layer.nodes - 1 :]
            steps = _follow(chain, layer.head)
        if layer is not None and steps is not None and _fits(loss, steps[-1]):
            _fuse(graph, loss, layer, steps)


@dataclasses.dataclass
class _Layer:
    """The product at the start of a chain, and its operands from before their casts."""

    product: Node
    hidden: Node
    weight: Node
    is_transposed: bool
    bias: Node | None
    head: Head
    nodes: int = 1
    """2 if the bias is added apart."""


def _layer_of(chain: list[Node]) -> _Layer | None:
    node, found = chain[0], linear_of(chain[0])
    if found is None or planned(found.x).ndim < 2 or not may_rewrite(node, NAME):
        return None
    weight, bias, head = (
        found.layer.weight,
        found.layer.bias,
        Head(is_emulated=found.precision.is_emulated, multiple=found.layer.multiple),
    )
    layer = _Layer(node, found.x, weight, found.layer.is_transposed, bias, head)
    for logits, added in both_ways(chain[1], "add") if bias is None and len(chain) > 1 else ():
        if logits is node and is_dense_float(added) and len(node.users) == 1 and not info(chain[1]).pinned:
            is_wide = planned(chain[1]).dtype is FP32
            layer.bias, layer.nodes = added if is_wide else before_cast_to_half(added), 2
            layer.head = head._replace(adds_bias_in_fp32=is_wide)
    if layer.bias is None:
        return layer
    ones = planned(layer.bias).ndim - 1
    is_by_class = ones < planned(node).ndim and shape_of(layer.bias) == (1,) * ones + (shape_of(node)[-1],)
    return layer if is_by_class else None


def _follow(chain: list[Node], head: Head) -> list[_Step] | None:
    """What each node has made of the product so far, or None if one mixes or drops classes."""
    steps = [_Step(chain[0], head, planned(chain[0]).ndim - 1, False)]
    for node in chain[1:]:
        before, head, dim, _ = steps[-1]
        name, last = name_of(node), planned(node).ndim - 1
        if name in ("mul", "div"):
            pairs = both_ways(node, name) if name == "mul" else [operands(node, name)]
            factor = next((other for one, other in filter(None, pairs) if one is before and is_number(other)), 0)
            if not (factor and math.isfinite(factor)):
                return None
            factor = factor if name == "mul" else 1 / factor
            head = head._replace(cap=head.cap * factor) if head.cap else head._replace(scale=head.scale * factor)
        elif name == "tanh" and not head.cap:
            head = head._replace(cap=1.0)
        elif name in TRANSPOSES:
            order = moved_dims(node)
            if order is None:
                return None
            dim = order.index(dim)
        elif name in (*RESHAPES, "flatten", "getitem"):
            if not (dim == planned(before).ndim - 1 and last > 0 and _keeps_classes(node, before)):
                return None
            dim = last
        elif not (name == "contiguous" or changes_dtype_only(node)):
            return None
        steps.append(_Step(node, head, dim, name in (*RESHAPES, *TRANSPOSES, "flatten", "getitem")))
    return steps


def _keeps_classes(node: Node, before: Node) -> bool:
    if shape_of(node)[-1] != shape_of(before)[-1] or shape_of(node)[-1] == 1:
        return False
    if name_of(node) in RESHAPES:
        return len(node.args) > 1 and len(sizes_of(node)) == planned(node).ndim
    if name_of(node) == "flatten":  # Nothing is folded into the classes, even a dimension whose size is now 1.
        ndim = planned(before).ndim
        return arguments(node, input=None, start_dim=0, end_dim=-1)[2] not in (-1, ndim - 1)
    index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
    if not all(each is Ellipsis or isinstance(each, (slice, int)) for each in index):
        return False
    reaches_classes = any(each is Ellipsis for each in index) or len(index) == planned(before).ndim
    return not reaches_classes or index[-1] is Ellipsis or index[-1] == slice(None)


def _fits(loss: Loss, last: _Step) -> bool:
    """Anything else is for torch to run, or to refuse."""
    shape, target = shape_of(last.node), planned(loss.target)
    if last.class_dim != 1 or target.dtype is not torch.int64 or shape_of(loss.target) != shape[:1] + shape[2:]:
        return False
    if loss.weight is not None and (shape_of(loss.weight) != shape[1:2] or planned(loss.weight).requires_grad):
        return False
    is_constant = type(loss.ignored) is int and is_number(loss.smoothing) and 0 <= loss.smoothing <= 1
    return is_constant and loss.reduction in ("mean", "sum", "none")


def _is_large(logits: Node) -> bool:
    varies = not isinstance(planned(logits).numel(), int)
    return math.prod(shape_of(logits)) >= _FEWEST_LOGITS or (varies and shape_of(logits)[-1] >= _FEWEST_CLASSES)


def _fuse(graph: GraphModule, loss: Loss, layer: _Layer, steps: list[_Step]) -> None:
    chain, output = [step.node for step in steps], graph.graph.output_node()
    others = {user for node in chain for user in node.users if not reads_only_sizes(user)}.difference(chain, loss.parts)
    returned = [step for step in steps if output in step.node.users]
    if others - {output} or any(step.class_dim != planned(step.node).ndim - 1 for step in returned):
        return
    policy = info(layer.product).policy
    if returned and LAZY_OUTPUTS not in graph.meta:
        return
    if returned and not policy.lazy_logits:
        info(layer.product).could_be_lazy = True
        return
    # What is read at the loss, or at the end of the graph, must still be what the product read.
    if any(is_written(each, after=layer.product) for each in filter(None, (layer.hidden, layer.weight, layer.bias))):
        return
    skipping = plan_skipping(graph, loss, layer.product, layer.hidden)
    transform = [] if skipping is None else skipping.transform
    rewrite = begin_rewrite(NAME, loss.parts, shared={*transform, layer.product, *chain})
    if rewrite is None or not (policy.lazy_logits or _is_large(layer.product)):
        return

    added: list[Node] = []

    def add(before: Node, function: Any, *args: Any, **kwargs: Any) -> Node:
        added.append(add_before(before, function, args, fake_call(function, args, kwargs), **kwargs))
        info(added[-1]).runs_eagerly = skipping is not None
        return added[-1]

    weight = add(layer.product, torch.t, layer.weight) if layer.is_transposed else layer.weight
    bias = layer.bias
    if bias is not None and planned(bias).ndim > 1:
        bias = add(chain[0], torch.flatten, bias)
    twins = {}
    hidden: Any = transform[0].args[0] if transform else layer.hidden
    part = part_of(graph, transform, [hidden]) if transform and returned else None
    for node, _, _, moves_rows in steps:
        if moves_rows and name_of(node) in RESHAPES:
            hidden = add(node, with_rows, hidden, sizes_of(node)[:-1])
        elif moves_rows:
            hidden = add(node, info(node).function, hidden, *node.args[1:], **node.kwargs)
        twins[node] = hidden
    rows, half = add(loss.parts[0], torch.movedim, hidden, 1, -1), planned(layer.hidden).dtype
    target = loss.target
    kept: list[Node] = []
    if skipping is not None:
        rows, target, *kept = add_labelled_rows(skipping, rows, added)
    options = target, loss.weight, loss.ignored, loss.reduction, loss.smoothing
    remark = f"it runs the linear layer before it in {short_name(half)}, and keeps no logits"
    remark += "; it leaves out the rows that have no label" * bool(kept)
    fused = rewrite.add(
        linear_cross_entropy,
        rows,
        weight,
        bias,
        *options,
        *steps[-1].head,
        like=loss.parts[0],
        remark=remark,
        fake=lambda *args: planned(loss.parts[0]),
    )
    is_by_row = kept and loss.reduction == "none"
    result = rewrite.add(put_rows, fused, *kept, fake=lambda *args: planned(fused)) if is_by_row else fused
    if rewrite.commit(result, saves_result=False):
        info(fused).holds_half_matmul = True
        save_for_backward(fused)
        for node, _, dim, _ in steps:
            for reader in filter(reads_only_sizes, list(node.users)):
                reader.replace_input_with(node, add(reader, in_shape_of_logits, twins[node], weight, dim))
        for step in returned:
            head = LazyHead(step.head, half, planned(step.node).dtype, part and part.body.forward)
            _return_operands(graph, step.node, head, twins[step.node], weight, bias, *(part.inputs[1:] if part else ()))
    casts = filter(is_added_cast, layer.product.all_input_nodes)
    labels = [each for each in skipping.labels if each.op != "placeholder"] if skipping else []
    erase_unread([*added, *chain, layer.product, *casts, *transform, *labels])


def _return_operands(graph: GraphModule, logits: Node, head: LazyHead, hidden: Node, *operands: Node | None) -> None:
    output = graph.graph.output_node()
    values = list(output.args[0])  # type: ignore[arg-type]
    for position in [at for at, value in enumerate(values) if value is logits]:
        places = itertools.count(len(values))
        graph.meta[LAZY_OUTPUTS].append(
            LazyOutput(position, tuple(None if each is None else next(places) for each in operands), head)
        )
        values[position] = hidden
        values += filter(None, operands)
    output.args = (tuple(values),)


def with_rows(hidden: torch.Tensor, sizes: list[int]) -> torch.Tensor:
    return hidden.reshape(*sizes, hidden.shape[-1])


def in_shape_of_logits(hidden: torch.Tensor, weight: torch.Tensor, class_dim: int) -> torch.Tensor:
    return hidden.new_empty(()).expand(*hidden.shape[:class_dim], weight.shape[0], *hidden.shape[class_dim + 1 :])
