"""Where a value comes from: one rule, so a graph and the scope make the same plan."""

import pytest
import torch
import torch.nn.functional as F
from kit import BF16, F16, Net, both_ways, model_matches
from torch import nn

import ampfx

X = torch.randn(4, 8)
# What is done to one widened factor of a product, and whether that still counts as widened.
STEPS = {
    "nothing": (lambda m, h: h, True),
    "a view": (lambda m, h: h.mT.mT[:], True),
    "a copy": (lambda m, h: h.t().contiguous().t().clone(), True),
    "a reshape that copies": (lambda m, h: h.t().reshape(4, 8), True),
    "rows by index": (lambda m, h: h[torch.tensor([3, 2, 1, 0])], True),
    "a piece": (lambda m, h: h.chunk(1)[0], True),
    "rescaled": (lambda m, h: -F.normalize(h * 2) / 3, True),
    "moved": (lambda m, h: h.to(h.device), True),
    "written to": (lambda m, h: h.clone().mul_(m.a.bias), True),
    "times a weight": (lambda m, h: h * m.a.bias, False),
    "a sum": (lambda m, h: h + 1, False),
    "an activation": (lambda m, h: h.relu(), False),
    "zeros like it": (lambda m, h: torch.ones_like(h), False),
}


def products(forward, capture, **options):
    model = ampfx.transform(Net(forward, a=nn.Linear(8, 8), b=nn.Linear(8, 8)), dtype=BF16, capture=capture, **options)[
        0
    ]
    return [(row.dtype, row.reason) for row in ampfx.explain(model, X).rows if row.op in ("matmul", "arange", "to")]


@pytest.mark.parametrize("name", STEPS)
def test_both_plans_follow_a_widened_value_alike(name):
    step, stays = STEPS[name]
    in_graph, in_scope = (
        products(lambda m, x: step(m, m.a(x).float()) @ m.b(x).float().mT, way) for way in (True, False)
    )
    assert in_graph == in_scope
    assert (in_graph[-1] == ("fp32", "its author cast every operand to fp32")) is stays


HALF_TYPE = torch.bfloat16
SPELLINGS = ["torch.bfloat16", "HALF_TYPE", "h.dtype"]


def written(body):
    """Without a source file, as in a REPL."""
    names = {"torch": torch, "HALF_TYPE": HALF_TYPE}
    exec(f"def forward(m, x):\n    h = m.a(x)\n    return {body}", names)
    return names["forward"]


@both_ways
@pytest.mark.parametrize("dtype", SPELLINGS)
def test_a_half_dtype_means_the_same_however_it_is_written(dtype, capture):
    forward = written(f"torch.arange(2048, dtype={dtype}) * x.to({dtype}).sum() * (h + x).to({dtype}).sum()")
    assert [dtype for dtype, _ in products(forward, capture)] == ["fp32", "fp32", "bf16"]


@both_ways
def test_the_method_rounds_even_data(capture):
    forward = written("x.bfloat16().float() + 0 * h")
    model = ampfx.transform(Net(forward, a=nn.Linear(8, 8)), dtype=BF16, capture=capture)[0]
    assert torch.equal(model(X), X.bfloat16().float())


@both_ways
@pytest.mark.filterwarnings("ignore:ampfx. no matmul")
@pytest.mark.parametrize("dtype", ["torch.float32", "x.dtype"])
def test_a_product_of_two_casts_to_fp32_stays_there(dtype, capture):
    assert products(written(f"h.to({dtype}) @ m.a.weight.to(x.device, {dtype})"), capture)[-1][0] == "fp32"


@both_ways
def test_a_limit_from_finfo_needs_no_source(capture):
    forward = written("(h * 0).float().clamp(min=torch.finfo(h.dtype).eps)")
    model = ampfx.transform(Net(forward, a=nn.Linear(8, 8)), dtype=BF16, capture=capture)[0]
    assert model(X).max() == torch.finfo(torch.float32).eps


def test_a_pin_outranks_a_named_half():
    def forward(m, x):
        return (torch.arange(4096).to(torch.bfloat16) * m.a.bias[0]).sin()

    assert products(forward, True) == [("fp32", "it forms the argument of a periodic function")]


@both_ways
def test_a_named_half_that_is_overruled_is_still_a_copy(capture):
    def forward(m, x):
        with ampfx.fp32():
            h = m.a(x)
            return h.to(torch.bfloat16).mul_(2) + h

    model_matches(lambda: (Net(forward, a=nn.Linear(8, 8)), (X,)), ("O1", BF16), capture=capture)


@torch.compiler.allow_in_graph
def squash(scores):
    return scores.tanh()


def test_an_opaque_call_is_no_view():
    def forward(m, x):
        return squash(m.a(x) @ m.b(x).mT) * 0.125

    model_matches(lambda: (Net(forward, a=nn.Linear(8, 8), b=nn.Linear(8, 8)), (3 * X,)), ("O1", F16))
