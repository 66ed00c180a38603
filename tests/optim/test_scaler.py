"""The scaler's own calls and GradScaler's, the scale, and its saved state."""

import copy
import gc
import itertools
import math
import pickle

import pytest
import torch
from kit import (
    BF16,
    F16,
    F32,
    Net,
    both_ways,
    error,
    every_storage,
    fp16_modes,
    grads,
    level_options,
    mixed,
    mlp,
    over,
    same_as_fp32,
    sees_scaled_gradients,
    step,
    weights,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import ampfx

pytestmark = pytest.mark.each_device

INF, NAN = math.inf, math.nan


def run_steps(scaler, factors):
    """A step for each factor on the loss of one weight. Gives each step's result and the scale after it."""
    weight = nn.Parameter(torch.ones(2))
    optimizer, history = torch.optim.SGD([weight], 0.125), []
    for factor in factors:
        optimizer.zero_grad()
        scaler.backward(weight.sum() * factor)
        history.append((scaler.step(optimizer).skipped, scaler.get_scale()))
    return history


def test_the_scale_grows_and_backs_off_between_floor_and_ceiling():
    scaler = ampfx.Scaler(init_scale=8, growth_interval=2, min_scale=3, max_scale=24)
    history = run_steps(scaler, [1] * 6 + [INF] * 4 + [1, NAN, 1, 1])
    assert [scale for _, scale in history] == [8, 16, 16, 24, 24, 24, 12, 6, 3, 3, 3, 3, 3, 6]
    assert [at for at, (skipped, _) in enumerate(history) if skipped] == [6, 7, 8, 9, 11]


def test_a_fixed_scale_skips_but_stays():
    assert run_steps(ampfx.Scaler(init_scale=4, dynamic=False), [1, INF, 1]) == [(False, 4), (True, 4), (False, 4)]


def test_a_disabled_scaler_neither_scales_nor_skips_but_still_clips():
    scaler, weight = ampfx.Scaler(enabled=False), nn.Parameter(torch.zeros(1))
    scaler.scale(weight.sum() * 10).backward()
    assert weight.grad.item() == 10
    scaler.step(torch.optim.SGD([weight], 1.0), max_grad_norm=2.0)
    assert weight.item() == pytest.approx(-2)
    assert run_steps(scaler, [INF]) == [(False, 1.0)]
    assert (scaler.is_enabled(), scaler.state_dict()) == (False, {})


@pytest.mark.parametrize(
    ("level", "dtype", "scale"),
    [("O0", F16, 1), ("O1", F16, 65536), ("O2", F16, 65536), ("O3", F16, 1), ("O2", BF16, 1)],
)
def test_the_default_scale(level, dtype, scale):
    assert ampfx.transform(mlp(), level, dtype=dtype)[1].get_scale() == scale


def test_scaling_saves_gradients_that_fp16_would_lose():
    def run(prepare):
        model, scaler = prepare(mlp())
        scaler.backward(model(torch.randn(8, 8)).square().mean() * 1e-7)
        return [grads(model)]

    for level in ("O1", "O2"):
        same_as_fp32(run, (level, F16), tolerance=0.01, init_scale=2.0**20)


def test_it_matches_grad_scaler_step_for_step():
    plain, x = mlp(), torch.randn(8, 8)

    def train(scaler):
        model, scales = copy.deepcopy(plain), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for number in range(12):
            optimizer.zero_grad()
            for half in x.chunk(2):
                scaler.scale(model(half).square().mean() * (INF if number in (3, 4) else 1)).backward()
            scales.append(model[0].bias.grad.abs().sum().item() if number == 0 else scaler.get_scale())
            if number % 2:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_value_(model.parameters(), 0.01)  # Hides an overflow from the step.
            scaler.step(optimizer)
            scaler.update(512.0 if number == 8 else None)
        return weights(model), scales

    got, want = train(ampfx.Scaler(growth_interval=2)), train(torch.amp.GradScaler("cpu", growth_interval=2))
    assert got[1] == want[1]
    torch.testing.assert_close(got[0], want[0], rtol=0, atol=1e-6)


@pytest.mark.parametrize("mode", [("O1", F16), ("half", F16), ("half", BF16)], ids=str)
def test_each_gradient_is_unscaled_once_in_any_order_of_calls(mode):
    model, x = nn.Linear(2, 1, bias=False), torch.tensor([0.5, 0.25])
    model, scaler = ampfx.transform(
        model, **level_options(mode[0]), dtype=mode[1], scaler=ampfx.Scaler(init_scale=64), capture=False
    )
    optimizer, other = torch.optim.SGD(model.parameters(), 0.0), nn.Parameter(torch.ones(1))
    other_optimizer = torch.optim.SGD([other], 0.0)

    def change_scale():
        scaler.update(scaler.get_scale() % 256 + 64)

    def step_another():
        other.grad = torch.ones(1)
        scaler.step(other_optimizer)

    calls = {
        "backward": lambda: scaler.backward(model(x).sum()),
        "scale": lambda: scaler.scale(model(x).sum()).backward(),
        "unscale": lambda: scaler.unscale_(optimizer),
        "grad": lambda: torch.autograd.grad(scaler.scale(model(x).sum()), model.weight),
        "change": change_scale,
        "another": step_another,
    }
    for order in itertools.product(calls, repeat=3):
        optimizer.zero_grad()
        for call in order:
            calls[call]()
        count = order.count("backward") + order.count("scale")
        assert scaler.step(optimizer).grad_norm == pytest.approx(count * x.norm().item(), rel=1e-6), order
        assert not count or model.weight.grad[0].tolist() == pytest.approx((count * x).tolist(), rel=1e-6), order


def test_the_scale_changes_once_for_two_optimizers_and_only_the_one_at_fault_skips():
    first, second = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))
    scaler, optimizers = ampfx.Scaler(init_scale=8), [torch.optim.SGD([weight], 1.0) for weight in (first, second)]
    scaler.backward((first * INF + second).sum())
    assert [scaler.step(optimizer).skipped for optimizer in optimizers] == [True, False]
    assert (first.item(), second.item(), scaler.get_scale(), scaler.state_dict()["scale"]) == (1, 0, 4, 4)
    assert scaler.scale(torch.ones(())).item() == 4


