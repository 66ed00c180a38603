"""The fields of the linear node: adapters, groups, pieces and padding, alone and together."""

import copy

import pytest
import torch
import torch.nn.functional as F
from kit import BF16, F16, F32, Net, error, grads
from rewrites import rewrites_that_match_fp32, transformed, weighted
from torch import nn
from torch.utils.checkpoint import checkpoint
from watching import events_of, ops_in

import ampfx
from ampfx.rules import _substitutes

pytestmark = pytest.mark.each_device
WIDTH = 16


@pytest.fixture(autouse=True)
def _small_layers_count(monkeypatch):
    monkeypatch.setattr(_substitutes, "_FEWEST_WEIGHTS", {"cuda": 1, "cpu": 1})


def net(forward, **layers):
    """`forward(m, h)` after a linear layer. Further layers are given by their sides, and have a bias if wide."""
    torch.manual_seed(0)
    parts = {name: nn.Linear(*sides, bias=min(sides) > 4) for name, sides in {"first": (8, WIDTH), **layers}.items()}
    return Net(lambda m, x: forward(m, m.first(x)), **parts), torch.randn(3, 5, 8)


def ops_of(plain, x, **options):
    model = transformed(plain, **options)[0]
    return [name for name, _ in ops_in(lambda: model(x).backward(model(x).detach()))]


def _in_place(m, h):
    result = m.q(h)
    result += m.b(m.a(h)) * 2
    return result


ADAPTERS = {
    "peft's": lambda m, h: (m.q(h) + m.b(m.a(F.dropout(h.to(F32), 0.0))) * 2.0).to(h.dtype),
    "loralib's": lambda m, h: m.q(h) + (h @ m.a.weight.T @ m.b.weight.T) * 0.5,
    "first": lambda m, h: 3 * m.b(m.a(h)) + m.q(h),
    "unscaled": lambda m, h: m.q(h) + m.b(m.a(h)),
    "with its own input": lambda m, h: m.q(h) + m.b(m.a(h.tanh())) * 2,
    "scaled inside": lambda m, h: m.q(h) + m.b(m.a(h) * 2),
    "in place": _in_place,
    "checkpointed": lambda m, h: checkpoint(_in_place, m, h, use_reentrant=False),
}
LORA = {"q": (WIDTH, 24), "a": (WIDTH, 4), "b": (4, 24), "k": (WIDTH, 24), "c": (WIDTH, 2), "d": (2, 24)}


@pytest.mark.parametrize("mode", [("O1", F16), ("O2", BF16)], ids=str)
@pytest.mark.parametrize("forward", ADAPTERS.values(), ids=ADAPTERS)
def test_each_spelling_of_an_adapter(forward, mode):
    assert rewrites_that_match_fp32(*net(forward, **LORA), mode)["fuse_adapters"] == 1


def _read_twice(m, h):
    term = m.b(m.a(h))
    return (m.q(h) + term) * term


@pytest.mark.cpu
@pytest.mark.parametrize(
    "forward",
    [
        _read_twice,
        lambda m, h: m.q(h) + m.b(m.a(h[:, :1])),
        lambda m, h: m.q(h) - m.b(m.a(h)),
        lambda m, h: torch.add(m.q(h), m.b(m.a(h)), alpha=3),
        lambda m, h: m.q(h) + m.b(m.a(h)) * m.q.bias,
        lambda m, h: m.q(h) + m.k(h),
    ],
)
def test_what_is_nearly_an_adapter_is_left_alone(forward):
    assert "fuse_adapters" not in rewrites_that_match_fp32(*net(forward, **LORA))


def two_adapters(m, h):
    return (m.q(h) + m.b(m.a(h)) * 2) * (m.k(h) + m.d(m.c(h)) * 2)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("frozen", [(), ("q", "k"), ("first", "q", "k", "a")], ids=str)
def test_adapters_on_one_input_share_a_node(frozen, backend, device):
    plain, x = net(two_adapters, **LORA)
    for name in frozen:
        getattr(plain, name).requires_grad_(False)
    rewrites = rewrites_that_match_fp32(plain, x, backend=backend)
    assert rewrites.get("group_linear_layers") == (2 if backend == "eager" or device == "cuda" else None)


def test_adapters_take_no_pass_to_scale_or_add_and_give_the_same_bits_without_gradients():
    plain, x = net(two_adapters, **LORA)
    ops = ops_of(plain, x)
    assert (ops.count("add"), ops.count("mul")) == (0, 4)  # The model's own product, twice forward and twice backward.
    model = transformed(plain)[0]
    with torch.no_grad():
        evaluated = model(x)
    assert torch.equal(evaluated, model(x))


def test_compiled_autograd_calls_the_node():
    plain, x = net(two_adapters, **LORA)
    model = transformed(plain)[0]
    for _ in range(2):
        weighted(plain(x)).backward()
        loss = weighted(model(x))
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            loss.backward()
    assert error(grads(model), grads(plain)) < 0.02


