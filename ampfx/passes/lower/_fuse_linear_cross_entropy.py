"""Fuses the last linear layer with its cross-entropy, so that the logits are never all in memory.

    logits = linear(h, w)[:, :-1].float()            ->      loss = linear_cross_entropy(h[:, :-1], w, labels)
    loss = cross_entropy(logits.view(-1, n), labels)

What rearranges the rows of the logits is done to those of `h` instead. Under `lazy_logits` the graph may also return
the logits. It then returns their operands, and `LazyOutput` tells its caller how to put the logits back.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from ampfx._dtypes import FP32, HALF, short_name
from ampfx._torch.fx import save_for_backward
from ampfx.kernels.layers.linear_cross_entropy import Head, linear_cross_entropy
from ampfx.passes._aliases import is_written
from ampfx.passes._node_info import info, is_added_cast, planned
from ampfx.passes._patterns import (
    add_before,
    arguments,
    before_cast_to_half,
    both_ways,
    changes_dtype_only,
    is_dense_float,
    is_number,
    may_rewrite,
    name_of,
    operands,
    shape_of,
)
from ampfx.passes._rewrite import begin_rewrite, erase_unread, fake_call
from ampfx.passes.lower._fuse_cross_entropy import Loss, losses_in
from ampfx.rules._substitutes import is_emulated

NAME = "fuse_linear_cross_entropy"
LAZY_OUTPUTS = "ampfx_lazy_outputs"
"""A key of a graph's `meta`. If its caller has put a list there, the graph may return lazy logits."""
_FEWEST_LOGITS, _FEWEST_CLASSES = 1 << 18, 256  # The second is for a number of rows that varies.
_RESHAPES, _TRANSPOSES = ("view", "reshape"), ("transpose", "permute", "movedim", "swapaxes")


class LazyOutput(NamedTuple):
    """An output that holds the hidden states in the place of their logits."""

    position: int
    weight: int
    bias: int | None
    """Like `weight`, the position of a further output."""
    head: Head
    dtype: torch.dtype


class _Step(NamedTuple):
    """A node on the way from the linear layer to the loss."""

    node: Node
    head: Head
    class_dim: int
    moves_rows: bool


def fuse_linear_cross_entropy(graph: GraphModule) -> None:
    for loss in losses_in(graph):
        chain = [loss.logits]
        while (source := _source_of(chain[0])) is not None:
            chain.insert(0, source)
        layer, steps = _layer_of(chain), None
        if layer is not None:
            chain = chain[layer.nodes - 1 :]
            steps = _follow(chain, layer.head)
        if layer is not None and steps is not None and _fits(loss, steps[-1]):
            _fuse(graph, loss, layer, steps)


def _source_of(node: Node) -> Node | None:
    """The one large tensor from which a node may have made its logits."""
    name = name_of(node)
    if name in ("add", "mul", "div") and (pair := operands(node, name)) is not None:
        tensors = [each for each in pair if is_dense_float(each)]
        return max(tensors, key=lambda each: planned(each).ndim, default=None)  # type: ignore[no-any-return]
    passes_on = name in (*_RESHAPES, *_TRANSPOSES, "flatten", "contiguous", "getitem", "tanh") or changes_dtype_only(
        node
    )
    return node.args[0] if passes_on and node.args and is_dense_float(node.args[0]) else None  # type: ignore[return-value]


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
    node, own = chain[0], info(chain[0])
    hidden, weight, bias = arguments(node, input=None, weight=None, bias=None)
    if name_of(node) == "matmul":
        hidden, weight = operands(node, "matmul") or (None, None)
    elif name_of(node) != "linear":
        return None
    if not (
        is_dense_float(hidden) and is_dense_float(weight) and planned(weight).ndim == 2 and planned(hidden).ndim > 1
    ):
        return None
    if own.decision.dtype not in HALF or own.decision.fp32_inside or not may_rewrite(node, NAME):
        return None
    head = Head(is_emulated=is_emulated(own.policy, own.op, own.decision, planned(node.args), planned(node.kwargs)))
    layer = _Layer(
        node, hidden, before_cast_to_half(weight), name_of(node) == "matmul", bias and before_cast_to_half(bias), head
    )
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
        elif name in _TRANSPOSES:
            order = _moved(node, planned(before).ndim)
            if order is None:
                return None
            dim = order.index(dim)
        elif name in (*_RESHAPES, "flatten", "getitem"):
            if not (dim == planned(before).ndim - 1 and last > 0 and _keeps_classes(node, before)):
                return None
            dim = last
        elif not (name == "contiguous" or changes_dtype_only(node)):
            return None
        steps.append(_Step(node, head, dim, name in (*_RESHAPES, *_TRANSPOSES, "flatten", "getitem")))
    return steps


