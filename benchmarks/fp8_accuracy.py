"""Train at O2 in bf16 and with each FP8 recipe, and compare the held-out losses.

python benchmarks/fp8_accuracy.py

The runs are those of examples/finetune_distilgpt2.py and of benchmarks/convergence.py, on the CPU, which emulates FP8.
Their layers are too small for FP8, so the rule on sizes is lifted.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import transformers
from convergence import SEEDS, held_out_losses

from ampfx.kernels.layers.linear._fp8 import RECIPES
from ampfx.passes.fp8 import _lower_to_fp8

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))
import finetune_distilgpt2 as example


def distilgpt2(recipe: bool | str) -> list[float]:
    ids = transformers.AutoTokenizer.from_pretrained(example.MODEL)(example.read_text(None, None))["input_ids"]
    model = transformers.AutoModelForCausalLM.from_pretrained(example.MODEL, use_cache=False)
    batches = example.make_batches(ids, 24)
    return [example.finetune(model, "O2", "bf16", *batches, False, False, recipe).held_out_loss]


def from_scratch(recipe: bool | str) -> list[float]:
    return [held_out_losses(seed, 1000, level="O2", fp8=recipe)[-1] for seed in SEEDS]


RUNS: dict[str, Callable[[bool | str], list[float]]] = {"distilgpt2": distilgpt2, "from-scratch": from_scratch}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    warnings.filterwarnings("error", "ampfx: fp8 has")  # That would compare bf16 with itself.
    with mock.patch.object(_lower_to_fp8, "NARROWEST", 0):
        for name in options.runs:
            means = []
            for recipe in (False, *RECIPES):
                losses = RUNS[name](recipe)
                means.append(statistics.mean(losses))
                shown = ", ".join(f"{loss:.4f}" for loss in losses)
                print(f"{name}, {recipe or 'bf16'}: {shown} ({means[-1] / means[0] - 1:+.2%})", flush=True)


if __name__ == "__main__":
    main()
