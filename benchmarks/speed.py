"""The time of a full-size training step on a GPU, beside the best peer's. Without a GPU, an estimate for an H100.

    python benchmarks/speed.py --lazy-logits                  # the seven workloads of the targets
    python benchmarks/speed.py gpt2 --variants autocast-tuned O2 --kernels
    python benchmarks/speed.py wide --variants torchao-tensorwise O2-compiled --fp8

A step is forward, backward, clipping and AdamW. On a GPU the variants take turns, and each figure is a median:

  clock        the time of a step, in a run of several
  device       the time for which the device is busy in a step, by the profiler

Without one, the step runs on the null GPU, and no kernel is timed:

  estimate     of the device's time, from each kernel's bytes and work; counts.py has the rule
  launches     kernels, copies and fills
  waits        the times that the host would stop until the device is idle
  host         processor time, with launches that return at once; the median of interleaved steps
  peak         what the variant keeps between steps, and the most that one step adds, by torch's CUDA allocator
"""

from __future__ import annotations

import argparse
import functools
import json
import os
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peers
import run
import torch
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text
from torch.profiler import DeviceType, ProfilerActivity, profile

from ampfx.cli import _arguments, _factory
from ampfx.tuning import _measure, _variants

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from null_gpu import launch

WORKLOADS = ("gpt2", "bert", "llama", "sft", "lora", "resnet", "vit")
BUILT_IN = {"gpu_workloads": (*WORKLOADS, "wide", "moe", "finetune"), **run.BUILT_IN}
VARIANTS = ("autocast", peers.TUNED, "O1", "O2", "O2-compiled")
_STEPS_IN_A_RUN = 5  # The host then runs ahead of the device, as it does in training.
_COLUMNS = {
    "clock_seconds": ("clock, ms", 1e3, ".1f"),
    "clock_speedup": ("speed", 1, ".2f"),
    "device_seconds": ("device, ms", 1e3, ".1f"),
    "device_speedup": ("speed", 1, ".2f"),
    "launches": ("launches", 1, ","),
    "bytes": ("GB moved", 1e-9, ".1f"),
    "flops": ("TFLOP", 1e-12, ".2f"),
    "waits": ("waits", 1, ","),
    "host_seconds": ("host, ms", 1e3, ".1f"),
    "host_speedup": ("speed", 1, ".2f"),
    "peak_bytes": ("peak, GiB", 2**-30, ".1f"),
}
Figures = dict[str, dict[str, Any]]


def build(workload: str) -> _factory.Sample:
    return _factory.build(workload, run.find_factory(workload, BUILT_IN), "cuda")


def _busy_seconds(step: Callable[[], None]) -> float:
    with profile(activities=[ProfilerActivity.CUDA]) as seen:
        _measure.seconds_for(step, "cuda")
    kernels = [each for each in seen.events() if each.device_type == DeviceType.CUDA and not each.is_user_annotation]
    return sum(each.device_time for each in kernels) / 1e6


def timed(sample: _factory.Sample, names: list[str], dtype: torch.dtype, rounds: int) -> Figures:
    """Each variant's times on a real GPU. All are in memory at once."""
    steps, peaks = {}, {}
    for name in names:
        print(f"  {name}", file=sys.stderr)
        make = functools.partial(peers.make, name, sample.model, sample.training_loss, "cuda", dtype)
        variant, _, peaks[name] = _measure.started(make, "cuda")
        steps[name] = variant.step
    runs = {name: lambda step=step: [step() for _ in range(_STEPS_IN_A_RUN)] for name, step in steps.items()}
    clock = _measure.interleave(runs, rounds, "cuda", lambda: None)
    times = {"clock": {name: [each / _STEPS_IN_A_RUN for each in clock[name]] for name in names}}
    if not launch.is_loaded():  # A rehearsal has no profiler. It slows the host, and so has rounds of its own.
        busy = [{name: _busy_seconds(step) for name, step in steps.items()} for _ in range(rounds)]
        times["device"] = {name: [each[name] for each in busy] for name in names}
    figures = {name: {"peak_bytes": peaks[name]} for name in names}
    for kind, seconds in times.items():
        _compare(figures, kind, seconds)
    return figures


def _compare(figures: Figures, kind: str, seconds: dict[str, list[float]]) -> None:
    """Add each variant's median time, and the median ratio of the best peer's to it."""
    best = min((each for name, each in seconds.items() if _variants.is_peer(name)), key=statistics.median, default=None)
    for name, own in seconds.items():
        figures[name][f"{kind}_seconds"] = statistics.median(own)
        if best is not None:
            figures[name][f"{kind}_speedup"] = _measure.ratios(best, own)["median"]


def estimated(workload: str, names: list[str], dtype: torch.dtype, rounds: int) -> Figures:
    import counts

    figures, host = counts.count(functools.partial(build, workload), names, dtype, rounds)
    for name in (name for name in names if "-graphed" in name or "-overhead" in name):  # A replay's are not counted.
        figures[name] = {"waits": figures[name]["waits"]}
    _compare(figures, "device", {name: [each["device_seconds"]] for name, each in figures.items() if "flops" in each})
    _compare(figures, "host", host)
    return figures


def table(workload: str, figures: Figures) -> Table:
    shown = {key: column for key, column in _COLUMNS.items() if any(key in each for each in figures.values())}
    headings = [
        heading.replace("device", "estimate") if launch.is_loaded() else heading for heading, *_ in shown.values()
    ]
    result = Table(Column(min_width=17), *headings, title=Text(workload), box=box.SIMPLE_HEAD)
    for name, each in figures.items():
        cells = (format(each[key] * unit, form) if key in each else "" for key, (_, unit, form) in shown.items())
        result.add_row(name, *cells)
    return result


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS, help="of gpu_workloads.py, or your own factory")
    choices = (*_variants.ALL, *peers.PEERS)
    parser.add_argument("--variants", nargs="+", choices=choices, default=list(VARIANTS), metavar="NAME")
    _arguments.add_option_arguments(parser, has_step=True)
    parser.add_argument("--dtype", choices=["bf16", "fp16"], default="bf16")
    parser.add_argument("--rounds", type=int, default=11, help="turns of each variant (default: 11)")
    parser.add_argument("--kernels", action="store_true", help="list each estimate's largest parts")
    parser.add_argument("--json", type=Path, help="a file for the figures")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error(f"--rounds must be at least 1, but got {options.rounds}")
    os.environ["USE_HUB_KERNELS"] = "NO"  # Where it finds a GPU, transformers would download kernels for it.
    if not (launch.is_loaded() or torch.cuda.is_available()):
        try:
            return launch.run(sys.argv, interpret=False)
        except launch.UnavailableError as error:
            raise SystemExit(str(error)) from None

    dtype, results = {"bf16": torch.bfloat16, "fp16": torch.float16}[options.dtype], {}
    for workload in options.workloads:
        print(workload, file=sys.stderr)
        torch.compiler.reset()
        how = _arguments.with_options(options.variants, options), dtype, options.rounds
        results[workload] = estimated(workload, *how) if launch.is_loaded() else timed(build(workload), *how)
        Console(width=120).print(table(workload, results[workload]))
        for name, figures in results[workload].items() if options.kernels else ():
            largest = sorted(figures.get("kernels", {}).items(), key=lambda item: -item[1][0])[:16]
            print(name, *(f"{1000 * time:7.2f} ms {count:5}  {kernel}" for kernel, (time, count) in largest), sep="\n")
        if options.json is not None:
            options.json.write_text(json.dumps(results, indent=1), encoding="utf-8")
    return 0


if __name__ == "__main__":
    sys.exit(main())
