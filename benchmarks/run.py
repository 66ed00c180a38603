"""Compare ampfx's levels with fp32 and with torch.autocast, eager and compiled.

    python benchmarks/run.py                     # the five workloads
    python benchmarks/run.py --suite full        # full-size models, for a GPU with 80 GB
    python benchmarks/run.py bert my_model.py:build --variants autocast O2

Your own factory takes no argument and returns (model, loss), where loss(model) runs one batch and returns a scalar.
It is called with --device as torch's default device.
"""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import json
import os
import platform
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import report
import torch
import variants
from measure import measure
from rich.console import Console
from rich.progress import Progress
from rich.text import Text

import ampfx
from ampfx.passes._pipeline import OPTIONAL

SUITES = {
    "five": ("mlp", "resnet18", "bert", "gpt2", "llama"),
    "other": ("mobilenet", "vit", "encoder", "gptj", "qwen_eager"),
    "full": ("resnet50", "bert_base", "gpt2_124m", "llama_1b"),
}
BUILT_IN = (*(name for suite in SUITES.values() for name in suite), "tiny")
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def find_factory(name: str) -> Callable[[], Any]:
    if name in BUILT_IN:
        return getattr(importlib.import_module("workloads" if name in SUITES["five"] else "more_workloads"), name)
    place, _, attribute = name.rpartition(":")
    if not place:
        raise SystemExit(
            f"A workload is one of {', '.join(BUILT_IN)}, file.py:factory or package.module:factory, but got {name!r}."
        )
    if place.endswith(".py"):
        if not Path(place).is_file():
            raise SystemExit(f"The workload {name!r} names a file that does not exist. Check the path.")
        sys.path.append(str(Path(place).resolve().parent))
        names = runpy.run_path(place)
    else:
        sys.path.append(str(Path.cwd()))
        try:
            names = vars(importlib.import_module(place))
        except ModuleNotFoundError as error:
            raise SystemExit(
                f"The workload {name!r} cannot be imported: {error}. Install it, or name its file."
            ) from None
    if not callable(names.get(attribute)):
        raise SystemExit(f"{place} has no function {attribute!r}. Define one that returns (model, loss).")
    return names[attribute]


def build(name: str, factory: Callable[[], Any], device: str) -> tuple[torch.nn.Module, variants.Loss]:
    torch.manual_seed(0)
    with torch.device(device):
        made = factory()
    if not (isinstance(made, tuple) and len(made) == 2 and isinstance(made[0], torch.nn.Module) and callable(made[1])):
        raise SystemExit(
            f"{name} must return (model, loss), where loss(model) runs one batch, but it returned a "
            f"{type(made).__name__}."
        )
    return made[0].to(device).train(), made[1]


def describe_machine(device: str) -> dict[str, Any]:
    name = torch.cuda.get_device_name() if device == "cuda" else torch.cpu.get_capabilities().get("cpu_name")
    return {
        "device": name or platform.machine(),
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
        "ampfx": ampfx.__version__,
    }


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", help=f"{', '.join(BUILT_IN)}, or your own factory")
    parser.add_argument("--suite", choices=SUITES, default="five", help="the workloads, if none is named")
    parser.add_argument(
        "--without", nargs="+", default=[], choices=OPTIONAL, metavar="PASS", help="also time O2 without each of these"
    )
    parser.add_argument(
        "--variants",
        nargs="+",
        choices=variants.ALL,
        metavar="NAME",
        help=", ".join(variants.ALL),
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    parser.add_argument("--rounds", type=int, default=21, help="timed steps of each variant (default: 21)")
    parser.add_argument(
        "--out", type=Path, default=Path("benchmark-results"), help="folder for results.json and chart.png"
    )
    options = parser.parse_args(argv)
    options.workloads = options.workloads or SUITES[options.suite]
    # All variants are in memory at once, and 80 GB holds three of a billion parameters.
    chosen = options.variants or (variants.FULL_SIZE if options.suite == "full" else variants.DEFAULT)
    ablations = [f"O2{variants.WITHOUT}{name}" for name in options.without]
    options.variants = [*chosen, *(["O2", *ablations] if ablations else [])]
    if options.rounds < 2:
        parser.error(f"--rounds must be at least 2, but got {options.rounds}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, but torch finds none; use --device cpu")
    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out must be a folder that can be made, but {options.out} is not: {error.strerror}")
    return options


def main(argv: list[str] | None = None) -> int:
    options, console = parse(argv), Console()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler that measures memory announces every start and stop.
    factories = {name: find_factory(name) for name in options.workloads}
    names, machine = list(dict.fromkeys(options.variants)), describe_machine(options.device)
    title = f"{options.dtype} on {machine['device']}, {machine['threads']} threads, torch {machine['torch']}"
    console.print(Text(title))
    results: report.Results = {}
    # A bar that redrew itself would run beside the timed steps.
    with Progress(console=console, transient=True, auto_refresh=False) as progress:
        task = progress.add_task("", total=len(factories) * (2 * len(names) + options.rounds))
        for workload, factory in factories.items():

            def tick(doing: str, number: int = len(results) + 1) -> None:
                progress.update(task, advance=1, description=f"{number}/{len(factories)}: {doing}", refresh=True)

            model, loss = build(workload, factory, options.device)
            torch.compiler.reset()
            results[workload] = measure(model, loss, names, options.device, DTYPES[options.dtype], options.rounds, tick)
            console.print(report.table(workload, results[workload]))

    means = report.geometric_means(results)
    if means and len(results) > 1:
        console.print(report.summary(means))
    settings = {"dtype": options.dtype, "rounds": options.rounds}
    saved = {"version": 1, "machine": machine, **settings, "workloads": results, "geometric_means": means}
    (options.out / "results.json").write_text(json.dumps(saved, indent=1), encoding="utf-8")
    if importlib.util.find_spec("matplotlib"):
        report.chart(results, title, options.out / "chart.png")
        console.print(Text(f"Wrote results.json and chart.png in {options.out}"))
    else:
        console.print(Text(f"Wrote results.json in {options.out}. Install matplotlib for the chart."))
    return int(any("error" in result for each in results.values() for result in each.values()))


if __name__ == "__main__":
    sys.exit(main())
