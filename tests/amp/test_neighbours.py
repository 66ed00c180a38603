"""The parts of apex beside `amp`, against apex's formulas in plain numbers."""

import copy
import math
import pickle
import types

import pytest
import torch
from kit import F32, error, mlp, weights
from torch import nn

import ampfx
from ampfx import amp
from ampfx.amp import _fp16_utils, _multi_tensor, _normalization
from ampfx.optimizers import FusedAdagrad, FusedAdam, FusedLAMB, FusedNovoGrad

X, INF = torch.randn(6, 8, generator=torch.Generator().manual_seed(1)), math.inf
B1, B2, LR, DECAY = 0.9, 0.999, 0.05, 0.1


def lamb(p, g, s, t, adam_w_mode=True, grad_averaging=True):
    g = g / max(g.norm(), 1) + (0 if adam_w_mode else DECAY * p)
    s["m"], s["v"] = B1 * s["m"] + (1 - B1 if grad_averaging else 1) * g, B2 * s["v"] + (1 - B2) * g**2
    u = s["m"] / (1 - B1**t) / ((s["v"] / (1 - B2**t)) ** 0.5 + 1e-6) + (DECAY * p if adam_w_mode else 0)
    return p - LR * p.norm() / u.norm() * u


def novograd(p, g, s, t, reg_inside_moment=False, norm_type=2, init_zero=False):
    now = g.norm() if norm_type else g.abs().max()
    old = now if t == 1 and not init_zero else s["v"]
    s["v"] = (B2 * old**2 + (1 - B2) * now**2) ** 0.5 if norm_type else B2 * old + (1 - B2) * now
    divisor = s["v"] / (1 - B2**t) ** 0.5 + 1e-8
    s["m"] = B1 * s["m"] + (1 - B1) * (g / divisor + DECAY * p if reg_inside_moment else g)
    return p - LR * (s["m"] / (1 - B1**t) if reg_inside_moment else s["m"] / (1 - B1**t) / divisor + DECAY * p)


def adagrad(p, g, s, t, adagrad_w_mode=False):
    g = g if adagrad_w_mode else g + DECAY * p
    s["v"] = s["v"] + g**2
    return p - LR * (g / (s["v"] ** 0.5 + 1e-10) + (DECAY * p if adagrad_w_mode else 0))


def adam(p, g, s, t, bias_correction):
    s["m"], s["v"] = B1 * s["m"] + (1 - B1) * g, B2 * s["v"] + (1 - B2) * g**2
    return p - LR * (s["m"] / (s["v"] ** 0.5 + 1e-8) + DECAY * p)


def larc(p, g, s, t, clip):
    rate = 0.02 * p.norm() / (g.norm() + p.norm() * DECAY + 1e-8)
    return p - LR * (min(rate / LR, 1) if clip else rate) * (g + DECAY * p)


def larc_around_sgd(params, clip, **options):
    return ampfx.parallel.LARC(torch.optim.SGD(params, **options), clip=clip)


FORMULAS = [
    (FusedLAMB, lamb, {}),
    (FusedLAMB, lamb, {"adam_w_mode": False, "grad_averaging": False}),
    (FusedNovoGrad, novograd, {}),
    (FusedNovoGrad, novograd, {"reg_inside_moment": True, "norm_type": 0, "init_zero": True}),
    (FusedAdagrad, adagrad, {}),
    (FusedAdagrad, adagrad, {"adagrad_w_mode": True}),
    (FusedAdam, adam, {"bias_correction": False}),
    (larc_around_sgd, larc, {"clip": True}),
    (larc_around_sgd, larc, {"clip": False}),
]


def backward(loss, optimizer, **options):
    with amp.scale_loss(loss, optimizer, **options) as scaled:
        scaled.backward()


