"""The Triton programs. `_triton` launches them.

Each program has two paths. A whole, aligned block is unmasked, which lets the compiler use 128-bit loads. A tensor's
last block, and every block of an unaligned tensor, is masked.
"""

# ruff: noqa: N803
import triton
import triton.language as tl

from ampfx.kernels.runtime._triton import narrow, widen
from ampfx.kernels.step import _batches, _rounding, _table
from ampfx.kernels.step._batches import Mode, Rule

READ, ADD = tl.constexpr(int(Mode.READ)), tl.constexpr(int(Mode.ADD))
SGD, ADAM = tl.constexpr(int(Rule.SGD)), tl.constexpr(int(Rule.ADAM))
PLACE_FACTOR, STEP_FACTOR, FIRST_MIX, SECOND_MIX = map(
    tl.constexpr, (_rounding.PLACE_FACTOR, _rounding.STEP_FACTOR, _rounding.FIRST_MIX, _rounding.SECOND_MIX)
)
BF16_LACKS, FP16_LACKS, FP16_SMALLEST_NORMAL = map(
    tl.constexpr, (_rounding.BF16_LACKS, _rounding.FP16_LACKS, _rounding.FP16_SMALLEST_NORMAL)
)
SCALE, INVERSE, CLEAN_STEPS = map(tl.constexpr, (_batches.SCALE, _batches.INVERSE, _batches.CLEAN_STEPS))
SIZE, FIRST_BLOCK, SOURCE, TARGET = map(tl.constexpr, (_table.SIZE, _table.FIRST_BLOCK, _table.SOURCE, _table.TARGET))
WEIGHT, GRAD, STEP, GROUP = map(tl.constexpr, (_table.WEIGHT, _table.GRAD, _table.STEP, _table.GROUP))
FIRST_MOMENT, SECOND_MOMENT = map(tl.constexpr, (_table.FIRST_MOMENT, _table.SECOND_MOMENT))
LR, SIGN, L2, DECAY, BETA1, BETA2, EPS, NESTEROV, MAX_NORM = map(tl.constexpr, range(_table.SETTINGS))
SETTINGS = tl.constexpr(_table.SETTINGS)
CLIP_EPS = tl.constexpr(_batches.CLIP_EPS)

# A row of coefficients starts like a row of settings, with the bias correction in LR and the clip factor in SIGN.
GAIN1, GAIN2, CORRECTION2, COUNT = map(tl.constexpr, range(_table.SETTINGS, _table.SETTINGS + 4))
COEFFICIENTS = tl.constexpr(_table.SETTINGS + 4)


@triton.jit
def is_finite(wide: tl.tensor) -> tl.tensor:
    """For float64, by its exponent bits."""
    return ((wide.to(tl.int64, bitcast=True) >> 52) & 0x7FF) != 0x7FF


