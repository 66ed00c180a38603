"""Train a small batchnorm CNN on scikit-learn's digits, in fp32 and in mixed precision.

    python examples/digits_cnn.py --device cuda

The fp16 runs start from a loss scale that is far too high and raise it often, so they overflow, skip and recover.
The digits are from the UCI repository's "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak.
"""

from __future__ import annotations

import argparse
import statistics
from typing import NamedTuple

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import ampfx

EPOCHS, BATCH, HELD_OUT = 12, 64, 517


class Result(NamedTuple):
    accuracy: float
    skipped: list[int]
    """The numbers of the steps that overflowed."""
    losses: list[float]


def build() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(128, 10)),
    )


def train(
    level: str | None, dtype: str | None = None, device: str = "cpu", epochs: int = EPOCHS, *, overflows: bool = True
) -> Result:
    """With no level, in plain torch. `overflows` gives fp16 its scale that is too high."""
    digits = load_digits()
    images, labels = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16, torch.tensor(digits.target)
    images, labels = images.to(device), labels.to(device)
    generator = torch.Generator().manual_seed(0)
    held_out, training = torch.randperm(len(labels), generator=generator).split([HELD_OUT, len(labels) - HELD_OUT])

    model, scaler = build().to(device), None
    if level is not None:
        reckless = ampfx.Scaler(init_scale=2**24, growth_interval=10) if dtype == "fp16" and overflows else None
        model, scaler = ampfx.transform(model, level, dtype=dtype, scaler=reckless)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=1e-4)
    batches = [
        batch
        for _ in range(epochs)
        for batch in training[torch.randperm(len(training), generator=generator)].split(BATCH)
    ]
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    skipped, losses = [], []
    for number, batch in enumerate(batches):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images[batch]), labels[batch])
        losses.append(loss.detach())
        if scaler is None:
            loss.backward()
            optimizer.step()
        else:
            scaler.backward(loss)
            if scaler.step(optimizer).skipped:
                skipped.append(number)
        scheduler.step()
    with torch.no_grad():
        correct = model.eval()(images[held_out]).argmax(1) == labels[held_out]
    return Result(100 * correct.float().mean().item(), skipped, torch.stack(losses).tolist())


def describe(result: Result) -> str:
    return f"{result.accuracy:.1f}%  loss {statistics.mean(result.losses[-20:]):.4f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--levels", nargs="+", choices=["O1", "O2", "O3"], default=["O1", "O2", "O3"])
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, but torch finds none; use --device cpu")
    print(f"fp32     {describe(train(None))}  on the CPU")
    for level in options.levels:
        for dtype in ("bf16", "fp16"):
            result = train(level, dtype, options.device)
            print(f"{level} {dtype}  {describe(result)}  on {options.device}, {len(result.skipped)} steps skipped")


if __name__ == "__main__":
    main()