def test_a_result_that_gets_no_gradient_gives_none():
    def forward(m, h):
        q, k = m.q(h) + m.b(m.a(h)), m.k(h) + m.d(m.c(h))
        return q, q * k

    plain, x = net(forward, **LORA)
    model = transformed(plain)[0]
    assert ampfx.explain(model, x).rewrites["group_linear_layers"] == 2
    for each in (model, plain):
        weighted(each(x)[0]).backward()
    assert [each.grad is None for each in model.parameters()] == [each.grad is None for each in plain.parameters()]
    assert error(grads(model), grads(plain)) < 0.02


def test_two_heads_may_each_have_a_backward_of_their_own():
    plain = Net(lambda m, x: (m.q(x), m.k(x)), q=nn.Linear(8, 8), k=nn.Linear(8, 8))
    model, x = transformed(plain)[0], torch.randn(3, 8, requires_grad=True)
    for each in (model, plain):
        for result in each(x):
            weighted(result).backward()
    assert error(grads(model), grads(plain)) < 0.02


def test_a_write_between_two_layers_keeps_them_apart():
    plain, x = net(lambda m, h: m.q(h := h + 1).detach() * m.k(h.mul_(-2)), **LORA)
    assert "group_linear_layers" not in rewrites_that_match_fp32(plain, x)


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore:ampfx. FP8 is emulated")
def test_ddp_still_splits_a_compiled_graph_at_its_buckets(tmp_path, monkeypatch, request):
    monkeypatch.setattr("ampfx.passes.linear._lower_to_fp8.NARROWEST", WIDTH)
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/rank", rank=0, world_size=1)
    request.addfinalizer(torch.distributed.destroy_process_group)
    layers, graphs = [nn.Linear(512, 512, bias=False) for _ in range(4)], []
    plain = nn.Sequential(*layers, nn.LayerNorm(512, elementwise_affine=False))
    model = transformed(plain, fp8=True, backend=lambda graph, inputs: graphs.append(graph) or graph.forward)[0]
    nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)(torch.randn(4, 512)).sum().backward()
    assert len(graphs) >= 4


def _heads(m, h):
    return m.qkv(h).reshape(*h.shape[:2], 3, 2, 4).permute(2, 0, 3, 1, 4)


SPLITS = {
    "split": lambda m, h: m.qkv(h).split([16, 8], -1),
    "chunk of a view": lambda m, h: torch.addmm(m.qkv.bias, h.flatten(0, 1), m.w).view(len(h), -1, 24).chunk(3, 2),
    "unbind": lambda m, h: _heads(m, h).unbind(0),
    "indices": lambda m, h: ((heads := _heads(m, h))[2], heads[0], heads[1]),
    "unflatten": lambda m, h: torch.unflatten(m.qkv(h), -1, (3, 8)).transpose(0, 1).unbind(2),
    "slices": lambda m, h: ((y := m.qkv(h))[..., 8:], y[..., :8]),
    "one unused": lambda m, h: ((pieces := m.qkv(h).chunk(3, -1))[0], pieces[1].detach(), pieces[2]),
}
NOT_SPLITS = {
    "interleaved": lambda m, h: m.qkv(h).view(*h.shape[:2], 2, 12).chunk(3, -1),
    "along the rows": lambda m, h: m.qkv(h).chunk(2, 1),
    "overlapping": lambda m, h: ((y := m.qkv(h))[..., 6:], y[..., :8]),
    "single columns": lambda m, h: m.qkv(h).unbind(-1),
    "unaligned": lambda m, h: m.qkv(h).split([20, 4], -1),
    "with a gap": lambda m, h: ((y := m.qkv(h))[..., 9:], y[..., :8]),
    "read whole": lambda m, h: (*(y := m.qkv(h)).chunk(2, -1), y),
    "written": lambda m, h: ((y := m.qkv(h))[..., 8:].mul_(2), y[..., :8]),
}


def split_net(split):
    plain, x = net(
        lambda m, h: torch.cat([each.flatten() * (at + 1) for at, each in enumerate(split(m, h))]), qkv=(WIDTH, 24)
    )
    plain.w = nn.Parameter(torch.randn(WIDTH, 24) / 4)
    return plain, x


@pytest.mark.parametrize("split", SPLITS.values(), ids=SPLITS)
def test_each_spelling_of_a_split(split):
    assert rewrites_that_match_fp32(*split_net(split))["fuse_splits"] == 1


@pytest.mark.cpu
@pytest.mark.parametrize("split", NOT_SPLITS.values(), ids=NOT_SPLITS)
def test_what_is_nearly_a_split_is_left_alone(split):
    assert "fuse_splits" not in rewrites_that_match_fp32(*split_net(split))


@pytest.mark.parametrize(
    "options", [{}, {"master_weights": False}, {"backend": "aot_eager"}], ids=["fp32", "half", "compiled"]
)
@pytest.mark.parametrize("name", ["unbind", "chunk of a view"])
def test_split_gradients_add_up_over_batches_of_other_sizes(name, options):
    plain, x = split_net(SPLITS[name])
    model = transformed(plain, **options)[0]
    for each in (model, plain):
        for batch in (x, x[:2, :4], x[:, :3]):
            weighted(each(batch)).backward()
    assert error(grads(model), grads(plain)) < 0.02


