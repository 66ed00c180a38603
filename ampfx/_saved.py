"""The names that a pickled model refers to. They, and the arguments of each version, must never change.

A pickle of a transformed model holds calls of these functions, and of nothing else in ampfx but `ampfx.Scaler`.
Each takes the format's version first. A change of format adds a version, and a fixture under tests/fixtures.
"""

from __future__ import annotations

import copyreg
import glob
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch

from ampfx._errors import ArgumentError
from ampfx.inspection._model_copy import options_of
from ampfx.masters._master_weight import MasterWeight
from ampfx.model._method_wrapper import MethodWrapper
from ampfx.model._model_state import ModelState
from ampfx.model._module_state import ModuleState, state_of
from ampfx.model._options import Options
from ampfx.model._overrides import ModuleOverride
from ampfx.model._transform import transform
from ampfx.optim._ranks import is_inside_ddp
from ampfx.optim._scaler import Scaler

_VERSION = 3
"""Version 1 lacks the options `lazy_logits`, `activation_memory` and `fp8`, and version 2 the last of them."""


def _check(version: int) -> None:
    if version not in range(1, _VERSION + 1):
        raise ArgumentError(
            f"This ampfx reads pickled models up to version {_VERSION}, but got version {version!r}. Upgrade ampfx."
        )


def _options_to_dict(options: Options) -> dict[str, Any]:
    """Each field by name, so that a new option cannot change the format unnoticed."""
    return {
        "level": options.level,
        "dtype": options.dtype,
        "allow": sorted(options.allow),
        "deny": sorted(options.deny),
        "keep_batchnorm_fp32": options.keep_batchnorm_fp32,
        "master_weights": options.master_weights,
        "output_dtype": options.output_dtype,
        "backend": options.backend,
        "capture": options.capture,
        "disable_passes": sorted(options.disable_passes),
        "lazy_logits": options.lazy_logits,
        "activation_memory": options.activation_memory,
        "fp8": options.fp8,
    }


def load_model(version: int, options: dict[str, Any], scaler: Scaler) -> ModelState:
    _check(version)
    sets: dict[str, Any] = {name: frozenset(options[name]) for name in ("allow", "deny", "disable_passes")}
    model = ModelState(Options(**options | sets), scaler)
    model.at_first_call = _run_parts_at_o1 if model.options.half_weights else None
    return model


def _run_parts_at_o1(model: ModelState) -> None:
    """A part that was pickled without its root may now serve a plain model, which cannot take half tensors from it."""
    modules = list(model.modules())
    if any(state.is_root for state in filter(None, map(state_of, modules))) or any(map(is_inside_ddp, modules[:1])):
        return
    children = {child for module in modules for child in module.children()}
    names = "dtype", "output_dtype", "backend", "lazy_logits", "activation_memory"
    for part in (module for module in modules if module not in children):
        options = options_of(part) | {name: getattr(model.options, name) for name in names}
        options["keep_fp32"] = list(map(glob.escape, options["keep_fp32"]))
        transform(part, "O1", scaler=model.scaler, **options)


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
    state = ModuleState(module, model, fp32_reason, is_root)
    for master in masters.values():
        model.watch(master)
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


def _save_with(kind: type, load: Callable[..., Any], arguments: Callable[[Any], tuple[Any, ...]]) -> None:
    """For pickle and `copy`. A `__reduce__` would do the same, but would make each class import this module."""
    copyreg.pickle(kind, lambda value: (load, (_VERSION, *arguments(value))))


_save_with(ModelState, load_model, lambda model: (_options_to_dict(model.options), model.scaler))
_save_with(
    ModuleState,
    load_site,
    lambda own: (own.module, own.model, own.fp32_reason, own.is_root, own.records_to_save(), own.attached),
)
_save_with(MasterWeight, load_master, attrgetter("param", "exact", "low_bits"))
_save_with(MethodWrapper, load_entry, attrgetter("state", "name", "inner"))
_save_with(ModuleOverride, load_override, attrgetter("state", "name", "inner"))
