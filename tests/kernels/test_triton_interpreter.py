"""Runs the kernel suite in Triton's interpreter, which needs a process of its own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow  # The CUDA lane runs the same suite, through the same interpreter.
def test_the_kernel_suite_passes_in_the_interpreter():
    pytest.importorskip("triton")
    suite = [str(Path(__file__).parent / name) for name in ("step/test_kernels.py", "layers/test_cross_entropy.py")]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *suite],
        env={**environment, "TRITON_INTERPRET": "1"}, capture_output=True, text=True, check=False,
    )  # fmt: skip
    assert run.returncode == 0, run.stdout[-4000:]
    assert re.search(r"\b\d{2,} passed(, \d+ (deselected|warnings?))* in ", run.stdout), run.stdout[-400:]
