"""Finds out whether a device has a half kernel for an op that the lists do not vouch for, by trying it once."""

from __future__ import annotations

import warnings
from typing import Any

import torch

from ampfx import _torch
from ampfx._dtypes import CASTABLE
from ampfx.ops._operands import Args, Kwargs

_KNOWN: dict[tuple[Any, ...], bool] = {}


def has_kernel(function: Any, dtype: torch.dtype, tensors: list[torch.Tensor], args: Args, kwargs: Kwargs) -> bool:
    """Whether `function` runs, forward and backward, on operands like these in `dtype`."""
    device = tensors[0].device
    # Modes and ranks choose between kernels: `interpolate(mode=...)`, pooling in two or three dimensions.
    switches = [value for value in (*args, *kwargs.values()) if isinstance(value, (str, bool))]
    # An empty call returns before it looks for a kernel, and each gradient has kernels of its own.
    operands = [(tensor.ndim, _torch.size_hint(tensor.numel()) == 0, tensor.requires_grad) for tensor in tensors]
    key = (function, dtype, device.type, *operands[:8], *switches)
    if key not in _KNOWN:
        _KNOWN[key] = _runs(function, dtype, device, args, kwargs)
    return _KNOWN[key]


def _stand_in(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, torch.SymInt):
        return _torch.size_hint(value)
    if not isinstance(value, torch.Tensor):
        return value
    shape = [_torch.size_hint(size) for size in value.shape]
    if value.dtype in CASTABLE:
        return torch.full(shape, 0.5, dtype=dtype, device=value.device, requires_grad=value.requires_grad)
    return torch.zeros(shape, dtype=value.dtype, device=value.device)


def _runs(function: Any, dtype: torch.dtype, device: torch.device, args: Args, kwargs: Kwargs) -> bool:
    with (
        _torch.out_of_sight(),
        torch.random.fork_rng(devices=[device] if device.type == "cuda" else []),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        try:
            args, kwargs = _torch.tree_map(lambda value: _stand_in(value, dtype), (args, kwargs))
            results = [r for r in _torch.tree_leaves(function(*args, **kwargs)) if isinstance(r, torch.Tensor)]
            if any(result.is_complex() for result in results):
                return False
            differentiable = [result for result in results if result.requires_grad]
            if differentiable:
                torch.autograd.backward(differentiable, [torch.ones_like(result) for result in differentiable])
        except Exception:  # Whatever the cause, fp32 is safe.
            return False
    return True
