"""Gives torch's attention on a GPU the arguments that reach its fastest kernel."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch.backends import cuda
from torch.nn.attention import SDPBackend

from ampfx._torch.autograd import in_function_forward, in_reentrant_backward
from ampfx._torch.ops import attention_backend
from ampfx._torch.tensors import size_hint
from ampfx.kernels.layers.attention._masks import BUILDERS, Mask, Pattern, is_from_graph, read_mask

SWALLOWS_SCORES = -(2.0**28)  # From here on, fp32 numbers are 32 apart.
_KERNELS = {
    SDPBackend.FLASH_ATTENTION.value: "flash",
    SDPBackend.EFFICIENT_ATTENTION.value: "memory-efficient",
    SDPBackend.CUDNN_ATTENTION.value: "cuDNN",
}


def has_fused_kernel(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> bool:
    """Whether torch can attend without holding the scores, with any mask. The tensors may be fake."""
    return bool(cuda.can_use_efficient_attention(cuda.SDPAParams(query, key, value, None, 0.0, False, False)))


def takes_grouped_keys(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, dropout_p: float, is_causal: bool
) -> bool:
    """Whether the flash kernel takes these fewer heads of keys. Other kernels need them repeated."""
    return bool(cuda.can_use_flash_attention(cuda.SDPAParams(query, key, value, None, dropout_p, is_causal, True)))


def half_bias(bias: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """An fp32 bias as a GPU's kernel wants it. Each row is shifted to a peak of 0, where half is finest."""
    peaks = bias.detach().amax(-1, keepdim=True).nan_to_num(neginf=0.0)
    return (bias - peaks).to(dtype)


def queries_for_bias(query: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """The queries, but zero where a row's whole bias is so low that adding it would have rounded the scores away."""
    return query.masked_fill(bias.detach().amax(-1, keepdim=True) < SWALLOWS_SCORES, 0)


def sdpa_arguments(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: Mask = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    repeats: int = 1,
    is_by_hand: bool = False,
) -> dict[str, Any]:
    """The arguments of `F.scaled_dot_product_attention`.

    Each head of keys and values stands for `repeats` heads. With `is_by_hand`, the mask is an fp32 bias or stands for a
    finite fill, so a query that may see no key gives each the same weight.
    """
    if is_by_hand and isinstance(attn_mask, torch.Tensor) and attn_mask.is_floating_point():
        query, attn_mask = queries_for_bias(query, attn_mask), half_bias(attn_mask, query.dtype)
    elif is_by_hand and isinstance(attn_mask, torch.Tensor):
        is_blind = ~attn_mask.any(-1, keepdim=True)
        query, attn_mask = query.masked_fill(is_blind, 0), attn_mask | is_blind
    if isinstance(attn_mask, Pattern):
        attn_mask, is_causal = None, attn_mask is Pattern.CAUSAL
    if repeats > 1:
        enable_gqa = attn_mask is None and takes_grouped_keys(query, key, value, dropout_p, is_causal)
        if not enable_gqa:
            key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    tensors = {"query": query, "key": key, "value": value, "attn_mask": attn_mask}
    return {**tensors, "dropout_p": dropout_p, "is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}


def gpu_attention(*args: Any, **kwargs: Any) -> torch.Tensor:
    """`F.scaled_dot_product_attention`, with the arguments of `sdpa_arguments`."""
    return F.scaled_dot_product_attention(**sdpa_arguments(*args, **kwargs))


def is_replayed_with_dropout(dropout_p: float) -> bool:
    """Whether a reentrant checkpoint may run this call once in the scope and once in a graph.

    Each kernel draws its own dropout mask, so both must then choose the same kernel, from the mask's numbers alone.
    """
    return bool(dropout_p) and (in_function_forward() or in_reentrant_backward())


def chosen_mask(builder: int, dropout_p: float, *inputs: Any) -> Mask:
    """The pattern of the mask that a `MaskBuilder` builds, or else the mask. With replayed dropout, always the mask."""
    return (BUILDERS[builder].build if is_replayed_with_dropout(dropout_p) else BUILDERS[builder])(*inputs)


def is_square_mask(mask: Any, query: torch.Tensor, key: torch.Tensor) -> bool:
    """Whether a mask is one of queries by keys, which all heads share. Any other is not worth reading."""
    if not isinstance(mask, torch.Tensor) or mask.ndim < 2 or mask.requires_grad or query.ndim != 4:
        return False
    shape, wanted = (list(map(size_hint, sizes)) for sizes in (mask.shape, (query.shape[-2], key.shape[-2])))
    return shape[-2:] == wanted and (mask.ndim == 2 or shape[-3] == 1 or size_hint(mask.stride(-3)) == 0)


def scope_arguments(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: Mask = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """As `sdpa_arguments`, for code in no graph, which has made its own choice of mask or none.

    The mask is read only if it was a graph that built it, or if a graph must choose the same kernel.
    """
    if isinstance(attn_mask, torch.Tensor) and attn_mask.dtype is torch.bool and not is_causal:
        is_worth_reading = is_from_graph(attn_mask) or is_replayed_with_dropout(dropout_p)
        if is_worth_reading and is_square_mask(attn_mask, query, key):
            attn_mask = read_mask(attn_mask)
    return sdpa_arguments(query, key, value, attn_mask, dropout_p, is_causal, **options)


def attention_in_scope(*args: Any, **kwargs: Any) -> torch.Tensor:
    return F.scaled_dot_product_attention(**scope_arguments(*args, **kwargs))


def kernel_for(*args: Any, **kwargs: Any) -> str:
    """In words, the kernel that torch chooses for the arguments of `sdpa_arguments`."""
    call = sdpa_arguments(*args, **kwargs)
    name = _KERNELS.get(attention_backend(**call))
    traits = {
        "causal": call["is_causal"],
        "with a mask": call["attn_mask"] is not None,
        "grouped keys": call["enable_gqa"],
    }
    kernel = "torch's math path, which holds all scores" if name is None else f"the {name} kernel"
    return ", ".join([kernel, *(trait for trait, holds in traits.items() if holds)])
