"""Finds the dtypes that an extension op takes.

A schema does not say whether a kernel needs fp32, as torchvision's do, or half, as FlashAttention does, nor that the
latter's log-sum-exp must stay fp32. So a few likely signatures are tried in turn, once, on copies of the arguments.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ampfx._dtypes import CASTABLE, FP32, HALF
from ampfx._torch.tensors import is_plain, size_hint, tree_leaves, tree_map
from ampfx.rules._catalog import Op
from ampfx.rules._operands import Args, Kwargs, map_operands, tensors_in
from ampfx.rules._probe import Reach, made_up, run_trial, switches_in, with_gradient

_STATISTIC = re.compile(
    r"(^|_)(lse|logsumexp|mean|var|r?std|invstd|rsigma|(de)?scales?|slopes|a(bs)?max)($|_)", re.IGNORECASE
)
# Any other argument, such as a generator or a script object, has a state that a trial would change.
_COPIED = (type(None), bool, int, float, str, torch.dtype, torch.device, torch.SymInt, torch.SymFloat, torch.Tensor)


class Signature(NamedTuple):
    """The dtypes with which an extension op is called, and which it then returns."""

    operands: tuple[torch.dtype, ...]
    """A dtype for each argument that `map_castable` visits."""
    results: tuple[torch.dtype, ...] = ()
    """The dtype of each tensor in the result, if a trial has shown it."""


class _Operand(NamedTuple):
    """One floating argument of an extension op, as far as its signature depends on it."""

    dtype: torch.dtype
    rank: int | None
    """Its dimensions; 0 for a statistic, and None for a dtype such as `out_dtype`."""


_KNOWN: dict[tuple[Any, ...], Signature] = {}


def is_castable(value: Any) -> bool:
    """Whether an argument is an fp32 or half tensor, or names a half type. Integers and FP8 are never touched."""
    if isinstance(value, torch.Tensor):
        return value.dtype in CASTABLE
    return isinstance(value, torch.dtype) and value in HALF


def map_castable(
    op: Op,
    args: Args,
    kwargs: Kwargs,
    dtypes: tuple[torch.dtype, ...],
    cast: Callable[[Any, torch.dtype], Any],
    value_of: Callable[[Any], Any] = lambda operand: operand,
) -> tuple[Args, Kwargs]:
    """The arguments in a signature's dtypes. `value_of` gives the value behind a graph's node."""
    wanted = iter(dtypes)

    def convert(operand: Any, role: object) -> Any:
        if not is_castable(value_of(operand)):
            return operand
        return next(wanted) if isinstance(operand, torch.dtype) else cast(operand, next(wanted))

    return map_operands(op, None, args, kwargs, convert)


def signature_for(
    op: Op, function: Any, half: torch.dtype, args: Args, kwargs: Kwargs, *, prefers_half: bool
) -> Signature:
    """The first likely signature with which the op runs. If there is none, the call will raise the op's own error."""
    operands, tensors = _operands(op, args, kwargs), tensors_in(args, kwargs)
    has_fp8 = any(tensor.is_floating_point() and tensor.dtype.itemsize == 1 for tensor in tensors)
    # A backward that fails in half is a reason for fp32. One that fails in fp32 is none for half: it may not exist.
    differentiates = prefers_half and not op.written
    device = tensors[0].device
    key = function, half, device.type, prefers_half, has_fp8, operands, *switches_in(args, kwargs)
    if key in _KNOWN:
        return _KNOWN[key]
    if half is FP32:  # At O0, only the author's own casts make half.
        half = next((operand.dtype for operand in operands if operand.dtype in HALF), FP32)
    candidates = list(dict.fromkeys(_candidates(operands, half, prefers_half, has_fp8)))
    if len(candidates) == 1 or not all(isinstance(leaf, _COPIED) for leaf in tree_leaves((args, kwargs))):
        return Signature(candidates[0])

    best, reach = Signature(candidates[0]), Reach.REFUSED_DTYPES
    for dtypes in candidates:
        trial = run_trial(function, device, lambda: _copies(op, args, kwargs, dtypes, differentiates))  # noqa: B023
        if trial.reach > reach:
            best, reach = Signature(dtypes, trial.results), trial.reach
        if reach is Reach.END:
            break
    if reach >= Reach.FORWARD:  # Otherwise the input may be at fault.
        _KNOWN[key] = best
    return best


def _operands(op: Op, args: Args, kwargs: Kwargs) -> tuple[_Operand, ...]:
    names = (*op.arguments, *[""] * len(args))
    found = []
    for name, argument in (*zip(names, args, strict=False), *kwargs.items()):
        for value in filter(is_castable, tree_leaves(argument)):
            if isinstance(value, torch.dtype):
                found.append(_Operand(value, None))
                continue
            keeps_a_dimension = value.ndim > 1 and size_hint(value.shape[-1]) == 1
            found.append(_Operand(value.dtype, 0 if _STATISTIC.search(name) else value.ndim - keeps_a_dimension))
    return tuple(found)


def _candidates(
    operands: tuple[_Operand, ...], half: torch.dtype, prefers_half: bool, has_fp8: bool
) -> Iterator[tuple[torch.dtype, ...]]:
    """Signatures, the safest first.

    A kernel may read a statistic as fp32 without checking it. Those have fewer dimensions than the activations, so
    half is given to as few ranks as will do.
    """

    def with_half_from(least: float, others: torch.dtype | None = None) -> tuple[torch.dtype, ...]:
        return tuple(
            dtype if rank is None else FP32 if rank == 0 else half if rank >= least else others or dtype
            for dtype, rank in operands
        )

    ranks = sorted({operand.rank for operand in operands if operand.rank}, reverse=True)
    above_all = max(ranks, default=0) + 1
    in_fp32 = [with_half_from(above_all, FP32), (FP32,) * len(operands)]
    in_half = [*map(with_half_from, ranks), *(with_half_from(rank, FP32) for rank in ranks[:1])]
    if has_fp8:  # Its author has chosen each dtype.
        yield with_half_from(above_all)
    yield from (*in_half, *in_fp32) if prefers_half else (*in_fp32, *in_half)
    yield tuple(operand.dtype for operand in operands)
    yield (half,) * len(operands)


def _copies(
    op: Op, args: Args, kwargs: Kwargs, dtypes: tuple[torch.dtype, ...], differentiates: bool
) -> tuple[Args, Kwargs]:
    """Arguments for a trial: with the call's own numbers, if it has any."""

    def real(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return made_up(value, FP32)
        copy = value.detach().clone() if is_plain(value) else made_up(value, value.dtype)
        return with_gradient(copy) if differentiates and copy.dtype in CASTABLE and copy.ndim else copy

    args, kwargs = tree_map(real, (args, kwargs))
    return map_castable(op, args, kwargs, dtypes, torch.Tensor.to)
