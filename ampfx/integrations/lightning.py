"""A precision plugin: `Trainer(plugins=[AmpfxPrecision("O2")])`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from ampfx._errors import warn
from ampfx.integrations._setup import TrainerSetup

try:
    from lightning.pytorch.plugins.precision import Precision
except ImportError:
    from pytorch_lightning.plugins.precision import Precision

__all__ = ["AmpfxPrecision"]


class AmpfxPrecision(Precision):  # type: ignore[misc]
    """A precision plugin for Lightning.

    It transforms the LightningModule's submodules. Its own `training_step`, with its logging and loss, runs in fp32.

    The options are those of `ampfx.transform`. The scaler is `.scaler`, and its state is part of each checkpoint.
    """

    def __init__(self, level: str | int = "O1", **options: Any) -> None:
        super().__init__()
        self._setup = TrainerSetup(level, options)
        self.scaler = self._setup.scaler
        self._holder: torch.nn.Module | None = None

    def convert_module(self, module: torch.nn.Module) -> torch.nn.Module:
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
        self.scaler.attach(*optimizers)
        return super().connect(model, optimizers, lr_schedulers)

    def pre_backward(self, tensor: torch.Tensor, module: Any) -> Any:
        return self.scaler.scale(super().pre_backward(tensor, module))

    def optimizer_step(self, optimizer: Any, model: Any, closure: Callable[[], Any], **kwargs: Any) -> Any:
        evaluate = functools.partial(self._wrap_closure, model, optimizer, closure)
        if isinstance(optimizer, torch.optim.LBFGS):
            return self.scaler.step(optimizer, evaluate)
        loss = evaluate()
        self.scaler.step(optimizer)
        return loss

    def state_dict(self) -> dict[str, Any]:
        return self.scaler.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.scaler.load_state_dict(state_dict)
