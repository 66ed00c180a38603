"""A copy of a model to experiment on, and its transformation with the original's options."""

from __future__ import annotations

import contextlib
import copy
import re
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ampfx._errors import ArgumentError
from ampfx._torch.tensors import tree_map
from ampfx.model._attach import ModuleOverride
from ampfx.model._keep_fp32 import NAMED
from ampfx.model._method_wrapper import MethodWrapper
from ampfx.model._model_state import ModelState, ModuleState, state_of
from ampfx.optim._ranks import is_sharded

_PLAIN = (type(None), bool, int, float, str, torch.nn.Module)


def model_states_of(root: torch.nn.Module, caller: str) -> list[ModelState]:
    found = list(dict.fromkeys(state.model for state in map(state_of, root.modules()) if state is not None))
    if not found:
        raise ArgumentError(
            f"{caller} shows what transform did, but this {type(root).__name__} has not been transformed. "
            "Call ampfx.transform(model) first."
        )
    return found


def options_of(root: torch.nn.Module) -> dict[str, Any]:
    """The keywords of `transform` that say which ops are half, as this model has them; none if it is plain."""
    state = state_of(root)
    if state is None:
        return {}
    options = state.model.options
    kept: list[str] = []
    for name, module in root.named_modules():
        own = state_of(module)
        if own is not None and own.fp32_reason == NAMED and not any(is_inside(name, outer) for outer in kept):
            kept.append(name)
    return {
        "keep_fp32": kept,
        **{name: getattr(options, name) for name in ("allow", "deny", "disable_passes", "capture", "fp8")},
    }


def is_inside(name: str, outer: str) -> bool:
    """Whether one module is another, or part of it, by their names."""
    return not outer or name == outer or name.startswith(outer + ".")


def copy_of_model(root: torch.nn.Module, caller: str) -> torch.nn.Module:
    """A deep copy. It shares the attributes that cannot be copied, such as locks and computed tensors."""
    if any(map(is_sharded, root.parameters())):
        raise ArgumentError(
            f"{caller} works on a copy of the model, but this one is sharded. Pass it before FSDP2 does."
        )
    with contextlib.suppress(Exception):
        return copy.deepcopy(root)
    memo: dict[int, Any] = {}
    for module in root.modules():
        for value in (*vars(module).values(), *module.buffers(recurse=False)):
            if isinstance(value, torch.Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    known = {id(each): each for each in (*root.modules(), *root.parameters(), *root.buffers())} | memo
    for value in (value for module in root.modules() for value in vars(module).values()):
        # A copy of one of our own objects would claim the original's weights as its own.
        if isinstance(value, (ModuleState, MethodWrapper, ModuleOverride, *_PLAIN)):
            continue
        try:
            copy.deepcopy(value, dict(known))
        except Exception:  # Whatever it is, it holds no weight: those are known.
            memo[id(value)] = value
    return copy.deepcopy(root, memo)


def fresh_inputs(inputs: Any) -> Any:
    """The inputs with their tensors copied, so that neither a write nor a backward reaches the caller's."""

    def fresh(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return value.detach().requires_grad_(value.requires_grad).clone()

    return tree_map(fresh, inputs)


def modules_that_drop(rows: Iterable[Any]) -> set[str]:
    """The names of those whose ops in a plan may draw a dropout mask."""
    return {row.module for row in rows if re.search("dropout|bernoulli|attention|lstm|gru|rnn", row.op)}


def switch_off_dropout(model: torch.nn.Module, names: Iterable[str]) -> contextlib.ExitStack:
    """Leaving the result as a context undoes it. cuDNN's RNNs have no backward in eval mode, and so get a rate of 0."""
    undo = contextlib.ExitStack()
    for module in map(model.get_submodule, names):
        name, value = ("dropout", 0.0) if isinstance(module, torch.nn.RNNBase) else ("training", False)
        undo.callback(setattr, module, name, getattr(module, name))
        setattr(module, name, value)
    return undo


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """A copy's warnings would repeat the model's own."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "ampfx:")
        yield
