"""Each attention on a GPU gets a kernel that is right for it. The null GPU's cuDNN has the real one's faults."""

import math

import pytest
import torch
import torch.nn.functional as F
from kit import BF16, Net, both_ways, error, falls_back, grads
from torch import nn
from torch.nn.attention import sdpa_kernel
from torch.utils.checkpoint import checkpoint
from watching import assert_matches, events_of, on_gpu

import ampfx
from ampfx.kernels.layers.attention._choice import CUDNN, EFFICIENT, FLASH, MATH, Call, choose_kernel

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("with_cudnn_attention")]
needs_hopper = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] != 9, reason="torch ranks cuDNN first there"
)
backends = pytest.mark.parametrize("backend", ["eager", "aot_eager"])
sdpa = F.scaled_dot_product_attention


def kernel_for(queries, keys=None, *, mask=None, is_causal=False, key_heads=4, batch=2):
    def heads(count, length):
        return torch.empty(batch, count, length, 64, dtype=BF16, device="cuda", requires_grad=True)

    keys = keys or queries
    if mask is not None:
        mask = torch.empty(queries, keys, dtype=BF16, device="cuda", requires_grad=mask == "learned")
    return choose_kernel(Call(heads(4, queries), heads(key_heads, keys), heads(key_heads, keys), mask, 0.0, is_causal))[
        0
    ]


@needs_hopper
@pytest.mark.parametrize(
    ("sizes", "options", "kernel"),
    [
        ((256,), {}, CUDNN),
        ((197,), {"mask": "fixed"}, CUDNN),
        ((256,), {"mask": "fixed", "key_heads": 2}, CUDNN),
        ((192,), {"is_causal": True}, CUDNN),
        ((192,), {}, FLASH),
        ((192,), {"mask": "fixed"}, EFFICIENT),
        ((256, 64), {"mask": "fixed", "key_heads": 2}, EFFICIENT),
        ((256,), {"mask": "learned"}, EFFICIENT),
        ((1, 256), {}, FLASH),
    ],
    ids=str,
)
def test_the_kernel_follows_from_the_call(sizes, options, kernel):
    assert kernel_for(*sizes, **options) is kernel


@needs_hopper
def test_lengths_that_vary_get_few_plans_and_keep_their_kernels():
    lengths = [*range(100, 110), 512, 1024]
    chosen = [kernel_for(length) for length in lengths]
    assert chosen == [CUDNN] * 2 + [FLASH] * 8 + [CUDNN] * 2
    with torch.no_grad():
        assert [kernel_for(length) for length in reversed(lengths)] == chosen[::-1]
    assert sum(kernel_for(128, batch=batch) is CUDNN for batch in range(1, 100)) < 16


def test_torchs_settings_are_obeyed(request):
    for kernel in (FLASH, EFFICIENT, MATH):
        with sdpa_kernel(kernel):
            assert kernel_for(256) is kernel
    with sdpa_kernel([EFFICIENT, FLASH, CUDNN], set_priority=True):
        assert kernel_for(256) is EFFICIENT
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    assert kernel_for(256) is FLASH


def by_hand(q, k, v, mask=None):
    scores = q @ k.mT * q.shape[-1] ** -0.5
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype is torch.bool else scores + mask
    return scores.softmax(-1) @ v


written = pytest.mark.parametrize("attend", [by_hand, sdpa], ids=["by hand", "sdpa"])


def heads_of(projected):
    return [torch.unflatten(each, -1, (2, 8)).transpose(1, 2) for each in projected.chunk(3, -1)]


def net(attend, **parts):
    return Net(lambda m, x, *others: attend(*heads_of(m.qkv(x)), *others), qkv=nn.Linear(8, 48), **parts)


def kernels_of(call):
    names = {event.name().removeprefix("aten::_scaled_dot_product_") for event in events_of(call)}
    return names & {"cudnn_attention", "flash_attention", "efficient_attention", "attention_math"}


def with_low_scores(layer_bias):
    layer_bias.data[0], layer_bias.data[16] = 16.0, -20.0


def padding(length):
    return (torch.arange(length) < torch.tensor([[length], [length - 9]]))[:, None, None]


@backends
@written
def test_low_scores_under_a_mask_keep_finite_gradients_at_any_length(attend, backend):
    plain = net(attend)
    plain.qkv.weight.data[[0, 16]] = 0
    with_low_scores(plain.qkv.bias)
    model = on_gpu(plain, backend=backend)
    for length in (64, 40, 192):
        assert_matches(model, plain, torch.randn(2, length, 8), padding(length), tolerance=0.1)


@both_ways
def test_a_multi_head_attention_layer_is_kept_from_that_fault_too(capture):
    def forward(m, x, hidden):
        return m.attention(x, x, x, key_padding_mask=hidden, need_weights=False)[0]

    plain = Net(forward, attention=nn.MultiheadAttention(16, 2, batch_first=True))
    plain.attention.in_proj_weight.data[[0, 16]] = 0
    with_low_scores(plain.attention.in_proj_bias)
    assert_matches(on_gpu(plain, capture=capture), plain, torch.randn(2, 64, 16), ~padding(64)[:, 0, 0], tolerance=0.1)


