"""ampfx under the transformers Trainer: `AmpfxTrainer(model, args, level="O2")`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
import transformers

from ampfx._dtypes import FP32, HALF
from ampfx.integrations._setup import TrainerSetup, refuse_own_precision

__all__ = ["AmpfxTrainer"]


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
        self._ampfx.transform(self.model)

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        refuse_own_precision(self.accelerator.mixed_precision, "bf16=False and fp16=False")
        self.accelerator.scaler = self._ampfx.scaler

    def call_model_init(self, *args: Any, **kwargs: Any) -> torch.nn.Module:
        model: torch.nn.Module = super().call_model_init(*args, **kwargs)
        self._ampfx.transform(model)
        return model

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        optimizer = super().create_optimizer(*args, **kwargs)
        self._ampfx.scaler.attach(self.optimizer)
        return optimizer

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        super().save_model(output_dir, *args, **kwargs)
        # The tensors are the fp32 masters, and `from_pretrained` would round them to the dtype that was recorded.
        folder, config = Path(output_dir or self.args.output_dir), getattr(self.model, "config", None)
        recorded = str(getattr(config, "dtype", "")).removeprefix("torch.")
        is_half = any(recorded == str(dtype).removeprefix("torch.") for dtype in HALF)
        if is_half and self._ampfx.level == "O2" and self.args.should_save and (folder / "config.json").is_file():
            config.dtype = FP32  # type: ignore[union-attr]
            config.save_pretrained(folder)  # type: ignore[union-attr]
