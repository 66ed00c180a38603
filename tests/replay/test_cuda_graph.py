"""A function under `cuda_graph` must do what the function does. Each test runs one loop with and without it."""

import collections
import dataclasses
import gc
import math
import random
import time
import types
import warnings
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from kit import BF16, F16, MODES, every_storage, grads, mixed, mlp, over, weights
from torch import nn
from torch.optim import lr_scheduler
from watching import waits_in

import ampfx

pytestmark = pytest.mark.cuda
BATCHES = torch.randn(64, 4, 8, device="cpu", generator=torch.Generator("cpu").manual_seed(0))
both_dtypes = over(MODES[2:])


def batch(number, overflows=()):
    return BATCHES[number].cuda() * (math.inf if number in overflows else 1)


def compare(loop, mode=MODES[2], build=mlp, make=torch.optim.AdamW, capture=False, **options):
    """`loop(decorate, model, scaler, optimizer)` gives its history. This gives the replays, and the warnings."""
    found = []
    for decorate in (lambda function: function, ampfx.cuda_graph):
        torch.manual_seed(0), random.seed(0)
        model, scaler = mixed(build().cuda(), mode, capture=capture, growth_interval=3, **options)
        optimizer = make(model.parameters(), lr=0.01)
        replay = mock.patch.object(
            torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=torch.cuda.CUDAGraph.replay
        )
        with replay as replays, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            history = loop(decorate, model, scaler, optimizer)
        found.append((history, weights(model), grads(model), scaler.stats()))
    torch.testing.assert_close(found[1], found[0], rtol=0, atol=0, equal_nan=True)
    return replays.call_count, [str(each.message) for each in caught if str(each.message).startswith("ampfx")]


def assert_replayed(least, *args, **options):
    replays, said = compare(*args, **options)
    assert not said, said[0]
    assert replays >= least


def usual(model, scaler, optimizer, x):
    loss = model(x).square().mean()
    scaler.backward(loss)
    result = scaler.step(optimizer, max_grad_norm=0.1)
    optimizer.zero_grad()
    return loss, result


def as_with_gradscaler(model, scaler, optimizer, x):
    optimizer.zero_grad()
    scaler.scale(loss := model(x).square().mean()).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    result = scaler.step(optimizer)
    scaler.update()
    return loss, result


def accumulating(model, scaler, optimizer, x):
    optimizer.zero_grad(set_to_none=False)
    for part in x.chunk(2):
        scaler.scale(loss := model(part).square().mean()).backward()
    result = scaler.step(optimizer)
    scaler.update()
    return loss, result


def plainly(body, calls=9):
    def loop(decorate, model, scaler, optimizer):
        step, scheduler = decorate(body), lr_scheduler.OneCycleLR(optimizer, 0.1, 20)
        results = [(step(model, scaler, optimizer, batch(at, [6])), scheduler.step())[0] for at in range(calls)]
        return [(loss.detach(), result.skipped, result.grad_norm) for loss, result in results]

    return loop


@every_storage
def test_replays_follow_a_scheduler_and_skip_and_their_results_stay_valid(mode):
    assert_replayed(6, plainly(usual), mode)


@pytest.mark.parametrize("body", [as_with_gradscaler, accumulating])
@both_dtypes
def test_other_spellings(body, mode):
    assert_replayed(6, plainly(body), mode, make=lambda params, lr: torch.optim.SGD(params, lr, momentum=0.9))


@pytest.mark.parametrize("spelling", ["backward", "scale"])
@over([MODES[2], MODES[3], ("half", F16)])
def test_accumulation_over_calls_and_shapes(spelling, mode):
    def loop(decorate, model, scaler, optimizer):
        @decorate
        def step(x, *, updates):
            loss = model(x).square().mean()
            scaler.backward(loss) if spelling == "backward" else scaler.scale(loss).backward()
            if updates:
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()

        for at in range(30):
            step(batch(at, [21])[: 2 + at % 2], updates=at % 3 == 2)

    assert_replayed(11, loop, mode, make=torch.optim.SGD)


