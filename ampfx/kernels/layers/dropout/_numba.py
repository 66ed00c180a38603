"""Dropout on a CPU."""

from __future__ import annotations

from typing import Any

import torch

from ampfx.kernels.layers.dropout import threshold_of
from ampfx.kernels.runtime._numba_jobs import BLOCKS, compiled, extras, real, run, take_block
from ampfx.kernels.runtime._pages import in_huge_pages
from ampfx.kernels.runtime._simd import SIMD_WIDTH, load, store, survivors

_BLOCK = 1 << 13


@compiled
def _program(job: Any) -> None:
    x, out, kind, size, seed, threshold, factor = extras(job, 0, 7)
    while True:
        block = take_block(job)
        if block >= job[BLOCKS]:
            return
        end = min((block + 1) * _BLOCK, size)
        for at in range(block * _BLOCK, end, SIMD_WIDTH):
            store(out, kind, at, end, load(x, kind, at, end, 0) * survivors(seed, at, threshold) * real(factor))


def _drop(out: torch.Tensor, x: torch.Tensor, p: float, seed: int) -> torch.Tensor:
    """Into contiguous memory: the mask goes by an element's place in that order."""
    size = x.numel()
    run(_program, -(-size // _BLOCK), x.contiguous(), out, x.dtype, size, seed, threshold_of(p), 1 / (1 - p))
    return out


def forward(out: torch.Tensor, statistics: None, x: torch.Tensor, p: float, seed: int) -> None:
    if out.is_contiguous():
        _drop(out, x, p, seed)
    else:
        out.copy_(_drop(in_huge_pages(x.new_empty(x.shape)), x, p, seed))


def backward(grad: torch.Tensor, kept: Any, needs: Any, x: torch.Tensor, p: float, seed: int) -> tuple[torch.Tensor]:
    return (_drop(in_huge_pages(grad.new_empty(grad.shape)), grad, p, seed),)
