"""Given the same gradients, every optimizer must move the weights as torch does."""

import copy
import functools
import itertools

import pytest
import torch
from kit import BF16, F16, F32, HALF_WEIGHTS, error, every_storage, mixed, mlp, needs_sparse_ops, over, step, weights
from torch import nn, optim

import ampfx
from ampfx.optim._paths import why_general_path

pytestmark = pytest.mark.each_device

STORAGES = over([("O2", BF16), *HALF_WEIGHTS])
HALF = HALF_WEIGHTS[0]


def combinations(kind, **choices):
    return [
        functools.partial(kind, **dict(zip(choices, values, strict=True)))
        for values in itertools.product(*choices.values())
    ]


class Halving(optim.AdamW):
    def step(self, closure=None):
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    param.grad = param.grad / 2
        return super().step(closure)


class Wrapper(optim.Optimizer):
    """Shares its groups with an inner optimizer, and writes to the weights itself after that has stepped."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.inner = optim.Adam(self.param_groups, lr=lr)
        self.param_groups = self.inner.param_groups
        self.count = 0

    @torch.no_grad()
    def step(self, closure=None):
        self.inner.step()
        self.count += 1
        for group in self.param_groups:
            for param in group["params"]:
                slow = self.state[param].setdefault("slow", param.clone())
                param.copy_(slow.lerp_(param, 1 / self.count))


FUSED = [
    lambda params, lr: optim.Adam(params, lr=torch.tensor(lr)),
    *combinations(optim.Adam, weight_decay=(0, 0.1), maximize=(False, True), decoupled_weight_decay=(False, True)),
    *combinations(optim.AdamW, betas=((0.9, 0.999), (0.0, 0.5)), eps=(1e-8, 1e-2)),
    *combinations(optim.SGD, momentum=(0, 0.9), weight_decay=(0, 0.1), maximize=(False, True)),
    *combinations(optim.SGD, momentum=(0.8,), nesterov=(True,), weight_decay=(0, 0.1)),
    *[functools.partial(kind, **{flag: True}) for kind in (optim.AdamW, optim.SGD) for flag in ("fused", "foreach")],
]
GENERAL = [
    functools.partial(optim.AdamW, amsgrad=True),
    functools.partial(optim.SGD, momentum=0.9, dampening=0.5),
    lambda params, lr: optim.Adam(params, lr, (torch.tensor(0.9), torch.tensor(0.99)), foreach=False),
    functools.partial(optim.Adagrad, initial_accumulator_value=0.1),
    *(optim.Adadelta, optim.Adafactor, optim.Adamax, optim.ASGD, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop),
    *(Halving, Wrapper),
]


def label(make):
    return f"{make.func.__name__}{make.keywords}" if isinstance(make, functools.partial) else make.__name__


def train(model, make, take_step, prepare=lambda optimizer: None):
    """Feeds gradients that both half types hold exactly; one weight sometimes has none."""
    first, *others = model.parameters()
    optimizer = make([{"params": [first]}, {"params": others, "lr": 0.003}], lr=0.01)
    prepare(optimizer)
    scheduler, generator = optim.lr_scheduler.StepLR(optimizer, 2, 0.5), torch.Generator("cpu").manual_seed(1)
    for number in range(5):
        optimizer.zero_grad()
        for param in model.parameters():
            values = torch.randint(-64, 64, param.shape, generator=generator, device="cpu") / 64
            param.grad = None if param is others[0] and number % 2 == 0 else values.to(param)
        take_step(optimizer)
        scheduler.step()
    return optimizer


def check_against_torch(make, mode, plain_step=False):
    plain = nn.Sequential(nn.Conv2d(3, 5, 3), nn.Linear(7, 3)).to(memory_format=torch.channels_last)
    model, scaler = mixed(copy.deepcopy(plain), mode)
    starts, ends = [], []

    def in_ampfx(optimizer):
        starts.append(copy.deepcopy(model.state_dict()))
        optimizer.step() if plain_step else scaler.step(optimizer, max_grad_norm=2.0)
        ends.append(copy.deepcopy(model.state_dict()))

    def in_torch(optimizer):
        """Each step starts from the other run's weights, and must end at them or at a half number next to them."""
        plain.load_state_dict(starts.pop(0))
        if not plain_step:
            nn.utils.clip_grad_norm_(plain.parameters(), 2.0)
        if optimizer.defaults.get("fused"):  # torch's fused kernels take the layouts to be equal.
            plain[0].weight.grad = plain[0].weight.grad.contiguous(memory_format=torch.channels_last)
        optimizer.step()
        spacing = torch.finfo(mode[1]).eps if mode in HALF_WEIGHTS else 1e-5
        torch.testing.assert_close(ends.pop(0), plain.state_dict(), rtol=spacing, atol=2e-7, check_dtype=False)

    got, want = train(model, make, in_ampfx, scaler.attach), train(plain, make, in_torch)
    saved, expected = got.state_dict(), want.state_dict()
    if mode in HALF_WEIGHTS:  # The rounding has its own count, if the optimizer has none that it can use.
        saved["param_groups"][0].pop("rounding_steps", None)
        if isinstance(got, optim.SGD):
            states = {
                key: {name: state[name] for name in state.keys() - {"step"}} for key, state in saved["state"].items()
            }
            saved["state"] = {key: state for key, state in states.items() if state}
    # A fused step counts on the device.
    torch.testing.assert_close(saved["state"], expected["state"], rtol=1e-5, atol=2e-7, check_device=False)
    assert saved["param_groups"] == expected["param_groups"]
    assert all(
        a is b for a, b in zip(model.parameters(), (p for g in got.param_groups for p in g["params"]), strict=True)
    )
    return got


