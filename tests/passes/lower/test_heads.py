"""A head leaves out the rows without a label, and returned logits are copied only if they are read."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from kit import BF16, F16, F32, INDUCTOR, Net, error, grads
from null_gpu.replay import captured
from torch import nn
from torch.utils.checkpoint import checkpoint
from watching import ops_in, waits_in

import ampfx
from ampfx.kernels.layers.linear_cross_entropy import _rows
from ampfx.passes.lower import _defer_logits, _fuse_linear_cross_entropy, _skip_rows

pytestmark = pytest.mark.each_device
CLASSES, ROWS = 40, 48


@pytest.fixture(autouse=True)
def _small_heads_count(monkeypatch):
    monkeypatch.setattr(_fuse_linear_cross_entropy, "_FEWEST_LOGITS", 1)
    monkeypatch.setattr(_skip_rows, "_LEAST_WORK", {"cpu": 1, "cuda": 1})
    monkeypatch.setattr(_rows, "_MULTIPLE", {"cpu": 4, "cuda": 4})
    monkeypatch.setattr(_defer_logits, "_FEWEST_LOGITS", 1)


def labels(count):
    chosen = torch.randperm(ROWS) < count
    return torch.randint(CLASSES, (ROWS,)).masked_fill(~chosen, -100).view(3, -1)


def masked_model(forward):
    """`forward(m, h, y)` gives the loss from the hidden states."""
    torch.manual_seed(0)
    parts = {
        "first": nn.Linear(4, 8),
        "dense": nn.Linear(8, 24),
        "norm": nn.LayerNorm(24),
        "head": nn.Linear(24, CLASSES),
    }
    model = Net(lambda m, x, y: forward(m, m.first(x).cumsum(1), y), **parts)
    model.register_buffer("seen", torch.zeros(()))
    return model, torch.randn(3, ROWS // 3, 4)


def logits_of(m, h):
    return m.head(m.norm(F.gelu(m.dense(h))))


def flat(logits, y, **options):
    return F.cross_entropy(logits.float().reshape(-1, CLASSES), y.reshape(-1), **options)


def rows_by_width(model, *args):
    """The rows that the transform's matmul and the head's get in a forward."""
    with torch.no_grad():
        products = [shapes[1:3] for name, shapes in ops_in(lambda: model(*args)) if name == "addmm"]
    return [sum(x[0] for x, weight in products if weight[1] == width) for width in (24, CLASSES)]


def matches(model, plain, *args):
    found = []
    for net in (model, plain):
        net.zero_grad()
        loss = net(*args)
        (loss * torch.linspace(1, 2, loss.numel()).view(loss.shape)).sum().backward()
        found.append(loss.detach())
    assert error(*found) < 0.01
    assert error(grads(model), grads(plain)) < 0.025
    torch.testing.assert_close(model.seen, plain.seen, rtol=0.01, atol=0)


def transformed(plain, **options):
    return ampfx.transform(
        copy.deepcopy(plain), "O2", **{"dtype": BF16, "scaler": ampfx.Scaler(enabled=False)} | options
    )[0]


def _writes_after(m, h, y):
    loss = flat(logits_of(m, h), y)
    m.seen += loss.detach()
    return loss + m.seen / 2


def _reads_hidden_too(m, h, y):
    h = m.norm(m.dense(h))
    return flat(m.head(h), y) + h.mean()


FORMS = {
    "mean": (lambda m, h, y: flat(logits_of(m, h), y), [12, 12]),
    "each row": (lambda m, h, y: F.cross_entropy(logits_of(m, h).transpose(1, 2), y, reduction="none"), [12, 12]),
    "shifted labels": (lambda m, h, y: flat(logits_of(m, h), F.pad(y, (0, 1), value=-100)[:, 1:]), [12, 12]),
    "shifted logits": (lambda m, h, y: flat(logits_of(m, h)[:, :-1], y[:, 1:], label_smoothing=0.1), [12, 12]),
    "a write after it": (_writes_after, [12, 12]),
    "another reader": (_reads_hidden_too, [ROWS, 12]),
    "rows that mix": (lambda m, h, y: flat(m.head(F.layer_norm(m.dense(h), (16, 24))), y), [ROWS, 12]),
    "a bias for each place": (lambda m, h, y: flat(m.head(m.dense(h) + m.head.weight[:16]), y), [ROWS, 12]),
}


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("name", FORMS)
def test_only_labelled_rows_are_multiplied(name, backend):
    plain, x = masked_model(FORMS[name][0])
    model, y = transformed(plain, backend=backend), labels(12)
    matches(model, plain, x, y)
    assert rows_by_width(model, x, y) == FORMS[name][1]


@pytest.mark.parametrize("options", [{"dtype": F16}, {"activation_memory": 0.5}], ids=str)
@pytest.mark.filterwarnings("ignore:ampfx. activation_memory")
def test_any_number_of_labels_needs_one_capture(options):
    plain, x = masked_model(FORMS["mean"][0])
    model = transformed(plain, **options)
    matches(model, plain, x, labels(5))
    with torch.compiler.set_stance("fail_on_recompile"):
        for count in (1, 30, ROWS):
            matches(model, plain, x, labels(count))
        model.zero_grad()
        (loss := model(x, labels(0))).backward()
    assert loss.isnan()
    assert not grads(model).any()


@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
def test_sizes_may_vary_under_a_compiler(backend):
    plain, x = masked_model(FORMS["shifted labels"][0])
    model, y = transformed(plain, backend=backend), labels(20)
    for length in (16, 9, 12):
        matches(model, plain, x[:, :length].clone(), y[:, :length].clone())


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_inside_a_checkpoint(backend):
    plain, x = masked_model(lambda m, h, y: checkpoint(FORMS["mean"][0], m, h, y, use_reentrant=False))
    matches(transformed(plain, backend=backend), plain, x, labels(9))


def test_labels_that_the_model_writes_to_are_read_as_written():
    def forward(m, h, y):
        y = y.clone()
        y[:, :8] = -100
        return flat(logits_of(m, h), y)

    plain, x = masked_model(forward)
    matches(transformed(plain), plain, x, labels(40))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_berts_lazy_logits_are_right_in_every_row_after_a_step_and_can_be_trained_on(backend):
    sizes = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 3, "intermediate_size": 32}
    plain = hf.BertForMaskedLM(hf.BertConfig(vocab_size=CLASSES, **sizes)).eval()
    model, x, y = transformed(plain, lazy_logits=True, backend=backend), labels(ROWS), labels(7)
    assert any("leaves out the rows" in row.reason for row in ampfx.explain(model, x, {"labels": y}).rows)
    for net in (model, plain):
        out = net(x, labels=y)
        (out.loss + out.logits.square().mean()).backward()
    assert error(grads(model), grads(plain)) < 0.03
    out = model(x, labels=y)
    torch.optim.SGD(model.parameters(), 100.0).step()
    assert error(out.logits, plain(x).logits) < 0.02


@pytest.mark.skipif(not torch.empty(0).is_cuda, reason="it is about a GPU's queue")
def test_the_count_is_asked_for_first_and_awaited_once_and_a_cuda_graph_takes_all_rows():
    plain, x = masked_model(FORMS["shifted labels"][0])
    model, y = transformed(plain), labels(4)
    names = [name for name, _ in ops_in(lambda: model(x, y))]
    assert names.index("eq") < names.index("addmm")
    assert waits_in(lambda: model(x, y).backward()) <= 1
    with torch.no_grad():
        model(x, y)
        graph, loss = captured(lambda: model(x, y))
        y.copy_(labels(40))
        graph.replay()
    assert error(loss, plain(x, y)) < 0.01


def with_logits(m, h, y):
    logits = logits_of(m, h)
    return flat(logits, y), logits


def test_returned_logits_are_widened_only_when_they_are_read():
    plain, x = masked_model(with_logits)
    model, y = transformed(plain), labels(12)
    (loss, logits), want = model(x, y), plain(x, y)[1]
    loss.backward()
    assert (logits.dtype, logits.shape, logits._numbers.compute is not None) == (F32, want.shape, True)
    assert error(logits, want) < 0.02
    with torch.no_grad():
        assert type(model(x, y)[1]) is torch.Tensor
    assert type(transformed(plain, disable_passes=["defer_logits"])(x, y)[1]) is torch.Tensor


@pytest.mark.parametrize("output_dtype", [F32, None])
def test_they_see_the_gradient_of_the_loss_and_a_write_does_not_reach_it(output_dtype):
    plain, x = masked_model(with_logits)
    model, y, seen = transformed(plain, output_dtype=output_dtype), labels(12), []
    for net in (model, plain):
        loss, logits = net(x, y)
        logits.retain_grad()
        logits.register_hook(lambda grad: 2 * grad)
        (loss + logits.square().mean()).backward()
        seen.append(logits.grad)
    assert max(error(*seen), error(grads(model), grads(plain))) < 0.03
    for net in (model, plain):
        net.zero_grad()
        loss, logits = net(x, y)
        logits.detach().zero_() if net is model else None
        loss.backward()
    assert error(grads(model), grads(plain)) < 0.03


def test_a_compiled_model_that_is_only_a_head():
    plain = Net(lambda m, x, y: (F.cross_entropy((logits := m.head(x)).float(), y), logits), head=nn.Linear(24, 1024))
    model, x, y = transformed(plain, backend="aot_eager"), torch.randn(ROWS, 24).to(BF16), labels(30).flatten()
    for net, inputs in ((model, x), (plain, x.float())):
        net(inputs, y)[0].backward()
    assert error(grads(model), grads(plain)) < 0.02


def test_a_compiled_head_beside_another_layer_on_its_input():
    def forward(m, h, y):
        value, logits = m.dense(h).square().mean(), m.head(h)
        return F.cross_entropy(logits.float().view(-1, 1024), y.view(-1)) + value, logits

    plain, x = masked_model(forward)
    plain.head = nn.Linear(8, 1024)
    model, y = transformed(plain, backend="aot_eager"), labels(30)
    for net in (model, plain):
        net(x, y)[0].backward()
    assert error(grads(model), grads(plain)) < 0.02
