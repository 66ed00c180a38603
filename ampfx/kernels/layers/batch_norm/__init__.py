"""A training batchnorm on channels-last input, with the residual sum and the ReLU that follow it."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ampfx._dtypes import FP32
from ampfx._torch.tensors import is_plain
from ampfx.kernels.runtime._fused_op import SMALLEST, FusedOp, sample_tensor

OptionalTensor = torch.Tensor | None
FEWEST = 16 * SMALLEST
"""Elements. On fewer, torch's own kernels are as fast."""


class Running(NamedTuple):
    """The statistics that the kernel's forward updates. The reference leaves them, as backward may run it again."""

    mean: OptionalTensor = None
    variance: OptionalTensor = None
    momentum: float = 0.0


def _finished(normal: torch.Tensor, residual: OptionalTensor, ceiling: float) -> torch.Tensor:
    total = normal if residual is None else normal + residual
    if ceiling == math.inf:
        return total.relu()
    return F.hardtanh(total, 0, ceiling) if ceiling else total


def _reference(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    residual: OptionalTensor,
    eps: float,
    ceiling: float,
    running: Running,
) -> torch.Tensor:
    return _finished(F.batch_norm(x.float(), None, None, weight, bias, True, 0.0, eps), residual, ceiling).to(x.dtype)


def _samples(x: torch.Tensor, weight: torch.Tensor, *others: Any) -> tuple[Any, ...]:
    images = [sample_tensor((2, 3, 5, 19), x, phase).detach().permute(0, 3, 1, 2).requires_grad_() for phase in (0, 1)]
    return images[0], sample_tensor((19,), weight, 2), sample_tensor((19,), weight, 3), images[1], 1e-3, 1.0, Running()


BATCH_NORM = FusedOp("batch_norm", _reference, _samples)


def batch_norm(
    x: torch.Tensor,
    mean: OptionalTensor,
    variance: OptionalTensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    momentum: float,
    eps: float,
    residual: OptionalTensor,
    ceiling: float,
) -> torch.Tensor:
    """`F.batch_norm(..., training=True) + residual`, clamped to between 0 and `ceiling` unless that is 0."""
    per_channel = [each for each in (weight, bias, mean, variance) if each is not None]
    fits = all(
        is_plain(each) and each.dtype is FP32 and each.shape == x.shape[1:2] and each.is_contiguous()
        for each in per_channel
    )
    fits = fits and (mean is None) == (variance is None) and (residual is None or residual.shape == x.shape)
    if (
        fits
        and x.numel() >= max(FEWEST, 2 * x.shape[1])
        and is_plain(x)
        and x.is_contiguous(memory_format=torch.channels_last)
    ):
        args = x, weight, bias, residual, eps, ceiling, Running(mean, variance, momentum)
        if BATCH_NORM.kernels_for(args) is not None:
            return BATCH_NORM(*args)
    return _finished(F.batch_norm(x, mean, variance, weight, bias, True, momentum, eps), residual, ceiling)
