"""A vector of fp32 numbers for Numba programs, one machine register wide.

LLVM's own vectoriser gives up on short rows and on calls of `exp`, and a layer's rows are often 32 or 64 long. `Simd`
take `+ - * /`, also with a number on either side. A loop over a row reads:

    for at in range(0, width, LANES):
        store(out, kind, at, width, exp(load(row, kind, at, width, 0.0)))
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from ampfx.kernels.runtime._numba_jobs import AS_BF16, AS_FP16, AS_FP32, CONVERTS_FP16, FEATURES

SIMD_WIDTH = 16 if "+avx512f" in FEATURES else 8
AS_MASK = 3
"""A kind beside those of the floating dtypes. It loads as an attention mask: 0 for True, and -inf for False."""

_I1, _I8, _I16, _I32, _I64 = map(ir.IntType, (1, 8, 16, 32, 64))
_F32 = ir.FloatType()


def _vector(element: Any) -> Any:
    return ir.VectorType(element, SIMD_WIDTH)


def _all(element: Any, value: float) -> Any:
    return ir.Constant(_vector(element), [ir.Constant(element, value)] * SIMD_WIDTH)


class _SimdType(types.Type):  # type: ignore[misc]
    """Numba's type for one register of fp32 numbers."""


Simd = _SimdType("ampfx_lanes")


@register_model(_SimdType)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    """The LLVM vector in which Numba stores that type."""

    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _vector(_F32))


def _repeated(builder: Any, number: Any) -> Any:
    first = builder.insert_element(ir.Constant(_vector(number.type), None), number, _I32(0))
    return builder.shuffle_vector(first, first, _all(_I32, 0))


def _operands(context: Any, builder: Any, signature: Any, args: Any) -> list[Any]:
    return [
        value if kind == Simd else _repeated(builder, context.cast(builder, value, kind, types.float32))
        for kind, value in zip(signature.args, args, strict=True)
    ]


def _arithmetic(symbol: Any, instruction: str) -> None:
    def typer(one: Any, other: Any) -> Any:
        return Simd if Simd in (one, other) else None

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return getattr(builder, instruction)(*_operands(context, builder, signature, args), flags=("contract",))

    type_callable(symbol)(lambda context: typer)
    for pair in ((_SimdType, _SimdType), (_SimdType, types.Number), (types.Number, _SimdType)):
        lower_builtin(symbol, *pair)(generate)


for _name, _instruction in (("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv")):
    _arithmetic(getattr(operator, _name), _instruction)
    _arithmetic(getattr(operator, "i" + _name), _instruction)


def _on_vectors(emit: Callable[..., Any]) -> Any:
    return lambda context, builder, signature, args: emit(builder, *_operands(context, builder, signature, args))


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


@intrinsic
def splat(typing: Any, number: Any) -> Any:
    return Simd(number), _on_vectors(lambda builder, value: value)


@intrinsic
def if_below(typing: Any, one: Any, other: Any, then: Any, otherwise: Any) -> Any:
    """`then if one < other else otherwise`, lane by lane."""
    emit = _on_vectors(lambda builder, a, b, x, y: builder.select(builder.fcmp_ordered("<", a, b), x, y))
    return Simd(one, other, then, otherwise), emit


@intrinsic
def magnitude(typing: Any, value: Any) -> Any:
    return Simd(value), _on_vectors(lambda builder, x: _call(builder, f"llvm.fabs.v{SIMD_WIDTH}f32", x.type, x))


def _folded(builder: Any, value: Any, combine: Callable[[Any, Any], Any]) -> Any:
    for step in (1 << power for power in range(SIMD_WIDTH.bit_length() - 1)):
        partners = ir.Constant(_vector(_I32), [lane ^ step for lane in range(SIMD_WIDTH)])
        value = combine(value, builder.shuffle_vector(value, value, partners))
    return builder.extract_element(value, _I32(0))


@intrinsic
def total(typing: Any, value: Any) -> Any:
    return types.float32(value), _on_vectors(lambda builder, x: _folded(builder, x, builder.fadd))


@intrinsic
def largest(typing: Any, value: Any) -> Any:
    def emit(builder: Any, x: Any) -> Any:
        return _folded(builder, x, lambda a, b: builder.select(builder.fcmp_ordered("<", a, b), b, a))

    return types.float32(value), _on_vectors(emit)


