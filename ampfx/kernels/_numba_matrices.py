"""Two steps around a matrix product on a CPU, for which torch takes several times as long."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ampfx.kernels._numba_jobs import BLOCKS, compiled, extras, run, take_block
from ampfx.kernels._numba_lanes import LANES, element, get, load, put, splat, store
from ampfx.kernels._numba_squares import (
    ROW,
    SIDE,
    SQUARE,
    TILE,
    copy_line,
    lay_across,
    on_stack,
    prefetch,
    regroup,
    transpose,
)
from ampfx.kernels._pages import in_huge_pages

_BLOCK = 1 << 14  # Elements.
_NARROW = 9  # The taps of a 3 by 3 filter. Such a side leaves most of a square empty, and gets a program of its own.
_STRIP = SQUARE // 4  # The most columns that are summed at once.


@compiled
def _transposes(job: Any) -> None:
    source, target, count, rows, columns, group = extras(job, 0, 6)
    square = on_stack()
    while True:
        block = take_block(job)
        if block >= job[BLOCKS]:
            return
        for matrix in range(block * group, min((block + 1) * group, count)):
            for top in range(0, rows, SIDE):
                for first in range(0, columns, SIDE):
                    high, wide = min(SIDE, rows - top), min(SIDE, columns - first)
                    line = source + 2 * ((matrix * rows + top) * columns + first)
                    for row in range(0, high, 2):
                        other = line + 2 * min(row + 1, high - 1) * columns
                        lay_across(line + 2 * row * columns, other, wide, square + row * (ROW // 2))
                    for tile in range(0, wide * ROW, TILE):
                        transpose(square + tile)
                    line = target + 2 * ((matrix * columns + first) * rows + top)
                    for row in range(wide):
                        copy_line(square + row * ROW, high, line + 2 * row * rows)


@functools.cache
def _narrow_transposes(narrow: int, to_planes: int) -> Any:
    def program(job: Any) -> None:
        source, target, count, rows, columns, group = extras(job, 0, 6)
        pixels, planes, long = (source, target, rows) if to_planes else (target, source, columns)
        while True:
            block = take_block(job)
            if block >= job[BLOCKS]:
                return
            for matrix in range(block * group, min((block + 1) * group, count)):
                for first in range(0, long, SIDE):
                    start, at = 2 * matrix * long * narrow, 2 * min(first, long - SIDE)
                    regroup(pixels + start + at * narrow, planes + start + at, 2 * long, narrow, to_planes)

    return compiled(program, narrow, to_planes)


def transposed(matrices: torch.Tensor) -> torch.Tensor:
    """`matrices.mT.contiguous()`, for a batch of bf16 matrices."""
    count, rows, columns = matrices.shape
    if not matrices.is_contiguous() or min(rows, columns) == 1:
        return matrices.mT.contiguous()
    out, group = in_huge_pages(matrices.new_empty((count, columns, rows))), max(1, _BLOCK // (rows * columns))
    is_narrow = min(rows, columns) <= _NARROW and max(rows, columns) >= SIDE
    program = _narrow_transposes(min(rows, columns), int(rows > columns)) if is_narrow else _transposes
    run(program, -(-count // group), matrices, out, count, rows, columns, group)
    return out


@compiled
def _row_sums(job: Any) -> None:
    source, kind, target, target_kind, rows, columns, stride, strip = extras(job, 0, 8)
    sums = on_stack()
    while True:
        first = take_block(job) * strip
        if first >= columns:
            return
        wide = min(strip, columns - first)
        for at in range(0, wide, LANES):
            put(sums, at, splat(0))
        for row in range(rows):
            line, later = element(source, kind, row * stride + first), element(source, kind, (row + 8) * stride + first)
            for at in range(0, wide, LANES):
                prefetch(element(later, kind, at))
                put(sums, at, get(sums, at) + load(line, kind, at, wide, 0))
        for at in range(0, wide, LANES):
            store(element(target, target_kind, first), target_kind, at, wide, get(sums, at))


def sum_rows(matrix: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """`matrix.sum(0)` in fp32, into dense memory."""
    (rows, columns), (stride, step), threads = matrix.shape, matrix.stride(), torch.get_num_threads()
    if step != 1:
        return out.copy_(matrix.sum(0))
    strip = min(_STRIP, -(-columns // (SIDE * threads)) * SIDE)
    sizes = rows, columns, stride, strip
    run(_row_sums, 0, matrix, matrix.dtype, out, out.dtype, *sizes, threads=threads if rows * columns > _BLOCK else 1)
    return out
