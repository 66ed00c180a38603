"""Changes of memory layout that change the gradient's back. torch's own leave it, which slows the ops before them."""

from __future__ import annotations

from typing import Any

import torch

from ampfx._torch.modes import transforms_ops
from ampfx._torch.tensors import is_plain


class _Layout(torch.autograd.Function):
    """A copy into one memory format, whose backward copies into the other."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, there: torch.memory_format, back: torch.memory_format) -> torch.Tensor:
        ctx.back = back
        return x.clone(memory_format=there)  # Unlike `contiguous`, this also sets the strides of dimensions of size 1.

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return grad.clone(memory_format=ctx.back) if is_plain(grad) else grad, None, None


def _changed(x: torch.Tensor, there: torch.memory_format, back: torch.memory_format) -> torch.Tensor:
    if x.requires_grad and not transforms_ops():
        return _Layout.apply(x, there, back)  # type: ignore[no-any-return]
    return x.clone(memory_format=there)


def to_channels_last(x: torch.Tensor) -> torch.Tensor:
    return _changed(x, torch.channels_last, torch.contiguous_format)


def to_contiguous(x: torch.Tensor) -> torch.Tensor:
    return _changed(x, torch.contiguous_format, torch.channels_last)
