"""What must hold of every pass that is there for speed."""

import pytest
import torch
import torch.nn.functional as F
from kit import BF16, F16, Net, error, falls_back, grads
from rewrites import (
    EXAMPLES,
    WIDTH,
    attention_net,
    needs_kernels,
    net,
    rewrites_that_match_fp32,
    transformed,
    weighted,
)
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import ampfx

WITHOUT_KERNELS = (
    "fast_embeddings",
    "fuse_adapters",
    "fuse_splits",
    "group_linear_layers",
    "fuse_gelu",
    "fuse_rms_norm",
    "narrow_norms",
    "channels_last",
    "widen_depthwise",
)
ON_A_GPU = [name for name in EXAMPLES if name not in ("fast_attention", "fast_embeddings", "widen_depthwise")]


def for_its_devices(name):
    marks = [pytest.mark.each_device] if name in ON_A_GPU else []
    return pytest.param(name, marks=marks if name in WITHOUT_KERNELS else [*marks, needs_kernels])


every_rewrite = pytest.mark.parametrize("name", list(map(for_its_devices, EXAMPLES)))


@every_rewrite
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_it_acts_and_matches_fp32(name, level):
    mode = level, BF16 if level == "O2" else F16
    assert name in rewrites_that_match_fp32(*EXAMPLES[name](), mode)


@every_rewrite
def test_it_can_be_turned_off_and_leaves_fp32_code_alone(name):
    plain, x = EXAMPLES[name]()
    assert name not in rewrites_that_match_fp32(plain, x, disable_passes=[name])
    assert torch.equal(transformed(plain, keep_fp32=[""])[0](x), plain(x))


@every_rewrite
def test_second_and_batched_derivatives_shapes_and_evaluation(name):
    plain, x = EXAMPLES[name]()
    model, _ = transformed(plain)
    assert f"({name})" in " ".join(str(ampfx.explain(model, x.requires_grad_())).split())

    def derivatives(net):
        loss = weighted(net(x))
        (both,) = torch.autograd.grad(loss, x, torch.tensor([1.0, 2.0]), retain_graph=True, is_grads_batched=True)
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        (slope / slope.detach().norm()).square().sum().backward()
        return both, slope, grads(net)

    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        expected = derivatives(plain)
    for got, want in zip(derivatives(model), expected, strict=True):
        assert error(got, want) < 0.03
    for other in (torch.cat([x, x], 1)[:7, : x.shape[1] - (x.ndim == 3)], x[:2, :3]):
        with torch.inference_mode():
            assert error(model(other.detach().clone()), plain(other)) < 0.02


def saving_everything():
    """Selective checkpointing hands each op's first result back to the recomputation, even a kernel's scratch space."""
    return create_selective_checkpoint_contexts(lambda *args, **kwargs: CheckpointPolicy.MUST_SAVE)


@every_rewrite
@pytest.mark.parametrize("kind", ["plain", "selective", "selective, on the references"])
def test_it_acts_inside_a_checkpoint(name, kind, monkeypatch):
    options = {} if kind == "plain" else {"context_fn": saving_everything}
    if kind.endswith("references"):
        monkeypatch.setattr("ampfx.kernels.runtime._fused_op.FusedOp.kernels_for", lambda self, args: None)
    inner, x = EXAMPLES[name]()
    for module in inner.modules():
        module.momentum = 0.0  # Recomputation would count a batch twice.
        module.num_batches_tracked = None
    plain = Net(lambda m, x: checkpoint(m.inner, x, use_reentrant=False, **options), inner=inner)
    assert name in rewrites_that_match_fp32(plain, x)


def test_a_selective_checkpoint_around_a_model_with_a_large_output():
    plain, x = nn.Sequential(nn.Linear(16, 1024)), torch.randn(1024, 16)
    model, _ = transformed(plain)
    for each in (model, plain):
        weighted(
            checkpoint(lambda x, net=each: net(x).sin(), x, use_reentrant=False, context_fn=saving_everything)
        ).backward()
    assert error(grads(model), grads(plain)) < 0.02


