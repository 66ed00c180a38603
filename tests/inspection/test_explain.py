import copy
import inspect
import json
import random

import pytest
import torch
from kit import BF16, F16, Net, both_ways, every_mode, falls_back, grads, mixed, mlp, step, weights
from rich.console import Console
from torch import nn

import ampfx

X = torch.linspace(-1, 1, 32).view(4, 8)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(8, 8)

    def forward(self, x):
        h = self.dense(x)
        return h.exp()

    def twice(self, x):
        return self(self(x))


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + next(at for at, line in enumerate(lines) if text in line)}"


@both_ways
def test_a_row_gives_module_op_dtype_reason_and_source(capture):
    plan = ampfx.explain(ampfx.transform(nn.Sequential(Block()), capture=capture)[0], X)
    assert [
        (row.module, row.op, row.dtype, row.reason.partition(":")[0], row.source, row.code, row.casts)
        for row in plan.rows
    ] == [
        ("0.dense", "linear", "bf16", "allow list", line_of(Block.forward, "dense"), "h = self.dense(x)", 3),
        ("0", "exp", "fp32", "deny list", line_of(Block.forward, "exp"), "return h.exp()", 1),
    ]
    assert {row.outside for row in plan.rows} == {None if capture else "capture=False"}
    assert json.loads(plan.to_json())["rows"][1]["op"] == "exp"


def test_the_graphs_hold_plain_casts_and_run():
    model, _ = ampfx.transform(Block(), dtype=F16)
    plan = ampfx.explain(model, (), {"x": X})
    (graph,) = plan.graphs
    assert isinstance(graph, torch.fx.GraphModule)
    assert [node.args[1] for node in graph.graph.nodes if node.target == "to"] == [F16, F16, F16, torch.float32]
    assert plan.casts == 4
    inputs = {"weight": model.dense.weight, "bias": model.dense.bias, "x": X}
    names = [node.name.rstrip("_").rpartition("_")[2] for node in graph.graph.find_nodes(op="placeholder")]
    assert torch.equal(copy.deepcopy(graph)(*map(inputs.get, names))[0], model(X))


def test_repeated_layers_are_folded():
    model, _ = ampfx.transform(
        nn.ModuleDict({"layers": nn.Sequential(*[Block() for _ in range(12)])}), keep_fp32=["layers.3"]
    )
    model.forward = model.layers.forward
    text = str(ampfx.explain(model, X * 0))
    assert [line.split()[:5] for line in text.splitlines() if "linear" in line] == [
        ["layers.[0-2,4-11].dense", "linear", "bf16", "11", "33"],
        ["layers.3.dense", "linear", "fp32", "1", "keep_fp32"],
    ]
    assert "casts: 44" in text


@falls_back
def test_what_ran_outside_a_graph_is_listed_with_the_reason():
    def forward(m, x):
        for block in m.blocks:
            if x.sum().item() > 1e30:
                break
            x = block(x @ m.w)
        return x

    model = Net(forward, blocks=nn.ModuleList([Block(), Block()]), w=nn.Parameter(torch.eye(8)))
    plan = ampfx.explain(ampfx.transform(model)[0], X)
    assert [row.module for row in plan.rows if row.op == "linear" and not row.outside] == [
        "blocks.0.dense",
        "blocks.1.dense",
    ]
    matmuls = [row for row in plan.outside if row.op == "matmul"]
    assert [(row.dtype, "Python numbers" in row.outside) for row in matmuls] == [("bf16", True)] * 2
    assert "Outside a graph (*)" in str(plan)


def test_another_method():
    plan = ampfx.explain(ampfx.transform(Block())[0], (X,), method="twice")
    assert [row.op for row in plan.rows] == ["linear", "exp"] * 2
    assert (len(plan.graphs), plan.outside) == (1, [])


@pytest.mark.parametrize(
    ("dtype", "names"), [(BF16, ["unscale", "update"]), (F16, ["seed", "unscale", "update", "update_scale"])]
)
def test_the_steps_kernels_and_the_general_path_are_shown(dtype, names):
    model, scaler = mixed(mlp(), ("O2", dtype))
    optimizer = torch.optim.AdamW(model.parameters(), amsgrad=True)
    step(model, scaler, optimizer, X)
    plan = ampfx.explain(model, X)
    assert [kernel.name for kernel in plan.kernels] == names
    assert all(f".{name}(" in "".join(graph.code for graph in plan.step_graphs) for name in names)
    assert "AdamW takes the general path (amsgrad is not fused)" in str(plan)


@every_mode
@pytest.mark.parametrize("raises", [False, True])
@falls_back
def test_it_leaves_no_trace(mode, raises):
    def forward(m, x, meddle):
        out = m.body(x)
        if meddle:
            random.random()
            m.count = m.count + 1
            m.body[0].weight.data.mul_(2)
            m.body[0].bias.data = m.body[0].bias.data + 1
            if raises:
                raise LookupError
        return out

    model = Net(
        forward, body=nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout()), count=nn.Buffer(torch.zeros(()))
    )
    model, scaler = mixed(model, mode)
    scaler.backward(model(X, False).sum())

    def state():
        counts = model.body[1].num_batches_tracked.item(), random.getstate(), scaler.state_dict()
        return weights(model).tolist(), grads(model).tolist(), torch.get_rng_state().tolist(), counts

    before = state()
    if raises:
        with pytest.raises(LookupError):
            ampfx.explain(model, (X, True))
    else:
        ampfx.explain(model, (X, True))
    assert state() == before


def test_names_stay_text():
    names = ["[bold red]a[/]", "[/nope]", ":smile:", "b\x1b[2J\n"]
    model = nn.Sequential()
    for name in names:
        model.add_module(name, nn.Linear(8, 8))
    plan = ampfx.explain(ampfx.transform(model)[0], X)
    console = Console(width=200, record=True, quiet=True)
    with console.capture() as captured:
        console.quiet = False
        console.print(plan)
    for text in (str(plan), captured.get()):
        assert all(name in text for name in [*names[:3], r"b\x1b[2J\n"])
        assert "\x1b[2J" not in text
    assert str(plan).isascii()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: ampfx.explain(mlp(), X), r"Call ampfx\.transform"),
        (lambda model: ampfx.explain(model, {"x": X}), "Pass it as kwargs="),
        (lambda model: ampfx.explain(model, [X]), r"write \(argument,\)"),
        (lambda model: ampfx.explain(model, (), X), "kwargs must be a dict"),
        (lambda model: ampfx.explain(model, X, method="twise"), "nearest names are 'twice'"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ampfx.AmpfxError, match=message):
        call(ampfx.transform(Block())[0])
