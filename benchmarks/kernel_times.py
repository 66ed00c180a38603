"""Time each of ampfx's Triton kernels on a GPU, beside a plain copy and torch's own kernel for the same work.

python benchmarks/kernel_times.py
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ampfx.kernels.layers.activation import ACTIVATION
from ampfx.kernels.layers.batch_norm import BATCH_NORM
from ampfx.kernels.layers.cross_entropy import ROW_LOSSES
from ampfx.kernels.layers.norm import norm
from ampfx.kernels.step import _triton
from ampfx.kernels.step._batches import Gradients, Mode, Rule, ScaleRule, Settings, Weights
from ampfx.kernels.step._moment_codes import zero_codes
from ampfx.tuning._measure import interleave, quartiles

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


class Sizes(NamedTuple):
    tensors: int
    elements: int
    """In each tensor."""
    rows: int
    classes: int
    calls: int
    """In one timing. They queue behind each other, as in a step, so the host's work hides behind the device's."""
    rounds: int


FULL = Sizes(tensors=100, elements=2_000_000, rows=8192, classes=50257, calls=5, rounds=11)
SMALL = Sizes(tensors=2, elements=1500, rows=2, classes=99, calls=1, rounds=2)


class Case(NamedTuple):
    ours: Callable[[], Any]
    torchs: Callable[[], Any]
    moved: int
    """The bytes that ours reads and writes."""


def _tensors(sizes: Sizes, dtype: torch.dtype) -> list[torch.Tensor]:
    return [torch.rand(sizes.elements, device="cuda").to(dtype) for _ in range(sizes.tensors)]


def _bytes(*columns: list[torch.Tensor]) -> int:
    return sum(tensor.nbytes for column in columns for tensor in column)


def _unscale(mode: Mode, dtype: torch.dtype, sizes: Sizes) -> Case:
    """torch's is the norm that clipping takes, after GradScaler's unscale if there is a scale. Both work on fp32."""
    sources, wide = _tensors(sizes, dtype), _tensors(sizes, F32)
    targets = sources if mode is Mode.READ or dtype is F32 else _tensors(sizes, F32)
    one, flag = torch.ones((), device="cuda"), torch.zeros((), device="cuda")

    def torchs() -> Any:
        if mode is not Mode.READ:
            torch._amp_foreach_non_finite_check_and_unscale_(wide, flag, one)
        return torch._foreach_norm(wide)

    moved = _bytes(sources) + {Mode.READ: 0, Mode.WRITE: 1, Mode.ADD: 2}[mode] * _bytes(targets)
    return Case(lambda: _triton.unscale(Gradients(mode, sources, targets), one), torchs, moved)


def _update(rule: Rule, dtype: torch.dtype, sizes: Sizes) -> Case:
    """torch's is its fused optimizer on fp32 weights."""
    batch = Weights(rule, _tensors(sizes, dtype), _tensors(sizes, BF16 if dtype is BF16 else F32))
    batch.groups, batch.first_moments = [0] * sizes.tensors, _tensors(sizes, F32)
    if rule >= Rule.ADAM:
        batch.second_moments = _tensors(sizes, F32)
    batch.steps = [torch.ones((), device="cuda") for _ in range(sizes.tensors)]
    if rule is Rule.ADAM_8BIT:
        codes = [zero_codes(1, sizes.elements, batch.device) for _ in batch.weights]
        batch.first_moments, batch.second_moments, batch.scales = map(list, zip(*codes, strict=True))
    settings, total = [Settings(1e-4, beta1=0.9, beta2=0.999, eps=1e-8)], torch.ones((), device="cuda").double()

    params = _tensors(sizes, F32)
    for param, grad in zip(params, _tensors(sizes, F32), strict=True):
        param.grad = grad
    kind = torch.optim.AdamW if rule >= Rule.ADAM else functools.partial(torch.optim.SGD, momentum=0.9)
    moved = 2 * _bytes(*batch.columns) - _bytes(batch.grads)
    return Case(lambda: _triton.update(batch, settings, total), kind(params, 1e-4, fused=True).step, moved)


def _seed(sizes: Sizes) -> Case:
    gradient, scale = torch.ones((), device="cuda"), torch.ones(3, device="cuda")
    return Case(lambda: _triton.seed(gradient, scale), lambda: gradient * gradient, 12)


def _update_scale(sizes: Sizes) -> Case:
    state, total, rule = (
        torch.ones(3, device="cuda"),
        torch.ones((), device="cuda").double(),
        ScaleRule(2, 0.5, 9, 1, 9),
    )
    theirs = torch.ones((), device="cuda"), torch.zeros((), device="cuda").int(), torch.zeros((), device="cuda")
    return Case(
        lambda: _triton.update_scale(state, total, rule), lambda: torch._amp_update_scale_(*theirs, 2, 0.5, 2000), 32
    )


