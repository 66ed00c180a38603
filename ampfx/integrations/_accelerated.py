"""Accelerate's wrappers of an optimizer and a scheduler, for the fused step, which does not wait for the device.

Accelerate holds a scheduler back after a skipped step. Here it steps before the device has judged the step, and is put
back in the rare case that this was wrong: before the next step, and before either is saved.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler

from ampfx.optim._monitor import AsyncScalar
from ampfx.optim._schedulers import way_back
from ampfx.optim._update_plan import is_fused_type


class FusedOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    """A prepared optimizer that leaves the update to its scaler."""

    asker: Any = None
    """The scheduler for which `step_was_skipped` is being asked. For anyone else it waits."""
    _total: AsyncScalar | None = None
    _ways_back: tuple[Callable[[], None], ...] = ()
    _clipping: tuple[float, torch.Tensor] | None = None

    def clip_in_step(self, max_norm: float) -> torch.Tensor:
        """Have the next step clip. It also fills the tensor that this gives with the norm."""
        self._clipping = max_norm, torch.empty((), device=self.accelerator_state.device)
        return self._clipping[1]

    def step(self, closure: Callable[[], Any] | None = None) -> None:
        if not self.gradient_state.sync_gradients:
            return
        self.settle()
        (max_norm, norm), self._clipping = self._clipping or (None, None), None
        total = self.scaler.step(self.optimizer, closure, max_grad_norm=max_norm)._total
        self.scaler.update()
        self._total = AsyncScalar(total) if self.scaler.is_enabled() else None
        if norm is not None:
            norm.copy_(total.sqrt())

    @property
    def step_was_skipped(self) -> bool:
        total = 0.0 if self._total is None else self._total.poll(wait=self.asker is None)
        if total is None:
            self._ways_back = way_back([getattr(self.asker, "scheduler", self.asker)]), *self._ways_back
        return total is not None and not math.isfinite(total)

    def settle(self) -> None:
        """Put back the schedulers that have followed a skipped step. By the next step the device has long judged it."""
        ways_back, self._ways_back = self._ways_back, ()
        if ways_back and self._total is not None and not math.isfinite(self._total.poll(wait=True) or 0.0):
            for go_back in ways_back:
                go_back()

    def state_dict(self) -> Any:
        self.settle()
        return super().state_dict()

    def load_state_dict(self, state_dict: Any) -> None:
        self.settle()
        super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        self.settle()
        return {name: value for name, value in super().__getstate__().items() if name != "_total"}


class FusedScheduler(AcceleratedScheduler):  # type: ignore[misc]
    """A prepared scheduler that does not wait to learn of a skip."""

    def step(self, *args: Any, **kwargs: Any) -> None:
        fused = self._fused()
        for optimizer in fused:
            optimizer.asker = self
        try:
            super().step(*args, **kwargs)
        finally:
            for optimizer in fused:
                optimizer.asker = None

    def state_dict(self) -> Any:
        for optimizer in self._fused():
            optimizer.settle()
        return super().state_dict()

    def _fused(self) -> list[FusedOptimizer]:
        return [each for each in self.optimizers if isinstance(each, FusedOptimizer)]


def with_fused_step(prepared: Any) -> Any:
    """Accelerate's own wrapper, changed in place, since the accelerator and its schedulers hold it too."""
    if type(prepared) is AcceleratedOptimizer and is_fused_type(prepared.optimizer):
        prepared.__class__ = FusedOptimizer
    elif type(prepared) is AcceleratedScheduler:
        prepared.__class__ = FusedScheduler
    return prepared
