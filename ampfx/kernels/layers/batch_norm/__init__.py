"""A training batchnorm on channels-last input, with the residual sum and the ReLU that follow it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from ampfx._dtypes import FP32
from ampfx._torch.modes import unseen_by_dispatch_modes
from ampfx._torch.tensors import is_plain
from ampfx.kernels.runtime._autograd import OptionalTensor
from ampfx.kernels.runtime._first_use import sample_tensor
from ampfx.kernels.runtime._fused_op import SMALLEST, FusedOp
from ampfx.kernels.runtime._fused_op import Outputs as Outputs

MEAN, VARIANCE, INVERSE, GAIN = range(4)
"""The rows of the statistics, which have a column for each channel. The variance is the unbiased one."""


def _finished(normal: torch.Tensor, residual: OptionalTensor, ceiling: float) -> torch.Tensor:
    total = normal if residual is None else normal + residual
    if ceiling == math.inf:
        return total.relu()
    return F.hardtanh(total, 0, ceiling) if ceiling else total


def _definition(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    residual: OptionalTensor,
    eps: float,
    ceiling: float,
) -> torch.Tensor:
    return _finished(F.batch_norm(x.float(), None, None, weight, bias, True, 0.0, eps), residual, ceiling).to(x.dtype)


def _samples(x: torch.Tensor, weight: torch.Tensor, *others: Any) -> Iterator[tuple[Any, ...]]:
    image, skip = (sample_tensor((2, 3, 5, 19), x, at).detach().permute(0, 3, 1, 2).requires_grad_() for at in (0, 1))
    for residual, ceiling in ((skip, 1.0), (skip, 0.0), (None, math.inf)):
        yield image, sample_tensor((19,), weight, 2), sample_tensor((19,), weight, 3), residual, 1e-3, ceiling


def _is_per_channel(tensor: torch.Tensor, x: torch.Tensor) -> bool:
    return tensor.dtype is FP32 and tensor.shape == x.shape[1:2] and tensor.is_contiguous()


def _takes(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, residual: OptionalTensor, *options: Any) -> bool:
    if not (x.is_contiguous(memory_format=torch.channels_last) and x.numel() >= 2 * x.shape[1]):
        return False
    fits = residual is None or (residual.shape == x.shape and residual.dtype is x.dtype)
    return fits and _is_per_channel(weight, x) and _is_per_channel(bias, x)


BATCH_NORM = FusedOp(
    "batch_norm",
    _definition,
    outputs=lambda x, *others: (torch.empty_like(x), x.new_empty((4, x.shape[1]), dtype=FP32)),
    samples=_samples,
    takes=_takes,
    smallest=16 * SMALLEST,  # On fewer, torch's own kernels are as fast.
    saves_result=lambda x, weight, bias, residual, eps, ceiling: bool(ceiling),
)
"""It leaves the running statistics to its caller, so that it writes to no argument."""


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
    args = x, weight, bias, residual, eps, ceiling
    running = [each for each in (mean, variance) if each is not None]
    fits = len(running) != 1 and is_plain(x) and all(is_plain(each) and _is_per_channel(each, x) for each in running)
    kernels = BATCH_NORM.kernels_for(args) if fits and BATCH_NORM.supports(*args) else None
    if kernels is None:
        return _finished(F.batch_norm(x, mean, variance, weight, bias, True, momentum, eps), residual, ceiling)
    result, statistics = BATCH_NORM.run(kernels, *args)
    # As torch's kernel does, write where neither a buffer's version nor a selective checkpoint sees it.
    with unseen_by_dispatch_modes():
        for buffer, row in zip(running, (MEAN, VARIANCE), strict=False):
            buffer.data.lerp_(statistics[row], momentum)  # type: ignore[index]
    return result
