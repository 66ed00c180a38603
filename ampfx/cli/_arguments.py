"""The arguments that name `transform`'s options."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from ampfx.kernels.layers.linear._fp8 import RECIPES
from ampfx.model._options import parse_share
from ampfx.tuning._variants import WITH, WITHOUT


def add_fp8_argument(parser: argparse.ArgumentParser, start: str) -> None:
    parser.add_argument("--fp8", nargs="?", const=RECIPES[0], choices=RECIPES, help=f"{start} FP8 (default: %(const)s)")


def add_option_arguments(parser: argparse.ArgumentParser, *, has_step: bool) -> None:
    start = "also run O1 to O3 with" if has_step else "transform with"
    add_fp8_argument(parser, start)
    parser.add_argument("--lazy-logits", action="store_true", help=f"{start} lazy_logits=True")
    parser.add_argument("--skip-padding", action="store_true", help=f"{start} skip_padding=True")
    parser.add_argument("--half-weights", action="store_true", help=f"{start} master_weights=False")
    parser.add_argument("--activation-memory", type=float, default=1.0, metavar="SHARE", help=f"{start} this share")
    if has_step:
        parser.add_argument("--adamw-8bit", action="store_true", help=f"{start} AdamW8bit")


def with_options(names: Sequence[str], options: argparse.Namespace) -> list[str]:
    """The variants, and then each of ampfx's once more with all the options that were given."""
    share = parse_share(options.activation_memory)
    asked = {
        "AdamW8bit": options.adamw_8bit,
        "lazy_logits": options.lazy_logits,
        "skip_padding": options.skip_padding,
        "master_weights=False": options.half_weights,
        f"activation_memory={share}": share < 1,
        f"fp8={options.fp8}": options.fp8,
    }
    extras = ", ".join(name for name, is_given in asked.items() if is_given)
    levels = [name for name in names if name.startswith(("O1", "O2", "O3")) and WITHOUT not in name]
    return [*names, *(f"{name}{WITH}{extras}" for name in levels if extras)]
