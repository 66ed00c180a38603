"""TRL, diffusers and a loop in the manner of nanoGPT's, each with the real library and no download."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from kit import BF16, F16, Fp32Scaler, error, falls_back, over, weights
from test_trainers import accelerate_starts_afresh  # noqa: F401
from torch import nn

import ampfx
from ampfx.capture._skipping import Skipping
from ampfx.model._model_state import state_of

hf, peft, trl, datasets, tokenizers = map(
    pytest.importorskip, ("transformers", "peft", "trl", "datasets", "tokenizers")
)
from ampfx.integrations.transformers import AmpfxTrainer  # noqa: E402

pytestmark = falls_back
WORDS = ["<pad>", "<eos>", *"abcdefghijklmn"]
TEXTS = [" ".join(WORDS[2 + at : 8 + at]) for at in range(8)]


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(zip(WORDS, range(99), strict=False)), "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=len(WORDS), initializer_range=0.5, **sizes))


def trl_trainer(kind, folder, level, *models, lora=True, capture=True, skip_padding=False, texts=TEXTS, **settings):
    rows = {"text": texts} if kind == "SFT" else {"prompt": ["a b"] * 8, "chosen": [f" {each}" for each in TEXTS]}
    rows |= {} if kind == "SFT" else {"rejected": [" n m l k j i"] * 8}
    data, base = datasets.Dataset.from_dict(rows), getattr(trl, f"{kind}Trainer")
    settings |= {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "learning_rate": 3e-3, "disable_tqdm": True}
    settings |= {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4, "gradient_checkpointing": True}
    settings["data_seed"] = 0  # Or the order of batches follows the last `manual_seed`.
    arguments = getattr(trl, f"{kind}Config")(str(folder), bf16=False, use_cpu=True, report_to=[], **settings)
    options = {"args": arguments, "train_dataset": data, "eval_dataset": data, "processing_class": tokenizer()}
    options["peft_config"] = peft.LoraConfig(r=4, task_type="CAUSAL_LM") if lora else None
    if level is None:
        return base(*models, **options)
    trainer = type("Trainer", (AmpfxTrainer, base), {})
    return trainer(
        *models, level=level, ampfx_options={"dtype": BF16, "capture": capture}, skip_padding=skip_padding, **options
    )


@pytest.mark.parametrize(
    ("kind", "level"),
    [
        ("SFT", "O2"),
        ("DPO", "O1"),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in (("SFT", "O1"), ("DPO", "O2"))),
    ],
)
def test_trl_with_lora_trains_evaluates_generates_saves_and_resumes(kind, level, tmp_path):
    plain, whole, resumed = (
        trl_trainer(kind, tmp_path / str(at), each, llama()) for at, each in enumerate((None, level, level))
    )
    before = weights(plain.model)
    assert whole.train().training_loss == pytest.approx(plain.train().training_loss, rel=0.02)
    assert error(weights(whole.model) - before, weights(plain.model) - before) < 0.25
    assert whole.evaluate()["eval_loss"] == pytest.approx(plain.evaluate()["eval_loss"], rel=0.03)
    prompt = {"input_ids": torch.tensor([[2, 3]]), "max_new_tokens": 2, "min_new_tokens": 2, "do_sample": False}
    assert torch.equal(whole.model.generate(**prompt), plain.model.generate(**prompt))
    whole.save_model(str(tmp_path / "saved"))
    assert torch.equal(weights(peft.PeftModel.from_pretrained(llama(), tmp_path / "saved")), weights(whole.model))
    resumed.train(str(tmp_path / "1/checkpoint-2"))
    assert torch.equal(weights(resumed.model), weights(whole.model))


@pytest.mark.parametrize("is_precomputed", [False, True])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_dpo_starts_from_an_equal_policy_and_reference(level, is_precomputed, tmp_path):
    options = {"lora": False, "capture": False, "precompute_ref_log_probs": is_precomputed}
    trainer = trl_trainer("DPO", tmp_path, level, llama(), llama(), **options)
    trainer.train()
    assert trainer.state.log_history[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)


def test_trl_with_lora_and_checkpoints_skips_padding(tmp_path, monkeypatch):
    packed, graph_for = [], Skipping._graph_for
    monkeypatch.setattr(Skipping, "_graph_for", lambda *args: packed.append(1) or graph_for(*args))
    texts, losses = [text[: 1 + 2 * (at % 6)] for at, text in enumerate(TEXTS)], []
    for level in (None, "O2"):
        trainer = trl_trainer("SFT", tmp_path, level, llama(), skip_padding=True, texts=texts)
        trainer.args.max_steps = 8
        trainer.train()
        losses.append([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])
    assert losses[1] == pytest.approx(losses[0], rel=0.03)
    assert len(packed) >= 4  # Each graph's first step shows that TRL's head reads no padding.


def test_a_teacher_that_a_subclass_sets_gets_the_policys_precision(tmp_path):
    trainer = trl_trainer("SFT", tmp_path, "O2", llama(), lora=False, capture=False)
    trainer.teacher_model, trainer.metric = llama(), nn.Linear(2, 2)
    trainer.evaluate()
    assert state_of(trainer.teacher_model).model.options == state_of(trainer.model).model.options
    assert state_of(trainer.metric) is None


@over([("O2", BF16), pytest.param(("O1", F16), marks=pytest.mark.slow)])
def test_a_diffusers_unet_with_its_ema(mode):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ("AttnDownBlock2D",), "up_block_types": ("AttnUpBlock2D",), "norm_num_groups": 4}
    plain = diffusers.UNet2DModel(8, block_out_channels=(8,), layers_per_block=1, **blocks)
    x, noise, times, before = *torch.randn(2, 2, 3, 8, 8), torch.tensor([3, 700]), weights(plain)
    scaler = ampfx.Scaler(init_scale=256) if mode[1] is F16 else None
    model, scaler = ampfx.transform(copy.deepcopy(plain), mode[0], dtype=mode[1], scaler=scaler)
    assert not ampfx.explain(model, (x, times)).outside
    for net, own in ((plain, Fp32Scaler()), (model, scaler)):
        optimizer = torch.optim.SGD(net.parameters(), 0.01)
        with ampfx.fp32_weights(net):
            ema = diffusers.training_utils.EMAModel(net.parameters(), 0.99, min_decay=0.99)
        for _ in range(6):
            own.backward(F.mse_loss(net(x, times).sample, noise))
            own.step(optimizer)
            optimizer.zero_grad()
            with ampfx.fp32_weights(net):
                ema.step(net.parameters())
        with ampfx.fp32_weights(net):
            ema.copy_to(net.parameters())
    assert error(weights(model) - before, weights(plain) - before) < 0.05


class Gpt(nn.Module):
    """With nanoGPT's tied head, returned logits, ignored index and last-token inference."""

    def __init__(self):
        super().__init__()
        self.wte, self.norm, self.qkv = nn.Embedding(64, 16), nn.LayerNorm(16), nn.Linear(16, 48)
        self.lm_head = nn.Linear(16, 64, bias=False)
        self.wte.weight = self.lm_head.weight

    def forward(self, idx, targets=None):
        x = self.wte(idx)
        x = x + F.scaled_dot_product_attention(*self.qkv(self.norm(x)).split(16, 2), is_causal=True)
        if targets is None:
            return self.lm_head(x[:, [-1], :]), None
        logits = self.lm_head(x)
        return logits, F.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1), ignore_index=-1)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_loop_like_nanogpts_compiles_and_resumes(backend):
    ids = torch.randint(64, (8, 4, 9))

    def run(steps, checkpoint=None, level="O2"):
        torch.manual_seed(0)
        model = Gpt()
        if checkpoint:
            model.load_state_dict({name.removeprefix("_orig_mod."): value for name, value in checkpoint[0].items()})
        model, scaler = ampfx.transform(
            model, level, dtype=F16, scaler=ampfx.Scaler("cpu", 256.0), lazy_logits=level != "O0"
        )
        groups = [
            {"params": [each for each in model.parameters() if (each.ndim > 1) == decays]} for decays in (True, False)
        ]
        optimizer = torch.optim.AdamW(groups, 3e-3, fused=True)
        scaler.attach(optimizer)
        if checkpoint:
            optimizer.load_state_dict(checkpoint[1])
        model = torch.compile(model, backend=backend)
        for step in steps:
            for batch in ids[2 * step : 2 * step + 2]:
                _, loss = model(batch[:, :-1].contiguous(), batch[:, 1:].contiguous())
                scaler.scale(loss / 2).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad(set_to_none=True)
        return copy.deepcopy((model.state_dict(), optimizer.state_dict())), weights(model)

    whole, start = run(range(4))[1], run([])[1]
    assert torch.equal(run(range(2, 4), run(range(2))[0])[1], whole)
    assert error(whole - start, run(range(4), level="O0")[1] - start) < 0.1
