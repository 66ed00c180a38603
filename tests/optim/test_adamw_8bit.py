"""AdamW8bit follows AdamW, in a quarter of its state, and its state survives saving."""

import copy
import io
from pathlib import Path

import pytest
import torch
from kit import BF16, F16, F32, error, every_storage, mixed, step, weights
from torch import nn
from watching import waits_in

import ampfx
from ampfx.optimizers import AdamW8bit

pytestmark = pytest.mark.each_device
FIXTURES = Path(__file__).parents[1] / "fixtures"


def net():
    return nn.Sequential(nn.Linear(40, 104), nn.Tanh(), nn.Linear(104, 4))


def follow(kind, gradients, start, **options):
    """The change of one weight after a step with each gradient, and the optimizer."""
    param = nn.Parameter(start.clone())
    optimizer = kind([param], **options)
    for grad in gradients:
        param.grad = torch.empty_like(param).copy_(grad)
        optimizer.step()
    return param.detach() - start, optimizer


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()))


def assert_same_state(one, other):
    torch.testing.assert_close(one["state"], other["state"], rtol=0, atol=0)
    assert one["param_groups"] == other["param_groups"]


WEIGHTS = {
    "matrix": lambda: torch.randn(32, 128),
    "odd": lambda: torch.randn(31, 133),
    "vector": lambda: torch.randn(4099),
    "transposed": lambda: torch.randn(32, 130).t(),
    "channels_last": lambda: torch.randn(32, 16, 3, 3).contiguous(memory_format=torch.channels_last),
}


@pytest.mark.parametrize("make", WEIGHTS.values(), ids=WEIGHTS)
def test_it_follows_adamw_whatever_the_layout_and_the_sizes_of_gradients(make):
    start = make()
    sizes = 10 ** (-4 * torch.rand(start.shape))
    gradients = [(torch.randn(start.shape) + 0.5) * sizes for _ in range(6)]
    options = {"lr": 0.01, "weight_decay": 0.1, "maximize": True}
    got, optimizer = follow(AdamW8bit, gradients, start, **options)
    assert error(got, follow(torch.optim.AdamW, gradients, start, **options)[0]) < 0.02
    (state,) = optimizer.state.values()
    assert sum(each.nbytes for each in state.values()) < 2.2 * start.numel()


@pytest.mark.cpu
def test_the_second_moment_shrinks_although_a_step_is_less_than_a_code():
    start, steady = torch.zeros(32, 128), torch.zeros(32, 128)
    steady[:, 0] = 1  # It holds each group's scale where it is.
    gradients = [torch.rand(32, 128) * 30 + 0.01, *[steady] * 700]
    _, ours = follow(AdamW8bit, gradients, start)
    _, exact = follow(torch.optim.AdamW, gradients, start)
    got, want = ours.adamw_state_dict()["state"][0], exact.state_dict()["state"][0]
    assert (got["exp_avg_sq"] / want["exp_avg_sq"]).median().item() == pytest.approx(1, abs=0.05)
    assert got["exp_avg"][:, 1:].abs().max() < 1e-2


@pytest.mark.cpu
def test_no_update_explodes_beside_a_huge_gradient_and_unused_rows_stay():
    start, sizes = torch.zeros(32, 128), torch.logspace(-14, 6, 128)
    gradients = [torch.randn(32, 128) * sizes * (torch.arange(32) < 16)[:, None] for _ in range(20)]
    got, _ = follow(AdamW8bit, gradients, start, lr=1.0, eps=1e-30)
    assert got.abs().max() < 20
    assert not got[16:].any()


@pytest.mark.parametrize("factor", [1e8, 1e25])
def test_the_neighbours_of_a_huge_gradient_train_as_ever(factor):
    start, gradients = torch.zeros(32, 128), [(1 + torch.randn(32, 128)) * 1e-3 for _ in range(8)]
    for grad in gradients[1:]:
        grad[:, 0] *= factor
    got, optimizer = follow(AdamW8bit, gradients, start)
    assert error(got[:, 1:], follow(torch.optim.AdamW, gradients, start)[0][:, 1:]) < 0.1
    assert got.abs().max() < 0.01
    optimizer.load_state_dict(optimizer.state_dict())


@pytest.mark.cpu
def test_a_dead_unit_leaves_its_neighbours_their_precision():
    start, gradients = torch.zeros(32, 128), [(1 + torch.randn(32, 128)) * 1e-4 for _ in range(8)]
    for grad in gradients:
        grad[:, 0] = 1e-20
    assert error(follow(AdamW8bit, gradients, start)[0], follow(torch.optim.AdamW, gradients, start)[0]) < 0.02


