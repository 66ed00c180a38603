"""Weights that other code reads, edits, ties or replaces. At O2 the result is fp32's, with no help and no warning."""

import copy
import gc
import types
import warnings

import pytest
import torch
from kit import BF16, F16, F32, Fp32Scaler, Net, both_ways, linear, mixed, mlp, over, same_as_fp32, step, weights
from torch import nn
from torch.optim import swa_utils

import ampfx

pytestmark = pytest.mark.each_device
O2 = ("O2", BF16)
at_o2 = over([O2, ("O2", F16)])
X = torch.randn(16, 8)


def prepared(model, mode=O2):
    return mixed(model, mode, capture=False)


def moved(model, scaler, steps=20, lr=1e-3):
    optimizer, before = torch.optim.SGD(model.parameters(), lr), weights(model)
    for _ in range(steps):
        step(model, scaler, optimizer, X)
    return weights(model) - before


@at_o2
@both_ways
def test_parameters_stay_the_users_own_tensors_with_fp32_gradients(mode, capture):
    model = mlp()
    addresses, before = [param.data_ptr() for param in model.parameters()], weights(model)
    _, scaler = mixed(model, mode, capture)
    scaler.backward(model(X).square().mean())
    assert [param.data_ptr() for param in model.parameters()] == addresses
    assert {(param.dtype, param.grad.dtype) for param in model.parameters()} == {(F32, F32)}
    assert [value.data_ptr() for value in model.state_dict().values()] == addresses
    assert torch.equal(weights(model), before)


@both_ways
def test_a_call_sees_an_edit_that_leaves_the_version_alone(capture):
    model = mixed(nn.Linear(512, 512, bias=False), O2, capture)[0]
    x = torch.randn(2, 512)
    before = model(x)
    model.weight.data *= 2
    assert torch.equal(model(x), 2 * before)


@at_o2
def test_an_average_of_the_parameters_follows_them(mode):
    def run(prepare):
        model, scaler = prepare(mlp())
        average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.999))
        before, optimizer = weights(model), torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(20):
            average.update_parameters(model)
            step(model, scaler, optimizer, X)
        return [weights(average.module) - before]

    same_as_fp32(run, mode, capture=False)


@at_o2
@both_ways
def test_arithmetic_on_weights_in_the_forward_keeps_their_bits(mode, capture):
    def forward(m, x):
        with torch.no_grad():  # A momentum encoder.
            m.slow.data = m.slow.data * 0.999 + m.fast.weight.data * 0.001
        return m.fast(x).square().mean() + 1e4 * (m.fast.weight - m.anchor).square().sum()

    def run(prepare):
        fast = linear(8)
        slow, anchor = (nn.Parameter(fast.weight + 1e-4 * torch.randn(4, 8)) for _ in range(2))
        before, (model, scaler) = slow.detach().clone(), prepare(Net(forward, fast=fast, slow=slow, anchor=anchor))
        scaler.backward(model(X))
        return slow.detach() - before, anchor.grad

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "ampfx: part of the model runs outside a graph")
        same_as_fp32(run, mode, tolerance=1e-4, capture=capture)


@at_o2
@pytest.mark.cpu
def test_timms_ema_follows_the_model(mode):
    utils = pytest.importorskip("timm.utils")

    def run(prepare):
        model, scaler = prepare(mlp())
        ema, optimizer = utils.ModelEmaV3(model, decay=0.999), torch.optim.SGD(model.parameters(), 0.1)
        before = weights(ema.module)
        for _ in range(30):
            step(model, scaler, optimizer, X)
            ema.update(model)
        return [weights(ema.module) - before]

    same_as_fp32(run, mode, capture=False)


@at_o2
@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_loads_in_place(mode, tmp_path):
    from torch.distributed import checkpoint

    saved, model = mlp(), prepared(mlp(), mode)[0]
    checkpoint.save(saved.state_dict(), checkpoint_id=tmp_path)
    checkpoint.load(model.state_dict(), checkpoint_id=tmp_path)
    assert torch.equal(weights(model), weights(saved))


def test_fp32_weights_does_nothing_with_master_weights_and_checks_its_argument():
    model = prepared(mlp())[0]
    address = model[0].weight.data_ptr()
    with ampfx.fp32_weights(model):
        assert model[0].weight.data_ptr() == address
    assert (model[0].weight.dtype, model[0].weight.data_ptr()) == (F32, address)
    with pytest.raises(TypeError, match="takes a torch"), ampfx.fp32_weights(model.state_dict()):
        pass


def sharpness_aware_steps(model, scaler):
    before, optimizer = weights(model), torch.optim.SGD(model.parameters(), 1e-3)
    for _ in range(10):
        optimizer.zero_grad()
        scaler.backward(model(X).square().mean())
        climbs = [0.05 * param.grad.float() for param in model.parameters()]
        for sign in (1, -1):
            with torch.no_grad():
                torch._foreach_add_(list(model.parameters()), climbs, alpha=sign)
            if sign == 1:
                optimizer.zero_grad()
                scaler.backward(model(X).square().mean())
        scaler.step(optimizer)
    return [weights(model) - before]


