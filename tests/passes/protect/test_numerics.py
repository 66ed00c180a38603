"""Small models that work in fp32. Each must give the same output and gradients after transform."""

import pytest
import torch
import torch.nn.functional as F
from kit import BF16, F16, INDUCTOR, MODES, Net, error, every_mode, falls_back, linear, model_matches
from torch import nn
from torch.utils.checkpoint import checkpoint

import ampfx

pytestmark = pytest.mark.each_device


def mask_constant_beyond_fp16():
    def forward(m, x, mask):
        return m.a(x).masked_fill(mask, -1e9).softmax(-1)

    return Net(forward, a=linear()), (torch.randn(3, 4), torch.eye(3, 4).bool())


def scores_that_overflow_before_they_are_scaled():
    def forward(m, x):
        q = m.a(x)
        return (q @ q.T * 64**-0.5).softmax(-1) @ q

    return Net(forward, a=linear(4, 64, bias=40.0)), (torch.randn(1, 4),)


def sum_over_many_pixels():
    def forward(m, x):
        p = m.a(x).sigmoid()
        return 2 * (p * p).sum() / (2 * p.sum() + 1)

    return Net(forward, a=linear(1, 512)), (torch.randn(512, 1),)


def rotary_angles_at_long_positions():
    def forward(m, x, positions):
        frequencies = 100.0 ** -torch.linspace(0, 1, 4)
        return m.a(x) * (positions.float()[:, None] @ frequencies[None]).cos()

    return Net(forward, a=linear()), (torch.randn(8, 4), torch.arange(4090, 4098))


def float_input_that_needs_all_its_bits():
    return Net(lambda m, x, t: m.a(x) * t.sin(), a=linear()), (torch.randn(2, 4), torch.tensor([[999.3], [4097.7]]))


def confident_sigmoid_into_bce():
    def forward(m, x):
        return F.binary_cross_entropy(m.a(x).sigmoid(), torch.zeros(3, 4))

    return Net(forward, a=linear(bias=10.0)), (torch.randn(3, 4),)


def masked_assignment_into_fp32():
    def forward(m, ids, image):
        hidden = m.embed(ids)
        hidden[ids == 0] = m.a(image)
        return hidden

    return Net(forward, embed=nn.Embedding(5, 4), a=linear()), (torch.tensor([1, 0, 0, 3]), torch.randn(2, 4))


def in_place_write_seen_through_an_alias():
    def forward(m, x):
        hidden = m.a(x)
        row = hidden[0]
        hidden += 1
        row.mul_(3)
        return m.a(hidden)

    return Net(forward, a=linear()), (torch.randn(3, 4),)


class ReversedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x @ w

    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        return -grad @ w.T, x.T @ grad


def custom_autograd_function():
    model = Net(lambda m, x: ReversedMatmul.apply(m.a(x), m.w), a=linear(), w=nn.Parameter(torch.randn(4, 4)))
    return model, (torch.randn(3, 4),)


def op_without_a_16_bit_kernel():
    return Net(lambda m, x: torch.linalg.det(m.a(x) + 3 * torch.eye(4)), a=linear()), (torch.eye(4),)


def no_grad_pass_before_the_real_one():
    def forward(m, x):
        with torch.no_grad():
            target = m.a(x)
        return m.a(target)

    return Net(forward, a=linear()), (torch.randn(3, 4),)


def checkpointed_function_with_a_shared_layer():
    def forward(m, x):
        for _ in range(2):
            x = checkpoint(lambda h: m.a(h).tanh(), x, use_reentrant=False)
        return x

    return Net(forward, a=linear()), (torch.randn(3, 4),)


def plain_lstm():
    return Net(lambda m, x: m.lstm(x)[0], lstm=nn.LSTM(4, 4)), (torch.randn(5, 2, 4),)


def tied_embedding_and_head():
    model = nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 6, bias=False))
    model[1].weight = model[0].weight
    return model, (torch.tensor([0, 2, 5]),)


