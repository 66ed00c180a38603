"""Rotary position embedding, `x * cos + cat(-second_half, first_half) * sin`, in one pass with fp32 arithmetic."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from ampfx.kernels.runtime._autograd import OptionalTensor as OptionalTensor
from ampfx.kernels.runtime._first_use import sample_tensor
from ampfx.kernels.runtime._fused_op import SMALLEST as SMALLEST
from ampfx.kernels.runtime._fused_op import FusedOp, broadcasts_to


def _definition(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    wide = x.float()
    first, second = wide.chunk(2, -1)
    return (wide * cos + torch.cat((-second, first), -1) * sin).to(dtype)


def empty_rows_like(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """In the layout of `x`, unless its windows overlap and that would leave the last dimension strided."""
    result = torch.empty_like(x, dtype=dtype)
    return result if result.stride(-1) == 1 else x.new_empty(x.shape, dtype=dtype)


def _samples(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    tables = sample_tensor((3, 38), cos, 1).detach(), sample_tensor((3, 38), sin, 2).detach()
    yield sample_tensor((2, 2, 3, 38), x, 0), *tables, dtype


def _takes(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, dtype: torch.dtype) -> bool:
    if not (0 < x.ndim <= 4 and x.stride(-1) == 1) or cos.requires_grad or sin.requires_grad:
        return False
    return broadcasts_to(cos, x.shape) and broadcasts_to(sin, x.shape)


ROTATION = FusedOp(
    "rotation",
    _definition,
    outputs=lambda x, cos, sin, dtype: (empty_rows_like(x, dtype), None),
    samples=_samples,
    takes=_takes,
    unread=(0,),
)
"""The last size of `x` is even."""