def _cross_entropy(has_backward: bool, sizes: Sizes) -> Case:
    """torch's widens the logits first, as transformers does."""
    logits = torch.randn(sizes.rows, sizes.classes, device="cuda", dtype=BF16, requires_grad=has_backward)
    labels = torch.randint(sizes.classes, (sizes.rows,), device="cuda")
    if ROW_LOSSES.kernels_for((logits, labels, -100, 0.0)) is None:
        raise RuntimeError("the kernel failed its first-use check")

    def run(losses: torch.Tensor) -> Any:
        return torch.autograd.grad(losses.sum(), logits) if has_backward else losses

    return Case(
        lambda: run(ROW_LOSSES(logits, labels, -100, 0.0)),
        lambda: run(F.cross_entropy(logits.float(), labels, reduction="none")),
        logits.nbytes * (3 if has_backward else 1),
    )


def _layer(name: str, sizes: Sizes) -> Case:
    """Forward and backward. torch's are the ops that it stands for, in bf16."""
    x, other = (torch.randn(sizes.rows, 1024, device="cuda", dtype=BF16, requires_grad=True) for _ in range(2))
    row, image = torch.ones(1024, device="cuda", requires_grad=True), x.view(-1, 2, 2, 256).permute(0, 3, 1, 2)
    ours, torchs = {
        "norm": (
            lambda: norm(x, row, other, row, row, (1024,), 1e-5, True, BF16, None, BF16, 0.1)[0],
            lambda: F.layer_norm(other + F.dropout(x, 0.1), (1024,), *[row.to(BF16)] * 2),
        ),
        "activation": (lambda: ACTIVATION(x, None, other, "silu"), lambda: F.silu(x) * other),
        "batchnorm": (
            lambda: BATCH_NORM(image, row[:256], row[256:512], None, 1e-5, math.inf)[0],
            lambda: F.batch_norm(image, None, None, row[:256], row[256:512], True).relu_(),
        ),
    }[name]
    grad = torch.randn_like(torchs())

    def both_ways(forward: Callable[[], torch.Tensor]) -> Callable[[], Any]:
        return lambda: torch.autograd.grad(forward(), (x, other, row), grad, allow_unused=True)

    return Case(both_ways(ours), both_ways(torchs), 8 * x.nbytes)  # Each moves eight such tensors.


CASES: dict[str, Callable[[Sizes], Case]] = {
    "update: Adam, bf16": functools.partial(_update, Rule.ADAM, BF16),
    "update: Adam, fp16": functools.partial(_update, Rule.ADAM, F16),
    "update: Adam, fp32": functools.partial(_update, Rule.ADAM, F32),
    "update: 8-bit Adam, fp32": functools.partial(_update, Rule.ADAM_8BIT, F32),
    "update: 8-bit Adam, bf16": functools.partial(_update, Rule.ADAM_8BIT, BF16),
    "update: SGD, bf16": functools.partial(_update, Rule.MOMENTUM, BF16),
    "unscale: check bf16": functools.partial(_unscale, Mode.READ, BF16),
    "unscale: fp32 in place": functools.partial(_unscale, Mode.WRITE, F32),
    "unscale: fp16 to fp32": functools.partial(_unscale, Mode.WRITE, F16),
    "unscale: add fp16 to fp32": functools.partial(_unscale, Mode.ADD, F16),
    "seed": _seed,
    "update_scale": _update_scale,
    "cross-entropy: forward": functools.partial(_cross_entropy, False),
    "cross-entropy: both ways": functools.partial(_cross_entropy, True),
    **{f"{name}: both ways": functools.partial(_layer, name) for name in ("norm", "activation", "batchnorm")},
}


def _time(case: Case, sizes: Sizes) -> dict[str, float]:
    source, target = (torch.ones(sizes.tensors * sizes.elements, device="cuda") for _ in range(2))
    once = {"ours": case.ours, "torch": case.torchs, "copy": lambda: target.copy_(source)}
    works = {name: lambda work=work: [work() for _ in range(sizes.calls)] for name, work in once.items()}
    interleave(works, 1, "cuda", lambda: None)
    times = interleave(works, sizes.rounds, "cuda", lambda: None)
    seconds = {name: quartiles(each)["median"] / sizes.calls for name, each in times.items()}
    ratios = [peer / own for peer, own in zip(times["torch"], times["ours"], strict=True)]
    return {
        "ms": 1000 * seconds["ours"],
        "GB/s": case.moved / seconds["ours"] / 1e9,
        "copy, GB/s": 2 * source.nbytes / seconds["copy"] / 1e9,
        "torch, ms": 1000 * seconds["torch"],
        "speed against torch": quartiles(ratios)["median"],
    }


def measure_kernels(sizes: Sizes) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each kernel's name with its figures, or with {"error": ...}."""
    for name, make in CASES.items():
        try:
            yield name, _time(make(sizes), sizes)
        except Exception as error:  # One kernel's failure is a result too.
            yield name, {"error": f"{type(error).__name__}: {error}".splitlines()[0]}


if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("This times kernels on a GPU, but torch finds none. benchmarks/speed.py needs none.")
    for kernel, figures in measure_kernels(FULL):
        print(kernel, {key: round(value, 3) if isinstance(value, float) else value for key, value in figures.items()})
