"""The fused path: torch's Adam, AdamW and SGD as batches for the update kernel, on torch's own state."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, TypeVar

import torch

from ampfx._dtypes import CASTABLE, FP32, HALF
from ampfx._errors import UsageError
from ampfx._torch.modules import has_own_step
from ampfx._torch.tensors import FakeTensor, local_part
from ampfx.kernels.step._batches import LowBits, Rule, Settings, Weights, is_dense, same_layout
from ampfx.masters._master_weight import MasterWeight, master_of

_Class = TypeVar("_Class", bound=type)
_FUSED_TYPES: set[type] = {torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD}
_MOMENTS = {Rule.SGD: (), Rule.MOMENTUM: ("momentum_buffer",), Rule.ADAM: ("exp_avg", "exp_avg_sq")}


@dataclasses.dataclass
class Update:
    """One step's input to the update kernel."""

    settings: list[Settings]
    batches: list[Weights] = dataclasses.field(default_factory=list)
    params: list[torch.Tensor] = dataclasses.field(default_factory=list)
    masters: list[MasterWeight] = dataclasses.field(default_factory=list)
    new_states: list[torch.Tensor] = dataclasses.field(default_factory=list)
    """The parameters whose state was made for this step."""


def adapts(kind: _Class) -> _Class:
    """For a subclass of ours that changes nothing in the step."""
    _FUSED_TYPES.add(kind)
    return kind


def is_fused_type(optimizer: object) -> bool:
    return type(optimizer) in _FUSED_TYPES


def why_not_fused(optimizer: Any, *, in_its_step: bool = False) -> str | None:
    """Why an optimizer takes the general path, or None. It changes nothing."""
    if not is_fused_type(optimizer):
        return "only torch's own Adam, AdamW and SGD are fused"
    if not in_its_step and has_own_step(optimizer):  # From a hook, the replacement has had its turn.
        return "its step was replaced"
    seen, count = set(), 0
    for group in optimizer.param_groups:
        for option in ("amsgrad", "capturable", "differentiable", "dampening"):
            if group.get(option):
                return f"{option} is not fused"
        if any(isinstance(value, torch.Tensor) for value in (*group.values(), *group.get("betas", ()))):
            return "an option that is a tensor is not fused"
        for param in group["params"]:
            grad = param.grad
            if grad is None:
                continue
            weight = param if type(param) is torch.nn.Parameter else local_part(param)
            if type(weight) not in (torch.nn.Parameter, torch.Tensor, FakeTensor):
                return "it has a tensor subclass among its weights"
            if grad.layout is not torch.strided or weight.layout is not torch.strided:
                return "it has a sparse gradient"
            if (weight.dtype is not FP32 and master_of(param) is None) or grad.dtype not in CASTABLE:
                return f"it has a {weight.dtype} weight that ampfx does not manage"
            if not is_dense(weight):
                return "it has a weight that is not one run of memory"
            if type(weight) is not FakeTensor and weight.numel():
                seen.add(weight.data_ptr())
                count += 1
    return "two of its weights share memory" if len(seen) < count else None


def _settings(group: dict[str, Any], adam: bool, max_norm: float) -> tuple[Rule, Settings]:
    lr, decay, sign = group["lr"], group["weight_decay"], -1.0 if group["maximize"] else 1.0
    if not adam:
        rule = Rule.MOMENTUM if group["momentum"] else Rule.SGD
        return rule, Settings(lr, sign, decay, beta1=group["momentum"], nesterov=group["nesterov"], max_norm=max_norm)
    l2, factor = (0.0, 1 - lr * decay) if group["decoupled_weight_decay"] else (decay, 1.0)
    beta1, beta2 = group["betas"]
    return Rule.ADAM, Settings(lr, sign, l2, factor, beta1, beta2, group["eps"], max_norm=max_norm)


def prepare(optimizer: Any, max_norm: float = math.inf) -> Update:
    """The update of an optimizer that `why_not_fused` accepts. It creates the state that is missing.

    The kernels write through raw addresses, so each tensor's dtype, device and layout is checked at every step.
    """
    update = Update([])
    batches: dict[tuple[Any, ...], Weights] = {}
    adam = not isinstance(optimizer, torch.optim.SGD)
    for index, group in enumerate(optimizer.param_groups):
        rule, settings = _settings(group, adam, max_norm)
        update.settings.append(settings)
        for param in group["params"]:
            weight, grad = param, param.grad
            if grad is None:
                continue
            if type(param) is not torch.nn.Parameter:
                weight, grad = local_part(param), local_part(grad)
            device = weight.device
            if not same_layout(grad, weight):
                grad = torch.empty_like(weight, dtype=grad.dtype).copy_(grad)
            kind, low_bits = LowBits.NONE, None
            if weight.dtype in HALF:
                update.masters.append(master := master_of(param))  # type: ignore[arg-type]
                kind, low_bits = master.low_bits_for_update()  # type: ignore[union-attr]
            key = rule, kind, device, weight.dtype, grad.dtype
            batch = batches.get(key)
            if batch is None:
                batch = batches[key] = Weights(rule, kind)
            batch.weights.append(weight)
            batch.grads.append(grad)
            batch.groups.append(index)
            update.params.append(param)
            if low_bits is not None:
                batch.low_bits.append(low_bits)
            if rule is not Rule.SGD:
                _add_state(update, batch, optimizer.state[param], param, weight, device)
    update.batches = list(batches.values())
    return update


def _add_state(
    update: Update,
    batch: Weights,
    state: dict[str, Any],
    param: torch.Tensor,
    weight: torch.Tensor,
    device: torch.device,
) -> None:
    if not state:
        update.new_states.append(param)
    if batch.rule is Rule.ADAM:
        step = state.get("step")
        # As with torch's fused=True, the count lives on the device, where a skipped step can leave it alone.
        if step is None:
            step = state["step"] = torch.zeros((), dtype=FP32, device=device)
        elif not isinstance(step, torch.Tensor) or step.dtype is not FP32 or step.device != device:
            step = state["step"] = torch.as_tensor(step).to(device, FP32)
        batch.steps.append(step)
    for name, column in zip(_MOMENTS[batch.rule], (batch.first_moments, batch.second_moments), strict=False):
        moment = state.get(name)
        local = moment if moment is None or type(moment) is torch.Tensor else local_part(moment)
        if local is None or local.dtype is not FP32 or local.device != device or not same_layout(local, weight):
            state[name] = _laid_out_like(param, moment, name)
            local = local_part(state[name])
        column.append(local)


def _laid_out_like(param: torch.Tensor, moment: torch.Tensor | None, name: str) -> torch.Tensor:
    result = torch.zeros_like(param, dtype=FP32)
    if moment is not None:
        if moment.shape != param.shape:
            raise UsageError(
                f"Optimizer state must have its weight's shape, but {name} is {tuple(moment.shape)} and the weight is "
                f"{tuple(param.shape)}. Load the state that was saved with this model, or make a new optimizer."
            )
        result.copy_(moment)
    return result


def mark_written(update: Update) -> None:
    """Tell autograd that the weights changed, as an in-place op would."""
    torch.autograd.graph.increment_version(update.params)
    for master in update.masters:
        master.mark_written()
        master.finish_backward()