def test_backward_joins_no_pieces():
    plain, x = net(lambda m, h: torch.addcmul(*m.qkv(h).chunk(3, -1)), qkv=(WIDTH, 24))
    plain.qkv.bias = None
    assert ("cat" in ops_of(plain, x), "cat" in ops_of(plain, x, disable_passes=["fuse_splits"])) == (False, True)


@pytest.mark.skipif(not torch.empty(0).is_cuda, reason="only a GPU needs padding")
class TestPadding:
    """No large matmul has a side that is no multiple of 8."""

    @pytest.fixture(autouse=True)
    def _small_matmuls_count(self, monkeypatch):
        monkeypatch.setattr(_substitutes, "_FEWEST_PADDED", 1)
        monkeypatch.setattr(_substitutes, "_NARROWEST_PADDED", 1)
        monkeypatch.setattr("ampfx.passes.linear._pad_matmuls._NARROWEST", 1)
        monkeypatch.setattr("ampfx.passes.lower._defer_logits._FEWEST_LOGITS", 1)

    def unaligned(self, call):
        products = [each for each in events_of(call) if each.name() in ("aten::mm", "aten::addmm", "aten::bmm")]
        assert products
        return [shape for each in products for shape in each.shapes() if any(size % 8 for size in shape[-2:])]

    @pytest.mark.parametrize(
        "options", [{}, {"capture": False}, {"backend": "aot_eager"}, {"master_weights": False}], ids=str
    )
    def test_both_sides_of_a_layer_in_either_spelling(self, options):
        plain, x = (
            net(lambda m, h: m.back((m.odd(h).view(-1).view(16, 21) @ m.w).tanh()), odd=(WIDTH, 21), back=(13, 8))[0],
            torch.randn(2, 8, 8),
        )
        plain.w = nn.Parameter(torch.randn(21, 13) / 4)
        rewrites_that_match_fp32(plain, x, **options)
        model = transformed(plain, **options)[0]
        assert not self.unaligned(lambda: model(x).sum().backward())

    def test_a_product_of_activations(self):
        plain, x = net(lambda m, h: h @ h.mT)[0], torch.randn(8, 5, 8)
        assert rewrites_that_match_fp32(plain, x)["pad_matmuls"] == 1
        model = transformed(plain)[0]
        assert not self.unaligned(lambda: model(x).sum().backward())

    def test_a_second_derivative(self):
        plain, x = net(lambda m, h: m.odd(h).tanh(), odd=(WIDTH, 21))
        model = transformed(plain)[0]
        for each in (model, plain):
            inputs = x.clone().requires_grad_()
            torch.autograd.grad(each(inputs).sum(), inputs, create_graph=True)[0].square().sum().backward()
        assert error(grads(model), grads(plain)) < 0.03

    @pytest.mark.parametrize(
        "options", [{}, {"output_dtype": None}, {"lazy_logits": True}, {"backend": "aot_eager"}], ids=str
    )
    def test_a_head_keeps_its_shape_and_its_logits_are_not_copied(self, options):
        def forward(m, x, y):
            logits = m.head(x)
            return F.cross_entropy(logits.float().view(-1, 2051), y.view(-1)), logits

        plain, x, y = Net(forward, head=nn.Linear(8, 2051)), torch.randn(2, 8, 8), torch.randint(2051, (2, 8))
        model = transformed(plain, **options)[0]
        found = [each(x, y) for each in (model, plain)]
        for loss, logits in found:
            (loss + logits.view(-1)[::7].square().mean()).backward()
        assert found[0][1].stride() == found[1][1].stride()
        assert max(error(found[0][1], found[1][1]), error(grads(model), grads(plain))) < 0.01
        assert not self.unaligned(lambda: model(x, y)[0].backward())
        for _ in range(8):  # By then, scripts have been recorded.
            model(x, y)[0].backward()
        copies = [shapes[0] for name, shapes in ops_in(lambda: model(x, y)[0].backward()) if name == "copy_"]
        assert not [shape for shape in copies if torch.Size(shape).numel() >= 16 * 2051]

    @pytest.mark.filterwarnings("ignore:ampfx. (FP8 is emulated|this model is not compiled)")
    def test_fp8_padding_and_an_adapter_combine(self, monkeypatch):
        monkeypatch.setattr("ampfx.passes.linear._lower_to_fp8.NARROWEST", WIDTH)
        layers = {"q": (WIDTH, 32), "a": (WIDTH, 8), "b": (8, 32), "odd": (32, 24), "head": (24, 8)}
        plain, x = net(lambda m, h: m.head(m.odd(_in_place(m, h).tanh()).tanh()), **layers)
        plain.a.bias = plain.b.bias = None
        assert "fuse_adapters" in rewrites_that_match_fp32(plain, x, tolerance=0.1, fp8=True)
        rows = ampfx.explain(transformed(copy.deepcopy(plain), fp8=True)[0], x).rows
        assert [row.module for row in rows if row.dtype == "fp8"] == ["q", "odd"]
