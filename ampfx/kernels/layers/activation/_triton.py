"""Activations on a GPU."""

# ruff: noqa: N803
import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from ampfx.kernels.layers import activation
from ampfx.kernels.layers.activation import as_rows
from ampfx.kernels.runtime._autograd import OptionalTensor
from ampfx.kernels.runtime._fused_op import dense
from ampfx.kernels.runtime._tiles import PartialSums, first_tile, tiles_of, write_sums
from ampfx.kernels.runtime._triton import launch, read, write

GELU, SILU, RELU = map(tl.constexpr, (activation.GELU, activation.SILU, activation.RELU))
LINEAR, CUBIC = tl.constexpr(2 * math.sqrt(2 / math.pi)), tl.constexpr(2 * math.sqrt(2 / math.pi) * 0.044715)
DENSITY = tl.constexpr(1 / math.sqrt(2 * math.pi))


@triton.jit
def _activate(x: tl.tensor, NAME: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The activation and its derivative."""
    if NAME == RELU:
        result, slope = tl.where(x < 0, 0.0, x), tl.where(x <= 0, 0.0, 1.0)
    elif NAME == GELU:
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        result, slope = x * share, share + x * tl.exp(-0.5 * x * x) * DENSITY
    else:
        small = tl.exp(-tl.abs(x if NAME == SILU else x * (LINEAR + CUBIC * x * x)))
        large = 1 / (1 + small)
        share, slope = tl.where(x < 0, small * large, large), small * large * large * x
        if NAME != SILU:
            slope = slope * LINEAR + slope * x * x * (3 * CUBIC)
        result, slope = x * share, share + slope
    return result, slope


@triton.jit(do_not_specialize=["rows"])
def activate(
    x: tl.tensor,
    x_stride: tl.tensor,
    other: tl.tensor,
    other_stride: tl.tensor,
    grad: tl.tensor,
    grad_stride: tl.tensor,
    shift: tl.tensor,
    out: tl.tensor,
    other_grad: tl.tensor,
    shift_sums: tl.tensor,
    NAME: tl.constexpr,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Forward if there is no `grad`."""
    group, start, step, column = first_tile(width, ROWS, COLUMNS)
    for_shift = tl.zeros((ROWS, COLUMNS), tl.float32)
    while start < rows:
        row = start + tl.arange(0, ROWS)[:, None]
        at, mask = row * width + column, (row < rows) & (column < width)
        values = read(x + row * x_stride + column, mask)
        if shift is not None:
            values += read(shift + column, column < width)
        values, slope = _activate(values, NAME)
        if grad is not None:
            incoming = read(grad + row * grad_stride + column, mask)
            if other_grad is not None:
                write(other_grad + at, incoming * values, mask)
            values = incoming * slope
        if other is not None:
            values *= read(other + row * other_stride + column, mask)
        for_shift += values
        write(out + at, values, mask)
        start += step
    write_sums(shift_sums, for_shift, group, column, width)


def _run(out: torch.Tensor, other_grad: Any, grad: Any, has_sums: bool, *args: Any) -> OptionalTensor:
    x, shift, other, name = args
    width = x.shape[-1]
    tiles = tiles_of(x.numel() // width, width, has_sums)
    sums = PartialSums([has_sums], tiles.groups, width, x)
    operands = *as_rows(x), *as_rows(other), *as_rows(grad), dense(shift) if isinstance(shift, torch.Tensor) else None
    launch(activate, tiles.programs, x.device, *operands, out, other_grad, *sums.parts, name, *tiles.sizes)
    return sums.totals()[0]


def forward(out: torch.Tensor, statistics: None, *args: Any) -> None:
    _run(out, None, None, False, *args)


def backward(grad: torch.Tensor, kept: Any, needs: Sequence[bool], *args: Any) -> tuple[OptionalTensor, ...]:
    x_grad, other_grad = grad.new_empty(grad.shape), grad.new_empty(grad.shape) if needs[2] else None
    return x_grad, _run(x_grad, other_grad, grad, needs[1], *args), other_grad
