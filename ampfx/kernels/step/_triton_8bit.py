"""The Triton program that updates weights with 8-bit moments. `_moment_codes` describes them.

A program takes several groups, one in each row of its tile. Its loads are wide if the width is a multiple of 16.
"""

# ruff: noqa: N803
import triton
import triton.language as tl

from ampfx.kernels.runtime._triton import widen
from ampfx.kernels.step import _moment_codes as codes
from ampfx.kernels.step import _table
from ampfx.kernels.step._triton_programs import (
    BETA2,
    COEFFICIENTS,
    CORRECTION2,
    DECAY,
    EPS,
    FIRST_BLOCK,
    FIRST_MOMENT,
    GAIN1,
    GAIN2,
    GRAD,
    L2,
    LR,
    SECOND_MOMENT,
    SIGN,
    SIZE,
    WEIGHT,
    hashed,
    is_finite,
    load,
    round_with,
    store,
)

GROUP_SCALES, WIDTH = tl.constexpr(_table.GROUP_SCALES), tl.constexpr(_table.WIDTH)
GROUP, SCALES, MOST_RATIO, TOP_CODE, NARROWEST_RANGE = map(
    tl.constexpr, (codes.GROUP, codes.SCALES, codes.MOST_RATIO, codes.TOP_CODE, codes.NARROWEST_RANGE)
)
SHARE_OF_EPS, LARGEST_GRADIENT = tl.constexpr(codes.SHARE_OF_EPS), tl.constexpr(codes.LARGEST_GRADIENT)
LARGEST_RATIO, LARGEST_ROOT, SMALLEST_ROOT = map(tl.constexpr, range(codes.SCALES))


@triton.jit
def _roots(code: tl.tensor, top: tl.tensor, pitch: tl.tensor) -> tl.tensor:
    return tl.where(code == 0, 0, top - (TOP_CODE - code) * pitch).to(tl.float32, bitcast=True)


@triton.jit
def _encode(m: tl.tensor, root: tl.tensor, noise: tl.tensor, eps: tl.tensor) -> tuple[tl.tensor, ...]:
    """The two codes and the three scales."""
    high = (noise >> 16) & 0xFFFF
    bits = root.to(tl.int32, bitcast=True)
    top = tl.max(bits, 1, keep_dims=True)
    floor = tl.minimum(top - NARROWEST_RANGE, (eps * SHARE_OF_EPS).to(tl.int32, bitcast=True))
    bottom = tl.maximum(tl.min(tl.where(bits == 0, top, bits), 1, keep_dims=True), floor)
    pitch = (top - bottom) // (TOP_CODE - 1) + 1
    rungs = (top - tl.maximum(bits, bottom)).to(tl.float32) * (1.0 / pitch.to(tl.float32))
    rungs = (rungs + high.to(tl.float32) * (1 / 65536)).to(tl.int32)
    second = tl.where(bits == 0, 0, TOP_CODE - tl.minimum(rungs, TOP_CODE - 1))
    ratios = tl.where(bits == 0, 0.0, m) / tl.where(bits == 0, 1.0, _roots(second, top, pitch))
    ratio = tl.max(tl.abs(ratios), 1, keep_dims=True)
    gain = tl.where(ratio > 2.0**-100, MOST_RATIO / tl.maximum(ratio, 2.0**-100), 0.0)
    first = tl.floor(ratios * gain + (noise & 0xFFFF).to(tl.float32) * (1 / 65536)).to(tl.int32)
    return tl.maximum(tl.minimum(first, MOST_RATIO), -MOST_RATIO).to(tl.int8), second.to(tl.uint8), ratio, top, bottom


