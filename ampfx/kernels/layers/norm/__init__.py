"""Layer norm and RMS norm, from any dtype to any, with fp32 arithmetic and no fp32 copy of the input."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ampfx._torch.modes import count_dispatch_modes, no_dispatch_modes, transforms_ops
from ampfx._torch.tensors import is_plain
from ampfx.kernels.runtime._fused_op import SMALLEST, FusedOp, sample_tensor

OptionalTensor = torch.Tensor | None


def rms_norm(x: torch.Tensor, shape: Sequence[int], weight: OptionalTensor, eps: float) -> torch.Tensor:
    """`F.rms_norm`, hidden from selective checkpointing, which refuses the write that it makes to its mean on a CPU."""
    if count_dispatch_modes() and x.is_cpu and is_plain(x) and not transforms_ops():
        with no_dispatch_modes():
            return F.rms_norm(x, shape, weight, eps)
    return F.rms_norm(x, shape, weight, eps)


def _reference(
    x: torch.Tensor,
    weight: OptionalTensor,
    bias: OptionalTensor,
    shape: Sequence[int],
    eps: float,
    centre: bool,
    dtype: torch.dtype,
) -> torch.Tensor:
    wide = F.layer_norm(x.float(), shape, weight, bias, eps) if centre else rms_norm(x.float(), shape, weight, eps)
    return wide.to(dtype)


def _samples(x: torch.Tensor, *others: Any) -> tuple[Any, ...]:
    fp32 = x.new_empty(0, dtype=torch.float32)
    return (
        sample_tensor((5, 37), x, 0),
        sample_tensor((37,), fp32, 1),
        sample_tensor((37,), fp32, 2),
        (37,),
        1e-3,
        True,
        others[-1],
    )


NORM = FusedOp("norm", _reference, _samples)


def norm(
    x: torch.Tensor,
    weight: OptionalTensor,
    bias: OptionalTensor,
    shape: Sequence[int],
    eps: float,
    centre: bool,
    dtype: torch.dtype,
) -> torch.Tensor:
    """`F.layer_norm` if `centre`, and else `F.rms_norm`, with fp32 weights. The result is contiguous."""
    fits = all(part is None or (part.dtype is torch.float32 and part.shape == tuple(shape)) for part in (weight, bias))
    worth_it = x.numel() >= SMALLEST and fits and x.shape[-len(shape) :] == tuple(shape) and math.prod(shape) > 1
    return (NORM if worth_it else _reference)(x, weight, bias, shape, eps, centre, dtype)
