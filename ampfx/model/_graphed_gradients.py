"""Keeps `.grad` out of the memory of a CUDA graph that `make_graphed_callables` has made of a model's backward.

Autograd would adopt the graph's own buffer as a weight's first gradient, which the next replay overwrites. So gradients
would not accumulate. https://github.com/pytorch/pytorch/issues/181723
"""

from __future__ import annotations

import functools
import weakref

import torch

from ampfx._torch.autograd import backward_returns_gradients, hooks_of
from ampfx.kernels.runtime._cuda_graphs import is_capturing


def watch_captured_call(module: torch.nn.Module, outputs: list[torch.Tensor]) -> None:
    """After a forward in a capture. A whole step's graph fills `.grad` itself, and needs nothing."""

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
