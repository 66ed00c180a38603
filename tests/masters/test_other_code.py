"""Half weights that other code reads, edits, ties or replaces. The result is fp32's, or a warning gives the fix."""

import copy
import gc
import pickle
import types

import pytest
import torch
import torch.nn.functional as F
from kit import BF16, F16, F32, Fp32Scaler, Net, error, linear, mixed, mlp, over, same_as_fp32, step, weights
from torch import nn
from torch.nn.utils import parametrize

import ampfx

pytestmark = pytest.mark.each_device
O2 = ("O2", BF16)
at_o2 = over([O2, ("O2", F16)])
X = torch.randn(16, 8)
BY_HAND = r"the half weight \S+ was edited outside an optimizer.*fp32_weights"


def halved(model, mode=O2):
    return mixed(model, mode, capture=False)


def moved(model, scaler, steps=20, lr=1e-3):
    optimizer, before = torch.optim.SGD(model.parameters(), lr), weights(model)
    for _ in range(steps):
        step(model, scaler, optimizer, X)
    return weights(model) - before


WRITES = {
    "method": lambda w: w.mul_(1.001),
    "operator": lambda w: w.__iadd__(1e-4),
    "item": lambda w: w.__setitem__(0, 0.123456),
    "view": lambda w: w.view(-1)[2:].add_(1e-4),
    "data": lambda w: w.data.sub_(1e-4),
    "foreach": lambda w: torch._foreach_lerp_([w], [torch.ones(w.shape)], 1e-4),
    "out": lambda w: torch.add(w, 1e-4, out=w),
    "init": lambda w: nn.init.constant_(w, 0.123456),
}


@at_o2
@pytest.mark.parametrize("name", WRITES)
def test_a_write_to_the_state_dict_reaches_the_model(name, mode):
    plain = mlp()
    model = halved(copy.deepcopy(plain), mode)[0]
    for net in (plain, model):
        WRITES[name](net.state_dict()["0.weight"])
    assert torch.equal(weights(model), weights(plain))


def test_a_state_dict_that_is_only_read_stays_as_it_was():
    model, scaler = halved(mlp())
    snapshot, before = model.state_dict(), weights(model)
    assert moved(model, scaler, 1).any()
    for state in (snapshot, copy.deepcopy(snapshot), pickle.loads(pickle.dumps(snapshot))):
        assert torch.equal(torch.cat([value.double().flatten() for value in state.values()]), before)
    assert type(snapshot["0.bias"].clone()) is type(pickle.loads(pickle.dumps(snapshot))["0.bias"]) is torch.Tensor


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

    saved, model = mlp(), halved(mlp(), mode)[0]
    checkpoint.save(saved.state_dict(), checkpoint_id=tmp_path)
    checkpoint.load(model.state_dict(), checkpoint_id=tmp_path)
    assert torch.equal(weights(model), weights(saved))


@at_o2
def test_fp32_weights_gives_the_masters_nests_and_survives_an_exception(mode):
    plain = mlp()
    model, scaler = halved(copy.deepcopy(plain), mode)
    params = list(model.parameters())

    def edit():
        with ampfx.fp32_weights(model):
            with ampfx.fp32_weights(model):
                assert all(map(torch.equal, params, plain.parameters()))
            model[0].weight.data += 1e-5
            raise KeyError

    with pytest.raises(KeyError):
        edit()
    plain[0].weight.data += 1e-5
    assert all(now is param and now.dtype is mode[1] for now, param in zip(model.parameters(), params, strict=True))
    assert torch.equal(weights(model), weights(plain))
    assert error(moved(model, scaler), moved(plain, Fp32Scaler())) < 0.02


def test_fp32_weights_does_nothing_at_o1_and_checks_its_argument():
    model = halved(mlp(), ("O1", BF16))[0]
    address = model[0].weight.data_ptr()
    with ampfx.fp32_weights(model):
        assert model[0].weight.data_ptr() == address
    assert (model[0].weight.dtype, model[0].weight.data_ptr()) == (F32, address)
    with pytest.raises(TypeError, match="takes a torch"), ampfx.fp32_weights(model.state_dict()):
        pass


def sharpness_aware_steps(model, scaler, editing):
    before, optimizer = weights(model), torch.optim.SGD(model.parameters(), 1e-3)
    for _ in range(10):
        optimizer.zero_grad()
        scaler.backward(model(X).square().mean())
        climbs = [0.05 * param.grad.float() for param in model.parameters()]
        for sign in (1, -1):
            with editing(model), torch.no_grad():
                torch._foreach_add_(list(model.parameters()), climbs, alpha=sign)
            if sign == 1:
                optimizer.zero_grad()
                scaler.backward(model(X).square().mean())
        scaler.step(optimizer)
    return [weights(model) - before]


@at_o2
def test_sharpness_aware_steps_are_right_under_fp32_weights_and_warn_without(mode):
    same_as_fp32(lambda prepare: sharpness_aware_steps(*prepare(mlp()), ampfx.fp32_weights), mode, capture=False)
    with pytest.warns(UserWarning, match=BY_HAND) as told:
        sharpness_aware_steps(*halved(mlp(), mode), lambda model: torch.no_grad())
    assert sum("edited" in str(each.message) for each in told) == 1


@at_o2
@pytest.mark.cpu
def test_lora_merges_exactly_under_fp32_weights_and_warns_without(mode):
    peft = pytest.importorskip("peft")
    plain = peft.get_peft_model(mlp(), peft.LoraConfig(r=2, target_modules=["0"]))
    nn.init.normal_(plain.base_model.model[0].lora_B["default"].weight, std=1e-3)
    model, careless = (halved(copy.deepcopy(plain), mode)[0] for _ in range(2))
    with ampfx.fp32_weights(model):
        merged = model.merge_and_unload()
    assert error(weights(merged), weights(plain.merge_and_unload())) < 1e-6
    with pytest.warns(UserWarning, match=BY_HAND):
        careless.merge_and_unload().state_dict()


