"""Each row's cross-entropy on a GPU, with one program a row and one pass over the logits each way."""

# ruff: noqa: N803
from typing import Any

import torch
import triton
import triton.language as tl

from ampfx._dtypes import BF16, FP32
from ampfx.kernels._triton import launch
from ampfx.kernels._triton_programs import narrow, widen

_BLOCK = 2048


@triton.jit(do_not_specialize=["ignored"])
def row_losses(
    logits: tl.tensor,
    target: tl.tensor,
    statistics: tl.tensor,
    losses: tl.tensor,
    ignored: tl.int64,
    smoothing: tl.float32,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    source, label = logits + row * WIDTH, tl.load(target + row)
    peak, exponentials = tl.full((), -3.4028234663852886e38, tl.float32), tl.zeros((), tl.float32)
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        at = start + tl.arange(0, BLOCK)
        values = widen(tl.load(source + at, mask=at < WIDTH, other=0))
        sums += values
        values = tl.where(at < WIDTH, values, float("-inf"))
        higher = tl.maximum(peak, tl.max(values))
        exponentials = exponentials * tl.exp(peak - higher) + tl.sum(tl.exp(values - higher))
        peak = higher
    gap = peak - widen(tl.load(source + label, mask=(label >= 0) & (label < WIDTH), other=0))
    gap = tl.where(smoothing > 0, gap * (1 - smoothing) + (peak - tl.sum(sums) / WIDTH) * smoothing, gap)
    tl.store(statistics + 2 * row, peak)
    tl.store(statistics + 2 * row + 1, exponentials)
    tl.store(losses + row, tl.where(label == ignored, 0.0, gap + tl.log(exponentials)))


@triton.jit(do_not_specialize=["ignored"])
def row_gradients(
    logits: tl.tensor,
    target: tl.tensor,
    statistics: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    ignored: tl.int64,
    smoothing: tl.float32,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    label, factor = tl.load(target + row), tl.load(grad + row)
    peak, inverse = tl.load(statistics + 2 * row), 1 / tl.load(statistics + 2 * row + 1)
    for start in range(0, WIDTH, BLOCK):
        at = start + tl.arange(0, BLOCK)
        chances = tl.exp(widen(tl.load(logits + row * WIDTH + at, mask=at < WIDTH, other=0)) - peak) * inverse
        values = (chances - tl.where(at == label, 1 - smoothing, 0.0) - smoothing / WIDTH) * factor
        values = tl.where(label == ignored, 0.0, values)
        tl.store(out + row * WIDTH + at, narrow(values, out.dtype.element_ty, False), mask=at < WIDTH)


def _stored(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous().view(torch.int16) if tensor.dtype is BF16 else tensor.contiguous()


def forward(logits: torch.Tensor, target: torch.Tensor, ignored: int, smoothing: float) -> tuple[torch.Tensor, ...]:
    rows, width = logits.shape
    losses, statistics = logits.new_empty(rows, dtype=FP32), logits.new_empty((rows, 2), dtype=FP32)
    operands = _stored(logits), target.contiguous(), statistics, losses
    launch(row_losses, rows, logits.device, *operands, ignored, float(smoothing), width, _BLOCK)
    return losses, statistics


def backward(
    grad: torch.Tensor,
    kept: Any,
    needs: Any,
    logits: torch.Tensor,
    target: torch.Tensor,
    ignored: int,
    smoothing: float,
) -> tuple[torch.Tensor]:
    (rows, width), out = logits.shape, logits.new_empty(logits.shape)
    operands = _stored(logits), target.contiguous(), kept[0].contiguous(), grad.contiguous(), _stored(out)
    launch(row_gradients, rows, logits.device, *operands, ignored, float(smoothing), width, _BLOCK)
    return (out,)
