"""Each row's cross-entropy on a CPU."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from ampfx.kernels.runtime._numba_jobs import BLOCKS, compiled, extras, f32s, i64s, real, run, take_block
from ampfx.kernels.runtime._pages import in_huge_pages
from ampfx.kernels.runtime._simd import SIMD_WIDTH, element, exp, if_below, largest, load, splat, store, total

_BLOCK = 1 << 13


@compiled
def _forward(job: Any) -> None:
    logits, kind, target, statistics, rows, width, height, ignored, smoothing, losses = extras(job, 0, 10)
    while True:
        block = take_block(job)
        if block >= job[BLOCKS]:
            return
        for row in range(block * height, min((block + 1) * height, rows)):
            source, label = element(logits, kind, row * width), i64s(target)[row]
            f32s(losses)[row] = f32s(statistics)[2 * row] = f32s(statistics)[2 * row + 1] = 0
            if label == ignored:
                continue
            peaks, sums, gaps = splat(-math.inf), splat(0), splat(0)
            for at in range(0, width, SIMD_WIDTH):
                value = load(source, kind, at, width, -math.inf)
                peaks = if_below(peaks, value, value, peaks)
            peak = largest(peaks)
            for at in range(0, width, SIMD_WIDTH):
                sums += exp(load(source, kind, at, width, -math.inf) - peak)
            gap = peak - total(load(source, kind, label, label + 1, 0))
            if real(smoothing):
                for at in range(0, width, SIMD_WIDTH):
                    gaps += peak - load(source, kind, at, width, peak)
                gap = gap * (np.float32(1) - real(smoothing)) + total(gaps) / np.float32(width) * real(smoothing)
            f32s(statistics)[2 * row], f32s(statistics)[2 * row + 1] = peak, total(sums)
            f32s(losses)[row] = gap + np.log(total(sums))


@compiled
def _backward(job: Any) -> None:
    logits, kind, target, statistics, rows, width, height, ignored, smoothing, grad, out = extras(job, 0, 11)
    while True:
        block = take_block(job)
        if block >= job[BLOCKS]:
            return
        for row in range(block * height, min((block + 1) * height, rows)):
            source, result, label = (
                element(logits, kind, row * width),
                element(out, kind, row * width),
                i64s(target)[row],
            )
            if label == ignored:
                for at in range(0, width, SIMD_WIDTH):
                    store(result, kind, at, width, splat(0))
                continue
            peak, inverse, g = f32s(statistics)[2 * row], np.float32(1) / f32s(statistics)[2 * row + 1], f32s(grad)[row]
            floor = real(smoothing) / np.float32(width)
            chance = exp(load(source, kind, label, label + 1, peak) - peak) * inverse  # The result may be the source.
            for at in range(0, width, SIMD_WIDTH):
                store(result, kind, at, width, (exp(load(source, kind, at, width, peak) - peak) * inverse - floor) * g)
            store(result, kind, label, label + 1, (chance - 1 + (real(smoothing) - floor)) * g)


def _run(program: Any, logits: torch.Tensor, target: torch.Tensor, statistics: torch.Tensor, *others: Any) -> None:
    rows, width = logits.shape
    height = max(1, _BLOCK // width)
    operands = logits.contiguous(), logits.dtype, target.contiguous(), statistics.contiguous()
    run(program, -(-rows // height), *operands, rows, width, height, *others)


def forward(
    losses: torch.Tensor,
    statistics: torch.Tensor,
    logits: torch.Tensor,
    target: torch.Tensor,
    ignored: int,
    smoothing: float,
) -> None:
    _run(_forward, logits, target, statistics, ignored, float(smoothing), losses)


def backward(
    grad: torch.Tensor,
    kept: Any,
    needs: Any,
    logits: torch.Tensor,
    target: torch.Tensor,
    ignored: int,
    smoothing: float,
    *,
    in_place: bool = False,
) -> tuple[torch.Tensor]:
    out = logits if in_place else in_huge_pages(logits.new_empty(logits.shape))
    _run(_backward, logits, target, kept[0], ignored, float(smoothing), grad.contiguous(), out)
    return (out,)
