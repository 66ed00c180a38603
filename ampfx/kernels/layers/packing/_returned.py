"""Gives a model's caller its results in their padded form, and refuses a gradient at a skipped token."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from ampfx._errors import UsageError
from ampfx._torch.autograd import after_backward
from ampfx._torch.dynamo import never_captured
from ampfx._torch.tensors import is_plain
from ampfx.kernels.layers.linear_cross_entropy._lazy import lazy_tensor
from ampfx.kernels.layers.packing import Factors, by_token, pack, shape_with, unpack


class _LazyUnpack(torch.autograd.Function):
    """`unpack`, when its result is first read."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, shape: Any, *how: Any) -> torch.Tensor:
        ctx.how = how
        return lazy_tensor(functools.partial(unpack, x.detach(), *how), shape, x, "skip_padding")

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        return pack(grad, *ctx.how), *[None] * (1 + len(ctx.how))


def returned(x: torch.Tensor, is_read_inside: bool, factors: Factors, *how: torch.Tensor) -> torch.Tensor:
    """`unpack`. Training seldom reads what the model has made its own loss from."""
    if is_read_inside and x.requires_grad and is_plain(x):
        return _LazyUnpack.apply(x, shape_with(x.shape, factors, how[1].shape), factors, *how)  # type: ignore[no-any-return]
    return unpack(x, factors, *how).contiguous()


def count_gradients(
    x: torch.Tensor, factors: Factors, cuts: tuple[slice, ...], is_skipped: torch.Tensor, tell: Callable[[int], None]
) -> None:
    """Has each backward tell how many skipped tokens get a gradient. `cuts` select `x`'s part of the grid."""
    if x.requires_grad:
        x.register_hook(functools.partial(_count, factors, is_skipped[cuts], tell))  # type: ignore[no-untyped-call]


def refuse_gradients(x: torch.Tensor, factors: Factors, cuts: tuple[slice, ...], is_skipped: torch.Tensor) -> None:
    count_gradients(x, factors, cuts, is_skipped, _refuse)


@never_captured
def _count(factors: Factors, is_skipped: torch.Tensor, tell: Callable[[int], None], grad: torch.Tensor | None) -> None:
    """An overflow's NaN is no gradient. A GPU is asked at the end of the backward, by when it has long answered."""
    if grad is None or not grad.numel():
        return
    rows = by_token(grad.detach(), factors, is_skipped.shape)
    largest = torch.linalg.vector_norm(rows, math.inf, list(range(is_skipped.ndim, rows.ndim)))
    count = (is_skipped & (largest > 0)).sum().to("cpu", non_blocking=grad.is_cuda)
    if not grad.is_cuda:
        tell(int(count))
        return
    copied = torch.cuda.current_stream(grad.device).record_event()

    def finish() -> None:
        copied.synchronize()
        tell(int(count))

    after_backward(finish)


def _refuse(count: int) -> None:
    if count:
        raise UsageError(
            f"With skip_padding, results at padding are not computed, but a gradient has reached {count} skipped "
            "tokens. Mask them out of your loss or pooling, or transform without skip_padding."
        )
