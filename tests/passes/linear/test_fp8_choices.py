"""Which products get FP8, and what the user is told."""

import copy
import json
import warnings

import pytest
import torch
import torch.nn.functional as F
from fp8_kit import WIDTH, choices, each_recipe, in_fp8, quiet, results, small_layers_qualify  # noqa: F401
from kit import BF16, F32, Net, error, falls_back, weights
from torch import nn
from torch.utils.checkpoint import checkpoint

import ampfx

pytestmark = [pytest.mark.each_device, quiet]
X = torch.randn(2, 5, WIDTH)


def layers(fn, **widths):
    """`a` is the layer in question. `b` and the head follow it."""
    widths = {"a": WIDTH, "b": WIDTH, "head": 4} | widths
    return Net(fn, **{name: nn.Linear(WIDTH, width) for name, width in widths.items()})


def stack():
    return nn.Sequential(nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH), nn.GELU(), nn.Linear(WIDTH, 64))


SPELLINGS = {
    "linear": lambda m, x: F.linear(x, m.w.t(), m.bias),
    "addmm": lambda m, x: torch.addmm(m.bias, x.view(-1, WIDTH), m.w),
    "addmm of a matrix": lambda m, x: torch.addmm(m.bias.expand(10, -1), x.view(-1, WIDTH), m.w),
    "@": lambda m, x: x @ m.w + m.bias,
    "@ of a vector": lambda m, x: x[0, 0] @ m.w + m.bias,
    "mm": lambda m, x: x[:, 1].mm(m.w) + m.bias,
    "einsum": lambda m, x: torch.einsum("bsd,df->bsf", x, m.w) + m.bias,
    "einsum of a transpose": lambda m, x: torch.einsum("...d, fd -> ...f", x, m.w.T) + m.bias,
}


