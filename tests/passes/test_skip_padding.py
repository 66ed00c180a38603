"""`skip_padding` gives fp32's loss and gradients from fewer rows, or declines and says why."""

import contextlib
import copy
import io
import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from kit import BF16, INDUCTOR, error, grads
from torch import nn
from torch.utils.checkpoint import checkpoint
from watching import events_of, ops_in, waits_in

import ampfx
from ampfx.capture._skipping import Skipping

pytestmark = pytest.mark.each_device
WIDTH, INNER, CLASSES, LENGTH = 32, 56, 40, 12
EXACT = 1e-5


@pytest.fixture(autouse=True)
def _small_sequences_pay(monkeypatch):
    monkeypatch.setattr("ampfx.kernels.layers.packing._attention._LEAST_WORK", 0)


class Attention(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.q, self.kv = kind, nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, source, mask):
        q, k, v = (each.unflatten(2, (4, -1)).transpose(1, 2) for each in (self.q(x), *self.kv(source).chunk(2, 2)))
        sees = mask[:, None, None].bool()
        if self.kind in ("causal", "window"):
            places = torch.arange(x.shape[1], device=x.device)
            distance = places[:, None] - places
            sees = sees & (distance >= 0) & (distance < (3 if self.kind == "window" else 1000))
        if self.kind == "by hand":
            mixed = (q @ k.transpose(2, 3) / 3).masked_fill(~sees, -torch.inf).softmax(-1) @ v
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, None if self.kind == "unmasked" else sees)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(WIDTH), Attention(kind)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, INNER), nn.GELU(), nn.Linear(INNER, WIDTH))

    def forward(self, x, mask):
        normed = self.norm(x)
        x = x + self.attention(normed, normed, mask)
        return x + self.mlp(x)


