"""Dropout on a GPU."""

# ruff: noqa: N803
import torch
import triton
import triton.language as tl

from ampfx.kernels.layers.dropout import kernels_of, threshold_of
from ampfx.kernels.runtime._triton import launch, read, write

_BLOCK = 2048


@triton.jit
def _mixed(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


@triton.jit
def dropped(values: tl.tensor, at: tl.tensor, seed: tl.tensor, threshold: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """The values at these places after dropout, by the mask that `survivors` defines. Without a seed, as they are."""
    if seed is not None:
        number = tl.load(seed)
        bits = _mixed(_mixed(at.to(tl.uint32) + number.to(tl.uint32)) ^ (number >> 32).to(tl.uint32))
        values *= tl.where(bits >= threshold.to(tl.uint32), factor, 0.0)
    return values


def rate_of(p: float) -> tuple[int, float]:
    """The last arguments of `dropped`."""
    return threshold_of(p), 1 / (1 - p)


@triton.jit(do_not_specialize=["threshold"])
def drop(
    x: tl.tensor,
    out: tl.tensor,
    seed: tl.tensor,
    threshold: tl.int64,
    factor: tl.float32,
    size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    write(out + at, dropped(read(x + at, at < size), at, seed, threshold, factor), at < size)


def _drop(out: torch.Tensor, x: torch.Tensor, p: float, seed: torch.Tensor) -> torch.Tensor:
    launch(drop, -(-x.numel() // _BLOCK), x.device, x.contiguous(), out, seed, *rate_of(p), x.numel(), _BLOCK)
    return out


forward, backward = kernels_of(_drop)
