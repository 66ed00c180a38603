"""The autograd formula of a fused op, which its eager form and its `torch.library` form share."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from ampfx._errors import UsageError
from ampfx._torch.tensors import is_fake, is_plain

OptionalTensor = torch.Tensor | None


def save(ctx: Any, args: Sequence[Any], unread: Collection[int], kept: Sequence[OptionalTensor]) -> None:
    """Keep a call's arguments, and `kept`, for `gradients`."""
    tensors = [arg if isinstance(arg, torch.Tensor) else None for arg in args]
    ctx.others = [None if isinstance(arg, torch.Tensor) else arg for arg in args]
    for at in unread:  # One number stands for each, which gives backward its shape and dtype.
        tensors[at], ctx.others[at] = None, args[at].new_empty(()).expand(args[at].shape)
    ctx.unread = unread
    ctx.forms = [None if each is None else (each.shape, each.dtype, each.device) for each in (*kept, *tensors)]
    ctx.save_for_backward(*kept, *tensors)


def _as_it_was_saved(tensor: OptionalTensor, form: Any) -> OptionalTensor:
    """A saved-tensor hook may give back any tensor, and a kernel would read it by address as if it were the old one."""
    if tensor is None or is_fake(tensor):
        return tensor
    shape, dtype, device = form
    if tensor.shape != shape or not is_plain(tensor) or (tensor.numel() and not tensor.data_ptr()):
        raise UsageError(
            f"Backward needs the dense tensor of shape {tuple(shape)} that was saved, but got a "
            f"{type(tensor).__name__} of shape {tuple(tensor.shape)}, or one without memory. See that the unpack hook "
            "restores it."
        )
    return tensor.to(device, dtype)


def gradients(
    ctx: Any,
    grad: torch.Tensor,
    needs: Sequence[bool],
    definition: Callable[..., torch.Tensor],
    kernel: Callable[..., Sequence[OptionalTensor]],
) -> list[OptionalTensor]:
    """A gradient for each argument: from the backward kernel, or from the definition where that cannot give it."""
    saved = list(map(_as_it_was_saved, ctx.saved_tensors, ctx.forms))
    kept, tensors = saved[: -len(needs)], saved[-len(needs) :]
    args = [other if tensor is None else tensor for tensor, other in zip(tensors, ctx.others, strict=True)]
    # A kernel's result cannot be differentiated again, and it cannot read a gradient that vmap has batched.
    if torch.is_grad_enabled() or not (is_plain(grad) or is_fake(grad)):
        for at in ctx.unread:
            args[at] = torch.zeros_like(args[at], requires_grad=needs[at])
        return gradients_by_definition(definition, args, needs, grad)
    grads = kernel(grad, kept, needs, *args)
    return [*grads, *[None] * (len(args) - len(grads))]


def gradients_by_definition(
    definition: Callable[..., torch.Tensor], args: Sequence[Any], needs: Sequence[bool], grad: torch.Tensor
) -> list[OptionalTensor]:
    """The gradients from torch ops, which can be differentiated again."""
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases, so that an argument that is also another, or was computed from one, is not counted twice.
        args = [arg.view_as(arg) if need else arg for arg, need in zip(args, needs, strict=True)]
        inputs = [arg for arg, need in zip(args, needs, strict=True) if need]
        found = iter(torch.autograd.grad(definition(*args), inputs, grad, create_graph=differentiable))
    return [next(found) if need else None for need in needs]
