"""Helpers for the passes that are there for speed, and a small model for each that is large enough to set it off."""

import copy
import importlib.util
import math

import pytest
import torch
import torch.nn.functional as F
from kit import BF16, Net, error, grads
from torch import nn

import ampfx

HAS_KERNELS = importlib.util.find_spec("triton" if torch.empty(0).is_cuda else "numba")
needs_kernels = pytest.mark.skipif(not HAS_KERNELS, reason="needs Numba, or on a GPU Triton")
WIDTH, LENGTH, HEADS = 64, 64, 4
CAUSAL = torch.ones(LENGTH, LENGTH).tril().bool()


def net(forward, inner=WIDTH, **parts):
    """`forward(m, h)` between two linear layers, and its input."""
    torch.manual_seed(0)
    layers = {"first": nn.Linear(WIDTH, inner), "last": nn.Linear(WIDTH, 8), "w": nn.Parameter(torch.rand(WIDTH) + 0.5)}
    return Net(lambda m, x: m.last(forward(m, m.first(x))), **layers, **parts), torch.randn(8, LENGTH, WIDTH)


def attention_net(attend, **parts):
    """`attend(m, q, k, v)` on four heads."""

    def forward(m, h):
        q, k, v = torch.unflatten(h * 2, -1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        return attend(m, q, k, v).transpose(1, 2).reshape(len(h), -1, WIDTH)

    return net(forward, 3 * WIDTH, **parts)


def image_net(forward, **parts):
    """`forward(m, h)` between two convolutions."""
    torch.manual_seed(0)
    first, middle, last = (nn.Conv2d(inputs, 16, 3, padding=1, bias=False) for inputs in (3, 16, 16))
    layers = {"first": first, "middle": middle, "last": last, "norm": nn.BatchNorm2d(16)}
    return Net(lambda m, x: m.last(forward(m, m.first(x))), **layers, **parts), torch.randn(8, 3, 60, 72)


def tanh_gelu(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


def rms_norm(m, x):
    h = x.to(torch.float32)
    return m.w * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def causal_attention(m, q, k, v):
    return (q @ k.mT / 4).masked_fill(~CAUSAL[: q.shape[2], : q.shape[2]], -math.inf).softmax(-1) @ v


def rotary(m, x):
    angles = torch.arange(x.shape[1], device=x.device)[:, None] * torch.linspace(0.01, 1, WIDTH, device=x.device)
    return x * angles.cos() + torch.cat((-x[..., WIDTH // 2 :], x[..., : WIDTH // 2]), -1) * angles.sin()


def classifier(loss):
    """`loss(logits, labels)` on 512 rows of 101 classes."""
    torch.manual_seed(0)
    labels = torch.randint(101, (8, LENGTH)).index_fill(1, torch.tensor(3), -100)
    model = Net(lambda m, x: loss(m.head(x), labels[: len(x), : x.shape[1]]), head=nn.Linear(WIDTH, 101))
    return model, torch.randn(8, LENGTH, WIDTH)


def flat_loss(logits, labels, **options):
    return F.cross_entropy(logits.float().view(-1, 101), labels.reshape(-1), **options)


# No ReLU: rounding flips it, which hides the error of the op under test.
EXAMPLES = {
    "fuse_gelu": lambda: net(lambda m, h: tanh_gelu(h)),
    "fuse_rms_norm": lambda: net(rms_norm),
    "narrow_norms": lambda: net(
        lambda m, h: m.mix(h := m.norm(h)) + h, norm=nn.LayerNorm(WIDTH), mix=nn.Linear(WIDTH, WIDTH)
    ),
    "fuse_attention": lambda: attention_net(causal_attention),
    "fuse_cross_entropy": lambda: classifier(flat_loss),
    "fuse_adapters": lambda: net(
        lambda m, h: m.base(h) + m.up(m.down(h)) * 1.5,
        base=nn.Linear(WIDTH, WIDTH),
        down=nn.Linear(WIDTH, 8, bias=False),
        up=nn.Linear(8, WIDTH, bias=False),
    ),
    "fuse_splits": lambda: net(lambda m, h: torch.mul(*h.split(2048, -1))[..., :WIDTH], 4096),
    "group_linear_layers": lambda: net(
        lambda m, h: (m.gate(h) * m.up(h))[..., :WIDTH], gate=nn.Linear(WIDTH, 2048), up=nn.Linear(WIDTH, 2048)
    ),
    "fuse_rotary": lambda: net(rotary),
    "fast_norms": lambda: net(lambda m, h: m.norm(h), norm=nn.LayerNorm(WIDTH)),
    "fast_activations": lambda: net(lambda m, h: (F.silu(h[..., :256]) * h[..., 256:])[..., :WIDTH], 512),
    "fast_embeddings": lambda: net(
        lambda m, h: h * m.table(torch.arange(h.shape[1], device=h.device) % 7).tanh(),
        table=nn.Embedding(1 << 14, WIDTH, padding_idx=3),
    ),
    "fast_attention": lambda: attention_net(lambda m, *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True)),
    "channels_last": lambda: image_net(lambda m, h: F.silu(h)),
    "widen_depthwise": lambda: image_net(lambda m, h: m.dw(h), dw=nn.Conv2d(16, 16, 3, 2, groups=16)),
    "fuse_batch_norm": lambda: image_net(lambda m, h: m.norm(m.middle(h)) + h),
}


def weighted(out):
    return (out * torch.linspace(0.5, 1.5, out.numel()).view(out.shape)).square().mean()


def transformed(model, mode=("O2", BF16), **options):
    scaler = None if mode[1] is BF16 else ampfx.Scaler(init_scale=256)
    return ampfx.transform(copy.deepcopy(model), mode[0], dtype=mode[1], scaler=scaler, **options)


def rewrites_that_match_fp32(plain, x, mode=("O2", BF16), tolerance=None, **options):
    """Checks the output, its layout, each gradient and the buffers against fp32's, and returns the plan's rewrites."""
    (model, scaler), plain = transformed(plain, mode, **options), copy.deepcopy(plain)
    got, want = model(x), plain(x)
    scaler.backward(weighted(got))
    weighted(want).backward()
    tolerance = tolerance or 2 * torch.finfo(mode[1]).eps
    assert got.stride() == want.stride()
    assert error(got, want) < tolerance
    assert error(grads(model), grads(plain)) < tolerance
    for (name, own), other in zip(model.named_parameters(), plain.parameters(), strict=True):
        assert other.grad is None or error(own.grad, other.grad) < 3 * tolerance, name
    torch.testing.assert_close(list(model.buffers()), list(plain.buffers()), rtol=tolerance, atol=tolerance)
    return ampfx.explain(model, x).rewrites
