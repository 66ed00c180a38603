"""`ampfx.amp`, as scripts written for apex.amp use it."""

import copy
import itertools
import math
import types

import pytest
import torch
import torch.nn.functional as F
from kit import BF16, F16, F32, Net, error, falls_back, grads, linear, mlp, weights
from torch import nn

import ampfx
from ampfx import amp
from ampfx.optim._paths import why_general_path
from ampfx.optimizers import FusedAdam, FusedSGD

X = torch.linspace(-1, 1, 32).view(4, 8)
both_dtypes = pytest.mark.parametrize("dtype", [BF16, F16], ids=["bf16", "fp16"])


def backward(loss, optimizer, **options):
    with amp.scale_loss(loss, optimizer, **options) as scaled:
        scaled.backward()


def started(model=None, optimizer=torch.optim.SGD, **options):
    model = model or mlp()
    return amp.initialize(model, optimizer(model.parameters(), 0.1), **options)


def test_scale_loss_before_initialize_says_what_to_call():
    with pytest.raises(RuntimeError, match=r"amp\.initialize"):
        backward(X.sum(), torch.optim.SGD(mlp().parameters()))


@both_dtypes
def test_a_step_before_any_backward_with_a_scheduler_and_a_foreign_parameter(dtype):
    model, optimizer = amp.initialize(mlp(), torch.optim.SGD([torch.tensor([0])], 0.01), opt_level="O2", dtype=dtype)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.1)
    model.zero_grad()
    for _ in range(3):
        optimizer.step()
        scheduler.step()
    assert scheduler.get_last_lr() == pytest.approx([0.001])


@both_dtypes
def test_inputs_arrive_untouched(dtype):
    class Sentence(list):
        vector = X[0]

    seen, sentences = [], [Sentence("ab"), Sentence("c")]
    model = Net(
        lambda m, batch: (seen.append(batch), m.a(torch.stack([each.vector for each in batch])))[1], a=linear(8)
    )
    assert started(model, opt_level="O2", dtype=dtype)[0](sentences).dtype is F32
    assert seen[0] is sentences


@both_dtypes
def test_spellings_and_a_second_initialize(dtype):
    model = mlp()
    before, optimizer = weights(model), torch.optim.SGD(model.parameters(), 0.1)
    for level, name in (("02", "O2"), ("o1", "O1"), (2, "O2"), ("01", "O1")):
        assert amp.initialize(model, optimizer, opt_level=level, dtype=dtype) == (model, optimizer)
        assert ampfx.explain(model, X).level == name
    assert torch.equal(weights(model), before)


@both_dtypes
@falls_back
def test_a_layer_in_a_loop_trains(dtype):
    def forward(m, x):
        for _ in range(int(x.max() * 6)):
            x = m.cell(x).tanh()
        return x

    plain = Net(forward, cell=linear(8, 8))
    model, optimizer = started(copy.deepcopy(plain), dtype=dtype, loss_scale="128.0")
    with torch.no_grad():
        model(X)
    backward(model(X).square().mean(), optimizer)
    plain(X).square().mean().backward()
    assert error(grads(model), grads(plain)) < 0.02


def test_the_overflow_line_keeps_its_wording_and_is_explained_once(capsys):
    model, optimizer = started(opt_level="O2")
    assert "O2" in capsys.readouterr().out
    for _ in range(2):
        backward(model(X).sum() * math.inf, optimizer)
        optimizer.step()
        model.zero_grad()
    first, explanation, second = capsys.readouterr().out.splitlines()
    assert first == "Gradient overflow.  Skipping step, loss scaler 0 reducing loss scale to 32768.0"
    assert "normal" in explanation
    assert second.endswith("to 16384.0")
    model, optimizer = started(verbosity=0)
    backward(model(X).sum() * math.inf, optimizer)
    assert capsys.readouterr().out == ""


class Pair(nn.Module):
    def __init__(self, first):
        super().__init__()
        self.a, self.b = (nn.Parameter(torch.tensor([first + step, first + 1.0])) for step in (0, 2))

    def forward(self, x):
        return (x @ self.a + x @ self.b).sum()


