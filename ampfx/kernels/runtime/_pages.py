"""Asks Linux for huge pages under a large new CPU tensor, as NumPy does for its arrays.

The first write to fresh memory otherwise takes a fault every 4 KiB, which costs several times the write itself.
"""

from __future__ import annotations

import ctypes
import mmap
import sys

import torch

from ampfx._torch.modes import count_dispatch_modes, transforms_ops
from ampfx._torch.tensors import is_plain

LARGE = 1 << 22  # Bytes: two huge pages, so that one lies wholly inside.

_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)
_madvise = ctypes.CDLL(None).madvise if sys.platform == "linux" and _ADVICE is not None else None


def in_huge_pages(fresh: torch.Tensor) -> torch.Tensor:
    """For a dense tensor that has not been written to yet. It is only advice, and may be ignored."""
    if (
        _madvise is not None
        and not torch.compiler.is_dynamo_compiling()
        and fresh.is_cpu
        and is_plain(fresh)
        and fresh.nbytes >= LARGE
    ):
        skipped = -fresh.data_ptr() % mmap.PAGESIZE
        length = (fresh.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
        _madvise(ctypes.c_void_p(fresh.data_ptr() + skipped), ctypes.c_size_t(length), _ADVICE)
    return fresh


def converted(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`tensor.to(dtype)`."""
    is_large = tensor.is_cpu and tensor.numel() * dtype.itemsize >= LARGE and is_plain(tensor)
    if is_large and tensor.dtype is not dtype and not (transforms_ops() or count_dispatch_modes()):
        return in_huge_pages(torch.empty_like(tensor, dtype=dtype)).copy_(tensor)
    return tensor.to(dtype)
