"""What describes a linear layer. In a graph its tensors are nodes, and the passes set its fields."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ampfx.kernels.layers.linear._fp8 import Fp8Products, Recipe
from ampfx.kernels.layers.linear._half import HalfProducts
from ampfx.kernels.layers.linear._padding import aligned, padded

TENSORS = 4
"""The first fields of a `Layer`."""


class Layer(NamedTuple):
    """`x @ weight.t() + bias + scale * x @ down.t() @ up.t()`. The weights are rounded to the dtype of `x`."""

    weight: Any  # (out_features, in_features)
    bias: Any = None
    down: Any = None  # (rank, in_features)
    up: Any = None  # (out_features, rank)
    is_transposed: bool = False
    """The weight is (in_features, out_features)."""
    scale: float = 1.0
    is_projected: bool = False
    """The adapter has an input of its own, as after a dropout, and `down` is that input's product."""
    multiple: int = 1
    """A side of the weight that is no multiple of this is padded."""
    may_be_strided: bool = False
    """The result may be a view of the padded one."""
    pieces: tuple[int, ...] = ()
    """The widths of the results, if it is to be split. Their gradients are then never joined."""

    @property
    def tensors(self) -> tuple[Any, ...]:
        return self[:TENSORS]

    @property
    def sides(self) -> tuple[int, int]:
        """The numbers of output and of input features."""
        one, other = self.weight.shape
        return (other, one) if self.is_transposed else (one, other)

    def matrix(self, dtype: torch.dtype) -> torch.Tensor:
        """The weight as (out_features, in_features). If it is padded, it is put in this dtype on the way."""
        weight = self.weight
        if self.multiple > 1:
            weight = padded(weight, tuple(aligned(size, self.multiple) for size in weight.shape), dtype)
        return weight.t() if self.is_transposed else weight  # type: ignore[no-any-return]

    def widened(self, tensor: Any) -> Any:
        """A bias, or rows of features, padded as that side of the weight is."""
        if self.multiple == 1 or not tensor.shape[-1] % self.multiple:
            return tensor
        return padded(tensor, (*tensor.shape[:-1], aligned(tensor.shape[-1], self.multiple)), tensor.dtype)


class Precision(NamedTuple):
    """How the layers on one input multiply."""

    is_emulated: bool = False
    """The device lacks the format, so products are computed in fp32 and rounded."""
    keeps_cast: bool = False
    """Backward gets the forward's cast of an fp32 weight, and need not make its own."""
    fp8: str | None = None
    """The name of the recipe."""

    @property
    def recipe(self) -> Recipe | None:
        return None if self.fp8 is None else Recipe(self.fp8 == "rowwise", self.is_emulated)

    def products(self, dtype: torch.dtype) -> Any:
        return HalfProducts(dtype, self.is_emulated) if self.recipe is None else Fp8Products(dtype, self.recipe)
