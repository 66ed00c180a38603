"""Optimizers of other libraries work at O2 and on half weights, or are refused with the way to do it."""

import copy

import pytest
import torch
from kit import BF16, F16, Fp32Scaler, error, mlp, weights

import ampfx
from ampfx import amp

timm_optim, schedulefree = map(pytest.importorskip, ("timm.optim", "schedulefree"))
X = torch.randn(64, 8, generator=torch.Generator().manual_seed(0))


def from_timm(name):
    return lambda model: timm_optim.create_optimizer_v2(model, name, lr=1e-3, weight_decay=0.01)


def in_training(optimizer):
    optimizer.train()
    return optimizer


OPTIMIZERS = {
    **{name: from_timm(name) for name in ("lookahead_adamw", "lamb", "adafactorbv", "adopt", "madgrad", "muon")},
    "schedule-free": lambda model: in_training(schedulefree.AdamWScheduleFree(model.parameters(), 1e-3)),
    "wrapped": lambda model: in_training(schedulefree.ScheduleFreeWrapper(torch.optim.SGD(model.parameters(), 1e-2))),
}


@pytest.fixture(autouse=True)
def _amp_starts_afresh():
    yield
    amp._amp_state.__init__()


def train(model, scaler, optimizer, steps):
    for _ in range(steps):
        model.zero_grad()
        loss = model(X).square().mean()
        if scaler is amp:
            with amp.scale_loss(loss, optimizer) as scaled:
                scaled.backward()
            optimizer.step()
        else:
            scaler.backward(loss)
            scaler.step(optimizer)


@pytest.mark.parametrize("masters", [True, False], ids=["fp32", "half"])
@pytest.mark.parametrize("is_apex", [False, True], ids=["scaler", "amp"])
@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_it_follows_fp32(make, is_apex, masters):
    plain, options = mlp().half().float(), {"dtype": BF16 if masters else F16, "master_weights": masters}
    before, model = weights(plain), copy.deepcopy(plain)
    train(plain, Fp32Scaler(), make(plain), 13)
    optimizer = make(model)
    if is_apex:
        amp.initialize(model, optimizer, opt_level="O2", loss_scale=8, verbosity=0, **options)
    train(
        model,
        amp
        if is_apex
        else ampfx.transform(model, "O2", scaler=ampfx.Scaler(init_scale=8), capture=False, **options)[1],
        optimizer,
        13,
    )
    assert error(weights(model) - before, weights(plain) - before) < 0.1


@pytest.mark.parametrize("name", ["adafactorbv", "lookahead_adamw"])
def test_it_resumes_bit_for_bit(name):
    runs = [
        (*ampfx.transform(model := mlp(), "O3", dtype=BF16, capture=False), OPTIMIZERS[name](model)) for _ in range(2)
    ]
    train(*runs[0], 7)
    runs[1][1].attach(runs[1][2])
    for part, saved in zip(*reversed(runs), strict=True):
        part.load_state_dict(copy.deepcopy(saved.state_dict()))
    for run in runs:
        train(*run, 6)
    assert torch.equal(weights(runs[0][0]), weights(runs[1][0]))


@pytest.mark.filterwarnings("ignore:Using backward")
def test_a_second_order_optimizer_is_sent_to_master_weights():
    model, scaler = ampfx.transform(mlp(), "O3", dtype=BF16, capture=False)
    scaler.backward(model(X).square().mean(), create_graph=True)
    with pytest.raises(ampfx.AmpfxError, match="Use master_weights=True"):
        scaler.step(from_timm("adahessian")(model))