@both_dtypes
def test_a_step_outside_sees_an_overflow_that_clipping_has_hidden(mode):
    def loop(decorate, model, scaler, optimizer):
        backward = decorate(lambda x: scaler.backward(model(x).square().mean() * x[0, 0].abs()))
        for at in range(7):
            x = batch(at)
            x[0, 0] = 1e4 if at == 5 else 1
            backward(x)
            nn.utils.clip_grad_value_(model.parameters(), 0.1)
            scaler.step(optimizer)
            optimizer.zero_grad()

    assert_replayed(4, loop, mode)


def test_schedulers_inside_and_several_optimizers():
    def loop(decorate, model, scaler, _):
        first, second = torch.optim.AdamW(model[0].parameters()), torch.optim.SGD(model[2].parameters(), 0.1)
        parts = [lr_scheduler.LinearLR(first, total_iters=4), lr_scheduler.CosineAnnealingLR(first, 20)]
        schedulers = lr_scheduler.SequentialLR(first, parts, [9]), lr_scheduler.ExponentialLR(second, 0.9)

        @decorate
        def step(x):
            for part in x.chunk(2):
                scaler.backward(model(part).square().mean())
                scaler.step([first, second], max_grad_norm=0.1)
                model.zero_grad()
                for scheduler in schedulers:
                    scheduler.step()

        return [(step(batch(at)), [each.get_last_lr() for each in schedulers]) for at in range(7)]

    assert_replayed(4, loop)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_dropout_batchnorm_and_a_compiled_model(backend):
    def loop(decorate, model, scaler, optimizer):
        return plainly(usual, 6)(
            decorate, torch.compile(model, backend=backend) if backend else model, scaler, optimizer
        )

    def build():
        return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.5), nn.Linear(16, 4))

    assert_replayed(3, loop, build=build, capture=True)


@pytest.mark.parametrize("kind", ["Bert", "Llama"])
def test_masks_and_labels_that_differ_from_those_of_the_capture(kind):
    import transformers as hf

    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = getattr(hf, f"{kind}Config")(vocab_size=40, use_cache=False, attention_probs_dropout_prob=0, **sizes)

    def loop(decorate, model, scaler, optimizer):
        @decorate
        def step(inputs):
            output = model(**inputs)
            scaler.backward(output.loss)
            return output

        outputs = []
        for length in (8, 8, 8, 8, 8, 8, 3, 5):
            ids, mask = torch.randint(40, (2, 8)), torch.arange(8) < torch.tensor([[8], [length]])
            inputs = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}
            outputs.append(step(hf.BatchEncoding(inputs).to("cuda")))
            model.zero_grad()
        return [(each.loss.detach(), each.logits.detach() + 0) for each in outputs[-2:]]

    model = hf.BertForMaskedLM if kind == "Bert" else hf.LlamaForCausalLM
    assert_replayed(5, loop, build=lambda: model(config), capture=True)


WEIGHT = 1.0


@dataclasses.dataclass(slots=True)
class Options:
    gain: float = 1.0


class Scaled(nn.Module):
    power = 2

    def forward(self, x):
        return self.weighted(x**self.power)

    def weighted(self, x):
        return x * WEIGHT


def reload(run):
    run.optimizer.load_state_dict(run.optimizer.state_dict() | {"state": {}})


