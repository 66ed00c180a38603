"""Attention in plain torch ops, and the second derivative that they lend to a fused kernel."""

from __future__ import annotations

import math
from typing import Any

import torch

from ampfx.kernels.layers.dropout import survivors
from ampfx.kernels.runtime._autograd import OptionalTensor, gradients_by_definition


def definition(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: OptionalTensor,
    scale: float,
    causal: bool,
    p: float,
    seed: OptionalTensor,
    heads_inside: bool,
) -> torch.Tensor:
    """A query that may see no key gives zeros. `heads_inside` lays the result out as (batch, query, head, width)."""
    if k.shape[1] != q.shape[1]:
        k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = q.float() @ k.float().mT * scale
    if causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1), -math.inf)
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype is torch.bool else scores + mask
    blind = (scores == -math.inf).all(-1, keepdim=True)
    chances = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
    if seed is not None:
        chances = chances * survivors(chances.shape, p, seed) * (1 / (1 - p))
    out = (chances @ v.float()).to(q.dtype)
    return out.transpose(1, 2).contiguous().transpose(1, 2) if heads_inside else out


def in_torch_ops(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: OptionalTensor, scale: float, causal: bool
) -> torch.Tensor:
    """`definition` without dropout."""
    return definition(q, k, v, mask, scale, causal, 0.0, None, False)


class SecondDerivative(torch.autograd.Function):
    """An identity on a kernel's result that, under `create_graph`, takes the gradients from `in_torch_ops`.

    It takes that result, and then the arguments of `in_torch_ops`.
    """

    @staticmethod
    def forward(ctx: Any, out: torch.Tensor, *args: Any) -> torch.Tensor:
        ctx.options = args[4:]
        ctx.save_for_backward(*args[:4])
        return out.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[OptionalTensor, ...]:
        needs = ctx.needs_input_grad[1:]
        if not torch.is_grad_enabled():
            return grad, *[None] * len(needs)
        # Autograd runs the kernel's backward even without a gradient, and cuDNN's then returns unwritten memory.
        ctx.next_functions[0][0].register_hook(_dropped_under_create_graph)
        return grad, *gradients_by_definition(in_torch_ops, (*ctx.saved_tensors, *ctx.options), needs, grad)


def _dropped_under_create_graph(grads: tuple[OptionalTensor, ...], _: object) -> tuple[None, ...] | None:
    return (None,) * len(grads) if torch.is_grad_enabled() else None
