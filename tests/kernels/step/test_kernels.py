"""One suite for the reference, Numba and Triton kernels, through their real launch code, against float64."""

import copy
import math

import pytest
import torch
from implementations import CASES, load
from kit import BF16, F16, F32, error, mlp, step, weights

import ampfx
from ampfx.kernels.step import _samples, _select
from ampfx.kernels.step._batches import Gradients, Mode, Rule, ScaleRule, Settings, Weights
from ampfx.kernels.step._moment_codes import Codes, decode
from ampfx.kernels.step._rounding import rounded_like
from ampfx.optim import _step_passes

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on inf and NaN in the interpreter.
INF, NAN = math.inf, math.nan
GUARD = 7


@pytest.fixture(params=CASES)
def case(request):
    return load(request.param)


class Tensors:
    """Makes empty, odd, block-edge, unaligned and channels-last tensors, each between two runs of guard values."""

    def __init__(self, kernels, device):
        block = kernels.programs.BLOCK if kernels.__name__.endswith("numba") else 2048
        sizes = [0, 1, 7, block // 2, block - 1, block, block + 1, 2 * block + 5]
        self.shapes = [((size,), 16) for size in sizes] + [((block + 3,), 17), ((), 16), ((4, 9, 11, 7), 16)]
        self.device, self.buffers = device, []

    def like(self, dtype, make=torch.randn):
        tensors = []
        for shape, offset in self.shapes:
            size = math.prod(shape)
            buffer = torch.full((offset + size + 16,), GUARD, dtype=dtype, device=self.device)
            self.buffers.append((buffer, offset, size))
            tensor = buffer[offset : offset + size].copy_(make(size))
            tensors.append(tensor.view(4, 11, 7, 9).permute(0, 3, 1, 2) if len(shape) == 4 else tensor.view(shape))
        return tensors

    def check_guards(self):
        for buffer, offset, size in self.buffers:
            assert (buffer[:offset] == GUARD).all(), "wrote before a tensor"
            assert (buffer[offset + size :] == GUARD).all(), "wrote past a tensor"


def scalar(value, device, dtype=F32):
    return torch.tensor(value, dtype=dtype, device=device)


def name(value):
    return getattr(value, "name", str(value).removeprefix("torch."))


UNSCALES = [
    *[(Mode.READ, dtype, dtype) for dtype in (F32, F16, BF16)],
    *[(Mode.WRITE, dtype, dtype) for dtype in (F32, F16, BF16)],
    *[(mode, dtype, F32) for mode in (Mode.WRITE, Mode.ADD) for dtype in (F16, BF16)],
    (Mode.ADD, F32, F32),
]


def gradients(tensors, mode, source_dtype, target_dtype):
    sources = tensors.like(source_dtype)
    in_place = mode is not Mode.ADD and source_dtype is target_dtype
    return Gradients(mode, sources, sources if in_place else tensors.like(target_dtype))


@pytest.mark.parametrize(("mode", "source_dtype", "target_dtype"), UNSCALES, ids=name)
def test_unscale(case, mode, source_dtype, target_dtype):
    kernels, device = case
    tensors = Tensors(*case)
    batch, factor = gradients(tensors, mode, source_dtype, target_dtype), 1 if mode is Mode.READ else 0.375
    want = [
        s.double() * factor + (t.double() if mode is Mode.ADD else 0)
        for s, t in zip(batch.sources, batch.targets, strict=True)
    ]
    squares = kernels.unscale(batch, scalar(0.375, device))
    for got, expected in zip(batch.targets, want, strict=True):
        # Products with 3/8 are exact in fp32 for half sources, so a half target must be rounded to nearest even.
        tolerance = 3e-7 if target_dtype is F32 else 0
        torch.testing.assert_close(got, expected.to(target_dtype), rtol=tolerance, atol=tolerance)
    torch.testing.assert_close(squares, torch.stack([w.square().sum() for w in want]), rtol=1e-5, atol=0)
    tensors.check_guards()


@pytest.mark.parametrize("where", ["first", "middle", "last"])
@pytest.mark.parametrize("poison", [INF, -INF, NAN])
@pytest.mark.parametrize(
    "variant", [(Mode.READ, BF16, BF16), (Mode.WRITE, F32, F32), (Mode.ADD, F16, F32)], ids=lambda v: name(v[0])
)
def test_unscale_flags_exactly_the_tensors_that_are_not_finite(case, variant, poison, where):
    kernels, device = case
    batch = gradients(Tensors(*case), *variant)
    poisoned = [1, 5, 7, 8, 10]
    for at in poisoned:
        tensor = batch.sources[at]
        memory = tensor.as_strided((tensor.numel(),), (1,))
        memory[{"first": 0, "middle": len(memory) // 2, "last": -1}[where]] = poison
    squares = kernels.unscale(batch, scalar(0.5, device))
    assert (~squares.isfinite()).nonzero().flatten().tolist() == poisoned


def test_a_finite_gradient_whose_square_overflows_is_not_flagged(case):
    kernels, device = case
    grads = [torch.full((5000,), 3e38, device=device)]
    squares = kernels.unscale(Gradients(Mode.READ, grads, grads), scalar(1, device))
    assert squares.item() == pytest.approx(5000 * 9e76, rel=1e-6)


def test_a_batch_of_empty_tensors_alone(case):
    kernels, device = case
    grads = [torch.empty(0, device=device)] * 2
    assert kernels.unscale(Gradients(Mode.WRITE, grads, grads), scalar(1, device)).tolist() == [0, 0]


STORAGE = [(F32, F32), (BF16, BF16), (BF16, F32), (F16, F32), (F16, F16)]
UPDATES = [(Rule.ADAM, *storage) for storage in STORAGE] + [
    (rule, *storage) for rule in (Rule.SGD, Rule.MOMENTUM) for storage in (STORAGE[0], STORAGE[1], STORAGE[3])
]
SETTINGS = [
    Settings(lr=0.01, decay=0.99, beta1=0.9, beta2=0.999, eps=1e-8, max_norm=2.0),
    Settings(lr=0.1, sign=-1.0, l2=0.05, beta1=0.5, beta2=0.9, eps=1e-3, nesterov=1.0, max_norm=2.0),
]


def weight_batch(tensors, rule, weight_dtype, grad_dtype):
    batch = Weights(rule, tensors.like(weight_dtype), tensors.like(grad_dtype))
    batch.groups = [at % 2 for at in range(len(batch.weights))]
    if rule is not Rule.SGD:
        batch.first_moments = tensors.like(F32)
    if rule is Rule.ADAM:
        batch.second_moments = tensors.like(F32, lambda size: torch.rand(size) + 0.01)
    if rule is Rule.ADAM or weight_dtype is not F32:
        batch.steps = [scalar(at * 30, tensors.device) for at in range(len(batch.weights))]
    return batch


def in_float64(batch, at, norm):
    group = (SETTINGS[batch.groups[at]])._replace(
        decay=SETTINGS[batch.groups[at]].decay if batch.rule is Rule.ADAM else 1
    )
    value = batch.weights[at].double()
    grad = batch.grads[at].double() * group.sign * min(1, group.max_norm / (norm + 1e-6)) + group.l2 * value
    if batch.rule is Rule.SGD:
        return [value - group.lr * grad]
    if batch.rule is Rule.MOMENTUM:
        velocity = group.beta1 * batch.first_moments[at].double() + grad
        return [value - group.lr * (grad + group.beta1 * velocity if group.nesterov else velocity), velocity]
    count = batch.steps[at].item() + 1
    first = group.beta1 * batch.first_moments[at].double() + (1 - group.beta1) * grad
    second = group.beta2 * batch.second_moments[at].double() + (1 - group.beta2) * grad**2
    change = first / (1 - group.beta1**count) / ((second / (1 - group.beta2**count)).sqrt() + group.eps)
    return [value * group.decay - group.lr * change, first, second, torch.tensor(count, device=value.device)]


@pytest.mark.parametrize(("rule", "weight_dtype", "grad_dtype"), UPDATES, ids=name)
def test_update(case, rule, weight_dtype, grad_dtype):
    kernels, device = case
    tensors = Tensors(*case)
    batch = weight_batch(tensors, rule, weight_dtype, grad_dtype)
    want = [in_float64(batch, at, norm=5.0) for at in range(len(batch.weights))]
    settings = SETTINGS if rule is Rule.ADAM else [group._replace(decay=1.0) for group in SETTINGS]
    kernels.update(batch, settings, scalar(25, device, torch.float64))
    for at, (value, *state) in enumerate(want):
        weight = batch.weights[at]
        spacing = 0 if weight_dtype is F32 else torch.finfo(weight_dtype).eps
        torch.testing.assert_close(weight.double(), value, rtol=1e-6 + spacing, atol=1e-6)
        if weight_dtype is not F32:  # Every kernel has the same noise, so only the last place of fp32 can differ.
            assert batch.steps[at] == at * 30 + 1
            assert (weight != rounded_like(weight, value.float(), batch.steps[at])).sum() <= weight.numel() / 200
        for column, expected in zip((batch.first_moments, batch.second_moments, batch.steps), state, strict=False):
            torch.testing.assert_close(column[at].double(), expected.double(), rtol=1e-6, atol=1e-6)
    tensors.check_guards()


@pytest.mark.parametrize("total", [INF, NAN])
@pytest.mark.parametrize("variant", [UPDATES[1], UPDATES[3], UPDATES[-3]], ids=lambda v: f"{name(v[0])}-{name(v[1])}")
def test_a_flagged_update_writes_nothing(case, variant, total):
    kernels, device = case
    tensors = Tensors(*case)
    batch = weight_batch(tensors, *variant)
    batch.grads[3].fill_(total)
    written = [*batch.weights, *batch.first_moments, *batch.second_moments, *batch.steps]
    before = [tensor.clone() for tensor in written]
    kernels.update(batch, SETTINGS, scalar(total, device, torch.float64))
    assert all(map(torch.equal, written, before))


@pytest.mark.parametrize(
    ("dtype", "start", "spacing"),
    [
        (BF16, 1.0, 2.0**-7),
        (BF16, -1.5, 2.0**-7),
        (F16, 1.0, 2.0**-10),
        (F16, -(2.0**-20), 2.0**-24),
        (F16, 0.0, 2.0**-24),
    ],
    ids=name,
)
def test_updates_below_the_spacing_of_half_add_up(case, dtype, start, spacing):
    kernels, device = case
    weight = torch.full((2048,), start, dtype=dtype, device=device)
    grad, count = torch.full((2048,), -spacing / 8, device=device), scalar(0, device)
    for _ in range(24):
        batch = Weights(Rule.SGD, [weight], [grad], steps=[count], groups=[0])
        kernels.update(batch, [Settings(lr=1.0)], scalar(1, device, torch.float64))
    moved = (weight.double() - start) / spacing
    # Each element makes 24 independent trials with a chance of 1/8.
    assert moved.mean().item() == pytest.approx(3, abs=0.15)
    assert moved.var().item() == pytest.approx(24 * 7 / 64, rel=0.15)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=name)
def test_a_weight_that_the_rule_leaves_alone_is_not_rounded(case, dtype):
    kernels, device = case
    every = torch.arange(-(2**15), 2**15, 7, device=device).to(torch.int16).view(dtype)
    before = every[every.isfinite()]
    batch = Weights(Rule.SGD, [before.clone()], [torch.zeros_like(before)], steps=[scalar(0, device)], groups=[0])
    kernels.update(batch, [Settings(lr=1.0)], scalar(0, device, torch.float64))
    assert torch.equal(batch.weights[0], before)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=name)
def test_nan_does_not_round_to_a_number(case, dtype):
    kernels, device = case
    nans = torch.tensor([0x7FFFFFFF, -1, 0x7F800001], dtype=torch.int32, device=device).view(F32)
    batch = Weights(
        Rule.SGD, [torch.ones(3, dtype=dtype, device=device)], [nans], steps=[scalar(0, device)], groups=[0]
    )
    kernels.update(batch, [Settings(lr=1.0)], scalar(0, device, torch.float64))
    assert batch.weights[0].isnan().all()


@pytest.mark.parametrize("shape", [(), (0,), (129,), (3, 50)])
def test_seed(case, shape):
    kernels, device = case
    gradient = torch.randn(shape, device=device).t()
    assert torch.equal(kernels.seed(gradient, scalar([24, 1 / 24, 0], device)), gradient * 24)


@pytest.mark.parametrize(
    ("scale", "clean", "total", "want"),
    [
        (8, 0, 1, (8, 1)), (8, 2, 1, (32, 0)), (32, 2, 1, (64, 0)), (256, 2, 1, (256, 0)),
        (8, 2, INF, (4, 0)), (8, 1, NAN, (4, 0)), (3, 0, INF, (2, 0)), (1, 0, INF, (1, 0)), (256, 0, INF, (128, 0)),
    ],
)  # fmt: skip
def test_update_scale(case, scale, clean, total, want):
    kernels, device = case
    state = scalar([scale, 1 / scale, clean], device)
    result = kernels.update_scale(state, scalar(total, device, torch.float64), ScaleRule(4.0, 0.5, 3, 2.0, 64.0))
    assert result.tolist() == [want[0], 1 / want[0], want[1]]
    assert state[0] == scale


def test_every_variant_passes_its_first_use_check(case):
    kernels, device = case
    checks = (
        [("seed", ()), ("update_scale", ())] + [("unscale", v) for v in UNSCALES] + [("update", v) for v in UPDATES]
    )
    assert [_samples.check(kernels, operation, variant, device) for operation, variant in checks] == [None] * len(
        checks
    )


@pytest.mark.parametrize(("level", "dtype"), [("O1", F16), ("O2", F16), ("O2", BF16)], ids=name)
def test_a_model_trains_through_these_kernels_as_through_the_reference(case, level, dtype, monkeypatch, request):
    kernels, device = case
    request.addfinalizer(_step_passes.compiled.cache_clear)
    plain, x = mlp().to(device), torch.randn(16, 8, device=device)

    def train(fast):
        chosen = _select.DeviceKernels({"tested": fast} if fast else {})
        monkeypatch.setattr(_step_passes, "kernels_for", lambda device: chosen)
        _step_passes.compiled.cache_clear()
        scaler = ampfx.Scaler(init_scale=2**22, growth_interval=3) if dtype is F16 else None
        model, scaler = ampfx.transform(copy.deepcopy(plain), level, dtype=dtype, scaler=scaler, capture=False)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
        skipped = [step(model, scaler, optimizer, x, max_grad_norm=0.05).skipped for _ in range(8)]
        return weights(model), skipped, scaler.get_scale()

    got, want = train(kernels), train(None)
    assert got[1:] == want[1:]
    assert any(got[1]) == (dtype is F16)
    assert not all(got[1])
    torch.testing.assert_close(got[0], want[0], rtol=0, atol=2e-6)


@pytest.mark.parametrize("storage", STORAGE, ids=lambda storage: "-".join(map(name, storage)))
def test_the_8_bit_update_writes_the_references_weights_and_codes(case, storage):
    kernels, device = case
    variant = Rule.ADAM_8BIT, *storage
    _samples.check(kernels, "update", variant, torch.device(device))
    batch, settings, total = _samples._inputs("update", variant, torch.device(device), 0.0)
    first, second = (
        each.double().flatten() for each in decode(Codes(*(c[0] for c in batch.columns[2:4]), batch.scales[0]))
    )
    grad, value = batch.grads[0].double() * 1.5 / 3, batch.weights[0].double()
    grad += 0.1 * value
    kernels.update(batch, settings, total)
    got = decode(Codes(batch.first_moments[0], batch.second_moments[0], batch.scales[0]))
    assert error(got[0].flatten(), 0.9 * first + 0.1 * grad) < 0.02
    assert error(got[1].flatten(), 0.99 * second + 0.01 * grad**2) < 0.01