@pytest.mark.parametrize("level", ["O0", "O2"])
@pytest.mark.parametrize(
    ("kind", "formula", "options"), FORMULAS, ids=lambda each: getattr(each, "__name__", str(each))
)
def test_an_optimizer_follows_its_formula_and_a_skipped_step_leaves_no_trace(kind, formula, options, level):
    model = nn.Linear(8, 4, bias=False)
    optimizer = kind(model.parameters(), lr=LR, weight_decay=DECAY, **options)
    start = want = model.weight.detach().double()
    amp.initialize(model, optimizer, opt_level=level, verbosity=0)
    state = {"m": 0, "v": 0}
    for count in (1, 2, 3):
        grad = torch.randn(4, 8).bfloat16().float()
        for factor in (INF, 1):
            optimizer.zero_grad()
            backward((model.weight.float() * grad).sum() * factor, optimizer)
            optimizer.step()
        want = formula(want, grad.double(), state, count, **options)
    rounds_gradients = level == "O2" and formula is larc
    assert error(model.state_dict()["weight"] - start, want - start) < (0.01 if rounds_gradients else 1e-4)


@pytest.mark.parametrize("delayed", [False, True])
def test_a_skipped_step_reaches_neither_a_wrapper_nor_its_optimizer(delayed):
    calls = []

    class Noam:
        def __init__(self, inner):
            self.inner, self.param_groups = inner, inner.param_groups

        def step(self):
            calls.append("wrapper")
            self.inner.step()

    model = mlp()
    inner = torch.optim.SGD(model.parameters(), 0.1)
    inner.register_step_post_hook(lambda *args: calls.append("inner"))
    amp.initialize(model, optimizer := Noam(inner), verbosity=0)
    for factor in (INF, 1):
        model.zero_grad()
        backward(model(X).sum() * factor, optimizer, delay_unscale=delayed)
        optimizer.step()
    assert calls == ["wrapper", "inner"]
    assert "step" not in vars(optimizer)


def test_a_scheduler_may_be_made_between_a_backward_and_its_step():
    model = mlp()
    model, optimizer = amp.initialize(model, torch.optim.SGD(model.parameters(), 0.1), verbosity=0)
    changes, scheduler = [], None
    for factor in (1, INF, 1):
        before = weights(model)
        optimizer.zero_grad()
        backward(model(X).sum() * factor, optimizer)
        scheduler = scheduler or torch.optim.lr_scheduler.StepLR(optimizer, 1)
        optimizer.step()
        scheduler.step()
        changes.append(not torch.equal(weights(model), before))
    assert changes == [True, False, True]


def test_losses_with_different_scales_share_one_backward():
    plain = mlp()
    model = copy.deepcopy(plain)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    amp.initialize(model, optimizer, num_losses=2, verbosity=0)
    amp._amp_state.loss_scalers[1]._loss_scale = 8.0
    out = model(X)
    with amp.scale_loss(out.sum(), optimizer, 0) as one, amp.scale_loss(out.square().sum(), optimizer, 1) as other:
        (one + other).backward()
    (plain(X).sum() + plain(X).square().sum()).backward()
    assert error(model[0].weight.grad, plain[0].weight.grad) < 0.02


def test_the_state_dict_is_fp32_at_o3_and_o0_takes_any_flags():
    assert {each.dtype for each in amp.initialize(mlp(), opt_level="O3", verbosity=0).state_dict().values()} == {F32}
    amp.initialize(mlp(), opt_level="O0", keep_batchnorm_fp32="False", master_weights=True, verbosity=0)
    assert amp._amp_state.opt_properties.master_weights is False


def test_init_does_nothing_or_names_initialize():
    with amp.init(enabled=False).scale_loss(X, None) as scaled:
        assert scaled is X
    with pytest.raises(ampfx.AmpfxError, match=r"amp\.initialize"):
        amp.init()


class Tagger(nn.Embedding):
    def tag(self, token):
        token.vector = self(torch.tensor([1]))


def test_a_part_that_is_unpickled_without_its_root_serves_a_plain_model():
    model = amp.initialize(nn.Sequential(Tagger(3, 8), nn.Linear(8, 4)), opt_level="O2", verbosity=0)
    part, token = pickle.loads(pickle.dumps(model[0])), types.SimpleNamespace()
    part.tag(token)
    assert torch.equal(token.vector, model.state_dict()["0.weight"][1:2])
    for whole in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model[0])):
        assert ampfx.explain(whole, torch.tensor([1])).level == "O2"


