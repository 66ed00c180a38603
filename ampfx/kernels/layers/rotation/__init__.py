"""Rotary position embedding, `x * cos + cat(-second_half, first_half) * sin`, in one pass with fp32 arithmetic."""

from __future__ import annotations

from typing import Any

import torch

from ampfx.kernels.runtime._fused_op import SMALLEST, FusedOp, sample_tensor


def _reference(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    wide = x.float()
    first, second = wide.chunk(2, -1)
    return (wide * cos + torch.cat((-second, first), -1) * sin).to(dtype)


def _samples(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, dtype: torch.dtype) -> tuple[Any, ...]:
    return (
        sample_tensor((2, 2, 3, 38), x, 0),
        sample_tensor((3, 38), cos, 1).detach(),
        sample_tensor((3, 38), sin, 2).detach(),
        dtype,
    )


ROTATION = FusedOp("rotation", _reference, _samples, unread=lambda needs: (0,))


def rotation(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`cos` and `sin` broadcast to `x`, whose last size is even."""
    fits = x.ndim <= 4 and x.stride(-1) == 1 and not (cos.requires_grad or sin.requires_grad)
    return (ROTATION if fits and x.numel() >= SMALLEST else _reference)(x, cos, sin, dtype)
