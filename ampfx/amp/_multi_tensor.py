"""`apex.multi_tensor_apply`, and the two kernels of `amp_C` with which scripts clip, on torch's foreach ops."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ampfx._dtypes import FP32
from ampfx._torch.ops import norm_of_each

__all__ = ["MultiTensorApply", "multi_tensor_applier"]


class MultiTensorApply:
    """A caller of `amp_C`'s ops."""

    available = True

    def __init__(self, chunk_size: int) -> None:
        self.chunk_size = chunk_size

    def __call__(self, op: Callable[..., Any], noop_flag_buffer: torch.Tensor, tensor_lists: Any, *args: Any) -> Any:
        return op(self.chunk_size, noop_flag_buffer, tensor_lists, *args)


multi_tensor_applier = MultiTensorApply(2048 * 32)


@torch.no_grad()
def multi_tensor_l2norm(
    chunk_size: int, noop_flag: torch.Tensor, tensor_lists: list[list[torch.Tensor]], per_tensor: bool | None = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """The norm of all the tensors, and if asked that of each. It sets the flag if one is not finite."""
    norms = torch.stack(norm_of_each(list(tensor_lists[0]), FP32))
    noop_flag.masked_fill_(~norms.isfinite().all(), 1)
    return norms.norm().view(1), norms if per_tensor else norms[:0]


@torch.no_grad()
def multi_tensor_scale(
    chunk_size: int, noop_flag: torch.Tensor, tensor_lists: list[list[torch.Tensor]], scale: float | torch.Tensor
) -> None:
    """Write each tensor of the first list, times the scale, to the second. It sets the flag if one is not finite."""
    for source, target in zip(*tensor_lists, strict=True):
        noop_flag.masked_fill_(~source.isfinite().all(), 1)
        target.copy_(source.float() * (scale.reshape(()) if isinstance(scale, torch.Tensor) else scale))
