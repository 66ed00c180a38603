"""`apex.fp16_utils`, for scripts that make their model half by hand and keep fp32 copies of its weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils import clip_grad_norm_ as clip_grad_norm
from torch.nn.utils import parameters_to_vector

from ampfx._dtypes import HALF
from ampfx._torch.modules import BatchNorm, count_as_stepped
from ampfx.amp._state import LossScaler
from ampfx.optim._loss_scale import check_scale
from ampfx.optim._optimizer_state import check_optimizer, params_of

__all__ = [
    "BN_convert_float",
    "FP16_Optimizer",
    "clip_grad_norm",
    "master_params_to_model_params",
    "model_grads_to_master_grads",
    "network_to_half",
    "prep_param_lists",
    "to_python_float",
    "tofp16",
]
_Tensors = list[torch.Tensor]


def to_python_float(t: Any) -> Any:
    return t.item() if hasattr(t, "item") else t[0]


class tofp16(torch.nn.Module):  # noqa: N801
    """A layer that makes its input fp16."""

    __module__ = "apex.fp16_utils.fp16util"  # A pickle names it as apex's did.

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return input.half()


def BN_convert_float(module: torch.nn.Module) -> torch.nn.Module:  # noqa: N802
    for each in module.modules():
        if isinstance(each, BatchNorm) and each.affine:
            each.float()
    return module


def network_to_half(network: torch.nn.Module) -> torch.nn.Module:
    """The network in fp16 but for its batchnorms, after a layer that converts its input."""
    return torch.nn.Sequential(tofp16(), BN_convert_float(network.half()))


def prep_param_lists(model: torch.nn.Module, flat_master: bool = False) -> tuple[_Tensors, _Tensors]:
    """The weights that train, and fp32 copies of them or one flat copy of them all."""
    params: _Tensors = [param for param in model.parameters() if param.requires_grad]
    copies = [param.detach().to(torch.float32, copy=True) for param in params]
    return params, [torch.nn.Parameter(each) for each in ([parameters_to_vector(copies)] if flat_master else copies)]


@torch.no_grad()
def model_grads_to_master_grads(model_params: _Tensors, master_params: _Tensors, flat_master: bool = False) -> None:
    grads = [None if param.grad is None else param.grad.to(torch.float32, copy=True) for param in model_params]
    if flat_master:
        pairs = zip(model_params, grads, strict=True)
        grads = [
            torch.cat([(torch.zeros_like(param).float() if grad is None else grad).flatten() for param, grad in pairs])
        ]
    for master, grad in zip(master_params, grads, strict=True):
        master.grad = grad


@torch.no_grad()
def master_params_to_model_params(model_params: _Tensors, master_params: _Tensors, flat_master: bool = False) -> None:
    values = master_params[0].split([param.numel() for param in model_params]) if flat_master else master_params
    for param, value in zip(model_params, values, strict=True):
        param.copy_(value.reshape(param.shape))


class FP16_Optimizer:  # noqa: N801
    """A wrapper that gives an optimizer fp32 copies of its half weights, and scales the loss."""

    def __init__(
        self,
        init_optimizer: torch.optim.Optimizer,
        static_loss_scale: float = 1.0,
        dynamic_loss_scale: bool = False,
        dynamic_loss_args: dict[str, float] | None = None,
        verbose: bool = True,
    ) -> None:
        check_optimizer(init_optimizer)
        fixed = None if dynamic_loss_scale else check_scale("static_loss_scale", static_loss_scale)
        options = dynamic_loss_args or {}
        self.loss_scaler = LossScaler(
            fixed, None, 2.0**24, options.get("scale_factor", 2), options.get("scale_window", 2000)
        )
        self.loss_scaler._loss_scale = fixed or options.get("init_scale", self.loss_scale)
        self.optimizer, self.dynamic_loss_scale, self.verbose = init_optimizer, dynamic_loss_scale, verbose
        self.overflow = False
        self.fp16_groups = [[each for each in group["params"] if each.dtype in HALF] for group in self.param_groups]
        self._weights = params_of(init_optimizer)
        masters = {each: torch.nn.Parameter(each.detach().float()) for group in self.fp16_groups for each in group}
        self.fp32_from_fp16_groups = [[masters[each] for each in group] for group in self.fp16_groups]
        for group in self.param_groups:
            group["params"] = [masters.get(each, each) for each in group["params"]]
        self.state.update({masters[each]: self.state.pop(each) for each in masters if each in self.state})
        init_optimizer.load_state_dict(init_optimizer.state_dict())  # That casts the state to fp32.
        self._halves: _Tensors = list(masters)
        self._masters: _Tensors = list(masters.values())
        self._unscaled_by = 1.0

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    @property
    def state(self) -> dict[Any, Any]:
        return self.optimizer.state

    @property
    def loss_scale(self) -> float:
        return self.loss_scaler.loss_scale()

    @loss_scale.setter
    def loss_scale(self, value: float) -> None:
        self.loss_scaler._loss_scale = value

    def zero_grad(self, set_grads_to_None: bool = False) -> None:  # noqa: N803
        for param in (*self._weights, *self._masters):
            param.grad = None if set_grads_to_None or param.grad is None else param.grad.detach().zero_()

    def backward(self, loss: torch.Tensor, update_master_grads: bool = True, retain_graph: bool = False) -> None:
        """Several calls add up, also if each updates the masters' gradients."""
        for param in self._weights if self._unscaled_by != 1 else ():
            if param.dtype not in HALF and param.grad is not None:
                param.grad.mul_(self._unscaled_by)
        self._unscaled_by = 1.0
        (loss.float() * self.loss_scale).backward(retain_graph=retain_graph)
        if update_master_grads:
            self.update_master_grads()

    def update_master_grads(self) -> None:
        model_grads_to_master_grads(self._halves, self._masters)
        own = [] if self._unscaled_by != 1 else [each for each in self._weights if each.dtype not in HALF]
        for param in (*own, *self._masters):
            if param.grad is not None:
                param.grad.div_(self.loss_scale)
        self._unscaled_by = self.loss_scale
        grads = [param.grad for param in params_of(self.optimizer) if param.grad is not None]
        self.overflow = bool(grads) and not torch.stack([grad.isfinite().all() for grad in grads]).all()

    def clip_master_grads(self, max_norm: float, norm_type: float = 2) -> Any:
        """The norm before clipping, or -1 after an overflow."""
        return -1 if self.overflow else clip_grad_norm(params_of(self.optimizer), max_norm, norm_type)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """A closure calls `backward`, and runs on the weights that the optimizer has reached."""

        def evaluate() -> Any:
            master_params_to_model_params(self._halves, self._masters)
            loss = closure()  # type: ignore[misc]
            while self.overflow:
                self._adjust_scale()
                loss = closure()  # type: ignore[misc]
            return loss

        result = None
        if closure is not None or not self.overflow:
            result = self.optimizer.step() if closure is None else self.optimizer.step(evaluate)
            master_params_to_model_params(self._halves, self._masters)
        count_as_stepped(self.optimizer)
        self._adjust_scale()
        return result

    def _adjust_scale(self) -> None:
        self.loss_scaler.adjust(overflowed=self.overflow)
        if self.overflow and self.verbose:
            print(f"Gradient overflow.  Skipping step, reducing loss scale to {self.loss_scale}")

    def state_dict(self) -> dict[str, Any]:
        """apex's keys. The scale is in the layout of `amp.state_dict`, and not a pickled object."""
        return {
            "loss_scaler": {"loss_scale": self.loss_scale, "unskipped": self.loss_scaler._unskipped},
            "dynamic_loss_scale": self.dynamic_loss_scale,
            "overflow": self.overflow,
            "optimizer_state_dict": self.optimizer.state_dict(),
            "fp32_from_fp16": self.fp32_from_fp16_groups,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict["optimizer_state_dict"])
        master_params_to_model_params(self._masters, [each for group in state_dict["fp32_from_fp16"] for each in group])
        saved = state_dict["loss_scaler"]
        self.loss_scale, self.loss_scaler._unskipped = saved["loss_scale"], saved["unskipped"]
        self.overflow = state_dict["overflow"]
