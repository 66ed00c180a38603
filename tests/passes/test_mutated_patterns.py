"""Each pass's pattern, with one of its values mutated. Whether the pass then acts or not, the result is fp32's."""

import math
import os
import random

import pytest
import torch
import torch.nn.functional as F
from kit import BF16, F16, Net, error, grads
from rewrites import CAUSAL, WIDTH, attention_net, image_net, needs_kernels, net, transformed, weighted
from torch import nn

import ampfx

pytestmark = [pytest.mark.each_device, needs_kernels]
# `MUTANTS=100 pytest tests/passes/test_mutated_patterns.py` tries all.
MUTANTS = int(os.environ.get("MUTANTS", "2"))


def write(value, later):
    value.mul_(1.5)
    return value


def write_to_an_alias(value, later):
    value.transpose(0, -1)[0].add_(0.5)
    return value


def write_later(value, later):
    later.append(lambda: value.add_(1).mean())
    return value


def second_reader(value, later):
    later.append(lambda: value.tanh().mean())
    return value


MUTATIONS = [
    write,
    write_to_an_alias,
    write_later,
    second_reader,
    lambda value, later: value.detach(),
    lambda value, later: value.double().float(),
    lambda value, later: value.half().float(),
    lambda value, later: value[:1],
    lambda value, later: value.abs().mean(-1, keepdim=True),
    lambda value, later: value[:1].expand_as(value),
    lambda value, later: value.mT.contiguous().mT,
    lambda value, later: torch.stack([value, value], -1)[..., 0],
]


def gelu(m, t, x):
    return t(0.5 * t(x)) * t(1 + t(torch.erf(t(x / math.sqrt(2)))))


def rms_norm(m, t, x):
    h = t(t(x).float())
    return m.w * t(h * t(torch.rsqrt(t(t(h.pow(2)).mean(-1, keepdim=True)) + 1e-6))).to(x.dtype)


def attention(m, t, q, k, v):
    scores = t(t(t(q) @ t(k).mT) / 4)
    return t(t(scores.masked_fill(~CAUSAL, -1e4).softmax(-1)) @ t(v))


