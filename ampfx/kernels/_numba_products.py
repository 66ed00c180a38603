"""The matrix product from which bf16 convolutions, linear layers and their gradients are made on a CPU.

An operand is a batch of images in channels-last layout, read through a `Window`. Its lines are pixels, and a line has
the channels of one tap after another. A matrix is a batch of images of one pixel.

After a large op the interpreter has left the caches, and each line of Python costs microseconds. So all that depends
only on shapes is worked out once, in a `Launch`.
"""

from __future__ import annotations

import array
import math
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from ampfx._dtypes import BF16, FP32
from ampfx.kernels import _numba_product_program as program
from ampfx.kernels._numba_jobs import FIRST_EXTRA, kind_of, share
from ampfx.kernels._numba_matrices import sum_rows
from ampfx.kernels._numba_product_program import MOST_PANELS, MOST_STEPS, steps_in
from ampfx.kernels._numba_squares import SIDE, SQUARE
from ampfx.kernels._numba_tiles import SUMS, TILES, WIDENED, engines
from ampfx.kernels._pages import in_huge_pages

ENGINE = engines()[-1]
_AHEAD = 16  # Lines between the one that is packed and the one that is prefetched.
_STREAMED, _FEWEST_KEPT = 2, 6  # Panels, where one operand stays in the cache and the other streams past.
_BLOCKS_PER_THREAD = 2
_ROOM = (640 << 10, 8, 8), (1 << 20, 10, 16)
"""Without AMX and with it: the bytes of the second cache to fill, a block's side in panels, and a slice's steps."""
_HUGE_PAGE = 1 << 21


class Window(NamedTuple):
    """Where each tap reads for each row, and for each column, of pixels: offsets in bytes, or -1 for nowhere."""

    rows: Sequence[Sequence[int]] = ((0,),)
    columns: Sequence[Sequence[int]] = ((0,),)


class Operand(NamedTuple):
    slot: int
    """Which of a launch's tensors it is."""
    images: int
    stride: int
    channels: int
    across: bool
    """The sum runs across the lines, or else along each."""
    window: Window = Window()

    @property
    def pixels(self) -> tuple[int, int, int]:
        return self.images, len(self.window.rows[0]), len(self.window.columns[0])

    @property
    def taps(self) -> int:
        return len(self.window.rows) * len(self.window.columns)


class Product(NamedTuple):
    """The dense result has a row for each of `left`'s lines, or for each of its channels if the sum runs across them.

    `right` gives the columns likewise.
    """

    left: Operand
    right: Operand
    out: int
    bias: int | None = None


class _Scratch(threading.local):
    """The memory of a caller's team of threads. It is kept, so that it stays in their caches and in huge pages."""

    size = address = 0

    def grow(self, size: int) -> None:
        self.memory, self.size = np.empty(size + 2 * _HUGE_PAGE, np.uint8), size
        self.address = steps_in(self.memory.ctypes.data, _HUGE_PAGE) * _HUGE_PAGE


_SCRATCH = _Scratch()


class Launch:
    """Products that do not depend on each other, for tensors of fixed shapes and strides."""

    def __init__(self, products: Sequence[Product], threads: int) -> None:
        self._threads, self._room, self._cells, self._tables = threads, 0, array.array("q"), list[np.ndarray]()
        self._parted: list[tuple[int, int]] = []
        for product in products:
            self._add(*product)
        settings = self._cells.buffer_info()[0], len(products), threads, self._room, ENGINE
        self._job = array.array("q", [0] * FIRST_EXTRA + [*settings] + [0] * (program.COUNTERS * threads))

    def _add(self, left: Operand, right: Operand, out: int, bias: int | None) -> None:
        rows = (left.channels, 1, 1) if left.across else left.pixels
        taps, channels = (right.taps, right.channels) if right.across else (1, right.images)
        steps = steps_in(math.prod(left.pixels), SIDE) if left.across else left.taps * steps_in(left.channels, SIDE)
        panels = steps_in(math.prod(rows), SIDE), taps * steps_in(channels, SIDE)
        parts, room, *blocks = _blocks(*panels, steps, self._threads, may_part=bias is None)
        self._room = max(self._room, room)
        self._parted += [(out, parts)] * (parts > 1)
        result = out, kind_of(FP32 if parts > 1 else BF16), -1 if bias is None else bias, *rows, taps, channels, steps
        self._cells.extend((*blocks, *result, *self._described(left), *self._described(right)))

    def _described(self, operand: Operand) -> tuple[int, ...]:
        slot, images, stride, channels, across, window = operand
        self._tables += (np.ascontiguousarray(table, np.int64) for table in window)
        _, height, width = operand.pixels
        ahead = 2 * _AHEAD * (stride if height * width == 1 else channels)
        tables = (table.ctypes.data for table in self._tables[-2:])
        return slot, 2 * stride, images, channels, across, ahead, *tables, height, width, len(window.columns)

    def __call__(self, *tensors: torch.Tensor | None) -> None:
        if _SCRATCH.size < self._threads * self._room:
            _SCRATCH.grow(self._threads * self._room)
        job, pieces = self._job[:], []
        job.append(_SCRATCH.address)
        for tensor in tensors:
            job.append(0 if tensor is None else tensor.data_ptr())
        for slot, parts in self._parted:
            out = tensors[slot]
            assert out is not None
            pieces.append((in_huge_pages(out.new_empty((parts, out.numel()), dtype=FP32)), out))
            job[slot - len(tensors)] = pieces[-1][0].data_ptr()
        share(program.products, job, self._threads)
        for sums, out in pieces:
            sum_rows(sums, out)


def _even(size: int, most: int) -> int:
    """The length of the fewest equal pieces that are no longer than `most`."""
    return steps_in(size, steps_in(size, most))  # type: ignore[no-any-return]


def _blocks(rows: int, columns: int, steps: int, threads: int, may_part: bool) -> tuple[int, ...]:
    """For sizes in squares: the parts of the sum, a thread's bytes, and the program's first six cells."""
    cache, most, length = _ROOM[ENGINE == TILES]
    size, (fewer, more) = SQUARE << (ENGINE == WIDENED), sorted((rows, columns))
    wanted = _BLOCKS_PER_THREAD * threads if threads > 1 else 1
    kept = min(fewer, MOST_PANELS, cache // (steps * size) - _STREAMED)
    if steps <= MOST_STEPS and kept >= min(fewer, _FEWEST_KEPT):
        kept, passing = _even(fewer, min(kept, math.isqrt(2 * rows * columns // threads) + 1)), min(more, _STREAMED)
        height, width = (kept, passing) if rows <= columns else (passing, kept)
        parts, part, length, room = 1, steps, steps, 0
    else:
        height = _even(rows, min(MOST_PANELS, max(most, most * 2 - columns)))
        width = _even(columns, min(MOST_PANELS, most * 2 - height))
        count = steps_in(rows, height) * steps_in(columns, width)
        part = _even(steps, max(4 * length, steps_in(steps, steps_in(wanted, count)))) if may_part else steps
        parts, length = steps_in(steps, part), _even(part, length)
        while parts * steps_in(rows, height) * steps_in(columns, width) < wanted and max(height, width) > 2:
            height, width = (_even(rows, height - 1), width) if height > width else (height, _even(columns, width - 1))
        room = height * width * SUMS
    count, room = parts * steps_in(rows, height) * steps_in(columns, width), room + (height + width) * length * size
    return parts, program.PACKED + room, count, height, width, length, part, rows > columns
