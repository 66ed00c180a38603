"""Rotary position embedding on a CPU."""

from __future__ import annotations

from typing import Any

import torch

from ampfx.kernels.layers.rotation import kernels_of
from ampfx.kernels.runtime._numba_jobs import BLOCKS, compiled, extras, inlined, run, take_block
from ampfx.kernels.runtime._simd import SIMD_WIDTH, element, load, store

_BLOCK = 1 << 13


@inlined
def _halves(tensor: Any, i: int, j: int, k: int, half: int) -> tuple[int, int, int]:
    address, kind, i_stride, j_stride, k_stride = tensor
    first = element(address, kind, i * i_stride + j * j_stride + k * k_stride)
    return first, element(first, kind, half), kind


@compiled
def _program(job: Any) -> None:
    rows, middle, inner, half, height, transposed = extras(job, 20, 6)
    while True:
        block = take_block(job)
        if block >= job[BLOCKS]:
            return
        i, rest = divmod(block * height, middle * inner)
        j, k = divmod(rest, inner)
        for _ in range(block * height, min((block + 1) * height, rows)):
            x1, x2, kind = _halves(extras(job, 0, 5), i, j, k, half)
            cos1, cos2, cos_kind = _halves(extras(job, 5, 5), i, j, k, half)
            sin1, sin2, sin_kind = _halves(extras(job, 10, 5), i, j, k, half)
            out1, out2, out_kind = _halves(extras(job, 15, 5), i, j, k, half)
            for at in range(0, half, SIMD_WIDTH):
                a, b = load(x1, kind, at, half, 0), load(x2, kind, at, half, 0)
                down, up = 0 - load(sin1, sin_kind, at, half, 0), load(sin2, sin_kind, at, half, 0)
                if transposed:
                    down, up = up, down
                store(out1, out_kind, at, half, a * load(cos1, cos_kind, at, half, 0) + b * down)
                store(out2, out_kind, at, half, b * load(cos2, cos_kind, at, half, 0) + a * up)
            k += 1
            if k == inner:
                i, j, k = (i + 1, 0, 0) if j + 1 == middle else (i, j + 1, 0)


def _rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, out: torch.Tensor, is_transposed: bool) -> None:
    operands = [cell for each in (x, cos, sin, out) for cell in (each, each.dtype, *each.stride()[:3])]
    _, middle, inner, width = x.shape
    rows, height = x.numel() // width, max(1, _BLOCK // width)
    run(_program, -(-rows // height), *operands, rows, middle, inner, width // 2, height, is_transposed)


forward, backward = kernels_of(_rotate)
