"""A precision plugin: `Trainer(plugins=[AmpfxPrecision("O2")])`, or the same for `Fabric`."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import torch

from ampfx._errors import warn
from ampfx.integrations._setup import TrainerSetup

__all__ = ["AmpfxPrecision"]

# Lightning comes as two packages with classes of their own, each of which takes only plugins of its own class.
_NAMES = [name for name in ("lightning", "pytorch_lightning") if importlib.util.find_spec(name)] or ["lightning"]
_PACKAGES = [importlib.import_module("lightning.pytorch" if name == "lightning" else name) for name in _NAMES]


def _package_of(module: object) -> Any:
    """The package whose `LightningModule` this is, or None."""
    return next((package for package in _PACKAGES if isinstance(module, package.LightningModule)), None)


def _max_norm_of(module: Any) -> float | None:
    """The trainer's limit of the norm, if Lightning's own code would clip to it. The step then does that."""
    package = _package_of(module)
    if package is None or not module.automatic_optimization:
        return None
    names, trainer = ("configure_gradient_clipping", "clip_gradients"), module.trainer
    is_own = all(
        getattr(getattr(module, name), "__func__", None) is getattr(package.LightningModule, name) for name in names
    )
    is_norm = is_own and trainer.gradient_clip_algorithm in (None, "norm")
    return trainer.gradient_clip_val if is_norm and (trainer.gradient_clip_val or 0) > 0 else None


class AmpfxPrecision(*(package.plugins.Precision for package in _PACKAGES)):  # type: ignore[misc]
    """A precision plugin for Lightning's Trainer and Fabric.

    Of a LightningModule it transforms the submodules. Its own `training_step`, with its logging and loss, runs in fp32.

    The options are those of `ampfx.transform`. The scaler is `.scaler`, and its state is part of each checkpoint.
    """

    def __init__(self, level: str | int = "O1", **options: Any) -> None:
        super().__init__()
        self._setup = TrainerSetup(level, options)
        self.scaler = self._setup.scaler
        self._holder: torch.nn.Module | None = None
        self._has_trainer = False
        """Fabric calls the same methods, with other arguments."""

    def convert_module(self, module: torch.nn.Module) -> torch.nn.Module:
        if _package_of(module) is None:
            self._setup.transform(module)
            return module
        # Not the module itself: Lightning's hooks are its methods, and would run as if they were the model.
        children = {
            name: child for name, child in module.named_children() if next(child.parameters(), None) is not None
        }
        if not all(map(self._setup.has_transformed, children.values())):
            holder = torch.nn.Module()
            for name, child in children.items():
                holder.add_module(name, child)
            self._setup.transform(holder)
            self._holder = holder
        own = [name for name, param in module.named_parameters(recurse=False) if param.ndim > 1]
        if own and self._setup.level != "O0":
            warn(f"the LightningModule's own weights, such as {own[0]}, stay fp32. Move them into a submodule.")
        return module

    def connect(self, model: torch.nn.Module, optimizers: list[Any], lr_schedulers: list[Any]) -> Any:
        self._has_trainer = True
        self.scaler.attach(*optimizers)
        return super().connect(model, optimizers, lr_schedulers)

    def pre_backward(self, tensor: torch.Tensor, module: Any) -> Any:
        return self.scaler.scale(super().pre_backward(tensor, module)) if self._has_trainer else tensor

    def backward(self, tensor: torch.Tensor, model: Any, *args: Any, **kwargs: Any) -> None:
        if self._has_trainer:
            super().backward(tensor, model, *args, **kwargs)
        else:
            self.scaler.scale(tensor).backward(*args, **kwargs)

    def post_backward(self, tensor: torch.Tensor, module: Any) -> Any:
        return super().post_backward(tensor, module) if self._has_trainer else tensor

    def _clip_gradients(self, model: Any, *args: Any, **kwargs: Any) -> None:
        """One package's would not clip the other's module, and not say so."""
        if _max_norm_of(model) is None:
            (_package_of(model) or _PACKAGES[0]).plugins.Precision._clip_gradients(self, model, *args, **kwargs)

    def optimizer_step(
        self, optimizer: Any, model: Any = None, closure: Callable[[], Any] | None = None, **kwargs: Any
    ) -> Any:
        losses = []

        def evaluate() -> Any:
            losses.append(closure() if model is None else self._wrap_closure(model, optimizer, closure))  # type: ignore[misc]
            return losses[-1]

        self.scaler.step(optimizer, None if closure is None else evaluate, max_grad_norm=_max_norm_of(model), **kwargs)
        return losses[0] if losses else None

    def state_dict(self) -> dict[str, Any]:
        return self.scaler.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.scaler.load_state_dict(state_dict)
