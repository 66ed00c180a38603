"""Refuses to capture in a CUDA graph a step whose replays would be silently wrong."""

from __future__ import annotations

from typing import Any

import torch

from ampfx._errors import UsageError, warn
from ampfx.kernels.runtime._cuda_graphs import is_capturing


def refuse_capture(reason: str) -> None:
    if is_capturing():
        raise UsageError(
            f"Only a fused step can be captured in a CUDA graph, but {reason}. Use scaler.backward and scaler.step "
            "with torch's Adam, AdamW or SGD, or step outside the graph, after each replay."
        )


def check_options_for_capture(optimizer: Any) -> None:
    """As in torch, Adam must be told of the capture, and a number among the options is frozen."""
    if not all(group.get("capturable", True) for group in optimizer.param_groups):
        raise UsageError(
            f"An optimizer that is captured in a CUDA graph must have capturable=True, but this "
            f"{type(optimizer).__name__} does not. Pass that when you make it, with a CUDA tensor as lr."
        )
    if not all(torch.is_tensor(group["lr"]) and group["lr"].is_cuda for group in optimizer.param_groups):
        warn(
            "the learning rate is a number on the host, so each replay of this CUDA graph uses its present value, "
            "whatever a scheduler sets. To change it, give the optimizer lr=torch.tensor(..., device='cuda')."
        )
