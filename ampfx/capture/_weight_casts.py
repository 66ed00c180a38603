"""Shares the cast of an fp32 weight between its uses in one call, as in a decoder's loop.

Each use still has an autograd node of its own, so that the weight's gradient is summed in fp32. A cast is kept only
from the second use on. Most weights have one use, and holding their casts would add to the peak of an evaluation.
A method that calls the model in a loop without gradients, as `generate` does, keeps them from the first.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from ampfx._dtypes import FP32
from ampfx._torch.modes import count_dispatch_modes, transforms_ops
from ampfx._torch.tensors import is_plain, version_of
from ampfx.kernels.runtime._pages import converted
from ampfx.rules._marks import Feed, StorageTable, evident_feed


class _Reused(torch.autograd.Function):
    """A cast whose result is at hand."""

    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor, half: torch.Tensor) -> torch.Tensor:
        return half.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return grad.to(FP32), None


class WeightCasts:
    """The casts of one call. Many writes leave a tensor's version alone, so its owner must tell it of them."""

    def __init__(self) -> None:
        self.table: StorageTable[dict[tuple[Any, ...], torch.Tensor]] = StorageTable()
        self.expects_repeats = False
        self._at_hand: dict[tuple[int, torch.dtype], tuple[torch.Tensor, tuple[Any, ...], torch.Tensor]] = {}

    def share_all(self, inputs: list[Any], casts: list[tuple[int, torch.dtype]]) -> None:
        """Put shared casts in these places of a graph's inputs. Decoding asks for each weight at each token."""
        is_quick = not (torch.is_grad_enabled() or count_dispatch_modes() or transforms_ops())
        for place, dtype in casts:
            weight = inputs[place]
            if not is_quick:
                inputs[place] = self.shared_cast(weight, dtype)
            elif (found := self._at_hand.get((id(weight), dtype))) and found[1] == _state_of(weight):
                inputs[place] = found[2]
            else:
                half = inputs[place] = self.shared_cast(weight, dtype)
                if half is not weight:
                    self._at_hand[id(weight), dtype] = weight, _state_of(weight), half

    def cast(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return self.shared_cast(tensor, dtype).to(dtype)

    def shared_cast(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """The cast that this call shares, or else the tensor as it is."""
        if tensor.dtype is not FP32 or evident_feed(tensor) is not Feed.WEIGHTS or not is_plain(tensor):
            return tensor
        casts = self.table.get(tensor)
        if casts is None:
            self.table.set(tensor, casts := {})
            if not self.expects_repeats or torch.is_grad_enabled():
                return tensor
        if count_dispatch_modes() or transforms_ops():  # A selective checkpoint must see the same ops both times.
            return tensor
        view = tensor.storage_offset(), tensor.shape, tensor.stride()
        key = view, dtype, version_of(tensor), torch.is_inference_mode_enabled()
        half = casts.get(key)
        if half is None:
            half = casts[key] = converted(tensor.detach(), dtype)
        return _Reused.apply(tensor, half) if tensor.requires_grad and torch.is_grad_enabled() else half  # type: ignore[no-any-return]

    def note_writes(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors if self.table.entries else ():
            if casts := self.table.get(tensor):
                casts.clear()
                self._at_hand.clear()

    def forget(self) -> None:
        self.table.entries.clear()
        self._at_hand.clear()


def _state_of(weight: torch.Tensor) -> tuple[Any, ...]:
    return version_of(weight), weight.data_ptr()
