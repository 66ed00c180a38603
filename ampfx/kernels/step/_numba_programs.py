"""The Numba programs of the step. `_numba` launches them."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ampfx.kernels.runtime._numba_jobs import (
    AS_FP16,
    AS_FP32,
    BLOCKS,
    CELLS,
    FIRST_EXTRA,
    OWNERS,
    ROWS,
    SERIAL,
    compiled,
    f32s,
    f64s,
    i16s,
    i32s,
    i64s,
    inlined,
    take_block,
)
from ampfx.kernels.step._batches import CLEAN_STEPS, CLIP_EPS, INVERSE, SCALE, Mode, Rule
from ampfx.kernels.step._rounding import (
    BF16_LACKS,
    FIRST_MIX,
    FP16_LACKS,
    FP16_SMALLEST_NORMAL,
    PLACE_FACTOR,
    SECOND_MIX,
    STEP_FACTOR,
)
from ampfx.kernels.step._table import (
    BETA1,
    BETA2,
    DECAY,
    EPS,
    FIRST_BLOCK,
    FIRST_MOMENT,
    GRAD,
    GROUP,
    L2,
    LR,
    MAX_NORM,
    NESTEROV,
    SECOND_MOMENT,
    SETTINGS,
    SIGN,
    SIZE,
    SOURCE,
    STEP,
    TARGET,
    WEIGHT,
)

BLOCK = 1 << 14  # 64 KiB of fp32: long enough to hide the set-up, short enough to share out evenly.

_READ, _ADD, _SGD, _ADAM = int(Mode.READ), int(Mode.ADD), int(Rule.SGD), int(Rule.ADAM)

f32, i32, i16 = np.float32, np.int32, np.int16


@intrinsic
def from_bits(typing: Any, bits: Any) -> Any:
    return types.float32(types.int32), lambda context, builder, signature, args: builder.bitcast(
        args[0], ir.FloatType()
    )


@intrinsic
def to_bits(typing: Any, value: Any) -> Any:
    return types.int32(types.float32), lambda context, builder, signature, args: builder.bitcast(
        args[0], ir.IntType(32)
    )


@intrinsic
def _from_fp16(typing: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fpext(builder.bitcast(args[0], ir.HalfType()), ir.FloatType())

    return types.float32(types.int16), generate


@intrinsic
def _to_fp16(typing: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(builder.fptrunc(args[0], ir.HalfType()), ir.IntType(16))

    return types.int16(types.float32), generate


@intrinsic
def _add_in_any_order(typing: Any, one: Any, other: Any) -> Any:
    """The one liberty that the compiler gets, so that it can vectorise a sum. Inf and NaN keep their meaning."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fadd(*args, flags=("reassoc", "nsz"))

    return types.float32(types.float32, types.float32), generate


@intrinsic
def hashed(typing: Any, place: Any, step: Any) -> Any:
    """`_rounding.hashed`. Numba would widen this arithmetic to 64 bits, which AVX2 cannot multiply."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        number = ir.IntType(32)
        bits = builder.add(builder.mul(args[0], number(PLACE_FACTOR)), builder.mul(args[1], number(STEP_FACTOR)))
        for shift, factor in ((16, FIRST_MIX), (15, SECOND_MIX), (16, 1)):
            bits = builder.mul(builder.xor(bits, builder.lshr(bits, number(shift))), number(factor))
        return bits

    return types.int32(types.int32, types.int32), generate


@inlined
def _widen(bits: Any, kind: int) -> Any:
    return _from_fp16(bits) if kind == AS_FP16 else from_bits(i32(i32(bits) << 16))


@inlined
def _narrow(value: Any, kind: int) -> Any:
    if kind == AS_FP16:
        return _to_fp16(value)
    bits = to_bits(value)
    rounded = i32(bits + 0x7FFF + ((bits >> 16) & 1))
    return i16(0x7FC0) if value != value else i16(rounded >> 16)


@inlined
def load(address: int, at: int, kind: int) -> Any:
    return f32s(address)[at] if kind == AS_FP32 else _widen(i16s(address)[at], kind)


@inlined
def _store(address: int, at: int, value: Any, kind: int) -> None:
    if kind == AS_FP32:
        f32s(address)[at] = value
    else:
        i16s(address)[at] = _narrow(value, kind)


@inlined
def store_weight(address: int, at: int, value: Any, step: Any, kind: int) -> None:
    """A half weight is rounded as in `_rounding`."""
    if kind == AS_FP32:
        f32s(address)[at] = value
    elif kind == AS_FP16:
        shift = np.copysign(f32(FP16_SMALLEST_NORMAL), value) if abs(value) < f32(FP16_SMALLEST_NORMAL) else f32(0)
        bits = i32(to_bits(value + shift) + i32(hashed(i32(at), step) & FP16_LACKS))
        i16s(address)[at] = _to_fp16(value if value != value else from_bits(i32(bits & ~FP16_LACKS)) - shift)
    else:
        bits = i32(to_bits(value) + i32(hashed(i32(at), step) & BF16_LACKS))
        i16s(address)[at] = i16(0x7FC0) if value != value else i16(bits >> 16)


@inlined
def _span(job: Any, block: int) -> tuple[int, int, int]:
    """A block's row, and its range of elements."""
    row, cells = i32s(job[OWNERS])[block], i64s(job[CELLS])
    start = (block - cells[FIRST_BLOCK * job[ROWS] + row]) * BLOCK
    return row, start, min(start + BLOCK, cells[SIZE * job[ROWS] + row])


