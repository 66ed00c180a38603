"""One pass over some optimizers' gradients: unscale, check and measure, and on the fused path clip and update too."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from ampfx._hardware import widest_dtype
from ampfx._interrupts import uninterrupted
from ampfx._torch.modes import no_grad_no_modes
from ampfx.kernels.runtime._cuda_graphs import is_capturing
from ampfx.kernels.step._select import kernels_for
from ampfx.optim._cuda_graphs import LISTENER, refuse_capture
from ampfx.optim._grad_scales import GRAD_SCALES
from ampfx.optim._loss_scale import LossScale
from ampfx.optim._monitor import AsyncScalar, Outcome
from ampfx.optim._ranks import is_distributed, total_over_ranks
from ampfx.optim._step_graph import Shape, on_device, step_graph
from ampfx.optim._step_passes import compiled
from ampfx.optim._update_plan import Update, plan_update


class StepInputs(NamedTuple):
    """The arguments of one call of `Scaler.step`, after their validation."""

    optimizers: list[Any]
    params: list[torch.Tensor]
    """Those of them all, each once."""
    scale: LossScale
    group: Any
    """The ranks that share one decision to skip, or None."""
    max_norm: float = math.inf
    losses: Iterable[torch.Tensor] = ()


class Step:
    """A planned step. Building it does all that can fail and changes nothing; `run` then only launches kernels."""

    @no_grad_no_modes
    def __init__(self, inputs: StepInputs, fused: Iterable[Any] = ()) -> None:
        """`fused` are the optimizers whose update it is to make, if it can."""
        self._inputs = inputs
        self._grads, self._earlier_overflow = GRAD_SCALES.plan_step(inputs.params)
        self._grads.check_kernels()
        true_grads = {key: grad for key, (_, grad) in self._grads.new_grads.items()}
        plans = {optimizer: plan_update(optimizer, inputs.max_norm, true_grads) for optimizer in fused}
        updates = [plan for plan in plans.values() if isinstance(plan, Update)]
        self._update = functools.reduce(Update.join, updates) if updates else None
        self.why_not_fused = {optimizer: plan for optimizer, plan in plans.items() if isinstance(plan, str)}
        """For those whose update is left to their own step after all."""
        self._is_captured = is_capturing()
        for reason in self.why_not_fused.values():
            refuse_capture(reason)
        if self._is_captured and self._update is not None and (listener := LISTENER.get()) is not None:
            self._update.settings = listener.settings_for(inputs.optimizers, inputs.max_norm, self._update.settings)
        if self._is_captured and inputs.scale.dynamic and not inputs.scale.is_from_capture:
            refuse_capture("its scaled backward ran outside the graph")

        self._device = next(iter((*self._grads.devices, *(p.device for p in inputs.params[:1]))), torch.device("cpu"))
        # A step with no gradients says nothing about the scale, unless another rank has some.
        self._counts = bool(self._grads.batches) or (is_distributed() and inputs.group is not None)
        self._scale = inputs.scale.current(self._device).state if inputs.scale.dynamic and self._counts else None
        scale_device = None if self._scale is None else self._scale.device
        if self._scale is not None:
            kernels_for(self._scale.device).for_scale(self._scale)
        self._graph = compiled(
            step_graph, Shape(self._grads.devices, self._update.devices if self._update else (), scale_device)
        )

        self._total: torch.Tensor | None = None
        self.total: torch.Tensor
        """After `run`: the gradients' sum of squares, on the device. It is finite exactly if they all are."""
        self.outcome: Outcome | None = None

    @uninterrupted
    @no_grad_no_modes
    def run(self) -> Step:
        try:
            if self._update is None:
                self._launch()
            else:
                self._update.all_or_nothing(self._launch)
        except BaseException:
            GRAD_SCALES.finish_step(self._grads)
            raise
        return self

    def _launch(self) -> None:
        inputs, grads, update = self._inputs, self._grads, self._update
        weights = (update.batches, update.settings) if update else ([], [])
        scale = self._scale, inputs.scale.rule, inputs.scale.since_change
        squares, self.total, since_change, next_scale = self._graph.forward(
            grads.batches, grads.factors, self._after_unscaling, *weights, *scale
        )
        if update is not None:
            update.finish()
        GRAD_SCALES.forget(inputs.params)
        if next_scale is not None:
            inputs.scale.propose(since_change, next_scale)
        if self._counts:
            first = weakref.ref(inputs.optimizers[0])
            self.outcome = Outcome(first, self.total, grads.owners, squares, list(inputs.losses))
            # Where the answer is already here, a skipped first step leaves no state. Elsewhere it leaves zeros.
            if update is not None and self.total.is_cpu and not math.isfinite(AsyncScalar(self.total).poll() or 0.0):
                update.drop_first_state()

    def _after_unscaling(self, squares: list[torch.Tensor]) -> torch.Tensor:
        """The graph calls this between its unscale and its update, for one total over all batches and ranks."""
        if self._total is None:  # A second try must not send it to the other ranks again.
            GRAD_SCALES.finish_step(self._grads)
            if self._update is not None:
                self._update.begin()
            self._total = self._sum(squares)
        return self._total

    def _sum(self, squares: list[torch.Tensor]) -> torch.Tensor:
        device = self._device
        parts = [on_device(part, device) for part in squares] or [
            torch.zeros(0, dtype=widest_dtype(device), device=device)
        ]
        joined = parts[0] if len(parts) == 1 else torch.cat(parts)
        earlier = None if self._earlier_overflow is None else on_device(self._earlier_overflow, device)
        if is_distributed():
            owners = [owner for batch in self._grads.owners for owner in batch]
            return total_over_ranks(joined, earlier, owners, self._inputs.params, self._inputs.group)
        return joined.sum() if earlier is None else joined.sum() + earlier
