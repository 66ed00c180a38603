"""apex's optimizers whose formulas torch lacks, in plain torch ops. They take the general path."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ampfx._errors import ArgumentError

_Group = dict[str, Any]


class _ApexOptimizer(torch.optim.Optimizer):
    """The base of an optimizer that counts steps for a group, as apex's did, so that their saved state loads."""

    set_grad_none = True

    def __init__(self, params: Iterable[Any], set_grad_none: bool, amsgrad: bool = False, **defaults: Any) -> None:
        if amsgrad:
            raise ArgumentError(f"{type(self).__name__} has no AMSGrad, but got amsgrad=True. Leave it out.")
        super().__init__(params, defaults)
        self.set_grad_none = set_grad_none

    def __getstate__(self) -> dict[str, Any]:
        return {**{name: value for name, value in vars(self).items() if type(value) is bool}, **super().__getstate__()}

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def _with_gradients(self, closure: Callable[[], Any] | None) -> tuple[Any, list[tuple[_Group, torch.Tensor]]]:
        """The closure's loss, and each weight that has a gradient, with its group."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
        return loss, [
            (group, param) for group in self.param_groups for param in group["params"] if param.grad is not None
        ]

    def _moment(self, param: torch.Tensor, name: str) -> Any:
        if name not in self.state[param]:
            self.state[param][name] = torch.zeros_like(param)
        return self.state[param][name]


def _corrections(group: _Group) -> Iterator[float]:
    return (1 - beta ** group["step"] if group["bias_correction"] else 1.0 for beta in group["betas"])


def _gain(group: _Group) -> float:
    return 1 - group["betas"][0] if group["grad_averaging"] else 1.0  # type: ignore[no-any-return]


class FusedLAMB(_ApexOptimizer):
    """LAMB, after clipping all gradients to a norm of `max_grad_norm`."""

    __module__ = "ampfx.optimizers"

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float = 1.0,
        use_nvlamb: bool = False,
    ) -> None:
        options: _Group = {
            "bias_correction": bias_correction,
            "grad_averaging": grad_averaging,
            "max_grad_norm": max_grad_norm,
        }
        super().__init__(
            params, set_grad_none, amsgrad, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, **options
        )
        self.adam_w_mode, self.use_nvlamb = bool(adam_w_mode), bool(use_nvlamb)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss, weights = self._with_gradients(closure)
        norm = torch.nn.utils.get_total_norm([param.grad for _, param in weights])  # type: ignore[misc]
        excess = (norm / self.defaults["max_grad_norm"]).clamp(min=1)
        for group, param in weights:
            (beta1, beta2), (first, second), decay = group["betas"], _corrections(group), group["weight_decay"]
            grad = param.grad / excess if self.adam_w_mode else param.grad / excess + decay * param  # type: ignore[operator]
            mean = self._moment(param, "exp_avg").mul_(beta1).add_(grad, alpha=_gain(group))
            square = self._moment(param, "exp_avg_sq").mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
            update = mean / first / ((square / second).sqrt() + group["eps"])
            if self.adam_w_mode:
                update.add_(param, alpha=decay)
            if decay or self.use_nvlamb:
                own, other = param.norm(), update.norm()
                update.mul_(torch.where((own > 0) & (other > 0), own / other, 1))
            param.sub_(update, alpha=group["lr"])
        return loss


class FusedNovoGrad(_ApexOptimizer):
    """NovoGrad, whose second moment is one running norm for each tensor."""

    __module__ = "ampfx.optimizers"

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        reg_inside_moment: bool = False,
        grad_averaging: bool = True,
        norm_type: int = 2,
        init_zero: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        if norm_type not in (0, 2):
            raise ArgumentError(f"norm_type must be 2, or 0 for the largest value, but got {norm_type!r}. Use 2.")
        options: _Group = {"bias_correction": bias_correction, "grad_averaging": grad_averaging}
        options |= {"norm_type": norm_type, "init_zero": init_zero}
        super().__init__(
            params, set_grad_none, amsgrad, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, **options
        )
        self.reg_inside_moment = bool(reg_inside_moment)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss, weights = self._with_gradients(closure)
        for group, param in weights:
            (beta1, beta2), (first, second), decay = group["betas"], _corrections(group), group["weight_decay"]
            norm = torch.linalg.vector_norm(param.grad, group["norm_type"] or math.inf)
            old = self.state[param].get("exp_avg_sq", norm * (not group["init_zero"]))
            norm = (
                old.square().lerp(norm.square(), 1 - beta2).sqrt() if group["norm_type"] else old.lerp(norm, 1 - beta2)
            )
            self.state[param]["exp_avg_sq"] = norm
            divisor, mean = norm / math.sqrt(second) + group["eps"], self._moment(param, "exp_avg").mul_(beta1)
            if self.reg_inside_moment:
                update = mean.add_(param.grad / divisor + decay * param, alpha=_gain(group)) / first
            else:
                update = mean.add_(param.grad, alpha=_gain(group)) / first / divisor + decay * param
            param.sub_(update, alpha=group["lr"])
        return loss


class FusedAdagrad(_ApexOptimizer):
    """Adagrad, whose weight decay is decoupled with `adagrad_w_mode`."""

    __module__ = "ampfx.optimizers"

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
        adagrad_w_mode: bool = False,
    ) -> None:
        super().__init__(params, set_grad_none, lr=lr, eps=eps, weight_decay=weight_decay)
        self.adagrad_w_mode = bool(adagrad_w_mode)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss, weights = self._with_gradients(closure)
        for group, param in weights:
            decay = group["weight_decay"] * param
            grad = param.grad if self.adagrad_w_mode else param.grad + decay
            update = grad / (self._moment(param, "sum").addcmul_(grad, grad).sqrt() + group["eps"])
            param.sub_(update + decay if self.adagrad_w_mode else update, alpha=group["lr"])
        return loss


class LARC:
    """A wrapper that limits each tensor's learning rate by the ratio of its norm to its gradient's."""

    __module__ = "ampfx.parallel"

    def __init__(self, optimizer: Any, trust_coefficient: float = 0.02, clip: bool = True, eps: float = 1e-8) -> None:
        self.optim, self.trust_coefficient, self.clip, self.eps = optimizer, trust_coefficient, clip, eps

    def __getattr__(self, name: str) -> Any:
        if name == "optim" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.optim, name)

    @torch.no_grad()
    def step(self) -> None:
        decays = [group.get("weight_decay", 0) for group in self.optim.param_groups]
        for group, decay in zip(self.optim.param_groups, decays, strict=True):
            for param in (each for each in group["params"] if each.grad is not None):
                own, other = param.float().norm(), param.grad.float().norm()
                rate = self.trust_coefficient * own / (other + own * decay + self.eps)
                rate = (rate / group["lr"]).clamp(max=1) if self.clip else rate
                adapted = (param.grad.float() + decay * param.float()) * rate
                param.grad.copy_(torch.where((own != 0) & (other != 0), adapted, param.grad))
            group["weight_decay"] = 0  # It is in the gradients now.
        try:
            self.optim.step()
        finally:
            for group, decay in zip(self.optim.param_groups, decays, strict=True):
                group["weight_decay"] = decay


LARC.LARC = LARC  # type: ignore[attr-defined]  # Scripts reach it as the module `apex.parallel.LARC` too.
