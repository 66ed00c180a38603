"""A linear layer whose three products are in FP8. It is made of plain torch ops, which a compiler fuses."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from ampfx._errors import UsageError
from ampfx._torch.autograd import profiled_as
from ampfx.kernels.layers.fp8._casts import Factor, Recipe, product, to_factor
from ampfx.kernels.runtime._autograd import OptionalTensor

Casts = tuple[torch.Tensor, ...]
"""The fields of an input's `Factor`, and then those of its transpose's, if a weight's gradient needs that."""


def as_matrix(x: torch.Tensor) -> torch.Tensor:
    return x.reshape(-1, x.shape[-1])


def cast_input(x: torch.Tensor, *recipe: bool, both_ways: bool) -> Casts:
    matrix = as_matrix(x.detach())
    rows = to_factor(matrix, Recipe(*recipe))
    return (*rows, *to_factor(matrix.t(), Recipe(*recipe), scale=rows.scale)) if both_ways else tuple(rows)


class _Fp8Linear(torch.autograd.Function):
    """The layer's node. It keeps the input in FP8, and the weight as it is, which FSDP2 can then shard again."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: OptionalTensor, recipe: Recipe, casts: Casts
    ) -> torch.Tensor:
        ctx.recipe, factor = recipe, to_factor(weight, recipe)
        ctx.save_for_backward(weight, factor.scale, *(casts[2:] if ctx.needs_input_grad[1] else ()))
        result = product(Factor(*casts[:2]), factor, recipe, x.dtype, bias, fast_accum=True)
        return result.view(*x.shape[:-1], result.shape[-1]).detach()  # torch would refuse a write to a view.

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[OptionalTensor, ...]:
        if torch.is_grad_enabled():
            raise UsageError(
                "An FP8 layer has no second derivative, but a backward through one got create_graph=True. Transform "
                "this model without fp8."
            )
        (weight, weight_scale, *columns), recipe, needs = ctx.saved_tensors, ctx.recipe, ctx.needs_input_grad
        matrix, x_grad, weight_grad, scale = as_matrix(grad), None, None, None
        if needs[0]:
            rows = to_factor(matrix, recipe, recipe.gradient_format)
            x_grad = product(rows, to_factor(weight.t(), recipe, scale=weight_scale), recipe, grad.dtype)
            x_grad, scale = x_grad.view(*grad.shape[:-1], x_grad.shape[-1]), rows.scale
        if needs[1]:
            factors = to_factor(matrix.t(), recipe, recipe.gradient_format, scale), Factor(*columns)
            if weight.t().is_contiguous():  # Autograd would copy a gradient that has another layout.
                weight_grad = product(factors[1], factors[0], recipe, weight.dtype).t()
            else:
                weight_grad = product(*factors, recipe, weight.dtype)
        return x_grad, weight_grad, matrix.sum(0) if needs[2] else None, None, None


def fp8_linear(
    x: torch.Tensor, weight: torch.Tensor, bias: OptionalTensor, *recipe: bool, casts: Casts = ()
) -> torch.Tensor:
    """`F.linear` for a half input and bias. `recipe` is a `Recipe`'s fields, and `casts` come from `cast_input`."""
    if not x.numel():
        return F.linear(x, weight.to(x.dtype), bias)
    both_ways = weight.requires_grad and torch.is_grad_enabled()
    with profiled_as("ampfx_fp8_linear"):
        if len(casts) < (4 if both_ways else 2):
            casts = cast_input(x, *recipe, both_ways=both_ways)
        return _Fp8Linear.apply(x, weight, bias, Recipe(*recipe), tuple(casts))  # type: ignore[no-any-return]
