"""Each pattern in the spellings that models use, and the near misses that must be left alone."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from kit import BF16, F16, Net, error, grads
from rewrites import (
    CAUSAL,
    HEADS,
    LENGTH,
    WIDTH,
    attention_net,
    causal_attention,
    classifier,
    flat_loss,
    image_net,
    needs_kernels,
    net,
    rewrites_that_match_fp32,
    rms_norm,
    tanh_gelu,
    transformed,
    weighted,
)
from torch import nn

import ampfx
from ampfx.kernels.layers.attention._by_hand import half_bias


def cases(fused, left):
    # On a GPU, no gradient flows through scores that a bias has rounded away. cuda/test_attention.py has that case.
    marks = {"blind rows, added": [pytest.mark.cpu]}
    pairs = [pytest.param(f, name in fused, id=name, marks=marks.get(name, [])) for name, f in (fused | left).items()]
    return pytest.mark.parametrize(("forward", "is_fused"), pairs)


def written_between(x):
    x = x.clone()
    gate = torch.sigmoid(x.detach() * 1)
    x.mul_(2)
    return x * gate


@cases(
    {
        "erf": lambda x: x * 0.5 * (1.0 + torch.erf(x / 1.41421)),
        "factored": lambda x: 0.5 * x * (1.0 + torch.tanh(x * 0.7978845608 * (1.0 + 0.044715 * x * x))),
        "tensor constant": lambda x: (
            x * (1 + (torch.sqrt(torch.tensor(2 / math.pi)) * (x + 0.044715 * x**3)).tanh()) / 2
        ),
        "of a sum": lambda x: tanh_gelu(x + x.roll(1, 0)),
        "swish": lambda x: x.sigmoid() * x,
    },
    {
        "another constant": lambda x: 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.044715 * x**3))),
        "quick gelu": lambda x: x * torch.sigmoid(1.702 * x),
        "another gate": lambda x: x * torch.sigmoid(x.roll(1, 0)),
        "a part is read": lambda x: x * (gate := x.sigmoid()) + gate,
        "a write between": written_between,
    },
)
@pytest.mark.each_device
def test_gelu(forward, is_fused):
    assert ("fuse_gelu" in rewrites_that_match_fp32(*net(lambda m, h: forward(h)))) is is_fused


@pytest.mark.each_device
def test_a_pattern_with_an_op_that_the_user_denied_stays():
    assert "fuse_gelu" not in rewrites_that_match_fp32(*net(lambda m, h: tanh_gelu(h)), deny=["tanh"])


def mean_square(x, dim=-1):
    return (x * x).mean(dim, keepdim=True)


@cases(
    {
        "t5": lambda m, x: m.w * (x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)),
        "gemma": lambda m, x: ((h := x.float()) * (mean_square(h) + 1e-6).pow(-0.5) * (1 + m.w.float())).type_as(x),
        "divided": lambda m, x: x / torch.sqrt(1e-5 + torch.mean(x**2, dim=[2], keepdim=True)),
        "layer norm": lambda m, x: (h := x - x.mean(-1, True)) * (1 / (mean_square(h) + 1e-5).sqrt()) * m.w + m.w,
    },
    {
        "another dimension": lambda m, x: x * (mean_square(x, 1) + 1e-6).rsqrt(),
        "epsilon outside": lambda m, x: x / (mean_square(x).sqrt() + 0.1),
        "another tensor": lambda m, x: x.flip(0) * (mean_square(x) + 1e-6).rsqrt(),
        "upside down": lambda m, x: (mean_square(x) + 1e-6).sqrt() / (x.abs() + 1),
    },
)
@pytest.mark.each_device
def test_rms_norm(forward, is_fused):
    assert ("fuse_rms_norm" in rewrites_that_match_fp32(*net(forward))) is is_fused


@pytest.mark.parametrize(
    "forward", [rms_norm, lambda m, x: F.rms_norm(x, (WIDTH,))], ids=["by hand", "default epsilon"]
)
@pytest.mark.parametrize("size", [1e-3, 3e3])
@pytest.mark.each_device
def test_an_fp16_norm_keeps_its_epsilon_and_its_squares(forward, size):
    plain, x = net(lambda m, h: forward(m, h * size))
    assert error(transformed(plain, ("O2", F16))[0](x), plain(x)) < 0.005


@pytest.mark.each_device
def test_a_norms_result_stays_fp32_for_those_that_want_it():
    def dtype(after, level="O2", before=lambda m, x: m.a(x)):
        model = Net(lambda m, x: after(m, m.norm(before(m, x))), a=nn.Linear(4, 4), norm=nn.LayerNorm(4))
        rows = ampfx.explain(ampfx.transform(model, level)[0], torch.randn(2, 4)).rows
        return next(row.dtype for row in rows if row.op == "layer_norm")

    assert dtype(lambda m, h: m.a(h) + h) == dtype(lambda m, h: m.a(h), "O1", lambda m, x: m.a(x) + x) == "bf16"
    assert dtype(lambda m, h: m.a(h) + h, "O1", lambda m, x: m.a(x) + x) == "fp32"
    for after in (lambda m, h: h, lambda m, h: (m.a(h), h), lambda m, h: m.a(h) + h.exp(), lambda m, h: m.a(h.float())):
        assert dtype(after) == "fp32"


SOME_ROWS_BLIND = CAUSAL.tril(-3)
ALIBI = torch.arange(LENGTH) * 0.5 + 3000


def weights_are_read(m, q, k, v):
    weights = (q @ k.mT / 4).softmax(-1)
    return weights @ v + weights[..., :1]


@needs_kernels
@cases(
    {
        "scaled query": lambda m, q, k, v: torch.matmul(F.softmax((q / 4) @ k.transpose(-2, -1), dim=3), v),
        "upcast": lambda m, q, k, v: F.softmax(q @ k.mT * 0.25 + m.bias, -1, dtype=torch.float32).to(q.dtype) @ v,
        "einsum": lambda m, q, k, v: torch.einsum(
            "b h i j, b h j d -> b h i d", (torch.einsum("b h i d, b h j d -> b h i j", q, k) / 4).softmax(-1), v
        ),
        "bmm": lambda m, q, k, v: (
            (q.flatten(0, 1).bmm(k.flatten(0, 1).mT) / 4).softmax(-1).bmm(v.flatten(0, 1)).view(v.shape)
        ),
        "where": lambda m, q, k, v: torch.where(CAUSAL, q @ k.mT / 4, torch.full([], -1e30)).softmax(-1) @ v,
        "blind rows, filled": lambda m, q, k, v: (q @ k.mT / 4).masked_fill(~SOME_ROWS_BLIND, -1e9).softmax(-1) @ v,
        "blind rows, added": lambda m, q, k, v: (q @ k.mT / 4 + ~SOME_ROWS_BLIND * -1e30).softmax(-1) @ v,
        "scaled last": lambda m, q, k, v: ((q @ k.mT + m.bias).masked_fill(~CAUSAL, -math.inf) / 4).softmax(-1) @ v,
        "filled, then scaled": lambda m, q, k, v: ((q @ k.mT).masked_fill(~CAUSAL, -1e4) / 4).softmax(-1) @ v,
        "positions": lambda m, q, k, v: (ALIBI + q @ k.mT / 4).softmax(-1) @ v,
    },
    {
        "another dimension": lambda m, q, k, v: (q @ k.mT / 4).softmax(-2) @ v,
        "a mild fill": lambda m, q, k, v: (q @ k.mT / 4).masked_fill(~CAUSAL, -2.0).softmax(-1) @ v,
        "a fill that is scaled down": lambda m, q, k, v: ((q @ k.mT).masked_fill(~CAUSAL, -1e4) / 5e3).softmax(-1) @ v,
        "capped": lambda m, q, k, v: (q @ k.mT / 4).tanh().softmax(-1) @ v,
        "weights are read": weights_are_read,
        "transposed": lambda m, q, k, v: torch.einsum("bhji,bhjd->bhid", (q @ k.mT / 4).softmax(-1), v),
        "widened": lambda m, q, k, v: (q.float() @ k.float().mT / 4).softmax(-1) @ v,
    },
)
@pytest.mark.each_device
def test_attention(forward, is_fused):
    plain, x = attention_net(forward, bias=nn.Parameter(torch.randn(HEADS, LENGTH, LENGTH)))
    assert ("fuse_attention" in rewrites_that_match_fp32(plain, x)) is is_fused


@needs_kernels
@pytest.mark.each_device
def test_fused_attention_on_torchs_kernel_has_a_second_derivative():
    plain, x = attention_net(causal_attention)
    model, _ = transformed(plain)
    for each in (model, plain):
        small = x[:2, :9].clone().requires_grad_()
        (slope,) = torch.autograd.grad(weighted(each(small)), small, create_graph=True)
        slope.square().sum().backward()
    assert error(grads(model), grads(plain)) < 0.03


@needs_kernels
@pytest.mark.each_device
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_query_whose_keys_a_bias_all_hides_still_trains_itself_and_them(backend):
    def forward(m, x, keep):
        q, k, v = torch.unflatten(m.qkv(x), -1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        return (q @ k.mT * 0.25 + (1 - keep)[:, None, None] * -1e9).softmax(-1) @ v

    plain, x = Net(forward, qkv=nn.Linear(32, 96)), torch.randn(2, 48, 32)
    keep = torch.tensor([[1.0], [0.0]]).expand(2, 48)
    model, scaler = ampfx.transform(copy.deepcopy(plain), "O1", dtype=BF16, backend=backend)
    scaler.backward(model(x, keep).square().mean())
    plain(x, keep).square().mean().backward()
    assert "fuse_attention" in ampfx.explain(model, (x, keep)).rewrites
    for got, want in zip(model.qkv.weight.grad.chunk(3), plain.qkv.weight.grad.chunk(3), strict=True):
        assert error(got, want) < 0.02


def test_a_bias_for_a_gpu_keeps_the_differences_that_matter():
    bias = torch.stack([ALIBI, torch.full((LENGTH,), -3e38), torch.full((LENGTH,), -math.inf)])
    for dtype in (BF16, F16):
        rounded = half_bias(bias, bias.amax(-1, keepdim=True), dtype).float()
        torch.testing.assert_close(rounded[:2].softmax(-1), bias[:2].softmax(-1))
        assert rounded[2].isneginf().all()


@needs_kernels
@cases(
    {
        "options": lambda y, t: flat_loss(y, t, reduction="none", label_smoothing=0.1),
        "weights": lambda y, t: flat_loss(y, t, weight=torch.linspace(1, 2, 101)),
        "transposed": lambda y, t: F.cross_entropy(y.transpose(1, 2), t.relu(), ignore_index=0, reduction="sum") / 512,
        "shifted": lambda y, t: F.cross_entropy(
            y.float()[:, 1:].contiguous().view(-1, 101), t[:, 1:].flatten().relu().roll(1)
        ),
        "nll": lambda y, t: F.nll_loss(y.view(-1, 101).log_softmax(-1), t.flatten()),
    },
    {
        "soft labels": lambda y, t: F.cross_entropy(y.view(-1, 101), F.one_hot(t.flatten().relu(), 101).float()),
        "written later": lambda y, t: flat_loss(y, t) + y.mul_(2).mean(),
        "fp32 is read": lambda y, t: flat_loss(y := y.float(), t) + y.square().mean(),
    },
)
@pytest.mark.each_device
def test_cross_entropy(forward, is_fused):
    assert ("fuse_cross_entropy" in rewrites_that_match_fp32(*classifier(forward))) is is_fused


@needs_kernels
@pytest.mark.each_device
def test_cross_entropy_keeps_no_fp32_logits():
    plain, x = classifier(flat_loss)
    saved = []
    model, _ = transformed(plain)
    model(x)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        model(x)
    assert {t.dtype for t in saved if t.numel() >= 512 * 101} == {BF16}


@needs_kernels
def test_cross_entropy_refuses_a_bad_label():
    plain, x = classifier(lambda y, t: flat_loss(y, t.clamp(min=101)))
    with pytest.raises(IndexError, match="Target 101 is out of bounds"):
        transformed(plain)[0](x)


TABLE = torch.randn(LENGTH, WIDTH)


def chunked(m, x):
    first, second = x.chunk(2, dim=-1)
    return TABLE.cos() * x + TABLE.sin() * torch.cat([-second, first], dim=-1)


@needs_kernels
@cases(
    {"chunk": chunked},
    {
        "the other sign": lambda m, x: x * TABLE + torch.cat((x[..., 32:], -x[..., :32]), -1) * TABLE,
        "uneven": lambda m, x: x * TABLE + torch.cat((-x[..., 16:], x[..., :16]), -1) * TABLE,
        "learnt angles": lambda m, x: x * m.w.cos() + torch.cat((-x[..., 32:], x[..., :32]), -1) * m.w.sin(),
    },
)
def test_rotary(forward, is_fused):
    assert ("fuse_rotary" in rewrites_that_match_fp32(*net(forward))) is is_fused


def written_through_a_view(m, h):
    h = m.middle(h)
    h.view(8, -1)[:, :100] = 0
    return m.middle(h)


def in_place_block(m, h):
    out = m.norm(m.middle(h))
    out += h
    return F.relu(out, inplace=True)


def skip_is_written(m, h):
    skip = h + 1
    out = m.norm(m.middle(h)) + skip
    skip.mul_(2)
    return out + skip


IMAGE_STEPS = {
    "view": lambda m, h: m.middle(h).view(8, 4, 4, 60, 72).transpose(1, 2).reshape(h.shape),
    "written through a view": written_through_a_view,
    "dropout": lambda m, h: F.dropout2d(m.middle(h), 0.5, False) * torch.dropout(m.middle(h), 0.5, False),
    "pools": lambda m, h: F.interpolate(F.avg_pool2d(h, 2) + F.max_pool2d(h, 1, 2), scale_factor=2, mode="bilinear"),
    "squeeze": lambda m, h: (
        h * m.middle(h).mean((2, 3), keepdim=True).sigmoid() * F.adaptive_avg_pool2d(h, 1).view(8, 16, 1, 1).exp()
    ),
    "cat": lambda m, h: torch.cat([h, m.middle(h)], 2),
    "transposed": lambda m, h: F.conv_transpose2d(h, m.middle.weight, stride=2),
    "depthwise": lambda m, h: F.conv2d(h, m.middle.weight[:, :1].contiguous(), groups=16),
    "strides": lambda m, h: m.middle(h).as_strided((8, 16, 10, 12), (69120, 4320, 144, 2)),
    "in-place block": in_place_block,
    "relu6": lambda m, h: F.hardtanh(
        F.batch_norm(h, None, None, m.norm.weight * 3, m.norm.bias + 3, True), 0.0, 6.0, True
    ),
    "skip is written": skip_is_written,
}


@pytest.mark.parametrize("name", IMAGE_STEPS)
@pytest.mark.each_device
def test_channels_last_changes_nothing_that_a_model_can_see(name):
    assert "channels_last" in rewrites_that_match_fp32(*image_net(IMAGE_STEPS[name]), tolerance=0.03)


@pytest.mark.each_device
def test_channels_last_keeps_hooked_activations_dropouts_masks_and_the_gradients_layout():
    plain, x = image_net(lambda m, h: torch.dropout(m.middle(h), 0.5, True))
    model, _ = transformed(plain, output_dtype=None)
    if x.is_cuda:  # Its dropout kernel draws another mask for fp32 than for half.
        plain, _ = transformed(plain, output_dtype=None, disable_passes=["channels_last"])
    found, seen = [], []
    for each in (model, plain):
        seen.clear()
        each.middle.register_forward_hook(lambda module, args, out: seen.append(out))
        torch.manual_seed(1)
        loss = weighted(each(x).float())
        found.append(torch.autograd.grad(loss, [*seen, each.middle.weight]))
        assert seen[0].is_contiguous()
        assert found[-1][1].is_contiguous()
    assert max(map(error, *found)) < 0.02


def test_one_convolution_or_a_heavy_one_keeps_its_layout(monkeypatch):
    monkeypatch.setattr("ampfx._hardware._cpu_has", lambda dtype: True)
    single, heavy = (
        nn.Sequential(nn.Conv2d(3, 16, 3)),
        nn.Sequential(nn.Conv2d(256, 256, 3, padding=1), nn.Conv2d(256, 256, 3)),
    )
    for plain, x in ((single, torch.randn(8, 3, 32, 32)), (heavy, torch.randn(8, 256, 4, 4))):
        assert not ampfx.explain(transformed(plain)[0], x).rewrites
