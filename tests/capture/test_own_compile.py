"""What a model compiles itself keeps its compiler, and FlexAttention its kernel."""

import warnings

import pytest
import torch
from kit import BF16, F16, Net, error, grads, mlp
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from watching import events_of, levels, on_gpu

import ampfx
from ampfx._errors import Notices
from ampfx.passes.lower import _compile_flex_attention

pytestmark = pytest.mark.each_device


class Compiler:
    """A backend that counts the runs of its graphs."""

    def __init__(self):
        self.graphs, self.runs, self.products = 0, 0, set()

    def __call__(self, graph, inputs):
        self.graphs += 1
        values = [node.meta.get("example_value") for node in graph.graph.nodes if node.op == "call_function"]
        values = [node.meta["example_value"] for node in graph.graph.nodes if "matmul" in node.name] or values
        self.products |= {value.dtype for value in values[:1] if torch.is_tensor(value)}

        def run(*args):
            self.runs += 1
            return graph.forward(*args)

        return run


def gated(h, weight):
    return (h @ weight) * h.sigmoid()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 4))

    def forward(self, h):
        return gated(h, self.weight)


def a_function(compiled):
    function = compiled(gated)
    return Net(lambda m, h: function(h, m.block.weight), block=Block())


def a_method(compiled):
    class WithMethod(Block):
        @compiled
        def _inner(self, h):
            return gated(h, self.weight)

        def forward(self, h):
            return self._inner(h)

    return WithMethod()


def a_forward(compiled):
    class WithForward(Block):
        @compiled
        def forward(self, h):
            return gated(h, self.weight)

    return WithForward()


def a_module(compiled):
    return Net(lambda m, h: m.block(h), block=compiled(Block()))


def in_place(compiled):
    block = Block()
    if backend := getattr(compiled, "backend", None):
        block.compile(backend=backend)
    return block


@pytest.mark.parametrize("build", [a_function, a_method, a_forward, a_module, in_place])
def test_it_runs_on_its_own_compiler_in_half_and_the_rest_in_graphs(build):
    def made(compiled):
        torch.manual_seed(0)
        return Net(lambda m, x: m.last(m.part(m.first(x))), first=mlp(), part=build(compiled), last=nn.Linear(4, 2))

    def compiled(code):
        return torch.compile(code, backend=compiled.backend, fullgraph=True)

    torch.compiler.reset()
    compiled.backend, x = Compiler(), torch.randn(3, 8)
    plain, (model, _) = made(lambda code: code), ampfx.transform(made(compiled), "O2")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        outputs = [model(x) for _ in range(2)]
    lacks_passes = build not in (a_module, in_place)
    assert len([each for each in caught if "own torch.compile" in str(each.message)]) == lacks_passes
    assert (compiled.backend.graphs, compiled.backend.runs) == (1, 2)
    for out in (outputs[0], plain(x)):
        out.square().sum().backward()
    assert error(grads(model), grads(plain)) < 0.03
    plan = ampfx.explain(model, x)
    assert [(row.dtype, row.outside) for row in plan.rows if row.op == "linear"] == [("bf16", None)] * 3
    assert any("keeps its own torch.compile" in note for note in plan.notes) is lacks_passes
    assert compiled.backend.products == {BF16}


def test_a_scripted_function_is_no_request_to_compile():
    @torch.jit.script
    def doubled(h):
        return h * 2

    model, _ = ampfx.transform(Net(lambda m, x: doubled(m.a(x)), a=mlp()))
    assert len(ampfx.explain(model, torch.ones(8)).graphs) == 1


def causal(batch, head, query, key):
    return query >= key


def flex_net(attend, length=128):
    def forward(m, x):
        q, k, v = m.qkv(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        q = q * torch.arange(16, device=x.device).cos()  # As a rotary embedding does, this makes the queries fp32.
        return attend(q, k, v, lambda score, batch, head, i, j: score + m.slopes[head] * (j - i), block_mask)

    block_mask = create_block_mask(causal, None, None, length, length, device="cuda")
    return Net(forward, qkv=nn.Linear(8, 96), slopes=nn.Buffer(torch.tensor([0.1, 0.2])))


def attend_by_hand(q, k, v, score_mod, block_mask):
    head, i, j = torch.meshgrid(*(torch.arange(size).cuda() for size in (2, 128, 128)), indexing="ij")
    return score_mod(q @ k.mT / 4, 0, head, i, j).masked_fill(i < j, -torch.inf).softmax(-1) @ v


def assert_matches_attention_by_hand(model, tolerance):
    plain, x = flex_net(attend_by_hand).cuda(), torch.randn(1, 128, 8).cuda()
    plain.load_state_dict(model.state_dict())
    got, want = model(x), plain(x)
    for out in (got, want):
        out.float().square().sum().backward()
    assert error(got, want) < tolerance
    assert error(grads(model), grads(plain)) < tolerance
    return got


@pytest.mark.cuda
@levels
def test_compiled_flex_attention_keeps_its_compiler_and_gets_half(level):
    torch.compiler.reset()
    compiler = Compiler()
    model = on_gpu(flex_net(torch.compile(flex_attention, backend=compiler)), level, output_dtype=None)
    assert (assert_matches_attention_by_hand(model, 0.02).dtype, compiler.runs) == (BF16, 1)


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in Triton's interpreter.
def test_flex_attention_that_leaves_compiling_to_the_tracer_gets_a_kernel():
    model = on_gpu(flex_net(flex_attention), dtype=F16)  # The interpreter's bf16 products are wrong.
    assert_matches_attention_by_hand(model, 0.01)
    x = torch.randn(1, 128, 8).cuda()
    assert not [event for event in events_of(lambda: model(x)) if [1, 2, 128, 128] in event.shapes()]
    assert ampfx.explain(model, x).rewrites == {"compile_flex_attention": 1}


@pytest.mark.cuda
@pytest.mark.parametrize("is_compiled", [True, False])
def test_flex_attention_in_the_scope(is_compiled):
    attend = torch.compile(flex_attention, backend="eager") if is_compiled else flex_attention
    assert_matches_attention_by_hand(on_gpu(flex_net(attend), capture=False), 0.02)


@pytest.mark.cuda
def test_flex_attention_that_cannot_be_compiled_warns_and_runs(monkeypatch):
    def without_a_compiler(*mods):
        return torch.compile(lambda q, *others: q + 1, backend=lambda graph, inputs: 1 / 0)

    monkeypatch.setattr(_compile_flex_attention, "_COMPILED", {})
    monkeypatch.setattr(_compile_flex_attention, "_compiled", without_a_compiler)
    monkeypatch.setattr(_compile_flex_attention.FIRST_USE, "notices", Notices())
    with pytest.warns(UserWarning, match="FlexAttention could not be compiled.*holds every score"):
        assert_matches_attention_by_hand(on_gpu(flex_net(flex_attention)), 0.02)
