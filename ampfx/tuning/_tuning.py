"""What `tune` has found."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from rich.console import Console, RenderableType

from ampfx.inspection._report import Printable, as_text, ruled_table
from ampfx.inspection.diagnose._diagnose import TOLERANCE
from ampfx.inspection.explain._memory import size_text
from ampfx.tuning._variants import is_peer


@dataclasses.dataclass
class Candidate:
    """One way to train. A figure that was not measured is None."""

    name: str
    seconds: float | None = None
    """Of a whole step."""
    peak_bytes: int | None = None
    gradient_error: float | None = None
    refusal: str | None = None
    """Why it cannot be chosen."""


@dataclasses.dataclass(repr=False)
class Tuning(Printable):
    """The result of `ampfx.tune`."""

    options: dict[str, Any]
    """The keywords of `transform` for the best of ampfx's candidates."""
    best: Candidate
    candidates: list[Candidate]

    @property
    def peer(self) -> Candidate | None:
        """The fastest of torch's own ways that is not refused."""
        peers = [each for each in self.candidates if is_peer(each.name) and each.refusal is None]
        return min(peers, key=lambda each: each.seconds or 0, default=None)

    @property
    def speedup(self) -> float | None:
        """Over the peer. Below 1, the peer wins."""
        return None if self.peer is None else self.peer.seconds / self.best.seconds  # type: ignore[operator]

    @property
    def code(self) -> str:
        given = [repr(self.options["level"]), *(f"{k}={v!r}" for k, v in self.options.items() if k != "level")]
        lines = [f"model, scaler = ampfx.transform(model, {', '.join(given)})"]
        lines += ["optimizer = ampfx.optimizers.AdamW8bit(model.parameters())"] * ("AdamW8bit" in self.best.name)
        lines += ["# Put @ampfx.cuda_graph on the function that runs a step."] * ("-graphed" in self.best.name)
        return "\n".join(lines)

    def _width(self) -> int:
        return max(len(each.name) for each in self.candidates) + 70

    def __rich_console__(self, console: Console, options: Any) -> Iterator[RenderableType]:
        table = ruled_table("candidate", "step, ms", "peak", "gradient error", "reason", numeric=slice(1, 4))
        for each in self.candidates:
            table.add_row(
                each.name,
                "" if each.seconds is None else f"{1000 * each.seconds:.{2 if each.seconds < 0.01 else 1}f}",
                "" if each.peak_bytes is None else size_text(each.peak_bytes),
                "" if each.gradient_error is None else f"{each.gradient_error:.2%}",
                as_text(each.refusal or "chosen" * (each is self.best)),
            )
        yield table
        yield ""
        if (self.best.gradient_error or 0) > TOLERANCE and "fp8" not in self.options:
            yield f"Half puts these gradients {self.best.gradient_error:.0%} from fp32's. ampfx.diagnose finds where."
        if self.peer is None or self.speedup is None:
            yield "None of torch's own ways can be chosen. With ampfx:"
        elif self.speedup < 1:
            yield f"{self.peer.name} wins: it is {1 / self.speedup:.2f} times as fast as ampfx's best, which is:"
        else:
            yield f"This is {self.speedup:.2f} times as fast as {self.peer.name}, the fastest of torch's that ran:"
        yield from map(as_text, self.code.splitlines())
