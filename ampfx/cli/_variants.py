"""The ways to train that the benchmark compares. A step is forward, backward, clipping to 1.0, AdamW and zero_grad.

This file alone uses `torch.autocast`, as the peer that ampfx is measured against.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import ampfx

PEER = "autocast"
DEFAULT = ("fp32", PEER, "autocast-compiled", "O0", "O1", "O2", "O3")
TORCHS_OWN = ("fp32", "fp32-compiled", PEER, "autocast-compiled")
ALL = (*DEFAULT, "fp32-compiled", "O1-compiled", "O2-compiled", "O1-inductor", "O2-inductor", "O3-inductor")
QUICK = ("fp32", PEER, "O1", "O2")
WITHOUT = " without "

Loss = Callable[[nn.Module], torch.Tensor]


class Torch:
    """Plain torch at its fastest: foreach clipping and fused AdamW, with GradScaler for fp16."""

    def __init__(self, name: str, model: nn.Module, loss: Loss, device: str, dtype: torch.dtype) -> None:
        self.model, self._loss = model, loss
        self._call: Any = torch.compile(model) if name.endswith("compiled") else model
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
    """A training step under ampfx, at the level and with the backend and passes that its name gives."""

    def __init__(self, name: str, model: nn.Module, loss: Loss, device: str, dtype: torch.dtype) -> None:
        name, *disabled = name.split(WITHOUT)
        level, _, backend = name.partition("-")
        is_outer = backend == "compiled"
        backend = backend if backend and not is_outer else "eager"
        self.model, self._scaler = ampfx.transform(model, level, dtype=dtype, backend=backend, disable_passes=disabled)
        self._call: Any = torch.compile(model) if is_outer else model
        self._loss = loss
        self._optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def backward(self) -> None:
        self._scaler.backward(self._loss(self._call))

    def step(self) -> None:
        self.backward()
        self._scaler.step(self._optimizer, max_grad_norm=1.0)
        self._optimizer.zero_grad()


Variant = Torch | Ampfx


def make(name: str, model: nn.Module, loss: Loss, device: str, dtype: torch.dtype) -> Variant:
    return (Ampfx if name.startswith("O") else Torch)(name, ampfx.restore(copy.deepcopy(model)), loss, device, dtype)
