"""Counts what a training step asks of a GPU, on the null GPU, and estimates from that how long an H100 is busy.

A kernel is taken to last the longest of 2 microseconds, its bytes at the memory's speed, and its work at the rate of
its kind. Its bytes are the sizes of its operands and results: what it would move if no cache held anything.
"""

from __future__ import annotations

import collections
import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import peers
import torch
import triton
from null_gpu import counters, ops
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from ampfx.cli import _factory
from ampfx.kernels.runtime._fused_op import FusedOp
from ampfx.kernels.runtime._replay import Replayed
from ampfx.kernels.step import _samples, _triton
from ampfx.kernels.step._batches import Gradients, Mode, Weights
from ampfx.tuning import _measure

_SHORTEST, _BYTES_A_SECOND = 2e-6, 2.7e12
_TFLOPS = {
    "matmul": 650,
    "FP8 matmul": 1200,
    "matmul of an odd size": 125,
    "matmul of a size that is no multiple of 8": 250,
    "attention": 300,
    "convolution": 327,  # ResNet-50's take 9.6 ms for 128 images.
}
STEPS_UNTIL_RECORDED = 8
"""After these further steps, ampfx launches the same kernels from scripts, where they could not be counted."""
_ONLY_WRITE = ("copy_", "_foreach_copy_", "fill_", "zero_", "_foreach_zero_")
_LOOKUPS = ("index_select", "gather", "index")
_READ_TWICE = {  # Once for sums over the rows, and once to write.
    "native_batch_norm": 1,
    **dict.fromkeys(("native_batch_norm_backward", "native_layer_norm_backward", "_fused_rms_norm_backward"), 2),
}
_TARGET_PASSES = {Mode.READ: 0, Mode.WRITE: 1, Mode.ADD: 2}


class Work(NamedTuple):
    """What one op or kernel does."""

    name: str
    bytes: float
    launches: int = 1
    flops: float = 0

    @property
    def seconds(self) -> float:
        computing = self.flops and self.flops / _TFLOPS[self.name] / 1e12
        return max(self.launches * _SHORTEST, self.bytes / _BYTES_A_SECOND, computing)


def size_of(*values: Any) -> int:
    """The bytes of all the tensors among some values. A broadcast dimension counts once."""
    return sum(
        torch.Size(size for size, stride in zip(each.shape, each.stride(), strict=True) if stride).numel()
        * each.itemsize
        for each in tree_leaves(values)
        if isinstance(each, torch.Tensor)
    )


def _op_bytes(op: Any, given: dict[str, Any], result: Any) -> int:
    name, schema = op.overloadpacket.__name__, op._schema
    if name in _LOOKUPS:
        return 2 * size_of(result)
    total = (0 if schema.is_mutable else size_of(result)) + size_of([*given.values()][: _READ_TWICE.get(name, 0)])
    for argument in schema.arguments:
        is_written = argument.alias_info is not None and argument.alias_info.is_write
        if argument.name == "grads" and given.get("grad_scale") is None:
            is_written = False  # A fused optimizer writes them only if it has to unscale them.
        is_read = not (is_written and (argument.is_out or name in _ONLY_WRITE))
        is_read &= not (argument.name == "self" and given.get("beta") == 0)
        total += (is_read + is_written) * size_of(given.get(argument.name))
    return total


def _work_of(op: Any, args: Any, kwargs: dict[str, Any], result: Any, launches: int) -> Work:
    name = op.overloadpacket.__name__
    given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
    moved, formula = _op_bytes(op, given, result), flop_registry.get(getattr(torch.ops.aten, name.removesuffix("_")))
    if name == "_grouped_mm":  # Each row meets one expert.
        flops = 2 * args[0].numel() * args[1].shape[-1]
    elif formula is None:
        return Work(name, moved, launches) if launches else Work(name, 0, 0)
    else:
        flops = formula(*(each for each in args if not isinstance(each, torch.dtype)), out_val=result)
    if "attention" in name:
        return Work("attention", moved, 1, flops / (2 if given.get("is_causal") else 1))
    if "convolution" in name:
        return Work("convolution", moved, 1, flops)
    one, other = args[1:3] if "add" in name else args[:2]
    sizes = (*one.shape[-2:], other.shape[-1])
    if one.itemsize == 1:
        kind = "FP8 matmul"
    elif any(size % 2 for size in sizes):
        kind = "matmul of an odd size"
    else:
        kind = "matmul of a size that is no multiple of 8" if any(size % 8 for size in sizes) else "matmul"
    return Work(kind, moved, 1, flops)


def _batch_bytes(batch: Gradients | Weights) -> int:
    """For ampfx's kernels that reach their tensors through a table."""
    if isinstance(batch, Gradients):
        return size_of(batch.sources) + _TARGET_PASSES[batch.mode] * size_of(batch.targets)
    return 2 * size_of(batch.columns) - size_of(batch.grads)


