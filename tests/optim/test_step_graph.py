"""The step is a graph that passes fuse and lower, and it never waits for the device."""

import copy

import pytest
import torch
from kit import BF16, F16, F32, every_storage, mixed, over
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import ampfx
from ampfx.kernels.step import _samples
from ampfx.kernels.step._batches import Mode, Rule, ScaleRule
from ampfx.optim._monitor import Outcome, StepMonitor
from ampfx.optim._step_graph import Shape, step_graph
from ampfx.optim._step_passes import fuse_step, lower_step

CPU = torch.device("cpu")
SHAPE = Shape((CPU,), (CPU,), CPU)


def operations(graph):
    return [
        (node.op, getattr(node.target, "__name__", node.target)) for node in graph.graph.nodes if "device" in node.meta
    ]


def test_the_passes_fuse_the_reference_and_lower_it():
    graph = step_graph(SHAPE)
    assert [name for _, name in operations(graph)] == [
        "multiply", "accumulate", "sum_squares", "clip", "apply_rule", "write_weights", "update_scale",
    ]  # fmt: skip
    fuse_step(graph)
    assert operations(graph) == [("call_function", name) for name in ("unscale", "update", "update_scale")]
    lower_step(graph)
    assert operations(graph) == [("call_method", name) for name in ("unscale", "update", "update_scale")]


@pytest.mark.parametrize("poison", [0.0, float("inf")])
def test_the_graph_computes_the_same_at_each_stage(poison):
    gradients, factor = _samples._inputs("unscale", (Mode.WRITE, F16, F32), CPU, poison)
    batch, settings, _ = _samples._inputs("update", (Rule.ADAM, F16, F32), CPU, 0.0)
    batch.grads = gradients.targets
    graph, results = step_graph(SHAPE), []
    for stage in (lambda graph: None, fuse_step, lower_step):
        stage(graph)
        own_gradients, own_batch = copy.deepcopy((gradients, batch))
        rule, scale = ScaleRule(2, 0.5, 1, 1, 64), torch.tensor([8, 0.125, 0])
        *_, scale = graph(
            [own_gradients], [factor], lambda parts: parts[0].sum(), [own_batch], settings, scale, rule, None
        )
        results.append((own_batch.weights, own_batch.first_moments, own_batch.steps, scale))
    torch.testing.assert_close(results[1:], results[:1] * 2)
    assert results[0][3][0] == (4 if poison else 16)
    assert torch.equal(results[0][0][0], batch.weights[0]) == bool(poison)


@every_storage
@pytest.mark.filterwarnings("ignore:ampfx. under an outer")
@pytest.mark.parametrize("style", ["backward", "scale"])
def test_a_fused_step_reads_nothing_from_the_device(mode, style):
    """Fake tensors have no values, and raise if one is asked for."""
    with FakeTensorMode(allow_non_fake_inputs=True):
        model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))
        model, scaler = mixed(model, mode)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            optimizer.zero_grad()
            for _ in range(2):
                loss = model(torch.randn(4, 8)).sum()
                scaler.backward(loss) if style == "backward" else scaler.scale(loss).backward()
            result = scaler.step(optimizer, max_grad_norm=1.0)
            scaler.update()
        assert model[0].weight.dtype is (mode[1] if mode[0] == "half" else F32)
        assert len(optimizer.state) == 6
        with pytest.raises(RuntimeError, match="_local_scalar_dense"):
            _ = result.skipped


def test_a_disabled_scaler_reads_nothing_from_the_device():
    with FakeTensorMode():
        scaler, weight = ampfx.Scaler(enabled=False), nn.Parameter(torch.zeros(2))
        optimizer = torch.optim.SGD([weight], 1.0, momentum=0.9)
        scaler.backward(weight.sum())
        assert not scaler.step(optimizer, max_grad_norm=1.0).skipped
        assert len(optimizer.state) == 1


class Count(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.ops.append(func)
        return func(*args, **kwargs or {})


@over([("O1", F16), ("O2", F16), ("O2", BF16)])
def test_a_fused_step_makes_as_many_calls_for_200_tensors_as_for_2(mode):
    pytest.importorskip("numba")

    def calls(count):
        model, scaler = mixed(nn.ParameterList(torch.randn(3) for _ in range(count)), mode)
        optimizer = torch.optim.AdamW([{"params": [param]} for param in model.parameters()])
        for _ in range(2):
            optimizer.zero_grad()
            scaler.backward(torch.stack(list(model)).sum())
            with Count() as counted:
                scaler.step(optimizer, max_grad_norm=1.0)
        return counted.ops

    assert calls(200) == calls(2)
    assert torch.ops.aten._local_scalar_dense.default not in calls(2)


def test_outcomes_that_arrive_late_are_counted_in_order(monkeypatch):
    class Late:
        def __init__(self, value):
            self.value, self.arrived = value, False

        def poll(self, wait):
            return self.value if self.arrived or wait else None

    monkeypatch.setattr("ampfx.optim._monitor.AsyncScalar", lambda reading: reading)
    watch, owner = StepMonitor(), ampfx.Scaler()
    readings = [Late(value) for value in (1.0, float("inf"), float("nan"))]
    for reading in readings:
        watch.add(Outcome(lambda: owner, reading, [], [], []))
    readings[0].arrived = readings[2].arrived = True
    watch.catch_up()
    assert (watch.taken, watch.skipped, watch.in_a_row) == (1, 0, 0)
    watch.catch_up(wait=True)
    assert (watch.taken, watch.skipped, watch.in_a_row) == (1, 2, 2)


@pytest.mark.cuda
@every_storage
def test_a_fused_step_does_not_synchronise_a_gpu(mode):
    model, scaler = mixed(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).cuda(), mode)
    optimizer, x = torch.optim.AdamW(model.parameters()), torch.randn(4, 8, device="cuda")
    try:
        for number in range(5):
            torch.cuda.set_sync_debug_mode("error" if number > 1 else "default")
            optimizer.zero_grad()
            scaler.backward(model(x).square().mean())
            result = scaler.step(optimizer, max_grad_norm=1.0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not result.skipped
