"""Like modules are traced once, and the passes get the graph that tracing each of them would have given."""

import collections
import contextlib
import copy
import random
import types
from unittest import mock

import pytest
import torch
import transformers as hf
from kit import BF16, Net, error, falls_back, model_matches, two_modes_unless_slow
from torch import nn
from torch.fx.node import map_arg
from torch.utils.checkpoint import checkpoint

import ampfx
from ampfx._sources import source_of
from ampfx._torch.fx import example_value, module_calls
from ampfx.capture import _backend, _repeats, _samples
from ampfx.capture._traced import running_capture
from ampfx.passes._node_info import info, subgraphs_of

DEPTH = 5


def described(graph):
    """Each op with its operands, result, policy, modules and line. Sizes stand as their expressions."""
    names = {id(module): name for name, module in running_capture().module.named_modules()}
    rows, parts = [], [graph]
    for part in parts:
        labels = {}
        for node in part.graph.nodes:
            value = example_value(node)
            parts += subgraphs_of(node)
            if isinstance(value, (torch.SymInt, torch.Size)) or node.op == "placeholder":
                labels[node] = str(value) if not torch.is_tensor(value) else node.name if part is graph else "lifted"
            elif node.op != "get_attr":
                labels[node] = len(rows)
                operands = str(map_arg((node.args, node.kwargs), labels.get))
                result = (value.dtype, str(value.shape), value.requires_grad) if torch.is_tensor(value) else None
                modules = [names.get(each) for each in module_calls(node)]
                rows.append(
                    (
                        info(node).op.name,
                        "" if node.op == "output" else operands,
                        result,
                        info(node).policy,
                        modules,
                        source_of(node),
                    )
                )
    return rows


def traced(plain, run, *, may_repeat=True, **options):
    """The graphs, the result, and the number of repeats of each class of module."""
    graphs, repeats, run_passes, repeat = [], collections.Counter(), _backend.run_passes, _samples.Sample.repeat
    start = _repeats.Repeats.start if may_repeat else lambda *_: (-1, None)

    def noting_graph(graph, **kwargs):
        graphs.append(described(graph))
        run_passes(graph, **kwargs)
        graphs[-1] += [
            getattr(node.target, "__name__", node.target) for node in graph.graph.nodes if node.op.startswith("call")
        ]

    def noting_repeat(sample, call, *args):
        steps = repeat(sample, call, *args)
        repeats[type(call.module).__name__] += 1
        return steps

    torch.compiler.reset()
    model = ampfx.transform(copy.deepcopy(plain), dtype=BF16, **options)[0]
    with (
        mock.patch.object(_backend, "run_passes", noting_graph),
        mock.patch.object(_samples.Sample, "repeat", noting_repeat),
        mock.patch.object(_repeats.Repeats, "start", start),
    ):
        torch.manual_seed(0), random.seed(0)
        return graphs, run(model), repeats


def repeats_in(plain, run, **options):
    """After checking that they have changed nothing."""
    graphs, result, repeats = traced(plain, run, **options)
    whole, want, _ = traced(plain, run, may_repeat=False, **options)
    assert whole
    assert graphs[-len(whole) :] == whole
    assert torch.equal(result, want)
    return repeats


class Block(nn.Module):
    def __init__(self, at=0, body=None):
        super().__init__()
        self.at, self.body = at, body
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8)

    def branch(self, x):
        return self.down(self.up(self.norm(x)).relu())

    def forward(self, x, *others):
        return x + self.branch(x) if self.body is None else self.body(self, x, *others)


def in_turn(net, x):
    for block in net.blocks:
        x = block(x)
    return x


def stack(body=None, forward=in_turn, **attributes):
    blocks = nn.ModuleList(Block(at, body) for at in range(DEPTH))
    return Net(forward, blocks=blocks, **attributes)


X = torch.linspace(-2, 2, 32).view(4, 8).sin()


def once(model):
    return model(X)


@two_modes_unless_slow
def test_each_block_runs_on_its_own_weights(mode):
    model_matches(lambda: (stack(), (torch.randn(16, 8),)), mode, tolerance=0.1)


