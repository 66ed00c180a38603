"""Layer norm and RMS norm on a GPU. A program holds whole rows, so it reads each operand once."""

# ruff: noqa: N803
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from ampfx.kernels.layers.dropout._triton import dropped, rate_of
from ampfx.kernels.runtime._autograd import OptionalTensor
from ampfx.kernels.runtime._fused_op import dense
from ampfx.kernels.runtime._tiles import PartialSums, write_sums
from ampfx.kernels.runtime._triton import THREADS, launch, power_of_two, read, write

_SMALLEST_TILE, _FOR_A_THREAD = 2048, 16
_SUMMING_THREADS = 132 * 512  # What an H100 holds at once of threads with 128 registers.


@triton.jit(do_not_specialize=["threshold", "rows"])
def normalize(
    x: tl.tensor,
    shift: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    result: tl.tensor,
    second: tl.tensor,
    total: tl.tensor,
    statistics: tl.tensor,
    seed: tl.tensor,
    threshold: tl.int64,
    factor: tl.float32,
    eps: tl.float32,
    rows: tl.tensor,
    CENTRE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    at, mask = row * WIDTH + column, (row < rows) & (column < WIDTH)
    values = read(x + at, mask)
    if shift is not None:
        values += read(shift + column, column < WIDTH)
    values = dropped(values, at, seed, threshold, factor)
    if residual is not None:
        values += read(residual + at, mask)
    if total is not None:
        values = write(total + at, values, mask)
    if CENTRE:
        mean = tl.sum(values, 1, keep_dims=True) / WIDTH
        tl.store(statistics + 2 * row, mean, mask=row < rows)
        values = tl.where(mask, values - mean, 0.0)
    inverse = 1 / tl.sqrt_rn(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)
    tl.store(statistics + 2 * row + 1, inverse, mask=row < rows)
    values *= inverse
    if weight is not None:
        values *= read(weight + column, column < WIDTH)
    if bias is not None:
        values += read(bias + column, column < WIDTH)
    write(result + at, values, mask)
    if second is not None:
        write(second + at, values, mask)


@triton.jit(do_not_specialize=["threshold", "rows"])
def norm_gradients(
    total: tl.tensor,
    weight: tl.tensor,
    statistics: tl.tensor,
    grad: tl.tensor,
    second_grad: tl.tensor,
    total_grad: tl.tensor,
    x_grad: tl.tensor,
    residual_grad: tl.tensor,
    shift_sums: tl.tensor,
    weight_sums: tl.tensor,
    bias_sums: tl.tensor,
    seed: tl.tensor,
    threshold: tl.int64,
    factor: tl.float32,
    rows: tl.tensor,
    CENTRE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    group, column = tl.program_id(0), tl.arange(0, COLUMNS)[None, :]
    start = group.to(tl.int64) * ROWS
    for_shift = tl.zeros((ROWS, COLUMNS), tl.float32)
    for_weight, for_bias = for_shift, for_shift
    while start < rows:
        row = start + tl.arange(0, ROWS)[:, None]
        at, mask = row * WIDTH + column, (row < rows) & (column < WIDTH)
        inverse, normal = read(statistics + 2 * row + 1, row < rows), read(total + at, mask)
        if CENTRE:
            normal -= read(statistics + 2 * row, row < rows)
        normal *= inverse
        values = tl.zeros((ROWS, COLUMNS), tl.float32) if grad is None else read(grad + at, mask)
        if second_grad is not None:
            values += read(second_grad + at, mask)
        for_weight += values * normal
        for_bias += values
        if weight is not None:
            values *= read(weight + column, column < WIDTH)
        slope = tl.sum(values * normal, 1, keep_dims=True) / WIDTH
        if CENTRE:
            values -= tl.sum(values, 1, keep_dims=True) / WIDTH
        values = (values - normal * slope) * inverse
        if total_grad is not None:
            values += read(total_grad + at, mask)
        if residual_grad is not None:
            write(residual_grad + at, values, mask)
        values = dropped(values, at, seed, threshold, factor)
        for_shift += values
        write(x_grad + at, values, mask)
        start += tl.num_programs(0) * ROWS
    write_sums(shift_sums, for_shift, group, column, WIDTH)
    write_sums(weight_sums, for_weight, group, column, WIDTH)
    write_sums(bias_sums, for_bias, group, column, WIDTH)


@functools.cache
def _tile(shape: tuple[int, ...]) -> tuple[int, int, int, int]:
    """The width of a row, a tile's rows and columns, and a program's threads."""
    width = math.prod(shape)
    columns = power_of_two(width)
    return width, max(1, _SMALLEST_TILE // columns), columns, max(THREADS, columns // _FOR_A_THREAD)


def forward(result: torch.Tensor, second: Any, total: Any, statistics: torch.Tensor, *args: Any) -> None:
    *operands, seed, form = args
    width, height, columns, threads = _tile(form.shape)
    rows, outputs = result.numel() // width, (result, None if form.second_dtype is form.dtype else second, total)
    options = seed, *rate_of(form.p), float(form.eps), rows, form.centre, width, height, columns
    tensors = *map(dense, operands), *outputs, statistics
    launch(normalize, -(-rows // height), result.device, *tensors, *options, threads=threads)


def backward(
    grad: Any, second_grad: Any, total_grad: Any, kept: Any, needs: Sequence[bool], *args: Any
) -> tuple[OptionalTensor, ...]:
    x, _, total, weight, _, seed, form = args
    total = x if total is None else total
    width, height, columns, threads = _tile(form.shape)
    rows, wanted = total.numel() // width, (needs[1], needs[3], needs[4])
    groups = min(-(-rows // height), _SUMMING_THREADS // threads if any(wanted) else rows)
    sums, x_grad = PartialSums(wanted, groups, width, total), total.new_empty(total.shape, dtype=x.dtype)
    differs = needs[2] and (seed is not None or x.dtype is not total.dtype)
    residual_grad = total.new_empty(total.shape) if differs else None
    tensors = *map(dense, (total, weight, kept[0], grad, second_grad, total_grad)), x_grad, residual_grad, *sums.parts
    options = seed, *rate_of(form.p), rows, form.centre, width, height, columns
    launch(norm_gradients, groups, total.device, *tensors, *options, threads=threads)
    shift_grad, *affine = (
        each if each is None or len(form.shape) == 1 else each.view(form.shape) for each in sums.totals()
    )
    return x_grad, shift_grad, residual_grad if differs else x_grad if needs[2] else None, *affine
