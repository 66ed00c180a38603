"""Runs a layer norm or an RMS norm as one kernel with its casts, and on a GPU with the residual sum before it.

    total = residual + dropout(linear(h, w, b), p)           y, _, total = norm(linear(h, w), b, residual, gain, ..., p)
    y = layer_norm(total.to(float32), ...).to(bfloat16)  ->

torch's half kernel for a CPU sums the weights' gradients in half, and its fp32 one needs a copy of the input.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from ampfx._dtypes import FP32
from ampfx._torch.fx import is_erased
from ampfx.kernels.layers.norm import NORM, Form, norm
from ampfx.passes._node_info import info, planned
from ampfx.passes._patterns import (
    arguments,
    before_cast_to_half,
    before_no_ops,
    before_widening,
    is_dense_float,
    may_use_kernel,
    name_of,
    path_from,
    rate_of_dropout,
    shape_of,
    with_narrowing,
)
from ampfx.passes._rewrite import begin_rewrite
from ampfx.passes.linear._node import Linear, layer_with_bias, set_fields
from ampfx.passes.lower._second_reader import give_second_result, second_reader, second_value

_NAME = "fast_norms"


class _Input(NamedTuple):
    """A norm's input as `total = residual + dropout(x + the layer's bias, p)`, or as `x` alone."""

    x: Node
    skipped: list[Node]
    """Casts and the like between the total and the norm."""
    total: Node | None = None
    parts: tuple[Node, ...] = ()
    residual: Node | None = None
    p: float = 0.0
    layer: Linear | None = None


def fast_norms(graph: GraphModule) -> None:
    for node in [node for node in graph.graph.nodes if name_of(node) in ("layer_norm", "rms_norm")]:
        if may_use_kernel(node, NORM, _NAME):
            x = arguments(node, input=None)[0]
            source = before_widening(x)
            total = _sum_at(before_no_ops(source), x) if planned(node).is_cuda else None
            # The cast is also a copy, so the kernel still reads that if the half input is written to later.
            ways = total, _Input(source, path_from(source, x)), _Input(x, [])
            any(_fuse(node, each) for each in ways if each is not None)


def _sum_at(total: Node, end: Node) -> _Input | None:
    terms = total.all_input_nodes
    if info(total).op.name != "add" or total.kwargs or len(terms) != 2 or len(total.args) != 2:
        return None
    if not all(is_dense_float(each) and shape_of(each) == shape_of(total) for each in terms):
        return None
    residual, branch = sorted(terms)
    x, p = before_no_ops(before_widening(branch)), 0.0
    if len(x.users) == 1 and 0 < (rate_of_dropout(x) or 0) < 1 and info(x).policy.allows("fast_dropout"):
        x, p = x.all_input_nodes[0], rate_of_dropout(x) or 0.0
    if any(len(each.users) > 1 for each in path_from(x, branch)):
        x, p = branch, 0.0
    parts, layer = (total, *path_from(x, branch)), layer_with_bias(x, _NAME)
    if is_erased(x) and layer is not None:  # It has become a linear node.
        x = layer.node
    return _Input(x, path_from(total, end), total, parts, residual, p, layer)


def _fuse(node: Node, given: _Input) -> bool:
    centre, bias = name_of(node) == "layer_norm", None
    if centre:
        _, shape, weight, bias, eps = arguments(
            node, input=None, normalized_shape=None, weight=None, bias=None, eps=1e-5
        )
    else:
        _, shape, weight, eps = arguments(node, input=None, normalized_shape=None, weight=None, eps=None)
    if not isinstance(shape, (tuple, list)) or not all(type(size) is int for size in shape):
        return False
    last, is_cuda = with_narrowing(node) if info(with_narrowing(node)).added else node, planned(node).is_cuda
    parts, shared = ([*given.parts, *given.skipped], []) if given.total else ([], given.skipped)
    rewrite = begin_rewrite(_NAME, [*parts, node, last], shared=shared, kept=given.total)
    if rewrite is None:
        return False
    affine = [
        each and (before_cast_to_half(before_widening(each)) if is_cuda else rewrite.cast(each, FP32))
        for each in (weight, bias)
    ]
    reader = second_reader(last) if is_cuda else None
    second: Any = reader and second_value(last, reader)
    dtypes: Any = planned(last).dtype, reader and second.dtype, given.total and planned(given.total).dtype
    form = Form(tuple(shape), torch.finfo(FP32).eps if eps is None else eps, centre, *dtypes)._replace(p=given.p)
    tensors = given.x, given.layer and given.layer.layer.bias, given.residual, *affine
    if not NORM.takes(*planned(tensors), None, form):
        rewrite.abandon()
        return False
    fused = ["its dropout"] * bool(given.p) + ["the sum before it"] * bool(given.total)
    remark = f"one kernel with {' and '.join(fused)}" if fused else "one kernel"
    call = rewrite.add(norm, *tensors, *form, like=node, remark=remark, fake=_outputs)
    info(call).draws = bool(given.p)
    result = rewrite.item(call, 0)
    if not rewrite.commit(result, given.total and rewrite.item(call, 2), saves_result=False):
        return False
    if reader is not None:
        give_second_result(result, reader, second)
    if given.layer is not None:
        set_fields(given.layer.changed(bias=None), _NAME)
    return True


def _outputs(x: torch.Tensor, *others: Any) -> Any:
    results = NORM.outputs(x, Form(*others[4:]))[:-1]
    trains = any(each is not None and each.requires_grad for each in (x, *others[:4]))
    return tuple(None if each is None else each.requires_grad_(trains) for each in results)
