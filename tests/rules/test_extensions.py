"""Ops that are registered with torch.library get the dtypes that their kernels take."""

import copy
import itertools

import pytest
import torch
from kit import BF16, F16, F32, Net, both_ways, error, every_mode, falls_back, model_matches
from torch import Tensor, nn

import ampfx

pytestmark = pytest.mark.each_device
FP8 = torch.float8_e4m3fn
_NUMBERS = itertools.count()


def registered(function, fake, **options):
    """Under a new name each time, so that no test finds another's answer remembered."""
    op = torch.library.custom_op(f"ampfx_test::op_{next(_NUMBERS)}", function, **{"mutates_args": (), **options})
    op.register_fake(fake)
    return op


def doubling(*takes, seen=None, message="only these dtypes"):
    def double(x: Tensor) -> Tensor:
        if seen is not None:
            seen.append(x.dtype)
        if x.dtype not in takes:
            raise RuntimeError(message)
        return x * 2

    return registered(double, torch.empty_like)


def run(op, level="O1", **options):
    """The plan's last row for `op` on an activation."""
    plain, x = Net(lambda m, x: op(m.a(x)), a=nn.Linear(4, 4)), torch.randn(3, 4)
    model, _ = ampfx.transform(copy.deepcopy(plain), level, **options)
    with torch.no_grad():
        assert error(model(x), plain.a(x) * 2) < 0.01
        row = ampfx.explain(model, x).rows[-1]
    return row.dtype, row.reason


@both_ways
@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
def test_an_op_gets_fp32_unless_it_refuses_it(level, capture):
    seen = []
    assert run(doubling(F32, BF16, seen=seen), level, capture=capture) == ("fp32", "in no list")
    assert set(seen) == {F32}
    assert run(doubling(BF16, message="no"), level, capture=capture) == ("bf16", "its kernel needs half")


@both_ways
def test_allow_takes_an_op_without_a_backward_and_not_one_without_a_half_kernel(capture):
    both, wide = doubling(F32, BF16), doubling(F32)
    model, _ = ampfx.transform(Net(lambda m, x: both(m.a(x)), a=nn.Linear(4, 4)), allow=[both], capture=capture)
    assert ampfx.explain(model, torch.ones(4)).rows[-1].dtype == "bf16"
    assert run(wide, allow=[wide], capture=capture)[0] == "fp32"


@both_ways
def test_an_op_that_needs_half_gets_it_in_an_fp32_region_too(capture):
    assert run(doubling(BF16), keep_fp32=[""], capture=capture)[0] == "bf16"
    half_only = doubling(F16)
    assert run(lambda h: half_only(h.half()), "O0", capture=capture)[0] == "fp16"


@pytest.mark.filterwarnings("ignore:ampfx. under an outer")
def test_under_compilers():
    op = doubling(BF16)
    assert run(op, backend="aot_eager")[0] == "bf16"
    other = doubling(BF16)
    model, _ = ampfx.transform(Net(lambda m, x: other(m.a(x).exp()), a=nn.Linear(4, 4)), output_dtype=None)
    with torch.no_grad():
        assert torch.compile(model, backend="aot_eager")(torch.ones(4)).dtype is BF16


def test_an_op_that_checks_its_integers_which_a_trace_does_not_have():
    def double(x: Tensor, ends: Tensor) -> Tensor:
        assert x.dtype is BF16
        if ends[-1] != len(x):
            raise ValueError("the last sequence must end with the tokens")
        return x * 2

    op, ends = registered(double, lambda x, ends: torch.empty_like(x)), torch.tensor([0, 3], dtype=torch.int32)
    assert run(lambda h: op(h, ends))[0] == "bf16"


def test_an_op_that_is_there_for_its_side_effect_runs_once():
    calls = []

    def log(x: Tensor) -> None:
        calls.append(x.dtype)

    op = registered(log, lambda x: None)
    ampfx.transform(Net(lambda m, x: op(m.a(x)), a=nn.Linear(4, 4)), capture=False)[0](torch.ones(4))
    assert calls == [F32]


def flash_attention():
    """As flash-attn is built: a Function around two ops, of which the second writes the gradients.

    Its log-sum-exp has a name that says nothing, and nothing checks its dtype but the test.
    """
    statistics = set()

    def check(*tensors):
        if len({each.dtype for each in tensors}) > 1 or tensors[0].dtype is F32:
            raise RuntimeError("FlashAttention only support fp16 and bf16 data type")

    def forward(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        check(q, k, v)
        scores = q.float() @ k.float().mT
        return (scores.softmax(-1) @ v.float()).to(q.dtype), scores.logsumexp(-1)

    def backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, rows: Tensor, into: list[Tensor]) -> None:
        check(grad, q, k, v, out, *into)
        statistics.add(rows.dtype)
        grad, q, k, v, out = (each.float() for each in (grad, q, k, v, out))
        weights = (q @ k.mT - rows[..., None]).exp()
        scores = weights * (grad @ v.mT - (grad * out).sum(-1, keepdim=True))
        for target, value in zip(into, (scores @ k, scores.mT @ q, weights.mT @ grad), strict=True):
            target.copy_(value)

    forward_op = registered(forward, lambda q, k, v: (torch.empty_like(q), q.new_empty(q.shape[:-1], dtype=F32)))
    backward_op = registered(backward, lambda *args, **kwargs: None, mutates_args=["into"])

    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v):
            out, rows = forward_op(q, k, v)
            ctx.save_for_backward(q, k, v, out, rows)
            return out

        @staticmethod
        def backward(ctx, grad):
            q, k, v, out, rows = ctx.saved_tensors
            into = [torch.empty_like(each) for each in (q, k, v)]
            backward_op(grad, q, k, v, out=out, rows=rows, into=into)
            return tuple(into)

    return Attention.apply, statistics


