"""SiLU and the tanh form of GELU on a CPU."""

from __future__ import annotations

import math
from typing import Any

import torch

from ampfx.kernels.layers.activation import SILU, as_rows
from ampfx.kernels.runtime._numba_jobs import BLOCKS, compiled, extras, inlined, run, take_block
from ampfx.kernels.runtime._pages import in_huge_pages
from ampfx.kernels.runtime._simd import SIMD_WIDTH, element, exp, if_below, load, magnitude, store

_BLOCK = 1 << 13
_LINEAR, _CUBIC = 2 * math.sqrt(2 / math.pi), 2 * math.sqrt(2 / math.pi) * 0.044715


@inlined
def _share(x: Any, is_silu: int) -> tuple[Any, Any]:
    """Each activation is `x * share(x)`. Gives the share and its derivative."""
    small = exp(0 - magnitude(x if is_silu else x * (_LINEAR + _CUBIC * x * x)))
    large = 1 / (1 + small)
    slope = small * large * large
    return if_below(x, 0, small * large, large), slope if is_silu else slope * _LINEAR + slope * x * x * (3 * _CUBIC)


@compiled
def _program(job: Any) -> None:
    """Forward if there is no `grad`."""
    x, x_stride, other, other_stride, grad, grad_stride, out, other_out, kind, size, width, height, is_silu = extras(
        job, 0, 13
    )
    while True:
        block = take_block(job)
        if block >= job[BLOCKS]:
            return
        for row in range(block * height, (block + 1) * height):
            end = min(width, size - row * width)
            x_row, other_row = element(x, kind, row * x_stride), element(other, kind, row * other_stride)
            grad_row, out_row = element(grad, kind, row * grad_stride), element(out, kind, row * width)
            for at in range(0, end, SIMD_WIDTH):
                value = load(x_row, kind, at, end, 0)
                share, slope = _share(value, is_silu)
                result = value * share
                if grad:
                    g = load(grad_row, kind, at, end, 0)
                    if other:
                        store(element(other_out, kind, row * width), kind, at, end, g * result)
                    result = g * (share + value * slope)
                if other:
                    result *= load(other_row, kind, at, end, 0)
                store(out_row, kind, at, end, result)


def _run(name: str, inputs: tuple[Any, ...], out: torch.Tensor, other_out: torch.Tensor | None = None) -> None:
    """The outputs are dense, and the inputs are read in the order of the outputs' memory."""
    if not out.is_contiguous():
        order = sorted(range(out.ndim), key=out.stride, reverse=True)
        inputs = tuple(None if each is None else each.permute(order) for each in inputs)
    size, width = out.numel(), inputs[0].shape[-1]
    if width < SIMD_WIDTH or all(each is None or each.is_contiguous() for each in inputs):
        width, rows = _BLOCK, [(None if each is None else each.contiguous(), _BLOCK) for each in inputs]
    else:  # Such as the halves of one projection, which are read where they lie.
        rows = list(map(as_rows, inputs))
    height = max(1, _BLOCK // width)
    operands = [cell for pair in rows for cell in pair]
    run(_program, -(-size // (width * height)), *operands, out, other_out, out.dtype, size, width, height, name == SILU)


def forward(
    out: torch.Tensor, statistics: None, x: torch.Tensor, shift: None, other: torch.Tensor | None, name: str
) -> None:
    _run(name, (x, other, None), out)


def backward(
    grad: torch.Tensor, kept: Any, needs: Any, x: torch.Tensor, shift: None, other: torch.Tensor | None, name: str
) -> tuple[torch.Tensor | None, ...]:
    out = in_huge_pages(torch.empty_like(x))
    other_out = None if other is None else in_huge_pages(torch.empty_like(out))
    _run(name, (x, other, grad), out, other_out)
    return out, None, other_out
