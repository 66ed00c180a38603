"""O2 through each interface, beside the way that it is done without ampfx: median ratios of interleaved rounds.

python benchmarks/interfaces.py [names ...] [--sizes small large] [--rounds 7]

A training interface runs a few steps in each round, and its time is the median of the warm ones.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import functools
import io
import itertools
import logging
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable

import accelerate
import datasets
import lightning
import tokenizers
import torch
import transformers as hf
import trl

import ampfx
from ampfx.integrations.accelerate import AmpfxAccelerator
from ampfx.integrations.lightning import AmpfxPrecision
from ampfx.integrations.transformers import AmpfxTrainer
from ampfx.tuning._measure import ratios, seconds_for

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIZES = {"small": (2, 64, 512, 32), "large": (6, 448, 6000, 160)}  # Layers, width, vocabulary and length.
BATCH, STEPS, COLD_STEPS = 4, 6, 2
autocast = functools.partial(torch.autocast, DEVICE, torch.bfloat16)
Model, Batch = torch.nn.Module, dict[str, torch.Tensor]


def build(size: str) -> tuple[Model, Batch]:
    layers, width, vocabulary, length = SIZES[size]
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": width // 32}
    config = hf.Qwen2Config(
        vocab_size=vocabulary, num_hidden_layers=layers, num_key_value_heads=2, use_cache=False, **sizes
    )
    ids = torch.randint(2, vocabulary, (BATCH, length), device=DEVICE)
    return hf.Qwen2ForCausalLM(config).to(DEVICE), {"input_ids": ids, "labels": ids}


def clip(model: Model) -> None:
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)


def adamw(model: Model) -> torch.optim.AdamW:
    return torch.optim.AdamW(model.parameters(), 1e-4, fused=True)


class Clock(hf.TrainerCallback):
    """Is told of the end of each step."""

    def __init__(self) -> None:
        self._ends: list[float] = []

    def on_step_end(self, *_: object, **__: object) -> None:
        seconds_for(lambda: None, DEVICE)
        self._ends.append(time.perf_counter())

    def seconds(self) -> float:
        return statistics.median(b - a for a, b in itertools.pairwise(self._ends[COLD_STEPS - 1 :]))

    def of(self, step: Callable[[], object]) -> float:
        for _ in range(STEPS):
            step()
            self.on_step_end()
        return self.seconds()


def loop(model: Model, batch: Batch, is_ours: bool, spelling: str = "own") -> float:
    optimizer, scaler = adamw(model), torch.amp.GradScaler(DEVICE, enabled=False)
    if is_ours and spelling == "apex":
        ampfx.amp.initialize(model, optimizer, opt_level="O2", dtype="bf16", verbosity=0)
    elif is_ours:
        scaler = ampfx.transform(model, "O2", dtype="bf16")[1]

    def step() -> None:
        optimizer.zero_grad()
        with contextlib.nullcontext() if is_ours else autocast():
            loss = model(**batch).loss
        if is_ours and spelling == "own":
            scaler.backward(loss)
            scaler.step(optimizer, max_grad_norm=1.0)
        elif is_ours and spelling == "apex":
            with ampfx.amp.scale_loss(loss, optimizer) as scaled:
                scaled.backward()
            clip(model)
            optimizer.step()
        else:
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            clip(model)
            scaler.step(optimizer)
            scaler.update()

    return Clock().of(step)


def trainer(model: Model, batch: Batch, is_ours: bool, base: type = hf.Trainer) -> float:
    rows, clock = datasets.Dataset.from_dict({key: value.tolist() for key, value in batch.items()}), Clock()
    settings = {"max_steps": STEPS, "per_device_train_batch_size": BATCH, "save_strategy": "no", "disable_tqdm": True}
    kind = hf.TrainingArguments if base is hf.Trainer else trl.SFTConfig
    config = kind(tempfile.gettempdir(), bf16=not is_ours, use_cpu=DEVICE == "cpu", **settings)
    options = {"train_dataset": rows, "callbacks": [clock]} | ({"level": "O2", "dtype": "bf16"} if is_ours else {})
    if base is not hf.Trainer:
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<eos>": 1}, "<pad>"))
        options["processing_class"] = hf.PreTrainedTokenizerFast(
            tokenizer_object=words, pad_token="<pad>", eos_token="<eos>"
        )
    (type("Ours", (AmpfxTrainer, base), {}) if is_ours else base)(model, config, **options).train()
    return clock.seconds()


def accelerated(model: Model, batch: Batch, is_ours: bool) -> float:
    accelerator = AmpfxAccelerator("O2", dtype="bf16") if is_ours else accelerate.Accelerator(mixed_precision="bf16")
    model, optimizer = accelerator.prepare(model, adamw(model))

    def step() -> None:
        optimizer.zero_grad()
        accelerator.backward(model(**batch).loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return Clock().of(step)


class Lit(lightning.LightningModule):
    def __init__(self, net: Model) -> None:
        super().__init__()
        self.net, self.clock = net, Clock()

    def training_step(self, batch: Batch) -> torch.Tensor:
        return self.net(**batch).loss

    def on_train_batch_end(self, *_: object) -> None:
        self.clock.on_step_end()

    def configure_optimizers(self) -> torch.optim.AdamW:
        return torch.optim.AdamW(self.parameters(), 1e-4, foreach=True)  # Lightning does not clip for a fused one.


def fitted(model: Model, batch: Batch, is_ours: bool) -> float:
    precision = {"plugins": [AmpfxPrecision("O2", dtype="bf16")]} if is_ours else {"precision": "bf16-mixed"}
    module = Lit(model)
    lightning.Trainer(max_epochs=1, devices=1, gradient_clip_val=1.0, barebones=True, **precision).fit(
        module, torch.utils.data.DataLoader([batch] * STEPS, batch_size=None)
    )
    return module.clock.seconds()


def warm(work: Callable[[], object]) -> float:
    work()
    return seconds_for(work, DEVICE)


def generate(model: Model, batch: Batch, is_ours: bool) -> float:
    prompt, net = batch["input_ids"][:, :16], ampfx.transform(model, "O2", dtype="bf16")[0] if is_ours else model
    options = {"max_new_tokens": 16, "min_new_tokens": 16, "pad_token_id": 0, "use_cache": True}
    with contextlib.nullcontext() if is_ours else autocast():
        return warm(lambda: net.eval().generate(prompt, attention_mask=torch.ones_like(prompt), **options))


def explain(model: Model, batch: Batch, is_ours: bool) -> float:
    """The peer is the profiler's table of a forward."""
    if is_ours:
        ampfx.transform(model, "O2", dtype="bf16")
        return warm(lambda: str(ampfx.explain(model, kwargs=batch)))

    def profiled() -> str:
        with torch.profiler.profile(record_shapes=True, with_stack=True) as run, autocast():
            model(**batch)
        return run.key_averages(group_by_input_shape=True).table()

    return warm(profiled)


