"""`transform`, its options, `fp32()` and `restore`."""

import collections
import copy
import dataclasses
import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F
from kit import (
    BF16,
    F16,
    F32,
    INDUCTOR,
    Net,
    both_ways,
    dtypes,
    error,
    every_mode,
    grads,
    half_share,
    mixed,
    mlp,
    step,
    weights,
)
from torch import nn

import ampfx
from ampfx import _hardware

pytestmark = pytest.mark.each_device

X = torch.linspace(-1, 1, 32).view(4, 8)


def with_batchnorm():
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 4), nn.LogSoftmax(-1))


@both_ways
@pytest.mark.parametrize("half", [F16, BF16], ids=str)
@pytest.mark.parametrize(
    ("level", "weight", "batchnorm", "ops", "saved"),
    [
        ("O0", "f", "f", "fffff", "f"),
        ("O1", "f", "f", "hhhhf", "f"),
        ("O2", "f", "f", "hhhhf", "f"),
        ("O3", "h", "h", "hhhhh", "h"),
    ],
)
def test_the_table_of_levels(level, weight, batchnorm, ops, saved, half, capture):
    kinds, plain = {"f": F32, "h": half}, with_batchnorm()
    model, scaler = ampfx.transform(copy.deepcopy(plain), level, dtype=half, capture=capture)
    assert model[0].weight.dtype is kinds[weight]
    assert model[1].weight.dtype is model[1].running_var.dtype is kinds[batchnorm]
    assert model.state_dict()["0.weight"].dtype is kinds[saved]
    assert [dtype for _, dtype in dtypes(model, X)] == [
        {F32: "fp32", F16: "fp16", BF16: "bf16"}[kinds[op]] for op in ops
    ]
    out = model(X)
    assert out.dtype is F32
    assert error(out, plain(X)) <= (0 if level == "O0" else 0.02)
    assert error(model[1].running_var, plain[1].running_var) < 0.01
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(20):
        step(model, scaler, optimizer, X)
    assert model(X).square().mean() < out.square().mean()


def test_o0_is_fp32_bit_for_bit_and_keeps_the_authors_own_casts():
    plain = Net(lambda m, x: m.b(m.a(x).to(torch.bfloat16).float().sigmoid()).sum(), a=mlp(), b=nn.Linear(4, 4))
    model, scaler = ampfx.transform(copy.deepcopy(plain), "O0")
    scaler.backward(model(X))
    plain(X).backward()
    assert torch.equal(grads(model), grads(plain))


@pytest.mark.parametrize("level", ["O2", "o2", "02", "2", 2])
@pytest.mark.parametrize(
    ("dtype", "want"),
    [(None, BF16), ("bf16", BF16), ("torch.bfloat16", BF16), ("float16", F16), ("FP16", F16), ("half", F16)],
)
def test_spellings(level, dtype, want):
    assert ampfx.transform(nn.Linear(1, 1), level, dtype=dtype, master_weights=False)[0].weight.dtype is want


def test_the_model_keeps_its_identity_classes_parameters_keys_and_signature():
    model = with_batchnorm()
    before = list(model.parameters()), list(model.state_dict()), [type(m) for m in model.modules()], repr(model)
    signature = inspect.signature(model.forward)
    assert ampfx.transform(model, "O2")[0] is model
    assert all(a is b for a, b in zip(model.parameters(), before[0], strict=True))
    assert (list(model.state_dict()), [type(m) for m in model.modules()], repr(model)) == before[1:]
    assert inspect.signature(model.forward) == signature


@every_mode
def test_restore_leaves_nothing_behind(mode):
    plain = with_batchnorm()
    model, scaler = mixed(copy.deepcopy(plain), mode)
    optimizer = torch.optim.Adam(model.parameters(), 1e-5)
    step(model, scaler, optimizer, X)
    trained = copy.deepcopy(model.state_dict())
    assert ampfx.restore(model) is model
    assert [list(vars(m)) for m in model.modules()] == [list(vars(m)) for m in plain.modules()]
    assert b"ampfx" not in pickle.dumps(model)
    plain.load_state_dict(trained)
    assert torch.equal(model(X), plain(X))
    model(X).sum().backward()
    optimizer.step()
    assert {tensor.dtype for p in model.parameters() for tensor in (p, p.grad)} == {F32}


def test_a_second_call_starts_again_from_fp32_with_its_own_options():
    model = mlp()
    before = weights(model)
    ampfx.transform(model, "O2", dtype=F16, keep_fp32=["0"], deny=["tanh"], output_dtype=None)
    model(X)
    ampfx.transform(model, "O2", dtype=BF16)
    assert torch.equal(weights(model), before)
    assert dtypes(model, X) == [("linear", "bf16"), ("tanh", "bf16"), ("linear", "bf16")]
    assert model(X).dtype is F32