@needs_hopper
@pytest.mark.parametrize(("length", "allowed"), [(64, [CUDNN]), (64, [CUDNN, EFFICIENT]), (40, [CUDNN])], ids=str)
def test_left_padding_gives_zeros_and_right_gradients_on_the_kernel_that_the_user_allows(length, allowed):
    plain, x = net(sdpa), torch.randn(2, length, 8)
    mask = torch.ones(length, length, dtype=torch.bool).tril() & padding(length).flip(-1)
    model = on_gpu(plain)

    def restricted(*args):
        with sdpa_kernel(allowed):
            return model(*args)

    assert_matches(Net(lambda m, *args: restricted(*args), model=model), plain, x, mask)
    assert not restricted(x.cuda(), mask.cuda())[1, :, :9].any()
    assert kernels_of(lambda: restricted(x.cuda(), mask.cuda())) == {allowed[-1].name.lower()}


@needs_hopper
def test_explain_says_why_cudnn_was_passed_over():
    rows = ampfx.explain(on_gpu(net(sdpa)), (torch.randn(2, 64, 8).cuda(), padding(64).cuda())).rows
    assert rows[-1].reason.endswith("with a mask (not on cuDNN, whose backward can give NaN for 64 keys)")


@backends
@written
@pytest.mark.parametrize(("before", "after"), [(2, 0), (2, 6), (0, 2)])
def test_unaligned_slices_of_a_projection_and_of_a_gradient(attend, before, after, backend):
    def forward(m, x):
        mixed = attend(*heads_of(m.qkv(x)[..., before : before + 48]))
        return torch.cat([mixed[..., :3], mixed], -1) if backend == "eager" else mixed

    plain = Net(forward, qkv=nn.Linear(8, before + 48 + after))
    model, x = on_gpu(plain, backend=backend), torch.randn(2, 16, 8)
    assert_matches(model, plain, x)
    assert kernels_of(lambda: model(x.cuda())) <= {"cudnn_attention", "flash_attention"}


@pytest.mark.parametrize("has_heads", [True, False])
def test_more_sequences_than_a_grid_holds(has_heads):
    def forward(m, x, keep):
        q, k, v = m.qkv(x).chunk(3, -1)
        return by_hand(q[:, None], k[:, None], v[:, None], keep[:, None]) if has_heads else by_hand(q, k, v, keep)

    plain, x = Net(forward, qkv=nn.Linear(2, 24)), torch.randn(66_000, 2, 2)
    keep = torch.rand(66_000, 1, 2) > torch.tensor([-1, 0.5])
    model = on_gpu(plain)
    assert_matches(model, plain, x, keep)
    assert "fuse_attention" in ampfx.explain(model, (x.cuda(), keep.cuda())).rewrites


@backends
@written
def test_a_bias_that_alone_trains(attend, backend):
    plain = Net(
        lambda m, x: attend(*heads_of(m.qkv(x)), m.bias),
        qkv=nn.Linear(8, 48).requires_grad_(False),
        bias=nn.Parameter(torch.randn(2, 13, 13)),
    )
    assert_matches(on_gpu(plain, backend=backend), plain, torch.randn(2, 13, 8))


@pytest.mark.parametrize("mask", [None, "padding", "bias"])
def test_attention_by_hand_has_a_second_derivative(mask):
    plain, x = net(by_hand), torch.randn(2, 16, 8)
    masks = {
        None: [],
        "padding": [padding(16)],
        "bias": [torch.tensor([0.0, -1e9]).view(2, 1, 1, 1).repeat(1, 1, 1, 16)],
    }
    model = on_gpu(plain)
    for each, device in ((model, "cuda"), (plain, "cpu")):
        given = x.to(device).requires_grad_()
        loss = each(given, *[one.to(device) for one in masks[mask]]).square().sum()
        (loss + torch.autograd.grad(loss, given, create_graph=True)[0].square().sum()).backward()
    assert error(grads(model).cpu(), grads(plain)) < 0.05


def test_attention_by_hand_runs_whatever_kernels_are_off():
    plain, x = net(by_hand), torch.randn(2, 16, 8)
    with sdpa_kernel(FLASH):
        assert_matches(on_gpu(plain), plain, x, padding(16))


def test_attention_by_hand_stays_as_written_when_torch_is_to_be_deterministic(request):
    model, x = on_gpu(net(by_hand)), torch.randn(2, 16, 8).cuda()
    assert kernels_of(lambda: model(x))
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True, warn_only=True)
    assert not kernels_of(lambda: model(x))


@falls_back
def test_a_reentrant_checkpoint_with_dropout_and_a_learned_bias_gets_one_kernel():
    bias = nn.Parameter(torch.zeros(16, 16))
    model = on_gpu(Net(lambda m, x: sdpa(*heads_of(m.qkv(x)), m.bias * 2, 0.5), qkv=nn.Linear(8, 48), bias=bias))
    x = torch.randn(2, 16, 8).cuda().requires_grad_()
    assert kernels_of(lambda: checkpoint(model, x, use_reentrant=True).sum().backward()) == {"efficient_attention"}
