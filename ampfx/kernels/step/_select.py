"""Chooses a device's kernels, and falls back from any that fails at its first use."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import torch

from ampfx._torch.tensors import FakeTensor
from ampfx.kernels.runtime._first_use import REFERENCE, FirstUseCheck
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
        self.name = next(iter(candidates), REFERENCE)
        self.missing = missing
        """Why there are no kernels of ampfx's own, and the fix."""
        self.first_use = FirstUseCheck()
        self._candidates = candidates

    def _choose(self, operation: str, variant: tuple[Any, ...], tensor: torch.Tensor, plain: bool = True) -> Kernels:
        if not plain or isinstance(tensor, FakeTensor):
            return _reference
        key = operation, variant
        name = self.first_use.passed.get(key) or self.first_use.choose(
            key,
            operation,
            tensor.device,
            self._candidates,
            lambda name: _samples.check(self._candidates[name], operation, variant, tensor.device),
        )
        return self._candidates.get(name, _reference)

    def for_gradients(self, batch: Gradients) -> Kernels:
        """The kernels that will unscale this batch. Asking ahead of a step gets their check, and its warning, done."""
        return self._choose("unscale", batch.variant, batch.sources[0], batch.plain)

    def for_weights(self, batch: Weights) -> Kernels:
        """Likewise for the update."""
        if self.missing and sum(map(torch.Tensor.numel, batch.weights)) >= _NOTICEABLE_WEIGHTS:
            self.first_use.notices.once("missing", f"the step runs on slow {self.name} kernels: {self.missing}")
        return self._choose("update", batch.variant, batch.weights[0])

    def is_capturable(self, batch: Weights) -> bool:
        """Whether its update can go into a CUDA graph, and can read a learning rate on the device."""
        return self.for_weights(batch) is self._candidates.get("Triton")

    def for_scale(self, scale: torch.Tensor) -> Kernels:
        """Likewise for the change of the scale."""
        return self._choose("update_scale", (), scale)

    def seed(self, gradient: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        plain = type(gradient) is torch.Tensor and gradient.dtype is torch.float32 and not gradient.requires_grad
        return self._choose("seed", (), gradient, plain).seed(gradient, scale)

    def unscale(self, batch: Gradients, factor: torch.Tensor) -> torch.Tensor:
        if batch.squares is None:
            batch.squares = self.for_gradients(batch).unscale(batch, factor)
        return batch.squares

    def update(self, batch: Weights, settings: list[Settings], total: torch.Tensor) -> None:
        if not batch.is_updated:
            self.for_weights(batch).update(batch, settings, total)
            batch.is_updated = True

    def update_scale(self, scale: torch.Tensor, total: torch.Tensor, rule: ScaleRule) -> torch.Tensor:
        kernels = _reference if isinstance(total, FakeTensor) else self.for_scale(scale)
        return kernels.update_scale(scale, total, rule)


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
