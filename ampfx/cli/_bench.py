"""`ampfx bench`: ampfx's levels against fp32 and torch.autocast."""

from __future__ import annotations

import argparse
import functools
import importlib.util
import json
import platform
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.text import Text

import ampfx
from ampfx._dtypes import short_name
from ampfx._errors import ArgumentError
from ampfx._progress import progress_bar
from ampfx.cli import _arguments, _results
from ampfx.cli._factory import build
from ampfx.model._options import parse_dtype
from ampfx.passes._pipeline import OPTIONAL
from ampfx.tuning import _variants
from ampfx.tuning._gradients import GradientCheck
from ampfx.tuning._measure import WARM_UP_STEPS, interleave, quartiles, ratios, started
from ampfx.tuning._sample import Sample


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
    _arguments.add_option_arguments(parser, has_step=True)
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


def measure(
    sample: Sample, names: Sequence[str], device: str, dtype: torch.dtype, rounds: int, tick: Callable[[str], Any]
) -> dict[str, dict[str, Any]]:
    """For each variant its figures, or {"error": ...} if it cannot run."""
    results: dict[str, dict[str, Any]] = {name: {} for name in names}
    running, warm_up, how = {}, {}, (sample.model.train(), sample.training_loss, device)
    check = GradientCheck(*how)  # First, while there is room.
    for name in names:
        tick(f"starting {name}")
        try:
            make = functools.partial(_variants.make, name, *how, dtype)
            running[name], warm_up[name], results[name]["peak_bytes"] = started(make, device)
        except Exception as error:  # One variant's failure, such as a missing compiler, is a result too.
            results[name]["error"] = f"{type(error).__name__}: {error}".splitlines()[0]
    if not running:
        return results

    times = interleave({name: each.step for name, each in running.items()}, rounds, device, lambda: tick("timing"))
    peers = [times[peer] for peer in _variants.TORCHS_OWN if peer in times]
    for name, own in times.items():
        tick(f"checking {name}")
        result = results[name]
        result["step_seconds"] = quartiles(own)
        if _variants.PEER in times:
            result["speedup"] = ratios(times[_variants.PEER], own)
        if (base := _variants.base_of(name)) != name and base in times:
            result["slowdown"] = ratios(own, times[base])
        if peers:
            result["speedup_over_best"] = ratios(min(peers, key=statistics.median), own)
        result["startup_seconds"] = max(0.0, warm_up[name] - WARM_UP_STEPS * result["step_seconds"]["median"])
        result["gradient_error"] = check.error_of(running.pop(name), is_scaled=dtype is torch.float16)
    return results


def bench(factories: dict[str, Callable[[], Any]], options: argparse.Namespace, default: Sequence[str]) -> int:
    """Prints the tables. Gives 1 if a variant failed."""
    _check(options)
    ablations = [f"O2{_variants.WITHOUT}{name}" for name in options.without]
    names = list(dict.fromkeys([*(options.variants or default), *(["O2", *ablations] if ablations else [])]))
    names = _arguments.with_options(names, options)
    console, machine, dtype = (
        Console(),
        describe_machine(options.device),
        parse_dtype(options.dtype, torch.device(options.device)),
    )
    title = f"{short_name(dtype)} on {machine['device']}, {machine['threads']} threads, torch {machine['torch']}"
    console.print(Text(title))
    results: _results.Results = {}
    for number, (workload, factory) in enumerate(factories.items(), 1):
        with progress_bar(f"{number}/{len(factories)}", 2 * len(names) + options.rounds) as tick:
            sample = build(workload, factory, options.device)
            torch.compiler.reset()
            results[workload] = measure(sample, names, options.device, dtype, options.rounds, tick)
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
