"""A layer's recorded calls give what its Python gives."""

import importlib
from unittest import mock

import pytest
import torch

from ampfx.kernels.runtime import _replay
from ampfx.kernels.runtime._replay import Replayed

CPU, OTHER = torch.device("cpu"), torch.ones(3, device="cpu")


def runs_of(function, *calls):
    """The results of many calls with each of these arguments, and how often the function itself ran."""
    runs = []
    replayed = Replayed(lambda *args: runs.append(None) or function(*args))
    return [[replayed(CPU, *args) for _ in range(20)][-1] for args in calls], len(runs)


def test_each_signature_has_its_own_recording():
    def function(x, times):
        halves = (x if x.is_contiguous() else -x).to(x.dtype).chunk(2)
        out = torch.empty_like(halves[0])
        out[...] = halves[0] * times
        return [out, None, (halves[1], len(x))]

    x = torch.randn(4, 4)
    calls = (x, 2), (x + 1, 2), (x.t(), 2), (x[:2], 2), (x, 3), (x.double(), 2)
    results, runs = runs_of(function, *calls)
    torch.testing.assert_close(results, [function(*args) for args in calls])
    assert runs == 5 * (_replay._CALLS_BEFORE_RECORDING + 1)


@pytest.mark.parametrize("function", [lambda x, y: x if x.sum() > 0 else y, lambda x, y: x * y * OTHER])
def test_what_depends_on_numbers_or_on_another_tensor_is_not_recorded(function):
    assert runs_of(function, (torch.ones(3), torch.zeros(3)))[1] == 20


def test_one_tensor_that_is_given_twice_leaves_no_wrong_recording():
    x, y = torch.ones(3), torch.zeros(3)
    assert runs_of(torch.sub, (x, x), (x, y))[0][1].equal(x)


def test_views_of_one_tensor_may_later_be_two_and_what_is_written_is_written_again():
    x, total = torch.arange(8.0), torch.zeros(2)

    def function(one, other, total):
        return total.add_(one[1:3] - other[:2])

    runs_of(function, (x[:4], x[4:], total), (x[4:], torch.zeros(4), total))
    assert total.tolist() == [20 * (-3 + 5), 20 * (-3 + 6)]


@pytest.mark.cuda
def test_a_recorded_launch_goes_straight_to_the_kernel_with_the_same_arguments(monkeypatch):
    launches, program = [], object()
    kernel = lambda *args: launches.append(args), lambda index: 7 + index, "function", "metadata"
    monkeypatch.setattr(
        _triton := importlib.import_module("ampfx.kernels.runtime._triton"),
        "COMPILED",
        mock.Mock(get=lambda key: kernel),
    )
    replayed = Replayed(lambda x: _triton.launch(program, 3, x.device, x[4:], None, 0.5, x, 2))
    for x in torch.ones(12, 8, device="cuda"):
        replayed(x.device, x)
        assert launches.pop() == (3, 1, 1, 7, *kernel[2:], *[None] * 3, x.data_ptr() + 16, None, 0.5, x.data_ptr(), 2)
    monkeypatch.setattr(_triton, "COMPILED", None)
    replayed(x.device, x)
    assert len(launches) == 1
