"""Rotary position embedding, `x * cos + cat(-second_half, first_half) * sin`, in one pass with fp32 arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from ampfx.kernels.runtime._autograd import unread
from ampfx.kernels.runtime._first_use import sample_tensor
from ampfx.kernels.runtime._fused_op import FusedOp, broadcasts_to
from ampfx.kernels.runtime._pages import in_huge_pages

_WIDEST = 4096


def _definition(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    wide = x.float()
    first, second = wide.chunk(2, -1)
    return (wide * cos + torch.cat((-second, first), -1) * sin).to(dtype)


def empty_rows_like(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """In the layout of `x`, unless its windows overlap and that would leave the last dimension strided."""
    result = torch.empty_like(x, dtype=dtype)
    return result if result.stride(-1) == 1 else x.new_empty(x.shape, dtype=dtype)


def kernels_of(rotate: Callable[..., None]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Forward and backward from `rotate(x, cos, sin, out, is_transposed)`, whose tensors have one 4-D shape."""

    def run(tensors: tuple[torch.Tensor, ...], is_transposed: bool) -> None:
        shape = (1,) * (4 - tensors[0].ndim) + tensors[0].shape
        whole = [each if each.shape == shape else each.expand(shape) for each in tensors]
        rotate(*[each if each.stride(3) == 1 else each.contiguous() for each in whole], is_transposed)

    def forward(out: torch.Tensor, statistics: None, x: torch.Tensor, cos: Any, sin: Any, dtype: torch.dtype) -> None:
        run((x, cos, sin, out), False)

    def backward(
        grad: torch.Tensor, kept: Any, needs: Any, x: Any, cos: Any, sin: Any, dtype: Any
    ) -> tuple[torch.Tensor]:
        out = in_huge_pages(empty_rows_like(grad, x.dtype))
        run((grad, cos, sin, out), True)
        return (out,)

    return forward, backward


def _samples(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, dtype: torch.dtype) -> Iterator[tuple[Any, ...]]:
    width = x.shape[-1]
    tables = sample_tensor((3, width), cos, 1).detach(), sample_tensor((3, width), sin, 2).detach()
    yield sample_tensor((2, 3, 2, width), x, 0).transpose(1, 2), *tables, dtype


def _takes(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, dtype: torch.dtype) -> bool:
    if not (0 < x.ndim <= 4 and x.stride(-1) == 1 and x.shape[-1] <= _WIDEST) or cos.requires_grad or sin.requires_grad:
        return False
    return broadcasts_to(cos, x.shape) and broadcasts_to(sin, x.shape)


ROTATION = FusedOp(
    "rotation",
    _definition,
    outputs=lambda x, cos, sin, dtype: (empty_rows_like(x, dtype), None),
    samples=_samples,
    takes=_takes,
    devices=("cpu", "cuda"),
    variant=lambda x, *others: x.shape[-1],
    keeps=lambda outputs, x, *others: (unread(x), *others),
)
"""The last size of `x` is even."""
