"""The shapes of code that people write, unedited, in graphs and in the scope."""

import concurrent.futures
import contextlib
import copy
import inspect
import random
import types
import warnings

import pytest
import torch
import torch.nn.functional as F
from kit import (
    BF16,
    F16,
    F32,
    Net,
    both_ways,
    dtypes,
    error,
    every_mode,
    falls_back,
    grads,
    half_share,
    linear,
    mixed,
    mlp,
    model_matches,
    over,
    same_as_fp32,
    sees_scaled_gradients,
    step,
    weights,
)
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint, checkpoint_sequential, create_selective_checkpoint_contexts

import ampfx

pytestmark = falls_back
two_modes = over([("O1", BF16), ("O2", F16)])


def rows(count=3):
    return (torch.randn(count, 4),)


def branch_on_a_value():
    def forward(m, x):
        h = m.a(x)
        while h.abs().max() < 3:
            h = h * 2 if h.sum().item() > -100 else m.a(h)
        return m.a(h[h[:, 0] > -100])

    return Net(forward, a=linear()), rows()


def numpy_and_print_in_the_middle():
    def forward(m, x):
        h = m.a(x)
        print(h, f"{h[0, 0]:.2f}", h.tolist())
        return m.a(h) * float(h.detach().numpy().max() < 100)

    pytest.importorskip("numpy")
    return Net(forward, a=linear()), rows()


def recurrent(kind, **options):
    def build():
        return Net(
            lambda m, x: m.last(m.rnn(m.first(x))[0]),
            first=linear(),
            rnn=kind(4, 4, **options),
            last=linear(8 if options else 4),
        ), (torch.randn(5, 2, 4),)

    return pytest.param(build, id=kind.__name__)


def cell(kind):
    def forward(m, x):
        state = None
        for row in x:
            state = m.cell(row, state)
        return state[0]

    return pytest.param(lambda: (Net(forward, cell=kind(4, 4)), (torch.randn(6, 2, 4),)), id=kind.__name__)


def checkpoints(reentrant):
    def inner(m, h):
        with torch.autocast("cpu", enabled=False):
            h = h.float() @ m.w.float()
        return checkpoint(lambda g: F.dropout(g @ m.w, 0.5).tanh(), m.kept(h), use_reentrant=reentrant) @ m.w

    def forward(m, x):
        h = checkpoint(inner, m, m.a(x), use_reentrant=reentrant)
        with ampfx.fp32():
            h = checkpoint(lambda g: g @ m.w, h, use_reentrant=reentrant)
        return checkpoint_sequential(m.tail, 2, h, use_reentrant=reentrant)

    def build():
        parts = {
            "a": linear(),
            "kept": linear(),
            "w": nn.Parameter(torch.randn(4, 4) / 2),
            "tail": nn.Sequential(linear(), linear()),
        }
        return Net(forward, **parts), rows(8)

    return pytest.param(build, id=f"checkpoints-reentrant-{reentrant}")


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(x, w):
        return (x @ w) ** 3

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        inner = 3 * (x @ w) ** 2 * grad
        return inner @ w.T, x.T @ inner


def second_derivative_through_a_custom_function():
    def forward(m, x):
        h = m.a(x)
        return torch.autograd.grad(Cube.apply(h, m.w).sum(), h, create_graph=True)[0]

    return Net(forward, a=linear(), w=nn.Parameter(torch.randn(4, 4))), rows()


