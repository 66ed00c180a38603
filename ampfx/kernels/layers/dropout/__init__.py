"""Dropout from a hash of each element's position. Backward makes the mask again, so none is kept.

One number from the device's generator seeds each call, so it follows `torch.manual_seed`, and checkpointing and CUDA
graphs treat it as torch's. The mask depends on that number and the shape alone: not on the dtype or the layout.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ampfx._dtypes import CASTABLE
from ampfx._torch.dynamo import under_another_tracer
from ampfx._torch.tensors import is_plain
from ampfx.kernels.runtime._autograd import unread
from ampfx.kernels.runtime._first_use import sample_tensor
from ampfx.kernels.runtime._fused_op import SMALLEST, FusedOp
from ampfx.kernels.runtime._pages import in_huge_pages

_LOW = 0xFFFFFFFF


def draw_seed(like: torch.Tensor) -> torch.Tensor:
    return torch.randint(2**62, (), device=like.device)


def threshold_of(p: float) -> int:
    """An element is dropped if its 32-bit hash is below this."""
    return min(round(p * 2**32), _LOW)


def _mixed(x: torch.Tensor) -> torch.Tensor:
    """Chris Wellons's lowbias32, which is in the public domain."""
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B)):
        x = ((x ^ (x >> shift)) * factor) & _LOW
    return x ^ (x >> 16)


def survivors(shape: Sequence[int], p: float, seed: torch.Tensor) -> torch.Tensor:
    """The mask, True where an element is kept."""
    at = torch.arange(torch.Size(shape).numel(), device=seed.device)
    bits = _mixed(_mixed((at + seed) & _LOW) ^ (((at >> 32) + (seed >> 32)) & _LOW))
    return (bits >= threshold_of(p)).view(shape)


def _definition(x: torch.Tensor, p: float, seed: torch.Tensor) -> torch.Tensor:
    return (x.float() * survivors(x.shape, p, seed) * (1 / (1 - p))).to(x.dtype)


def kernels_of(drop: Callable[..., torch.Tensor]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Forward and backward from `drop(out, x, p, seed)`, which writes to contiguous memory: the mask has that order."""

    def backward(grad: torch.Tensor, kept: Any, needs: Any, x: Any, *options: Any) -> tuple[torch.Tensor]:
        return (drop(in_huge_pages(grad.new_empty(grad.shape)), grad, *options),)

    def forward(out: torch.Tensor, statistics: None, x: torch.Tensor, *options: Any) -> None:
        if out.is_contiguous():
            drop(out, x, *options)
        else:
            out.copy_(*backward(x, None, None, None, *options))

    return forward, backward


DROPOUT = FusedOp(
    "dropout",
    _definition,
    outputs=lambda x, p, seed: (torch.empty_like(x), None),  # A later view may rely on the layout.
    samples=lambda x, p, seed: [
        (sample_tensor((3, 37), x, 0), 0.25, torch.full_like(seed, 2**61 + 5)),
        (sample_tensor((3, 37), x, 0).t(), 0.5, torch.ones_like(seed)),
    ],
    devices=("cpu", "cuda"),
    keeps=lambda outputs, x, *options: (unread(x), *options),
)


def is_hashed(x: torch.Tensor, size: int, p: Any) -> bool:
    """Whether a dropout of `size` elements draws from the hash. Attention's dropout follows the same rule."""
    fits = size >= SMALLEST and type(p) is float and 0 < p < 1 and x.dtype in CASTABLE and is_plain(x)
    fits = fits and (x.is_cpu or (x.is_cuda and size <= _LOW))  # A GPU's kernel counts places in 32 bits.
    return fits and not under_another_tracer()  # Which would record the seed as a constant.


def dropout(input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> torch.Tensor:
    """`F.dropout`."""
    if inplace or not (training and is_plain(input) and is_hashed(input, input.numel(), p)):
        return F.dropout(input, p, training, inplace)
    return DROPOUT(input, p, draw_seed(input))  # type: ignore[no-any-return]


def dropout_in_fp32(x: torch.Tensor, p: float) -> torch.Tensor:
    """`dropout(x.float(), p).to(x.dtype)`. Only torch's own mask depends on the dtype."""
    return dropout(x if is_plain(x) and is_hashed(x, x.numel(), p) else x.float(), p).to(x.dtype)
