"""Multiplies two rows of squares into 32 by 32 sums, with the best instructions that the CPU has.

With any of them each product is exact, and the sums are in fp32. Those for bf16 take denormal numbers for zeros.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from ampfx import _torch
from ampfx.kernels._numba_jobs import CPU_NAME, FEATURES
from ampfx.kernels._numba_lanes import _F32, _I8, _I16, _I32, _I64, LANES, _all, _call, _repeated, _vector
from ampfx.kernels._numba_squares import ROW, SIDE, SQUARE, TILE, pointer, statement

WIDENED, PAIRS, TILES = range(3)
"""The engines: fp32 multiply-adds on widened numbers, AVX-512's `vdpbf16ps`, and AMX."""
HAS_PAIRS, HAS_TILES = "+avx512bf16" in FEATURES, "+amx-bf16" in FEATURES
SUM_ROW, SUMS = 4 * SIDE, 4 * SIDE * SIDE
"""The bytes of a row of sums, and of all 32."""
_HEIGHT = LANES // 2  # The rows of two vectors that fill half of the registers.
_SHAPES = bytes([1, *[0] * 15, *[ROW, 0] * 8, *[0] * 16, *[TILE // ROW] * 8, *[0] * 8])  # Eight whole tiles.


def engines() -> list[int]:
    """Those that this CPU has, with the fastest last. Only on AMD's cores do pairs outrun fp32 multiply-adds."""
    vectors = [WIDENED, *[PAIRS] * HAS_PAIRS]
    return vectors[:: 1 if CPU_NAME.startswith("znver") else -1] + [TILES] * (HAS_TILES and _torch.may_use_amx())


@contextlib.contextmanager
def _live_steps(builder: Any, live: Any, left: Any, right: Any, size: int) -> Iterator[list[Any]]:
    """A loop over the set bits of `live`, which gives both operands' squares."""
    rest = cgutils.alloca_once_value(builder, live)
    test, body, done = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    bits = builder.load(rest)
    builder.cbranch(builder.icmp_signed("!=", bits, _I64(0)), body, done)
    builder.position_at_end(body)
    builder.store(builder.and_(bits, builder.sub(bits, _I64(1))), rest)
    offset = builder.mul(builder.cttz(bits, cgutils.true_bit), _I64(size))
    yield [builder.add(left, offset), builder.add(right, offset)]
    builder.branch(test)
    builder.position_at_end(done)


def _add_products(builder: Any, total: Any, left: Any, right: Any, engine: int) -> Any:
    if engine == WIDENED:
        return _call(builder, f"llvm.fmuladd.v{LANES}f32", total.type, left, right, total)
    words = (builder.bitcast(each, _vector(_I32)) for each in (left, right))
    return _call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, *words)


def _with_vectors(
    builder: Any, engine: int, left: Any, right: Any, live: Any, before: Any, sums: Any, rows: Any
) -> None:
    vector, planes = _vector(_F32), 2 if engine == WIDENED else 1
    totals = [[cgutils.alloca_once(builder, vector) for _ in range(2)] for _ in range(_HEIGHT)]
    cells = [(total, row * SUM_ROW + 4 * LANES * at) for row, own in enumerate(totals) for at, total in enumerate(own)]
    with (
        cgutils.for_range_slice(builder, _I64(0), _I64(SIDE), _I64(2 * LANES)) as (column, _),
        cgutils.for_range_slice(builder, _I64(0), rows, _I64(_HEIGHT)) as (top, _),
    ):
        corner = builder.add(builder.mul(top, _I64(SUM_ROW)), builder.mul(column, _I64(4)))
        for total, _ in cells:
            builder.store(_all(_F32, 0), total)
        with builder.if_then(builder.icmp_signed("!=", before, _I64(0))):
            for total, at in cells:
                builder.store(builder.load(pointer(builder, builder.add(before, corner), at, vector), align=4), total)
        starts = builder.add(left, builder.mul(top, _I64(ROW))), builder.add(right, builder.mul(column, _I64(ROW)))
        with (
            _live_steps(builder, live, *starts, planes * SQUARE) as (one, other),
            cgutils.for_range_slice(builder, _I64(0), _I64(planes * SQUARE), _I64(SQUARE)) as (plane, _),
            cgutils.for_range(builder, _I64(TILE // ROW)) as word,
        ):
            line = builder.add(builder.add(other, plane), builder.mul(word.index, _I64(ROW)))
            first = builder.add(builder.add(one, plane), builder.mul(word.index, _I64(4)))
            offsets = 0, TILE if LANES == 16 else 4 * LANES
            columns = [builder.load(pointer(builder, line, at, vector), align=4 * LANES) for at in offsets]
            for row, own in enumerate(totals):
                words = _repeated(builder, builder.load(pointer(builder, first, row * ROW, _F32)))
                for total, each in zip(own, columns, strict=True):
                    builder.store(_add_products(builder, builder.load(total), words, each, engine), total)
        for total, at in cells:
            builder.store(builder.load(total), pointer(builder, builder.add(sums, corner), at, vector), align=4)


def _amx(builder: Any, name: str, *args: Any) -> None:
    _call(builder, f"llvm.x86.{name}", ir.VoidType(), *(_I8(arg) if isinstance(arg, int) else arg for arg in args))


def _with_tiles(builder: Any, left: Any, right: Any, live: Any, before: Any, sums: Any) -> None:
    """Registers 0 to 3 hold the sums, 4 and 5 the left square, and 6 and 7 the right one."""
    corners = list(enumerate((0, ROW, SUMS // 2, SUMS // 2 + ROW)))

    def move(name: str, register: int, address: Any, offset: int, stride: int = ROW) -> None:
        _amx(builder, name, register, pointer(builder, address, offset, _I8), _I64(stride))

    with builder.if_else(builder.icmp_signed("==", before, _I64(0))) as (fresh, begun):
        with fresh:
            for register, _ in corners:
                _amx(builder, "tilezero", register)
        with begun:
            for register, corner in corners:
                move("tileloadd64", register, before, corner, SUM_ROW)
    with _live_steps(builder, live, left, right, SQUARE) as (one, other):
        move("tileloadd64", 4, one, 0)
        move("tileloadd64", 6, other, 0)
        _amx(builder, "tdpbf16ps", 0, 4, 6)
        move("tileloadd64", 7, other, TILE)
        _amx(builder, "tdpbf16ps", 1, 4, 7)
        move("tileloadd64", 5, one, TILE)
        _amx(builder, "tdpbf16ps", 2, 5, 6)
        _amx(builder, "tdpbf16ps", 3, 5, 7)
    for register, corner in corners:
        move("tilestored64", register, sums, corner, SUM_ROW)


@intrinsic
def multiply(typing: Any, engine: Any, left: Any, right: Any, live: Any, before: Any, sums: Any, rows: Any) -> Any:
    """`sums = before + left @ right` for at least `rows` rows, over the squares whose bits are set in `live`.

    The address 0 stands for zeros.
    """

    def emit(builder: Any, engine: Any, left: Any, right: Any, live: Any, before: Any, sums: Any, rows: Any) -> None:
        for each in (WIDENED, *[PAIRS] * HAS_PAIRS, *[TILES] * HAS_TILES):
            with builder.if_then(builder.icmp_signed("==", engine, _I64(each))):
                if each == TILES:
                    _with_tiles(builder, left, right, live, before, sums)
                else:
                    _with_vectors(builder, each, left, right, live, before, sums, rows)

    return statement(emit)


@intrinsic
def take_tiles(typing: Any, saved: Any) -> Any:
    """Set up this thread's AMX registers, and save their earlier shapes in 64 bytes."""

    def emit(builder: Any, saved: Any) -> None:
        if HAS_TILES:
            shapes = cgutils.global_constant(builder, "ampfx_tile_shapes", cgutils.make_bytearray(_SHAPES))
            _amx(builder, "sttilecfg", pointer(builder, saved, 0, _I8))
            _amx(builder, "ldtilecfg", builder.bitcast(shapes, _I8.as_pointer()))

    return statement(emit)


@intrinsic
def give_tiles_back(typing: Any, saved: Any) -> Any:
    def emit(builder: Any, saved: Any) -> None:
        if HAS_TILES:
            _amx(builder, "ldtilecfg", pointer(builder, saved, 0, _I8))

    return statement(emit)


@intrinsic
def round_row(typing: Any, sums: Any, to: Any) -> Any:
    """Write 32 sums as bf16, with the instruction that comes with `PAIRS` and `TILES`."""

    def emit(builder: Any, sums: Any, to: Any) -> None:
        if HAS_PAIRS:
            halves = [builder.load(pointer(builder, sums, at, _vector(_F32)), align=4) for at in (ROW, 0)]
            row = _call(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", ir.VectorType(_I16, SIDE), *halves)
            builder.store(row, pointer(builder, to, 0, row.type), align=1)

    return statement(emit)
