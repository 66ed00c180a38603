"""On a CPU without the half type, every product runs on torch's fp32 kernel and backward keeps only half tensors."""

import copy

import pytest
import torch
import torch.nn.functional as F
from kit import BF16, F16, INDUCTOR, Net, both_ways, error, falls_back, grads, half_share
from rewrites import WIDTH, net, rewrites_that_match_fp32, transformed, weighted
from torch import nn
from torch.profiler import profile

import ampfx
from ampfx import _hardware

pytestmark = [falls_back, pytest.mark.filterwarnings("ignore:ampfx. a backward through an fp16 model")]
KERNELS = ("mm", "bmm", "mv", "addmm", "addmm_", "baddbmm", "convolution", "mkldnn_rnn_layer", "_trilinear")
KERNELS += ("convolution_backward", "_scaled_dot_product_flash_attention_for_cpu")

LAYERS = {
    "linear": (lambda: nn.Linear(WIDTH, WIDTH), lambda m, h: m.part(h.transpose(0, 1)).transpose(0, 1).contiguous()),
    "one tensor twice": (None, lambda m, h: h @ h.mT / 8),
    "einsum": (None, lambda m, h: torch.einsum("bij,bjk,bkl->bil", h, h, h) / 64),
    "in place": (None, lambda m, h: (h + 1).baddbmm_(h, h.flip(0))),
    "convolution": (lambda: nn.Conv1d(WIDTH, WIDTH, 3, padding=1, groups=2), lambda m, h: m.part(h)),
    "transposed": (lambda: nn.ConvTranspose2d(8, 8, 1), lambda m, h: m.part(h)),
    "lstm": (lambda: nn.LSTM(WIDTH, WIDTH), lambda m, h: m.part(h)[0]),
    "gru": (lambda: nn.GRU(WIDTH, WIDTH), lambda m, h: m.part(h)[0]),
    "cell": (lambda: nn.LSTMCell(WIDTH, WIDTH), lambda m, h: m.part(h[0], (h[1], h[2]))[0]),
    "multi-head": (lambda: nn.MultiheadAttention(WIDTH, 2), lambda m, h: m.part(h, h, h)[0]),
    "attention": (None, lambda m, h: F.scaled_dot_product_attention(*[h[:2, None, :15]] * 3, torch.eye(15) * -1e9)),
}
every_layer = pytest.mark.parametrize("layer", LAYERS)


@pytest.fixture(autouse=True)
def _without_half_instructions(monkeypatch):
    monkeypatch.setattr(_hardware, "_cpu_has", lambda dtype: False)
    monkeypatch.setattr(_hardware, "has_amx", lambda: False)


def model_with(layer):
    build, forward = LAYERS[layer]
    return net(forward, part=build and build())


def half_kernels(model, x):
    """The products of a forward and a backward that ran on torch's half kernels, apart from tiny ones."""
    weighted(model(x)).backward()
    with profile(record_shapes=True) as run:
        weighted(model(x)).backward()
    events = [e for e in run.profiler.kineto_results.events() if e.name().removeprefix("aten::") in KERNELS]
    assert events
    return [e.name() for e in events if {"c10::BFloat16", "c10::Half"} & set(e.dtypes())]


@every_layer
@both_ways
@pytest.mark.parametrize("dtype", [BF16, F16], ids=["bf16", "fp16"])
def test_it_matches_fp32_on_no_half_kernel(layer, dtype, capture):
    plain, x = model_with(layer)
    rewrites_that_match_fp32(plain, x, ("O2", dtype), capture=capture)
    model, _ = transformed(plain, ("O2", dtype), capture=capture)
    assert half_kernels(model, x) == []
    assert half_share(lambda: model(x)) == 1


@pytest.mark.filterwarnings("ignore:ampfx. under an outer")
@pytest.mark.parametrize("layer", ["linear", "convolution", "gru", "multi-head", "attention"])
@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
@pytest.mark.parametrize("compiler", ["ours", "outer"])
def test_a_compiler_gets_no_half_kernel(layer, backend, compiler):
    plain, x = model_with(layer)
    model, _ = transformed(plain, backend=backend if compiler == "ours" else "eager")
    call = model if compiler == "ours" else torch.compile(model, backend=backend)
    assert half_kernels(call, x) == []
    for _ in range(2):
        weighted(plain(x)).backward()
    assert error(grads(model), grads(plain)) < 0.02


@every_layer
@both_ways
def test_backward_keeps_only_half_tensors(layer, capture):
    (plain, x), saved = model_with(layer), []
    model, _ = transformed(plain, capture=capture, output_dtype=None)
    model(x)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        model(x)
    assert {t.dtype for t in saved if t.is_floating_point() and t.numel() > 64} == {BF16}


