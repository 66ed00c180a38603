"""What keeps a function out of a CUDA graph."""

from __future__ import annotations

import traceback
from collections.abc import Collection
from typing import NamedTuple

from ampfx._errors import AmpfxError
from ampfx._sources import Source


class Obstacle(NamedTuple):
    """A reason with its fix, and the line at fault if that is known."""

    reason: str
    source: Source | None = None


def obstacle_of(error: BaseException, files: Collection[str]) -> Obstacle:
    """For the error that has ended a capture, at its innermost line in one of these files."""
    frames = [Source(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    source = next((frame for frame in reversed(frames) if frame.file in files), None)
    if source is None and error.__context__ is not None:  # The end of a spoilt capture raises too.
        return obstacle_of(error.__context__, files)
    message = str(error).strip().partition("\n")[0].rstrip(".")
    if "when stream is capturing" in message or "between CPU and CUDA" in message:
        reason = "it waits for the device. Keep numbers in CUDA tensors, and read those that it returns"
    elif "stream" in message and ("legacy" in message or "stale" in message):
        reason = "an earlier autograd graph is still alive. Delete or detach the results of calls that came before"
    else:
        reason = message if isinstance(error, AmpfxError) else f"its capture failed: {message}"
    return Obstacle(reason, source)
