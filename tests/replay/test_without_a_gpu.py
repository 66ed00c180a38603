"""`cuda_graph` where nothing runs on a GPU."""

import pytest
import torch

import ampfx


def test_it_is_the_function_or_acts_as_it():
    calls = []

    def step(x):
        return calls.append(x) or x

    graphed, x = ampfx.cuda_graph(step), torch.ones(2, device="cpu", requires_grad=True)
    assert (graphed is step) == (not torch.cuda.is_available())
    assert all(graphed(x) is x for _ in range(50))
    assert len(calls) == 50


def test_it_takes_a_function():
    with pytest.raises(TypeError, match="without arguments"):
        ampfx.cuda_graph(3)
