"""Compare random bf16 convolutions on this CPU with fp32, and print those that differ, crash or hang.

    python benchmarks/convolutions.py            # under ampfx
    python benchmarks/convolutions.py --plain    # torch's kernels alone

The errors are those of the result, of the input's and the weight's gradient, and of a second derivative.
ONEDNN_MAX_CPU_ISA=AVX512_CORE_BF16 or AVX512_CORE selects the kernels of an older CPU.
"""

from __future__ import annotations

import argparse
import copy
import math
import multiprocessing
import random
import signal
from typing import Any

import torch
from torch import nn

import ampfx

CHANNELS = (1, 1, 2, 3, 4, 6, 8, 9, 12, 15, 16, 17, 24, 32, 33, 48, 64, 130)
MOST_PRODUCTS = 5e7
MOST_SECONDS = 20


def draw(seed: int) -> tuple[nn.Module, list[int], bool]:
    """A layer, its input's shape, and whether that is channels-last."""
    pick = random.Random(seed).choice
    while True:
        count, groups, transposed = pick((1, 2, 2, 2, 3)), pick((1, 1, 1, 1, 2, 16)), pick(range(5)) == 0
        inputs, outputs = (1, pick((1, 2))) if groups == 16 else (pick(CHANNELS), pick(CHANNELS))
        filters = pick(((1, 2, 3, 3, 4, 5, 7), (1, 2, 3, 5, 8, 12, 16, 31, 32)))
        taps = [pick(filters) for _ in range(count)]
        stride = pick(([1] * count, [1] * count, [pick((2, 2, 3, 4))] * count, [pick((1, 2)) for _ in taps], taps))
        dilation = pick((1, 1, 1, 1, 2, 4))
        padding = [pick((0, min(1, size - 1), size // 2, (size - 1) // 2 * dilation)) for size in taps]
        spans = [dilation * (size - 1) + 1 - 2 * pad for size, pad in zip(taps, padding, strict=True)]
        sizes = [max(1, span) + pick((0, 0, 1, 2, 3, 7, 13, 31, 63)) for span in spans]
        shape = [pick((1, 2, 3, 8)), inputs * groups, *sizes]
        products = math.prod(shape) * max(outputs, 8) * math.prod(taps)
        if products < MOST_PRODUCTS and not (transposed and min(spans) < 1):
            kind = getattr(nn, f"Conv{'Transpose' * transposed}{count}d")
            layer = kind(shape[1], outputs * groups, taps, stride, padding, groups=groups, dilation=dilation)
            return layer, shape, count == 2 and pick((False, True))


def derivatives(layer: nn.Module, x: torch.Tensor) -> list[torch.Tensor]:
    x, (weight, _) = x.detach().requires_grad_(), layer.parameters()
    result = layer(x).float()
    grad = torch.randn(result.shape, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    first = torch.autograd.grad(result, (x, weight), grad, retain_graph=True)
    (slope,) = torch.autograd.grad(result, x, grad, create_graph=True)
    return [result.detach(), *first, *torch.autograd.grad(slope.float().square().sum(), weight)]


def errors(seed: int, plain: bool) -> list[float]:
    torch.manual_seed(seed)
    layer, shape, channels_last = draw(seed)
    x = torch.randn(shape).bfloat16()
    x = x.contiguous(memory_format=torch.channels_last) if channels_last else x
    half = copy.deepcopy(layer.bfloat16())
    want = derivatives(layer.float(), x.float())
    got = derivatives(half if plain else ampfx.transform(layer, "O1", capture=False)[0], x)
    return [float((one - other).norm() / (other.norm() + 1e-9)) for one, other in zip(got, want, strict=True)]


def work(seed: Any, failures: Any, options: argparse.Namespace) -> None:
    """Go on from `seed`, which the parent reads if this process dies."""
    while seed.value < options.first + options.count:
        signal.alarm(MOST_SECONDS)
        found = errors(seed.value, options.plain)
        if not all(error < 0.03 for error in found):
            print(seed.value, [round(error, 2) for error in found], *draw(seed.value), flush=True)
            failures.value += 1
        seed.value += 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--plain", action="store_true", help="without ampfx")
    parser.add_argument("--count", type=int, default=3000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    options = parser.parse_args()
    torch.set_num_threads(1)
    forks = multiprocessing.get_context("fork")
    seed, failures = forks.RawValue("q", options.first), forks.RawValue("q", 0)
    while seed.value < options.first + options.count:
        worker = forks.Process(target=work, args=(seed, failures, options))
        worker.start()
        worker.join()
        if worker.exitcode:
            print(seed.value, f"ended with {worker.exitcode}", *draw(seed.value), flush=True)
            failures.value += 1
            seed.value += 1
    print(f"{failures.value} of {options.count} failed")


if __name__ == "__main__":
    main()
