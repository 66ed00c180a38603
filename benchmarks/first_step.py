"""What capture adds to the first step of one workload at O2, in a process that has compiled nothing yet.

python benchmarks/first_step.py gpt2
"""

import sys

import torch
import variants
from measure import seconds_for
from run import build, find_factory

if __name__ == "__main__":
    name = sys.argv[1] if len(sys.argv) == 2 else sys.exit(__doc__)
    variant = variants.make("O2", *build(name, find_factory(name), "cpu"), "cpu", torch.bfloat16)
    first, *later = [seconds_for(variant.step, "cpu") for _ in range(4)]
    print(f"{name}: the first step takes {first - min(later):.1f} s more than a later one")