def blocks():
    return nn.Sequential(
        collections.OrderedDict(body=nn.Sequential(mlp(), nn.Linear(4, 4)), norm=nn.PReLU(), head=nn.Linear(4, 2))
    )


@both_ways
@pytest.mark.parametrize(
    ("keep", "kept"),
    [
        (["head"], {"head"}), ("head", {"head"}), (["body.0"], {"body.0.0", "body.0.2"}),
        (["body.*.2", "h*"], {"body.0.2", "head"}), ([nn.Linear], {"body.0.0", "body.0.2", "body.1", "head"}),
    ],
)  # fmt: skip
def test_keep_fp32(keep, kept, capture):
    model, _ = ampfx.transform(blocks(), "O2", keep_fp32=keep, master_weights=False, capture=capture)
    rows = [row for row in ampfx.explain(model, X).rows if row.op == "linear"]
    assert {row.module for row in rows if row.dtype == "fp32" and "keep_fp32" in row.reason} == kept
    assert {
        name for name, module in model.named_modules() if isinstance(module, nn.Linear) and module.weight.dtype is F32
    } == kept


def test_a_weight_tied_to_a_kept_module_stays_fp32():
    model = nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 6))
    model[1].weight = model[0].weight
    assert ampfx.transform(model, "O2", keep_fp32=["1"])[0][0].weight.dtype is F32


@both_ways
@pytest.mark.parametrize(
    ("allow", "deny"),
    [
        ([torch.exp], [F.linear]),
        (["exp"], ["linear"]),
        ("torch.Tensor.exp", "F.linear"),
        ([torch.ops.aten.exp.default], ["aten::linear"]),
    ],
)
def test_allow_and_deny_move_ops_for_one_model_alone(allow, deny, capture):
    def build():
        return Net(lambda m, x: m.a(x).exp(), a=nn.Linear(8, 4))

    model, other = (
        ampfx.transform(build(), allow=allow, deny=deny, capture=capture)[0],
        ampfx.transform(build(), capture=capture)[0],
    )
    assert dtypes(model, X) == [("linear", "fp32"), ("exp", "bf16")]
    assert dtypes(other, X) == [("linear", "bf16"), ("exp", "fp32")]


@both_ways
@pytest.mark.parametrize("options", [{"level": "O3"}, {"allow": ["linalg.det"]}], ids=str)
def test_an_op_without_a_half_kernel_runs_in_fp32_and_says_so(options, capture, device):
    model, _ = ampfx.transform(
        Net(lambda m, x: torch.linalg.det(m.a(x)), a=nn.Linear(8, 4)), capture=capture, **options
    )
    row = ampfx.explain(model, X).rows[-1]
    assert (row.op, row.dtype, row.reason) == ("linalg_det", "fp32", f"{device} has no bf16 kernel for it")


@both_ways
def test_layer_norm_at_o3_still_sums_its_weights_gradient_in_fp32(capture):
    plain, x = nn.LayerNorm(8), torch.randn(16384, 8)
    model, scaler = ampfx.transform(copy.deepcopy(plain), "O3", capture=capture)
    scaler.backward((model(x) * x).sum())
    (plain(x) * x).sum().backward()
    assert error(model.weight.grad, plain.weight.grad) < 0.01


@pytest.mark.parametrize(("level", "keep", "masters"), [("O2", False, None), ("O2", None, False), ("O3", True, True)])
def test_batchnorm_and_master_options_override_the_level(level, keep, masters):
    model, scaler = ampfx.transform(with_batchnorm(), level, keep_batchnorm_fp32=keep, master_weights=masters)
    assert (model[1].weight.dtype, model[1].running_mean.dtype) == (F32, BF16 if keep is False else F32)
    assert model.state_dict()["0.weight"].dtype is (BF16 if masters is False else F32)
    assert not step(model, scaler, torch.optim.SGD(model.parameters()), X).skipped


Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: torch.Tensor
    label: str


class Cache:
    def __init__(self, value):
        self.value = value


@both_ways
@pytest.mark.parametrize("output_dtype", [F32, F16, None], ids=str)
def test_outputs_are_converted_in_their_own_containers(output_dtype, capture):
    def forward(m, x):
        h = m.a(x)
        m.kept = [h]
        return collections.OrderedDict(
            pair=Pair(h, h.argmax()),
            frozen=Frozen(h, "x"),
            nested={"list": m.kept},
            top=h.max(0),
            cache=Cache(h),
            wide=h.double(),
        )

    model, _ = ampfx.transform(Net(forward, a=nn.Linear(8, 4)), output_dtype=output_dtype, capture=capture)
    out, want = model(X), output_dtype or BF16
    assert [type(value) for value in (out, out["pair"], out["frozen"], out["top"])] == [
        collections.OrderedDict,
        Pair,
        Frozen,
        torch.return_types.max,
    ]
    assert out["pair"].first is out["frozen"].value is out["nested"]["list"][0]
    assert (out["pair"].first.dtype, out["top"].values.dtype, out["pair"].second.dtype) == (want, want, torch.int64)
    assert (out["cache"].value.dtype, model.kept[0].dtype, out["wide"].dtype) == (BF16, BF16, torch.float64)


