"""A linear layer's three products in half.

CUDA's matmul gives an fp32 result from half factors at no cost, and can add it to a tensor. On a CPU that emulates the
half type, the product is fp32 anyway. Any other CPU rounds it to half first.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ampfx._dtypes import FP32
from ampfx._hardware import multiplies_into_fp32
from ampfx._torch.modes import is_traced_by_compile
from ampfx.kernels.layers.linear._padding import may_write
from ampfx.kernels.runtime._autograd import OptionalTensor
from ampfx.kernels.runtime._pages import converted, in_huge_pages

Term = tuple[torch.Tensor, torch.Tensor]
"""Two matrices to multiply."""
Kept = tuple[OptionalTensor, OptionalTensor]
"""What a factor leaves for the product that reads its matrix the other way: a matrix and a scale, or less."""
_ROUNDED_AT_ONCE = 1 << 19  # Weights, which then stay in a CPU's cache.


def _add_up(lefts: Sequence[torch.Tensor], rights: Sequence[torch.Tensor], bias: OptionalTensor) -> torch.Tensor:
    total = torch.mm(lefts[0], rights[0]) if bias is None else torch.addmm(bias, lefts[0], rights[0])
    for left, right in zip(lefts[1:], rights[1:], strict=True):
        total = total.addmm_(left, right) if may_write(total) else torch.addmm(total, left, right)
    return total


# A compiler would write each product out, and add them in a further pass. `custom_op` costs the host more than this.
torch.library.define("ampfx::sum_of_products", "(Tensor[] lefts, Tensor[] rights, Tensor? bias) -> Tensor")
torch.library.impl("ampfx::sum_of_products", "default", _add_up)
torch.library.register_fake("ampfx::sum_of_products", lambda a, b, bias: a[0].new_empty(a[0].shape[0], b[0].shape[1]))


def sum_of_products(terms: Sequence[Term], bias: OptionalTensor = None) -> torch.Tensor:
    """Each matmul adds to the sum so far, which is free where its work takes longer. So the smallest goes first."""
    lefts, rights = zip(*terms, strict=True)
    is_one_op = len(terms) > 1 and is_traced_by_compile(lefts[0]) and not torch.is_grad_enabled()
    return (torch.ops.ampfx.sum_of_products if is_one_op else _add_up)(lefts, rights, bias)  # type: ignore[no-any-return]


def scaled_product(left: torch.Tensor, right: torch.Tensor, scale: float) -> torch.Tensor:
    if scale == 1:
        return left @ right
    return (
        torch.addmm(left.new_empty(()), left, right, beta=0, alpha=scale) if may_write(left) else left @ right * scale
    )


def add_product(total: torch.Tensor, one: torch.Tensor, other: torch.Tensor, *, is_first: bool) -> None:
    """Add `one @ other` to a tensor of their dtype or of fp32. The first product overwrites what that held."""
    if one.dtype is total.dtype:
        total.addmm_(one, other, beta=int(not is_first))
    elif multiplies_into_fp32(one):
        torch.addmm(total, one, other, out_dtype=FP32, beta=int(not is_first), out=total)
    else:  # The matmul gives half, which a CPU widens a block of rows at a time.
        size = max(256, _ROUNDED_AT_ONCE // max(other.shape[1], 1)) if total.is_cpu else max(len(total), 1)
        for part, rows in zip(total.split(size), one.split(size), strict=True):
            (part.copy_ if is_first else part.add_)(rows @ other)


def product_in(dtype: torch.dtype, one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """`one @ other` as a gradient of this dtype."""
    if dtype is FP32 and multiplies_into_fp32(one):
        return torch.mm(one, other, out_dtype=FP32)
    if one.dtype is FP32 and may_write(one):
        return converted(torch.mm(one, other, out=in_huge_pages(one.new_empty(len(one), other.shape[1]))), dtype)
    return converted(one @ other, dtype)


class HalfProducts(NamedTuple):
    """The way to multiply of a layer in half. `Fp8Products` has the same methods."""

    dtype: torch.dtype
    is_emulated: bool

    def operand(self, tensor: torch.Tensor) -> torch.Tensor:
        """A tensor's half numbers, in the dtype that the matmul takes."""
        rounded = tensor if tensor.dtype is self.dtype else converted(tensor, self.dtype)
        return converted(rounded, FP32) if self.is_emulated else rounded

    def by_rows(self, matrix: torch.Tensor, *, keeps: bool, is_gradient: bool = False) -> tuple[torch.Tensor, Kept]:
        """The factor of a product that sums along each row. With `keeps`, `by_columns` will not need the matrix."""
        factor = self.operand(matrix)
        return factor, (factor if keeps else None, None)

    def by_columns(self, matrix: torch.Tensor, kept: Kept) -> torch.Tensor:
        """An fp32 kernel can take a weight as it is, which saves two passes."""
        return converted(matrix, FP32 if self.is_emulated else self.dtype) if kept[0] is None else kept[0]

    def output(self, x: torch.Tensor, weight: torch.Tensor, bias: OptionalTensor, others: list[Term]) -> torch.Tensor:
        return sum_of_products([*others, (x, weight.t())], bias)

    def input_gradient(self, grads_and_weights: list[Term], others: list[Term]) -> torch.Tensor:
        return sum_of_products([*others, *grads_and_weights])

    def weight_gradient(self, one: torch.Tensor, other: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """`one.t() @ other`."""
        return product_in(dtype, one.t(), other)
