"""The Numba program of `_numba_products.py`.

A thread takes a block of the result and packs both operands' squares for a slice of the sum, which stay in its second
cache. A panel is the squares of 32 rows, or of 32 columns, of the result, with one square for each step of the sum.
"""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from ampfx.kernels._numba_jobs import (
    BRAIN,
    FIRST_EXTRA,
    address_of,
    called,
    cells,
    compiled,
    extras,
    i64s,
    inlined,
    take_block,
)
from ampfx.kernels._numba_lanes import LANES, element, get, load, put, splat, store
from ampfx.kernels._numba_squares import ROW, SIDE, SQUARE, TILE, lay_across, lay_along, prefetch, transpose, widen
from ampfx.kernels._numba_tiles import SUM_ROW, SUMS, TILES, WIDENED, give_tiles_back, multiply, round_row, take_tiles

MOST_STEPS, MOST_PANELS = 63, 32
"""Of a slice, whose steps are the bits of an integer, and of a block's side."""
COUNTERS = 8
"""A thread's cells in the job, in which it counts each product's blocks. They fill a cache line."""
_GROUP = 16  # Images whose rows of pixels take turns, so that those on the padding fill whole squares.
_SETTINGS, _OPERAND = 15, 11  # The cells that describe a product, and each of its two operands after them.

# Where the areas of a thread's memory start, in bytes. `PACKED` has the left operand, the right one, and their sums.
_ZEROS, _START, _LAST, _SHAPES, _IMAGES, _YS, _XS, _LINES, _PLACES, _LIVE, PACKED = itertools.accumulate(
    (ROW * (MOST_STEPS + 1), SUMS, SUMS, ROW, *[8 * SIDE] * 4, 8 * SIDE * MOST_PANELS, 16 * MOST_PANELS), initial=0
)


@inlined
def steps_in(size: int, step: int) -> int:
    return (size + step - 1) // step


@called
def _list_pixels(base: int, first: int, images: int, height: int, width: int) -> int:
    """List the image, row and column of 32 pixels, and give how many of them there are."""
    count, of, ys, xs = (
        min(SIDE, images * height * width - first),
        i64s(base + _IMAGES),
        i64s(base + _YS),
        i64s(base + _XS),
    )
    if height * width == 1:
        for at in range(SIDE):
            of[at], ys[at], xs[at] = first + at, 0, 0
        return count
    group = first // (_GROUP * height * width) * _GROUP
    members, rest = min(_GROUP, images - group), first - group * height * width
    y, member, x = rest // (members * width), rest // width % members, rest % width
    for at in range(count):
        of[at], ys[at], xs[at] = group + member, y, x
        x += 1
        if x == width:
            x, member = 0, member + 1
            if member == members:
                member, y = 0, y + 1
                if y == height:
                    y, group, members = 0, group + _GROUP, min(_GROUP, images - group - _GROUP)
    return count


@inlined
def _list_lines(base: int, operand: Any, count: int, tap: int, start: int) -> bool:
    """List where a tap reads for each of those pixels, and tell whether it reads anything."""
    image_step, (rows, columns, height, width, tap_columns) = operand[1], cells(operand, 6, 5)
    tap_row = tap // tap_columns
    downs, alongs = i64s(rows + 8 * tap_row * height), i64s(columns + 8 * (tap - tap_row * tap_columns) * width)
    lines, reads = i64s(base + _LINES), False
    for at in range(count):
        down, along = downs[i64s(base + _YS)[at]], alongs[i64s(base + _XS)[at]]
        address = start + i64s(base + _IMAGES)[at] * image_step + down + along
        lines[at] = address if down | along >= 0 else base + _ZEROS
        reads |= down | along >= 0
    for at in range(count, SIDE):
        lines[at] = base + _ZEROS
    return reads