def test_a_stack_is_one_graph_at_any_size_and_its_blocks_are_traced_twice():
    # The first block's input is the graph's own.
    assert repeats_in(stack(), lambda model: torch.cat([model(X), model(X[:3]), model(X[:2])])) == {"Block": 2 * 3}
    plan = ampfx.explain(ampfx.transform(stack(), dtype=BF16)[0], X)
    assert (len(plan.graphs), plan.outside) == (1, [])
    linears = [row.module for row in plan.rows if (row.op, row.dtype) == ("linear", "bf16")]
    assert linears == [f"blocks.{at}.{name}" for at in range(DEPTH) for name in ("up", "down")]


def test_a_users_backend_gets_repeats_too():
    assert repeats_in(stack(), lambda model: torch.compile(model, backend="aot_eager")(X)) == {"Block": 3}


SHARED = types.SimpleNamespace(gain=1.0, first=None)


def with_edit(edit, **options):
    net = stack(**options)
    edit(net.blocks[3])
    return net


def counting(net, x):
    for at, block in enumerate(net.blocks):
        SHARED.gain = at + 1.0
        x = block(x)
    return x


def telling(net, x):
    for at, block in enumerate(net.blocks):
        block.at = 10 - at
        x = block(x)
    return x


def keeping_first(net, x):
    x = SHARED.first = x.sin()
    return in_turn(net, x)


def collecting(net, x):
    found = []
    for block in net.blocks:
        x = block(x, found)
    return x + found[-1]


def without_gradients_in_one(net, x):
    for at, block in enumerate(net.blocks):
        with torch.set_grad_enabled(at != 3):
            change = block(x)
        x = x + change
    return x


def fp32_in_one(net, x):
    for at, block in enumerate(net.blocks):
        with torch.autocast("cpu", enabled=False) if at == 3 else contextlib.nullcontext():
            x = block(x)
    return x


def handing_on(net, x):
    first = x = x.sin()
    for block in net.blocks:
        x, first = block(x, first)
    return x + first


def checkpointing(net, x):
    shift = x.cos()
    for block in net.blocks:
        x = checkpoint(block, x, shift, use_reentrant=False)
    return x


def by_another_name():
    net = stack(lambda m, x: m.branch(x) * m.at, lambda net, x: in_turn(net, x + net.second(x)))
    net.second = net.blocks[1]
    return net


def set_by_another_name():
    def forward(net, x):
        net.last_norm.eps = 0.5
        return in_turn(net, x)

    net = stack(forward=forward)
    net.last_norm = net.blocks[-1].norm
    return net


def seeing_the_first(through):
    """Each block reads the bias of the one that is the sample."""
    net = stack(lambda m, x: x + m.branch(x) + m.others[0][0].down.bias, after_an_op)
    for block in net.blocks:
        block.others = [through(net.blocks)]
    return net


def handing_a_weight(net, x):
    x = x.sin()
    for block in net.blocks:
        x = block(x, net.blocks[0].down.bias)
    return x


def tied():
    net = stack(forward=lambda net, x: in_turn(net, net.first(x)[:, :8]), first=nn.Linear(8, 16))
    net.blocks[1].up.weight = net.first.weight
    net.blocks[3].norm.bias = net.blocks[3].down.bias
    return net


def after_an_op(net, x):
    return in_turn(net, x.sin())


def with_settings(body):
    net = stack(body)
    for at, block in enumerate(net.blocks):
        block.settings = types.SimpleNamespace(gain=at)
    return net


