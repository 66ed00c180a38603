"""Follows the scalers through one call, and does for each replay what their steps would do on the host."""

from __future__ import annotations

import dataclasses
import weakref
from typing import Any, NamedTuple

import torch

from ampfx._errors import UsageError
from ampfx._sources import running_line
from ampfx._torch.modules import count_as_stepped
from ampfx.kernels.step._batches import Settings
from ampfx.kernels.step._table import SETTINGS, UploadedSettings, settings_table
from ampfx.optim._cuda_graphs import Listener
from ampfx.optim._monitor import Outcome
from ampfx.optim._scaler import Scaler
from ampfx.optim._schedulers import steps_of
from ampfx.optim._update_plan import settings_of
from ampfx.replay._obstacles import Obstacle


class Rehearsal(Listener):
    """The listener of an ordinary call, which learns what the capture of a like call must prepare."""

    def __init__(self, weights: list[torch.Tensor]) -> None:
        self.scalers: dict[Scaler, None] = {}
        self.groups = 0
        """The number of parameter groups in all its steps."""
        self.dropped: set[int] = set()
        """The ids of the weights whose gradients it sets to None before it has used any."""
        self.obstacle: Obstacle | None = None
        self._weights = [each for each in weights if each.grad is not None]

    def meet(self, scaler: Scaler) -> None:
        if not self.scalers:
            self.dropped = {id(each) for each in self._weights if each.grad is None}
        self.scalers[scaler] = None

    def before_step(self, optimizers: list[Any]) -> None:
        self.groups += sum(len(each.param_groups) for each in optimizers)

    def note_refusal(self, message: str) -> None:
        self.obstacle = self.obstacle or Obstacle(message.rstrip("."), running_line())


class _Step(NamedTuple):
    """One captured call of `Scaler.step`."""

    optimizers: list[weakref.ref[Any]]
    max_norm: float
    scheduled: list[int]
    """For each scheduler, the steps that it has taken in this call by then."""


class Steps(Listener):
    """The listener of a capture, which afterwards serves its replays."""

    def __init__(self, rehearsal: Rehearsal, schedulers: list[Any], device: torch.device) -> None:
        self.scalers = dict(rehearsal.scalers)
        self._schedulers, self._first = schedulers, list(map(steps_of, schedulers))
        # Not in the graph's own memory, which its earlier kernels may use for something else.
        self._table = torch.zeros(rehearsal.groups * SETTINGS, dtype=torch.float64, device=device)
        self._used = 0
        self._steps: list[_Step] = []
        self._outcomes: list[tuple[Scaler, Outcome]] = []
        self._scheduled: list[int] = []
        self._options: list[Any] = []

    def meet(self, scaler: Scaler) -> None:
        if scaler not in self.scalers:
            raise UsageError("it uses another scaler than in the call before")

    def settings_for(self, optimizers: list[Any], max_norm: float, settings: list[Settings]) -> list[Settings]:
        start, self._used = self._used, self._used + len(settings) * SETTINGS
        if self._used > len(self._table):
            raise UsageError("it takes more steps than in the call before")
        self._steps.append(_Step(list(map(weakref.ref, optimizers)), max_norm, self._steps_of_schedulers()))
        return UploadedSettings(settings, self._table[start : self._used])

    def after_step(self, scaler: Scaler, outcome: Outcome) -> None:
        self._outcomes.append((scaler, outcome))

    def _steps_of_schedulers(self) -> list[int]:
        return [steps_of(each) - first for each, first in zip(self._schedulers, self._first, strict=True)]

    def end_capture(self) -> None:
        self._scheduled = self._steps_of_schedulers()
        for scheduler, steps in zip(self._schedulers, self._scheduled, strict=True):
            if steps and any(isinstance(group["lr"], torch.Tensor) for group in scheduler.optimizer.param_groups):
                raise UsageError("its scheduler writes to a tensor. Give the optimizer a float as lr")
            if steps < 0 or not isinstance(steps, int):
                raise UsageError("it sets its scheduler to an epoch. Step that outside")
        self.settle()
        self._options = self._options_now()

    def _options_now(self) -> list[Any]:
        return [scaler._captured_options() for scaler in self.scalers]

    @property
    def are_current(self) -> bool:
        return self._options == self._options_now()

    def settle(self, *, has_failed: bool = False) -> None:
        for scaler in self.scalers:
            scaler._settle(has_failed=has_failed)

    def before_replay(self) -> None:
        """Step the schedulers as the function would, and send the graph the options that each step would then have."""
        settings, done = [], [0] * len(self._schedulers)
        for step in self._steps:
            done = self._schedule(done, step.scheduled)
            for reference in step.optimizers:
                settings += [each for _, each in settings_of(reference(), step.max_norm)]
                count_as_stepped(reference())
        self._schedule(done, self._scheduled)
        if settings:
            self._table[: self._used].copy_(settings_table(settings, self._table.device))

    def _schedule(self, done: list[int], wanted: list[int]) -> list[int]:
        for scheduler, first, last in zip(self._schedulers, done, wanted, strict=True):
            for _ in range(first, last):
                scheduler.step()
        return wanted

    def after_replay(self) -> None:
        self.settle()
        for scaler, outcome in self._outcomes:  # These are read later, if the step turns out to have been skipped.
            squares, losses = ([each.clone() for each in tensors] for tensors in (outcome.squares, outcome.losses))
            scaler._report(dataclasses.replace(outcome, squares=squares, losses=losses))
