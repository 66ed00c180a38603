"""A linear layer's three products in FP8: torch's scaled matmul, or the same roundings in fp32.

The scaling and the casts are plain torch ops, which a compiler fuses with the kernel that makes the tensor.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ampfx._dtypes import BF16, FP32
from ampfx._hardware import widest_dtype
from ampfx._torch.ops import scaled_mm
from ampfx.kernels.layers.linear._half import Kept, Term

RECIPES = ("tensorwise", "rowwise")
ALIGNMENT = 16
"""The scaled matmul takes only multiples of it as the length of a sum and as the width of its result."""
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
_SMALLEST_PEAK = 1e-12  # The product of two scales must still be a normal fp32 number.
_EXPONENT_BITS = 0x7F800000


class Recipe(NamedTuple):
    """How a layer's factors are scaled and rounded."""

    is_rowwise: bool
    is_emulated: bool

    @property
    def gradient_format(self) -> torch.dtype:
        """One scale for a whole gradient needs the wider range."""
        return E4M3 if self.is_rowwise else E5M2


class Factor(NamedTuple):
    """A contiguous matrix in FP8, whose rows are the terms of a product's sums."""

    data: torch.Tensor
    """In an emulation it is bf16, which holds every number of both formats."""
    scale: torch.Tensor
    """What the matrix was multiplied by. One number, or a column."""


def to_factor(
    matrix: torch.Tensor, recipe: Recipe, dtype: torch.dtype = E4M3, scale: torch.Tensor | None = None
) -> Factor:
    """`scale` is that of the matrix's transpose, which serves again if it is one number.

    An inf makes the scale zero and itself NaN, so the clamp cannot hide it.
    """
    largest = torch.finfo(dtype).max
    if scale is None or recipe.is_rowwise:
        peak = matrix.abs().amax(1, keepdim=True) if recipe.is_rowwise else matrix.abs().amax()
        # A compiler's fp32 division is not exact, and the scale's last bit decides which way a tie rounds.
        scale = (largest / peak.to(widest_dtype(peak.device)).clamp(min=_SMALLEST_PEAK)).to(FP32)
        scale = _power_of_two_below(scale) if recipe.is_rowwise else scale
    scaled = (matrix.to(FP32) * scale).clamp(-largest, largest)
    return Factor(_stored(_rounded(scaled, dtype), BF16) if recipe.is_emulated else _stored(scaled, dtype), scale)


def _stored(matrix: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    padding = -matrix.shape[1] % ALIGNMENT
    if dtype is not BF16 and (isinstance(padding, torch.SymInt) or padding):
        matrix = F.pad(matrix.to(FP32), (0, padding))
    # A trace would drop `contiguous()` after a pad, whose layout is another when it happens to add nothing.
    return matrix.to(dtype, memory_format=torch.contiguous_format, copy=True)


def _power_of_two_below(values: torch.Tensor) -> torch.Tensor:
    return (values.view(torch.int32) & _EXPONENT_BITS).view(FP32)


def _rounded(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`values.to(dtype)` in arithmetic, since MPS, and Triton on an older GPU, have no such dtype."""
    limits = torch.finfo(dtype)
    step = _power_of_two_below(values).clamp(min=limits.smallest_normal) * limits.eps
    return (values / step).round() * step


def product(
    left: Factor,
    right: Factor,
    recipe: Recipe,
    dtype: torch.dtype,
    bias: torch.Tensor | None = None,
    *,
    fast_accum: bool = False,
) -> torch.Tensor:
    """`F.linear` of the two matrices."""
    # With rowwise scales, some of CUDA's kernels refuse any other dtype, and some write bf16 into it.
    written = BF16 if recipe.is_rowwise else dtype
    own_bias = bias if written is dtype else None
    scales = left.scale.reciprocal(), right.scale.reciprocal().t()
    if recipe.is_emulated:
        result = F.linear(left.data.to(FP32), right.data.to(FP32)) * math.prod(scales)
        result = (result if own_bias is None else result + own_bias).to(written)
    else:
        dense_bias = None if own_bias is None else own_bias.contiguous()  # The kernel ignores its stride.
        result = scaled_mm(left.data, right.data.t(), *scales, dense_bias, out_dtype=written, use_fast_accum=fast_accum)
    return result.to(dtype) if bias is None or bias is own_bias else result.to(dtype) + bias


class Fp8Products(NamedTuple):
    """The way to multiply of a layer in FP8, with the methods of `HalfProducts`. Other terms are in half."""

    dtype: torch.dtype
    recipe: Recipe

    def operand(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.dtype)

    def by_rows(self, matrix: torch.Tensor, *, keeps: bool, is_gradient: bool = False) -> tuple[Factor, Kept]:
        """With one scale, the matrix is quantised once, and the other factor is a transposed copy of those bytes."""
        dtype = self.recipe.gradient_format if is_gradient else E4M3
        factor = to_factor(matrix, self.recipe, dtype)
        if not keeps:
            return factor, (None, factor.scale)
        if self.recipe.is_rowwise:
            return factor, to_factor(matrix.t(), self.recipe, dtype)
        return factor, (_stored(factor.data.t(), factor.data.dtype), factor.scale)

    def by_columns(self, matrix: torch.Tensor, kept: Any) -> Factor:
        return to_factor(matrix.t(), self.recipe, scale=kept[1]) if kept[0] is None else Factor(*kept)

    def output(self, x: Factor, weight: Factor, bias: torch.Tensor | None, others: list[Term]) -> torch.Tensor:
        return _with_terms(product(x, weight, self.recipe, self.dtype, bias, fast_accum=True), others)

    def input_gradient(self, grads_and_weights: list[tuple[Factor, Factor]], others: list[Term]) -> torch.Tensor:
        parts = (product(*pair, self.recipe, self.dtype) for pair in grads_and_weights)
        return _with_terms(functools.reduce(torch.add, parts), others)

    def weight_gradient(self, one: Factor, other: Factor, dtype: torch.dtype) -> torch.Tensor:
        return product(one, other, self.recipe, dtype)


def _with_terms(total: torch.Tensor, terms: list[Term]) -> torch.Tensor:
    return functools.reduce(lambda total, term: torch.addmm(total, *term), terms, total)
