"""Follows the outcome of steps without waiting for the device."""

from __future__ import annotations

import collections
import ctypes
import dataclasses
import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from ampfx._torch.tensors import FakeTensor
from ampfx.kernels.runtime._cuda_graphs import keep_for_replays


@dataclasses.dataclass(eq=False, repr=False)
class StepResult:
    """What `Scaler.step` did. Reading either attribute waits for the device."""

    _total: torch.Tensor
    _can_skip: bool = True

    @property
    def skipped(self) -> bool:
        """Whether a gradient was not finite, so that weights and optimizer state were left as they were."""
        return self._can_skip and not math.isfinite(self._total.item())

    @property
    def grad_norm(self) -> float:
        """The 2-norm of the true gradients before clipping; inf or NaN if the step was skipped."""
        return math.sqrt(self._total.item())

    def __bool__(self) -> bool:
        """False for a skipped step, for which GradScaler returns None."""
        return not self.skipped

    def __repr__(self) -> str:
        return f"StepResult(skipped={self.skipped}, grad_norm={self.grad_norm:.6g})"


class AsyncScalar:
    """A number on its way from the device."""

    def __init__(self, total: torch.Tensor) -> None:
        self._event = None
        self._host = total
        if total.is_cuda and not isinstance(total, FakeTensor):
            self._host = torch.empty((), dtype=total.dtype, device="cpu", pin_memory=True)
            self._host.copy_(total, non_blocking=True)
            self._event = torch.cuda.current_stream(total.device).record_event()

    def poll(self, *, wait: bool = False) -> float | None:
        """The number, if it has arrived."""
        if self._event is not None:
            if wait:
                self._event.synchronize()
            elif not self._event.query():
                return None
        if isinstance(self._host, FakeTensor) or self._host.is_meta:
            return 0.0  # There is no number, and so nothing to report.
        if self._host.is_cpu:
            return ctypes.c_double.from_address(self._host.data_ptr()).value
        return self._host.item()


@dataclasses.dataclass
class Outcome:
    """What a step leaves behind, in case it turns out to have been skipped."""

    optimizer: weakref.ref[Any]
    total: torch.Tensor
    owners: list[list[Any]]
    squares: list[torch.Tensor]
    losses: Sequence[torch.Tensor]

    def let_go(self) -> None:
        """Keep the parameters only weakly, now that this outcome may be kept for long."""
        self.owners = [list(map(weakref.ref, batch)) for batch in self.owners]

    def culprits(self) -> list[torch.Tensor]:
        """The parameters whose gradients were not finite on this rank."""
        pairs = (
            zip(owners, squares.tolist(), strict=True)
            for owners, squares in zip(self.owners, self.squares, strict=True)
        )
        found = [owner() for batch in pairs for owner, value in batch if not math.isfinite(value)]
        return [owner for owner in found if owner is not None]

    def loss_was_finite(self) -> bool:
        return all(bool(loss.isfinite().all()) for loss in self.losses)


class StepMonitor:
    """The counts of steps taken and skipped, updated as their outcomes arrive from the device."""

    def __init__(self) -> None:
        self.taken = 0
        self.skipped = 0
        self.last_skipped: Outcome | None = None
        self._waiting: collections.deque[tuple[Outcome, AsyncScalar]] = collections.deque()
        # One optimizer's clean steps must not hide another's endless skips.
        self._in_a_row: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._replays: torch.Tensor | None = None
        """On the device: the steps of CUDA graphs that were taken, skipped, and skipped in a row."""
        self._replays_in_a_row: int | None = None
        """As last read. None until a step has been captured."""

    def add(self, outcome: Outcome) -> None:
        self._waiting.append((outcome, AsyncScalar(outcome.total)))
        if self._replays is None and outcome.squares and outcome.squares[0].is_cuda:  # A capture could not zero it.
            self._replays = torch.zeros(3, dtype=torch.int64, device=outcome.squares[0].device)

    def count_in_graph(self, total: torch.Tensor) -> None:
        """No Python runs at a replay of a CUDA graph, so the graph itself counts."""
        if self._replays is not None:
            taken, skipped, in_a_row = keep_for_replays(self._replays)
            is_skipped = total.to(taken.device).isfinite().logical_not()
            taken.add_(is_skipped.logical_not())
            skipped.add_(is_skipped)
            in_a_row.add_(1).mul_(is_skipped)
            self._replays_in_a_row = self._replays_in_a_row or 0

    def start_from(self, taken: int, skipped: int) -> None:
        self._waiting.clear()
        self.forget_run()
        self.taken, self.skipped, self.last_skipped = taken, skipped, None
        if self._replays is not None:
            self._replays.zero_()

    def catch_up(self, *, wait: bool = False) -> None:
        if wait and self._replays is not None and self._replays_in_a_row is not None:
            taken, skipped, self._replays_in_a_row = self._replays.tolist()
            self.taken, self.skipped = self.taken + taken, self.skipped + skipped
            self._replays[:2].zero_()
        while self._waiting:
            total = self._waiting[0][1].poll(wait=wait)
            if total is None:
                return
            outcome, _ = self._waiting.popleft()
            finite = math.isfinite(total)
            self.taken, self.skipped = self.taken + finite, self.skipped + (not finite)
            if not finite:
                outcome.let_go()
                self.last_skipped = outcome
            optimizer = outcome.optimizer()
            if optimizer is not None:
                self._in_a_row[optimizer] = 0 if finite else self._in_a_row.get(optimizer, 0) + 1

    @property
    def in_a_row(self) -> int:
        return max([self._replays_in_a_row or 0, *self._in_a_row.values()])

    def forget_run(self) -> None:
        self._in_a_row.clear()
        self._replays_in_a_row = self._replays_in_a_row and 0
