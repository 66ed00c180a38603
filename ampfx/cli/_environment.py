"""`ampfx env`: versions, the hardware's dtypes, and the kernels in use."""

from __future__ import annotations

import importlib.metadata
import platform
from collections.abc import Iterator

import torch

import ampfx
from ampfx import _hardware
from ampfx._dtypes import HALF, short_name
from ampfx.kernels.step._select import kernels_for


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _describe(device: torch.device) -> Iterator[str]:
    if device.type == "cpu":
        name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
        yield f"cpu: {name}, {torch.get_num_threads()} threads"
    else:
        yield f"{device}: {torch.cuda.get_device_name(device)}"
    for dtype in HALF:
        yield f"  {short_name(dtype)}: {'native' if _hardware.is_native(device, dtype) else 'not native, so slow'}"
    kernels = kernels_for(device)
    yield f"  kernels: {kernels.name}" + (f" ({kernels.missing})" if kernels.missing else "")


def environment() -> Iterator[str]:
    yield f"ampfx {ampfx.__version__}"
    yield f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    yield f"torch {torch.__version__}"
    yield from (f"{package} {_version(package)}" for package in ("triton", "numba"))
    yield from _describe(torch.device("cpu"))
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        yield from _describe(torch.device("cuda", index))
    if not torch.cuda.is_available():
        yield "cuda: none"
    yield f"default dtype: {short_name(_hardware.default_dtype(torch.device('cpu')))}"
