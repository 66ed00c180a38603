"""Which matmuls and convolutions go to our own kernels, and which stay torch's."""

import pytest
import torch
import torch.nn.functional as F
from kit import BF16, F16, Net, error, grads, half_share
from rewrites import WIDTH, needs_kernels, net, rewrites_that_match_fp32, transformed, weighted
from torch import nn
from torch.profiler import profile
from torch.utils.flop_counter import FlopCounterMode

import ampfx
from ampfx import _hardware, _torch
from ampfx.kernels.layers import _linear

pytestmark = needs_kernels
RULE = _linear.fewest_products


@pytest.fixture(autouse=True)
def _without_native_bf16(monkeypatch, own_products):
    monkeypatch.setattr(_hardware, "_cpu_has", lambda dtype: False)


def ops_of(plain, x, rewrite):
    """The ops that got a rewrite, after a check against fp32."""
    rewrites_that_match_fp32(plain, x)
    return [row.op for row in ampfx.explain(transformed(plain)[0], x).rows if rewrite in row.rewrites]


def torch_kernels(call):
    call()
    with profile() as run:
        call()
    return {event.name for event in run.events()} & {"aten::mm", "aten::addmm", "aten::convolution"}


def test_our_kernels_get_half_operands_beside_a_layer_kept_in_fp32():
    plain = nn.Sequential(nn.Conv2d(16, 16, 3), nn.Flatten(), nn.Linear(64, 16), nn.Linear(16, 16))
    model, x = transformed(plain, keep_fp32=["3"])[0], torch.randn(16, 16, 4, 4)
    assert torch_kernels(lambda: model(x)) == {"aten::addmm"}
    assert half_share(lambda: model(x)) == pytest.approx(2 / 3)


MATMULS = {
    "linear by keyword": (lambda m, x: F.linear(input=x, bias=m.b, weight=m.w.T), ["linear"]),
    "addmm": (lambda m, x: torch.addmm(m.b, x[0], m.w), ["addmm"]),
    "addmm as a method": (lambda m, x: m.b.addmm(x[0], m.w), ["addmm"]),
    "matmul": (lambda m, x: x @ m.w, ["matmul"]),
    "reflected": (lambda m, x: m.w.__rmatmul__(x), ["matmul"]),
    "mm of a transposed left": (lambda m, x: m.w.T.mm(x[0].T), ["mm"]),
    "one tensor twice": (lambda m, x: m.w @ m.w.T, ["matmul"]),
    "written in place": (lambda m, x: (x @ m.w).mul_(2), ["matmul"]),
    "scaled": (lambda m, x: torch.addmm(m.b, x[0], m.w, alpha=2, beta=3), []),
    "a matrix as bias": (lambda m, x: torch.addmm(m.w[:20], x[0], m.w), []),
    "a number as bias": (lambda m, x: torch.addmm(m.b[:1], x[0], m.w), []),
    "batched": (lambda m, x: m.w.T @ x.mT, []),
    "a vector": (lambda m, x: x @ m.w[:, 0], []),
    "a short side": (lambda m, x: x @ m.w[:, :8], []),
}


@pytest.mark.parametrize("name", MATMULS)
def test_matmuls(name):
    forward, want = MATMULS[name]
    plain = Net(forward, w=nn.Parameter(torch.randn(33, 18)), b=nn.Parameter(torch.randn(18)))
    assert ops_of(plain, torch.randn(3, 20, 33), "fast_linear") == want