DIFFERENCES = {
    "reads its place": (lambda: stack(lambda m, x: m.branch(x) * (m.at == 3)), 0),
    "another float": (lambda: with_edit(lambda block: setattr(block.norm, "eps", 0.5)), 2),
    "frozen": (lambda: with_edit(lambda block: block.up.requires_grad_(False)), 2),
    "in evaluation": (lambda: with_edit(nn.Module.eval, body=lambda m, x: m.branch(x) + m.training), 2),
    "a hook": (lambda: with_edit(lambda block: block.up.register_forward_hook(lambda m, args, out: -out)), 2),
    "other code": (lambda: with_edit(lambda block: setattr(block, "body", lambda m, x: -m.branch(x))), 1),
    "tied weights": (tied, 3),
    "met by another name": (by_another_name, 0),
    "set by another name": (set_by_another_name, 2),
    "reads the first through its parent": (lambda: seeing_the_first(lambda blocks: blocks), 0),
    "reads the first through a list": (lambda: seeing_the_first(list), 0),
    "is handed the first one's weight": (lambda: stack(lambda m, x, bias: x + m.branch(x) + bias, handing_a_weight), 3),
    "a global that changes": (lambda: stack(lambda m, x: m.branch(x) * SHARED.gain, counting), 0),
    "an attribute that its owner sets": (lambda: stack(lambda m, x: m.branch(x) * m.at, telling), 0),
    "its input in a global": (lambda: stack(lambda m, x: m.branch(x) + SHARED.first, keeping_first), 3),
    "appends": (lambda: stack(lambda m, x, found: found.append(m.branch(x)) or x.sin(), collecting), 0),
    "a Python random number": (lambda: stack(lambda m, x: m.branch(x) + random.randint(0, 9)), 0),
    "writes to its input": (lambda: stack(lambda m, x: x.add_(m.branch(x.clone())) * 2, after_an_op), 3),
    "an object of its own": (lambda: with_settings(lambda m, x: x + m.branch(x) * m.settings.gain), 0),
    "one that is not read": (lambda: with_settings(None), 3),
    "a checkpoint in it": (lambda: stack(lambda m, x: x + checkpoint(m.branch, x, use_reentrant=False)), 3),
    "returns a view of its input": (lambda: stack(lambda m, x: x.view(4, 8), after_an_op), 0),
    "hands an input on": (lambda: stack(lambda m, x, first: (m.branch(x) + first, first), handing_on), 3),
    "no_grad around one": (lambda: stack(forward=without_gradients_in_one), 2),
    "autocast off around one": (lambda: stack(forward=fp32_in_one), 2),
    "checkpointed": (lambda: stack(lambda m, x, shift: x + m.branch(x * shift), checkpointing), 3),
}  # fmt: skip


@pytest.mark.parametrize(("build", "count"), DIFFERENCES.values(), ids=DIFFERENCES)
def test_a_call_is_repeated_only_where_tracing_it_would_give_the_same(build, count):
    def run(model):
        SHARED.gain, SHARED.first = 1.0, None
        return model(X)

    assert repeats_in(build(), run)["Block"] == count


class Negating(nn.Linear):
    def forward(self, x):
        return -super().forward(x)


def scaled(m, x):
    return x + m.branch(x) * m.gains[0]


EDITS = {
    "a float": lambda block: setattr(block.norm, "eps", 0.5),
    "a hook": lambda block: block.up.register_forward_hook(lambda m, args, out: -out),
    "a weight": lambda block: setattr(block.down, "weight", nn.Parameter(torch.eye(8, 16))),
    "no bias": lambda block: setattr(block.down, "bias", None),
    "a module": lambda block: setattr(block, "norm", nn.Tanh()),
    "an item of a list": lambda block: block.gains.__setitem__(0, 3.0),
    "its class": lambda block: setattr(block.up, "__class__", Negating),
    "its code": lambda block: setattr(block, "body", lambda m, x: -x),
}


@pytest.mark.parametrize("is_inner", [False, True], ids=["a block", "a repeat inside a repeat"])
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_a_later_edit_of_a_repeated_module_is_noticed(edit, is_inner):
    plain = Net(in_turn, blocks=nn.ModuleList(stack(scaled) for _ in range(3))) if is_inner else stack(scaled)
    for block in plain.modules():
        block.gains = [1.0]
    model = ampfx.transform(copy.deepcopy(plain), dtype=BF16)[0]
    before = model(X)
    for net in (plain, model):
        edit((net.blocks[-1] if is_inner else net).blocks[-1])
    assert error(model(X), plain(X)) < 0.02 < error(before, plain(X))


