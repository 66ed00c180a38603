"""The last linear layer is fused with its loss, and logits that are returned can be lazy."""

import copy
import io
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from kit import BF16, F16, F32, INDUCTOR, Net, error, every_mode, grads
from null_gpu.replay import captured
from torch import nn

import ampfx
from ampfx.kernels.layers import linear_cross_entropy
from ampfx.kernels.layers.cross_entropy import ROW_LOSSES
from ampfx.kernels.layers.linear_cross_entropy import _chunks, _lazy, _products
from ampfx.passes.lower import _fuse_linear_cross_entropy
from ampfx.tuning._measure import transient_bytes

pytestmark = pytest.mark.each_device
PASS, CLASSES = "fuse_linear_cross_entropy", 37


@pytest.fixture(autouse=True)
def _small_heads_are_fused_in_chunks(monkeypatch):
    monkeypatch.setattr(_fuse_linear_cross_entropy, "_FEWEST_LOGITS", 1)
    monkeypatch.setattr(_fuse_linear_cross_entropy, "_FEWEST_CLASSES", 1)
    monkeypatch.setattr(_chunks, "_SMALLEST_CHUNK", 300)


def language_model(forward, rows=(2, 11), bias=True):
    """`forward(m, h, labels)` after an embedding."""
    torch.manual_seed(0)
    parts = {"table": nn.Embedding(CLASSES, 4), "head": nn.Linear(4, CLASSES, bias)}
    model = Net(lambda m, x, y: forward(m, m.table(x), y), **parts)
    model.register_buffer("weights", torch.rand(CLASSES) + 0.1)
    x, y = torch.randint(CLASSES, (2, *rows))
    y[0, 3:6] = -100
    return model, x, y


def flat(logits, y, *args, **options):
    return F.cross_entropy(logits.float().view(-1, logits.size(-1)), y.reshape(-1), *args, **options)


def fuses_and_matches(plain, x, y, mode=("O1", BF16), **options):
    scaler = ampfx.Scaler(init_scale=1024) if mode[1] is F16 else None
    model, scaler = ampfx.transform(copy.deepcopy(plain), mode[0], dtype=mode[1], scaler=scaler, **options)
    found = []
    for net, backward in ((model, scaler.backward), (plain, torch.Tensor.backward)):
        loss = net(x, y)
        backward((loss * torch.linspace(0.3, 2, loss.numel()).view(loss.shape)).sum() / 7)
        found.append(loss.detach())
    assert error(*found) < 0.005
    assert error(grads(model), grads(plain)) < 0.01
    return PASS in ampfx.explain(model, (x, y)).rewrites


FUSED = {
    "shifted": lambda m, h, y: flat(m.head(h)[..., :-1, :].contiguous(), y[..., 1:]),
    "counted items": lambda m, h, y: flat(m.head(h), y, reduction="sum") / (y != -100).sum(),
    "each row": lambda m, h, y: F.cross_entropy(m.head(h).transpose(1, 2), y, reduction="none"),
    "class weights": lambda m, h, y: flat(m.head(h), y, m.weights),
    "smoothing": lambda m, h, y: flat(m.head(h), y.relu(), label_smoothing=0.2, ignore_index=0),
    "weights and smoothing": lambda m, h, y: flat(m.head(h), y, m.weights, label_smoothing=0.2),
    "softcap": lambda m, h, y: flat(torch.tanh(m.head(h) / 1.5) * 3.0, y),
    "temperature": lambda m, h, y: flat(0.5 * m.head(h), y, m.weights, reduction="none"),
    "tied": lambda m, h, y: flat(F.linear(h, m.table.weight), y),
    "matmul": lambda m, h, y: flat(h @ m.table.weight.T + m.head.bias, y),
    "a row of biases": lambda m, h, y: flat(F.linear(h, m.head.weight) + m.head.bias[None] * 3, y),
    "log_softmax": lambda m, h, y: F.nll_loss(m.head(h).flatten(0, 1).log_softmax(-1), y.flatten()),
    "last token": lambda m, h, y: F.cross_entropy(m.head(h)[:, -1], y[:, -1]),
}


def _written_logits(m, h, y):
    logits = m.head(h)
    logits[..., 0] = 3
    return flat(logits, y)


def _second_reader(m, h, y):
    logits = m.head(h)
    return flat(logits, y) + logits.logsumexp(-1).square().mean()


