"""Values that can be computed from a graph's inputs before it runs, such as its masks and labels."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from ampfx._torch.tensors import expression_of
from ampfx.kernels.layers.attention._gpu import chosen_mask
from ampfx.kernels.layers.attention._masks import BUILDERS, MaskBuilder
from ampfx.passes._node_info import info, is_tensor, planned
from ampfx.passes._patterns import arguments, both_ways, changes_dtype_only, is_number, name_of, operands
from ampfx.passes.lower._mask_builders import builder_of, recipe_for
from ampfx.passes.padding._grids import sizes_in


@dataclasses.dataclass(frozen=True)
class _Input:
    """One of the graph's inputs."""

    position: int


@dataclasses.dataclass(frozen=True)
class _Size:
    """A number that follows from the sizes of the inputs."""

    expression: Any


@dataclasses.dataclass(frozen=True)
class _Blank:
    """A tensor whose numbers are not read."""

    sizes: tuple[Any, ...]
    dtype: torch.dtype
    device: torch.device


@dataclasses.dataclass(frozen=True)
class Data:
    """The way to one such value. Layers that build the same one have equal ways."""

    builder: MaskBuilder
    inputs: tuple[Any, ...]
    is_chosen: bool = False
    """The graph will ask the builder for its pattern."""

    @property
    def varies(self) -> bool:
        """Whether it depends on the numbers in a tensor, and not on sizes alone."""
        read = (way for way, reads in zip(self.inputs, self.builder.reads, strict=True) if reads)
        return any(way.varies if isinstance(way, Data) else not isinstance(way, _Size) for way in read)

    @property
    def is_nested(self) -> bool:
        return any(isinstance(way, Data) for way in self.inputs)


class Fill(NamedTuple):
    """What is added to scores, or put in their place: `value`, wherever `condition` is `is_true`."""

    value: Any
    """A number or `Data`, which may also be attention's boolean mask."""
    condition: Data | None = None
    is_true: bool = True


class Inputs:
    """The inputs of one call of a graph."""

    def __init__(self, args: Sequence[Any], symbols: dict[Any, int]) -> None:
        self._args = args
        self._symbols = {symbol: args[position] for symbol, position in symbols.items()}
        self._known: dict[Data, torch.Tensor] = {}

    def size(self, expression: Any) -> int:
        return expression if isinstance(expression, int) else int(expression.xreplace(self._symbols))

    def value(self, way: Any) -> Any:
        """Anything that is not a way to a value stands for itself."""
        if isinstance(way, Data):
            if way not in self._known:
                self._known[way] = way.builder.build(*map(self.value, way.inputs))
            return self._known[way]
        if isinstance(way, _Blank):
            return torch.empty((), dtype=way.dtype, device=way.device).expand([*map(self.size, way.sizes)])
        if isinstance(way, _Size):
            return self.size(way.expression)
        return self._args[way.position] if isinstance(way, _Input) else way


class DataFinder:
    """Finds the ways to the values of one graph."""

    def __init__(self, graph: GraphModule) -> None:
        self._graph = graph
        self._positions = {node: at for at, node in enumerate(graph.graph.find_nodes(op="placeholder"))}
        sizes = {at: planned(node) for node, at in self._positions.items() if isinstance(planned(node), torch.SymInt)}
        self.symbols = {expression_of(size): at for at, size in sizes.items() if not _is_fixed(expression_of(size))}
        """The position of the input that gives each size that varies."""
        self.tensors_read: set[int] = set()
        """The positions of the inputs that any way starts from."""
        self._found: dict[tuple[Node, Node], Any] = {}

    def way_to(self, node: Any, reader: Node) -> Any:
        """For the value that `reader` gets. None if it depends on the model's work."""
        if not isinstance(node, Node):
            return node
        if not is_tensor(node) and node.target is not chosen_mask:
            return self._input(node, is_read=True)
        if (node, reader) not in self._found:
            self._found[node, reader] = self._data(node, reader)
        return self._found[node, reader]

    def _data(self, node: Node, reader: Node) -> Data | None:
        if node.target is chosen_mask:
            builder = BUILDERS[node.args[0]]  # type: ignore[index]
            pairs = zip(node.args[2:], builder.reads, strict=True)
            # Inside a checkpoint, it has begun from a mask that was built outside.
            ways = tuple(
                self.way_to(each, node) if (way := self._input(each, reads)) is None else way for each, reads in pairs
            )
            return None if None in ways else Data(builder, ways, is_chosen=True)
        if info(node).depends_on_parameter and not info(node).added:
            return None
        recipe = recipe_for(node, reader)
        ways = tuple(map(self._input, recipe.inputs, recipe.inputs.values()))
        return Data(builder_of(recipe, node), ways) if recipe.is_certain and None not in ways else None

    def _input(self, node: Any, is_read: bool) -> Any:
        value = planned(node)
        if isinstance(value, (int, torch.SymInt)) and self._is_known([expression_of(value)]):
            return _Size(expression_of(value))
        if is_read and getattr(value, "requires_grad", False):  # Its own gradient would read the skipped tokens.
            return None
        if node in self._positions:
            self.tensors_read |= {self._positions[node]} if isinstance(value, torch.Tensor) else set()
            return _Input(self._positions[node])
        if node.op == "get_attr" and isinstance(value, torch.Tensor):
            return operator.attrgetter(node.target)(self._graph)
        if isinstance(value, torch.Tensor) and not is_read and self._is_known(sizes_in(node)):
            return _Blank(sizes_in(node), value.dtype, value.device)
        return None

    def _is_known(self, sizes: Sequence[Any]) -> bool:
        return all(isinstance(each, int) or each.free_symbols <= self.symbols.keys() for each in sizes)

    def fill_of(self, node: Node) -> tuple[Node, Fill] | None:
        """For a `masked_fill` or a `where` by data, the tensor that it overwrites, and with what."""
        name = info(node).op.name
        if name == "masked_fill":
            x, condition, value = arguments(node, input=None, mask=None, value=None)
            cases = [(x, value, True)]
        elif name == "where" and len(node.args) == 3:
            condition, x, value = node.args
            condition, x = (x, condition) if node.op == "call_method" else (condition, x)
            cases = [(x, value, False), (value, x, True)]
        else:
            return None
        for x, value, is_true in cases:
            if isinstance(x, Node) and isinstance(way := self.way_to(condition, node), Data):
                filled = self.way_to(value, node)
                if isinstance(filled, Data) or is_number(filled):
                    return x, Fill(filled, way, is_true)
        return None

    def fills_in(self, bias: Any, reader: Node) -> list[Fill]:
        """The terms of a mask or a bias that are data. Others, such as a learned table, are taken to be moderate."""
        if not isinstance(bias, Node):
            return []
        if isinstance(way := self.way_to(bias, reader), Data):
            return [Fill(way)]
        if (filled := self.fill_of(bias)) is not None:
            return [*self.fills_in(filled[0], bias), filled[1]]
        if operands(bias, "add"):
            return [each for term, _ in both_ways(bias, "add") for each in self.fills_in(term, bias)]
        is_same = changes_dtype_only(bias) or name_of(bias) in ("contiguous", "expand", "clone")
        return self.fills_in(bias.args[0], bias) if is_same else []


def _is_fixed(size: Any) -> bool:
    return isinstance(size, int) or not size.is_Symbol
