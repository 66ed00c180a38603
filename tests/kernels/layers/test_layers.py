"""The fused layers' kernels against torch's own ops in float64, on odd sizes and awkward layouts."""

import importlib
import math

import pytest
import torch
import torch.nn.functional as F
from kit import BF16, F16, F32, error

from ampfx.kernels.layers.activation import ACTIVATION
from ampfx.kernels.layers.attention import ATTENTION, attention
from ampfx.kernels.layers.batch_norm import BATCH_NORM, MEAN, VARIANCE
from ampfx.kernels.layers.column_sums import COLUMN_SUMS
from ampfx.kernels.layers.dropout import DROPOUT, dropout, survivors
from ampfx.kernels.layers.norm import NORM, Form
from ampfx.kernels.layers.rotation import ROTATION
from ampfx.kernels.runtime import _fused_op
from ampfx.kernels.runtime._first_use import FirstUseCheck

pytest.importorskip("triton" if torch.empty(0).is_cuda else "numba")
each_device = pytest.mark.each_device
# From NumPy, in Triton's interpreter.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
every_dtype = pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=["bf16", "fp16", "fp32"])


def rounding(dtype):
    """The most that rounding each element once can add, or for fp32 a short sum's error."""
    return 2e-6 if dtype is F32 else torch.finfo(dtype).eps / 2


def leaf(*shape, dtype=F32, scale=1.0, shift=0.0):
    return (torch.randn(shape) * scale + shift).to(dtype).requires_grad_()


def on_kernels(op, *args):
    """The op's result from its kernels, however small the call."""
    kernels = op.kernels_for(args)
    assert kernels is not None
    return op.run(kernels, *args)[0]


def matches(operation, args, definition, tolerance):
    """The result and each gradient must be those of definition(*args) in float64."""
    wide = [
        a.detach().double().requires_grad_(a.requires_grad) if torch.is_tensor(a) and a.is_floating_point() else a
        for a in args
    ]
    got, want = on_kernels(operation, *args), definition(*wide)
    grad = torch.randn(got.shape[::-1]).to(got.dtype).permute(*reversed(range(got.ndim)))
    got_grads, want_grads = (
        torch.autograd.grad(out, [a for a in inputs if getattr(a, "requires_grad", False)], grad.to(out.dtype))
        for out, inputs in ((got, args), (want, wide))
    )
    for index, (one, other) in enumerate(zip((got, *got_grads), (want, *want_grads), strict=True)):
        assert error(one, other) <= tolerance, index


@each_device
@every_dtype
@pytest.mark.parametrize("centre", [True, False], ids=["layer", "rms"])
@pytest.mark.parametrize(("rows", "shape", "affine"), [(1, (7,), True), (1031, (97,), True), (33, (3, 16), False)])
def test_norm(dtype, centre, rows, shape, affine):
    x = leaf(rows, *shape, dtype=dtype, shift=3)
    weight, bias = leaf(*shape) if affine else None, leaf(*shape) if affine and centre else None

    def definition(x, shift, residual, weight, bias, *_):
        return F.layer_norm(x, shape, weight, bias, 1e-5) if centre else F.rms_norm(x, shape, weight, 1e-5)

    matches(NORM, (x, None, None, weight, bias, None, Form(shape, 1e-5, centre, dtype)), definition, rounding(dtype))


@each_device
def test_a_norms_weight_gradient_is_summed_in_fp32_and_its_squares_do_not_overflow():
    x, weight, bias = leaf(20_000, 16, dtype=F16, scale=5000), leaf(16), leaf(16)
    out = on_kernels(NORM, x, None, None, weight, bias, None, Form((16,), 1e-5, True, F16))
    out.backward(torch.full_like(out, 2**-7))
    assert bias.grad.tolist() == [20_000 / 128] * 16
    assert error(out, F.layer_norm(x.double(), (16,), weight.double(), bias.double())) < rounding(F16)


@every_dtype
@pytest.mark.parametrize("name", ["gelu_tanh", "silu"])
@pytest.mark.parametrize("layout", ["plain", "halves", "channels last", "narrow"])
def test_activation(dtype, name, layout):
    x, other = {
        "plain": lambda: (leaf(9001, dtype=dtype, scale=3), None),
        "halves": lambda: leaf(3, 5, 2 * 37, dtype=dtype, scale=3).chunk(2, -1),
        "channels last": lambda: (leaf(2, 5, 7, 19, dtype=dtype).permute(0, 3, 1, 2), leaf(2, 19, 5, 7, dtype=dtype)),
        "narrow": lambda: (leaf(50, 6, dtype=dtype)[:, ::2], None),
    }[layout]()

    def definition(x, shift, other, _):
        active = F.silu(x) if name == "silu" else F.gelu(x, approximate="tanh" if "tanh" in name else "none")
        return active if other is None else active * other

    matches(ACTIVATION, (x, None, other, name), definition, rounding(dtype))


