"""The result of `diagnose`, and its text."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Iterator
from typing import Any

import torch
from rich.console import Console, RenderableType
from rich.text import Text

from ampfx.inspection._report import Report, as_text, ruled_table
from ampfx.inspection._rows import Row
from ampfx.inspection.diagnose._accuracy import Inaccurate
from ampfx.inspection.diagnose._fp8 import Fp8Numbers
from ampfx.inspection.diagnose._nonfinite import Cause, NonFinite
from ampfx.inspection.diagnose._probe import Numbers
from ampfx.inspection.diagnose._repair import largest_of
from ampfx.inspection.diagnose._trial import Trial

_SHOWN = 8
_VERIFIED, _RESULTS = "Verified by a run:", "model, scaler ="
_FP8_NOISE = (
    "FP8 gives each layer an error of about 4%, and its gradients more, which training averages out. To look only "
    "for worse, pass tolerance=0.25."
)
_LIMITS = {"fp16": torch.finfo(torch.float16), "bf16": torch.finfo(torch.bfloat16)}


@dataclasses.dataclass(frozen=True)
class Range:
    """The magnitudes of one op's result or gradient, against the limits of the half type.

    Magnitudes are the fp32 run's, or the half run's for a fused op. A gradient's include the loss scale.
    """

    smallest: float
    largest: float
    headroom: float
    """How many times `largest` the half type holds."""
    underflow: float
    """The share of the non-zero numbers that the half type rounds to zero."""
    error: float | None
    """Relative to fp32; None if one of the runs lacks the op, or is not finite here."""
    finite: bool
    """Whether the half run was, apart from a mask's -inf."""
    inherits: bool = False
    """It is not finite only because an earlier op's result, or a later op's gradient, was not.

    False for an op that would overflow by itself too."""


@dataclasses.dataclass(frozen=True)
class MeasuredRow(Row):
    """A row with the ranges of its result and of that result's gradient."""

    forward: Range | None = None
    backward: Range | None = None
    fp8: Fp8Numbers | None = None
    weight_gradient: Range | None = None
    """For a matmul, the largest of the gradients of its weights."""


def _range(own: Numbers | None, other: Numbers | None, dtype: torch.dtype, scale: float, finite: bool) -> Range | None:
    known = other or own
    if known is None or known.sample is None:
        return None
    factor = scale if known is other else 1.0
    values = known.sample.double() * factor
    ordinary = values.isfinite() & (known.sample > 0.49 * torch.finfo(known.dtype).min)
    sizes, largest = values[ordinary & (values != 0)].abs(), known.peak * factor
    error = None if own is None or other is None or not finite else own.error_against(other, scale)
    smallest, underflow = (
        (sizes.min().item(), (sizes.to(dtype) == 0).double().mean().item()) if len(sizes) else (largest, 0.0)
    )
    return Range(smallest, largest, torch.finfo(dtype).max / largest if largest else math.inf, underflow, error, finite)


def compared(half: Trial, plain: Trial, dtype: torch.dtype) -> list[MeasuredRow]:
    limit, pairs = torch.finfo(dtype).max, list(zip(half.readings, half.counterparts(plain), strict=True))
    is_half = [row.dtype != "fp32" for row in half.rows]
    # By the fp32 run, the half ops whose results or gradients are too large. Some only pass on what they are given.
    too_large = {at for at, (own, other) in enumerate(pairs) if is_half[at] and largest_of(half, own, other) > limit}
    too_steep = {
        at
        for at, (_, other) in enumerate(pairs)
        if is_half[at] and other and _peak(other.gradient) * half.scale > limit
    }
    first_too_steep = too_steep - {source for at in too_steep for source in half.rows[at].inputs}
    rows = []
    for at, (row, (own, other)) in enumerate(zip(half.rows, pairs, strict=True)):
        forward = _range(own.value, other and other.value, dtype, 1.0, own.origin is None)  # type: ignore[arg-type]
        overflows = at in too_large and too_large.isdisjoint(row.inputs)
        forward = forward and dataclasses.replace(forward, inherits=own.origin not in (None, at) and not overflows)
        backward, of_weights = (
            _range(mine, getattr(other, name, None), dtype, half.scale, mine is None or mine.is_finite)
            for name, mine in (("gradient", own.gradient), ("weight_gradient", own.weight_gradient))
        )
        begins = (at == half.backward_origin and half.result_is_finite) or at in first_too_steep
        backward = backward and dataclasses.replace(backward, inherits=not (backward.finite or begins))
        if of_weights is not None and not of_weights.finite:
            of_weights = dataclasses.replace(of_weights, inherits=of_weights.headroom >= 1 and not begins)
        rows.append(
            MeasuredRow(**vars(row), forward=forward, backward=backward, fp8=own.fp8, weight_gradient=of_weights)
        )
    return rows


