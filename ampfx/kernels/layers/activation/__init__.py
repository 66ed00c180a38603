"""An activation with the bias before it and the tensor that it gates, in one pass each way."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from ampfx.kernels.runtime._autograd import OptionalTensor, unread
from ampfx.kernels.runtime._first_use import sample_like, sample_tensor, sample_width
from ampfx.kernels.runtime._fused_op import SMALLEST, FusedOp

GELU, GELU_TANH, SILU, RELU = "gelu", "gelu_tanh", "silu", "relu"
_FUNCTIONS: dict[str, Any] = {
    GELU: F.gelu,
    GELU_TANH: lambda x: F.gelu(x, approximate="tanh"),
    SILU: F.silu,
    RELU: F.relu,
}


def _definition(x: torch.Tensor, shift: OptionalTensor, other: OptionalTensor, name: str) -> torch.Tensor:
    active = _FUNCTIONS[name](x if shift is None else x.float() + shift)
    return (active if other is None else active * other).to(x.dtype)  # type: ignore[no-any-return]


def _samples(x: torch.Tensor, shift: OptionalTensor, other: OptionalTensor, name: str) -> Iterator[tuple[Any, ...]]:
    width = sample_width(x.shape[-1])
    others = sample_like(shift, (width,), 1), sample_like(other, (11, width), 2), name
    yield sample_tensor((11, 2 * width), x, 0)[:, :width], *others


def _takes(x: torch.Tensor, shift: OptionalTensor, other: OptionalTensor, name: str) -> bool:
    if other is not None and (other.shape != x.shape or other.dtype is not x.dtype):
        return False
    if x.is_cpu:  # For the others, torch's kernels are as fast.
        return shift is None and (name == GELU_TANH or (name == SILU and other is not None))
    # An activation alone is one pass in torch too.
    return x.stride(-1) == 1 and (other is not None if shift is None else shift.shape == x.shape[-1:])


def _keeps(outputs: Any, x: torch.Tensor, shift: OptionalTensor, other: OptionalTensor, name: str) -> tuple[Any, ...]:
    """A ReLU's result, which the next layer keeps anyway, can stand for its input."""
    return (outputs[0], unread(shift), None, name) if name == RELU and other is None else (x, shift, other, name)


def as_rows(tensor: OptionalTensor) -> tuple[OptionalTensor, int]:
    """A tensor whose rows are dense and evenly spaced, as the halves of one projection are, and that spacing."""
    if tensor is None or tensor.is_contiguous():
        return tensor, 0 if tensor is None else tensor.shape[-1]
    rows = tensor.reshape(-1, tensor.shape[-1])
    rows = rows if rows.stride(1) == 1 else rows.contiguous()
    return rows, rows.stride(0)


ACTIVATION = FusedOp(
    "activation",
    _definition,
    outputs=lambda x, *others: (torch.empty_like(x) if x.is_cpu else x.new_empty(x.shape), None),
    samples=_samples,
    takes=_takes,
    devices=("cpu", "cuda"),
    smallest=4 * SMALLEST,  # torch's own kernels are not far behind.
    keeps=_keeps,
    variant=lambda x, shift, other, name: (sample_width(x.shape[-1]), name),
)
"""`name(x + shift)`, times `other` if there is one."""
