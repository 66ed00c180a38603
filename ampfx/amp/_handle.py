"""`amp.init`, apex's first interface. Scripts call it even to train in fp32."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from ampfx._errors import UsageError


class NoOpHandle:
    """What a disabled `amp.init` returns."""

    has_cache = verbose = False

    def is_active(self) -> bool:
        return False

    def scale_loss(self, loss: torch.Tensor, optimizer: Any) -> contextlib.nullcontext[torch.Tensor]:
        return contextlib.nullcontext(loss)

    def wrap_optimizer(self, optimizer: Any, num_loss: int = 1) -> Any:
        optimizer.scale_loss = contextlib.nullcontext
        return optimizer

    def _disable_casts(self) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def _clear_cache(self) -> None:
        pass

    _deactivate = _clear_cache


def init(
    enabled: bool = True,
    loss_scale: float | str = "dynamic",
    enable_caching: bool = True,
    verbose: bool = False,
    allow_banned: bool = False,
) -> NoOpHandle:
    """Only `enabled=False` can be honoured. Enabled, it patched torch, and was never told of a model."""
    if enabled:
        raise UsageError(
            "ampfx transforms a model and does not patch torch, but amp.init(enabled=True) names none. Call "
            'model, optimizer = amp.initialize(model, optimizer, opt_level="O1") instead.'
        )
    return NoOpHandle()
