"""Runs ops on fake tensors for the passes, once for all blocks. With sizes that vary, each takes a millisecond."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ampfx._torch.tensors import expression_of, metadata_of, tree_flatten
from ampfx.rules._marks import evident_feed

_RESULTS: contextvars.ContextVar[dict[Any, Any]] = contextvars.ContextVar("ampfx_fake_values")


@contextlib.contextmanager
def sharing_fake_values() -> Iterator[None]:
    """For the passes over one graph. None of them writes to a value."""
    token = _RESULTS.set({})
    try:
        yield
    finally:
        _RESULTS.reset(token)


def fake_result(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    results, (leaves, spec) = _RESULTS.get({}), tree_flatten((args, kwargs))
    key = function, spec.num_nodes, *kwargs, *map(_kind_of, leaves)
    if key not in results:
        results[key] = function(*args, **kwargs), leaves  # They keep their ids.
    return results[key][0]


def _kind_of(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        is_dense = value.layout is torch.strided and not value.is_nested
        return (type(value), metadata_of(value), evident_feed(value)) if is_dense else id(value)
    if isinstance(value, torch.SymInt):
        return expression_of(value)
    return (type(value), value) if isinstance(value, (int, float, str)) else id(value)
