"""A step that is interrupted, or handed damaged tensors, leaves gradients, scale and weights consistent."""

import copy
import itertools
import signal

import pytest
import torch
from kit import (
    BF16,
    F16,
    error,
    fp16_modes,
    grads,
    mixed,
    mlp,
    over,
    same_as_fp32,
    sees_scaled_gradients,
    step,
    weights,
)
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import ampfx
from ampfx.kernels.step._select import DeviceKernels

X = torch.randn(16, 8)


def out_of_memory(grad):
    raise torch.OutOfMemoryError


@fp16_modes
@pytest.mark.each_device
@sees_scaled_gradients
@pytest.mark.parametrize("backward", [lambda s, loss: s.backward(loss), lambda s, loss: s.scale(loss).backward()])
@pytest.mark.parametrize("is_partial", [False, True])
def test_gradients_stay_true_after_a_backward_raises(backward, is_partial, mode):
    def run(prepare):
        model, scaler = prepare(mlp())
        before = weights(model)
        backward(scaler, model(X).square().mean())
        hidden = model[1](model[0](X))
        out = model[2](hidden)
        (hidden if is_partial else out).register_hook(out_of_memory)
        with pytest.raises(torch.OutOfMemoryError):
            backward(scaler, out.square().mean())
        scaler.step(torch.optim.SGD(model.parameters(), 0.1))
        return [weights(model) - before]

    same_as_fp32(run, mode, capture=False, init_scale=256.0)


class FailsAt(TorchDispatchMode):
    """A mode that runs out of memory at one allocation."""

    def __init__(self, number):
        super().__init__()
        self.left = number

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func._schema.is_mutable and not func.is_view:
            self.left -= 1
            if self.left == -1:
                raise torch.OutOfMemoryError
        return func(*args, **kwargs or {})


@over([("O1", F16), ("half", F16), ("half", BF16)])
@pytest.mark.parametrize("make", [torch.optim.Adam, torch.optim.Adagrad])
def test_a_step_that_runs_out_of_memory_anywhere_is_taken_whole_or_not_at_all(make, mode):
    plain = nn.Linear(8, 4)

    def ready():
        model, scaler = mixed(copy.deepcopy(plain), mode, capture=False)
        optimizer = make(model.parameters(), 0.01)
        step(model, scaler, optimizer, X)
        optimizer.zero_grad()
        scaler.scale(model(X).square().mean()).backward()
        return model, scaler, optimizer

    model, scaler, optimizer = ready()
    before = weights(model)
    scaler.step(optimizer)
    want = weights(model), grads(model), scaler.get_scale()
    for number in itertools.count():
        model, scaler, optimizer = ready()
        try:
            with FailsAt(number) as fault:
                scaler.step(optimizer)
        except torch.OutOfMemoryError:
            if torch.equal(weights(model), before):
                scaler.step(optimizer)
        if make is torch.optim.Adam:  # Another optimizer's own step may stop between two of its writes.
            assert torch.equal(weights(model), want[0]), number
        assert torch.equal(grads(model), want[1]), number
        assert scaler.get_scale() == want[2]
        if fault.left >= 0:
            break
    assert number > 1


@pytest.fixture
def _ctrl_c_raises():
    """A shell starts its background jobs with the signal ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.each_device
@pytest.mark.usefixtures("_ctrl_c_raises")
def test_ctrl_c_waits_for_the_end_of_the_step(monkeypatch):
    def stepped(is_interrupted):
        torch.manual_seed(0)
        model = mlp()
        model, scaler = ampfx.transform(
            model, "O2", master_weights=False, dtype=F16, keep_fp32=["2"], scaler=ampfx.Scaler(init_scale=8)
        )
        optimizer, update = torch.optim.Adam(model.parameters()), DeviceKernels.update
        if not is_interrupted:
            step(model, scaler, optimizer, X)
            return weights(model)

        def interrupted(*args):
            update(*args)
            monkeypatch.setattr(DeviceKernels, "update", update)
            signal.raise_signal(signal.SIGINT)

        monkeypatch.setattr(DeviceKernels, "update", interrupted)
        with pytest.raises(KeyboardInterrupt):
            step(model, scaler, optimizer, X)
        return weights(model)

    assert torch.equal(stepped(False), stepped(True))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


DAMAGE = {
    "a missing moment": lambda state: state.pop("exp_avg_sq"),
    "an empty count": lambda state: state.update(step=torch.zeros(0)),
    "another shape": lambda state: state.update(exp_avg=torch.zeros(3)),
    "freed memory": lambda state: state["exp_avg"].untyped_storage().resize_(0),
}


@pytest.mark.each_device
@pytest.mark.parametrize("name", DAMAGE)
def test_damaged_optimizer_state_is_refused(name):
    model, scaler = mixed(mlp(), ("O2", BF16), capture=False)
    optimizer = torch.optim.Adam(model.parameters())
    step(model, scaler, optimizer, X)
    DAMAGE[name](optimizer.state[model[2].weight])
    before = weights(model)
    with pytest.raises(ampfx.AmpfxError, match="state"):
        step(model, scaler, optimizer, X)
    assert torch.equal(weights(model), before)


@pytest.mark.parametrize("unpack", [torch.Tensor.float, lambda saved: saved.float().mT.contiguous().mT])
def test_a_kernel_checks_the_saved_tensors_that_a_hook_gives_back(unpack):
    def run(prepare):
        model, scaler = prepare(nn.Sequential(nn.Linear(128, 128), nn.LayerNorm(128), nn.GELU(), nn.Linear(128, 128)))
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: unpack(t) if t.ndim > 1 else t):
            loss = model(torch.randn(512, 128)).square().mean()
        scaler.backward(loss)
        return [grads(model)]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ampfx._hardware.is_native", lambda device, dtype: False)  # torch's own half kernels refuse it.
        same_as_fp32(run, ("O1", BF16))


@fp16_modes
def test_a_hook_that_would_see_scaled_gradients_warns(mode):
    model, scaler = mixed(mlp(), mode, capture=False)
    model[2].register_full_backward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="multiplied by the loss scale"):
        scaler.backward(model(X).square().mean())


@fp16_modes
def test_autograd_grad_warns_only_where_it_would_underflow(mode):
    model, scaler = mixed(mlp(), mode, capture=False)
    plain = ampfx.restore(copy.deepcopy(model))
    got, want = (torch.autograd.grad(net(X).sum(), net[2].weight)[0] for net in (model, plain))
    assert error(got, want) < 0.01
    with pytest.warns(UserWarning, match="underflow"):
        torch.autograd.grad(1e-6 * model(X).mean(), model[2].weight)
    assert scaler.get_scale() == 8


def test_the_state_of_a_disabled_gradscaler_loads():
    scaler = ampfx.Scaler(init_scale=1024)
    scaler.load_state_dict(torch.amp.GradScaler("cpu", enabled=False).state_dict())
    assert scaler.get_scale() == 1024
