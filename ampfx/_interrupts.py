"""Holds back Ctrl-C while weights, gradients and their records are being changed together."""

from __future__ import annotations

import functools
import signal
import threading
from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])
_is_holding = False


def uninterrupted(function: _Function) -> _Function:
    """A Ctrl-C during the call takes effect when it returns. A second one does at once, in case the call hangs."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        global _is_holding
        # Python runs signal handlers in the main thread alone.
        if _is_holding or threading.current_thread() is not threading.main_thread():
            return function(*args, **kwargs)
        handler, held = signal.getsignal(signal.SIGINT), []
        if not callable(handler):
            return function(*args, **kwargs)

        def hold(*received: Any) -> None:
            held.append(received)
            if len(held) > 1:
                handler(*received)

        signal.signal(signal.SIGINT, hold)
        try:
            _is_holding = True
            return function(*args, **kwargs)
        finally:
            _is_holding = False
            signal.signal(signal.SIGINT, handler)
            if len(held) == 1:
                handler(*held[0])

    return run  # type: ignore[return-value]