@each_device
@pytest.mark.parametrize("name", ["gelu_tanh", "silu", *["gelu"] * torch.empty(0).is_cuda])
def test_an_activation_is_exact_far_out_and_passes_an_overflow_on(name):
    x = torch.tensor([-1e30, -200, 0, 200, 1e30, math.inf, math.nan], dtype=BF16, requires_grad=True)
    out = on_kernels(ACTIVATION, x, None, None, name)
    out.sum().backward()
    assert out[:5].tolist() == x[:5].relu().tolist()
    assert x.grad[:5].tolist() == [0, 0, 0.5, 1, 1]
    assert not out[5:].isfinite().any()


@each_device
@every_dtype
@pytest.mark.parametrize(("shape", "table"), [((2, 3, 67, 38), (2, 1, 67, 38)), ((5, 64), (64,)), ((3, 9, 2), (9, 2))])
def test_rotation(dtype, shape, table):
    x = leaf(*shape, dtype=dtype).transpose(0, -2).contiguous().transpose(0, -2)

    def definition(x, cos, sin, _):
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat((-second, first), -1) * sin

    matches(ROTATION, (x, torch.randn(table), torch.randn(table), dtype), definition, rounding(dtype))


@every_dtype
@pytest.mark.parametrize("other", [BF16, F16, F32], ids=["bf16", "fp16", "fp32"])
def test_a_kernel_is_used_for_any_mix_of_dtypes_and_rounds_only_to_each_results_own(dtype, other):
    x, table = leaf(2, 2, 19, 38, dtype=dtype), torch.randn(19, 38).to(other)
    calls = {
        ROTATION: (x, table, table.flip(0), other),
        NORM: (x, None, None, None, None, None, Form((38,), 1e-5, True, other)),
        ATTENTION: (x, x, x, table[:, :19].float(), 0.1, False, 0.0, None, False),
    }
    for operation, args in calls.items():
        results = on_kernels(operation, *args), operation.definition(*args)
        results = [each[0] if isinstance(each, tuple) else each for each in results]
        grad = torch.randn_like(results[0])
        assert error(*(torch.autograd.grad(out, x, grad)[0] for out in results)) <= rounding(dtype), operation.name


@each_device
@every_dtype
@pytest.mark.parametrize(("residual", "ceiling"), [(False, 0), (False, 6.0), (True, 0), (True, math.inf)])
def test_batch_norm(dtype, residual, ceiling):
    x, skip = (leaf(5, 23, 13, 19, dtype=dtype, shift=shift).permute(0, 3, 1, 2) for shift in (2, 0))

    def definition(x, weight, bias, skip, *_):
        out = F.batch_norm(x, None, None, weight, bias, True, 0.25, 1e-5) + (0 if skip is None else skip)
        return out.clamp(0, ceiling) if ceiling else out

    args = x, leaf(19, scale=0.5), leaf(19, scale=0.5), skip if residual else None, 1e-5, ceiling
    matches(BATCH_NORM, args, definition, rounding(dtype))
    statistics = BATCH_NORM.run(BATCH_NORM.kernels_for(args), *args)[-1]
    torch.testing.assert_close((statistics[VARIANCE], statistics[MEAN]), torch.var_mean(x.float(), (0, 2, 3)))


def all_match(operation, args, definition, tolerance, used):
    """`matches` for those of several results that are used."""
    wide = [a.detach().double().requires_grad_() if getattr(a, "requires_grad", False) else a for a in args]
    found = []
    for results, inputs in ((operation.run(operation.kernels_for(args), *args), args), (definition(*wide), wide)):
        results, leaves = [results[at] for at in used], [a for a in inputs if getattr(a, "requires_grad", False)]
        grads = [
            torch.arange(at, at + each.numel()).sin().bfloat16().view(each.shape) for at, each in enumerate(results)
        ]
        found.append([*results, *torch.autograd.grad(results, leaves, grads, materialize_grads=True)])
    for index, (one, other) in enumerate(zip(*found, strict=True)):
        assert (one - other).norm() <= tolerance * other.norm(), index


