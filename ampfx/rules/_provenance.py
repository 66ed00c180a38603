"""The one rule for where a value comes from. The passes apply it to nodes, and the scope to tensors.

angles = positions @ frequencies        # no parameter feeds it, so it stays fp32
hidden = linear(x, weight)              # a parameter does, so it is half
router = hidden.float() @ gate.float()  # its author widened both operands, so it stays fp32
hidden = hidden + bias                  # at O2 a weight is cast, and does not widen the activation
mel = filters @ spectrum                # a constant filter would round an fp32 signal for little gain
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ampfx._dtypes import CASTABLE, FP32, HALF
from ampfx._torch.tensors import is_at_most
from ampfx.rules import _lists
from ampfx.rules._catalog import Kind, Op
from ampfx.rules._marks import Feed
from ampfx.rules._operands import Args, Kwargs

_TINY = 4
_LARGEST_FILTER = 2**18 - 1  # Elements. Mel banks are smaller; frozen layers and queues of features are not.


class Origin(enum.Enum):
    """Where a call's operands come from."""

    MODEL = "model"  # a parameter feeds at least one
    DATA = "data"  # inputs, buffers and constants alone
    BY_HAND = "by hand"  # the author cast every factor of a matmul to fp32
    FILTER = "filter"  # a small constant multiplies a value that a parameter feeds
    GEOMETRY = "geometry"  # a factor is a matrix of at most 4 by 4, and no parameter
    DATA_BIAS = "data bias"  # a product of activations is added to fp32 data, such as a position bias
    WEIGHTS = "weights"  # its only fp32 operands are weights, which O2 takes into half


class Operand(NamedTuple):
    """A value that a call reads, with what is known of its past."""

    value: Any
    feed: Feed
    is_widened: bool
    """Its author cast it to fp32, and has at most rearranged or rescaled it since."""
    is_parameter: bool
    """Or it is a view of one."""
    is_narrowable: bool
    """It is fp32 only because parameters are: they have at most been rearranged, added up or scaled."""
    is_constant: bool
    """It is a parameter that is marked as wide, or a view of one."""


def feed_of_result(op: Op, feeds: Sequence[Feed]) -> Feed:
    most = max(feeds, default=Feed.DATA)
    is_applied = most is Feed.WEIGHTS and Feed.DATA in feeds and op.name in _lists.LAYERS
    return Feed.ACTIVATIONS if is_applied else most


def origin_of(op: Op, operands: Sequence[Operand]) -> Origin:
    """For a matmul, or for a cast or a factory call that asks for half."""
    if op.kind is Kind.ALLOW:
        factors = _factors(op, operands)
        matrices = [each for each in factors if each.value.ndim > 1] or factors
        if matrices and all(each.is_widened for each in matrices):
            return Origin.BY_HAND
        if any(operand.feed for operand in operands):
            return _origin_of_product(op, operands[0], factors)
    return Origin.MODEL if any(operand.feed for operand in operands) else Origin.DATA


def narrows_weights(op: Op, operands: Sequence[Operand]) -> bool:
    """Whether a call looks up rows of a weight, or applies weights to a half activation.

    Arithmetic on weights alone, as in an average or a penalty, keeps all their bits.
    """
    if op.kind is not Kind.PROMOTE and op.name != "embedding":
        return False
    floats = [each for each in operands if getattr(each.value, "dtype", None) in CASTABLE]
    wide = [each for each in floats if each.value.dtype is FP32]
    if not (wide and all(each.is_narrowable and not each.is_widened for each in wide)):
        return False
    return op.name == "embedding" or any(each.value.dtype in HALF and each.feed is Feed.ACTIVATIONS for each in floats)


def is_constant_filter(op: Op, factors: Sequence[Operand]) -> bool:
    """Whether this is a convolution with a constant that mixes few channels or none: a blur, a window or a basis."""
    is_constant = "conv" in op.name and len(factors) > 1 and not factors[1].feed
    return is_constant and is_at_most(factors[1].value.shape[1], _TINY)


def _origin_of_product(op: Op, first: Operand, factors: list[Operand]) -> Origin:
    """Half gains little on some products, and they tend to carry pixels, indices or a wide range."""
    fed, constants = [each for each in factors if each.feed], [each.value for each in factors if not each.feed]
    has_bits_to_lose = all(each.value.dtype is FP32 for each in fed)
    if is_constant_filter(op, factors):
        return Origin.FILTER if has_bits_to_lose else Origin.MODEL
    if op.name not in _lists.MATRIX_PRODUCTS or any(each.value.is_nested for each in factors):
        return Origin.MODEL
    if any(each.is_constant and is_filter(each.value) for each in fed):
        return Origin.FILTER if all(each.value.dtype is FP32 for each in factors) else Origin.MODEL
    if any(each.is_parameter for each in fed):
        # A small batch on the left of a weight is a layer. Learned points on the left of a constant are none.
        are_points = op.name in ("matmul", "mm") and not factors[-1].feed and _is_tiny(factors[-1].value)
        return Origin.GEOMETRY if are_points else Origin.MODEL
    if op.name == "baddbmm" and not first.feed and first.value.dtype is FP32 and first.value.ndim:
        return Origin.DATA_BIAS
    is_layer = op.name == "linear" and factors[-1].feed is Feed.WEIGHTS
    if not is_layer and (constants or has_bits_to_lose) and any(_is_tiny(each.value) for each in factors):
        return Origin.GEOMETRY
    if constants and all(each.feed is Feed.ACTIVATIONS for each in fed):
        for constant in (each for each in constants if each.ndim <= 2):
            if constant.ndim < 2 or any(is_at_most(size, _TINY) for size in constant.shape):
                return Origin.FILTER
            if has_bits_to_lose and is_filter(constant):
                return Origin.FILTER
    return Origin.MODEL


def is_filter(matrix: torch.Tensor) -> bool:
    """Whether a factor is small enough to be a bank of filters, which costs little in fp32."""
    return matrix.ndim <= 2 and is_at_most(matrix.numel(), _LARGEST_FILTER)


def _is_tiny(matrix: torch.Tensor) -> bool:
    # Asking about a size that varies costs a guard, which a fixed size may make needless.
    sizes = sorted(matrix.shape[-2:], key=lambda size: not isinstance(size, int))
    return matrix.ndim > 1 and all(is_at_most(size, _TINY) for size in sizes)


def result_is_widened(op: Op, args: Args, kwargs: Kwargs, operands: Sequence[Operand]) -> bool:
    """Whether a call's result is in fp32 at its author's wish."""
    if op.name == "float":
        return True
    if op.kind is Kind.CAST and any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values())):
        return any(value is FP32 for value in (*args, *kwargs.values()))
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
    if op.name in _lists.ADDS_A_PRODUCT:
        return floats[1:]
    return floats[:2] if op.name == "linear" else floats
