"""Count what a whole training step asks of a GPU. It runs on the null GPU, so it needs none, and times no kernel.

    python benchmarks/counts.py                       # GPT-2 124M, BERT-base and a 1B Llama
    python benchmarks/counts.py gpt2 --variants autocast O2
    python benchmarks/counts.py llama_1b --variants O2 --adamw-8bit --lazy-logits --activation-memory 0.5
    python benchmarks/counts.py llama_wide --variants torchao-tensorwise O2-compiled --fp8

A step is forward, backward, clipping and AdamW, through torch's real CUDA host code and Triton's real launcher.

  launches     kernels, copies and fills
  GB moved     the sizes of each kernel's operands and results: what it would move if no cache held anything
  TFLOP        the work of matmuls and attention
  in FP8       the share of that work
  host waits   the times that the host would stop until the device is idle
  host time    processor time, with launches that return at once; the median of interleaved steps
  peak         what the variant keeps between steps, and the most that one step adds, by torch's CUDA allocator
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text
from run import BUILT_IN, find_factory
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from ampfx.cli import _factory, _measure, _variants
from ampfx.kernels.runtime._fused_op import FusedOp
from ampfx.kernels.step import _samples
from ampfx.kernels.step._batches import Gradients, Mode, Weights

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from null_gpu import launch

WORKLOADS = ("gpt2_124m", "bert_base", "llama_1b")
VARIANTS = ("autocast", "autocast-compiled", "O1", "O2", "O1-compiled", "O2-compiled")
PEERS = {"liger": "autocast", "torchao-tensorwise": "autocast-compiled", "torchao-rowwise": "autocast-compiled"}
"""Other libraries, each with the variant to which it adds its layers."""
_ONLY_WRITE = ("copy_", "_foreach_copy_", "fill_", "zero_", "_foreach_zero_")
_TARGET_PASSES = {Mode.READ: 0, Mode.WRITE: 1, Mode.ADD: 2}


def size_of(*values: Any) -> int:
    """The bytes of all the tensors among some values. A broadcast dimension counts once."""
    return sum(
        torch.Size(size for size, stride in zip(each.shape, each.stride(), strict=True) if stride).numel()
        * each.itemsize
        for each in tree_leaves(values)
        if isinstance(each, torch.Tensor)
    )


def op_bytes(op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    name, schema = op.overloadpacket.__name__, op._schema
    given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
    total = 0 if schema.is_mutable else size_of(result)
    for argument in schema.arguments:
        is_written = argument.alias_info is not None and argument.alias_info.is_write
        if argument.name == "grads" and given.get("grad_scale") is None:
            is_written = False  # A fused optimizer writes them only if it has to unscale them.
        is_read = not (is_written and (argument.is_out or name in _ONLY_WRITE))
        total += (is_read + is_written) * size_of(given.get(argument.name))
    return total


def batch_bytes(batch: Gradients | Weights) -> int:
    """For ampfx's kernels that reach their tensors through a table."""
    if isinstance(batch, Gradients):
        return size_of(batch.sources) + _TARGET_PASSES[batch.mode] * size_of(batch.targets)
    return 2 * size_of(batch.columns) - size_of(batch.grads)


@contextlib.contextmanager
def bytes_counted() -> Iterator[tuple[list[float], Counter[bool]]]:
    """Collects the bytes of each of torch's ops, ampfx's kernels and Inductor's, and FLOPs by FP8 or not."""
    from null_gpu import ops
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    from ampfx.kernels.layers.cross_entropy import _triton as cross_entropy
    from ampfx.kernels.step import _triton

    moved: list[float] = []
    flops: Counter[bool] = Counter()

    def counting(owner: Any, name: str, measure: Callable[..., float]) -> Any:
        original = getattr(owner, name)
        return mock.patch.object(
            owner, name, lambda *args, **kwargs: (moved.append(measure(*args)), original(*args, **kwargs))[1]
        )

    def observe(op: Any, args: Any, kwargs: Any, result: Any, launches: int) -> None:
        moved.append(op_bytes(op, args, kwargs, result) if launches else 0)
        formula = flop_registry.get(op.overloadpacket) if launches else None
        if formula is not None:
            operands = (each for each in args if not isinstance(each, torch.dtype))
            flops[args[0].itemsize == 1] += formula(*operands, out_val=result)

    with (
        mock.patch.object(ops, "observers", [observe]),
        counting(_triton, "unscale", lambda batch, *others: batch_bytes(batch)),
        counting(_triton, "update", lambda batch, *others: batch_bytes(batch)),
        counting(cross_entropy, "launch", size_of),
        counting(CachingAutotuner, "run", lambda kernel, *args: 1e9 * kernel.inductor_meta["kernel_num_gb"]),
    ):
        yield moved, flops


