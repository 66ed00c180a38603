"""The loss scale: its options, and its state, which stays on the device."""

from __future__ import annotations

import array
import contextlib
import math
import numbers
from collections.abc import Iterator
from typing import Any

import torch

from ampfx._errors import ArgumentError, ArgumentTypeError, brief
from ampfx._torch.modes import no_dispatch_modes
from ampfx.kernels.runtime._cuda_graphs import cached_upload, is_capturing, keep_for_replays, refuse_cold_capture
from ampfx.kernels.step._batches import CLEAN_STEPS, INVERSE, SCALE, ScaleRule
from ampfx.kernels.step._select import kernels_for
from ampfx.kernels.step._table import upload
from ampfx.optim._step_graph import on_device, with_earlier_steps

_CPU = torch.device("cpu")
_SMALLEST, _LARGEST = 2.0**-126, torch.finfo(torch.float32).max


class ScaleValue:
    """One value of the scale. It is never written to, so its identity stands for its value."""

    def __init__(self, state: torch.Tensor) -> None:
        self.state = state
        self.scale, self.inverse = state[SCALE], state[INVERSE]

    @classmethod
    def of(cls, scale: float, clean_steps: int, device: torch.device) -> ScaleValue:
        rounded = array.array("f", [scale])[0]
        with no_dispatch_modes(), torch.inference_mode(False):
            return cls(upload(array.array("f", [rounded, 1 / rounded, clean_steps]), device))

    @staticmethod
    @cached_upload
    def one(device: torch.device) -> ScaleValue:
        return ScaleValue.of(1.0, 0, device)


class LossScale:
    """A fixed or dynamic loss scale. A step proposes its next value, which holds from the next `commit`."""

    def __init__(self, scale: float, rule: ScaleRule, *, dynamic: bool, clean_steps: int = 0) -> None:
        self.rule = rule
        self.dynamic = dynamic
        self.is_one = not dynamic and scale == 1
        self._current = ScaleValue.of(scale, clean_steps, _CPU)
        self._first_state = self._current.state
        self._pending: torch.Tensor | None = None
        self._held = False
        self.since_change: torch.Tensor | None = None
        """The sum of the totals of the steps since the scale last changed."""
        self._home: torch.Tensor | None = None
        """Once a CUDA graph has the scale: its newest state, which steps and replays write in place."""
        self.is_from_capture = False
        """The scale in force is a tensor that a CUDA graph's replay fills."""

    def current(self, device: torch.device | None = None) -> ScaleValue:
        """The scale in force. It moves to the first accelerator that it meets, and stays there."""
        state = self._current.state
        if device is not None and device.type != "cpu" and state.is_cpu:
            refuse_cold_capture("the loss scale is not on the device yet")
            self._current = ScaleValue(on_device(state, device))
        return keep_for_replays(self._current) if is_capturing() else self._current

    def propose(self, since_change: torch.Tensor, state: torch.Tensor) -> None:
        self.since_change = since_change
        if self._home is None:
            self._pending = state
        else:
            self._home.copy_(state)

    @property
    def is_in_cuda_graph(self) -> bool:
        return self._home is not None or is_capturing()

    @property
    def identity(self) -> tuple[Any, ...]:
        """What a CUDA graph that has this scale goes by. The graph keeps the tensor alive."""
        return (self.rule, id(self._home)) if self.dynamic else (self.read()[0],)

    def commit(self) -> None:
        if self._held:
            return
        is_captured = self.dynamic and self._current.state.is_cuda and is_capturing()
        if is_captured and self._home is None:
            self._home = keep_for_replays(self._current.state if self._pending is None else self._pending)
            self._pending = None
        if self._home is not None:  # Gradients that are still scaled must keep the value that they were made with.
            self._current, self.since_change, self.is_from_capture = ScaleValue(self._home.clone()), None, is_captured
        elif self._pending is not None:
            self._current, self._pending, self.since_change = ScaleValue(self._pending), None, None

    def count(self, total: torch.Tensor) -> None:
        """Propose what a step with this sum of squares would have."""
        state = self.current(total.device).state
        total = with_earlier_steps(on_device(total, state.device), self.since_change)
        self.propose(total, kernels_for(state.device).update_scale(state, total, self.rule))

    def succeed(self, earlier: LossScale) -> None:
        """Take the place of a scale, also in any CUDA graph that has that."""
        if earlier._home is not None and earlier is not self:
            self._home = earlier._home.copy_(self._current.state)
            self.commit()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Keep one scale through a step that runs several backwards."""
        self.commit()
        self._held = True
        try:
            yield
        finally:
            self._held = False

    def read(self, *, pending: bool = True) -> tuple[float, int]:
        """The scale and the count of clean steps. If the scale is dynamic, this waits for the device."""
        state = self._pending if pending and self._pending is not None else self._current.state
        if self._home is not None:
            state = self._home
        values = (state if self.dynamic else self._first_state).tolist()
        return values[SCALE], int(values[CLEAN_STEPS])


def check_number(name: str, value: Any, rule: str, holds: Any, example: object) -> float:
    """`value` as a float, if it is a real number for which `holds` is true."""
    if type(value) is float and holds(value):
        return value
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        value = value.item()
    message = f"{name} must be {rule}, but got {brief(value)}. Use, for example, {example}."
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ArgumentTypeError(message)
    try:
        number = float(value)
    except OverflowError:
        raise ArgumentError(message) from None
    if not holds(number):
        raise ArgumentError(message)
    return number


def check_scale(name: str, value: Any) -> float:
    rule = "a positive, finite number within fp32's range"
    return check_number(name, value, rule, lambda x: _SMALLEST <= x <= _LARGEST, "2**16")


def check_count(name: str, value: Any, least: int, example: int) -> int:
    rule = f"a whole number, at least {least}"
    return int(check_number(name, value, rule, lambda x: least <= x < math.inf and x == int(x), example))


def check_rule(
    growth_factor: Any, backoff_factor: Any, growth_interval: Any, min_scale: Any, max_scale: Any
) -> ScaleRule:
    rule = ScaleRule(
        check_number("growth_factor", growth_factor, "a finite number above 1", lambda x: 1 < x < math.inf, 2),
        check_number("backoff_factor", backoff_factor, "a number between 0 and 1", lambda x: 0 < x < 1, 0.5),
        check_count("growth_interval", growth_interval, 1, 2000),
        check_scale("min_scale", min_scale),
        check_scale("max_scale", max_scale),
    )
    if rule.min_scale > rule.max_scale:
        raise ArgumentError(
            f"min_scale must not exceed max_scale, but got {rule.min_scale:g} and {rule.max_scale:g}. Lower the first "
            "or raise the second."
        )
    return rule
