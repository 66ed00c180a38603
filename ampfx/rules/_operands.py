"""Finds a call's operands and their roles, alike for tensors and for graph nodes."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ampfx.rules._catalog import Kind, Op

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
_Operand = TypeVar("_Operand")


class Role(enum.Enum):
    """What an op does with one of its arguments."""

    VALUE = "value"
    MASK = "mask"  # added to attention scores: "very negative" must stay finite
    AFFINE = "affine"  # a batchnorm's weight or bias
    KEPT = "kept"  # written to, or read only for its shape or dtype: never cast


_MASKS: dict[str, set[int | str]] = {
    "baddbmm": {0, "input"},
    "scaled_dot_product_attention": {3, "attn_mask"},
    "multi_head_attention_forward": {14, 16, "key_padding_mask", "attn_mask"},
}


def destination(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """What an in-place call writes to, or None."""
    if op.writes_first(args, kwargs):
        return args[0] if args else kwargs.get("input", kwargs.get("tensor"))
    return kwargs.get("out") if kwargs else None


def role_of(op: Op, function: Any, where: int | str, writes_first: bool) -> Role:
    """The role of the argument at a position or with a name."""
    first = where in (0, "input")
    if where == "out" or (first and writes_first) or op.kind in (Kind.CAST, Kind.FACTORY):
        return Role.KEPT
    if op.kind is Kind.BATCHNORM and not first:
        statistics = (1, 2) if getattr(function, "__module__", "") == "torch.nn.functional" else (3, 4)
        return Role.KEPT if where in (*statistics, "running_mean", "running_var") else Role.AFFINE
    return Role.MASK if where in _MASKS.get(op.name, ()) else Role.VALUE


def map_operands(
    op: Op, function: Any, args: Args, kwargs: Kwargs, change: Callable[[Any, Role], Any]
) -> tuple[Args, Kwargs]:
    """The call's arguments, with `change` applied to each one and to the items of lists."""
    writes_first = op.writes_first(args, kwargs)
    return (
        tuple([_visit(value, role_of(op, function, at, writes_first), change) for at, value in enumerate(args)]),
        {name: _visit(value, role_of(op, function, name, writes_first), change) for name, value in kwargs.items()},
    )


# A closure that called itself would be a cycle, which keeps the casts and their autograd graph until a collection.
def _visit(value: Any, role: Role, change: Callable[[Any, Role], Any]) -> Any:
    if isinstance(value, (list, tuple)) and not isinstance(value, torch.Size):
        items = [_visit(item, role, change) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return items if isinstance(value, list) else tuple(items)
        return value
    return change(value, role)


def operands_read(op: Op, operands: list[_Operand]) -> list[_Operand]:
    """Of a call's tensors, those whose numbers it reads. It takes only a shape or a dtype from the others."""
    if op.kind is Kind.FACTORY or op.takes_shape:
        return []
    return operands[:1] if op.kind is Kind.CAST or op.name.endswith("_as") else operands


def tensors_in(args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
    """The tensors among a call's arguments and in its lists."""
    found = []
    for value in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(tuple(value), {})
    return found