@intrinsic
def exp(typing: Any, value: Any) -> Any:
    """For numbers up to 88, to 3e-7 of the result. Below -87 it is 0, and NaN stays NaN."""

    def emit(builder: Any, x: Any) -> Any:
        def fma(a: Any, b: Any, c: Any) -> Any:
            return _call(builder, f"llvm.fmuladd.v{SIMD_WIDTH}f32", x.type, a, b, c)

        rounder = _all(_F32, 1.5 * 2**23)  # Adding it leaves the nearest whole number in the low bits.
        shifted = fma(x, _all(_F32, 1 / math.log(2)), rounder)
        whole = builder.fsub(shifted, rounder)
        rest = fma(whole, _all(_F32, 0.693359375 - math.log(2)), fma(whole, _all(_F32, -0.693359375), x))
        series = _all(_F32, 1 / 720)
        for power in range(5, -1, -1):
            series = fma(series, rest, _all(_F32, 1 / math.factorial(power)))
        exponent = builder.shl(builder.add(builder.bitcast(shifted, _vector(_I32)), _all(_I32, 127)), _all(_I32, 23))
        result = builder.fmul(series, builder.bitcast(exponent, x.type))
        return builder.select(builder.fcmp_ordered("<", x, _all(_F32, -87)), _all(_F32, 0), result)

    return Simd(value), _on_vectors(emit)


def _places() -> Any:
    return ir.Constant(_vector(_I32), list(range(SIMD_WIDTH)))


@intrinsic
def positions(typing: Any, at: Any) -> Any:
    """`at, at + 1, ...`, which is exact up to 2**24."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.sitofp(builder.add(_repeated(builder, builder.trunc(args[0], _I32)), _places()), _vector(_F32))

    return Simd(types.int64), generate


@intrinsic
def survivors(typing: Any, seed: Any, at: Any, threshold: Any) -> Any:
    """1 for each position from `at` on that dropout keeps, and else 0. `_dropout.survivors` defines the hash."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def low(wide: Any) -> Any:
            return _repeated(builder, builder.trunc(wide, _I32))

        def mixed(x: Any) -> Any:
            for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B - 2**32)):
                x = builder.mul(builder.xor(x, builder.lshr(x, _all(_I32, shift))), _all(_I32, factor))
            return builder.xor(x, builder.lshr(x, _all(_I32, 16)))

        seed, at, threshold = args
        place = builder.add(low(at), _places())
        carry = builder.zext(builder.icmp_unsigned("<", place, low(at)), _vector(_I32))
        high = builder.add(low(builder.add(builder.lshr(seed, _I64(32)), builder.lshr(at, _I64(32)))), carry)
        bits = mixed(builder.xor(mixed(builder.add(place, low(seed))), high))
        return builder.select(builder.icmp_unsigned(">=", bits, low(threshold)), _all(_F32, 1), _all(_F32, 0))

    return Simd(types.int64, types.int64, types.int64), generate


_STORED_AS = {AS_FP32: _F32, AS_BF16: _I16, AS_MASK: _I8, **({AS_FP16: _I16} if CONVERTS_FP16 else {})}


def _widened(builder: Any, stored: Any, kind: int) -> Any:
    if kind == AS_BF16:
        return builder.bitcast(builder.shl(builder.zext(stored, _vector(_I32)), _all(_I32, 16)), _vector(_F32))
    if kind == AS_FP16:
        return builder.fpext(builder.bitcast(stored, _vector(ir.HalfType())), _vector(_F32))
    if kind == AS_MASK:
        return builder.select(builder.icmp_unsigned("!=", stored, _all(_I8, 0)), _all(_F32, 0), _all(_F32, -math.inf))
    return stored


def _narrowed(builder: Any, value: Any, kind: int) -> Any:
    if kind == AS_BF16:
        bits = builder.bitcast(value, _vector(_I32))
        odd = builder.and_(builder.lshr(bits, _all(_I32, 16)), _all(_I32, 1))
        rounded = builder.lshr(builder.add(builder.add(bits, _all(_I32, 0x7FFF)), odd), _all(_I32, 16))
        is_nan = builder.fcmp_unordered("uno", value, value)
        return builder.trunc(builder.select(is_nan, _all(_I32, 0x7FC0), rounded), _vector(_I16))
    return builder.bitcast(builder.fptrunc(value, _vector(ir.HalfType())), _vector(_I16)) if kind == AS_FP16 else value


