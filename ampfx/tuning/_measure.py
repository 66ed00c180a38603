"""Measures the time and the memory of a step."""

from __future__ import annotations

import gc
import os
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

from ampfx.tuning._variants import Variant

WARM_UP_STEPS = 4  # Some models change themselves in the first call. A CUDA graph is captured three calls later.


def seconds_for(work: Callable[[], Any], device: str) -> float:
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    started = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - started


def interleave(
    works: dict[str, Callable[[], Any]], rounds: int, device: str, tick: Callable[[], Any]
) -> dict[str, list[float]]:
    """Each round times every variant once, starting from a different one, so that noise falls on all alike."""
    names = list(works)
    times: dict[str, list[float]] = {name: [] for name in works}
    for number in range(rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            times[name].append(seconds_for(works[name], device))
        tick()
    return times


def quartiles(values: Sequence[float]) -> dict[str, float]:
    low, median, high = statistics.quantiles(values, n=4, method="inclusive") if len(values) > 1 else [*values] * 3
    return {"median": median, "q1": low, "q3": high}


def _host_storages() -> list[torch.UntypedStorage]:
    tensors = [found for found in gc.get_objects() if type(found) in (torch.Tensor, nn.Parameter)]
    return [tensor.untyped_storage() for tensor in tensors if tensor.is_cpu and tensor.layout is torch.strided]


def live_bytes(device: str, held: Sequence[torch.UntypedStorage] = ()) -> int:
    """`held` are storages that may no longer have a tensor."""
    gc.collect()
    if device == "cuda":
        return torch.cuda.memory_allocated()
    storages = [*_host_storages(), *held]
    # Several storages may begin at one address, and the largest then holds the others.
    return sum(dict(sorted((storage.data_ptr(), storage.nbytes()) for storage in storages)).values())


def transient_bytes(step: Callable[[], Any], device: str) -> int:
    """The most tensor memory that one step holds at once, above what it starts with."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler announces every start and stop.
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        step()
    events = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
    level = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        level += event.nbytes()
        peak = max(peak, level)
    return peak


def started(make: Callable[[], Variant], device: str) -> tuple[Variant, float, int]:
    """A warm variant, the seconds that it took to get there, and its peak: what it keeps and what a step adds."""
    earlier = _host_storages() if device == "cpu" else []  # One that was freed meanwhile would count as a saving.
    before, begun = live_bytes(device, earlier), time.perf_counter()
    variant = make()
    seconds_for(lambda: [variant.step() for _ in range(WARM_UP_STEPS)], device)  # type: ignore[func-returns-value]
    seconds = time.perf_counter() - begun
    return variant, seconds, live_bytes(device, earlier) - before + transient_bytes(variant.step, device)


def ratios(one: Sequence[float], other: Sequence[float]) -> dict[str, float]:
    """The quartiles of two variants' ratios within rounds."""
    return quartiles([a / b for a, b in zip(one, other, strict=True)])
