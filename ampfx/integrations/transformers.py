"""ampfx under the transformers Trainer: `AmpfxTrainer(model, args, level="O2")`."""

from __future__ import annotations

import re
from typing import Any

import torch
import transformers

from ampfx.integrations._setup import TrainerSetup, refuse_other_engines, refuse_own_precision

__all__ = ["AmpfxTrainer"]
_BESIDE_THE_POLICY = re.compile("(^|_)(ref|reference|teacher)(_|$)")


class AmpfxTrainer(transformers.Trainer):  # type: ignore[misc]
    """A `Trainer` whose mixed precision is ampfx's.

    `ampfx_options` are those of `ampfx.transform`; the other arguments are Trainer's.

    For another kind of trainer, list this class first: `class Mine(AmpfxTrainer, Seq2SeqTrainer): ...`.
    """

    def __init__(
        self, *args: Any, level: str | int = "O1", ampfx_options: dict[str, Any] | None = None, **kwargs: Any
    ) -> None:
        self._ampfx = TrainerSetup(level, ampfx_options or {})
        super().__init__(*args, **kwargs)
        self._transform_models()

    def _transform_models(self) -> None:
        """A reference or a teacher gets the policy's precision, or the two would differ before any training."""
        for name, value in list(vars(self).items()):
            if isinstance(value, torch.nn.Module) and (name == "model" or _BESIDE_THE_POLICY.search(name)):
                self._ampfx.transform(value)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._transform_models()  # A subclass may have set its teacher since.
        return super().train(*args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        self._transform_models()
        return super().evaluate(*args, **kwargs)

    def _precompute_ref_logps(self, *args: Any, **kwargs: Any) -> Any:
        """TRL's trainers call this from their constructor."""
        self._transform_models()
        return super()._precompute_ref_logps(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        refuse_own_precision(self.accelerator.mixed_precision, "bf16=False and fp16=False")
        refuse_other_engines(self.accelerator, self._ampfx)
        self.accelerator.scaler = self._ampfx.scaler

    def call_model_init(self, *args: Any, **kwargs: Any) -> torch.nn.Module:
        model: torch.nn.Module = super().call_model_init(*args, **kwargs)
        self._ampfx.transform(model)
        return model

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        optimizer = super().create_optimizer(*args, **kwargs)
        self._ampfx.scaler.attach(self.optimizer)
        return optimizer