def _access(builder: Any, args: Any, kinds: list[int], emit: Callable[[int, Any, Any], None]) -> None:
    """Branch on the kind and on whether the row ends here. `emit` gets the kind, a pointer and the tail's mask."""
    address, kind, at, end = args[:4]
    left, done = builder.sub(end, at), builder.append_basic_block()
    for each in sorted(kinds, key=lambda each: each != AS_BF16):
        case, others = builder.append_basic_block(), builder.append_basic_block()
        # With weights, LLVM keeps these as branches. A jump through a table would cost more than the access.
        builder.cbranch(builder.icmp_signed("==", kind, _I64(each)), case, others).set_weights([9, 1])
        builder.position_at_end(case)
        element = _STORED_AS[each]
        pointer = builder.gep(builder.inttoptr(address, element.as_pointer()), [at])
        pointer = builder.bitcast(pointer, _vector(element).as_pointer())
        with builder.if_else(builder.icmp_signed(">=", left, _I64(SIMD_WIDTH)), likely=True) as (whole, tail):
            with whole:
                emit(each, pointer, None)
            with tail:
                emit(each, pointer, builder.icmp_signed("<", _places(), _repeated(builder, builder.trunc(left, _I32))))
        builder.branch(done)
        builder.position_at_end(others)
    builder.unreachable()
    builder.position_at_end(done)


def _masked(verb: str, kind: int) -> str:
    return f"llvm.masked.{verb}.v{SIMD_WIDTH}{_STORED_AS[kind].intrinsic_name}.p0"


@intrinsic
def load(typing: Any, address: Any, kind: Any, at: Any, end: Any, fill: Any) -> Any:
    """A row's elements from `at` on, widened, with `fill` for those from `end` on."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = cgutils.alloca_once(builder, _vector(_F32))

        def emit(kind: int, pointer: Any, mask: Any) -> None:
            if mask is None:
                builder.store(_widened(builder, builder.load(pointer, align=1), kind), result)
                return
            zeros = _all(_STORED_AS[kind], 0)
            stored = _call(builder, _masked("load", kind), zeros.type, pointer, _I32(1), mask, zeros)
            builder.store(builder.select(mask, _widened(builder, stored, kind), _repeated(builder, args[4])), result)

        _access(builder, args, list(_STORED_AS), emit)
        return builder.load(result)

    return Simd(types.int64, types.int64, types.int64, types.int64, types.float32), generate


@intrinsic
def store(typing: Any, address: Any, kind: Any, at: Any, end: Any, value: Any) -> Any:
    """Round to the nearest, and write the elements from `at` on that lie before `end`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def emit(kind: int, pointer: Any, mask: Any) -> None:
            stored = _narrowed(builder, args[4], kind)
            if mask is None:
                builder.store(stored, pointer, align=1)
            else:
                _call(builder, _masked("store", kind), ir.VoidType(), stored, pointer, _I32(1), mask)

        _access(builder, args, [kind for kind in _STORED_AS if kind != AS_MASK], emit)
        return context.get_dummy_value()

    return types.none(types.int64, types.int64, types.int64, types.int64, Simd), generate


def _scratch(builder: Any, address: Any, at: Any) -> Any:
    return builder.bitcast(builder.gep(builder.inttoptr(address, _F32.as_pointer()), [at]), _vector(_F32).as_pointer())


@intrinsic
def get(typing: Any, address: Any, at: Any) -> Any:
    """`load` for fp32 memory that is padded to whole vectors."""
    return Simd(types.int64, types.int64), lambda context, builder, signature, args: builder.load(
        _scratch(builder, *args), align=1
    )


@intrinsic
def put(typing: Any, address: Any, at: Any, value: Any) -> Any:
    """`store` for fp32 memory that is padded to whole vectors."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _scratch(builder, *args[:2]), align=1)
        return context.get_dummy_value()

    return types.none(types.int64, types.int64, Simd), generate


@intrinsic
def element(typing: Any, address: Any, kind: Any, index: Any) -> Any:
    """The address of a tensor's element."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, kind, index = args
        narrow = builder.select(builder.icmp_signed("==", kind, _I64(AS_MASK)), _I64(0), _I64(1))
        shift = builder.select(builder.icmp_signed("==", kind, _I64(AS_FP32)), _I64(2), narrow)
        return builder.add(address, builder.shl(index, shift))

    return types.int64(types.int64, types.int64, types.int64), generate