def test_a_scaler_can_be_shared():
    first, scaler = mixed(nn.Linear(8, 8), ("O2", F16))
    second, same = ampfx.transform(nn.Linear(8, 1), dtype=F16, scaler=scaler)
    scaler.backward(second(first(X)).sum())
    assert same is scaler
    assert second.bias.grad.item() == 4


def test_a_backend_gets_the_rewritten_graph_and_no_capture_makes_none():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    model, _ = ampfx.transform(mlp(), backend=backend, disable_passes=["fuse_weight_casts"])
    assert half_share(lambda: model(X)) == 1
    assert len(graphs) == 1
    assert "torch.bfloat16" in graphs[0].code
    assert "ampfx" not in graphs[0].code
    assert ampfx.explain(ampfx.transform(model, capture=False)[0], X).graphs == []


@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_compiling_backends_train(backend, level):
    plain, ids = nn.Sequential(nn.Embedding(99, 8), *with_batchnorm()), torch.arange(8)
    model, scaler = ampfx.transform(copy.deepcopy(plain), level, backend=backend)
    scaler.backward(model(ids)[:, 0].sum())
    plain(ids)[:, 0].sum().backward()
    assert error(grads(model), grads(plain)) < 0.05
    assert not scaler.step(torch.optim.AdamW(model.parameters())).skipped
    assert dtypes(model, ids)[1] == ("linear", "bf16")


def test_a_backend_that_fails_warns_and_the_casts_stay():
    def broken(graph, inputs):
        raise OSError("no compiler")

    model, _ = ampfx.transform(mlp(), backend=broken)
    with pytest.warns(UserWarning, match="no compiler.*runs eagerly"):
        assert half_share(lambda: model(X)) == 1
    assert "no compiler" in str(ampfx.explain(model, X))


def region_by_context(m, x):
    h = m.a(x)
    with ampfx.fp32():
        h = m.b(h).relu()
    return m.b(h)


@ampfx.fp32()
def decorated(m, h):
    return m.b(h).relu()


@both_ways
@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
@pytest.mark.parametrize(
    "forward", [region_by_context, lambda m, x: m.b(decorated(m, m.a(x)))], ids=["with", "decorator"]
)
def test_fp32_regions(forward, level, capture):
    model, _ = ampfx.transform(Net(forward, a=nn.Linear(8, 4), b=nn.Linear(4, 4)), level, capture=capture)
    assert dtypes(model, X) == [("linear", "bf16"), ("linear", "fp32"), ("relu", "fp32"), ("linear", "bf16")]
    assert len(ampfx.explain(model, X).graphs) == capture


def test_fp32_outside_a_model_and_around_one():
    plain = Net(region_by_context, a=nn.Linear(8, 4), b=nn.Linear(4, 4))
    want, model = plain(X), ampfx.transform(copy.deepcopy(plain))[0]
    half = model(X)
    with ampfx.fp32():
        assert torch.equal(model(X), want)
        assert torch.ones(2).half().sum().dtype is F32
    assert torch.equal(model(X), half)
    assert not torch.equal(half, want)


