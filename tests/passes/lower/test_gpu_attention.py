"""Attention reaches the kernel that eager code would, or a faster one, and its mask keeps its meaning."""

import math

import pytest
import torch
import torch.nn.functional as F
from kit import F16, Net, error, falls_back, grads
from torch import nn
from torch.utils.checkpoint import checkpoint
from watching import assert_matches, attention_kernels, levels, on_gpu, waits_in

import ampfx

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("with_cudnn_attention")]
HEADS, LENGTH = 4, 16
sdpa = F.scaled_dot_product_attention


def attention_net(attend, **parts):
    """`attend(m, q, k, v, *others)` on four heads of width 8."""

    def forward(m, x, *others):
        q, k, v = torch.unflatten(m.qkv(x) * 2, -1, (3, HEADS, 8)).permute(2, 0, 3, 1, 4)
        return attend(m, q, k, v, *others)

    return Net(forward, qkv=nn.Linear(8, 3 * HEADS * 8), **parts)


def batch(length=LENGTH):
    return torch.randn(2, length, 8)


def positions(q):
    at = torch.arange(q.shape[2], device=q.device)
    return at[:, None], at[None]


def lower_triangle(q):
    return torch.ones(q.shape[2], q.shape[2], dtype=torch.bool, device=q.device).tril()


def filled_in_place(q):
    mask = q.new_zeros(q.shape[2], q.shape[2], dtype=torch.float32)
    mask.masked_fill_(~lower_triangle(q), torch.finfo(torch.float32).min)
    return mask


def with_a_prefix(q):
    mask = lower_triangle(q)
    mask[:, :4] = True
    return mask


def with_a_prefix_through_a_view(q):
    mask = lower_triangle(q)
    mask.t()[:4].fill_(True)
    return mask