@torch.library.custom_op("ampfx_test::fp32_only", mutates_args=())
def fp32_only(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    assert x.dtype is y.dtype is F32
    return x * y


fp32_only.register_fake(lambda x, y: torch.empty_like(x))
fp32_only.register_autograd(
    lambda ctx, grad: (grad * ctx.saved_tensors[1], grad * ctx.saved_tensors[0]),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@torch.library.custom_op("ampfx_test::triple_", mutates_args=["x"])
def triple_(x: torch.Tensor) -> None:
    assert x.dtype is F32
    x.mul_(3)


def extension_ops():
    def forward(m, x):
        other = m.a(x).detach().clone()
        torch.ops.ampfx_test.triple_(other[0])
        return fp32_only(m.a(x), other)

    return Net(forward, a=linear()), rows()


def reparametrized(how):
    def build():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            return nn.Sequential(linear(), how(linear())), rows()

    return pytest.param(build, id=getattr(how, "__module__", "") + how.__name__)


def pruned(layer):
    return prune.l1_unstructured(layer, "weight", 0.5)


def complex_weights():
    def forward(m, x):
        h = m.a(x)
        spectrum = torch.fft.rfft(h) @ m.w + torch.view_as_complex(h.view(3, 2, 2)).sum() + torch.complex(h, x)[:, :3]
        return m.a(torch.fft.irfft(spectrum * m.w.abs()[0]))

    return Net(forward, a=linear(), w=nn.Parameter(torch.randn(3, 3, dtype=torch.cfloat))), rows()


def sparse_adjacency():
    return Net(lambda m, x, edges: m.a(torch.sparse.mm(edges, m.a(x)) + edges @ m.a(x)), a=linear()), (
        *rows(),
        torch.eye(3).to_sparse(),
    )


def float64_in_the_middle():
    return Net(lambda m, x: m.a((m.a(x).double() @ m.a.weight.double() * m.a(x)).float()), a=linear()), rows()


def frozen_weights():
    return nn.Sequential(linear().requires_grad_(False), nn.LayerNorm(4).requires_grad_(False), linear()), rows()


def exact_types_and_super():
    class Odd(nn.Linear):
        def forward(self, x):
            return super(self.__class__, self).forward(x)

    return Net(lambda m, x: m.odd(m.a(x) if type(m.a) is nn.Linear else x), a=linear(), odd=Odd(4, 4)), rows()


def model_that_inspects_its_methods():
    class Chunks(nn.Linear):
        def chunk(self, x):
            return self.forward(x)

    return Net(lambda m, x: m.a.chunk(x) * len(inspect.signature(m.a.chunk).parameters), a=Chunks(4, 4)), rows()


def modules_built_inside_forward():
    return Net(lambda m, x: nn.MSELoss(reduction="none")(nn.Softmax(-1)(m.a(x)), x) @ m.a.weight, a=linear()), rows()


def functional_control_flow():
    def forward(m, x):
        h = torch.cond(x.sum() > -100, lambda x: m.a(x).relu(), lambda x: m.a(x).neg(), (x,))
        return torch.vmap(lambda row: m.a.weight @ row)(h)

    return Net(forward, a=linear()), rows()


def out_arguments_and_buffers_written_in_forward():
    def forward(m, x):
        h = m.a(x)
        with torch.no_grad():
            torch.mv(h.T, x[:, 0], out=m.seen)
            m.seen.lerp_(h.mean(0), 0.5).addcmul_(h[0], x[0])
        return h + m.seen

    return Net(forward, a=linear(), seen=nn.Buffer(torch.zeros(4))), rows()


def distributions():
    def forward(m, x):
        h = m.a(x)
        return (
            torch.distributions.Normal(h, F.softplus(h)).log_prob(x)
            + torch.distributions.Categorical(logits=h).entropy()[:, None]
        )

    return Net(forward, a=linear()), rows()


def norms_of_every_kind():
    norms = (
        nn.InstanceNorm1d(4, affine=True, track_running_stats=True),
        nn.GroupNorm(2, 4),
        nn.RMSNorm(6),
        nn.BatchNorm1d(4, track_running_stats=False),
    )
    return nn.Sequential(*[layer for norm in norms for layer in (nn.Conv1d(4, 4, 1), norm, nn.PReLU(init=0.9))]), (
        torch.randn(5, 4, 6),
    )


def hooks_and_stop_gradients_inside_forward():
    def forward(m, x):
        h = m.a(x)
        h.register_hook(lambda grad: grad * -2)
        h.retain_grad()
        m.a.weight.data.mul_(2)
        return m.a(h + (h.tanh() - h).detach())

    return Net(forward, a=linear()), rows()


def numpy_scalars_and_random_numbers():
    numpy = pytest.importorskip("numpy")
    numpy.random.seed(0)
    random.seed(0)

    def forward(m, x):
        h = m.a(x)
        return (h @ h.T / numpy.sqrt(h.shape[-1])) @ h * (numpy.random.rand() + random.random())

    return Net(forward, a=linear()), rows()


def selective_checkpoint():
    def contexts():
        return create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])

    def forward(m, x):
        return checkpoint(lambda h: m.a(m.a(h).sin()), x, use_reentrant=False, context_fn=contexts)

    return Net(forward, a=linear()), rows()


