"""A head's three matmuls, a chunk of rows at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from ampfx._dtypes import FP32
from ampfx._hardware import multiplies_into_fp32
from ampfx.kernels.runtime._autograd import OptionalTensor
from ampfx.kernels.runtime._pages import converted, in_huge_pages

_WIDENED_AT_ONCE = 1 << 18  # Weights, which then stay in a CPU's cache.
_ROUNDED_AT_ONCE = 1 << 19  # Likewise in half.


class Products:
    """A weight and a bias, rounded to half, with the gradients that the chunks so far have given.

    Where the half type is emulated, only a block of classes at a time is in fp32.
    """

    def __init__(
        self,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: OptionalTensor,
        needs: Sequence[bool],
        *,
        is_emulated: bool,
        is_chunked: bool,
    ) -> None:
        self._is_emulated = is_emulated
        self._hidden, self._needs, self._half = hidden, needs, hidden.dtype
        self._dtype = FP32 if self._is_emulated else hidden.dtype
        self._weight = weight if self._is_emulated else converted(weight, hidden.dtype)
        self._bias = None if bias is None else self._operand(bias)
        self._hidden_grad = hidden.new_empty(hidden.shape if needs[0] else 0)
        dtype = FP32 if is_chunked else weight.dtype
        self._weight_grad = in_huge_pages(weight.new_empty(weight.shape if needs[1] else 0, dtype=dtype))
        self._bias_grad = weight.new_zeros(len(weight) if needs[2] else 0, dtype=FP32)

    def _operand(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self._half).to(self._dtype)

    def _blocks(self) -> Iterator[slice]:
        classes, width = self._weight.shape
        size = max(256, _WIDENED_AT_ONCE // max(width, 1)) if self._is_emulated else classes
        return (slice(start, start + size) for start in range(0, classes, size))

    def logits(self, rows: slice) -> torch.Tensor:
        x = self._operand(self._hidden[rows])
        logits = in_huge_pages(x.new_empty(len(x), len(self._weight), dtype=self._half))
        for block in self._blocks():
            matrix, out = self._operand(self._weight[block]).t(), None if self._is_emulated else logits
            part = (
                torch.mm(x, matrix, out=out)
                if self._bias is None
                else torch.addmm(self._bias[block], x, matrix, out=out)
            )
            if out is None:
                logits[:, block] = part
        return logits

    def add_gradients(self, rows: slice, grad: torch.Tensor) -> None:
        """From the gradient of these rows' logits."""
        x, total = self._operand(self._hidden[rows]), None
        for block in self._blocks():
            part = self._operand(grad[:, block])
            if self._needs[0]:
                matrix = self._operand(self._weight[block])
                total = part @ matrix if total is None else total.addmm_(part, matrix)
            if self._needs[1]:
                _add_product(self._weight_grad[block], part.t(), x, is_first=rows.start == 0)
            if self._needs[2]:
                self._bias_grad[block].add_(part.sum(0, dtype=FP32))
        if total is not None:
            self._hidden_grad[rows] = total

    def gradients(self) -> tuple[torch.Tensor, ...]:
        return self._hidden_grad, self._weight_grad, self._bias_grad


def _add_product(total: torch.Tensor, one: torch.Tensor, other: torch.Tensor, *, is_first: bool) -> None:
    """The first product overwrites what `total` held."""
    if one.dtype is total.dtype:
        total.addmm_(one, other, beta=int(not is_first))
    elif multiplies_into_fp32(one):
        torch.addmm(total, one, other, out_dtype=FP32, beta=int(not is_first), out=total)
    else:  # The matmul gives half, which is widened a block of classes at a time.
        size = max(256, _ROUNDED_AT_ONCE // max(other.shape[1], 1))
        for part, rows in zip(total.split(size), one.split(size), strict=True):
            (part.copy_ if is_first else part.add_)(rows @ other)
