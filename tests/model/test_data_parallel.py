"""`nn.DataParallel`, which copies the model to each GPU at every call."""

import copy
import gc
import logging

import pytest
import torch
from kit import BF16, F32, Net, error, every_mode, falls_back, mixed, mlp, step, weights
from torch import nn
from torch.utils.checkpoint import checkpoint
from watching import assert_matches, levels, on_gpu, two_gpus

import ampfx
from ampfx._torch.dynamo import dynamo_is_watching

pytestmark = [pytest.mark.cuda, two_gpus]


def parallel(model):
    return nn.DataParallel(model, [0, 1])


@every_mode
def test_it_trains_as_one_device_does(mode):
    plain, x = mlp(), torch.randn(8, 8)
    before, (model, scaler) = weights(plain), mixed(parallel(copy.deepcopy(plain).cuda()), mode)
    optimizers = [torch.optim.SGD(each.parameters(), 0.01) for each in (plain, model)]
    for _ in range(3):
        step(plain, ampfx.Scaler(enabled=False), optimizers[0], x)
        step(model, scaler, optimizers[1], x.cuda())
    assert error(weights(model).cpu() - before, weights(plain) - before) < 0.03


@levels
def test_replicas_are_freed_at_once_and_share_one_graph_for_each_device(level):
    graphs = []
    plain = nn.Sequential(mlp(), nn.BatchNorm1d(4))
    model = parallel(on_gpu(plain, level, backend=lambda graph, inputs: (graphs.append(graph), graph.forward)[1]))
    x, held = torch.randn(8, 8).cuda(), []
    model(x).sum().backward()
    gc.collect()
    gc.disable()
    try:
        for _ in range(4):
            model(x).sum().backward()
            held.append(torch.cuda.memory_allocated(1))
    finally:
        gc.enable()
    assert len(set(held)) == 1
    assert len(graphs) == 2


@pytest.mark.parametrize("capture", [True, False], ids=["graph", "scope"])
@pytest.mark.parametrize("how", ["no_grad", "inference_mode", "frozen"])
def test_weights_without_a_gradient_still_run_in_half(how, capture):
    plain = Net(lambda m, x: x @ m.a.weight.t(), a=nn.Linear(8, 8)).requires_grad_(how != "frozen")
    model = parallel(on_gpu(plain, capture=capture, output_dtype=None))
    with torch.inference_mode(how == "inference_mode"), torch.set_grad_enabled(how == "frozen"):
        assert model(torch.randn(4, 8).cuda()).dtype is BF16


def test_kept_modules_stay_fp32():
    model = parallel(on_gpu(mlp(), "O2", keep_fp32=["2"], output_dtype=None))
    assert model(torch.randn(4, 8).cuda()).dtype is F32


@levels
@falls_back
@pytest.mark.parametrize("kind", [nn.RNN, nn.LSTM])
def test_an_rnn(kind, level):
    plain = Net(lambda m, x: m.rnn(m.a(x))[0], a=nn.Linear(8, 8), rnn=kind(8, 8, batch_first=True))
    assert_matches(parallel(on_gpu(plain, level)), plain, torch.randn(4, 5, 8))


class Recomputed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), mlp()

    def rest(self, h):
        return self.second(h)

    def forward(self, x):
        return checkpoint(self.rest, self.first(x), use_reentrant=True)


@falls_back
def test_a_method_outlives_its_replicas_call():
    plain = Recomputed()
    assert_matches(parallel(on_gpu(plain, "O2")), plain, torch.randn(4, 8))


@falls_back
def test_it_may_be_part_of_the_model_or_hold_a_transformed_part():
    plain, x = nn.Sequential(mlp(), nn.Linear(4, 4)), torch.randn(4, 8)
    inside = copy.deepcopy(plain).cuda()
    inside[0] = parallel(inside[0])
    assert_matches(ampfx.transform(inside, "O2")[0], plain, x)
    around = copy.deepcopy(plain).cuda()
    ampfx.transform(around[0], "O2")
    assert_matches(parallel(around), plain, x)


def test_frequencies_keep_their_bits():
    plain = Net(lambda m, t: m.a((t @ m.basis).sin()), a=nn.Linear(4, 4), basis=nn.Parameter(torch.randn(1, 4)))
    assert_matches(parallel(on_gpu(plain, "O2")), plain, torch.tensor([[999.3], [417.7], [733.1], [861.9]]))


def test_batchnorm_statistics_move_and_stay_finite():
    model = parallel(on_gpu(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)), "O2"))
    model(torch.randn(8, 8).cuda())
    before = model.module[1].running_mean.clone()
    model(torch.full((8, 8), torch.inf).cuda())
    assert before.any()
    assert torch.equal(model.module[1].running_mean, before)


def test_nothing_is_captured_while_logging_holds_its_lock():
    """One thread would wait for Dynamo's lock there, while another that holds that one waits for logging's."""

    class Handler(logging.Handler):
        def emit(self, record):
            is_watched.append(dynamo_is_watching())

    logger, is_watched = logging.Logger("model"), []
    logger.addHandler(Handler())
    plain = Net(lambda m, x: (logger.critical("called"), m.block(x))[1], block=Net(lambda m, x: m.a(x), a=mlp()))
    parallel(on_gpu(plain))(torch.randn(4, 8).cuda())
    assert is_watched == [False, False]


def test_a_transformers_model():
    hf = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    plain = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, vocab_size=50, use_cache=False, tie_word_embeddings=True))
    assert_matches(parallel(on_gpu(plain, "O2")), plain, torch.randint(50, (4, 8)), of=lambda out: out.logits)
