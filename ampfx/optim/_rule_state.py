"""The optimizer state that each rule's kernel needs: its checks, and the making of what is missing."""

from __future__ import annotations

import math
import numbers
from typing import Any

import torch

from ampfx._dtypes import FP32
from ampfx._errors import UsageError, brief
from ampfx._torch.tensors import is_plain, local_part
from ampfx.kernels.step._batches import Rule, same_layout
from ampfx.optim import _coded_state

MOMENTS = {Rule.SGD: (), Rule.MOMENTUM: ("momentum_buffer",), Rule.ADAM: ("exp_avg", "exp_avg_sq"), Rule.ADAM_8BIT: ()}
"""Those that have the weight's shape."""
UNCORRECTED_STEP = 2.0**24
"""The count of an Adam without bias correction. There its corrections are 1, and fp32 stops counting."""


def counts_steps(rule: Rule, param: torch.Tensor) -> bool:
    """SGD has no count of its own, but the rounding of a half weight needs one that is saved with the optimizer."""
    return rule >= Rule.ADAM or param.dtype is not FP32


def check_state(rule: Rule, state: dict[str, Any], param: torch.Tensor) -> None:
    """Refuse state that torch's own step could not use. A kernel would read it, or past it, without a word."""
    names = (*MOMENTS[rule], "step") if rule >= Rule.ADAM else MOMENTS[rule]
    present = [name for name in names if state.get(name) is not None]
    problems = [f"{name} is missing" for name in names if present and name not in present]
    for name in (*MOMENTS[rule], "step"):
        if (value := state.get(name)) is None:
            continue
        if name == "step":
            count = value.item() if is_plain(value) and value.numel() == 1 and value.is_cpu else value
            is_count = (
                count.numel() == 1
                if torch.is_tensor(count)
                else isinstance(count, numbers.Real) and 0 <= float(count) < math.inf
            )
            problems += [] if is_count else [f"step is {brief(value)}"]
        elif not (isinstance(value, torch.Tensor) and value.is_floating_point() and value.layout is torch.strided):
            problems.append(f"{name} is {brief(value)}")
        elif value.shape != param.shape:
            problems.append(f"{name} is {tuple(value.shape)} and the weight is {tuple(param.shape)}")
        elif value.is_meta and not param.is_meta:
            problems.append(f"{name} is on the meta device")
    if rule is Rule.ADAM_8BIT and state:
        problems += filter(None, [_coded_state.problem_with(state, param), None if present else "step is missing"])
    elif rule is Rule.ADAM and _coded_state.CODES[0] in state:
        raise UsageError(
            "AdamW needs fp32 moments, but has been given AdamW8bit's. Load its adamw_state_dict() instead."
        )
    if problems:
        raise UsageError(
            f"Optimizer state must be whole and have its weight's shape, but {problems[0]}. Load the state that was "
            "saved with this model, or make a new optimizer."
        )


def missing_state(rule: Rule, state: dict[str, Any], param: torch.Tensor) -> dict[str, torch.Tensor]:
    """The entries that a weight's state lacks, or has in another dtype, device or layout than the kernels need."""
    check_state(rule, state, param)
    weight, made = local_part(param), {}
    step = state.get("step")
    # As with torch's fused=True, the count lives on the device, where a skipped step can leave it alone.
    if counts_steps(rule, param) and not (
        isinstance(step, torch.Tensor) and step.dtype is FP32 and step.device == weight.device
    ):
        made["step"] = (
            torch.zeros((), dtype=FP32, device=weight.device)
            if step is None
            else torch.as_tensor(step).to(weight.device, FP32)
        )
    if rule is Rule.ADAM_8BIT:
        made |= _coded_state.refitted(state, param) if state else _coded_state.as_entries(param, None)
    for name in MOMENTS[rule]:
        moment = state.get(name)
        if moment is None:
            made[name] = torch.zeros_like(param, dtype=FP32)
        elif not (moment.dtype is FP32 and moment.device == param.device and same_layout(local_part(moment), weight)):
            made[name] = torch.empty_like(param, dtype=FP32).copy_(moment)
    return made
