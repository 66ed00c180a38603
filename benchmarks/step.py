"""Time the step alone: check, clip and AdamW.

    python benchmarks/step.py                 # 50M parameters, 2,000 small tensors, and 500M parameters
    python benchmarks/step.py 50M --device cuda

The peer is torch at its best: fused AdamW on fp32 weights and gradients, which clips and skips as it updates. The floor
is the time that ampfx's bytes take at the bandwidth of a plain copy.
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
from ampfx.tuning._measure import interleave, quartiles

SIZES = {"50M": (50, 1_000_000), "small": (2000, 1024), "500M": (250, 2_000_000)}
"""Tensors, and the elements in each."""


def weights(count: int, size: int, device: str) -> nn.Module:
    return nn.ParameterList(torch.randn(size, device=device) for _ in range(count))


def torch_step(model: nn.Module, grads: list[torch.Tensor]) -> Callable[[], object]:
    params = list(model.parameters())
    optimizer = torch.optim.AdamW(params, fused=True)
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad.float()

    def step() -> None:
        norm = nn.utils.get_total_norm([param.grad for param in params], foreach=True)
        optimizer.grad_scale, optimizer.found_inf = norm.clamp(min=1.0), norm.isfinite().logical_not().float()
        optimizer.step()

    return step


def ampfx_step(model: nn.Module, grads: list[torch.Tensor], is_half: bool) -> Callable[[], object]:
    model, scaler = ampfx.transform(model, "O2", dtype="bf16", master_weights=not is_half)
    optimizer = torch.optim.AdamW(model.parameters())
    for param, grad in zip(model.parameters(), grads, strict=True):
        param.grad = grad.to(param.dtype)
    return lambda model=model: scaler.step(optimizer, max_grad_norm=1.0)


def measure_step(count: int, size: int, device: str, rounds: int, is_half: bool = False) -> dict[str, float]:
    """Median milliseconds of the peer, of ampfx and of the floor, and the median of the ratios."""
    grads = [torch.randn(size, device=device).bfloat16() for _ in range(count)]
    source, target = (torch.ones(min(count * size * 4, 2**26), device=device) for _ in range(2))
    works = {
        "ampfx": ampfx_step(weights(count, size, device), grads, is_half),
        "torch": torch_step(weights(count, size, device), grads),
        "copy": lambda: target.copy_(source),
    }
    interleave(works, 2, device, lambda: None)
    times = interleave(works, rounds, device, lambda: None)
    medians = {name: 1000 * quartiles(seconds)["median"] for name, seconds in times.items()}
    # The gradient is read twice. The weight and two fp32 moments are read and written.
    bytes_per_parameter = 4 * (2 if is_half else 4) + 4 * 4
    floor = medians.pop("copy") * count * size * bytes_per_parameter / (2 * source.nbytes)
    ratios = [peer / own for peer, own in zip(times["torch"], times["ampfx"], strict=True)]
    return {**medians, "floor": floor, "speedup": quartiles(ratios)["median"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sizes", nargs="*", metavar="SIZE", default=list(SIZES), help=", ".join(SIZES))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--half-weights", action="store_true", help="give ampfx bf16 weights and gradients")
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    if not set(options.sizes) <= set(SIZES) or options.rounds < 2:
        parser.error(f"a size is one of {', '.join(SIZES)}, and --rounds is at least 2")
    table = Table("parameters", "tensors", "torch, ms", "ampfx, ms", "floor, ms", "speed", box=box.SIMPLE_HEAD)
    for count, size in map(SIZES.get, options.sizes):
        found = measure_step(count, size, options.device, options.rounds, options.half_weights)
        times = (f"{found[name]:.1f}" for name in ("torch", "ampfx", "floor"))
        table.add_row(f"{count * size:,}", f"{count:,}", *times, f"{found['speedup']:.2f}")
    Console().print(table)


if __name__ == "__main__":
    main()
