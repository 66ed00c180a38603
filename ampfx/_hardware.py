"""Which floating types a device computes natively."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import re
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import torch

from ampfx._dtypes import BF16, FP16, FP32

_CPU_FEATURES = {BF16: ("avx512_bf16", "amx_bf16", "bf16"), FP16: ("avx512_fp16", "amx_fp16", "fp16_arith")}
_FIRST_CAPABILITY = {BF16: (8, 0), FP16: (5, 3)}
_FIRST_WITH_FP8 = (8, 9)
_AMD_WITHOUT_BF16 = re.compile(r"gfx(8\d\d|90[02469c]|10\d\d)\b")  # All before CDNA, and RDNA 1 and 2.

_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
# 75 and 76 are CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR.
_PRINT_CAPABILITY = f"""
import ctypes
driver, value = ctypes.CDLL({_DRIVER!r}), ctypes.c_int()
for attribute in (75, 76):
    if not (driver.cuInit(0) or driver.cuDeviceGetAttribute(ctypes.byref(value), attribute, 0)):
        print(value.value)
"""


@functools.cache
def _cpu_has(dtype: torch.dtype) -> bool:
    return any(map(torch.cpu.get_capabilities().get, _CPU_FEATURES[dtype]))


def is_native(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the device has instructions for matmuls in this half type."""
    if device.type == "cpu":
        return _cpu_has(dtype)
    if device.type == "cuda" and torch.version.hip is None:
        capability = _capability(device)
        return capability is None or capability >= _FIRST_CAPABILITY[dtype]
    if dtype is FP16:
        return True
    if device.type == "cuda":
        return not _AMD_WITHOUT_BF16.match(torch.cuda.get_device_properties(device).gcnArchName)
    if device.type == "xpu":
        return bool(torch.xpu.is_bf16_supported(including_emulation=False))
    if device.type == "mps":  # An M1 emulates it.
        return torch.backends.mps.is_macos_or_newer(14, 0) and not re.search(r"\bM1\b", torch.backends.mps.get_name())
    return True


def multiplies_into_fp32(factor: Any) -> bool:
    """Whether a matmul of this half tensor takes `out_dtype=torch.float32`."""
    is_refused = factor.dtype is FP16 and torch.backends.cuda.matmul.allow_fp16_accumulation
    return factor.device.type == "cuda" and not is_refused


def has_fp8(device: torch.device) -> bool:
    """Whether torch's scaled matmul runs on the device's own FP8 units, in NVIDIA's formats."""
    return device.type == "cuda" and torch.version.hip is None and (_capability(device) or ()) >= _FIRST_WITH_FP8


def _capability(device: torch.device) -> tuple[int, ...] | None:
    return torch.cuda.get_device_capability(device) if torch.cuda.is_initialized() else _capability_from_outside()


@functools.cache
def _capability_from_outside() -> tuple[int, ...] | None:
    """The compute capability of the first NVIDIA GPU, or None if there is none.

    Another process asks the driver. Once this one has, even through `torch.cuda.is_available()`, no process that it
    forks can use CUDA.
    """
    if torch.version.cuda is None:
        return None
    try:
        ctypes.CDLL(_DRIVER)
        command = sys.executable, "-I", "-S", "-c", _PRINT_CAPABILITY
        printed = subprocess.run(command, capture_output=True, timeout=60, check=True).stdout
        return tuple(map(int, printed.split())) or None
    except (OSError, ValueError, subprocess.SubprocessError):
        return None


@functools.cache
def has_amx() -> bool:
    return bool(torch.cpu.get_capabilities().get("amx_bf16"))


@functools.cache
def widest_dtype(device: torch.device) -> torch.dtype:
    """float64, where the device has it."""
    if device.type == "xpu":
        return torch.float64 if torch.xpu.get_device_properties(device).has_fp64 else FP32
    return FP32 if device.type == "mps" else torch.float64


def uses_tf32(device: torch.device, op: str) -> bool:
    """Whether torch's settings let an fp32 "conv", "rnn" or "matmul" round its factors to 10 bits of mantissa."""
    if device.type != "cuda" or torch.version.hip is not None or not is_native(device, BF16):  # Both came with Ampere.
        return False
    settings = torch.backends.cuda.matmul if op == "matmul" else getattr(torch.backends.cudnn, op)
    return bool(settings.fp32_precision == "tf32")


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """For an fp32 run that half is measured against. TF32 has the mantissa of fp16, and would hide its error."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    settings: list[Any] = [matmul, *(getattr(cudnn, op) for op in ("conv", "rnn"))]
    with contextlib.ExitStack() as undo:
        changed = [each for each in settings if each.fp32_precision == "tf32"]
        for each in changed:
            undo.callback(setattr, each, "fp32_precision", "tf32")
        # torch's older switches raise when they are read, as by `cudnn.flags`, unless they agree with the new ones.
        with contextlib.suppress(RuntimeError):
            if (precision := torch.get_float32_matmul_precision()) != "highest":
                undo.callback(torch.set_float32_matmul_precision, precision)
                torch.set_float32_matmul_precision("highest")
        with contextlib.suppress(RuntimeError):
            if cudnn.allow_tf32:
                undo.callback(setattr, cudnn, "allow_tf32", True)
                cudnn.allow_tf32 = False
        for each in changed:
            each.fp32_precision = "ieee"
        yield


def expected_device(device: torch.device) -> torch.device:
    """Where a model now on `device` will most likely train: models are often moved after `transform`."""
    if device.type in ("cpu", "meta") and (torch.cuda.is_initialized() or _capability_from_outside()):
        return torch.device("cuda")
    return device


def may_move(device: torch.device) -> bool:
    """Whether a model may be on its way to a GPU. Only CUDA's driver can be asked without starting it."""
    return expected_device(device) != device or (device.type == "cpu" and torch.version.hip is not None)


def default_dtype(device: torch.device) -> torch.dtype:
    """bf16, but fp16 on a GPU without native bf16."""
    device = expected_device(device)
    return BF16 if device.type == "cpu" or is_native(device, BF16) else FP16
