"""What an FP8 layer computes, alone and with the other features."""

import copy
import dataclasses
import pickle

import pytest
import torch
from fp8_kit import WIDTH, choices, each_recipe, in_fp8, quiet, results, small_layers_qualify  # noqa: F401
from kit import BF16, F16, INDUCTOR, Net, error, falls_back, flat, grads, step, weights
from torch import nn
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint

import ampfx
from ampfx._hardware import has_fp8
from ampfx.kernels.layers.linear import Layer, Precision, _fp8, linear

pytestmark = [pytest.mark.each_device, quiet]
X = torch.randn(3, 7, WIDTH)


def block(m, x):
    return x + m.down(m.gate(x).relu() * m.up(x))


def gated(forward=lambda m, x: m.head(block(m, m.first(x)))):
    torch.manual_seed(0)
    sizes = {"first": (WIDTH, WIDTH), "gate": (WIDTH, 48), "up": (WIDTH, 48), "down": (48, WIDTH), "head": (WIDTH, 8)}
    return Net(forward, **{name: nn.Linear(*each) for name, each in sizes.items()})


def fp8_linear(x, weight, bias, is_rowwise, is_emulated):
    return linear(x, Layer(weight, bias), Precision(is_emulated, fp8="rowwise" if is_rowwise else "tensorwise"))


def is_emulated():
    return not has_fp8(X.device)


@pytest.mark.cpu
@pytest.mark.parametrize("dtype", [_fp8.E4M3, _fp8.E5M2])
def test_the_emulation_rounds_as_torchs_cast(dtype):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(BF16).float()
    values = torch.cat([every, every.nextafter(torch.tensor(0.0)), every.nextafter(2 * every)])
    values = values[values.abs() <= torch.finfo(dtype).max]
    assert torch.equal(_fp8._rounded(values, dtype), values.to(dtype).float())


@pytest.mark.cpu
@each_recipe
@pytest.mark.parametrize("weight_dtype", [torch.float32, BF16])
def test_it_agrees_with_torchaos_emulation(recipe, weight_dtype):
    float8 = pytest.importorskip("torchao.float8")
    config = float8.Float8LinearConfig.from_recipe_name(recipe)
    theirs = nn.Sequential(nn.Linear(64, 96, bias=False).to(weight_dtype))
    weight = theirs[0].weight.detach().clone().requires_grad_()
    float8.convert_to_float8_training(theirs, config=dataclasses.replace(config, emulate=True))
    x = (torch.randn(2, 24, 64) * torch.rand(2, 24, 1) ** 4).to(BF16).requires_grad_()
    grad = (torch.randn(2, 24, 96) * torch.rand(96) ** 4 / 1000).to(BF16)
    wide = x.detach().float().requires_grad_()
    want, got = theirs(wide), fp8_linear(x, weight, None, recipe == "rowwise", True)
    wanted = torch.autograd.grad(want, (wide, theirs[0].weight), grad.float())
    for one, other in zip((got, *torch.autograd.grad(got, (x, weight), grad)), (want, *wanted), strict=True):
        torch.testing.assert_close(one.float(), other.float(), rtol=2**-7, atol=1e-6 * other.abs().max().item())


@each_recipe
@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("tokens", [0, 1, 16, 21])
def test_any_number_of_tokens_and_the_emulation_predicts_the_device(tokens, dtype, recipe):
    def run(layer, *recipe):
        out = layer(*operands, *recipe)
        return [flat([each]) for each in (out, *torch.autograd.grad(out, operands, grad))]

    operands = [torch.randn(shape).to(dtype).requires_grad_() for shape in ((tokens, WIDTH), (48, WIDTH), (48,))]
    grad, rowwise = torch.randn(tokens, 48).to(dtype), recipe == "rowwise"
    found = run(fp8_linear, rowwise, is_emulated()), run(fp8_linear, rowwise, True), run(nn.functional.linear)
    for got, emulated, exact in zip(*found, strict=True):
        assert (got - emulated).norm() <= 2**-7 * exact.norm()
        assert (got - exact).norm() <= 0.08 * exact.norm()


@each_recipe
def test_a_shared_input_is_cast_once_and_kept_in_fp8(recipe):
    model = in_fp8(gated(), "O2", recipe)
    model(X)
    with profile() as run:
        out = model(X)
    scales = sum(each.name == "aten::amax" != getattr(each.cpu_parent, "name", "") for each in run.events())
    # Four weights and three inputs. Backward reads all by columns too, but for the first layer's weight.
    assert scales == 7 + 6 * (recipe == "rowwise")
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        out = model(X)
    kept = {each.data_ptr() for each in saved if each.dtype is _fp8.E4M3}
    assert len(kept) == (0 if is_emulated() else 6)
    out.sum().backward()


def test_a_write_between_two_layers_is_seen():
    def forward(m, x):
        x = m.first(x) + 1
        before = m.gate(x)
        return m.head(m.down(before + m.up(x.mul_(-3))))

    with torch.no_grad():
        assert error(in_fp8(gated(forward))(X), gated(forward)(X)) < 0.1


