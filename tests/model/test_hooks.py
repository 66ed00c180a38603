"""A hook on a tensor that a model has given out acts as it does in fp32. In fp16 it is told of the loss scale."""

import copy

import pytest
import torch
import torch.nn.functional as F
from kit import BF16, F16, Net, both_ways, error, grads, mixed, mlp
from torch import nn

pytestmark = pytest.mark.each_device
X, Y = torch.randn(6, 8), torch.randint(4, (6,))


def with_loss(m, x):
    logits = m.body(x)
    return F.cross_entropy(logits, Y), logits


def widened_on_the_way(m, x):
    hidden = m.body(x).float()
    return F.cross_entropy(m.head(hidden), Y), hidden


def each_model(forward, capture=True):
    plain = Net(forward, body=mlp(), head=nn.Linear(4, 4))
    return mixed(copy.deepcopy(plain), ("O1", BF16), capture)[0], plain


@both_ways
@pytest.mark.parametrize("forward", [with_loss, widened_on_the_way])
@pytest.mark.parametrize("share", [0, 0.01], ids=["its loss alone", "and the user's"])
def test_a_hook_on_a_returned_activation_acts_on_the_whole_gradient(forward, share, capture):
    models, seen = each_model(forward, capture), []
    for each in models:
        loss, out = each(X)
        out.register_hook(lambda grad: grad.clamp(-0.02, 0.02) * torch.arange(4.0))
        out.register_hook(seen.append)
        out.register_hook(torch.neg).remove()
        (loss + share * out.sum() if share else loss).backward()
    assert [each.dtype for each in seen] == [torch.float32] * 2
    assert error(*seen) < 0.02
    assert error(*map(grads, models)) < 0.02


def test_a_returned_activation_retains_the_whole_gradient():
    found = []
    for each in each_model(with_loss):
        loss, logits = each(X)
        logits.retain_grad()
        for total in (loss, loss + logits.square().mean(), logits.mean()):
            total.backward(retain_graph=True)
        found.append(logits.grad)
    assert error(*found) < 0.02


@both_ways
@pytest.mark.parametrize(
    "watch",
    [
        lambda model, kept: kept.register_hook(torch.neg),
        lambda model, kept: kept.retain_grad(),
        lambda model, kept: model[0].weight.register_hook(lambda grad: grad.clamp(-1, 1)),
        lambda model, kept: model[0].weight.register_post_accumulate_grad_hook(lambda weight: None),
    ],
    ids=["activation", "retained", "weight", "accumulated"],
)
def test_in_fp16_any_hook_is_told_that_it_sees_scaled_gradients(watch, capture):
    (model, scaler), kept = mixed(mlp(), ("O1", F16), capture), []
    model[1].register_forward_hook(lambda module, args, out: kept.append(out))
    scaler.backward(model(X).sum())
    kept.clear()
    loss = model(X).sum() + model(X).sum()
    watch(model, kept[0])
    with pytest.warns(UserWarning, match="multiplied by the loss scale"):
        scaler.backward(loss)
