"""Training loops, checkpoints and copies, as people write them."""

import copy
import io

import pytest
import torch
from kit import (
    BF16,
    F16,
    Net,
    error,
    every_mode,
    every_storage,
    falls_back,
    fp16_modes,
    grads,
    half_share,
    mixed,
    mlp,
    same_as_fp32,
    step,
    weights,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import ampfx

pytestmark = pytest.mark.each_device


@every_mode
@pytest.mark.parametrize(
    "make",
    [
        lambda p: torch.optim.SGD(p, 1e-5, momentum=0.9),
        lambda p: torch.optim.AdamW(p, 1e-6),
        lambda p: torch.optim.RMSprop(p, 1e-6),
    ],
    ids=["SGD", "AdamW", "RMSprop"],
)
def test_updates_below_half_resolution_add_up(make, mode):
    def run(prepare):
        model, x = mlp(), torch.randn(32, 8) + 1
        before, optimizer = weights(model), make(model.parameters())
        model, scaler = prepare(model)
        for _ in range(30):
            step(model, scaler, optimizer, x, max_grad_norm=0.1)
        return [weights(model) - before]

    same_as_fp32(run, mode, tolerance=0.15)


def test_plain_backward_and_step_keep_master_weights_at_o2():
    def run(prepare):
        model, x = mlp(), torch.randn(32, 8) + 1
        before = weights(model)
        model, _ = prepare(model)
        optimizer = torch.optim.SGD(model.parameters(), 1e-4)
        for _ in range(30):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        return [weights(model) - before]

    same_as_fp32(run, ("O2", BF16))


@every_storage
def test_accumulation_over_many_batches(mode):
    def run(prepare):
        model, scaler = prepare(mlp())
        for x in torch.rand(256, 4, 8):
            scaler.backward(model(x).square().mean())
        return [grads(model)]

    same_as_fp32(run, mode, tolerance=0.02, growth_interval=50)


@every_storage
def test_torch_clipping_sees_true_gradients(mode):
    def run(prepare):
        model, scaler = prepare(mlp())
        scaler.backward(model(torch.randn(8, 8)).square().mean())
        return [nn.utils.clip_grad_norm_(model.parameters(), 1.0)]

    same_as_fp32(run, mode, init_scale=1024.0)


@every_storage
def test_gradients_outside_the_model_are_true_too(mode):
    def run(prepare):
        model, scaler = prepare(mlp())
        x, temperature = torch.randn(8, 8, requires_grad=True), nn.Parameter(torch.tensor(2.0))
        scaler.backward((model(x) / temperature).square().mean())
        return x.grad, temperature.grad

    same_as_fp32(run, mode, init_scale=1024.0)


@every_storage
def test_step_and_scheduler_before_any_backward(mode):
    model, scaler = mixed(mlp(), mode)
    before, optimizer = weights(model), torch.optim.SGD(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    scaler.step(optimizer)
    optimizer.step()
    scheduler.step()
    assert torch.equal(weights(model), before)
    assert scheduler.get_last_lr() == [0.05]


@fp16_modes
def test_skipped_step_is_reported_and_leaves_no_trace(mode):
    model, scaler = mixed(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 2)), mode)
    optimizer, x = torch.optim.AdamW(model.parameters()), torch.randn(16, 8)
    assert not step(model, scaler, optimizer, x).skipped
    before = weights(model)
    assert step(model, scaler, optimizer, x * float("inf")).skipped
    assert torch.equal(weights(model), before), "weights or batchnorm statistics changed"
    assert not step(model, scaler, optimizer, x).skipped


@fp16_modes
def test_endless_nan_stops_with_weights_intact(mode):
    model, scaler = mixed(mlp(), mode, init_scale=2.0**16)
    before, optimizer = weights(model), torch.optim.SGD(model.parameters(), 0.1)
    with pytest.raises(ampfx.NonFiniteError):
        [step(model, scaler, optimizer, torch.full((2, 8), float("nan"))) for _ in range(400)]
    assert torch.equal(weights(model), before)