MASKS = {
    "compared": (lambda q: torch.ge(*positions(q))[None, None].expand(2, 1, -1, -1), "causal"),
    "tril": (lower_triangle, "causal"),
    "additive": (lambda q: torch.full((q.shape[2],) * 2, -math.inf, device=q.device).triu_(1), "causal"),
    "filled in place": (filled_in_place, "causal"),
    "all true": (lambda q: torch.ge(*positions(q)) | torch.lt(*positions(q)), "full"),
    "one key ahead": (lambda q: torch.sub(*positions(q)) >= -1, "masked"),
    "a soft bias": (lambda q: ~lower_triangle(q) * -3.0, "masked"),
    "a causal bias": (lambda q: filled_in_place(q) - torch.sub(*positions(q)) / 4, "masked"),
    "a prefix": (with_a_prefix, "masked"),
    "a prefix through a view": (with_a_prefix_through_a_view, "masked"),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_that_the_graph_builds_goes_only_if_it_is_causal_or_hides_nothing(name):
    build, kind = MASKS[name]
    plain = attention_net(lambda m, q, k, v: sdpa(q, k, v, build(q)))
    model, x = on_gpu(plain), batch().cuda()
    assert_matches(model, plain, x)
    assert attention_kernels(lambda: model(x)) == [(kind, HEADS)]
    assert waits_in(lambda: model(x)) == 0


def test_a_mask_that_vmap_builds():
    def attend(m, q, k, v):
        at = torch.arange(q.shape[2], device=q.device)
        return sdpa(q, k, v, torch.vmap(torch.vmap(torch.ge, (None, 0)), (0, None))(at, at))

    plain = attention_net(attend)
    model = on_gpu(plain)
    assert_matches(model, plain, x := batch().cuda())
    assert attention_kernels(lambda: model(x)) == [("causal", HEADS)]


def test_each_length_has_its_own_answer():
    plain = attention_net(lambda m, q, k, v: sdpa(q, k, v, lower_triangle(q) & (torch.sub(*positions(q)) < 20)))
    model = on_gpu(plain)
    for length, kind in ((8, "causal"), (12, "causal"), (32, "masked"), (20, "causal")):
        assert_matches(model, plain, x := batch(length).cuda())
        assert attention_kernels(lambda x=x: model(x)) == [(kind, HEADS)]


def test_a_mask_that_is_written_between_two_uses():
    def attend(m, q, k, v):
        mask = lower_triangle(q)
        first = sdpa(q, k, v, mask)
        mask[:, :4] = True
        return first + sdpa(q, k, v, mask)

    plain = attention_net(attend)
    model = on_gpu(plain)
    assert_matches(model, plain, x := batch().cuda())
    assert attention_kernels(lambda: model(x)) == [("causal", HEADS), ("masked", HEADS)]


def test_a_mask_from_an_activation_that_is_then_written():
    def attend(m, q, k, v):
        gate = m.gate * 1
        mask = lower_triangle(q) | (gate[:LENGTH] > 0)
        gate.neg_()
        return sdpa(q, k, v, mask)

    plain = attention_net(attend, gate=nn.Parameter(torch.linspace(1, -3, 2 * LENGTH)))
    assert_matches(on_gpu(plain), plain, batch())


def test_a_mask_that_is_drawn_in_place_is_drawn_at_each_call():
    model = on_gpu(attention_net(lambda m, q, k, v: sdpa(q, k, v, lower_triangle(q).bernoulli_(0.8))))
    x = batch().cuda()
    assert attention_kernels(lambda: model(x)) == [("masked", HEADS)]
    assert not torch.equal(model(x), model(x))


def test_a_learned_bias_that_is_still_zero_gets_its_gradient():
    plain = attention_net(lambda m, q, k, v: sdpa(q, k, v, m.bias), bias=nn.Parameter(torch.zeros(LENGTH, LENGTH)))
    model = on_gpu(plain)
    assert_matches(model, plain, batch())
    assert error(model.bias.grad.cpu(), plain.bias.grad) < 0.03


def with_a_buffer(fill=-math.inf):
    def attend(m, q, k, v):
        length = q.shape[2]
        return (q @ k.mT / 3).masked_fill(m.mask[:, :, :length, :length] == 0, fill).softmax(-1) @ v

    return attention_net(attend, mask=nn.Buffer(torch.ones(1, 1, 32, 32).tril()))


@pytest.mark.parametrize("fill", [-math.inf, -1e9])
def test_attention_by_hand_with_a_causal_buffer_is_causal_and_never_waits(fill):
    plain = with_a_buffer(fill)
    model, x = on_gpu(plain), batch().cuda()
    assert_matches(model, plain, x)
    assert attention_kernels(lambda: model(x)) == [("causal", HEADS)]
    assert waits_in(lambda: model(x)) == 0


@pytest.mark.parametrize(
    "edit",
    [
        lambda m: m.mask[..., :4].fill_(1),
        lambda m: m.mask.data[..., :4].fill_(1),
        lambda m: setattr(m.mask, "data", torch.ones_like(m.mask).tril(2)),
        lambda m: setattr(m, "mask", torch.ones_like(m.mask).tril(2)),
    ],
    ids=["in place", "through data", "new data", "assigned"],
)
def test_a_buffer_that_is_edited_is_read_again(edit):
    plain = with_a_buffer()
    model = on_gpu(plain)
    assert_matches(model, plain, batch())
    edit(model), edit(plain)
    assert_matches(model, plain, batch())


def test_an_input_that_is_refilled_through_data_is_read_again():
    plain = attention_net(lambda m, q, k, v, keep: sdpa(q, k, v, lower_triangle(q) & keep[:, None, None]))
    model, keep = on_gpu(plain), torch.ones(2, LENGTH, dtype=torch.bool).cuda()
    assert_matches(model, plain, batch(), keep)
    keep.data[:, 1:8] = False
    assert_matches(model, plain, batch(), keep)


def test_a_compiled_graph_for_any_length_keeps_its_mask():
    plain = attention_net(lambda m, q, k, v: sdpa(q, k, v, lower_triangle(q) & (torch.sub(*positions(q)) < 20)))
    model = on_gpu(plain, backend="aot_eager")
    for length in (8, 12, 32):
        assert_matches(model, plain, batch(length))


def test_grouped_keys_at_any_batch_size_and_length():
    def attend(m, q, k, v):
        k, v = (each[:, :2][:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for each in (k, v))
        return (q @ k.mT / 3).masked_fill(~lower_triangle(q), -1e9).softmax(-1) @ v

    plain = attention_net(attend)
    model = on_gpu(plain)
    for shape in ((2, 8), (3, 12), (5, 9), (1, 1)):
        assert_matches(model, plain, x := torch.randn(*shape, 8).cuda())
        assert attention_kernels(lambda x=x: model(x)) == [("causal" if shape[1] > 1 else "full", 2)]


def test_a_mask_of_keys_alone_is_not_read():
    model = on_gpu(attention_net(lambda m, q, k, v, keep: sdpa(q, k, v, keep[:, None, None])))
    x, keep = batch().cuda(), torch.ones(2, LENGTH, dtype=torch.bool).cuda()
    model(x, keep)
    assert waits_in(lambda: model(x, keep.clone())) == 0


REPEATS = {
    "expand": (lambda k: k[:, :, None].expand(-1, -1, 2, -1, -1).reshape(2, HEADS, -1, 8), 2),
    "interleave": (lambda k: k.repeat_interleave(2, dim=1), 2),
    "in another order": (lambda k: k[:, None].expand(-1, 2, -1, -1, -1).reshape(2, HEADS, -1, 8), HEADS),
    "tiled": (lambda k: k.repeat(1, 2, 1, 1), HEADS),
}


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("name", REPEATS)
def test_repeated_keys_stay_grouped(name, backend):
    repeat, heads = REPEATS[name]
    plain = attention_net(lambda m, q, k, v: sdpa(q, repeat(k[:, :2]), repeat(v[:, :2]), lower_triangle(q)))
    model = on_gpu(plain, backend=backend)
    assert_matches(model, plain, x := batch().cuda())
    assert attention_kernels(lambda: model(x)) == [("causal", heads)]


def test_causal_attention_by_hand_on_grouped_keys_has_a_second_derivative():
    def attend(m, q, k, v):
        k, v = (each[:, :2].repeat_interleave(2, 1) for each in (k, v))
        return (q @ k.mT / 3).masked_fill(~lower_triangle(q), -math.inf).softmax(-1) @ v

    plain, x = attention_net(attend), batch()
    model, on_device = on_gpu(plain), x.cuda().requires_grad_()
    assert attention_kernels(lambda: model(on_device)) == [("causal", 2)]
    for net, given in ((model, on_device), (plain, x.requires_grad_())):
        torch.autograd.grad(net(given).square().sum(), given, create_graph=True)[0].square().sum().backward()
    assert error(grads(model).cpu(), grads(plain)) < 0.05


STRIDED = {
    "keys": lambda m, q, k, v: (q @ k.mT.contiguous() / 3).softmax(-1) @ v,
    "queries": lambda m, q, k, v: (q.mT.contiguous().mT @ k.mT / 3).softmax(-1) @ v,
    "values": lambda m, q, k, v: (q @ k.mT / 3).softmax(-1) @ v.mT.contiguous().mT,
    "a transposed bias": lambda m, q, k, v: (q @ k.mT / 3 + m.bias.permute(2, 0, 1)).softmax(-1) @ v,
    "a transposed mask": lambda m, q, k, v: (q @ k.mT / 3).masked_fill(m.bias[..., 0].t() > 1, -1e9).softmax(-1) @ v,
    "without heads": lambda m, q, k, v: torch.bmm((q[0] @ k[0].mT + m.bias.permute(2, 0, 1)).softmax(-1), v[0]),
}


@pytest.mark.parametrize("name", STRIDED)
def test_attention_that_is_fused_never_lands_on_the_math_path(name):
    plain = attention_net(STRIDED[name], bias=nn.Parameter(torch.randn(LENGTH, LENGTH, HEADS)))
    model = on_gpu(plain)
    assert_matches(model, plain, x := batch().cuda())
    (kernel,) = attention_kernels(lambda: model(x))
    assert kernel != "math"


@pytest.mark.parametrize(
    "attend",
    [
        lambda m, q, k, v: (q[..., :5] @ k[..., :5].mT).softmax(-1) @ v,
        lambda m, q, k, v: (q @ k.mT + q[..., :1]).softmax(-1) @ v,
    ],
    ids=["an odd width", "a bias for each query"],
)
def test_attention_for_which_there_is_no_kernel_stays_as_it_was_written(attend):
    model = on_gpu(attention_net(attend))
    assert "fuse_attention" not in ampfx.explain(model, batch().cuda()).rewrites


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_left_padding_that_is_added_to_the_scores(backend):
    """The padded queries see no key. Their results are the model's, and so are the gradients of a loss without them."""

    def attend(m, q, k, v):
        return (q @ k.mT / 3 + ~(lower_triangle(q) & (positions(q)[1] >= 3)) * -1e30).softmax(-1) @ v

    plain, x = attention_net(attend), batch()
    model = on_gpu(plain, backend=backend)
    assert attention_kernels(lambda: model(x.cuda())) == [("masked", HEADS)]
    assert error(model(x.cuda())[:, :, :3].cpu(), plain(x)[:, :, :3]) < 0.02
    assert_matches(model, plain, x, of=lambda out: out[:, :, 3:])
    assert error(ampfx.export(model, x.cuda())(x.cuda()).cpu(), plain(x)) < 0.02


def test_a_query_that_a_finite_fill_blinds_weighs_all_keys_alike():
    plain = with_a_buffer(-1e9)
    plain.mask[..., 3, :] = 0
    assert_matches(on_gpu(plain), plain, batch())


@falls_back
@pytest.mark.parametrize("name", ["tril", "additive"])
def test_a_reentrant_checkpoint_gets_one_kernel_both_times(name):
    """Each kernel draws its own dropout mask. The forward runs in the scope, and the recomputation in a graph."""
    model = on_gpu(attention_net(lambda m, q, k, v: sdpa(q, k, v, MASKS[name][0](q), 0.5)))
    x = batch().cuda().requires_grad_()
    first, second = attention_kernels(lambda: checkpoint(model, x, use_reentrant=True).sum().backward())
    assert first == second


@pytest.mark.parametrize(
    "mask",
    [lambda m, q, keep: lower_triangle(q) & keep[:, None, None], lambda m, q, keep: m.mask],
    ids=["input", "buffer"],
)
def test_a_forward_in_a_cuda_graph_keeps_a_mask_that_a_replay_may_change(mask):
    buffer = nn.Buffer(torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril())
    model = on_gpu(attention_net(lambda m, q, k, v, keep: sdpa(q, k, v, mask(m, q, keep)), mask=buffer))
    x, keep = batch().cuda(), torch.ones(2, LENGTH, dtype=torch.bool).cuda()

    def captured():
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            model(x, keep)

    with torch.no_grad():
        model(x, keep)
        assert attention_kernels(captured) == [("masked", HEADS)]


class Decoder(nn.Module):
    """A Llama with two heads of keys for four of queries."""

    def __init__(self, **options):
        super().__init__()
        hf = pytest.importorskip("transformers")
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 50}
        heads = {"num_attention_heads": HEADS, "num_key_value_heads": 2}
        self.model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, **heads, use_cache=False, **options))

    def forward(self, ids, keep=None, position_ids=None):
        return self.model(ids, attention_mask=keep, position_ids=position_ids).logits