class Model(nn.Module):
    """Two blocks, with `between` between them. Without labels, it returns its logits."""

    def __init__(self, kind="causal", between=None, checkpoints=False):
        super().__init__()
        self.embedding, self.head = nn.Embedding(CLASSES, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.blocks = nn.ModuleList(Block(kind) for _ in range(2))
        self.convolution, self.batch_norm = nn.Conv1d(WIDTH, WIDTH, 3, padding=1), nn.BatchNorm1d(WIDTH)
        self.between, self.checkpoints = between, checkpoints

    def forward(self, ids, mask, labels=None):
        x = self.embedding(ids)
        for number, block in enumerate(self.blocks):
            x = self.between(self, x, mask) if number and self.between else x
            x = checkpoint(block, x, mask, use_reentrant=False) if self.checkpoints else block(x, mask)
        logits = self.head(x)
        return logits if labels is None else F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def batch(lengths=(12, 3, 7, 2), length=LENGTH, left=False):
    mask = torch.arange(length) < torch.tensor(lengths)[:, None]
    mask, ids = mask.flip(1) if left else mask, torch.randint(CLASSES, mask.shape)
    return ids, mask.long(), ids.masked_fill(~mask, -100)


def skipping(plain, level="O0", **options):
    scaler = ampfx.Scaler(enabled=False)
    return ampfx.transform(copy.deepcopy(plain), level, dtype=BF16, scaler=scaler, **{"skip_padding": True} | options)[
        0
    ]


def results(model, inputs):
    model.zero_grad()
    loss = model(*inputs)
    loss = getattr(loss, "loss", loss)
    loss.backward()
    return loss.detach(), grads(model)


def errors(model, plain, inputs):
    return max(map(error, results(model, inputs), results(plain, inputs)))


def rows_of_mlps(call):
    """The rows of each product that gives an MLP's hidden values."""
    products = (shapes for name, shapes in ops_in(call) if name in ("mm", "addmm"))
    factors = [[shape for shape in own if len(shape) == 2][-2:] for own in products]
    return [x[0] for x, weight in factors if weight == [WIDTH, INNER]]


def notes(model, inputs):
    return " ".join(ampfx.explain(model, inputs).notes)


@pytest.mark.parametrize(
    ("kind", "left"), [("causal", False), ("causal", True), ("full", True), ("window", False), ("by hand", False)]
)
def test_only_real_tokens_are_computed(kind, left):
    plain, inputs = Model(kind), batch(left=left)
    model = skipping(plain)
    assert errors(model, plain, inputs) < EXACT
    assert rows_of_mlps(lambda: model(*inputs)) == [24, 24]


@pytest.mark.parametrize(
    ("level", "options"),
    [
        ("O1", {}),
        ("O2", {"lazy_logits": True}),
        ("O2", {"backend": "aot_eager"}),
        ("O2", {"activation_memory": 0.5}),
        ("O2", {"checkpoints": True}),
    ],
    ids=str,
)
def test_half_is_as_close_to_fp32_as_without_the_option(level, options):
    options = dict(options)
    plain, inputs = Model(checkpoints=options.pop("checkpoints", False)), batch()
    model, padded = skipping(plain, level, **options), skipping(plain, level, skip_padding=False)
    assert errors(model, plain, inputs) < 1.3 * errors(padded, plain, inputs) < 0.03
    assert set(rows_of_mlps(lambda: model(*inputs))) == {24}


def test_results_at_real_tokens_are_as_before_and_the_others_finite():
    plain, (ids, mask, _) = Model(), batch(left=True)
    with torch.no_grad():
        got, want = skipping(plain)(ids, mask), plain(ids, mask)
    assert got.shape == want.shape
    assert got.isfinite().all()
    assert error(got[mask.bool()], want[mask.bool()]) < EXACT


def convolved(net, x, mask):
    return net.convolution(x.transpose(1, 2)).transpose(1, 2)


MIXERS = {
    "conv1d": convolved,
    "batch_norm": lambda net, x, mask: net.batch_norm(x.transpose(1, 2)).transpose(1, 2),
    "mean": lambda net, x, mask: x + x.mean(1, keepdim=True),
    "amax": lambda net, x, mask: x / x.abs().amax(),
    "cumsum": lambda net, x, mask: x.flip(1).cumsum(1),
    "roll": lambda net, x, mask: x.roll(1, 1),
    "reshape": lambda net, x, mask: x.transpose(1, 2).reshape(x.shape),
    "rows": lambda net, x, mask: x + x[0],
}


@pytest.mark.filterwarnings("ignore:ampfx. skip_padding leaves")
@pytest.mark.parametrize("name", MIXERS)
def test_an_op_that_mixes_tokens_sees_them_all(name):
    plain, inputs = Model("full", MIXERS[name]), batch((3, 12, 7, 2))
    model = skipping(plain)
    assert errors(model, plain, inputs) < 10 * EXACT
    if name != "rows":  # There the first sequence's padding is kept.
        assert rows_of_mlps(lambda: model(*inputs)) == [48, 24]
        assert "test_skip_padding.py" in notes(model, inputs).partition("may read the padding")[0]


@pytest.mark.parametrize(
    "between",
    [
        lambda net, x, mask: convolved(net, x.masked_fill(mask[..., None] == 0, 0), mask),
        lambda net, x, mask: x + (x * mask[..., None]).sum(1, keepdim=True) / mask.sum(1)[:, None, None],
        lambda net, x, mask: x + x[:, :1],
        lambda net, x, mask: x.tanh().transpose(0, 1).contiguous().relu_().transpose(0, 1),
    ],
    ids=["masked convolution", "masked mean", "first token", "write to a copy"],
)
def test_an_op_that_reads_no_padding_does_not_stop_it(between):
    plain, inputs = Model("full", between), batch()
    model = skipping(plain)
    assert errors(model, plain, inputs) < EXACT
    assert rows_of_mlps(lambda: model(*inputs)) == [24, 24]


STEPS = [
    *MIXERS.values(),
    lambda net, x, mask: x * mask[..., None],
    lambda net, x, mask: x * (1 - mask[..., None]),
    lambda net, x, mask: x.masked_fill(mask[..., None] == 0, 2.0),
    lambda net, x, mask: x.masked_fill(mask[..., None] == 1, 0.5) + x,
    lambda net, x, mask: torch.where(mask[..., None] > 0, x, -1.0).sigmoid(),
    lambda net, x, mask: x.chunk(2, 2)[1].repeat_interleave(2, 2),
    lambda net, x, mask: x.flatten(0, 1).tanh().view_as(x),
    lambda net, x, mask: x.contiguous().tanh().transpose(0, 1).contiguous().relu_().transpose(0, 1),
    lambda net, x, mask: torch.cat([x[:, :1], x[:, :-1]], 1),
    lambda net, x, mask: x + x[:, -1:],
    lambda net, x, mask: x + x[torch.arange(len(x)), mask.sum(1) - 1][:, None],
    lambda net, x, mask: x.softmax(1),
    lambda net, x, mask: x.softmax(2) + torch.arange(x.shape[1])[:, None] / 9,
    lambda net, x, mask: (x @ x.transpose(1, 2)).softmax(-1) @ x,
    lambda net, x, mask: F.layer_norm(x, x.shape[1:]),
    lambda net, x, mask: F.pad(x, (0, 0, 1, 0))[:, :-1],
    lambda net, x, mask: net.blocks[0].mlp(x),
    lambda net, x, mask: net.blocks[0](x, mask.roll(1, 0)),
    lambda net, x, mask: x.clone().mul_(mask[..., None]),
    lambda net, x, mask: x.roll(1, 0),
]


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore:ampfx. skip_padding leaves")
@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 150))])
def test_random_ops_between_the_blocks(seed):
    steps = random.Random(seed).choices(STEPS, k=3)

    def between(net, x, mask):
        for step in steps:
            x = step(net, x, mask)
        return x

    plain = Model(["full", "causal"][seed % 2], between).double()
    assert errors(skipping(plain), plain, batch((3, 12, 7, 2), left=seed % 3 == 0)) < 1e-9


