"""The dtype in which each weight of a model is stored."""

from __future__ import annotations

import collections
from collections.abc import Container

import torch
from torch import nn

from ampfx._dtypes import FP32, HALF
from ampfx._errors import ArgumentError
from ampfx._torch.modules import BatchNorm, Convolution
from ampfx._torch.tensors import is_plain, storage_id
from ampfx.masters._master_weight import record_of
from ampfx.model._keep_fp32 import keeps_fp32_weights
from ampfx.model._options import Options

_MULTIPLY = (nn.Linear, nn.Bilinear, Convolution, nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)
_LOOK_UP = (nn.Embedding, nn.EmbeddingBag)


def arrived_in_half(param: torch.Tensor) -> bool:
    """Whether a weight is half because the user made it so, and not ampfx."""
    record = record_of(param)
    return param.dtype in HALF and (record is None or record.arrived_in_half)


class WeightStorage:
    """The rules for the dtypes of one model's weights at one level. With no options, all are fp32."""

    def __init__(
        self,
        model: torch.nn.Module,
        options: Options | None,
        kept: Container[torch.nn.Module],
        halved_before: Container[int],
    ) -> None:
        self._halved_before = halved_before
        self._options = options if options is not None and options.level != "O0" else None
        self._stay_fp32: set[int] = set()
        self._factors: set[int] = set()
        self.half_buffers: set[int] = set()
        self.left_fp32: list[str] = []
        self._trains = any(param.requires_grad for param in model.parameters())
        self._sharing = _sharing_memory(model) if options is not None else set()
        if self._options is None:
            return
        for module in model.modules():
            own = dict(module.named_parameters(recurse=False))
            if module in kept or keeps_fp32_weights(module, self._options):
                self._stay_fp32 |= set(map(id, own.values()))
            elif isinstance(module, BatchNorm):  # Its kernels need the statistics in the weights' dtype.
                self.half_buffers |= set(map(id, module.buffers(recurse=False)))
                self._factors |= set(map(id, own.values()))
            elif isinstance(module, _MULTIPLY) or (_is_matrix(own.get("weight")) and not isinstance(module, _LOOK_UP)):
                self._factors |= set(map(id, own.values()))

    def dtype_of(self, name: str, param: torch.nn.Parameter) -> torch.dtype:
        dtype = self._unless_shared(param)
        is_kept_in_half = dtype is param.dtype and not param.requires_grad
        if id(param) not in self._sharing or is_kept_in_half or dtype is param.dtype is FP32:
            return dtype
        if param.dtype is not FP32:
            raise ArgumentError(
                f"Weights that share memory must be fp32, but {name} is {param.dtype}. Tie them as one Parameter, or "
                "call model.float() and tie them again."
            )
        self.left_fp32.append(f"{name} (it shares memory with another tensor)")
        return FP32

    def _unless_shared(self, param: torch.nn.Parameter) -> torch.dtype:
        options = self._options
        if options is None or id(param) in self._stay_fp32 or param.layout is not torch.strided:
            return FP32
        if not options.half_weights:  # Widening a frozen base, as under LoRA, would double it for nothing.
            return param.dtype if arrived_in_half(param) and not param.requires_grad else FP32
        # A wholly frozen model is a reference or a teacher, and must compute as its twin that trains does.
        is_constant = (
            self._trains and not param.requires_grad and options.master_weights and id(param) not in self._halved_before
        )
        if is_constant and id(param) not in self._factors and not _is_half_already(param, options.dtype):
            return FP32
        return options.dtype


def _is_matrix(param: torch.Tensor | None) -> bool:
    return param is not None and not torch.nn.parameter.is_lazy(param) and param.ndim > 1


def _is_half_already(param: torch.Tensor, dtype: torch.dtype) -> bool:
    """Or it is a table that half holds exactly. A vector may be a count that is yet to change."""
    if param.dtype in HALF:
        return arrived_in_half(param)
    return _is_matrix(param) and is_plain(param) and not param.is_meta and torch.equal(param.to(dtype).float(), param)


def _sharing_memory(model: torch.nn.Module) -> set[int]:
    """The ids of the parameters whose memory overlaps that of another tensor of the model, as a transposed tie does."""
    attributes = [value for module in model.modules() for value in vars(module).values() if torch.is_tensor(value)]
    tensors = {id(each): each for each in (*model.parameters(), *model.buffers(), *attributes)}
    spans = collections.defaultdict(list)
    for key, tensor in tensors.items():
        if is_plain(tensor) and tensor.numel() and tensor.grad_fn is None:
            start = int(tensor.storage_offset()) * tensor.itemsize
            reach = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            spans[storage_id(tensor)].append((start, start + reach * tensor.itemsize, key))
    sharing = set()
    for own in spans.values():
        furthest, owner = 0, 0
        for start, end, key in sorted(own):
            if start < furthest:
                sharing |= {key, owner}
            furthest, owner = max((furthest, owner), (end, key))
    return sharing
