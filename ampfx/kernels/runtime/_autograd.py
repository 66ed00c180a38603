"""The autograd formula of a fused op, which its eager form and its `torch.library` form share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ampfx._errors import UsageError
from ampfx._torch.tensors import is_fake, is_plain

OptionalTensor = torch.Tensor | None


class Unread(NamedTuple):
    """What is kept of an argument on whose numbers no gradient depends."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    def zeros(self, requires_grad: bool) -> torch.Tensor:
        return torch.zeros(self.shape, dtype=self.dtype, device=self.device, requires_grad=requires_grad)


def unread(tensor: OptionalTensor) -> Unread | None:
    return None if tensor is None else Unread(tensor.shape, tensor.dtype, tensor.device)


def save(ctx: Any, args: Sequence[Any], kept: Sequence[OptionalTensor]) -> None:
    """Keep a call's arguments, and `kept`, for `gradients`."""
    tensors = [arg if isinstance(arg, torch.Tensor) else None for arg in args]
    ctx.others = [None if isinstance(arg, torch.Tensor) else arg for arg in args]
    ctx.forms = [None if each is None else (each.shape, each.dtype, each.device) for each in (*kept, *tensors)]
    ctx.save_for_backward(*kept, *tensors)


def _as_it_was_saved(tensor: OptionalTensor, form: Any) -> OptionalTensor:
    """A saved-tensor hook may give back any tensor, and a kernel would read it by address as if it were the old one."""
    if tensor is None:
        return None
    shape, dtype, device = form
    if tensor.shape != shape or not is_plain(tensor) or (tensor.numel() and not tensor.data_ptr()):
        if is_fake(tensor):
            return tensor
        raise UsageError(
            f"Backward needs the dense tensor of shape {tuple(shape)} that was saved, but got a "
            f"{type(tensor).__name__} of shape {tuple(tensor.shape)}, or one without memory. See that the unpack hook "
            "restores it."
        )
    return tensor if tensor.dtype is dtype and tensor.device == device else tensor.to(device, dtype)


def is_for_kernels(grads: Sequence[OptionalTensor]) -> bool:
    """A kernel's result cannot be differentiated again, and it cannot read a gradient that vmap has batched."""
    return not torch.is_grad_enabled() and all(each is None or is_plain(each) or is_fake(each) for each in grads)


def gradients(
    ctx: Any,
    grads: Sequence[OptionalTensor],
    needs: Sequence[bool],
    definition: Callable[..., Any],
    kernel: Callable[..., Sequence[OptionalTensor]],
) -> list[OptionalTensor]:
    """A gradient for each argument: from the backward kernel, or from the definition where that cannot give it."""
    if all(grad is None for grad in grads):
        return [None] * len(needs)
    saved = list(map(_as_it_was_saved, ctx.saved_tensors, ctx.forms))
    kept, tensors = saved[: -len(needs)], saved[-len(needs) :]
    args = [other if tensor is None else tensor for tensor, other in zip(tensors, ctx.others, strict=True)]
    if not is_for_kernels(grads):
        return gradients_by_definition(definition, args, needs, *grads)
    found = kernel(*grads, kept, needs, *args)
    return [*found, *[None] * (len(args) - len(found))]


def gradients_by_definition(
    definition: Callable[..., Any], args: Sequence[Any], needs: Sequence[bool], *grads: OptionalTensor
) -> list[OptionalTensor]:
    """The gradients from torch ops, which can be differentiated again. `grads` has one for each result."""
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        args = [arg.zeros(need) if isinstance(arg, Unread) else arg for arg, need in zip(args, needs, strict=True)]
        # Aliases, so that an argument that is also another, or was computed from one, is not counted twice.
        args = [arg.view_as(arg) if need else arg for arg, need in zip(args, needs, strict=True)]
        inputs, results = [arg for arg, need in zip(args, needs, strict=True) if need], definition(*args)
        pairs = zip([results] if isinstance(results, torch.Tensor) else results, grads, strict=True)
        used = {result: grad for result, grad in pairs if grad is not None and result.requires_grad}
        if not used:
            return [None] * len(needs)
        options = {"create_graph": differentiable, "allow_unused": True}
        found = iter(torch.autograd.grad(list(used), inputs, list(used.values()), **options))
    return [next(found) if need else None for need in needs]