def compiled_submodule():
    return nn.Sequential(
        linear(), torch.compile(nn.Sequential(linear(), nn.Tanh()), backend="aot_eager"), linear()
    ), rows()


def traced_and_exported_submodules():
    exported = torch.export.export(nn.Sequential(linear(), nn.LayerNorm(4), linear()), rows()).module()
    return nn.Sequential(torch.fx.symbolic_trace(nn.Sequential(linear(), nn.ReLU())), exported), rows()


def model_with_its_own_autocast():
    def forward(m, x):
        with torch.autocast("cpu", BF16):
            h = m.a(x)
        return m.a(h.float())

    return Net(forward, a=linear()), rows()


@both_ways
@two_modes
@pytest.mark.parametrize(
    "build",
    [
        branch_on_a_value,
        numpy_and_print_in_the_middle,
        recurrent(nn.GRU),
        recurrent(nn.RNN),
        recurrent(nn.LSTM, bidirectional=True),
        *map(cell, (nn.LSTMCell, nn.GRUCell, nn.RNNCell)),
        checkpoints(False),
        checkpoints(True),
        second_derivative_through_a_custom_function,
        extension_ops,
        complex_weights,
        sparse_adjacency,
        float64_in_the_middle,
        *map(
            reparametrized, (parametrizations.weight_norm, parametrizations.spectral_norm, parametrizations.orthogonal)
        ),
        *map(reparametrized, (nn.utils.weight_norm, nn.utils.spectral_norm, pruned)),
        frozen_weights,
        exact_types_and_super,
        model_that_inspects_its_methods,
        modules_built_inside_forward,
        functional_control_flow,
        out_arguments_and_buffers_written_in_forward,
        distributions,
        norms_of_every_kind,
        model_with_its_own_autocast,
        hooks_and_stop_gradients_inside_forward,
        numpy_scalars_and_random_numbers,
        selective_checkpoint,
        pytest.param(
            compiled_submodule, marks=pytest.mark.filterwarnings("ignore:ampfx. .* keeps its own torch.compile")
        ),
        traced_and_exported_submodules,
    ],
)
@pytest.mark.filterwarnings("ignore:ampfx. under an outer")
@sees_scaled_gradients
def test_matches_fp32(build, mode, capture):
    model_matches(build, mode, capture=capture)


@pytest.mark.parametrize(
    "build", [model_that_inspects_its_methods, modules_built_inside_forward, extension_ops, frozen_weights]
)
def test_these_are_one_graph(build):
    model, inputs = build()
    plan = ampfx.explain(ampfx.transform(model, "O2")[0], inputs)
    assert (len(plan.graphs), plan.outside) == (1, [])


@both_ways
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_runs_in_the_forwards_dtypes(reentrant, capture):
    def forward(m, x):
        return checkpoint(lambda h: m.kept(m.a(h) @ m.a.weight), x, use_reentrant=reentrant).sum()

    model, scaler = ampfx.transform(Net(forward, a=linear(), kept=linear()), keep_fp32=["kept"], capture=capture)
    x = torch.randn(3, 4, requires_grad=True)
    assert half_share(lambda: model(x)) == half_share(lambda: scaler.backward(model(x))) == pytest.approx(2 / 3)


