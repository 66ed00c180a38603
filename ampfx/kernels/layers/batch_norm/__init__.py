"""A training batchnorm on channels-last input, with the residual sum and the ReLU that follow it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from ampfx._dtypes import FP32
from ampfx._torch.modes import unseen_by_dispatch_modes
from ampfx._torch.ops import lerp_all
from ampfx._torch.tensors import is_plain
from ampfx.kernels.runtime._autograd import OptionalTensor
from ampfx.kernels.runtime._first_use import sample_tensor, sample_width
from ampfx.kernels.runtime._fused_op import SMALLEST, FusedOp
from ampfx.kernels.runtime._fused_op import Outputs as Outputs

MEAN, VARIANCE, INVERSE, GAIN = range(4)
"""The rows of the statistics, which have a column for each channel. The variance is the unbiased one."""


def _finished(normal: torch.Tensor, residual: OptionalTensor, ceiling: float, dtype: torch.dtype) -> torch.Tensor:
    total = (normal if residual is None else normal + residual).to(dtype)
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
) -> Outputs:
    normal = F.batch_norm(x.float(), None, None, weight, bias, True, 0.0, eps)
    result = _finished(normal, residual, ceiling, x.dtype)
    # A GPU's kernel adds the two gradients in fp32, and a CPU's leaves that to torch.
    return result, _finished(normal, residual, ceiling, x.dtype) if x.is_cuda else result.view_as(result)


def _outputs(x: torch.Tensor, *others: Any) -> Outputs:
    result = torch.empty_like(x)
    return result, result.detach(), x.new_empty((4, x.shape[1]), dtype=FP32)


def laid_out(tensor: OptionalTensor) -> Any:
    return None if tensor is None else tensor.contiguous(memory_format=torch.channels_last)


def _samples(x: torch.Tensor, weight: Any, bias: Any, residual: Any, eps: float, ceiling: float) -> Iterator[Any]:
    width = sample_width(x.shape[1])
    image, skip = (sample_tensor((2, 3, 5, width), x, at).permute(0, 3, 1, 2) for at in (0, 1))
    affine = sample_tensor((width,), weight, 2), sample_tensor((width,), weight, 3)
    yield image, *affine, None if residual is None else skip, 1e-3, 1.0 if 0 < ceiling < math.inf else ceiling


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
    outputs=_outputs,
    samples=_samples,
    takes=_takes,
    devices=("cpu", "cuda"),
    variant=lambda x, *others: (sample_width(x.shape[1]), others[-1]),
    smallest=16 * SMALLEST,  # On fewer, torch's own kernels are as fast.
    saves_result=lambda x, weight, bias, residual, eps, ceiling: bool(ceiling),
)
"""It gives its result twice, so that two readers' gradients are added in its kernel.

It leaves the running statistics to its caller, so that it writes to no argument.
"""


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
) -> Outputs:
    """Twice `F.batch_norm(..., training=True) + residual`, clamped to between 0 and `ceiling` unless that is 0."""
    args = x, weight, bias, residual, eps, ceiling
    running = [each for each in (mean, variance) if each is not None]
    fits = len(running) != 1 and is_plain(x) and all(is_plain(each) and _is_per_channel(each, x) for each in running)
    kernels = BATCH_NORM.choose(args) if fits else None
    if kernels is None:
        return (
            _finished(F.batch_norm(x, mean, variance, weight, bias, True, momentum, eps), residual, ceiling, x.dtype),
        ) * 2
    result, second, statistics = BATCH_NORM.run(kernels, *args)
    # As torch's kernel does, write where neither a buffer's version nor a selective checkpoint sees it.
    with unseen_by_dispatch_modes():
        if running:
            lerp_all([each.data for each in running], statistics.unbind()[: VARIANCE + 1], momentum)
    return result, second
