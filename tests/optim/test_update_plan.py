"""A step validates and plans first, keeps its plan, and changes nothing until it cannot fail."""

import collections
import copy
import gc
import itertools
import sys
import weakref

import pytest
import torch
from kit import BF16, F16, HALF_WEIGHTS, MODES, error, every_storage, grads, mixed, mlp, over, step, weights

import ampfx
from ampfx.optim import _update_plan

pytestmark = pytest.mark.each_device


def trained(mode, steps=2):
    model, scaler = mixed(mlp(), mode, capture=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for _ in range(steps):
        step(model, scaler, optimizer, torch.randn(4, 8))
    return model, scaler, optimizer


@every_storage
def test_tensors_are_validated_once(mode, monkeypatch):
    model, scaler, optimizer = trained(mode, steps=1)
    monkeypatch.setattr(_update_plan, "_why_not_tensors", lambda operands: pytest.fail("it planned again"))
    before = weights(model)
    optimizer.param_groups[0]["lr"] = 0.0
    step(model, scaler, optimizer, torch.randn(4, 8))
    assert torch.equal(weights(model), before)


@pytest.mark.cpu  # Triton's interpreter is all Python calls.
@pytest.mark.parametrize(
    ("mode", "spelling"),
    [
        *itertools.product(MODES[2:] + HALF_WEIGHTS, ["backward", "scale"]),
        *itertools.product(MODES[2:], ["accumulated"]),
    ],
)
def test_a_warm_backward_and_step_make_two_python_calls_for_a_tensor_at_most(mode, spelling):
    def calls_for(count):
        model, scaler = mixed(torch.nn.ParameterList(torch.randn(4) for _ in range(count)), mode)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            losses, calls = [torch.stack(list(model)).float().sum() for _ in range(1 + (spelling == "accumulated"))], []
            sys.setprofile(lambda frame, event, _, calls=calls: event == "call" and calls.append(frame.f_code.co_name))
            try:
                for loss in losses:
                    scaler.scale(loss).backward() if spelling == "scale" else scaler.backward(loss)
                scaler.step(optimizer, max_grad_norm=1.0)
                scaler.update()
            finally:
                sys.setprofile(None)
        return collections.Counter(calls)

    more = calls_for(30) - calls_for(10)
    assert more.total() <= 2 * 20 * (1 + (spelling == "accumulated")), more


def transposed(tensor):
    return tensor.t().contiguous().t()


def moment(optimizer):
    return optimizer.state[optimizer.param_groups[0]["params"][0]]


CHANGES = {
    "a moment's layout": lambda m, o: moment(o).update(exp_avg=transposed(moment(o)["exp_avg"])),
    "a moment's dtype, in place": lambda m, o: setattr(moment(o)["exp_avg"], "data", moment(o)["exp_avg"].double()),
    "state on the host": lambda m, o: moment(o).update({name: value.cpu() for name, value in moment(o).items()}),
    "a count as a number": lambda m, o: moment(o).update(step=int(moment(o)["step"])),
    "a weight's layout": lambda m, o: setattr(m[0].weight, "data", transposed(m[0].weight.data)),
    "a gradient's layout": lambda m, o: setattr(m[0].weight, "grad", transposed(m[0].weight.grad)),
    "the order of the weights": lambda m, o: o.param_groups[0]["params"].reverse(),
}


@over([("O1", F16), ("O2", BF16)])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_under_the_plan_is_noticed(change, mode):
    results = []
    for changed in (True, False):
        torch.manual_seed(0)
        model, scaler, optimizer = trained(mode)
        optimizer.zero_grad()
        scaler.scale(model(torch.randn(4, 8)).square().mean()).backward()
        if changed:
            CHANGES[change](model, optimizer)
        scaler.step(optimizer)
        results.append(weights(model))
    assert error(*results) < 1e-6


def test_the_plan_keeps_no_state_alive():
    _, _, optimizer = trained(("O2", BF16))
    reference = weakref.ref(moment(optimizer)["exp_avg"])
    optimizer.state.clear()
    gc.collect()
    assert reference() is None


def out_of_memory(*args, **kwargs):
    raise torch.OutOfMemoryError("out of memory")


@over([("O1", F16), ("half", F16)])
@pytest.mark.parametrize("fault", ["state of another shape", "no memory for state"])
def test_a_step_that_is_refused_changes_nothing_and_can_be_taken_again(fault, mode, monkeypatch):
    results = []
    for fails in (True, False):
        torch.manual_seed(0)
        model, scaler, optimizer = trained(mode, steps=0)
        scaler.scale(model(torch.randn(4, 8)).square().mean()).backward()
        if fails:
            with monkeypatch.context() as patch:
                if fault == "no memory for state":
                    patch.setattr(torch, "zeros_like", out_of_memory)
                else:
                    optimizer.state[model[2].bias] = {"exp_avg": torch.zeros(9)}
                before = weights(model), grads(model), copy.deepcopy(optimizer.state_dict()["state"])
                with pytest.raises((ampfx.AmpfxError, torch.OutOfMemoryError), match=r"shape|memory"):
                    scaler.step(optimizer)
            torch.testing.assert_close(
                (weights(model), grads(model), optimizer.state_dict()["state"]), before, rtol=0, atol=0
            )
            optimizer.state.clear()
        results.append((scaler.step(optimizer).grad_norm, weights(model), grads(model)))
    torch.testing.assert_close(*results, rtol=0, atol=0)
