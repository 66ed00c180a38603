"""Runs a stretch of a graph as a checkpoint whose recomputation finds all as the forward did."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule
from torch.utils.checkpoint import checkpoint

from ampfx._torch.dynamo import under_another_tracer
from ampfx._torch.modes import unseen_by_dispatch_modes
from ampfx._torch.ops import attention_kernels_as, checkpoint_op, enabled_attention_kernels
from ampfx.kernels.layers.attention._masks import is_from_graph


def recomputed(body: GraphModule, *args: Any, states: tuple[int, ...], has_attention: bool) -> Any:
    """`states` are the inputs that it writes to, such as running statistics. Its recomputation gets copies of them."""
    if under_another_tracer():
        return checkpoint_op(body, *args)
    real = {at: args[at] for at in states}
    with unseen_by_dispatch_modes():
        before = {at: state.clone() for at, state in real.items()}
    # What an op saves depends on both, and a critic's weights are frozen for the time of a forward alone.
    trained = [isinstance(value, torch.Tensor) and value.requires_grad for value in args]
    kernels = enabled_attention_kernels() if has_attention else None

    def run(*inputs: Any) -> Any:
        own = dict(real) or {at: state.clone() for at, state in before.items()}
        real.clear()
        with attention_kernels_as(kernels):
            return body.forward(*[own.get(at, _with_flag(value, trained[at])) for at, value in enumerate(inputs)])

    return checkpoint(run, *[None if at in real else value for at, value in enumerate(args)], use_reentrant=False)


def _with_flag(value: Any, requires_grad: bool) -> Any:
    has_changed = isinstance(value, torch.Tensor) and value.requires_grad != requires_grad
    return value.detach().requires_grad_(requires_grad) if has_changed else value


def snapshot(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides, on which the choice of kernels and a compiled graph rely."""
    if tensor.dtype is torch.bool and is_from_graph(tensor):  # Nothing writes to it, and attention knows it.
        return tensor
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.clone()
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    if span == tensor.numel() and 0 not in tensor.stride():
        return tensor.clone()
    return tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())
