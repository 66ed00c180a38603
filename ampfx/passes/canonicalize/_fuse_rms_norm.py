"""Replaces an RMS norm that is written out by hand with torch's one op.

    h = x.float()
    h = h * rsqrt(h.pow(2).mean(-1, keepdim=True) + eps)      ->      y = rms_norm(x, (width,), weight, eps)
    y = weight * h.to(x.dtype)

A layer norm by hand is this on a centred `x`, and its subtraction and bias stay as they are.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node

from ampfx._dtypes import HALF
from ampfx.kernels.layers.norm import rms_norm
from ampfx.passes._node_info import info, planned
from ampfx.passes._patterns import (
    arguments,
    both_ways,
    changes_dtype_only,
    is_contiguous,
    is_dense_float,
    is_number,
    name_of,
    operands,
    sole_user,
)
from ampfx.passes._rewrite import begin_rewrite

_NAME = "fuse_rms_norm"


def fuse_rms_norm(graph: GraphModule) -> None:
    for mean in [node for node in graph.graph.nodes if name_of(node) == "mean"]:
        found = _normalised(mean)
        if found is None:
            continue
        x, eps, parts = found
        weight, with_weight = _weighted(parts, planned(x).shape[-1])
        if weight is None or not _fuse(x, weight, eps, with_weight):
            _fuse(x, None, eps, parts)


def _fuse(x: Node, weight: Node | None, eps: float, parts: list[Node]) -> bool:
    last = parts[-1]
    # A norm of data alone stays in fp32 as it is. Only a contiguous result has the same strides on every device.
    rewrite = begin_rewrite(_NAME, parts) if is_contiguous(last) and info(last).depends_on_parameter else None
    if rewrite is None:
        return False
    result = rewrite.add(F.rms_norm, x, (planned(x).shape[-1],), weight, eps, remark="it was written out by hand")
    if info(result).policy.eager:
        result.target = rms_norm
    if planned(last).dtype in HALF:  # The model's own cast stays, in case the norm runs in fp32.
        result = rewrite.add(torch.Tensor.to, result, planned(last).dtype)
        info(result).added = False
    return rewrite.commit(result, saves_result=False)


def _normalised(mean: Node) -> tuple[Node, float, list[Node]] | None:
    """`x`, the epsilon, and the nodes up to the normalised `x`, which is the last."""
    square, dims, keeps_dim = arguments(mean, input=None, dim=None, keepdim=False)
    squared, shifted = _base(square), sole_user(mean)
    eps = next((other for one, other in both_ways(shifted, "add") if one is mean and is_number(other)), None)
    if squared is None or shifted is None or eps is None or not keeps_dim or not is_dense_float(squared):
        return None
    shape = planned(squared).shape
    dims = list(dims) if isinstance(dims, (tuple, list)) else [dims]
    if not shape or not isinstance(shape[-1], int) or dims not in ([-1], [len(shape) - 1]):
        return None

    parts, power = [square, mean, shifted], 1.0
    while (user := sole_user(parts[-1])) is not None and (step := _power(user, parts[-1])) is not None:
        parts, power = [*parts, user], power * step
    if user is None:
        return None
    if abs(power) != 0.5:
        return None
    sides = both_ways(user, "mul") if power < 0 else [operands(user, "div")]
    other = next((pair[0] for pair in sides if pair is not None and pair[1] is parts[-1]), None)
    if not isinstance(other, Node):
        return None
    (x, casts), (scaled, more_casts) = _uncast(squared), _uncast(other)
    return (x, eps, [*casts, *more_casts, *parts, user]) if x is scaled else None


def _base(square: Any) -> Node | None:
    product, raised = operands(square, "mul"), operands(square, "pow")
    if name_of(square) == "square" or (product and product[0] is product[1]) or (raised and raised[1] == 2):
        return square.args[0]  # type: ignore[no-any-return]
    return None


def _power(node: Node, base: Node) -> float | None:
    """The power to which a node raises `base`, if that is all that it does."""
    raised = operands(node, "pow")
    if raised and raised[0] is base and is_number(raised[1]):
        return float(raised[1])
    if operands(node, "div") == (1, base):
        return -1
    return {"sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1}.get(name_of(node))


def _uncast(node: Node) -> tuple[Node, list[Node]]:
    """What an author's widening reads. One that others read too stays, and is the input."""
    if changes_dtype_only(node) and planned(node).dtype not in HALF and len(node.users) <= 2:
        return node.all_input_nodes[0], [node]
    return node, []


def _weighted(parts: list[Node], width: int) -> tuple[Node | None, list[Node]]:
    """The weight that multiplies the normalised value, and the parts with that product."""
    user, more = sole_user(parts[-1]), list(parts)
    while user is not None and changes_dtype_only(user) and user.args[0] is more[-1]:
        more, user = [*more, user], sole_user(user)
    for value, weight in both_ways(user, "mul"):
        if user is not None and value is more[-1] and is_dense_float(weight):
            shape = planned(weight).shape
            if len(shape) == 1 and isinstance(shape[0], int) and shape[0] == width:
                return weight, [*more, user]
    return None, parts