@every_storage
def test_resume_is_bit_exact(mode):
    def fresh():
        model, scaler = mixed(mlp(), mode, growth_interval=2)
        optimizer = torch.optim.AdamW(model.parameters())
        scaler.attach(optimizer)
        return model, scaler, optimizer

    first, second, x, file = fresh(), fresh(), torch.randn(8, 8), io.BytesIO()
    for _ in range(3):
        step(*first, x)
    torch.save([part.state_dict() for part in first], file)
    file.seek(0)
    for part, state in zip(second, torch.load(file, weights_only=True), strict=True):
        part.load_state_dict(state)
    for _ in range(3):
        step(*first, x), step(*second, x)
    assert torch.equal(weights(first[0]), weights(second[0]))


@every_mode
def test_transform_loses_no_bit_of_the_weights(mode):
    model = mlp()
    before = weights(model)
    assert torch.equal(weights(mixed(model, mode)[0]), before)


@every_storage
def test_weights_edited_by_hand_are_used(mode):
    def run(prepare):
        model, scaler = prepare(mlp())
        optimizer, x = torch.optim.SGD(model.parameters(), 0.01), torch.randn(8, 8)
        step(model, scaler, optimizer, x)
        for p in model.parameters():
            p.data.clamp_(-0.1, 0.1)
        out = model(x).detach()
        step(model, scaler, optimizer, x)
        return out, weights(model)

    same_as_fp32(run, mode)


@every_storage
def test_copies_are_independent_and_still_transformed(mode):
    model, x, file = mixed(mlp(), mode)[0], torch.randn(3, 8), io.BytesIO()
    want = model(x).detach()
    torch.save(model, file)
    file.seek(0)
    copies = copy.deepcopy(model), torch.load(file, weights_only=False)
    for p in model.parameters():
        p.data.zero_()
    assert all(torch.equal(twin(x), want) for twin in copies)


@every_storage
def test_eval_and_hooks_added_after_the_first_call(mode):
    model = mixed(Net(lambda m, x: nn.functional.dropout(m.a(x), 0.5, m.training), a=nn.Linear(8, 64)), mode)[0]
    x = torch.randn(4, 8)
    model(x)
    plain = model.eval()(x)
    assert torch.equal(model(x), plain)
    assert plain.dtype == torch.float32
    model.a.register_forward_hook(lambda module, args, out: out * 2)
    assert error(model(x), 2 * plain) < 0.01


def test_twenty_models_in_one_process_all_run_in_bf16():
    for width in range(8, 28):
        model, x = mixed(nn.Sequential(nn.Linear(width, 8), nn.ReLU()), ("O1", BF16))[0], torch.randn(2, width)
        assert half_share(lambda model=model, x=x: model(x)) == 1


@pytest.mark.filterwarnings("ignore:ampfx. under an outer")
def test_outer_torch_compile_keeps_the_casts():
    model, x = torch.compile(mixed(mlp(), ("O1", BF16))[0], backend="aot_eager"), torch.randn(2, 8)
    assert half_share(lambda: model(x)) == 1


@every_storage
@pytest.mark.parametrize("style", ["backward", "grad_scaler", "create_graph"])
@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_gradient_penalty(mode, style):
    def run(prepare):
        model, scaler = prepare(nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 4)))
        x = torch.randn(8, 8, requires_grad=True)
        out = model(x).sum()
        if style == "create_graph":
            scaler.backward(out, create_graph=True)
            slope = x.grad
        elif style == "grad_scaler":
            slope = torch.autograd.grad(scaler.scale(out), x, create_graph=True)[0] / scaler.get_scale()
        else:
            (slope,) = torch.autograd.grad(out, x, create_graph=True)
        scaler.backward((slope.norm(dim=1) - 1).square().mean())
        return [grads(model)]

    same_as_fp32(run, mode)


