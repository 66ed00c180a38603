"""The record that goes with each weight that ampfx stores in half."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from ampfx._dtypes import BF16, FP32, HALF, MOST_HALF_SUMS
from ampfx._torch.modes import no_grad_no_modes
from ampfx._torch.tensors import FakeTensor, version_of
from ampfx.kernels.step._batches import LowBits, same_layout
from ampfx.kernels.step._master_bits import join, split, store

# An index only: modules own their records. A record holds its parameter, so an id here is never stale.
_BY_PARAMETER: dict[int, weakref.ref[MasterWeight]] = {}
_COPY_OF = "_ampfx_master"


def master_of(tensor: torch.Tensor) -> MasterWeight | None:
    """The record of a weight that is now in half."""
    reference = _BY_PARAMETER.get(id(tensor))
    return reference() if reference is not None and tensor.dtype in HALF else None


def record_of(tensor: torch.Tensor) -> MasterWeight | None:
    """A weight's record, even while `.float()` has put it out of use."""
    reference = _BY_PARAMETER.get(id(tensor))
    return None if reference is None else reference()


def _forget(key: int, reference: weakref.ref[MasterWeight], index: dict[int, Any] = _BY_PARAMETER) -> None:
    if index.get(key) is reference:
        del index[key]


def exact_weight(weight: torch.Tensor) -> torch.Tensor:
    """A half weight's fp32 master, through which gradients reach the weight."""
    master, wide = master_of(weight) or getattr(weight, _COPY_OF, None), weight.float()
    return wide if master is None else wide + (master.value().to(wide.device) - wide.detach())


def link_copy(copy: torch.Tensor, param: torch.Tensor) -> None:
    """Let `exact_weight` find the master of a weight that DataParallel has copied."""
    setattr(copy, _COPY_OF, master_of(param))


def any_masters() -> bool:
    return len(_BY_PARAMETER) > 0


@contextlib.contextmanager
def wide_grads_hidden() -> Iterator[None]:
    """Dynamo refuses a half weight that has an fp32 gradient: https://github.com/pytorch/pytorch/pull/197381"""
    params = [master.param for reference in _BY_PARAMETER.copy().values() if (master := reference()) is not None]
    hidden = [(param, param.grad) for param in params if param.grad is not None and param.grad.dtype is not param.dtype]
    try:
        for param, _ in hidden:
            param.grad = None
        yield
    finally:
        for param, grad in hidden:
            param.grad = grad