@each_recipe
@pytest.mark.parametrize("mode", [("O1", F16), ("O2", BF16)], ids=str)
@pytest.mark.parametrize("bad", [float("inf"), float("nan")])
@pytest.mark.parametrize("place", ["input", "gradient"])
def test_a_number_that_is_not_finite_skips_the_step(place, bad, mode, recipe):
    parts = {"a": nn.Linear(WIDTH, WIDTH, bias=False), "norm": nn.LayerNorm(WIDTH, elementwise_affine=False)}
    scaler = ampfx.Scaler(init_scale=4)
    model = in_fp8(Net(lambda m, x: m.norm(m.a(x)), **parts), mode[0], recipe, mode[1], scaler=scaler)
    before, x, grad = weights(model), X.clone(), torch.randn_like(X)
    {"input": x, "gradient": grad}[place][1, 2, 3] = bad
    scaler.backward((model(x) * grad).sum())
    assert scaler.step(torch.optim.SGD(model.parameters(), 1.0)).skipped
    assert torch.equal(weights(model), before)


@each_recipe
def test_the_clamp_hides_no_inf_and_zeros_stay_finite(recipe):
    x, weight = torch.zeros(4, WIDTH, dtype=BF16), torch.ones(WIDTH, WIDTH, requires_grad=True)
    out = fp8_linear(x, weight, None, recipe == "rowwise", is_emulated())
    assert not out.any()
    assert not torch.autograd.grad(out, weight, torch.zeros_like(out), retain_graph=True)[0].any()
    x[1, 2] = torch.inf
    assert not torch.autograd.grad(out, weight, x)[0].isfinite().all()
    assert not fp8_linear(x, weight, None, recipe == "rowwise", is_emulated())[1].isfinite().any()


@falls_back
@pytest.mark.parametrize("way", ["checkpoint", "reentrant", "around the model", "activation_memory"])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_recomputation_changes_no_bit(way, level):
    def forward(m, x):
        return m.head(checkpoint(lambda x: block(m, x), m.first(x), use_reentrant=way == "reentrant"))

    if way == "activation_memory":
        model = in_fp8(gated(), level, activation_memory=0.5)
    elif way == "around the model":
        model = Net(lambda m, x: checkpoint(m.inner, x, use_reentrant=False), inner=in_fp8(gated(), level))
    else:
        model = in_fp8(gated(forward), level)
    x = torch.randn(64, WIDTH)
    assert all(map(torch.equal, results(model, x), results(in_fp8(gated(), level), x)))


@each_recipe
@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
def test_under_a_compiler_with_varying_tokens(backend, recipe):
    eager, compiled = in_fp8(gated(), "O2", recipe), torch.compile(in_fp8(gated(), "O2", recipe), backend=backend)
    for tokens in (7, 9, 16):
        x = torch.randn(tokens, WIDTH)
        for got, want, exact in zip(results(compiled, x), results(eager, x), results(gated(), x), strict=True):
            # Inductor leaves out roundings to half, and so some numbers fall to the other side in FP8.
            assert error(got, want) < (0.1 if backend == "inductor" else 0.01)
            assert error(got, exact) > 0.01


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_frozen_weights_under_lora(level):
    def build():
        model = gated(lambda m, x: m.head(block(m, m.first(x) + m.b(m.a(x))))).requires_grad_(False)
        model.a, model.b = nn.Linear(WIDTH, 4), nn.Linear(4, WIDTH)
        return model

    model = build()
    model.gate.to(BF16)
    assert [name for name, choice in choices(in_fp8(model, level), X).items() if choice == "fp8"] == [
        *("first", "gate", "up", "down")
    ]
    assert error(results(model, X)[1], results(build(), X)[1]) < 0.15
    assert (model.gate.weight.grad, model.gate.weight.dtype) == (None, BF16)
    with torch.no_grad():
        evaluated = model(X)
    assert torch.equal(evaluated, model(X))


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_run_moves_to_and_from_fp8(level):
    model, scaler = ampfx.transform(gated(), level, dtype=BF16)
    optimizer, losses = torch.optim.AdamW(model.parameters(), 0.01), []
    for recipe in (False, True, "rowwise", False):
        before = weights(model)
        ampfx.transform(model, level, dtype=BF16, fp8=recipe, scaler=scaler)
        assert torch.equal(weights(model), before)
        assert list(model.state_dict()) == list(gated().state_dict())
        assert ("fp8" in choices(model, X).values()) == bool(recipe)
        for _ in range(3):
            step(model, scaler, optimizer, X)
        losses.append(model(X).square().mean().item())
    assert losses == sorted(losses, reverse=True)


def test_copies_keep_the_option():
    model = in_fp8(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2)), "O2", "rowwise")
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert choices(other, X)["0"] == "fp8"
        assert torch.equal(other(X), model(X))


def test_a_second_derivative_is_refused():
    model, x = in_fp8(gated()), X.clone().requires_grad_()
    with pytest.raises(ampfx.AmpfxError, match="no second derivative"):
        torch.autograd.grad(model(x).sum(), x, create_graph=True)
    assert not grads(model).any()


@pytest.mark.parametrize("is_rowwise", [False, True])
def test_a_strided_bias(is_rowwise, device):
    x, weight = (torch.randn(size, WIDTH, dtype=BF16) / 32 for size in (16, WIDTH))
    bias = torch.randn(2 * WIDTH, dtype=BF16)[::2]
    got = fp8_linear(x, weight, bias, is_rowwise, not has_fp8(torch.device(device)))
    assert error(got, torch.nn.functional.linear(x, weight, bias)) < 0.02
