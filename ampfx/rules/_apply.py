"""Carries out a decision. The scope casts tensors with it, and a pass writes cast nodes with it."""

from __future__ import annotations

import abc
from typing import Any

import torch

from ampfx._dtypes import CASTABLE, FP32, HALF, fit
from ampfx._torch.tensors import size_hint, tree_leaves
from ampfx.kernels.layers._embedding import embedding_with_fp32_gradient
from ampfx.kernels.layers._emulation import computed_in_fp32, rounded
from ampfx.kernels.layers.attention._masks import SWALLOWS_SCORES
from ampfx.rules import _lists
from ampfx.rules._catalog import Kind, Op
from ampfx.rules._decide import Decision, statistics_dtype
from ampfx.rules._extensions import map_castable
from ampfx.rules._operands import Args, Kwargs, Role, destination, map_operands, tensors_in
from ampfx.rules._policy import Policy


class Builder(abc.ABC):
    """A way to read operands and make calls: on tensors at once, or as nodes of a graph."""

    runs_eagerly = True
    """Its calls may be of ampfx's own functions. A compiler's graph is to hold torch ops."""

    @abc.abstractmethod
    def value(self, operand: Any) -> Any:
        """The real or fake value behind an argument."""

    @abc.abstractmethod
    def cast(self, operand: Any, dtype: torch.dtype) -> Any: ...

    @abc.abstractmethod
    def call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Make a call that helps the op."""

    @abc.abstractmethod
    def finish(self, function: Any, args: Args, kwargs: Kwargs) -> Any:
        """Make the op's own call."""

    def needs_widening(self, op: Op, args: Args, kwargs: Kwargs) -> bool:
        """Whether half operands must be cast for an op that runs in fp32."""
        return True


def promotes_itself(op: Op, values: list[torch.Tensor]) -> bool:
    """Whether torch would compute this call in fp32 without a cast."""
    return op.name in _lists.PROMOTES_ITSELF and any(value.dtype is FP32 and value.ndim for value in values)


def apply(
    builder: Builder, policy: Policy, decision: Decision, op: Op, function: Any, args: Args, kwargs: Kwargs
) -> Any:
    """Make a call as decided, and return its result."""
    if decision.dtype is None:
        return builder.finish(function, args, kwargs)
    if decision.copies:
        return builder.call(torch.clone, _ask_for_fp32(builder, op, function, args, kwargs))
    if op.kind is Kind.CAST or op.kind is Kind.FACTORY:
        return _ask_for_fp32(builder, op, function, args, kwargs)
    if decision.fp32_inside:
        return with_fp32_inside(builder, decision.dtype, op, function, args, kwargs)
    if decision.signature is not None:
        return _with_operands_in(builder, decision.signature.operands, op, function, args, kwargs)

    dtype = affine = decision.dtype
    written = destination(op, args, kwargs)
    if op.kind is Kind.BATCHNORM:
        affine = statistics_dtype(policy, op, function, builder.value(args), builder.value(kwargs))
    # `half += fp32` rounds once, after the sum; a cast of the operand would round twice.
    if written is None:
        casts = dtype is not FP32 or builder.needs_widening(op, args, kwargs)
    else:
        casts = op.name not in _lists.PROMOTES_ITSELF or kwargs.get("out") is not None
    casts_made: dict[int, Any] = {}  # Attention takes a faster path when query, key and value are one object.

    def convert(operand: Any, role: Role) -> Any:
        value = builder.value(operand)
        if isinstance(value, torch.Tensor):
            wanted = affine if role is Role.AFFINE else dtype
            if not casts or role is Role.KEPT or value.dtype is wanted or value.dtype not in CASTABLE:
                return operand
            if id(operand) not in casts_made:
                fitted = operand
                if role is Role.MASK and wanted in HALF:
                    is_shifted = (
                        not policy.everything_half
                        and value.ndim
                        and size_hint(value.numel())
                        and _only_softmax_reads_mask(op, args)
                    )
                    fitted = _saturated(builder, _shifted(builder, operand) if is_shifted else operand, wanted)
                casts_made[id(operand)] = builder.cast(fitted, wanted)
            return casts_made[id(operand)]
        if dtype is FP32:
            return FP32 if isinstance(value, torch.dtype) and value in HALF and op.kind is not Kind.VIEW else operand
        takes_values = written is not None and op.kind in (Kind.FOLLOW, Kind.PROMOTE)
        if takes_values and (type(value) is float or (type(value) is int and "fill" in op.name)):
            return fit(dtype, value)
        return operand

    new_args, new_kwargs = map_operands(op, function, args, kwargs, convert)
    result = builder.finish(function, new_args, new_kwargs)
    _write_back(builder, op, (args, kwargs), (new_args, new_kwargs))
    return result


