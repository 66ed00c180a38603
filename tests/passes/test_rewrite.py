"""The check that every rewrite goes through, tried with a pass that checks nothing for itself."""

import ast
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from kit import BF16, Net, error, grads
from rewrites import transformed
from torch import nn

import ampfx
from ampfx.passes import _pipeline
from ampfx.passes._patterns import name_of
from ampfx.passes._rewrite import begin_rewrite


def fuse_flips(graph):
    """`x.flip(0) ... .flip(0)` is taken for `x * 1`, whatever lies between."""
    flips = [node for node in graph.graph.nodes if name_of(node) == "flip"]
    parts = [
        node for node in graph.graph.nodes if flips[0] <= node <= flips[-1] and name_of(node) in ("to", "mul", "flip")
    ]
    rewrite = begin_rewrite("fuse_flips", parts)
    if rewrite is not None:
        rewrite.commit(rewrite.add(torch.mul, flips[0].args[0], 1, like=flips[-1], remark="fused"))


@torch.compiler.allow_in_graph
def doubles_in_place(x):
    x.mul_(2)


def around(between=lambda m, h, y: None, after=lambda m, h, y: None, middle=lambda y: y):
    def forward(m, x):
        base = m.a(x)
        h = base[:]
        y = h.flip(0)
        kept = between(m, base, y)
        y = middle(y).flip(0)
        after(m, base, y)
        return y + base + (0 if kept is None else kept)

    return forward


def nothing(value):
    return None


def without_gradients(m, x):
    y = m.a(x).flip(0)
    with torch.no_grad():
        y = y.flip(0)
    return y + m.a(x)


CASES = {
    "nothing in the way": (around(), True),
    "a write to something else": (around(between=lambda m, h, y: (h + 1).add_(1)), True),
    "a write to an alias between": (around(between=lambda m, h, y: nothing(h.t().add_(1))), False),
    "an opaque call between": (around(between=lambda m, h, y: doubles_in_place(h)), False),
    "a second reader": (around(between=lambda m, h, y: y.sin()), False),
    "a later write to the input's base": (around(after=lambda m, h, y: h.add_(1)), False),
    "a later write through a dropout": (around(after=lambda m, h, y: F.dropout(h, 0.5, False).add_(1)), False),
    "a later write to the result": (around(after=lambda m, h, y: y[0].add_(1)), False),
    "integers on the way": (around(middle=lambda y: y.to(torch.int32).to(y.dtype)), False),
    "another dtype": (around(middle=lambda y: y.to(torch.float32)), False),
    "a broadcast": (around(middle=lambda y: y * y.new_ones(3, 1, 1)), False),
    "a change of grad mode": (without_gradients, False),
}


@pytest.mark.parametrize("name", CASES)
def test_it_lets_through_only_what_keeps_the_meaning(name, monkeypatch):
    forward, is_safe = CASES[name]
    monkeypatch.setattr(_pipeline, "PASSES", (*_pipeline.PASSES, _pipeline.Pass(fuse_flips)))
    plain, x = Net(forward, a=nn.Linear(4, 4)), torch.randn(4, 4)
    model, _ = transformed(plain, ("O2", BF16))
    assert ("fuse_flips" in ampfx.explain(model, x).rewrites) is is_safe
    results = [net(x) for net in (model, plain)]
    for result in results:
        result.square().sum().backward()
    assert error(*results) < 0.02
    assert error(grads(model), grads(plain)) < 0.02


def test_no_other_pass_takes_a_node_out():
    """Those that only add or remove casts, layouts and aliases, which compute nothing, the step's own, and those that
    move nodes into a checkpoint or out of a compiler's reach. Those for padding work on a copy of the graph."""
    allowed = {"_rewrite", "_remove_casts", "_channels_last", "_mask_builders", "_fuse_step", "_parts", "_eager_nodes"}
    allowed |= {"_checkpoints", "_pack"}
    for path in Path(_pipeline.__file__).parent.rglob("*.py"):
        used = {node.attr for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Attribute)}
        assert path.stem in allowed or not used & {"erase_node", "replace_all_uses_with"}, path.name