def test_attention_without_a_mask_skips_nothing():
    plain, inputs = Model("unmasked"), batch()
    model = skipping(plain)
    assert errors(model, plain, inputs) < EXACT
    assert "skip_padding has had no effect" in notes(model, inputs)


class Torchs(Model):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(WIDTH, 4, INNER, 0, batch_first=True) for _ in range(2))

    def forward(self, ids, mask, labels):
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x, src_key_padding_mask=mask == 0)
        return F.cross_entropy(self.head(x).transpose(1, 2), labels)


def test_torchs_own_encoder():
    plain, inputs = Torchs(), batch()
    model = skipping(plain)
    assert errors(model, plain, inputs) < EXACT
    assert rows_of_mlps(lambda: model(*inputs)) == [24, 24]


def test_a_label_at_padding_is_an_error():
    model, (ids, mask, _) = skipping(Model()), batch()
    with pytest.raises(ampfx.AmpfxError, match=r"24 of them have a label.*masked_fill"):
        model(ids, mask, ids)


def test_a_gradient_at_padding_is_an_error_and_a_masked_loss_is_none():
    plain, (ids, mask, labels) = Model(), batch()
    model = skipping(plain)
    with pytest.raises(ampfx.AmpfxError, match="a gradient has reached 24 skipped"):
        model(ids, mask).square().mean().backward()
    for net in (model, plain):
        net.zero_grad()
        F.cross_entropy(net(ids, mask).transpose(1, 2), labels).backward()
    assert error(grads(model), grads(plain)) < EXACT


def test_a_result_that_the_model_has_masked_is_exact_everywhere():
    class Masked(Model):
        def forward(self, ids, mask, labels):
            return super().forward(ids, mask) * mask[..., None]

    plain, inputs = Masked(), batch()
    model = skipping(plain)
    for net in (model, plain):
        (net(*inputs) - 1).square().mean().backward()
    assert error(grads(model), grads(plain)) < EXACT
    assert rows_of_mlps(lambda: model(*inputs)) == [24, 24]


@pytest.mark.filterwarnings("ignore:ampfx")
def test_a_new_leaf_that_is_kept_gets_its_gradient():
    plain, inputs, leaves = Model(), batch(), []
    plain.embedding.requires_grad_(False).register_forward_hook(lambda *args: leaves.append(args[2].requires_grad_()))
    assert errors(skipping(plain), plain, inputs) < EXACT
    assert error(leaves[0].grad, leaves[1].grad) < EXACT


@pytest.mark.parametrize("after", [MIXERS["mean"], lambda net, x, mask: x])
def test_code_after_a_graph_break_gets_the_padding_that_it_reads(after):
    def breaks(net, x, mask):
        torch._dynamo.graph_break()
        return after(net, x, mask)

    plain, inputs = Model("full", breaks), batch()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = skipping(plain)
        assert max(errors(model, plain, inputs) for _ in range(3)) < EXACT


class WithOwnHead(nn.Module):
    """As TRL's models, whose head no graph can hold."""

    def __init__(self, read):
        super().__init__()
        self.model, self.read = Model(), read

    def forward(self, ids, mask, labels):
        with contextlib.closing(io.StringIO()):
            torch._dynamo.graph_break()
            return self.read(self.model(ids, mask), mask.bool()).square().mean()


@pytest.mark.filterwarnings("ignore:ampfx. (part of the model|skip_padding has had no effect)")
@pytest.mark.parametrize(("read", "rows"), [(lambda x, mask: x[mask], 24), (lambda x, mask: x.amax(1), 48)])
def test_a_backward_shows_whether_code_after_a_graph_reads_the_padding(read, rows):
    plain, inputs = WithOwnHead(read), batch()
    model = skipping(plain)
    assert rows_of_mlps(lambda: model(*inputs)) == [48, 48]
    assert max(errors(model, plain, inputs) for _ in range(2)) < EXACT
    assert rows_of_mlps(lambda: model(*inputs)) == [rows, rows]
    with torch.no_grad():
        assert rows_of_mlps(lambda: model(*inputs)) == [48, 48]