def sparse_embedding():
    return nn.Sequential(nn.Embedding(9, 4, sparse=True), linear()), (torch.tensor([1, 1, 7]),)


def epsilon_below_fp16():
    def forward(m, x):
        h = m.a(x).relu()
        return h / (h + 1e-9) + h

    return Net(forward, a=linear(4, 16)), (torch.randn(3, 4),)


def clamp_just_inside_one():
    def forward(m, x):
        return (1 - m.a(x).clamp(-0.5, 1 - 1e-6)).log() + m.a(x)

    return Net(forward, a=linear(bias=5.0)), (torch.randn(3, 4),)


def mask_constant_written_in_place():
    def forward(m, x, mask):
        h = m.a(x)
        h.view(3, 4).masked_fill_(mask, -1e9)
        h[0, 1] = -1e12
        return h.softmax(-1)

    return Net(forward, a=linear()), (torch.randn(3, 4), torch.eye(3, 4).bool())


def attention_mask_with_a_row_that_is_all_masked():
    def forward(m, x, mask):
        return m.attention(x, x, x, attn_mask=mask)[0]

    mask = torch.zeros(3, 3).masked_fill(torch.ones(3, 3).tril().bool() == 0, torch.finfo(torch.float32).min)
    mask[1] = torch.finfo(torch.float32).min
    return Net(forward, attention=nn.MultiheadAttention(8, 2)), (torch.randn(3, 8), mask)


def positions_made_in_the_activations_dtype():
    def forward(m, x, steps):
        h = m.a(x)
        positions = torch.arange(4090, 4093, dtype=h.dtype)[:, None] + steps.type_as(h) + steps.to(h)
        return h * (positions * h.new_tensor([0.7, 0.3, 0.11, 1.0])).sin()

    return Net(forward, a=linear()), (torch.randn(3, 4), torch.tensor([[999], [997], [601]]))


def integer_positions_added_to_an_activation():
    return Net(lambda m, x, n: (m.a(x) + n) - n, a=linear()), (torch.randn(2, 4), torch.tensor([[3001], [70001]]))


def fourier_features_of_a_timestep():
    basis = nn.Parameter(torch.randn(1, 4), requires_grad=False)
    return Net(lambda m, t: m.a((t @ m.basis * 6.28).sin()), a=linear(), basis=basis), (
        torch.tensor([[999.3], [417.7]]),
    )


def learned_frequencies_in_a_checkpoint():
    def forward(m, positions):
        return m.a(checkpoint(lambda p: (p[:, None] * m.rates.exp()[None]).cos(), positions, use_reentrant=False))

    return Net(forward, a=linear(), rates=nn.Parameter(torch.randn(4) / 2)), (torch.arange(4090, 4098),)


def fp32_mask_added_in_place_or_by_baddbmm():
    def forward(m, x, keep):
        h, mask = m.a(x), (1 - keep.to(x.dtype)) * -1e9
        scores = h @ h.T
        scores += mask
        return (scores.softmax(-1) + torch.baddbmm(mask[None], h[None], h.T[None])[0].softmax(-1))[1:] @ h

    return Net(forward, a=linear()), (torch.randn(3, 4), torch.ones(3, 3).tril(-1).long())


def table_of_positions_filled_in_place():
    def forward(m, x):
        h = m.a(x)
        table = h.new_zeros(3, 4)
        table[:, :2] = torch.arange(4090, 4093)[:, None] * torch.tensor([0.7, 0.3])
        return h * table.sin()

    return Net(forward, a=linear()), (torch.randn(3, 4),)


def gram_matrix_divided_by_its_size():
    def forward(m, x):
        features = m.a(x).T
        return features @ features.T / features.numel()

    return Net(forward, a=linear(bias=9.0)), (torch.randn(4096, 4),)


