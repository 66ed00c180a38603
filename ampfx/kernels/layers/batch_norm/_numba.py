"""Channels-last batchnorm on a CPU. Each way it takes one pass for the channels' sums, and one to write the result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ampfx._dtypes import FP32
from ampfx.kernels.layers.batch_norm import GAIN, INVERSE, MEAN, VARIANCE, laid_out
from ampfx.kernels.runtime._autograd import OptionalTensor
from ampfx.kernels.runtime._numba_jobs import AS_FP32, BLOCKS, compiled, extras, f32s, inlined, real, run, take_block
from ampfx.kernels.runtime._pages import in_huge_pages
from ampfx.kernels.runtime._simd import SIMD_WIDTH, element, if_below, load, splat, store

_BLOCK = 1 << 14
_MOST_BLOCKS = 256
_RUN = 16  # Rows that are added up in registers.


@inlined
def _passed(grad: Any, result: Any, ceiling: Any) -> Any:
    return if_below(0, result, if_below(result, ceiling, grad, 0), 0)


@compiled
def _sums(job: Any) -> None:
    """Each block's sums of `d` and `d * d`, or with a gradient of `g` and `g * d`, where `d = x - centre`."""
    x, grad, result, ceiling, kind, rows, width, height, centre, centre_kind, partial_sums = extras(job, 0, 11)
    while True:
        block = take_block(job)
        if block >= job[BLOCKS]:
            return
        plain, weighted = (
            element(partial_sums, AS_FP32, 2 * block * width),
            element(partial_sums, AS_FP32, (2 * block + 1) * width),
        )
        end = min((block + 1) * height, rows)
        for first in range(block * height, end, _RUN):
            for at in range(0, width, SIMD_WIDTH):
                middle, sums, products = load(centre, centre_kind, at, width, 0), splat(0), splat(0)
                for row in range(first, min(first + _RUN, end)):
                    here, limit = row * width + at, (row + 1) * width
                    d = load(x, kind, here, limit, 0) - middle
                    g = load(grad, kind, here, limit, 0) if grad else d
                    if result:
                        g = _passed(g, load(result, kind, here, limit, 0), real(ceiling))
                    sums += g
                    products += g * d
                store(plain, AS_FP32, at, width, load(plain, AS_FP32, at, width, 0) + sums)
                store(weighted, AS_FP32, at, width, load(weighted, AS_FP32, at, width, 0) + products)


@compiled
def _statistics(job: Any) -> None:
    """Fills the table from the sums around the first pixel."""
    x, kind, rows, width, blocks, partial_sums, table, weight, eps = extras(job, 0, 9)
    for channel in range(width):
        offset, square = 0.0, 0.0
        for block in range(blocks):
            offset += f32s(partial_sums)[2 * block * width + channel] / rows
            square += f32s(partial_sums)[(2 * block + 1) * width + channel] / rows
        store(
            element(table, AS_FP32, MEAN * width),
            AS_FP32,
            channel,
            channel + 1,
            load(x, kind, channel, channel + 1, 0) + offset,
        )
        variance = 0.0 if square < offset * offset else square - offset * offset
        inverse = 1 / np.sqrt(variance + real(eps))
        f32s(table)[INVERSE * width + channel], f32s(table)[GAIN * width + channel] = (
            inverse,
            inverse * f32s(weight)[channel],
        )
        f32s(table)[VARIANCE * width + channel] = variance * rows / (rows - 1)


@compiled
def _write(job: Any) -> None:
    """Forward: `gain * d + shift + residual`. Backward: `gain * (g - slope * d - shift)`, and the residual's `g`."""
    x, grad, result, ceiling, kind, rows, width, height, mean, gain, slope, shift, residual, out = extras(job, 0, 14)
    while True:
        block = take_block(job)
        if block >= job[BLOCKS]:
            return
        for row in range(block * height, min((block + 1) * height, rows)):
            for at in range(0, width, SIMD_WIDTH):
                here, limit = row * width + at, (row + 1) * width
                d = load(x, kind, here, limit, 0) - load(mean, AS_FP32, at, width, 0)
                factor, offset = load(gain, AS_FP32, at, width, 0), load(shift, AS_FP32, at, width, 0)
                if grad:
                    g = load(grad, kind, here, limit, 0)
                    if result:
                        g = _passed(g, load(result, kind, here, limit, 0), real(ceiling))
                    if residual:
                        store(residual, kind, here, limit, g)
                    value = factor * (g - load(slope, AS_FP32, at, width, 0) * d - offset)
                else:
                    value = factor * d + offset
                    if residual:
                        value += load(residual, kind, here, limit, 0)
                    if ceiling:
                        value = if_below(value, 0, 0, if_below(real(ceiling), value, real(ceiling), value))
                store(out, kind, here, limit, value)


def _sizes(x: torch.Tensor) -> tuple[int, int, int, int]:
    """Blocks, rows, the width of a row, and the rows in a block."""
    width = x.shape[1]
    rows = x.numel() // width
    height = max(_BLOCK // width, -(-rows // _MOST_BLOCKS), _RUN)
    return -(-rows // height), rows, width, height


def forward(
    out: torch.Tensor,
    second: torch.Tensor,
    table: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    residual: OptionalTensor,
    eps: float,
    ceiling: float,
) -> None:
    blocks, rows, width, height = _sizes(x)
    partial_sums = x.new_zeros((blocks, 2, width), dtype=FP32)
    source = x, None, None, float(ceiling), x.dtype, rows, width, height
    run(_sums, blocks, *source, x, x.dtype, partial_sums)
    run(_statistics, 1, x, x.dtype, rows, width, blocks, partial_sums, table, weight, float(eps))
    run(_write, blocks, *source, table[MEAN], table[GAIN], None, bias, laid_out(residual), out)


def backward(
    grad: Any, second_grad: Any, kept: Sequence[Any], needs: Sequence[bool], x: torch.Tensor, *others: Any
) -> tuple[OptionalTensor, ...]:
    (mean, _, inverse, gain), result = kept[0].contiguous(), laid_out(kept[1])
    grad = second_grad if grad is None else grad if second_grad is None else grad + second_grad
    x, grad, ceiling = laid_out(x), laid_out(grad), float(others[-1])
    blocks, rows, width, height = _sizes(x)
    partial_sums, source = (
        x.new_zeros((blocks, 2, width), dtype=FP32),
        (x, grad, result, ceiling, x.dtype, rows, width, height),
    )
    run(_sums, blocks, *source, mean, FP32, partial_sums)
    bias_grad, weight_grad = partial_sums[:, 0].sum(0), partial_sums[:, 1].sum(0).mul_(inverse)
    out, residual_grad = (
        in_huge_pages(torch.empty_like(x)),
        in_huge_pages(torch.empty_like(x)) if needs[3] and result is not None else None,
    )
    run(_write, blocks, *source, mean, gain, weight_grad * inverse / rows, bias_grad / rows, residual_grad, out)
    return out, weight_grad, bias_grad, grad if needs[3] and result is None else residual_grad
