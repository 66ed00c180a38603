import copy
import gc
import json
import math
import threading
import types

import pytest
import torch
import torch.nn.functional as F
from kit import BF16, F16, Net, error, falls_back, grads, linear, weights
from torch import nn
from torch.utils.checkpoint import checkpoint

import ampfx

X = torch.linspace(-1, 1, 64).view(8, 8)


def mean_square(out):
    return out.square().mean()


class Block(nn.Module):
    def __init__(self, gain=1.0):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8)
        self.up.weight.data *= gain**0.5
        self.down.weight.data *= gain**0.5

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


def stack(*gains):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), *map(Block, gains), nn.LayerNorm(8), nn.Linear(8, 2))


def first(model, *args, **options):
    found = ampfx.diagnose(model, args or X, **{"dtype": F16, **options}).first_nonfinite
    return found and (found.cause, found.phase, found.module, found.op)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_a_sound_model_gets_figures_and_no_advice(dtype):
    report = ampfx.diagnose(model := stack(1, 1), X, dtype=dtype, loss=mean_square)
    assert (report.first_nonfinite, report.keep_fp32, report.verified) == (None, [], True)
    row, want = report.rows[0], model[0](X).abs()
    assert (row.forward.largest, row.forward.smallest) == pytest.approx((want.max().item(), want.min().item()))
    assert row.forward.headroom == pytest.approx(torch.finfo(dtype).max / want.max().item())
    assert row.forward.error == pytest.approx(
        error(F.linear(*(t.to(dtype) for t in (X, *model[0].parameters()))), model[0](X))
    )
    assert 0 < row.backward.error < 10 * torch.finfo(dtype).eps
    assert report.losses["fp32"] == pytest.approx(mean_square(model(X)).item())
    assert (report.init_scale == 1) == (dtype is BF16)


@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
def test_an_overflow_is_named_and_the_repair_works(level):
    model = stack(1, 1e6, 1, 1e6)
    report = ampfx.diagnose(model, X, level=level, dtype=F16, loss=mean_square)
    found = report.first_nonfinite
    assert (found.cause, found.phase, found.module, found.op) == ("forward overflow", "forward", "2.down", "linear")
    assert found.source.startswith(__file__)
    assert found.code.startswith("return x + self.down(")
    assert report.verified
    assert level == "O3" or report.keep_fp32 == ["2.down", "4.down"]
    scaler = ampfx.Scaler(init_scale=report.init_scale)
    repaired, _ = ampfx.transform(copy.deepcopy(model), level, dtype=F16, keep_fp32=report.keep_fp32, scaler=scaler)
    other = torch.randn(8, 8)
    scaler.backward(mean_square(repaired(other)))
    assert grads(repaired).isfinite().all()
    assert error(repaired(other), model(other)) < 0.01
    assert first(repaired, level=level, dtype=None) is None


def test_the_list_leaves_a_margin_for_other_batches():
    model = nn.Sequential(linear(8, 8, bias=30_000), nn.LayerNorm(8), linear(8, 8, bias=10_000))
    report = ampfx.diagnose(model, X, dtype=F16)
    assert (report.first_nonfinite, report.keep_fp32, report.verified) == (None, ["0"], True)


def test_an_overflow_in_a_sum_is_mended_at_the_cheapest_module():
    parts = {"small": linear(2, 8, bias=15_000), "large": linear(8, 8, bias=15_000)}
    model = Net(lambda m, x: (m.small(x[:, :2]) + m.large(x)) * 3, **parts)
    report = ampfx.diagnose(model, X, dtype=F16)
    assert (report.first_nonfinite.op, report.keep_fp32, report.verified) == ("mul", ["small"], True)


def test_an_overflow_that_a_clamp_hides_is_found():
    assert first(Net(lambda m, x: m.a(x).clamp(max=100), a=linear(8, 4, 7e4))) == (
        "forward overflow",
        "forward",
        "a",
        "linear",
    )


