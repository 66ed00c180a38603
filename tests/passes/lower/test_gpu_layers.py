"""What the Triton layers take in with them, in whole models."""

import pytest
import torch
import torch.nn.functional as F
from kit import BF16, F16, error, grads
from rewrites import WIDTH, image_net, net, rewrites_that_match_fp32, transformed, weighted
from torch import nn
from watching import ops_in

import ampfx

pytestmark = [pytest.mark.each_device, pytest.mark.skipif(not torch.empty(0).is_cuda, reason="they are a GPU's")]


def block(forward):
    layers = {"up": nn.Linear(WIDTH, 256), "down": nn.Linear(256, WIDTH), "mix": nn.Linear(WIDTH, WIDTH)}
    return net(forward, norm=nn.LayerNorm(WIDTH), other=nn.RMSNorm(WIDTH), **layers)


def norm_first(m, h, p=0.0):
    h = h + F.dropout(m.mix(h), p)
    return m.other(h + m.down(F.gelu(m.up(m.norm(h)))))


def norm_last(m, h, p=0.0):
    h = m.norm(F.dropout(m.mix(h).view(-1, WIDTH).view(h.shape), p) + h)
    return m.other(m.down(F.silu(m.up(h))) + h)


def ops_of(model, scaler, x):
    def step():
        model.zero_grad()
        scaler.backward(model(x).mean())

    return [name for name, _ in ops_in(step)]


@pytest.mark.parametrize("mode", [("O1", F16), ("O2", BF16)], ids=str)
@pytest.mark.parametrize("forward", [norm_first, norm_last])
def test_a_blocks_biases_sums_and_their_gradients_are_in_its_kernels(forward, mode):
    plain, x = block(forward)
    rewrites = rewrites_that_match_fp32(plain, x, mode)
    assert (rewrites["fast_norms"], rewrites["fast_activations"]) == (2, 1)
    ops = ops_of(*transformed(plain, mode), x)
    assert (ops.count("addmm"), ops.count("add") + ops.count("add_")) == (2, 1)  # The first layer has two readers.


@pytest.mark.parametrize("forward", [norm_first, norm_last])
def test_a_fused_dropout_draws_the_mask_of_a_lone_one_also_for_a_second_derivative(forward):
    plain, x = block(lambda m, h: forward(m, h, 0.25))
    found = []
    for disabled in ([], ["fast_norms"]):
        model = transformed(plain, disable_passes=disabled)[0]
        torch.manual_seed(1)
        loss = weighted(model(x.requires_grad_()))
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        (loss + slope.square().sum() * 1000).backward()
        found.append(grads(model))
    assert error(*found) < 0.04


def test_a_sum_that_is_returned_gets_all_its_gradient():
    plain, x = block(lambda m, h: h)
    plain.fn = lambda m, x: (total := x + m.mix(x), m.last(m.norm(total)))
    found = []
    for each in (transformed(plain)[0], plain):
        total, out = each(x)
        total.retain_grad()
        weighted(out).backward()
        found.append(total.grad)
    assert error(*found) < 0.02


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, h: m.norm(h + (y := m.mix(h))) * y,
        lambda m, h: (total := h + m.mix(h)).tanh() * m.norm(total),
        lambda m, h: m.norm(total := h + m.mix(h)) * total.clone().mul_(2),
        lambda m, h: m.norm(h[:1] + m.mix(h)),
        lambda m, h: m.norm(torch.add(h, m.mix(h), alpha=2)),
        lambda m, h: m.norm(m.mix(h).add_(h)),
        lambda m, h: m.norm(h + m.mix(h).type_as(m.mix(h * 2))),
        lambda m, h: m.down(F.gelu(y := m.up(h)) + y),
    ],
)
def test_other_readers_and_other_sums(forward):
    assert "fast_activations" not in rewrites_that_match_fp32(*block(forward))


@pytest.mark.parametrize("has_projection", [False, True])
def test_a_residual_block_of_convolutions_adds_nothing_apart(has_projection):
    def forward(m, h):
        h = F.relu(m.norm(h))
        out = m.second(m.middle(h))
        out += m.third(m.side(h)) if has_projection else h
        return out.relu_()

    plain, x = image_net(forward, second=nn.BatchNorm2d(16), third=nn.BatchNorm2d(16))
    plain.side = nn.Conv2d(16, 16, 1, bias=False)
    model, scaler = transformed(plain)
    assert ampfx.explain(model, x).rewrites["fuse_batch_norm"] == 2 + has_projection
    ops = ops_of(model, scaler, x)
    assert (ops.count("add"), ops.count("add_")) == (0, 2 + has_projection)  # Each counts its batch.


def test_a_relu_keeps_no_more_than_torchs_and_has_a_second_derivative():
    plain, x = block(lambda m, h: m.down(m.up(h).relu()).tanh())
    models = [transformed(plain, disable_passes=disabled)[0] for disabled in ([], ["fast_activations"])]
    plans = [ampfx.explain(model, x) for model in models]
    assert "fast_activations" in plans[0].rewrites
    assert plans[0].memory.activations <= plans[1].memory.activations
    for model in models:
        torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)[0].square().sum().backward()
    assert error(*map(grads, models)) < 0.05
