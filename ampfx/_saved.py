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
from ampfx.masters._master_weight import Master
from ampfx.model._method_wrapper import Entry
from ampfx.model._model_state import Installation
from ampfx.model._module_state import Override, Site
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


def load_model(version: int, options: dict[str, Any], scaler: Scaler) -> Installation:
    _check(version)
    values: dict[str, Any] = {
        name: frozenset(value) if isinstance(value, list) else value for name, value in options.items()
    }
    return Installation(Options(**values), scaler)


def load_site(
    version: int,
    module: torch.nn.Module,
    model: Installation,
    fp32_reason: str | None,
    is_root: bool,
    masters: dict[str, Master],
    attached: bool,
) -> Site:
    _check(version)
    site = Site(module, model, fp32_reason, is_root, masters)
    if not attached:
        site.retire()
    return site


def load_master(version: int, param: torch.nn.Parameter, exact: bool, rest: torch.Tensor | None) -> Master:
    _check(version)
    return Master(param, exact, rest)


def load_entry(version: int, site: Site, name: str, inner: Callable[..., Any] | None) -> Entry:
    _check(version)
    return Entry(site, name, inner)


def load_override(version: int, site: Site, name: str, inner: Callable[..., Any] | None) -> Override:
    _check(version)
    return Override(site, name, inner)
