"""A linear layer on an fp32 weight writes that gradient in fp32, and on a GPU adds it in place."""

import copy

import pytest
import torch
import torch.nn.functional as F
from kit import BF16, F16, Net, both_ways, error, grads
from torch import nn
from torch.utils.checkpoint import checkpoint
from watching import assert_matches, events_of, on_gpu

import ampfx
from ampfx.rules import _substitutes

pytestmark = pytest.mark.each_device
PASS = "fuse_weight_casts"


@pytest.fixture(autouse=True)
def _small_weights_count(monkeypatch):
    monkeypatch.setattr(_substitutes, "_FEWEST_WEIGHTS", {"cuda": 1, "cpu": 1})


def net(forward):
    parts = {"a": nn.Linear(16, 48), "b": nn.Linear(48, 16, bias=False), "w": nn.Parameter(torch.randn(48, 16) / 7)}
    return Net(forward, bias=nn.Parameter(torch.randn(16)), **parts), torch.randn(2, 3, 16)


FORWARDS = {
    "linear": lambda m, x: m.b(m.a(x).tanh()),
    "addmm": lambda m, x: torch.addmm(m.bias, m.a(x).view(-1, 48), m.w),
    "written result": lambda m, x: m.b(m.a(x).tanh_()).mul_(2),
    "checkpoint": lambda m, x: checkpoint(lambda h: m.b(h.tanh()), m.a(x), use_reentrant=False),
    "matmul": lambda m, x: m.a(x).tanh() @ m.w,
    "transposed": lambda m, x: F.linear(m.a(x).tanh(), m.w.t(), m.bias),
    "vector": lambda m, x: m.b(m.a(x[0, 0])),
}


@pytest.mark.cuda
@pytest.mark.parametrize(
    "options", [{}, {"level": "O2", "dtype": F16}, {"level": "O2", "backend": "aot_eager"}], ids=str
)
@pytest.mark.parametrize("forward", FORWARDS.values(), ids=FORWARDS)
def test_it_acts_and_matches_fp32(forward, options):
    plain, x = net(forward)
    model = on_gpu(plain, **options)
    assert_matches(model, plain, x)
    assert ampfx.explain(model, x.cuda()).rewrites[PASS] == 2


@pytest.mark.cuda
def test_at_o1_it_keeps_no_cast_and_widens_no_gradient():
    plain, x = net(FORWARDS["linear"])
    kept, widened = [], []
    for disabled in ([], [PASS]):
        model = on_gpu(plain, dtype=BF16, disable_passes=disabled)
        kept.append(ampfx.explain(model, x.cuda()).memory.activations)
        events = events_of(lambda model=model: model(x.cuda()).sum().backward())
        widened.append(sum(event.name() == "ToCopyBackward0" for event in events))
    assert kept[1] - kept[0] == 2 * 48 * 16
    assert widened[1] - widened[0] == 3


def at_o2(plain, **options):
    return ampfx.transform(copy.deepcopy(plain), "O2", **{"dtype": BF16, **options})[0]


@both_ways
@pytest.mark.parametrize("forward", FORWARDS.values(), ids=FORWARDS)
def test_two_backward_passes_match_fp32(forward, capture):
    plain, x = net(forward)
    model = at_o2(plain, capture=capture)
    for each in (model, plain):
        for factor in (1, 3):
            each(x * factor).square().sum().backward()
    assert error(grads(model), grads(plain)) < 0.02


@both_ways
def test_a_frozen_weight_and_a_second_derivative(capture):
    plain, x = net(FORWARDS["linear"])
    plain.b.requires_grad_(False)
    model = at_o2(plain, capture=capture)
    for each in (model, plain):
        inputs = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(each(inputs).square().sum(), inputs, create_graph=True)
        slope.square().sum().backward()
    assert error(grads(model), grads(plain)) < 0.03


@pytest.mark.cuda
@both_ways
def test_the_gradient_is_never_rounded_and_is_added_by_the_matmul(capture):
    plain, x = Net(lambda m, x: m.a(x).sum(), a=nn.Linear(16, 48, bias=False)), torch.randn(300, 16).bfloat16().float()
    model, x = at_o2(plain.cuda(), capture=capture), x.cuda()
    model(x).backward()
    names = {event.name() for event in events_of(lambda: model(x).backward())}
    assert "aten::addmm" in names
    assert "aten::add_" not in names
    assert error(model.a.weight.grad, 3 * x.sum(0).expand(48, 16)) < 1e-6


@pytest.mark.cuda
@pytest.mark.parametrize("reader", ["grad", "inputs", "hook", "post hook"])
def test_code_that_reads_one_backwards_gradient_still_gets_it(reader):
    plain, x = net(FORWARDS["linear"])
    model, x, seen = at_o2(plain.cuda()), x.cuda(), []
    model(x).sum().backward()
    weight, first = model.a.weight, model.a.weight.grad.clone()
    if reader == "grad":
        seen += torch.autograd.grad(model(x).sum(), weight)
    elif reader == "inputs":
        model(x).sum().backward(inputs=[model.a.bias])
        seen.append(first)
    else:
        weight.register_hook(seen.append) if reader == "hook" else weight.register_post_accumulate_grad_hook(
            lambda param: seen.append(param.grad - first)
        )
        model(x).sum().backward()
    torch.testing.assert_close((seen, weight.grad), ([first], first * (1 + ("hook" in reader))))


@pytest.mark.cuda
def test_fp16_accumulation_is_allowed(request):
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False))
    plain, x = net(FORWARDS["linear"])
    assert_matches(on_gpu(plain, "O2", dtype=F16), plain, x)
