"""What the integrations share."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from ampfx._errors import ArgumentError, nearest
from ampfx._torch.modules import unwrap_model
from ampfx.model._model_state import FSDP_REFUSAL
from ampfx.model._module_state import state_of
from ampfx.model._options import parse_dtype, parse_level, parse_master_weights
from ampfx.model._transform import default_scaler, transform
from ampfx.optim._scaler import Scaler


class TrainerSetup:
    """A level, `transform`'s options, and one scaler for all the models of a run."""

    def __init__(self, level: str | int, options: dict[str, Any]) -> None:
        known = [
            name for name, each in inspect.signature(transform).parameters.items() if each.kind is each.KEYWORD_ONLY
        ]
        for name in options.keys() - known:
            raise ArgumentError(f"The options are those of ampfx.transform, but got {name!r}. {nearest(name, known)}")
        self.level, dtype = parse_level(level), parse_dtype(options.get("dtype"), torch.device("cpu"))
        self.scaler: Scaler = options.get("scaler") or default_scaler(self.level, dtype)
        self._options = {**options, "dtype": dtype, "scaler": self.scaler}
        self.has_half_weights = not parse_master_weights(options.get("master_weights"), self.level)
        # A trainer calls `scaler.scale(loss).backward()`, and then clips and logs as if no scaler were there.
        self.scaler._unscale_after_each_backward()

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


def refuse_own_precision(precision: str, option: str) -> None:
    if precision != "no":
        raise ArgumentError(
            f"ampfx takes the place of the trainer's own mixed precision, but that is set to {precision!r}. Turn it "
            f"off ({option}), and give ampfx the dtype."
        )