@every_storage
@pytest.mark.parametrize(
    "make", [lambda p: torch.optim.LBFGS(p, 0.5, max_iter=8), lambda p: torch.optim.SGD(p, 0.1)], ids=["LBFGS", "SGD"]
)
def test_closures(make, mode):
    def run(prepare):
        model, scaler = prepare(nn.Linear(8, 4))
        optimizer, x, y = make(model.parameters()), torch.randn(64, 8), torch.randn(64, 4)

        def closure():
            optimizer.zero_grad()
            loss = (model(x) - y).square().mean()
            scaler.backward(loss)
            return loss

        for _ in range(2):
            scaler.step(optimizer, closure)
        return [weights(model)]

    same_as_fp32(run, mode)


@every_storage
def test_an_overflow_inside_lbfgs_undoes_the_whole_step(mode):
    model, scaler = mixed(nn.Linear(8, 4), mode)
    optimizer, x, factors = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=3), torch.randn(16, 8), []

    def closure():
        optimizer.zero_grad()
        loss = model(x).square().mean() * (factors.pop() if factors else 1)
        scaler.backward(loss)
        return loss

    assert not scaler.step(optimizer, closure).skipped
    before, scale = (weights(model), copy.deepcopy(optimizer.state_dict()["state"])), scaler.get_scale()
    factors += [float("inf"), 1, 1]
    assert scaler.step(optimizer, closure).skipped
    torch.testing.assert_close((weights(model), optimizer.state_dict()["state"]), before, rtol=0, atol=0)
    assert scaler.get_scale() == (1 if mode[1] is BF16 else scale / 2)


@every_mode
@pytest.mark.parametrize("shared", [True, False], ids=["one scaler", "a scaler each"])
def test_a_gan_with_two_models_two_optimizers_and_three_losses(mode, shared):
    def run(prepare):
        (maker, first), (judge, second) = (
            prepare(mlp()),
            prepare(nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 1))),
        )
        second = first if shared else second
        both = nn.ModuleList([maker, judge])
        before, optimizers = weights(both), [torch.optim.SGD(model.parameters(), 0.05) for model in both]
        for _ in range(5):
            made = maker(torch.randn(16, 8))
            judge.zero_grad()
            second.backward(nn.functional.softplus(-judge(torch.randn(16, 4) + 1)).mean())
            second.backward(nn.functional.softplus(judge(made.detach())).mean())
            second.step(optimizers[1])
            maker.zero_grad()
            first.backward(nn.functional.softplus(-judge(made)).mean())
            first.step(optimizers[0])
        return [weights(both) - before]

    same_as_fp32(run, mode, growth_interval=2)


@every_mode
def test_unfreezing_and_add_param_group(mode):
    def run(prepare):
        model, x = mlp(), torch.randn(32, 8)
        before = weights(model)
        model[0].requires_grad_(False)
        model, scaler = prepare(model)
        optimizer = torch.optim.SGD(model[2].parameters(), 1e-3, momentum=0.5)
        for number in range(10):
            if number == 4:
                optimizer.add_param_group({"params": model[0].requires_grad_().parameters(), "lr": 2e-3})
            step(model, scaler, optimizer, x)
        return [weights(model) - before]

    same_as_fp32(run, mode)


@every_mode
@pytest.mark.parametrize("dtype", ["fp32", "the old head's"])
@pytest.mark.filterwarnings("ignore:ampfx. the new weight")
def test_a_head_that_is_replaced_after_the_transform_keeps_small_updates(mode, dtype):
    def run(prepare):
        model, scaler = prepare(mlp())
        model(torch.ones(8))
        head = nn.Linear(16, 2, bias=False)
        nn.init.constant_(head.weight, 0.5)
        model[2] = head if dtype == "fp32" else head.to(model[2].weight.dtype)
        optimizer, x = torch.optim.SGD(head.parameters(), 1e-5), torch.randn(32, 8)
        for _ in range(5):
            step(model, scaler, optimizer, x)
        return [weights(head) - 0.5]

    same_as_fp32(run, mode)