@both_dtypes
@pytest.mark.parametrize("level", ["O0", "O1", "O2", "O3"])
@pytest.mark.parametrize(
    ("count", "split"), [(2, False), (2, True), pytest.param(3, False, marks=pytest.mark.slow), (3, True)]
)
def test_an_inf_in_any_step_loss_and_tensor_skips_what_it_must(dtype, level, count, split):
    """The numbers are exact in both half types, so the weights must equal those of an unscaled fp32 run."""
    x, all_models = torch.tensor([[1.0, 2.0]]), [Pair(first) for first in range(count)]
    first_weights = [copy.deepcopy(model.state_dict()) for model in all_models]

    def train(models, uses_amp, zeroing, own_scales, place):
        for model, state in zip(models, first_weights, strict=True):
            model.load_state_dict(state)
            model.zero_grad()
        groups = [{"params": model.parameters(), "lr": 0.25 * 2**at} for at, model in enumerate(models)]
        optimizers = [torch.optim.SGD(part, momentum=0.5) for part in ([groups[:1], groups[1:]] if split else [groups])]
        # With three models, the middle one is in both losses.
        parts = [models[:1], models[1:]] if count == 2 else [models[:2], models[1:]]
        named = [optimizers[: 1 if count == 2 else 2], optimizers[-1:]]
        if uses_amp:
            amp._amp_state.loss_scalers[0]._loss_scale, amp._amp_state.loss_scalers[1]._loss_scale = 4.0, 16.0
        for step in range(3):
            for owner in optimizers if zeroing == "optimizer" else models:
                owner.zero_grad(set_to_none=zeroing != "zeros")
            for at, part in enumerate(parts):
                loss = sum(model(x) for model in part)
                if not uses_amp:
                    loss.backward()
                    continue
                with amp.scale_loss(loss, named[at], loss_id=at * own_scales) as scaled:
                    scaled.backward()
                    if place[:2] == (step, at):
                        getattr(part[-1], place[2]).grad[0] = math.inf
            for optimizer in optimizers:
                if uses_amp or place[0] != step or optimizer not in named[place[1]]:
                    optimizer.step()
        return torch.cat(list(map(weights, models)))

    plain = copy.deepcopy(all_models)
    amp.initialize(all_models, opt_level=level, loss_scale="dynamic", num_losses=2, dtype=dtype, verbosity=0)
    places = [(None, 0, "a"), (0, 0, "a"), (0, 1, "b"), (1, 0, "b"), (1, 1, "a")]
    for case in itertools.product(("optimizer", "model", "zeros"), (False, True), places):
        assert torch.equal(train(all_models, True, *case), train(plain, False, *case)), case
        scales, (_, own_scales, (step, at, _)) = [4.0, 16.0], case
        scales[at * own_scales] /= 1 if step is None else 2
        assert [each.loss_scale() for each in amp._amp_state.loss_scalers] == scales, case


@both_dtypes
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("delay", [{}, {"delay_unscale": True}, {"delay_overflow_check": True}], ids=str)
def test_accumulation_clipping_and_a_group_added_later(dtype, level, delay):
    plain = mlp()
    model = copy.deepcopy(plain)
    optimizer, reference = (torch.optim.SGD(net[0].parameters(), 0.1) for net in (model, plain))
    amp.initialize(model, optimizer, opt_level=level, dtype=dtype, max_loss_scale=256)
    for own, net in ((optimizer, model), (reference, plain)):
        own.add_param_group({"params": net[2].parameters()})
    before, x = weights(plain), X.clone().requires_grad_()
    backward(model(X * 2).square().mean(), optimizer, **delay)
    assert amp.state_dict()["loss_scaler0"]["unskipped"] == (not delay)
    backward(model(x).square().mean(), optimizer)
    got, x.grad = x.grad, None
    (plain(X * 2).square().mean() + plain(x).square().mean()).backward()
    assert error(got, x.grad) < 0.02
    for own in (optimizer, reference):
        nn.utils.clip_grad_norm_(amp.master_params(own), 0.1)
        own.step()
    assert error(weights(model) - before, weights(plain) - before) < 0.02