@both_ways
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_the_model(reentrant, capture):
    def run(prepare):
        model, scaler = prepare(mlp())
        scaler.backward(
            checkpoint(
                lambda x: model(x) @ torch.eye(4), torch.randn(3, 8, requires_grad=True), use_reentrant=reentrant
            ).sum()
        )
        return [grads(model)]

    same_as_fp32(run, ("O2", F16), capture=capture)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.each_device
def test_a_captured_checkpoint_recomputes_with_the_same_dropout_mask(backend):
    def forward(m, x):
        return checkpoint(lambda h: F.dropout(m.a(h), 0.5).square(), x, use_reentrant=False)

    model, _ = ampfx.transform(Net(forward, a=linear(4, 256, bias=5.0)), backend=backend)
    assert ampfx.explain(model, torch.ones(4)).outside == []
    out = model(torch.ones(4))
    out.sum().backward()
    assert torch.equal(model.a.bias.grad == 0, out == 0)


def test_a_captured_checkpoint_saves_only_its_inputs():
    model, _ = ampfx.transform(Net(lambda m, x: checkpoint(m.body, x, use_reentrant=False), body=mlp()), "O2")
    x, saved = torch.ones(1000, 8), []
    model(x)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.append(tensor.shape) or tensor, lambda tensor: tensor
    ):
        model(x)
    assert [shape for shape in saved if 1000 in shape] == [x.shape]


def test_a_custom_functions_backward_reads_the_state_of_its_own_time():
    class Reverse(torch.autograd.Function):
        strength = 1.0

        @staticmethod
        def forward(ctx, x):
            return x.view_as(x)

        @staticmethod
        def backward(ctx, grad):
            return grad * -Reverse.strength

    model, _ = ampfx.transform(Net(lambda m, x: Reverse.apply(m.a(x)), a=linear()))
    loss, Reverse.strength = model(torch.ones(4)).sum(), 3.0
    loss.backward()
    assert model.a.bias.grad.tolist() == [-3] * 4


@every_mode
@pytest.mark.parametrize("loaded", [F16, BF16], ids=str)
def test_weights_loaded_in_half(mode, loaded):
    plain = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).to(loaded)
    model, scaler = mixed(copy.deepcopy(plain), mode)
    assert torch.equal(weights(model), weights(plain))
    assert {value.dtype for value in model.state_dict().values()} == {F32, torch.int64}
    step(model, scaler, torch.optim.Adam(model.parameters(), 1e-6), torch.randn(4, 8, dtype=loaded))
    assert (model.state_dict()["0.weight"] - plain[0].weight.detach()).abs().median() == pytest.approx(1e-6, rel=0.1)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.w = mlp(), nn.Parameter(torch.randn(4, 8))

    def forward(self, x):
        return self.body(x) @ self.w

    def project(self, h):
        return h @ self.w

    @torch.no_grad()
    def generate(self, x, steps):
        for _ in range(steps):
            x = self(x).tanh()
        return x

    def weight(self):
        return self.w


@every_mode
def test_other_methods_and_submodules_called_directly(mode):
    plain, x = nn.ModuleDict({"decoder": Decoder()}), torch.randn(3, 8)
    model, _ = mixed(copy.deepcopy(plain), mode)
    for call in (
        lambda m: m.decoder.generate(x, 3),
        lambda m: m.decoder.project(x[:, :4]),
        lambda m: m.decoder.body[0](x),
        lambda m: m.decoder.body.forward(x),
        lambda m: m.decoder.body[:2](x),
        lambda m: copy.deepcopy(m.decoder.body)(x),
    ):
        assert call(model).dtype is F32
        assert error(call(model), call(plain)) < 0.05
        assert half_share(lambda call=call: call(model)) == 1
    assert model.decoder.weight() is model.decoder.w


def test_a_method_that_loops_does_not_unroll_the_forward():
    plan = ampfx.explain(ampfx.transform(Decoder())[0], (torch.randn(3, 8), 50), method="generate")
    assert len(plan.graphs) == 2, "one for the data, and one for the model's own results"
    assert {row.op for row in plan.outside} == {"tanh"}


