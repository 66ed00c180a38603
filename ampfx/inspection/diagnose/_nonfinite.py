"""Finds the op at which an inf or a NaN began, and its cause."""

from __future__ import annotations

import dataclasses

import torch

from ampfx._dtypes import FP16
from ampfx._torch.tensors import is_plain_memory
from ampfx.inspection._rows import Row
from ampfx.inspection.diagnose._repair import first_failure, largest_gradient, largest_of
from ampfx.inspection.diagnose._trial import Trial
from ampfx.model._outputs import reachable_tensors


class Cause:
    """The values of `NonFinite.cause`."""

    INPUT = "bad input"
    WEIGHTS = "bad weights"
    FP32 = "fp32 too"
    OVERFLOW = "forward overflow"
    ROUNDING = "rounding"
    SCALE = "loss scale"


@dataclasses.dataclass(frozen=True)
class NonFinite:
    """The op at which an inf or a NaN began, and why it did."""

    module: str
    op: str
    """"" if it began outside the ops that can be followed."""
    source: str
    code: str
    cause: str
    phase: str
    """"forward" or "backward"."""
    row: int | None
    largest: float | None
    """In fp32: the op's largest number, or in backward the largest gradient."""

    @classmethod
    def at(cls, rows: list[Row], at: int | None, cause: str, phase: str, largest: float | None = None) -> NonFinite:
        if at is None:
            return cls("", "", "", "", cause, phase, None, largest)
        return cls(rows[at].module, rows[at].op, rows[at].source, rows[at].code, cause, phase, at, largest)


def _in_fp32(half: Trial, plain: Trial, at: int | None, cause: str, phase: str) -> NonFinite:
    """For a row of the fp32 run. The half run has the same op, or one that it was fused into, in the same module."""
    found = NonFinite.at(plain.rows, at, cause, phase)
    if at is None:
        return found
    rows = zip(half.rows, half.counterparts(plain), strict=True)
    likeness = [
        (other is plain.readings[at], row.module == found.module, row.source == found.source) for row, other in rows
    ]
    return dataclasses.replace(found, row=likeness.index(max(likeness)) if any(map(any, likeness)) else None)


def _has_nonfinite(values: object) -> bool:
    tensors = [each for each in reachable_tensors(values) if each.is_floating_point() and is_plain_memory(each)]
    return not all(each.is_meta or each.isfinite().all() for each in tensors)


def first_nonfinite(
    half: Trial, plain: Trial, dtype: torch.dtype, root: torch.nn.Module, inputs: object
) -> NonFinite | None:
    if not plain.result_is_finite:
        at, cause = plain.result_origin, Cause.FP32
        if at is None or plain.readings[at].reads_outside:
            module = root if at is None else root.get_submodule(plain.rows[at].module)
            if _has_nonfinite(list(module.parameters(recurse=at is None))):
                cause = Cause.WEIGHTS
            elif _has_nonfinite(inputs):
                cause = Cause.INPUT
            elif at is not None and not _is_masked(plain, at):
                cause = Cause.WEIGHTS if _has_nonfinite([*root.parameters(), *root.buffers()]) else Cause.INPUT
        return _in_fp32(half, plain, at, cause, "forward")

    limit, at = torch.finfo(dtype).max, first_failure(half, plain)
    if at is not None:
        own, other = half.readings[at], half.counterparts(plain)[at]
        largest = largest_of(half, own, other)
        # A fused op has no fp32 figure, and what overflowed in it is not among its finite numbers.
        is_unknown = other is None and half.rows[at].dtype != "fp32" and own.value is not None and not own.value.has_nan
        overflows = half.rows[at].dtype != "fp32" and (largest > limit or is_unknown)
        return NonFinite.at(half.rows, at, Cause.OVERFLOW if overflows else Cause.ROUNDING, "forward", largest)
    if not half.result_is_finite:
        return NonFinite.at(half.rows, None, Cause.ROUNDING, "forward")
    if not plain.gradients_are_finite:
        return _in_fp32(half, plain, plain.backward_origin, Cause.FP32, "backward")
    if not half.gradients_are_finite:
        largest = largest_gradient(half, plain)
        cause = Cause.SCALE if 2 * largest * half.scale > limit and dtype is FP16 else Cause.ROUNDING
        return NonFinite.at(half.rows, half.backward_origin, cause, "backward", largest)
    return None


def _is_masked(trial: Trial, at: int) -> bool:
    """Whether all that an op read of the non-finite was a mask's -inf."""
    return not any(each.has_nan or each.has_inf for each in trial.readings[at].operands)
