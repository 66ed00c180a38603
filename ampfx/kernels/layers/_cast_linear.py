"""A half linear layer on an fp32 weight, for CUDA, whose matmul can write an fp32 result from half factors."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from ampfx._dtypes import FP32
from ampfx._torch.autograd import in_forward_mode
from ampfx._torch.tensors import is_fake, is_plain
from ampfx.kernels.runtime._autograd import OptionalTensor


class _CastLinear(torch.autograd.Function):
    """The layer's node. It keeps the weight itself, and its backward casts that again."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: OptionalTensor, is_transposed: bool) -> Any:
        ctx.is_transposed = is_transposed
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return _product(x, weight, bias, is_transposed).detach()  # torch would refuse a write to a view.

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[OptionalTensor, ...]:
        (x, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        x_grad = _product(grad, weight, None, not ctx.is_transposed) if needs[0] else None
        rows, weight_grad = grad.reshape(-1, grad.shape[-1]), None
        if needs[1]:
            # That matmul has no derivative and no batching rule.
            is_ordinary = not torch.is_grad_enabled() and (is_plain(grad) or is_fake(grad))
            options: dict[str, Any] = {"out_dtype": FP32} if is_ordinary else {}
            x = x.reshape(-1, x.shape[-1])
            weight_grad = torch.mm(x.t(), rows, **options) if ctx.is_transposed else torch.mm(rows.t(), x, **options)
        return x_grad, weight_grad, rows.sum(0) if needs[2] else None, None


def _product(x: torch.Tensor, weight: torch.Tensor, bias: OptionalTensor, is_transposed: bool) -> torch.Tensor:
    half = weight.to(x.dtype)
    return F.linear(x, half.t() if is_transposed else half, bias)


def cast_linear(x: torch.Tensor, weight: torch.Tensor, bias: OptionalTensor, *, is_transposed: bool) -> torch.Tensor:
    """`F.linear(x, weight.to(x.dtype), bias)`, or with the weight's transpose."""
    is_plain_op = weight.dtype is not FP32 or not torch.is_grad_enabled() or in_forward_mode()
    return (_product if is_plain_op else _CastLinear.apply)(x, weight, bias, is_transposed)  # type: ignore[no-any-return]
