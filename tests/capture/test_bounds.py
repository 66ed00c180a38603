"""Capture is bounded in count and size, passes are linear, and nothing leaks. Work is counted here, not timed."""

import gc
import itertools
import sys
import weakref

import pytest
import torch
from kit import BF16, F16, Net, error, every_mode, linear, mixed, mlp, over, step
from torch import nn
from torch.utils.checkpoint import checkpoint

import ampfx
from ampfx.capture import _backend, _manager, _traced


def counting(graphs):
    return lambda graph, inputs: (graphs.append(graph), graph.forward)[1]


def test_200_sequence_lengths_cause_at_most_3_further_captures():
    graphs = []
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model, _ = ampfx.transform(nn.Sequential(nn.Embedding(9, 16), layer), "O2", backend=counting(graphs))
    for length in [7, *range(1, 201)]:
        model(torch.ones(2, length, dtype=torch.long))
    assert 2 <= len(graphs) <= 4


def test_a_model_that_keeps_recompiling_goes_on_in_the_scope_and_says_so():
    graphs, x = [], torch.ones(4)
    model, _ = ampfx.transform(
        Net(lambda m, x, name: m.a(x) @ m.a.weight * len(name), a=linear()), backend=counting(graphs)
    )
    with pytest.warns(UserWarning, match="captured 12 times and keeps changing") as caught:
        results = [model(x, "n" * count) / count for count in range(1, 60)]
    assert len(caught) == 1
    assert len(graphs) == _manager.MOST_CAPTURES
    assert error(torch.stack(results), results[0].expand(59, 4)) < 0.01
    assert ampfx.explain(model, (x, "n")).outside == [], "the graphs that it has are still used"
    assert {row.dtype for row in ampfx.explain(model, (x, "new")).outside} == {"bf16"}


def test_a_loop_of_10000_steps_is_traced_only_as_far_as_the_limit(monkeypatch):
    def forward(m, x):
        for _ in range(10_000):
            x = torch.tanh(x @ m.w)
        return x

    counted, count_op = [], _traced.Capture.count_op
    monkeypatch.setattr(_traced.Capture, "count_op", lambda self: (counted.append(1), count_op(self)))
    model, _ = ampfx.transform(nn.Sequential(Net(forward, w=nn.Parameter(torch.eye(4) * 2))), "O2")
    with pytest.warns(UserWarning, match="it is in a long loop"):
        out = model(torch.ones(4))
    model(torch.ones(2, 4))
    assert len(counted) < 900
    assert out.tolist() == pytest.approx([0.9575] * 4, abs=0.01)


def test_a_loop_over_chunks_is_not_unrolled_and_the_code_around_it_keeps_its_graphs(monkeypatch):
    def by_chunks(h, weight):
        return torch.cat([(chunk @ weight).tanh() for chunk in h.split(1)])

    monkeypatch.setattr(_traced, "_MOST_REPEATED_OPS", 50)
    model = Net(lambda m, x: m.b(by_chunks(m.a(x), m.a.weight)), a=linear(), b=linear())
    with pytest.warns(UserWarning, match="it is in a long loop"):
        plan = ampfx.explain(ampfx.transform(model)[0], torch.ones(500, 4))
    assert [row.outside for row in plan.rows if row.op == "linear"] == [None, None]


def test_many_layers_are_no_long_loop(monkeypatch):
    monkeypatch.setattr(_traced, "_MOST_REPEATED_OPS", 0)
    monkeypatch.setattr(_traced, "_MANY_ROUNDS", 2)
    model = nn.Sequential(*(Net(lambda m, x: m.a(x).tanh(), a=linear()) for _ in range(6)))
    assert not ampfx.explain(ampfx.transform(model)[0], torch.ones(4)).outside


def test_a_graph_has_a_limit_of_ops(monkeypatch):
    monkeypatch.setattr(_manager, "BASE_OPS", 1 - 2 * _manager.OPS_PER_WEIGHT)
    with pytest.warns(UserWarning, match="unrolls past 1 ops"):
        ampfx.transform(Net(lambda m, x: m.a(x) @ m.a.weight, a=linear()))[0](torch.ones(2, 4))


def test_past_its_time_budget_a_model_keeps_its_graphs_and_runs_the_rest_in_the_scope(monkeypatch):
    model, _ = ampfx.transform(Net(lambda m, x: m.a(x) @ m.a.weight, a=linear()))
    want = model(torch.ones(2, 4))
    monkeypatch.setattr(_manager, "MOST_SECONDS", 1e-9)
    with pytest.warns(UserWarning, match="has used up its 300 s"):
        assert torch.equal(model(torch.ones(3, 4))[0], want[0])
    assert not ampfx.explain(model, torch.ones(2, 4)).outside