@both_ways
@every_mode
@sees_scaled_gradients
def test_hooks_of_every_kind_and_gradients_at_a_hooked_activation(mode, capture):
    def run(prepare):
        model, scaler = prepare(mlp())
        x, kept, seen = torch.randn(3, 8, requires_grad=True), [], []
        model(x)
        handles = [
            model[0].register_forward_pre_hook(lambda module, args: (args[0] * 2,)),
            model[1].register_forward_hook(lambda module, args, out: kept.append(out)),
            model[2].register_full_backward_hook(lambda module, inward, outward: seen.append(inward[0].sign())),
        ]
        out = model(x)
        (slope,) = torch.autograd.grad(out.sum(), kept[0], retain_graph=True)
        scaler.backward(out.sum())
        for handle in handles:
            handle.remove()
        return out.detach(), slope, seen[-1], grads(model), model(x).detach()

    same_as_fp32(run, mode, capture=capture)


@every_mode
def test_shapes_modes_and_grad_modes_in_turn(mode):
    plain = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))
    model, scaler = mixed(copy.deepcopy(plain), mode)
    for grad_mode in (torch.inference_mode, torch.no_grad, torch.enable_grad):
        for training, size in ((False, 1), (True, 9), (True, 5)):
            x = torch.randn(size, 8)
            with grad_mode():
                assert error(model.train(training)(x), plain.train(training)(x)) < 0.05
    assert not step(model, scaler, torch.optim.Adam(model.parameters()), x).skipped


@both_ways
def test_threads_do_not_see_each_others_scope(capture):
    x, weight = torch.randn(4, 8), nn.Parameter(torch.randn(8, 8))
    models = [ampfx.transform(mlp(), "O2", dtype=dtype, capture=capture, output_dtype=None)[0] for dtype in (BF16, F16)]

    def work(number):
        with torch.no_grad():
            return {(models[number % 2](x).dtype, (x @ weight).dtype) for _ in range(30)}

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [{(BF16, F32)}, {(F16, F32)}] * 2


@both_ways
def test_a_model_that_starts_threads(capture):
    def forward(m, x):
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            return torch.cat(list(pool.map(m.a, x.chunk(2))))

    model_matches(lambda: (Net(forward, a=linear()), rows(4)), ("O2", BF16), capture=capture)


def test_a_data_parallel_replica_runs_its_own_weights():
    model, _ = ampfx.transform(nn.Linear(2, 1, bias=False), "O2")
    replica = model._replicate_for_data_parallel()
    replica._parameters, replica.bias = {}, None
    replica.weight = torch.full((1, 2), 4.0, dtype=BF16)
    assert replica(torch.ones(2)).item() == 8


