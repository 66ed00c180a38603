"""`tune` chooses by time, memory and accuracy, and leaves no trace. The clock is a made-up one."""

import copy
import random

import pytest
import torch
from kit import Net, error, grads, weights
from torch import nn

import ampfx
from ampfx.tuning import _tune, _variants

pytestmark = pytest.mark.each_device


@pytest.fixture(autouse=True)
def step_times(monkeypatch):
    """A step takes a second, times the factor of each of these words that its variant's name has."""
    factors, make = {}, _tune.make

    def named(name, *args, **options):
        variant = make(name.replace("-inductor", "").replace("-compiled", "").replace("-graphed", ""), *args, **options)
        variant.seconds = torch.tensor([1.0, *(value for word, value in factors.items() if word in name)]).prod().item()
        return variant

    monkeypatch.setattr(_tune, "make", named)
    monkeypatch.setattr(_tune, "interleave", lambda steps, *_: {k: [v.__self__.seconds] * 3 for k, v in steps.items()})
    return factors


def network():
    return nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Dropout(0.5), nn.Linear(32, 4))


def by_name(found):
    return {each.name: each for each in found.candidates}


def test_the_fastest_options_are_chosen_and_the_call_can_be_pasted(step_times):
    step_times |= {"O1": 0.7, "O2": 0.9, "inductor": 0.5, "compiled": 0.7}
    model, x = network(), torch.randn(64, 8)
    found = ampfx.tune(model, x, seconds=1e6)
    assert found.options == {"level": "O1", "backend": "inductor"}
    assert "2.00 times as fast as autocast-compiled" in str(found)
    assert not any(word in str(found) for word in ("master_weights", "8bit", "fp8", "lazy_logits", "skip_padding"))
    assert all(0 < each.gradient_error < 0.05 for each in found.candidates if each.name != "fp32")
    names = {"ampfx": ampfx, "model": model}
    exec(str(found).splitlines()[-1], names)
    assert isinstance(names["scaler"], ampfx.Scaler)


def test_it_says_when_autocast_wins_and_what_it_had_no_time_for(step_times):
    step_times["autocast"] = 0.5
    found = ampfx.tune(network(), torch.randn(64, 8), seconds=0.001)
    assert "autocast wins: it is 2.00 times as fast" in str(found)
    assert found.options == {"level": "O2"}
    assert [each.name for each in found.candidates if "too little time" not in str(each.refusal)] == ["autocast", "O2"]


@pytest.mark.parametrize("is_transformed", [False, True])
def test_it_leaves_no_trace(is_transformed, device):
    model, x = network().eval(), torch.randn(64, 8)
    if is_transformed:
        ampfx.transform(model, "O1", dtype="fp16", keep_fp32=["4"])
    model[0].weight.grad = grad = torch.ones(32, 8)

    def state():
        generator = torch.cuda.get_rng_state() if device == "cuda" else torch.get_rng_state()
        modes = [each.training for each in model.modules()]
        return weights(model).tolist(), generator.tolist(), random.getstate(), modes, model(x).tolist()

    before = state()
    with torch.no_grad():
        found = ampfx.tune(model, x, loss=lambda out: out.square().mean() * random.choice([1]), seconds=0.001)
    assert state() == before
    assert model[0].weight.grad is grad
    assert found.options == {"level": "O2"} | ({"dtype": "fp16", "keep_fp32": ["4"]} if is_transformed else {})


def test_wrong_gradients_are_refused_however_fast(step_times, monkeypatch):
    step_times["O2"] = 0.1
    backward = _variants.Ampfx.backward

    def wrong_at_o2(variant):
        backward(variant)
        variant.model[0].weight.grad *= 3 if variant.seconds < 1 else 1

    monkeypatch.setattr(_variants.Ampfx, "backward", wrong_at_o2)
    found = ampfx.tune(network(), torch.randn(64, 8), seconds=0.001)
    assert found.options == {"level": "O1"}
    assert "from fp32's" in by_name(found)["O2"].refusal


@pytest.mark.cpu
def test_it_keeps_to_max_memory():
    model = nn.Sequential(*(layer for _ in range(12) for layer in (nn.Linear(16, 16), nn.GELU())))
    x = torch.randn(1024, 16)
    limit = 0.8 * ampfx.tune(model, x, seconds=0.001).best.peak_bytes
    found = ampfx.tune(model, x, max_memory=limit, seconds=0.001)
    assert found.options == {"level": "O2", "activation_memory": 0.5}
    assert found.best.peak_bytes <= limit
    assert "None of torch's own ways" in str(found)
    with pytest.raises(ampfx.AmpfxError, match=r"activation_memory=0.*more than max_memory"):
        ampfx.tune(model[:4], x, max_memory=1, seconds=0.001)


def test_it_survives_running_out_of_memory_and_is_lossy_only_if_asked(monkeypatch):
    make = _tune.make

    def only_half_weights_fit(name, *args, **options):
        if "master_weights" not in name:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return make(name, *args, **options)

    monkeypatch.setattr(_tune, "make", only_half_weights_fit)
    with pytest.raises(ampfx.AmpfxError, match=r"out of memory.*lossy=True"):
        ampfx.tune(network(), torch.randn(64, 8), seconds=0.001)
    found = ampfx.tune(network(), torch.randn(64, 8), lossy=True, seconds=0.001)
    assert found.options["master_weights"] is False
    assert by_name(found)["autocast"].refusal == "out of memory"


@pytest.mark.cpu
def test_a_padded_batch_gets_skip_padding(step_times):
    padding = pytest.importorskip("test_skip_padding")
    step_times["skip_padding"] = 0.5
    plain, batch = padding.Model(), padding.batch()
    found = ampfx.tune(plain, batch, seconds=25)
    assert found.options == {"level": "O2", "skip_padding": True}
    model, scaler = ampfx.transform(copy.deepcopy(plain), **found.options)
    scaler.backward(model(*batch))
    plain(*batch).backward()
    assert error(grads(model), grads(plain)) < 0.03


@pytest.mark.cuda
def test_on_a_gpu_it_tries_a_cuda_graph(monkeypatch):
    monkeypatch.undo()
    found = ampfx.tune(network().cuda(), torch.randn(64, 8).cuda(), seconds=25)
    (graphed,) = (each for each in found.candidates if "-graphed" in each.name)
    assert graphed.refusal is None


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (network(), {"seconds": 0}, "seconds must be a number above 0"),
        (network(), {"max_memory": "20GB"}, r"20 \* 2\*\*30"),
        (network(), {"lossy": "yes"}, "True or False"),
        (network(), {"loss": 3}, "loss must be a function"),
        (network(), {"loss": lambda out: out}, "one element"),
        (network(), {"method": "forwards"}, "'forward'"),
        (network().requires_grad_(False), {}, "weights that train"),
        (Net(lambda m, x: m.layer(x / 0), layer=nn.Linear(8, 8)), {}, "finite in fp32"),
    ],
)
def test_bad_input_is_refused(model, options, message):
    with pytest.raises(ampfx.AmpfxError, match=message):
        ampfx.tune(model, torch.randn(4, 8), **options)
