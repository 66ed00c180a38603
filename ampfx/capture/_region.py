"""`ampfx.fp32()`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import TracebackType
from typing import Any, TypeVar

import torch

from ampfx._dtypes import FP32
from ampfx._torch.dynamo import captured_below, constant_folded, never_captured
from ampfx.capture._scope import Scope
from ampfx.rules._modes import current_scope, set_key
from ampfx.rules._policy import Policy, fp32_key, key_of

REGION = "it is inside ampfx.fp32()"
_OUTSIDE_A_MODEL = key_of(Policy(FP32, fp32_reason=REGION))

_Function = TypeVar("_Function", bound=Callable[..., Any])
_region_key = constant_folded(lambda key: fp32_key(key, REGION))


class fp32:  # noqa: N801
    """Context manager and decorator: this part of a model runs in fp32.

    Half inputs are widened at the ops that read them, and the results stay fp32. Half weights have been rounded
    already; to keep those too, name their module in `keep_fp32`.
    """

    __module__ = "ampfx"

    @never_captured
    def __init__(self) -> None:
        self._entered: list[tuple[Scope, int | None]] = []

    @never_captured
    def __enter__(self) -> None:
        scope = current_scope()
        if scope is None:
            scope = Scope(_OUTSIDE_A_MODEL, in_model=False, depth=0)
            scope.__enter__()
            self._entered.append((scope, None))
            return
        if not torch.compiler.is_dynamo_compiling():
            scope.arrange_resumption()
        self._entered.append((scope, scope.key))
        set_key(scope, _region_key(scope.key))

    @never_captured
    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        scope, key = self._entered.pop()
        if key is None:
            scope.__exit__(kind, error, trace)
        else:
            set_key(scope, key)

    def __call__(self, function: _Function) -> _Function:
        @functools.wraps(function)
        def in_fp32(*args: Any, **kwargs: Any) -> Any:
            with fp32():
                return function(*args, **kwargs)

        return captured_below(in_fp32)  # type: ignore[return-value]
