"""GELU and SiLU, alone or as the gate of another tensor, in one pass each way. The activation itself is not kept."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from ampfx.kernels.runtime._fused_op import SMALLEST, FusedOp, sample_tensor

GELU, GELU_TANH, SILU = "gelu", "gelu_tanh", "silu"


def _in_torch(x: torch.Tensor, other: torch.Tensor | None, name: str) -> torch.Tensor:
    active = F.silu(x) if name == SILU else F.gelu(x, approximate="none" if name == GELU else "tanh")
    return active if other is None else active * other


def _reference(x: torch.Tensor, other: torch.Tensor | None, name: str) -> torch.Tensor:
    return _in_torch(x.float(), other, name).to(x.dtype)


ACTIVATION = FusedOp(
    "activation", _reference, lambda x, other, name: (sample_tensor((3, 37), x, 0), sample_tensor((3, 37), x, 1), name)
)


def activation(x: torch.Tensor, other: torch.Tensor | None, name: str) -> torch.Tensor:
    """`name(x)`, times `other` if there is one."""
    fits = other is None or (other.shape == x.shape and other.dtype is x.dtype)
    return (ACTIVATION if fits and x.numel() >= SMALLEST else _in_torch)(x, other, name)
