"""The forward of linear layers on one input. With gradients on and nothing to keep, it is also their definition."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ampfx._torch.ops import copy_all
from ampfx.kernels.layers.linear._form import TENSORS, Layer, Precision
from ampfx.kernels.layers.linear._half import scaled_product
from ampfx.kernels.layers.linear._padding import may_write
from ampfx.kernels.runtime._autograd import OptionalTensor
from ampfx.kernels.runtime._pages import converted


def results_of(
    x: torch.Tensor, layers: list[Layer], precision: Precision, needs: Sequence[bool] = (False,)
) -> tuple[list[torch.Tensor], list[OptionalTensor]]:
    """The results, and what is kept for `gradients`. `needs` is for `x`, and then for each tensor of each layer.

    Kept are two tensors for the input, the joined `down`s, and for each layer two for its weight, its `up` and its
    product of low rank.
    """
    products, rows = precision.products(x.dtype), x.reshape(-1, x.shape[-1])
    inputs, of_input = products.by_rows(layers[0].widened(rows), keeps=bool(precision.fp8) and any(needs[1::TENSORS]))
    small = _operands([each for layer in layers for each in layer.tensors[1:]], products, x)
    biases, downs, ups = small[0::3], small[1::3], small[2::3]
    joined, lows = _low_ranks(rows if precision.fp8 else inputs, layers, downs, products)
    results: list[torch.Tensor] = []
    kept = [*of_input, joined]
    for layer, bias, up, low in zip(layers, biases, ups, lows, strict=True):
        keeps = needs[0] and precision.keeps_cast and (layer.weight.dtype is not x.dtype or layer.multiple > 1)
        matrix = layer.matrix(layer.weight.dtype if precision.fp8 else x.dtype)
        weight, of_weight = products.by_rows(matrix, keeps=keeps)
        others = [] if up is None else [(low, up.t())]
        result = products.output(inputs, weight, None if bias is None else layer.widened(bias), others)
        result = result if result.dtype is x.dtype else converted(result, x.dtype)
        if layer.multiple > 1:
            result = result[:, : layer.sides[0]]
            result = result if layer.may_be_strided else result.contiguous()
        result = result.view(*x.shape[:-1], result.shape[1])
        results += result.split(layer.pieces, -1) if layer.pieces else [result]
        kept += *of_weight, up, low
    return results, kept


def count_kept(layers: int) -> int:
    return 3 + 4 * layers


def _operands(tensors: list[Any], products: Any, x: torch.Tensor) -> list[Any]:
    """Small tensors as the matmuls take them. A GPU casts them in one launch."""
    wide = [each for each in tensors if each is not None and each.dtype is not x.dtype]
    if len(wide) < 2 or not (x.is_cuda and may_write(x)) or torch.is_grad_enabled():
        return [None if each is None else products.operand(each) for each in tensors]
    copies = {each: torch.empty_like(each, dtype=x.dtype) for each in wide}
    copy_all(list(copies.values()), list(copies))
    return [copies.get(each, each) for each in tensors]


def _low_ranks(rows: torch.Tensor, layers: list[Layer], downs: list[Any], products: Any) -> tuple[Any, list[Any]]:
    """The joined `down`s of the adapters that read these rows, and each adapter's `scale * x @ down.t()`."""
    sharing = [at for at, layer in enumerate(layers) if layer.down is not None and not layer.is_projected]
    joined, lows = None, list(downs)
    if sharing:
        joined = torch.cat([downs[at] for at in sharing]) if len(sharing) > 1 else downs[sharing[0]]
        low = products.operand(scaled_product(rows, joined.t(), layers[sharing[0]].scale))
        for at, part in zip(sharing, low.split([len(downs[at]) for at in sharing], 1), strict=True):
            lows[at] = part
    for at, layer in enumerate(layers):
        if layer.is_projected:
            lows[at] = downs[at].reshape(-1, downs[at].shape[-1]) * layer.scale
    return joined, lows
