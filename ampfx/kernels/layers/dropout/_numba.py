"""Dropout on a CPU."""

from __future__ import annotations

from typing import Any

import torch

from ampfx.kernels.layers.dropout import kernels_of, threshold_of
from ampfx.kernels.runtime._numba_jobs import BLOCKS, compiled, extras, real, run, take_block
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


def _drop(out: torch.Tensor, x: torch.Tensor, p: float, seed: torch.Tensor) -> torch.Tensor:
    size = x.numel()
    run(_program, -(-size // _BLOCK), x.contiguous(), out, x.dtype, size, int(seed), threshold_of(p), 1 / (1 - p))
    return out


forward, backward = kernels_of(_drop)
