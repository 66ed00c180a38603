"""A bf16 linear layer, for the CPUs on which ampfx's own matrix product is the faster."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ampfx import _hardware, _torch
from ampfx._dtypes import BF16
from ampfx.kernels.layers._operation import Operation, wave

Optional = torch.Tensor | None
SHORTEST = 16
"""A product with a shorter side than this leaves most of a tile empty."""


def fewest_products() -> int | None:
    """The multiplications from which our product is to run on this CPU, or None for never.

    Without bf16 instructions torch's is two or more times slower than in fp32. With them it is close to ours, so a
    call must be long enough to pay for its launch from Python. Architectures other than x86 are torch's.
    """
    if not _torch.cpu_has("avx2"):
        return None
    return torch.get_num_threads() << 24 if _hardware.is_native(torch.device("cpu"), BF16) else 1 << 22


def pays(rows: Any, depth: Any, columns: Any) -> bool:
    """Whether a product of these sizes can be worth our kernel. A size that is not known yet may be large."""
    fewest, known = fewest_products(), [size for size in (rows, depth, columns) if isinstance(size, int)]
    if fewest is None or min(known, default=SHORTEST) < SHORTEST:
        return False
    return len(known) < 3 or rows * depth * columns >= fewest


def unread_factors(needs: Sequence[bool]) -> tuple[int, ...]:
    """Of input, weight and bias: each factor is read only for the other's gradient."""
    return (*(at for at in (0, 1) if not needs[1 - at]), 2)


def are_bf16(x: torch.Tensor, weight: torch.Tensor, bias: Optional) -> bool:
    """And the bias, if there is one, has a number for each of the weight's outputs."""
    return x.dtype is weight.dtype is BF16 and (bias is None or (bias.dtype is BF16 and bias.shape == weight.shape[:1]))


def _samples(x: torch.Tensor, *others: Any) -> tuple[Any, ...]:
    return wave((3, 5, 37), x, 0), wave((70, 37), x, 1), wave((70,), x, 2)


LINEAR = Operation("linear", F.linear, _samples, unread=unread_factors)


def _fits(x: torch.Tensor, weight: torch.Tensor, bias: Optional) -> bool:
    if x.is_nested or weight.ndim != 2 or x.shape[-1:] != weight.shape[1:] or not are_bf16(x, weight, bias):
        return False
    return pays(x.shape[:-1].numel(), *weight.shape)


def linear(input: torch.Tensor, weight: torch.Tensor, bias: Optional = None) -> torch.Tensor:
    return (LINEAR if _fits(input, weight, bias) else F.linear)(input, weight, bias)


def matmul(x: torch.Tensor, matrix: torch.Tensor, bias: Optional = None) -> torch.Tensor:
    """`x @ matrix + bias`."""
    return linear(x, matrix.t(), bias)


@functools.cache
def with_our_projections(attention: Callable[..., Any]) -> Callable[..., Any]:
    """`F.multi_head_attention_forward`, or a variant of it, with `linear` for its four projections."""
    helpers = {name: _torch.with_globals(helper, linear=linear) for name, helper in _torch.PROJECTIONS.items()}
    return _torch.with_globals(attention, linear=linear, **helpers)
