"""The results of gpu.py so far, kept on disk as JSON and as Markdown tables."""

from __future__ import annotations

import json
import re
import threading
from pathlib import Path
from typing import Any

Rows = dict[str, dict[str, Any]]
_REHEARSAL = "**A rehearsal on the null GPU, which runs no kernel. No time here is a GPU's.**"


class Report:
    def __init__(self, folder: Path, *, is_rehearsal: bool) -> None:
        self._folder, self._is_rehearsal = folder, is_rehearsal
        self._sections: dict[str, Rows] = {}
        self._lock = threading.Lock()

    @property
    def has_errors(self) -> bool:
        return any("error" in row for rows in self._sections.values() for row in rows.values())

    def add(self, section: str, rows: Rows) -> None:
        with self._lock:
            self._sections.setdefault(section, {}).update(rows)
            saved = {"version": 1, "rehearsal": self._is_rehearsal, **self._sections}
            for name, text in (("gpu.json", json.dumps(saved, indent=1)), ("gpu.md", self.markdown())):
                partial = self._folder / f"{name}.partial"  # A kill must not leave half a file.
                partial.write_text(text, encoding="utf-8")
                partial.replace(self._folder / name)

    def markdown(self) -> str:
        parts = ["# ampfx on a GPU", *([_REHEARSAL] if self._is_rehearsal else [])]
        for section, rows in self._sections.items():
            columns = list(dict.fromkeys(column for row in rows.values() for column in row))
            lines = [["", *columns], *([name, *map(row.get, columns)] for name, row in rows.items())]
            table = ["| " + " | ".join(map(_cell, line)) + " |" for line in lines]
            parts += [f"## {section.capitalize()}", "\n".join([table[0], "|---" * len(lines[0]) + "|", *table[1:]])]
        return "\n\n".join(parts) + "\n"


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"
    return "" if value is None else re.sub(r"([\\|<>\[\]*`])", r"\\\1", " ".join(str(value).split()))