@pytest.mark.parametrize("layer", ["linear", "convolution"])
@pytest.mark.parametrize("backend", [INDUCTOR])
def test_a_compiled_backward_keeps_the_half_operands_too(layer, backend):
    (plain, x), saved = model_with(layer), []
    model = torch.compile(transformed(plain, output_dtype=None)[0], backend=backend)
    model(x)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        model(x)
    weights = {weight.data_ptr() for weight in model.parameters()}  # Keeping those takes no memory.
    assert {t.dtype for t in saved if t.is_floating_point() and t.numel() > 64 and t.data_ptr() not in weights} == {
        BF16
    }


def test_no_widened_copy_outlives_a_forward_or_a_backward():
    def fp32_bytes():
        return sum(e.nbytes() for e in run.profiler.kineto_results.events() if e.name() == "[memory]")

    plain = nn.Sequential(nn.Linear(512, 512), nn.GRU(512, 512)).requires_grad_(False)
    model, x = transformed(plain, capture=False, master_weights=False)[0], torch.randn(3, 512, requires_grad=True)
    with profile(profile_memory=True) as run:
        out = model(x)[0]
        out.sum().backward(retain_graph=True)
    assert 0 < fp32_bytes() < 512 * 512


def test_a_profile_names_each_layer():
    plain = nn.Sequential(nn.Conv1d(16, 16, 3), nn.Linear(62, 64))
    model, x = transformed(plain)[0], torch.randn(8, 16, 64)
    with profile() as run:
        model(x)
    assert {"ampfx_linear", "ampfx_convolution"} <= {event.name for event in run.events()}


@both_ways
def test_an_offloader_may_give_back_another_layout(capture):
    plain, x = model_with("linear")
    model, _ = transformed(plain, capture=capture)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda t: t):
        weighted(model(x)).backward()
    weighted(plain(x)).backward()
    assert error(grads(model), grads(plain)) < 0.02


@both_ways
def test_a_write_to_an_operand_that_backward_needs_is_an_error(capture):
    plain, x = net(lambda m, h: (m.part(h) + h.mul_(2)).tanh(), part=nn.Linear(WIDTH, WIDTH))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        transformed(plain, capture=capture)[0](x).sum().backward()

    plain.part.requires_grad_(False)  # Its input is then not needed.
    model, _ = transformed(plain, capture=capture)
    for each in (model, plain):
        (slope,) = torch.autograd.grad(weighted(each(x.requires_grad_())), x, create_graph=True)
        (slope / slope.detach().norm()).square().sum().backward()
    assert error(grads(model), grads(plain)) < 0.02


@both_ways
def test_an_out_argument(capture):
    def forward(m, x):
        out = torch.empty(0, dtype=m.w.dtype)
        torch.mm(x, m.w, out=out)
        return out

    plain, x = Net(forward, w=nn.Parameter(torch.randn(64, 64), requires_grad=False)), torch.randn(64, 64)
    assert error(transformed(plain, capture=capture, master_weights=False)[0](x), plain(x)) < 0.01


@both_ways
def test_the_scores_inside_multihead_attention_overflow_too(capture):
    plain, x = net(lambda m, h: m.part(*[h * 2000] * 3)[0], part=nn.MultiheadAttention(WIDTH, 2))
    for disabled in ([], ["emulate_fp16"]):
        assert transformed(plain, ("O1", F16), capture=capture, disable_passes=disabled)[0](x).isnan().any()


@both_ways
def test_it_overflows_and_underflows_where_torchs_fp16_does(capture):
    plain, found = nn.Sequential(nn.Linear(64, 64, bias=False)), []
    nn.init.ones_(plain[0].weight)
    x = torch.tensor([1000.0, 1100.0, 1e-8, 1 + 2**-12])[:, None].repeat(1, 64).requires_grad_()
    for disabled in ([], ["emulate_fp16"]):
        options = {"capture": capture, "disable_passes": disabled, "scaler": ampfx.Scaler(enabled=False)}
        model, _ = ampfx.transform(copy.deepcopy(plain), dtype=F16, **options)
        out = model(x)
        found.append([out[:, 0].tolist(), torch.autograd.grad(out, x, x.detach())[0][:, 0].tolist()])
        assert bool(half_kernels(model, x)) == bool(disabled)
    assert found[0] == found[1] == [[64000, float("inf"), 0, 64]] * 2


def test_a_cpu_with_bf16_keeps_torchs_kernels(monkeypatch):
    monkeypatch.setattr(_hardware, "_cpu_has", lambda dtype: dtype is BF16)
    plain, x = model_with("linear")
    assert "aten::addmm" in half_kernels(transformed(plain)[0], x)
