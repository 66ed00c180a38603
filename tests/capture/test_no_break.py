"""What would break a graph with some release of torch does not, and a fallback names its cause."""

import functools
import logging

import pytest
import torch
from kit import BF16, Net, falls_back
from torch import nn
from torch.utils.checkpoint import checkpoint

import ampfx
from ampfx.capture import _backend, _traced


def graphs_of(forward):
    graphs = []
    model = Net(forward, a=nn.Linear(8, 8))
    ampfx.transform(model, dtype=BF16, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    model(torch.randn(4, 8))
    return len(graphs)


def test_unflatten_stays_in_the_graph():
    assert graphs_of(lambda m, x: m.a(m.a(x).unflatten(-1, (2, 4)).flatten(1))) == 1


def test_a_warning_that_is_logged_once_stays_in_the_graph_and_is_logged(monkeypatch):
    logger, logged = logging.getLogger("a library"), []

    @functools.cache
    def warning_once(self, message):
        logged.append(message)

    def forward(m, x):
        hidden = m.a(x)
        logger.warning_once("mind this")
        return m.a(hidden)

    monkeypatch.setattr(logging.Logger, "warning_once", warning_once, raising=False)
    assert graphs_of(forward) == 1
    assert logged == ["mind this"]


@pytest.mark.parametrize(("module", "name"), [(_backend, "_read_feeds"), (_traced, "traced_place")])
def test_a_fault_in_ampfx_is_named_as_such(module, name, monkeypatch):
    monkeypatch.setattr(module, name, None)
    with pytest.warns(UserWarning, match="NoneType.* a fault in ampfx"):
        graphs_of(lambda m, x: m.a(x).relu())


@torch.library.custom_op("ampfx_test::own_matmul", mutates_args=())
def own_matmul(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x @ weight


own_matmul.register_fake(lambda x, weight: x @ weight)


@pytest.mark.parametrize("capture", [True, False])
def test_a_large_op_that_falls_back_to_fp32_warns(capture):
    def model(width, **options):
        net = Net(lambda m, x: own_matmul(m.a(x), m.w), a=nn.Linear(8, 1024), w=nn.Parameter(torch.randn(1024, width)))
        return torch.no_grad()(ampfx.transform(net, dtype=BF16, capture=capture, **options)[0])

    with pytest.warns(UserWarning, match="own_matmul at .* runs in fp32.*allow="):
        model(1024)(torch.randn(2, 8))
    model(1024, allow=["ampfx_test::own_matmul"])(torch.randn(2, 8))
    model(8)(torch.randn(2, 8))


class Setting:
    value = None


def test_a_checkpoint_that_undoes_its_side_effect_is_captured():
    setting = Setting()

    def body(net, x):
        before, setting.value = setting.value, {"gain": 2}
        out = net.block(x) * setting.value["gain"]
        setting.value = before
        return out

    model = Net(lambda net, x: checkpoint(body, net, x, use_reentrant=False), block=nn.Linear(8, 8))
    assert not ampfx.explain(ampfx.transform(model, dtype=BF16)[0], torch.randn(4, 8)).outside
    assert setting.value is None


@falls_back
@pytest.mark.parametrize("kind", ["attribute", "list"])
def test_a_checkpoint_repeats_a_lasting_side_effect_as_in_torch(kind):
    setting, calls = Setting(), []
    setting.value = 0

    def body(net, x):
        if kind == "list":
            calls.append(1)
        else:
            setting.value += 1
        return net.block(x)

    model = Net(lambda net, x: checkpoint(body, net, x, use_reentrant=False), block=nn.Linear(8, 8))
    ampfx.transform(model, dtype=BF16)[0](torch.randn(4, 8)).sum().backward()
    assert setting.value + len(calls) == 2
