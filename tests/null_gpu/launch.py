"""Builds the null GPU's library, and starts Python with it in the place of CUDA. It does not import torch."""

import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

_SOURCE = Path(__file__).with_name("driver.c")
_BUILDS = Path(__file__).parents[2] / "build" / "null_gpu"
_LOADED = "AMPFX_NULL_GPU"
# Callers go through the pointer that it hands out, so a bare "success" would crash them.
_NOT_STUBBED = "cuGetProcAddress"


class UnavailableError(Exception):
    """The null GPU cannot be built on this machine."""

    def __init__(self, why):
        super().__init__(f"the null GPU cannot be built: {why}")


def is_loaded():
    """Whether this process runs on the null GPU."""
    return _LOADED in os.environ


def run(arguments, *, interpret=True):
    """Run Python on the null GPU, and give its exit code. Without `interpret`, Triton kernels compute nothing."""
    return subprocess.run([sys.executable, *arguments], env=environment(interpret=interpret), check=False).returncode


def environment(*, interpret=True):
    library = build()
    return {
        **os.environ,
        _LOADED: "1",
        "LD_PRELOAD": str(library),
        "TRITON_LIBCUDA_PATH": str(library.parent),
        "TRITON_INTERPRET": str(int(interpret)),
    }


def build():
    """The library for the installed torch. It is kept under build/ until the source or torch changes."""
    if sys.platform != "linux":
        raise UnavailableError(f"it needs Linux, but this is {sys.platform}")
    for program in ("gcc", "nm"):
        if shutil.which(program) is None:
            raise UnavailableError(f"it needs {program}, which is not on the PATH")
    packages = Path(importlib.util.find_spec("torch").origin).parents[1]
    runtime, driver = packages / "nvidia/cu13/include", packages / "triton/backends/nvidia/include"
    if not ((runtime / "cuda_runtime_api.h").exists() and (driver / "cuda.h").exists()):
        raise UnavailableError("it needs torch's wheel for CUDA 13, with its Triton")

    inputs = _SOURCE, Path(__file__), packages / "torch/version.py"
    folder = _BUILDS / hashlib.sha256(b"".join(map(Path.read_bytes, inputs))).hexdigest()[:16]
    library = folder / "libcuda.so.1"
    if not library.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:  # Another process may be building it too.
            stubs, built = Path(scratch, "stubs.c"), Path(scratch, library.name)
            stubs.write_text(_stubs(packages, driver / "cuda.h"))
            flags = "-O1", "-w", "-shared", "-fPIC", f"-I{runtime}", f"-I{driver}", f"-Wl,-soname,{library.name}"
            _output_of("gcc", *flags, _SOURCE, stubs, "-o", built)
            built.replace(library)
    return library


def _stubs(packages, driver_header):
    """C source in which each function of CUDA's returns success. They are weak, so driver.c overrides them."""
    callers = "c10_cuda", "torch_cuda", "torch_cuda_linalg", "torch_python"
    libraries = [packages / f"torch/lib/lib{name}.so" for name in callers]
    names = set(re.findall(r"\b((?:__cuda|cuda|cublas|cusolver)[A-Z]\w+)@", _output_of("nm", "-Du", *libraries)))
    names |= {name for name in re.findall(r"\bcu[A-Z]\w+", driver_header.read_text()) if _NOT_STUBBED not in name}
    return "".join(f"__attribute__((weak)) int {name}(void) {{ return 0; }}\n" for name in sorted(names))


def _output_of(*command):
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise UnavailableError(f"{command[0]} failed: {done.stderr[-500:]}")
    return done.stdout
