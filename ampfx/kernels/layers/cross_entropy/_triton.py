"""Each row's cross-entropy on a GPU, with one program a row and one pass over the logits each way.

The number of classes is an argument like any other, so the one kernel that was checked serves every vocabulary. With
an odd one, such as GPT-2's, a row starts anywhere. Its body is read from the next multiple of eight elements, in
128-bit loads, and the few elements at its two ends apart.
"""

# ruff: noqa: N803
from typing import Any

import torch
import triton
import triton.language as tl

from ampfx._dtypes import BF16
from ampfx.kernels.layers.linear._padding import TILE, first_columns
from ampfx.kernels.runtime._triton import launch, narrow, widen

_BLOCK = 2048
_NUMBERS = ["ignored", "width", "pitch"]
_SMALL_TENSORS = ["target", "statistics", "losses", "grad"]


@triton.jit
def _split_row(start: tl.tensor, width: tl.tensor) -> tuple[tl.tensor, ...]:
    """The first and the last group of eight in a row's body, and the places of its ends with their mask."""
    end, first = start + width, (start + 7) // 8
    last = tl.maximum(first, end // 8)
    lane = tl.arange(0, 16)
    ends = tl.where(lane < 8, start + lane, last * 8 + lane - 8)
    return first, last, ends, (ends < end) & ((lane >= 8) | (ends < first * 8))


@triton.jit
def _add_values(
    values: tl.tensor, mask: tl.tensor, peak: tl.tensor, exponentials: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The running maximum, and the sum of exponentials below it."""
    values = tl.where(mask, values, float("-inf"))
    higher = tl.maximum(peak, tl.max(values))
    return higher, exponentials * tl.exp(peak - higher) + tl.sum(tl.exp(values - higher))


@triton.jit(do_not_specialize=_NUMBERS, do_not_specialize_on_alignment=_SMALL_TENSORS)
def row_losses(
    logits: tl.tensor,
    target: tl.tensor,
    statistics: tl.tensor,
    losses: tl.tensor,
    ignored: tl.int64,
    smoothing: tl.float32,
    width: tl.int64,
    pitch: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    group, last, ends, in_row = _split_row(row * pitch, width)
    at_ends = widen(tl.load(logits + ends, mask=in_row, other=0))
    lowest = tl.full((), -3.4028234663852886e38, tl.float32)
    peak, exponentials = _add_values(at_ends, in_row, lowest, tl.zeros((), tl.float32))
    sums = tl.zeros((BLOCK,), tl.float32)
    while group < last:
        at = group * 8 + tl.arange(0, BLOCK)
        values = widen(tl.load(logits + at, mask=at < last * 8, other=0))
        sums += values
        peak, exponentials = _add_values(values, at < last * 8, peak, exponentials)
        group += BLOCK // 8
    label = tl.load(target + row)
    gap = peak - widen(tl.load(logits + row * pitch + label, mask=(label >= 0) & (label < width), other=0))
    mean = (tl.sum(sums) + tl.sum(at_ends)) / width.to(tl.float32)
    gap = tl.where(smoothing > 0, gap * (1 - smoothing) + (peak - mean) * smoothing, gap)
    tl.store(statistics + 2 * row, peak)
    tl.store(statistics + 2 * row + 1, exponentials)
    tl.store(losses + row, tl.where(label == ignored, 0.0, gap + tl.log(exponentials)))


@triton.jit
def _write_gradients(logits: tl.tensor, out: tl.tensor, at: tl.tensor, mask: tl.tensor, numbers: tl.tuple) -> None:
    label_at, is_ignored, peak, inverse, smoothing, share, factor = numbers
    chances = tl.exp(widen(tl.load(logits + at, mask=mask, other=0)) - peak) * inverse
    values = (chances - tl.where(at == label_at, 1 - smoothing, 0.0) - share) * factor
    tl.store(out + at, narrow(tl.where(is_ignored, 0.0, values), out.dtype.element_ty), mask=mask)


@triton.jit(do_not_specialize=_NUMBERS, do_not_specialize_on_alignment=_SMALL_TENSORS)
def row_gradients(
    logits: tl.tensor,
    target: tl.tensor,
    statistics: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    ignored: tl.int64,
    smoothing: tl.float32,
    width: tl.int64,
    pitch: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    label, factor = tl.load(target + row), tl.load(grad + row)
    peak, inverse = tl.load(statistics + 2 * row), 1 / tl.load(statistics + 2 * row + 1)
    share = smoothing / width.to(tl.float32)
    numbers = row * pitch + label, label == ignored, peak, inverse, smoothing, share, factor
    group, last, ends, in_row = _split_row(row * pitch, width)
    _write_gradients(logits, out, ends, in_row, numbers)
    while group < last:
        at = group * 8 + tl.arange(0, BLOCK)
        _write_gradients(logits, out, at, at < last * 8, numbers)
        group += BLOCK // 8


def _stored(logits: torch.Tensor) -> torch.Tensor:
    """With dense rows, which may be padded. Triton would compile another kernel for an address that is not aligned."""
    is_ready = logits.stride(1) == 1 and 0 <= logits.stride(0) - logits.shape[1] < TILE and not logits.data_ptr() % 16
    logits = logits if is_ready else logits.clone(memory_format=torch.contiguous_format)
    return logits.view(torch.int16) if logits.dtype is BF16 else logits


def forward(
    losses: torch.Tensor,
    statistics: torch.Tensor,
    logits: torch.Tensor,
    target: torch.Tensor,
    ignored: int,
    smoothing: float,
) -> None:
    (rows, width), source = logits.shape, _stored(logits)
    operands = source, target.contiguous(), statistics, losses
    launch(row_losses, rows, logits.device, *operands, ignored, float(smoothing), width, source.stride(0), _BLOCK)


def backward(
    grad: torch.Tensor,
    kept: Any,
    needs: Any,
    logits: torch.Tensor,
    target: torch.Tensor,
    ignored: int,
    smoothing: float,
    *,
    in_place: bool = False,
) -> tuple[torch.Tensor]:
    """The gradient is padded as the logits are, so that their layer can multiply it as it is."""
    (rows, width), source = logits.shape, _stored(logits)
    pitch, out = source.stride(0), logits
    if not (in_place and source.data_ptr() == logits.data_ptr()):
        whole = logits.new_empty((rows, pitch))
        whole[:, width:].zero_()
        out = first_columns(whole, width)
    operands = source, target.contiguous(), kept[0].contiguous(), grad.contiguous(), _stored(out)
    launch(row_gradients, rows, logits.device, *operands, ignored, float(smoothing), width, pitch, _BLOCK)
    return (out,)
