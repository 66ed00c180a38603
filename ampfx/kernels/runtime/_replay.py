"""Repeats the torch calls and launches of a layer's function, without the Python that chose them.

A GPU waits for its host, which spends more on a layer's decisions than on its launches. Those depend only on the
arguments' signature. So once a signature has come a few times, one call is recorded as straight-line code:

    def replay(v0, v1, v2):
        v3 = c0(v1, c1)            # weight.to(bfloat16)
        v4 = c2(v0, v3)            # torch.mm
        return [v4, None]
"""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ampfx._torch.modes import count_dispatch_modes, no_function_modes
from ampfx._torch.tensors import tree_leaves

Signature = tuple[Any, ...]
_CALLS_BEFORE_RECORDING, MOST_SIGNATURES = 8, 4096
_READS_MEMORY = frozenset(["item", "tolist", "data_ptr", "__bool__", "__int__", "__float__", "__index__"])
_ORDINARY = (torch.Tensor, torch.nn.Parameter)
RECORDER: contextvars.ContextVar[_Recorder | None] = contextvars.ContextVar("ampfx recorder", default=None)


def signature_of(args: Sequence[Any]) -> Signature:
    """All but the numbers of some dense tensors, and any other arguments themselves."""
    return tuple([(x.shape, x.stride(), x.dtype, x.requires_grad) if type(x) in _ORDINARY else x for x in args])


def may_replay(first: torch.Tensor, others: Sequence[Any] = ()) -> bool:
    """Whether a call on these arguments is worth a recording, and has no observer that could need other ops."""
    if type(first) not in _ORDINARY or not first.is_cuda or count_dispatch_modes():
        return False
    return all(each is None or type(each) in _ORDINARY for each in others)


class Replayed:
    """A function, without gradients, whose calls depend on nothing but the signature of its arguments.

    Those are hashable, or tensors. One that reads numbers or addresses, or another tensor, is just called each time.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._known: dict[Signature, Any] = {}
        """For each signature, how often it has come, and later what runs it."""

    def __call__(self, device: torch.device, *args: Any) -> Any:
        key = device, signature_of(args)
        known = self._known.get(key, 0)
        if type(known) is not int:
            return known(*args)
        if len(self._known) >= MOST_SIGNATURES:
            self._known.clear()
        self._known[key] = known + 1
        tensors = [id(each) for each in args if isinstance(each, torch.Tensor)]
        if known < _CALLS_BEFORE_RECORDING or len(set(tensors)) < len(tensors):  # A later call's might be two.
            return self.function(*args)
        recorder = _Recorder(args)
        token = RECORDER.set(recorder)
        try:
            with recorder:
                result = self.function(*args)
        finally:
            RECORDER.reset(token)
        self._known[key] = recorder.finished(result) or self.function
        return result


class _Recorder(TorchFunctionMode):
    """A mode that writes each call as a line of Python."""

    def __init__(self, args: Sequence[Any]) -> None:
        super().__init__()
        self._values = list(args)  # They keep their ids.
        self._names = {id(each): f"v{at}" for at, each in enumerate(args) if isinstance(each, torch.Tensor)}
        self._constants: dict[str, Any] = {}
        self._lines = [f"def replay({', '.join(f'v{at}' for at in range(len(args)))}):"]
        self._has_seen_calls = self._is_spoilt = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self._has_seen_calls = True  # Not so where modes are switched off.
        self._is_spoilt |= func.__name__ in _READS_MEMORY
        if result is None or any(isinstance(each, torch.Tensor) for each in tree_leaves(result)):
            self._write(func, args, kwargs or {}, result)
        return result

    def record(self, function: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Make a call that is no function of torch's, as one line."""
        token = RECORDER.set(None)
        try:
            with no_function_modes():
                function(*args, **kwargs)
        finally:
            RECORDER.reset(token)
        self._write(function, args, kwargs, None)

    def finished(self, result: Any) -> Callable[..., Any] | None:
        source = "\n    ".join([*self._lines, f"return {self._source(result)}"])
        if self._is_spoilt or not self._has_seen_calls:
            return None
        exec(compile(source, "<ampfx replay>", "exec"), self._constants)
        return self._constants["replay"]  # type: ignore[no-any-return]

    def _write(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        given = [*map(self._source, args), *(f"{name}={self._source(each)}" for name, each in kwargs.items())]
        call = f"{self._source(function)}({', '.join(given)})"
        for each in tree_leaves(result):
            if each is not None and id(each) not in self._names:
                self._names[id(each)] = f"v{len(self._values)}"
                self._values.append(each)
        self._lines.append(call if result is None else f"{self._source(result)} = {call}")

    def _source(self, value: Any) -> str:
        if isinstance(value, torch.Tensor):
            self._is_spoilt |= id(value) not in self._names
            return self._names.get(id(value), "None")
        if type(value) in (list, tuple) and any(isinstance(each, torch.Tensor) for each in tree_leaves(value)):
            items = "".join(f"{self._source(each)}, " for each in value)
            return f"[{items}]" if type(value) is list else f"({items})"
        name = f"c{len(self._constants)}"
        self._constants[name] = value
        return name
