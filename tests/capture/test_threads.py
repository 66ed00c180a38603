"""Threads that call models at once, as DataParallel's do. Each race is forced, and not left to luck."""

import concurrent.futures
import contextlib
import logging
import threading
import warnings

import pytest
import torch
from kit import BF16, F16, Net, both_ways, grads, mixed, mlp
from torch import nn
from torch.utils.checkpoint import checkpoint

import ampfx
from ampfx.capture import _manager


@pytest.fixture(autouse=True, scope="module")
def _first_capture_in_the_main_thread():
    """Or torch 2.11 crashes once the thread has ended: https://github.com/pytorch/pytorch/pull/178950"""
    ampfx.transform(mlp())[0](torch.randn(4, 8))


def in_two_threads(work):
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        return list(pool.map(work, range(2)))


def meeting_at(function):
    """`function`, of which the first two calls overlap."""
    barrier, tickets = threading.Barrier(2), iter(range(2))

    def meet(*args, **kwargs):
        if next(tickets, None) is not None:
            barrier.wait(60)
        return function(*args, **kwargs)

    return meet


@contextlib.contextmanager
def another_thread_capturing():
    inside, done = threading.Event(), threading.Event()

    def slow_backend(graph, inputs):
        inside.set()
        done.wait(60)
        return graph.forward

    thread = threading.Thread(target=ampfx.transform(mlp(), backend=slow_backend)[0], args=(torch.randn(4, 8),))
    thread.start()
    try:
        assert inside.wait(60)
        yield
    finally:
        done.set()
        thread.join()


@pytest.mark.parametrize(("is_compiled", "made"), [(False, "_new_start"), (True, "_new_start"), (True, "_Target")])
def test_first_calls_at_once_lose_no_graph(is_compiled, made, monkeypatch):
    graphs, inputs = [], [torch.randn(4, 8), torch.randn(2, 4, 8)]

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    model, _ = ampfx.transform(mlp(), "O2", **{} if is_compiled else {"backend": backend})
    model = torch.compile(model, backend=backend) if is_compiled else model
    monkeypatch.setattr(_manager, made, meeting_at(getattr(_manager, made)))
    in_two_threads(lambda at: model(inputs[at]))
    for x in inputs:
        model(x)
    assert len(graphs) == 2


def test_a_capture_changes_nothing_that_another_thread_sees():
    model, scaler = mixed(mlp(), ("O2", F16), capture=False)
    scaler.backward(model(torch.randn(4, 8)).square().mean())
    before, records = grads(model), []
    handler = logging.Handler()
    handler.emit = records.append
    logger = logging.getLogger("torch.of_the_test")
    logger.addHandler(handler)
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        try:
            with another_thread_capturing():
                seen = grads(model)
                logger.warning("heard")
                warnings.warn("heard", stacklevel=1)
        finally:
            logger.removeHandler(handler)
    assert torch.equal(seen, before)
    assert [record.msg for record in records] == ["heard"]
    assert "heard" in [str(each.message) for each in told]


@both_ways
@pytest.mark.parametrize("is_native", [True, False], ids=["native", "emulated"])
def test_a_checkpoint_replays_what_ran_during_another_threads_capture(is_native, capture, monkeypatch):
    monkeypatch.setattr("ampfx._hardware.is_native", lambda device, dtype: is_native)
    block = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 64))
    plain = Net(lambda m, x: checkpoint(m.block, x, use_reentrant=False), block=block)
    (model, scaler), x = mixed(plain, ("O2", BF16), capture), torch.randn(512, 64)
    scaler.backward(model(x).square().mean())
    alone = grads(model)
    model.zero_grad()
    with another_thread_capturing():
        loss = model(x).square().mean()
    scaler.backward(loss)
    assert torch.equal(grads(model), alone)


def test_first_calls_at_once_leave_no_hook_behind(monkeypatch):
    model, _ = mixed(mlp(), ("O1", F16), capture=False)
    is_inside, done, weight = threading.Event(), threading.Event(), model[0].weight

    def register(hook):
        if not is_inside.is_set():
            is_inside.set()
            done.wait(60)
        hooks.append(hook)
        return torch.Tensor.register_post_accumulate_grad_hook(weight, hook)

    def work(at):
        assert not at or is_inside.wait(60)
        model(torch.randn(4, 8))
        done.set()

    hooks = []
    monkeypatch.setattr(weight, "register_post_accumulate_grad_hook", register)
    in_two_threads(work)
    assert len(hooks) == 1
