"""Count what mixed precision adds to a training step on a GPU: launches, bytes moved and host reads. It needs no GPU.

    python benchmarks/counts.py

Counted is all between one backward and the next forward: the casts of weights and gradients, unscale, check, clip,
AdamW and the scale's update. The real code runs on small CPU tensors, as many as the model has, and ampfx's Triton
launches are recorded and not made. A torch op counts as one launch; a foreach or fused op takes several on a GPU, so
torch's figure is a lower bound. Each op is taken to read or write each of its tensors once.
"""

from __future__ import annotations

import collections
import warnings
from collections.abc import Callable
from typing import Any
from unittest import mock

import more_workloads
import torch
from rich import box
from rich.console import Console
from rich.table import Table
from run import SUITES
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ampfx
from ampfx.kernels import _table, _triton
from ampfx.kernels._batches import Mode
from ampfx.passes import _lower_step

SIZE = 4096  # Elements in each tensor that stands for a parameter.
_TARGET_PASSES = {Mode.READ: 0, Mode.WRITE: 1, Mode.ADD: 2}
_NO_WORK = ("empty", "empty_like", "empty_strided", "detach", "lift_fresh")


def _bytes(*tensors: Any) -> int:
    return sum(each.nbytes for each in tree_leaves(tensors) if torch.is_tensor(each) and each.numel() == SIZE)


class Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: collections.Counter[str] = collections.Counter()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = op(*args, **kwargs or {}), op.__name__.partition(".")[0]
        if name == "_local_scalar_dense":
            self.counts["host reads"] += 1
        elif op.namespace == "aten" and not op.is_view and name not in _NO_WORK:
            pairs = zip(args, op._schema.arguments, strict=False)
            written = [value for value, spec in pairs if spec.alias_info and spec.alias_info.is_write]
            if name == "_fused_adamw_":  # It writes the gradients only if it has to unscale them.
                del written[1]
            self.counts.update(launches=1, bytes=_bytes(args, written or result))
        return result


class RecordedTriton:
    """Runs the real launch code."""

    name, missing = "Triton", ""

    def __init__(self, counts: collections.Counter[str]) -> None:
        self._counts = counts

    def seed(self, gradient: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        _triton.seed(gradient, scale)
        return gradient

    def unscale(self, batch: Any, factor: torch.Tensor) -> torch.Tensor:
        self._counts["bytes"] += _bytes(batch.sources) + _TARGET_PASSES[batch.mode] * _bytes(batch.targets)
        squares = _triton.unscale(batch, factor)
        squares.numpy().fill(0)
        return squares

    def update(self, batch: Any, settings: Any, total: torch.Tensor) -> None:
        state = batch.weights, batch.rests, batch.first_moments, batch.second_moments
        self._counts["bytes"] += _bytes(batch.grads) + 2 * _bytes(state)
        _triton.update(batch, settings, total)

    def update_scale(self, scale: torch.Tensor, total: torch.Tensor, rule: Any) -> torch.Tensor:
        _triton.update_scale(scale, total, rule)
        return scale


class _GivesGradients(torch.autograd.Function):
    """Stands for the model: it reads half weights and gives them half gradients, at no counted cost."""

    @staticmethod
    def forward(ctx: Any, *weights: torch.Tensor) -> torch.Tensor:
        ctx.dtype, ctx.count = weights[0].dtype, len(weights)
        return torch.empty(())

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(torch.frombuffer(bytearray(2 * SIZE), dtype=ctx.dtype) for _ in range(ctx.count))


def _step(variant: str, tensors: int, dtype: torch.dtype) -> Callable[[], None]:
    model = nn.ParameterList(torch.rand(SIZE) for _ in range(tensors))
    params = list(model.parameters())
    optimizer = torch.optim.AdamW(params, fused=variant == "torch.amp")
    if variant == "torch.amp":
        scaler: Any = torch.amp.GradScaler("cpu", enabled=dtype is torch.float16)
    else:
        scaler = ampfx.transform(model, variant, dtype=dtype)[1]

    def step(model: nn.Module = model) -> None:
        loss = _GivesGradients.apply(*[param.to(dtype) for param in params])
        if variant == "torch.amp":
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
            scaler.step(optimizer)
            scaler.update()
        else:
            scaler.backward(loss)
            scaler.step(optimizer, max_grad_norm=1.0)
        optimizer.zero_grad()

    return step


def count(variant: str, tensors: int, dtype: torch.dtype) -> dict[str, int]:
    """For one step after the first. Bytes are for each parameter; a table's upload counts as a launch."""
    counter = Counter()
    counts, upload = counter.counts, _table.upload

    def counted_upload(*args: Any) -> torch.Tensor:
        counts["launches"] += 1
        return upload(*args)

    with (
        mock.patch.object(_lower_step, "kernels_for", return_value=RecordedTriton(counts)),
        mock.patch.object(_triton, "launch", side_effect=lambda *args, **options: counts.update(launches=1)),
        mock.patch.object(_table, "upload", counted_upload),
    ):
        _lower_step.compiled.cache_clear()
        try:
            step = _step(variant, tensors, dtype)
            step()
            counts.clear()
            with counter:
                step()
        finally:
            _lower_step.compiled.cache_clear()
    return {
        "launches": counts["launches"],
        "bytes": counts["bytes"] // (tensors * SIZE),
        "host reads": counts["host reads"],
    }


def main() -> None:
    warnings.filterwarnings("ignore", "ampfx: this CPU has no native")
    with torch.device("meta"):
        tensors = {name: len(list(getattr(more_workloads, name)()[0].parameters())) for name in SUITES["full"]}
    headings = (f"launches\n{name}\n({number} tensors)" for name, number in tensors.items())
    table = Table("", *headings, "bytes a\nparameter", "host\nreads", box=box.SIMPLE_HEAD)
    for name, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16)):
        for variant in ("torch.amp", "O1", "O2"):
            found = [count(variant, number, dtype) for number in tensors.values()]
            cells = *(each["launches"] for each in found), found[0]["bytes"], found[0]["host reads"]
            table.add_row(f"{variant} {name}", *map(str, cells))
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