@STORAGES
@pytest.mark.parametrize("make", FUSED, ids=label)
def test_the_fused_path_agrees_with_torch(make, mode):
    assert why_general_path(check_against_torch(make, mode)) is None


@STORAGES
@pytest.mark.parametrize("make", GENERAL, ids=label)
def test_the_general_path_agrees_with_torch(make, mode):
    assert why_general_path(check_against_torch(make, mode)) is not None


@pytest.mark.parametrize("make", [optim.AdamW, optim.RMSprop, Halving, Wrapper], ids=label)
def test_a_plain_step_of_half_weights_agrees_with_torch(make):
    assert check_against_torch(make, HALF, plain_step=True).state


@every_storage
@needs_sparse_ops
@pytest.mark.parametrize("make", [optim.SparseAdam, optim.SGD, optim.Adagrad], ids=label)
def test_sparse_gradients(make, mode):
    plain, ids = nn.Embedding(6, 4, sparse=True), torch.tensor([1, 1, 1, 4])
    nn.init.zeros_(plain.weight)
    model, scaler = mixed(copy.deepcopy(plain), mode)
    ours, theirs = make(model.parameters(), lr=1e-3), make(plain.parameters(), lr=1e-3)
    for _ in range(2):
        ours.zero_grad(), theirs.zero_grad()
        for _ in range(2):
            scaler.backward(model(ids).sum())
            plain(ids).sum().backward()
        assert scaler.step(ours).grad_norm == pytest.approx(plain.weight.grad.to_dense().norm().item())
        theirs.step()
    assert error(weights(model), weights(plain)) < (2 * torch.finfo(mode[1]).eps if mode in HALF_WEIGHTS else 1e-6)


@pytest.mark.parametrize("make", [optim.AdamW, optim.RMSprop], ids=label)
@every_storage
def test_hooks_run_in_order_and_see_true_gradients_and_new_weights(make, mode):
    model, scaler = mixed(nn.Linear(1, 1, bias=False), mode)
    optimizer, seen, before = make(model.parameters(), 0.1), [], model.weight.item()
    optimizer.register_step_pre_hook(
        lambda o, *_: seen.append((o is optimizer, model.weight.grad.item(), model.weight.item()))
    )
    optimizer.register_step_post_hook(lambda o, *_: seen.append((o is optimizer, model.weight.item())))
    scaler.scale(model(torch.ones(1)).sum()).backward()
    scaler.step(optimizer)
    assert seen == [(True, 1.0, before), (True, model.weight.item())]
    assert model.weight.item() < before


@pytest.mark.filterwarnings("error:Detected call of")
@pytest.mark.parametrize("make", [optim.AdamW, optim.RMSprop], ids=label)
@pytest.mark.parametrize("factor", [1.0, float("inf")])
def test_a_step_counts_for_schedulers_even_if_skipped(make, factor):
    model, scaler = mixed(mlp(), HALF, capture=False)
    optimizer = make(model.parameters(), 0.5)
    scheduler = optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    step(model, scaler, optimizer, torch.ones(8) * factor)
    scheduler.step()
    assert scheduler.get_last_lr() == [0.25]


@every_storage
@pytest.mark.parametrize("make", [optim.AdamW, functools.partial(optim.SGD, momentum=0.9), optim.RMSprop], ids=label)
def test_a_skipped_step_changes_no_weight_and_no_state(make, mode, device):
    model, scaler = mixed(mlp(), mode)
    optimizer, x = make(model.parameters(), lr=0.01), torch.randn(4, 8)
    for _ in range(2):
        before = weights(model), copy.deepcopy(optimizer.state_dict()["state"])
        result = step(model, scaler, optimizer, x * float("inf"), max_grad_norm=1.0)
        assert result.skipped
        assert not result.grad_norm < float("inf")
        state = optimizer.state_dict()["state"]
        if device == "cuda" and not before[1]:  # A fused first step cannot wait to learn that it needs no state.
            state = {key: entry for key, entry in state.items() if any(map(torch.any, entry.values()))}
        torch.testing.assert_close((weights(model), state), before, rtol=0, atol=0)
        assert not step(model, scaler, optimizer, x).skipped


