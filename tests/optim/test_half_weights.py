"""Weights that are stored in half. Each way to step them rounds stochastically, and so loses no update on average."""

import copy
import functools
import io

import pytest
import torch
from kit import BF16, F16, F32, Fp32Scaler, Net, both_ways, error, grads, mlp, step, weights
from torch import nn
from torch.profiler import profile

import ampfx
from ampfx._torch.modules import step_hooks
from ampfx.optimizers import AdamW8bit, FusedAdam, FusedLAMB

pytestmark = pytest.mark.each_device
each_dtype = pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
X = torch.randn(16, 8)


class Normalised(torch.optim.Optimizer):
    """Each weight's step depends on the others' gradients, and on a count in its group."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "count": 0})

    @torch.no_grad()
    def step(self, closure=None):
        (group,) = self.param_groups
        group["count"] += 1
        size = torch.cat([param.grad.flatten() for param in group["params"]]).square().mean().sqrt()
        for param in group["params"]:
            param.data = param.data - group["lr"] * (1 + 1 / group["count"]) * param.grad / size


OPTIMIZERS = {
    "AdamW": torch.optim.AdamW,
    "SGD": torch.optim.SGD,
    "momentum": functools.partial(torch.optim.SGD, momentum=0.5),
    "dampening": functools.partial(torch.optim.SGD, momentum=0.5, dampening=0.1),
    "AdamW8bit": AdamW8bit,
    "uncorrected": functools.partial(FusedAdam, bias_correction=False, betas=(0.5, 0.5)),
    "RMSprop": functools.partial(torch.optim.RMSprop, alpha=0.5),
    "LAMB": FusedLAMB,
    "Normalised": Normalised,
}
each_optimizer = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)


def halved(model, dtype=BF16, **options):
    scaler = ampfx.Scaler(init_scale=8.0) if dtype is F16 else None
    return ampfx.transform(
        model, "O2", dtype=dtype, master_weights=False, scaler=scaler, **{"capture": False, **options}
    )


def two_tables():
    """Its gradients are constant, and its weights are where half's spacing is its epsilon."""
    tables = {name: nn.Parameter(torch.full((64, 64), 1.5)) for name in "ab"}
    return Net(lambda m: m.a.sum() + 2 * m.b.sum(), **tables)


def moves(model, scaler, optimizer, take_step):
    for _ in range(16):
        optimizer.zero_grad()
        scaler.backward(model())
        take_step(optimizer)
    return torch.stack([param.double().mean() - 1.5 for param in model.parameters()]).detach()


@each_dtype
@each_optimizer
@pytest.mark.parametrize("how", ["scaler.step", pytest.param("attach", marks=pytest.mark.cpu)])
def test_updates_far_below_the_spacing_of_half_count(how, make, dtype):
    lr, plain = torch.finfo(dtype).eps / 16, two_tables()
    model, scaler = halved(copy.deepcopy(plain), dtype)
    optimizer = make(model.parameters(), lr)
    scaler.attach(optimizer)
    got = moves(model, scaler, optimizer, scaler.step if how == "scaler.step" else lambda each: each.step())
    want = moves(plain, Fp32Scaler(), make(plain.parameters(), lr), Fp32Scaler().step)
    torch.testing.assert_close(got, want, rtol=0.06, atol=0)
    assert model.a.dtype is dtype
    # With the same noise at each step, a few elements would take every step, and the others none.
    assert (model.a.double() - 1.5).abs().max() < 12 * torch.finfo(dtype).eps


