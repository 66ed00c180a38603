"""Keeps the digits of a long sum that no graph holds. Nothing here can look ahead, so terms are counted as they come.

total = total + term      # fp32 from the eighth term on, unless other ops read each sum, as in a residual stream
total += term             # `total` must stay half, so from the eighth term on its low bits are kept beside it
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ampfx._dtypes import FP32, HALF, LONG_CHAIN
from ampfx._torch.modes import transforms_ops, unseen_by_dispatch_modes
from ampfx._torch.tensors import is_plain, tree_map
from ampfx.rules._operands import Args, Kwargs


@dataclasses.dataclass
class _Total:
    """The memory of a half tensor that is added to in place."""

    terms: int = 0
    exact: torch.Tensor | None = None
    """All of it in fp32. An element counts only while it rounds to the half one, so other writes need no watching."""


class RunningSums:
    """The sums of one call that are under way."""

    def __init__(self) -> None:
        self.chains: dict[int, tuple[weakref.ref[torch.Tensor], int]] = {}
        """The half results of additions that nothing has read yet, each with the number of additions behind it."""
        self._totals: weakref.WeakKeyDictionary[Any, _Total] = weakref.WeakKeyDictionary()

    def additions_behind(self, operands: Iterable[Any]) -> int:
        found = [self.chains.get(id(operand)) for operand in operands]
        return max((entry[1] for entry in found if entry is not None and entry[0]() is not None), default=0)

    def note_read(self, operands: Iterable[Any]) -> None:
        for operand in operands:
            self.chains.pop(id(operand), None)

    def note_addition(self, operands: Args, result: Any) -> None:
        additions = self.additions_behind(operands) + 1
        self.note_read(operands)
        if isinstance(result, torch.Tensor) and result.dtype in HALF:
            self.chains[id(result)] = weakref.ref(result), additions

    def add_in_place(self, function: Any, args: Args, kwargs: Kwargs, in_half: Callable[[], Any]) -> Any:
        """Run an op that adds to its first argument. `in_half` makes the call that autograd is to record."""
        target = args[0]
        if not is_plain(target):
            return in_half()
        total = self._totals.setdefault(target.untyped_storage(), _Total())
        total.terms += 1
        if total.terms < LONG_CHAIN or transforms_ops():
            return in_half()
        with torch.no_grad(), unseen_by_dispatch_modes():
            size = target.untyped_storage().nbytes() // target.itemsize
            if total.exact is None or len(total.exact) != size:
                with torch.inference_mode(False):
                    total.exact = torch.zeros(size, dtype=FP32, device=target.device)
            exact = total.exact.as_strided(target.shape, target.stride(), target.storage_offset())
            torch.where(exact.to(target.dtype) == target, exact, target.float(), out=exact)
            terms, options = tree_map(_widened, (args[1:], kwargs))
            function(exact, *terms, **options)
        result = in_half()
        with unseen_by_dispatch_modes():
            target.data.copy_(exact)
        return result


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, torch.Tensor) and value.dtype in HALF else value
