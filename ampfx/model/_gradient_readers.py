"""Warns when code reads the gradients of an fp16 model that are not the true ones: scaled, or underflowed."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch

from ampfx._errors import Notices, is_users_hook
from ampfx._torch.autograd import hooks_of
from ampfx._torch.modules import backward_hooks, global_backward_hooks, parameters_in
from ampfx._torch.tensors import is_plain
from ampfx.capture._call import Call
from ampfx.kernels.runtime._cuda_graphs import is_capturing
from ampfx.optim._backward import scaled_backward_is_running
from ampfx.optim._scaler import Scaler

_LARGE_SEED = 2.0**-4  # Such as the ones of a gradient penalty, which leave fp16 twenty binades below them.


class GradientReaders:
    """A lookout on one fp16 model, for a backward without the scale and for hooks in a backward with it."""

    def __init__(self, notices: Notices, scaler: Scaler) -> None:
        self._notices, self._scaler = notices, weakref.ref(scaler)
        self._weight_hooks: list[Any] | None = None
        self._activations: list[weakref.ref[torch.Tensor]] = []
        """The tensors of recent calls on which other code may still put a hook."""
        self._has_tensor_hook = False
        self._seeds = 0

    def watch_weights(self, modules: Iterable[torch.nn.Module]) -> None:
        """Once: three weights tell of a plain `loss.backward()`."""
        if self._weight_hooks is None:
            self._weight_hooks = []  # Or each of DataParallel's threads would add its own.
            trained = [p for module in modules for p in module.parameters(recurse=False) if p.requires_grad]
            watched = {id(p): p for p in trained[:1] + trained[len(trained) // 2 :][:1] + trained[-1:]}
            self._weight_hooks = [p.register_post_accumulate_grad_hook(self._at_weight) for p in watched.values()]

    def watch_outputs(self, outputs: list[torch.Tensor], call: Call) -> None:
        """After each call. `autograd.grad` writes no `.grad`, so only an output sees it pass."""
        self._has_tensor_hook |= any(map(is_users_hook, call.tensor_hooks))
        outputs = [output for output in outputs if output.grad_fn is not None]
        references = *self._activations, *(call.results or ()), *map(weakref.ref, outputs)
        self._activations = [each for each in references if getattr(each(), "grad_fn", None) is not None]
        if "unscaled" not in self._notices.messages:
            for output in outputs:
                output.register_hook(self._at_output)

    def remove_hooks(self) -> None:
        for hook in self._weight_hooks or ():
            hook.remove()

    @torch.compiler.disable  # Compiled autograd traces the hook that calls this, and mistakes its weak references.
    def warn_of_hooks(self, modules: list[torch.nn.Module], leaves: Iterable[torch.Tensor]) -> None:
        """A scaled backward is about to run, and to reach these leaves."""
        if "scaled" in self._notices.messages:
            return
        kept = [each for reference in self._activations if (each := reference()) is not None]
        hooks = *backward_hooks(modules), *global_backward_hooks(), *hooks_of(*kept, *leaves, *parameters_in(modules))
        if self._has_tensor_hook or any(map(is_users_hook, hooks)) or any(each.retains_grad for each in kept):
            self._notices.once(
                "scaled",
                "a backward hook, or retain_grad(), in an fp16 model sees gradients that are multiplied by the loss "
                "scale. Divide them by scaler.get_scale(), or use bf16.",
            )

    def _lacks_the_scale(self) -> bool:
        scaler = self._scaler()
        return not scaled_backward_is_running() and scaler is not None and scaler._is_scaling()

    def _at_weight(self, param: torch.Tensor) -> None:
        if self._lacks_the_scale():
            self._warn_of_underflow()

    def _at_output(self, grad: torch.Tensor | None) -> None:
        if grad is None or "unscaled" in self._notices.messages or not self._lacks_the_scale() or is_capturing():
            return
        # Reading it waits for the device, so a penalty at every step is read ever more rarely.
        self._seeds += 1
        if self._seeds.bit_count() <= 2 and is_plain(grad) and grad.numel() and grad.abs().max() < _LARGE_SEED:
            self._warn_of_underflow()

    def _warn_of_underflow(self) -> None:
        self._notices.once(
            "unscaled",
            "a backward through an fp16 model ran without the scaler, so small gradients underflow to zero. Call "
            "scaler.backward(loss) and scaler.step(optimizer), give autograd.grad scaler.scale(loss), or use bf16.",
        )
