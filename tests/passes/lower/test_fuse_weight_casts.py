"""At O1 on a GPU, a linear layer keeps no cast of its weight, and needs no pass to widen its gradient."""

import pytest
import torch
from kit import BF16, F16, Net, error, grads
from test_recompute import saved_bytes
from torch import nn
from torch.utils.checkpoint import checkpoint
from watching import assert_matches, events_of, on_gpu

import ampfx
from ampfx.passes.lower import _fuse_weight_casts

pytestmark = pytest.mark.cuda
PASS = "fuse_weight_casts"


@pytest.fixture(autouse=True)
def _small_weights_count(monkeypatch):
    monkeypatch.setattr(_fuse_weight_casts, "_FEWEST_WEIGHTS", 1)


def net(forward):
    parts = {"a": nn.Linear(16, 48), "b": nn.Linear(48, 16, bias=False), "w": nn.Parameter(torch.randn(48, 16) / 7)}
    return Net(forward, bias=nn.Parameter(torch.randn(16)), **parts), torch.randn(2, 3, 16)


FORWARDS = {
    "linear": lambda m, x: m.b(m.a(x).tanh()),
    "addmm": lambda m, x: torch.addmm(m.bias, m.a(x).view(-1, 48), m.w),
    "written result": lambda m, x: m.b(m.a(x).tanh_()).mul_(2),
    "checkpoint": lambda m, x: checkpoint(lambda h: m.b(h.tanh()), m.a(x), use_reentrant=False),
    "vector": lambda m, x: m.b(m.a(x[0, 0])),
}


@pytest.mark.parametrize("options", [{}, {"dtype": F16}, {"backend": "aot_eager"}], ids=str)
@pytest.mark.parametrize("forward", FORWARDS.values(), ids=FORWARDS)
def test_it_acts_and_matches_fp32(forward, options):
    plain, x = net(forward)
    model = on_gpu(plain, **options)
    assert_matches(model, plain, x)
    assert ampfx.explain(model, x.cuda()).rewrites[PASS] == 2


def test_it_keeps_no_cast_and_widens_no_gradient():
    plain, x = net(FORWARDS["linear"])
    kept, widened = [], []
    for disabled in ([], [PASS]):
        model = on_gpu(plain, dtype=BF16, disable_passes=disabled)
        kept.append(saved_bytes(model, x.cuda()))
        events = events_of(lambda model=model: model(x.cuda()).sum().backward())
        widened.append(sum(event.name() == "ToCopyBackward0" for event in events))
    assert kept[1] - kept[0] == 2 * 48 * 16
    assert widened[1] - widened[0] == 2


def test_a_frozen_weight_and_a_second_derivative():
    plain, x = net(FORWARDS["linear"])
    plain.b.requires_grad_(False)
    model = on_gpu(plain)
    for each, inputs in ((model, x.cuda()), (plain, x.clone())):
        (slope,) = torch.autograd.grad(each(inputs.requires_grad_()).square().sum(), inputs, create_graph=True)
        slope.square().sum().backward()
    assert error(grads(model).cpu(), grads(plain)) < 0.03
