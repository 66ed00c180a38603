"""Works out a model's new weights without touching it, and then writes them in one go that cannot fail."""

from __future__ import annotations

from collections.abc import Container
from typing import NamedTuple

import torch

from ampfx._dtypes import CASTABLE, FP32, HALF, short_name
from ampfx._errors import ArgumentError
from ampfx._torch.modes import no_grad_no_modes
from ampfx._torch.modules import BatchNorm
from ampfx._torch.tensors import FakeTensor
from ampfx.kernels.layers._rnn_weights import flatten_parameters
from ampfx.masters._master_weight import MasterWeight, halve, record_of, set_grad
from ampfx.model._keep_fp32 import keeps_fp32_weights
from ampfx.model._options import Options


class Change(NamedTuple):
    """The new data of one parameter or buffer."""

    tensor: torch.Tensor
    data: torch.Tensor
    low_bits: torch.Tensor | None = None


def _exceptions(
    model: torch.nn.Module, options: Options, kept: Container[torch.nn.Module]
) -> tuple[set[int], set[int]]:
    """The ids of the parameters that stay fp32 among half ones, and of the buffers that become half."""
    parameters: set[int] = set()
    buffers: set[int] = set()
    for module in model.modules():
        if module in kept or keeps_fp32_weights(module, options):
            parameters |= set(map(id, module.parameters(recurse=False)))
        elif isinstance(module, BatchNorm):  # Its kernels need the statistics in the weights' dtype.
            buffers |= set(map(id, module.buffers(recurse=False)))
    return parameters, buffers


class NewWeights:
    """A model's weights as a level stores them, not yet written. With no options, the plain fp32 weights."""

    @no_grad_no_modes
    def __init__(self, model: torch.nn.Module, options: Options | None, kept: dict[torch.nn.Module, str]) -> None:
        self._model = model
        self._exact = options is not None and options.master_weights
        self.changes: list[Change] = []
        self.left_fp32: list[str] = []
        """Weights that stay fp32 although nobody asked for that, each with the reason."""
        half = options.dtype if options is not None and options.half_weights else None
        stay, halved_buffers = _exceptions(model, options, kept) if options and half else (set(), set())
        for name, param in model.named_parameters():
            if half is not None and torch.nn.parameter.is_lazy(param):
                raise ArgumentError(
                    f"Half weights need a shape, but {name} is lazy and has none yet. Run one batch through the model "
                    "first."
                )
            if type(param) in (torch.nn.Parameter, FakeTensor) and param.dtype in CASTABLE:
                self._plan(name, param, None if id(param) in stay or param.layout is not torch.strided else half)
            elif half is not None and param.dtype is FP32:
                self.left_fp32.append(f"{name} (a {type(param).__name__})")
        for buffer in model.buffers():
            wanted = half if half is not None and id(buffer) in halved_buffers else FP32
            if type(buffer) is torch.Tensor and buffer.dtype in CASTABLE and buffer.dtype is not wanted:
                self.changes.append(Change(buffer, buffer.to(wanted)))

    def _plan(self, name: str, param: torch.nn.Parameter, half: torch.dtype | None) -> None:
        record = record_of(param)
        value = record.value() if record is not None and param.dtype in HALF else param.detach().float()
        if half is not None:
            weight, low_bits = halve(value, half, self._exact)
            if value.is_meta or isinstance(value, FakeTensor) or not (weight.isinf() & value.isfinite()).any():
                self.changes.append(Change(param, weight, low_bits))
                return
            self.left_fp32.append(f"{name} (beyond {short_name(half)}'s range)")
        if param.dtype is not FP32:
            self.changes.append(Change(param, value))

    @property
    def changes_a_dtype(self) -> bool:
        return any(change.data.dtype is not change.tensor.dtype for change in self.changes)

    @no_grad_no_modes
    def write(self) -> dict[int, MasterWeight]:
        """Returns the records of the half weights, by the id of their parameter."""
        for param in self._model.parameters():
            record = record_of(param)
            if record is not None:
                record.release()
        masters = {}
        for tensor, data, low_bits in self.changes:
            if not isinstance(tensor, torch.nn.Parameter):
                tensor.data = data
                continue
            grad, tensor.grad = tensor.grad, None
            tensor.data = data
            if tensor.grad_dtype is not data.dtype:
                tensor.grad_dtype = data.dtype
            set_grad(tensor, None if grad is None else grad.float())
            if data.dtype in HALF:
                masters[id(tensor)] = MasterWeight(tensor, self._exact, low_bits)
        for module in self._model.modules():
            if self.changes and isinstance(module, torch.nn.RNNBase):
                flatten_parameters(module)
        return masters
