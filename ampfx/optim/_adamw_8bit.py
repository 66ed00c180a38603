"""AdamW with 8-bit moments."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from ampfx._dtypes import CASTABLE, FP32
from ampfx._errors import ArgumentError, UsageError, brief
from ampfx._torch.modes import no_grad_no_modes
from ampfx._torch.tensors import local_part
from ampfx.kernels.step._batches import Rule
from ampfx.optim import _coded_state
from ampfx.optim._loss_scale import check_number
from ampfx.optim._optimizer_hooks import attach, run_unchecked
from ampfx.optim._optimizer_state import params_of
from ampfx.optim._ranks import is_sharded
from ampfx.optim._rule_state import MOMENTS, check_state
from ampfx.optim._update_plan import adapts, plan_update
from ampfx.rules._modes import outside_any_scope

_VERSION_KEY, _VERSION = "state_version", 1
"""It is in each parameter group, because torch's distributed checkpoints keep nothing else beside the state."""
_MOMENTS = MOMENTS[Rule.ADAM]
_INSTEAD = "Use torch.optim.AdamW for those weights."


@adapts
class AdamW8bit(torch.optim.AdamW):
    """AdamW, with its arguments, whose moments take 2.1 bytes a weight and not 8.

    Tensors of fewer than 4,096 elements keep fp32 moments. `load_state_dict` takes AdamW's state too, and
    `adamw_state_dict` is the way back.
    """

    __module__ = "ampfx.optimizers"  # For pickles.
    _has_8bit_moments = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        # There is one implementation, so `foreach` and `fused` choose nothing.
        options: dict[str, Any] = {"maximize": maximize, "capturable": capturable, "differentiable": differentiable}
        super().__init__(params, lr, (float(betas[0]), float(betas[1])), eps, weight_decay, amsgrad, **options)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        _check_options({**self.defaults, **param_group})
        super().add_param_group(param_group)
        self.param_groups[-1][_VERSION_KEY] = _VERSION
        for param in self.param_groups[-1]["params"]:
            if param.requires_grad and param.dtype not in CASTABLE:
                self.param_groups.pop()
                raise ArgumentError(f"AdamW8bit updates fp32 and half weights, but got {param.dtype}. {_INSTEAD}")

    @outside_any_scope
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """One update, as AdamW's. `scaler.step(optimizer)` also checks, clips and skips, in the same launches."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        attach(self)
        update = plan_update(self, in_own_step=True)
        if isinstance(update, str):
            raise UsageError(f"AdamW8bit has only the fused update, which cannot run here: {update}. {_INSTEAD}")
        run_unchecked(update)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load this optimizer's state, or AdamW's. If it raises, nothing has changed."""
        states: dict[torch.Tensor, dict[str, Any]] = {}
        _check_form(isinstance(state_dict, dict), "An optimizer's state is a dict", state_dict)

        # torch would cast every code to its weight's dtype, so it gets the groups alone. Users' hooks see it all.
        def take_states(optimizer: Any, saved: dict[str, Any]) -> dict[str, Any]:
            _check_layout(saved)
            groups = self._loaded_groups(saved)
            keys = [key for group in groups for key in group["params"]]
            for key, param in zip(keys, params_of(self), strict=True):
                if saved["state"].get(key):
                    states[param] = _loaded_state(saved["state"][key], param)
            return {"state": {}, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(take_states),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _loaded_groups(self, saved: dict[str, Any]) -> list[dict[str, Any]]:
        own, given = ([len(group["params"]) for group in each] for each in (self.param_groups, saved["param_groups"]))
        if own != given:
            raise ArgumentError(
                f"The saved groups must have as many weights as this optimizer's, {own}, but they have {given}. Make "
                "the optimizer as the saved one was made."
            )
        groups = []
        for mine, group in zip(self.param_groups, saved["param_groups"], strict=True):
            if type(version := group.get(_VERSION_KEY, _VERSION)) is not int or version != _VERSION:
                raise ArgumentError(
                    f"This ampfx reads 8-bit state of version {_VERSION}, but got version "
                    f"{brief(version)}. Upgrade ampfx."
                )
            groups.append({**mine, **group, "foreach": None, "fused": None})
            _check_numbers(groups[-1])
            _check_options(groups[-1])
        return groups

    @no_grad_no_modes
    def adamw_state_dict(self) -> dict[str, Any]:
        """A state dict that `torch.optim.AdamW` loads. Its fp32 moments are on the host, unless they are sharded."""
        saved = self.state_dict()
        keys = [key for group in saved["param_groups"] for key in group["params"]]
        for key, param in zip(keys, params_of(self), strict=True):
            if key in saved["state"]:
                state = saved["state"][key]
                is_coded = _coded_state.CODES[0] in state
                moments = _coded_state.as_moments(state, param) if is_coded else [state[name] for name in _MOMENTS]
                copies = (each.to(each.device if is_sharded(each) else "cpu", copy=True) for each in moments)
                saved["state"][key] = {
                    "step": state["step"].to("cpu", copy=True),
                    **dict(zip(_MOMENTS, copies, strict=True)),
                }
        for group in saved["param_groups"]:
            group.pop(_VERSION_KEY, None)
        return saved


def _check_form(holds: bool, rule: str, value: object) -> None:
    if not holds:
        raise ArgumentError(f"{rule}, but got {brief(value)}. Pass the result of optimizer.state_dict().")


def _check_layout(saved: dict[str, Any]) -> None:
    """The containers of a state dict, which torch would take on trust."""
    states, groups = saved.get("state"), saved.get("param_groups")
    has_both = isinstance(states, Mapping) and isinstance(groups, (list, tuple))
    _check_form(has_both, "An optimizer's state has a dict of state and a list of param_groups", saved)
    keys = []
    for group in saved["param_groups"]:
        params = group.get("params") if isinstance(group, Mapping) else None
        is_listed = isinstance(params, (list, tuple)) and all(isinstance(key, (int, str)) for key in params)
        _check_form(is_listed, "A saved group is a dict that lists its params", group)
        keys += group["params"]
    known = set(keys)
    _check_form(len(known) == len(keys), "Saved groups list each weight once", keys)
    for key, state in saved["state"].items():
        _check_form(key in known, "Each saved state is that of a weight in param_groups", key)
        _check_form(isinstance(state, dict), "A weight's saved state is a dict", state)


def _check_numbers(group: dict[str, Any]) -> None:
    for name in ("lr", "eps", "weight_decay"):
        check_number(f"A saved {name}", group[name], "a finite number, at least 0", lambda x: 0 <= x < math.inf, 1e-3)
    betas = group["betas"]
    _check_form(isinstance(betas, (list, tuple)) and len(betas) == 2, "Saved betas are two numbers", betas)
    for beta in betas:
        check_number("A saved beta", beta, "at least 0 and below 1", lambda x: 0 <= x < 1, 0.9)
    for name in ("maximize", "capturable", "amsgrad", "differentiable", "decoupled_weight_decay"):
        _check_form(isinstance(group.get(name, False), int), f"A saved {name} is True or False", group.get(name))


def _check_options(group: dict[str, Any]) -> None:
    for option in ("amsgrad", "differentiable"):
        if group.get(option):
            raise ArgumentError(f"AdamW8bit has no {option}, but got {option}=True. Leave it out, or use AdamW.")


@no_grad_no_modes
def _loaded_state(saved: dict[str, Any], param: torch.Tensor) -> dict[str, Any]:
    """One weight's own copy of a saved state, in the form that the weight gets."""
    has_codes = not saved.keys().isdisjoint((*_coded_state.CODES, _coded_state.ORDER))
    check_state(Rule.ADAM_8BIT if has_codes else Rule.ADAM, saved, param)
    problem = _coded_state.problem_with_numbers(saved) if has_codes else _problem_with_moments(saved)
    if problem is not None:
        raise UsageError(f"Optimizer state must be AdamW's or AdamW8bit's, but {problem}. Load another checkpoint.")
    step = torch.as_tensor(saved["step"]).reshape(()).to(param.device, FP32, copy=True)
    if has_codes and _coded_state.is_coded(param) and _coded_state.follows_memory(saved, param):
        codes = {name: _coded_state.placed_like(param, saved[name]) for name in _coded_state.CODES}
        codes = {name: each.clone() if each is saved[name] else each for name, each in codes.items()}
        return {"step": step, **codes, _coded_state.ORDER: saved[_coded_state.ORDER].to("cpu", copy=True)}
    moments = _coded_state.as_moments(saved, param) if has_codes else [saved[name] for name in _MOMENTS]
    placed = tuple(_coded_state.placed_like(param, each) for each in moments)
    if _coded_state.is_coded(param):
        return {"step": step, **_coded_state.as_entries(param, placed, step)}
    return {"step": step, **{name: each.to(FP32, copy=True) for name, each in zip(_MOMENTS, placed, strict=True)}}


def _problem_with_moments(saved: dict[str, Any]) -> str | None:
    if saved.get("step") is None:
        return f"a weight has only {brief(list(saved))}"
    first, second = (local_part(saved[name]) for name in _MOMENTS)
    is_sound = first.isfinite().all() and second.isfinite().all() and (second >= 0).all()
    return None if is_sound else "a moment is not finite, or exp_avg_sq is negative"
