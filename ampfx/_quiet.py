"""Holds back the warnings and log records of one thread. `catch_warnings` and `logging.disable` act on all threads."""

from __future__ import annotations

import contextlib
import logging
import threading
import warnings
from collections.abc import Iterator
from typing import Any


class _InThisThread:
    """A filter for `warnings` and for `logging` that matches what one thread says, unless it is ampfx's own."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def match(self, message: str) -> bool:
        return threading.get_ident() == self._thread and not message.startswith("ampfx:")

    def filter(self, record: logging.LogRecord) -> bool:
        return threading.get_ident() != self._thread or record.levelno > logging.ERROR


@contextlib.contextmanager
def warnings_ignored() -> Iterator[None]:
    entry = "ignore", _InThisThread(), Warning, None, 0
    filters: Any = warnings.filters
    filters.insert(0, entry)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # `resetwarnings` was called meanwhile.
            filters.remove(entry)


@contextlib.contextmanager
def logs_ignored(package: str) -> Iterator[None]:
    """For the loggers of a package that have handlers of their own, as torch's do."""
    loggers = [each for name, each in list(logging.root.manager.loggerDict.items()) if name.split(".")[0] == package]
    handlers, own = {handler for each in loggers for handler in getattr(each, "handlers", ())}, _InThisThread()
    try:
        for handler in handlers:
            handler.addFilter(own)
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(own)
