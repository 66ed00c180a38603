"""Which half types a device computes natively."""

from __future__ import annotations

import functools

import torch

from ampfx import _torch

_CPU_FEATURES = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
}


@functools.cache
def _cpu_has(dtype: torch.dtype) -> bool:
    return any(_torch.cpu_has(feature) for feature in _CPU_FEATURES[dtype])


def is_native(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the device has instructions for matmuls in this half type."""
    if device.type == "cpu":
        return _cpu_has(dtype)
    if device.type == "cuda" and torch.version.hip is None and torch.cuda.is_available():
        return torch.cuda.get_device_capability(device) >= ((8, 0) if dtype is torch.bfloat16 else (5, 3))
    return True


@functools.cache
def has_amx() -> bool:
    return _torch.cpu_has("amx_bf16")


def expected_device(device: torch.device) -> torch.device:
    """Where a model now on `device` will most likely train: models are often moved after `transform`."""
    return torch.device("cuda") if device.type in ("cpu", "meta") and torch.cuda.is_available() else device


def default_dtype(device: torch.device) -> torch.dtype:
    """bf16, but fp16 on a GPU without native bf16."""
    device = expected_device(device)
    return torch.float16 if device.type == "cuda" and not is_native(device, torch.bfloat16) else torch.bfloat16