@every_mode
@falls_back
def test_flash_attention_trains_and_its_statistics_stay_fp32(mode):
    flash, statistics = flash_attention()

    def forward(m, x):
        q, k, v = m.qkv(x).chunk(3, -1)
        q = q * torch.arange(8).cos()  # As a rotary embedding does, this makes the queries fp32.
        return (q @ k.mT).softmax(-1) @ v if v.dtype is F32 else flash(q, k, v)

    model_matches(lambda: (Net(forward, qkv=nn.Linear(4, 24)), (torch.randn(2, 5, 4),)), mode)
    assert statistics == {F32}


@both_ways
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("wanted", [BF16, F32], ids=str)
def test_a_weight_gets_what_the_kernel_takes_and_a_scale_stays_fp32(wanted, level, capture):
    seen = set()

    def norm(x: Tensor, weight: Tensor, q_scale: Tensor, counts: Tensor) -> Tensor:
        assert (x.dtype, weight.dtype) == (BF16, wanted)
        seen.add((q_scale.dtype, counts.dtype))
        return (x * weight * q_scale).to(BF16)

    op = registered(norm, lambda x, *others: torch.empty_like(x))
    plain = Net(
        lambda m, x: op(m.a(x), m.a.bias, m.scale, x.int()), a=nn.Linear(4, 4), scale=nn.Parameter(torch.ones(4))
    )
    assert ampfx.transform(plain, level, capture=capture)[0](torch.ones(3, 4)).shape == (3, 4)
    assert seen == {(F32, torch.int32)}


@both_ways
@pytest.mark.parametrize("level", ["O1", "O2"])
# Dynamo traces this private function without the scope, and so cannot capture it with a scale in half.
@pytest.mark.parametrize("scale_of", [Tensor.float, pytest.param(Tensor.clone, marks=falls_back)], ids=["fp32", "half"])
def test_an_fp8_product_keeps_its_out_dtype_and_its_scales(scale_of, level, capture, device):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP8")

    def forward(m, x):
        h = m.a(x)
        scale = scale_of(h.abs().amax() / 64)
        operands = (h / scale).to(FP8), m.b.weight.to(FP8).t()
        return torch._scaled_mm(*operands, scale, torch.ones(()), m.b.bias.to(BF16), out_dtype=BF16)

    plain, x = Net(forward, a=nn.Linear(16, 16), b=nn.Linear(16, 16)), torch.randn(16, 16)
    model, _ = ampfx.transform(copy.deepcopy(plain), level, capture=capture, output_dtype=None)
    with torch.no_grad():
        assert model(x).dtype is BF16
        assert error(model(x), plain(x)) < 0.05


@both_ways
@pytest.mark.filterwarnings("ignore:ampfx. part of the model")
def test_running_out_of_memory_is_not_remembered_as_a_missing_kernel(capture, monkeypatch):
    def full(*args, **kwargs):
        raise torch.OutOfMemoryError("out of memory")

    monkeypatch.setattr("ampfx.rules._probe._KNOWN", {})
    plain, x = Net(lambda m, x: m.a(x).cumsum(0), a=nn.Linear(4, 4)), torch.ones(3, 4)
    model, _ = ampfx.transform(plain, "O3", capture=capture, output_dtype=None)
    with monkeypatch.context() as patch:
        patch.setattr("ampfx.rules._probe.made_up", full)
        assert model(x).dtype is F32
    assert model(x).dtype is BF16
    assert len(ampfx.explain(model, x).graphs) == capture


@pytest.mark.cuda
@both_ways
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_torchs_varlen_attention(level, capture):
    from torch.nn.attention.varlen import varlen_attn

    def forward(m, x, ends):
        q, k, v = m.qkv(x).chunk(3, -1)
        q = q * torch.arange(16, device=x.device).cos()
        if x.is_cuda:
            return varlen_attn(q, k, v, ends, ends, 8, 8)
        return nn.functional.scaled_dot_product_attention(
            *[each.view(2, 8, 2, 16).transpose(1, 2) for each in (q, k, v)]
        )

    plain, x = Net(forward, qkv=nn.Linear(8, 48)), torch.randn(16, 2, 8)
    model, _ = ampfx.transform(copy.deepcopy(plain).cuda(), level, capture=capture)
    got, want = model(x.cuda(), torch.tensor([0, 8, 16], dtype=torch.int32).cuda()), plain(x, None)
    for out in (got, want):
        out.square().sum().backward()
    assert error(got.cpu(), want.transpose(1, 2).flatten(0, 1)) < 0.02
    assert error(model.qkv.weight.grad.cpu(), plain.qkv.weight.grad) < 0.02
