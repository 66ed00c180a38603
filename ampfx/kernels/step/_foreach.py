"""The step on torch's foreach and fused ops, for a GPU without Triton. Its launches do not grow with the tensors."""

from __future__ import annotations

import array
import itertools
import math
from collections.abc import Iterator, Sequence

import torch

from ampfx._dtypes import FP32
from ampfx._hardware import widest_dtype
from ampfx._torch.ops import add_to_all, copy_all, fused_adamw, fused_sgd, multiply_all, norm_of_each
from ampfx.kernels.step import _reference
from ampfx.kernels.step._batches import Gradients, Mode, Rule, Settings, Weights
from ampfx.kernels.step._rounding import hashed, round_with
from ampfx.kernels.step._table import upload

CHUNK = 1 << 25
"""Elements that are worked on at once, which bounds the fp32 temporaries."""

seed, update_scale = _reference.seed, _reference.update_scale


def _chunks(places: Sequence[int], tensors: list[torch.Tensor]) -> Iterator[list[int]]:
    chunk: list[int] = []
    size = 0
    for at in places:
        if chunk and size + tensors[at].numel() > CHUNK:
            yield chunk
            chunk, size = [], 0
        chunk.append(at)
        size += tensors[at].numel()
    yield chunk


def _as_rows(column: list[torch.Tensor], chunk: list[int]) -> list[torch.Tensor]:
    """Dense tensors as they lie in memory, so that all the tensors of one weight line up."""
    return [column[at].as_strided((column[at].numel(),), (1,)) for at in chunk] if column else []


def unscale(batch: Gradients, factor: torch.Tensor) -> torch.Tensor:
    if batch.mode is not Mode.READ and batch.targets[0].dtype is not FP32:
        return _reference.unscale(batch, factor)  # A foreach op would round the factor to half.
    if batch.mode is Mode.ADD:
        for chunk in _chunks(range(len(batch.sources)), batch.sources):
            sources = _as_rows(batch.sources, chunk)
            values = torch.cat(sources).float().mul_(factor).split(list(map(len, sources)))
            add_to_all(_as_rows(batch.targets, chunk), values)
    elif batch.mode is Mode.WRITE:
        if batch.sources[0] is not batch.targets[0]:
            copy_all(batch.targets, batch.sources)
        multiply_all(batch.targets, factor)
    results = batch.sources if batch.mode is Mode.READ else batch.targets
    return torch.stack(norm_of_each(results, widest_dtype(batch.device))).square()


def update(batch: Weights, settings: list[Settings], total: torch.Tensor) -> None:
    if batch.scales:
        _reference.update(batch, settings, total)
        return
    # Only CUDA's fused optimizers are known to honour `found_inf`. Elsewhere a step reads its outcome anyway.
    if not total.is_cuda and not math.isfinite(total.item()):
        return
    finite = total.isfinite()
    found_inf = finite.logical_not().float() if total.is_cuda else None
    if batch.steps:
        add_to_all(batch.steps, [finite.float()] * len(batch.steps))
    for group, places in itertools.groupby(range(len(batch.groups)), batch.groups.__getitem__):
        factor = _reference.clip_factor(total, settings[group].max_norm) * settings[group].sign
        for chunk in _chunks(list(places), batch.weights):
            _update_chunk(batch, chunk, settings[group], factor, found_inf)


def _update_chunk(
    batch: Weights, chunk: list[int], group: Settings, factor: torch.Tensor, found_inf: torch.Tensor | None
) -> None:
    weights = _as_rows(batch.weights, chunk)
    sizes, is_half = list(map(len, weights)), weights[0].dtype is not FP32
    wide: Sequence[torch.Tensor] = weights
    if is_half:  # There are no foreach ops on bits, so those work on one joined tensor.
        joined = torch.cat(weights).float()
        wide = joined.split(sizes)
    grads = torch.cat(_as_rows(batch.grads, chunk)).float().mul_(factor).split(sizes)
    if group.l2:
        add_to_all(grads, wide, alpha=group.l2)
    first, second = _as_rows(batch.first_moments, chunk), _as_rows(batch.second_moments, chunk)
    if batch.rule is Rule.ADAM:
        decay = (1 - group.decay) / group.lr if group.lr else 0.0
        numbers = {"beta1": group.beta1, "beta2": group.beta2, "eps": group.eps, "weight_decay": decay}
        steps = [batch.steps[at] for at in chunk]
        fused_adamw(wide, grads, first, second, [], steps, lr=group.lr, found_inf=found_inf, **numbers)
    else:
        momentum = group.beta1 if batch.rule is Rule.MOMENTUM else 0.0
        options = {"momentum": momentum, "nesterov": bool(group.nesterov), "found_inf": found_inf}
        fused_sgd(wide, grads, first, lr=group.lr, **options)
    if is_half:  # After a skipped step this writes back what was read, which needs no rounding.
        noise = _noise(sizes, torch.stack([batch.steps[at] for at in chunk]))
        copy_all(weights, round_with(joined, noise, weights[0].dtype).split(sizes))


def _noise(sizes: list[int], steps: torch.Tensor) -> torch.Tensor:
    """For tensors that lie end to end, each with its own places and its own count of steps."""
    counts = upload(array.array("q", sizes), steps.device)
    starts, steps = (
        each.int().repeat_interleave(counts, output_size=sum(sizes)) for each in (counts.cumsum(0) - counts, steps)
    )
    return hashed(torch.arange(sum(sizes), dtype=torch.int32, device=steps.device) - starts, steps)
