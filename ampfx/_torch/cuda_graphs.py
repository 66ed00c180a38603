"""The capture of a CUDA graph."""

from __future__ import annotations

import contextlib
import gc
import warnings
from collections.abc import Iterator
from typing import Any

import torch

_FAILED: list[torch.cuda.CUDAGraph] = []
"""The allocator of pinned memory may still refer to them."""


@contextlib.contextmanager
def capturing(graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
    """`torch.cuda.graph` on the current stream. After a failure, which torch 2.11 leaves open, all is as before."""
    stream, collects = torch.cuda.current_stream(), gc.isenabled()
    gc.disable()  # It could destroy another graph, which would spoil the capture.
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            try:
                # A data loader's thread may go on pinning memory.
                with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                    yield
            except BaseException:
                _close(graph, pool, stream)
                raise
    finally:
        if collects:
            gc.enable()


def _close(graph: torch.cuda.CUDAGraph, pool: Any, stream: torch.cuda.Stream) -> None:
    with contextlib.suppress(RuntimeError):  # torch has closed it.
        torch._C._cuda_endAllocateToPool(stream.device_index, pool)
        torch._C._cuda_releasePool(stream.device_index, pool)
        _FAILED.append(graph)
    with torch.cuda.graph(torch.cuda.CUDAGraph(), None, stream, capture_error_mode="thread_local"):
        pass  # Only the end of a capture lets the generator draw outside one again.
