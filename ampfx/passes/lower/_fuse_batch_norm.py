"""Runs a channels-last batchnorm in training, and the sum and the ReLU after it, as one kernel.

h = batch_norm(x, ...)
h += skip                    ->      y, _ = batch_norm(x, ..., residual=skip, ceiling=inf)
y = relu_(h)
"""

from __future__ import annotations

import math

import torch.nn.functional as F
from torch.fx import GraphModule, Node

from ampfx._dtypes import FP32, HALF
from ampfx.kernels.layers.batch_norm import BATCH_NORM, batch_norm
from ampfx.passes._node_info import info, planned
from ampfx.passes._patterns import (
    arguments,
    is_channels_last,
    is_dense_float,
    may_use_kernel,
    shape_of,
    sole_user,
)
from ampfx.passes._rewrite import begin_rewrite
from ampfx.passes.lower._second_reader import give_second_result, second_reader

_NAME = "fuse_batch_norm"
_ARGUMENTS = dict.fromkeys(("input", "running_mean", "running_var", "weight", "bias"))


def fuse_batch_norm(graph: GraphModule) -> None:
    for node in [node for node in graph.graph.nodes if info(node).function is F.batch_norm]:
        x, _, _, weight, bias, training = arguments(node, **_ARGUMENTS, training=False)
        if not (training is True and may_use_kernel(node, BATCH_NORM, _NAME) and planned(node).dtype in HALF):
            continue
        if not (
            is_channels_last(x) and all(is_dense_float(each) and planned(each).dtype is FP32 for each in (weight, bias))
        ):
            continue
        parts, residual = [node], _residual(node)
        if residual is not None:
            parts += node.users
        ceiling = _ceiling(sole_user(parts[-1]))
        if ceiling:
            parts += parts[-1].users
        if not _fuse(parts, residual, ceiling):
            _fuse([node], None, 0.0)


def _fuse(parts: list[Node], residual: Node | None, ceiling: float) -> bool:
    rewrite = begin_rewrite(_NAME, parts)
    if rewrite is None:
        return False
    *tensors, _, momentum, eps = arguments(parts[0], **_ARGUMENTS, training=False, momentum=0.1, eps=1e-5)
    fused = [text for text, is_fused in (("the sum", residual is not None), ("the ReLU", ceiling)) if is_fused]
    remark = f"one kernel with {' and '.join(fused)}" if fused else "one kernel"
    args, reader, value = (*tensors, momentum, eps, residual, ceiling), second_reader(parts[-1]), planned(parts[-1])
    result = rewrite.item(
        rewrite.add(batch_norm, *args, like=parts[0], remark=remark, fake=lambda *_: (value, value)), 0
    )
    is_done = rewrite.commit(result, saves_result=bool(ceiling))
    if is_done and reader is not None:
        give_second_result(result, reader, value)
    return is_done


def _ceiling(node: Node | None) -> float:
    """Where a ReLU or a ReLU6 is cut off; 0 for any other op."""
    if node is None:
        return 0.0
    is_relu6 = info(node).op.name == "hardtanh" and arguments(node, input=None, min_val=-1, max_val=1)[1:] == [0, 6]
    return {"relu": math.inf, "relu6": 6.0}.get("relu6" if is_relu6 else info(node).op.name, 0.0)


def _residual(norm: Node) -> Node | None:
    """What is added to the norm's result, if that is all that reads it."""
    total = sole_user(norm)
    if total is None or info(total).op.name != "add" or total.kwargs or len(total.all_input_nodes) != 2:
        return None
    (other,) = set(total.all_input_nodes) - {norm}
    fits = is_dense_float(other) and shape_of(other) == shape_of(norm) and planned(other).dtype is planned(norm).dtype
    return other if fits and is_channels_last(other) else None
