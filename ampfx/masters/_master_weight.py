"""The record that goes with each weight that ampfx stores in half."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ampfx._dtypes import BF16, FP32, HALF, MOST_HALF_SUMS
from ampfx._torch.modes import no_grad_no_modes, unseen_by_dispatch_modes
from ampfx._torch.tensors import FakeTensor, is_plain, version_of
from ampfx.kernels.step._batches import LowBits, is_dense, same_layout
from ampfx.kernels.step._master_bits import join, split, store

# A record lives exactly as long as its parameter, whichever module holds that, so an id here is never stale.
_BY_PARAMETER: dict[int, MasterWeight] = {}
_COPY_OF = "_ampfx_master"
_SAMPLED = 512  # Elements. An edit that loses bits changes most of a weight.


def master_of(tensor: torch.Tensor) -> MasterWeight | None:
    """The record of a weight that is now in half."""
    master = _BY_PARAMETER.get(id(tensor))
    return master if master is not None and tensor.dtype in HALF else None


def record_of(tensor: torch.Tensor) -> MasterWeight | None:
    """A weight's record, even while `.float()` has put it out of use."""
    return _BY_PARAMETER.get(id(tensor))


def exact_weight(weight: torch.Tensor) -> torch.Tensor:
    """A half weight's fp32 master, through which gradients reach the weight."""
    master, wide = master_of(weight) or getattr(weight, _COPY_OF, None), weight.float()
    return wide if master is None else wide + (master.value().to(wide.device) - wide.detach())


def link_copy(copy: torch.Tensor, param: torch.Tensor) -> None:
    """Let `exact_weight` find the master of a weight that DataParallel has copied."""
    setattr(copy, _COPY_OF, master_of(param))


@contextlib.contextmanager
def wide_grads_hidden(params: Iterable[torch.Tensor]) -> Iterator[None]:
    """Dynamo refuses a half weight that has an fp32 gradient: https://github.com/pytorch/pytorch/pull/197381"""
    hidden = [
        (param, param.grad)
        for param in dict.fromkeys(params)
        if master_of(param) and getattr(param.grad, "dtype", None) is FP32
    ]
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
        self._param = weakref.ref(param, functools.partial(_BY_PARAMETER.pop, id(param)))
        self.exact = exact
        self.low_bits = low_bits
        """None while the half weight is the whole value, so that frozen weights loaded in half cost nothing more."""
        self.uses = 0
        """Uses in forward passes since the last backward or step."""
        self.replicas: Any = None
        """The `Replicas` of the DDP wrapper that reduces this weight's gradient."""
        self.arrived_in_half = False
        """The model had it in half before `transform`, so O1 may leave it so."""
        self.detector: Any = None
        """The `EditDetector` of its model."""
        self.sample: torch.Tensor | None = None
        """The bits of its `head` when ampfx last wrote or compared them."""
        self.exported: tuple[str, weakref.ref[torch.Tensor]] | None = None
        """Its last entry in a state dict, with the key."""
        self.replacement: Callable[[], torch.nn.Parameter | None] = lambda: None
        """The parameter that an assigning load has put in its place."""
        self.is_replayed = False
        """A CUDA graph steps it, and so holds the addresses of the weight and of its low bits."""
        self.writes = 0
        """How often ampfx has written it."""
        self.mark_written()
        _BY_PARAMETER[id(param)] = self

    @property
    def param(self) -> torch.nn.Parameter:
        return self._param()  # type: ignore[return-value]

    @property
    def is_current(self) -> bool:
        """Whether its parameter is still alive, and has not been given another record."""
        return _BY_PARAMETER.get(id(self._param())) is self

    def release(self) -> None:
        _BY_PARAMETER.pop(id(self.param), None)

    def head(self) -> torch.Tensor | None:
        """The first elements in the weight's memory, as integers, or None if it has no half numbers to read."""
        param = self.param
        if not (param.dtype in HALF and is_plain(param) and param.data_ptr() and is_dense(param)):
            return None
        return param.data.as_strided((min(param.numel(), _SAMPLED),), (1,)).view(torch.int16)

    def valid_low_bits(self) -> torch.Tensor | None:
        """The low bits, after whatever was done to `param.data`."""
        low_bits, param = self.low_bits, self.param
        if low_bits is None:
            return None
        if param.dtype not in HALF or (low_bits.dtype is not FP32 and param.dtype is not BF16):
            self.low_bits = None
        elif low_bits.device != param.device or not same_layout(low_bits, param):
            self.low_bits = _laid_out_like(param, low_bits)
        return self.low_bits

    @no_grad_no_modes
    def value(self) -> torch.Tensor:
        """The fp32 master, as a new tensor."""
        weight = self.param.detach()
        return join(weight, self.valid_low_bits()) if weight.dtype in HALF else weight.clone()

    @no_grad_no_modes
    def assign(self, value: torch.Tensor) -> None:
        """Set weight and master in place."""
        if self.is_replayed:
            self.store_update(value.to(self.param.device, FP32))
            return
        weight, self.low_bits = halve(value.detach().to(self.param.device, FP32), self.param.dtype, self.exact)
        self.param.copy_(weight)
        self.mark_written()

    @no_grad_no_modes
    def store_update(self, value: torch.Tensor) -> None:
        """As `assign`, but into the present tensors, as the kernels do, and without waiting for the device."""
        store(value.detach(), self.param, self.low_bits_for_update()[1])
        self.mark_written()

    def mark_written(self, *, resamples: bool = True) -> None:
        """The weight's present value is ampfx's own doing. A step samples all its weights at once, afterwards."""
        self._own_version = version_of(self.param)
        self.writes += 1
        if not resamples:
            return
        with unseen_by_dispatch_modes():
            head, sample = self.head(), self.sample
            if head is not None and sample is not None and (head.shape, head.device) == (sample.shape, sample.device):
                sample.copy_(head)
            else:
                with torch.inference_mode(False):
                    self.sample = None if head is None else head.clone()
                if self.detector is not None:
                    self.detector.add(self)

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


def _laid_out_like(param: torch.Tensor, low_bits: torch.Tensor) -> torch.Tensor | None:
    """Low bits for a weight that was moved or resized. The elements that it still has keep theirs.

    Those of an element that was replaced do no harm: the half weight is the truth.
    """
    if low_bits.is_meta or low_bits.ndim != param.ndim:
        return None
    shared = tuple(slice(min(sizes)) for sizes in zip(param.shape, low_bits.shape, strict=True))
    with torch.inference_mode(False):
        result = torch.zeros_like(param, dtype=low_bits.dtype, requires_grad=False)
        result[shared].copy_(low_bits[shared])
    return result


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