@pytest.mark.parametrize("name", _normalization.__all__)
def test_a_norm_is_torchs_with_apexs_keys(name):
    norm = getattr(_normalization, name)(8, eps=0.1, memory_efficient=True)
    theirs = nn.RMSNorm(8, 0.1) if "RMS" in name else nn.LayerNorm(8, 0.1)
    nn.init.normal_(theirs.weight)
    norm.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(
        norm(X.bfloat16() if "Mixed" in name else X.bfloat16().float()), theirs(X.bfloat16().float())
    )
    model = ampfx.transform(nn.Sequential(nn.Linear(8, 8), norm, nn.Linear(8, 2)), "O2")[0]
    assert not ampfx.explain(model, X).outside


def test_the_multi_tensor_ops_clip_and_flag():
    grads, flag = [torch.full((3,), 2.0), torch.full((1,), 2.0).half()], torch.zeros(1, dtype=torch.int32)
    total, each = _multi_tensor.multi_tensor_applier(_multi_tensor.multi_tensor_l2norm, flag, [grads], True)
    _multi_tensor.multi_tensor_applier(_multi_tensor.multi_tensor_scale, flag, [grads, grads], 1 / total)
    assert (total.tolist(), each[1].item(), grads[1].item(), flag.item()) == ([pytest.approx(4)], 2, 0.5, 0)
    _multi_tensor.multi_tensor_applier(_multi_tensor.multi_tensor_scale, flag, [[grads[0] * INF], grads[:1]], 1.0)
    assert flag.item() == 1


def with_norm():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 2))


def after_plain_sgd(steps):
    model = with_norm()
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    for _ in range(steps):
        optimizer.zero_grad()
        (2 * model(X).square().mean()).backward()
        optimizer.step()
    return torch.cat([each.detach().flatten() for each in model.parameters()])


@pytest.mark.parametrize("flat", [False, True])
def test_masters_by_hand_keep_small_updates(flat):
    model = _fp16_utils.network_to_half(with_norm())
    params, masters = _fp16_utils.prep_param_lists(model, flat)
    start, optimizer = nn.utils.parameters_to_vector(masters).detach(), torch.optim.SGD(masters, 1e-4)
    (2 * model(X).float().square().mean()).backward()
    _fp16_utils.model_grads_to_master_grads(params, masters, flat)
    optimizer.step()
    _fp16_utils.master_params_to_model_params(params, masters, flat)
    assert error(nn.utils.parameters_to_vector(masters) - start, after_plain_sgd(1) - after_plain_sgd(0)) < 0.01
    assert torch.equal(params[0].flatten(), masters[0].flatten()[:128].half())


def test_fp16_optimizer_accumulates_skips_and_resumes():
    def start():
        model = _fp16_utils.network_to_half(with_norm())
        options = {"dynamic_loss_scale": True, "dynamic_loss_args": {"init_scale": 256}, "verbose": False}
        return model, _fp16_utils.FP16_Optimizer(torch.optim.SGD(model.parameters(), 1e-4), **options)

    def masters():
        return nn.utils.parameters_to_vector(optimizer.param_groups[0]["params"]).detach()

    model, optimizer = start()
    before = masters()
    for factor in (1, INF, 1):
        optimizer.zero_grad()
        for _ in range(2):
            optimizer.backward(model(X).float().square().mean() * factor)
        optimizer.step()
        assert optimizer.overflow is (factor == INF)
        saved = model.state_dict(), optimizer.state_dict()
        model, optimizer = start()
        for part, state in zip((model, optimizer), saved, strict=True):
            part.load_state_dict(state)
    assert optimizer.loss_scale == 128
    assert error(masters() - before, after_plain_sgd(2) - after_plain_sgd(0)) < 0.01
