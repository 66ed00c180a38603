"""apex's decorators and registrations, which give a function that ampfx cannot look into its dtype."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ampfx._dtypes import CASTABLE, FP16, FP32
from ampfx._errors import ArgumentError, brief, warn
from ampfx._torch.dynamo import captured_below, constant_folded
from ampfx.amp._state import STATE
from ampfx.capture._region import fp32
from ampfx.rules._catalog import KINDS, Kind, op_name, op_of
from ampfx.rules._modes import current_scope
from ampfx.rules._operands import tensors_in
from ampfx.rules._policy import policy_of

_Function = TypeVar("_Function", bound=Callable[..., Any])
_HALF, _FLOAT, _PROMOTE = "half", "float", "promote"
_is_fp32_region = constant_folded(lambda key: policy_of(key).fp32_reason is not None)


def disable_casts() -> fp32:
    """Context manager: the block runs in fp32, as under `ampfx.fp32()`."""
    return fp32()


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_cast(item, dtype) for item in value)
    if not isinstance(value, torch.Tensor) or value.dtype not in CASTABLE:
        return value
    # By name, so that the passes take it for an author's cast and keep it.
    return value.float() if dtype is FP32 else value.half() if dtype is FP16 else value.bfloat16()


def _wrapped(function: _Function, rule: str) -> _Function:
    if not callable(function):
        raise ArgumentError(
            f"amp.{rule}_function takes a function, but got {brief(function)}. Pass the function itself."
        )

    @functools.wraps(function)
    def with_casts(*args: Any, **kwargs: Any) -> Any:
        half, scope = STATE.half, current_scope()
        if half is None or (rule == _HALF and scope is not None and _is_fp32_region(scope.key)):
            return function(*args, **kwargs)
        dtypes = [tensor.dtype for tensor in tensors_in(args, kwargs) if tensor.dtype in CASTABLE]
        if rule == _PROMOTE and all(dtype == dtypes[0] for dtype in dtypes):
            return function(*args, **kwargs)
        dtype = half if rule == _HALF else FP32
        args, kwargs = _cast(args, dtype), {name: _cast(value, dtype) for name, value in kwargs.items()}
        if rule != _FLOAT:
            return function(*args, **kwargs)
        with fp32():
            return function(*args, **kwargs)

    return captured_below(with_casts)  # type: ignore[return-value]


def half_function(function: _Function) -> _Function:
    """Decorator: once amp is set up, the function's floating arguments are cast to half."""
    return _wrapped(function, _HALF)


def float_function(function: _Function) -> _Function:
    """Decorator: once amp is set up, the function gets fp32 arguments, and runs in fp32."""
    return _wrapped(function, _FLOAT)


def promote_function(function: _Function) -> _Function:
    """Decorator: once amp is set up, floating arguments of different dtypes are cast to fp32."""
    return _wrapped(function, _PROMOTE)


def _is_torchs(module: Any) -> bool:
    home = getattr(module, "__module__", "") if isinstance(module, type) else getattr(module, "__name__", "")
    return str(home).partition(".")[0] == "torch"


def _register(module: Any, name: str, rule: str) -> None:
    function = getattr(module, name, None) if isinstance(name, str) else None
    if not callable(function):
        raise ArgumentError(
            f"amp registers a module's function by name, but {brief(module)} has no {name!r}. Check it."
        )
    if not _is_torchs(module):
        is_static = isinstance(module, type) and isinstance(
            inspect.getattr_static(module, name), (staticmethod, classmethod)
        )
        setattr(module, name, staticmethod(_wrapped(function, rule)) if is_static else _wrapped(function, rule))
        return
    if rule != _HALF and op_of(function).kind is Kind.BATCHNORM:
        return  # Its arithmetic is fp32 already.
    op, before = op_name(function, f"amp.register_{rule}_function"), dict(STATE.lists)
    if rule == _PROMOTE and KINDS.get(op) in (Kind.FOLLOW, Kind.PROMOTE):
        STATE.lists.pop(op, None)
    else:  # No other op can be made to follow its inputs, and fp32 is the widest that it would get.
        STATE.lists[op] = "allow" if rule == _HALF else "deny"
    if STATE.half is not None and before != STATE.lists:
        warn(f"{name} was registered after amp.initialize, and takes effect at the next one. Register it before.")


def register_half_function(module: Any, name: str) -> None:
    """Move a torch op to the allow list of the next `initialize`, or rebind another module's function."""
    _register(module, name, _HALF)


def register_float_function(module: Any, name: str) -> None:
    """Move a torch op to the deny list of the next `initialize`, or rebind another module's function."""
    _register(module, name, _FLOAT)


def register_promote_function(module: Any, name: str) -> None:
    """Have a function run in the widest of its arguments' dtypes."""
    _register(module, name, _PROMOTE)
