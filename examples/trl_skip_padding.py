"""Fine-tune a pretrained language model with TRL on padded batches, with and without `skip_padding`.

python examples/trl_skip_padding.py [--model HuggingFaceTB/SmolLM2-135M]
"""

from __future__ import annotations

import argparse
import tempfile
from pydoc_data.topics import topics

import datasets
import torch
import transformers
import trl

from ampfx.integrations.transformers import AmpfxTrainer


class SFTTrainer(AmpfxTrainer, trl.SFTTrainer): ...


def paragraphs() -> datasets.Dataset:
    """The prose of Python's own `help()`. Its paragraphs differ in length, as instructions do."""
    rows = [
        {"prompt": f"On {topic}:", "completion": " " + " ".join(paragraph.split())}
        for topic, text in topics.items()
        for paragraph in text.split("\n\n")
        if len(paragraph) > 40
    ]
    return datasets.Dataset.from_list(rows)


def finetune(name: str, steps: int, **options: object) -> tuple[list[float], float]:
    """Each step's loss, and the seconds of the run. Without options, it is TRL's own trainer in fp32."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for module in model.modules():  # Packed rows draw other dropout masks, which would blur the comparison.
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    with tempfile.TemporaryDirectory() as folder:
        config = trl.SFTConfig(
            folder,
            max_steps=steps,
            max_length=128,
            learning_rate=5e-5,
            bf16=False,
            logging_steps=1,
            save_strategy="no",
        )
        trainer = (SFTTrainer if options else trl.SFTTrainer)(model, config, train_dataset=paragraphs(), **options)
        trainer.remove_callback(transformers.ProgressCallback)
        trainer.remove_callback(transformers.PrinterCallback)
        seconds = trainer.train().metrics["train_runtime"]
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry], seconds


def main(argv: list[str] | None = None) -> dict[str, list[float]]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=24)
    options = parser.parse_args(argv)
    runs = {"fp32": {}, "O2": {"level": "O2"}, "O2, skip_padding": {"level": "O2", "skip_padding": True}}
    curves = {}
    for name, given in runs.items():
        curves[name], seconds = finetune(options.model, options.steps, **given)
        gap = max(abs(own / plain - 1) for own, plain in zip(curves[name], curves["fp32"], strict=True))
        shown = " ".join(f"{loss:.3f}" for loss in curves[name][:: max(options.steps // 8, 1)])
        print(f"{name:16}  {seconds:4.0f} s  loss {shown}  at most {gap:.2%} from fp32", flush=True)
    return curves


if __name__ == "__main__":
    main()