@needs_kernels
def test_compiled_autograd_calls_our_kernels_and_does_not_trace_them():
    plain, x = net(
        lambda m, h: m.norm(h + m.table(torch.arange(64))), norm=nn.LayerNorm(WIDTH), table=nn.Embedding(999, WIDTH)
    )
    model, _ = transformed(plain)
    weighted(plain(x)).backward()
    for _ in range(2):
        model.zero_grad()
        loss = weighted(model(x))
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            loss.backward()
        assert error(grads(model), grads(plain)) < 0.02


def test_a_compiler_gets_the_patterns_but_none_of_our_kernels():
    plain, x = net(lambda m, h: F.dropout(m.norm(h * h.sigmoid()), 1e-9), norm=nn.LayerNorm(WIDTH))
    rewrites = rewrites_that_match_fp32(plain, x, backend="aot_eager", disable_passes="emulate_bf16")
    assert set(rewrites) == {"fuse_gelu", "narrow_norms"}


DROPOUTS = {
    "dropout": lambda: net(lambda m, h: F.dropout(h, 0.5)),
    "widened": lambda: net(lambda m, h: F.dropout(h.float(), 0.5)),
    "residual": lambda: net(
        lambda m, h: m.norm(h + F.dropout(m.mix(h), 0.5)), norm=nn.LayerNorm(WIDTH), mix=nn.Linear(WIDTH, WIDTH)
    ),
    "attention": lambda: attention_net(lambda m, *qkv: F.scaled_dot_product_attention(*qkv, dropout_p=0.5)),
    "by hand": lambda: attention_net(lambda m, q, k, v: F.dropout((q @ k.mT / 4).softmax(-1), 0.5) @ v),
    "module": lambda: net(
        lambda m, h: m.layer(h), layer=nn.TransformerEncoderLayer(WIDTH, 4, 64, 0.5, "gelu", batch_first=True)
    ),
}


@needs_kernels
@falls_back
@pytest.mark.parametrize("disabled", [None, "fast_dropout", "fast_attention"])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.each_device] * (at < 3)) for at, name in enumerate(DROPOUTS)]
)
def test_a_checkpoint_around_the_model_draws_the_same_mask_twice(name, disabled):
    """A reentrant one runs its forward in the scope, and its recomputation in a graph."""
    plain, x = DROPOUTS[name]()
    model, _ = transformed(plain, disable_passes=disabled)

    def gradients(call):
        model.zero_grad()
        torch.manual_seed(1)
        weighted(call(x.requires_grad_())).backward()
        return grads(model)

    replayed = [gradients(lambda x, way=way: checkpoint(model, x, use_reentrant=way)) for way in (True, False)]
    assert max(error(each, gradients(model)) for each in replayed) < 0.02
    assert disabled or {"fast_dropout", "fast_norms", "fast_attention", "fuse_attention"} & set(
        ampfx.explain(model, x).rewrites
    )


@falls_back
def test_a_compilers_own_random_numbers_do_not_spoil_a_reentrant_checkpoint():
    def draws_differently(graph, inputs):
        return lambda *args: (torch.rand(1), graph.forward(*args))[1]

    plain, x = DROPOUTS["dropout"]()
    model, _ = transformed(plain, backend=draws_differently)
    for each in (model, plain):
        torch.manual_seed(1)
        weighted(checkpoint(each, x.requires_grad_(), use_reentrant=True)).backward()
    assert error(grads(model), grads(plain)) < 0.02


@pytest.mark.cuda
@pytest.mark.parametrize("name", [name for name in EXAMPLES if name not in ON_A_GPU])
def test_a_gpu_gets_none_of_the_cpus_kernels(name):
    with torch.device("cuda"):
        plain, x = EXAMPLES[name]()
    assert set(ampfx.explain(transformed(plain)[0], x).rewrites) <= set(ON_A_GPU)


@pytest.mark.cuda
def test_a_gpu_does_not_fuse_attention_with_dropout():
    plain, x = DROPOUTS["by hand"]()
    assert "fuse_attention" not in ampfx.explain(transformed(plain.cuda())[0], x.cuda()).rewrites