def test_a_step_that_raises_leaves_the_weights_and_the_optimizer_usable():
    class Fails(optim.SGD):
        fails = True

        def step(self, closure=None):
            super().step()
            if type(self).fails:
                raise KeyboardInterrupt

    model, scaler = mixed(mlp(), HALF)
    optimizer, before = Fails(model.parameters(), 0.1), weights(model)
    with pytest.raises(KeyboardInterrupt):
        step(model, scaler, optimizer, torch.ones(8))
    assert torch.equal(weights(model), before)
    assert optimizer.param_groups[0]["params"][0] is model[0].weight
    assert model[0].weight.dtype is BF16
    Fails.fails = False
    step(model, scaler, optimizer, torch.ones(8))
    assert not torch.equal(weights(model), before)


@pytest.mark.parametrize("make", [optim.AdamW, optim.Adagrad], ids=label)
def test_state_that_was_rounded_to_bf16_on_loading_is_widened_with_a_warning(make):
    model, scaler = mixed(mlp(), HALF, capture=False)
    optimizer, twin = make(model.parameters()), make(model.parameters())
    step(model, scaler, optimizer, torch.ones(8))
    twin.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    with pytest.warns(UserWarning, match="Training goes on"):
        scaler.attach(twin)
    assert {value.dtype for state in twin.state.values() for value in state.values()} == {torch.float32}
    torch.testing.assert_close(twin.state_dict()["state"], optimizer.state_dict()["state"], rtol=2**-8, atol=0)


@pytest.mark.parametrize("make", [optim.AdamW, optim.Adagrad], ids=label)
def test_state_that_was_rounded_to_fp16_on_loading_is_refused_and_attach_prevents_it(make):
    model, scaler = mixed(mlp(), HALF_WEIGHTS[1], capture=False)
    optimizer = make(model.parameters())
    step(model, scaler, optimizer, torch.ones(8))
    saved, before, loaded = copy.deepcopy(optimizer.state_dict()), weights(model), make(model.parameters())
    loaded.load_state_dict(saved)
    with pytest.raises(ampfx.AmpfxError, match=r"scaler\.attach\(optimizer\) before"):
        scaler.step(loaded)
    assert torch.equal(weights(model), before)
    with pytest.raises(ampfx.AmpfxError, match="load again"):
        scaler.attach(loaded)
    loaded.load_state_dict(saved)  # The advice works on the same optimizer.
    scaler.attach(loaded)
    torch.testing.assert_close(loaded.state_dict()["state"], saved["state"], rtol=0, atol=0)


def test_state_in_another_layout_is_followed_and_a_wrong_shape_is_refused():
    model, scaler = mixed(nn.Conv2d(3, 4, 3), ("O2", BF16), capture=False)
    optimizer, x = optim.Adam(model.parameters()), torch.randn(1, 3, 5, 5)
    step(model, scaler, optimizer, x)
    twin, twin_scaler, twin_optimizer = copy.deepcopy((model, scaler, optimizer))
    twin.to(memory_format=torch.channels_last)
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        theirs.grad = ours.grad.clone()
    scaler.step(optimizer), twin_scaler.step(twin_optimizer)
    assert torch.equal(weights(model), weights(twin))
    optimizer.state[model.weight]["exp_avg"] = torch.zeros(2)
    with pytest.raises(ampfx.AmpfxError, match="have its weight's shape"):
        scaler.step(optimizer)


@pytest.mark.parametrize("make", [optim.Adam, optim.RMSprop], ids=label)
def test_the_state_of_half_weights_is_fp32(make):
    model, scaler = ampfx.transform(nn.Linear(1, 1, bias=False), "O3", dtype=F16)
    optimizer = make(model.parameters(), 1e-5)
    step(model, scaler, optimizer, torch.ones(1))
    assert {value.dtype for value in optimizer.state[model.weight].values()} == {F32}


def test_backward_notices_that_a_fused_step_changed_its_weights():
    model, scaler = mixed(mlp(), HALF)
    loss = model(torch.ones(8)).sum()
    scaler.backward(loss, retain_graph=True)
    scaler.step(optim.SGD(model.parameters(), 0.1))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        scaler.backward(loss)
