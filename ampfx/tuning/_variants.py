"""The ways to train that are timed. A step is forward, backward, clipping to 1.0, AdamW and zero_grad.

This file alone uses `torch.autocast`, as the peer that ampfx is measured against.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ampfx.inspection._model_copy import copy_of_model
from ampfx.model._transform import restore, transform
from ampfx.optim._adamw_8bit import AdamW8bit
from ampfx.replay._decorator import cuda_graph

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


def base_of(name: str) -> str:
    """The variant that this one is a change of."""
    return name.partition(WITH)[0].partition(WITHOUT)[0]


def options_in(name: str) -> dict[str, Any]:
    """The keywords of `transform` that one of ampfx's variants names, as in "O2-inductor with lazy_logits"."""
    name, _, extras = name.partition(WITH)
    name, *disabled = name.split(WITHOUT)
    level, _, how = name.removesuffix("-graphed").partition("-")
    options: dict[str, Any] = {"level": level, "backend": how not in _MODES and how, "disable_passes": disabled}
    options = {key: value for key, value in options.items() if value}
    for key, _, value in (each.partition("=") for each in extras.split(", ") if each not in ("", "AdamW8bit")):
        options[key] = value if key == "fp8" else ast.literal_eval(value or "True")
    return options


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

    def _backward(self) -> None:
        with self._autocast:
            loss = self._loss(self._call)
        self._scaler.scale(loss).backward()
        self._scaler.unscale_(self._optimizer)

    def backward(self) -> None:
        self._backward()
        self._scaler.update()

    def step(self) -> None:
        self._backward()
        nn.utils.clip_grad_norm_(self._params, 1.0, foreach=True)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()


class Ampfx:
    """A training step under ampfx, with the options that its name gives, and these others."""

    def __init__(self, name: str, model: nn.Module, loss: Loss, dtype: torch.dtype, **others: Any) -> None:
        self.model, self._scaler = transform(model, dtype=dtype, **others | options_in(name))
        self._call: Any = _compiled(model, base_of(name).removesuffix("-graphed").partition("-")[2])
        if "-graphed" in name:
            vars(self)["step"] = cuda_graph(self.step)
        self._loss = loss
        self._optimizer = (AdamW8bit if "AdamW8bit" in name else torch.optim.AdamW)(model.parameters(), lr=1e-4)

    def backward(self) -> None:
        self._scaler.backward(self._loss(self._call))

    def step(self) -> None:
        self.backward()
        self._scaler.step(self._optimizer, max_grad_norm=1.0)
        self._optimizer.zero_grad()


Variant = Torch | Ampfx


def is_peer(name: str) -> bool:
    return not name.startswith("O")


def plain_copy(model: nn.Module) -> nn.Module:
    return restore(copy_of_model(model, "Timing"))


def make(name: str, model: nn.Module, loss: Loss, device: str, dtype: torch.dtype, **options: Any) -> Variant:
    own = plain_copy(model)
    return Torch(name, own, loss, device, dtype) if is_peer(name) else Ampfx(name, own, loss, dtype, **options)
