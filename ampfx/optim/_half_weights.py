"""The gradients of weights that are stored in half. They become fp32 where half would lose digits."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import torch
from torch.utils.hooks import RemovableHandle

from ampfx._dtypes import FP32, HALF, MOST_HALF_SUMS

if TYPE_CHECKING:
    from ampfx.optim._ranks import Replicas

# A record lives exactly as long as its parameter, whichever module holds that, so an id here is never stale.
_BY_PARAMETER: dict[int, HalfWeight] = {}


class HalfWeight:
    """The record of a half weight of a transformed model or an attached optimizer. Its gradient may be fp32."""

    def __init__(self, param: torch.Tensor) -> None:
        self._param = weakref.ref(param, functools.partial(_BY_PARAMETER.pop, id(param)))
        self.uses = 0
        """In forward passes, since the last backward."""
        self._hook: RemovableHandle | None = None
        self.is_attached = False
        """Its optimizer rounds it stochastically."""
        self.replicas: Replicas | None = None
        """The companion of the DDP wrapper that reduces this weight's gradient."""

    def count_uses(self, param: torch.Tensor, uses: int) -> None:
        """Have the next backward sum this weight's gradients in fp32, once there are too many to sum in half."""
        if not param.requires_grad:
            return
        self._hook = self._hook or param.register_post_accumulate_grad_hook(self._after_backward)
        self.uses += uses
        if self.replicas is not None and self.replicas.wrapper() is not None:
            self.replicas.note_uses(self.uses)
        elif self.uses > MOST_HALF_SUMS and param.grad_dtype is not FP32:
            widen_grad(param)
            param.grad_dtype = FP32

    def _after_backward(self, param: torch.Tensor) -> None:
        self.uses = 0
        if param.grad_dtype is FP32 and param.dtype in HALF:
            param.grad_dtype = None


def track(params: Iterable[torch.Tensor], *, is_attached: bool = False) -> None:
    """Give a record to each of these that is a half weight."""
    for param in params:
        if param.dtype in HALF and type(param) is torch.nn.Parameter:
            record = _BY_PARAMETER[id(param)] = _BY_PARAMETER.get(id(param)) or HalfWeight(param)
            record.is_attached |= is_attached


def record_of(tensor: torch.Tensor) -> HalfWeight | None:
    """The record of a weight that is now in half."""
    record = _BY_PARAMETER.get(id(tensor))
    return record if record is not None and tensor.dtype in HALF else None


def are_recorded(weights: Iterable[torch.Tensor]) -> bool:
    """Whether each of these half weights has a record."""
    return all(map(_BY_PARAMETER.__contains__, map(id, weights)))


def set_data(param: torch.Tensor, data: torch.Tensor) -> None:
    """Give a parameter data of another dtype. Its gradient is kept, in fp32, and its record is not."""
    record = _BY_PARAMETER.pop(id(param), None)
    if record is not None and record._hook is not None:
        record._hook.remove()
    grad, param.grad = param.grad, None
    param.data = data
    if param.grad_dtype is not data.dtype:
        param.grad_dtype = data.dtype
    set_grad(param, None if grad is None else grad.float())


def set_grad(leaf: torch.Tensor, grad: torch.Tensor | None) -> None:
    """Give a leaf a gradient, which may be wider than the leaf."""
    if grad is not None and leaf.is_leaf and leaf.grad_dtype not in (None, grad.dtype):
        leaf.grad_dtype = None
    leaf.grad = grad


def widen_grad(param: torch.Tensor) -> None:
    if param.grad is not None and param.grad.dtype in HALF:
        set_grad(param, param.grad.float())


@contextlib.contextmanager
def wide_grads_hidden(params: Iterable[torch.Tensor]) -> Iterator[None]:
    """Dynamo refuses a half weight that has an fp32 gradient: https://github.com/pytorch/pytorch/pull/197381"""
    hidden = {param: param.grad for param in params if record_of(param) and getattr(param.grad, "dtype", None) is FP32}
    try:
        for param in hidden:
            param.grad = None
        yield
    finally:
        for param, grad in hidden.items():
            param.grad = grad
