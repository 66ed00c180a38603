"""The global state that apex's interface needs, and its checkpoint format."""

from __future__ import annotations

import collections
import types
from collections.abc import Mapping
from typing import Any

import torch

from ampfx._errors import ArgumentError, NonFiniteError, UsageError, brief, warn
from ampfx.optim._loss_scale import check_count, check_scale
from ampfx.optim._scaler import Scaler

FIRST_SCALE, GROWTH_INTERVAL, MOST_SKIPPED = 2.0**16, 2000, 100
_FLOOR = 2.0**-120  # apex had none. This only keeps the scale a number that fp32 holds.


class LossScaler:
    """One loss's scale. Scripts read and write `_loss_scale` and `_unskipped`."""

    def __init__(
        self,
        fixed: float | None,
        lowest: float | None,
        highest: float,
        factor: float = 2,
        interval: float = GROWTH_INTERVAL,
    ) -> None:
        self._factor, self._interval = factor, interval
        self.dynamic = fixed is None
        self._loss_scale = min(FIRST_SCALE, highest) if fixed is None else fixed
        self._unskipped = 0
        self._lowest, self._highest, self._skipped = lowest or _FLOOR, highest, 0

    def loss_scale(self) -> float:
        return self._loss_scale

    def adjust(self, *, overflowed: bool) -> None:
        self._unskipped, self._skipped = (0, self._skipped + 1) if overflowed else (self._unskipped + 1, 0)
        if self.dynamic and overflowed:
            self._loss_scale = max(self._lowest, self._loss_scale / self._factor)
        elif self.dynamic and self._unskipped >= self._interval:
            self._loss_scale, self._unskipped = min(self._highest, self._loss_scale * self._factor), 0
        if self._skipped >= MOST_SKIPPED:
            self._skipped = 0
            raise NonFiniteError(
                f"{MOST_SKIPPED} backward passes in a row were not finite, and their steps were skipped; the weights "
                "are from the last good step. No loss scale can mend that. ampfx.diagnose finds where it begins."
            )


class State:
    """The options, loss scales and scaler of the last `initialize`. apex's interface has no object to hold them."""

    def __init__(self) -> None:
        self.opt_properties: types.SimpleNamespace | None = None
        """The options of the last `initialize`."""
        self.loss_scalers: list[LossScaler] = []
        self.verbosity = 1
        self.half: torch.dtype | None = None
        """The half type, while casts are on."""
        self.lists: dict[str, str] = {}
        """For each registered torch op, "allow" or "deny"."""
        self.scaler = Scaler(init_scale=1, dynamic=False)
        """It does the scaling and unscaling for every loss, at the scale that it is given."""
        self.has_overflowed = False

    def is_enabled(self, caller: str) -> bool:
        if self.opt_properties is None:
            raise UsageError(
                f"amp.{caller} needs amp to be set up, but it is not. First call model, optimizer = "
                'amp.initialize(model, optimizer, opt_level="O1").'
            )
        return bool(self.opt_properties.enabled)

    def say(self, text: str) -> None:
        if self.verbosity > 0:
            print(text)


STATE = State()


def state_dict(destination: dict[str, Any] | None = None) -> dict[str, Any]:
    """Each loss's scale, in apex's format."""
    found = collections.OrderedDict() if destination is None else destination
    if STATE.is_enabled("state_dict"):
        for index, scaler in enumerate(STATE.loss_scalers):
            found[f"loss_scaler{index}"] = {"loss_scale": scaler.loss_scale(), "unskipped": scaler._unskipped}
    return found


def load_state_dict(state_dict: Mapping[str, Any]) -> None:
    """Load what `state_dict` or apex saved, in order. A damaged state is an error, and changes nothing."""
    if not STATE.is_enabled("load_state_dict"):
        return
    if not isinstance(state_dict, Mapping) or not all(
        "loss_scaler" in str(key) and isinstance(entry, Mapping) and {"loss_scale", "unskipped"} <= entry.keys()
        for key, entry in state_dict.items()
    ):
        raise ArgumentError(
            'amp\'s state is {"loss_scaler0": {"loss_scale": ..., "unskipped": ...}, ...}, but got '
            f"{brief(state_dict)}. Pass what amp.state_dict() gave."
        )
    saved = [
        (check_scale("loss_scale", each["loss_scale"]), check_count("unskipped", each["unskipped"], 0, 0))
        for each in state_dict.values()
    ]
    if len(saved) != len(STATE.loss_scalers):
        warn(
            f"the state has {len(saved)} loss scales, and num_losses is {len(STATE.loss_scalers)}. They pair in order."
        )
    for scaler, (scale, unskipped) in zip(STATE.loss_scalers, saved, strict=False):
        scaler._loss_scale, scaler._unskipped = scale, unskipped
