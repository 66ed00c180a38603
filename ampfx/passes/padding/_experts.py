"""Follows rows that are sorted by their expert, and then put back.

    keys, order = sort(experts)                     # Several for each token.
    rows = grouped_mm(x[order // k], w, histc(keys).cumsum(0))
    y = empty_like(rows).index_copy_(0, order, rows)

With fewer tokens each row has another place in between, so those values have no padded form, and stay packed.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from torch.fx import Node

from ampfx.passes._node_info import info
from ampfx.passes._patterns import arguments
from ampfx.passes.padding._grids import Grid, Packed, sizes_in
from ampfx.rules._catalog import Kind


class SortedRows:
    """It adds to an analysis's `grids` and `packed`."""

    def __init__(self, grids: dict[Node, list[Grid]], packed: dict[Node, Packed]) -> None:
        self._grids, self._packed = grids, packed
        self._sorts: dict[Node, Node] = {}
        """For each value that is in the order of a sort, or counts its rows, that sort."""
        self._divisors: dict[Node, int] = {}
        """For a sort's order, what it has been divided by."""

    def holds(self, node: Node) -> bool:
        return node in self._sorts

    def is_for(self, node: Node, read: list[Node]) -> bool:
        is_sort = info(node).op.name in ("sort", "argsort") and len(sizes_in(node)) == 1
        return is_sort or any(map(self.holds, read))

    def follow_item(self, node: Node, source: Node) -> None:
        if self.holds(source):
            self._sorts[node] = self._sorts[source]
            if self._sorts[source] is source and node.args[1] == 1:
                self._divisors[node] = 1

    def follow_blank(self, node: Node) -> None:
        like = node.args[0] if info(node).op.name in ("empty_like", "zeros_like") and node.args else None
        if isinstance(like, Node) and self.holds(like):
            self._give(node, [like], self._grids[like][0].factors[0], self._sorts[like])

    def follow(self, node: Node, read: list[Node], by_dims: Callable[[Node, list[Node]], bool]) -> bool:
        """False if the op mixes the rows. `by_dims` is the rule for ops that know nothing of sorts."""
        name, first, sorts = info(node).op.name, read[0], {self._sorts[each] for each in filter(self.holds, read)}
        if len(sorts) > 1 or not all(len(self._grids[each]) == 1 and self._grids[each][0].is_whole for each in read):
            return False
        if not sorts:
            self._divisors |= {node: 1} if name == "argsort" else {}
            return first in self._packed and self._give(node, read, self._grids[first][0].factors[0], node)
        (sort,) = sorts
        rows = self._grids[sort][0].factors[0]
        if name == "getitem" and isinstance(node.args[1], Node):
            return self._is_gather(node.args[0], node.args[1], rows) and self._give(node, read, rows, sort)  # type: ignore[arg-type]
        if not all(map(self.holds, read)):
            return False
        if name == "grouped_mm":
            x, _, offsets = arguments(node, input=None, weight=None, offs=None)
            return read == [x, offsets] and len(sizes_in(x)) == 2 and self._give(node, read, rows, sort)
        if name == "histc" or not self._grids[first][0].dims:
            has_range = name == "histc" and len(set(arguments(node, input=None, bins=0, min=0, max=0)[2:])) > 1
            counts = has_range or name == "cumsum" or info(node).op.kind is Kind.CAST
            return counts and self._give(node, read, (), sort)
        if name == "index_copy":
            _, dim, order, source = arguments(node, input=None, dim=None, index=None, source=None)
            is_undone = dim == 0 and self._divisors.get(order) == 1 and {node.args[0], source} <= {*read}
            return is_undone and self._give(node, read, rows, None)
        if name in ("floor_divide", "__floordiv__") and first in self._divisors and type(node.args[1]) is int:
            self._divisors[node] = self._divisors[first] * node.args[1]
            return self._give(node, read, rows, sort)
        packed = self._packed.get(node) if by_dims(node, read) else None
        if packed is None or packed.operands.keys() != {*read} or self._grids[node][0].factors[0] != rows:
            return False
        self._sorts[node] = sort
        return True

    def _is_gather(self, x: Node, index: Node, rows: tuple[int, ...]) -> bool:
        """Of a table's entry for each row, or of each row's own token."""
        if x not in self._grids:
            return index not in self._divisors and len(sizes_in(index)) == 1 and bool(self._grids[index][0].dims)
        grid = self._grids[x][0]
        if self.holds(x) or index not in self._divisors or grid.dims != [0]:
            return False
        own, repeats = grid.factors[0], rows[len(grid.factors[0]) :]
        if rows[: len(own)] != own or math.prod(repeats) != self._divisors[index]:
            return False
        grid.tokens.join(self._grids[index][0].tokens)
        return True

    def _give(self, node: Node, read: list[Node], rows: tuple[int, ...], sort: Node | None) -> bool:
        self._grids[node] = [self._grids[read[0]][0]._replace(factors=(rows, *[()] * (len(sizes_in(node)) - 1)))]
        self._packed[node] = Packed({each: self._grids[each][0] for each in read})
        self._sorts |= {} if sort is None else {node: sort}
        return True