@falls_back
def test_code_outside_a_graph_is_followed_and_an_error_that_a_nan_causes_is_no_obstacle():
    def forward(m, x):
        for _ in range(int(x.max())):
            x = m.a(x * 1e3) * 1
        return F.binary_cross_entropy((m.b(x) * 0).sigmoid(), torch.ones(8, 8))

    model = Net(forward, a=linear(8, 8), b=linear(8, 8))
    model.b.weight.data *= 1e3
    assert first(model) == ("forward overflow", "forward", "b", "linear")


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_bad_input_and_bad_weights(poison):
    model = stack(1)
    assert first(model, X.index_fill(1, torch.tensor(2), poison)) == ("bad input", "forward", "0", "linear")
    model[1].down.weight.data[0, 0] = poison
    assert first(model) == ("bad weights", "forward", "1.down", "linear")


def test_a_nan_that_fp32_has_too_in_the_model_the_loss_and_the_backward():
    def after_a_harmless_inf(m, x):
        return torch.where(x > 2, torch.zeros_like(x).log(), m.a(x)).sqrt()

    assert first(Net(after_a_harmless_inf, a=linear(8, 8, -5))) == ("fp32 too", "forward", "", "sqrt")
    assert first(linear(8, 8, -5), loss=lambda out: out.log().mean()) == ("fp32 too", "forward", "", "log")
    model = Net(lambda m, x: m.a(m.a(x).mul(0).sqrt()), a=linear(8, 8))
    assert first(model, loss=mean_square) == ("fp32 too", "backward", "", "sqrt")


@pytest.mark.parametrize("fill", [lambda x: -math.inf, lambda x: -1e9, lambda x: torch.finfo(x.dtype).min])
def test_a_mask_is_no_fault(fill):
    def forward(m, x):
        h = m.a(x)
        return m.b((h - 50 + torch.zeros_like(h).masked_fill(torch.eye(8).bool(), fill(h))).softmax(-1))

    report = ampfx.diagnose(Net(forward, a=linear(8, 8), b=linear(8, 8)), X, dtype=F16, loss=mean_square)
    assert (report.first_nonfinite, report.keep_fp32) == (None, [])


def test_what_a_pass_protects_is_no_fault():
    assert first(Net(lambda m, x: (m.a(x) @ m.a(x).T / 32).tanh(), a=linear(8, 8, 100))) is None


def test_an_underflow_that_leads_to_an_inf_is_repaired():
    model = Net(lambda m, x: m.b(m.a(x).abs().log()), a=linear(8, 8, 1e-9), b=linear(8, 8))
    nn.init.zeros_(model.a.weight)
    report = ampfx.diagnose(model, X, dtype=F16)
    assert (report.first_nonfinite.cause, report.first_nonfinite.op, report.verified) == ("rounding", "log", True)
    assert (report.keep_fp32, report.rows[0].forward.underflow) == (["a"], 1)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_loss_scale_that_is_too_high(level):
    def loss(out):
        return 50 * out.square().sum()

    report = ampfx.diagnose(model := stack(1), X, level=level, dtype=F16, loss=loss)
    found = report.first_nonfinite
    assert (found.cause, found.phase, found.module, report.keep_fp32) == ("loss scale", "backward", "3", [])
    for factor, skipped in ((1, False), (2, False), (16, True)):
        scaler = ampfx.Scaler(init_scale=report.init_scale * factor)
        scaler.backward(loss(ampfx.transform(model, level, dtype=F16, scaler=scaler)[0](X)))
        optimizer = torch.optim.SGD(model.parameters(), 0)
        assert scaler.step(optimizer).skipped is skipped
        optimizer.zero_grad()
        assert skipped or first(model, level=level, loss=loss) is None, "it uses the model's own scale"


def test_a_repair_that_fails_is_not_called_verified():
    layers = nn.ModuleList(linear(8, 8, 1e-9) for _ in range(6))
    for layer in layers:
        nn.init.zeros_(layer.weight)
    report = ampfx.diagnose(Net(lambda m, x: [each(x).log() for each in m.layers], layers=layers), X, dtype=F16)
    assert (report.first_nonfinite.op, report.verified) == ("log", False)
    assert "No repair was found" in str(report)