def diagnose(model: Model, batch: Batch, is_ours: bool) -> float:
    """The peer is one step in fp32 and one under autocast, both with anomaly detection."""
    if is_ours:
        return warm(lambda: ampfx.diagnose(model, kwargs=batch, dtype="bf16", loss=lambda out: out.loss))

    def both() -> None:
        for is_half in (False, True):
            with torch.autograd.detect_anomaly():
                with autocast(enabled=is_half):
                    loss = model(**batch).loss
                loss.backward()

    return warm(both)


def command(model: Model, batch: Batch, is_ours: bool) -> float:
    words = ["ampfx", "env"] if is_ours else ["torch.utils.collect_env"]
    return seconds_for(lambda: subprocess.run([sys.executable, "-m", *words], capture_output=True, check=True), "cpu")


INTERFACES = {
    "loop": loop,
    "GradScaler": functools.partial(loop, spelling="GradScaler"),
    "apex": functools.partial(loop, spelling="apex"),
    "Trainer": trainer,
    "TRL": functools.partial(trainer, base=trl.SFTTrainer),
    "Accelerate": accelerated,
    "Lightning": fitted,
    "generate": generate,
    "explain": explain,
    "diagnose": diagnose,
    "env": command,
}


def compare(name: str, size: str, rounds: int) -> str:
    (model, batch), times = build(size), {True: [], False: []}
    for number in range(rounds):
        for is_ours in (True, False)[:: (-1) ** number]:
            accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
            with contextlib.redirect_stdout(io.StringIO()):
                times[is_ours].append(INTERFACES[name](copy.deepcopy(model), batch, is_ours))
    ratio = "{median:.2f} ({q1:.2f}-{q3:.2f})".format(**ratios(times[True], times[False]))
    return f"{name:10} {size:5}  {ratio} of the peer's {1000 * statistics.median(times[False]):.0f} ms"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(INTERFACES), help=", ".join(INTERFACES))
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    datasets.disable_progress_bars()
    for name, size in itertools.product(options.names, options.sizes):
        print(compare(name, size, options.rounds), flush=True)
