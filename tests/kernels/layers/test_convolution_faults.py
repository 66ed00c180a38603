"""Shapes for which torch's half convolution is wrong on some CPUs. Under ampfx they must agree with fp32 on all."""

import copy

import pytest
import torch
import torch.nn.functional as F
from kit import Net, error, grads
from torch import nn

import ampfx

# Each with its input's shape, and the reason that `explain` is to give.
FAULTY = {
    "few channels": (lambda: nn.Conv1d(8, 24, 16, padding=8), (2, 8, 40), "few channels"),
    "few channels, transposed": (lambda: nn.ConvTranspose1d(4, 8, 16, 8), (2, 4, 18), "few channels"),
    "few channels, same": (lambda: nn.Conv2d(12, 8, (3, 8), padding="same"), (12, 9, 21), "few channels"),
    "one column": (lambda: nn.Conv2d(24, 32, 3, 3), (2, 24, 28, 3), "narrow"),
    "two columns": (lambda: nn.Conv2d(40, 2, 7, 7, (1, 3)), (2, 40, 6, 14), "narrow"),
    "depth": (lambda: nn.Conv3d(9, 28, 3, 3, (1, 1, 0)), (2, 9, 6, 47, 26), "in depth"),
    "shallow": (lambda: nn.Conv3d(9, 96, (3, 3, 1), padding=(1, 0, 0)), (3, 9, 2, 4, 4), "smaller than the filter"),
    "low": (lambda: nn.Conv2d(130, 17, 7, padding=3), (8, 130, 1, 32), "its padding"),
    "between taps": (lambda: nn.Conv2d(3, 8, (2, 4), 1, (1, 2), 2), (1, 3, 1, 66), "than the dilation"),
    "wide padding": (lambda: nn.Conv2d(6, 8, (3, 1), 2, (1, 1)), (2, 6, 22, 1), "wide padding"),
}
FAULTY_IN_CHANNELS_LAST = {
    "dilated": lambda: nn.Conv2d(16, 16, 3, padding=2, dilation=2),
    "dilated depthwise": lambda: nn.Conv2d(16, 16, 3, padding=2, dilation=2, groups=16),
    "wide depthwise": lambda: nn.Conv2d(16, 16, (3, 15), padding=(1, 7), groups=16),
}
both_ways = pytest.mark.parametrize("capture", [True, False])


@pytest.fixture
def amx(monkeypatch):
    monkeypatch.setattr("ampfx._hardware.has_amx", lambda: True)
    monkeypatch.setattr("ampfx._hardware._cpu_has", lambda dtype: dtype is torch.bfloat16)


def wrapped(layer):
    """A lone layer is not captured."""
    return Net(lambda m, x: m.layer(x) * 2, layer=layer)


def plan_if_right(plain, x, level="O2", **options):
    model, x = ampfx.transform(copy.deepcopy(plain), level, **options)[0], x.requires_grad_()
    results = []
    for net in (plain, model):
        out = net(x)
        out.square().mean().backward()
        results.append((out, x.grad, *(weight.grad for weight in net.parameters())))
        x.grad = None
    for want, got in zip(*results, strict=True):
        assert (got - want).norm() <= 0.02 * want.norm()  # Some filters read nothing but padding.
    return " ".join(str(ampfx.explain(model, x)).split())


@both_ways
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", FAULTY)
def test_a_faulty_shape_is_computed_in_fp32(name, capture, amx):
    layer, shape, reason = FAULTY[name]
    assert reason in plan_if_right(wrapped(layer()), torch.randn(shape), capture=capture)


