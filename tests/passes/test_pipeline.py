"""A crash in a pass costs a model only that pass, and is never silent."""

import pytest
import torch
from kit import BF16, Net, dtypes, falls_back
from torch import nn

import ampfx
from ampfx.passes import _pipeline

X = torch.randn(2, 4)


def crashing(monkeypatch, name):
    def crash(graph):
        next(iter(graph.graph.find_nodes(op="output"))).args = ((),)  # It leaves the graph broken.
        raise KeyError("no such node")

    crash.__name__ = name
    passes = [each._replace(run=crash) if each.run.__name__ == name else each for each in _pipeline.PASSES]
    monkeypatch.setattr(_pipeline, "PASSES", passes)
    return Net(lambda m, x: m.a(x).sigmoid(), a=nn.Linear(4, 4))


@pytest.mark.parametrize("level", ["O0", "O1", "O3"])
def test_the_other_passes_go_on_and_the_warning_names_it(level, monkeypatch, passes_may_crash):
    model, _ = ampfx.transform(crashing(monkeypatch, "fuse_gelu"), level, dtype=BF16)
    with pytest.warns(UserWarning, match=r"pass fuse_gelu failed \(KeyError\('no such node'\)\)") as caught:
        model(X)
        model(X)
    assert len([each for each in caught if "fuse_gelu" in str(each.message)]) == 1
    plan = ampfx.explain(model, X)
    assert (len(plan.graphs), plan.outside) == (1, [])
    assert "fuse_gelu failed" in plan.notes[-1]
    assert level != "O1" or "a loss or an output reads it" in plan.rows[-1].reason


@falls_back
@pytest.mark.parametrize("level", ["O1", "O3"])
def test_without_a_pass_that_is_needed_the_op_lists_remain(level, monkeypatch, passes_may_crash):
    model, _ = ampfx.transform(crashing(monkeypatch, "insert_casts"), level, dtype=BF16)
    with pytest.warns(UserWarning, match="pass insert_casts failed.*op lists alone"):
        model(X)
    assert dtypes(model, X)[0] == ("linear", "bf16")
    assert "pass insert_casts failed" in ampfx.explain(model, X).outside[0].outside


def test_in_any_other_test_a_crash_is_raised(monkeypatch):
    model, _ = ampfx.transform(crashing(monkeypatch, "fuse_gelu"))
    with pytest.raises(pytest.fail.Exception, match="fuse_gelu") as caught:
        model(X)
    assert isinstance(caught.value.__context__, KeyError)
