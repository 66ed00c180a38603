"""What the integrations share."""

from __future__ import annotations

import inspect
import os
from pathlib import Path
from typing import Any

import torch

from ampfx._dtypes import FP16
from ampfx._errors import ArgumentError, nearest
from ampfx._torch.modules import unwrap_model
from ampfx.model._model_state import FSDP_REFUSAL, state_of
from ampfx.model._options import parse_dtype, parse_level, parse_master_weights
from ampfx.model._transform import default_scaler, transform
from ampfx.optim._scaler import Scaler

_OPTIONS = [name for name, each in inspect.signature(transform).parameters.items() if each.kind is each.KEYWORD_ONLY]


def take_options(kwargs: dict[str, Any], given: dict[str, Any] | None) -> dict[str, Any]:
    """`transform`'s options: those in `given`, and those that it takes out of a trainer's keywords."""
    return {**(given or {}), **{name: kwargs.pop(name) for name in _OPTIONS if name in kwargs}}


class TrainerSetup:
    """A level, `transform`'s options, and one scaler for all the models of a run."""

    def __init__(self, level: str | int, options: dict[str, Any]) -> None:
        for name in options.keys() - _OPTIONS:
            raise ArgumentError(
                f"The options are those of ampfx.transform, but got {name!r}. {nearest(name, _OPTIONS)}"
            )
        self.level, dtype = parse_level(level), parse_dtype(options.get("dtype"), torch.device("cpu"))
        self._options, self._has_users_scaler = {**options, "dtype": dtype}, options.get("scaler") is not None
        self.has_half_weights = not parse_master_weights(options.get("master_weights"), self.level)
        self._use(options.get("scaler") or default_scaler(self.level, dtype))

    def _use(self, scaler: Scaler) -> None:
        self.scaler = self._options["scaler"] = scaler
        # A trainer calls `scaler.scale(loss).backward()`, and then clips and logs as if no scaler were there.
        scaler._unscale_after_each_backward()

    def take_over(self, accelerator: Any, own_option: str) -> None:
        """Become the mixed precision of an `Accelerator`. `own_option` is the way to turn its own off."""
        if accelerator.mixed_precision != "no":
            raise ArgumentError(
                "ampfx takes the place of the trainer's own mixed precision, but that is set to "
                f"{accelerator.mixed_precision!r}. Turn it off ({own_option}), and give ampfx the dtype."
            )
        refuse_other_engines(accelerator, self)
        handler = accelerator.scaler_handler
        if handler is not None and self._has_users_scaler:
            raise ArgumentError(f"A run has one scaler, but got both scaler= and {handler}. Leave one of them out.")
        if handler is not None and self._options["dtype"] is FP16:  # In bf16, Accelerate ignores it too.
            self._use(Scaler(**handler.to_kwargs()))
        accelerator.scaler = self.scaler

    def load_scaler(self, folder: str | os.PathLike[str], name: str) -> None:
        """A checkpoint of a run in bf16 or fp32 has no such file, and the scaler then starts afresh."""
        if (path := Path(folder, name)).is_file():
            self.scaler.load_state_dict(torch.load(path, weights_only=True))

    def has_transformed(self, model: torch.nn.Module) -> bool:
        state = state_of(unwrap_model(model))
        return state is not None and state.model.scaler is self.scaler

    def transform(self, model: torch.nn.Module) -> None:
        """Once for each model, however often the trainer prepares it."""
        if not self.has_transformed(model):
            transform(model, self.level, **self._options)


def refuse_other_engines(accelerator: Any, setup: TrainerSetup) -> None:
    """For the ways in which Accelerate takes a model's weights or its step for itself."""
    kind = accelerator.distributed_type.value
    if kind in ("DEEPSPEED", "MEGATRON_LM", "XLA") or (kind == "FSDP" and not accelerator.is_fsdp2):
        raise ArgumentError(
            f"ampfx works with DDP and FSDP2, but Accelerate is set up for {'FSDP1' if kind == 'FSDP' else kind}, "
            "which has its own mixed precision. Use that, or fsdp_version=2."
        )
    if kind == "FSDP" and setup.has_half_weights:
        raise ArgumentError(FSDP_REFUSAL)
