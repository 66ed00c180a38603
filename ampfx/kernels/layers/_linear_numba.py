"""A bf16 linear layer on a CPU."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ampfx.kernels._numba_matrices import sum_rows
from ampfx.kernels._numba_products import Launch, Operand, Product
from ampfx.kernels._pages import in_huge_pages
from ampfx.kernels.layers._linear import Optional

Matrix = tuple[int, int, int, int]
"""Its rows and columns, and their strides, of which one is 1."""


def _as_matrix(x: torch.Tensor) -> tuple[torch.Tensor, Matrix]:
    width = x.shape[-1]
    if x.is_contiguous():
        return x, (x.numel() // width, width, width, 1)
    rows = x.reshape(-1, width)
    strides = rows.stride()
    return (rows, (len(rows), width, strides[0], strides[1])) if 1 in strides else _as_matrix(rows.contiguous())


def _summed_over(axis: int, slot: int, matrix: Matrix) -> Operand:
    lines = 0 if matrix[3] == 1 else 1
    return Operand(slot, matrix[lines], matrix[2 + lines], matrix[1 - lines], axis == lines)


@functools.lru_cache(maxsize=1024)
def _forward(x: Matrix, weight: Matrix, has_bias: bool, threads: int) -> Launch:
    return Launch([Product(_summed_over(1, 0, x), _summed_over(1, 1, weight), 2, 3 if has_bias else None)], threads)


@functools.lru_cache(maxsize=1024)
def _backward(grad: Matrix, x: Matrix | None, weight: Matrix | None, is_transposed: bool, threads: int) -> Launch:
    products = []
    if x is not None:
        slopes, inputs = _summed_over(0, 0, grad), _summed_over(0, 1, x)
        products.append(Product(inputs, slopes, 4) if is_transposed else Product(slopes, inputs, 4))
    if weight is not None:
        products.append(Product(_summed_over(1, 0, grad), _summed_over(0, 2, weight), 3))
    return Launch(products, threads)


def forward(x: torch.Tensor, weight: torch.Tensor, bias: Optional) -> tuple[torch.Tensor]:
    (rows, inputs), (weight, weights) = _as_matrix(x), _as_matrix(weight)
    out = in_huge_pages(x.new_empty((*x.shape[:-1], weights[0])))
    launch = _forward(inputs, weights, bias is not None, torch.get_num_threads())
    launch(rows, weight, out, None if bias is None else bias.contiguous())
    return (out,)


def backward(
    grad: torch.Tensor, kept: Any, needs: Sequence[bool], x: torch.Tensor, weight: torch.Tensor, bias: Optional
) -> tuple[Optional, ...]:
    """The weight's gradient has the weight's layout, or autograd would copy it."""
    (grad, slopes), shape, is_transposed = _as_matrix(grad), weight.shape, weight.stride(0) == 1
    x_grad = weight_grad = bias_grad = rows = inputs = matrix = weights = None
    if needs[0]:
        x_grad, (matrix, weights) = in_huge_pages(grad.new_empty(x.shape)), _as_matrix(weight)
    if needs[1]:
        weight_grad = in_huge_pages(grad.new_empty_strided(shape, (1, shape[0]) if is_transposed else (shape[1], 1)))
        rows, inputs = _as_matrix(x)
    if needs[2]:
        bias_grad = sum_rows(grad.view(slopes[:2]), grad.new_empty(shape[0]))
    _backward(slopes, inputs, weights, is_transposed, torch.get_num_threads())(grad, rows, matrix, x_grad, weight_grad)
    return x_grad, weight_grad, bias_grad