NOT_FUSED = {
    "fewer classes": lambda m, h, y: flat(m.head(h)[..., :20].contiguous(), y.clamp(max=19)),
    "classes along the rows": lambda m, h, y: F.cross_entropy(m.head(h), y[:, :1].expand(-1, CLASSES) % 11),
    "a bias for each row": lambda m, h, y: flat(F.linear(h, m.head.weight) + h[..., :1], y),
    "a bias for each position": lambda m, h, y: flat(F.linear(h, m.head.weight) + m.head(h[0]), y),
    "a learnt temperature": lambda m, h, y: flat(m.head(h) * m.head.bias[0].exp(), y),
    "soft labels": lambda m, h, y: F.cross_entropy(m.head(h).flatten(0, 1), F.one_hot(y.flatten().relu(), 37).float()),
    "written": _written_logits,
    "read again": _second_reader,
}


@pytest.mark.parametrize("mode", [("O1", BF16), ("O2", F16)], ids=str)
@pytest.mark.parametrize("forward", FUSED.values(), ids=FUSED)
def test_each_form_is_fused_and_matches_fp32(forward, mode):
    assert fuses_and_matches(*language_model(forward), mode)


def _prior_in_a_region(m, h, y):
    logits = m.head(h)
    with ampfx.fp32():
        logits = logits + m.prior
    return flat(logits, y)


@pytest.mark.parametrize("mode", [("O1", BF16), ("O2", F16)], ids=str)
@pytest.mark.parametrize(
    ("forward", "prior"),
    [
        (lambda m, h, y: flat((m.head(h) + m.prior) / 2, y), lambda: 3 * torch.randn(CLASSES) - 20_000),
        (_prior_in_a_region, lambda: 3 * torch.randn(CLASSES) + 20_000),
        (lambda m, h, y: flat(m.head(h) + m.prior, y), lambda: (torch.arange(CLASSES) >= 20) * -1e9),
    ],
    ids=["a prior", "in an fp32 region", "a mask"],
)
def test_what_the_model_adds_in_fp32_is_not_rounded(forward, prior, mode):
    plain, x, y = language_model(forward, bias=False)
    plain.register_buffer("prior", prior())
    assert fuses_and_matches(plain, x, y, mode)


@pytest.mark.cpu
@pytest.mark.parametrize("forward", NOT_FUSED.values(), ids=NOT_FUSED)
def test_a_near_miss_is_left_alone(forward):
    assert not fuses_and_matches(*language_model(forward))


@pytest.mark.cpu
@pytest.mark.parametrize("name", ["shifted", "softcap", "temperature"])
def test_it_needs_no_kernel(name, monkeypatch):
    monkeypatch.setattr(ROW_LOSSES, "devices", ())
    assert fuses_and_matches(*language_model(FUSED[name]), disable_passes=["emulate_bf16"])


@pytest.mark.parametrize("mode", [("O1", BF16), ("O2", BF16)], ids=str)
@pytest.mark.parametrize("chunks", [1, 3])
@pytest.mark.parametrize("is_emulated", [False, pytest.param(True, marks=pytest.mark.cpu)])
def test_any_number_of_chunks_and_of_blocks_of_classes(mode, chunks, is_emulated, monkeypatch):
    monkeypatch.setattr(_chunks, "_MOST_CHUNKS", chunks)
    monkeypatch.setattr(_products, "_WIDENED_AT_ONCE", 1)
    monkeypatch.setattr("ampfx.rules._substitutes.is_emulated", lambda *args: is_emulated)
    plain, x, y = language_model(lambda m, h, y: flat(m.head(h), y))
    plain.head = nn.Linear(4, 600)
    assert fuses_and_matches(plain, x, y + 500 * (y > 20), mode)


@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
@pytest.mark.parametrize("mode", [("O2", BF16), ("O1", F16)], ids=str)
def test_it_is_fused_under_a_compiler(backend, mode):
    assert fuses_and_matches(*language_model(FUSED["counted items"]), mode, backend=backend)


def test_a_frozen_head_gets_no_gradient_and_evaluation_makes_none(monkeypatch):
    plain, x, y = language_model(FUSED["shifted"])
    plain.head.requires_grad_(False)
    assert fuses_and_matches(plain, x, y)
    model = ampfx.transform(plain, dtype=BF16)[0]
    asked, run = [], linear_cross_entropy.losses_and_gradients
    monkeypatch.setattr(linear_cross_entropy, "losses_and_gradients", lambda *args: asked.append(args[6]) or run(*args))
    model(x, y).backward()
    with torch.no_grad():
        model(x, y)
    assert asked == [[True, False, False], [False] * 3]
    with torch.inference_mode():
        found = model(x, y)
    assert torch.equal(found, model(x, y))


def test_sizes_may_vary():
    def forward(m, h, y):
        logits = m.head(h)
        return F.cross_entropy(logits.view(logits.size(0) * logits.shape[1], -1), y.flatten())

    model = ampfx.transform(language_model(forward)[0], dtype=BF16)[0]
    for rows in ((2, 11), (3, 7), (4, 9)):
        plain, x, y = language_model(forward, rows)
        assert error(model(x, y), plain(x, y)) < 0.005
    assert PASS in ampfx.explain(model, (x, y)).rewrites