class MasterWeight:
    """A half weight, with the low bits of its fp32 value if `exact`."""

    def __init__(self, param: torch.nn.Parameter, exact: bool, low_bits: torch.Tensor | None = None) -> None:
        self.param = param
        self.exact = exact
        self.low_bits = low_bits
        """None while the half weight is the whole value, so that frozen weights loaded in half cost nothing more."""
        self.uses = 0
        """Uses in forward passes since the last backward or step."""
        self.replicas: Any = None
        """The `Replicas` of the DDP wrapper that reduces this weight's gradient."""
        self._exported: tuple[str, weakref.ref[torch.Tensor]] | None = None
        self._own_version = version_of(param)
        _BY_PARAMETER[id(param)] = weakref.ref(self, functools.partial(_forget, id(param)))

    def release(self) -> None:
        _BY_PARAMETER.pop(id(self.param), None)

    def valid_low_bits(self) -> torch.Tensor | None:
        """The low bits, after whatever was done to `param.data`."""
        low_bits, param = self.low_bits, self.param
        if low_bits is not None and (low_bits.device != param.device or not same_layout(low_bits, param)):
            fits = low_bits.shape == param.shape and not low_bits.is_meta
            low_bits = self.low_bits = torch.empty_like(param, dtype=low_bits.dtype).copy_(low_bits) if fits else None
        if low_bits is not None and (
            param.dtype not in HALF or (low_bits.dtype is not FP32 and param.dtype is not BF16)
        ):
            low_bits = self.low_bits = None
        return low_bits

    @no_grad_no_modes
    def value(self) -> torch.Tensor:
        """The fp32 master, as a new tensor."""
        weight = self.param.detach()
        return join(weight, self.valid_low_bits()) if weight.dtype in HALF else weight.clone()

    @no_grad_no_modes
    def assign(self, value: torch.Tensor) -> None:
        """Set weight and master in place."""
        weight, self.low_bits = halve(value.detach().to(self.param.device, FP32), self.param.dtype, self.exact)
        self.param.copy_(weight)
        self.mark_written()

    @no_grad_no_modes
    def store_update(self, value: torch.Tensor) -> None:
        """As `assign`, but into the present tensors, as the kernels do, and without waiting for the device."""
        store(value.detach(), self.param, self.low_bits_for_update()[1])
        self.mark_written()

    def mark_written(self) -> None:
        self._own_version = version_of(self.param)

    @property
    def edits_by_hand(self) -> int:
        """In-place writes to the weight since ampfx last wrote it. Those through `.data` leave no count."""
        return version_of(self.param) - self._own_version

    def low_bits_for_update(self) -> tuple[LowBits, torch.Tensor | None]:
        """The low bits as the kernels need them: present, and in the weight's layout."""
        if not self.exact:
            return LowBits.NONE, None
        low_bits = self.valid_low_bits()
        if low_bits is None:
            weight = self.param.detach()
            low_bits = self.low_bits = (
                torch.zeros_like(weight, dtype=torch.int16) if weight.dtype is BF16 else weight.float()
            )
        return (LowBits.WHOLE if low_bits.dtype is FP32 else LowBits.SPARE), low_bits

    def exported(self, state: dict[str, Any], key: str) -> torch.Tensor:
        """The master for a state dict. Tied weights get one tensor."""
        if self._exported is not None:
            earlier_key, reference = self._exported
            earlier = reference()
            if earlier is not None and earlier_key != key and state.get(earlier_key) is earlier:
                return earlier  # type: ignore[return-value]
        value = self.value()
        self._exported = key, weakref.ref(value)
        return value

    def count_uses(self, uses: int) -> None:
        """Have autograd sum this weight's gradients in fp32, once there are too many to sum in half."""
        self.uses += uses
        if self.replicas is not None:
            self.replicas.note_uses(self.uses)
        elif self.uses > MOST_HALF_SUMS and self.param.grad_dtype is not FP32:
            self.widen_grad()
            self.param.grad_dtype = FP32

    def widen_grad(self) -> None:
        grad = self.param.grad
        if grad is not None and grad.dtype is not FP32:
            set_grad(self.param, grad.float())

    def finish_backward(self) -> None:
        self.uses = 0
        if self.param.grad_dtype is FP32:
            self.param.grad_dtype = None


def set_grad(leaf: torch.Tensor, grad: torch.Tensor | None) -> None:
    """Give a leaf a gradient, which may be wider than the leaf."""
    if grad is not None and leaf.is_leaf and leaf.grad_dtype not in (None, grad.dtype):
        leaf.grad_dtype = None
    leaf.grad = grad


def halve(value: torch.Tensor, dtype: torch.dtype, exact: bool) -> tuple[torch.Tensor, torch.Tensor | None]:
    """An fp32 tensor as a half weight and its low bits. Neither shares memory with it."""
    if not exact or value.is_meta:
        return value.to(dtype), None
    readable = not isinstance(value, FakeTensor)
    if dtype is BF16:
        weight, low_bits = split(value)
        # Spare bits cannot carry what rounds to zero; such a tensor keeps a whole master.
        if not readable or not ((weight == 0) & (value != 0)).any():
            return weight, low_bits if not readable or low_bits.any() else None
    weight = value.to(dtype)
    return weight, None if readable and torch.equal(weight.float(), value) else value.clone()
