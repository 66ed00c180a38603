"""Finds out whether an op that the lists do not vouch for runs in some dtypes, by trying it once."""

from __future__ import annotations

import enum
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ampfx._dtypes import CASTABLE
from ampfx._errors import is_out_of_memory
from ampfx._quiet import warnings_ignored
from ampfx._torch.modes import isolated
from ampfx._torch.tensors import size_hint, tree_leaves, tree_map, value_hint
from ampfx.rules._operands import Args, Kwargs

_KNOWN: dict[tuple[Any, ...], bool] = {}
_NAMES_A_DTYPE = re.compile(r"type|float|half|fp\d|bf16|f16|f32|\d.?bit|precision|^$", re.IGNORECASE)
_NAMES_A_DERIVATIVE = re.compile("derivative|differentia|autograd formula|requires.grad")
_out_of_memory = 0


class Reach(enum.IntEnum):
    """How far a trial got."""

    REFUSED_DTYPES = 0
    FAILED = 1  # for another reason, such as numbers that were made up for it
    FORWARD = 2
    END = 3


class Trial(NamedTuple):
    """The outcome of trying an op once."""

    reach: Reach
    results: tuple[torch.dtype, ...] = ()
    """The dtype of each tensor that the forward gave."""
    lacks_derivative: bool = False
    """It failed because torch has no such gradient, in any dtype."""


class NoMemoryToTryError(Exception):
    """Raised when a trial runs out of memory, which says nothing about the op."""


def trials_without_memory() -> int:
    """How many trials have run out of memory so far. A plan that rests on one must not be kept."""
    return _out_of_memory


def has_kernel(function: Any, dtype: torch.dtype, tensors: list[torch.Tensor], args: Args, kwargs: Kwargs) -> bool:
    """Whether `function` runs in `dtype` on operands like these, with each gradient that it has at all."""
    device = tensors[0].device
    # An empty call returns before it looks for a kernel.
    operands = [(tensor.ndim, size_hint(tensor.numel()) == 0) for tensor in tensors]
    key = (function, dtype, device.type, *operands[:8], *switches_in(args, kwargs))

    def trial_with(trained: list[torch.Tensor]) -> Trial:
        def argument(value: Any) -> Any:
            return with_gradient(made_up(value, dtype)) if id(value) in map(id, trained) else made_up(value, dtype)

        return run_trial(function, device, lambda: tree_map(argument, (args, kwargs)))

    if key not in _KNOWN:
        trial = trial_with(tensors)
        if trial.lacks_derivative:
            trial = trial_with([each for each in tensors[:8] if not trial_with([each]).lacks_derivative])
        _KNOWN[key] = trial.reach is Reach.END and not any(result.is_complex for result in trial.results)
    return _KNOWN[key]


def with_gradient(tensor: torch.Tensor) -> torch.Tensor:
    """It is no leaf, so that an op may write to it."""
    return tensor.requires_grad_().clone()


def switches_in(args: Args, kwargs: Kwargs) -> list[str | bool]:
    """The options that may choose between kernels, such as `interpolate`'s mode."""
    return [value for value in (*args, *kwargs.values()) if isinstance(value, (str, bool))]


def made_up(value: Any, dtype: torch.dtype) -> Any:
    """A real argument like this one, which may be fake. If it is fp32 or half, it gets `dtype`."""
    if isinstance(value, (torch.SymInt, torch.SymFloat)):
        return value_hint(value)
    if not isinstance(value, torch.Tensor):
        return value
    shape = [size_hint(size) for size in value.shape]
    # Some kernels take only one layout, such as a column-major factor.
    strides = value.stride() if value.layout is torch.strided else [0] * value.ndim
    order = sorted(range(value.ndim), key=lambda dim: -size_hint(strides[dim]))
    is_castable = value.dtype in CASTABLE
    blank = torch.empty_permuted(shape, order, dtype=dtype if is_castable else value.dtype, device=value.device)
    return blank.fill_(0.5) if is_castable else blank.zero_()


def run_trial(function: Any, device: torch.device, arguments: Callable[[], tuple[Args, Kwargs]]) -> Trial:
    """Call an op where nothing notices, and run the backward of any result that has one."""
    global _out_of_memory
    dtypes = None
    with (
        isolated(),
        torch.random.fork_rng(devices=[device] if device.type == "cuda" else []),
        warnings_ignored(),
    ):
        try:
            args, kwargs = arguments()
            results = [r for r in tree_leaves(function(*args, **kwargs)) if isinstance(r, torch.Tensor)]
            dtypes = tuple(result.dtype for result in results)
            differentiable = [result for result in results if result.requires_grad]
            if differentiable:
                torch.autograd.backward(differentiable, [torch.ones_like(result) for result in differentiable])
        except Exception as error:  # Kernels raise many kinds.
            if is_out_of_memory(error):
                _out_of_memory += 1
                raise NoMemoryToTryError from None
            reach = Reach.REFUSED_DTYPES if _NAMES_A_DTYPE.search(str(error)) else Reach.FAILED
            lacks_derivative = _NAMES_A_DERIVATIVE.search(str(error)) is not None
            return Trial(reach if dtypes is None else Reach.FORWARD, dtypes or (), lacks_derivative)
    return Trial(Reach.END, dtypes)