def _with_operands_in(
    builder: Builder, dtypes: tuple[torch.dtype, ...], op: Op, function: Any, args: Args, kwargs: Kwargs
) -> Any:
    casts: dict[tuple[int, torch.dtype], Any] = {}

    def cast(operand: Any, dtype: torch.dtype) -> Any:
        if builder.value(operand).dtype is not dtype and (id(operand), dtype) not in casts:
            casts[id(operand), dtype] = builder.cast(operand, dtype)
        return casts.get((id(operand), dtype), operand)

    converted = map_castable(op, args, kwargs, dtypes, cast, builder.value)
    result = builder.finish(function, *converted)
    _write_back(builder, op, (args, kwargs), converted)
    return result


def _write_back(builder: Builder, op: Op, given: tuple[Args, Kwargs], converted: tuple[Args, Kwargs]) -> None:
    """Copy what an extension op wrote to casts into the tensors that its caller gave it."""
    for position, name in op.written:
        originals, casts = (
            tree_leaves(args[position] if position < len(args) else kwargs.get(name))
            for args, kwargs in (given, converted)
        )
        for original, cast in zip(originals, casts, strict=True):
            if cast is not original:
                builder.call(torch.Tensor.copy_, original, cast)


def _only_softmax_reads_mask(op: Op, args: Args) -> bool:
    if op.name == "multi_head_attention_forward":  # It may pad the mask with zeros, for a key of its own.
        return len(args) > 9 and args[7] is None and not args[9]
    return op.name == "scaled_dot_product_attention"


def _shifted(builder: Builder, bias: Any) -> Any:
    """Each row with a peak of 0, where half is finest. One that hid all keys in fp32 is left to do so."""
    peaks = builder.call(torch.amax, builder.call(torch.detach, bias), -1, True)
    return builder.call(torch.sub, bias, builder.call(torch.threshold, peaks, SWALLOWS_SCORES, 0.0))


def _saturated(builder: Builder, mask: Any, dtype: torch.dtype) -> Any:
    """The mask with finite values kept finite in `dtype`: a row that is all -inf gives NaN."""
    limits = torch.finfo(dtype)
    # Half of the range leaves room for the scores, and for a second mask.
    return builder.call(
        torch.where,
        builder.call(torch.isinf, mask),
        mask,
        builder.call(torch.clamp, mask, limits.min / 2, limits.max / 2),
    )


def _ask_for_fp32(builder: Builder, op: Op, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """Make a cast or factory call with fp32 in place of the half type that it names."""
    if any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values())):
        args = tuple(FP32 if isinstance(value, torch.dtype) else value for value in args)
        kwargs = {name: FP32 if isinstance(value, torch.dtype) else value for name, value in kwargs.items()}
        return builder.finish(function, args, kwargs)
    if op.kind is Kind.FACTORY:
        return builder.finish(function, args, {**kwargs, "dtype": FP32})
    like = builder.value((*args, *kwargs.values())[1])
    return builder.finish(torch.Tensor.to, (args[0], like.device, FP32), {})


def with_fp32_inside(builder: Builder, dtype: torch.dtype, op: Op, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """Make a call on widened operands, and round its result to `dtype`."""
    if (
        function is torch.nn.functional.embedding
        and builder.value(args[1] if len(args) > 1 else kwargs["weight"]).dtype in HALF
    ):
        return builder.finish(embedding_with_fp32_gradient, args, kwargs)
    widened: dict[int, Any] = {}

    def widen(operand: Any, role: Role) -> Any:
        value = builder.value(operand)
        if isinstance(value, torch.Tensor) and value.dtype in HALF and id(operand) not in widened:
            widened[id(operand)] = builder.cast(operand, FP32)
        return widened.get(id(operand), operand)

    if op.kind is Kind.ALLOW and builder.runs_eagerly:
        result = builder.finish(on_fp32_kernel(op, function, dtype), args, kwargs)
        return builder.call(torch.Tensor.copy_, args[0], result) if op.in_place else result
    result = builder.finish(function, *map_operands(op, function, args, kwargs, widen))
    written = destination(op, args, kwargs)
    if written is not None:
        return builder.call(torch.Tensor.copy_, written, result)
    if op.name in _lists.RECURRENT or op.name == "multi_head_attention_forward":
        return builder.call(rounded, result, dtype)
    return builder.cast(result, dtype)


def on_fp32_kernel(op: Op, function: Any, dtype: torch.dtype | None = None) -> Any:
    """An op of the allow list, computed in fp32 under the name by which a profile is to show it."""
    name = "convolution" if "conv" in op.name else "attention" if op.name in _lists.ATTENTION else op.name
    return computed_in_fp32(function, name, dtype)


class Eagerly(Builder):
    """The builder that works on real or fake tensors."""

    def value(self, operand: Any) -> Any:
        return operand

    def cast(self, operand: Any, dtype: torch.dtype) -> Any:
        return operand.to(dtype) if isinstance(operand, torch.Tensor) else operand

    def call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    def finish(self, function: Any, args: Args, kwargs: Kwargs) -> Any:
        return function(*args, **kwargs)

    def needs_widening(self, op: Op, args: Args, kwargs: Kwargs) -> bool:
        return not promotes_itself(op, tensors_in(args, kwargs))


EAGERLY = Eagerly()
