"""Cross-entropy straight from half logits. Backward needs only them and two numbers a row, and no fp32 copy."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from ampfx.kernels.runtime._fused_op import SMALLEST, FusedOp, sample_tensor


def _reference(logits: torch.Tensor, target: torch.Tensor, ignored: int, smoothing: float) -> torch.Tensor:
    return F.cross_entropy(logits.float(), target, ignore_index=ignored, reduction="none", label_smoothing=smoothing)


def _samples(logits: torch.Tensor, *others: Any) -> tuple[Any, ...]:
    return sample_tensor((3, 4099), logits, 0), torch.tensor([4098, -100, 3], device=logits.device), -100, 0.125


ROW_LOSSES = FusedOp("cross_entropy", _reference, _samples)


def cross_entropy(
    logits: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
) -> torch.Tensor:
    """`F.cross_entropy(logits.float(), ...)`. The classes are the innermost dimension in memory."""
    fits = logits.ndim > 1 and target.dtype is torch.int64 and target.shape == logits.shape[:1] + logits.shape[2:]
    fits = fits and (weight is None or (weight.shape == logits.shape[1:2] and not label_smoothing))
    if not fits or logits.numel() < SMALLEST:
        options: dict[str, Any] = {"reduction": reduction, "label_smoothing": label_smoothing}
        return F.cross_entropy(logits.float(), target, weight, ignore_index=ignore_index, **options)
    rows, labels = logits.movedim(1, -1).reshape(-1, logits.shape[1]), target.reshape(-1)
    counted = labels != ignore_index
    if rows.is_cpu:
        outside = labels[counted & ((labels < 0) | (labels >= rows.shape[1]))]
        if len(outside):
            _reference(rows[:1], outside[:1], ignore_index, 0.0)  # Raises torch's own error.
    # A lookup, also of ones: on a GPU it is what refuses a label that is out of range.
    weights = rows.new_ones(rows.shape[1], dtype=torch.float32) if weight is None else weight
    shares = weights.gather(0, labels * counted) * counted
    losses = ROW_LOSSES(rows, labels, ignore_index, label_smoothing)
    losses = losses if weight is None else losses * shares
    if reduction == "none":
        return losses.view(target.shape)
    return losses.sum() if reduction == "sum" else losses.sum() / shares.sum()
