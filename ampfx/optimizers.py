"""AdamW8bit, and apex's optimizers. Of those, FusedAdam and FusedSGD are torch's, and take the fused path."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from ampfx._errors import ArgumentError
from ampfx._lacking import lacking
from ampfx.amp._optimizers import FusedAdagrad, FusedLAMB, FusedNovoGrad
from ampfx.optim._adamw_8bit import AdamW8bit
from ampfx.optim._rule_state import UNCORRECTED_STEP
from ampfx.optim._update_plan import adapts

__all__ = ["AdamW8bit", "FusedAdagrad", "FusedAdam", "FusedLAMB", "FusedNovoGrad", "FusedSGD"]
__getattr__ = lacking("optimizers")


def _from_apex(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """apex saved fewer options, and counted steps for a group and not for a weight."""
    state, groups = {key: dict(values) for key, values in saved["state"].items()}, []
    for own, group in zip(optimizer.param_groups, saved["param_groups"], strict=False):
        if "step" in group:
            for key in state.keys() & group["params"]:
                state[key].setdefault("step", group["step"])
        groups.append({**own, **{name: value for name, value in group.items() if name != "step"}})
    return {"state": state, "param_groups": groups + saved["param_groups"][len(groups) :]}


@adapts
class FusedAdam(torch.optim.Adam):
    """AdamW, or with `adam_w_mode=False` Adam. Its weight decay is 0 by default.

    `master_weights` is accepted and changes nothing: the level decides that, for any optimizer.
    """

    set_grad_none = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
    ) -> None:
        if amsgrad and not bias_correction:
            raise ArgumentError("AMSGrad corrects its bias, but got bias_correction=False. Drop one of the two.")
        options: dict[str, Any] = {"amsgrad": amsgrad, "decoupled_weight_decay": adam_w_mode, "capturable": capturable}
        super().__init__(params, lr, (float(betas[0]), float(betas[1])), eps, weight_decay, **options)
        self.set_grad_none = set_grad_none
        self.register_load_state_dict_pre_hook(_from_apex, prepend=True)
        if not bias_correction:
            self.defaults["bias_correction"] = False
            for group in self.param_groups:
                group.setdefault("bias_correction", False)

    def _init_group(self, group: dict[str, Any], *lists: Any, **options: Any) -> Any:
        """torch's own step makes its state here."""
        result = super()._init_group(group, *lists, **options)
        for step in () if group.get("bias_correction", True) else lists[-1]:
            step.fill_(UNCORRECTED_STEP)
        return result

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)


@adapts
class FusedSGD(torch.optim.SGD):
    """SGD. `materialize_master_grads` is accepted and changes nothing."""

    set_grad_none = False

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool = False,
    ) -> None:
        if wd_after_momentum:
            raise ArgumentError(
                "FusedSGD is torch's SGD, which adds weight decay before momentum, but got wd_after_momentum=True. "
                "Leave it out, or use an SGDW optimizer such as timm.optim.SGDW."
            )
        super().__init__(params, lr, momentum, dampening, weight_decay, nesterov)
        self.set_grad_none = set_grad_none

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)
