"""Measures the variants on one workload."""

from __future__ import annotations

import gc
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

from ampfx._hardware import without_tf32
from ampfx.cli import _variants as variants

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
    low, median, high = statistics.quantiles(values, n=4, method="inclusive")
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
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        step()
    events = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
    level = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        level += event.nbytes()
        peak = max(peak, level)
    return peak


def gradient(variant: variants.Variant, weights: dict[str, torch.Tensor]) -> list[torch.Tensor]:
    """At the first weights and without dropout, whose random numbers differ between compilers."""
    variant.model.load_state_dict(weights)
    for module in variant.model.modules():
        module.training = hasattr(module, "running_mean")
    torch.manual_seed(0)
    variant.backward()
    params = variant.model.parameters()
    grads = [torch.zeros_like(p, device="cpu") if p.grad is None else p.grad.to_dense().cpu() for p in params]
    variant.model.zero_grad()
    return grads


def relative_error(got: list[torch.Tensor], want: list[torch.Tensor]) -> float:
    wrong = sum((one.double() - other.double()).square().sum() for one, other in zip(got, want, strict=True))
    return math.sqrt(wrong / sum(other.double().square().sum() for other in want))


def measure(
    model: nn.Module,
    loss: variants.Loss,
    names: Sequence[str],
    device: str,
    dtype: torch.dtype,
    rounds: int,
    tick: Callable[[str], Any],
) -> dict[str, dict[str, Any]]:
    """For each variant its figures, or {"error": ...} if it cannot run."""
    results: dict[str, dict[str, Any]] = {name: {} for name in names}
    running: dict[str, variants.Variant] = {}
    with without_tf32():  # First, while there is room.
        want = gradient(variants.make("fp32", model, loss, device, dtype), model.state_dict())
    warm_up = {}
    for name in names:
        tick(f"starting {name}")
        earlier = _host_storages()  # One that was freed meanwhile would count as a saving.
        before = live_bytes(device, earlier)

        def start(name: str = name) -> None:
            variant = variants.make(name, model, loss, device, dtype)
            for _ in range(WARM_UP_STEPS):
                variant.step()
            running[name] = variant

        try:
            warm_up[name] = seconds_for(start, device)
        except Exception as error:  # One variant's failure, such as a missing compiler, is a result too.
            results[name]["error"] = f"{type(error).__name__}: {error}".splitlines()[0]
            continue
        results[name]["peak_bytes"] = live_bytes(device, earlier) - before + transient_bytes(running[name].step, device)
        del earlier
    if not running:
        return results

    times = interleave(
        {name: variant.step for name, variant in running.items()}, rounds, device, lambda: tick("timing")
    )
    for name in list(running):
        variant = running.pop(name)
        tick(f"checking {name}")
        result = results[name]
        result["step_seconds"] = quartiles(times[name])
        if variants.PEER in times:
            result["speedup"] = quartiles(
                [peer / own for peer, own in zip(times[variants.PEER], times[name], strict=True)]
            )
        if (base := variants.base_of(name)) != name and base in times:
            result["slowdown"] = quartiles([own / full for full, own in zip(times[base], times[name], strict=True)])
        peers = [times[peer] for peer in variants.TORCHS_OWN if peer in times]
        if peers:
            best = min(peers, key=statistics.median)
            result["speedup_over_best"] = quartiles([peer / own for peer, own in zip(best, times[name], strict=True)])
        result["startup_seconds"] = max(0.0, warm_up[name] - WARM_UP_STEPS * result["step_seconds"]["median"])
        result["gradient_error"] = relative_error(gradient(variant, model.state_dict()), want)
    return results