@pytest.mark.cpu
def test_a_schedule_free_optimizer_switches_to_eval_under_fp32_weights():
    schedulefree = pytest.importorskip("schedulefree")

    def run(prepare):
        model, scaler = prepare(mlp())
        optimizer, before = schedulefree.AdamWScheduleFree(model.parameters(), 1e-3), weights(model)
        optimizer.train()
        for _ in range(5):
            step(model, scaler, optimizer, X)
        with ampfx.fp32_weights(model):
            optimizer.eval()
        return [weights(model) - before]

    same_as_fp32(run, O2, capture=False)


def through_data(model):
    model[2].weight.data += 1e-3


def by_a_new_tensor(model):
    for size in (1e-3, -2e-3, 1e-3):
        model[2].weight.data = model[2].weight.data + size * torch.linspace(1, 2, 16, dtype=model[2].weight.dtype)


def in_the_forward(model):
    model[1].register_forward_hook(lambda *_: through_data(model))
    model(X)


@pytest.mark.parametrize("edit", [through_data, by_a_new_tensor, in_the_forward])
def test_an_edit_that_loses_bits_warns_and_names_the_weight(edit):
    model, scaler = halved(mlp())
    edit(model)
    with pytest.warns(UserWarning, match=r"weight 2\.weight was edited"):
        moved(model, scaler, 3)


@pytest.mark.parametrize(
    "edit", [nn.init.xavier_uniform_, lambda w: w.clamp_(-0.1, 0.1), lambda w: w[0].zero_(), lambda w: w.mul_(w > 0)]
)
def test_new_values_a_clamp_and_pruning_do_not_warn(edit):
    model, scaler = halved(mlp())
    with torch.no_grad():
        edit(model[0].weight)
    edited = model[0].weight.detach().clone()
    moved(model, scaler, 3, lr=0)
    assert torch.equal(model[0].weight, edited)


def with_constants():
    def forward(m, x):
        with torch.no_grad():
            m.balance.data += 1e-4
        return m.router(x) + m.balance + m.references(torch.tensor(1))

    references = nn.Embedding.from_pretrained(torch.tensor([[-13.61], [-1029.86]]))
    balance = nn.Parameter(torch.ones(4), requires_grad=False)
    return Net(forward, router=linear(8), balance=balance, references=references)


@at_o2
def test_frozen_constants_keep_their_bits(mode):
    def run(prepare):
        model = prepare(with_constants())[0]
        outputs = [model(X).detach() + 1029.86 for _ in range(20)]
        return outputs[-1], model.state_dict()["balance"] - 1

    same_as_fp32(run, mode, tolerance=0.01)


@at_o2
def test_a_wholly_frozen_copy_computes_as_its_twin(mode):
    plain = nn.Sequential(nn.Embedding(9, 8), nn.LayerNorm(8), nn.Linear(8, 4))
    nn.init.normal_(plain[1].weight)
    twins = [halved(copy.deepcopy(plain).requires_grad_(trains), mode)[0] for trains in (True, False)]
    assert torch.equal(*(model(torch.arange(9)) for model in twins))


def test_weights_that_share_storage_stay_tied():
    def run(prepare):
        model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))
        model[2].weight = nn.Parameter(model[0].weight.t())
        return [moved(*prepare(model), lr=0.05)]

    with pytest.warns(UserWarning, match="shares memory"):
        same_as_fp32(run, O2, capture=False)


class Adapter(nn.Module):
    """A module that takes over a layer's parameters, as hand-written LoRA does."""

    def __init__(self, layer):
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias

    def forward(self, x):
        return F.linear(x, self.weight, self.bias)


def adapt(model):
    model[0] = Adapter(model[0])
    gc.collect()


def assign(model):
    source = mlp()
    model.load_state_dict(source.state_dict(keep_vars=True), assign=True)
    assert source[0].weight.dtype is F32


@pytest.mark.parametrize(
    "change", [adapt, assign, lambda model: parametrize.register_parametrization(model[0], "weight", nn.Tanh())]
)
def test_weights_that_move_keep_their_masters(change):
    def run(prepare):
        model = prepare(mlp())[0]
        change(model)
        return [moved(model, Fp32Scaler())]

    same_as_fp32(run, O2, capture=False)


def test_a_resized_weight_keeps_the_low_bits_of_its_old_rows():
    plain = nn.Embedding(50, 8)
    model = halved(copy.deepcopy(plain))[0]
    model.weight.data = torch.cat([model.weight.data, model.weight.new_zeros(7, 8)])
    assert torch.equal(model.state_dict()["weight"], F.pad(plain.weight, (0, 0, 0, 7)))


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
    model, scaler = halved(mlp())
    moved(model, scaler, 1)
    model.to("meta").to_empty(device=X.device).load_state_dict((plain := mlp()).state_dict())
    assert torch.equal(weights(model), weights(plain))


def test_a_frozen_half_base_stays_half_at_o1_and_trains_exactly_when_unfrozen():
    def run(prepare):
        model = mlp()
        base = model[0].bfloat16().requires_grad_(False)
        address, (model, scaler) = base.weight.data_ptr(), prepare(model)
        if isinstance(scaler, Fp32Scaler):
            base.float()
        else:
            assert (base.weight.dtype, base.weight.data_ptr(), model[2].weight.dtype) == (BF16, address, F32)
        base.requires_grad_(True)
        return [moved(model, scaler, lr=1e-4)[:128]]

    same_as_fp32(run, ("O1", BF16), tolerance=0.02, capture=False)