@both_ways
@pytest.mark.parametrize("level", ["O0", "O1"])
def test_a_surrounding_autocast_has_no_effect_inside(level, capture):
    model, _ = ampfx.transform(mlp(), level, dtype=F16, capture=capture)
    want = model(X)
    for enabled in (True, False):
        with torch.autocast("cpu", BF16, enabled=enabled):
            assert torch.equal(model(X), want)
            assert torch.is_autocast_enabled("cpu") == enabled


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *[({"level": level}, "O0, O1, O2, O3, but got") for level in ("O4", "", "OO", 7, 1.0, True, None)],
        *[({"dtype": dtype}, "dtype must be") for dtype in ("fp8", F32, torch.int8, 16, [])],
        ({"keep_fp32": ["heed"]}, "'heed' matches none. The nearest names are 'head'"),
        ({"keep_fp32": ["head.weight"]}, "nearest names are 'head'"),
        ({"keep_fp32": [torch.exp]}, "for an op, use deny"),
        ({"keep_fp32": 3}, "must be a list"),
        ({"allow": ["sofmax"]}, "none is named 'sofmax'. The nearest names are 'softmax'"),
        ({"deny": [lambda x: x]}, "intercept"),
        ({"deny": [torch.reshape]}, "ops that compute"),
        ({"deny": [nn.Linear]}, "keep_fp32 for modules"),
        ({"deny": [len]}, "intercept"),
        ({"allow": ["exp"], "deny": [torch.exp]}, "both name exp"),
        ({"level": "O1", "keep_batchnorm_fp32": False}, "needs half activations"),
        ({"disable_passes": ["fast_linear"]}, "but got 'fast_linear'"),
        ({"keep_batchnorm_fp32": "False"}, "must be True or False"),
        ({"output_dtype": torch.int32}, "floating dtype or None"),
        ({"scaler": torch.amp.GradScaler("cpu")}, "ampfx.Scaler"),
        ({"backend": "inducter"}, "nearest names are 'inductor'"),
        ({"backend": "inductor", "capture": False}, "Drop one"),
        ({"disable_passes": ["plan"]}, "optional passes"),
    ],
    ids=lambda value: "" if isinstance(value, dict) else value,
)
def test_bad_options_get_a_clear_error_and_change_nothing(options, message):
    model, _ = ampfx.transform(blocks(), "O2", capture=False)
    before, out = weights(model), model(X)
    with pytest.raises(ampfx.AmpfxError, match=message) as caught:
        ampfx.transform(model, **{"level": "O3", "dtype": F16, **options})
    assert isinstance(caught.value, ValueError)
    assert torch.equal(weights(model), before)
    assert torch.equal(model(X), out)


@pytest.mark.parametrize("function", [ampfx.transform, ampfx.restore, ampfx.explain])
@pytest.mark.parametrize(
    "thing", [None, torch.relu, nn.Linear, [nn.ReLU()], {"weight": X}], ids=lambda thing: type(thing).__name__
)
def test_what_is_not_a_module_is_refused(function, thing):
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module, but got"):
        function(thing)


def test_lazy_weights_work_at_o2_and_are_refused_at_o3():
    with pytest.raises(ampfx.AmpfxError, match="Run one batch"):
        ampfx.transform(nn.LazyLinear(2), "O3")
    model, _ = ampfx.transform(nn.Sequential(nn.LazyLinear(2)), "O2")
    assert half_share(lambda: model(X)) == 1


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_hardware_without_the_dtype_works_and_warns_once(dtype, monkeypatch):
    monkeypatch.setattr(_hardware, "is_native", lambda device, asked: asked is not dtype)
    with pytest.warns(UserWarning, match="is slow") as caught:
        model, scaler = ampfx.transform(mlp(), "O2", dtype=dtype, scaler=ampfx.Scaler(init_scale=1))
        results = [step(model, scaler, torch.optim.SGD(model.parameters()), X) for _ in range(2)]
    assert len(caught) == 1
    assert not any(result.skipped for result in results)
    assert "is slow" in str(ampfx.explain(model, X))


def test_a_warning_that_is_set_to_raise_leaves_the_model_as_it_was():
    model = mlp().double()
    with pytest.raises(UserWarning, match="float64"):
        ampfx.transform(model, "O2")
    assert "forward" not in vars(model)


def test_a_weight_beyond_fp16_stays_fp32_and_warns():
    model = nn.Linear(2, 2)
    nn.init.constant_(model.bias, 1e6)
    with pytest.warns(UserWarning, match=r"bias \(beyond fp16's range\)"):
        ampfx.transform(model, "O3", dtype=F16)
    assert (model.weight.dtype, model.bias.tolist()) == (F16, [1e6, 1e6])


@both_ways
def test_a_model_that_ends_up_wholly_in_fp32_warns(capture):
    model, _ = ampfx.transform(
        Net(lambda m, x: F.linear(x.float(), m.a.weight.float()), a=nn.Linear(8, 4)), capture=capture
    )
    with pytest.warns(UserWarning, match="no matmul or convolution of this model runs in half"):
        model(X)


def test_torch_is_not_patched():
    def snapshot():
        return [
            dict(vars(space))
            for space in (F, torch.Tensor, nn.Linear, nn.Sequential, torch.autograd, torch.optim.AdamW)
        ]

    torch.compile(lambda x: x + 1, backend="eager")(X)  # Dynamo and optimizers wrap some things for themselves.
    model = mlp()
    optimizer, before = torch.optim.AdamW(model.parameters()), snapshot()
    step(*mixed(model, ("O2", F16)), optimizer, X)
    assert snapshot() == before


def test_the_public_names():
    assert sorted(name for name in ampfx.__all__) == [
        "AmpfxError",
        "NonFiniteError",
        "Scaler",
        "amp",
        "cuda_graph",
        "diagnose",
        "explain",
        "export",
        "fp32",
        "fp32_weights",
        "optimizers",
        "parallel",
        "restore",
        "transform",
        "tune",
    ]
