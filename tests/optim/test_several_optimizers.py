"""`scaler.step([one, other])` has one norm and one clip, and all of them skip or none."""

import pytest
import torch
from kit import BF16, F16, MODES, error, every_storage, grads, mixed, mlp, over, weights

import ampfx

pytestmark = pytest.mark.each_device
PAIRS = {
    "fused": (torch.optim.SGD, torch.optim.AdamW),
    "mixed": (torch.optim.Muon, torch.optim.AdamW),
    "general": (torch.optim.Adagrad, torch.optim.RMSprop),
}


def optimizers_for(model, pair):
    matrices, others = PAIRS[pair]
    # With a large eps, an update shows the size of its gradient, and so the clip.
    return [matrices([model[0].weight, model[2].weight], 0.1), others([model[0].bias, model[2].bias], 0.2, eps=1.0)]


@pytest.mark.parametrize("pair", PAIRS)
@over(MODES[2:])
def test_it_is_one_clip_and_then_each_step(pair, mode):
    torch.manual_seed(0)
    (model, scaler), plain = mixed(mlp(), mode, capture=False), mlp()
    plain.load_state_dict(model.state_dict())
    own, plains, first = optimizers_for(model, pair), optimizers_for(plain, pair), weights(plain)
    for x in torch.randn(3, 4, 8):
        model.zero_grad()
        scaler.scale(model(x).square().sum()).backward()
        for param, other in zip(plain.parameters(), model.parameters(), strict=True):
            param.grad = other.grad / scaler.get_scale()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        assert scaler.step(own, max_grad_norm=0.5).grad_norm == pytest.approx(norm.item(), rel=1e-5)
        scaler.update()
        for optimizer in plains:
            optimizer.step()
    assert error(weights(model) - first, weights(plain) - first) < (5e-3 if pair == "mixed" else 1e-5)  # Muon's bf16.
    assert scaler.stats()["steps_taken"] == 3


@pytest.mark.parametrize("pair", PAIRS)
@pytest.mark.parametrize("at_fault", ["weight", "bias"])
@every_storage
def test_one_overflow_skips_them_all_and_backs_off_once(pair, at_fault, mode):
    model, scaler = mixed(mlp(), mode, capture=False)
    optimizers, before = optimizers_for(model, pair), weights(model)
    scaler.attach(*optimizers)
    scaler.backward(model(torch.randn(4, 8)).square().mean())
    getattr(model[2], at_fault).grad[0] = torch.inf
    assert scaler.step(tuple(optimizers), max_grad_norm=1.0).skipped
    assert torch.equal(weights(model), before)
    assert scaler.stats().items() >= {f"overflow/2.{at_fault}": 1, "scale": 4 if mode[1] is F16 else 1}.items()


def test_a_weight_that_two_of_them_hold_counts_once():
    model, scaler = mixed(mlp(), ("O2", BF16), capture=False)
    scaler.backward(model(torch.randn(4, 8)).square().mean())
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for _ in range(2)]
    want = weights(model) - 0.2 * 0.01 * grads(model) / (norm := grads(model).norm().item())
    assert scaler.step(optimizers, max_grad_norm=0.01).grad_norm == pytest.approx(norm)
    assert error(weights(model), want) < 1e-6


def test_bad_lists_are_refused():
    one, other = optimizers_for(mlp(), "fused")
    for given, message in (([], "one or more"), ([one, one], "each once"), ([one, 3], "param_groups")):
        with pytest.raises(ampfx.AmpfxError, match=message):
            ampfx.Scaler().step(given)
    with pytest.raises(ValueError, match="A closure belongs to one optimizer"):
        ampfx.Scaler().step([one, other], lambda: None)