class Wrapper:
    def __init__(self, params, lr):
        self.inner = torch.optim.RMSprop(params, lr)
        self.param_groups = self.inner.param_groups

    def step(self, closure=None):
        return self.inner.step(closure)


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("kind", [FusedAdam, torch.optim.Adagrad, Wrapper])
@pytest.mark.parametrize("way", ["plain", "closure", "never unscaled"])
def test_every_way_to_step_skips_an_overflow_and_takes_the_next(level, kind, way):
    model, optimizer = started(optimizer=kind, opt_level=level)
    for factor in (math.inf, 1.0):
        before = weights(model)

        def evaluate(factor=factor):
            model.zero_grad()
            backward(model(X).sum() * factor, optimizer, delay_unscale=way == "never unscaled")

        optimizer.step(evaluate if way == "closure" else evaluate())
        assert torch.equal(weights(model), before) is (factor != 1)
        assert weights(model).isfinite().all()
    assert amp.state_dict() == {"loss_scaler0": {"loss_scale": 32768.0, "unskipped": 1}}


def test_the_scale_grows_has_limits_and_is_saved():
    model, optimizer = started(min_loss_scale=256, max_loss_scale=1024, verbosity=0)
    for saved, factor, scale in ((512.0, 1, 1024), (1024.0, 1, 1024), (256.0, math.inf, 256)):
        amp.load_state_dict({"loss_scaler7": {"loss_scale": saved, "unskipped": 1999}})
        backward(model(X).sum() * factor, optimizer)
        assert amp.state_dict() == {"loss_scaler0": {"loss_scale": scale, "unskipped": 0}}
    with pytest.raises(ampfx.NonFiniteError, match="in a row"):
        [backward(model(X).sum() * math.nan, optimizer) for _ in range(99)]
    with pytest.raises(ampfx.AmpfxError, match=r"what amp\.state_dict"):
        amp.load_state_dict({"scale": 1.0})


def test_return_shapes_overrides_and_being_disabled():
    model, optimizer = mlp(), torch.optim.SGD(mlp().parameters())
    assert amp.initialize([model]) == [model]
    assert amp.initialize([model], [optimizer]) == ([model], [optimizer])
    norm = amp.initialize(nn.BatchNorm1d(8), opt_level="O3", keep_batchnorm_fp32="True", cast_model_outputs=F16)
    assert (norm.weight.dtype, norm(X).dtype) == (F32, F16)
    assert amp.initialize(model, opt_level="O1", master_weights=False)[0].weight.dtype is F32
    assert amp.initialize(model, opt_level="O2", master_weights=False)[0].weight.dtype is BF16
    assert {value.dtype for value in model.state_dict().values()} == {F32}
    assert ampfx.explain(amp.initialize(model, opt_level="O2", cast_model_type=F16), X).dtype == "fp16"
    assert ampfx.explain(amp.initialize(model, patch_torch_functions=False), X).level == "O0"
    plain = amp.initialize(mlp(), enabled=False, opt_level="O2")
    with amp.scale_loss(loss := plain(X).sum(), optimizer) as scaled:
        assert scaled is loss
    assert (plain[0].weight.dtype, amp.state_dict(), amp.load_state_dict({"any": 1})) == (F32, {}, None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"opt_level": "O7"}, "O0, O1, O2, O3"),
        ({"loss_scale": "dinamic"}, "dynamic"),
        ({"keep_batchnorm_fp32": "yes"}, "True or False"),
        ({"num_losses": 0}, "at least 1"),
        ({"min_loss_scale": 2**30}, "must not exceed"),
        ({"optimizers": "adam"}, "param_groups"),
    ],
)
def test_a_bad_option_leaves_the_model_as_it_was(options, message):
    model = mlp()
    with pytest.raises(ampfx.AmpfxError, match=message):
        amp.initialize(model, **{"opt_level": "O2", **options})
    assert model[0].weight.dtype is F32