@contextlib.contextmanager
def _work_counted() -> Iterator[list[Work]]:
    """Collects the work of each of torch's ops, ampfx's kernels and Inductor's."""
    done: list[Work] = []

    def counting(owner: Any, name: str, measure: Callable[..., Work]) -> Any:
        original = getattr(owner, name)
        return mock.patch.object(
            owner, name, lambda *args, **kwargs: (done.append(measure(*args)), original(*args, **kwargs))[1]
        )

    def of_inductor(kernel: Any, *args: Any) -> Work:
        name = kernel.fn.__name__.rstrip("0123456789_").partition("fused_")[2]
        return Work(f"Inductor: {name}", 1e9 * kernel.inductor_meta.get("kernel_num_gb", size_of(args) / 1e9))

    def of_triton(kernel: Any, *args: Any) -> Work:
        return Work(f"Triton: {kernel.__name__}", 0 if ".step." in kernel.__module__ else size_of(args))

    with (
        mock.patch.object(ops, "observers", [lambda *call: done.append(_work_of(*call))]),
        counting(_triton, "unscale", lambda batch, *others: Work("Triton: unscale", _batch_bytes(batch), 0)),
        counting(_triton, "update", lambda batch, *others: Work("Triton: update", _batch_bytes(batch), 0)),
        mock.patch("ampfx.kernels.runtime._triton.COMPILED", mock.MagicMock(get=lambda key: None)),
        mock.patch.object(Replayed, "__call__", lambda self, device, *args: self.function(*args)),
        counting(triton.JITFunction, "run", of_triton),
        counting(CachingAutotuner, "run", of_inductor),
    ):
        yield done


def _passes(*args: Any) -> None:
    """A check that finds nothing. A mock would keep its arguments, and so a batch of logits."""


def _with_cudnn(step: Callable[[], None]) -> Callable[[], None]:
    """A compiler then expects cuDNN's layouts. Eagerly, torch would also give it batchnorm, which has no stand-in."""

    def run() -> None:
        torch.backends.cudnn.enabled = True
        step()
        torch.backends.cudnn.enabled = False

    return run


def _figures(done: list[Work]) -> dict[str, Any]:
    kernels: dict[str, list[float]] = collections.defaultdict(lambda: [0.0, 0])
    for work in filter(lambda work: work.seconds, done):
        kernels[work.name][0] += work.seconds
        kernels[work.name][1] += work.launches
    totals = {name: sum(getattr(work, name) for work in done) for name in ("bytes", "launches", "flops")}
    return totals | {"device_seconds": sum(work.seconds for work in done), "kernels": kernels}


@mock.patch.object(_samples, "check", _passes)  # The kernels compute nothing here, and would fail their checks.
@mock.patch.object(FusedOp, "check", _passes)
@torch._inductor.config.patch(benchmark_kernel=True)  # It then records each kernel's bytes.
def count(
    build: Callable[[], _factory.Sample], names: list[str], dtype: torch.dtype, rounds: int
) -> tuple[dict[str, dict[str, Any]], dict[str, list[float]]]:
    """Each variant's counts for one step after the first few, and its host's seconds in each round."""
    torch.set_num_threads(1)  # Idle threads spin, which would count as host time.
    counts, steps = {}, {}
    ops.install(floats=False)
    torch.backends.cuda.enable_cudnn_sdp(True)  # As on an H100.
    sample = build()
    for name in names:
        print(f"  {name}", file=sys.stderr)
        before = _measure.live_bytes("cuda")
        # Nothing is computed here, so `transform`'s checks of the weights' range must read "no".
        with counters.flags_read_as(False):
            steps[name] = peers.make(name, sample.model, sample.training_loss, "cuda", dtype).step
        if any(word in peers.PEERS.get(name, name) for word in ("compiled", "inductor", "overhead")):
            steps[name] = _with_cudnn(steps[name])
        for _ in range(_measure.WARM_UP_STEPS):
            steps[name]()
        held = _measure.live_bytes("cuda") - before
        with _work_counted() as done:
            peak = held + _measure.transient_bytes(steps[name], "cuda")
        with counters.counted() as counted:  # Apart, since torch's formula for attention's work reads its lengths.
            steps[name]()
        counts[name] = _figures(done) | {"waits": counted.waits, "peak_bytes": peak}
    ops.uninstall()

    seconds: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(STEPS_UNTIL_RECORDED + rounds):
        for name, step in steps.items():
            started = time.process_time()
            step()
            seconds[name].append(time.process_time() - started)
    return counts, {name: each[STEPS_UNTIL_RECORDED:] for name, each in seconds.items()}
