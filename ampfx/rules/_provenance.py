"""The one rule for where a value comes from. The passes apply it to nodes, and the scope to tensors.

angles = positions @ frequencies        # no parameter feeds it, so it stays fp32
hidden = linear(x, weight)              # a parameter does, so it is half
router = hidden.float() @ gate.float()  # its author widened both operands, so it stays fp32
"""

from __future__ import annotations

import ast
import enum
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ampfx._dtypes import CASTABLE, FP32, HALF
from ampfx._sources import Source, calls_at
from ampfx._torch.tensors import base_of
from ampfx.rules import _lists
from ampfx.rules._catalog import Kind, Op
from ampfx.rules._operands import Args, Kwargs

_NAMES_FP32 = re.compile(r"float(?!16)|fp?32", re.IGNORECASE)
_NAMES_HALF = re.compile(r"\bb?float16$|\btorch\.half$")


class Origin(enum.Enum):
    """Where a call's operands come from."""

    MODEL = "model"  # a parameter feeds at least one
    DATA = "data"  # inputs, buffers and constants alone
    BY_HAND = "by hand"  # the author named the dtype: of a cast, or as fp32 for every factor of a matmul


class Operand(NamedTuple):
    """A value that a call reads, with what is known of its past."""

    value: Any
    depends_on_parameter: bool
    is_widened: bool
    """Its author cast it to fp32, and has at most rearranged or rescaled it since."""


def shows_a_parameter(tensor: torch.Tensor) -> bool:
    """Whether a parameter feeds a tensor whose past is not known, as far as the tensor itself shows."""
    return tensor.dtype in HALF or tensor.requires_grad or isinstance(base_of(tensor), torch.nn.Parameter)


def origin_of(op: Op, operands: Sequence[Operand], source: Callable[[], Source]) -> Origin:
    """For a matmul, or for a cast or a factory call that asks for half."""
    if op.kind is Kind.ALLOW:
        factors = _factors(op, operands)
        if factors and all(factor.is_widened for factor in factors):
            return Origin.BY_HAND
    elif op.name in ("half", "bfloat16") or _names_half(source(), op):
        return Origin.BY_HAND
    return Origin.MODEL if any(operand.depends_on_parameter for operand in operands) else Origin.DATA


def result_is_widened(
    op: Op, args: Args, kwargs: Kwargs, operands: Sequence[Operand], source: Callable[[], Source]
) -> bool:
    """Whether a call's result is in fp32 at its author's wish."""
    if op.name == "float":
        return True
    if op.kind is Kind.CAST and any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values())):
        is_to_fp32 = any(value is FP32 for value in (*args, *kwargs.values()))
        # At run time `w.to(torch.float32)` and `w.to(x.dtype)` are the same call. Where it changes nothing, only the
        # source tells them apart.
        return is_to_fp32 and (args[0].dtype in HALF or _names_fp32(source(), op))
    if op.writes_first(args, kwargs):  # Its destination is still the same tensor.
        return bool(operands) and operands[0].is_widened
    floats = [each for each in operands if not isinstance(each.value, torch.Tensor) or each.value.dtype in CASTABLE]
    passes_on = op.keeps_numbers or op.kind is Kind.CAST or op.name in _lists.RESCALING
    return (
        passes_on and op.name not in ("half", "bfloat16") and bool(floats) and all(each.is_widened for each in floats)
    )


def _factors(op: Op, operands: Sequence[Operand]) -> list[Operand]:
    """Those of a matmul's operands that are multiplied, as against a bias or a mask."""
    floats = [each for each in operands if isinstance(each.value, torch.Tensor) and each.value.is_floating_point()]
    if op.name == "scaled_dot_product_attention":
        return floats[:3]
    return [each for each in floats if each.value.ndim > 1] or floats


@functools.lru_cache(maxsize=4096)
def _dtype_arguments(source: Source, name: str, is_cast: bool) -> tuple[str, ...]:
    """The code of each argument that may be the dtype, in this line's calls of an op."""
    found: list[ast.expr] = []
    for call in calls_at(source, name):
        by_keyword = [keyword.value for keyword in call.keywords if keyword.arg == "dtype"]
        found += by_keyword or (call.args if is_cast else [])
    return tuple(map(ast.unparse, found))


def _names_fp32(source: Source, op: Op) -> bool:
    """Without source, or with several such casts on one line, the answer is the one that keeps fp32."""
    return not source.text or any(map(_NAMES_FP32.search, _dtype_arguments(source, op.name, True)))


def _names_half(source: Source, op: Op) -> bool:
    arguments = _dtype_arguments(source, op.name, op.kind is Kind.CAST)
    return any(map(_NAMES_HALF.search, arguments)) and not any(each.endswith("dtype") for each in arguments)
