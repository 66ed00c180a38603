"""A head's three matmuls, a chunk of rows at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from ampfx._dtypes import FP32
from ampfx.kernels.layers.column_sums import column_sums
from ampfx.kernels.layers.linear import Layer
from ampfx.kernels.layers.linear._half import add_product
from ampfx.kernels.layers.linear._padding import first_columns
from ampfx.kernels.runtime._pages import converted, in_huge_pages

_WIDENED_AT_ONCE = 1 << 18  # Weights, which then stay in a CPU's cache.


class Products:
    """A weight and a bias, rounded to half, with the gradients that the chunks so far have given.

    Where the half type is emulated, only a block of classes at a time is in fp32.
    """

    def __init__(
        self,
        hidden: torch.Tensor,
        layer: Layer,
        needs: Sequence[bool],
        *,
        is_emulated: bool,
        is_chunked: bool,
    ) -> None:
        self._is_emulated, self._layer = is_emulated, layer
        self._hidden, self._needs, self._half = layer.widened(hidden), needs, hidden.dtype
        self._dtype = FP32 if self._is_emulated else hidden.dtype
        weight = layer.matrix(hidden.dtype)
        self._weight = weight if self._is_emulated else converted(weight, hidden.dtype)
        self._bias = None if layer.bias is None else layer.widened(self._operand(layer.bias))
        self._hidden_grad = hidden.new_empty(self._hidden.shape if needs[0] else (0, 0))
        dtype = FP32 if is_chunked else layer.weight.dtype
        self._weight_grad = in_huge_pages(weight.new_empty(weight.shape if needs[1] else (0, 0), dtype=dtype))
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
        return first_columns(logits, self._layer.sides[0])

    def add_gradients(self, rows: slice, grad: torch.Tensor) -> None:
        """From the gradient of these rows' logits."""
        x, grad, total = self._operand(self._hidden[rows]), self._layer.widened(grad), None
        for block in self._blocks():
            part = self._operand(grad[:, block])
            if self._needs[0]:
                matrix, out = self._operand(self._weight[block]), None if self._is_emulated else self._hidden_grad[rows]
                total = torch.mm(part, matrix, out=out) if total is None else total.addmm_(part, matrix)
            if self._needs[1]:
                add_product(self._weight_grad[block], part.t(), x, is_first=rows.start == 0)
            if self._needs[2]:
                self._bias_grad[block].add_(column_sums(part) if part.is_cuda else part.sum(0, dtype=FP32))
        if total is not None and self._is_emulated:
            self._hidden_grad[rows] = total

    def gradients(self) -> tuple[torch.Tensor, ...]:
        classes, width = self._layer.sides
        grads = self._hidden_grad[:, :width], self._weight_grad[:classes, :width], self._bias_grad[:classes]
        return tuple(each.contiguous().detach() for each in grads)  # Autograd adds to no view in place.
