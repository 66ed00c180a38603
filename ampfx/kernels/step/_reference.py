"""The step in plain torch ops: the definition that the other kernels are tested against, and the fallback.

The small functions are the nodes of the unfused step graph. `unscale` and `update` are their compositions.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from ampfx._dtypes import HALF
from ampfx._hardware import widest_dtype
from ampfx.kernels.step._batches import (
    CLEAN_STEPS,
    CLIP_EPS,
    SCALE,
    Gradients,
    Mode,
    Rule,
    ScaleRule,
    Settings,
    Weights,
    memory_order,
)
from ampfx.kernels.step._moment_codes import LARGEST_GRADIENT, Codes, decode, encode
from ampfx.kernels.step._rounding import rounded_like


class Stepped(NamedTuple):
    """A weight's values after the rule, before anything is written."""

    weight: torch.Tensor
    first_moment: torch.Tensor | None = None
    second_moment: torch.Tensor | None = None
    scales: torch.Tensor | None = None


def seed(gradient: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return gradient * scale[SCALE]


def multiply(batch: Gradients, factor: torch.Tensor) -> list[torch.Tensor]:
    """Each gradient times the factor, in fp32 at least."""
    values = [source.float() if source.dtype in HALF else source for source in batch.sources]
    return values if batch.mode is Mode.READ else [value * factor for value in values]


def accumulate(batch: Gradients, values: list[torch.Tensor]) -> list[torch.Tensor]:
    """Write or add the values to their targets, and return the results."""
    if batch.mode is Mode.ADD:
        return [target.add_(value) for target, value in zip(batch.targets, values, strict=True)]
    if batch.mode is Mode.WRITE:
        for target, value in zip(batch.targets, values, strict=True):
            target.copy_(value)
    return values


def sum_squares(batch: Gradients, values: list[torch.Tensor]) -> torch.Tensor:
    wide = widest_dtype(batch.device)
    return torch.stack([torch.linalg.vector_norm(value, dtype=wide) for value in values]).square()


def unscale(batch: Gradients, factor: torch.Tensor) -> torch.Tensor:
    return sum_squares(batch, accumulate(batch, multiply(batch, factor)))


def clip_factor(total: torch.Tensor, max_norm: float) -> torch.Tensor:
    return (max_norm / (total.sqrt() + CLIP_EPS)).clamp(max=1.0).float()


def clip(batch: Weights, settings: list[Settings], total: torch.Tensor) -> list[torch.Tensor]:
    """The fp32 gradients that the rule sees."""
    factors = {
        group: clip_factor(total, settings[group].max_norm) * settings[group].sign for group in set(batch.groups)
    }
    return [grad.float() * factors[group] for grad, group in zip(batch.grads, batch.groups, strict=True)]


def apply_rule(batch: Weights, settings: list[Settings], grads: list[torch.Tensor]) -> list[Stepped]:
    results = []
    for at, (weight, clipped) in enumerate(zip(map(torch.Tensor.float, batch.weights), grads, strict=True)):
        group = settings[batch.groups[at]]
        grad = clipped.add(weight, alpha=group.l2) if group.l2 else clipped
        if batch.rule is Rule.SGD:
            results.append(Stepped(weight.add(grad, alpha=-group.lr)))
        elif batch.rule is Rule.MOMENTUM:
            velocity = grad.add(batch.first_moments[at], alpha=group.beta1)
            direction = grad.add(velocity, alpha=group.beta1) if group.nesterov else velocity
            results.append(Stepped(weight.add(direction, alpha=-group.lr), velocity))
        else:
            step = batch.steps[at].to(widest_dtype(batch.device)) + 1
            first, second = _moments(batch, at)
            grad = grad.clamp(-LARGEST_GRADIENT, LARGEST_GRADIENT) if batch.scales else grad
            first = first.lerp(grad, 1 - group.beta1)
            second = (second * group.beta2).addcmul_(grad, grad, value=1 - group.beta2)
            denominator = second.sqrt().mul_((1 - group.beta2**step).rsqrt().float()).add_(group.eps)
            change = (first / denominator).mul_((-group.lr / (1 - group.beta1**step)).float())
            state: tuple[torch.Tensor, ...] = first, second
            if batch.scales:
                shape = batch.first_moments[at].shape
                first, second = (each.permute(memory_order(batch.weights[at])).reshape(shape) for each in state)
                state = encode(first, second, step, group.eps)
            results.append(Stepped(change.add_(weight, alpha=group.decay), *state))
    return results


def _moments(batch: Weights, at: int) -> tuple[torch.Tensor, ...]:
    moments, weight = (batch.first_moments[at], batch.second_moments[at]), batch.weights[at]
    if not batch.scales:
        return moments
    decoded = decode(Codes(*moments, batch.scales[at]))
    return tuple(each.contiguous().as_strided(weight.shape, weight.stride()) for each in decoded)


def write_weights(batch: Weights, stepped: list[Stepped], total: torch.Tensor) -> None:
    """Write the weights and the optimizer's state, unless the step is skipped."""
    finite = total.isfinite()
    for at, result in enumerate(stepped):
        if batch.weights[at].dtype in HALF:
            result = result._replace(weight=rounded_like(batch.weights[at], result.weight, batch.steps[at] + 1))
        columns = batch.weights, batch.first_moments, batch.second_moments, batch.scales
        for column, value in zip(columns, result, strict=True):
            if value is not None:
                column[at].copy_(torch.where(finite, value, column[at]))
        if batch.steps:
            batch.steps[at].add_(finite)


def update(batch: Weights, settings: list[Settings], total: torch.Tensor) -> None:
    for at in range(len(batch.weights)):  # One weight at a time, so that the temporaries stay small.
        weights, grads, first, second, steps, scales = (column[at : at + 1] for column in batch.columns)
        groups = batch.groups[at : at + 1]
        one = Weights(batch.rule, weights, grads, first, second, steps, groups, scales)
        write_weights(one, apply_rule(one, settings, clip(one, settings, total)), total)


def update_scale(scale: torch.Tensor, total: torch.Tensor, rule: ScaleRule) -> torch.Tensor:
    finite = total.isfinite()
    clean = torch.where(finite, scale[CLEAN_STEPS] + 1, 0)
    grow = clean >= rule.growth_interval
    wide = scale[SCALE].to(total.dtype)
    # A scale that was set beyond a limit moves back towards it, and is never pushed the wrong way.
    grown = torch.maximum(wide, (wide * rule.growth_factor).clamp(max=rule.max_scale))
    reduced = torch.minimum(wide, (wide * rule.backoff_factor).clamp(min=rule.min_scale))
    new = torch.where(finite, torch.where(grow, grown, wide), reduced).float()
    return torch.stack([new, new.to(total.dtype).reciprocal().float(), torch.where(grow, 0, clean)])
