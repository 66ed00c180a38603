"""Max pooling on a CPU. A block is a row of pixels. As in torch, the first of equals wins, and a NaN beats all."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from ampfx._dtypes import BF16
from ampfx.kernels._numba_jobs import BLOCKS, BRAIN, compiled, extras, inlined, run, take_block
from ampfx.kernels._numba_lanes import LANES, element, if_below, load, magnitude, splat, store
from ampfx.kernels._pages import in_huge_pages
from ampfx.kernels.layers._max_pool import Pool


@compiled
def _forward(job: Any) -> None:
    x, out, places, kind, channels, height, width, rows, columns = extras(job, 0, 9)
    high, wide, down, along, above, beside = extras(job, 9, 6)
    while True:
        block = take_block(job)
        if block >= job[BLOCKS]:
            return
        image, top = block // rows, block % rows * down - above
        for column in range(columns):
            left, result = column * along - beside, (block * columns + column) * channels
            for at in range(0, channels, LANES):
                best, place = splat(-math.inf), splat(max(-top, 0) * wide + max(-left, 0))
                for y in range(max(top, 0), min(top + high, height)):
                    for each in range(max(left, 0), min(left + wide, width)):
                        pixel = element(x, kind, ((image * height + y) * width + each) * channels)
                        value, tap = load(pixel, kind, at, channels, 0), (y - top) * wide + each - left
                        is_nan = if_below(value, 1, 0, if_below(0, value, 0, 1))
                        wins = if_below(best, value, 1, is_nan)
                        best, place = if_below(0, wins, value, best), if_below(0, wins, tap, place)
                store(element(out, kind, result), kind, at, channels, best)
                store(element(places, BRAIN, result), BRAIN, at, channels, place)


@inlined
def _windows(place: int, taps: int, stride: int, count: int) -> Any:
    """Those that cover a place on the padded axis."""
    return range(max(0, place - taps + stride) // stride, min(count, place // stride + 1))


@compiled
def _backward(job: Any) -> None:
    out, grad, places, kind, channels, height, width, rows, columns = extras(job, 0, 9)
    high, wide, down, along, above, beside = extras(job, 9, 6)
    while True:
        block = take_block(job)
        if block >= job[BLOCKS]:
            return
        image, y = block // height, block % height + above
        own_rows = _windows(y, high, down, rows)
        for x in range(width):
            own_columns = _windows(x + beside, wide, along, columns)
            for at in range(0, channels, LANES):
                total = splat(0)
                for row in own_rows:
                    for column in own_columns:
                        result = ((image * rows + row) * columns + column) * channels
                        tap = (y - row * down) * wide + x + beside - column * along
                        miss = magnitude(load(element(places, BRAIN, result), BRAIN, at, channels, 0) - tap)
                        total += if_below(miss, 0.5, load(element(grad, kind, result), kind, at, channels, 0), 0)
                store(element(out, kind, (block * width + x) * channels), kind, at, channels, total)


def _run(program: Any, rows: int, x: torch.Tensor, pooled: torch.Tensor, places: torch.Tensor, pool: Pool) -> None:
    sizes = *x.shape[1:], *pooled.shape[2:], *pool.taps, *pool.stride, *pool.padding
    run(program, len(x) * rows, x, pooled, places, x.dtype, *sizes)


def forward(x: torch.Tensor, pool: Pool) -> tuple[torch.Tensor, torch.Tensor]:
    shape = *x.shape[:2], pool.results(0, x.shape[2]), pool.results(1, x.shape[3])
    out, places = (
        in_huge_pages(torch.empty(shape, dtype=dtype, device=x.device, memory_format=torch.channels_last))
        for dtype in (x.dtype, BF16)
    )
    _run(_forward, shape[2], x, out, places, pool)
    return out, places


def backward(
    grad: torch.Tensor, kept: Sequence[torch.Tensor], needs: Sequence[bool], x: torch.Tensor, pool: Pool
) -> tuple[torch.Tensor]:
    out = in_huge_pages(torch.empty_like(x, memory_format=torch.channels_last))
    grad, places = (each.contiguous(memory_format=torch.channels_last) for each in (grad, *kept))
    _run(_backward, x.shape[2], out, grad, places, pool)
    return (out,)