@triton.jit
def load(address: tl.tensor, at: tl.tensor, mask: tl.tensor, TYPE: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    pointer = address.to(tl.pointer_type(TYPE))
    if ALIGNED:
        pointer = tl.multiple_of(pointer, 16)
    if mask is None:
        return tl.load(pointer + at)
    else:
        return tl.load(pointer + at, mask=mask, other=0)


@triton.jit
def store(address: tl.tensor, at: tl.tensor, mask: tl.tensor, value: tl.tensor, ALIGNED: tl.constexpr) -> None:
    pointer = address.to(tl.pointer_type(value.dtype))
    if ALIGNED:
        pointer = tl.multiple_of(pointer, 16)
    tl.store(pointer + at, value, mask=mask)


@triton.jit
def hashed(at: tl.tensor, numbers: tl.tensor) -> tl.tensor:
    """`_rounding.hashed`, for the step in a row of coefficients."""
    bits = at.to(tl.int32) * PLACE_FACTOR + tl.load(numbers + COUNT).to(tl.int32) * STEP_FACTOR
    bits = (bits ^ ((bits >> 16) & 0xFFFF)) * FIRST_MIX
    bits = (bits ^ ((bits >> 15) & 0x1FFFF)) * SECOND_MIX
    return bits ^ ((bits >> 16) & 0xFFFF)


@triton.jit
def round_with(value: tl.tensor, noise: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """`_rounding.round_with`."""
    if tl.int16 == TYPE:
        bits = (value.to(tl.int32, bitcast=True) + (noise & BF16_LACKS)) >> 16
        return tl.where(value != value, 0x7FC0, bits).to(tl.int16)
    else:
        shift = tl.where(value < 0, -FP16_SMALLEST_NORMAL, FP16_SMALLEST_NORMAL)
        shift = tl.where(tl.abs(value) < FP16_SMALLEST_NORMAL, shift, 0.0)
        bits = ((value + shift).to(tl.int32, bitcast=True) + (noise & FP16_LACKS)) & (-1 - FP16_LACKS)
        return tl.where(value != value, value, bits.to(tl.float32, bitcast=True) - shift).to(TYPE)


@triton.jit(do_not_specialize=["size"])
def seed(gradient: tl.tensor, scale: tl.tensor, result: tl.tensor, size: tl.int64, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(result + at, tl.load(gradient + at, mask=at < size) * tl.load(scale + SCALE), mask=at < size)


@triton.jit
def _unscale_block(
    source: tl.tensor,
    target: tl.tensor,
    at: tl.tensor,
    mask: tl.tensor,
    factor: tl.tensor,
    MODE: tl.constexpr,
    SOURCE_TYPE: tl.constexpr,
    TARGET_TYPE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    value = widen(load(source, at, mask, SOURCE_TYPE, ALIGNED))
    if MODE != READ:
        value *= tl.load(factor)
        if MODE == ADD:
            value += widen(load(target, at, mask, TARGET_TYPE, ALIGNED))
        store(target, at, mask, narrow(value, TARGET_TYPE), ALIGNED)
    squares = tl.sum(value * value).to(tl.float64)
    if not is_finite(squares):  # Either a value is not finite, or only its square is too large for fp32.
        squares = tl.sum(value.to(tl.float64) * value.to(tl.float64))
    return squares


@triton.jit(do_not_specialize=["rows"])
def unscale(
    cells: tl.tensor,
    owners: tl.tensor,
    factor: tl.tensor,
    partial_sums: tl.tensor,
    rows: tl.int32,
    MODE: tl.constexpr,
    SOURCE_TYPE: tl.constexpr,
    TARGET_TYPE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    block = tl.program_id(0)
    row = cells + tl.load(owners + block)
    size = tl.load(row + SIZE * rows)
    start = (block - tl.load(row + FIRST_BLOCK * rows)) * BLOCK
    source, target = tl.load(row + SOURCE * rows), tl.load(row + TARGET * rows)
    at = start + tl.arange(0, BLOCK)
    if (start + BLOCK <= size) & ((source | target) % 16 == 0):
        squares = _unscale_block(source, target, at, None, factor, MODE, SOURCE_TYPE, TARGET_TYPE, True)
    else:
        squares = _unscale_block(source, target, at, at < size, factor, MODE, SOURCE_TYPE, TARGET_TYPE, False)
    tl.store(partial_sums + block, squares)


@triton.jit(do_not_specialize=["rows"])
def sum_blocks(
    cells: tl.tensor,
    partial_sums: tl.tensor,
    squares: tl.tensor,
    rows: tl.int32,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Each tensor's partial sums, added in a fixed order: atomics would make a resumed run differ."""
    row = tl.program_id(0)
    block = tl.load(cells + FIRST_BLOCK * rows + row)
    end = block + tl.cdiv(tl.load(cells + SIZE * rows + row), BLOCK)
    sums = tl.zeros([WIDTH], tl.float64)
    while block < end:
        at = block + tl.arange(0, WIDTH)
        sums += tl.load(partial_sums + at, mask=at < end, other=0.0)
        block += WIDTH
    tl.store(squares + row, tl.sum(sums))


@triton.jit(do_not_specialize=["rows"])
def advance(
    cells: tl.tensor,
    settings: tl.tensor,
    total: tl.tensor,
    coefficients: tl.tensor,
    rows: tl.int32,
    RULE: tl.constexpr,
    COUNTS: tl.constexpr,
) -> None:
    """Count one tensor's step, and work out its coefficients in float64."""
    squares = tl.load(total)
    if is_finite(squares):
        row = tl.program_id(0)
        group = settings + tl.load(cells + GROUP * rows + row) * SETTINGS
        result = coefficients + row * COEFFICIENTS
        for column in tl.static_range(L2, MAX_NORM):
            tl.store(result + column, tl.load(group + column).to(tl.float32))
        clip = tl.minimum(tl.load(group + MAX_NORM) / (tl.sqrt(squares) + CLIP_EPS), 1.0)
        tl.store(result + SIGN, (clip * tl.load(group + SIGN)).to(tl.float32))
        lr = tl.load(group + LR)
        if COUNTS:
            # One thread makes a scalar atomic and shares its result. With a load and a store, the others would race it.
            counter = tl.load(cells + STEP * rows + row).to(tl.pointer_type(tl.float32))
            step = tl.atomic_add(counter, 1.0).to(tl.float64) + 1.0
            tl.store(result + COUNT, step.to(tl.float32))
        if RULE == ADAM:
            beta1, beta2 = tl.load(group + BETA1), tl.load(group + BETA2)
            lr = lr / (1.0 - tl.exp(tl.log(beta1) * step))
            tl.store(result + GAIN1, (1.0 - beta1).to(tl.float32))
            tl.store(result + GAIN2, (1.0 - beta2).to(tl.float32))
            tl.store(result + CORRECTION2, (1.0 / tl.sqrt(1.0 - tl.exp(tl.log(beta2) * step))).to(tl.float32))
        tl.store(result + LR, lr.to(tl.float32))


@triton.jit
def _update_block(
    weight: tl.tensor,
    grad: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    start: tl.tensor,
    at: tl.tensor,
    mask: tl.tensor,
    numbers: tl.tensor,
    RULE: tl.constexpr,
    WEIGHT_TYPE: tl.constexpr,
    GRAD_TYPE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    # With the start in the addresses, the offsets are 32 bits wide. Wider ones spill registers.
    weight += start * (WEIGHT_TYPE.primitive_bitwidth // 8)
    grad += start * (GRAD_TYPE.primitive_bitwidth // 8)
    first, second = first + start * 4, second + start * 4
    w = widen(load(weight, at, mask, WEIGHT_TYPE, ALIGNED))
    g = widen(load(grad, at, mask, GRAD_TYPE, ALIGNED)) * tl.load(numbers + SIGN)
    l2 = tl.load(numbers + L2)
    g = tl.where(l2 != 0, g + l2 * w, g)
    if RULE == ADAM:
        m = load(first, at, mask, tl.float32, ALIGNED)
        m += (g - m) * tl.load(numbers + GAIN1)
        v = load(second, at, mask, tl.float32, ALIGNED) * tl.load(numbers + BETA2) + tl.load(numbers + GAIN2) * g * g
        store(first, at, mask, m, ALIGNED)
        store(second, at, mask, v, ALIGNED)
        g = tl.div_rn(m, tl.sqrt_rn(v) * tl.load(numbers + CORRECTION2) + tl.load(numbers + EPS))
    elif RULE != SGD:
        momentum = tl.load(numbers + BETA1)
        m = load(first, at, mask, tl.float32, ALIGNED) * momentum + g
        store(first, at, mask, m, ALIGNED)
        g = tl.where(tl.load(numbers + NESTEROV) != 0, g + momentum * m, m)
    w = w * tl.load(numbers + DECAY) - tl.load(numbers + LR) * g
    if tl.float32 != WEIGHT_TYPE:
        w = round_with(w, hashed(start.to(tl.int32) + at, numbers), WEIGHT_TYPE)
    store(weight, at, mask, w, ALIGNED)


@triton.jit(do_not_specialize=["rows"])
def update(
    cells: tl.tensor,
    owners: tl.tensor,
    coefficients: tl.tensor,
    total: tl.tensor,
    rows: tl.int32,
    RULE: tl.constexpr,
    WEIGHT_TYPE: tl.constexpr,
    GRAD_TYPE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    if is_finite(tl.load(total)):
        block = tl.program_id(0)
        owner = tl.load(owners + block)
        row, numbers = cells + owner, coefficients + owner * COEFFICIENTS
        size = tl.load(row + SIZE * rows)
        start = (block - tl.load(row + FIRST_BLOCK * rows)) * BLOCK
        weight, grad = tl.load(row + WEIGHT * rows), tl.load(row + GRAD * rows)
        first, second = tl.load(row + FIRST_MOMENT * rows), tl.load(row + SECOND_MOMENT * rows)
        at = tl.arange(0, BLOCK)
        if (start + BLOCK <= size) & ((weight | grad | first | second) % 16 == 0):
            _update_block(weight, grad, first, second, start, at, None, numbers, RULE, WEIGHT_TYPE, GRAD_TYPE, True)
        else:
            mask = at < tl.minimum(size - start, BLOCK).to(tl.int32)
            _update_block(weight, grad, first, second, start, at, mask, numbers, RULE, WEIGHT_TYPE, GRAD_TYPE, False)


@triton.jit
def update_scale(scale: tl.tensor, total: tl.tensor, rule: tl.tensor, result: tl.tensor) -> None:
    """`rule` holds a `ScaleRule` in float64."""
    finite = is_finite(tl.load(total))
    old = tl.load(scale + SCALE).to(tl.float64)
    clean = tl.where(finite, tl.load(scale + CLEAN_STEPS) + 1.0, 0.0)
    grow = clean.to(tl.float64) >= tl.load(rule + 2)
    grown = tl.maximum(old, tl.minimum(old * tl.load(rule), tl.load(rule + 4)))
    reduced = tl.minimum(old, tl.maximum(old * tl.load(rule + 1), tl.load(rule + 3)))
    new = tl.where(finite, tl.where(grow, grown, old), reduced).to(tl.float32)
    tl.store(result + SCALE, new)
    tl.store(result + INVERSE, (1.0 / new.to(tl.float64)).to(tl.float32))
    tl.store(result + CLEAN_STEPS, tl.where(grow, 0.0, clean))
