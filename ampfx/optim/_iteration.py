"""One iteration of a loop that is written for GradScaler: from its first `scale` to its `update`.

GradScaler takes every gradient that an optimizer has then to be scaled, by whatever road it came. And it changes the
scale only at `update`. A loop may also leave that call out, so the start of its next iteration has to be told.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ampfx._torch.tensors import version_of, versions_of
from ampfx.optim._grad_scales import GRAD_SCALES
from ampfx.optim._loss_scale import ScaleValue
from ampfx.optim._optimizer_state import params_of
from ampfx.optim._unscale_batches import separate_gradients


class Iteration:
    """What has happened since the scale last had its chance to change."""

    def __init__(self) -> None:
        self.has_backward = False
        """`Scaler.backward` was called, after which gradients are true."""
        self.has_scale = False
        self.may_have_scaled_gradients = False
        """A backward has passed through a scaled output, or one of them can only be the seed of a backward."""
        self.stepped: weakref.WeakSet[Any] = weakref.WeakSet()
        self.only_unscaled: weakref.WeakKeyDictionary[Any, list[torch.Tensor]] = weakref.WeakKeyDictionary()
        """For each optimizer that has had `unscale_` and no step: sums of squares, which show an overflow."""
        self._scale: ScaleValue | None = None
        self._earlier: dict[int, tuple[weakref.ref[torch.Tensor], int]] = {}
        self._met: set[int] = set()
        self._true: set[int] = set()

    @property
    def is_like_grad_scaler(self) -> bool:
        """Whether its losses went through `scale`, and none through `Scaler.backward`."""
        return self.has_scale and not self.has_backward

    def expect_scaled(self, scale: ScaleValue, known: list[torch.Tensor]) -> None:
        """From now on, gradients that appear or change carry this scale."""
        if not self.may_have_scaled_gradients:  # Then those of weights that are new to it are older than it.
            self.note_true([each for each in known if id(each) not in self._met])
            self._met.update(map(id, known))
        self.claim(known)
        if scale is self._scale or self.has_backward:
            return
        self._scale = scale
        self.note_true(known)

    def note_true(self, params: Iterable[torch.Tensor]) -> None:
        """Unless they are marked, their gradients are true for as long as they stay as they are now."""
        grads = {id(param): grad for param in params if (grad := param.grad) is not None}
        states = zip(map(weakref.ref, grads.values()), versions_of(grads.values()), strict=True)
        self._earlier |= zip(grads, states, strict=True)

    @property
    def is_claiming(self) -> bool:
        return self._scale is not None

    def claim(self, params: Iterable[torch.Tensor], *, are_now_unscaled: bool = False) -> None:
        """Mark as scaled the gradients that no backward through `scale` was seen to reach."""
        if self._scale is None:
            return
        params = [each for each in params if id(each) not in self._true]
        scales = zip(params, GRAD_SCALES.scales_of(params), strict=True)
        unseen = [each for each, scale in scales if scale is None and each.grad is not None and self._is_new(each)]
        separate_gradients(unseen)
        GRAD_SCALES.mark(unseen, self._scale)
        if are_now_unscaled:
            self._true.update(map(id, params))

    def _is_new(self, param: torch.Tensor) -> bool:
        grad, earlier = param.grad, self._earlier.get(id(param))
        return grad is not None and (earlier is None or earlier[0]() is not grad or earlier[1] != version_of(grad))

    def stop_claiming(self, known: Iterable[torch.Tensor]) -> None:
        self.claim(known)
        self._scale = None

    def has_stepped_all(self, weights: Sequence[torch.Tensor]) -> bool:
        """Then a new loss on these weights begins the next iteration."""
        stepped = {id(param) for optimizer in self.stepped for param in params_of(optimizer)}
        return bool(weights) and stepped.issuperset(map(id, weights))