@pytest.mark.parametrize("other", [{"init_scale": 4}, {"init_scale": 1, "dynamic": False}], ids=["fp16", "bf16"])
def test_one_scaler_steps_what_anothers_backward_reached(other):
    weight, first, second = nn.Parameter(torch.zeros(1)), ampfx.Scaler(init_scale=64), ampfx.Scaler(**other)
    optimizer = torch.optim.SGD([weight], 1.0)
    first.scale(weight.sum()).backward()
    second.step(optimizer)
    assert weight.item() == -1


def test_an_overflow_that_was_zeroed_away_does_not_skip_the_next_step():
    weight, scaler = nn.Parameter(torch.ones(1)), ampfx.Scaler()
    optimizer = torch.optim.SGD([weight], 1.0)
    for set_to_none in (True, False):
        scaler.backward(weight.sum() * INF)
        optimizer.zero_grad(set_to_none)
        scaler.backward(weight.sum())
        assert not scaler.step(optimizer).skipped


def test_scale_takes_several_outputs():
    first, second, scaler = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1)), ampfx.Scaler(init_scale=8)
    first.grad, second.grad = torch.ones(1), torch.ones(1)
    scaled = scaler.scale((first.sum(), second.sum() * 2))
    assert isinstance(scaled, tuple)
    torch.autograd.backward(scaled)
    scaler.unscale_(torch.optim.SGD([first, second]))
    assert (first.grad.item(), second.grad.item()) == (2, 3)


@every_storage
def test_backward_takes_torchs_keywords(mode):
    def run(prepare):
        model, scaler = prepare(mlp())
        out = model(torch.randn(3, 8))
        doubled = out * 2
        scaler.backward(doubled, gradient=torch.randn(3, 4), retain_graph=True)
        scaler.backward(doubled.sum(), inputs=[model[0].weight, doubled])
        return grads(model), doubled.grad

    same_as_fp32(run, mode)


