"""What a module's call does while Dynamo traces it, if the module has a part in a stack of blocks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ampfx._torch.dynamo import constant_folded, graph_break
from ampfx.capture._stacks import LEFT_OUT, ORDINARY, OWNER, SHARED, Form, Stack
from ampfx.capture._traced import running_capture
from ampfx.rules._operands import Args, Kwargs


@constant_folded
def role_of_call() -> int:
    capture = running_capture()
    return ORDINARY if capture is None or capture.probe is None else capture.probe.role_of_call()


def _stack() -> Stack:
    return running_capture().probe.stack  # type: ignore[union-attr]


@constant_folded
def _note_arguments(types: tuple[type, ...]) -> None:
    objects = (kind for kind in types if not issubclass(kind, (torch.Tensor, torch.nn.Module)))
    _stack().cache_types.update(kind for kind in objects if kind.__module__ != "builtins")


@constant_folded
def _note_result(form: Form | bool) -> None:
    _stack().form = form


_result_form = constant_folded(lambda: _stack().form)


def call_in_stack(role: int, run: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    if role == OWNER:
        graph_break(msg=SHARED)
    values = [*args, *kwargs.values()]
    if role == LEFT_OUT:
        stream = [value for value in values if isinstance(value, torch.Tensor) and value.is_floating_point()][0]  # noqa: RUF015
        form: Any = _result_form()
        return stream if form is None else tuple([stream if is_tensor else None for is_tensor in form])
    _note_arguments(tuple([type(value) for value in values]))
    result = run(args, kwargs)
    if isinstance(result, torch.Tensor):
        _note_result(None)
    elif type(result) is tuple and all([each is None or isinstance(each, torch.Tensor) for each in result]):  # noqa: C419
        _note_result(tuple([each is not None for each in result]))
    else:
        _note_result(False)
    return result
