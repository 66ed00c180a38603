"""Keeps `.grad` out of the memory of a CUDA graph that has been made of a model's backward.

Autograd would adopt the graph's own buffer as a weight's first gradient, which the next replay overwrites. So gradients
would not accumulate:
https://github.com/pytorch/pytorch/issues/181723 and https://github.com/pytorch/pytorch/issues/169545
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from ampfx._torch.autograd import backward_returns_gradients, hooks_of
from ampfx._torch.tensors import base_of
from ampfx.kernels.runtime._cuda_graphs import is_capturing


class ReplayedWeights:
    """For mode="reduce-overhead": the weights that CUDA graphs have read, each with its gradient that is safe.

    A gradient is moved only if it is still there at the next forward, so a step without accumulation copies nothing.
    """

    def __init__(self) -> None:
        self._weights: dict[int, tuple[weakref.ref[torch.Tensor], weakref.ref[torch.Tensor] | None]] = {}
        self._is_saved = False

    def start_call(self) -> None:
        self._is_saved = False

    def before_replay(self, inputs: Sequence[Any]) -> None:
        """The first replay of a call ends the life of all that the last call's graphs have made."""
        if not self._is_saved:
            self._is_saved = True
            self._move_gradients()
        for each in inputs:
            if type(each) is torch.nn.Parameter and id(each) not in self._weights:
                self._note(each)

    def _note(self, weight: torch.Tensor) -> None:
        self._weights[id(weight)] = weakref.ref(weight), None if weight.grad is None else weakref.ref(weight.grad)

    def _move_gradients(self) -> None:
        for key, (ref, safe) in list(self._weights.items()):
            if (weight := ref()) is None:
                del self._weights[key]
            elif (grad := weight.grad) is not None and (safe is None or safe() is not grad):
                if base_of(grad) is grad:  # A view, as of DDP's bucket, is in no graph's memory.
                    with torch.inference_mode(False):
                        grad.data = grad.detach().clone()
                self._note(weight)


def watch_captured_call(module: torch.nn.Module, outputs: list[torch.Tensor]) -> None:
    """For `make_graphed_callables`, after its forward. A whole step's graph fills `.grad` itself, and needs nothing."""

    def at_backward(_: torch.Tensor) -> None:
        for param in module.parameters() if is_capturing() and backward_returns_gradients() else ():
            if param.requires_grad and not any(getattr(each, "func", None) is _copied for each in hooks_of(param)):
                hook = functools.partial(_copied, weakref.ref(param))
                param.register_hook(torch.utils.hooks.unserializable_hook(hook))

    for output in outputs:
        if output.grad_fn is not None:
            output.register_hook(at_backward)


def _copied(param: weakref.ref[torch.Tensor], grad: torch.Tensor | None) -> torch.Tensor | None:
    is_first = grad is not None and getattr(param(), "grad", None) is None
    return grad.clone() if is_first and not is_capturing() else None  # type: ignore[union-attr]
