"""`ampfx bench`: ampfx's levels against fp32 and torch.autocast."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import json
import os
import platform
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress
from rich.text import Text

import ampfx
from ampfx._dtypes import short_name
from ampfx._errors import ArgumentError
from ampfx.cli import _results, _variants
from ampfx.cli._factory import build
from ampfx.cli._measure import measure
from ampfx.model._options import parse_dtype
from ampfx.passes._pipeline import OPTIONAL


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--variants", nargs="+", choices=_variants.ALL, metavar="NAME", help=", ".join(_variants.ALL))
    parser.add_argument(
        "--without",
        nargs="+",
        default=[],
        choices=OPTIONAL,
        metavar="PASS",
        help="also time O2 without each of these passes",
    )
    _variants.add_option_arguments(parser, has_step=True)
    parser.add_argument("--rounds", type=int, default=21, help="timed steps of each variant (default: 21)")
    parser.add_argument("--out", type=Path, help="a folder for results.json and chart.png")


def describe_machine(device: str) -> dict[str, Any]:
    name = torch.cuda.get_device_name() if device == "cuda" else torch.cpu.get_capabilities().get("cpu_name")
    versions = {"torch": str(torch.__version__), "ampfx": ampfx.__version__}
    return {"device": name or platform.machine(), "threads": torch.get_num_threads(), **versions}


def _check(options: argparse.Namespace) -> None:
    if options.rounds < 2:
        raise ArgumentError(f"--rounds must be at least 2, but got {options.rounds}. Use, for example, 21.")
    try:
        if options.out is not None:
            options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ArgumentError(
            f"--out must be a folder that can be made, but {options.out} is not: {error.strerror}."
        ) from None


@contextlib.contextmanager
def _ticks(label: str, total: int) -> Iterator[Callable[[str], None]]:
    """Progress on stderr: a bar in a terminal, and a line for each stage in a log."""
    log, said = Console(stderr=True), set()
    # A bar that redrew itself would run beside the timed steps.
    with Progress(console=log, transient=True, auto_refresh=False, disable=not log.is_terminal) as progress:
        task = progress.add_task("", total=total)

        def tick(doing: str) -> None:
            progress.update(task, advance=1, description=f"{label}: {doing}", refresh=True)
            if not log.is_terminal and doing not in said:
                said.add(doing)
                log.print(Text(f"{label}: {doing}"))

        yield tick


def bench(factories: dict[str, Callable[[], Any]], options: argparse.Namespace, default: Sequence[str]) -> int:
    """Prints the tables. Gives 1 if a variant failed."""
    _check(options)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler that measures memory announces every start and stop.
    ablations = [f"O2{_variants.WITHOUT}{name}" for name in options.without]
    names = list(dict.fromkeys([*(options.variants or default), *(["O2", *ablations] if ablations else [])]))
    names = _variants.with_options(names, options)
    console, machine, dtype = (
        Console(),
        describe_machine(options.device),
        parse_dtype(options.dtype, torch.device(options.device)),
    )
    title = f"{short_name(dtype)} on {machine['device']}, {machine['threads']} threads, torch {machine['torch']}"
    console.print(Text(title))
    results: _results.Results = {}
    for number, (workload, factory) in enumerate(factories.items(), 1):
        with _ticks(f"{number}/{len(factories)}", 2 * len(names) + options.rounds) as tick:
            sample = build(workload, factory, options.device)
            torch.compiler.reset()
            results[workload] = measure(
                sample.model.train(), sample.training_loss, names, options.device, dtype, options.rounds, tick
            )
        console.print(_results.table(workload, results[workload]))

    means = _results.geometric_means(results)
    if means and len(results) > 1:
        console.print(_results.summary(means))
    if options.out is not None:
        settings = {"dtype": short_name(dtype), "rounds": options.rounds}
        saved = {"version": 1, "machine": machine, **settings, "workloads": results, "geometric_means": means}
        (options.out / "results.json").write_text(json.dumps(saved, indent=1), encoding="utf-8")
        if importlib.util.find_spec("matplotlib"):
            _results.chart(results, title, options.out / "chart.png")
            console.print(Text(f"Wrote results.json and chart.png in {options.out}"))
        else:
            console.print(Text(f"Wrote results.json in {options.out}. Install matplotlib for the chart."))
    return int(any("error" in result for each in results.values() for result in each.values()))