@each_device
@pytest.mark.skipif(not torch.empty(0).is_cuda, reason="only a GPU's kernel takes these")
class TestOnAGpu:
    """What the Triton kernels fuse in, and the Numba ones do not."""

    @pytest.fixture(autouse=True)
    def _programs_take_several_tiles(self, monkeypatch):
        monkeypatch.setattr("ampfx.kernels.layers.norm._triton._SUMMING_THREADS", 3 * 128)
        monkeypatch.setattr("ampfx.kernels.runtime._tiles._SUMMING_PROGRAMS", 5)

    @pytest.mark.parametrize(
        ("stream", "second", "used", "p"),
        [(BF16, BF16, (0, 1), 0.25), (BF16, None, (0, 2), 0.0), (F32, BF16, (1,), 0.25), (F32, None, (2,), 0.0)],
    )
    @pytest.mark.parametrize("centre", [True, False], ids=["layer", "rms"])
    def test_a_norm_with_its_bias_dropout_and_sum(self, centre, stream, second, used, p):
        def definition(x, shift, residual, weight, bias, *_):
            total = residual + (x + shift) * (survivors(x.shape, p, seed) / (1 - p) if p else 1)
            result = F.layer_norm(total, (200,), weight, bias) if centre else F.rms_norm(total, (200,), weight, 1e-5)
            return result, result, total

        x, residual, seed = leaf(3, 19, 200, dtype=BF16), leaf(3, 19, 200, dtype=stream), torch.tensor(2**61 - 7)
        form = Form((200,), 1e-5, centre, stream, second, stream, p)
        args = x, leaf(200), residual, leaf(200), leaf(200) if centre else None, seed if p else None, form
        all_match(NORM, args, definition, rounding(BF16), used)

    @pytest.mark.parametrize("name", ["gelu", "gelu_tanh", "silu", "relu"])
    @pytest.mark.parametrize(("width", "is_gated"), [(300, True), (32, False)])
    def test_an_activation_with_its_bias(self, name, width, is_gated):
        def definition(x, shift, other, _):
            active = F.gelu(x + shift, approximate="tanh") if "tanh" in name else getattr(F, name)(x + shift)
            return active * other if is_gated else active

        x, other = leaf(3, 23, 2 * width, dtype=BF16, scale=3).chunk(2, -1)
        matches(ACTIVATION, (x, leaf(width), other if is_gated else None, name), definition, rounding(BF16))

    @pytest.mark.parametrize("used", [(0, 1), (1,)])
    @pytest.mark.parametrize("has_residual", [True, False])
    def test_a_batchnorm_with_two_readers(self, has_residual, used):
        def definition(x, weight, bias, skip, *_):
            return [(F.batch_norm(x, None, None, weight, bias, True) + (skip if has_residual else 0)).relu()] * 2

        x, skip = (leaf(3, 5, 7, 270, dtype=BF16, shift=shift).permute(0, 3, 1, 2) for shift in (30, 0))
        args = x, leaf(270), leaf(270), skip if has_residual else None, 1e-5, math.inf
        all_match(BATCH_NORM, args, definition, rounding(BF16), used)

    def test_column_sums(self):
        matrix = torch.randn(101, 700).to(BF16)[:, :333]
        assert error(on_kernels(COLUMN_SUMS, matrix), matrix.double().sum(0)) < rounding(F32)


