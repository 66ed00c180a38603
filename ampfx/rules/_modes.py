"""The scope's place on torch's stack of function modes, and its dealings with autocast.

All of a scope's state is on that stack. torch keeps it for each thread and restores it after each autograd node, so
nothing is left behind by an exception.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import TracebackType
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from ampfx._dtypes import FP32
from ampfx._torch.dynamo import allow_side_effects, captured_below, dynamo_is_watching, never_captured
from ampfx._torch.modes import (
    autocast_depth,
    autocast_devices,
    count_function_modes,
    function_modes,
    pop_function_mode,
    push_function_mode,
)
from ampfx.rules._policy import fp32_key

AUTHORS_REGION = "its author turned autocast off here, or to fp32"
AUTHORS_FUNCTION = "its Function asks for fp32 with custom_fwd"

_Function = TypeVar("_Function", bound=Callable[..., Any])


class BaseScope(TorchFunctionMode):
    """The base class of the scope, by which the layers below `capture` find it among the function modes."""

    def forget_casts(self) -> None:
        raise NotImplementedError


@never_captured
def current_scope() -> Any:
    for mode in function_modes():
        if isinstance(mode, BaseScope):
            return mode
    return None


class only_scope:  # noqa: N801
    """A context manager within which this scope is the only one, or there is none. Other modes stay."""

    @never_captured
    def __init__(self, scope: BaseScope | None) -> None:
        self._scope = scope
        self._before: list[Any] = []

    @never_captured
    def __enter__(self) -> None:
        self._before = function_modes()
        others = [mode for mode in self._before if not isinstance(mode, BaseScope)]
        _set_modes(others if self._scope is None else [*others, self._scope])

    @never_captured
    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        _set_modes(self._before)


def _set_modes(modes: list[Any]) -> None:
    for _ in range(count_function_modes()):
        pop_function_mode()
    for mode in modes:
        push_function_mode(mode)


@never_captured
def set_key(scope: Any, key: int) -> None:
    """Change a scope's policy. The caller changes it back."""
    allow_side_effects(_assign_key, scope, key)


def _assign_key(scope: Any, key: int) -> None:
    scope.key = key


def outside_any_scope(function: _Function) -> _Function:
    """For the scaler's calls, which a model's own `fit` method or a compiled training step may make."""

    @torch.compiler.disable
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if (scope := current_scope()) is not None:
            scope.forget_casts()
        with only_scope(None):
            return function(*args, **kwargs)

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or count_function_modes() or dynamo_is_watching():
            return guarded(*args, **kwargs)
        return function(*args, **kwargs)

    return captured_below(run)  # type: ignore[return-value]


def author_key(key: int, depth: int) -> int:
    """The policy in force, given how many autocast blocks surrounded the model.

    A block that the model itself has entered, with autocast off or set to fp32, is its author's request for fp32.
    """
    if autocast_depth() > depth and all(torch.get_autocast_dtype(each) is FP32 for each in autocast_devices()):
        return fp32_key(key, AUTHORS_REGION)
    return key


def set_autocast(devices: list[str], enabled: bool) -> None:
    for device in devices:
        torch.set_autocast_enabled(device, enabled)