@both_ways
@pytest.mark.parametrize("given", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_its_result_is_half_whatever_its_operands_are(given, capture, amx):
    layer, shape, _ = FAULTY["low"]
    model = ampfx.transform(wrapped(layer()), "O1", dtype="bf16", output_dtype=None, capture=capture)[0]
    assert model(torch.randn(shape, dtype=given)).dtype is torch.bfloat16


def test_the_general_op_keywords_and_o3_are_covered(amx):
    def forward(m, x):
        return torch.convolution(x, m.w, None, [1], [0], [1], False, [0], 1) + F.conv1d(weight=m.w, input=x)

    assert "few channels" in plan_if_right(
        Net(forward, w=nn.Parameter(torch.randn(5, 4, 16))), torch.randn(2, 4, 30), "O3"
    )


@pytest.mark.parametrize("name", FAULTY_IN_CHANNELS_LAST)
def test_channels_last_is_not_given_to_a_layer_that_fails_in_it(name):
    around = [nn.Conv2d(16, 16, 3, padding=1) for _ in range(4)]
    plain, x = nn.Sequential(*around[:2], FAULTY_IN_CHANNELS_LAST[name](), *around[2:]), torch.randn(2, 16, 40, 32)
    plan = plan_if_right(plain, x)
    assert "(channels_last)" in plan
    assert "can be wrong" not in plan


@pytest.mark.parametrize("name", FAULTY_IN_CHANNELS_LAST)
@pytest.mark.parametrize("chosen_by", ["input", "weight", "compiler"])
def test_a_layer_that_fails_in_channels_last_is_widened_if_it_may_get_it(name, chosen_by):
    plain, x = wrapped(FAULTY_IN_CHANNELS_LAST[name]()), torch.randn(2, 16, 40, 32)
    if chosen_by == "input":
        x = x.contiguous(memory_format=torch.channels_last)
    elif chosen_by == "weight":
        plain.to(memory_format=torch.channels_last)
    backend = "aot_eager" if chosen_by == "compiler" else "eager"
    assert "in channels-last layout" in plan_if_right(plain, x, "O1", backend=backend)


def test_a_graph_for_varying_sizes_does_not_take_a_faulty_one():
    plain = wrapped(nn.Conv2d(24, 32, 3, 3))
    model, _ = ampfx.transform(copy.deepcopy(plain), "O1")
    for width in (12, 15, 21, 3):
        x = torch.randn(2, 24, 28, width)
        assert error(model(x), plain(x)) < 0.02
        assert ("narrow" in str(ampfx.explain(model, x))) == (width == 3)


def test_ordinary_layers_stay_in_half(amx):
    layers = (
        nn.Conv2d(3, 4, 7, 2, 3),
        nn.Conv2d(4, 32, 8, 4),
        nn.Conv2d(32, 8, 3, 1, 2, 2),
        nn.ConvTranspose2d(8, 3, 4, 2, 1),
    )
    assert "can be wrong" not in plan_if_right(nn.Sequential(*layers), torch.randn(3, 3, 64, 64))


def penalised(net, x):
    (slope,) = torch.autograd.grad(net(x).square().sum(), x, create_graph=True)
    slope.square().sum().backward()
    return grads(net)


@both_ways
@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_a_gradient_penalty_on_a_small_batch(kind, capture, amx):
    plain = nn.Sequential(kind(3, 16, 3, padding=1), nn.SiLU(inplace=True), kind(16, 5, 3, padding=1, bias=False))
    model, _ = ampfx.transform(copy.deepcopy(plain), "O1", capture=capture)
    x = torch.randn(8, 3, 16, 16, requires_grad=True)
    assert error(penalised(model, x), penalised(plain, x)) < 0.02
    assert not capture or "protect_second_derivatives" in str(ampfx.explain(model, x))


def test_a_second_derivative_by_torch_func(amx):
    plain, x = wrapped(nn.Conv2d(3, 16, 3, padding=1)), torch.randn(8, 3, 16, 16)

    def derive(net):
        def penalty(weights):
            slope = torch.func.grad(lambda x: torch.func.functional_call(net, weights, (x,)).square().sum())(x)
            return slope.square().sum()

        return torch.func.grad(penalty)(dict(net.named_parameters()))["layer.weight"]

    assert error(derive(ampfx.transform(copy.deepcopy(plain), "O1", capture=False)[0]), derive(plain)) < 0.02
