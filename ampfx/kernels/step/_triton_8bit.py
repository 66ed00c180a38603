"""The Triton program that updates weights with 8-bit moments. `_moment_codes` describes them.

It moves 16 bytes for each weight where the fp32 update moves 28, so its speed depends on its arithmetic, and on how
many programs fit on a multiprocessor. A tile is (parts of a group, groups, columns). The parts are so narrow that a
thread holds the same elements of each tensor, whatever its dtype, and nothing passes through shared memory.
"""

# ruff: noqa: N803, N806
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
def _inverse(positive: tl.tensor) -> tl.tensor:
    """To a few units in the last place, in a quarter of a division's instructions."""
    root = tl.rsqrt(positive)
    return root * root


@triton.jit
def _largest(tile: tl.tensor) -> tl.tensor:
    return tl.max(tl.max(tile, 0, keep_dims=True), 2, keep_dims=True)


@triton.jit
def _encode(m: tl.tensor, root: tl.tensor, noise: tl.tensor, eps: tl.tensor) -> tuple[tl.tensor, ...]:
    """The two codes and the three scales."""
    high = (noise >> 16) & 0xFFFF
    bits = root.to(tl.int32, bitcast=True)
    top = _largest(bits)
    floor = tl.minimum(top - NARROWEST_RANGE, (eps * SHARE_OF_EPS).to(tl.int32, bitcast=True))
    bottom = tl.maximum(top - _largest(tl.where(bits == 0, 0, top - bits)), floor)
    pitch = (top - bottom) // (TOP_CODE - 1) + 1
    rungs = (top - tl.maximum(bits, bottom)).to(tl.float32) * (1.0 / pitch.to(tl.float32))
    rungs = tl.minimum((rungs + high.to(tl.float32) * (1 / 65536)).to(tl.int32), TOP_CODE - 1)
    decoded = tl.where(bits == 0, 1.0, (top - rungs * pitch).to(tl.float32, bitcast=True))
    ratios = tl.where(bits == 0, 0.0, m * _inverse(decoded))
    ratio = _largest(tl.abs(ratios))
    gain = tl.where(ratio > 2.0**-100, MOST_RATIO / tl.maximum(ratio, 2.0**-100), 0.0)
    first = tl.floor(ratios * gain + (noise & 0xFFFF).to(tl.float32) * (1 / 65536)).to(tl.int32)
    first, second = tl.maximum(tl.minimum(first, MOST_RATIO), -MOST_RATIO), tl.where(bits == 0, 0, TOP_CODE - rungs)
    return first.to(tl.int8), second.to(tl.uint8), ratio, top, bottom


@triton.jit
def _update_groups(
    row: tl.tensor,
    rows: tl.int32,
    earliest: tl.tensor,
    width: tl.tensor,
    numbers: tl.tensor,
    WEIGHT_TYPE: tl.constexpr,
    GRAD_TYPE: tl.constexpr,
    GROUPS: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = 2 if ALIGNED and tl.float32 == GRAD_TYPE else 1
    if ALIGNED:
        width = width // 16 * 16  # Now the compiler knows it too.
    in_row, group = tl.cdiv(width, GROUP), tl.arange(0, GROUPS)[None, :, None]
    exists = group < (tl.load(row + SIZE * rows) - earliest).to(tl.int32)
    # With the first group's row in the addresses, the offsets are 32 bits wide.
    start, place = (earliest // in_row).to(tl.int64) * width, earliest % in_row + group
    column = place % in_row * GROUP + tl.arange(0, PARTS)[:, None, None] * (GROUP // PARTS)
    column += tl.max_contiguous(tl.arange(0, GROUP // PARTS), 8 // PARTS)[None, None, :]
    at, mask = place // in_row * width + column, exists & (column < width)
    weight = tl.load(row + WEIGHT * rows) + start * (WEIGHT_TYPE.primitive_bitwidth // 8)
    grad = tl.load(row + GRAD * rows) + start * (GRAD_TYPE.primitive_bitwidth // 8)
    first, second = tl.load(row + FIRST_MOMENT * rows) + start, tl.load(row + SECOND_MOMENT * rows) + start
    scales = tl.load(row + GROUP_SCALES * rows).to(tl.pointer_type(tl.int32)) + earliest.to(tl.int64) * SCALES
    scales += group * SCALES

    w, g = widen(load(weight, at, mask, WEIGHT_TYPE, ALIGNED)), widen(load(grad, at, mask, GRAD_TYPE, ALIGNED))
    ratio_codes, root_codes = load(first, at, mask, tl.int8, ALIGNED), load(second, at, mask, tl.uint8, ALIGNED)
    top = tl.load(scales + LARGEST_ROOT, mask=exists, other=0)
    pitch = (top - tl.load(scales + SMALLEST_ROOT, mask=exists, other=0)) // (TOP_CODE - 1) + 1
    unit = tl.load(scales + LARGEST_RATIO, mask=exists, other=0).to(tl.float32, bitcast=True) * (1 / MOST_RATIO)
    root = _roots(root_codes.to(tl.int32), top, pitch)
    m = ratio_codes.to(tl.float32) * unit * root

    g, l2 = g * tl.load(numbers + SIGN), tl.load(numbers + L2)
    g = tl.clamp(tl.where(l2 != 0, g + l2 * w, g), -LARGEST_GRADIENT, LARGEST_GRADIENT, tl.PropagateNan.ALL)
    m += (g - m) * tl.load(numbers + GAIN1)
    root = tl.sqrt(root * root * tl.load(numbers + BETA2) + tl.load(numbers + GAIN2) * g * g)
    change = m * _inverse(root * tl.load(numbers + CORRECTION2) + tl.load(numbers + EPS))
    w = w * tl.load(numbers + DECAY) - tl.load(numbers + LR) * change
    noise = hashed(start.to(tl.int32) + at, numbers)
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
        offsets = tl.load(row + WIDTH * rows)
        width = offsets.to(tl.int32)
        for column in tl.static_range(WEIGHT, SECOND_MOMENT + 1):
            offsets |= tl.load(row + column * rows)
        if offsets % 16 == 0:
            _update_groups(row, rows, earliest, width, numbers, WEIGHT_TYPE, GRAD_TYPE, BLOCK // GROUP, True)
        else:  # An address for each element would take more registers than the other path needs.
            end = earliest + BLOCK // GROUP
            while earliest < end:
                _update_groups(row, rows, earliest, width, numbers, WEIGHT_TYPE, GRAD_TYPE, BLOCK // GROUP // 4, False)
                earliest += BLOCK // GROUP // 4
