"""Chooses a device's kernels, and falls back from any that fails at its first use."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import torch

from ampfx._errors import Notices, brief, is_out_of_memory
from ampfx._torch.modes import no_dispatch_modes
from ampfx._torch.tensors import FakeTensor
from ampfx.kernels.step import _foreach, _reference, _samples
from ampfx.kernels.step._batches import Gradients, Kernels, ScaleRule, Settings, Weights

_FAST = {
    "cpu": ("Numba", "ampfx.kernels.step._numba", 'Install the extra "cpu" of ampfx for a fused step.'),
    "cuda": ("Triton", "ampfx.kernels.step._triton", "Install Triton for a fused step."),
}
_NOTICEABLE_WEIGHTS = 1_000_000  # Below this the reference takes a few milliseconds.


class DeviceKernels:
    """The kernels in use on one device: the first of `candidates` that passes its check, or else the reference."""

    def __init__(self, candidates: dict[str, Kernels], missing: str = "") -> None:
        self.name = next(iter(candidates), "reference")
        self.missing = missing
        """Why there are no kernels of ampfx's own, and the fix."""
        self.notices = Notices()
        self.replaced: dict[str, str] = {}
        """For each operation whose kernel failed, the name of those that run it instead."""
        self._candidates = candidates
        self._chosen: dict[tuple[Any, ...], Kernels] = {}

    def _choose(self, operation: str, variant: tuple[Any, ...], tensor: torch.Tensor, plain: bool = True) -> Kernels:
        if not self._candidates or not plain or isinstance(tensor, FakeTensor):
            return _reference
        key = (operation, *variant)
        if key not in self._chosen:
            name, failure = self._first_to_pass(operation, variant, tensor.device)
            self._chosen[key] = self._candidates.get(name, _reference)
            if failure is not None:
                self.replaced[operation] = name
                self.notices.once(
                    operation,
                    f"the {self.name} kernel for {operation} failed its first-use check on {tensor.device} "
                    f"({brief(failure)}). The slower {name} kernel runs in its place.",
                )
        return self._chosen[key]

    def _first_to_pass(
        self, operation: str, variant: tuple[Any, ...], device: torch.device
    ) -> tuple[str, Exception | None]:
        failure = None
        for name, kernels in self._candidates.items():
            try:
                with no_dispatch_modes(), torch.no_grad():
                    _samples.check(kernels, operation, variant, device)
            except Exception as error:  # Compilers raise many kinds.
                if is_out_of_memory(error):  # That is no fault of the kernel's, so the next step checks again.
                    raise
                failure = failure or error
            else:
                return name, failure
        return "reference", failure

    def seed(self, gradient: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        plain = type(gradient) is torch.Tensor and gradient.dtype is torch.float32 and not gradient.requires_grad
        return self._choose("seed", (), gradient, plain).seed(gradient, scale)

    def unscale(self, batch: Gradients, factor: torch.Tensor) -> torch.Tensor:
        return self._choose("unscale", batch.variant, batch.sources[0], batch.plain).unscale(batch, factor)

    def update(self, batch: Weights, settings: list[Settings], total: torch.Tensor) -> None:
        if self.missing and sum(map(torch.Tensor.numel, batch.weights)) >= _NOTICEABLE_WEIGHTS:
            self.notices.once("missing", f"the step runs on slow {self.name} kernels: {self.missing}")
        self._choose("update", batch.variant, batch.weights[0]).update(batch, settings, total)

    def update_scale(self, scale: torch.Tensor, total: torch.Tensor, rule: ScaleRule) -> torch.Tensor:
        plain = not isinstance(total, FakeTensor)
        return self._choose("update_scale", (), scale, plain).update_scale(scale, total, rule)


@functools.cache
def kernels_for(device: torch.device) -> DeviceKernels:
    # On a CPU a launch costs nothing, and a foreach op is only a loop.
    portable: dict[str, Kernels] = {} if device.type in ("cpu", "meta") else {"foreach": _foreach}
    if device.type not in _FAST:
        return DeviceKernels(portable, f"ampfx has no fused kernels for {device.type}.")
    name, module, fix = _FAST[device.type]
    try:
        fast: Any = importlib.import_module(module)
    except Exception as error:  # A broken install raises more than ImportError.
        return DeviceKernels(portable, f"{name} could not be imported ({error}). {fix}")
    return DeviceKernels({name: fast, **portable})
