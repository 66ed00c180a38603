"""Small inputs on which a kernel is tried, against its reference, before it touches a model."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Iterable
from typing import Any

import torch

from ampfx._dtypes import FP32
from ampfx._hardware import widest_dtype
from ampfx.kernels.step import _reference
from ampfx.kernels.step._batches import Gradients, Kernels, Mode, Rule, ScaleRule, Settings, Weights
from ampfx.kernels.step._moment_codes import encode

_SIZES = (4099, 3)  # Whole blocks, a tail, and a second tensor.
_CODED_SHAPES = ((17, 144), (9, 131))  # Aligned and odd rows, each with a second, short group.


def check(kernels: Kernels, operation: str, variant: tuple[Any, ...], device: torch.device) -> None:
    """Raise if this variant of an operation does not compile, or differs from the reference."""
    for poison in (0.0, float("inf")):
        inputs = _inputs(operation, variant, device, poison)
        expected_inputs = copy.deepcopy(inputs)
        want = _results(_reference, operation, expected_inputs)
        for got, expected in zip(_results(kernels, operation, inputs), want, strict=True):
            # One unit in the last place of a half result; far less for fp32.
            tolerance = max(torch.finfo(expected.dtype).eps, 1e-5)
            if not torch.allclose(got, expected, rtol=tolerance, atol=1e-6, equal_nan=True):
                raise ArithmeticError("its result differs from the reference's")
        if operation == "update":
            _check_rounding(inputs[0], expected_inputs[0])


def _check_rounding(got: Weights, want: Weights) -> None:
    """Most roundings must agree. An fp32 value that differs in its last place may move a weight, a code or a scale."""
    for name in ("weights", "first_moments", "second_moments", "scales") if got.scales else ("weights",):
        one, other = (torch.cat([each.flatten().float() for each in getattr(batch, name)]) for batch in (got, want))
        if torch.isclose(one, other, rtol=1e-4).float().mean() < 0.97:
            raise ArithmeticError(f"it rounds its {name.replace('_', ' ')} otherwise than the reference")


def _values(
    device: torch.device, phase: float, dtype: torch.dtype = FP32, sizes: Iterable[int] = _SIZES
) -> list[torch.Tensor]:
    return [torch.arange(size, device=device, dtype=FP32).add(phase).sin().to(dtype) for size in sizes]


def _inputs(operation: str, variant: tuple[Any, ...], device: torch.device, poison: float) -> tuple[Any, ...]:
    scale = torch.tensor([8.0, 0.125, 1.0], dtype=FP32, device=device)
    total = torch.tensor(9.0 + poison, dtype=widest_dtype(device), device=device)
    if operation == "seed":
        return _values(device, 1)[0], scale
    if operation == "update_scale":
        return scale, total, ScaleRule(2.0, 0.5, 2, 1.0, 64.0)
    if operation == "unscale":
        mode, source_dtype, target_dtype = variant
        sources = _values(device, 1, source_dtype)
        sources[0][1500] += poison
        in_place = mode is not Mode.ADD and source_dtype is target_dtype
        return Gradients(mode, sources, sources if in_place else _values(device, 2, target_dtype)), scale[1]
    rule, weight_dtype, grad_dtype = variant
    sizes = list(map(math.prod, _CODED_SHAPES)) if rule is Rule.ADAM_8BIT else _SIZES
    values = functools.partial(_values, device, sizes=sizes)
    batch = Weights(rule, values(1, weight_dtype), values(2, grad_dtype), groups=[0, 1])
    if rule is not Rule.SGD:
        batch.first_moments = values(3)
    if rule >= Rule.ADAM:
        batch.second_moments = [value.abs() + 0.1 for value in values(4)]
    if rule >= Rule.ADAM or weight_dtype is not FP32:
        batch.steps = [torch.full((), 2.0, dtype=FP32, device=device) for _ in sizes]
    if rule is Rule.ADAM_8BIT:
        moments = zip(batch.first_moments, batch.second_moments, _CODED_SHAPES, strict=True)
        codes = [encode(first.view(shape), second.view(shape), batch.steps[0]) for first, second, shape in moments]
        batch.first_moments, batch.second_moments, batch.scales = map(list, zip(*codes, strict=True))
    settings = Settings(
        lr=0.1, l2=0.1, decay=0.99 if rule >= Rule.ADAM else 1.0, beta1=0.9, beta2=0.99, eps=1e-8, max_norm=1.5
    )
    # The second group takes the other side of each branch: no weight decay, no clipping, maximize and Nesterov.
    others = settings._replace(l2=0.0, decay=1.0, sign=-1.0, nesterov=1.0, max_norm=math.inf)
    return batch, [settings, others], total


def _results(kernels: Kernels, operation: str, inputs: tuple[Any, ...]) -> list[torch.Tensor]:
    result, batch = getattr(kernels, operation)(*inputs), inputs[0]
    if isinstance(batch, Weights):
        return [*batch.weights, *batch.steps, *([] if batch.scales else batch.first_moments + batch.second_moments)]
    return [result, *batch.targets] if isinstance(batch, Gradients) else [result]
