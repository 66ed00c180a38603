"""From an fp32 run and a half one: where half first failed, which modules to keep in fp32, and a loss scale."""

from __future__ import annotations

import math

import torch

from ampfx._dtypes import HALF
from ampfx.inspection._model_copy import is_inside
from ampfx.inspection.diagnose._probe import Reading
from ampfx.inspection.diagnose._trial import Trial
from ampfx.rules._catalog import Kind

MARGIN = 4
"""Other batches may give numbers this many times those of the sample."""
_SCALES = 2.0**-24, 2.0**24
_REACH = 6


def first_failure(half: Trial, plain: Trial) -> int | None:
    """The first op that is not finite in half alone. It counts even if a clamp hides it from the result."""
    theirs = half.counterparts(plain)
    shared = {(plain.rows[at].module, plain.rows[at].op) for at in plain.origins()}
    for at in half.origins():
        own, reading = half.readings[at].value, theirs[at]
        other = None if reading is None else reading.value
        assert own is not None
        if other is None:
            is_shared = (half.rows[at].module, half.rows[at].op) in shared
        else:  # A mask at the end of the range tips over into -inf, and hides the same keys.
            is_shared = not other.is_finite or (other.has_mask and not (own.has_nan or own.has_inf))
        if not is_shared:
            return at
    return half.result_origin


def largest_of(half: Trial, own: Reading, other: Reading | None) -> float:
    """The largest number that an op must hold, by the fp32 run where that has the op."""
    reading = other or own
    numbers = [reading.value, *(reading.operands if own.kind is Kind.ALLOW or half.is_all_half else ())]
    return max((each.peak for each in numbers if each is not None), default=0.0)


def largest_gradient(half: Trial, plain: Trial) -> float:
    """The largest gradient that the half ops must hold, without the loss scale.

    A half run that is not finite cannot tell, and the same ops of the fp32 run stand in for it.
    """
    is_known = half.result_is_finite and half.gradients_are_finite
    readings = half.readings if is_known else half.counterparts(plain)
    peaks = [
        reading.half_peak if row.dtype == "fp32" else reading.gradient_peak
        for row, reading in zip(half.rows, readings, strict=True)
        if reading is not None
    ]
    return max(peaks, default=0.0) / (half.scale if is_known else 1.0)


class Repair:
    """A `keep_fp32` list, while it is grown by one failing op after another."""

    def __init__(self, model: torch.nn.Module, kept: list[str], dtype: torch.dtype) -> None:
        self.kept = list(kept)
        self._model = model
        self._limit = torch.finfo(dtype).max
        self._weights = {name: sum(p.numel() for p in module.parameters()) for name, module in model.named_modules()}

    def _keep(self, name: str) -> None:
        if not self._is_kept(name):
            self.kept = [*(other for other in self.kept if not is_inside(other, name)), name]

    def _is_kept(self, name: str) -> bool:
        return any(is_inside(name, outer) for outer in self.kept)

    def make_room(self, half: Trial, plain: Trial) -> None:
        """Widen each half op whose numbers come within the margin of the largest that half holds."""
        for at, (own, other) in enumerate(zip(half.readings, half.counterparts(plain), strict=True)):
            # A model's own cast copies a dtype, and changes with the module that it copies it from.
            if (
                largest_of(half, own, other) * MARGIN > self._limit
                and own.kind is not Kind.CAST
                and not self._is_wide(half, at)
            ):
                self._keep(self._cheapest(half, at, _REACH))

    def _is_wide(self, half: Trial, at: int, reach: int = 4 * _REACH) -> bool:
        """Whether an op is in fp32, or will be with the list so far."""
        row = half.rows[at]
        if row.dtype == "fp32" or self._is_kept(row.module):
            return True
        return (
            reach > 0
            and self._follows(half, at)
            and any(self._is_wide(half, source, reach // 2) for source in row.inputs)
        )

    def _cheapest(self, half: Trial, at: int, reach: int) -> str:
        """The module with the fewest weights that widens an op: its own, or one whose dtype it follows."""
        row = half.rows[at]
        earlier = [
            self._cheapest(half, source, reach - 1) for source in row.inputs if reach and self._follows(half, at)
        ]
        return min([row.module, *earlier], key=lambda name: (self._weights[name], not name))

    def widen_around(self, half: Trial, at: int) -> bool:
        """Widen an op that failed, or else what feeds it, or else its module's parent. False if none is left."""
        before, places = list(self.kept), [at]
        for _ in range(_REACH):
            narrow = [place for place in places if not self._is_wide(half, place)]
            for place in narrow:
                self._keep(self._cheapest(half, place, _REACH))
            if narrow:
                break
            places = sorted({source for place in places for source in half.rows[place].inputs})
        if self.kept == before:
            own = next((outer for outer in self.kept if is_inside(half.rows[at].module, outer)), None)
            self._keep(half.rows[at].module if own is None else own.rpartition(".")[0])
        return self.kept != before

    def widen_nearest(self, half: Trial, at: int, count: int, *, looks_ahead: bool) -> bool:
        """Widen the `count` nearest modules that round what an op reads. False if none is left.

        `looks_ahead` takes in later ops too, whose backward gives the op its gradient.
        """
        near = [list(row.inputs) for row in half.rows]
        for later, row in enumerate(half.rows if looks_ahead else ()):
            for source in row.inputs:
                near[source].append(later)
        places, seen = [at], {at}
        found: dict[str, None] = {}
        for place in places:
            name = half.rows[place].module
            rounds = half.rows[place].dtype != "fp32" and not self._follows(half, place)
            if (rounds or self._has_half_weights(name)) and not self._is_kept(name):
                found[name] = None
            fresh = [each for each in dict.fromkeys(near[place]) if each not in seen]
            seen.update(fresh)
            places += fresh
        # A module's own ops cannot be kept without all its children, so those come last.
        for name in sorted(found, key=lambda name: any(is_inside(other, name) for other in found.keys() - {name}))[
            :count
        ]:
            self._keep(name)
        return bool(found)

    def _has_half_weights(self, name: str) -> bool:
        return any(param.dtype in HALF for param in self._model.get_submodule(name).parameters(recurse=False))

    def scale_for(self, half: Trial, plain: Trial) -> float:
        """The largest power of two that leaves the margin above every half gradient."""
        peak = largest_gradient(half, plain)
        scale = 2.0 ** math.floor(math.log2(self._limit / MARGIN / peak)) if peak else _SCALES[1]
        return min(max(scale, _SCALES[0]), _SCALES[1])

    def _follows(self, half: Trial, at: int) -> bool:
        """Whether an op runs in fp32 if one of its operands is."""
        row, kinds = half.rows[at], (Kind.FOLLOW, Kind.PROMOTE, Kind.BATCHNORM)
        return not half.is_all_half and half.readings[at].kind in kinds and not row.op.endswith(("_", "setitem"))