@at_o2
def test_sharpness_aware_steps(mode):
    same_as_fp32(lambda prepare: sharpness_aware_steps(*prepare(mlp())), mode, capture=False)


@at_o2
@pytest.mark.cpu
def test_lora_merges_exactly(mode):
    peft = pytest.importorskip("peft")
    plain = peft.get_peft_model(mlp(), peft.LoraConfig(r=2, target_modules=["0"]))
    nn.init.normal_(plain.base_model.model[0].lora_B["default"].weight, std=1e-3)
    merged = prepared(copy.deepcopy(plain), mode)[0].merge_and_unload()
    assert torch.equal(weights(merged), weights(plain.merge_and_unload()))


@pytest.mark.cpu
def test_a_schedule_free_optimizer_switches_to_eval():
    schedulefree = pytest.importorskip("schedulefree")

    def run(prepare):
        model, scaler = prepare(mlp())
        optimizer, before = schedulefree.AdamWScheduleFree(model.parameters(), 1e-3), weights(model)
        optimizer.train()
        for _ in range(5):
            step(model, scaler, optimizer, X)
        optimizer.eval()
        return [weights(model) - before]

    same_as_fp32(run, O2, capture=False)


def with_constants():
    def forward(m, x):
        with torch.no_grad():
            m.balance.data += 1e-4
        return m.router(x) + m.balance + m.references(torch.tensor(1))

    references = nn.Embedding.from_pretrained(torch.tensor([[-13.61], [-1029.86]]))
    balance = nn.Parameter(torch.ones(4), requires_grad=False)
    return Net(forward, router=linear(8), balance=balance, references=references)


@at_o2
@both_ways
@pytest.mark.parametrize("copied", [False, True])
def test_frozen_constants_keep_their_bits(mode, capture, copied):
    def run(prepare):
        model = prepare(with_constants())[0]
        model = copy.deepcopy(model) if copied else model
        outputs = [model(X).detach() + 1029.86 for _ in range(20)]
        return outputs[-1], model.state_dict()["balance"] - 1

    same_as_fp32(run, mode, tolerance=0.01, capture=capture)


@at_o2
def test_a_wholly_frozen_copy_computes_as_its_twin(mode):
    plain = nn.Sequential(nn.Embedding(9, 8), nn.LayerNorm(8), nn.Linear(8, 4))
    nn.init.normal_(plain[1].weight)
    twins = [prepared(copy.deepcopy(plain).requires_grad_(trains), mode)[0] for trains in (True, False)]
    assert torch.equal(*(model(torch.arange(9)) for model in twins))


def test_weights_that_share_storage_stay_tied():
    def run(prepare):
        model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))
        model[2].weight = nn.Parameter(model[0].weight.t())
        return [moved(*prepare(model), lr=0.05)]

    same_as_fp32(run, O2, capture=False)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_weight_is_resized_after_the_first_backward(level):
    def forward(m, x):
        box = types.SimpleNamespace(result=m.a(x))
        torch._dynamo.graph_break()
        box.result = box.result * 2
        return box.result

    model = ampfx.transform(Net(forward, a=linear(8)), level, dtype=BF16)[0]
    gc.disable()  # A cycle that held the first graph would keep autograd's record of the old shape.
    try:
        model(X).sum().backward()
        model.zero_grad()
        for param in model.parameters():
            param.data = torch.cat([param.data, param.data[:1]])
        model(X).sum().backward()
    finally:
        gc.enable()
    assert model.a.weight.grad.shape == (5, 8)


def test_a_move_to_meta_and_back_with_gradients():
    model, scaler = prepared(mlp())
    moved(model, scaler, 1)
    model.to("meta").to_empty(device=X.device).load_state_dict((plain := mlp()).state_dict())
    assert torch.equal(weights(model), weights(plain))


@over([("O1", BF16), O2, ("O2", F16)])
@pytest.mark.parametrize("uses_scaler", [False, True])
@pytest.mark.filterwarnings("ignore:ampfx. a backward through an fp16 model")
def test_a_frozen_half_base_is_left_alone_and_trains_exactly_when_unfrozen(mode, uses_scaler):
    def run(prepare):
        model = mlp().bfloat16()
        base = model[0].requires_grad_(False)
        address, (model, scaler) = base.weight.data_ptr(), prepare(model)
        if isinstance(scaler, Fp32Scaler):
            model.float()
        else:
            model(X)
            assert (base.weight.dtype, model[2].weight.dtype) == (BF16, F32)
            assert model.state_dict()["0.weight"].data_ptr() == address
        base.requires_grad_(True)
        return [moved(model, scaler if uses_scaler else Fp32Scaler(), lr=1e-4)[:128]]

    same_as_fp32(run, mode, tolerance=0.02, capture=False)


def test_a_hook_fills_the_list_that_is_its_default_argument():
    model, seen = mixed(mlp(), O2)[0], []
    next(model.children()).register_forward_hook(lambda module, args, output, into=seen: into.append(output))
    for _ in range(3):
        model(X)
    assert len(seen) == 3