IDS = torch.arange(2 * LENGTH, device="cpu").view(2, LENGTH)


@pytest.mark.parametrize(
    ("level", "options", "implementation"),
    [("O1", {}, "sdpa"), ("O2", {}, "eager"), ("O2", {"backend": "aot_eager"}, "sdpa")],
    ids=str,
)
def test_a_decoder_is_causal_with_grouped_keys(level, options, implementation):
    plain = Decoder(attn_implementation=implementation)
    model, ids = on_gpu(plain, level, **options), IDS.cuda()
    assert_matches(model, plain, ids)
    assert attention_kernels(lambda: model(ids)) == [("causal", 2)] * 2
    assert waits_in(lambda: model(ids)) == 0


@falls_back
@pytest.mark.parametrize("checkpoints", [False, True], ids=["one graph", "checkpointed"])
def test_a_padding_mask_is_read_once_a_call_and_explain_names_the_kernel(checkpoints):
    plain = Decoder()
    if checkpoints:
        plain.model.gradient_checkpointing_enable()
    model, ids = on_gpu(plain, "O2"), IDS.cuda()
    causal = ("causal", 2), "causal, grouped keys"
    for padding, (kernel, words) in ((0, causal), (5, (("masked", 2), "with a mask, grouped keys"))):
        keep = (torch.arange(LENGTH) < torch.tensor([[LENGTH], [LENGTH - padding]])).long().cuda()
        assert_matches(model, plain, ids, keep)
        assert attention_kernels(lambda keep=keep: model(ids, keep)) == [kernel] * 2
        assert waits_in(lambda keep=keep: model(ids, keep.clone()).sum().backward()) == 1
        rows = [row for row in ampfx.explain(model, (ids, keep)).rows if row.op == "scaled_dot_product_attention"]
        assert [row.reason.endswith(f"kernel, {words}") for row in rows] == [True, True]