@functools.cache
def seed() -> Any:
    """Extras: gradient, scale, result, size."""

    def program(job: Any) -> None:
        gradient, result = f32s(job[FIRST_EXTRA]), f32s(job[FIRST_EXTRA + 2])
        scale = f32s(job[FIRST_EXTRA + 1])[SCALE]
        while True:
            block = take_block(job)
            if block >= job[BLOCKS]:
                return
            for at in range(block * BLOCK, min((block + 1) * BLOCK, job[FIRST_EXTRA + 3])):
                result[at] = gradient[at] * scale

    return compiled(program)


@functools.cache
def unscale(mode: int, source_kind: int, target_kind: int) -> Any:
    """Extras: factor, partial sums, result. The serial call, which comes last, adds up each tensor's blocks."""
    in_place = mode != _ADD and source_kind == target_kind

    def program(job: Any) -> None:
        cells, rows, partial_sums = i64s(job[CELLS]), job[ROWS], f64s(job[FIRST_EXTRA + 1])
        if job[SERIAL]:
            result = f64s(job[FIRST_EXTRA + 2])
            for row in range(rows):
                result[row] = 0.0
            for block in range(job[BLOCKS]):
                result[i32s(job[OWNERS])[block]] += partial_sums[block]
            return
        factor = f32s(job[FIRST_EXTRA])[0]
        while True:
            block = take_block(job)
            if block >= job[BLOCKS]:
                return
            row, start, end = _span(job, block)
            source = cells[SOURCE * rows + row]
            # Told that the two are one, the compiler needs no check for overlap, which would fail.
            target = source if in_place else cells[TARGET * rows + row]
            squares = f32(0)
            for at in range(start, end):
                value = load(source, at, source_kind)
                if mode != _READ:
                    value *= factor
                    if mode == _ADD:
                        value += load(target, at, target_kind)
                    _store(target, at, value, target_kind)
                squares = _add_in_any_order(squares, value * value)
            wide = np.float64(squares)
            if not math.isfinite(wide):  # Either a value is not finite, or only its square is too large for fp32.
                wide = np.float64(0)
                for at in range(start, end):
                    wide += np.float64(load(target, at, target_kind)) ** 2
            partial_sums[block] = wide

    return compiled(program, mode, source_kind, target_kind)


@functools.cache
def update(rule: int, weight_kind: int, grad_kind: int) -> Any:
    """Extras: settings, total. The serial call, which comes last, counts the step."""
    counts = rule == _ADAM or weight_kind != AS_FP32

    def program(job: Any) -> None:
        cells, rows, total = i64s(job[CELLS]), job[ROWS], f64s(job[FIRST_EXTRA + 1])[0]
        if not math.isfinite(total):
            return
        if job[SERIAL]:
            for row in range(rows if counts else 0):
                f32s(cells[STEP * rows + row])[0] += f32(1)
            return
        while True:
            block = take_block(job)
            if block >= job[BLOCKS]:
                return
            row, start, end = _span(job, block)
            group = f64s(job[FIRST_EXTRA] + 8 * SETTINGS * cells[GROUP * rows + row])
            clip = f32(min(group[MAX_NORM] / (math.sqrt(total) + CLIP_EPS), 1.0) * group[SIGN])
            l2, decay, eps, nesterov = f32(group[L2]), f32(group[DECAY]), f32(group[EPS]), group[NESTEROV] != 0
            beta1, beta2, gain1, gain2 = (
                f32(group[BETA1]),
                f32(group[BETA2]),
                f32(1 - group[BETA1]),
                f32(1 - group[BETA2]),
            )
            lr, correction2 = f32(group[LR]), f32(1)
            step = np.float64(f32s(cells[STEP * rows + row])[0]) + 1 if counts else 0.0
            if rule == _ADAM:
                lr = f32(group[LR] / (1 - group[BETA1] ** step))
                correction2 = f32(1 / math.sqrt(1 - group[BETA2] ** step))
            weight, grad = cells[WEIGHT * rows + row], cells[GRAD * rows + row]
            first, second = f32s(cells[FIRST_MOMENT * rows + row]), f32s(cells[SECOND_MOMENT * rows + row])
            for at in range(start, end):
                w = load(weight, at, weight_kind)
                g = load(grad, at, grad_kind) * clip
                g = g + l2 * w if l2 != 0 else g
                if rule == _ADAM:
                    m = first[at] + (g - first[at]) * gain1
                    v = second[at] * beta2 + gain2 * g * g
                    first[at], second[at] = m, v
                    g = m / (np.sqrt(v) * correction2 + eps)
                elif rule != _SGD:
                    m = first[at] * beta1 + g
                    first[at] = m
                    g = g + beta1 * m if nesterov else m
                store_weight(weight, at, w * decay - lr * g, i32(step), weight_kind)

    return compiled(program, rule, weight_kind, grad_kind)


@functools.cache
def update_scale() -> Any:
    """Extras: scale, total, a `ScaleRule` in float64, result."""

    def program(job: Any) -> None:
        scale, rule, result = f32s(job[FIRST_EXTRA]), f64s(job[FIRST_EXTRA + 2]), f32s(job[FIRST_EXTRA + 3])
        new, clean = np.float64(scale[SCALE]), scale[CLEAN_STEPS] + f32(1)
        if not math.isfinite(f64s(job[FIRST_EXTRA + 1])[0]):
            new, clean = min(new, max(new * rule[1], rule[3])), f32(0)
        elif clean >= rule[2]:
            new, clean = max(new, min(new * rule[0], rule[4])), f32(0)
        result[SCALE], result[INVERSE], result[CLEAN_STEPS] = f32(new), f32(1 / np.float64(f32(new))), clean

    return compiled(program)
