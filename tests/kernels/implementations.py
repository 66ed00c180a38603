"""Every implementation of the kernels that can run here."""

import importlib
import importlib.util
import os

import pytest
import torch

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"


def _case(name, module, device, available, why):
    return pytest.param((module, device), id=name, marks=pytest.mark.skipif(not available, reason=why))


if INTERPRETING:  # Triton cannot both interpret and compile in one process; test_triton_interpreter starts this one.
    CASES = [_case("triton-interpreter", "_triton", "cpu", True, "")]
else:
    CASES = [
        _case("reference", "_reference", "cpu", True, ""),
        _case("numba", "_numba", "cpu", importlib.util.find_spec("numba"), "needs Numba"),
    ]
    if torch.cuda.is_available():
        CASES += [
            _case("reference-gpu", "_reference", "cuda", True, ""),
            _case("triton-gpu", "_triton", "cuda", importlib.util.find_spec("triton"), "needs Triton"),
        ]


def load(case):
    module, device = case
    return importlib.import_module(f"ampfx.kernels.{module}"), torch.empty(0, device=device).device
