"""A whole step in a CUDA graph. Its replays must do what ordinary steps do."""

import copy
import gc
import math

import pytest
import torch
from kit import BF16, F16, error, every_storage, grads, mixed, mlp, over, step, weights
from null_gpu.replay import captured

import ampfx

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")]
BATCHES = torch.randn(10, 4, 8, device="cpu", generator=torch.Generator("cpu").manual_seed(0))


@pytest.fixture(autouse=True)
def _no_collections():
    """One that happens to come before a capture would hide that an earlier step's autograd graph has been kept."""
    gc.disable()
    yield
    gc.enable()


def with_backward(model, scaler, optimizer, x):
    return step(model, scaler, optimizer, x, max_grad_norm=0.1)


def as_with_gradscaler(model, scaler, optimizer, x):
    optimizer.zero_grad()
    scaler.scale(model(x).square().mean()).backward()
    result = scaler.step(optimizer)
    scaler.update()
    return result


def accumulating(model, scaler, optimizer, x):
    optimizer.zero_grad()
    for part in x.chunk(2):
        scaler.backward(model(part).square().mean())
    return scaler.step(optimizer)


def without_the_scaler(model, scaler, optimizer, x):
    scaler.attach(optimizer)
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()


class Run:
    """Training whose batch, learning rate and loss scale all change, with an overflow on the way."""

    def __init__(self, mode, loop, make=lambda params, lr: torch.optim.AdamW(params, lr, capturable=True)):
        torch.manual_seed(0)
        self.model, self.scaler = mixed(mlp().cuda(), mode, capture=False, growth_interval=2)
        self.lr, self.x = torch.tensor(0.01).cuda(), BATCHES[0].cuda()
        self.optimizer, self.loop = make(self.model.parameters(), self.lr), loop
        self.graph = self.result = None

    def work(self):
        return self.loop(self.model, self.scaler, self.optimizer, self.x)

    def train(self, numbers, *, in_graph):
        history = []
        for number in numbers:
            overflows = number == 6 and self.loop is not without_the_scaler
            self.x.copy_(BATCHES[number] * (math.inf if overflows else 1))
            self.lr.fill_(0.01 / (1 + number))
            if not in_graph:
                result = self.work()
            elif self.graph is None:
                self.graph, result = self.graph, self.result = captured(self.work)
            else:
                self.graph.replay()
                result = self.result
            stats = {name: value for name, value in self.scaler.stats().items() if "/" not in name}
            history.append((weights(self.model).tolist(), stats, result is not None and result.skipped))
        return history


def warmed_up(*args):
    run = Run(*args)
    run.train(range(3), in_graph=False)
    return run


def assert_replays_match(*args):
    graphed, plain = warmed_up(*args), warmed_up(*args)
    for numbers, in_graph in ((range(3, 8), True), ([8], False), ([9], True)):
        assert graphed.train(numbers, in_graph=in_graph) == plain.train(numbers, in_graph=False)


@every_storage
def test_replays_are_ordinary_steps(mode):
    assert_replays_match(mode, with_backward)


@pytest.mark.parametrize(
    ("mode", "loop"),
    [(("O2", F16), as_with_gradscaler), (("half", F16), accumulating), (("half", BF16), without_the_scaler)],
)
def test_other_loops(mode, loop):
    assert_replays_match(mode, loop, lambda params, lr: torch.optim.SGD(params, lr, momentum=0.9))


def test_a_learning_rate_on_the_device_is_fused_and_equals_a_number():
    on_device = Run(("O2", BF16), with_backward)
    on_host = Run(("O2", BF16), with_backward, lambda params, lr: torch.optim.AdamW(params, lr.item()))
    assert on_device.train([0], in_graph=False) == on_host.train([0], in_graph=False)
    assert not on_device.scaler._general_paths()


@over([("O2", BF16), ("half", F16)])
def test_loads_and_edits_between_replays_reach_the_graph(mode):
    histories = []
    for in_graph in (True, False):
        run = warmed_up(mode, with_backward)
        saved = copy.deepcopy((run.model.state_dict(), run.scaler.state_dict()))
        run.train([3], in_graph=in_graph)
        run.model.load_state_dict(saved[0])
        run.scaler.load_state_dict(saved[1])
        state = run.model.state_dict()
        run.train([4], in_graph=in_graph)
        state["0.bias"].add_(1e-4)
        with ampfx.fp32_weights(run.model):
            run.model[2].weight.data += 1e-4
        histories.append(run.train([5], in_graph=in_graph))
    assert histories[0] == histories[1]


def backward_outside(run):
    run.scaler.backward(run.model(run.x).sum())
    return lambda: run.scaler.step(run.optimizer)


def with_a_new_optimizer(run):
    run.optimizer = torch.optim.SGD(run.model.parameters(), run.lr, momentum=0.9)
    return run.work


@pytest.mark.parametrize(
    ("make", "prepare", "message"),
    [
        (lambda params, lr: torch.optim.Adam(params, 0.01), lambda run: run.work, "capturable=True"),
        (lambda params, lr: torch.optim.Adagrad(params, 0.01), lambda run: run.work, "Only a fused step"),
        (torch.optim.SGD, backward_outside, "backward ran outside"),
        (torch.optim.SGD, with_a_new_optimizer, "has not stepped these weights"),
    ],
)
def test_a_step_that_cannot_be_replayed_is_refused_and_changes_nothing(make, prepare, message):
    run = warmed_up(("O2", F16), with_backward, make)
    work, before = prepare(run), (weights(run.model), run.scaler.state_dict())
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(ampfx.AmpfxError, match=message):
        work()
    torch.testing.assert_close((weights(run.model), run.scaler.state_dict()), before, rtol=0, atol=0)
    assert not run.work().skipped


def test_a_learning_rate_that_would_be_frozen_warns():
    run = warmed_up(("O1", BF16), with_backward, lambda params, lr: torch.optim.SGD(params, 0.01))
    with pytest.warns(UserWarning, match="learning rate is a number on the host"):
        captured(run.work)


@pytest.mark.filterwarnings("ignore:ampfx. a backward through an fp16 model")  # torch's warm-up has no scale.
@over([("O1", BF16), ("O2", F16), ("half", BF16)])
def test_gradients_accumulate_through_make_graphed_callables(mode):
    plain = mlp().cuda()
    model, scaler = mixed(copy.deepcopy(plain), mode, capture=False)
    model = torch.cuda.make_graphed_callables(model, (BATCHES[0].cuda(),))
    for batches in BATCHES[:6].cuda().chunk(2):
        model.zero_grad(), plain.zero_grad()
        for x in batches:
            scaler.backward(model(x).square().mean())
            plain(x).square().mean().backward()
        assert error(grads(model), grads(plain)) < 0.02
