"""Once the parts of a graph run from tapes, all that a user can see must stay as it was, to the bit."""

import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from kit import BF16, F16, Net, falls_back, flat, grads, mixed
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from ampfx.capture import _planned_graph, _taped_part

pytestmark = pytest.mark.cuda
WARM = 3  # The calls before the first taped one, with the two counts below.


@pytest.fixture(autouse=True)
def _soon(monkeypatch):
    monkeypatch.setattr(_planned_graph, "_RUNS_BEFORE_CUTTING", 1)
    monkeypatch.setattr(_taped_part, "_CALLS_BEFORE_RECORDING", 2)


def compare(plain, usual, then=None, mode=("O2", BF16), is_taped=True):
    """Each of `usual` and `then` takes the model and its scaler, and gives some tensors."""
    found = []
    for runs in (1, 1000):
        model, scaler = mixed(copy.deepcopy(plain).cuda(), mode)
        torch.manual_seed(0)
        apply = mock.patch.object(_taped_part._TapeNode, "apply", side_effect=_taped_part._TapeNode.apply)
        with mock.patch.object(_planned_graph, "_RUNS_BEFORE_CUTTING", runs), apply as nodes:
            for _ in range(WARM + 1):
                model.zero_grad()
                seen = usual(model, scaler)
            assert is_taped is None or nodes.called == (is_taped and runs == 1)
            seen = seen, (then or usual)(model, scaler)
        found.append(
            (seen, grads(model), [each.grad is None for each in model.parameters()], torch.rand(2, device="cuda"))
        )
    torch.testing.assert_close(*found, rtol=0, atol=0)


def language_model(kind):
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 128}
    if kind == "wide BERT":  # For the Triton layers.
        return hf.BertForMaskedLM(hf.BertConfig(vocab_size=9, **sizes | {"hidden_size": 512, "num_hidden_layers": 1}))
    if kind == "GPT-2":
        return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=9, n_embd=64, n_layer=2, n_head=2, use_cache=False))
    if kind == "T5":
        return hf.T5ForConditionalGeneration(
            hf.T5Config(vocab_size=9, d_model=16, d_kv=8, d_ff=16, num_layers=2, num_heads=2, decoder_start_token_id=0)
        )
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=9, num_key_value_heads=1, **sizes))


@pytest.mark.parametrize(
    ("kind", "mode"),
    [("wide BERT", ("O2", BF16)), ("GPT-2", ("half", BF16)), ("Llama", ("O1", F16)), ("T5", ("O2", BF16))],
)
def test_models_train_and_accumulate_alike(kind, mode):
    def usual(model, scaler):
        ids = torch.randint(9, (2, 32), device="cuda")
        mask = torch.arange(32, device="cuda") < torch.tensor([[32], [20]], device="cuda")
        output = model(input_ids=ids, attention_mask=mask.long(), labels=ids)
        scaler.backward(output.loss)
        return output.loss.detach()

    compare(language_model(kind), usual, mode=mode)


def block(m, x):
    heads = m.first(x).view(2, 2, -1, 8)
    mixed = F.scaled_dot_product_attention(heads, heads, heads * 2).reshape(x.shape)
    return m.second(F.dropout(torch.tanh(mixed), 0.25)).relu().neg().sigmoid().tanh()


def blocks(m, x):
    hidden = block(m, x)
    return hidden, block(m.later, hidden * 2)


def network(forward=blocks):
    def layers():
        return {"first": nn.Linear(16, 16), "second": nn.Linear(16, 16)}

    return Net(forward, **layers(), later=Net(block, **layers()))


def batch():
    return torch.randn(8, 16, device="cuda")


def usual(model, scaler):
    scaler.backward(model(batch())[-1].square().mean())


def retained(model, scaler):
    loss = model(batch())[1].sum()
    loss.backward(retain_graph=True)
    loss.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def hooked(model, scaler):
    hidden, out = model(batch())
    hidden.retain_grad()
    model.first.weight.register_hook(torch.neg)
    out.t().square().sum().backward()
    return hidden.grad


def only_the_first(model, scaler):
    model.zero_grad()
    model(batch())[0].sum().backward()


def returned_gradients(model, scaler):
    return torch.autograd.grad(model(batch())[1].sum(), [model.first.weight, model.later.second.bias])


def written_afterwards(model, scaler):
    x = batch()
    out = model(x)[1]
    x.zero_()
    out.sum().backward()


def weights_changed(model, scaler):
    out = model(batch())[1]
    with torch.no_grad():
        model.first.weight.add_(1)
    out.sum().backward()


def under_autocast(model, scaler):
    with torch.autocast("cuda", torch.float16):
        model(batch())[1].sum().backward()


def checkpointed(model, scaler):
    for is_reentrant in (False, True):
        checkpoint(lambda x: model(x)[1], batch().requires_grad_(), use_reentrant=is_reentrant).sum().backward()


def another_kernel(model, scaler):
    with sdpa_kernel(SDPBackend.MATH):
        usual(model, scaler)


def other_sizes(model, scaler):
    for rows in (4, 6, 4, 4, 4, 6, 4):
        model(torch.randn(rows, 16, device="cuda"))[1].sum().backward()


@falls_back
@pytest.mark.parametrize(
    "then",
    [
        retained,
        hooked,
        only_the_first,
        returned_gradients,
        written_afterwards,
        weights_changed,
        under_autocast,
        checkpointed,
        another_kernel,
        other_sizes,
    ],
)
def test_what_a_tape_was_not_recorded_for(then):
    compare(network(), usual, then)


def test_a_second_derivative_gets_the_forwards_kernel_and_random_numbers():
    def in_math(model, scaler, create_graph=False):
        with sdpa_kernel(SDPBackend.MATH):
            out = model(x := batch().requires_grad_())[1]
        (slope,) = torch.autograd.grad(out.sum(), x, create_graph=create_graph)
        return slope

    def penalty(model, scaler):
        slope = in_math(model, scaler, create_graph=True)
        second = flat(torch.autograd.grad(slope.square().sum(), [model.first.weight, model.later.first.weight]))
        seen.append(second)
        return slope.detach()

    seen = []
    compare(network(), in_math, penalty)
    assert (seen[0] - seen[1]).norm() < 0.02 * seen[1].norm()  # Its sums in half are in another order.


def test_separate_branches_may_get_separate_backward_passes():
    def towers(m, x):
        one, other = m.first(x).relu().neg().sigmoid(), m.second(x).relu().neg().sigmoid()
        return one.tanh(), other.tanh()

    def each(model, scaler):
        for out in model(batch()):
            out.sum().backward()

    compare(network(towers), each, is_taped=None)


def test_a_trial_writes_to_no_buffer():
    def forward(m, x):
        return [m.norm(block(m, x)).tanh()]

    model = network(forward)
    model.norm = nn.BatchNorm1d(16)
    compare(model, lambda model, scaler: usual(model, scaler) or model.norm.running_mean.clone(), is_taped=None)


def test_a_backward_frees_what_the_forward_kept_and_the_tapes_hold_no_weight():
    model, scaler = mixed(network().cuda(), ("O2", BF16))
    for _ in range(WARM + 1):
        usual(model, scaler)
    x, before = batch(), torch.cuda.memory_allocated()
    loss = model(x)[1].sum()
    loss.backward()
    assert torch.cuda.memory_allocated() <= before + 1024  # `x` and the loss.
    weight = weakref.ref(model.first.weight)
    del model, scaler, loss
    gc.collect()
    assert weight() is None
