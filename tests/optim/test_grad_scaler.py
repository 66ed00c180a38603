"""A loop that is written with `scale`, `step` and `update` does what it does with torch's GradScaler."""

import random

import pytest
import torch
from kit import error, fp16_modes, mixed, weights
from torch import nn

import ampfx

pytestmark = pytest.mark.each_device
INF = float("inf")


def fresh(kind=torch.optim.SGD):
    torch.manual_seed(0)
    model = nn.Linear(8, 4)
    return model, kind(model.parameters(), lr=0.1)


def batch():
    return torch.arange(48.0).view(6, 8).sin()


def loss_of(model):
    return model(batch()).square().mean()


def like_grad_scaler(loop, **options):
    device = torch.empty(0).device.type
    torch.testing.assert_close(loop(ampfx.Scaler(device, **options)), loop(torch.amp.GradScaler(device, **options)))


def in_two_stages(scaler, model):
    out = model(batch())
    cut = out.detach().requires_grad_()
    scaler.scale(cut.square().mean()).backward()
    out.backward(cut.grad)


def from_a_scaled_seed(scaler, model):
    out = model(batch())
    out.backward(scaler.scale(out.detach() / 12))


def from_a_seed_with_a_graph(scaler, model):
    out = model(batch())
    out.backward(scaler.scale(out / 12))


def in_a_sum_of_scaled_losses(scaler, model):
    (scaler.scale(loss_of(model)) + scaler.scale(model.weight.sum() / 50)).backward()


def copied_from_another_model(scaler, model):
    worker = fresh()[0]
    scaler.scale(loss_of(worker)).backward()
    model.weight.grad = worker.weight.grad + (0 if model.weight.grad is None else model.weight.grad)


def by_autograd_grad(scaler, model):
    (grad,) = torch.autograd.grad(scaler.scale(loss_of(model)), model.weight)
    model.weight.grad = grad if model.weight.grad is None else model.weight.grad.add_(grad)


def directly(scaler, model):
    scaler.scale(loss_of(model)).backward()


ROADS = [in_two_stages, from_a_scaled_seed, copied_from_another_model, by_autograd_grad, directly]
ROADS += [from_a_seed_with_a_graph, in_a_sum_of_scaled_losses]


@pytest.mark.parametrize("seed", range(30))
def test_a_random_loop(seed):
    def loop(scaler):
        choose, pairs, seen = random.Random(seed), [fresh(), fresh(torch.optim.RMSprop)], []
        for _ in range(6):
            for model, optimizer in pairs:
                optimizer.zero_grad(set_to_none=choose.random() < 0.5)
                for road in choose.choices(ROADS, k=choose.randint(1, 3)):
                    road(scaler, model)
                if choose.random() < 0.2:
                    model.weight.grad[0, 0] = INF
                clips = choose.random() < 0.5
                if clips:
                    scaler.unscale_(optimizer)
                    nn.utils.clip_grad_value_(model.parameters(), 0.05)
                if not clips or choose.random() < 0.7:
                    scaler.step(optimizer)
                seen.append(scaler.get_scale())
            scaler.update()
            seen.append(scaler.get_scale())
        return seen, [weights(model).float() for model, _ in pairs]

    like_grad_scaler(loop, init_scale=1024.0, growth_interval=2)


@fp16_modes
@pytest.mark.filterwarnings("ignore:ampfx. a backward")
@pytest.mark.parametrize("in_a_hook", [False, True])
def test_grad_cache_trains_a_transformed_model(mode, in_a_hook):
    (plain, theirs), (model, ours) = fresh(), fresh()
    before, scaler = weights(plain), mixed(model, mode, init_scale=256)[1]
    for _ in range(3):
        loss_of(plain).backward()
        theirs.step()
        if in_a_hook:
            leaf = torch.zeros((), requires_grad=True)
            leaf.register_hook(torch.enable_grad()(lambda grad: (loss_of(model) * grad).backward()))
            scaler.backward(leaf * 1)
        else:
            in_two_stages(scaler, model)
        scaler.step(ours)
        scaler.update()
        theirs.zero_grad()
        ours.zero_grad()
    assert error(weights(model) - before, weights(plain) - before) < 0.01


def test_a_true_gradient_from_before_the_iteration_stays_true():
    (model, optimizer), (other, _), scaler = fresh(), fresh(), ampfx.Scaler()
    scaler.attach(optimizer)
    loss_of(model).backward()
    want = model.weight.grad.clone()
    directly(scaler, other)
    scaler.unscale_(optimizer)
    assert torch.equal(model.weight.grad, want)


@pytest.mark.parametrize("count", [1, 2])
def test_a_loop_without_update_still_backs_off(count):
    pairs, scaler = [fresh() for _ in range(count)], ampfx.Scaler(init_scale=1024)
    for _ in range(4):
        for model, optimizer in pairs:
            optimizer.zero_grad()
            scaler.scale(loss_of(model) * INF).backward()
            scaler.step(optimizer)
    assert scaler.get_scale() == 1024 / 2**4 if count == 1 else scaler.get_scale() <= 1024 / 2**4


def test_a_skipped_step_is_false():
    (model, optimizer), scaler = fresh(), ampfx.Scaler()
    for factor in (INF, 1):
        optimizer.zero_grad()
        scaler.scale(loss_of(model) * factor).backward()
        assert bool(scaler.step(optimizer)) is (factor == 1)
        scaler.update()


def test_a_skipped_step_is_false_in_a_loop_with_backward_too():
    (model, optimizer), scaler = fresh(), ampfx.Scaler()
    scaler.backward(loss_of(model) * INF)
    result = scaler.step(optimizer)
    assert not result
    assert result.skipped


@pytest.mark.parametrize(("name", "value"), [("growth_factor", 4.0), ("backoff_factor", 0.25), ("growth_interval", 2)])
def test_a_setter_acts_at_the_next_update(name, value):
    def loop(scaler):
        (model, optimizer), seen = fresh(), []
        for factor in (INF, 1, 1):
            optimizer.zero_grad()
            scaler.scale(loss_of(model) * factor).backward()
            scaler.step(optimizer)
            getattr(scaler, f"set_{name}")(value)
            scaler.update()
            seen += scaler.get_scale(), getattr(scaler, f"get_{name}")(), scaler.state_dict()[name]
        return list(map(float, seen))

    like_grad_scaler(loop, growth_interval=1)
    with pytest.raises(ampfx.AmpfxError, match=name):
        getattr(ampfx.Scaler(), f"set_{name}")(-1)


def test_grad_scalers_constructor_arguments():
    state = ampfx.Scaler("cpu", 1e38, 4.0, 0.25, 7, 1).state_dict()
    assert state.items() >= {"growth_factor": 4.0, "backoff_factor": 0.25, "growth_interval": 7}.items()
    assert state["scale"] == pytest.approx(1e38)
    with pytest.raises(ampfx.AmpfxError, match="init_scale="):
        ampfx.Scaler(1024.0)


def test_further_arguments_go_to_the_optimizer():
    class Told(torch.optim.SGD):
        def step(self, epoch=None, *, phase=None):
            seen.append((epoch, phase))

    (model, optimizer), scaler, seen = fresh(Told), ampfx.Scaler(), []
    directly(scaler, model)
    scaler.step(optimizer, 3, phase="late")
    assert seen == [(3, "late")]
    with pytest.raises(ampfx.AmpfxError, match="max_grad_norm="):
        scaler.step(fresh()[1], max_norm=1.0)
