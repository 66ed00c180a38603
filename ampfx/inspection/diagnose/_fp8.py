"""What FP8 costs one layer, measured against the exact products of the operands that it got."""

from __future__ import annotations

import dataclasses

import torch

from ampfx._dtypes import FP32
from ampfx._hardware import without_tf32
from ampfx._torch.modes import no_function_modes
from ampfx.kernels.layers.linear import Layer, Precision
from ampfx.kernels.layers.linear._fp8 import E4M3, Recipe, product, to_factor
from ampfx.rules._operands import Args


@dataclasses.dataclass
class Fp8Numbers:
    """Relative errors, and the shares of non-zero numbers that FP8 rounds to zero."""

    error: float
    input_underflow: float
    weight_underflow: float
    gradient_error: float | None = None
    """That of the input's gradient. None if no backward reached the layer."""
    gradient_underflow: float | None = None


def measure_layer(args: Args, result: torch.Tensor) -> Fp8Numbers:
    """For a call of `linear`. Its backward fills in the rest."""
    x, layer, recipe = args[0], Layer(*args[1]), Recipe(Precision(*args[2]).fp8 == "rowwise", is_emulated=True)
    weight = layer.weight.detach().t() if layer.is_transposed else layer.weight.detach()
    numbers = Fp8Numbers(*_compare(x, weight, recipe, E4M3))

    def arrives(grad: torch.Tensor | None) -> None:
        if grad is not None:
            numbers.gradient_error, numbers.gradient_underflow, _ = _compare(
                grad, weight.t(), recipe, recipe.gradient_format
            )

    if result.requires_grad:
        result.register_hook(arrives)
    return numbers


def _compare(x: torch.Tensor, weight: torch.Tensor, recipe: Recipe, dtype: torch.dtype) -> tuple[float, float, float]:
    with no_function_modes(), without_tf32():
        matrices = x.detach().reshape(-1, x.shape[-1]).to(FP32), weight.to(FP32)
        left, right = to_factor(matrices[0], recipe, dtype), to_factor(matrices[1], recipe)
        exact = matrices[0] @ matrices[1].t()
        error = (product(left, right, recipe, FP32) - exact).norm() / exact.norm().clamp(min=torch.finfo(FP32).tiny)
        lost = (
            ((factor.data == 0) & (matrix != 0)).sum() / matrix.count_nonzero().clamp(min=1)
            for factor, matrix in zip((left, right), matrices, strict=True)
        )
        return error.item(), next(lost).item(), next(lost).item()
