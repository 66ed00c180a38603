"""What capture adds to the first step of one workload at O2, in a process that has compiled nothing yet.

python benchmarks/first_step.py gpt2
"""

import sys

import torch
from run import find_factory

from ampfx.cli import _variants
from ampfx.cli._factory import build
from ampfx.cli._measure import seconds_for

if __name__ == "__main__":
    name = sys.argv[1] if len(sys.argv) == 2 else sys.exit(__doc__)
    sample = build(name, find_factory(name), "cpu")
    variant = _variants.make("O2", sample.model.train(), sample.training_loss, "cpu", torch.bfloat16)
    first, *later = [seconds_for(variant.step, "cpu") for _ in range(4)]
    print(f"{name}: the first step takes {first - min(later):.1f} s more than a later one")
