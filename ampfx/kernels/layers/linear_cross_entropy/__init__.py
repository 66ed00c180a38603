"""A linear layer and the cross-entropy of its logits as one layer, which never holds all the logits."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F

from ampfx._dtypes import FP16
from ampfx._torch.autograd import in_forward_mode
from ampfx._torch.dynamo import never_captured
from ampfx._torch.tensors import is_plain
from ampfx.kernels.layers.linear import Layer, Precision, linear
from ampfx.kernels.layers.linear_cross_entropy._chunks import Head as Head
from ampfx.kernels.layers.linear_cross_entropy._chunks import losses_and_gradients
from ampfx.kernels.runtime._autograd import OptionalTensor, gradients_by_definition, is_for_kernels


def logits_of(hidden: torch.Tensor, weight: torch.Tensor, bias: OptionalTensor, head: Head) -> torch.Tensor:
    """All the logits. The weight is rounded to the dtype of `hidden`."""
    inside = None if bias is None or head.adds_bias_in_fp32 else bias.to(hidden.dtype)
    layer = Layer(weight.to(hidden.dtype), inside, multiple=head.multiple, may_be_strided=True)
    logits = linear(hidden, layer, Precision(head.is_emulated))
    if head.is_plain:
        return logits
    logits = (logits.float() if bias is None or inside is not None else logits.float() + bias) * head.scale
    return logits.tanh() * head.cap if head.cap else logits


def _definition(*args: Any) -> torch.Tensor:
    hidden, weight, bias, labels, class_weights, ignored, reduction, smoothing, head = args
    options = {"ignore_index": ignored, "reduction": reduction, "label_smoothing": smoothing}
    return F.cross_entropy(logits_of(hidden, weight, bias, head).float(), labels, class_weights, **options)


def _run(args: Any, grad: OptionalTensor, needs: Any) -> tuple[torch.Tensor, list[OptionalTensor]]:
    *tensors, ignored, reduction, smoothing, head = args
    losses, *found = losses_and_gradients(*tensors, grad, needs, ignored, reduction == "mean", smoothing, *head)
    return losses, [found.pop(0) if need else None for need in needs]


class _LinearCrossEntropy(torch.autograd.Function):
    """The layer's node. Where it can, its forward makes the gradients, and its backward only scales them."""

    @staticmethod
    def forward(ctx: Any, has_backward: bool, *args: Any) -> torch.Tensor:
        hidden, reduction = args[0], args[6]
        # Otherwise backward computes the logits again: fp16's gradients would underflow without the loss scale.
        is_early = has_backward and reduction != "none" and hidden.dtype is not FP16
        losses, grads = _run(args, None, [is_early and need for need in ctx.needs_input_grad[1:4]])
        ctx.grads, ctx.options = grads if is_early else None, args[5:]
        ctx.save_for_backward(*args[:5])
        return losses if reduction == "none" else losses.sum()

    @staticmethod
    @never_captured
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[OptionalTensor, ...]:
        args, needs = (*ctx.saved_tensors, *ctx.options), ctx.needs_input_grad[1:]
        grads, ctx.grads = ctx.grads, None  # A second backward computes them again.
        if not is_for_kernels([grad]):
            return None, *gradients_by_definition(_definition, args, needs, grad)
        grads = _run(args, grad, needs[:3])[1] if grads is None else list(map(functools.partial(_times, grad), grads))
        return None, *grads, *[None] * (len(args) - 3)


def _times(factor: torch.Tensor, grad: OptionalTensor) -> OptionalTensor:
    """On a GPU, a factor without dimensions would be rounded to half first."""
    if grad is None or (factor.is_cpu and is_plain(factor) and factor.numel() == 1 and factor == 1):
        return grad
    return grad.mul_(factor if factor.is_cpu else factor.view(1))


def linear_cross_entropy(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: OptionalTensor,
    target: torch.Tensor,
    class_weights: OptionalTensor,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
    *fields: Any,
) -> torch.Tensor:
    """`F.cross_entropy` of `logits_of(..., Head(*fields))`. The dimensions before the features are the target's."""
    rows, head = hidden.reshape(-1, hidden.shape[-1]), Head(*fields)
    args = rows, weight, bias, target.reshape(-1), class_weights, ignore_index, reduction, float(label_smoothing), head
    loss = _definition(*args) if in_forward_mode() else _LinearCrossEntropy.apply(torch.is_grad_enabled(), *args)
    return loss.view(target.shape) if reduction == "none" else loss
