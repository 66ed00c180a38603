"""Time the step alone: check, clip, AdamW and the stochastic rounding of bf16 weights.

    python benchmarks/step.py                 # 50M parameters, 2,000 small tensors, and 500M parameters
    python benchmarks/step.py 50M --device cuda

The peer is GradScaler with foreach clipping and fused AdamW, and the casts that autocast needs: each weight to bf16,
and each gradient back. The floor is the time that ampfx's bytes take at the bandwidth of a plain copy.
500M needs 17 GB.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from torch import nn

import ampfx
from ampfx.cli._measure import interleave, quartiles

SIZES = {"50M": (50, 1_000_000), "small": (2000, 1024), "500M": (250, 2_000_000)}
"""Tensors, and the elements in each."""
BYTES_PER_PARAMETER = 2 + (2 + 2 + 4 + 4) + (2 + 4 + 4)
"""The gradient is read twice. The weight and two moments are read and written."""


def weights(count: int, size: int, device: str) -> nn.Module:
    return nn.ParameterList(torch.randn(size, device=device) for _ in range(count))


def torch_step(model: nn.Module, grads: list[torch.Tensor], device: str) -> Callable[[], object]:
    params = list(model.parameters())
    optimizer, scaler = torch.optim.AdamW(params, fused=True), torch.amp.GradScaler(device)
    scaler.scale(torch.ones((), device=device))

    @torch.no_grad()
    def step() -> object:
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad.float()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return [param.bfloat16() for param in params]

    return step


def ampfx_step(model: nn.Module, grads: list[torch.Tensor]) -> Callable[[], object]:
    model, scaler = ampfx.transform(model, "O2", dtype="bf16", master_weights=False)
    optimizer = torch.optim.AdamW(model.parameters())
    for param, grad in zip(model.parameters(), grads, strict=True):
        param.grad = grad
    return lambda model=model: scaler.step(optimizer, max_grad_norm=1.0)


def measure_step(count: int, size: int, device: str, rounds: int) -> dict[str, float]:
    """Median milliseconds of the peer, of ampfx and of the floor, and the median of the ratios."""
    grads = [torch.randn(size, device=device).bfloat16() for _ in range(count)]
    source, target = (torch.ones(min(count * size * 4, 2**26), device=device) for _ in range(2))
    works = {
        "ampfx": ampfx_step(weights(count, size, device), grads),
        "torch": torch_step(weights(count, size, device), grads, device),
        "copy": lambda: target.copy_(source),
    }
    interleave(works, 2, device, lambda: None)
    times = interleave(works, rounds, device, lambda: None)
    medians = {name: 1000 * quartiles(seconds)["median"] for name, seconds in times.items()}
    floor = medians.pop("copy") * count * size * BYTES_PER_PARAMETER / (2 * source.nbytes)
    ratios = [peer / own for peer, own in zip(times["torch"], times["ampfx"], strict=True)]
    return {**medians, "floor": floor, "speedup": quartiles(ratios)["median"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sizes", nargs="*", metavar="SIZE", default=list(SIZES), help=", ".join(SIZES))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    if not set(options.sizes) <= set(SIZES) or options.rounds < 2:
        parser.error(f"a size is one of {', '.join(SIZES)}, and --rounds is at least 2")
    table = Table("parameters", "tensors", "torch, ms", "ampfx, ms", "floor, ms", "speed", box=box.SIMPLE_HEAD)
    for count, size in map(SIZES.get, options.sizes):
        found = measure_step(count, size, options.device, options.rounds)
        times = (f"{found[name]:.1f}" for name in ("torch", "ampfx", "floor"))
        table.add_row(f"{count * size:,}", f"{count:,}", *times, f"{found['speedup']:.2f}")
    Console().print(table)


if __name__ == "__main__":
    main()