def masks(queries, keys, dtype):
    seen = torch.rand(2, 1, queries, keys) > 0.3
    seen[..., keys // 2 :], seen[..., 0] = False, True
    return {
        "none": None,
        "causal": None,
        "boolean": seen,
        "padding": seen[:, :, :1],
        "bias": leaf(4, queries, keys),
        "half": leaf(queries, 1, dtype=dtype).detach(),
    }


@every_dtype
@pytest.mark.parametrize("mask", ["none", "causal", "boolean", "padding", "bias", "half"])
@pytest.mark.parametrize(
    ("queries", "keys", "key_heads", "width", "p"), [(67, 101, 4, 24, 0.0), (33, 5, 2, 70, 0.25), (1, 64, 1, 3, 0.0)]
)
def test_attention(dtype, mask, queries, keys, key_heads, width, p):
    q = leaf(2, queries, 4, width, dtype=dtype).transpose(1, 2)
    k, v = leaf(2, key_heads, width, keys, dtype=dtype).mT, leaf(2, key_heads, keys, 9, dtype=dtype)

    def definition(q, k, v, given, *_):
        k, v = (each.repeat_interleave(4 // key_heads, 1) for each in (k, v))
        scores = q @ k.mT * 0.25
        given = torch.ones(queries, keys).tril().bool() if mask == "causal" else given
        if given is not None:
            scores = scores + given if given.is_floating_point() else scores.masked_fill(~given, -math.inf)
        return scores.softmax(-1) * survivors(scores.shape, p, torch.tensor(12345)) / (1 - p) @ v

    if mask == "causal" and queries == 1:
        pytest.skip("one score has no gradient")
    args = q, k, v, masks(queries, keys, dtype)[mask], 0.25, mask == "causal", p, 12345, True
    matches(ATTENTION, args, definition, rounding(dtype))


def test_attention_gives_zeros_for_a_query_that_sees_nothing_and_passes_an_overflow_on():
    q, k, v = (leaf(1, 1, 3, 8) for _ in range(3))
    out = on_kernels(ATTENTION, q, k, v, torch.tensor([[False], [True], [True]]), 1.0, False, 0.0, None, False)
    out.sum().backward()
    assert not out[0, 0, 0].any()
    assert not q.grad[0, 0, 0].any()
    assert k.grad.isfinite().all()
    for poison in (math.inf, math.nan):
        assert on_kernels(ATTENTION, q, k + poison, v, None, 1.0, False, 0.0, None, False).isnan().all()


@pytest.mark.parametrize("batch", [(), (6,), (2, 3), (1, 2, 3)], ids=str)
def test_attentions_dropout_draws_the_mask_that_dropout_would(batch):
    q, k, v = (torch.randn(*batch, 200, 8) for _ in range(3))
    torch.manual_seed(1)
    want = dropout((q @ k.mT).softmax(-1), 0.5) @ v
    torch.manual_seed(1)
    assert error(attention(q, k, v, dropout_p=0.5, scale=1.0), want) < 1e-5


@pytest.mark.parametrize(
    "bad", [{"key": torch.ones(2, 3, 128, 9)}, {"attn_mask": torch.ones(5, 5)}, {"value": torch.ones(2, 3, 7, 8)}]
)
def test_attention_leaves_a_bad_call_to_torch(bad):
    good = dict.fromkeys(["query", "key", "value"], torch.ones(2, 3, 128, 8))
    with pytest.raises(RuntimeError, match=r"[sS]ize|shape"):
        attention(**good | bad, dropout_p=0.5)


@each_device
@every_dtype
def test_dropout(dtype):
    x = leaf(37, 1001, dtype=dtype).t()
    matches(
        DROPOUT,
        (x, 0.3, torch.tensor(2**62 - 9)),
        lambda x, p, seed: x * survivors(x.shape, p, seed) / 0.7,
        rounding(dtype),
    )
    assert dropout(x, 0.3).stride() == F.dropout(x, 0.3).stride()


@pytest.mark.parametrize("p", [0.001, 0.1, 0.5, 0.9])
def test_dropouts_distribution(p):
    """Each count is within five deviations of what independent draws give: alone, by row and column, and in pairs."""
    first, second = (dropout(torch.ones(1024, 1024), p) for _ in range(2))
    assert first.unique().tolist() == pytest.approx([0, 1 / (1 - p)])
    one, other = (first == 0), (second == 0)

    def deviations(events, chance, dim=None):
        count = events.numel() if dim is None else events.shape[dim]
        return (events.sum(dim) - count * chance) / math.sqrt(count * chance * (1 - chance))

    assert abs(deviations(one, p)) < 5
    assert abs(deviations(one & other, p * p)) < 5
    for dim in (0, 1):
        assert deviations(one, p, dim).square().mean() == pytest.approx(1, abs=0.3)
    for lag in (1, 2, 16, 1024, 8192):
        pairs = one.view(-1, 2, lag)
        assert abs(deviations(pairs[:, 0] & pairs[:, 1], p * p)) < 5


def test_dropout_follows_the_seed_whatever_the_dtype_layout_and_threads():
    def mask(x, seed=3, threads=1):
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        torch.manual_seed(seed)
        found = dropout(x) == 0
        torch.set_num_threads(before)
        return found

    x = torch.ones(512, 512)
    assert all(map(mask(x).equal, (mask(x.bfloat16()), mask(x.t()), mask(x, threads=3))))
    assert not mask(x).equal(mask(x, seed=4))


def test_a_profile_names_the_kernel():
    with torch.profiler.profile() as run:
        on_kernels(ACTIVATION, leaf(9), None, None, "silu").sum().backward()
    assert {"ampfx_activation", "ampfx_activationBackward"} <= {event.name for event in run.events()}


def test_a_kernel_that_is_wrong_gives_way_to_the_definition(monkeypatch):
    kernels = importlib.import_module("ampfx.kernels.layers.activation._numba")
    monkeypatch.setattr(kernels, "backward", lambda grad, *args: (grad,))
    monkeypatch.setattr(_fused_op, "FIRST_USE", FirstUseCheck())
    x = leaf(ACTIVATION.smallest)
    with pytest.warns(UserWarning, match="Numba kernel for activation failed its first-use check"):
        got = torch.autograd.grad(ACTIVATION(x, None, None, "gelu_tanh").sum(), x)
    torch.testing.assert_close(got, torch.autograd.grad(F.gelu(x, approximate="tanh").sum(), x), rtol=0, atol=0)
