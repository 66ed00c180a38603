"""The backward of linear layers on one input."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ampfx._dtypes import FP32
from ampfx.kernels.layers.column_sums import column_sums
from ampfx.kernels.layers.linear._form import TENSORS, Layer, Precision
from ampfx.kernels.layers.linear._forward import count_kept
from ampfx.kernels.layers.linear._half import add_product, product_in, scaled_product
from ampfx.kernels.layers.linear._padding import may_write
from ampfx.kernels.runtime._autograd import OptionalTensor
from ampfx.kernels.runtime._pages import converted, in_huge_pages


def gradients(
    grads: Sequence[OptionalTensor],
    x: Any,
    layers: list[Layer],
    precision: Precision,
    needs: Sequence[bool],
    totals: Sequence[OptionalTensor],
    kept: Sequence[Any],
) -> list[OptionalTensor]:
    """Those of `x`, and of each tensor of each layer. `x` is `Unread` unless a product reads it.

    `totals` has for each weight the gradient so far, if a matmul may add to that in autograd's place.
    """
    products, left = precision.products(x.dtype), iter(grads)
    rows = x.reshape(-1, x.shape[-1]) if isinstance(x, torch.Tensor) else None
    inputs = None
    if any(needs[1::TENSORS]):
        inputs = products.by_columns(None if precision.fp8 else layers[0].widened(rows), kept[:2])
    found: list[Any] = [None] * len(needs)
    terms: list[tuple[Any, Any]] = []
    low_grads = {}
    for number, layer in enumerate(layers):
        at, (*of_weight, up, low) = 1 + TENSORS * number, kept[count_kept(number) : count_kept(number + 1)]
        pieces = _as_rows([next(left) for _ in range(len(layer.pieces) or 1)], layer, x)
        if not pieces:
            continue
        factors = [products.by_rows(layer.widened(each), keeps=needs[at], is_gradient=True) for each in pieces]
        if needs[0]:
            matrix = (
                None if of_weight[0] is not None else layer.matrix(layer.weight.dtype if precision.fp8 else x.dtype)
            )
            weight = products.by_columns(matrix, of_weight)
            terms += zip(
                (each for each, _ in factors), weight.split(layer.pieces) if layer.pieces else [weight], strict=True
            )
        if needs[at]:
            by_columns = [products.by_columns(None, each) for _, each in factors]
            found[at] = _weight_gradient(layer, by_columns, inputs, products, totals[number])
        if needs[at + 1]:
            sums = [column_sums(products.operand(each)) for each in pieces]
            found[at + 1] = torch.cat(sums) if layer.pieces else sums[0]
        if up is not None:
            grad = pieces[0] if precision.fp8 else factors[0][0]
            found[at + 3] = product_in(layer.up.dtype, grad.t(), low) if needs[at + 3] else None
            if layer.is_projected:
                found[at + 2] = scaled_product(grad, up, layer.scale).view(layer.down.shape) if needs[at + 2] else None
            else:
                low_grads[number] = scaled_product(grad, up, layer.scale)
    others = []
    if low_grads:
        others.append((_through_downs(low_grads, layers, products.operand(rows), needs, found), kept[2]))
    if terms:
        x_grad = converted(products.input_gradient(terms, others), x.dtype)
        found[0] = (x_grad if layers[0].multiple == 1 else x_grad[:, : x.shape[-1]]).view(x.shape)
    return found


def _as_rows(grads: list[OptionalTensor], layer: Layer, x: Any) -> list[torch.Tensor]:
    """The gradients of a layer's pieces as (tokens, width), or none if no piece has one."""
    if all(each is None for each in grads):
        return []
    return [
        torch.zeros(x.shape[:-1].numel(), layer.pieces[at], dtype=x.dtype, device=x.device)
        if each is None
        else each.reshape(-1, each.shape[-1])
        for at, each in enumerate(grads)
    ]


def _weight_gradient(layer: Layer, grads: list[Any], inputs: Any, products: Any, total: Any) -> OptionalTensor:
    """In the weight's layout, since autograd would copy any other. None if it has been added to `total`."""
    weight = layer.weight
    is_flipped = not weight.is_contiguous() and weight.t().is_contiguous()
    is_by_input = layer.is_transposed != is_flipped
    pairs = [(inputs, each) if is_by_input else (each, inputs) for each in grads]
    can_write = isinstance(inputs, torch.Tensor) and layer.multiple == 1 and may_write(inputs)
    adds = can_write and total is not None and total.dtype is FP32 and not is_flipped
    if adds or (can_write and layer.pieces and (weight.dtype is FP32 or inputs.dtype is not FP32)):
        total = total if adds else in_huge_pages(weight.new_empty(weight.shape[:: -1 if is_flipped else 1]))
        parts = total.split(layer.pieces, int(is_by_input)) if layer.pieces else [total]
        for part, (one, other) in zip(parts, pairs, strict=True):
            add_product(part, one.t(), other, is_first=not adds)
    else:
        parts = [products.weight_gradient(*pair, weight.dtype) for pair in pairs]
        total = torch.cat(parts, int(is_by_input)) if layer.pieces else parts[0]
    total = total.t() if is_flipped else total
    return None if adds else total if layer.multiple == 1 else total[: weight.shape[0], : weight.shape[1]].detach()


def _through_downs(
    low_grads: dict[int, torch.Tensor], layers: list[Layer], rows: torch.Tensor, needs: Sequence[bool], found: list[Any]
) -> torch.Tensor:
    """Put the gradients of the joined `down`s in `found`. Gives that of their product."""
    ranks = {
        at: len(layer.down) for at, layer in enumerate(layers) if layer.down is not None and not layer.is_projected
    }
    parts = [low_grads[at] if at in low_grads else rows.new_zeros(rows.shape[0], rank) for at, rank in ranks.items()]
    joined = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
    if any(needs[3 + TENSORS * at] for at in low_grads):
        downs = product_in(layers[next(iter(ranks))].down.dtype, joined.t(), rows).split(list(ranks.values()))
        for at, grad in zip(ranks, downs, strict=True):
            found[3 + TENSORS * at] = grad if at in low_grads and needs[3 + TENSORS * at] else None
    return joined
