"""Compare ampfx's levels with fp32 and with torch.autocast, eager and compiled.

    python benchmarks/run.py                     # the five workloads
    python benchmarks/run.py bert my_model.py:build --variants autocast O2

Your own factory takes no argument and returns (model, loss), where loss(model) runs one batch and returns a scalar.
It is called with --device as torch's default device. speed.py has full-size models for a GPU.
"""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ampfx
from ampfx.cli import _bench, _factory, _main
from ampfx.tuning import _variants

SUITES = {
    "five": ("mlp", "resnet18", "bert", "gpt2", "llama"),
    "other": ("mobilenet", "vit", "encoder", "gptj", "qwen_eager"),
    "padded": ("padded_llama", "padded_bert"),
}
BUILT_IN = {
    "workloads": SUITES["five"],
    "more_workloads": (*SUITES["other"], *SUITES["padded"], "masked_bert", "tiny", "tiny_wide"),
}


def find_factory(name: str, built_in: dict[str, tuple[str, ...]] = BUILT_IN) -> Callable[[], Any]:
    """`built_in` has the workloads of each module. The first that has this one gives it."""
    for module, names in built_in.items():
        if name in names:
            return getattr(importlib.import_module(module), name)
    if ":" not in name:
        known = ", ".join(dict.fromkeys(each for names in built_in.values() for each in names))
        raise SystemExit(f"A workload is one of {known}, file.py:factory or package.module:factory, but got {name!r}.")
    return _factory.find_factory(name)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", help="of workloads.py or more_workloads.py, or your own factory")
    parser.add_argument("--suite", choices=SUITES, default="five", help="the workloads, if none is named")
    _main.add_machine_arguments(parser)
    _bench.add_arguments(parser)
    parser.set_defaults(dtype="bf16", out=Path("benchmark-results"))
    options = parser.parse_args(argv)
    try:
        _main.check_device(options)
        factories = {name: find_factory(name) for name in options.workloads or SUITES[options.suite]}
        return _bench.bench(factories, options, _variants.DEFAULT)
    except ampfx.AmpfxError as error:
        if options.traceback:
            raise
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    sys.exit(main())