CHANGES = {
    "global": lambda run: globals().update(WEIGHT=3.0),
    "class attribute": lambda run: setattr(Scaled, "power", 4),
    "slot": lambda run: setattr(run.options, "gain", 2.0),
    "item": lambda run: run.table.update(gain=2.0),
    "tensor": lambda run: setattr(run, "offset", torch.ones(()).cuda()),
    "tensor on the host": lambda run: run.on_host.fill_(2),
    "eval": lambda run: run.model.eval(),
    "frozen": lambda run: run.model[0].requires_grad_(False),
    "moved": lambda run: setattr(run.model[0].weight, "data", run.model[0].weight.data * 2),
    "module hook": lambda run: run.model[0].register_forward_hook(lambda module, args, out: out * 2),
    "tensor hook": lambda run: run.model[0].weight.register_hook(torch.neg),
    "optimizer state": reload,
    "optimizer option": lambda run: run.optimizer.param_groups[0].update(maximize=True, weight_decay=0.5),
    "rule": lambda run: run.scaler.set_growth_factor(4),
    "scale": lambda run: (run.scaler.update(), run.scaler.update(2.0)),
    "seed": lambda run: torch.manual_seed(5),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_replay_is_never_stale(change, monkeypatch):
    class Run:
        def __init__(self, model, scaler, optimizer):
            self.model, self.scaler, self.optimizer = model, scaler, optimizer
            self.options, self.table, self.step = Options(), {"gain": 1.0}, 0
            self.offset, self.on_host = torch.zeros(()).cuda(), torch.ones(())

        def train(self, x):
            loss = Scaled()(self.model(x + self.offset)).mean() * self.options.gain * self.table["gain"] * self.on_host
            self.scaler.backward(loss)
            self.scaler.step(self.optimizer)
            self.optimizer.zero_grad()

    def loop(decorate, *parts):
        monkeypatch.setitem(globals(), "WEIGHT", 1.0), monkeypatch.setattr(Scaled, "power", 2)
        run, train = Run(*parts), decorate(Run.train)
        for run.step in range(9):
            if run.step == 4:
                CHANGES[change](run)
            train(run, batch(run.step))

    mode = MODES[3] if change in ("rule", "scale") else MODES[2]
    assert_replayed(3, loop, mode, build=lambda: mlp().append(nn.Dropout(0.5)))


def test_evaluation_between_replays_needs_no_new_capture():
    def loop(decorate, model, scaler, optimizer):
        step, history = decorate(lambda x: usual(model.train(), scaler, optimizer, x)[0]), []
        for at in range(10):
            history.append(step(batch(at)).detach())
            if at in (4, 7):
                history.append(model.eval()(batch(0)).detach())
        return history

    assert_replayed(5, loop, build=lambda: mlp().append(nn.Dropout(0.5)))


def waits(loss, state):
    return loss * (loss.item() > 0)


def waits_in_a_library(loss, state):
    return state.wait() or loss


def counts(loss, state):
    state.count += 1
    return loss / state.count


def logs(loss, state):
    return state.log.append(loss.detach()) or loss


def draws(loss, state):
    return loss * random.random()


def draws_from_its_own(loss, state):
    return loss * state.generator.random()


def draws_in_torch(loss, state):
    return loss * torch.rand((), device="cpu")


def takes_next(loss, state):
    return loss * next(state.numbers)


def reads_the_clock(loss, state):
    return loss * (time.time() > 0)


def reads_the_rate(loss, state):
    return loss * state.optimizer.param_groups[0]["lr"]


@pytest.mark.parametrize(
    "extra",
    [
        waits,
        waits_in_a_library,
        counts,
        logs,
        draws,
        draws_from_its_own,
        draws_in_torch,
        takes_next,
        reads_the_clock,
        reads_the_rate,
    ],
)
def test_what_cannot_be_captured_runs_with_one_warning_that_names_the_line(extra):
    def loop(decorate, model, scaler, optimizer):
        state = types.SimpleNamespace(count=0, log=[], wait=torch.cuda.synchronize, optimizer=optimizer)
        state.numbers, state.generator = iter(range(20)), random.Random(0)
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.9)

        @decorate
        def step(x):
            scaler.scale(model(x).square().mean()).backward()
            scheduler.step()
            loss = extra(F.dropout(model(x)).square().mean(), state)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

        for at in range(12):
            step(batch(at))
        return state.log

    replays, (said,) = compare(loop, MODES[3], make=torch.optim.SGD)
    assert replays == 0
    assert "step runs without a CUDA graph, because of " + __file__ in said
    if extra not in (counts, logs, reads_the_rate):
        assert f":{extra.__code__.co_firstlineno + 1} " in said


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda model, scaler, optimizer, x: usual(model, scaler, optimizer, x.mul_(2))[0], "changes an argument"),
        (lambda model, scaler, optimizer, x: model(x), "needs a gradient"),
        (lambda model, scaler, optimizer, x: [scaler.backward(model(x).sum()), optimizer.step()], "SGD's own"),
        (lambda model, scaler, optimizer, x: scaler.step(optimizer).skipped, "waits for the device"),
        (lambda model, scaler, optimizer, x: x.cpu(), "waits"),
    ],
)
def test_other_obstacles(body, message):
    def loop(decorate, *parts):
        step = decorate(body)
        return [(step(*parts, x := batch(at)), x) for at in range(6)]

    replays, (said,) = compare(loop, make=torch.optim.SGD)
    assert (replays, message in said) == (0, True), said