def _moved(node: Node, ndim: int) -> list[int] | None:
    """For each dimension of a transposition's result, the input's that it is."""
    if len(node.all_input_nodes) > 1:
        return None
    sizes = torch.empty(tuple(range(ndim)), device="meta")
    return list(info(node).function(sizes, *node.args[1:], **node.kwargs).shape)


def _sizes_of(reshape: Node) -> list[Any]:
    return list(reshape.args[1]) if isinstance(reshape.args[1], (tuple, list)) else list(reshape.args[1:])


def _keeps_classes(node: Node, before: Node) -> bool:
    if shape_of(node)[-1] != shape_of(before)[-1] or shape_of(node)[-1] == 1:
        return False
    if name_of(node) in _RESHAPES:
        return len(node.args) > 1 and len(_sizes_of(node)) == planned(node).ndim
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


def _reads_only_sizes(node: Node) -> bool:
    return node.target in ("size", "dim") or (node.target is getattr and node.args[1] in ("shape", "ndim"))


def _fuse(graph: GraphModule, loss: Loss, layer: _Layer, steps: list[_Step]) -> None:
    chain, output = [step.node for step in steps], graph.graph.output_node()
    others = {user for node in chain for user in node.users if not _reads_only_sizes(user)}.difference(
        chain, loss.parts
    )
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
    rewrite = begin_rewrite(NAME, loss.parts, shared={layer.product, *chain})
    if rewrite is None or not (policy.lazy_logits or _is_large(layer.product)):
        return

    added: list[Node] = []

    def add(before: Node, function: Any, *args: Any, **kwargs: Any) -> Node:
        added.append(add_before(before, function, args, fake_call(function, args, kwargs), **kwargs))
        return added[-1]

    weight = add(layer.product, torch.t, layer.weight) if layer.is_transposed else layer.weight
    bias = layer.bias
    if bias is not None and planned(bias).ndim > 1:
        bias = add(chain[0], torch.flatten, bias)
    twins = {}
    hidden = layer.hidden
    for node, _, _, moves_rows in steps:
        if moves_rows and name_of(node) in _RESHAPES:
            hidden = add(node, _with_rows, hidden, _sizes_of(node)[:-1])
        elif moves_rows:
            hidden = add(node, info(node).function, hidden, *node.args[1:], **node.kwargs)
        twins[node] = hidden
    rows = rewrite.add(torch.movedim, hidden, 1, -1)
    options = loss.target, loss.weight, loss.ignored, loss.reduction, loss.smoothing
    remark = f"it runs the linear layer before it in {short_name(planned(hidden).dtype)}, and keeps no logits"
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
    if rewrite.commit(fused, saves_result=False):
        info(fused).holds_half_matmul = True
        save_for_backward(fused)
        for node, _, dim, _ in steps:
            for reader in filter(_reads_only_sizes, list(node.users)):
                reader.replace_input_with(node, add(reader, _in_shape_of_logits, twins[node], weight, dim))
        for step in returned:
            _return_operands(graph, step, twins[step.node], weight, bias)
    erase_unread([*added, *chain, layer.product, *filter(is_added_cast, layer.product.all_input_nodes)])


def _return_operands(graph: GraphModule, step: _Step, hidden: Node, weight: Node, bias: Node | None) -> None:
    output = graph.graph.output_node()
    values = list(output.args[0])  # type: ignore[arg-type]
    for position in [at for at, value in enumerate(values) if value is step.node]:
        places = len(values), None if bias is None else len(values) + 1
        graph.meta[LAZY_OUTPUTS].append(LazyOutput(position, *places, step.head, planned(step.node).dtype))
        values[position] = hidden
        values += filter(None, (weight, bias))
    output.args = (tuple(values),)


def _with_rows(hidden: torch.Tensor, sizes: list[int]) -> torch.Tensor:
    return hidden.reshape(*sizes, hidden.shape[-1])


def _in_shape_of_logits(hidden: torch.Tensor, weight: torch.Tensor, class_dim: int) -> torch.Tensor:
    return hidden.new_empty(()).expand(*hidden.shape[:class_dim], weight.shape[0], *hidden.shape[class_dim + 1 :])
