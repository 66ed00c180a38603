"""Layer norm and RMS norm, with the bias, the dropout and the residual sum before them, and the casts around them.

    total = residual + dropout(x + shift)
    result = norm(total) * weight + bias

The arithmetic is fp32, whatever the dtypes. Backward keeps only the total and two numbers a row.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ampfx._dtypes import FP32
from ampfx._torch.modes import count_dispatch_modes, no_dispatch_modes, transforms_ops
from ampfx._torch.tensors import is_plain
from ampfx.kernels.layers.dropout import draw_seed, is_hashed, survivors
from ampfx.kernels.runtime._autograd import OptionalTensor, unread
from ampfx.kernels.runtime._first_use import sample_like, sample_tensor
from ampfx.kernels.runtime._fused_op import FusedOp, Outputs

_WIDEST_ON_GPU = 8192  # A program holds a whole row in its registers.


def rms_norm(x: torch.Tensor, shape: Sequence[int], weight: OptionalTensor, eps: float) -> torch.Tensor:
    """`F.rms_norm`, hidden from selective checkpointing, which refuses the write that it makes to its mean on a CPU."""
    if count_dispatch_modes() and x.is_cpu and is_plain(x) and not transforms_ops():
        with no_dispatch_modes():
            return F.rms_norm(x, shape, weight, eps)
    return F.rms_norm(x, shape, weight, eps)


class Form(NamedTuple):
    """The options of one norm."""

    shape: tuple[int, ...]
    eps: float
    centre: bool
    """It is a layer norm."""
    dtype: torch.dtype
    second_dtype: torch.dtype | None = None
    """That of the result for a second reader. Its gradient is then added to the first's in the kernel."""
    total_dtype: torch.dtype | None = None
    """None if there is no residual. The total is then `x` itself."""
    p: float = 0.0


def _definition(x: torch.Tensor, shift: Any, residual: Any, weight: Any, bias: Any, seed: Any, form: Form) -> Outputs:
    wide, total = x.float() if shift is None else x.float() + shift, None
    wide = wide if seed is None else wide * survivors(x.shape, form.p, seed) * (1 / (1 - form.p))
    if form.total_dtype is not None:
        wide = wide + residual
        total = wide.to(form.total_dtype)
        wide = wide + (total - wide).detach()  # The norm reads the rounded total, but its gradient stays in fp32.
    weight, bias = (None if each is None else each.float() for each in (weight, bias))
    if form.centre:
        wide = F.layer_norm(wide, form.shape, weight, bias, form.eps)
    else:
        wide = rms_norm(wide, form.shape, weight, form.eps)
    second = form.second_dtype and wide.view_as(wide).to(form.second_dtype)
    return wide.to(form.dtype), second, total


def _outputs(x: torch.Tensor, *others: Any) -> Outputs:
    """The statistics are each row's mean and inverse deviation."""
    form = others[-1]
    result, total = (
        x.new_empty(x.shape, dtype=form.dtype),
        form.total_dtype and x.new_empty(x.shape, dtype=form.total_dtype),
    )
    if form.second_dtype is form.dtype:
        second = result.detach()
    else:
        second = form.second_dtype and x.new_empty(x.shape, dtype=form.second_dtype)
    return result, second, total, x.new_empty((*x.shape[: -len(form.shape)], 2), dtype=FP32)


def _keeps(outputs: Outputs, x: torch.Tensor, shift: Any, residual: Any, *others: Any) -> Sequence[Any]:
    """The total stands for all its terms, as a residual to which zeros are added."""
    return (x, None, None, *others) if outputs[2] is None else (unread(x), unread(shift), outputs[2], *others)


def _samples(
    x: torch.Tensor, shift: Any, residual: Any, weight: Any, bias: Any, seed: Any, form: Form
) -> Iterator[Any]:
    rows, row = (5, *form.shape), form.shape
    tensors = map(sample_like, (shift, residual, weight, bias), (row, rows, row, row), range(1, 5))
    seed = None if seed is None else torch.full_like(seed, 2**61 + 5)
    yield sample_tensor(rows, x, 0), *tensors, seed, form._replace(eps=1e-3)


def _takes(x: torch.Tensor, shift: Any, residual: Any, weight: Any, bias: Any, seed: Any, form: Form) -> bool:
    affine = [each for each in (weight, bias) if each is not None]
    if x.shape[-len(form.shape) :] != form.shape or any(each.shape != form.shape for each in affine):
        return False
    if x.is_cpu:
        is_alone = form.total_dtype is None and form.second_dtype is None
        return is_alone and math.prod(form.shape) > 1 and all(each.dtype is FP32 for each in affine)
    fits = (shift is None or shift.shape == form.shape) and (residual is None or residual.shape == x.shape)
    return fits and 1 < math.prod(form.shape) <= _WIDEST_ON_GPU


NORM = FusedOp(
    "norm",
    _definition,
    _outputs,
    _samples,
    _takes,
    devices=("cpu", "cuda"),
    variant=lambda *args: args[-1]._replace(eps=0, p=0),
    keeps=_keeps,
)
"""It gives the result, the second reader's and the total, all contiguous."""


def norm(x: torch.Tensor, shift: Any, residual: Any, weight: Any, bias: Any, *fields: Any) -> Outputs:
    """`NORM` with the mask that `dropout` would draw. `fields` are those of a `Form`."""
    form, seed = Form(*fields), None
    if form.p and is_hashed(x, x.numel(), form.p):
        seed = draw_seed(x)
    elif form.p:
        x, shift = F.dropout(x if shift is None else (x + shift).to(x.dtype), form.p), None
    return NORM(x, shift, residual, weight, bias, seed, form)  # type: ignore[no-any-return]
