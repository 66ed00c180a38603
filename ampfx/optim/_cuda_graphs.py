"""The step in a CUDA graph: what it refuses, since replays would be wrong, and what it tells `ampfx.cuda_graph`."""

from __future__ import annotations

import contextvars
from typing import Any

import torch

from ampfx._errors import UsageError, warn
from ampfx.kernels.runtime._cuda_graphs import is_capturing
from ampfx.kernels.step._batches import Settings
from ampfx.optim._monitor import Outcome


class Listener:
    """An observer of the scalers in one call of a function under `ampfx.cuda_graph`. This one ignores them."""

    def meet(self, scaler: Any) -> None:
        """A scaler is about to use gradients."""

    def before_step(self, optimizers: list[Any]) -> None:
        """A scaler is about to step these."""

    def note_refusal(self, message: str) -> None:
        """In an ordinary call: a capture would have failed here."""

    def settings_for(self, optimizers: list[Any], max_norm: float, settings: list[Settings]) -> list[Settings]:
        """In a capture: what stands for the settings that a step's optimizers will have at each replay."""
        return settings

    def after_step(self, scaler: Any, outcome: Outcome) -> None:
        """In a capture, in the place of its report."""


LISTENER: contextvars.ContextVar[Listener | None] = contextvars.ContextVar("ampfx listener", default=None)


def refuse_capture(reason: str) -> None:
    message = (
        f"Only a fused step can be captured in a CUDA graph, but {reason}. Use scaler.backward and scaler.step "
        "with torch's Adam, AdamW or SGD, or step outside the graph, after each replay."
    )
    if is_capturing():
        raise UsageError(message)
    if (listener := LISTENER.get()) is not None:
        listener.note_refusal(message)


def check_options_for_capture(optimizer: Any) -> None:
    """As in torch, Adam must be told of the capture, and a number among the options is frozen."""
    if LISTENER.get() is not None:  # It sends each replay its options.
        return
    if not all(group.get("capturable", True) for group in optimizer.param_groups):
        raise UsageError(
            f"An optimizer that is captured in a CUDA graph must have capturable=True, but this "
            f"{type(optimizer).__name__} does not. Pass that when you make it, with a CUDA tensor as lr."
        )
    if not all(torch.is_tensor(group["lr"]) and group["lr"].is_cuda for group in optimizer.param_groups):
        warn(
            "the learning rate is a number on the host, so each replay of this CUDA graph uses its present value, "
            "whatever a scheduler sets. To change it, use ampfx.cuda_graph, or a CUDA tensor as lr."
        )


def refuse_own_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    """A step hook for `ampfx.cuda_graph`, which follows the options of the scaler's steps alone."""
    if LISTENER.get() is not None:
        refuse_capture(f"this is {type(optimizer).__name__}'s own")