@falls_back
def test_two_models_that_share_a_graph_are_each_checked():
    def forward(net, x):
        return in_turn(net, x) if x.sum().item() < 100 else x  # After the break, a graph is the class's.

    plain = stack(forward=forward)
    other = ampfx.transform(copy.deepcopy(plain), dtype=BF16)[0]
    plain.blocks[3].norm.eps = 0.5
    model = ampfx.transform(copy.deepcopy(plain), dtype=BF16)[0]
    assert error(other(X), plain(X)) > 0.02 > error(model(X), plain(X))


class Cache:
    """It keeps each layer's values, and those of one layer only in part."""

    def __init__(self, short=None):
        self.values, self.short, self.calls = [None] * DEPTH, short, 0

    def update(self, value, at):
        self.calls += 1
        self.values[at] = value if self.values[at] is None else torch.cat([self.values[at], value])
        return self.values[at][:2] if at == self.short else self.values[at]


def through_cache(m, x, cache):
    assert isinstance(cache, Cache)
    hidden = m.branch(x)
    return x + hidden * cache.update(hidden.sin(), m.at).mean(0)


def with_cache(net, x, cache):
    for block in net.blocks:
        x = block(x, cache)
    return x


def keeping_cache(m, x, cache):
    m.kept = cache
    return through_cache(m, x, cache)


CACHES = {
    "methods alone": (through_cache, None, 2 * 3),
    "an attribute": (lambda m, x, cache: through_cache(m, x, cache) * cache.calls, None, 0),
    "its place afterwards": (lambda m, x, cache: through_cache(m, x, cache) * (m.at == 3), None, 0),
    "kept": (keeping_cache, None, 0),
    "another answer": (through_cache, 3, 2),
}


@pytest.mark.parametrize(("body", "short", "count"), CACHES.values(), ids=CACHES)
def test_a_caches_methods_are_called_for_each_block(body, short, count):
    def run(model):
        cache = Cache(short)
        results = [model(X, cache), model(X, cache), *cache.values]
        assert cache.calls == 2 * DEPTH
        assert getattr(model.blocks[1], "kept", cache) is cache
        return torch.cat(results)

    assert repeats_in(stack(body, with_cache), run)["Block"] == count


def test_a_fault_in_repeating_costs_only_time(monkeypatch):
    monkeypatch.setattr(_samples, "Comparison", None)
    model = ampfx.transform(stack(), dtype=BF16)[0]
    with pytest.warns(UserWarning, match="each module is traced.*fault in ampfx"):
        model(X)
    assert not ampfx.explain(model, X).outside


def llama(depth=3):
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=depth, **sizes))


IDS = torch.arange(3, 27).view(2, 12)


def test_a_decoder_that_fills_its_cache_is_repeated():
    def run(model):
        return torch.stack([model(ids, labels=ids).loss for ids in (IDS, IDS[:, :7])])

    assert repeats_in(llama().train(), run) == {"LlamaDecoderLayer": 2 * 2}


@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_enable")
def test_a_checkpointed_decoder_under_lora_is_repeated():
    peft, plain = pytest.importorskip("peft"), llama()
    plain.gradient_checkpointing_enable({"use_reentrant": False})
    plain = peft.get_peft_model(plain, peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False))
    assert repeats_in(plain.train(), lambda model: model(IDS, labels=IDS).loss)["LlamaDecoderLayer"]


@pytest.mark.parametrize("new", ["a layer", "a module", "a matmul"])
def test_a_new_branch_around_the_blocks_is_protected_from_its_first_call(new):
    def forward(net, x, t):
        if net.has_time:
            angles = net.time(t) if new != "a matmul" else t @ net.time.weight.T
            x = x + angles.sin()
        for block in net.blocks:
            x = block(x)
        return x

    time = Net(lambda m, t: m.layer(t), layer=nn.Linear(1, 8)) if new == "a module" else nn.Linear(1, 8)
    plain = Net(forward, time=time, blocks=stack().blocks)
    model, x, t = ampfx.transform(copy.deepcopy(plain), dtype=BF16)[0], torch.randn(32, 8), torch.rand(32, 1) * 1000
    for has_time in (False, True, True):
        plain.has_time = model.has_time = has_time
        assert error(model(x, t), plain(x, t)) < 0.03
