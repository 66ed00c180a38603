"""ampfx under Accelerate: `accelerator = AmpfxAccelerator("O2")`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import accelerate
import torch
from accelerate.utils import SCALER_NAME

from ampfx.integrations._accelerated import with_fused_step
from ampfx.integrations._setup import TrainerSetup, refuse_other_engines, take_options
from ampfx.model._model_state import adopt_copies
from ampfx.optim._clipping import clip_by_norm

__all__ = ["AmpfxAccelerator"]


class AmpfxAccelerator(accelerate.Accelerator):  # type: ignore[misc]
    """An `Accelerator` whose mixed precision is ampfx's.

    `prepare` transforms each model. It takes Accelerator's keywords, and those of `ampfx.transform`, which may also
    come as a dict in `ampfx_options`.
    """

    def __init__(self, level: str | int = "O1", *, ampfx_options: dict[str, Any] | None = None, **kwargs: Any) -> None:
        self._ampfx = TrainerSetup(level, take_options(kwargs, ampfx_options))
        super().__init__(**kwargs)
        self._ampfx.take_over(self, 'mixed_precision="no"')

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        # Accelerate would insist on a scaler's file.
        with self.register_load_state_pre_hook(lambda _, folder: self._ampfx.load_scaler(folder, SCALER_NAME)):
            self.scaler: Any = None
            try:
                super().load_state(*args, **kwargs)
            finally:
                self.scaler = self._ampfx.scaler

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        refuse_other_engines(self, self._ampfx)
        for each in args:  # With FSDP2 a model does not reach `prepare_model`.
            if isinstance(each, torch.nn.Module):
                self._ampfx.transform(each)
        return super().prepare(*args, **kwargs)

    def prepare_model(self, model: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        self._ampfx.transform(model)
        prepared = super().prepare_model(model, *args, **kwargs)
        adopt_copies(prepared)  # Its `generate` may come before any forward.
        return prepared

    def prepare_optimizer(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        self._ampfx.scaler.attach(optimizer)
        return with_fused_step(super().prepare_optimizer(optimizer, *args, **kwargs))

    def prepare_scheduler(self, scheduler: Any) -> Any:
        return with_fused_step(super().prepare_scheduler(scheduler))

    def clip_grad_norm_(self, parameters: Iterable[torch.Tensor], max_norm: float, norm_type: float = 2) -> Any:
        """With the step's kernels, and at once: the loop may read or change the gradients before it steps."""
        params = list(parameters)
        norm = clip_by_norm(params, float(max_norm)) if norm_type == 2 else None
        return super().clip_grad_norm_(params, max_norm, norm_type) if norm is None else norm