@pytest.mark.parametrize("style", ["backward", "scale"])
@pytest.mark.filterwarnings("ignore:ampfx. part of")
def test_weights_that_a_reentrant_checkpoint_hides_are_unscaled(style):
    model, head = mlp(), nn.Linear(4, 2)
    x = torch.randn(3, 8)
    head(model(x)).sum().backward()
    want = torch.cat([grads(model), grads(head)])
    model, scaler = mixed(model, ("O1", F16), init_scale=256.0)
    optimizer = torch.optim.SGD([*model.parameters(), *head.parameters()], 0.0)
    for _ in range(2):
        optimizer.zero_grad()
        loss = checkpoint(lambda h: head(model(h)), x.requires_grad_(), use_reentrant=True).sum()
        scaler.backward(loss) if style == "backward" else scaler.scale(loss).backward()
        scaler.step(optimizer)
        assert error(torch.cat([grads(model), grads(head)]), want) < 0.01


@fp16_modes
@sees_scaled_gradients
def test_gradients_are_true_after_a_backward_that_raised(mode):
    def refuse(grad):
        raise MemoryError

    model, scaler = mixed(mlp(), mode, init_scale=1024.0)
    x = torch.randn(3, 8)
    scaler.backward(model(x).sum())
    before, out = grads(model), model(x)
    out.register_hook(refuse)
    with pytest.raises(MemoryError):
        scaler.backward(out.sum())
    assert torch.equal(grads(model), before)


@pytest.mark.parametrize(("dtype", "want"), [(BF16, [BF16, F32]), (F16, [F32, F32])])
def test_the_dtype_of_a_half_weights_gradient(dtype, want):
    model, scaler = mixed(mlp(), ("half", dtype))
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(4):
        optimizer.zero_grad()
        found = [(scaler.backward(model(torch.ones(8)).sum()), model[0].weight.grad.dtype)[1] for _ in range(2)]
        scaler.step(optimizer)
        assert found == want


@pytest.mark.parametrize("make", [torch.optim.SGD, torch.optim.RMSprop])
@every_storage
def test_the_norm_is_reported_before_clipping(mode, make):
    model, scaler = mixed(mlp(), mode)
    optimizer = make(model.parameters(), 0.01)
    scaler.backward(model(torch.randn(8, 8)).square().sum())
    want = grads(model).norm().item()
    result = scaler.step(optimizer, max_grad_norm=0.01)
    assert (result.skipped, result.grad_norm) == (False, pytest.approx(want, rel=1e-5))


@every_storage
def test_a_non_finite_loss_is_named_as_the_cause(mode, device):
    model, scaler = ampfx.transform(mlp(), **level_options(mode[0]), dtype=mode[1], scaler=ampfx.Scaler(max_skipped=3))
    optimizer, x = torch.optim.Adam(model.parameters()), torch.full((2, 8), NAN)
    assert [step(model, scaler, optimizer, x).skipped for _ in range(2)] == [True, True]
    with pytest.raises(ampfx.NonFiniteError, match=r"3 steps in a row.*The loss itself is not finite"):
        step(model, scaler, optimizer, x)
    # A GPU's step does not wait to learn that it was skipped, and so leaves a state of zeros.
    assert len(optimizer.state) == (0 if device == "cpu" else 4)
    assert not any(value.any() for state in optimizer.state.values() for value in state.values())


def test_a_non_finite_gradient_is_named_as_the_cause_even_if_another_optimizer_does_well():
    model = Net(lambda m, x: m.good(x) + m.bad.sqrt(), good=nn.Linear(2, 2), bad=nn.Parameter(torch.zeros(2)))
    model, scaler = ampfx.transform(model, scaler=ampfx.Scaler(init_scale=1, max_skipped=2))
    optimizers = torch.optim.SGD(model.good.parameters()), torch.optim.SGD([model.bad])

    def train():
        model.zero_grad()
        scaler.backward(model(torch.ones(2)).sum())
        for optimizer in optimizers:
            scaler.step(optimizer)

    train()
    assert scaler.stats() == {
        "scale": 0.5,
        "steps_taken": 1,
        "steps_skipped": 1,
        "skipped_in_a_row": 1,
        "overflow/bad": 1,
    }
    with pytest.raises(ampfx.NonFiniteError, match="The loss is finite, but the gradient of bad is not"):
        train()