@inlined
def _lay(base: int, length: int, across: int, ahead: int, to: int, stride: int) -> None:
    """Make squares, `stride` bytes apart, from `length` numbers of each listed line."""
    lines = i64s(base + _LINES)
    if across:
        for row in range(SIDE // 2):
            one, other, place = lines[2 * row], lines[2 * row + 1], to + row * ROW
            for at in range(0, 2 * length, ROW):
                prefetch(one + at + ahead)
                prefetch(other + at + ahead)
                lay_across(one + at, other + at, length - (at >> 1), place)
                place += stride
    else:
        for row in range(SIDE):
            one, place = lines[row], to + row * ROW
            for at in range(0, 2 * length, ROW):
                prefetch(one + at + ahead)
                lay_along(one + at, length - (at >> 1), place)
                place += stride


@called
def _pack(
    base: int,
    tensors: Any,
    operand: Any,
    is_right: int,
    first: int,
    panels: int,
    begin: int,
    steps: int,
    to: int,
    size: int,
) -> None:
    """Lay out an operand's panels for some steps, in squares of `size` bytes, and note which are not all zeros."""
    source, live = tensors[operand[0]], i64s(base + _LIVE + 8 * MOST_PANELS * is_right)
    images, channels, across, ahead = cells(operand, 2, 4)
    pitch, tap_size = steps * size, steps_in(channels, SIDE)
    # A square has one bundle of 32 lines, and one piece of 32 channels of a tap.
    first_bundle, bundles, first_piece, pieces = (
        (begin, steps, first, panels) if across else (first, panels, begin, steps)
    )
    bundle_stride, piece_stride = (size, pitch) if across else (pitch, size)
    for panel in range(panels):
        live[panel] = 0
    for bundle in range(bundles):
        count = _list_pixels(base, (first_bundle + bundle) * SIDE, images, operand[8], operand[9])
        (tap, skipped), piece = divmod(first_piece, tap_size), 0
        while piece < pieces:
            taken, place = min(tap_size - skipped, pieces - piece), to + bundle * bundle_stride + piece * piece_stride
            if _list_lines(base, operand, count, tap, source + skipped * ROW):
                _lay(base, min(taken * SIDE, channels - skipped * SIDE), across, ahead, place, piece_stride)
                for each in range(piece, piece + taken):
                    live[each if across else bundle] |= 1 << (bundle if across else each)
                    if across != is_right:
                        for tile in range(0, SQUARE, TILE):
                            transpose(place + tile)
                    if size > SQUARE:
                        for row in range(0, SQUARE, ROW):
                            widen(place + row)
                    place += piece_stride
            tap, skipped, piece = tap + 1, 0, piece + taken


@inlined
def _write(base: int, places: Any, rows: int, offset: int, columns: int, kind: int, engine: int) -> None:
    if engine != WIDENED and kind == BRAIN and columns == SIDE:
        for row in range(rows):
            round_row(base + _LAST + row * SUM_ROW, places[row] + offset)
    else:
        for row in range(rows):
            for at in range(0, columns, LANES):
                store(places[row] + offset, kind, at, columns, get(base + _LAST, row * SIDE + at))


@inlined
def _block(base: int, engine: int, tensors: Any, product: int, block: int, held: Any) -> Any:
    """Compute one block. `held` and the result name the panels that are packed."""
    block_rows, block_columns, slice_steps, share, is_downward = cells(i64s(product), 1, 5)
    out, kind, bias, images, height, width, taps, channels, steps = cells(i64s(product), 6, 9)
    out, bias = tensors[out], tensors[bias] if bias >= 0 else 0
    no, yes = np.int64(0), np.int64(1)  # As literals, each would compile its callee again.
    rows, tap_size, size = images * height * width, steps_in(channels, SIDE), SQUARE << (engine == WIDENED)
    down, along = steps_in(rows, SIDE * block_rows), steps_in(taps * tap_size, block_columns)
    part, block = divmod(block, down * along)
    top, first = (block % down, block // down) if is_downward else (block // along, block % along)
    top, first, begin, end = top * block_rows, first * block_columns, part * share, min(steps, (part + 1) * share)
    own_rows, own_columns = min(block_rows, steps_in(rows, SIDE) - top), min(block_columns, taps * tap_size - first)
    left = base + PACKED
    right = left + block_rows * slice_steps * size
    sums, live = right + block_columns * slice_steps * size, i64s(base + _LIVE)
    if held[0] != top or held[3] != part:
        for panel in range(own_rows):
            for at in range(_list_pixels(base, (top + panel) * SIDE, images, height, width)):
                row = (i64s(base + _IMAGES)[at] * height + i64s(base + _YS)[at]) * width + i64s(base + _XS)[at]
                i64s(base + _PLACES)[panel * SIDE + at] = element(out, kind, (part * rows + row) * taps * channels)
    for step in range(begin, end, slice_steps):
        count = min(slice_steps, end - step)
        if held[0] != top or held[2] != step:
            _pack(base, tensors, i64s(product + 8 * _SETTINGS), no, top, own_rows, step, count, left, size)
        if held[1] != first or held[2] != step:
            _pack(
                base,
                tensors,
                i64s(product + 8 * (_SETTINGS + _OPERAND)),
                yes,
                first,
                own_columns,
                step,
                count,
                right,
                size,
            )
        held, is_last = (top, first, step, part), step + count == end
        for column in range(own_columns):
            tap, piece = divmod(first + column, tap_size)
            wide, offset = min(SIDE, channels - piece * SIDE), element(no, kind, tap * channels + piece * SIDE)
            if bias and step == begin:
                for at in range(0, SIDE, LANES):
                    values = load(bias + offset, BRAIN, at, wide, 0)
                    for row in range(SIDE):
                        put(base + _START, row * SIDE + at, values)
            for panel in range(own_rows):
                high, places = min(SIDE, rows - (top + panel) * SIDE), i64s(base + _PLACES + 8 * SIDE * panel)
                if is_last:
                    for row in range(high):
                        prefetch(places[row] + offset)
                own = sums + (column * own_rows + panel) * SUMS
                before, after = own if step > begin else base + _START if bias else 0, base + _LAST if is_last else own
                factors = left + panel * count * size, right + column * count * size
                multiply(engine, *factors, live[panel] & live[MOST_PANELS + column], before, after, high)
                if is_last:
                    _write(base, places, high, offset, wide, kind, engine)
    return held


@compiled
def products(job: Any) -> None:
    """Each thread begins with its own stretch of a product's blocks, which share an operand, and then helps the others.

    After the settings the job has each thread's counters, the address of the threads' memory, and the tensors'.
    """
    first, count, threads, room, engine = extras(job, 0, 5)
    own, counters, none = take_block(job), address_of(job) + 8 * (FIRST_EXTRA + 5), np.int64(-1)
    memory = counters + 8 * COUNTERS * threads
    base = i64s(memory)[0] + own * room
    for at in range(0, _START // 4, LANES):
        put(base + _ZEROS, at, splat(0))
    if engine == TILES:
        take_tiles(base + _SHAPES)
    for turn in range(2 * count):
        index, is_helping = turn % count, turn >= count
        product, held = first + 8 * index * (_SETTINGS + 2 * _OPERAND), (none, none, none, none)
        for other in range(own + is_helping, own + threads if is_helping else own + 1):
            blocks, owner = i64s(product)[0], other % threads
            while True:
                block = blocks * owner // threads + take_block(i64s(counters + 8 * (COUNTERS * owner + index)))
                if block >= blocks * (owner + 1) // threads:
                    break
                held = _block(base, engine, i64s(memory + 8), product, block, held)
    if engine == TILES:
        give_tiles_back(base + _SHAPES)
