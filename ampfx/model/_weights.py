"""The dtype in which a model stores each weight. It is planned without touching the model, and then written at once."""

from __future__ import annotations

import collections
from collections.abc import Container

import torch
from torch import nn

from ampfx._dtypes import CASTABLE, FP16, FP32, HALF, short_name
from ampfx._errors import ArgumentError
from ampfx._torch.modes import no_grad_no_modes
from ampfx._torch.modules import BatchNorm
from ampfx._torch.tensors import FakeTensor, is_plain, storage_id
from ampfx.model._keep_fp32 import keeps_fp32_weights
from ampfx.model._options import Options
from ampfx.optim._half_weights import set_data, track
from ampfx.rules._marks import mark_wide

_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
_MULTIPLY = (nn.Linear, nn.Bilinear, *_CONVOLUTIONS, nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)
_LOOK_UP = (nn.Embedding, nn.EmbeddingBag)


class NewWeights:
    """A model's weights as a level stores them, not yet written. With no options, the plain fp32 weights."""

    @no_grad_no_modes
    def __init__(self, model: nn.Module, options: Options | None, kept: Container[nn.Module]) -> None:
        self._model = model
        self._options = options if options is not None and options.level != "O0" else None
        self._sharing = _sharing_memory(model) if options is not None else set()
        self._stay_fp32: set[int] = set()
        self._wide: list[torch.Tensor] = []
        self.changes: list[tuple[torch.Tensor, torch.Tensor]] = []
        """Each parameter or buffer whose dtype is to change, with its new data."""
        self.left_fp32: list[str] = []
        """Weights that stay fp32 although nobody asked for that, each with the reason."""
        buffers: dict[int, torch.dtype] = {}
        if self._options is not None:
            for module in model.modules():
                if module in kept or keeps_fp32_weights(module, self._options):
                    self._stay_fp32 |= set(map(id, module.parameters(recurse=False)))
                elif isinstance(module, BatchNorm):  # Its kernels need the statistics in the weights' dtype.
                    buffers |= dict.fromkeys(map(id, module.buffers(recurse=False)), self._options.dtype)
            if self._options.master_weights and self._options.level != "O3":
                trains = any(param.requires_grad for param in model.parameters())
                self._wide = too_exact_for(self._options.dtype, model, self._stay_fp32, trains=trains)
        for name, param in model.named_parameters():
            self._plan(name, param)
        for buffer in model.buffers():
            wanted = buffers.get(id(buffer), FP32)
            if type(buffer) is torch.Tensor and buffer.dtype in CASTABLE and buffer.dtype is not wanted:
                self.changes.append((buffer, buffer.to(wanted)))

    def _dtype_of(self, param: nn.Parameter) -> torch.dtype:
        if self._options is None or id(param) in self._stay_fp32 or param.layout is not torch.strided:
            return FP32
        if not self._options.master_weights:
            return self._options.dtype
        return FP32 if param.requires_grad else param.dtype  # Widening a frozen base would double it for nothing.

    def _plan(self, name: str, param: nn.Parameter) -> None:
        dtype = self._dtype_of(param)
        if param.dtype is dtype or param.dtype not in CASTABLE:
            return
        if dtype in HALF and nn.parameter.is_lazy(param):
            raise ArgumentError(
                f"Half weights need a shape, but {name} is lazy and has none yet. Run one batch through the model "
                "first."
            )
        if id(param) in self._sharing and param.dtype is not FP32:
            raise ArgumentError(
                f"Weights that share memory must be fp32, but {name} is {param.dtype}. Tie them as one Parameter, or "
                "call model.float() and tie them again."
            )
        if type(param) not in (nn.Parameter, FakeTensor):
            self.left_fp32 += [f"{name} (a {type(param).__name__})"] * (param.dtype is FP32)
        elif id(param) in self._sharing:
            self.left_fp32.append(f"{name} (it shares memory with another tensor)")
        elif _overflows(param, dtype):
            self.left_fp32.append(f"{name} (beyond {short_name(dtype)}'s range)")
            self.changes += [(param, param.float())] * (param.dtype is not FP32)
        else:
            self.changes.append((param, param.to(dtype)))

    @no_grad_no_modes
    def write(self) -> None:
        """This cannot fail."""
        for tensor, data in self.changes:
            if isinstance(tensor, nn.Parameter):
                set_data(tensor, data)
            else:
                tensor.data = data
        mark_wide(self._model.parameters(), is_wide=False)
        mark_wide(self._wide)
        if self._options is not None and not self._options.master_weights:
            track(self._model.parameters())
        for module in self._model.modules():
            if self.changes and isinstance(module, nn.RNNBase):
                module.flatten_parameters()


@no_grad_no_modes
def too_exact_for(
    half: torch.dtype, model: nn.Module, stay_fp32: Container[int], *, trains: bool
) -> list[torch.Tensor]:
    """The fp32 weights that a half activation must not take into its own dtype. `stay_fp32` holds the ids of some.

    A model that nothing `trains` in is a reference or a teacher, and must compute as its twin that trains does. So its
    frozen weights are no constants.
    """
    factors: set[int] = set()
    for module in model.modules():
        own = dict(module.named_parameters(recurse=False))
        if isinstance(module, _MULTIPLY) or (_is_matrix(own.get("weight")) and not isinstance(module, _LOOK_UP)):
            factors |= set(map(id, own.values()))

    def is_constant(param: torch.Tensor) -> bool:
        """A vector may be a count that is yet to change, but a table is known by its numbers."""
        if not trains or param.requires_grad or id(param) in factors or param.dtype is not FP32:
            return False
        return not (_is_matrix(param) and _has_numbers(param) and torch.equal(param.to(half).float(), param))

    return [each for each in model.parameters() if id(each) in stay_fp32 or is_constant(each) or _overflows(each, half)]


def _has_numbers(param: torch.Tensor) -> bool:
    return is_plain(param) and not param.is_meta and param.numel() > 0


def _is_matrix(param: torch.Tensor | None) -> bool:
    return param is not None and not nn.parameter.is_lazy(param) and param.ndim > 1


def _overflows(param: torch.Tensor, dtype: torch.dtype) -> bool:
    if dtype is not FP16 or param.dtype not in CASTABLE or not _has_numbers(param):
        return False
    is_small = torch.stack(param.aminmax()).abs().max() <= torch.finfo(FP16).max  # That needs no copy.
    return not is_small and bool((param.to(dtype).isinf() & param.isfinite()).any())


def _sharing_memory(model: nn.Module) -> set[int]:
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