@each_dtype
@each_optimizer
def test_a_resumed_run_is_bit_for_bit_the_same_whatever_the_random_state(make, dtype):
    def start():
        model, scaler = halved(nn.Sequential(nn.Linear(8, 512), nn.Tanh(), nn.Linear(512, 4)), dtype)
        scaler.attach(optimizer := make(model.parameters(), 1e-4))
        return model, scaler, optimizer

    run, resumed, file = start(), start(), io.BytesIO()
    step(*run, X), step(*run, X)
    torch.save([part.state_dict() for part in run], file)
    file.seek(0)
    for part, state in zip(resumed, torch.load(file), strict=True):
        part.load_state_dict(state)
    random_state = torch.get_rng_state()
    for each in (run, resumed):
        step(*each, X), step(*each, X)
    assert torch.equal(weights(resumed[0]), weights(run[0]))
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.cpu
def test_the_general_path_holds_the_fp32_copies_of_one_weight_at_a_time():
    model, scaler = halved(nn.Sequential(*[nn.Linear(128, 128, bias=False) for _ in range(64)]))
    optimizer, x = torch.optim.Muon(model.parameters(), ns_steps=1), torch.randn(2, 128)
    step(model, scaler, optimizer, x)
    with profile(profile_memory=True) as run:
        scaler.step(optimizer)
    events = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
    peak = (
        torch.tensor([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).cumsum(0).max()
    )
    assert peak < 12 * 128 * 128 * 4
    assert ampfx.explain(model, x).memory.masters == 128 * 128 * 4


@pytest.mark.parametrize("make", [torch.optim.SGD, torch.optim.RMSprop])
def test_a_hook_that_is_added_after_attach_still_precedes_the_update(make):
    model, scaler = halved(mlp())
    scaler.attach(optimizer := make(model.parameters(), 0.1))
    optimizer.register_step_pre_hook(lambda *_: optimizer.zero_grad(set_to_none=False))
    before = weights(model)
    step(model, Fp32Scaler(), optimizer, X)
    assert torch.equal(weights(model), before)


def test_no_hook_is_put_on_other_optimizers():
    model, scaler = halved(mlp())
    step(model, scaler, torch.optim.RMSprop(model.parameters()), X)
    assert step_hooks(torch.optim.SGD(mlp().parameters())) == ([], [])


def test_plain_steps_of_an_optimizer_that_was_not_attached_warn_once():
    model, _ = halved(mlp())
    optimizer = torch.optim.AdamW(model.parameters())
    with pytest.warns(UserWarning, match=r"small updates round away.*scaler\.attach") as told:
        for _ in range(8):
            step(model, Fp32Scaler(), optimizer, X)
    assert sum("round away" in str(each.message) for each in told) == 1


@both_ways
def test_the_gradients_of_a_weight_with_many_uses_are_summed_in_fp32(capture):
    plain = Net(lambda m, x: m.cell(x).float().sum(), cell=nn.Linear(8, 8))
    model, scaler = halved(copy.deepcopy(plain), capture=capture)
    for net, backward in ((plain, Fp32Scaler().backward), (model, scaler.backward)):
        backward(sum(net(X.abs()) for _ in range(600)))
    assert error(grads(model), grads(plain)) < 0.01


@each_dtype
def test_edits_inside_fp32_weights_count_on_average(dtype):
    model, size = halved(two_tables(), dtype)[0], torch.finfo(dtype).eps / 16
    for _ in range(16):
        with ampfx.fp32_weights(model), torch.no_grad():
            model.a += size
    assert (model.a.double().mean() - 1.5).item() == pytest.approx(16 * size, rel=0.06)
    assert model.a.max() < 1.5 + 12 * torch.finfo(dtype).eps
    assert (model.b == 1.5).all()


@each_dtype
def test_fp32_weights_keeps_objects_and_memory_nests_and_survives_an_exception(dtype):
    model, scaler = halved(mlp(), dtype)
    params, before = list(model.parameters()), weights(model)
    addresses = [param.data_ptr() for param in params]

    def edit():
        with ampfx.fp32_weights(model):
            with ampfx.fp32_weights(model):
                assert {param.dtype for param in params} == {F32}
            model[2].bias.data.fill_(0.5)
            raise KeyError

    with pytest.raises(KeyError):
        edit()
    assert all(now is param and now.dtype is dtype for now, param in zip(model.parameters(), params, strict=True))
    assert [param.data_ptr() for param in params] == addresses
    assert torch.equal(weights(model), torch.cat([before[:-4], torch.full((4,), 0.5)]))
    assert not step(model, scaler, torch.optim.AdamW(params), X).skipped


def test_what_is_resized_or_added_inside_fp32_weights_becomes_half():
    model, scaler = halved(mlp())
    with ampfx.fp32_weights(model):
        for param in model[2].parameters():
            param.data = torch.cat([param.data, param.data[:1]])
        model.append(nn.Linear(5, 2))
    assert {param.dtype for param in model.parameters()} == {BF16}
    assert not step(model, scaler, torch.optim.AdamW(model.parameters()), X).skipped


def test_weights_that_share_memory_stay_tied_in_fp32():
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))
    model[2].weight = nn.Parameter(model[0].weight.t())
    with pytest.warns(UserWarning, match="shares memory"):
        halved(model)
    assert model[2].weight.data_ptr() == model[0].weight.data_ptr()