@both_dtypes
def test_decorators_registrations_and_disable_casts(dtype):
    def dtypes(*args):
        return [each.dtype for each in args]

    extension, einsum = types.SimpleNamespace(kernel=dtypes), torch.einsum
    half, full, promote = amp.half_function(dtypes), amp.float_function(dtypes), amp.promote_function(dtypes)
    amp.register_half_function(extension, "kernel")
    amp.register_float_function(torch, "einsum")
    amp.register_half_function(F, "log_softmax")
    assert half(X) == [F32], "before initialize"

    def forward(m, x):
        h = m.a(x)
        with amp.disable_casts():
            inside = m.a(x).dtype, *half(x)
        ops = torch.einsum("ij,jk", x, m.a.weight).dtype, h.log_softmax(0).dtype
        return half(x), extension.kernel(x), full(h), promote(h, x), promote(h, h), inside, ops, h

    found = amp.initialize(Net(forward, a=linear(8, 8)), dtype=dtype)(X)[:-1]
    assert found == ([dtype], [dtype], [F32], [F32, F32], [dtype, dtype], (F32, F32), (F32, dtype))
    assert torch.einsum is einsum
    with pytest.warns(UserWarning, match="registered after"):
        amp.register_float_function(torch, "bmm")


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda p: FusedAdam(p, weight_decay=0.5), lambda p: torch.optim.AdamW(p, weight_decay=0.5)),
        (lambda p: FusedAdam(p, adam_w_mode=False, weight_decay=0.5), lambda p: torch.optim.Adam(p, weight_decay=0.5)),
        (FusedAdam, torch.optim.Adam),
        (lambda p: FusedSGD(p, 0.1, 0.9, nesterov=True), lambda p: torch.optim.SGD(p, 0.1, 0.9, nesterov=True)),
    ],
)
def test_the_fused_optimizers_are_torchs(ours, theirs):
    models = [model := mlp(), copy.deepcopy(model)]
    for model, make in zip(models, (ours, theirs), strict=True):
        model, optimizer = amp.initialize(model, make(model.parameters()), opt_level="O2")
        for _ in range(3):
            optimizer.zero_grad()
            backward(model(X).square().mean(), optimizer)
            assert why_general_path(optimizer) is None
            optimizer.step()
    assert torch.equal(*map(weights, models))


def test_fused_adam_loads_what_apex_saved():
    model, optimizer = started(nn.Linear(8, 1, bias=False), FusedAdam, opt_level="O2")
    moment = torch.full((1, 8), 1e-3)
    group = {"lr": 0.5, "bias_correction": True, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0, "step": 7}
    optimizer.load_state_dict(
        {"state": {0: {"exp_avg": moment, "exp_avg_sq": moment}}, "param_groups": [{**group, "params": [0]}]}
    )
    assert torch.equal(optimizer.state[model.weight]["exp_avg"], moment)
    backward(model(X).sum(), optimizer)
    optimizer.step()
    assert (optimizer.state[model.weight]["step"], optimizer.param_groups[0]["decoupled_weight_decay"]) == (8, True)


def test_a_part_that_is_lacking_names_its_replacement():
    with pytest.raises(ModuleNotFoundError, match="FusedLAMB"):
        from ampfx.optimizers import FusedMixedPrecisionLamb  # noqa: F401
    with pytest.raises(AttributeError, match="torchrun"):
        ampfx.parallel.multiproc  # noqa: B018
    assert not hasattr(ampfx.parallel, "Reducer")
    assert not hasattr(amp, "anything")


@pytest.mark.parametrize("level", ["O0", "O1", "O2", "O3"])
def test_cast_model_type_false_leaves_each_weight_as_it_is_and_trains_it(level):
    plain = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8).half().float(), nn.Linear(8, 2).half().float())
    model, x = copy.deepcopy(plain), torch.randn(4, 8)
    model[1].half()
    model[2].weight.data = model[2].weight.data.half()
    before, start = [each.dtype for each in model.parameters()], weights(plain)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    amp.initialize(model, optimizer, opt_level=level, cast_model_type=False, loss_scale=128.0, verbosity=0)
    assert torch.equal(weights(model), start)
    with amp.scale_loss(model(x).square().mean(), optimizer) as scaled:
        scaled.backward()
    optimizer.step()
    plain(x).square().mean().backward()
    torch.optim.SGD(plain.parameters(), 0.5).step()
    assert [each.dtype for each in model.parameters()] == before
    assert error(weights(model) - start, weights(plain) - start) < 0.02