def _peak(numbers: Numbers | None) -> float:
    return 0.0 if numbers is None else numbers.peak


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Diagnosis(Report):
    """A sample in half against the same in fp32. `print` it for a summary."""

    model: str
    """The name of its class."""
    level: str
    dtype: str
    rows: list[MeasuredRow]
    """One for each op of the half run, before any repair."""
    first_nonfinite: NonFinite | None
    keep_fp32: list[str]
    init_scale: float
    verified: bool
    """Whether a run with `keep_fp32` and `init_scale` was finite throughout, and within the tolerance."""
    scale: float
    """The loss scale of the run that `rows` describe."""
    losses: dict[str, float | None]
    first_inaccurate: Inaccurate | None
    tolerance: float
    _call: str
    """The call of `transform` that the last run checked."""

    def _fields(self) -> dict[str, Any]:
        limits = _LIMITS[self.dtype]
        found = {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.name != "_call"}
        ends = {"largest": limits.max, "smallest_normal": limits.tiny, "smallest": limits.tiny * limits.eps}
        return {"kind": "diagnosis", **found, "limits": ends, "summary": self._summary(), "fix": self._fix()}

    def _fix(self) -> str | None:
        return f"{_RESULTS} {self._call}" if any(line.startswith(_VERIFIED) for line in self._summary()) else None

    def _cause(self, found: NonFinite) -> str:
        largest, limit = found.largest or 0.0, f"{self.dtype} ends at {_LIMITS[self.dtype].max:,.6g}"
        own = None if found.row is None else self.rows[found.row].forward
        what = "one of its operands" if own is not None and own.largest < largest else "it"
        reaches = (
            f"In fp32 {what} reaches {_figure(largest)}, and {limit}" if largest > _LIMITS[self.dtype].max else limit
        )
        return {
            Cause.INPUT: "Bad input: the sample already holds inf or NaN. Clean the data; no dtype can mend it.",
            Cause.WEIGHTS: "Bad weights: a weight or a buffer already holds inf or NaN. Load an earlier checkpoint.",
            Cause.FP32: "fp32 has it too, so mixed precision is not the cause. Mend the maths at this op.",
            Cause.OVERFLOW: f"Forward overflow, which no loss scale can mend. {reaches}.",
            Cause.ROUNDING: f"Rounding: fp32 is finite, but {self.dtype} rounds away a number that this op needs.",
            Cause.SCALE: f"The loss scale of {self.scale:g} is too high: with it, gradients reach "
            f"{_figure(largest * self.scale)}, and {limit}. A dynamic scale finds this out by skipping its first "
            "steps.",
        }[found.cause]

    def _summary(self) -> list[str]:
        found, checked = self.first_nonfinite, "forward and backward" if self.losses else "forward"
        if found is None:
            hint = "" if self.losses else " Pass loss= to check the backward too."
            lines = [f"Nothing is non-finite in the {checked}.{hint}"]
        else:
            lines = [f"First non-finite op, in the {found.phase}: {_where(found)}"]
            if found.source:
                lines.append(f"{found.source}: {found.code}")
            lines.append(self._cause(found))
            if found.cause in (Cause.INPUT, Cause.WEIGHTS, Cause.FP32):
                return lines
        lines += self._inaccuracy()
        has_advice = bool(self.keep_fp32) or self.init_scale != self.scale
        if not self.verified:
            lines.append(
                f"No repair was found: {self._call} still fails. Look for a cast to half in the model's own code, or "
                f"try {'bf16' if self.dtype == 'fp16' else 'fp16'}."
            )
        elif has_advice:
            lines.append(f"{_VERIFIED} {_RESULTS} {self._call}")
        if self.losses:
            names = {"fp32": "in fp32", "half": f"in {self.dtype}", **({"repaired": "with that"} if has_advice else {})}
            lines.append(
                "Loss: " + ", ".join(f"{_number(self.losses[key], '.5g')} {name}" for key, name in names.items())
            )
        return lines

    def _inaccuracy(self) -> list[str]:
        found, tolerance = self.first_inaccurate, f"{100 * self.tolerance:.3g}%"
        if found is None:
            results = "The output and the gradients are" if self.losses else "The output is"
            return [] if self.first_nonfinite else [f"{results} within {tolerance} of fp32's."]
        return [
            f"First inaccurate op, in the {found.phase}: {_where(found)}",
            *([f"{found.source}: {found.code}"] if found.source else []),
            f"The error of the {found.of} is {found.error:.1%}, against a tolerance of {tolerance}.",
            *[_FP8_NOISE] * (self.tolerance < 0.25 and any(row.fp8 for row in self.rows)),
        ]

    def __rich_console__(self, console: Console, options: Any) -> Iterator[RenderableType]:
        yield Text(f"ampfx diagnosis: {self.level}, {self.dtype}", "bold")
        yield from map(as_text, self._summary())
        for phase in ("forward", "backward"):
            half = [row for row in self.rows if row.dtype != "fp32"]
            ranges = [(row, found) for row in half if (found := getattr(row, phase))]
            for row in half if phase == "backward" else ():
                if row.weight_gradient is not None:
                    ranges.append((dataclasses.replace(row, op=f"{row.op}'s weights"), row.weight_gradient))
            if ranges:
                scaled = f", at a loss scale of {self.scale:g}" if phase == "backward" else ""
                yield Text(f"\nThe half ops with the least headroom, {phase}{scaled}, by the fp32 run", "bold")
                table = ruled_table(
                    "module", "op", "largest", "headroom", "underflow", "error", "source", numeric=slice(2, 6)
                )
                for row, found in sorted(ranges, key=lambda pair: pair[1].headroom)[:_SHOWN]:
                    figures = (
                        _figure(found.largest),
                        f"{found.headroom:.3g}x",
                        f"{found.underflow:.0%}",
                        _number(found.error, ".2%"),
                    )
                    table.add_row(
                        *map(as_text, (row.module or "(model)", row.op, *figures, os.path.basename(row.source)))
                    )
                yield table
        if layers := [(row, row.fp8) for row in self.rows if row.fp8 is not None]:
            yield Text("\nEach FP8 layer's own error, and the underflow of each of its factors", "bold")
            headings = "error", "input", "weight", "gradient error", "gradient"
            table = ruled_table("module", "op", *headings, "source", numeric=slice(2, 7))
            for row, numbers in layers:
                shares = (_number(share, ".1%") for share in dataclasses.astuple(numbers))
                table.add_row(*map(as_text, (row.module or "(model)", row.op, *shares, os.path.basename(row.source))))
            yield table

    def _width(self) -> int:
        return 80 + max((as_text(row.module + os.path.basename(row.source)).cell_len for row in self.rows), default=0)


def _where(found: NonFinite | Inaccurate) -> str:
    return f"{found.op} in {found.module or '(model)'}" if found.op else "outside the ops that can be followed"


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _figure(value: float) -> str:
    """A magnitude, with the digits that the page shows too."""
    return f"{value:,.0f}" if 1e3 <= value < 1e6 else f"{value:.3g}"
