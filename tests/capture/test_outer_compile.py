"""The user's own `torch.compile` of a transformed model gets the passes' graphs, with its mode and options."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from kit import BF16, F16, INDUCTOR, Net, error, grads, linear, mlp, over, step
from rewrites import attention_net, causal_attention, needs_kernels, transformed, weighted
from torch import nn

import ampfx

pytestmark = pytest.mark.each_device
TIMES = 10 * torch.rand(16, 8)


class Spy:
    """A backend that keeps the graphs and the options that it is given."""

    def __init__(self, inner="aot_eager"):
        self.inner, self.graphs, self.options = inner, [], []

    def __call__(self, graph, inputs, **options):
        self.graphs.append(graph.code)
        self.options.append(options)
        return torch._dynamo.lookup_backend(self.inner)(graph, inputs)


def fourier():
    """Only a pass can keep its first product in fp32."""
    return Net(lambda m, t: m.a((t @ m.basis).sin()), basis=nn.Parameter(100 * torch.rand(8, 8)), a=linear(8, 8))


def in_place(model, **options):
    model.compile(**options)
    return model


def of_the_forward(model, **options):
    model.forward = torch.compile(model.forward, **options)
    return model


WAYS = {
    "wrapper": torch.compile,
    "in place": in_place,
    "forward": of_the_forward,
    "function": lambda model, **options: torch.compile(lambda t: model(t), **options),
    "fullgraph": lambda model, **options: torch.compile(model, fullgraph=True, **options),
}


@over([("O1", F16), ("O2", BF16)])
@pytest.mark.parametrize("way", WAYS)
def test_the_passes_run_and_then_the_users_backend(way, mode):
    plain, spy = fourier(), Spy()
    model, scaler = transformed(plain, mode)
    compiled = WAYS[way](model, backend=spy, mode="max-autotune")
    for _ in range(2):
        scaler.backward(weighted(out := compiled(TIMES)))
        weighted(want := plain(TIMES)).backward()
    assert (out.dtype, error(out, want) < 0.01) == (torch.float32, True)
    assert error(grads(model), grads(plain)) < 0.02
    assert spy.options == [{"mode": "max-autotune"}]
    assert str(mode[1]) in spy.graphs[0]


@pytest.mark.parametrize("backend", [INDUCTOR])
def test_inductor_gets_its_options_and_varying_sizes(backend, monkeypatch):
    from torch._inductor import compile_fx

    seen, original = [], compile_fx.compile_fx
    monkeypatch.setattr(compile_fx, "compile_fx", lambda *args, **kw: seen.append(kw) or original(*args, **kw))
    compiled = torch.compile(transformed(plain := fourier())[0], dynamic=True, options={"epilogue_fusion": False})
    assert all(error(compiled(TIMES[:rows]), plain(TIMES[:rows])) < 0.01 for rows in (9, 12, 16))
    assert [each["config_patches"] for each in seen if "config_patches" in each] == [{"epilogue_fusion": False}]


def test_the_plain_call_keeps_its_own_graphs():
    model, spy = transformed(fourier())[0], Spy()
    compiled = torch.compile(model, backend=spy)
    for _ in range(2):
        compiled(TIMES)
        (slope,) = torch.autograd.grad(model(TIMES).square().sum(), model.a.weight, create_graph=True)
        slope.sum().backward()  # A compiled graph has no second derivative.
    assert len(spy.graphs) == 1


def test_blocks_that_are_compiled_one_by_one_share_a_graph_with_the_passes():
    def forward(m, t):
        return torch.stack([block(t) for block in m.blocks])

    plain, spy = Net(forward, blocks=nn.ModuleList(fourier() for _ in range(3))), Spy()
    model = transformed(plain)[0]
    for block in model.blocks:
        block.compile(backend=spy)
    assert error(model(TIMES), plain(TIMES)) < 0.01
    assert len(spy.graphs) == 1


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


def test_fullgraph_says_when_it_cannot_have_the_passes_and_still_refuses_a_break():
    plain, x = Net(lambda m, x: Doubled.apply(m.a(x)), a=mlp()), torch.randn(4, 8)
    with pytest.warns(UserWarning, match="fullgraph=True.*not the passes"):
        assert error(torch.compile(transformed(plain)[0], backend="aot_eager", fullgraph=True)(x), plain(x)) < 0.02
    broken = transformed(Net(lambda m, x: m.a(x) if x.sum() > 0 else x, a=mlp()))[0]
    with pytest.warns(UserWarning, match="fullgraph=True"), pytest.raises(torch._dynamo.exc.TorchDynamoException):
        torch.compile(broken, backend="aot_eager", fullgraph=True)(x)


@pytest.mark.cpu
@pytest.mark.parametrize("is_outer", [True, False])
def test_under_ddp_each_bucket_is_reduced_while_the_backward_goes_on(is_outer, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    plain, x, events = nn.Sequential(*(nn.Linear(768, 768) for _ in range(3))), torch.randn(4, 768), []

    def backend(graph, inputs):
        run = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        def watched(*args):
            outputs = run(*args)
            if type(outputs[0]) is torch.Tensor:
                outputs[0].register_hook(lambda grad: events.append("backward"))
            return outputs

        return watched

    def reduce(state, bucket):
        events.append("reduce")
        (future := torch.futures.Future()).set_result(bucket.buffer())
        return future

    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model, scaler = ampfx.transform(
            copy.deepcopy(plain), "O2", dtype=BF16, backend="eager" if is_outer else backend
        )
        wrapped = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
        wrapped.register_comm_hook(None, reduce)
        call = torch.compile(wrapped, backend=backend) if is_outer else wrapped
        for _ in range(2):  # DDP sorts its buckets after the first backward.
            events.clear()
            model.zero_grad()
            scaler.backward(weighted(call(x)))
    finally:
        dist.destroy_process_group()
    weighted(plain(x)).backward()
    assert error(grads(model), grads(plain)) < 0.02
    assert "backward" in events[events.index("reduce") :]


@needs_kernels
@pytest.mark.cpu
@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
@pytest.mark.parametrize("attend", [causal_attention, lambda m, *qkv: F.scaled_dot_product_attention(*qkv)])
def test_a_compiler_keeps_our_attention(attend, backend):
    plain, x = attention_net(attend)
    model, scaler = transformed(plain)
    compiled = torch.compile(model, backend=backend)
    for rows in (8, 6, 5):
        compiled(x[:rows])
        with torch.profiler.profile() as run:
            scaler.backward(weighted(compiled(x[:rows])))
        weighted(plain(x[:rows])).backward()
        assert {"ampfx::attention", "ampfx::attention_backward"} <= {event.name for event in run.events()}
    assert error(grads(model), grads(plain)) < 0.02


@needs_kernels
@pytest.mark.cpu
@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
def test_its_dropout_draws_anew_and_backward_has_the_same_mask(backend):
    def forward(m, x):
        q = x * 0
        return F.scaled_dot_product_attention(q, q, x * m.gain, dropout_p=0.5)

    model, x = transformed(Net(forward, gain=nn.Parameter(torch.ones(()))), ("O1", BF16))[0], torch.rand(2, 4, 64, 16)
    compiled = torch.compile(model, backend=backend)
    first, second = compiled(x).square().sum(), compiled(x).square().sum()
    first.backward()
    assert first != second
    assert model.gain.grad.item() == pytest.approx(2 * first.item(), rel=0.002)


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in Triton's interpreter.
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_reduce_overhead_records_the_graphs_once_although_steps_change_the_weights():
    from torch._inductor.cudagraph_trees import get_manager

    torch.compiler.reset()
    layers = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False)).cuda()
    model, scaler = ampfx.transform(layers, "O2", dtype=F16, scaler=ampfx.Scaler(init_scale=8))
    compiled, optimizer = torch.compile(model, mode="reduce-overhead"), torch.optim.AdamW(model.parameters())
    for _ in range(6):
        step(compiled, scaler, optimizer, TIMES.cuda())
    manager = get_manager(0, create_if_none_exists=False)
    assert manager.new_graph_id().id == 2, "one for the forward, and one for the backward"

    for _ in range(3):  # Gradients accumulate, although each replay overwrites the last one's.
        torch.compiler.cudagraph_mark_step_begin()
        scaler.backward(compiled(TIMES.cuda()).mean())
    assert scaler.step(optimizer) is not None
    torch.compiler.reset()
