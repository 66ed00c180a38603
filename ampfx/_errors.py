"""Errors and warnings. A message gives the rule, the value received and the fix."""

from __future__ import annotations

import difflib
import os
import sys
import warnings
from collections.abc import Iterable
from types import FrameType

import torch

_LIBRARY_FOLDERS = (
    os.path.dirname(__file__) + os.sep,
    os.path.dirname(torch.__file__) + os.sep,
    "<ampfx ",
    "<eval_with_key>",
)


class AmpfxError(Exception):
    """Base class of every error that ampfx raises."""

    __module__ = "ampfx"


class NonFiniteError(AmpfxError, RuntimeError):
    """Raised after `max_skipped` non-finite steps in a row."""

    __module__ = "ampfx"


class ArgumentError(AmpfxError, ValueError):
    """An error for an argument whose value is not allowed."""


class ArgumentTypeError(ArgumentError, TypeError):
    """An error for an argument of the wrong type."""


class UsageError(AmpfxError, RuntimeError):
    """An error for calls made in an order or a combination that cannot give the right result."""


def is_library_file(filename: str) -> bool:
    """Whether a source file belongs to ampfx or torch, and so is not the user's."""
    return filename.startswith(_LIBRARY_FOLDERS)


def is_users_hook(hook: object) -> bool:
    """Whether a hook is none of DDP's, FSDP's and ampfx's own."""
    code = getattr(getattr(hook, "func", hook), "__code__", None)
    return code is None or not is_library_file(code.co_filename)


def is_own_file(filename: str) -> bool:
    return filename.startswith(_LIBRARY_FOLDERS[0])


def warn(message: str) -> None:
    """Warn, pointing at the nearest line of the user's code."""
    frame: FrameType | None = sys._getframe(1)
    level = 2
    while frame is not None and is_library_file(frame.f_code.co_filename):
        frame, level = frame.f_back, level + 1
    warnings.warn(f"ampfx: {message}", stacklevel=level)


class Notices:
    """The fallbacks that one model or scaler met: each is kept for `explain` and warned of once."""

    def __init__(self) -> None:
        self.messages: dict[str, str] = {}

    def note(self, topic: str, message: str) -> None:
        """For a fallback that costs too little to warn of."""
        self.messages.setdefault(topic, message)

    def once(self, topic: str, message: str) -> None:
        if topic not in self.messages:
            self.messages[topic] = message
            warn(message)


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known names closest to a misspelt one."""
    close = difflib.get_close_matches(name, sorted(set(known)), n=3, cutoff=0.0)
    return f"The nearest names are {', '.join(map(repr, close))}." if close else ""


def brief(value: object) -> str:
    """A value as an error message shows it: on one line, and short."""
    text = " ".join(repr(value).split())
    return text if len(text) <= 80 else f"{text[:77]}..."


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ArgumentTypeError(f"{name} must be True or False, but got {brief(value)}. Pass a bool.")
    return value


def is_out_of_memory(error: BaseException) -> bool:
    """The CPU's allocator and CUDA's libraries raise a plain RuntimeError for it."""
    words = "out of memory", "can't allocate memory", "ALLOC_FAILED"
    return isinstance(error, (torch.OutOfMemoryError, MemoryError)) or any(word in str(error) for word in words)
