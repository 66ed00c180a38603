"""Attention for a CPU, where torch's is slow in half and, with dropout, keeps every score in fp32."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from ampfx import _hardware
from ampfx._dtypes import BF16, CASTABLE, FP32, HALF
from ampfx._torch.ops import with_globals
from ampfx._torch.tensors import is_plain, size_hint
from ampfx.kernels.layers._emulation import computed_in_fp32
from ampfx.kernels.layers.attention._definition import definition
from ampfx.kernels.layers.dropout import draw_seed, dropout, is_hashed
from ampfx.kernels.runtime._autograd import OptionalTensor
from ampfx.kernels.runtime._first_use import sample_tensor
from ampfx.kernels.runtime._fused_op import SMALLEST, FusedOp, broadcasts_to
from ampfx.kernels.runtime._fused_op import Outputs as Outputs
from ampfx.kernels.runtime._library import register

_FEWEST_QUERIES = 16  # With fewer, laying out the keys costs more than the products.
_FEWEST_FOR_AMX = 768  # Queries. From here torch's kernel works in its largest blocks, which suit a matrix unit.


def empty_heads(like: torch.Tensor, width: int, heads_inside: bool) -> torch.Tensor:
    shape, order = (*like.shape[:3], width), (0, 2, 1, 3) if heads_inside else (0, 1, 2, 3)
    return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)


def _samples(q: torch.Tensor, k: Any, v: Any, mask: OptionalTensor, *others: Any) -> Iterator[tuple[Any, ...]]:
    if mask is not None:
        mask = sample_tensor((35, 37), q, 3) > -0.5 if mask.dtype is torch.bool else sample_tensor((35, 37), mask, 3)
    heads = sample_tensor((1, 2, 35, 5), q, 0), sample_tensor((1, 1, 37, 5), q, 1), sample_tensor((1, 1, 37, 7), q, 2)
    yield *heads, mask, 0.5, False, 0.0, None, False
    yield *heads, None, 0.5, True, 0.25, torch.tensor(9, device="cpu"), True


def _takes(q: torch.Tensor, k: Any, v: Any, mask: OptionalTensor, scale: float, causal: bool, *options: Any) -> bool:
    return q.ndim == 4 and _is_ordinary(q, k, v, mask, causal, grouped=True)


ATTENTION = FusedOp(
    "attention",
    definition,
    outputs=lambda q, k, v, *options: (empty_heads(q, v.shape[3], heads_inside=options[-1]), None),
    samples=_samples,
    takes=_takes,
    smallest=1,  # What it saves goes by the number of scores, which `attention` counts.
)
LIBRARY_OP = register(ATTENTION)
"""A compiler keeps this one whole. It fuses the other layers' definitions itself."""


def _is_ordinary(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: OptionalTensor, causal: bool, grouped: bool
) -> bool:
    """Any other call goes to torch, which runs it or says what is wrong with it."""
    if not all(each.dtype is q.dtype and each.numel() for each in (q, k, v)):
        return False
    if not (q.dtype in CASTABLE and q.ndim == k.ndim == v.ndim > 1 and q.shape[-1] == k.shape[-1]):
        return False
    same_batch = q.shape[:-2] == k.shape[:-2]
    in_groups = grouped and q.ndim == 4 and len(q) == len(k) and q.shape[1] % k.shape[1] == 0
    if k.shape[:-1] != v.shape[:-1] or not (same_batch or in_groups):
        return False
    if mask is None:
        return True
    broadcasts = broadcasts_to(mask, (*q.shape[:-1], k.shape[-2]))
    return broadcasts and not causal and mask.dtype in (torch.bool, FP32, q.dtype)


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: OptionalTensor = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    heads_inside: bool | None = None,
    is_compiled: bool = False,
    fewest_scores: int = SMALLEST,
) -> torch.Tensor:
    """`F.scaled_dot_product_attention`. Its dropout has the mask that `dropout` would give the same scores.

    `heads_inside` is the layout of torch's result. Without it only a call with dropout is taken over, for which that
    layout is always contiguous. With `is_compiled`, a compiler that traces the call gets the library op. Where that
    graph runs as it is, the call is torch's, as in the scope around it.
    """
    tensors = query, key, value, attn_mask
    is_real = all(each is None or is_plain(each) for each in tensors)
    is_traced = is_compiled and not is_plain(query)
    # torch's backward is wrong for a row whose whole bias is hugely negative, as only an fp32 bias can be.
    has_wide_bias = attn_mask is not None and attn_mask.dtype is FP32 and query.dtype in HALF and not dropout_p
    is_ours = is_traced or (is_real and (has_wide_bias or not is_compiled))
    if is_ours and query.device.type in ATTENTION.devices and _is_ordinary(*tensors, is_causal, enable_gqa):
        size = math.prod(map(size_hint, (*query.shape[:-1], key.shape[-2])))
        if is_traced and not has_wide_bias:
            is_ours = type(dropout_p) is float and dropout_p < 1 and (dropout_p > 0 or _is_faster(query, key))
        elif not (has_wide_bias or is_hashed(query, size, dropout_p)):
            is_ours = heads_inside is not None and not dropout_p and size >= fewest_scores and _is_faster(query, key)
        if is_ours:
            run: Callable[..., torch.Tensor] = (lambda *args: LIBRARY_OP(*args)[0]) if is_traced else ATTENTION
            scale = query.shape[-1] ** -0.5 if scale is None else scale
            options = scale, is_causal, dropout_p, draw_seed(query) if dropout_p else None, bool(heads_inside)
            if query.ndim == 4:
                return run(*tensors, *options)
            mask = None if attn_mask is None else attn_mask.expand(*query.shape[:-1], key.shape[-2])
            flat = [
                None if each is None else each.reshape(1, -1, *each.shape[-2:]) for each in (query, key, value, mask)
            ]
            return run(*flat, *options).view(*query.shape[:-1], -1)
    function: Any = F.scaled_dot_product_attention
    if query.is_cpu and query.dtype in HALF and not (query.is_nested or _hardware.is_native(query.device, query.dtype)):
        function = computed_in_fp32(function, "attention")
    return function(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)  # type: ignore[no-any-return]


def _is_faster(query: torch.Tensor, key: torch.Tensor) -> bool:
    """The kernel gives each thread whole heads, and does not use a CPU's matrix unit, which torch's does."""
    if query.dtype is BF16 and size_hint(query.shape[-2]) >= _FEWEST_FOR_AMX and _hardware.has_amx():
        return False
    queries, heads = size_hint(query.shape[-2]), math.prod(map(size_hint, key.shape[:-2]))
    return queries >= _FEWEST_QUERIES and 2 * heads >= torch.get_num_threads()


def compiled_attention(*args: Any, **kwargs: Any) -> torch.Tensor:
    return attention(*args, **kwargs, is_compiled=True)


multi_head_attention = with_globals(
    F.multi_head_attention_forward,
    scaled_dot_product_attention=functools.partial(attention, heads_inside=False),
    dropout=dropout,
)
