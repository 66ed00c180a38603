"""Layer norm and RMS norm, from any dtype to any, with fp32 arithmetic and no fp32 copy of the input."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ampfx._dtypes import FP32
from ampfx._torch.modes import count_dispatch_modes, no_dispatch_modes, transforms_ops
from ampfx._torch.tensors import is_plain
from ampfx.kernels.runtime._autograd import OptionalTensor
from ampfx.kernels.runtime._first_use import sample_tensor
from ampfx.kernels.runtime._fused_op import SMALLEST as SMALLEST
from ampfx.kernels.runtime._fused_op import FusedOp, Outputs


def rms_norm(x: torch.Tensor, shape: Sequence[int], weight: OptionalTensor, eps: float) -> torch.Tensor:
    """`F.rms_norm`, hidden from selective checkpointing, which refuses the write that it makes to its mean on a CPU."""
    if count_dispatch_modes() and x.is_cpu and is_plain(x) and not transforms_ops():
        with no_dispatch_modes():
            return F.rms_norm(x, shape, weight, eps)
    return F.rms_norm(x, shape, weight, eps)


def _definition(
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


def _outputs(
    x: torch.Tensor, weight: Any, bias: Any, shape: Sequence[int], eps: Any, centre: Any, dtype: Any
) -> Outputs:
    """The statistics are each row's mean and inverse deviation."""
    return x.new_empty(x.shape, dtype=dtype), x.new_empty((*x.shape[: -len(shape)], 2), dtype=FP32)


def _samples(x: torch.Tensor, *others: Any) -> Iterator[tuple[Any, ...]]:
    fp32, dtype = x.new_empty(0, dtype=FP32), others[-1]
    yield (
        sample_tensor((5, 37), x, 0),
        sample_tensor((37,), fp32, 1),
        sample_tensor((37,), fp32, 2),
        (37,),
        1e-3,
        True,
        dtype,
    )
    yield sample_tensor((5, 37), x, 0), None, None, (37,), 1e-3, False, dtype


def _takes(x: torch.Tensor, weight: OptionalTensor, bias: OptionalTensor, shape: Sequence[int], *options: Any) -> bool:
    fits = all(part is None or (part.dtype is FP32 and part.shape == tuple(shape)) for part in (weight, bias))
    return fits and x.shape[-len(shape) :] == tuple(shape) and math.prod(shape) > 1


NORM = FusedOp("norm", _definition, _outputs, _samples, _takes)
"""`F.layer_norm` if `centre`, and else `F.rms_norm`, with fp32 weights. The result is contiguous."""
