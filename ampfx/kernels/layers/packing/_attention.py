"""Attention within each sequence of packed (1, heads, rows, width) tensors, with no mask.

The sequences come first, in order. The rows behind them belong to none, and see no key.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ampfx._dtypes import HALF
from ampfx._torch.ops import flash_attention_on_rows
from ampfx._torch.tensors import size_hint
from ampfx.kernels.layers.attention import attention
from ampfx.kernels.layers.attention._by_hand import attention_by_hand
from ampfx.kernels.layers.attention._gpu import aligned_heads

_WIDEST = 256
_LEAST_WORK = 1 << 21  # Multiplications for a sequence. With fewer, a call of its own costs more than it saves.


def pays_by_sequence(query: torch.Tensor, value: torch.Tensor, *, is_by_hand: bool, is_compiled: bool) -> bool:
    """For padded tensors. A compiler cannot follow a loop over lengths, and flash has no second derivative."""
    _, heads, length, width = map(size_hint, query.shape)
    if query.is_cpu:
        return not is_compiled and heads * length * length * width >= _LEAST_WORK
    fits = query.dtype in HALF and width == size_hint(value.shape[3]) <= _WIDEST and not width % 8
    # Before compute capability 9.0, flash has no backward for wide heads.
    oldest = (9, 0) if width > 192 else (8, 0)
    has_kernel = query.is_cuda and torch.version.hip is None and torch.backends.cuda.is_flash_attention_available()
    return fits and has_kernel and not is_by_hand and torch.cuda.get_device_capability(query.device) >= oldest


def starts_of(lengths: torch.Tensor, longest: int, rows: int) -> torch.Tensor:
    """Where the sequences start, and then as many more, which flash needs to write the rows that are left over."""
    sizes = torch.cat([lengths.new_zeros(1), lengths, torch.full_like(lengths, longest)])
    return sizes.cumsum(0, dtype=torch.int32).clamp_(max=rows)


def flash_by_sequence(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    starts: torch.Tensor,
    places: torch.Tensor,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    needs_zeros: bool,
) -> torch.Tensor:
    """`places` has the padded grid's shape. Without `needs_zeros`, the rows that are left over are merely finite."""
    heads = [aligned_heads(each)[0].transpose(0, 1) for each in (query, key, value)]
    longest = places.shape[-1]
    out = flash_attention_on_rows(*heads, starts, starts, longest, longest, dropout_p, is_causal, False, scale=scale)[0]
    if needs_zeros:
        out = out * (torch.arange(out.shape[0], device=out.device) < starts[starts.shape[0] // 2])[:, None, None]
    return out.transpose(0, 1)[None]  # type: ignore[no-any-return]


def attention_by_sequence(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    lengths: Sequence[int],
    dropout_p: float,
    is_causal: bool,
    is_by_hand: bool,
    **options: Any,
) -> torch.Tensor:
    """For a CPU, where torch has no kernel for sequences of several lengths."""
    sizes = [*filter(None, lengths), query.shape[2] - sum(lengths)]
    *sequences, _ = zip(*(each.transpose(1, 2).split(sizes, 1) for each in (query, key, value)), strict=True)
    # A short sequence's backward takes torch's kernel several times as long.
    function: Any = (
        attention_by_hand if is_by_hand else functools.partial(attention, heads_inside=True, fewest_scores=0)
    )
    results = [
        function(*(each.transpose(1, 2) for each in own), None, dropout_p, is_causal, **options).transpose(1, 2)
        for own in sequences
    ]
    return torch.cat([*results, value.new_zeros(1, sizes[-1], query.shape[1], value.shape[3])], 1).transpose(1, 2)