@pytest.mark.parametrize("level", ["O1", "O3"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_of_a_layer(spelling, level):
    weight, product = nn.Parameter(torch.randn(WIDTH, 48) / 6), SPELLINGS[spelling]
    parts = {"w": weight, "bias": nn.Parameter(torch.randn(48)), "head": nn.Linear(48, 8)}
    plain = Net(lambda m, x: m.head(product(m, x).tanh()), **parts)
    model = in_fp8(copy.deepcopy(plain), level)
    assert choices(model, X) == {"": "fp8", "head": "it is a head"}
    for got, want in zip(results(model, X), results(plain, X), strict=True):
        assert 0.01 < error(got, want) < 0.12


def broken(x):
    torch._dynamo.graph_break()
    return x


LABELS = torch.arange(10)
ROLES = {
    "hidden": (lambda m, x: m.head(m.a(x).relu()), "fp8"),
    "gate": (lambda m, x: m.head(m.a(x).sigmoid() * m.b(x)), "fp8"),
    "residual": (lambda m, x: x + m.a(m.b(x).relu()), "fp8"),
    "before a norm": (lambda m, x: F.layer_norm(m.a(x), [WIDTH]), "fp8"),
    "before a break": (lambda m, x: m.head(broken(m.a(x))), "fp8"),
    "checkpointed": (lambda m, x: m.head(checkpoint(m.a, x, use_reentrant=False)), "fp8"),
    "returned": (lambda m, x: m.a(x)[:, -1].float() / 2, "it is a head"),
    "returned after a break": (lambda m, x: m.a(broken(m.b(x))), "it is a head"),
    "returned from a checkpoint": (lambda m, x: checkpoint(m.a, x, use_reentrant=False), "it is a head"),
    "with an adapter": (lambda m, x: m.a(x) + m.b(x), "it is a head"),
    "before a loss": (lambda m, x: F.cross_entropy(m.a(x).flatten(0, 1), LABELS), "it is a head"),
    "before a softmax": (lambda m, x: m.a(x).softmax(-1), "it is a head"),
    "top-k router": (lambda m, x: m.head(x) * m.a(x).sigmoid().topk(4)[0], "it is a router"),
    "soft router": (lambda m, x: m.head(m.a(x).softmax(-1) * x), "it is a router"),
    "rate": (lambda m, x: m.head(m.a(x).exp()), "it feeds fragile maths"),
    "phase": (lambda m, x: m.head((30 * m.a(x)).sin()), None),
    "scores": (lambda m, x: m.head(m.b(x)).sum() + (m.b(x)[0] @ m.b(x)[1].T).sum(), None),
}


@pytest.mark.parametrize("role", ROLES)
def test_a_layers_role_is_read_from_the_graph(role):
    forward, choice = ROLES[role]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "ampfx: (fp8 has had no effect|part of the model)")
        found = choices(in_fp8(layers(forward)), X)
    if choice is not None:
        assert found["a"].startswith(choice)
    elif role == "scores":
        assert found[""] == "its second factor is no matrix of weights"
    else:
        assert found.get("a") != "fp8"


def test_a_head_is_known_when_its_loss_is_in_the_next_graph():
    model = layers(lambda m, x: F.cross_entropy(broken(m.head(m.a(x))).flatten(0, 1), LABELS), head=64)
    assert choices(in_fp8(model), X) == {"a": "fp8", "head": "it may be a head, whose result leaves the graph"}


def test_sizes_and_the_users_own_choices():
    sizes = [WIDTH, WIDTH, WIDTH, 40, 16, WIDTH, WIDTH]
    model = in_fp8(nn.Sequential(*map(nn.Linear, sizes, sizes[1:])), "O2", keep_fp32=["1"])
    small = f"it is too small to gain, with a side under {WIDTH}"
    assert choices(model, X) == {"0": "fp8", "2": "fp8", "3": small, "4": small, "5": "it is a head"}


def test_the_real_size_rule(monkeypatch):
    monkeypatch.undo()
    sizes = [1024, 1024, 1008, 8]
    found = choices(in_fp8(nn.Sequential(*map(nn.Linear, sizes, sizes[1:]))), torch.randn(3, 1024))
    assert [choice == "fp8" for choice in found.values()] == [True, False, False]


@pytest.mark.parametrize("depth", [1, pytest.param(8, marks=pytest.mark.cpu)])
def test_a_llama_and_its_share_of_work(depth):
    hf = pytest.importorskip("transformers")
    sizes = {"hidden_size": WIDTH, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 96}
    model = in_fp8(hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=depth, **sizes)), "O2")
    ids = torch.randint(96, (2, 8))
    plan = ampfx.explain(model, (ids,), {"labels": ids, "use_cache": False})
    assert [row.module for row in plan.rows if row.op == "linear" and row.dtype != "fp8"] == ["lm_head"]
    linear, attention = depth * (4 * WIDTH + 3 * 64), depth * 2 * 8
    angles = any(row.op == "matmul" for row in plan.rows) / 8  # Some versions of transformers multiply them out.
    assert plan.fp8_share == pytest.approx(linear / (linear + attention + angles + 96))
    assert f"FP8: {7 * depth} layers, with {plan.fp8_share:.0%} of the matmul work" in str(plan)
    assert json.loads(plan.to_json())["fp8_share"] == plan.fp8_share
    assert "not FP8: it is attention" in next(row.reason for row in plan.rows if "attention" in row.op)


