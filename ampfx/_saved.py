"""The names that a pickled model refers to. They, and the arguments of each version, must never change.

A pickle of a transformed model holds calls of these functions, and of nothing else in ampfx but `ampfx.Scaler`.
Each takes the format's version first. A change of format adds a version, and a fixture under tests/fixtures.
"""

from __future__ import annotations

import copyreg
import functools
import glob
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch

from ampfx._dtypes import BF16, FP32, HALF
from ampfx._errors import ArgumentError
from ampfx._torch.modules import running_ddp
from ampfx.inspection._model_copy import options_of
from ampfx.model._attach import ModuleOverride
from ampfx.model._method_wrapper import MethodWrapper
from ampfx.model._model_state import ModelState, ModuleState, state_of
from ampfx.model._options import Options
from ampfx.model._transform import transform
from ampfx.optim._half_weights import set_data
from ampfx.optim._scaler import Scaler
from ampfx.passes._pipeline import OPTIONAL
from ampfx.rules._marks import is_wide, mark_wide

_VERSION = 5
"""The options `lazy_logits` and `activation_memory` came with version 2, `fp8` with 3, and `skip_padding` with 5.

Up to version 3, master weights were half parameters with their low bits beside them, which `load_master` joins.
"""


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
        "skip_padding": options.skip_padding,
    }


def load_model(version: int, options: dict[str, Any], scaler: Scaler) -> ModelState:
    _check(version)
    sets: dict[str, Any] = {name: frozenset(options[name]) for name in ("allow", "deny", "disable_passes")}
    if version <= 3:
        sets["disable_passes"] = sets["disable_passes"].intersection(OPTIONAL)
        options = options | {"master_weights": options["master_weights"] or options["level"] in ("O0", "O1")}
    model = ModelState(Options(**options | sets), scaler)
    if model.has_half_weights or model.options.narrows_weights:
        model.at_first_call.append(functools.partial(_run_parts_at_o1, model))
    return model


def _run_parts_at_o1(model: ModelState) -> None:
    """A part that was pickled without its root may now serve a plain model, which cannot take half tensors from it."""
    modules = list(model.modules())
    if any(state.is_root for state in filter(None, map(state_of, modules))) or running_ddp() is not None:
        return
    children = {child for module in modules for child in module.children()}
    names = "dtype", "output_dtype", "backend", "lazy_logits", "activation_memory", "skip_padding"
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
    weights: Any,
    attached: bool,
) -> ModuleState:
    """`weights` are the module's wide ones. Up to version 3 they were its half ones, by name."""
    _check(version)
    state = ModuleState(module, model, fp32_reason, is_root)
    if version > 3:
        mark_wide(weights)
    elif model.options.narrows_weights:
        model.at_first_call.append(functools.partial(_mark_others_wide, module, set(weights.values())))
    if not attached:
        state.retire()
    return state


def _mark_others_wide(module: torch.nn.Module, halves: set[torch.Tensor]) -> None:
    """The module has no parameters yet when its state is loaded."""
    mark_wide(param for param in module.parameters(recurse=False) if param not in halves)


def load_master(version: int, param: torch.nn.Parameter, exact: bool, low_bits: torch.Tensor | None) -> torch.Tensor:
    """Give a half weight of version 3 or less the fp32 value that it stood for. A frozen base stays as it is."""
    _check(version)
    if not (exact and param.dtype in HALF and (param.requires_grad or low_bits is not None)):
        return param
    weight = param.detach()
    value = weight.float()
    if low_bits is not None and low_bits.ndim == weight.ndim:  # The weight may have been resized, or edited by hand.
        shared = tuple(slice(min(sizes)) for sizes in zip(weight.shape, low_bits.shape, strict=True))
        high, low = weight[shared], low_bits[shared].to(weight.device)
        if low.dtype is FP32:  # The whole master, which counts while it still rounds to the weight.
            value[shared] = torch.where(low.to(high.dtype) == high, low, high.float())
        elif high.dtype is BF16:  # 16 signed bits to add to those of an ordinary number.
            value.view(torch.int32)[shared] += low * (high.isfinite() & (high != 0))
    set_data(param, value)
    return param


def load_entry(version: int, state: ModuleState, name: str, inner: Callable[..., Any] | None) -> MethodWrapper:
    _check(version)
    return MethodWrapper(state, name, inner)


def load_override(version: int, state: ModuleState, name: str, inner: Callable[..., Any] | None) -> ModuleOverride:
    _check(version)
    return ModuleOverride(state, name, inner)


def _wide_weights_of(module: torch.nn.Module) -> list[torch.Tensor]:
    return list(filter(is_wide, module.parameters(recurse=False)))


def _save_with(kind: type, load: Callable[..., Any], arguments: Callable[[Any], tuple[Any, ...]]) -> None:
    """For pickle and `copy`. A `__reduce__` would do the same, but would make each class import this module."""
    copyreg.pickle(kind, lambda value: (load, (_VERSION, *arguments(value))))


_save_with(ModelState, load_model, lambda model: (_options_to_dict(model.options), model.scaler))
_save_with(
    ModuleState,
    load_site,
    lambda own: (own.module, own.model, own.fp32_reason, own.is_root, _wide_weights_of(own.module), own.attached),
)
_save_with(MethodWrapper, load_entry, attrgetter("state", "name", "inner"))
_save_with(ModuleOverride, load_override, attrgetter("state", "name", "inner"))
