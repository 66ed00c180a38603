"""In fp16, scales a product of activations before it can overflow.

    scores = q @ k          ->      scores = (q * 0.125) @ k
    scores = scores * 0.125

A factor that is too small to move (the operand would underflow) or that is not a constant keeps the matmul in fp32.
"""

from __future__ import annotations

import torch
from torch.fx import GraphModule, Node

from ampfx import _torch
from ampfx._dtypes import FP16
from ampfx.ops._catalog import Kind
from ampfx.ops._rules import Origin
from ampfx.passes._notes import add_call, is_view, note, planned, tensor_inputs
from ampfx.passes._origins import origin_of

_PRODUCTS = ("matmul", "mm", "bmm", "einsum", "tensordot", "inner")
_SMALLEST_FACTOR = 2**-6


def protect_scores(graph: GraphModule) -> None:
    for node in list(graph.graph.nodes):
        own = note(node)
        if own.op.name not in _PRODUCTS or own.policy.half is not FP16 or own.policy.fp32_reason or own.pinned:
            continue
        operands = tensor_inputs(node)
        if origin_of(node) is not Origin.MODEL or any(_is_weight(operand) for operand in operands):
            continue
        found = _scaling_of(node)
        if found is None:
            continue
        scaling, scaled, amount = found
        if isinstance(amount, (int, float)) and amount:
            factor = amount if note(scaling).op.name == "mul" else 1 / amount
            if abs(factor) >= 1:
                continue
            if abs(factor) >= _SMALLEST_FACTOR and not note(scaling).op.in_place and _scale_operand(node, factor):
                scaling.replace_all_uses_with(scaled)
                graph.graph.erase_node(scaling)
                continue
        own.pinned = "its result can overflow fp16 before it is scaled down"


def _is_weight(node: Node) -> bool:
    while is_view(node):
        node = tensor_inputs(node)[0]
    return isinstance(note(node).value, torch.nn.Parameter)


def _scaling_of(product: Node) -> tuple[Node, Node, object] | None:
    """If all that reads `product` is a scaling by one number: that node, its operand, and the number."""
    last = product
    while len(last.users) == 1:
        (user,) = last.users
        own = note(user)
        if own.op.name in ("mul", "div") and len(user.args) == 2 and not user.kwargs:
            first = user.args[0] is last
            amount = planned(user.args[1] if first else user.args[0])
            one_number = not isinstance(amount, torch.Tensor) or all(_torch.size_hint(n) == 1 for n in amount.shape)
            is_divisor = own.op.name == "div" and (not first or own.function.__name__.startswith("__r"))
            return (user, last, amount) if one_number and not is_divisor else None
        if not (is_view(user) or own.op.kind is Kind.CAST) or user.args[0] is not last:
            return None
        last = user
    return None


def _scale_operand(product: Node, factor: float) -> bool:
    position = next((at for at, argument in enumerate(product.args) if isinstance(argument, Node)), None)
    if position is None:
        return False
    operand = product.args[position]
    assert isinstance(operand, Node)
    with product.graph.inserting_before(product):
        scaled = add_call(product, torch.mul, (operand, factor), {}, note(operand).value)
    note(scaled).remark = "moved ahead of the matmul, whose result could overflow fp16 before it was scaled"
    product.update_arg(position, scaled)
    return True
