"""Train a small Llama from scratch on the prose of Python's own `help()`, and compare it with fp32 on the CPU.

python examples/small_llama.py --device cuda
"""

from __future__ import annotations

import argparse
import collections
import copy
import re
import statistics
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
import transformers

import ampfx

WORDS, LENGTH = 512, 32


class Result(NamedTuple):
    losses: list[float]
    skipped: int
    kernels: list[str]
    """What ran the step: "Triton" on a GPU, and "Numba" on a CPU."""


def make_rows() -> torch.Tensor:
    """Runs of words and signs, as their ranks. All the rare ones share the last."""
    words = re.findall(r"\w+|[^\w\s]", " ".join(dict.fromkeys(topics.values())).lower())
    ranks = {word: rank for rank, (word, _) in enumerate(collections.Counter(words).most_common(WORDS - 1))}
    return torch.tensor([ranks.get(word, WORDS - 1) for word in words]).unfold(0, LENGTH, LENGTH)


def make_batches(steps: int, batch: int) -> torch.Tensor:
    rows = make_rows()
    return rows[torch.randint(len(rows), (steps, batch), generator=torch.Generator().manual_seed(0))]


def build() -> torch.nn.Module:
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": WORDS}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **heads, tie_word_embeddings=True, use_cache=False)
    return transformers.LlamaForCausalLM(config)


def train(model: torch.nn.Module, batches: torch.Tensor, level: str | None = None, dtype: str | None = None) -> Result:
    """On the batches' device. With no level, in plain torch."""
    model, scaler = copy.deepcopy(model).to(batches.device), None
    if level is not None:
        # From the usual 65,536, fp16 would skip a few first steps, and so see other batches than fp32.
        modest = ampfx.Scaler(init_scale=1024) if dtype == "fp16" else None
        model, scaler = ampfx.transform(model, level, dtype=dtype, scaler=modest)
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=3e-3), []
    for ids in batches:
        optimizer.zero_grad()
        loss = model(input_ids=ids, labels=ids).loss
        losses.append(loss.detach())  # Read at the end, so that no step waits for the device.
        if scaler is None:
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        else:
            scaler.backward(loss)
            scaler.step(optimizer, max_grad_norm=1.0)
    if scaler is None:
        return Result(torch.stack(losses).tolist(), 0, [])
    plan = ampfx.explain(model, kwargs={"input_ids": batches[0], "labels": batches[0]})
    kernels = sorted({kernel.implementation for kernel in plan.kernels})
    return Result(torch.stack(losses).tolist(), int(scaler.stats()["steps_skipped"]), kernels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=16)
    options = parser.parse_args()
    if min(options.steps, options.batch) < 1:
        parser.error(f"--steps and --batch must be at least 1, but got {options.steps} and {options.batch}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, but torch finds none; use --device cpu")

    model, batches = build(), make_batches(options.steps, options.batch)
    plain = train(model, batches)
    want = statistics.mean(plain.losses[-10:])
    print(f"fp32 on the CPU: the loss falls from {plain.losses[0]:.4f} to {want:.4f}, as a mean of the last ten steps")
    for level in ("O1", "O2"):
        for dtype in ("bf16", "fp16"):
            result = train(model, batches.to(options.device), level, dtype)
            got = statistics.mean(result.losses[-10:])
            print(
                f"{level} {dtype} on {options.device}: {got:.4f} ({got / want - 1:+.2%}), {result.skipped} steps "
                f"skipped, {' and '.join(result.kernels)} kernels"
            )


if __name__ == "__main__":
    main()