@pytest.mark.parametrize("backend", ["eager", "aot_eager", INDUCTOR])
def test_other_numbers_of_tokens_compile_nothing(backend, monkeypatch):
    made, fake_inputs = [], Skipping._fake_inputs
    monkeypatch.setattr(Skipping, "_fake_inputs", lambda *args: made.append(1) or fake_inputs(*args))
    plain = Model()
    model = skipping(plain, "O2", backend=backend)
    for lengths in [(12, 3, 7, 2), (5, 5, 5, 1), (12, 12, 12, 12), (1, 1, 1, 1), (12, 9, 9, 9), (12, 3, 7, 2)] * 2:
        assert errors(model, plain, batch(lengths)) < 0.03
    assert len(made) == (backend != "eager")


def test_rows_are_rounded_up_and_a_full_batch_is_not_gathered():
    model = skipping(Model())
    for lengths, rows in [((64, 30, 20, 15), 132), ((64, 30, 20, 17), 132), ((64,) * 4, 256)]:
        inputs = batch(lengths, 64)
        assert rows_of_mlps(lambda inputs=inputs: model(*inputs)) == [rows] * 2
    assert "aten::index_copy_" not in {each.name() for each in events_of(lambda: model(*inputs))}


def test_explain_says_what_was_skipped_or_could_be():
    plain, inputs = Model(), batch()
    assert "skip_padding skipped 24 of this batch's 48 tokens, or 50%" in notes(skipping(plain, "O2"), inputs)
    padded = skipping(plain, "O2", skip_padding=False)
    assert "skip_padding=True would skip 24 of this batch's 48 tokens, or 50%" in notes(padded, inputs)
    assert "skip_padding" not in notes(padded, batch((12, 12)))


@pytest.mark.filterwarnings("ignore:ampfx. (FP8 is emulated|this model is not compiled)")
def test_fp8_takes_packed_rows(monkeypatch):
    monkeypatch.setattr("ampfx.passes.linear._lower_to_fp8.NARROWEST", 16)
    plain, inputs = Model(), batch((12, 3, 7, 1))
    model, padded = (skipping(plain, "O2", fp8=True, skip_padding=each) for each in (True, False))
    assert errors(model, plain, inputs) < 1.3 * errors(padded, plain, inputs)
    assert "skip_padding skipped" in notes(model, inputs)


@pytest.mark.cuda
@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_call_waits_for_the_device_once_and_takes_flash(checkpoints):
    model, inputs = skipping(Model(checkpoints=checkpoints).cuda(), "O2"), [each.cuda() for each in batch()]
    names = [each.name() for each in events_of(lambda: model(*inputs))]
    assert names.count("aten::_flash_attention_forward") == 2
    assert waits_in(lambda: model(*inputs).backward()) == 1


SIZES = {"hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = {**SIZES, "num_key_value_heads": 2, "use_cache": False, "pad_token_id": 0}
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
LIBRARY_MODELS = {
    "llama, left": ("CausalLM", "llama", DECODER),
    "llama, LoRA and checkpoints": ("CausalLM", "llama", DECODER),
    "classifier": ("SequenceClassification", "llama", DECODER),
    "experts": ("CausalLM", "mixtral", {**DECODER, "num_local_experts": 4}),
    "bert": ("MaskedLM", "bert", SIZES | NO_DROPOUT),
    "t5": ("Seq2SeqLM", "t5", {"d_model": WIDTH, "d_ff": INNER, "d_kv": 8, "num_layers": 1, "dropout_rate": 0}),
}


class Called(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask, labels):
        return self.model(input_ids=ids, attention_mask=mask, labels=labels).loss


@pytest.mark.parametrize("name", LIBRARY_MODELS)
def test_models_of_transformers(name):
    hf = pytest.importorskip("transformers")
    task, kind, sizes = LIBRARY_MODELS[name]
    config = hf.AutoConfig.for_model(kind, vocab_size=CLASSES, decoder_start_token_id=0, **sizes)
    inner = getattr(hf, f"AutoModelFor{task}").from_config(config).train()
    if "LoRA" in name:
        peft = pytest.importorskip("peft")
        inner.gradient_checkpointing_enable({"use_reentrant": False})
        inner = peft.get_peft_model(inner, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    ids, mask, labels = batch(left="left" in name)
    inputs = ids.clamp(min=1) * mask, mask, torch.tensor([0, 1, 1, 0]) if name == "classifier" else labels
    plain = Called(inner)
    model, padded = skipping(plain, "O2"), skipping(plain, "O2", skip_padding=False)
    assert errors(model, plain, inputs) < 1.3 * errors(padded, plain, inputs)
    assert "skip_padding skipped 2" in notes(model, inputs)
