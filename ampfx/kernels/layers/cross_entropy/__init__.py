"""Cross-entropy straight from half logits. Backward needs only them and two numbers a row, and no fp32 copy."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from ampfx._dtypes import FP32
from ampfx._torch.tensors import is_plain
from ampfx.kernels.runtime._autograd import OptionalTensor as OptionalTensor
from ampfx.kernels.runtime._first_use import sample_tensor
from ampfx.kernels.runtime._fused_op import SMALLEST as SMALLEST
from ampfx.kernels.runtime._fused_op import FusedOp, Outputs


def _definition(logits: torch.Tensor, target: torch.Tensor, ignored: int, smoothing: float) -> torch.Tensor:
    return F.cross_entropy(logits.float(), target, ignore_index=ignored, reduction="none", label_smoothing=smoothing)


def _outputs(logits: torch.Tensor, *others: Any) -> Outputs:
    """The statistics are each row's largest logit, and the sum of the exponentials below that."""
    rows = logits.shape[0]
    return logits.new_empty(rows, dtype=FP32), logits.new_empty((rows, 2), dtype=FP32)


def _samples(logits: torch.Tensor, *others: Any) -> Iterator[tuple[Any, ...]]:
    for smoothing in (0.0, 0.125):
        yield sample_tensor((3, 4099), logits, 0), torch.tensor([4098, -100, 3], device=logits.device), -100, smoothing


def _takes(logits: torch.Tensor, target: torch.Tensor, *options: Any) -> bool:
    return logits.ndim == 2 and target.dtype is torch.int64 and target.shape == logits.shape[:1]


ROW_LOSSES = FusedOp("cross_entropy", _definition, _outputs, _samples, _takes, devices=("cpu", "cuda"))
"""Each row's loss. A label must be in range, or be the ignored one."""


def shares_of(labels: torch.Tensor, classes: int, weight: OptionalTensor, ignored: int) -> torch.Tensor:
    """Each row's weight in the mean. A label that is out of range is refused, as torch refuses it."""
    counted = labels != ignored
    if labels.is_cpu:
        outside = labels[counted & ((labels < 0) | (labels >= classes))]
        if len(outside):
            _definition(labels.new_zeros(1, classes), outside[:1], ignored, 0.0)
    # A lookup, also of ones: on a GPU it is what refuses such a label.
    weights = labels.new_ones(classes, dtype=FP32) if weight is None else weight
    return weights.gather(0, labels * counted) * counted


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
    if not (is_plain(logits) and fits and ROW_LOSSES.pays_for(logits)):
        options: dict[str, Any] = {"reduction": reduction, "label_smoothing": label_smoothing}
        return F.cross_entropy(logits.float(), target, weight, ignore_index=ignore_index, **options)
    rows, labels = logits.movedim(1, -1).reshape(-1, logits.shape[1]), target.reshape(-1)
    shares = shares_of(labels, rows.shape[1], weight, ignore_index)
    losses: torch.Tensor = ROW_LOSSES(rows, labels, ignore_index, label_smoothing)
    losses = losses if weight is None else losses * shares
    if reduction == "none":
        return losses.view(target.shape)
    return losses.sum() if reduction == "sum" else losses.sum() / shares.sum()
