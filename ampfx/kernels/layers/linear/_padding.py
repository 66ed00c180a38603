"""Pads matrices with zeros. A GPU multiplies 3 to 6 times more slowly if a row's length is no multiple of 8."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from ampfx._torch.tensors import base_of, is_plain
from ampfx.kernels.runtime._recorder import count_observers, forbid_recording

TILE = 64
_WIDTH = "ampfx_width_before_padding"


def aligned(size: int, multiple: int) -> int:
    """The size itself if it is such a multiple, and else one that fills a matmul's last tile."""
    return size + -size % TILE if size % multiple else size


def may_write(tensor: torch.Tensor) -> bool:
    """Whether ops on this tensor may write in place: no tracer and no selective checkpoint keeps their results."""
    return is_plain(tensor) and not count_observers()


def padded(tensor: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """A vector or a matrix in this shape and dtype, made in one pass."""
    if not may_write(tensor):
        extra = [end for own, size in zip(tensor.shape[::-1], shape[::-1], strict=True) for end in (0, size - own)]
        return F.pad(tensor.to(dtype), extra)
    whole = base_of(tensor)
    is_view = getattr(whole, _WIDTH, None) == tensor.shape[-1] and (whole.shape, whole.dtype) == (shape, dtype)
    if is_view and (tensor.stride(), tensor.data_ptr(), len(tensor)) == (whole.stride(), whole.data_ptr(), len(whole)):
        forbid_recording()
        return whole
    whole = tensor.new_empty(shape, dtype=dtype)
    for dim, size in enumerate(tensor.shape):
        if size < shape[dim]:
            whole.narrow(dim, size, shape[dim] - size).zero_()
    whole[tuple(map(slice, tensor.shape))] = tensor
    return whole


def first_columns(whole: torch.Tensor, width: int) -> torch.Tensor:
    """A view of a new matrix whose other columns are zeros, and stay so. `padded` then finds it again, with no copy."""
    if whole.shape[1] == width:
        return whole
    forbid_recording()
    setattr(whole, _WIDTH, width)
    return whole[:, :width]


def padded_matmul(one: torch.Tensor, other: torch.Tensor, multiple: int) -> torch.Tensor:
    """`one @ other` for batches of matrices, in plain torch ops."""
    *_, rows, inner = one.shape
    more_rows, more_inner, more_columns = (
        aligned(size, multiple) - size if isinstance(size, int) else 0 for size in (rows, inner, other.shape[-1])
    )
    whole = F.pad(one, (0, more_inner, 0, more_rows)) @ F.pad(other, (0, more_columns, 0, more_inner))
    return whole[..., :rows, : other.shape[-1]].contiguous()
