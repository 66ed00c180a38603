"""GELU and SiLU, alone or as the gate of another tensor, in one pass each way. The activation itself is not kept."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from ampfx.kernels.runtime._autograd import OptionalTensor
from ampfx.kernels.runtime._first_use import sample_tensor
from ampfx.kernels.runtime._fused_op import SMALLEST, FusedOp
from ampfx.kernels.runtime._fused_op import Outputs as Outputs

GELU, GELU_TANH, SILU = "gelu", "gelu_tanh", "silu"


def _definition(x: torch.Tensor, other: OptionalTensor, name: str) -> torch.Tensor:
    active = F.silu(x) if name == SILU else F.gelu(x, approximate="none" if name == GELU else "tanh")
    return active if other is None else active * other


def _samples(x: torch.Tensor, *others: Any) -> Iterator[tuple[Any, ...]]:
    for name in (GELU, GELU_TANH, SILU):
        yield sample_tensor((3, 37), x, 0), None, name
    yield sample_tensor((3, 74), x, 0)[:, :37], sample_tensor((3, 37), x, 1), SILU


ACTIVATION = FusedOp(
    "activation",
    _definition,
    outputs=lambda x, other, name: (torch.empty_like(x), None),
    samples=_samples,
    takes=lambda x, other, name: other is None or (other.shape == x.shape and other.dtype is x.dtype),
    smallest=4 * SMALLEST,  # torch's own kernels are not far behind.
)
"""`name(x)`, times `other` if there is one."""
