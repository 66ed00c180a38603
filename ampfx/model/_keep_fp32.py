"""Which modules and weights stay in fp32, and why."""

from __future__ import annotations

import fnmatch
from typing import Any

import torch
from torch.nn.utils.parametrize import ParametrizationList

from ampfx._errors import ArgumentError, ArgumentTypeError, brief, nearest, warn
from ampfx._torch.modules import BatchNorm, has_forward_pre_hooks, unwrap_model
from ampfx.model._options import Options, as_list

NAMED = "keep_fp32 names its module"


def fp32_modules(model: torch.nn.Module, keep_fp32: object) -> dict[torch.nn.Module, str]:
    """The modules whose weights and ops stay fp32."""
    named = list(model.named_modules(remove_duplicate=False))
    inner = unwrap_model(model)
    if inner is not model:
        named += inner.named_modules(remove_duplicate=False)
    reasons: dict[torch.nn.Module, str] = {}
    for entry in as_list("keep_fp32", keep_fp32):
        for module in _matches(entry, named):
            reasons |= dict.fromkeys(module.modules(), NAMED)
    for _, module in named:
        if isinstance(module, ParametrizationList):
            reasons = dict.fromkeys(module.modules(), "it is a parametrization, which computes a weight") | reasons
        elif isinstance(module, torch.jit.ScriptModule):
            reasons.setdefault(module, "it is TorchScript, whose ops ampfx cannot reach")
    return reasons


def _matches(entry: Any, named: list[tuple[str, torch.nn.Module]]) -> list[torch.nn.Module]:
    if isinstance(entry, str):
        found = [module for name, module in named if name == entry or fnmatch.fnmatchcase(name, entry)]
        if not found:
            offer = nearest(entry, [name for name, _ in named if name]) or 'The model has no submodules; "" names it.'
            raise ArgumentError(f"Each name in keep_fp32 must match a module, but {entry!r} matches none. {offer}")
    elif isinstance(entry, type) and issubclass(entry, torch.nn.Module):
        found = [module for _, module in named if isinstance(module, entry)]
        if not found:
            warn(f"keep_fp32 names the type {entry.__name__}, but the model has no such module.")
    else:
        found = [module for _, module in named if module is entry]
        if not found:
            raise ArgumentTypeError(
                f"keep_fp32 takes the model's modules by name, glob or type, but got {brief(entry)}. "
                'Use a name from model.named_modules(), such as "head"; for an op, use deny.'
            )
    return found


def keeps_fp32_weights(module: torch.nn.Module, options: Options) -> bool:
    """Whether a module that runs by the lists still keeps its own weights in fp32."""
    if isinstance(module, BatchNorm):
        return options.keep_batchnorm_fp32
    # A hook such as spectral_norm's or prune's computes the weight, in part outside the scope.
    computed = any(isinstance(value, torch.Tensor) for value in vars(module).values())
    return computed and has_forward_pre_hooks(module)
