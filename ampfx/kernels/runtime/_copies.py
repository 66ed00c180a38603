"""Has the hooks of a returned copy see all the gradient of the tensor that the model itself computed with."""

from __future__ import annotations

import weakref

import torch

from ampfx._errors import is_users_hook
from ampfx._torch.autograd import take_over_hooks
from ampfx._torch.modes import transforms_ops


def with_shared_hooks(original: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    if result is not original and original.grad_fn is not None and result.grad_fn is not None and not transforms_ops():
        hooks = _HooksOfCopy(result)
        original.register_hook(hooks.at_original)
        result.grad_fn.register_prehook(hooks.at_copy)
    return result


class _HooksOfCopy:
    """Runs the hooks of a returned copy on the gradient of its original, which the model's own loss also reads."""

    def __init__(self, copied: torch.Tensor) -> None:
        self._hooks, self._copy, self._dtype = take_over_hooks(copied), weakref.ref(copied), copied.dtype
        self._retained: torch.Tensor | None = None
        """The part of the gradient that `retain_grad` has already added to the copy's."""

    def at_copy(self, grads: tuple[torch.Tensor | None, ...]) -> None:
        self._retained = grads[0] if getattr(self._copy(), "retains_grad", False) else None

    def at_original(self, grad: torch.Tensor | None) -> torch.Tensor | None:
        copied, hooks, retained, self._retained = self._copy(), list(self._hooks.values()), self._retained, None
        retains = copied is not None and copied.retains_grad
        if grad is None or not (hooks or retains):
            return None
        # FSDP's hooks and ampfx's are not worth a copy.
        seen = grad.to(self._dtype) if retains or any(map(is_users_hook, hooks)) else grad
        for hook in hooks:
            seen = seen if (changed := hook(seen)) is None else changed
        if copied is not None and retains:
            earlier = copied.grad if copied.grad is None or retained is None else copied.grad - retained
            copied.grad = seen.clone() if earlier is None else earlier + seen
        return seen.to(grad.dtype)