@every_mode
def test_a_wrapper_that_is_no_optimizer(mode):
    class Warmup:
        def __init__(self, inner):
            self.inner, self.param_groups, self.zero_grad = inner, inner.param_groups, inner.zero_grad

        def step(self, closure=None):
            self.param_groups[0]["lr"] *= 1.5
            self.inner.step()

    def run(prepare):
        model, scaler = prepare(mlp())
        before, optimizer, x = (
            weights(model),
            Warmup(torch.optim.SGD(model.parameters(), 1e-4, 0.9)),
            torch.randn(32, 8),
        )
        for _ in range(5):
            step(model, scaler, optimizer, x, max_grad_norm=0.1)
        return [weights(model) - before]

    same_as_fp32(run, mode)


@every_mode
def test_an_ema_in_a_plain_model_that_reads_the_state_dict(mode):
    def run(prepare):
        model, x = mlp(), torch.randn(32, 8)
        before, average = weights(model), copy.deepcopy(model)
        model, scaler = prepare(model)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for _ in range(20):
            step(model, scaler, optimizer, x)
            for mean, value in zip(average.state_dict().values(), model.state_dict().values(), strict=True):
                mean.lerp_(value, 0.01)
        return [weights(average) - before]

    same_as_fp32(run, mode)


def test_clamping_after_each_step_and_loading_weights_do_not_warn():
    model, scaler = mixed(mlp(), ("O2", BF16))
    optimizer, saved = torch.optim.SGD(model.parameters(), 0.1), model.state_dict()
    for _ in range(8):
        step(model, scaler, optimizer, torch.ones(8))
        with torch.no_grad():
            model[0].weight.clamp_(-0.1, 0.1)
    for _ in range(8):
        model.load_state_dict(saved)
        model(torch.ones(8))
    assert torch.equal(model.state_dict()["0.weight"], saved["0.weight"])


def test_plain_accumulation_in_bf16_is_summed_in_fp32():
    def run(prepare):
        model, _ = prepare(mlp())
        for x in torch.rand(400, 4, 8):
            model(x).square().mean().backward()
        return [grads(model)]

    same_as_fp32(run, ("O2", BF16), tolerance=0.01)


@every_storage
@falls_back
@pytest.mark.parametrize("how", ["plain", "checkpoint", "reentrant"])
def test_non_finite_values_never_stay_in_batchnorm_statistics(mode, how):
    def forward(m, x):
        return m.body(x) if how == "plain" else checkpoint(m.body, x, use_reentrant=how == "reentrant")

    model, scaler = mixed(Net(forward, body=nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))), mode)
    optimizer, x = torch.optim.SGD(model.parameters(), 0.1), torch.randn(16, 8, requires_grad=True)
    step(model, scaler, optimizer, x)
    before = weights(model)
    for _ in range(6):
        scaler.backward(model(x * float("inf")).sum())
    assert scaler.step(optimizer).skipped
    assert torch.equal(weights(model), before)
    model(x * float("nan"))
    assert torch.equal(weights(model), before)


def test_compiled_autograd_gives_true_gradients_or_an_error():
    plain, x = mlp(), torch.randn(4, 8)
    model, scaler = mixed(copy.deepcopy(plain), ("O1", F16), capture=False)
    plain(x).square().mean().backward()
    first, second = (model(x).square().mean() for _ in range(2))
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        scaler.backward(first)
        assert error(grads(model), grads(plain)) < 0.01
        # It drops the callbacks that end a backward, so the gradients would stay scaled without a mark.
        with pytest.raises(AssertionError, match="queue_callback"):
            scaler.scale(second).backward()