def test_an_optimizer_that_is_not_fused_runs_as_it_is():
    replays, (said,) = compare(plainly(usual, 6), make=torch.optim.RMSprop)
    assert (replays, "scaler.step(optimizer, max_grad_norm=0.1)" in said) == (0, True)


def test_the_shapes_are_bounded_and_a_number_that_changes_is_named():
    x, double = torch.arange(40.0).cuda(), ampfx.cuda_graph(lambda x, times=2: x * times)
    with pytest.warns(UserWarning, match="it has 16 graphs") as caught:
        assert all(torch.equal(double(x[:size]), x[:size] * 2) for size in range(2, 22) for _ in range(4))
    assert len(caught) == 1
    scaled = ampfx.cuda_graph(lambda x, times: x * times)
    with pytest.warns(UserWarning, match="pass a number that changes as a CUDA tensor"):
        assert all(torch.equal(scaled(x, times), x * times) for times in range(40))


def test_arguments_of_any_layout_and_container():
    pair = collections.namedtuple("pair", "one other")
    add = ampfx.cuda_graph(lambda given, *, more: {"sum": given.one + given.other + more["x"], "same": given.one})
    for at in range(5):
        x = batch(at)
        for one, other in ((x[:, :-1], x[:, 1:]), (x.t(), x[0, :4].expand(8, 4)), (x, x), (x, -x)):
            got = add(pair(one, other), more={"x": one})
            assert torch.equal(got["sum"], one + other + one)
            assert torch.equal(got["same"], one)


@both_dtypes
def test_replays_do_not_wait_and_endless_skips_raise(mode):
    model, _ = mixed(mlp().cuda(), mode)
    model, scaler = ampfx.transform(
        ampfx.restore(model), "O2", dtype=mode[1], scaler=ampfx.Scaler(None, 8, max_skipped=3)
    )
    optimizer, step = torch.optim.AdamW(model.parameters()), ampfx.cuda_graph(usual)
    good, bad = batch(0), batch(1, [1])
    for _ in range(4):
        step(model, scaler, optimizer, good)
    assert waits_in(lambda: step(model, scaler, optimizer, good)) == 0
    before = weights(model)
    with pytest.raises(ampfx.NonFiniteError, match="The loss itself is not finite"):  # noqa: PT012
        for _ in range(4):
            step(model, scaler, optimizer, bad)
            torch.cuda.synchronize()
    assert torch.equal(weights(model), before)


def test_a_methods_graphs_end_with_its_object():
    class Run:
        def __init__(self):
            self.model, self.scaler = mixed(mlp().cuda(), ("O2", BF16))
            self.optimizer = torch.optim.AdamW(self.model.parameters())

        @ampfx.cuda_graph
        def step(self, x):
            return usual(self.model, self.scaler, self.optimizer, x)

    run = Run()
    for at in range(5):
        run.step(batch(at))
    weight = weakref.ref(run.model[0].weight)
    del run
    gc.collect(), gc.collect()
    assert weight() is None


def test_slices_of_data_sets_of_several_sizes_need_no_new_capture_of_the_model():
    def loop(decorate, model, scaler, optimizer):
        with torch.no_grad():  # At its next capture, Dynamo guards on the size of a slice's base.
            model(BATCHES[:3].cuda()[1])
        step = decorate(lambda x: usual(model, scaler, optimizer, x)[0].detach())
        return [step(x) for x in BATCHES[:7].cuda()]

    assert_replayed(4, loop, capture=True)