def scores_scaled_by_a_tensor():
    def forward(m, x):
        q = m.a(x)
        return torch.einsum("ik,jk->ij", q, q) / torch.full([], 64.0)

    return Net(forward, a=linear(4, 64, bias=40.0)), (torch.randn(2, 4),)


def hand_written_loss_on_a_confident_sigmoid():
    def forward(m, x, y):
        p = m.a(x).sigmoid().view(-1)
        return -(p * y + (1 - p) * (1 - y)).log()

    return Net(forward, a=linear(bias=10.0)), (torch.randn(3, 4), torch.zeros(12))


def squashed_action_log_probability():
    return Net(lambda m, x: (1 - m.a(x).tanh().pow(2)).log(), a=linear(bias=4.5)), (torch.randn(3, 4) / 4,)


def hand_written_norm_of_large_activations():
    def forward(m, x):
        h = m.a(x)
        return h * (h * h).mean(-1, keepdim=True).rsqrt() * x

    return Net(forward, a=linear(bias=400.0)), (torch.randn(3, 4),)


def products_that_overflow_before_their_mean():
    return Net(lambda m, x: (m.a(x) * m.b(x)).mean(-1) / 1000, a=linear(bias=400.0), b=linear(bias=400.0)), (
        torch.randn(3, 4),
    )


def sum_written_as_a_loop():
    def forward(m, x):
        rows = m.a(x).unbind()
        total = rows[0].clone()
        for row in rows[1:]:
            total += row
        return sum(rows) + total

    return Net(forward, a=linear(bias=1.0)), (torch.randn(300, 4) / 10,)


def sum_into_few_places():
    def forward(m, x, index):
        h = m.a(x)
        return h.new_zeros(2, 4).index_add(0, index, h)

    return Net(forward, a=linear(bias=1.0)), (torch.randn(4000, 4) / 10, torch.arange(4000) % 2)


def rows_looked_up_many_times():
    model = Net(
        lambda m, ids: m.embed(ids) + m.table[ids], embed=nn.Embedding(9000, 4), table=nn.Parameter(torch.randn(2, 4))
    )
    return model, (torch.arange(4000) % 2,)


def layer_norm_over_many_rows():
    return nn.Sequential(linear(), nn.LayerNorm(4)), (torch.randn(20000, 4),)


def weight_used_many_times():
    def forward(m, x):
        return torch.stack([m.a(row) for row in x])

    return Net(forward, a=linear()), (torch.rand(300, 4),)


def view_of_a_weight_used_many_times():
    def forward(m, x):
        transposed = m.a.weight.t()
        return torch.stack([row @ transposed for row in x])

    return Net(forward, a=linear()), (torch.rand(300, 4),)


def value_computed_from_a_weight_used_many_times():
    def forward(m, x):
        masked = m.a.weight.tril()
        return torch.stack([F.linear(row, masked) for row in x])

    return Net(forward, a=linear()), (torch.rand(300, 4),)


def scores_that_get_a_bias_and_a_mask_before_they_are_scaled():
    def forward(m, x):
        q = m.a(x)
        return ((q @ q.T + q[:, :2]).masked_fill(torch.eye(2).bool(), 0.0) / 64) * x[:, :2]

    return Net(forward, a=linear(4, 64, bias=40.0)), (torch.randn(2, 4),)


def cast_that_is_an_alias_in_fp32():
    def forward(m, x):
        h = m.a(x)
        h.float().mul_(3)
        return h

    return Net(forward, a=linear()), (torch.randn(3, 4),)


def clip_shorter_than_its_filter():
    layers = nn.Conv3d(230, 128, (3, 1, 1), padding=(1, 0, 0)), nn.Linear(2, 2)
    return nn.Sequential(*layers), (torch.randn(4, 230, 2, 2, 2),)


def bits_of_a_float():
    def forward(m, x):
        h = m.a(x)
        return h * (h.detach().view(torch.int32) >> 31)

    return Net(forward, a=linear()), (torch.randn(3, 4),)


