"""Tells of a capture or a compilation that takes long. The logger "ampfx" at the level ERROR turns that off."""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator

PATIENCE = 2.0
"""Seconds."""
_PAUSE = 5.0  # Pieces of work that follow each other within this many seconds count as one wait.
_TICK = 0.25
LOGGER = logging.getLogger("ampfx")


class _Wait:
    """The present run of captures and compilations."""

    lock = threading.Lock()
    seconds = 0.0
    ended = -_PAUSE
    is_logged = False


@contextlib.contextmanager
def progress(activity: str) -> Iterator[None]:
    """On a terminal or in a notebook, a line that counts the seconds and then goes. Elsewhere, one line in the log."""
    if not LOGGER.isEnabledFor(logging.WARNING) or not _Wait.lock.acquire(blocking=False):
        yield
        return
    started, done = time.monotonic(), threading.Event()
    if started - _Wait.ended > _PAUSE:
        _Wait.seconds, _Wait.is_logged = 0.0, False
    teller = threading.Thread(target=_tell, args=(activity, started - _Wait.seconds, done), daemon=True)
    try:
        teller.start()
        yield
    finally:
        _Wait.ended = time.monotonic()
        _Wait.seconds += _Wait.ended - started
        _Wait.lock.release()
        done.set()
        if teller.is_alive():
            teller.join()


@contextlib.contextmanager
def no_progress() -> Iterator[None]:
    """For a command that shows its own."""
    with _Wait.lock:
        yield


@contextlib.contextmanager
def progress_bar(label: str, total: float) -> Iterator[Callable[..., None]]:
    """A bar on a terminal, and a line for each stage elsewhere. A tick names the stage, and may say what is done."""
    from rich.console import Console
    from rich.progress import Progress

    log, said, is_shown = Console(stderr=True), set(), LOGGER.isEnabledFor(logging.WARNING)
    # A bar that redrew itself would run beside the timed steps.
    bar = Progress(console=log, transient=True, auto_refresh=False, disable=not (log.is_terminal and is_shown))
    with bar if not bar.disable else contextlib.nullcontext(), no_progress():
        task = bar.add_task("", total=total)

        def tick(doing: str, completed: float | None = None) -> None:
            bar.update(task, advance=1, completed=completed, description=f"{label}: {doing}", refresh=True)
            if bar.disable and is_shown and doing not in said:
                said.add(doing)
                print(f"{label}: {doing}", file=sys.stderr, flush=True)

        yield tick


def _tell(activity: str, since: float, done: threading.Event) -> None:
    if done.wait(max(since + PATIENCE - time.monotonic(), _TICK)):
        return
    stream = sys.stderr
    if stream is not None and (stream.isatty() or "ipykernel" in sys.modules):
        line = ""
        while not done.is_set():
            line = f"ampfx: {activity}, {time.monotonic() - since:.0f} s"
            print(f"\r{line}", end="", file=stream, flush=True)
            done.wait(_TICK)
        print("\r" + " " * len(line) + "\r", end="", file=stream, flush=True)
    elif not _Wait.is_logged:
        _Wait.is_logged = True
        LOGGER.warning("ampfx: %s. Later calls reuse the result.", activity)
