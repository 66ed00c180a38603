"""ampfx under the transformers Trainer: `AmpfxTrainer(model, args, level="O2")`."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from ampfx._torch.modules import parameters_in
from ampfx.integrations._accelerated import FusedOptimizer, with_fused_step
from ampfx.integrations._setup import TrainerSetup, take_options
from ampfx.optim._optimizer_state import params_of

__all__ = ["AmpfxTrainer"]
_OWN_SCALER_NAME = "ampfx_scaler.pt"
_BESIDE_THE_POLICY = re.compile("(^|_)(ref|reference|teacher)(_|$)")


def _prepare_fused(prepare: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return with_fused_step(prepare(*args, **kwargs))


class AmpfxTrainer(transformers.Trainer):  # type: ignore[misc]
    """A `Trainer` whose mixed precision is ampfx's.

    It takes Trainer's arguments, and the keywords of `ampfx.transform`, alone or as a dict in `ampfx_options`.

    For another kind of trainer, list this class first: `class Mine(AmpfxTrainer, Seq2SeqTrainer): ...`.
    """

    def __init__(
        self, *args: Any, level: str | int = "O1", ampfx_options: dict[str, Any] | None = None, **kwargs: Any
    ) -> None:
        self._ampfx = TrainerSetup(level, take_options(kwargs, ampfx_options))
        super().__init__(*args, **kwargs)
        self._transform_models()

    def _transform_models(self) -> None:
        """A reference or a teacher gets the policy's precision, or the two would differ before any training."""
        for name, value in list(vars(self).items()):
            if isinstance(value, torch.nn.Module) and (name == "model" or _BESIDE_THE_POLICY.search(name)):
                self._ampfx.transform(value)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._transform_models()  # A subclass may have set its teacher since.
        result = super().train(*args, **kwargs)
        self._settle_scheduler()
        return result

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        self._transform_models()
        self._settle_scheduler()  # One that follows a metric is about to step.
        return super().evaluate(*args, **kwargs)

    def _settle_scheduler(self) -> None:
        if isinstance(self.optimizer, FusedOptimizer):
            self.optimizer.settle()

    def _clip_grad_norm(self, model: torch.nn.Module) -> Any:
        if self._may_leave_norm_to_step(model):
            return self.optimizer.clip_in_step(self.args.max_grad_norm)
        return super()._clip_grad_norm(model)

    def _get_grad_norm(self, model: torch.nn.Module, grad_norm: Any = None) -> Any:
        """The Trainer calls this last before each step."""
        if isinstance(self.optimizer, FusedOptimizer):
            self.optimizer.asker = self.lr_scheduler
        if grad_norm is None and self._may_leave_norm_to_step(model):
            grad_norm = self.optimizer.clip_in_step(math.inf)
        return super()._get_grad_norm(model, grad_norm=grad_norm)

    def _may_leave_norm_to_step(self, model: torch.nn.Module) -> bool:
        """Whether the step has the same gradients, and no code could read them, or their norm, before it."""
        own: list[Any] = [(super(), "_clip_grad_norm", transformers.Trainer)]
        own += [(self, name, AmpfxTrainer) for name in ("_clip_grad_norm", "_get_grad_norm")]
        own += [
            (each, "on_pre_optimizer_step", transformers.TrainerCallback) for each in self.callback_handler.callbacks
        ]
        is_unread = all(
            getattr(getattr(each, name, None), "__func__", None) is getattr(base, name) for each, name, base in own
        )
        if not (is_unread and isinstance(self.optimizer, FusedOptimizer)):
            return False
        clipped, stepped = (
            {id(each) for each in params if each.grad is not None}
            for params in (parameters_in(model.modules()), params_of(self.optimizer))
        )
        return clipped == stepped

    def _precompute_ref_logps(self, *args: Any, **kwargs: Any) -> Any:
        """TRL's trainers call this from their constructor."""
        self._transform_models()
        return super()._precompute_ref_logps(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        self._ampfx.take_over(self.accelerator, "bf16=False and fp16=False")
        # Later would be too late: the scheduler takes hold of the wrapper's step.
        self.accelerator.prepare_optimizer = functools.partial(_prepare_fused, self.accelerator.prepare_optimizer)

    def _save_scaler(self, output_dir: str) -> None:
        """The plain Trainer has a scaler only in fp16 on a GPU, and otherwise fails on a checkpoint with one."""
        if self._ampfx.scaler._is_scaling() and self.args.device.type != "cpu":
            super()._save_scaler(output_dir)
        elif self.args.should_save:
            torch.save(self._ampfx.scaler.state_dict(), Path(output_dir, _OWN_SCALER_NAME))

    def _load_scaler(self, checkpoint: str | None) -> None:
        super()._load_scaler(checkpoint)
        if checkpoint is not None:
            self._ampfx.load_scaler(checkpoint, _OWN_SCALER_NAME)

    def call_model_init(self, *args: Any, **kwargs: Any) -> torch.nn.Module:
        model: torch.nn.Module = super().call_model_init(*args, **kwargs)
        self._ampfx.transform(model)
        return model

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        optimizer = super().create_optimizer(*args, **kwargs)
        self._ampfx.scaler.attach(self.optimizer)
        return optimizer
