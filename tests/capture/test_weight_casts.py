"""At O1, a weight that one call uses many times is cast once for all later uses, and the cast never goes stale."""

import pytest
import torch
import transformers as hf
from kit import BF16, Net, both_ways, error, falls_back, linear, mixed, model_matches, same_as_fp32, weights
from torch import nn
from torch._dynamo.convert_frame import CatchErrorsWrapper

import ampfx
from ampfx.capture._planned_graph import PlannedGraph

pytestmark = [pytest.mark.each_device, falls_back]
O1 = ("O1", BF16)


def decoder(between=lambda m: None, cell=lambda: nn.Linear(24, 24)):
    def forward(m, x, steps):
        outputs = []
        while steps.item() > 0:  # As with an end token, a tensor says when to stop.
            outputs.append(m.cell(x))
            between(m)
            steps = steps - 1
        return torch.stack(outputs)

    return Net(forward, cell=cell())


def captured_cell():
    return nn.Sequential(nn.Linear(24, 24), nn.Tanh())


each_cell = pytest.mark.parametrize("cell", [lambda: nn.Linear(24, 24), captured_cell], ids=["single op", "graph"])


@each_cell
def test_backward_keeps_a_few_copies_however_many_uses_there_are(cell):
    model, kept = mixed(decoder(cell=cell), O1)[0], {}

    def pack(tensor):
        if tensor.numel() == 24 * 24 and tensor.dtype is BF16:
            kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    x = torch.randn(2, 24, requires_grad=True)
    model(x, torch.tensor(2))
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model(x, torch.tensor(20))
    assert 1 <= len(kept) <= 3


@each_cell
def test_the_gradient_is_still_summed_in_fp32(cell):
    model_matches(lambda: (decoder(cell=cell), (torch.rand(2, 24), torch.tensor(300))), O1, tolerance=0.01)


def through_data(m):
    next(m.parameters()).data.mul_(1.5)


def by_assignment(m):
    param = next(m.parameters())
    param.data = param.data * 1.5


def without_a_graph(m):
    torch.compiler.disable(through_data)(m)


@each_cell
@pytest.mark.parametrize("write", [through_data, by_assignment, without_a_graph])
def test_a_write_between_uses_is_seen(write, cell):
    def run(prepare):
        with torch.no_grad():
            return [prepare(decoder(write, cell))[0](torch.randn(2, 24) / 8, torch.tensor(6))]

    same_as_fp32(run, O1, tolerance=0.01)


class Fitting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = linear(8, 8)

    def forward(self, x):
        return self.layer(self.layer(self.layer(x)))

    def fit(self, scaler, x):
        optimizer = torch.optim.Adagrad(self.parameters(), 0.05, fused=x.is_cpu)
        for _ in range(5):
            optimizer.zero_grad()
            scaler.backward((self(x) - 1).square().mean())
            scaler.step(optimizer)


@both_ways
def test_steps_inside_the_models_own_method_are_seen(capture):
    def run(prepare):
        model, scaler = prepare(Fitting())
        model.fit(scaler, x := torch.randn(16, 8))
        return weights(model), model(x).detach()

    same_as_fp32(run, O1, tolerance=0.02, capture=capture)


@pytest.mark.cpu
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_generate_casts_each_weight_once_and_each_step_is_one_graph(backend, monkeypatch):
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    plain = hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=3, **sizes)).eval()
    prompt, options = torch.randint(3, 32, (2, 5)), {"output_logits": True, "return_dict_in_generate": True}

    def generate(model, tokens=4):
        return torch.stack(model.generate(prompt, min_new_tokens=tokens, max_new_tokens=tokens, **options).logits)

    want, model = generate(plain), ampfx.transform(plain, dtype=BF16, backend=backend)[0]
    first = generate(model)
    assert error(first[0, :, 3:], want[0, :, 3:]) < 0.02

    graphs, offered, offer = [], [], CatchErrorsWrapper.__call__
    monkeypatch.setattr(PlannedGraph, "_report_to", lambda graph, _: graphs.append(graph))
    monkeypatch.setattr(CatchErrorsWrapper, "__call__", lambda *args: offered.append(1) or offer(*args))
    with torch.profiler.profile(record_shapes=True) as run:
        generate(model, 9)
    copies = [each for each in run.events() if each.name == "aten::_to_copy" and each.input_shapes[0] == [16, 24]]
    assert sum(each.input_dtypes[0] == "float" for each in copies) == 3
    assert (len(graphs), offered) == (9, [])

    model.lm_head.weight.data.neg_()  # No copy has outlived its call.
    assert torch.equal(generate(model)[0], -first[0])
