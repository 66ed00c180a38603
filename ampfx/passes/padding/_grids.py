"""Where a value's tokens lie among its dimensions, and where an op puts them."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ampfx._torch.tensors import expression_of, tree_leaves
from ampfx.kernels.layers.packing import Factors
from ampfx.passes._node_info import planned


@dataclasses.dataclass(eq=False)
class Tokens:
    """A set of tokens, such as an encoder's. Two sets become one where an op combines their values place by place."""

    sizes: tuple[Any, ...]
    """Those of its grid. An axis whose size is always 1 is left out."""
    device: torch.device
    _joined: Tokens | None = None

    @property
    def root(self) -> Tokens:
        return self if self._joined is None else self._joined.root

    def join(self, other: Tokens) -> None:
        if self.root is not other.root:
            other.root._joined = self.root


class Grid(NamedTuple):
    """Says of a value that it is unspecified at the skipped ones of some tokens."""

    tokens: Tokens
    factors: Factors
    sizes: tuple[Any, ...]
    cuts: tuple[tuple[Any, ...], ...]
    """For each axis, the start, stop and step of the part of it that the value has."""
    is_zero: bool = False
    """The value is known to be zero there, as attention's weights are."""

    @property
    def is_whole(self) -> bool:
        return all(cut == WHOLE for cut in self.cuts)

    @property
    def dims(self) -> list[int]:
        return [dim for dim, own in enumerate(self.factors) if own]

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(*cut) for cut in self.cuts)

    def axis_at(self, dim: int) -> int | None:
        """The axis that is all of a dimension."""
        own = self.factors[dim]
        return ~own[0] if len(own) == 1 else None

    def moved(self, dims: Sequence[Any], ndim: int) -> Grid | None:
        """`dims` has the result's dimension for each of the value's. None if one with tokens has none."""
        if not all(type(dims[dim]) is int for dim in self.dims):
            return None
        places = {dims[dim]: self.factors[dim] for dim in self.dims}
        return self._replace(factors=tuple(places.get(dim, ()) for dim in range(ndim)))

    def reshaped(self, before: Sequence[Any], after: Sequence[Any]) -> Grid | None:
        """None if an axis is split, or comes to share a dimension with another size that varies."""
        factors = _reshaped(self.factors, self.sizes, tuple(before), tuple(after))
        return None if factors is None else self._replace(factors=factors)


WHOLE = None, None, None


@dataclasses.dataclass
class Packed:
    """How a node runs on packed tensors."""

    operands: dict[Node, Grid]
    """Those that it takes packed, each with where its tokens lie."""
    sizes: list[int] | None = None
    """For a reshape or an expansion, its new argument."""


def first_tensor(node: Node) -> torch.Tensor | None:
    return next((each for each in tree_leaves(planned(node)) if isinstance(each, torch.Tensor)), None)


def sizes_in(node: Node) -> tuple[Any, ...]:
    """The shape of a node's first tensor, as numbers and expressions."""
    tensor = first_tensor(node)
    return () if tensor is None else tuple(map(expression_of, tensor.shape))


def quotient(one: Any, other: Any) -> Any:
    """A number or an expression, or None unless it is always whole."""
    if isinstance(one, int) and isinstance(other, int):
        return None if not other or one % other else one // other
    found = one / other
    return int(found) if found.is_Integer else found if found.is_integer else None


@functools.lru_cache(maxsize=1024)
def _reshaped(factors: Factors, sizes: Any, before: tuple[Any, ...], after: tuple[Any, ...]) -> Factors | None:
    axes, stride = [], 1  # From the innermost, each with the elements that one step along it spans.
    for size, own in zip(before[::-1], factors[::-1], strict=True):
        for each in own[::-1]:
            axes += [(each, stride)] * (each < 0)
            stride *= sizes[~each] if each < 0 else each
        stride *= 1 if own else size
    found = []
    for dim in reversed(range(len(after))):
        start, end = math.prod(after[dim + 1 :]), math.prod(after[dim:])
        parts: list[Any] = []
        while axes and quotient(end, axes[0][1] * sizes[~axes[0][0]]) is not None:
            axis, stride = axes.pop(0)
            parts, start = [axis, quotient(stride, start), *parts], stride * sizes[~axis]
        parts = [quotient(end, start), *parts] if parts else []
        if not all(type(each) is int for each in parts):
            return None
        found.append(tuple(each for each in parts if each != 1))
    return None if axes else tuple(found[::-1])
