"""One step: check, clip, update and adjust the scale, on the fused path or the general one."""

from __future__ import annotations

import contextlib
import copy
import math
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ampfx._dtypes import FP32
from ampfx._hardware import widest_dtype
from ampfx._torch.modes import no_grad_no_modes
from ampfx._torch.modules import count_as_stepped, step_hooks
from ampfx.kernels.step._batches import Mode
from ampfx.kernels.step._reference import clip_factor
from ampfx.masters._master_weight import master_of
from ampfx.passes.step._lower_step import compiled
from ampfx.passes.step._step_graph import Shape, on_device, step_graph
from ampfx.training import _update_plan
from ampfx.training._grad_scales import GRAD_SCALES
from ampfx.training._loss_scale import LossScale
from ampfx.training._monitor import AsyncScalar, Outcome
from ampfx.training._optimizer_hooks import OWN_HOOKS, params_of
from ampfx.training._ranks import is_distributed, total_over_ranks
from ampfx.training._unscale_batches import UnscaleBatches


class _NotFiniteError(Exception):
    """Leaves an optimizer's step from inside its closure."""


class Stepper:
    """Runs one call of `Scaler.step`. Afterwards `total` and `outcome` tell how it went."""

    def __init__(
        self,
        optimizer: Any,
        scale: LossScale,
        group: Any,
        max_norm: float,
        losses: Iterable[torch.Tensor],
    ) -> None:
        self._optimizer, self._scale, self._group = optimizer, scale, group
        self._max_norm, self._losses = max_norm, losses
        self._params = params_of(optimizer)
        self.total: torch.Tensor
        self.outcome: Outcome | None = None

    def fused(self) -> None:
        """It never waits for the device, so the optimizer's hooks run whether or not the step is skipped."""
        optimizer = self._optimizer
        before, after = ([hook for hook in hooks if hook not in OWN_HOOKS] for hooks in step_hooks(optimizer))
        if before:
            GRAD_SCALES.unscale(self._params)
        for hook in before:
            hook(optimizer, (optimizer,), {})
        self._measure(fused=True)
        count_as_stepped(optimizer)
        for hook in after:
            hook(optimizer, (optimizer,), {})

    def check(self) -> torch.Tensor:
        """Unscale, and give a number on the device that is finite if all gradients are."""
        self._measure()
        return self.total

    def general(self, *, can_skip: bool) -> None:
        if not can_skip:
            self._measure()
        elif not math.isfinite(self.check().item()):
            count_as_stepped(self._optimizer)
            return
        self._clip()
        self._optimizer.step()

    def with_closure(self, closure: Callable[[], Any], *, can_skip: bool) -> None:
        """For optimizers that may evaluate the loss many times. One overflow undoes the whole step."""
        undo = _snapshot(self._optimizer, self._params) if can_skip else None
        first: list[torch.Tensor] = []

        def evaluate() -> Any:
            loss = closure()
            self._measure()
            first.append(self.total)
            if can_skip and not math.isfinite(self.total.item()):
                raise _NotFiniteError
            self._clip()
            return loss

        self.total = torch.zeros(())
        try:
            with self._scale.held():
                self._optimizer.step(evaluate)
            self.total = first[0] if first else self.total
        except _NotFiniteError:
            assert undo is not None
            undo()

    @no_grad_no_modes
    def _measure(self, *, fused: bool = False) -> None:
        """Run the step's graph."""
        batches, flag = GRAD_SCALES.step_work(self._params)
        update = _update_plan.prepare(self._optimizer, self._max_norm) if fused else _update_plan.Update([])
        device = (
            batches.batches[0].device
            if batches.batches
            else self._params[0].device
            if self._params
            else torch.device("cpu")
        )
        ranks = is_distributed()
        counts = bool(batches.batches) or (ranks and self._group is not None)

        def combine(squares: list[torch.Tensor]) -> torch.Tensor:
            parts = [on_device(part, device) for part in squares] or [
                torch.zeros(0, dtype=widest_dtype(device), device=device)
            ]
            joined = parts[0] if len(parts) == 1 else torch.cat(parts)
            earlier = None if flag is None else on_device(flag, device)
            if ranks:
                owners = [owner for batch in batches.owners for owner in batch]
                return total_over_ranks(joined, earlier, owners, self._params, self._group)
            return joined.sum() if earlier is None else joined.sum() + earlier

        scale = self._scale
        state = scale.current(device).state if scale.dynamic and counts else None
        shape = Shape(
            batches.devices, tuple(batch.device for batch in update.batches), None if state is None else state.device
        )
        squares, self.total, since_change, next_state = compiled(step_graph, shape).forward(
            batches.batches,
            batches.factors,
            combine,
            update.batches,
            update.settings,
            state,
            scale.rule,
            scale.since_change,
        )
        _update_plan.mark_written(update)
        if next_state is not None:
            scale.propose(since_change, next_state)
        if counts:
            reading = AsyncScalar(self.total)
            self.outcome = Outcome(weakref.ref(self._optimizer), reading, batches.owners, squares, list(self._losses))
            # Where the answer is already here, a skipped first step leaves no state. Elsewhere it leaves zeros.
            if update.new_states and self.total.is_cpu and not math.isfinite(reading.poll() or 0.0):
                for param in update.new_states:
                    del self._optimizer.state[param]

    @no_grad_no_modes
    def _clip(self) -> None:
        if self._max_norm == math.inf:
            return
        batches, factor = UnscaleBatches(), clip_factor(self.total, self._max_norm).to(FP32)
        for param in self._params:
            master = master_of(param)
            if master is not None:
                master.widen_grad()
            if param.grad is not None:
                batches.add(param, Mode.WRITE, grad := param.grad.detach(), grad, factor)
        batches.run()


@no_grad_no_modes
def _snapshot(optimizer: Any, params: list[torch.Tensor]) -> Callable[[], None]:
    """A function that puts weights and optimizer state back as they are now."""
    weights = [master.value() if (master := master_of(param)) else param.clone() for param in params]

    def keep(value: Any) -> Any:
        # Items of lists, such as LBFGS's long history, are replaced and never written to.
        return value.clone() if isinstance(value, torch.Tensor) else copy.copy(value)

    states = {
        key: {name: keep(value) for name, value in state.items()} if isinstance(state, dict) else keep(state)
        for key, state in getattr(optimizer, "state", {}).items()
    }

    @no_grad_no_modes
    def undo() -> None:
        for param, weight in zip(params, weights, strict=True):
            master = master_of(param)
            if master is None:
                param.copy_(weight)
            else:
                master.assign(weight)
        with contextlib.suppress(AttributeError):
            optimizer.state.clear()
            optimizer.state.update(states)

    return undo
