"""Lays out the operands of a bf16 matrix product in squares of 32 by 32 numbers, for Numba programs.

A square is two tiles, each of 16 rows of 16 words. A word holds two numbers that are neighbours in the sum. In the left
operand the sum runs along a tile's rows, and in the right one down its columns, which is how AMX wants them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ampfx.kernels._numba_lanes import _I16, _I32, _I64, _call

SIDE, ROW, TILE, SQUARE = 32, 64, 1024, 2048
"""The numbers of a side, and the bytes of a tile's row, a tile and a square."""
_NUMBERS, _WORDS = ir.VectorType(_I16, SIDE), ir.VectorType(_I32, SIDE // 2)


def statement(emit: Callable[..., None]) -> Any:
    """What `intrinsic` wants for `emit(builder, *integers)`, which gives no value."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        emit(builder, *args)
        return context.get_dummy_value()

    return types.none(*[types.int64] * (emit.__code__.co_argcount - 1)), generate


def pointer(builder: Any, address: Any, offset: int, kind: Any) -> Any:
    return builder.inttoptr(builder.add(address, _I64(offset)), kind.as_pointer())


def _shuffled(builder: Any, one: Any, other: Any, places: list[int]) -> Any:
    return builder.shuffle_vector(one, other, ir.Constant(ir.VectorType(_I32, len(places)), places))


def _first(builder: Any, count: Any) -> Any:
    """A mask for fewer than 32 numbers."""
    bits = builder.trunc(builder.sub(builder.shl(_I64(1), count), _I64(1)), _I32)
    return builder.bitcast(bits, ir.VectorType(ir.IntType(1), SIDE))


def _line(builder: Any, address: Any, count: Any) -> Any:
    """32 numbers, of which those from `count` on are zeros and are not read."""
    result, source = cgutils.alloca_once(builder, _NUMBERS), pointer(builder, address, 0, _NUMBERS)
    with builder.if_else(builder.icmp_signed(">=", count, _I64(SIDE)), likely=True) as (whole, tail):
        with whole:
            builder.store(builder.load(source, align=1), result)
        with tail:
            mask, zeros = _first(builder, count), ir.Constant(_NUMBERS, None)
            builder.store(_call(builder, "llvm.masked.load.v32i16.p0", _NUMBERS, source, _I32(1), mask, zeros), result)
    return builder.load(result)


@intrinsic
def lay_along(typing: Any, line: Any, count: Any, to: Any) -> Any:
    """One row of a tile, from a line along which the sum runs."""

    def emit(builder: Any, line: Any, count: Any, to: Any) -> None:
        builder.store(_line(builder, line, count), pointer(builder, to, 0, _NUMBERS), align=ROW)

    return statement(emit)


@intrinsic
def lay_across(typing: Any, one: Any, other: Any, count: Any, to: Any) -> Any:
    """One row of both tiles, from two lines that are neighbours in the sum."""

    def emit(builder: Any, one: Any, other: Any, count: Any, to: Any) -> None:
        lines = _line(builder, one, count), _line(builder, other, count)
        for tile in range(2):
            places = [tile * SIDE // 2 + at // 2 + at % 2 * SIDE for at in range(SIDE)]
            builder.store(_shuffled(builder, *lines, places), pointer(builder, to, tile * TILE, _NUMBERS), align=ROW)

    return statement(emit)


@intrinsic
def copy_line(typing: Any, row: Any, count: Any, to: Any) -> Any:
    """Write `count` numbers of a tile's row."""

    def emit(builder: Any, row: Any, count: Any, to: Any) -> None:
        numbers, target = builder.load(pointer(builder, row, 0, _NUMBERS), align=ROW), pointer(builder, to, 0, _NUMBERS)
        with builder.if_else(builder.icmp_signed(">=", count, _I64(SIDE))) as (whole, tail):
            with whole:
                builder.store(numbers, target, align=1)
            with tail:
                mask = _first(builder, count)
                _call(builder, "llvm.masked.store.v32i16.p0", ir.VoidType(), numbers, target, _I32(1), mask)

    return statement(emit)


@intrinsic
def on_stack(typing: Any) -> Any:
    """The address of a square that lasts until the function returns."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ptrtoint(cgutils.alloca_once(builder, _NUMBERS, SQUARE // ROW), _I64)

    return types.int64(), generate


@intrinsic
def transpose(typing: Any, tile: Any) -> Any:
    """A tile's words, in place."""

    def emit(builder: Any, tile: Any) -> None:
        places = [pointer(builder, tile, at, _WORDS) for at in range(0, TILE, ROW)]
        rows, side = [builder.load(place, align=ROW) for place in places], range(len(places))
        for step in (1, 2, 4, 8):  # Swap the off-diagonal blocks of this size.
            upper = [len(side) + at - step if at & step else at for at in side]
            lower = [len(side) + at if at & step else at + step for at in side]
            rows = [_shuffled(builder, rows[at & ~step], rows[at | step], lower if at & step else upper) for at in side]
        for row, place in zip(rows, places, strict=True):
            builder.store(row, place, align=ROW)

    return statement(emit)


@intrinsic(prefer_literal=True)
def regroup(typing: Any, pixels: Any, planes: Any, stride: Any, count: Any, to_planes: Any) -> Any:
    """Copy 32 dense groups of `count` numbers into `count` lines that are `stride` bytes apart, or back."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        size = count.literal_value
        dense = [pointer(builder, args[0], at * ROW, _NUMBERS) for at in range(size)]
        starts = (builder.add(args[1], builder.mul(args[2], _I64(at))) for at in range(size))
        apart = [pointer(builder, start, 0, _NUMBERS) for start in starts]
        sources, targets, across = (dense, apart, SIDE) if to_planes.literal_value else (apart, dense, size)
        lines = [builder.load(source, align=1) for source in sources]
        for index, target in enumerate(targets):
            places = range(index * SIDE, (index + 1) * SIDE)
            origins = [divmod(at % across * (SIDE * size // across) + at // across, SIDE) for at in places]
            result = lines[0]
            for line in sorted({line for line, _ in origins}):
                taken = [SIDE + lane if own == line else at for at, (own, lane) in enumerate(origins)]
                result = _shuffled(builder, result, lines[line], taken)
            builder.store(result, target, align=1)
        return context.get_dummy_value()

    return types.none(*[types.int64] * 3, count, to_planes), generate


@intrinsic
def widen(typing: Any, row: Any) -> Any:
    """Make each word of a row its first number in fp32, and put the second at the same place in the next square."""

    def emit(builder: Any, row: Any) -> None:
        first, second = (pointer(builder, row, offset, _WORDS) for offset in (0, SQUARE))
        words = builder.load(first, align=ROW)
        builder.store(builder.shl(words, _WORDS([16] * _WORDS.count)), first, align=ROW)
        builder.store(builder.and_(words, _WORDS([-1 << 16] * _WORDS.count)), second, align=ROW)

    return statement(emit)


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    """Start to bring a line of memory into the second cache. The address need not be valid."""

    def emit(builder: Any, address: Any) -> None:
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer(builder, address, 0, _I16), _I32(0), _I32(2), _I32(1))

    return statement(emit)
