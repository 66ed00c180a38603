"""On a CPU, runs a channels-last batchnorm in training, and the sum and the ReLU after it, as one kernel.

h = batch_norm(x, ...)
h += skip                    ->      y = batch_norm(x, ..., residual=skip, ceiling=inf)
y = relu_(h)
"""

from __future__ import annotations

import math

import torch.nn.functional as F
from torch.fx import GraphModule, Node

from ampfx._dtypes import FP32, HALF
from ampfx.kernels.layers.batch_norm import FEWEST, batch_norm
from ampfx.passes._node_info import info, is_written, planned, written_by
from ampfx.passes._patterns import (
    arguments,
    call_instead,
    is_channels_last,
    is_dense_float,
    mark,
    may_fuse,
    may_use_cpu_kernel,
    replace,
    shape_of,
    sole_user,
)
from ampfx.rules._catalog import Kind

_NAME = "fuse_batch_norm"
_ARGUMENTS = dict.fromkeys(("input", "running_mean", "running_var", "weight", "bias"))


def fuse_batch_norm(graph: GraphModule) -> None:
    for node in [node for node in graph.graph.nodes if info(node).function is F.batch_norm]:
        x, mean, variance, weight, bias, training, momentum, eps = arguments(
            node, **_ARGUMENTS, training=False, momentum=0.1, eps=1e-5
        )
        if not (
            training is True
            and may_use_cpu_kernel(node, _NAME, least=FEWEST)
            and planned(node).dtype in HALF
            and is_channels_last(x)
        ):
            continue
        if not all(is_dense_float(each) and planned(each).dtype is FP32 for each in (weight, bias)):
            continue
        parts, residual = [node], _residual(node)
        parts += [] if residual is None else [*node.users]
        ceiling = _ceiling(sole_user(parts[-1]))
        parts += [*parts[-1].users] if ceiling else []
        if not may_fuse(parts, parts[-1], _NAME):
            parts, residual, ceiling = [node], None, 0.0
        call_instead(node, batch_norm, (x, mean, variance, weight, bias, momentum, eps, residual, ceiling))
        mark(node, _NAME, "one CPU kernel" + " with the sum" * (residual is not None) + " and the ReLU" * bool(ceiling))
        if len(parts) > 1:
            parts[-1].prepend(node)
            info(node).channels_last = info(parts[-1]).channels_last
            replace(parts[-1], node, parts[1:])


def _ceiling(node: Node | None) -> float:
    """Where a ReLU or a ReLU6 is cut off; 0 for any other op."""
    if node is None:
        return 0.0
    is_relu6 = info(node).op.name == "hardtanh" and arguments(node, input=None, min_val=-1, max_val=1)[1:] == [0, 6]
    return {"relu": math.inf, "relu6": 6.0}.get("relu6" if is_relu6 else info(node).op.name, 0.0)


def _residual(norm: Node) -> Node | None:
    """What is added to the norm's result, if that is all that reads it. Backward holds on to it."""
    total = sole_user(norm)
    if total is None or info(total).op.name != "add" or total.kwargs or len(total.all_input_nodes) != 2:
        return None
    (other,) = set(total.all_input_nodes) - {norm}
    if not (is_dense_float(other) and shape_of(other) == shape_of(norm) and is_channels_last(other)):
        return None
    if written_by(total) is other:  # A write into another norm's result, which nothing else can see.
        is_private = info(other).op.kind is Kind.BATCHNORM and sole_user(other) is total
    else:
        is_private = not is_written(other)
    return other if is_private and planned(other).dtype is planned(norm).dtype else None