@pytest.mark.parametrize("level", [None, "O2"])
def test_it_changes_nothing_and_keeps_no_tensor(level):
    model = nn.Sequential(nn.Linear(8, 4096), nn.BatchNorm1d(4096), nn.Dropout(), nn.Linear(4096, 2))
    model[0].lock, model[0].computed = threading.Lock(), model[0].weight * 2
    scaler = ampfx.transform(model, level, dtype=F16)[1] if level else ampfx.Scaler()
    x, temperature, calls = X.clone().requires_grad_(), nn.Parameter(torch.ones(())), []
    model.register_forward_hook(lambda *_: calls.append(1))
    before = weights(model), torch.get_rng_state(), scaler.state_dict(), sorted(vars(model))
    report = ampfx.diagnose(model, x * 1, dtype=F16, loss=lambda out: mean_square(out / temperature))
    torch.testing.assert_close((weights(model), torch.get_rng_state()), before[:2], rtol=0, atol=0)
    assert (scaler.state_dict(), sorted(vars(model))) == before[2:]
    assert [tensor.grad for tensor in (x, temperature, *model.parameters())] == [None] * 8
    assert len(calls) <= 3
    assert max(row.forward.error for row in report.rows) < 0.01, "both runs drew one dropout mask"
    gc.collect()
    assert not [each for each in gc.get_objects() if type(each) is torch.Tensor and each.shape == (8, 4096)]


def test_checkpoints_other_methods_and_names_that_look_like_globs():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = nn.ModuleDict({"a[0]": linear(8, 8, 7e4)})

        def encode(self, x):
            return checkpoint(self.parts["a[0]"], x, use_reentrant=False)

    report = ampfx.diagnose(Model(), kwargs={"x": X}, method="encode", dtype=F16, loss=lambda out: out.mean())
    assert (report.first_nonfinite.module, report.verified) == ("parts.a[0]", True)
    assert ampfx.transform(Model(), dtype=F16, keep_fp32=report.keep_fp32)[0].encode(X).isfinite().all()


def test_text_and_json():
    report = ampfx.diagnose(stack(1e6), X, dtype=F16, loss=mean_square)
    assert "linear in 1.down" in str(report)
    assert "keep_fp32=['1.down']" in str(report)
    saved = json.loads(report.to_json(), parse_constant=pytest.fail)
    assert (saved["version"], saved["keep_fp32"], saved["losses"]["half"]) == (1, ["1.down"], None)
    assert saved["rows"][saved["first_nonfinite"]["row"]]["forward"]["finite"] is False


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"level": "O0"}, "compares a half level"),
        ({"dtype": "fp32"}, "dtype must be"),
        ({"tolerance": 0}, "must be above 0"),
        ({"tolerance": math.nan}, "must be above 0"),
        ({"tolerance": "5%"}, "must be a number"),
        ({"loss": 1.0}, "loss must be a function"),
        ({"loss": lambda out: out}, r"one floating number, but it gave a tensor of shape \(8, 2\)"),
        ({"loss": lambda out: out.detach().sum()}, "has no gradient"),
        ({"method": "froward"}, "'forward'"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ampfx.AmpfxError, match=message):
        ampfx.diagnose(stack(), X, **options)


def test_the_models_own_error_is_its_own():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        ampfx.diagnose(Net(lambda m, x: m.a(x.abs().mul(0).log().exp()[:, :3]), a=linear(8, 8)), X)


YEARS = torch.linspace(2019, 2024, 16)[:, None]


def on_years():
    return nn.Sequential(nn.Linear(1, 32), nn.BatchNorm1d(32), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 4))


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_finite_but_wrong_result_is_found_and_repaired(level):
    report = ampfx.diagnose(model := on_years(), YEARS, level=level, dtype=BF16)
    found = report.first_inaccurate
    assert (report.first_nonfinite, found.module, found.op, found.phase) == (None, "1", "batch_norm", "forward")
    assert (report.keep_fp32, report.verified) == (["0"], True)
    assert "First inaccurate op, in the forward: batch_norm in 1" in str(report)
    assert json.loads(report.to_json())["first_inaccurate"]["row"] == 1
    repaired = ampfx.transform(copy.deepcopy(model), level, dtype=BF16, keep_fp32=report.keep_fp32)[0]
    assert error(repaired(YEARS), model(YEARS)) < 0.05 < found.error
    assert ampfx.diagnose(model, YEARS, level=level, dtype=BF16, tolerance=math.inf).first_inaccurate is None