@fp16_modes
def test_an_fp16_backward_without_the_scaler_warns_once(mode):
    model, scaler = mixed(mlp(), mode)
    x = torch.randn(2, 8, requires_grad=True)
    torch.autograd.grad(model(x).sum(), x)
    scaler.scale(model(x).sum()).backward()
    ampfx.Scaler(init_scale=8).backward(model(x).sum())
    with pytest.warns(UserWarning, match="without the scaler") as caught:
        [model(x).sum().backward() for _ in range(2)]
    assert len(caught) == 1


UNUSUAL = {
    "init_scale": 48,
    "growth_factor": 3,
    "backoff_factor": 0.25,
    "growth_interval": 7,
    "min_scale": 2,
    "max_scale": 1000,
    "max_skipped": 9,
}


@pytest.mark.parametrize("dynamic", [True, False])
def test_every_field_of_the_state_survives(dynamic):
    scaler = ampfx.Scaler(**UNUSUAL, dynamic=dynamic)
    run_steps(scaler, [INF, 1, 1])
    state, loaded = scaler.state_dict(), ampfx.Scaler()
    loaded.load_state_dict(state)
    twins = [loaded, copy.deepcopy(scaler), pickle.loads(pickle.dumps(scaler))]
    assert [twin.state_dict() for twin in twins] == [state] * 3
    assert {key for key, value in ampfx.Scaler().state_dict().items() if state[key] == value} == {
        "version", "dynamic" if dynamic else "_growth_tracker",
    }  # fmt: skip
    future = [1] * 20 + [INF] * 5
    assert [run_steps(twin, future) for twin in twins] == [run_steps(scaler, future)] * 3


def test_states_move_to_and_from_grad_scaler():
    theirs = torch.amp.GradScaler("cpu", init_scale=32.0, growth_factor=4.0, backoff_factor=0.125, growth_interval=5)
    state, ours = {**theirs.state_dict(), "_growth_tracker": 4}, ampfx.Scaler()
    ours.load_state_dict(state)
    assert run_steps(ours, [1, INF]) == [(False, 128), (True, 16)]
    theirs.load_state_dict(ours.state_dict())
    assert theirs.get_scale() == 16


def test_a_bf16_runs_state_does_not_switch_off_fp16s_scaling():
    _model, scaler = ampfx.transform(mlp(), dtype=F16)
    bf16_scaler = ampfx.transform(mlp(), dtype=BF16)[1]
    bf16_scaler.load_state_dict({})  # What a disabled GradScaler saves.
    scaler.load_state_dict(bf16_scaler.state_dict())
    assert scaler.get_scale() == 65536


GOOD = ampfx.Scaler().state_dict()


