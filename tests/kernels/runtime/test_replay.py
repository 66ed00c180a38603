"""A layer's recorded calls give what its Python gives."""

import copy

import pytest
import torch
from kit import BF16, grads

import ampfx
from ampfx._torch.modes import no_function_modes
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


def test_one_tensor_that_is_given_twice_and_switched_off_modes_leave_no_wrong_recording():
    x, y = torch.ones(3), torch.zeros(3)
    assert runs_of(torch.sub, (x, x), (x, y))[0][1].equal(x)
    with no_function_modes():
        runs_of(lambda y: y.add_(1) is None, (y,))
    assert y.tolist() == [20] * 3


@pytest.mark.cuda
def test_a_model_gets_the_same_bits_from_its_recordings(monkeypatch):
    hf = pytest.importorskip("transformers")
    sizes = {"hidden_size": 512, "num_hidden_layers": 1, "num_attention_heads": 8, "intermediate_size": 2048}
    plain = hf.BertForSequenceClassification(hf.BertConfig(vocab_size=8, attention_probs_dropout_prob=0, **sizes))
    ids, found = torch.randint(8, (3, 2, 32), device="cuda"), []
    for calls in (1000, 0):
        monkeypatch.setattr(_replay, "_CALLS_BEFORE_RECORDING", calls)
        model = ampfx.transform(copy.deepcopy(plain).cuda(), "O2", dtype=BF16)[0]
        torch.manual_seed(0)
        for batch in ids:
            model(batch).logits.square().sum().backward()
        found.append(grads(model))
    assert torch.equal(*found)
