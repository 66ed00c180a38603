"""A half linear layer on an fp32 weight, whose matmul writes that weight's gradient in fp32.

CUDA's matmul gives an fp32 result from half factors at no cost, and can add it to `.grad`. On a CPU that emulates the
half type, the product is fp32 anyway. Any other CPU rounds it to half first.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ampfx._dtypes import FP32
from ampfx._hardware import multiplies_into_fp32
from ampfx._torch.autograd import in_forward_mode, only_accumulates, profiled_as, top_saved_tensor_hooks
from ampfx._torch.modes import count_dispatch_modes
from ampfx._torch.tensors import is_fake, is_plain
from ampfx.kernels.layers._emulation import computed_in_fp32
from ampfx.kernels.runtime._autograd import OptionalTensor
from ampfx.kernels.runtime._pages import converted, in_huge_pages


class Linear(NamedTuple):
    """The form of one layer."""

    is_transposed: bool
    """The weight is (in_features, out_features)."""
    is_emulated: bool
    """The CPU lacks the half type, so products are computed in fp32 and rounded."""
    keeps_cast: bool
    """Backward gets the forward's half weight, and need not make its own."""


def _definition(x: torch.Tensor, weight: torch.Tensor, bias: OptionalTensor, form: Linear) -> torch.Tensor:
    linear, half = computed_in_fp32(F.linear, "linear") if form.is_emulated else F.linear, converted(weight, x.dtype)
    return linear(x, half.t() if form.is_transposed else half, None if bias is None else bias.to(x.dtype))  # type: ignore[no-any-return]


def _factor(tensor: torch.Tensor, half: torch.dtype, form: Linear) -> torch.Tensor:
    """A tensor's half numbers, in the dtype that the matmul takes."""
    rounded = converted(tensor, half)
    return converted(rounded, FP32) if form.is_emulated else rounded


class _CastLinear(torch.autograd.Function):
    """The layer's node."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: OptionalTensor, form: Linear) -> torch.Tensor:
        half, needs, ctx.form = x.dtype, ctx.needs_input_grad, form
        matrix, shift = _factor(weight, half, form), None if bias is None else _factor(bias, half, form)
        ctx.save_for_backward(x if needs[1] else None, weight, matrix if form.keeps_cast and needs[0] else None)
        with profiled_as("ampfx_linear"):
            result = F.linear(_factor(x, half, form), matrix.t() if form.is_transposed else matrix, shift)
        return converted(result, half).detach()  # torch would refuse a write to a view.

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[OptionalTensor, ...]:
        (x, weight, matrix), needs, form, half = ctx.saved_tensors, ctx.needs_input_grad, ctx.form, grad.dtype
        # The matmul with an fp32 result has no derivative and no batching rule.
        is_ordinary = not torch.is_grad_enabled() and (is_plain(grad) or is_fake(grad))
        rows = _factor(grad, half, form).reshape(-1, grad.shape[-1])  # (tokens, out_features)
        x_grad = weight_grad = None
        if needs[0]:
            if matrix is None or not is_ordinary:  # An fp32 kernel can take the weight as it is, and saves two passes.
                matrix = weight if form.is_emulated else converted(weight, half)
            x_grad = converted(rows @ (matrix.t() if form.is_transposed else matrix), half)
            x_grad, matrix = x_grad.view(*grad.shape[:-1], x_grad.shape[-1]), None
        if needs[1]:
            inputs = _factor(x, half, form).reshape(-1, x.shape[-1])  # (tokens, in_features)
            one, other = (inputs.t(), rows) if form.is_transposed else (rows.t(), inputs)
            weight_grad = _weight_gradient(ctx, weight, one, other) if is_ordinary else one @ other
        return x_grad, weight_grad, rows.sum(0, dtype=FP32 if rows.is_cuda else None) if needs[2] else None, None


def _weight_gradient(ctx: Any, weight: torch.Tensor, one: torch.Tensor, other: torch.Tensor) -> OptionalTensor:
    """`one @ other` in fp32, or None if it has been added to `weight.grad`."""
    if multiplies_into_fp32(one):
        # A device's backward runs on one thread, so this needs none of the locking of autograd's own sum.
        if not is_plain(one) or not only_accumulates(weight, ctx.next_functions[1][0]):
            return torch.mm(one, other, out_dtype=FP32)
        torch.addmm(weight.grad, one, other, out_dtype=FP32, out=weight.grad)  # type: ignore[arg-type]
        return None
    if one.dtype is FP32 and not count_dispatch_modes():
        return torch.mm(one, other, out=in_huge_pages(weight.new_empty(weight.shape)))
    return converted(one @ other, FP32)


def cast_linear(x: torch.Tensor, weight: torch.Tensor, bias: OptionalTensor, *fields: bool) -> torch.Tensor:
    """`F.linear` with the weight and the bias rounded to the dtype of `x`. `fields` are those of `Linear`."""
    # A checkpoint's recomputation stops once torch's layer has saved its operands, and so can leave out the matmul.
    is_watched = top_saved_tensor_hooks(False) is not None and not is_fake(x)
    is_plain_op = weight.dtype is not FP32 or not torch.is_grad_enabled() or in_forward_mode() or is_watched
    return (_definition if is_plain_op else _CastLinear.apply)(x, weight, bias, Linear(*fields))  # type: ignore[no-any-return]
