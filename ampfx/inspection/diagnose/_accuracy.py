"""Finds where a half run that is finite first leaves the fp32 run by more than a tolerance."""

from __future__ import annotations

import dataclasses
import math

from ampfx.inspection._model_copy import is_inside
from ampfx.inspection.diagnose._probe import Numbers
from ampfx.inspection.diagnose._trial import Trial


@dataclasses.dataclass(frozen=True)
class Inaccurate:
    """The op at which a finite result first left fp32's by more than the tolerance."""

    module: str
    op: str
    """"" if it began outside the ops that can be followed."""
    source: str
    code: str
    phase: str
    """"forward" or "backward"."""
    row: int | None
    error: float
    """The relative error of the model's worst output, or of all its gradients."""
    of: str
    """"output" or "gradients"."""


def first_inaccurate(half: Trial, plain: Trial, tolerance: float) -> Inaccurate | None:
    """None if the outputs and the gradients are within the tolerance, whatever happens on the way to them."""
    pairs = zip(half.outputs, plain.outputs, strict=False)
    outputs = [(own.error_against(other) or 0.0, rows) for (own, rows), (other, _) in pairs if other.peak]
    squares = {
        name: own.squares_against(plain.gradients[name], half.scale) or (0.0, 0.0)
        for name, own in half.gradients.items()
        if half.gradients_are_finite and plain.gradients_are_finite and name in plain.gradients
    }
    difference, size = (sum(pair[at] for pair in squares.values()) for at in (0, 1))
    error, rows = max(outputs, default=(0.0, ()))
    of = "output"
    if error <= tolerance:
        error, rows, of = math.sqrt(difference / size) if size else 0.0, (), "gradients"
    if error <= tolerance:
        return None

    others = list(zip(half.readings, half.counterparts(plain), strict=True))
    forward = [_error(own.value, other and other.value, 1.0) for own, other in others]  # type: ignore[arg-type]
    at, phase = _earliest(half, forward, rows, tolerance), "forward"
    if at is None and of == "gradients":
        backward = [_error(own.gradient, other and other.gradient, half.scale) for own, other in others]  # type: ignore[arg-type]
        at, phase = _in_backward(half, backward, max(squares, key=squares.__getitem__), tolerance), "backward"
    elif at is None:  # No op that has a counterpart shows it.
        at = max((row for row in rows if row >= 0), default=None)
    if at is None:
        return Inaccurate("", "", "", "", phase, None, error, of)
    row = half.rows[at]
    return Inaccurate(row.module, row.op, row.source, row.code, phase, at, error, of)


def _error(own: Numbers | None, other: Numbers | None, factor: float) -> float | None:
    return None if own is None or other is None else own.error_against(other, factor)


def _earliest(half: Trial, errors: list[float | None], ends: tuple[int, ...], tolerance: float) -> int | None:
    """The first of the wrong results that lead to `ends` without a right one between, or else the first of all.

    A mean that should be zero is wrong in any dtype, and does no harm.
    """
    wrong = [at for at, error in enumerate(errors) if error is not None and error > tolerance]
    reached = set(ends)
    for at, error in reversed(list(enumerate(errors))):
        if at in reached and (error is None or error > tolerance):
            reached.update(half.rows[at].inputs)
    return next((at for at in wrong if at in reached), wrong[0] if wrong else None)


def _in_backward(half: Trial, errors: list[float | None], worst_weight: str, tolerance: float) -> int | None:
    """The op that gave the first wrong gradient, or else one of the module whose weight has the worst."""
    wrong = [at for at, error in enumerate(errors) if error is not None and error > tolerance]
    readers = [at for at, row in enumerate(half.rows) if wrong and wrong[-1] in row.inputs]
    owner = worst_weight.rpartition(".")[0]
    own = [at for at, row in enumerate(half.rows) if is_inside(row.module, owner)]
    return max(readers or wrong or own, default=None)
