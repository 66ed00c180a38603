"""How a Triton program walks a matrix whose columns it may have to sum.

Each program takes a block of columns, and every so many tiles of rows. It writes its sums as one row of a small
matrix, which torch then adds up. Atomics would save that launch, but would make a resumed run differ.
"""

# ruff: noqa: N803
import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ampfx._dtypes import FP32
from ampfx.kernels.runtime._autograd import OptionalTensor
from ampfx.kernels.runtime._first_use import MOST_COLUMNS
from ampfx.kernels.runtime._triton import power_of_two

_TILE = 2048  # Two 128-bit loads of a half tensor for each thread.
_SUMMING_PROGRAMS = 1056  # Eight for each of an H100's multiprocessors.


class Tiles(NamedTuple):
    """The launch of a program over a matrix."""

    programs: int
    groups: int
    """The programs for each block of columns."""
    sizes: tuple[int, int, int, int]
    """The program's last arguments: the matrix's rows and width, and a tile's."""


@functools.lru_cache(maxsize=1024)
def tiles_of(rows: int, width: int, has_sums: bool) -> Tiles:
    columns = min(power_of_two(width), MOST_COLUMNS)
    blocks, height = -(-width // columns), _TILE // columns
    groups = min(-(-rows // height), -(-_SUMMING_PROGRAMS // blocks) if has_sums else rows)
    return Tiles(groups * blocks, groups, (rows, width, height, columns))


@triton.jit
def first_tile(width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's group, its first row, the rows from one of its tiles to the next, and its columns."""
    blocks = (width + COLUMNS - 1) // COLUMNS
    group = tl.program_id(0) // blocks
    column = tl.program_id(0) % blocks * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return group, group.to(tl.int64) * ROWS, tl.num_programs(0) // blocks * ROWS, column


@triton.jit
def write_sums(sums: tl.tensor, tile: tl.tensor, group: tl.tensor, column: tl.tensor, width: tl.tensor) -> None:
    if sums is not None:
        tl.store(sums + group * width + column, tl.sum(tile, 0, keep_dims=True), mask=column < width)


class PartialSums:
    """Room for each group's column sums, of those of some quantities that are needed."""

    def __init__(self, needs: Sequence[bool], groups: int, width: int, like: torch.Tensor) -> None:
        self._needs = needs
        self._memory = like.new_empty((sum(needs), groups, width), dtype=FP32) if any(needs) else None
        self.parts = self._spread(self._memory)

    def totals(self) -> list[OptionalTensor]:
        return self._spread(None if self._memory is None else self._memory.sum(1))

    def _spread(self, stacked: OptionalTensor) -> list[OptionalTensor]:
        found = iter(() if stacked is None else stacked.unbind())
        return [next(found) if need else None for need in self._needs]
