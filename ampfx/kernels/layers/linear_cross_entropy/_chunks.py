"""The op `ampfx::linear_cross_entropy`, which gives a head's losses and gradients from a few chunks of its logits.

For each chunk of rows it computes the logits, overwrites them with their gradient, and multiplies that out. So it takes
the three matmuls that the unfused layers take. It has no derivative of its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ampfx._dtypes import FP32
from ampfx.kernels.layers.cross_entropy import ROW_LOSSES, shares_of
from ampfx.kernels.layers.linear import Layer
from ampfx.kernels.layers.linear_cross_entropy._products import Products
from ampfx.kernels.runtime._autograd import OptionalTensor
from ampfx.kernels.runtime._pages import converted

_MOST_CHUNKS = 8
_SMALLEST_CHUNK = 1 << 19  # Logits.


class Head(NamedTuple):
    """What lies between a linear layer and its logits: `x * scale`, or with a cap `tanh(x * scale) * cap`."""

    scale: float = 1.0
    cap: float = 0.0
    is_emulated: bool = False
    """The CPU lacks the half type, so products are computed in fp32 and rounded."""
    adds_bias_in_fp32: bool = False
    """The model adds the bias apart and in fp32, as it may a prior or a mask. Otherwise the half matmul adds it."""
    multiple: int = 1
    """That of the `Layer`."""

    @property
    def is_plain(self) -> bool:
        return self.scale == 1 and not (self.cap or self.adds_bias_in_fp32)


def _count_chunks(rows: int, classes: int, width: int, head: Head) -> int:
    """Chunks need an fp32 sum of the weight's gradient, so smaller ones than that would save little."""
    height = 2 * width if head.is_plain else width // 2  # Else the logits have fp32 copies.
    return max(1, min(_MOST_CHUNKS, -(-rows // max(height, 1)), rows * classes // _SMALLEST_CHUNK))


def _row_losses(
    logits: torch.Tensor, labels: torch.Tensor, shares: torch.Tensor, factors: OptionalTensor, *options: Any
) -> tuple[torch.Tensor, OptionalTensor]:
    """Each row's weighted loss and, with `factors`, the gradient of the logits, which it may overwrite."""
    class_weights, ignored, smoothing = options
    args = logits, labels, ignored, smoothing
    kernels = None if class_weights is not None and smoothing else ROW_LOSSES.kernels_for(args)
    if kernels is not None:
        losses, statistics = ROW_LOSSES.run_forward(kernels, args)
        if class_weights is not None:
            losses, factors = losses * shares, None if factors is None else factors * shares
        if factors is None:
            return losses, None
        return losses, kernels.backward(factors, (statistics,), (True,), *args, in_place=True)[0]
    wide = logits.float()
    losses = F.cross_entropy(
        wide, labels, class_weights, ignore_index=ignored, reduction="none", label_smoothing=smoothing
    )
    if factors is None:
        return losses, None
    counted = (labels != ignored)[:, None]
    spread = (wide.new_ones(wide.shape[1]) if class_weights is None else class_weights) * (smoothing / wide.shape[1])
    at_label = shares[:, None] * (1 - smoothing)
    grad = (
        wide.softmax(1).mul_(at_label + spread.sum()).sub_(spread).scatter_add_(1, labels[:, None] * counted, -at_label)
    )
    return losses, grad.mul_(factors[:, None]).masked_fill_(~counted, 0).to(logits.dtype)


@torch.library.custom_op("ampfx::linear_cross_entropy", mutates_args=())
def losses_and_gradients(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    labels: torch.Tensor,
    class_weights: torch.Tensor | None,
    grad: torch.Tensor | None,
    needs: Sequence[bool],
    ignored: int,
    is_mean: bool,
    smoothing: float,
    scale: float,
    cap: float,
    is_emulated: bool,
    adds_bias_in_fp32: bool,
    multiple: int,
) -> list[torch.Tensor]:
    """Each row's part of the loss, and then those of the first three arguments' gradients that are needed.

    The last arguments are a `Head`. `grad` is that of each row's part, or None for ones.
    """
    (rows, width), classes, head = hidden.shape, len(weight), Head(scale, cap, is_emulated, adds_bias_in_fp32)
    shares = shares_of(labels, classes, class_weights, ignored)
    unit = shares.sum().reciprocal() if is_mean else shares.new_ones(())
    factors = (unit if grad is None else grad * unit).expand(rows).contiguous() if any(needs) else None
    chunks = _count_chunks(rows, classes, width, head)
    height = -(-rows // chunks // 8) * 8 or 8  # Tensor cores want aligned sizes.
    apart, inside = (bias, None) if adds_bias_in_fp32 else (None, bias)
    layer = Layer(weight, inside, multiple=multiple)
    products, losses = Products(hidden, layer, needs, is_emulated=is_emulated, is_chunked=rows > height), []
    for start in range(0, max(rows, 1), height):
        part = slice(start, start + height)
        logits = products.logits(part) if head.is_plain else converted(products.logits(part), FP32)
        logits = logits if apart is None else logits.add_(apart)
        logits = logits if scale == 1 else logits.mul_(scale)
        squashed = logits.tanh_() if cap else None
        logits = logits if squashed is None else squashed * cap
        own = None if factors is None else factors[part]
        loss, delta = _row_losses(logits, labels[part], shares[part], own, class_weights, ignored, smoothing)
        losses.append(loss)
        if delta is not None:
            if scale != 1 or cap:
                delta.mul_(scale if squashed is None else squashed.square_().sub_(1).mul_(-cap * scale))
            products.add_gradients(part, delta)
        del logits, squashed, delta  # Before the next chunk's are made.
    found = zip(products.gradients(), (hidden, weight, bias), needs, strict=True)
    return [torch.cat(losses) * unit, *(converted(each, like.dtype) for each, like, need in found if need)]  # type: ignore[union-attr]


@losses_and_gradients.register_fake
def _fake(
    hidden: Any, weight: Any, bias: Any, labels: Any, class_weights: Any, grad: Any, needs: Any, *options: Any
) -> Any:
    grads = [each.new_empty(each.shape) for each, need in zip((hidden, weight, bias), needs, strict=True) if need]
    return [hidden.new_empty(hidden.shape[0], dtype=FP32), *grads]