def make(name: str, sample: _factory.Sample, dtype: torch.dtype) -> _variants.Variant:
    """Liger's layers patch transformers, so run that variant alone."""
    variant = _variants.make(PEERS.get(name, name), sample.model.train(), sample.training_loss, "cuda", dtype)
    if name.startswith("torchao"):
        from torchao import float8

        config, head = float8.Float8LinearConfig.from_recipe_name(name.partition("-")[2]), variant.model.lm_head
        float8.convert_to_float8_training(
            variant.model, config=config, module_filter_fn=lambda each, _: each is not head
        )
    if name == "liger":
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        _apply_liger_kernel_to_instance(variant.model)
    return variant


def count(sample: _factory.Sample, names: list[str], dtype: torch.dtype, rounds: int) -> dict[str, dict[str, float]]:
    """Each variant's counts for one step after the first few."""
    from null_gpu import counters, ops

    counts, steps = {}, {}
    for name in names:
        print(f"  {name}", file=sys.stderr)
        before = _measure.live_bytes("cuda")
        # Nothing is computed here, so `transform`'s checks of the weights' range must read "no".
        with counters.flags_read_as(False):
            steps[name] = make(name, sample, dtype).step
        ops.install(floats=False)
        for _ in range(_measure.WARM_UP_STEPS):
            steps[name]()
        held = _measure.live_bytes("cuda") - before
        with bytes_counted() as (moved, flops), counters.counted() as counted:
            peak = held + _measure.transient_bytes(steps[name], "cuda")
        ops.uninstall()
        counts[name] = {"launches": len(counted.launches), "bytes": sum(moved), "waits": counted.waits, "peak": peak}
        counts[name] |= {"flops": flops.total(), "fp8_flops": flops[True]}

    seconds: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(rounds):
        for name, step in steps.items():
            started = time.process_time()
            step()
            seconds[name].append(time.process_time() - started)
    return {name: {**counts[name], "host_seconds": statistics.median(seconds[name])} for name in names}


def table(workload: str, counts: dict[str, dict[str, float]]) -> Table:
    headings = "launches", "GB moved", "TFLOP", "in FP8", "host waits", "host time, ms", "peak, GiB"
    result = Table(Column(min_width=17), *headings, title=Text(workload), box=box.SIMPLE_HEAD)
    for name, each in counts.items():
        sizes = f"{each['launches']:,}", f"{each['bytes'] / 1e9:.1f}", f"{each['flops'] / 1e12:.2f}"
        sizes += f"{each['fp8_flops'] / max(each['flops'], 1):.0%}", str(each["waits"])
        result.add_row(name, *sizes, f"{1000 * each['host_seconds']:.1f}", f"{each['peak'] / 2**30:.1f}")
    return result


def _passes(*args: Any) -> None:
    """A check that finds nothing. A mock would keep its arguments, and so a batch of logits."""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS, help=f"{', '.join(BUILT_IN)}, or your own factory")
    parser.add_argument(
        "--variants", nargs="+", choices=(*_variants.ALL, *PEERS), default=list(VARIANTS), metavar="NAME"
    )
    _variants.add_option_arguments(parser, has_step=True)
    parser.add_argument("--dtype", choices=["bf16", "fp16"], default="bf16")
    parser.add_argument("--rounds", type=int, default=21, help="steps for the host time (default: 21)")
    parser.add_argument("--json", type=Path, help="a file for the counts")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error(f"--rounds must be at least 1, but got {options.rounds}")
    if not launch.is_loaded():
        os.environ["USE_HUB_KERNELS"] = "NO"  # Where it finds a GPU, transformers would download kernels for it.
        try:
            return launch.run(sys.argv, interpret=False)
        except launch.UnavailableError as error:
            raise SystemExit(str(error)) from None

    from null_gpu import ops

    torch.set_num_threads(1)  # Idle threads spin, which would count as host time.
    torch._inductor.config.benchmark_kernel = True  # It then records each kernel's bytes.
    dtype, results = {"bf16": torch.bfloat16, "fp16": torch.float16}[options.dtype], {}
    # The kernels compute nothing here, and would fail their first-use checks.
    with mock.patch.object(_samples, "check", _passes), mock.patch.object(FusedOp, "check", _passes):
        for workload in options.workloads:
            print(workload, file=sys.stderr)
            torch.compiler.reset()
            ops.install(floats=False)
            sample = _factory.build(workload, find_factory(workload), "cuda")
            ops.uninstall()
            results[workload] = count(sample, _variants.with_options(options.variants, options), dtype, options.rounds)
            Console(width=100).print(table(workload, results[workload]))
            if options.json is not None:
                options.json.write_text(json.dumps(results, indent=1), encoding="utf-8")
    return 0


if __name__ == "__main__":
    sys.exit(main())