@every_storage
def test_it_trains_on_the_fused_path_and_resumes_bit_for_bit_without_attach(mode):
    def start():
        torch.manual_seed(0)
        model, scaler = mixed(net(), mode)
        return model, scaler, AdamW8bit(model.parameters(), lr=0.01)

    x, run, resumed = torch.randn(16, 40), start(), start()
    step(*run, x, max_grad_norm=0.1)
    for part, saved in zip(resumed, through_a_file([each.state_dict() for each in run]), strict=True):
        part.load_state_dict(saved)
    for each in (run, resumed):
        step(*each, x, max_grad_norm=0.1)
    assert torch.equal(weights(run[0]), weights(resumed[0]))
    assert_same_state(run[2].state_dict(), resumed[2].state_dict())
    assert not [note for note in ampfx.explain(run[0], x).notes if "general path" in note]


def test_updates_too_small_for_half_reach_the_weights():
    plain, x = net(), torch.randn(16, 40)
    model, scaler = mixed(copy.deepcopy(plain), ("O2", BF16))
    before, ours, theirs = (
        weights(plain),
        AdamW8bit(model.parameters(), 1e-5),
        torch.optim.AdamW(plain.parameters(), 1e-5),
    )
    for _ in range(3):
        scaler.backward(model(x).square().mean())
        plain(x).square().mean().backward()
        for optimizer in (ours, theirs):
            optimizer.step()
            optimizer.zero_grad()
    assert error(weights(model) - before, weights(plain) - before) < 0.15


def test_a_skipped_step_changes_nothing():
    model, scaler = mixed(net(), ("O2", F16))
    optimizer, x = AdamW8bit(model.parameters()), torch.randn(16, 40)
    step(model, scaler, optimizer, x)
    before, state = weights(model), copy.deepcopy(optimizer.state_dict())
    step(model, scaler, optimizer, x * torch.nan)
    assert torch.equal(weights(model), before)
    assert_same_state(optimizer.state_dict(), state)


@pytest.mark.cuda
def test_a_step_does_not_wait():
    model, scaler = mixed(net().cuda(), ("O2", F16))
    optimizer, x = AdamW8bit(model.parameters()), torch.randn(16, 40).cuda()
    step(model, scaler, optimizer, x)
    assert waits_in(lambda: step(model, scaler, optimizer, x, max_grad_norm=1.0)) == 0


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_it_takes_a_closure_a_scheduler_and_a_subclass_without_transform(dtype):
    class Counting(AdamW8bit):
        def step(self, closure=None):
            calls.append(1)
            return super().step(closure)

    model, x, calls = net().to(dtype), torch.randn(16, 40, dtype=dtype), []
    optimizer = Counting(model.parameters(), lr=0.01, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.003, total_steps=5)

    def closure():
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        return loss

    losses = []
    for _ in range(4):
        losses.append(optimizer.step(closure))
        scheduler.step()
    ampfx.Scaler(init_scale=1).step(optimizer)
    assert losses[-1] < losses[0] / 2
    assert len(calls) == 5


@pytest.mark.parametrize("make", WEIGHTS.values(), ids=WEIGHTS)
def test_state_goes_from_adamw_to_8_bits_to_another_layout_and_back(make):
    start = make()
    _, adamw = follow(torch.optim.AdamW, [torch.randn(start.shape) for _ in range(3)], start, lr=0.02)
    saved = adamw.state_dict()
    for weight in (start, start.contiguous()):
        optimizer = AdamW8bit([nn.Parameter(weight)])
        optimizer.load_state_dict(saved)
        saved = optimizer.state_dict()
    back = torch.optim.AdamW([nn.Parameter(start)])
    back.load_state_dict(optimizer.adamw_state_dict())
    assert back.param_groups[0]["lr"] == 0.02
    for name, want in adamw.state_dict()["state"][0].items():
        assert error(back.state_dict()["state"][0][name].cpu(), want.cpu()) < 0.02


def test_a_weight_may_change_its_layout_between_steps():
    start = torch.randn(32, 16, 3, 3)
    gradients = [torch.randn(start.shape) * torch.logspace(-3, 0, 16)[:, None, None] for _ in range(3)]
    _, optimizer = follow(AdamW8bit, gradients[:2], start)
    (param,) = optimizer.state
    param.data = param.data.contiguous(memory_format=torch.channels_last)
    param.grad = gradients[2]
    optimizer.step()
    assert error(param - start, follow(torch.optim.AdamW, gradients, start)[0]) < 0.02


