"""Compare ampfx's levels with fp32 and with torch.autocast, eager and compiled.

    python benchmarks/run.py                     # the five workloads
    python benchmarks/run.py --suite full        # full-size models, for a GPU with 80 GB
    python benchmarks/run.py bert my_model.py:build --variants autocast O2

Your own factory takes no argument and returns (model, loss), where loss(model) runs one batch and returns a scalar.
It is called with --device as torch's default device.
"""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ampfx
from ampfx.cli import _bench, _factory, _main, _variants

SUITES = {
    "five": ("mlp", "resnet18", "bert", "gpt2", "llama"),
    "other": ("mobilenet", "vit", "encoder", "gptj", "qwen_eager"),
    "full": ("resnet50", "bert_base", "gpt2_124m", "llama_1b"),
}
BUILT_IN = (*(name for suite in SUITES.values() for name in suite), "tiny", "tiny_wide", "llama_wide")
# All variants are in memory at once, and 80 GB holds three of a billion parameters.
FULL_SIZE_VARIANTS = ("autocast", "autocast-compiled", "O2")


def find_factory(name: str) -> Callable[[], Any]:
    if name in BUILT_IN:
        return getattr(importlib.import_module("workloads" if name in SUITES["five"] else "more_workloads"), name)
    if ":" not in name:
        raise SystemExit(
            f"A workload is one of {', '.join(BUILT_IN)}, file.py:factory or package.module:factory, but got {name!r}."
        )
    return _factory.find_factory(name)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", help=f"{', '.join(BUILT_IN)}, or your own factory")
    parser.add_argument("--suite", choices=SUITES, default="five", help="the workloads, if none is named")
    _main.add_machine_arguments(parser)
    _bench.add_arguments(parser)
    parser.set_defaults(dtype="bf16", out=Path("benchmark-results"))
    options = parser.parse_args(argv)
    try:
        _main.check_device(options)
        factories = {name: find_factory(name) for name in options.workloads or SUITES[options.suite]}
        return _bench.bench(factories, options, FULL_SIZE_VARIANTS if options.suite == "full" else _variants.DEFAULT)
    except ampfx.AmpfxError as error:
        if options.traceback:
            raise
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    sys.exit(main())