def test_wrong_gradients_are_found_behind_a_right_output():
    model = Net(
        lambda m, x: m.b(m.a(x).tanh() * 2), a=linear(8, 8, bias=4.0, gain=0.1), b=linear(8, 8).requires_grad_(False)
    )
    assert ampfx.diagnose(model, X, dtype=BF16).first_inaccurate is None
    report = ampfx.diagnose(model, X, dtype=BF16, loss=mean_square)
    assert (report.first_inaccurate.op, report.first_inaccurate.phase) == ("tanh", "backward")
    assert (report.keep_fp32, report.verified) == (["a"], True)


def test_an_op_whose_error_does_not_reach_the_output_is_no_fault():
    model = Net(lambda m, x: (h := m.a(x)) + (h - h.mean()).mean(), a=linear(8, 8))
    report = ampfx.diagnose(model, X, dtype=BF16)
    assert max(row.forward.error for row in report.rows) > 0.05
    assert (report.first_inaccurate, report.keep_fp32, report.verified) == (None, [], True)


def test_a_result_that_is_still_wrong_is_not_called_verified(monkeypatch):
    monkeypatch.setattr("ampfx.inspection.diagnose._diagnose._MODULES_AT_ONCE", (1,))
    report = ampfx.diagnose(on_years(), YEARS, dtype=BF16, tolerance=1e-4)
    assert (report.first_inaccurate.module, report.keep_fp32, report.verified) == ("0", [], False)
    assert "No repair was found" in str(report)


def test_it_keeps_a_transformed_models_level_and_prints_the_call_that_it_verified():
    options = {"deny": ["gelu"], "allow": ["exp"], "disable_passes": ["narrow_norms"], "master_weights": False}
    model = ampfx.transform(on_years(), "O2", dtype=BF16, **options)[0]
    report = ampfx.diagnose(model, YEARS)
    assert str(report).splitlines()[0] == "ampfx diagnosis: O2, bf16"
    call = next(line for line in str(report).splitlines() if "Verified" in line).partition(": model, scaler = ")[2]
    spy = types.SimpleNamespace(transform=lambda model, level, **given: (level, given))
    assert eval(call, {"ampfx": spy, "model": model}) == ("O2", {"dtype": "bf16", "keep_fp32": ["0"], **options})


def test_the_advised_scale_goes_by_what_half_holds_weights_gradients_included():
    model = nn.Sequential(linear(8, 64, gain=1e-2, bias=0.0), RootMeanSquare(), linear(64, 2))
    x = torch.randn(512, 8)

    def loss(out):
        return (out - 3).square().mean()

    report = ampfx.diagnose(model, x, dtype=F16, loss=loss)
    loss(model(x)).backward()
    largest = max(each.grad.abs().max().item() for layer in (model[0], model[2]) for each in layer.parameters())
    assert 65504 / 8 < report.init_scale * largest <= 65504 / 4 * 1.01
    steepest = max(row.weight_gradient.largest for row in report.rows if row.weight_gradient)
    assert steepest == pytest.approx(largest * report.scale, rel=1e-3)
    names = {"ampfx": ampfx, "model": model}
    exec(json.loads(report.to_json())["fix"], names)
    assert names["scaler"].get_scale() == report.init_scale


class RootMeanSquare(nn.Module):
    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def test_a_later_layer_that_overflows_by_itself_does_not_only_inherit():
    rows = ampfx.diagnose(stack(1e6, 1, 1e6), X, dtype=F16).rows
    spoilt = {row.module: row.forward.inherits for row in rows if row.op == "linear" and not row.forward.finite}
    assert [name for name, inherits in spoilt.items() if not inherits] == ["1.down", "3.down"]
