"""A model with one batch and its loss."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ampfx._errors import ArgumentError, brief
from ampfx.model._outputs import reachable_tensors


@dataclasses.dataclass
class Sample:
    """A user's model, with how to call it on one batch and how to get a loss from the result."""

    model: torch.nn.Module
    call: Callable[[torch.nn.Module], Any]
    loss: Callable[[Any], torch.Tensor] | None = None
    inputs: object = None

    def training_loss(self, model: torch.nn.Module) -> torch.Tensor:
        """For a model without a loss, the mean square of its first output."""
        output = self.call(model)
        loss = own_loss(output) if self.loss is None else self.loss(output)
        if loss is None:
            first = next((tensor for tensor in reachable_tensors(output) if tensor.requires_grad), None)
            if first is None:
                raise ArgumentError(
                    f"Training needs an output with a gradient, but got {brief(output)}. Return a loss."
                )
            return first.float().square().mean()
        if not (isinstance(loss, torch.Tensor) and loss.numel() == 1 and loss.requires_grad):
            raise ArgumentError(
                f"loss must give a tensor of one element with a gradient, but gave {brief(loss)}. Take its mean."
            )
        return loss


def own_loss(output: Any) -> torch.Tensor | None:
    found = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    return found if isinstance(found, torch.Tensor) and found.numel() == 1 and found.requires_grad else None
