"""Clips gradients in place, for those who read them afterwards. The fused update clips as it reads."""

from __future__ import annotations

import math

import torch

from ampfx._dtypes import FP32, HALF
from ampfx._interrupts import uninterrupted
from ampfx._torch.modes import no_grad_no_modes
from ampfx.kernels.step._batches import Mode
from ampfx.kernels.step._reference import clip_factor
from ampfx.optim._grad_scales import GRAD_SCALES
from ampfx.optim._half_weights import record_of, widen_grad
from ampfx.optim._registry import distinct
from ampfx.optim._unscale_batches import UnscaleBatches, separate_gradients, sort_gradients


@uninterrupted
@no_grad_no_modes
def clip(params: list[torch.Tensor], max_norm: float, total: torch.Tensor) -> None:
    """Clip true gradients, whose sum of squares is `total`, in place."""
    if max_norm == math.inf:
        return
    batches, factor = UnscaleBatches(), clip_factor(total, max_norm).to(FP32)
    separate_gradients(params)
    for param in filter(record_of, [param for param in params if param.dtype in HALF]):
        widen_grad(param)
    groups, others = sort_gradients(params)
    for alike in groups:
        batches.add_alike(alike, Mode.WRITE, alike.grads, factor)
    for param in others:
        batches.add(param, Mode.WRITE, grad := param.grad.detach(), grad, factor)  # type: ignore[union-attr]
    batches.run()


@no_grad_no_modes
def clip_by_norm(params: list[torch.Tensor], max_norm: float) -> torch.Tensor | None:
    """As `clip_grad_norm_`. None, with nothing clipped, unless all gradients are ordinary and on one device."""
    params = distinct(params)
    groups, others = sort_gradients(params)
    if others or len({alike.grads[0].device for alike in groups}) != 1:
        return None
    GRAD_SCALES.unscale(params)
    batches, _ = GRAD_SCALES.plan_step(params)
    batches.run()
    total = torch.cat([batch.squares for batch in batches.batches]).sum()  # type: ignore[misc]
    clip(params, max_norm, total)
    return total.sqrt().float()