def rotary(m, t, x):
    angles = torch.arange(x.shape[1])[:, None] * torch.linspace(0.01, 1, WIDTH)
    swapped = t(torch.cat((t(-x[..., WIDTH // 2 :]), x[..., : WIDTH // 2]), -1))
    return t(x * t(angles.cos())) + t(swapped * t(angles.sin()))


def cross_entropy(m, t, h):
    logits = t(t(t(h).float()).view(-1, WIDTH))
    return h * F.cross_entropy(logits, torch.arange(len(logits)) % WIDTH)


def gated(m, t, h):
    return t(t(F.silu(t(h[..., :256]))) * t(h[..., 256:]))[..., :WIDTH]


def batch_norm(m, t, h):
    return t(t(m.norm(t(m.middle(h)))) + t(h))


def scores(m, t, q, k, v):
    return t(t(t(q) @ t(k).mT) * 0.125)[..., :16] + v


def biased(m, t, q, k, v):
    bias = t(torch.arange(64.0).expand(32, 1, 64) / 8 + 0)
    return t(bias.baddbmm(t(q.flatten(0, 1)), t(k.flatten(0, 1)).mT, alpha=0.25)).softmax(-1).view(8, 4, 64, 64) @ v


# Each is a builder and a pattern, which passes each value that may be mutated through `t`.
PATTERNS = {
    "fuse_gelu": (net, gelu),
    "fuse_rms_norm": (net, rms_norm),
    "fuse_attention": (attention_net, attention),
    "fuse_rotary": (net, rotary),
    "fuse_cross_entropy": (net, cross_entropy),
    "fast_norms": (lambda forward: net(forward, norm=nn.LayerNorm(WIDTH)), lambda m, t, h: t(m.norm(t(h)))),
    "fast_activations": (lambda forward: net(forward, 512), gated),
    "fast_attention": (attention_net, lambda m, t, *qkv: t(F.scaled_dot_product_attention(*map(t, qkv)))),
    "fuse_batch_norm": (image_net, batch_norm),
    "channels_last": (image_net, lambda m, t, h: t(F.silu(t(m.middle(t(h)))))),
    "remove_casts": (net, lambda m, t, h: t(t(h).exp() / 9) @ m.first.weight + t(h.float()) @ m.first.weight.T),
    "protect_scores": (attention_net, scores),
    "protect_biases": (attention_net, biased),
}


def mutant(name, place, mutation):
    """The model, its input, and a list that a call fills with a mark for each place."""
    build, pattern = PATTERNS[name]
    places = []

    def forward(m, *values):
        later, passed = [], []

        def t(value):
            passed.append(None)
            return mutation(value, later) if len(passed) - 1 == place else value

        result = pattern(m, t, *(value * 1 for value in values))
        if place is None:
            places[:] = passed
        return result + sum(action() for action in later) if later else result

    return *build(forward), places


def results_of(model, x, backward):
    out = model(x)
    backward(weighted(out))
    return out.detach(), grads(model)


@pytest.mark.parametrize("name", PATTERNS)
def test_a_mutated_pattern_keeps_its_meaning(name):
    model, x, places = mutant(name, None, None)
    model(x)
    cases = [(place, mutation) for place in range(len(places)) for mutation in MUTATIONS]
    random.Random(name).shuffle(cases)
    mode, tried = ("O1", F16) if name == "protect_scores" else ("O2", BF16), 0
    for place, mutation in cases:
        plain, x, _ = mutant(name, place, mutation)
        model, scaler = transformed(plain, mode)
        try:
            want = results_of(plain, x, torch.Tensor.backward)
        except (RuntimeError, IndexError):  # The mutation has made a program that fp32 refuses too.
            continue
        for got, wanted in zip(results_of(model, x, scaler.backward), want, strict=True):
            assert error(got, wanted) < 0.03, (place, MUTATIONS.index(mutation))
        if (tried := tried + 1) == MUTANTS:
            break
    assert tried


@pytest.mark.cpu
@pytest.mark.parametrize("name", [name for name in PATTERNS if name.startswith(("fuse", "fast", "channels"))])
def test_each_pattern_sets_off_its_pass(name):
    model, x, _ = mutant(name, -1, None)
    assert name in ampfx.explain(transformed(model)[0], x).rewrites


def matches_fp32(plain, x, *, differentiates=True):
    model, scaler = transformed(plain)
    if not differentiates:
        assert error(model(x), plain(x)) < 0.03
        return
    pairs = zip(results_of(model, x, scaler.backward), results_of(plain, x, torch.Tensor.backward), strict=True)
    assert all(error(got, wanted) < 0.03 for got, wanted in pairs)


def test_a_fill_hides_keys_that_are_nan_from_fused_attention():
    unused = torch.arange(64) >= 50
    padding = torch.zeros(64, 1).masked_fill(unused[:, None], math.nan)  # As in a cache from torch.empty.
    model, x = attention_net(
        lambda m, q, k, v: (q @ (k + padding).mT / 4).masked_fill(unused, -math.inf).softmax(-1) @ v
    )
    assert "fuse_attention" in ampfx.explain(transformed(model)[0], x).rewrites
    matches_fp32(model, x, differentiates=False)


def test_an_einsum_that_broadcasts_is_no_attention():
    matches_fp32(*attention_net(lambda m, q, k, v: torch.einsum("bhid,bhjd->bhij", q[..., :1], k / 4).softmax(-1) @ v))


def test_rotary_on_overlapping_windows():
    angles = torch.arange(100)[:, None] * torch.linspace(0.01, 1, 134)

    def forward(m, x):
        h = m.a(x).unfold(1, 134, 1)
        return angles.cos() * h + angles.sin() * torch.cat((-h[..., 67:], h[..., :67]), -1)

    matches_fp32(Net(forward, a=nn.Linear(8, 233)), torch.randn(3, 8))


def test_running_statistics_that_are_read_inside_the_pattern_are_fresh():
    def forward(m, h):
        normal = m.norm(m.middle(h) + 1)
        centre = 10 * m.norm.running_mean.view(1, -1, 1, 1)
        return F.relu(normal) + centre

    matches_fp32(*image_net(forward))


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return (grad.view(-1) * 2).view(grad.shape)


def test_a_custom_function_gets_its_gradient_in_fp32s_layout():
    def forward(m, h):
        h = Doubled.apply(h)
        return m.middle(m.middle(h) + h)

    matches_fp32(*image_net(forward))
