"""Attention that a model wrote out as products and a softmax, on a fused kernel, with all that those ops would do."""

from __future__ import annotations

import torch

from ampfx._torch.modes import is_traced_by_compile, transforms_ops
from ampfx.kernels.layers.attention import attention
from ampfx.kernels.layers.attention._definition import SecondDerivative, in_torch_ops
from ampfx.kernels.layers.attention._gpu import gpu_attention
from ampfx.kernels.layers.attention._masks import SWALLOWS_SCORES, Mask, without_pattern


def attention_by_hand(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: Mask = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float,
    enable_gqa: bool = False,
    is_filled: bool = False,
    is_learned: bool = False,
) -> torch.Tensor:
    """Attention with the second and the forward-mode derivative that fused kernels lack. Dropout is for a CPU alone.

    The mask is boolean or an fp32 bias. With `is_filled` it stands for a finite fill. `is_learned` says that the bias
    is a weight, and so hides no key.
    """
    attn_mask, is_causal = without_pattern(attn_mask, is_causal)
    if is_filled and attn_mask is not None:  # A row that is all filled weighs all keys alike, and has no gradient.
        is_blind = ~attn_mask.any(-1, keepdim=True)
        query, attn_mask = query.masked_fill(is_blind, 0), attn_mask | is_blind
    is_compiled = is_traced_by_compile(query)
    if not (is_compiled or dropout_p) and transforms_ops():
        return in_torch_ops(query, key, value, attn_mask, scale, is_causal)
    if query.is_cuda:
        if attn_mask is not None and attn_mask.is_floating_point():
            peaks = attn_mask.detach().amax(-1, keepdim=True)
            if not is_learned:
                query, key = _with_swallowed_scores(query, key, peaks < SWALLOWS_SCORES)
            attn_mask = half_bias(attn_mask, peaks, query.dtype)
        options = {"scale": scale, "enable_gqa": enable_gqa, "is_by_hand": True}
        return gpu_attention(query, key, value, attn_mask, 0.0, is_causal, **options)  # type: ignore[arg-type]
    tensors = query, key, value, attn_mask
    out = attention(*tensors, dropout_p, is_causal, scale=scale, heads_inside=False, is_compiled=is_compiled)
    is_torchs_kernel = out.requires_grad and not isinstance(out.grad_fn, torch.autograd.function.BackwardCFunction)
    if is_torchs_kernel and not (is_compiled or dropout_p):
        return SecondDerivative.apply(out, *tensors, scale, is_causal)  # type: ignore[no-any-return]
    return out


def half_bias(bias: torch.Tensor, peaks: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """An fp32 bias as a GPU's kernel wants it. Each row is shifted to a peak of 0, where half is finest."""
    return (bias - peaks.nan_to_num(neginf=0.0)).to(dtype)


def _with_swallowed_scores(
    query: torch.Tensor, key: torch.Tensor, is_swallowed: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Queries and keys whose scores are zero in these rows, but have the gradients that they had.

    That is what fp32 makes of a row whose whole bias is so low that the sum rounds the scores away. The kernel takes
    the keys' gradients from the queries, so those rows move to further columns, where they meet keys of zero.
    """
    swallowed = query.detach() * is_swallowed
    if not (torch.is_grad_enabled() and key.requires_grad):
        return query - swallowed, key
    return torch.cat([query - swallowed, swallowed], -1), torch.cat([key, key - key.detach()], -1)
