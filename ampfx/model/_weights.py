"""Works out a model's new weights without touching it, and then writes them in one go that cannot fail."""

from __future__ import annotations

from collections.abc import Container
from typing import NamedTuple

import torch

from ampfx._dtypes import CASTABLE, FP32, HALF, short_name
from ampfx._errors import ArgumentError
from ampfx._torch.modes import no_grad_no_modes
from ampfx._torch.tensors import FakeTensor
from ampfx.kernels.layers._rnn_weights import flatten_parameters
from ampfx.masters._master_weight import MasterWeight, halve, master_of, record_of, set_grad
from ampfx.model._options import Options
from ampfx.model._storage import WeightStorage, arrived_in_half


class Change(NamedTuple):
    """The new data of one parameter or buffer."""

    tensor: torch.Tensor
    data: torch.Tensor
    low_bits: torch.Tensor | None = None
    arrived_in_half: bool = False


class NewWeights:
    """A model's weights as a level stores them, not yet written. With no options, the plain fp32 weights."""

    @no_grad_no_modes
    def __init__(
        self,
        model: torch.nn.Module,
        options: Options | None,
        kept: Container[torch.nn.Module],
        *,
        only: Container[int] | None = None,
        halved_before: Container[int] = (),
    ) -> None:
        """`only` holds the ids of the parameters to plan for. Buffers are then left alone.

        `halved_before` are those that stay half even if they have been frozen since.
        """
        self._model = model
        self._exact = options is not None and (options.master_weights or not options.half_weights)
        self._planned: list[torch.Tensor] = []
        self.changes: list[Change] = []
        self.left_fp32: list[str] = []
        """Weights that stay fp32 although nobody asked for that, each with the reason."""
        half = options.dtype if options is not None and options.half_weights else None
        storage = WeightStorage(model, options, kept, halved_before)
        for name, param in model.named_parameters():
            if only is not None and id(param) not in only:
                continue
            if half is not None and torch.nn.parameter.is_lazy(param):
                raise ArgumentError(
                    f"Half weights need a shape, but {name} is lazy and has none yet. Run one batch through the model "
                    "first."
                )
            if type(param) in (torch.nn.Parameter, FakeTensor) and param.dtype in CASTABLE:
                self._planned.append(param)
                self._plan(name, param, storage.dtype_of(name, param))
            elif half is not None and param.dtype is FP32:
                self.left_fp32.append(f"{name} (a {type(param).__name__})")
        self.left_fp32 += storage.left_fp32
        if only is None:
            for buffer in model.buffers():
                wanted = half if half is not None and id(buffer) in storage.half_buffers else FP32
                if type(buffer) is torch.Tensor and buffer.dtype in CASTABLE and buffer.dtype is not wanted:
                    self.changes.append(Change(buffer, buffer.to(wanted)))

    def _plan(self, name: str, param: torch.nn.Parameter, dtype: torch.dtype) -> None:
        master = master_of(param)
        if dtype is param.dtype and (dtype is FP32 or master is None or master.low_bits is None):
            if dtype is not FP32:  # It keeps its memory, and gets a record.
                self.changes.append(Change(param, param.data, None, arrived_in_half(param)))
            return
        value = param.detach().float() if master is None else master.value()
        if dtype is not FP32:
            weight, low_bits = halve(value, dtype, self._exact)
            if value.is_meta or isinstance(value, FakeTensor) or not (weight.isinf() & value.isfinite()).any():
                self.changes.append(Change(param, weight, low_bits, arrived_in_half(param)))
                return
            self.left_fp32.append(f"{name} (beyond {short_name(dtype)}'s range)")
        if param.dtype is not FP32:
            self.changes.append(Change(param, value))

    @property
    def changes_a_dtype(self) -> bool:
        return any(change.data.dtype is not change.tensor.dtype for change in self.changes)

    @no_grad_no_modes
    def write(self) -> list[MasterWeight]:
        """Returns the records of the half weights."""
        for record in filter(None, map(record_of, self._planned)):
            record.release()
        masters = []
        for tensor, data, low_bits, arrived in self.changes:
            if not isinstance(tensor, torch.nn.Parameter):
                tensor.data = data
                continue
            set_data(tensor, data)
            if data.dtype in HALF:
                masters.append(MasterWeight(tensor, self._exact, low_bits))
                masters[-1].arrived_in_half = arrived
        for module in self._model.modules():
            if self.changes and isinstance(module, torch.nn.RNNBase):
                flatten_parameters(module)
        return masters


def set_data(param: torch.Tensor, data: torch.Tensor) -> None:
    """Give a parameter data of another dtype. Its gradient is kept, in fp32."""
    grad, param.grad = param.grad, None
    param.data = data
    if param.grad_dtype is not data.dtype:
        param.grad_dtype = data.dtype
    set_grad(param, None if grad is None else grad.float())
