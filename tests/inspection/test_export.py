import subprocess
import sys
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from kit import BF16, F16, Net, error, every_mode, falls_back, grads, linear, mixed, mlp, weights
from torch import nn
from torch.utils.checkpoint import checkpoint

import ampfx

X = torch.linspace(-1, 1, 32).view(4, 8)


class Pair(NamedTuple):
    logits: torch.Tensor
    rest: dict


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm, self.head = nn.Embedding(50, 16), nn.LayerNorm(16), nn.Linear(16, 50)
        self.register_buffer("gain", torch.full((16,), 2.0))
        self.offset = torch.ones(16)

    def block(self, h):
        return (h @ h.mT / 4).softmax(-1) @ self.norm(h * h.sigmoid())

    def forward(self, ids, extras, *, labels=None, shift=True):
        h = self.table(ids) * self.gain + extras["bias"][0] + (self.offset if shift else 0)
        with torch.no_grad():
            size = h.abs().mean()
        logits = self.head(checkpoint(self.block, h / size, use_reentrant=False))
        loss = F.cross_entropy(logits.view(-1, 50), labels.view(-1), reduction="sum") / ids.shape[0]
        return {"logits": logits, "rest": (loss, None)}


def call(batch=3, length=5):
    ids = torch.randint(50, (batch, length))
    return (ids, {"bias": [torch.randn(16)]}), {"labels": ids.flip(1), "shift": True}


def only_torch(graph):
    homes = {getattr(node.target, "__module__", "torch") for node in graph.graph.nodes if node.op == "call_function"}
    return all(home.startswith(("torch", "_operator", "builtins")) for home in homes) and "ampfx" not in graph.code


@every_mode
def test_it_gives_the_models_results_and_gradients_at_any_size(mode):
    model, scaler = mixed(Model(), mode)
    before = weights(model)
    graph = ampfx.export(model, *call())
    assert isinstance(graph, torch.fx.GraphModule)
    assert only_torch(graph)
    assert mode[1] in [node.args[-1] for node in graph.graph.nodes if node.target == "to"]
    assert torch.equal(weights(model), before)
    assert dict(graph.named_parameters()).keys() == dict(model.named_parameters()).keys()
    args, kwargs = call(6, 7)
    got, want = graph(*args, **kwargs), model(*args, **kwargs)
    assert (got["logits"].dtype, got["rest"][1]) == (torch.float32, None)
    assert error(got["logits"], want["logits"]) < 0.01
    assert error(got["rest"][0], want["rest"][0]) < 0.01
    got["rest"][0].backward()
    scaler.backward(want["rest"][0])
    for name, param in model.named_parameters():
        assert error(graph.get_parameter(name).grad, param.grad) < 0.03
    with torch.no_grad():
        assert not graph(*args, **kwargs)["logits"].requires_grad


def test_it_goes_through_torch_export_and_runs_where_ampfx_is_not_installed(tmp_path):
    args, kwargs = call()
    graph = ampfx.export(mixed(Model(), ("O2", BF16))[0], args, kwargs)
    want = graph(*args, **kwargs)["logits"]
    torch.export.save(torch.export.export(graph, args, kwargs), tmp_path / "program.pt2")
    torch.save((graph, args, kwargs, want), tmp_path / "graph.pt")
    code = """import sys, torch
sys.modules["ampfx"] = None
graph, args, kwargs, want = torch.load("graph.pt", weights_only=False)
for model in (graph, torch.export.load("program.pt2").module()):
    assert torch.equal(model(*args, **kwargs)["logits"], want)
"""
    run = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr[-2000:]


def test_a_large_model_holds_none_of_our_kernels_and_keeps_its_options():
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.SiLU(), nn.Conv2d(16, 16, 3, 2, groups=16), nn.Conv2d(16, 2, 1)
    model, _ = ampfx.transform(
        nn.Sequential(*layers), "O2", master_weights=False, dtype=F16, keep_fp32=["4"], output_dtype=F16
    )
    graph = ampfx.export(model, x := torch.randn(8, 3, 40, 40))
    assert only_torch(graph)
    assert [graph.get_parameter(f"{at}.weight").dtype for at in (0, 1, 4)] == [F16, torch.float32, torch.float32]
    assert graph.get_buffer("1.num_batches_tracked") == 0
    assert graph(x).dtype is F16
    assert error(graph(x), model(x)) < 0.01


def test_what_was_fixed_by_the_sample_is_checked():
    graph = ampfx.export(ampfx.transform(Net(lambda m, x, flag: m.a(x) / len(x) * flag, a=linear(8)))[0], (X[:1], True))
    with pytest.raises(AssertionError, match=r"exported for arg0.size\(0\) == 1"):
        graph(X, True)
    with pytest.raises(AssertionError, match="exported for arg1 == True"):
        graph(X[:1], False)


def test_frequencies_keep_their_bits_and_a_cond_stays():
    def forward(m, x):
        return Pair(torch.cond(x.sum() > 0, torch.neg, torch.abs, (m.a((x * m.w).sin()),)), {"x": x})

    model, _ = ampfx.transform(Net(forward, a=linear(8), w=nn.Parameter(torch.rand(8) * 500)), "O2")
    graph = ampfx.export(model, X)
    for x in (X + 1, X - 1):
        assert torch.equal(graph(x).logits, model(x).logits)


def branches(m, x):
    h = m.a(x)
    if h.sum() > 0:
        h = -h
    return h


def loops(m, x):
    for _ in range(3):
        x = m.a(x)
        if x.norm().item() < 0:
            break
    return x


def prints(m, x):
    print(end="")
    return m.a(x)


@falls_back
@pytest.mark.parametrize(
    ("forward", "line"), [(branches, r"if h.sum\(\) > 0"), (loops, r"if x.norm\(\)"), (prints, "print")]
)
def test_a_model_that_is_not_one_graph_is_refused_with_the_line(forward, line):
    model, _ = ampfx.transform(Net(forward, a=linear(8, 8)))
    model(X)
    with pytest.raises(ampfx.AmpfxError, match=rf"breaks at .*test_export.py:\d+ \({line}"):
        ampfx.export(model, X)
    assert grads(model).count_nonzero() == 0


def test_other_refusals():
    with pytest.raises(ampfx.AmpfxError, match="has not been transformed"):
        ampfx.export(mlp(), X)
    with pytest.raises(ampfx.AmpfxError, match=r"outputs are tensors .* hold a slice"):
        ampfx.export(ampfx.transform(Net(lambda m, x: (m.a(x), slice(1)), a=linear(8)))[0], X)
    with pytest.raises(ampfx.AmpfxError, match=r"breaks at .*test_export.py"):
        ampfx.export(ampfx.transform(Net(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(8, 8)))[0], X)


def test_a_transformers_model():
    hf = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model, _ = ampfx.transform(
        hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, vocab_size=50, use_cache=False)).eval(), "O2"
    )
    batch = {"input_ids": torch.randint(50, (3, 5))}
    graph = ampfx.export(model, kwargs=batch)
    assert only_torch(graph)
    assert error(torch.export.export(graph, (), batch).module()(**batch).logits, model(**batch).logits) < 0.01
