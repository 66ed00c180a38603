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
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: OptionalTensor) -> torch.Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return F.linear(x, weight.to(x.dtype), bias)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[OptionalTensor, ...]:
        (x, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        x_grad, weight_grad = grad @ weight.to(grad.dtype) if needs[0] else None, None
        if needs[1]:
            # That matmul has no derivative and no batching rule.
            is_ordinary = not torch.is_grad_enabled() and (is_plain(grad) or is_fake(grad))
            options: dict[str, Any] = {"out_dtype": FP32} if is_ordinary else {}
            is_transposed = not weight.is_contiguous()  # Its gradient is to have its layout.
            weight_grad = torch.mm(x.t(), grad, **options).t() if is_transposed else torch.mm(grad.t(), x, **options)
        return x_grad, weight_grad, grad.sum(0) if needs[2] else None


def cast_linear(x: torch.Tensor, weight: torch.Tensor, bias: OptionalTensor, *, is_transposed: bool) -> torch.Tensor:
    """`F.linear(x, weight.to(x.dtype), bias)`, or with the weight's transpose."""
    weight = weight.t() if is_transposed else weight
    if weight.dtype is not FP32 or not torch.is_grad_enabled() or in_forward_mode():
        return F.linear(x, weight.to(x.dtype), bias)
    rows: torch.Tensor = _CastLinear.apply(x.reshape(-1, x.shape[-1]), weight, bias)
    return rows.view(*x.shape[:-1], rows.shape[1])
