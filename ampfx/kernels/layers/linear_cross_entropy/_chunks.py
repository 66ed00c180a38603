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
from ampfx.kernels.runtime._autograd import OptionalTensor
from ampfx.kernels.runtime._pages import converted, in_huge_pages

_MOST_CHUNKS = 8
_SMALLEST_CHUNK = 1 << 19  # Logits.


class Head(NamedTuple):
    """What lies between a linear layer and its logits: `x * scale`, or with a cap `tanh(x * scale) * cap`."""

    scale: float = 1.0
    cap: float = 0.0
    is_emulated: bool = False
    """The CPU lacks the half type, so products are computed in fp32 and rounded."""

    @property
    def is_plain(self) -> bool:
        return self.scale == 1 and not self.cap


def _count_chunks(rows: int, classes: int, width: int, head: Head) -> int:
    """Chunks need an fp32 sum of the weight's gradient, so smaller ones than that would save little."""
    height = 2 * width if head.is_plain and not head.is_emulated else width // 2  # Else the logits have fp32 copies.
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


def _add_product(total: OptionalTensor, one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """`total + one @ other`, in fp32 and in place."""
    if one.is_cuda and one.dtype is not FP32:
        if total is None:
            return torch.mm(one, other, out_dtype=FP32)
        return torch.addmm(total, one, other, out_dtype=FP32, out=total)
    if total is None:
        return converted(one @ other, FP32)
    return total.addmm_(one, other) if one.dtype is FP32 else total.add_(one @ other)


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
) -> list[torch.Tensor]:
    """Each row's part of the loss, and then those of the first three arguments' gradients that are needed.

    The weight and the bias are rounded to the dtype of `hidden`. `grad` is that of each row's part, or None for ones.
    """
    (rows, width), classes, head = hidden.shape, len(weight), Head(scale, cap, is_emulated)
    half = hidden.dtype
    dtype = FP32 if is_emulated else half
    matrix, offset = (None if each is None else converted(converted(each, half), dtype) for each in (weight, bias))
    assert matrix is not None
    shares = shares_of(labels, classes, class_weights, ignored)
    unit = shares.sum().reciprocal() if is_mean else shares.new_ones(())
    factors = (unit if grad is None else grad * unit).expand(rows).contiguous() if any(needs) else None
    chunks = _count_chunks(rows, classes, width, head)
    height = -(-rows // chunks // 8) * 8 or 8  # Tensor cores want aligned sizes.
    losses, hidden_grad = [], hidden.new_empty(hidden.shape if needs[0] else 0)
    weight_grad = bias_grad = None
    for start in range(0, max(rows, 1), height):
        part = slice(start, start + height)
        x = hidden[part].to(dtype)
        logits = in_huge_pages(x.new_empty(len(x), classes))
        logits = (
            torch.mm(x, matrix.t(), out=logits) if offset is None else torch.addmm(offset, x, matrix.t(), out=logits)
        )
        logits = converted(logits, half)
        if not head.is_plain:
            logits = converted(logits, FP32).mul_(scale)
        if cap:
            squashed = logits.tanh_()
            logits = squashed * cap
        own = None if factors is None else factors[part]
        loss, delta = _row_losses(logits, labels[part], shares[part], own, class_weights, ignored, smoothing)
        losses.append(loss)
        del logits
        if delta is None:
            continue
        if cap:
            delta.mul_(squashed.square_().sub_(1).mul_(-cap))
            del squashed
        delta = converted(converted(delta if head.is_plain else delta.mul_(scale), half), dtype)
        if needs[0]:
            hidden_grad[part] = delta @ matrix
        if needs[1]:
            weight_grad = delta.t() @ x if rows <= height else _add_product(weight_grad, delta.t(), x)
        if needs[2]:
            bias_grad = delta.sum(0, dtype=FP32) + (0 if bias_grad is None else bias_grad)
        del delta
    del matrix
    found = zip((hidden_grad, weight_grad, bias_grad), (hidden, weight, bias), needs, strict=True)
    return [torch.cat(losses) * unit, *(converted(each, like.dtype) for each, like, need in found if need)]  # type: ignore[arg-type, union-attr]


@losses_and_gradients.register_fake
def _fake(
    hidden: Any, weight: Any, bias: Any, labels: Any, class_weights: Any, grad: Any, needs: Any, *options: Any
) -> Any:
    grads = [each.new_empty(each.shape) for each, need in zip((hidden, weight, bias), needs, strict=True) if need]
    return [hidden.new_empty(hidden.shape[0], dtype=FP32), *grads]
