"""Finds the line of the user's code behind a node or a running call."""

from __future__ import annotations

import linecache
import re
import sys
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import NamedTuple

from torch.fx import Node

from ampfx._errors import is_library_file, is_own_file

_FRAME = re.compile(r'^\s*File "(.*)", line (\d+)', re.MULTILINE)


class Source(NamedTuple):
    """A line of a source file."""

    file: str = ""
    line: int = 0

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.file else ""


def users_line(frames: Iterable[Source]) -> Source:
    """Of frames given innermost first, the first outside torch and ampfx, or else the first outside ampfx."""
    fallback = Source()
    for frame in frames:
        if not is_library_file(frame.file):
            return frame
        if not fallback.file and not is_own_file(frame.file) and not frame.file.startswith("<"):
            fallback = frame
    return fallback


def source_of(node: Node) -> Source:
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    return users_line(Source(file, int(line)) for file, line in reversed(frames))


def python_stack() -> Iterator[FrameType]:
    """The running frames, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def running_line() -> Source:
    return users_line(Source(frame.f_code.co_filename, frame.f_lineno) for frame in python_stack())