@pytest.mark.parametrize(
    "state",
    [
        None,
        [],
        "state.pt",
        {"weight": torch.ones(2)},
        {**GOOD, "version": 2},
        *[{key: value for key, value in GOOD.items() if key != missing} for missing in GOOD],
        *[{**GOOD, key: value} for key in GOOD for value in (None, "x", NAN, -1, torch.ones(2))],
        {**GOOD, "scale": 0.0},
        {**GOOD, "scale": INF},
        {**GOOD, "_growth_tracker": 0.5},
        {**GOOD, "min_scale": 2.0**30},
    ],
    ids=lambda state: "",
)
def test_a_damaged_state_is_refused_and_changes_nothing(state):
    scaler = ampfx.Scaler(**UNUSUAL)
    before = scaler.state_dict()
    with pytest.raises(ampfx.AmpfxError, match="state"):
        scaler.load_state_dict(state)
    assert scaler.state_dict() == before


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *itertools.product(
            ("init_scale", "min_scale", "max_scale"), (0, -1.0, INF, NAN, 1e39, 10**400, "8", None, True)
        ),
        ("growth_factor", 1),
        ("backoff_factor", 1),
        ("backoff_factor", 0),
        ("growth_interval", 0),
        ("growth_interval", 2.5),
        ("max_skipped", 0),
        ("min_scale", 2**25),
        ("dynamic", "no"),
        ("enabled", "yes"),
        ("process_group", "world"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_option_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=f"^{name} must .*, but got"):
        ampfx.Scaler(**{name: value})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s, o: s.step(o, max_grad_norm=0), "max_grad_norm must be a positive"),
        (lambda s, o: s.step(o, max_grad_norm=NAN), "max_grad_norm must be a positive"),
        (lambda s, o: s.step(o, 1.0), "max_grad_norm=1.0"),
        (lambda s, o: s.step(nn.Linear(1, 1)), "must have param_groups"),
        (lambda s, o: s.attach([o]), "must have param_groups"),
        (lambda s, o: s.backward(1.5), "must be a tensor"),
        (lambda s, o: s.backward(torch.ones(2, requires_grad=True)), r"shape is \(2,\)"),
        (lambda s, o: s.scale({"loss": torch.ones(())}), "iterable of tensors"),
        (lambda s, o: s.update(0.0), "new_scale must be a positive"),
    ],
)
def test_a_bad_call_is_refused_and_changes_nothing(call, message):
    model, scaler = mixed(mlp(), ("O2", F16), capture=False)
    scaler.backward(model(torch.ones(8)).sum())
    before = weights(model), grads(model), scaler.state_dict()
    with pytest.raises(ampfx.AmpfxError, match=message):
        call(scaler, torch.optim.SGD(model.parameters(), 1.0))
    assert torch.equal(weights(model), before[0])
    assert torch.equal(grads(model), before[1])
    assert scaler.state_dict() == before[2]


class SharedGradients(nn.Module):
    """Autograd gives these weights views of one gradient."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.d = (nn.Parameter(torch.randn(size)) for size in (8, 8, 3, 5))

    def forward(self, x):
        return (x * (self.a.view(1, 8) + self.b.view(1, 8) + torch.cat([self.c, self.d])[None])).sum()


@pytest.mark.parametrize("is_like_grad_scaler", [False, True])
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.ASGD], ids=["fused", "general"])
@over([("O1", BF16), ("O1", F16)])
def test_gradients_that_share_memory_are_unscaled_and_clipped_once(mode, kind, is_like_grad_scaler):
    (model, scaler), x = mixed(SharedGradients(), mode), torch.randn(4, 8)
    before, want = weights(model), x.sum(0).repeat(3).double()
    scaler.scale(model(x)).backward() if is_like_grad_scaler else scaler.backward(model(x))
    options = {"lambd": 0.0} if kind is torch.optim.ASGD else {}
    result = scaler.step(kind(model.parameters(), lr=1.0, **options), max_grad_norm=0.5)
    assert result.grad_norm == pytest.approx(want.norm().item(), rel=1e-5)
    assert error(before - weights(model), want * 0.5 / want.norm()) < 1e-5


@both_ways
@over([("O1", BF16), ("O2", F16), ("half", BF16)])
def test_a_step_leaves_no_tensor_for_the_garbage_collector(mode, capture):
    """It would hold memory, and the autograd nodes of the default stream, which break a CUDA graph's capture."""
    model, scaler = mixed(nn.Sequential(mlp(), nn.LayerNorm(4)), mode, capture)
    optimizer, x = torch.optim.AdamW(model.parameters()), torch.randn(4, 8)
    step(model, scaler, optimizer, x)
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        step(model, scaler, optimizer, x)
        scaler.scale(model(x).sum()).backward()
        scaler.step(optimizer)
        gc.collect()
        assert not [each for each in gc.garbage if isinstance(each, torch.Tensor)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