def noise_in_the_activations_dtype():
    def forward(m, x):
        h = m.a(x)
        return h - (-torch.rand_like(h).log()).log()

    return Net(forward, a=linear()), (torch.randn(999, 4),)


def region_with_autocast_off():
    def forward(m, x):
        h = m.a(x)
        with torch.autocast("cpu", enabled=False):
            return (h @ h.T) / 1e5

    return Net(forward, a=linear(bias=300.0)), (torch.randn(3, 4),)


def operands_widened_by_hand():
    def forward(m, x):
        return F.linear(m.a(x).float(), m.router.weight.to(torch.float32) * 1000, m.router.bias) / 1e4

    return Net(forward, a=linear(bias=300.0), router=linear()), (torch.randn(3, 4),)


class InFp32(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu", cast_inputs=torch.float32)
    def forward(ctx, h):
        ctx.save_for_backward(h)
        return h @ h.T / 1e5

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, grad):
        return (grad + grad.T) @ (ctx.saved_tensors[0] * 1e3) / 1e8


def function_that_asks_for_fp32_inputs():
    return Net(lambda m, x: InFp32.apply(m.a(x)), a=linear(bias=300.0)), (torch.randn(3, 4),)


LOCAL = [
    mask_constant_beyond_fp16,
    sum_over_many_pixels,
    rotary_angles_at_long_positions,
    float_input_that_needs_all_its_bits,
    confident_sigmoid_into_bce,
    masked_assignment_into_fp32,
    in_place_write_seen_through_an_alias,
    op_without_a_16_bit_kernel,
    no_grad_pass_before_the_real_one,
    checkpointed_function_with_a_shared_layer,
    plain_lstm,
    tied_embedding_and_head,
    sparse_embedding,
    epsilon_below_fp16,
    clamp_just_inside_one,
    mask_constant_written_in_place,
    attention_mask_with_a_row_that_is_all_masked,
    positions_made_in_the_activations_dtype,
    integer_positions_added_to_an_activation,
    hand_written_loss_on_a_confident_sigmoid,
    squashed_action_log_probability,
    hand_written_norm_of_large_activations,
    sum_into_few_places,
    rows_looked_up_many_times,
    layer_norm_over_many_rows,
    weight_used_many_times,
    clip_shorter_than_its_filter,
    bits_of_a_float,
    noise_in_the_activations_dtype,
    region_with_autocast_off,
    operands_widened_by_hand,
]
NEEDS_A_GRAPH = [
    scores_that_overflow_before_they_are_scaled,
    fourier_features_of_a_timestep,
    learned_frequencies_in_a_checkpoint,
    fp32_mask_added_in_place_or_by_baddbmm,
    table_of_positions_filled_in_place,
    gram_matrix_divided_by_its_size,
    scores_scaled_by_a_tensor,
    products_that_overflow_before_their_mean,
    sum_written_as_a_loop,
    view_of_a_weight_used_many_times,
    cast_that_is_an_alias_in_fp32,
    value_computed_from_a_weight_used_many_times,
    scores_that_get_a_bias_and_a_mask_before_they_are_scaled,
]


LONG = [
    weight_used_many_times,
    view_of_a_weight_used_many_times,
    value_computed_from_a_weight_used_many_times,
    sum_written_as_a_loop,
]


@every_mode
@pytest.mark.parametrize("build", [build for build in LOCAL + NEEDS_A_GRAPH if build not in LONG])
def test_matches_fp32(build, mode):
    model_matches(build, mode)


@pytest.mark.parametrize(
    ("build", "mode"),
    [  # Without --slow, each model takes one of two modes that cover both levels and both dtypes.
        pytest.param(build, mode, marks=[] if mode == MODES[1 + at % 2] else pytest.mark.slow)
        for at, build in enumerate(LONG)
        for mode in MODES
    ],
)
def test_a_long_graph_matches_fp32(build, mode):
    model_matches(build, mode)


@every_mode
@pytest.mark.parametrize("build", LOCAL)
def test_matches_fp32_in_the_scope(build, mode):
    model_matches(build, mode, capture=False)


