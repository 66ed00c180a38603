"""No op's dtype depends on `requires_grad` or on the grad mode, so a reference model agrees with its policy."""

import copy

import pytest
import torch
from kit import BF16, Net, both_ways, dtypes, falls_back, linear, mixed, two_modes_unless_slow
from torch import nn
from torch.utils.checkpoint import checkpoint

import ampfx

pytestmark = [pytest.mark.each_device, falls_back]
X = torch.randn(12, 8)


def attend(h):
    return (h @ h.T / 4).softmax(-1) @ h


def with_a_break(m, x):
    h = m.norm(m.a(x))
    if h.isnan().any():
        raise ValueError
    return m.head(attend(h)) + (x @ x.T)[:, :1]


def net(forward):
    return Net(forward, a=linear(8, 16), norm=nn.LayerNorm(16), head=linear(16, 32, gain=8))


def products(model, *args):
    return [dtype for op, dtype in dtypes(model, *args) if op == "matmul"]


@both_ways
@two_modes_unless_slow
def test_a_frozen_copy_and_every_grad_mode_give_the_same_bits(mode, capture):
    plain = net(with_a_break)
    model, frozen = (mixed(copy.deepcopy(plain).requires_grad_(trains), mode, capture)[0] for trains in (True, False))
    want = model(X)
    assert torch.equal(frozen(X), want)
    assert torch.equal(model(X.clone().requires_grad_()), want)
    with torch.inference_mode():
        assert torch.equal(model(X), want)
    assert [dtype != "fp32" for dtype in products(frozen, X)] == [True, True, False]


def test_one_function_is_planned_apart_for_activations_and_for_data():
    def square(h):
        torch._dynamo.graph_break()
        return h @ h.T

    def forward(m, x):
        return square(m.norm(m.a(x))) + square(x.repeat(1, 2)) + square(m.norm(m.a(x)))

    assert products(ampfx.transform(net(forward), dtype=BF16)[0].requires_grad_(False), X) == ["bf16", "fp32", "bf16"]


@both_ways
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_recomputation_knows_what_fed_its_input(is_reentrant, capture):
    seen = []

    @torch.compiler.disable
    def product(h):
        seen.append((result := h @ h.T).dtype)
        return result.square()

    forward = lambda m, x: checkpoint(product, m.norm(m.a(x)), use_reentrant=is_reentrant)  # noqa: E731
    ampfx.transform(net(forward), dtype=BF16, capture=capture)[0](X).sum().backward()
    assert seen == [BF16, BF16]


@both_ways
@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_plain_tensors_in_the_place_of_parameters_are_weights(capture):
    model = ampfx.transform(nn.Sequential(nn.Linear(8, 8)), dtype=BF16, capture=capture, output_dtype=None)[0]
    plain = {name: param.detach() for name, param in model.named_parameters()}
    assert torch.func.functional_call(model, plain, X).dtype is BF16
    layer = nn.utils.weight_norm(nn.Linear(8, 8, bias=False)).requires_grad_(False)
    assert ampfx.transform(layer, dtype=BF16, capture=capture, output_dtype=None)[0](X).dtype is BF16