@triton.jit
def _update_groups(
    row: tl.tensor,
    rows: tl.int32,
    group: tl.tensor,
    width: tl.tensor,
    numbers: tl.tensor,
    WEIGHT_TYPE: tl.constexpr,
    GRAD_TYPE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    if ALIGNED:
        width = width // 16 * 16  # Now the compiler knows it too.
    in_row, exists = tl.cdiv(width, GROUP).to(tl.int32), group < tl.load(row + SIZE * rows)
    column = (group % in_row).to(tl.int64) * GROUP + tl.arange(0, GROUP)[None, :]
    at, mask = (group // in_row) * width + column, exists & (column < width)
    weight = tl.load(row + WEIGHT * rows)
    first, second = tl.load(row + FIRST_MOMENT * rows), tl.load(row + SECOND_MOMENT * rows)
    scales = tl.load(row + GROUP_SCALES * rows).to(tl.pointer_type(tl.int32)) + group.to(tl.int64) * SCALES

    top = tl.load(scales + LARGEST_ROOT, mask=exists, other=0)
    pitch = (top - tl.load(scales + SMALLEST_ROOT, mask=exists, other=0)) // (TOP_CODE - 1) + 1
    unit = tl.load(scales + LARGEST_RATIO, mask=exists, other=0).to(tl.float32, bitcast=True) * (1 / MOST_RATIO)
    root = _roots(load(second, at, mask, tl.uint8, ALIGNED).to(tl.int32), top, pitch)
    m = load(first, at, mask, tl.int8, ALIGNED).to(tl.float32) * unit * root

    w = widen(load(weight, at, mask, WEIGHT_TYPE, ALIGNED))
    g = widen(load(tl.load(row + GRAD * rows), at, mask, GRAD_TYPE, ALIGNED)) * tl.load(numbers + SIGN)
    l2 = tl.load(numbers + L2)
    g = tl.where(l2 != 0, g + l2 * w, g)
    g = tl.where(g > LARGEST_GRADIENT, LARGEST_GRADIENT, tl.where(g < -LARGEST_GRADIENT, -LARGEST_GRADIENT, g))
    m += (g - m) * tl.load(numbers + GAIN1)
    root = tl.sqrt_rn(root * root * tl.load(numbers + BETA2) + tl.load(numbers + GAIN2) * g * g)
    change = tl.div_rn(m, root * tl.load(numbers + CORRECTION2) + tl.load(numbers + EPS))
    w = w * tl.load(numbers + DECAY) - tl.load(numbers + LR) * change
    noise = hashed(at, numbers)
    if tl.float32 != WEIGHT_TYPE:
        w = round_with(w, noise, WEIGHT_TYPE)
    store(weight, at, mask, w, ALIGNED)

    ratio_codes, root_codes, ratio, top, bottom = _encode(m, root, noise, tl.load(numbers + EPS))
    tl.debug_barrier()  # Several threads read each scale, and one writes it.
    store(first, at, mask, ratio_codes, ALIGNED)
    store(second, at, mask, root_codes, ALIGNED)
    tl.store(scales + LARGEST_RATIO, ratio.to(tl.int32, bitcast=True), mask=exists)
    tl.store(scales + LARGEST_ROOT, top, mask=exists)
    tl.store(scales + SMALLEST_ROOT, bottom, mask=exists)


@triton.jit(do_not_specialize=["rows"])
def update(
    cells: tl.tensor,
    owners: tl.tensor,
    coefficients: tl.tensor,
    total: tl.tensor,
    rows: tl.int32,
    WEIGHT_TYPE: tl.constexpr,
    GRAD_TYPE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    if is_finite(tl.load(total)):
        block = tl.program_id(0)
        owner = tl.load(owners + block)
        row, numbers = cells + owner, coefficients + owner * COEFFICIENTS
        earliest = (block - tl.load(row + FIRST_BLOCK * rows).to(tl.int32)) * (BLOCK // GROUP)
        group = earliest + tl.arange(0, BLOCK // GROUP)[:, None]
        width = tl.load(row + WIDTH * rows)
        offsets = width
        for column in tl.static_range(WEIGHT, SECOND_MOMENT + 1):
            offsets |= tl.load(row + column * rows)
        if offsets % 16 == 0:
            _update_groups(row, rows, group, width, numbers, WEIGHT_TYPE, GRAD_TYPE, True)
        else:
            _update_groups(row, rows, group, width, numbers, WEIGHT_TYPE, GRAD_TYPE, False)
