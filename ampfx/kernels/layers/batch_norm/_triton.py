"""A channels-last batchnorm on a GPU. Each way, one program sums each channel, and a second writes the result."""

# ruff: noqa: N803
import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from ampfx._dtypes import FP32
from ampfx.kernels.layers import batch_norm
from ampfx.kernels.layers.batch_norm import laid_out
from ampfx.kernels.runtime._autograd import OptionalTensor
from ampfx.kernels.runtime._tiles import first_tile, tiles_of, write_sums
from ampfx.kernels.runtime._triton import launch, read, write

MEAN, VARIANCE, INVERSE, GAIN = map(
    tl.constexpr, (batch_norm.MEAN, batch_norm.VARIANCE, batch_norm.INVERSE, batch_norm.GAIN)
)


@triton.jit(do_not_specialize=["rows"])
def sum_channels(
    x: tl.tensor, sums: tl.tensor, rows: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """The sums of each number's distance from its channel's first, and of its square. A large mean does not cancel."""
    group, start, step, column = first_tile(width, ROWS, COLUMNS)
    pivot, distances = read(x + column, column < width), tl.zeros((ROWS, COLUMNS), tl.float32)
    squares = distances
    while start < rows:
        row = start + tl.arange(0, ROWS)[:, None]
        mask = (row < rows) & (column < width)
        values = tl.where(mask, read(x + row * width + column, mask) - pivot, 0.0)
        distances += values
        squares += values * values
        start += step
    write_sums(sums, distances, 2 * group, column, width)
    write_sums(sums, squares, 2 * group + 1, column, width)


@triton.jit(do_not_specialize=["rows"])
def normalize_channels(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    sums: tl.tensor,
    out: tl.tensor,
    statistics: tl.tensor,
    eps: tl.float32,
    CEILING: tl.constexpr,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    group, start, step, column = first_tile(width, ROWS, COLUMNS)
    exists, count = column < width, rows.to(tl.float32)
    distance = read(sums + column, exists) / count
    variance = read(sums + width + column, exists) / count - distance * distance
    variance = tl.where(variance < 0, 0.0, variance)
    mean, inverse = read(x + column, exists) + distance, 1 / tl.sqrt_rn(variance + eps)
    gain, offset = inverse * read(weight + column, exists), read(bias + column, exists)
    if group == 0:
        tl.store(statistics + MEAN * width + column, mean, mask=exists)
        tl.store(statistics + VARIANCE * width + column, variance * count / (count - 1), mask=exists)
        tl.store(statistics + INVERSE * width + column, inverse, mask=exists)
        tl.store(statistics + GAIN * width + column, gain, mask=exists)
    while start < rows:
        row = start + tl.arange(0, ROWS)[:, None]
        at, mask = row * width + column, (row < rows) & exists
        values = (read(x + at, mask) - mean) * gain + offset
        if residual is not None:
            values += read(residual + at, mask)
        if CEILING > 0:
            values = tl.where(values < 0, 0.0, tl.where(values > CEILING, CEILING, values))
        write(out + at, values, mask)
        start += step


@triton.jit(do_not_specialize=["rows"])
def channel_gradients(
    x: tl.tensor,
    bias: tl.tensor,
    statistics: tl.tensor,
    grad: tl.tensor,
    second_grad: tl.tensor,
    result: tl.tensor,
    sums: tl.tensor,
    out: tl.tensor,
    IS_SUMMING: tl.constexpr,
    CEILING: tl.constexpr,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Sums the bias's and the weight's gradients and writes the residual's, or else reads them and writes that of `x`.

    Without the forward's `result`, it finds from `x` where a plain ReLU cut off.
    """
    group, start, step, column = first_tile(width, ROWS, COLUMNS)
    exists, for_bias = column < width, tl.zeros((ROWS, COLUMNS), tl.float32)
    mean, inverse = (
        read(statistics + MEAN * width + column, exists),
        read(statistics + INVERSE * width + column, exists),
    )
    gain, offset, for_weight = read(statistics + GAIN * width + column, exists), read(bias + column, exists), for_bias
    if not IS_SUMMING:
        count = rows.to(tl.float32)
        level, slope = read(sums + column, exists) / count, read(sums + width + column, exists) * inverse / count
    while start < rows:
        row = start + tl.arange(0, ROWS)[:, None]
        at, mask = row * width + column, (row < rows) & exists
        centred, values = read(x + at, mask) - mean, read(grad + at, mask)
        if second_grad is not None:
            values += read(second_grad + at, mask)
        if CEILING > 0:
            active = centred * gain + offset if result is None else read(result + at, mask)
            values = tl.where((active <= 0) | (active >= CEILING), 0.0, values)
        if IS_SUMMING:
            for_bias += values
            for_weight += values * centred
        else:
            values = (values - level - slope * centred) * gain
        if out is not None:
            write(out + at, values, mask)
        start += step
    if IS_SUMMING:
        write_sums(sums, for_bias, 2 * group, column, width)
        write_sums(sums, for_weight * inverse, 2 * group + 1, column, width)


def _launch_for(x: torch.Tensor) -> tuple[Any, torch.Tensor]:
    tiles = tiles_of(x.numel() // x.shape[1], x.shape[1], True)
    sums = x.new_empty((tiles.groups, 2, x.shape[1]), dtype=FP32)
    return lambda program, *args: launch(program, tiles.programs, x.device, *args, *tiles.sizes), sums


def forward(out: torch.Tensor, second: torch.Tensor, statistics: torch.Tensor, *args: Any) -> None:
    x, weight, bias, residual, eps, ceiling = args
    run, sums = _launch_for(x)
    run(sum_channels, x, sums)
    run(normalize_channels, x, weight, bias, laid_out(residual), sums.sum(0), out, statistics, float(eps), ceiling)


def backward(grad: Any, second_grad: Any, kept: Any, needs: Sequence[bool], *args: Any) -> tuple[OptionalTensor, ...]:
    x, _, bias, residual, _, ceiling = args
    x, grads = laid_out(x), map(laid_out, (second_grad, None) if grad is None else (grad, second_grad))
    (run, sums), operands = _launch_for(x), (x, bias.contiguous(), kept[0].contiguous())
    incoming = *grads, None if residual is None and ceiling == math.inf else laid_out(kept[1])
    # With more than one tensor behind it, the second program reads the residual's gradient in their place.
    passed = torch.empty_like(x) if incoming[1] is not None or incoming[2] is not None else None
    run(channel_gradients, *operands, *incoming, sums, passed, True, ceiling)
    sums, x_grad, gradient = sums.sum(0), torch.empty_like(x), incoming[0] if passed is None else passed
    run(channel_gradients, *operands, gradient, None, None, sums, x_grad, False, ceiling if passed is None else 0.0)
    bias_grad, weight_grad = sums.unbind()
    return x_grad, weight_grad, bias_grad, gradient if needs[3] else None
