"""The blocks of a deep stack share their graphs, unless that would cost a protection."""

import copy

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from kit import BF16, Net, error, falls_back, grads, model_matches, two_modes_unless_slow
from torch import nn
from torch._dynamo.convert_frame import CatchErrorsWrapper
from torch.utils.checkpoint import checkpoint
from watching import waits_in

import ampfx
from ampfx.capture import _backend, _stacks
from ampfx.capture._planned_graph import PlannedGraph

DEPTH = 10


class Block(nn.Module):
    def __init__(self, at=0):
        super().__init__()
        self.at, self.norm, self.up, self.down = at, nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8)

    def branch(self, x):
        return self.down(self.up(self.norm(x)).relu())

    def forward(self, x):
        return x + self.branch(x)


class Stack(nn.Module):
    def __init__(self, block=Block, depth=DEPTH):
        super().__init__()
        self.blocks = nn.ModuleList(block(at) for at in range(depth))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


@pytest.fixture
def traced_ops(monkeypatch):
    """The size of each graph that Dynamo hands over, probes included."""
    sizes, run_passes = [], _backend.run_passes

    def counting(graph, **options):
        sizes.append(sum(len(part.graph.nodes) for part in _backend.all_graphs(graph)))
        run_passes(graph, **options)

    monkeypatch.setattr(_backend, "run_passes", counting)
    return sizes


def planned(model, *args, **kwargs):
    plan = ampfx.explain(ampfx.transform(copy.deepcopy(model), dtype=BF16)[0], args, kwargs)
    return plan, [(row.module, row.op, row.dtype) for row in plan.rows]


@two_modes_unless_slow
def test_each_block_runs_on_its_own_weights(mode):
    model_matches(lambda: (Stack(), (torch.randn(16, 8),)), mode, tolerance=0.1)


def test_tracing_does_not_grow_with_depth(traced_ops):
    totals = []
    for depth in (8, 40):
        traced_ops.clear()
        plan, rows = planned(Stack(depth=depth), torch.randn(4, 8))
        totals.append(sum(traced_ops))
        assert not plan.outside
        assert [module for module, op, dtype in rows if (op, dtype) == ("linear", "bf16")] == [
            f"blocks.{at}.{name}" for at in range(depth) for name in ("up", "down")
        ]
    assert totals[0] == totals[1]


def test_a_block_that_differs_gets_its_own_graph():
    class Uneven(Block):
        def forward(self, x):
            return x - self.branch(x) if self.at == 7 else x + self.branch(x)

    model_matches(lambda: (Stack(Uneven), (torch.randn(16, 8),)), ("O1", BF16), tolerance=0.1)


def test_a_hook_on_one_block_runs_once_a_call():
    model, calls = ampfx.transform(Stack(), dtype=BF16)[0], []
    model.blocks[5].register_forward_hook(lambda *args: calls.append(5))
    model(torch.randn(4, 8))
    assert calls == [5]


class Branch(Block):
    def forward(self, x):
        return self.branch(x)


def _complement(net, x):
    for block in net.blocks:
        x = x * (1 - block(x).sigmoid()).log()
    return x


def _running_sum(net, x):
    total = net.first(x)
    for block in net.blocks:
        total = total + block(x)
    return total


def _own_matmul(net, x):
    for block in net.blocks:
        x = x + block(x) @ net.first.weight
    return x


@pytest.mark.parametrize("forward", [_complement, _running_sum, _own_matmul])
def test_no_op_changes_its_dtype_by_sharing(forward, monkeypatch):
    model, x = Net(forward, blocks=Stack(Branch).blocks, first=nn.Linear(8, 8)), torch.randn(4, 8)
    _, shared = planned(model, x)
    monkeypatch.setattr(_stacks, "FEWEST_BLOCKS", 1000)
    assert shared == planned(model, x)[1]


def test_blocks_whose_work_cannot_be_left_out_are_traced_whole():
    class Collecting(Block):
        def forward(self, x, found):
            found.append(self.branch(x))
            return x

    def forward(net, x):
        found = []
        for block in net.blocks:
            x = block(x, found)
        return x + found[DEPTH - 1]

    plan, _ = planned(Net(forward, blocks=Stack(Collecting).blocks), torch.randn(4, 8))
    assert (len(plan.graphs), plan.outside) == (1, [])


def llama():
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=DEPTH, **sizes))


def assert_trains_in_shared_graphs(plain):
    model, scaler = ampfx.transform(copy.deepcopy(plain), dtype=BF16)
    x = torch.randint(64, (2, 12))
    plain(x, labels=x).loss.backward()
    scaler.backward(model(x, labels=x).loss)
    assert error(grads(model), grads(plain)) < 0.03
    plan = ampfx.explain(model, x, {"labels": x})
    assert len(plan.graphs) < DEPTH
    assert not [row for row in plan.outside if row.op == "linear"]


def test_a_decoder_with_a_cache_shares_its_graphs():
    assert_trains_in_shared_graphs(llama().train())


