"""ampfx under Accelerate: `accelerator = AmpfxAccelerator("O2")`."""

from __future__ import annotations

from typing import Any

import accelerate
import torch

from ampfx.integrations._setup import TrainerSetup, refuse_other_engines, refuse_own_precision

__all__ = ["AmpfxAccelerator"]


class AmpfxAccelerator(accelerate.Accelerator):  # type: ignore[misc]
    """An `Accelerator` whose mixed precision is ampfx's.

    `prepare` transforms each model. `ampfx_options` are those of `ampfx.transform`; the rest are Accelerator's.
    """

    def __init__(self, level: str | int = "O1", *, ampfx_options: dict[str, Any] | None = None, **kwargs: Any) -> None:
        self._ampfx = TrainerSetup(level, ampfx_options or {})
        super().__init__(**kwargs)
        refuse_own_precision(self.mixed_precision, 'mixed_precision="no"')
        refuse_other_engines(self, self._ampfx)
        self.scaler = self._ampfx.scaler

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        refuse_other_engines(self, self._ampfx)
        for each in args:  # With FSDP2 a model does not reach `prepare_model`.
            if isinstance(each, torch.nn.Module):
                self._ampfx.transform(each)
        return super().prepare(*args, **kwargs)

    def prepare_model(self, model: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        self._ampfx.transform(model)
        return super().prepare_model(model, *args, **kwargs)

    def prepare_optimizer(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        self._ampfx.scaler.attach(optimizer)
        return super().prepare_optimizer(optimizer, *args, **kwargs)
