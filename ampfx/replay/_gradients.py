"""Gives each gradient that outlives a call one place in memory, which all the graphs of a function share."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch

from ampfx._errors import UsageError
from ampfx._torch.ops import copy_all
from ampfx._torch.tensors import is_plain
from ampfx.optim._grad_scales import GRAD_SCALES
from ampfx.optim._half_weights import set_grad
from ampfx.optim._unscale_batches import separate_gradients

Gradients = list[Any]
"""For each weight, a tensor or None."""


class GradientHomes:
    """The first gradient of each weight and dtype that a graph has met. Later ones are copied into it.

    One may lie in the graphs' own memory, which an older graph uses for other things. But that graph runs only while
    the weight has no gradient that it reads, or the home would be older than it.
    """

    def __init__(self, weights: list[torch.Tensor]) -> None:
        self.weights = weights
        self._homes: dict[tuple[int, torch.dtype], torch.Tensor] = {}

    def now(self) -> Gradients:
        return [each.grad for each in self.weights]

    def dtypes(self) -> tuple[torch.dtype | None, ...]:
        return tuple([None if grad is None else grad.dtype for grad in self.now()])

    def assign(self, grads: Gradients) -> None:
        for weight, now, wanted in zip(self.weights, self.now(), grads, strict=True):
            if now is not wanted:
                set_grad(weight, wanted)

    def homes(self, dropped: Collection[int] = ()) -> Gradients:
        """Those of the present gradients, apart from the ones of the weights with these ids."""
        grads = self.now()
        if not all(is_plain(grad) and not grad.requires_grad for grad in grads if grad is not None):
            raise UsageError("a gradient that outlives the call is sparse or has a graph. Set it to None inside")
        separate_gradients(self.weights)
        return [
            None if grad is None or id(weight) in dropped else self._homes.setdefault((id(weight), grad.dtype), grad)
            for weight, grad in zip(self.weights, self.now(), strict=True)
        ]

    def move_to(self, homes: Gradients) -> None:
        """Copy the present gradients there, unless that is where they are."""
        pairs = zip(homes, self.now(), strict=True)
        moved = [(home, grad) for home, grad in pairs if home is not None and grad is not home]
        if moved:
            with torch.no_grad():
                copy_all(*map(list, zip(*moved, strict=True)))

    def overflow(self) -> torch.Tensor | None:
        """One number that is not finite if unscaling has met an overflow in the present gradients."""
        found = GRAD_SCALES.measured(self.weights)
        return torch.cat(found).sum(0, keepdim=True) if found else None

    def note_overflow(self, overflow: torch.Tensor | None) -> None:
        """For the gradients that a replay has left."""
        GRAD_SCALES.forget(self.weights)
        if overflow is not None:
            GRAD_SCALES.note_measured([each for each in self.weights if each.grad is not None], overflow.clone())