CONVOLUTIONS = {
    "strided": (lambda: nn.Conv2d(16, 17, (3, 2), (2, 1), (0, 2), (1, 2)), True),
    "same": (lambda: nn.Conv2d(16, 17, 3, padding="same", dilation=2), True),
    "valid": (lambda: nn.Conv2d(16, 17, 3, padding="valid"), True),
    "reflected": (lambda: nn.Conv2d(16, 17, 3, padding=1, padding_mode="reflect"), True),
    "channels last": (lambda: nn.Conv2d(16, 17, 3).to(memory_format=torch.channels_last), True),
    "one axis": (lambda: nn.Sequential(nn.Flatten(2), nn.Conv1d(16, 17, 5, 2, 1), nn.SiLU(inplace=True)), True),
    "same, but lopsided": (lambda: nn.Conv2d(16, 17, 2, padding="same"), False),
    "groups": (lambda: nn.Conv2d(16, 32, 3, groups=2), False),
    "transposed": (lambda: nn.ConvTranspose2d(16, 17, 3), False),
    "no batch": (lambda: nn.Sequential(nn.Flatten(0, 1), nn.Conv2d(32, 17, 3)), False),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(name):
    build, is_ours = CONVOLUTIONS[name]
    assert bool(ops_of(nn.Sequential(build()), torch.randn(2, 16, 9, 11), "fast_convolution")) == is_ours


@pytest.mark.parametrize("options", [{}, {"kdim": 32, "vdim": 32}], ids=["packed", "apart"])
def test_the_projections_of_multihead_attention(options):
    def forward(m, x):
        memory = x[..., :32] if options else x
        return m.attention(x, memory, memory, need_weights=False)[0]

    plain, x = Net(forward, attention=nn.MultiheadAttention(WIDTH, 2, **options)), torch.randn(20, 3, WIDTH)
    assert ops_of(plain, x, "fast_linear") == ["multi_head_attention_forward"]
    ours, torchs = (transformed(plain, disable_passes=disabled)[0] for disabled in (None, "fast_linear"))
    assert not torch_kernels(lambda: ours(x))
    assert torch_kernels(lambda: torchs(x))


def test_the_input_of_a_frozen_layer_may_be_written_to_and_differentiated_twice():
    plain, x = net(lambda m, h: (m.frozen(h) + h.mul_(2)).tanh(), frozen=nn.Linear(WIDTH, WIDTH).requires_grad_(False))
    model, _ = transformed(plain)
    for each in (model, plain):
        (slope,) = torch.autograd.grad(weighted(each(x.requires_grad_())), x, create_graph=True)
        (slope / slope.detach().norm()).square().sum().backward()
    assert error(grads(model), grads(plain)) < 0.02


def test_a_size_that_changes_is_judged_at_each_call(monkeypatch):
    monkeypatch.setattr(_linear, "fewest_products", lambda: 40 * 32 * 32)
    model, _ = transformed(nn.Sequential(nn.Linear(32, 32)))
    found = [bool(torch_kernels(lambda rows=rows: model(torch.ones(rows, 32)))) for rows in (20, 30, 40, 39, 0, 500)]
    assert found == [True, True, False, True, True, False]


def convolutions_of(model, x):
    """Whose kernel ran each convolution, and on what."""
    model(x)
    with profile(record_shapes=True) as run:
        model(x)
    names = {"aten::convolution": "torch", "ampfx_convolution": "ours"}
    return [(names[event.name], event.input_dtypes[0]) for event in run.events() if event.name in names]


@pytest.mark.parametrize(
    ("layer", "has_amx", "when_small"),
    [
        (lambda: nn.Conv2d(16, 16, 3, padding=1), False, "torch"),
        (lambda: nn.Sequential(nn.Flatten(2), nn.Conv1d(16, 16, 9, padding=4)), False, "torch"),
        (lambda: nn.Conv2d(16, 16, 3, padding=2, dilation=2), False, "ours"),
        (lambda: nn.Conv2d(16, 16, 3, padding=1), True, "ours"),
    ],
    ids=["plain", "one axis", "torch's gradient is wrong", "torch's second derivative is wrong"],
)
def test_a_convolution_that_becomes_too_small_for_our_kernel_stays_in_half(layer, has_amx, when_small, monkeypatch):
    monkeypatch.setattr(_linear, "fewest_products", lambda: 5 * 16**4 * 9)
    monkeypatch.setattr(_hardware, "has_amx", lambda: has_amx)
    plain = nn.Sequential(layer())
    model, _ = transformed(plain)
    for images, want in ((6, "ours"), (5, "ours"), (4, when_small)):
        x = torch.randn(images, 16, 16, 16)
        assert convolutions_of(model, x) == [(want, "c10::BFloat16")]
    for each in (model, plain):
        weighted(each(x)).backward()
    assert error(grads(model), grads(plain)) < 0.02


def test_a_flop_counter_sees_the_matmuls():
    model, _ = transformed(nn.Sequential(nn.Linear(32, 32)))
    model(torch.ones(20, 32))
    with pytest.warns(UserWarning, match="ampfx"), FlopCounterMode(display=False) as counter:
        model(torch.ones(20, 32))
    assert counter.get_total_flops() == 2 * 20 * 32 * 32


def test_fp16_and_a_denied_op_stay_torchs():
    plain, x = net(lambda m, h: h)
    assert "fast_linear" not in rewrites_that_match_fp32(plain, x, ("O2", F16))
    assert "fast_linear" not in rewrites_that_match_fp32(plain, x, ("O2", BF16), deny=["linear"])


def test_beside_native_bf16_a_convolution_must_be_channels_last(monkeypatch):
    monkeypatch.setattr(_hardware, "_cpu_has", lambda dtype: True)
    x = torch.randn(8, 16, 17, 17)
    for count, want in ((1, []), (2, ["conv2d"] * 2)):
        plain = nn.Sequential(*(nn.Conv2d(16, 16, 3, padding=1) for _ in range(count)))
        assert ops_of(plain, x, "fast_convolution") == want


@pytest.mark.parametrize(("native", "want"), [(True, 1), (False, 2)])
def test_beside_native_bf16_a_convolution_needs_many_weights(native, want, monkeypatch):
    monkeypatch.setattr(_hardware, "_cpu_has", lambda dtype: native)
    monkeypatch.setattr("ampfx.kernels.layers._convolution.FEWEST_WEIGHTS", 16 * 16 * 9 + 1)
    plain = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.Conv2d(16, 17, 3, padding=1))
    assert len(ops_of(plain, torch.randn(8, 16, 17, 17), "fast_convolution")) == want


@pytest.mark.parametrize(
    ("features", "want"),
    [("avx2", 1 << 22), ("avx2 avx512_bf16", 1 << 25), ("avx2 avx512_bf16 amx_bf16", 1 << 25), ("neon bf16", None)],
)
def test_the_cpus_that_get_our_product(features, want, monkeypatch):
    monkeypatch.setattr(_torch, "cpu_has", lambda feature: feature in features.split())
    monkeypatch.setattr(_hardware, "_cpu_has", lambda dtype: "bf16" in features)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    assert RULE() == want
