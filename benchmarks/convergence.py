"""Train a small Llama from scratch in fp32, and at O2 with all three options for memory, from each of three seeds.

python benchmarks/convergence.py --plot docs/convergence.png

The text is the prose of Python's own `help()`. A seed sets the first weights and the order of the batches. Every tenth
row is held out, and each run's weights are judged on those in fp32.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

import ampfx

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))
from small_llama import WORDS, make_rows

SEEDS, BATCH, EVALUATIONS = (0, 1, 2), 16, 20
RUNS = {"fp32": "tab:gray", "O2, AdamW8bit, lazy_logits, activation_memory=0.5": "tab:green"}
SAVING = {"level": "O2", "kind": ampfx.optimizers.AdamW8bit, "lazy_logits": True, "activation_memory": 0.5}


def held_out_losses(seed: int, steps: int, kind: Any = torch.optim.AdamW, **options: Any) -> list[float]:
    """`options` are `transform`'s. Without any, the run is plain fp32."""
    rows = make_rows()
    held_out, train = rows[::10], rows[torch.arange(len(rows)) % 10 > 0]
    torch.manual_seed(seed)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=WORDS, use_cache=False, **sizes)
    model, judge = transformers.LlamaForCausalLM(config), transformers.LlamaForCausalLM(config)
    scaler = ampfx.transform(model, dtype="bf16", **options)[1] if options else None
    optimizer, losses = kind(model.parameters(), lr=1e-3, betas=(0.9, 0.999)), []
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 50, 1 - step / steps))
    for step, ids in enumerate(train[torch.randint(len(train), (steps, BATCH))], 1):
        loss = model(input_ids=ids, labels=ids).loss
        if scaler is None:
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        else:
            scaler.backward(loss)
            scaler.step(optimizer, max_grad_norm=1.0)
        schedule.step()
        optimizer.zero_grad()
        if step % (steps // EVALUATIONS) == 0:
            judge.load_state_dict(model.state_dict())
            with torch.no_grad():
                losses.append(judge(input_ids=held_out, labels=held_out).loss.item())
    return losses


def plot(curves: dict[tuple[str, int], list[float]], steps: int, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    places = range(steps // EVALUATIONS, steps + 1, steps // EVALUATIONS)
    for axes, first, title in zip(
        figure.subplots(1, 2), (0, EVALUATIONS // 2), ("The whole run", "Its second half"), strict=True
    ):
        for (name, seed), losses in curves.items():
            style = {"linewidth": 3, "alpha": 0.4} if name == "fp32" else {"linewidth": 1}
            axes.plot(places[first:], losses[first:], color=RUNS[name], label=None if seed or first else name, **style)
        axes.set(title=title, xlabel="step", ylabel="held-out loss")
    figure.legend(loc="outside lower center", ncols=2, frameon=False, title="Three seeds each")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=1000, help=f"a multiple of {EVALUATIONS} (default: 1000)")
    parser.add_argument("--plot", type=Path, help="a file for the curves")
    options = parser.parse_args()
    if options.steps < 1 or options.steps % EVALUATIONS:
        parser.error(f"--steps must be a positive multiple of {EVALUATIONS}, but got {options.steps}")
    curves = {}
    for name in RUNS:
        for seed in SEEDS:
            curves[name, seed] = held_out_losses(seed, options.steps, **({} if name == "fp32" else SAVING))
            print(f"{name}, seed {seed}: {curves[name, seed][-1]:.4f}", flush=True)
    if options.plot is not None:
        plot(curves, options.steps, options.plot)


if __name__ == "__main__":
    main()
