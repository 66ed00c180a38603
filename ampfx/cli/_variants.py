"""The ways to train that the benchmark compares. A step is forward, backward, clipping to 1.0, AdamW and zero_grad.

This file alone uses `torch.autocast`, as the peer that ampfx is measured against.
"""

from __future__ import annotations

import argparse
import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

import ampfx
from ampfx.kernels.layers.linear._fp8 import RECIPES
from ampfx.model._options import parse_share
from ampfx.optimizers import AdamW8bit

PEER = "autocast"
DEFAULT = ("fp32", PEER, "autocast-compiled", "O0", "O1", "O2", "O3")
TORCHS_OWN = ("fp32", "fp32-compiled", PEER, "autocast-compiled", "autocast-reduce-overhead")
_COMPILED = ("O1-compiled", "O2-compiled", "O1-inductor", "O2-inductor", "O3-inductor", "O2-reduce-overhead")
ALL = tuple(dict.fromkeys((*DEFAULT, *TORCHS_OWN, *_COMPILED, "O1-graphed", "O2-graphed", "O2-compiled-graphed")))
"""A graphed variant's step is under `ampfx.cuda_graph`."""
_MODES = {"compiled": None, "reduce-overhead": "reduce-overhead"}
QUICK = ("fp32", PEER, "O1", "O2")
WITH, WITHOUT = " with ", " without "

Loss = Callable[[nn.Module], torch.Tensor]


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


def base_of(name: str) -> str:
    """The variant that this one is a change of."""
    return name.partition(WITH)[0].partition(WITHOUT)[0]


def _compiled(model: nn.Module, how: str) -> Any:
    return torch.compile(model, mode=_MODES[how]) if how in _MODES else model


class Torch:
    """Plain torch at its fastest: foreach clipping and fused AdamW, with GradScaler for fp16."""

    def __init__(self, name: str, model: nn.Module, loss: Loss, device: str, dtype: torch.dtype) -> None:
        self.model, self._loss = model, loss
        self._call: Any = _compiled(model, name.partition("-")[2])
        self._autocast = torch.autocast(device, dtype, enabled=name.startswith(PEER))
        self._scaler = torch.amp.GradScaler(device, enabled=name.startswith(PEER) and dtype is torch.float16)
        self._params = list(model.parameters())
        self._optimizer = torch.optim.AdamW(self._params, lr=1e-4, fused=True)

    def backward(self) -> None:
        with self._autocast:
            loss = self._loss(self._call)
        self._scaler.scale(loss).backward()
        self._scaler.unscale_(self._optimizer)

    def step(self) -> None:
        self.backward()
        nn.utils.clip_grad_norm_(self._params, 1.0, foreach=True)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()


class Ampfx:
    """A training step under ampfx, at the level and with the backend, passes and options that its name gives."""

    def __init__(self, name: str, model: nn.Module, loss: Loss, device: str, dtype: torch.dtype) -> None:
        name, _, extras = name.partition(WITH)
        name, *disabled = name.split(WITHOUT)
        given = {key: value for key, _, value in (each.partition("=") for each in extras.split(", "))}
        options: dict[str, Any] = {
            "disable_passes": disabled,
            "lazy_logits": "lazy_logits" in given,
            "skip_padding": "skip_padding" in given,
            "master_weights": False if "master_weights" in given else None,
            "activation_memory": float(given.get("activation_memory", 1)),
            "fp8": given.get("fp8", False),
        }
        level, _, how = name.removesuffix("-graphed").partition("-")
        backend = how if how and how not in _MODES else "eager"
        self.model, self._scaler = ampfx.transform(model, level, dtype=dtype, backend=backend, **options)
        self._call: Any = _compiled(model, how)
        if name.endswith("-graphed"):
            vars(self)["step"] = ampfx.cuda_graph(self.step)
        self._loss = loss
        self._optimizer = (AdamW8bit if "AdamW8bit" in given else torch.optim.AdamW)(model.parameters(), lr=1e-4)

    def backward(self) -> None:
        self._scaler.backward(self._loss(self._call))

    def step(self) -> None:
        self.backward()
        self._scaler.step(self._optimizer, max_grad_norm=1.0)
        self._optimizer.zero_grad()


Variant = Torch | Ampfx


def make(name: str, model: nn.Module, loss: Loss, device: str, dtype: torch.dtype) -> Variant:
    return (Ampfx if name.startswith("O") else Torch)(name, ampfx.restore(copy.deepcopy(model)), loss, device, dtype)
