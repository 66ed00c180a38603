"""Refuses to let the scaler's work be captured in a CUDA graph, whose replays would be silently wrong."""

from __future__ import annotations

import torch

from ampfx._errors import UsageError


def refuse_capture(call: str) -> None:
    """A graph would freeze the learning rate, the loss scale, and the addresses in the kernels' tables."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise UsageError(
            f"ampfx's step and loss scaling cannot be captured in a CUDA graph, but {call} was called during a "
            "capture. Capture only the forward, and in bf16 the backward, and step after each replay."
        )
