"""The Numba program that updates weights with 8-bit moments. `_moment_codes` describes them."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.cgutils import alloca_once
from numba.extending import intrinsic

from ampfx.kernels.runtime._numba_jobs import (
    BLOCKS,
    CELLS,
    FIRST_EXTRA,
    OWNERS,
    ROWS,
    SERIAL,
    compiled,
    f32s,
    f64s,
    i8s,
    i32s,
    i64s,
    inlined,
    take_block,
    u8s,
)
from ampfx.kernels.step import _table
from ampfx.kernels.step._batches import CLIP_EPS
from ampfx.kernels.step._moment_codes import (
    GROUP,
    LARGEST_GRADIENT,
    LARGEST_RATIO,
    LARGEST_ROOT,
    MOST_RATIO,
    NARROWEST_RANGE,
    SCALES,
    SHARE_OF_EPS,
    SMALLEST_ROOT,
    TOP_CODE,
)
from ampfx.kernels.step._numba_programs import BLOCK, from_bits, hashed, load, store_weight, to_bits

_GROUPS = BLOCK // GROUP
f32, i32 = np.float32, np.int32


@intrinsic
def _one_group(typing: Any) -> Any:
    """Room on the stack, which the compiler knows that no tensor overlaps."""
    return types.CPointer(types.float32)(), lambda context, builder, *_: alloca_once(builder, ir.FloatType(), GROUP)


@inlined
def _pitch(top: Any, bottom: Any) -> Any:
    return i32((top - bottom) // (TOP_CODE - 1) + 1)


@inlined
def _root(code: Any, top: Any, pitch: Any) -> Any:
    return from_bits(i32(0) if code == 0 else i32(top - i32(i32(TOP_CODE - code) * pitch)))


@inlined
def _encode(
    firsts: Any,
    roots: Any,
    noises: Any,
    first: Any,
    second: Any,
    scales: Any,
    count: int,
    start: int,
    step: int,
    eps: Any,
) -> None:
    """It overwrites `firsts`."""
    top, least = i32(0), np.uint32(0xFFFFFFFF)
    for at in range(count):
        bits = to_bits(roots[at])
        top, least = max(top, bits), min(least, np.uint32(bits - 1))  # A zero wraps round, and is passed over.
    bottom = max(i32(least + 1), min(i32(top - NARROWEST_RANGE), to_bits(eps * f32(SHARE_OF_EPS))))
    pitch = _pitch(top, bottom)
    inverse, largest = f32(1) / f32(pitch), i32(0)
    for at in range(count):
        bits, noise = to_bits(roots[at]), hashed(i32(start + at), i32(step))
        rungs = i32(f32(i32(top - max(bits, bottom))) * inverse + f32(i32((noise >> 16) & 0xFFFF)) * f32(2.0**-16))
        code = i32(0) if bits == 0 else i32(TOP_CODE - min(rungs, i32(TOP_CODE - 1)))
        ratio = firsts[at] / _root(code, top, pitch)
        ratio = f32(0) if bits == 0 else ratio
        second[at], firsts[at], noises[at] = code, ratio, f32(i32(noise & 0xFFFF)) * f32(2.0**-16)
        largest = max(largest, to_bits(abs(ratio)))
    gain = f32(MOST_RATIO) / from_bits(largest) if from_bits(largest) > 2.0**-100 else f32(0)
    for at in range(count):
        first[at] = max(min(i32(np.floor(firsts[at] * gain + noises[at])), i32(MOST_RATIO)), i32(-MOST_RATIO))
    scales[LARGEST_RATIO], scales[LARGEST_ROOT] = from_bits(largest), from_bits(top)
    scales[SMALLEST_ROOT] = from_bits(bottom)


@functools.cache
def update(weight_kind: int, grad_kind: int) -> Any:
    """Extras: settings, total. The serial call, which comes last, counts the step."""

    def program(job: Any) -> None:
        rows, total = job[ROWS], f64s(job[FIRST_EXTRA + 1])[0]
        if not math.isfinite(total):
            return
        if job[SERIAL]:
            for row in range(rows):
                f32s(i64s(job[CELLS])[_table.STEP * rows + row])[0] += f32(1)
            return
        firsts, seconds, noises = _one_group(), _one_group(), _one_group()
        while True:
            block = take_block(job)
            if block >= job[BLOCKS]:
                return
            cells = i64s(job[CELLS] + 8 * i32s(job[OWNERS])[block])
            settings = f64s(job[FIRST_EXTRA] + 8 * _table.SETTINGS * cells[_table.GROUP * rows])
            clip = f32(min(settings[_table.MAX_NORM] / (math.sqrt(total) + CLIP_EPS), 1.0) * settings[_table.SIGN])
            l2, decay, eps = f32(settings[_table.L2]), f32(settings[_table.DECAY]), f32(settings[_table.EPS])
            beta1, beta2 = settings[_table.BETA1], settings[_table.BETA2]
            step = np.float64(f32s(cells[_table.STEP * rows])[0]) + 1
            lr, correction2 = f32(settings[_table.LR] / (1 - beta1**step)), f32(1 / math.sqrt(1 - beta2**step))
            weight, grad = cells[_table.WEIGHT * rows], cells[_table.GRAD * rows]
            width, earliest = cells[_table.WIDTH * rows], (block - cells[_table.FIRST_BLOCK * rows]) * _GROUPS
            in_row = (width + GROUP - 1) // GROUP
            for group in range(earliest, min(earliest + _GROUPS, cells[_table.SIZE * rows])):
                column = group % in_row * GROUP
                start, count = group // in_row * width + column, min(GROUP, width - column)
                first = i8s(cells[_table.FIRST_MOMENT * rows] + start)
                second = u8s(cells[_table.SECOND_MOMENT * rows] + start)
                scales = f32s(cells[_table.GROUP_SCALES * rows] + 4 * SCALES * group)
                top, unit = to_bits(scales[LARGEST_ROOT]), scales[LARGEST_RATIO] * f32(1 / MOST_RATIO)
                pitch = _pitch(top, to_bits(scales[SMALLEST_ROOT]))
                for at in range(count):
                    root = _root(i32(second[at]), top, pitch)
                    firsts[at], seconds[at] = f32(first[at]) * unit * root, root * root
                for at in range(count):
                    w = load(weight, start + at, weight_kind)
                    g = load(grad, start + at, grad_kind) * clip
                    g = g + l2 * w if l2 != 0 else g
                    g = np.copysign(f32(LARGEST_GRADIENT), g) if abs(g) > f32(LARGEST_GRADIENT) else g
                    m = firsts[at] + (g - firsts[at]) * f32(1 - beta1)
                    root = np.sqrt(seconds[at] * f32(beta2) + f32(1 - beta2) * g * g)
                    firsts[at], seconds[at] = m, root
                    w = w * decay - lr * (m / (root * correction2 + eps))
                    store_weight(weight, start + at, w, i32(step), weight_kind)
                _encode(firsts, seconds, noises, first, second, scales, count, start, np.int64(step), eps)

    return compiled(program, weight_kind, grad_kind)
