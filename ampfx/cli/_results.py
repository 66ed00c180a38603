"""The benchmark's results as a table and a chart."""

from __future__ import annotations

import statistics
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from ampfx.inspection._report import as_text
from ampfx.tuning._variants import PEER

Results = dict[str, dict[str, dict[str, Any]]]


def table(workload: str, results: dict[str, dict[str, Any]]) -> Table:
    headings = (
        "variant",
        "step ms\n(quartiles)",
        f"vs {PEER}\n(quartiles)",
        "peak\nMiB",
        "start\nup, s",
        "gradient\nerror",
    )
    made = Table(*headings, title=as_text(workload), box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 1, 0, 0))
    for name, result in results.items():
        if "error" in result:
            made.add_row(name, as_text(f"failed: {result['error']}"))
            continue
        step, speedup = result["step_seconds"], result.get("speedup")
        made.add_row(
            name + (f" ({result['slowdown']['median'] - 1:+.0%})" if "slowdown" in result else ""),
            ("{:.3g} ({:.3g}-{:.3g})" if step["q3"] < 0.1 else "{:.0f} ({:.0f}-{:.0f})").format(
                *(1000 * step[key] for key in ("median", "q1", "q3"))
            ),
            "{median:.2f} ({q1:.2f}-{q3:.2f})".format(**speedup) if speedup else "",
            f"{result['peak_bytes'] / 2**20:.0f}",
            f"{result['startup_seconds']:.1f}",
            f"{result['gradient_error']:.1e}",
        )
    return made


def geometric_means(results: Results) -> dict[str, dict[str, float]]:
    """Speed and memory relative to autocast, and speed relative to torch's fastest variant, of those that were run."""
    means = {}
    for name in next(iter(results.values())):
        figures: dict[str, list[Any]] = {
            key: [each[name].get(key) for each in results.values()] for key in ("speedup", "speedup_over_best")
        }
        own = {
            key: statistics.geometric_mean(each["median"] for each in values)
            for key, values in figures.items()
            if all(values)
        }
        if "speedup" in own:
            shares = (each[name]["peak_bytes"] / each[PEER]["peak_bytes"] for each in results.values())
            own["memory"] = statistics.geometric_mean(shares)
        if own:
            means[name] = own
    return means


def summary(means: dict[str, dict[str, float]]) -> Table:
    headings = {
        "speedup": f"speed vs\n{PEER}",
        "memory": f"memory vs\n{PEER}",
        "speedup_over_best": "speed vs torch's\nfastest variant",
    }
    made = Table("variant", *headings.values(), title="Geometric means", box=box.SIMPLE_HEAD)
    for name, mean in means.items():
        made.add_row(name, *(f"{mean[key]:.2f}" if key in mean else "" for key in headings))
    return made


def chart(results: Results, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    count = len(next(iter(results.values())))
    figure = Figure(figsize=(9, 0.6 + len(results) * (0.7 + 0.2 * count)), layout="constrained")
    figure.suptitle(title, parse_math=False)
    rows = figure.subplots(len(results), 2, squeeze=False, sharey="row")
    for (speed, memory), (workload, variants) in zip(rows, results.items(), strict=True):
        ran = {name: result for name, result in reversed(variants.items()) if "error" not in result}
        colours = ["tab:blue" if name.startswith("O") else "silver" for name in ran]
        medians, low, high = (
            [1000 * result["step_seconds"][key] for result in ran.values()] for key in ("median", "q1", "q3")
        )
        spread = [
            [m - q for m, q in zip(medians, low, strict=True)],
            [q - m for m, q in zip(medians, high, strict=True)],
        ]
        speed.barh(list(ran), medians, xerr=spread, color=colours)
        memory.barh(list(ran), [result["peak_bytes"] / 2**20 for result in ran.values()], color=colours)
        speed.set_title(f"{workload}: step, ms (median and quartiles)", loc="left", fontsize=10, parse_math=False)
        memory.set_title("peak tensor memory, MiB", loc="left", fontsize=10)
    figure.savefig(path, dpi=110)
