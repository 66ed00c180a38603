"""Max pooling of channels-last half images, which keeps each winner's place in two bytes where torch takes eight."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ampfx.kernels.layers._operation import SMALLEST, Operation, is_plain, wave

MOST_TAPS = 256
"""Places are kept in bf16, which counts exactly this far."""
FEWEST = 4 * SMALLEST
"""Elements. On fewer, torch's own kernels are as fast."""
Pair = tuple[int, ...]


class Pool(NamedTuple):
    taps: Pair
    stride: Pair
    padding: Pair
    ceil_mode: bool

    def results(self, axis: int, size: int) -> int:
        """With `ceil_mode` the last window may reach past the padding, but not start in it."""
        stride, padding = self.stride[axis], self.padding[axis]
        count = (size + 2 * padding - self.taps[axis] + (stride - 1) * self.ceil_mode) // stride + 1
        return count - ((count - 1) * stride >= size + padding)


def _reference(x: torch.Tensor, pool: Pool) -> torch.Tensor:
    return F.max_pool2d(x, pool.taps, pool.stride, pool.padding, 1, pool.ceil_mode)


def _samples(x: torch.Tensor, pool: Pool) -> tuple[Any, ...]:
    return wave((2, 7, 6, 19), x, 0).detach().permute(0, 3, 1, 2).requires_grad_(), Pool((3, 2), (2, 2), (1, 0), False)


MAX_POOL = Operation("max_pool", _reference, _samples)


def max_pool(x: torch.Tensor, taps: Pair, stride: Pair, padding: Pair, ceil_mode: bool) -> torch.Tensor:
    pool = Pool(taps, stride, padding, ceil_mode)
    is_dense = is_plain(x) and x.is_contiguous(memory_format=torch.channels_last) and not x.is_contiguous()
    fits = is_dense and x.numel() >= FEWEST and min(pool.results(0, x.shape[2]), pool.results(1, x.shape[3])) > 0
    return (MAX_POOL if fits else _reference)(x, pool)
