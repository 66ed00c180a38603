"""The names that a pickled model refers to. They, and the arguments of each version, must never change.

A pickle of a transformed model holds calls of these functions, and of nothing else in ampfx but `ampfx.Scaler`.
Each takes the format's version first. A change of format adds a version, and a fixture under tests/fixtures.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from ampfx._errors import ArgumentError
from ampfx.masters._master_weight import MasterWeight
from ampfx.model._method_wrapper import MethodWrapper
from ampfx.model._model_state import ModelState
from ampfx.model._module_state import ModuleOverride, ModuleState
from ampfx.model._options import Options
from ampfx.training._scaler import Scaler


def _check(version: int) -> None:
    if version != 1:
        raise ArgumentError(
            f"This ampfx reads pickled models of version 1, but got version {version!r}. Upgrade ampfx."
        )


def options_to_dict(options: Options) -> dict[str, Any]:
    values = {field.name: getattr(options, field.name) for field in dataclasses.fields(options)}
    return {name: sorted(value) if isinstance(value, frozenset) else value for name, value in values.items()}


def load_model(version: int, options: dict[str, Any], scaler: Scaler) -> ModelState:
    _check(version)
    values: dict[str, Any] = {
        name: frozenset(value) if isinstance(value, list) else value for name, value in options.items()
    }
    return ModelState(Options(**values), scaler)


def load_site(
    version: int,
    module: torch.nn.Module,
    model: ModelState,
    fp32_reason: str | None,
    is_root: bool,
    masters: dict[str, MasterWeight],
    attached: bool,
) -> ModuleState:
    _check(version)
    state = ModuleState(module, model, fp32_reason, is_root, masters)
    if not attached:
        state.retire()
    return state


def load_master(version: int, param: torch.nn.Parameter, exact: bool, low_bits: torch.Tensor | None) -> MasterWeight:
    _check(version)
    return MasterWeight(param, exact, low_bits)


def load_entry(version: int, state: ModuleState, name: str, inner: Callable[..., Any] | None) -> MethodWrapper:
    _check(version)
    return MethodWrapper(state, name, inner)


def load_override(version: int, state: ModuleState, name: str, inner: Callable[..., Any] | None) -> ModuleOverride:
    _check(version)
    return ModuleOverride(state, name, inner)
