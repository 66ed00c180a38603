"""Every implementation of the kernels that can run here."""

import importlib
import importlib.util
import os

import pytest
import torch

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"


def _case(name, module, device, library=None):
    marks = [pytest.mark.skipif(bool(library) and not importlib.util.find_spec(library), reason=f"needs {library}")]
    return pytest.param((module, device), id=name, marks=[*marks, *([pytest.mark.cuda] if device == "cuda" else [])])


if INTERPRETING:  # Triton cannot both interpret and compile in one process; test_triton_interpreter starts this one.
    CASES = [_case("triton-interpreter", "_triton", "cpu")]
else:
    CASES = [_case("reference", "_reference", "cpu"), _case("numba", "_numba", "cpu", "numba")]
    CASES += [_case("foreach", "_foreach", "cpu")]
CASES += [
    _case("reference-gpu", "_reference", "cuda"),
    _case("foreach-gpu", "_foreach", "cuda"),
    _case("triton-gpu", "_triton", "cuda", "triton"),
]


def load(case):
    module, device = case
    return importlib.import_module(f"ampfx.kernels.step.{module}"), torch.empty(0, device=device).device
