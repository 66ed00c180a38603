"""An estimate of the work of an op on the allow list."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ampfx.rules import _lists


def flops_of(name: str, operands: Sequence[torch.Tensor], result: torch.Tensor) -> int:
    """For a call's tensors, in order, and its first result."""
    factors = operands[name in _lists.ADDS_A_PRODUCT :]
    if len(factors) < 2 or any(each.is_nested or not each.numel() for each in (*factors[:2], result)):
        return 0
    if "conv" in name:
        terms = factors[1].numel() // len(factors[1])
    elif name == "multi_head_attention_forward":
        terms = 4 * result.shape[-1] + 2 * len(factors[1])
    elif "attention" in name:
        terms = 2 * factors[1].shape[-2]
    elif name in _lists.RECURRENT and "cell" not in name:
        terms = sum(each.numel() for each in factors[1:] if each.ndim == 2) // result.shape[-1]
    else:
        terms = next((each.shape[-1] for each in factors if each.ndim > 1), 1)
    return 2 * result.numel() * terms
