"""What a plan and a diagnosis share: they print, and become JSON or a page."""

from __future__ import annotations

import abc
import dataclasses
import html
import importlib.resources
import io
import json
import math
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from ampfx._errors import ArgumentError, ArgumentTypeError, brief

_NARROWEST = 120
# ASCII, so that any console and log file can take it.
_RULED = box.Box("    \n    \n -- \n    \n    \n    \n    \n    \n", ascii=True)


def as_text(value: str, style: str = "") -> Text:
    """Users' text as text: no markup, and no control characters for a terminal to obey."""
    return Text("".join(char if char.isprintable() else repr(char)[1:-1] for char in value), style)


def ruled_table(*headings: str, numeric: slice) -> Table:
    """Only a column of reasons is wrapped."""
    table = Table(box=_RULED, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for heading in headings:
        justify: Any = "right" if heading in headings[numeric] else "left"
        table.add_column(heading, justify=justify, no_wrap=heading != "reason", overflow="fold")
    return table


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value) or isinstance(value, dict):
        return {name: _plain(item) for name, item in (value if isinstance(value, dict) else vars(value)).items()}
    if isinstance(value, (list, tuple)):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _asset(name: str) -> str:
    return importlib.resources.files(__package__).joinpath("page").joinpath(name).read_text(encoding="utf-8")


def _written(text: str, path: object) -> str:
    if path is not None:
        if not isinstance(path, (str, os.PathLike)):
            raise ArgumentTypeError(f"path must be a file's name or None, but got {brief(path)}. Pass a str or a Path.")
        try:
            Path(path).write_text(text, encoding="utf-8")
        except OSError as error:
            raise ArgumentError(
                f"path must be a file that can be written, but {os.fspath(path)!r} is not: {error.strerror}. Name a "
                "file in a folder that exists."
            ) from error
    return text


class Printable(abc.ABC):
    """A result that prints as plain text, or in rich."""

    @abc.abstractmethod
    def _width(self) -> int:
        """The columns that its table needs."""

    @abc.abstractmethod
    def __rich_console__(self, console: Console, options: Any) -> Iterator[RenderableType]: ...

    def __str__(self) -> str:
        """As wide as the terminal, or wider if names need it."""
        file, width = io.StringIO(), max(shutil.get_terminal_size().columns, _NARROWEST, self._width())
        console = Console(file=file, width=width, color_system=None, force_jupyter=False, legacy_windows=False)
        for part in self.__rich_console__(console, console.options):
            console.print(part, soft_wrap=isinstance(part, Text))
        return "\n".join(line.rstrip() for line in file.getvalue().splitlines())

    __repr__ = __str__


class Report(Printable):
    """The base of `Plan` and `Diagnosis`, which print and become JSON or a page."""

    @abc.abstractmethod
    def _fields(self) -> dict[str, Any]: ...

    def to_json(self, path: str | os.PathLike[str] | None = None) -> str:
        """As JSON of format version 1, also written to `path` if given. A number that is not finite is null."""
        return _written(json.dumps(_plain({"version": 1, **self._fields()}), allow_nan=False), path)

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """As one page that needs no network, also written to `path` if given."""
        # The script reads the data as JSON, and writes it only as text. Without "<", it cannot end its own element.
        data = self.to_json().replace("<", "\\u003c").replace(">", "\\u003e").replace("&", "\\u0026")
        page = _asset("page.html").replace("/* style */", _asset("page.css"))
        page = page.replace("/* script */", "\n".join(map(_asset, ("shared.js", "graph.js", "chart.js", "page.js"))))
        return _written(page.replace("/* data */", data), path)

    def _repr_html_(self) -> str:
        """In a frame of its own, so that neither its style nor its script touches the notebook."""
        style = "width: 100%; height: 720px; border: 1px solid #8884"
        page = html.escape(self.to_html())
        return f'<iframe title="ampfx" sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'