@two_modes
@pytest.mark.parametrize("backend", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("how", ["wrapper", "method", "function", "fullgraph"])
def test_an_outer_compile_runs_its_backend_on_half_ops(how, backend, mode):
    def forward(m, x):
        h = checkpoint(lambda h: (h @ m.a.weight).tanh(), m.a(x), use_reentrant=False)
        return m.kept(h.masked_fill(x > 1, -1e9).softmax(-1)[:, :, None]).flatten(1)

    torch.compiler.reset()
    plain, x, graphs = Net(forward, a=linear(), kept=nn.Conv1d(4, 4, 1)), torch.randn(3, 4), []
    model, scaler = ampfx.transform(
        copy.deepcopy(plain), mode[0], dtype=mode[1], keep_fp32=["kept"], scaler=ampfx.Scaler(init_scale=8)
    )

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    if how == "method":
        model.compile(backend=counting)
    compiled = (
        model
        if how == "method"
        else torch.compile(
            model if how == "wrapper" else lambda x: model(x), backend=counting, fullgraph=how == "fullgraph"
        )
    )
    with pytest.warns(UserWarning, match="outer torch.compile") if how == "fullgraph" else contextlib.nullcontext():
        out = compiled(x)
    scaler.backward(out.square().sum())
    plain(x).square().sum().backward()
    assert out.dtype is F32
    assert error(grads(model), grads(plain)) < 0.05
    assert len(graphs) == 1
    assert half_share(lambda: compiled(x)) == pytest.approx(2 / 3)


@pytest.mark.filterwarnings("ignore:ampfx. under an outer")
@pytest.mark.parametrize("strict", [False, True])
def test_torch_export_keeps_the_casts(strict):
    model, x = ampfx.transform(mlp(), "O2")[0], torch.randn(2, 8)
    exported = torch.export.export(model, (x,), strict=strict).module()
    assert error(exported(x), model(x)) < 0.01
    assert half_share(lambda: exported(x)) == 1


@pytest.mark.filterwarnings("ignore:ampfx. under an outer")
@two_modes
def test_per_sample_gradients_with_torch_func(mode):
    def run(prepare):
        model, _ = prepare(mlp())
        loss = torch.func.grad(lambda params, x: torch.func.functional_call(model, params, x).square().sum())
        return list(
            torch.vmap(loss, (None, 0))(
                {n: p.detach() for n, p in model.named_parameters()}, torch.randn(5, 8)
            ).values()
        )

    same_as_fp32(run, mode)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_torchscript_submodule_stays_fp32_and_warns():
    plain, x = nn.Sequential(linear(), torch.jit.script(linear())), torch.randn(3, 4)
    want = plain(x)
    with pytest.warns(UserWarning, match="TorchScript"):
        model, _ = ampfx.transform(plain, "O2")
    assert error(model(x), want) < 0.02
    with pytest.raises(ampfx.AmpfxError, match=r"before torch\.jit\.script"):
        ampfx.transform(plain[1])


def test_a_forward_that_another_library_wrapped_survives_restore_and_a_second_transform():
    plain, x = mlp(), torch.randn(3, 8)
    model, _ = ampfx.transform(copy.deepcopy(plain), "O2")
    inner = model.forward
    model.forward = lambda x: inner(x) * 2
    ampfx.transform(model, dtype=F16)
    assert dtypes(model, x)[0] == ("linear", "fp16")
    assert torch.equal(ampfx.restore(model)(x), plain(x) * 2)


@over([("O1", F16), ("O2", F16), ("O3", BF16)])
@pytest.mark.parametrize("where", ["a method of the model", "a compiled function"])
@pytest.mark.filterwarnings("ignore:ampfx. under an outer")
def test_the_whole_loop_inside(where, mode):
    class Fits(nn.Linear):
        def fit(self, scaler, optimizer, x):
            for _ in range(3):
                step(self, scaler, optimizer, x, max_grad_norm=0.1)

    def run(prepare):
        model, scaler = prepare(Fits(4, 4))
        before, optimizer, x = weights(model), torch.optim.Adadelta(model.parameters(), eps=1e-2), torch.randn(8, 4)
        if where == "a compiled function":
            torch.compile(step, backend="aot_eager")(model, scaler, optimizer, x)
        else:
            model.fit(scaler, optimizer, x)
        return [weights(model) - before]

    same_as_fp32(run, mode)


@pytest.mark.parametrize("level", [pytest.param("O1", marks=pytest.mark.slow), "O2"])
def test_transformers_generate(level):
    hf = pytest.importorskip("transformers")
    config = hf.LlamaConfig(
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        vocab_size=9,
        initializer_range=0.3,
        eos_token_id=None,
    )
    plain, ids = hf.LlamaForCausalLM(config).eval(), torch.tensor([[3, 4, 5]])
    model, _ = ampfx.transform(copy.deepcopy(plain), level, dtype=F16)
    options = {"max_new_tokens": 6, "num_beams": 2, "return_dict_in_generate": True, "output_logits": True}
    got, want = model.generate(ids, **options), plain.generate(ids, **options)
    assert torch.equal(got.sequences, want.sequences)
    assert 0 < error(got.logits[0], want.logits[0]) < 0.01


class OwnError(Exception):
    pass


def raises(kind):
    def forward(m, x, bad):
        with ampfx.fp32():
            if bad:
                raise kind("mine")
        return m.a(x)

    return forward


@both_ways
@pytest.mark.parametrize(
    ("forward", "kind", "message"),
    [
        (raises(OwnError), OwnError, "^mine$"),
        (raises(KeyboardInterrupt), KeyboardInterrupt, "^mine$"),
        (lambda m, x, bad: m.a(x[:, :3] if bad else x), RuntimeError, "^mat1 and mat2 shapes cannot be multiplied"),
        (lambda m, x, bad: m.a(x)[torch.tensor([9 * bad])], IndexError, "^index 9 is out of bounds"),
        (lambda m, x, bad: m.missing if bad else m.a(x), AttributeError, "no attribute 'missing'"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_an_exception_arrives_as_itself_and_leaves_nothing_behind(forward, kind, message, capture):
    model, x = ampfx.transform(Net(forward, a=linear()), "O2", capture=capture)[0], torch.randn(3, 4)
    with torch.autocast("cpu", F16):
        with pytest.raises(kind, match=message) as caught:
            model(x, True)
        assert torch.is_autocast_enabled("cpu")
    assert caught.type is kind
    assert not torch.overrides._get_current_function_mode_stack()
    assert dtypes(model, x, False)[0] == ("linear", "bf16")
    assert len(ampfx.explain(model, (x, False)).graphs) == capture


def test_an_exception_in_a_custom_backward_leaves_no_scope():
    class Fails(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            raise OwnError

    model, _ = ampfx.transform(Net(lambda m, x: Fails.apply(m.a(x)), a=linear()))
    with pytest.raises(OwnError):
        model(torch.ones(4)).sum().backward()
    assert (torch.ones(4) @ model.a.weight).dtype is F32


def test_a_default_device_still_applies_inside():
    with torch.device("meta"):
        model, _ = ampfx.transform(Net(lambda m, x: m.a(x) + torch.arange(4), a=linear()), "O2")
        assert model(torch.ones(4)).is_meta


def test_a_fallback_warns_once_and_names_the_line():
    model, inputs = second_derivative_through_a_custom_function()
    ampfx.transform(model)
    with pytest.warns(
        UserWarning, match=r"outside a graph, first at .*test_code.py:\d+ .*custom autograd Function"
    ) as caught:
        for _ in range(3):
            model(*inputs)
    assert len(caught) == 1


def test_a_module_class_under_allow_in_graph_breaks_no_graph_and_may_be_patched():
    @torch.compiler.allow_in_graph
    class Block(nn.Module):
        def forward(self, h):
            return h @ h.T

    model, x = ampfx.transform(Net(lambda m, x: m.block(m.a(x)), a=mlp(), block=Block()))[0], torch.randn(3, 8)
    assert len(ampfx.explain(model, x).graphs) == 1
    Block.forward = lambda self, h: h.sum()
    assert model(x).ndim == 0


def appends(m, x):
    def body(h):
        m.seen.append(h.sum())
        return m.a(h) @ m.a.weight

    return checkpoint(body, x, use_reentrant=False)


@pytest.mark.parametrize(
    ("cause", "words"),
    [
        (lambda h: bool(h.sum() > 0) or None, "branches on a tensor's value|into Python numbers"),
        (lambda h: h.sum().item(), "into Python numbers"),
        (lambda h: h.nonzero(), "a size depends"),
        (lambda h: print(end=""), "such as print"),
        (torch.compiler.disable(lambda h: h), "under torch.compiler.disable"),
        (None, "it is checkpointed"),
    ],
)
def test_the_warning_of_a_fallback_is_in_plain_words(cause, words):
    def forward(m, x):
        for _ in range(2):
            cause(x)
            x = x @ m.a.weight
        return x

    own = types.FunctionType(forward.__code__.replace(), globals(), closure=forward.__closure__)
    model = ampfx.transform(Net(appends if cause is None else own, a=linear(), seen=[]))[0]
    with pytest.warns(UserWarning, match=f"({words}).*nothing to do"):
        model(torch.ones(2, 4))