def test_a_capture_for_new_shapes_that_takes_too_long_is_given_up(monkeypatch):
    model, _ = ampfx.transform(Net(lambda m, x: m.a(x) @ m.a.weight, a=linear()))
    model(torch.ones(2, 4))
    monkeypatch.setattr(_manager, "_RECAPTURE_SECONDS", -1e9)
    with pytest.warns(UserWarning, match="takes too long"):
        assert model(torch.ones(3, 4)).shape == (3, 4)


@pytest.mark.slow
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_the_work_of_the_passes_is_linear_in_the_graph(is_checkpointed, monkeypatch):
    """Python calls are counted. 120 of these blocks make a graph ten times the size of the llama workload's."""

    def block(m, x):
        h = x * (x * x).mean(-1, keepdim=True).add(1e-9).rsqrt()
        q = m.a(h).view(2, 2, 2)
        scores = (q @ q.transpose(1, 2) * 0.5).softmax(-1)
        h = (scores @ q).reshape(2, 4).to(x.dtype)
        h[0] += h[1].sin()
        return x + m.b(h.sigmoid() * h) + h @ m.shared.t()

    def forward(m, x):
        return checkpoint(block, m, x, use_reentrant=False) if is_checkpointed else block(m, x)

    calls, backend = [], _backend.Backend.__call__

    def counted(self, graph, inputs):
        _backend.expand_repeats(graph)  # torch's part of that checks the whole graph for each checkpoint.
        work = itertools.count()
        sys.setprofile(lambda *_: next(work))
        try:
            return backend(self, graph, inputs)
        finally:
            sys.setprofile(None)
            calls.append((sum(len(part.graph.nodes) for part in graph.modules()), next(work)))

    monkeypatch.setattr(_backend.Backend, "__call__", counted)
    for layers in (12, 120):
        shared = nn.Parameter(torch.eye(4))
        model = nn.Sequential(*[Net(forward, a=linear(), b=linear(), shared=shared) for _ in range(layers)])
        ampfx.transform(model, "O2", dtype=F16)[0](torch.ones(2, 4))
    (small, small_work), (large, large_work) = calls
    assert large > 3240
    assert large_work / large < 1.1 * small_work / small


@over([("O2", F16), *(pytest.param(mode, marks=pytest.mark.slow) for mode in [("O1", F16), ("O2", BF16)])])
def test_memory_is_flat_over_2000_steps(mode):
    model, scaler = mixed(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)), mode, growth_interval=5)
    optimizer, sizes = torch.optim.AdamW(model.parameters()), []
    for number in range(2001):
        step(model, scaler, optimizer, torch.randn(4, 8, requires_grad=True), max_grad_norm=1.0)
        if number in (200, 2000):
            gc.collect()
            sizes.append((sum(type(found) is torch.Tensor for found in gc.get_objects()), sys.getallocatedblocks()))
    assert sizes[1][0] - sizes[0][0] < 10
    assert sizes[1][1] - sizes[0][1] < 900, "half an object a step"


@every_mode
@pytest.mark.filterwarnings("ignore:ampfx. part of")
def test_a_deleted_model_is_freed_even_if_its_scaler_lives(mode):
    def forward(m, x):
        h = m.body(x)
        return m.last(h) if h.sum() > -1e9 else h

    model, scaler = mixed(Net(forward, body=nn.Sequential(mlp(), nn.BatchNorm1d(4)), last=linear()), mode)
    optimizer = torch.optim.AdamW(model.parameters())
    for factor in (1, float("inf"), 1):
        step(model, scaler, optimizer, torch.randn(3, 8) * factor)
    ampfx.explain(model, torch.randn(3, 8))
    alive = [weakref.ref(thing) for thing in (model, optimizer, *model.parameters(), *model.buffers())]
    del model, optimizer
    gc.collect()
    assert [type(found()) for found in alive if found() is not None] == []
    assert scaler.stats()["steps_skipped"] == 1


def test_a_method_that_hands_its_call_to_a_loop_is_not_unrolled():
    class Sampler(nn.Linear):
        def forward(self, x):
            return super().forward(x).relu()

        def sample(self, x):
            for _ in range(20):
                x = self(x)
            return x

    class Adapter(Net):
        def sample(self, x):
            return self.inner.sample(x)

    model, sizes = Adapter(None, inner=Sampler(8, 8)), []
    ampfx.transform(model, dtype=BF16, backend=lambda graph, _: sizes.append(len(graph.graph.nodes)) or graph.forward)
    model.sample(torch.randn(4, 8))
    assert 0 < max(sizes) < 20
