"""`explain` says where the memory goes, and what each option would save."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from kit import BF16, Net, both_ways
from test_recompute import Block, saved_bytes
from torch import nn
from torch.utils.checkpoint import checkpoint

import ampfx
from ampfx.optimizers import AdamW8bit

X, Y = torch.randn(512, 32), torch.randint(600, (512,))


def language_model(run=lambda layers, x: layers(x)):
    def forward(m, x, y):
        logits = m.head(run(m.layers, x))
        return F.cross_entropy(logits, y), logits

    torch.manual_seed(0)
    return Net(forward, layers=nn.Sequential(Block(), Block()), head=nn.Linear(32, 600))


def memory_of(model, **options):
    ampfx.transform(model, "O2", dtype=BF16, **options)
    return ampfx.explain(model, (X, Y)).memory


@pytest.mark.parametrize("kind", [torch.optim.AdamW, AdamW8bit])
def test_the_parts_are_those_that_a_step_leaves(kind):
    model, scaler = ampfx.transform(language_model(), "O2", dtype=BF16)
    model.layers[0].requires_grad_(False)
    before = ampfx.explain(model, (X, Y)).memory
    optimizer = kind(trained := [each for each in model.parameters() if each.requires_grad])
    scaler.backward(model(X, Y)[0])
    assert before.gradients == sum(each.grad.nbytes for each in trained)
    scaler.step(optimizer)
    state = sum(each.nbytes for own in optimizer.state.values() for each in own.values() if each.ndim)
    assert before.weights == sum(each.nbytes for each in model.parameters())
    assert before.masters == 0
    assert before.optimizer - before.savings["AdamW8bit"] * (kind is AdamW8bit) == pytest.approx(state, rel=0.01)
    after = ampfx.explain(model, (X, Y)).memory
    assert (after.optimizer, "AdamW8bit" in after.savings) == (state, kind is not AdamW8bit)


@both_ways
def test_activations_are_those_that_backward_keeps(capture):
    model = language_model()
    memory = memory_of(model, capture=capture)
    assert memory.activations == pytest.approx(saved_bytes(model, X, Y), rel=0.01)
    assert {"", "layers.*"} <= set(memory.modules)


def test_a_checkpoint_counts_with_its_inputs_alone():
    model = language_model(lambda layers, x: checkpoint(layers, x, use_reentrant=False))
    assert memory_of(model).activations == pytest.approx(saved_bytes(model, X, Y), rel=0.01)


def test_the_options_save_about_what_was_foretold():
    plain = language_model()
    before = memory_of(copy.deepcopy(plain))
    assert before.savings["lazy_logits=True"] == 512 * 600 * (4 + 2)
    assert "lazy_logits=True" not in memory_of(copy.deepcopy(plain), lazy_logits=True).savings
    after = memory_of(plain, activation_memory=0.5)
    assert after.activations == pytest.approx(saved_bytes(plain, X, Y), rel=0.01)
    assert before.activations - after.activations == pytest.approx(before.savings["activation_memory=0.5"], rel=0.3)


def test_it_is_in_the_table_and_the_json():
    plan = ampfx.explain(ampfx.transform(language_model(), "O2", dtype=BF16)[0], (X, Y))
    assert "would save: lazy_logits=True 1.8 MiB, AdamW8bit " in str(plan)
    assert json.loads(plan.to_json())["memory"]["activations"] == plan.memory.activations
