"""Finds the line of the user's code behind a node or a running call."""

from __future__ import annotations

import ast
import functools
import linecache
import re
import sys
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import NamedTuple, TypeVar

from torch.fx import Node

from ampfx._errors import is_library_file, is_own_file

_FRAME = re.compile(r'^\s*File "(.*)", line (\d+)', re.MULTILINE)
_Node = TypeVar("_Node", ast.Call, ast.FunctionDef)


class Source(NamedTuple):
    """A line of a source file."""

    file: str = ""
    line: int = 0

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.file else ""


@functools.lru_cache(maxsize=32)
def _calls_and_functions(file: str) -> list[ast.AST]:
    try:
        nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
        return [node for node in nodes if isinstance(node, (ast.Call, ast.FunctionDef))]
    except SyntaxError:  # The file has changed since it was imported, or is a notebook's cell with magics.
        return []


def _spanning(source: Source, kind: type[_Node]) -> list[_Node]:
    """Outermost first."""
    nodes = (node for node in _calls_and_functions(source.file) if isinstance(node, kind))
    return [node for node in nodes if node.lineno <= source.line <= (node.end_lineno or 0)]


def _called(call: ast.Call) -> str | None:
    return getattr(call.func, "attr", getattr(call.func, "id", None))


def calls_at(source: Source, name: str) -> list[ast.Call]:
    """The calls of a function or method of this name that span a line."""
    return [call for call in _spanning(source, ast.Call) if _called(call) == name]


def calls_around(source: Source, name: str) -> list[ast.Call]:
    """Those in the whole function that a line is in."""
    functions = _spanning(source, ast.FunctionDef)
    if not functions:
        return calls_at(source, name)
    return [node for node in ast.walk(functions[-1]) if isinstance(node, ast.Call) and _called(node) == name]


def users_line(frames: Iterable[Source]) -> Source:
    """Of frames given innermost first, the first outside torch and ampfx, or else the first outside ampfx."""
    fallback = Source()
    for frame in frames:
        if not is_library_file(frame.file):
            return frame
        if not fallback.file and not is_own_file(frame.file) and not frame.file.startswith("<"):
            fallback = frame
    return fallback


def lines_of(node: Node) -> Iterator[Source]:
    """The stack with which a node was traced, innermost first."""
    return (Source(file, int(line)) for file, line in reversed(_FRAME.findall(node.meta.get("stack_trace") or "")))


def source_of(node: Node) -> Source:
    return users_line(lines_of(node))


def python_stack() -> Iterator[FrameType]:
    """The running frames, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def running_lines() -> Iterator[Source]:
    return (Source(frame.f_code.co_filename, frame.f_lineno) for frame in python_stack())


def running_line() -> Source:
    return users_line(running_lines())