def test_packed_sequences_keep_their_mask():
    plain = Decoder()
    model = on_gpu(plain)
    for period in (LENGTH, 8):
        assert_matches(model, plain, IDS, None, (torch.arange(LENGTH) % period)[None])


@levels
def test_the_pass_can_be_turned_off(level):
    plain = attention_net(lambda m, q, k, v: sdpa(q, k, v, lower_triangle(q)))
    model = on_gpu(plain, level, dtype=F16, disable_passes=["simplify_attention"])
    assert attention_kernels(lambda: model(batch().cuda())) == [("masked", HEADS)]


def test_an_exported_model_holds_only_torchs_attention():
    plain = attention_net(lambda m, q, k, v: sdpa(q, k, v, lower_triangle(q)))
    x = batch()
    assert error(ampfx.export(on_gpu(plain), x.cuda())(x.cuda()).cpu(), plain(x)) < 0.03


SDPA = F.scaled_dot_product_attention
LAYOUTS = {
    "a learned bias": (16, lambda m, q, k, v: SDPA(q, k, v, m.table.permute(2, 0, 1))),
    "three dimensions": (16, lambda m, q, k, v: SDPA(q[0], k[0], v[0], m.table.permute(2, 0, 1))),
    "two dimensions": (16, lambda m, q, k, v: SDPA(q[0, 0], k[0, 0], v[0, 0], is_causal=True)),
    "windows": (
        16,
        lambda m, *qkv: SDPA(
            *[each.unflatten(2, (2, 12)) for each in qkv], m.table[:12, :12].permute(2, 0, 1)[:, None]
        ),
    ),
    "shared queries": (16, lambda m, q, k, v: SDPA(q[:1], k, v)),
    "one head of keys": (16, lambda m, q, k, v: SDPA(q, k[:, :1], v[:, :1])),
    "odd heads with a bias": (12, lambda m, q, k, v: SDPA(q, k[:, :2], v[:, :2], m.table[..., 0], enable_gqa=True)),
    "odd values": (16, lambda m, q, k, v: SDPA(q, k, v[..., :6])),
}


@pytest.mark.parametrize("options", [{}, {"capture": False}, {"backend": "aot_eager"}], ids=str)
@pytest.mark.parametrize("name", LAYOUTS)
def test_no_layout_falls_to_the_math_path(name, options):
    width, attend = LAYOUTS[name]
    parts = {"qkv": nn.Linear(8, 12 * width), "table": nn.Parameter(torch.randn(24, 24, 4))}
    plain = Net(lambda m, x: attend(m, *m.qkv(x).view(2, 24, 3, 4, width).permute(2, 0, 3, 1, 4)), **parts)
    model, x = on_gpu(plain, "O2", **options), torch.randn(2, 24, 8)
    assert_matches(model, plain, x)
    (kernel,) = attention_kernels(lambda: model(x.cuda()))
    assert kernel != "math"