@every_mode
@falls_back
@pytest.mark.parametrize("build", [custom_autograd_function, function_that_asks_for_fp32_inputs])
def test_custom_functions_match_fp32(build, mode):
    model_matches(build, mode)


@pytest.mark.parametrize(
    ("build", "dtype", "op", "reason"),
    [
        (mask_constant_beyond_fp16, F16, "masked_fill", "fp16 cannot hold the constant -1e+09"),
        (epsilon_below_fp16, F16, "add", "fp16 cannot hold the constant 1e-09"),
        (mask_constant_written_in_place, F16, "to", "masked_fill_ later writes to it"),
        (rotary_angles_at_long_positions, BF16, "matmul", "periodic function"),
        (positions_made_in_the_activations_dtype, BF16, "arange", "no parameter feeds it"),
        (scores_that_overflow_before_they_are_scaled, F16, "mul", "moved ahead of the matmul"),
        (gram_matrix_divided_by_its_size, F16, "matmul", "before it is scaled down"),
        (confident_sigmoid_into_bce, BF16, "sigmoid", "saturates"),
        (sum_over_many_pixels, BF16, "sum", "long reduction"),
        (region_with_autocast_off, BF16, "matmul", "turned autocast off"),
        (operands_widened_by_hand, BF16, "linear", "cast every operand to fp32"),
        (rows_looked_up_many_times, BF16, "embedding", "summed in fp32"),
        pytest.param(
            weight_used_many_times,
            BF16,
            "linear",
            "used 300 times, so its gradient is summed in fp32",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_explain_gives_the_reason(build, dtype, op, reason):
    model, inputs = build()
    rows = ampfx.explain(ampfx.transform(model, "O2", dtype=dtype)[0], inputs).rows
    assert any(reason in row.reason for row in rows if row.op == op)


@pytest.mark.filterwarnings("ignore:In CPU autocast")  # There torch turns autocast off instead.
@pytest.mark.parametrize("capture", [True, False])
def test_a_block_under_autocast_to_fp32_runs_in_fp32(capture):
    def forward(m, x):
        with torch.autocast(x.device.type, dtype=torch.float32):
            shift = m.time(x)
        return m.body(x) + shift, shift

    plain, x = Net(forward, time=nn.Linear(8, 8), body=nn.Linear(8, 8)), torch.randn(4, 8)
    want = plain.time(x)
    model = ampfx.transform(plain, "O2", dtype=BF16, capture=capture)[0]
    torch.testing.assert_close(model(x)[1], want)
    rows = [row for row in ampfx.explain(model, x).rows if row.op == "linear"]
    assert [(row.dtype, row.outside is None) for row in rows] == [("fp32", capture), ("bf16", capture)]


def test_a_weight_cast_to_its_inputs_dtype_is_no_request_for_fp32():
    def forward(m, x):
        return F.linear(x.to(x.dtype).sin(), m.a.weight.to(x.dtype))

    for capture in (True, False):
        model, _ = ampfx.transform(Net(forward, a=linear()), capture=capture)
        assert ampfx.explain(model, torch.ones(2, 4)).rows[-1].dtype == "bf16"


def test_gates_and_attention_weights_stay_half():
    def forward(m, x):
        h = m.a(x)
        return m.a((h.sigmoid() * h).tanh().softmax(-1) @ h)

    model, _ = ampfx.transform(Net(forward, a=linear()))
    assert {row.dtype for row in ampfx.explain(model, torch.ones(4, 4)).rows} == {"bf16"}


@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
@pytest.mark.parametrize("build", [fourier_features_of_a_timestep, learned_frequencies_in_a_checkpoint])
def test_a_compiled_graph_reads_frequencies_in_fp32(build, backend):
    model, inputs = build()
    want = model(*inputs)
    assert error(ampfx.transform(model, "O2", backend=backend)[0](*inputs), want) < 0.02
