"""Kinds of maths that half gets wrong without any NaN, and their neighbours, which are to stay in half."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from kit import BF16, F16, Net, both_ways, dtypes, error, linear, mixed, model_matches, over, same_as_fp32
from torch import nn
from torch.utils.checkpoint import checkpoint

import ampfx

pytestmark = pytest.mark.each_device
O2_BF16, O2_F16 = ("O2", BF16), ("O2", F16)
CAMERA = torch.tensor([[1266.4, 0, 816.3], [0, 1266.4, 491.5], [0, 0, 1]])


def outputs_match(build, mode, tolerance=0.05, capture=True):
    def run(prepare):
        model, inputs = build()
        return [prepare(model)[0](*inputs).detach()]

    same_as_fp32(run, mode, tolerance, capture=capture)


def plan_of(model, *args):
    return dtypes(ampfx.transform(model, dtype=BF16)[0], *args)


@both_ways
@pytest.mark.parametrize(
    "project",
    [
        lambda points: points @ CAMERA.T,
        lambda points: torch.einsum("bij,bj->bi", CAMERA.expand(64, 3, 3), points),
        lambda points: F.linear(points, CAMERA),
    ],
)
def test_points_through_a_tiny_matrix(project, capture):
    def build():
        points = torch.rand(64, 3) * 10 + torch.tensor([5, 0, 30])
        return Net(lambda m, x: project(points + m.a(x)), a=linear(4, 3, gain=0.1)), (torch.randn(64, 4),)

    outputs_match(build, O2_BF16, 1e-4, capture)


@pytest.mark.filterwarnings("ignore:ampfx. no matmul")
def test_learned_points_are_read_from_their_master():
    outputs_match(
        lambda: (Net(lambda m: m.points @ CAMERA.T, points=nn.Parameter(torch.rand(64, 3))), ()), O2_BF16, 1e-6
    )


@both_ways
def test_bits_that_a_product_packs_into_a_token(capture):
    def forward(m, x):
        bits = m.a(x).sign().relu()
        return bits, (bits @ 2.0 ** torch.arange(12)).long()

    bits, tokens = mixed(Net(forward, a=linear(4, 12)), O2_BF16, capture)[0](torch.randn(32, 4))
    assert tokens.tolist() == (bits.long() * 2 ** torch.arange(12)).sum(1).tolist()


@both_ways
@pytest.mark.cpu
def test_a_mel_filter_on_a_spectrum_beyond_fp16(capture):
    def forward(m, wave):
        wave = wave + 0.01 * m.a(wave[:, None])[:, 0]
        power = torch.stft(wave, 1024, 512, window=torch.hann_window(1024), return_complex=True).abs().square()
        return (m.filters @ power + 1e-5).log()

    def build():
        model = Net(forward, a=linear(1, 1))
        model.register_buffer("filters", torch.rand(8, 513) / 50)
        return model, (1.2 * (torch.arange(4096) * math.pi / 8).sin() + 0.01 * torch.randn(4096),)

    outputs_match(build, O2_F16, 1e-3, capture)


@pytest.mark.parametrize("mode", [("O1", F16), O2_F16], ids=str)
@both_ways
def test_a_filterbank_that_is_a_frozen_parameter_is_a_constant_too(mode, capture):
    def build():
        filters = nn.Parameter(torch.rand(8, 65) / 50, requires_grad=False)
        model = Net(lambda m, power: m.a((power @ m.filters.T).log()), a=linear(8, 2), filters=filters)
        return model, (torch.rand(6, 65) * 1e6,)

    outputs_match(build, mode, 5e-3, capture)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_any_small_layer_on_a_power_spectrum_stays_within_fp16(is_frozen):
    def forward(m, real, imaginary):
        return m.out(m.mel((real**2 + imaginary**2).transpose(0, 1)).abs().log())

    def build():
        return Net(forward, mel=nn.Linear(65, 8), out=linear(8, 2)).requires_grad_(not is_frozen), torch.randn(
            2, 65, 6
        ).mul(300).unbind()

    outputs_match(build, O2_F16, 5e-3, True)


def test_half_stays_for_a_frozen_layer_a_large_constant_computed_weights_and_a_blur():
    layer, queue, blur = torch.randn(512, 512), torch.randn(512, 1024), torch.ones(8, 1, 3, 3) / 9

    def forward(m, x):
        h = m.norm(x @ (m.w * 2))
        image = m.conv(x.view(1, 8, 8, 8))
        return F.linear(h, layer), h @ queue, F.conv2d(image, blur, groups=8)

    model = Net(forward, w=nn.Parameter(torch.randn(64, 512)), norm=nn.LayerNorm(512), conv=nn.Conv2d(8, 8, 1))
    found = [dtype for op, dtype in plan_of(model, torch.randn(8, 64)) if op in ("matmul", "linear", "conv2d")]
    assert found == ["bf16"] * 5


def by_addmm(z, codes):
    squares = z.pow(2).sum(1, keepdim=True) + codes.pow(2).sum(1)
    squares.addmm_(z, codes.t(), alpha=-2)
    return squares


def in_place(z, codes):
    distance = -2 * torch.matmul(z, codes.permute(1, 0))
    distance += torch.sum(z**2, -1).view(-1, 1)
    distance += torch.sum(codes**2, -1)
    return distance


DISTANCES = [
    lambda z, codes: z.pow(2).sum(1, keepdim=True) - 2 * z @ codes.T + codes.pow(2).sum(1),
    lambda z, codes: (z * z).sum(1)[:, None] + codes.norm(dim=1) ** 2 - 2 * torch.einsum("nd,kd->nk", z, codes),
    by_addmm,
    in_place,
]


@pytest.mark.parametrize("distance", DISTANCES)
def test_a_distance_by_the_expanded_square(distance):
    def forward(m, x):
        z = m.a(x)
        return z, distance(z, m.codes)

    codes = 2 + 0.3 * torch.randn(64, 8)
    model = Net(forward, a=linear(8, 8, bias=2.0, gain=0.5), codes=nn.Parameter(codes.clone()))
    z, got = mixed(model, O2_BF16)[0](torch.randn(32, 8))
    assert error(got, (z[:, None] - codes).square().sum(-1)) < 1e-4


def test_distances_from_a_gram_matrix():
    def forward(m, x):
        z = m.a(x)
        gram = z @ z.T
        return z, gram.diagonal()[:, None] + gram.diag() - 2 * gram

    z, got = mixed(Net(forward, a=linear(8, 8, bias=2.0, gain=0.3)), O2_BF16)[0](torch.randn(32, 8))
    assert error(got, (z[:, None] - z).square().sum(-1)) < 1e-4


@both_ways
def test_a_soft_argmax_far_from_the_origin(capture):
    def forward(m, x):
        return m.a(x).softmax(-1) @ torch.arange(1000.0, 1064.0) - 1031.5

    outputs_match(lambda: (Net(forward, a=linear(8, 64, gain=5)), (torch.randn(32, 8),)), O2_BF16, 0.02, capture)


@pytest.mark.parametrize(
    "blur", [lambda x: F.conv2d(x, torch.ones(1, 1, 5, 5).type_as(x) / 25), lambda x: F.avg_pool2d(x, 5, 1)]
)
def test_a_variance_by_the_expanded_square(blur):
    def forward(m, x):
        image = m.conv(x)
        return image, blur(image * image) - blur(image).pow(2)

    model = Net(forward, conv=nn.Conv2d(1, 1, 1))
    nn.init.constant_(model.conv.weight, 0.02), nn.init.constant_(model.conv.bias, 0.7)
    image, got = mixed(model, O2_BF16)[0](torch.randn(2, 1, 16, 16))
    assert error(got, blur(image * image) - blur(image).pow(2)) < 1e-3


@both_ways
@pytest.mark.cpu
def test_torchmetrics_ssim_inside_the_model(capture):
    ssim = pytest.importorskip("torchmetrics.functional.image").structural_similarity_index_measure

    def build():
        target = 0.7 + 0.02 * torch.randn(2, 1, 16, 16)
        model = Net(lambda m, x: 1 - ssim(x + 0.01 * m.conv(x), target, data_range=1.0), conv=nn.Conv2d(1, 1, 1))
        return model, (target + 0.01 * torch.randn(2, 1, 16, 16),)

    outputs_match(build, O2_BF16, 0.01, capture)


def test_a_penalty_beside_a_product_leaves_it_in_half():
    def forward(m, x):
        h = m.a(x)
        return h.pow(2).mean() + m.a(h)

    assert [dtype for op, dtype in plan_of(Net(forward, a=linear(8, 8)), torch.randn(8, 8)) if op == "linear"] == [
        "bf16"
    ] * 2


def added_in_place(q, k, v, bias):
    scores = q @ k.mT
    scores += bias
    return scores.softmax(-1) @ v


BIASED = {
    "attention": lambda q, k, v, bias: F.scaled_dot_product_attention(q, k, v, bias.to(k.dtype)),
    "baddbmm": lambda q, k, v, bias: bias.to(k.dtype).baddbmm(batch1=q, batch2=k.mT, alpha=0.3).softmax(-1) @ v,
    "in place": added_in_place,
}


@pytest.mark.parametrize(
    ("name", "capture"), [*((name, True) for name in BIASED), ("attention", False), ("baddbmm", False)]
)
def test_a_position_bias_at_long_positions(name, capture):
    def forward(m, x):
        k, v = m.a(x).chunk(2, -1)
        return BIASED[name](k[:, -1:], k, v, 0.5 * torch.arange(2048).view(1, 1, -1))

    def build():
        return Net(forward, a=linear(8, 16)), (torch.randn(4, 2048, 8),)

    outputs_match(build, O2_BF16, 0.02, capture)
    if capture:
        model, inputs = build()
        assert "fp32" not in [
            dtype for op, dtype in plan_of(model, *inputs) if op.endswith(("mm", "matmul", "attention"))
        ]


def recurrence(update):
    def forward(m, x):
        keep, state = m.gate(x).sigmoid(), m.a(x[0])
        for gate in keep:
            state = update(m, gate, state)
        return state - m.a(x[0])

    return forward


@pytest.mark.parametrize(
    "forward",
    [
        recurrence(lambda m, gate, state: gate * state),
        recurrence(lambda m, gate, state: torch.lerp(state, state.new_zeros(()), 1 - gate)),
        recurrence(lambda m, gate, state: state * m.decay),
        recurrence(lambda m, gate, state: 0.999 * state),
        lambda m, x: m.a(x) * (m.gate(x).sigmoid() ** 40 - 1),
    ],
)
def test_a_gate_that_is_applied_many_times(forward):
    def build():
        parts = {"gate": linear(bias=6.0, gain=0.1), "a": linear(), "decay": nn.Parameter(torch.full((4,), 0.999))}
        return Net(forward, **parts), (torch.randn(40, 4),)

    outputs_match(build, O2_BF16, 0.1)


def test_a_gate_in_each_of_many_layers_stays_half():
    def forward(m, x):
        h = m.a(x)
        for _ in range(10):
            h = h + m.a(h).sigmoid() * m.a(h)
        return h

    assert {dtype for _, dtype in plan_of(Net(forward, a=linear()), torch.randn(8, 4))} == {"bf16"}


def into_columns(score, label):
    rows = score.new_zeros(len(score), 2)
    rows[:, 0], rows[:, 1] = score, label
    return rows


def into_a_copy(score, label):
    rows = score[:, None].repeat(1, 2)
    rows[:, 1] = label.to(rows.dtype)
    return rows


def detections(join):
    def forward(m, x):
        score, label = m.a(x).max(1)
        return join(score, label)[:, 1], label

    return Net(forward, a=linear(4, 3000))


def added_to_a_column(score, label):
    rows = torch.stack([score, score * 0], 1)
    rows[:, 1] += label
    return rows


@pytest.mark.parametrize("capture", [True, False])
@pytest.mark.parametrize(
    "join", [into_columns, into_a_copy, added_to_a_column, lambda score, label: torch.stack([score, label], 1)]
)
def test_integers_beside_half_values_stay_exact(join, capture):
    got, want = mixed(detections(join), O2_BF16, capture=capture)[0](torch.randn(16, 4))
    assert got.tolist() == want.tolist()


@pytest.mark.parametrize("join", [into_columns, into_a_copy, added_to_a_column])
def test_a_tensor_that_is_widened_outside_a_graph_keeps_its_gradient(join):
    plain = Net(lambda m, x: join(m.a(x)[:, 0], torch.arange(1001, 1017)), a=linear(4, 2))
    net, x = mixed(copy.deepcopy(plain), O2_BF16, capture=False)[0], torch.randn(16, 4)
    for each in (plain, net):
        each(x)[:, 0].square().sum().backward()
    torch.testing.assert_close(net.a.weight.grad, plain.a.weight.grad, rtol=0.02, atol=0.05)


def test_integers_that_are_written_in_inference_mode_stay_exact():
    with torch.inference_mode():
        got, want = mixed(detections(into_columns), O2_BF16, capture=False)[0](torch.randn(16, 4))
    assert got.tolist() == want.tolist()


def test_a_position_bias_that_is_added_in_place_outside_a_graph_keeps_its_digits():
    def forward(m, x):
        scores = m.a(x) @ m.a(x).T
        scores += 1000 + torch.arange(16.0) / 2
        return scores.softmax(-1)

    plain, x = Net(forward, a=linear(4, 4)), torch.randn(16, 4) / 4
    got = mixed(copy.deepcopy(plain), O2_BF16, capture=False)[0](x)
    torch.testing.assert_close(got, plain(x), rtol=0.03, atol=0)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_recomputation_widens_the_same_tensors(is_reentrant):
    def attend(layer, x):
        scores = layer(x) @ layer(x).T
        scores += 1000 + torch.arange(16.0) / 2
        return scores.softmax(-1)

    plain = Net(lambda m, x: checkpoint(attend, m.a, x, use_reentrant=is_reentrant), a=linear(4, 4))
    net, x = mixed(copy.deepcopy(plain), O2_BF16, capture=False)[0], torch.randn(16, 4, requires_grad=True)
    for each in (plain, net):
        each(x)[:, -1].sum().backward()
    assert error(net.a.weight.grad, plain.a.weight.grad) < 0.03


@pytest.mark.parametrize("holder", ["caller", "view"])
def test_a_half_tensor_whose_memory_other_code_holds_is_not_widened(holder):
    def forward(m, x, given):
        rows = given if holder == "caller" else m.a(x)
        seen = given if holder == "caller" else rows[0]
        rows[0] = torch.tensor([7, 9])
        return seen.flatten()[:2]

    given = torch.zeros(3, 2, dtype=torch.bfloat16)
    with pytest.warns(UserWarning, match=r"integers are written into a half tensor at .*test_fragile_maths"):
        got = mixed(Net(forward, a=linear(4, 2)), O2_BF16, capture=False)[0](torch.randn(3, 4), given)
    assert got.tolist() == [7, 9]
    assert given.dtype is torch.bfloat16


class ChunkedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        total = torch.zeros_like(weight)
        for rows, row_grads in zip(x.split(2), grad.split(2), strict=True):
            total += row_grads.T @ rows
        return grad @ weight, total


def added_to_a_view(rows):
    total = rows[:2] * 0
    for row in rows:
        total[1] += row
    return total


SUMS = {
    "a Function's backward": lambda m, x: ChunkedProduct.apply(x, m.a.weight),
    "a chain": lambda m, x: sum(m.a(x)),
    "a view": lambda m, x: added_to_a_view(m.a(x)),
    "a scatter": lambda m, x: (h := m.a(x))[:2].mul(0).index_add_(0, torch.zeros(len(x), dtype=torch.long), h),
}


@pytest.mark.parametrize("name", SUMS)
def test_a_long_sum_in_the_scope(name):
    model_matches(lambda: (Net(SUMS[name], a=linear(bias=1.0)), (torch.rand(512, 4),)), O2_BF16, 0.01, capture=False)


def test_a_residual_stream_in_the_scope_stays_half():
    def forward(m, x):
        h = m.a(x)
        for _ in range(10):
            h = h + m.a(h)
        return h

    model = mixed(Net(forward, a=linear()), O2_BF16, capture=False)[0]
    assert {dtype for _, dtype in dtypes(model, torch.randn(8, 4))} == {"bf16"}


def floored_at_eps(m, x):
    h = m.a(x * 1e-3) - m.a.bias
    return x * 0 + (m.a.weight * 1e-3).abs().amax().clamp(min=torch.finfo(h.dtype).eps)


def padded_by_a_product(m, x):
    scores, padding = m.a(x) - 20, torch.arange(4) >= torch.arange(len(x))[:, None]
    return (scores + padding.to(scores.dtype) * torch.finfo(scores.dtype).min).softmax(-1)


def padded_by_a_fill(m, x):
    scores, padding = m.a(x) - 20, torch.arange(4) >= torch.arange(len(x))[:, None]
    lowest = torch.finfo(scores.dtype).min
    mask = torch.zeros_like(scores).masked_fill(padding, lowest)
    return (scores + mask).softmax(-1) + is_masked(mask, lowest)


def is_masked(mask, lowest):
    return mask == lowest


def in_torchs_distributions(m, x):
    return torch.distributions.Bernoulli(probs=m.a(x).abs() * 1e-4, validate_args=False).logits


def no_limits(m, x):
    return m.a(x).clamp(min=2**-7, max=2**-7) + m.a(x).clamp(min=2**-10, max=2**-10)


def named_limits(m, x):
    return (m.a(x) * 0).clamp(min=torch.finfo(torch.bfloat16).eps) + (m.a(x) * 0 + torch.finfo(torch.float16).eps)


@both_ways
@over([O2_BF16, O2_F16])
@pytest.mark.filterwarnings("ignore:ampfx. part of the model")
@pytest.mark.parametrize(
    "forward", [floored_at_eps, padded_by_a_product, padded_by_a_fill, in_torchs_distributions, no_limits, named_limits]
)
def test_a_limit_from_finfo_means_what_it_did_in_fp32(forward, mode, capture):
    outputs_match(lambda: (Net(forward, a=linear()), (torch.randn(3, 4),)), mode, 0.02, capture)


@both_ways
@pytest.mark.cpu
@pytest.mark.parametrize("composite", [lambda h: torch.pca_lowrank(h, q=4)[1], lambda h: torch.svd_lowrank(h, q=4)[1]])
@pytest.mark.filterwarnings("ignore:ampfx. part of the model")
def test_torchs_composite_functions_run_in_fp32(composite, capture):
    model_matches(
        lambda: (Net(lambda m, x: composite(m.a(x)), a=linear(6, 4)), (torch.randn(12, 6),)), O2_BF16, 0.05, capture
    )


def test_the_gradient_of_atan2_of_small_values():
    def build():
        return Net(lambda m, x: torch.atan2(*m.a(x).chunk(2, -1)), a=linear(bias=2e-3, gain=1e-3)), (torch.randn(8, 4),)

    model_matches(build, ("O1", F16))
