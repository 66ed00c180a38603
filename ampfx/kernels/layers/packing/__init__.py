"""Moves tensors between their padded and their packed form.

A padded tensor has a place for each token of a grid, such as (batch, length). Its packed form has the same dimensions
for the grid (1, rows), so an op's dimension arguments mean the same in both. `Factors` say where the grid lies:

    (batch, length, width)              ((FIRST,), (SECOND,), ())
    (batch * length, width)             ((FIRST, SECOND), ())
    (batch * 8, length, width)          ((FIRST, 8), (SECOND,), ())
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

FIRST, SECOND = ~0, ~1
Factors = tuple[tuple[int, ...], ...]
"""For each dimension that holds an axis of the grid, the axes and the sizes of which it is the product."""


def shape_with(shape: Sequence[Any], factors: Factors, grid: Sequence[Any]) -> list[Any]:
    """A shape, for a grid of other sizes."""
    return [
        math.prod(grid[~each] if each < 0 else each for each in own) if own else size
        for size, own in zip(shape, factors, strict=True)
    ]


def _axes_apart(x: torch.Tensor, factors: Factors, grid: Sequence[Any]) -> tuple[torch.Tensor, list[int]]:
    """A tensor in which each axis is a dimension, and those dimensions. One that is broadcast keeps a size of 1."""
    sizes: list[Any] = []
    dims = [0] * len(grid)
    for size, own in zip((*[1] * (len(factors) - x.ndim), *x.shape), factors, strict=True):
        is_broadcast = type(size) is int and size == 1
        for each in own:
            if each < 0:
                dims[~each] = len(sizes)
            sizes.append(1 if is_broadcast else grid[~each] if each < 0 else each)
        sizes += [] if own else [size]
    return x.reshape(sizes), dims


def by_token(x: torch.Tensor, factors: Factors, grid: Sequence[Any]) -> torch.Tensor:
    """A tensor with the grid's axes first, and at least one dimension behind them."""
    apart, dims = _axes_apart(x, factors, grid)
    return apart.movedim(dims, list(range(len(grid)))).unsqueeze(-1)


def _regridded(
    x: torch.Tensor, factors: Factors, before: Sequence[Any], after: Sequence[Any], take: Callable[..., Any]
) -> torch.Tensor:
    apart, dims = _axes_apart(x, factors, before)
    front = list(range(len(before)))
    rows = take(apart.movedim(dims, front).flatten(0, len(before) - 1))
    return rows.unflatten(0, after).movedim(front, dims).reshape(shape_with(x.shape, factors, after))  # type: ignore[no-any-return]


def packed_grid(rows: torch.Tensor, places: torch.Tensor) -> tuple[Any, ...]:
    return *[1] * (places.ndim - 1), rows.shape[0]


class _Take(torch.autograd.Function):
    """`index_select`, whose backward needs no sums: a row that is taken twice has a gradient at one place alone."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, index: torch.Tensor, back: torch.Tensor | None) -> torch.Tensor:
        ctx.save_for_backward(index, back)
        ctx.shape = x.shape
        return x.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        index, back = ctx.saved_tensors
        if back is None:
            return grad.new_zeros(ctx.shape).index_copy_(0, index, grad), None, None
        return grad.index_select(0, back), None, None


def pack(x: torch.Tensor, factors: Factors, rows: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """`x` may be broadcast along the grid. `rows` are the tokens to keep, and `places` has each token's row."""
    x = x.expand(shape_with([*[1] * (len(factors) - x.ndim), *x.shape], factors, places.shape))
    return _regridded(x, factors, places.shape, packed_grid(rows, places), lambda flat: _Take.apply(flat, rows, None))


def unpack(x: torch.Tensor, factors: Factors, rows: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """A skipped token gets a copy of the first row, from which no op makes a NaN, as one might from zeros."""
    index = places.flatten()
    return _regridded(x, factors, packed_grid(rows, places), places.shape, lambda flat: _Take.apply(flat, index, rows))


def padded_shape(x: torch.Tensor, factors: Factors, rows: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """For an op that reads only the shape, dtype and device of `unpack`'s result."""
    return x.new_empty(()).expand(shape_with(x.shape, factors, places.shape))
