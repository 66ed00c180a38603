"""A backend compiles each kind of block once, and finds it in AOTAutograd's cache the next time."""

import copy

import pytest
import torch
import torch.nn.functional as F
from accelerate.utils import compile_regions
from kit import BF16, Net, error, falls_back, grads
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import ampfx
from ampfx.capture._planned_graph import PlannedGraph
from ampfx.capture._samples import Sample


class Block(nn.Module):
    def __init__(self, gain=1):
        super().__init__()
        self.gain, self.up, self.down = gain, nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x, shift):
        return x + self.down(F.gelu(self.up(x * shift))) * self.gain


def plainly(m, x):
    shift, x = x.cos()[:1].expand_as(x), m.first(x)
    for block in m.blocks:
        x = block(x, shift)
    return m.last(x).view(len(shift), -1)


def checkpointed(m, x):
    shift, x = x.cos(), m.first(x)
    for block in m.blocks:
        x = checkpoint(block, x, shift, use_reentrant=False)
    return m.last(x)


def with_each_result(m, x):
    results = [m.first(x).t().contiguous().t()]
    for block in m.blocks:
        results.append(block(results[-1], x))
    return m.last(sum(each * at for at, each in enumerate(results)))


def half_without_gradients(m, x):
    hidden = m.first(x)
    with torch.no_grad():
        for block in m.blocks[:6]:
            hidden = block(hidden, x)
    for block in m.blocks[6:]:
        hidden = block(hidden + m.first(x), x)
    return m.last(hidden)


def written_later(m, x):
    hidden = kept = m.first(x).float()
    view = kept[:, :4]
    for block in m.blocks:
        hidden = block(hidden.clone(), x)
        view.mul_(0.9)
    return m.last(hidden + kept)


def stack(forward, depth=8):
    blocks = nn.ModuleList(Block(gain=1 + (at == 5)) for at in range(depth))
    blocks[2].requires_grad_(False)
    return Net(forward, first=nn.Linear(8, 8), blocks=blocks, last=nn.Linear(8, 4))


def compiled(plain, sizes, inner="aot_eager", **options):
    def backend(graph, inputs):
        sizes.append(sum(len(part.graph.nodes) for part in graph.modules()))
        return torch._dynamo.lookup_backend(inner)(graph, inputs)

    return torch.compile(ampfx.transform(copy.deepcopy(plain), dtype=BF16, **options)[0], backend=backend)


def test_what_a_backend_is_sent_does_not_grow_with_depth():
    totals = []
    for depth in (16, 28):
        compiled(stack(plainly, depth), sizes := [], "eager")(torch.randn(4, 8))
        totals.append(sum(sizes))
    assert totals[0] == totals[1]


@pytest.mark.parametrize(
    ("forward", "is_cut"),
    [
        (plainly, True),
        (checkpointed, True),
        (with_each_result, True),
        (half_without_gradients, False),
        (written_later, False),
    ],
)
def test_the_parts_compute_what_the_whole_does(forward, is_cut):
    plain = stack(forward, 16)
    model, whole = compiled(plain, sizes := []), ampfx.transform(copy.deepcopy(plain), dtype=BF16)[0]
    for rows in (4, 6, 7) if forward is plainly else (4,):
        x = torch.randn(rows, 8)
        got, want = model(x), whole(x)
        (got.square().sum() + want.square().sum()).backward()
        assert error(got, want) < 0.01
        assert error(grads(model), grads(whole)) < 0.02
    assert (len(sizes) > 1) is is_cut


@pytest.mark.filterwarnings("ignore:ampfx. activation_memory")
def test_blocks_that_recompute_share_too():
    plain, x = stack(plainly, 16), torch.randn(64, 8)
    plain.blocks[5].gain = 1
    lean, full = (
        compiled(plain, sizes := [], activation_memory=0.0),
        ampfx.transform(copy.deepcopy(plain), dtype=BF16)[0],
    )
    (lean(x).square().sum() + full(x).square().sum()).backward()
    assert error(grads(lean), grads(full)) < 0.02
    assert 1 < len(sizes) < 10


def test_a_graph_with_functions_of_ampfxs_is_found_in_the_cache():
    plain = Net(lambda m, x: F.rms_norm(checkpoint(m.a, x, use_reentrant=False), (8,)), a=nn.Linear(8, 8))
    x, found = torch.randn(4, 8), []
    for _ in range(2):
        torch.compiler.reset()
        counters.clear()
        model = ampfx.transform(copy.deepcopy(plain), "O2", dtype=BF16, backend="inductor")[0]
        model(x)[0, 0].backward()
        found.append(grads(model))
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1
    assert torch.equal(*found)


@falls_back
def test_accelerates_regional_compilation_compiles_and_follows_eval():
    plain, graphs, x = stack(lambda m, x: plainly(m, x) + m.training * 100, 6), [], torch.randn(4, 8)
    model = ampfx.transform(copy.deepcopy(plain), dtype=BF16)[0]
    regions = compile_regions(model, backend=lambda graph, inputs: graphs.append(graph) or graph.forward).eval()
    assert error(regions(x), plain.eval()(x)) < 0.03
    assert 0 < len(graphs) < 8
    assert model(x).min() > 50


@pytest.mark.parametrize("way", ["in place", "wrapped", "accelerate", "after a call"])
def test_blocks_that_are_compiled_one_by_one_are_one_graph_with_the_rest(way, monkeypatch):
    plain, sizes, runs, repeats, x = stack(plainly, 16), [], [], [], torch.randn(4, 8)
    model, repeat = ampfx.transform(copy.deepcopy(plain), dtype=BF16)[0], Sample.repeat
    if way == "after a call":
        model(x)
    monkeypatch.setattr(PlannedGraph, "_report_to", lambda graph, _: runs.append(graph))
    monkeypatch.setattr(Sample, "repeat", lambda *args: (repeat(*args), repeats.append(1))[0])

    def backend(graph, inputs):
        sizes.append(len(graph.graph.nodes))
        return graph.forward

    if way == "accelerate":
        model = compile_regions(model, backend=backend)
    for at, block in enumerate(model.blocks) if way != "accelerate" else ():
        if way == "wrapped":
            model.blocks[at] = torch.compile(block, backend=backend)
        else:
            block.compile(backend=backend, fullgraph=True)
    assert error(model(x), plain(x)) < 0.03
    assert [each.is_compiled for each in runs] == [True]
    assert 1 < len(sizes) < 7
    assert len(repeats) > 10


def test_a_shallow_copy_runs_its_own_attributes():
    model = ampfx.transform(Net(lambda m, x: m.a(x) * m.gain, a=nn.Linear(8, 8), gain=1), dtype=BF16)[0]
    other, x = copy.copy(model), torch.randn(4, 8)
    other.gain = 2
    assert torch.equal(other(x), 2 * model(x))
