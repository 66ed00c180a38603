"""An RNN's weights in one buffer, in cuDNN's layout. Given any others, cuDNN copies them and warns at each call.

torch flattens a module's own weights, but not in bf16, and casts are separate tensors.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ampfx import _hardware
from ampfx._dtypes import BF16, CASTABLE, FP32
from ampfx._torch.modes import no_dispatch_modes, transforms_ops
from ampfx._torch.ops import copy_all, cudnn_flatten_weights, cudnn_runs_rnns
from ampfx._torch.tensors import is_plain_memory, storage_id

# cudnnRNNMode_t, and the number of gates.
_MODES = {"rnn_relu": (0, 1), "rnn_tanh": (1, 1), "lstm": (2, 4), "gru": (3, 3)}


class Layout(NamedTuple):
    """The size of a buffer, and the offset of each weight in it, in elements."""

    size: int
    offsets: tuple[int, ...]


def with_flat_weights(name: str, dtype: torch.dtype, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The arguments of `torch.lstm` or its kin, with the weights cast to `dtype` in one copy."""
    if name not in _MODES or len(args) != 9:
        return args
    is_packed = not isinstance(args[3], bool)  # A packed sequence has its batch sizes ahead of the state.
    at = 3 if is_packed else 2
    weights, layers, is_bidirectional = args[at], args[at + 2], args[at + 5]
    if not all(weight.is_cuda and weight.dtype in CASTABLE for weight in weights):
        return args
    if all(weight.dtype is dtype for weight in weights) and (dtype is FP32 or _share_a_buffer(weights)):
        return args
    layout = _layout_of(name, weights, dtype, layers, is_bidirectional)
    return args if layout is None else (*args[:at], list(_Flatten.apply(layout, dtype, *weights)), *args[at + 1 :])


def _share_a_buffer(weights: Sequence[torch.Tensor]) -> bool:
    return all(map(is_plain_memory, weights)) and len({storage_id(each) for each in weights}) == 1


def _layout_of(
    name: str, weights: Sequence[torch.Tensor], dtype: torch.dtype, layers: int, is_bidirectional: bool
) -> Layout | None:
    """None where cuDNN does not run the op."""
    device = weights[0].device
    if not cudnn_runs_rnns(device) or transforms_ops() or any(each.device != device for each in weights):
        return None
    return _ask_cudnn(name, tuple(weight.shape for weight in weights), dtype, device, layers, is_bidirectional)


@functools.lru_cache(maxsize=256)
def _ask_cudnn(
    name: str, shapes: tuple[torch.Size, ...], dtype: torch.dtype, device: torch.device, layers: int, both_ways: bool
) -> Layout | None:
    """The layout is cuDNN's to choose, so it flattens blank weights once."""
    if dtype is BF16 and not _hardware.is_native(device, BF16):
        return None  # There torch uses kernels of its own.
    (mode, gates), (rows, input_size), state_size = _MODES[name], shapes[0], shapes[1][1]
    hidden_size = rows // gates
    projection_size = 0 if state_size == hidden_size else state_size
    for_each_layer = len(shapes) // (layers * (2 if both_ways else 1))
    with no_dispatch_modes(), torch.no_grad(), torch.cuda.device(device):
        blanks = [torch.empty(shape, dtype=dtype, device=device) for shape in shapes]
        sizes = input_size, mode, hidden_size, projection_size, layers
        buffer = cudnn_flatten_weights(blanks, for_each_layer, *sizes, False, both_ways)
    return Layout(buffer.numel(), tuple(int(blank.storage_offset()) for blank in blanks))


def _flattened(layout: Layout, dtype: torch.dtype, weights: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    buffer = weights[0].new_zeros(layout.size, dtype=dtype)  # cuDNN adds biases even if the module has none.
    parts = [buffer[at : at + each.numel()].view(each.shape) for at, each in zip(layout.offsets, weights, strict=True)]
    copy_all(parts, weights)
    return parts


class _Flatten(torch.autograd.Function):
    """A differentiable copy of an RNN's weights into views of one buffer."""

    @staticmethod
    def forward(ctx: Any, layout: Layout, dtype: torch.dtype, *weights: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(part.detach() for part in _flattened(layout, dtype, weights))

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, None, *grads  # Autograd gives each the dtype of its weight.
