"""What a CUDA graph's capture needs of any launch: memory that outlives it, and no result that is used at once."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from ampfx._errors import UsageError

_Value = TypeVar("_Value")
_MOST_CACHED = 64
_READ_BY_GRAPHS: list[Any] = []
_REHEARSALS: list[None] = []  # Not a thread's own: a checkpoint's recomputation runs on another.


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def is_for_replays() -> bool:
    """Whether the work must suit any later contents of its tensors: in a capture, and in a rehearsal of one."""
    return bool(_REHEARSALS) or is_capturing()


@contextlib.contextmanager
def rehearsal() -> Iterator[None]:
    """Inside, layers take the kernels that they will in a capture, which is too late for their first use."""
    _REHEARSALS.append(None)
    try:
        yield
    finally:
        _REHEARSALS.pop()


def keep_for_replays(value: _Value) -> _Value:
    """Nothing tells when a graph dies, so the small tables that one reads stay for good."""
    _READ_BY_GRAPHS.append(value)
    return value


def cached_upload(upload: Callable[..., _Value]) -> Callable[..., _Value]:
    """A cache for tensors that never change. The function's last argument is their device.

    Each stream has its own, since only the stream of an upload is sure to read it after the copy. A capture begins with
    a wait for all streams, and so may read any. What is made in a capture is empty until a replay, and stays out.
    """
    cache: dict[tuple[Any, ...], dict[torch.Stream | None, _Value]] = {}

    @functools.wraps(upload)
    def get(*args: Any) -> _Value:
        by_stream = cache.get(args)
        if is_capturing():
            return keep_for_replays(next(iter(by_stream.values()))) if by_stream else upload(*args)
        if by_stream is None:
            if len(cache) >= _MOST_CACHED:
                cache.pop(next(iter(cache)), None)
            by_stream = cache[args] = {}
        stream = torch.accelerator.current_stream(args[-1]) if args[-1].type in ("cuda", "xpu") else None
        if stream not in by_stream:
            by_stream[stream] = upload(*args)
        return by_stream[stream]

    return get


def refuse_cold_capture(missing: str) -> None:
    if is_capturing():
        raise UsageError(
            f"A CUDA graph can hold only work that has run before, but {missing}. Take a few ordinary steps of the "
            "same shapes on a side stream first, as torch's recipe for CUDA graphs does."
        )