def test_a_second_backward_and_a_second_derivative_are_right():
    plain, x, y = language_model(FUSED["shifted"])
    model = ampfx.transform(copy.deepcopy(plain), dtype=BF16)[0]
    for net in (model, plain):
        loss = net(x, y)
        (3 * loss).backward(retain_graph=True)
        loss.backward(retain_graph=True)
        (10 * torch.autograd.grad(loss, net.head.weight, create_graph=True)[0]).square().sum().backward()
    assert error(grads(model), grads(plain)) < 0.02


@pytest.mark.cpu
def test_labels_are_treated_as_torch_treats_them():
    plain, x, y = language_model(FUSED["shifted"])
    model = ampfx.transform(plain, dtype=BF16)[0]
    (loss := model(x, y * 0 - 100)).backward()
    assert loss.isnan()
    assert not grads(model).any()
    with pytest.raises(IndexError, match="out of bounds"):
        model(x, y + 200)


def with_logits(m, h, y):
    logits = torch.tanh(m.head(h) / 2) * 2
    return {"loss": flat(logits, y), "logits": logits}


def lazy(mode=("O2", BF16), **options):
    plain, x, y = language_model(with_logits)
    scaler = ampfx.Scaler(init_scale=1024) if mode[1] is F16 else None
    model, scaler = ampfx.transform(
        copy.deepcopy(plain), mode[0], dtype=mode[1], scaler=scaler, lazy_logits=True, **options
    )
    return model, scaler, plain, (x, y)


def is_unread(logits):
    return logits._numbers.compute is not None


@every_mode
def test_lazy_logits_give_the_forwards_values_after_a_step(mode):
    model, scaler, plain, inputs = lazy(mode)
    out, want = model(*inputs), plain(*inputs)["logits"]
    scaler.backward(out["loss"])
    assert not scaler.step(torch.optim.SGD(model.parameters(), 100.0)).skipped
    logits = out["logits"].detach().clone().float()
    assert (logits.shape, logits.dtype, logits.device) == (want.shape, F32, want.device)
    assert is_unread(logits)
    assert is_unread(out["logits"])
    assert error(logits, want) < 0.01


def test_lazy_logits_keep_a_row_of_biases_that_is_added_apart():
    def forward(m, h, y):
        logits = m.head(h) + m.row
        return flat(logits, y), logits

    plain, x, y = language_model(forward, bias=False)
    plain.register_buffer("row", torch.randn(1, CLASSES) + 300)
    logits = ampfx.transform(copy.deepcopy(plain), dtype=BF16, lazy_logits=True)[0](x, y)[1]
    assert is_unread(logits)
    assert error(logits - 300, plain(x, y)[1] - 300) < 0.01


@pytest.mark.parametrize("backend", ["eager", "aot_eager", INDUCTOR])
def test_lazy_logits_can_be_differentiated(backend):
    model, _, plain, inputs = lazy(backend=backend)
    for net in (model, plain):
        out = net(*inputs)
        (out["loss"] + out["logits"][:, 1:].square().mean()).backward()
    assert error(grads(model), grads(plain)) < 0.015


def test_a_gradient_penalty_through_lazy_logits_trains():
    model, _, plain, inputs = lazy()
    for net in (model, plain):
        (slope,) = torch.autograd.grad(net(*inputs)["logits"][..., 0].sum(), net.table.weight, create_graph=True)
        slope.square().sum().backward()
    assert error(grads(model), grads(plain)) < 0.03


@pytest.mark.parametrize(
    "watch", [lambda t: t.register_hook(torch.neg), lambda t: t.retain_grad()], ids=["hook", "grad"]
)
def test_what_would_miss_the_gradient_of_the_loss_is_refused(watch):
    model, _, _, inputs = lazy()
    logits = model(*inputs)["logits"]
    with pytest.raises(ampfx.AmpfxError, match="Transform without lazy_logits"):
        watch(logits)
    watch(logits.clone())


@pytest.mark.cpu
def test_threads_that_read_lazy_logits_compute_them_once(monkeypatch):
    model, _, _, inputs = lazy()
    logits, calls = model(*inputs)["logits"].detach(), []

    def slowly(*args):
        calls.append(time.sleep(0.05))
        return linear_cross_entropy.logits_of(*args)

    monkeypatch.setattr(_lazy, "logits_of", slowly)
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: logits.sum().item(), range(4)))) == len(calls) == 1


