"""The result of `explain`, and its table."""

from __future__ import annotations

import collections
import dataclasses
import os
from collections.abc import Iterator
from typing import Any

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text
from torch.fx import GraphModule

from ampfx.inspection._report import Report, as_text, ruled_table
from ampfx.inspection._rows import Row, fold
from ampfx.inspection.explain._memory import Memory
from ampfx.inspection.explain._step import Kernel

_COLOURS = {"fp32": "yellow", "fp16": "cyan", "bf16": "green", "fp8": "magenta"}


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Plan(Report):
    """What one call of a transformed model ran. `print` it for the table."""

    model: str
    """The name of its class."""
    level: str
    dtype: str
    graphs: list[GraphModule]
    """The rewritten graphs, in the order in which they first ran."""
    rows: list[Row]
    """One for each op, in the order in which they ran."""
    kernels: list[Kernel]
    step_graphs: list[GraphModule]
    weights: dict[str, int]
    """The number of weights in each dtype."""
    notes: list[str]
    """Fallbacks that belong to no single op."""
    memory: Memory
    fp8_share: float | None = None
    """Of the forward's work in matmuls, convolutions and attention. None without the option `fp8`."""

    @property
    def casts(self) -> int:
        """How many casts ampfx added to the call."""
        return sum(row.casts for row in self.rows)

    @property
    def outside(self) -> list[Row]:
        """The rows that ran outside a graph."""
        return [row for row in self.rows if row.outside is not None]

    @property
    def rewrites(self) -> dict[str, int]:
        """How many ops each of the passes for speed changed."""
        return dict(collections.Counter(name for row in self.rows for name in row.rewrites))

    def _fields(self) -> dict[str, Any]:
        names = "model", "level", "dtype", "weights", "casts", "rewrites", "notes", "rows", "kernels", "memory"
        fields = {"kind": "plan", "graphs": len(self.graphs), "memory_lines": self.memory.lines()}
        return fields | {name: getattr(self, name) for name in (*names, "fp8_share")}

    def __rich_console__(self, console: Console, options: Any) -> Iterator[RenderableType]:
        counts = collections.Counter(row.dtype for row in self.rows)
        ops = ", ".join(f"{count} in {dtype}" for dtype, count in counts.most_common())
        weights = ", ".join(f"{count:,} in {dtype}" for dtype, count in self.weights.items())
        yield Text(f"ampfx plan: {self.level}, {self.dtype}", "bold")
        yield Text(
            f"ops: {ops or 'none'}; casts: {self.casts}; graphs: {len(self.graphs)}; weights: {weights or 'none'}"
        )
        if self.fp8_share is not None:
            yield Text(f"FP8: {counts['fp8']} layers, with {self.fp8_share:.0%} of the matmul work")
        yield self._table()
        if self.rewrites:
            yield Text("Rewrites, which disable_passes turns off", "bold")
            yield Text("  " + ", ".join(f"{name} ({count})" for name, count in self.rewrites.items()))
        reasons = collections.Counter(row.outside for row in self.outside)
        yield Text(
            f"Outside a graph (*): {len(self.outside)} of {len(self.rows)} ops"
            if reasons
            else "Outside a graph: nothing",
            "bold",
        )
        for reason, count in reasons.items():
            first = next(row for row in self.rows if row.outside == reason)
            yield as_text(f"  {count} from {os.path.basename(first.source)} on: {reason}")
        yield Text("Memory", "bold")
        yield from (as_text(f"  {line}") for line in self.memory.lines())
        yield Text("Step", "bold")
        for kernel in self.kernels:
            yield Text(f"  {kernel.name}: {kernel.implementation} kernel on {kernel.device} ({kernel.work})")
        if self.notes:
            yield Text("Notes", "bold")
            yield from (as_text(f"  {message}") for message in self.notes)

    def _table(self) -> Table:
        table = ruled_table("module", "op", "dtype", "runs", "casts", "reason", "source", numeric=slice(3, 5))
        for row, count in fold(self.rows):
            table.add_row(
                as_text(row.module or "(model)"),
                as_text(row.op if row.outside is None else f"{row.op} *"),
                Text(row.dtype, _COLOURS.get(row.dtype, "")),
                str(count),
                str(row.casts or ""),
                as_text(row.reason),
                as_text(os.path.basename(row.source)),
            )
        return table

    def _width(self) -> int:
        columns = ((row.module, row.op, os.path.basename(row.source)) for row, _ in fold(self.rows))
        return 90 + sum(max(as_text(cell).cell_len for cell in column) for column in zip(*columns, strict=True))