def test_it_warns_once_of_each_thing(device):
    def said(model, call=lambda model: model):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                call(model)(X)
        texts = [str(each.message) for each in caught]
        topics = [topic for text in texts for topic in ("emulated", "not compiled", "no effect") if topic in text]
        assert all(any(topic in note for note in ampfx.explain(model, X).notes) for topic in topics)
        return topics

    emulated = ["emulated"] * (device == "cpu" or torch.cuda.get_device_capability() < (8, 9))
    assert said(in_fp8(stack())) == [*emulated, "not compiled"]
    assert said(in_fp8(stack()), lambda model: torch.compile(model, backend="aot_eager")) == emulated
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "ampfx: fp8 has had")
        assert said(in_fp8(nn.Sequential(nn.Linear(WIDTH, 8), nn.Linear(8, 8)))) == ["no effect"]
    model = in_fp8(stack(), "O3")
    with pytest.warns(UserWarning, match="fp8 has no effect"):
        torch.compile(lambda: model(X) + 1, backend="eager", fullgraph=True)()
    with pytest.warns(UserWarning, match="FP8 layers in half"):
        exported = ampfx.export(in_fp8(model := stack()), X)
    assert error(exported(X), ampfx.restore(model)(X)) < 0.01


@falls_back
def test_a_layer_outside_a_graph_stays_half_and_counts_against_the_share():
    model = in_fp8(layers(lambda m, x: m.head(m.a(torch.compiler.disable(lambda: F.linear(x, m.b.weight))()))))
    assert ampfx.explain(model, X).fp8_share == pytest.approx(WIDTH / (2 * WIDTH + 4))
    assert choices(model, X) == {"": "it is outside a graph", "a": "fp8", "head": "it is a head"}


@falls_back
def test_experts_that_a_loop_picks():
    def forward(m, x):
        x = x.flatten(0, 1)
        shares, picks = m.router(x).softmax(-1).topk(1)
        out = torch.zeros_like(x)
        for at in picks.unique().tolist():
            (rows,) = (picks[:, 0] == at).nonzero(as_tuple=True)
            out = out.index_add(0, rows, (m.experts[at](x[rows]) * shares[rows]).to(x.dtype))
        return m.head(out)

    experts = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH)) for _ in range(2))
    plain = Net(forward, router=nn.Linear(WIDTH, 2), experts=experts, head=nn.Linear(WIDTH, 4))
    model = in_fp8(copy.deepcopy(plain))
    found = choices(model, X)
    assert found["router"].startswith("it is a router")
    assert [name for name in found if found[name] == "fp8"] == [f"experts.{at}.{to}" for at in (0, 1) for to in (0, 2)]
    compiled = torch.compile(in_fp8(copy.deepcopy(plain)), backend="aot_eager")
    assert error(results(model, X)[1], results(plain, X)[1]) < 0.1
    assert error(results(compiled, X)[1], results(model, X)[1]) < 0.01


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"fp8": value}, "fp8 must be") for value in ("blockwise", "", 1, 0, torch.float8_e4m3fn, ["rowwise"])),
        ({"fp8": True, "level": "O0"}, "needs a half level"),
        ({"fp8": "rowwise", "capture": False}, "needs graphs"),
    ],
)
def test_bad_options_change_nothing(options, message):
    model = stack()
    before = weights(model), model(X)
    with pytest.raises(ampfx.AmpfxError, match=message):
        ampfx.transform(model, **{"level": "O2"} | options)
    assert model[0].weight.dtype is F32
    assert all(map(torch.equal, (weights(model), model(X)), before))


@each_recipe
def test_diagnose_gives_each_layers_error_and_underflow(recipe):
    model, x = in_fp8(stack(), recipe=recipe, dtype=BF16), X.clone()
    x[0, 0, 0] = 1e7  # One scale for all tokens then rounds the others to zero.
    found = ampfx.diagnose(model, x, loss=lambda out: out.sum(), tolerance=0.25)
    first, second = (row.fp8 for row in found.rows if row.dtype == "fp8")
    assert first.input_underflow == pytest.approx({"tensorwise": 319 / 320, "rowwise": 31 / 320}[recipe])
    assert 0.01 < second.error < 0.06
    assert 0.01 < second.gradient_error < 0.09
    assert max(second.weight_underflow, second.gradient_underflow) < 0.01
    assert f"{first.input_underflow:.1%}" in str(found).partition("Each FP8 layer")[2]
    assert f"fp8={recipe!r}" in found._call