@pytest.mark.cuda
def test_lazy_logits_and_their_views_follow_a_cuda_graphs_replays():
    model, _, plain, (x, y) = lazy()
    model, plain, x, y = (each.cuda() for each in (model, plain, x, y))
    with torch.no_grad():
        model(x, y)
        graph, logits = captured(lambda: model(x, y)["logits"])
        last, first, snapshot, before = logits[:, -1], logits.unbind()[0], logits.clone(), plain(x, y)["logits"]
        for _ in range(2):
            assert error(logits, want := plain(x, y)["logits"]) < 0.01
            assert max(error(last, want[:, -1]), error(first, want[0]), error(snapshot, before)) < 0.01
            x.copy_(x.roll(1))
            graph.replay()
        with pytest.raises(ampfx.AmpfxError, match="would be lost"):
            logits[0] = 0


def _saved(logits):
    torch.save(logits, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def _written(logits):
    alias = logits.detach()
    logits[0] += 1
    logits /= 2
    return alias


READERS = {
    "numpy": lambda logits: torch.from_numpy(logits.cpu().numpy()),
    "tolist": lambda logits: torch.tensor(logits.tolist()),
    "save": _saved,
    "pickle": lambda logits: pickle.loads(pickle.dumps(logits)),
    "deepcopy": copy.deepcopy,
    "cat": lambda logits: torch.cat([logits, logits]),
    "dlpack": torch.from_dlpack,
    "written": _written,
    "compiled": torch.compile(lambda logits: logits.softmax(-1), backend="aot_eager"),
}


@pytest.mark.cpu
@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_lazy_logits_are_read_like_any_tensor(read):
    model, _, plain, inputs = lazy()
    with torch.no_grad():
        assert error(read(model(*inputs)["logits"]), read(plain(*inputs)["logits"])) < 0.01
        assert repr(model(*inputs)["logits"]).startswith("tensor([[[")


def test_returned_logits_are_ordinary_without_the_option():
    plain, *inputs = language_model(with_logits)
    assert type(ampfx.transform(plain, dtype=BF16)[0](*inputs)["logits"]) is torch.Tensor


@pytest.mark.cpu
@pytest.mark.parametrize("kind", ["gpt2", "gemma2"])
def test_a_transformers_model_trains_in_a_fraction_of_its_logits(kind, monkeypatch):
    monkeypatch.undo()
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "vocab_size": 16384,
        "use_cache": False,
    }
    more = {"intermediate_size": 16, "num_key_value_heads": 1, "head_dim": 8} if kind == "gemma2" else {}
    plain = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(kind, **sizes, **more)).eval()
    model, scaler = ampfx.transform(copy.deepcopy(plain), "O2", dtype=BF16, lazy_logits=True)
    x = torch.randint(16384, (8, 64))
    call = {"input_ids": x, "labels": x, "num_items_in_batch": torch.tensor(300)}
    (want := plain(**call)).loss.backward()
    scaler.backward((got := model(**call)).loss)
    assert error(grads(model), grads(plain)) < 0.02
    assert error(got.logits, want.logits) < 0.02
    assert transient_bytes(lambda: scaler.backward(model(**call).loss), "cpu") < 0.6 * want.logits.nbytes


@pytest.mark.cpu
@pytest.mark.parametrize(
    "options", [{"capture": False}, {"level": "O0"}, {"disable_passes": [PASS]}, {"lazy_logits": "yes"}], ids=str
)
def test_lazy_logits_are_refused_where_they_cannot_be_had(options):
    model = language_model(with_logits)[0]
    with pytest.raises(ampfx.AmpfxError, match="lazy_logits"):
        ampfx.transform(model, **{"level": "O2", "lazy_logits": True, **options})
    assert model.head.weight.dtype is F32


@pytest.mark.cpu
def test_large_logits_that_could_not_be_lazy_are_warned_of():
    model = ampfx.transform(nn.Sequential(nn.Linear(4, 2048)), dtype=BF16, lazy_logits=True)[0]
    model(torch.randn(2, 4))
    with pytest.warns(UserWarning, match="lazy_logits has had no effect"):
        model(torch.randn(1024, 4))


@pytest.mark.cpu
def test_the_op_passes_opcheck():
    tensors = torch.randn(9, 4).bfloat16(), torch.randn(CLASSES, 4), torch.randn(CLASSES), torch.arange(9), None, None
    options = [True, True, False], -100, True, 0.1, 0.5, 2.0, False, True, 8
    assert set(torch.library.opcheck(_chunks.losses_and_gradients, (*tensors, *options)).values()) == {"SUCCESS"}


@pytest.mark.cuda
def test_fp16_accumulation_is_allowed(request):
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False))
    assert fuses_and_matches(*(each.cuda() for each in language_model(FUSED["shifted"])), ("O2", F16))