@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_enable")
def test_a_checkpointed_decoder_under_lora_shares_its_graphs():
    plain = llama()
    plain.gradient_checkpointing_enable({"use_reentrant": False})
    config = peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False)
    assert_trains_in_shared_graphs(peft.get_peft_model(plain, config).train())


def test_a_method_that_hands_its_call_to_a_loop_is_not_unrolled(traced_ops):
    class Sampler(Block):
        def sample(self, x):
            for _ in range(20):
                x = self(x)
            return x

    class Adapter(Net):
        def sample(self, x):
            return self.inner.sample(x)

    ampfx.transform(Adapter(None, inner=Sampler()), dtype=BF16)[0].sample(torch.randn(4, 8))
    assert max(traced_ops) < 20


class Setting:
    value = None


def test_a_checkpoint_that_undoes_its_side_effect_is_captured():
    setting = Setting()

    def body(net, x):
        before, setting.value = setting.value, {"gain": 2}
        out = net.block(x) * setting.value["gain"]
        setting.value = before
        return out

    model = Net(lambda net, x: checkpoint(body, net, x, use_reentrant=False), block=Block())
    assert not planned(model, torch.randn(4, 8))[0].outside
    assert setting.value is None


@falls_back
@pytest.mark.parametrize("kind", ["attribute", "list"])
def test_a_checkpoint_repeats_a_lasting_side_effect_as_in_torch(kind):
    setting, calls = Setting(), []
    setting.value = 0

    def body(net, x):
        if kind == "list":
            calls.append(1)
        else:
            setting.value += 1
        return net.block(x)

    model = Net(lambda net, x: checkpoint(body, net, x, use_reentrant=False), block=Block())
    ampfx.transform(model, dtype=BF16)[0](torch.randn(4, 8)).sum().backward()
    assert setting.value + len(calls) == 2


@pytest.mark.parametrize("new", ["a layer", "a module", "a matmul"])
def test_an_owners_new_branch_is_protected_from_its_first_call(new):
    def forward(net, x, t):
        if net.has_time:
            angles = net.time(t) if new != "a matmul" else t @ net.time.weight.T
            x = x + angles.sin()
        for block in net.blocks:
            x = block(x)
        return x

    time = Net(lambda m, t: m.layer(t), layer=nn.Linear(1, 8)) if new == "a module" else nn.Linear(1, 8)
    plain = Net(forward, time=time, blocks=Stack().blocks)
    model, x, t = ampfx.transform(copy.deepcopy(plain), dtype=BF16)[0], torch.randn(32, 8), torch.rand(32, 1) * 1000
    for has_time in (False, True, True):
        plain.has_time = model.has_time = has_time
        assert error(model(x, t), plain(x, t)) < 0.03


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, x, mask):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        return x + self.out(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))


@pytest.mark.cuda
def test_an_owners_mask_of_constants_is_read_once_and_any_other_at_each_call():
    def forward(net, x, offset, hidden=None):
        mask = ~torch.ones(12, 12, dtype=torch.bool, device=x.device).triu_(offset)[None]
        if hidden is not None:
            mask.data[..., 1] &= hidden
        for block in net.blocks:
            x = block(x, mask)
        return x

    plain, x = Net(forward, blocks=nn.ModuleList(Attending() for _ in range(8))), 3 * torch.randn(2, 12, 16)
    model = ampfx.transform(copy.deepcopy(plain), dtype=BF16)[0]
    for args in ([1], [9], [1, torch.tensor(True)], [1, torch.tensor(False)]):
        assert error(model(x, *args), plain(x, *args)) < 0.01
    assert waits_in(lambda: model(x, 1)) == 0


@pytest.mark.cpu
def test_generate_casts_each_weight_once_and_its_later_steps_are_one_graph(monkeypatch):
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    monkeypatch.setattr(_stacks, "FEWEST_BLOCKS", 3)
    model = ampfx.transform(hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=3, **sizes)).eval(), dtype=BF16)[0]
    prompt, options = torch.randint(3, 32, (2, 5)), {"output_logits": True, "return_dict_in_generate": True}

    def generate(tokens=4):
        found = model.generate(prompt, min_new_tokens=tokens, max_new_tokens=tokens, **options)
        return torch.stack(found.logits[:2])

    first = generate()
    assert torch.equal(generate(), first)

    graphs, offered, offer = [], [], CatchErrorsWrapper.__call__
    monkeypatch.setattr(PlannedGraph, "_report_to", lambda graph, _: graphs.append(graph))
    monkeypatch.setattr(CatchErrorsWrapper, "__call__", lambda *args: offered.append(1) or offer(*args))
    counts = []
    for tokens in (4, 9):
        with torch.profiler.profile(record_shapes=True) as run:
            generate(tokens)
        copies = [each for each in run.events() if each.name == "aten::_to_copy" and each.input_shapes[0] == [16, 24]]
        counts.append((len(graphs), sum(each.input_dtypes[0] == "float" for each in copies)))
        graphs.clear()
    assert counts[1][0] - counts[0][0] == 5
    assert [casts for _, casts in counts] == [3, 3]
    assert not offered

    model.lm_head.weight.data.neg_()  # No copy has outlived its call.
    assert torch.equal(generate()[0], -first[0])
