"""Layer norm and RMS norm on a CPU. Each row's mean and inverse deviation are kept for backward."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ampfx._dtypes import FP32
from ampfx.kernels.runtime._autograd import OptionalTensor
from ampfx.kernels.runtime._fused_op import dense
from ampfx.kernels.runtime._numba_jobs import AS_FP32, BLOCKS, compiled, extras, f32s, real, run, take_block
from ampfx.kernels.runtime._pages import in_huge_pages
from ampfx.kernels.runtime._simd import SIMD_WIDTH, element, load, splat, store, total

_BLOCK = 1 << 13
_MOST_BLOCKS = 256  # Each has partial sums of the weights' gradients, which are added in a fixed order.


@compiled
def _forward(job: Any) -> None:
    x, kind, out, out_kind, weight, bias, statistics, rows, width, height, eps, centre = extras(job, 0, 12)
    while True:
        block = take_block(job)
        if block >= job[BLOCKS]:
            return
        for row in range(block * height, min((block + 1) * height, rows)):
            source, target = element(x, kind, row * width), element(out, out_kind, row * width)
            sums, squares = splat(0), splat(0)
            for at in range(0, width if centre else 0, SIMD_WIDTH):
                sums += load(source, kind, at, width, 0)
            mean = total(sums) / np.float32(width)
            for at in range(0, width, SIMD_WIDTH):
                centred = load(source, kind, at, width, mean) - mean
                squares += centred * centred
            inverse = np.float32(1) / np.sqrt(total(squares) / np.float32(width) + real(eps))
            f32s(statistics)[2 * row], f32s(statistics)[2 * row + 1] = mean, inverse
            for at in range(0, width, SIMD_WIDTH):
                value = (load(source, kind, at, width, 0) - mean) * inverse
                if weight:
                    value *= load(weight, AS_FP32, at, width, 0)
                if bias:
                    value += load(bias, AS_FP32, at, width, 0)
                store(target, out_kind, at, width, value)


@compiled
def _backward(job: Any) -> None:
    x, kind, grad, grad_kind, out, weight, statistics, partial_sums, rows, width, height, centre = extras(job, 0, 12)
    while True:
        block = take_block(job)
        if block >= job[BLOCKS]:
            return
        weight_sums = element(partial_sums, AS_FP32, 2 * block * width)
        bias_sums = element(weight_sums, AS_FP32, width)
        for row in range(block * height, min((block + 1) * height, rows)):
            source, incoming = element(x, kind, row * width), element(grad, grad_kind, row * width)
            mean, inverse = f32s(statistics)[2 * row], f32s(statistics)[2 * row + 1]
            sums, products = splat(0), splat(0)
            for at in range(0, width, SIMD_WIDTH):
                normal, g = (
                    (load(source, kind, at, width, mean) - mean) * inverse,
                    load(incoming, grad_kind, at, width, 0),
                )
                if partial_sums:
                    store(weight_sums, AS_FP32, at, width, load(weight_sums, AS_FP32, at, width, 0) + g * normal)
                    store(bias_sums, AS_FP32, at, width, load(bias_sums, AS_FP32, at, width, 0) + g)
                if weight:
                    g *= load(weight, AS_FP32, at, width, 0)
                sums += g
                products += g * normal
            shift, slope = total(sums) * np.float32(centre) / np.float32(width), total(products) / np.float32(width)
            for at in range(0, width, SIMD_WIDTH):
                normal, g = (load(source, kind, at, width, 0) - mean) * inverse, load(incoming, grad_kind, at, width, 0)
                if weight:
                    g *= load(weight, AS_FP32, at, width, 0)
                store(element(out, kind, row * width), kind, at, width, (g - shift - normal * slope) * inverse)


def _sizes(x: torch.Tensor, shape: Sequence[int]) -> tuple[int, int, int, int]:
    """Blocks, rows, the width of a row, and the rows in a block."""
    width = math.prod(shape)
    rows = x.numel() // width
    height = max(_BLOCK // width, -(-rows // _MOST_BLOCKS), 8)
    return -(-rows // height), rows, width, height


def forward(out: torch.Tensor, second: None, total: None, statistics: torch.Tensor, *args: Any) -> None:
    x, _, _, weight, bias, _, form = args
    blocks, *sizes = _sizes(x, form.shape)
    operands = x.contiguous(), x.dtype, out, form.dtype, dense(weight), dense(bias), statistics
    run(_forward, blocks, *operands, *sizes, float(form.eps), form.centre)


def backward(
    grad: torch.Tensor, second_grad: None, total_grad: None, kept: Any, needs: Sequence[bool], *args: Any
) -> tuple[OptionalTensor, ...]:
    x, _, _, weight, _, _, form = args
    blocks, *sizes = _sizes(x, form.shape)
    out = in_huge_pages(x.new_empty(x.shape))
    partial_sums = x.new_zeros((blocks, 2, *form.shape), dtype=FP32) if needs[3] or needs[4] else None
    operands = x.contiguous(), x.dtype, grad.contiguous(), grad.dtype, out, dense(weight), kept[0].contiguous()
    run(_backward, blocks, *operands, partial_sums, *sizes, form.centre)
    return out, None, None, *[partial_sums[:, at].sum(0) if needs[3 + at] else None for at in range(2)]  # type: ignore[index]