DAMAGE = {
    "is missing": lambda state, group: state.pop("exp_avg_sq_codes"),
    "step is missing": lambda state, group: state.pop("step"),
    "step is -1": lambda state, group: state.update(step=-1),
    "torch.float32 of": lambda state, group: state.update(exp_avg_codes=state["exp_avg_codes"].float()),
    r"\(3, 1, 3\)": lambda state, group: state.update(code_scales=state["code_scales"][:3]),
    "no step could": lambda state, group: state["code_scales"][0].fill_(torch.nan),
    "no step could have": lambda state, group: state["code_scales"][16:].zero_(),
    "step could have": lambda state, group: state["exp_avg_sq_codes"][16:].zero_(),
    "could have written": lambda state, group: state["exp_avg_codes"][16:].zero_(),
    "saved lr": lambda state, group: group.update(lr=torch.nan),
    "saved beta": lambda state, group: group.update(betas=(0.9, 1.0)),
    "that of a weight": lambda state, group: group.update(params=["0"]),
    "code_order": lambda state, group: state["code_order"].zero_(),
    "version 2": lambda state, group: group.update(state_version=2),
    "amsgrad": lambda state, group: group.update(amsgrad=True),
    "as many weights": lambda state, group: group["params"].append(1),
}


@pytest.mark.parametrize("problem", DAMAGE)
def test_damaged_state_is_refused_and_changes_nothing(problem):
    _, optimizer = follow(AdamW8bit, [torch.randn(32, 128)], torch.randn(32, 128))
    before, damaged = copy.deepcopy(optimizer.state_dict()), copy.deepcopy(optimizer.state_dict())
    damaged["param_groups"][0]["lr"] = 0.5
    DAMAGE[problem](damaged["state"][0], damaged["param_groups"][0])
    with pytest.raises(ampfx.AmpfxError, match=problem):
        optimizer.load_state_dict(damaged)
    assert_same_state(optimizer.state_dict(), before)


def _with_each_part_replaced(value, junk):
    yield junk
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        for part in _with_each_part_replaced(value[key], junk):
            changed = copy.copy(value)
            changed[key] = part
            yield changed


@pytest.mark.cpu
@pytest.mark.parametrize("junk", [[1], "x", {"a": None}, torch.ones(2)], ids=str)
@pytest.mark.parametrize("kind", [AdamW8bit, torch.optim.AdamW])
def test_junk_in_any_place_is_refused_in_our_words(kind, junk):
    saved = follow(kind, [torch.randn(32, 128)], torch.randn(32, 128))[1].state_dict()
    for unread in ("foreach", "fused"):
        del saved["param_groups"][0][unread]
    optimizer = AdamW8bit([nn.Parameter(torch.randn(32, 128))])
    before = copy.deepcopy(optimizer.state_dict())
    for damaged in _with_each_part_replaced(saved, junk):
        with pytest.raises(ampfx.AmpfxError):
            optimizer.load_state_dict(damaged)
        assert_same_state(optimizer.state_dict(), before)


def test_state_that_is_damaged_in_place_stops_the_step():
    _, optimizer = follow(AdamW8bit, [torch.randn(32, 128)], torch.randn(32, 128))
    ((param, state),) = optimizer.state.items()
    before, state["exp_avg_codes"] = param.detach().clone(), state["exp_avg_codes"][:4].clone()
    with pytest.raises(ampfx.AmpfxError, match="exp_avg_codes"):
        optimizer.step()
    assert torch.equal(param, before)


def test_adamw_is_told_the_way_back():
    _, ours = follow(AdamW8bit, [torch.randn(32, 128)], torch.randn(32, 128))
    adamw = torch.optim.AdamW(list(ours.state))
    adamw.load_state_dict(ours.state_dict())
    with pytest.raises(ampfx.AmpfxError, match="adamw_state_dict"):
        ampfx.Scaler(init_scale=1).step(adamw)


@pytest.mark.cpu
def test_what_it_cannot_do_is_refused():
    with pytest.raises(ampfx.AmpfxError, match="amsgrad"):
        AdamW8bit(net().parameters(), amsgrad=True)
    with pytest.raises(ampfx.AmpfxError, match="float64"):
        AdamW8bit(net().double().parameters())
    table = nn.Embedding(8, 8, sparse=True)
    table(torch.tensor([1])).sum().backward()
    with pytest.raises(ampfx.AmpfxError, match="sparse"):
        AdamW8bit(table.parameters()).step()


@pytest.mark.cpu
def test_state_of_version_1_opens():
    saved = torch.load(FIXTURES / "adamw8bit_v1.pt")
    optimizer = AdamW8bit(list(map(nn.Parameter, saved["weights"])))
    optimizer.load_state_dict(saved["state"])
    assert_same_state(optimizer.state_dict(), saved["state"])
    assert_same_state(optimizer.adamw_state_dict(), saved["as AdamW"])
