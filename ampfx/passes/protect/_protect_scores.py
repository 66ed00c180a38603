"""In fp16, scales a product of activations before it can overflow.

    scores = q @ k          ->      scores = (q * 0.125) @ k
    scores = scores * 0.125

A factor that is too small to move (the operand would underflow) or that is not a constant keeps the matmul in fp32,
and so does one that comes after a mask or a bias.
"""

from __future__ import annotations

import torch
from torch.fx import GraphModule, Node

from ampfx._dtypes import FP16
from ampfx._torch.tensors import size_hint
from ampfx.passes._node_info import add_call, info, is_view, planned, tensor_inputs
from ampfx.passes._origins import origin_of
from ampfx.passes._rewrite import begin_rewrite
from ampfx.passes.protect._pins import before_views
from ampfx.rules import _lists
from ampfx.rules._catalog import Kind
from ampfx.rules._provenance import Origin

_SMALLEST_FACTOR = 2**-6
_REACH = 4
_REASON = "its result can overflow fp16 before it is scaled down"


def protect_scores(graph: GraphModule) -> None:
    for node in list(graph.graph.nodes):
        own = info(node)
        if own.op.name not in _lists.PRODUCTS or own.policy.half is not FP16 or own.policy.fp32_reason or own.pinned:
            continue
        operands = tensor_inputs(node)
        if origin_of(node) is not Origin.MODEL or any(_is_weight(operand) for operand in operands):
            continue
        found = _scaling_of(node)
        if found is None:
            own.pinned = _REASON if _is_scaled_later(node, _REACH) else None
            continue
        parts, amount = found
        if isinstance(amount, (int, float)) and amount:
            factor = amount if info(parts[-1]).op.name == "mul" else 1 / amount
            if abs(factor) >= 1:
                continue
            if abs(factor) >= _SMALLEST_FACTOR and _move_ahead(parts, factor):
                continue
        own.pinned = _REASON


def _is_weight(node: Node) -> bool:
    return isinstance(info(before_views(node)).value, torch.nn.Parameter)


def _scaling_of(product: Node) -> tuple[list[Node], object] | None:
    """If all that reads `product` is a scaling by one number: the nodes up to that one, and the number."""
    parts = [product]
    while len(parts[-1].users) == 1:
        last, (user,) = parts[-1], parts[-1].users
        parts.append(user)
        amount = _amount(user, last)
        if amount is not None:
            return parts, amount
        if not (is_view(user) or info(user).op.kind is Kind.CAST) or user.args[0] is not last:
            return None
    return None


def _amount(node: Node, operand: Node) -> object:
    """The one number by which a node multiplies or divides `operand`, or None."""
    own = info(node)
    if own.op.name not in ("mul", "div") or len(node.args) != 2 or node.kwargs:
        return None
    first = node.args[0] is operand
    amount = planned(node.args[1] if first else node.args[0])
    one_number = not isinstance(amount, torch.Tensor) or all(size_hint(size) == 1 for size in amount.shape)
    is_divisor = own.op.name == "div" and (not first or own.function.__name__.startswith("__r"))
    return amount if one_number and not is_divisor else None


def _is_scaled_later(node: Node, reach: int) -> bool:
    """Whether a scaling down follows within a few masks, sums and views."""
    if not reach:
        return False
    for user in node.users:
        amount, op = _amount(user, node), info(user).op
        if amount is not None:
            if not isinstance(amount, (int, float)) or (abs(amount) < 1) == (op.name == "mul"):
                return True
        elif (is_view(user) or op.kind is Kind.CAST or op.name in _lists.MASKING) and _is_scaled_later(user, reach - 1):
            return True
    return False


def _move_ahead(parts: list[Node], factor: float) -> bool:
    """Take out the scaling, which is the last of the parts, and scale an operand of the product instead."""
    product = parts[0]
    position = next((at for at, argument in enumerate(product.args) if isinstance(argument, Node)), None)
    rewrite = begin_rewrite("protect_scores", parts)
    if position is None or rewrite is None or not rewrite.commit(parts[-2], saves_result=False):
        return False
    operand = product.args[position]
    assert isinstance(operand, Node)
    with product.graph.inserting_before(product):
        scaled = add_call(product, torch.mul, (operand, factor), {}, info(operand).value)
    info(scaled).remark = "moved ahead of the matmul, whose result could overflow fp16 before it was scaled"
    product.update_arg(position, scaled)
    return True
