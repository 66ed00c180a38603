"""Proves which work can leave out the skipped tokens.

A linear layer or a norm may begin to leave them out, and its result is then unspecified there. A `Grid` follows that
through the graph. It may end at the graph's outputs, or at a `Need`: an op that reads only some tokens, which data
decides. Any other op that mixes tokens must get them all, so the work before it is declined and the proof starts again.
"""

from __future__ import annotations

import enum
import operator
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from ampfx.kernels.layers.attention._by_hand import attention_by_hand
from ampfx.kernels.layers.attention._masks import SWALLOWS_SCORES
from ampfx.kernels.layers.cross_entropy import cross_entropy
from ampfx.kernels.layers.linear_cross_entropy import linear_cross_entropy
from ampfx.kernels.layers.linear_cross_entropy._rows import take_rows
from ampfx.kernels.layers.packing import FIRST, SECOND
from ampfx.passes._aliases import aliases_of, writes_of, written_by
from ampfx.passes._node_info import info, is_opaque, is_tensor, planned, tensor_inputs
from ampfx.passes._patterns import RESHAPES, arguments, changes_dtype_only, is_dense_float, rate_of_dropout, shape_of
from ampfx.passes.lower._fuse_linear_cross_entropy import in_shape_of_logits, with_rows
from ampfx.passes.padding._data import Data, DataFinder, Fill
from ampfx.passes.padding._dims import EXPANDS, Dims, dims_of, index_by_dim, rows_of_layer
from ampfx.passes.padding._experts import SortedRows
from ampfx.passes.padding._grids import WHOLE, Grid, Packed, Tokens, first_tensor, sizes_in

_RESHAPES = (*RESHAPES, "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as")
_SIZES = ("size", "dim", "numel", "is_floating_point")
ATTENTION_ARGUMENTS = {
    "query": None,
    "key": None,
    "value": None,
    "attn_mask": None,
    "dropout_p": 0.0,
    "is_causal": False,
}


class Reading(enum.Enum):
    """The way in which data decides the tokens that an op reads."""

    ATTENDS = "`data` are the `Fill`s of attention's scores."
    HAS_LABEL = "`data` are a loss's labels, and the ignored one."
    IS_NOT_ZEROED = "`data` is a factor."
    IS_NOT_FILLED = "`data` is a `Fill`."
    IS_PICKED = "`data` is an index of the leading dimensions."


class Need(NamedTuple):
    """The tokens that an op reads. `grid` is in the shape to which the data broadcasts."""

    reading: Reading
    grid: Grid
    data: tuple[Any, ...]
    queries: Grid | None = None
    key_dim: int = -1

    @property
    def is_mask(self) -> bool:
        """Whether it is an attention whose keys can differ from batch to batch."""
        return self.reading is Reading.ATTENDS and _varies(self.data)


def _varies(fills: Iterable[Fill]) -> bool:
    return any(isinstance(way, Data) and way.varies for fill in fills for way in fill[:2])


class Analysis:
    """What is known of a graph without checkpoints."""

    def __init__(self, graph: GraphModule) -> None:
        self.graph, self.finder = graph, DataFinder(graph)
        self.declined: list[Node] = []
        """The ops that mix tokens."""
        self._whole: set[Node] = set()
        self.exact: set[Node] = set()
        """What data has overwritten at the skipped tokens. It runs padded, so that those get their true values."""
        self._lengths = {length for node in graph.graph.nodes if (length := _number_of_keys(node))} - {1}
        inputs = filter(None, map(self._candidate, graph.graph.nodes))
        self._most_tokens = dict(sorted((length, tokens) for _, length, tokens in inputs))
        while not self._is_sound():
            pass

    def _is_sound(self) -> bool:
        """Follow the grids once. If that proves nothing, keep more of the work whole."""
        self.grids: dict[Node, list[Grid]] = {}
        self.packed: dict[Node, Packed] = {}
        self.needs: dict[Node, list[Need]] = {}
        self._sorted = SortedRows(self.grids, self.packed)
        self._sources: dict[Node, Tokens] = {}
        self._mixed: list[tuple[Node, Node, Tokens]] = []
        for node in self.graph.graph.nodes:
            self._follow(node)
            if node in self.exact and node in self.packed:
                del self.packed[node]
        masked = {need.grid.tokens.root for need in self.all_needs() if need.is_mask}
        for reader, operand, tokens in self._mixed:
            are_scores = len(self.grids[operand]) > 1 and _varies(self.finder.fills_in(operand, reader))
            self.declined += [reader] * (tokens.root in masked or are_scores)
            self._whole |= self._with_tokens_before(operand, tokens.root)
        unmasked = {node for node, own in self.grids.items() if any(each.tokens.root not in masked for each in own)}
        self._whole |= unmasked
        return not (self._mixed or unmasked) and self.exact.isdisjoint(self.packed)

    def all_needs(self) -> Iterator[Need]:
        return (need for own in self.needs.values() for need in own)

    def _with_tokens_before(self, operand: Node, tokens: Tokens) -> set[Node]:
        found, waiting = set(), [operand]
        while waiting:
            node = waiting.pop()
            is_new = node not in found and node not in self._whole
            if is_new and any(each.tokens.root is tokens for each in self.grids.get(node, ())):
                found.add(node)
                waiting += node.all_input_nodes
        return found

    def _candidate(self, node: Node) -> tuple[Node, int, int] | None:
        """The input of a layer that could begin to skip, with its length and its number of tokens."""
        rows = rows_of_layer(node)
        if not (rows and is_dense_float(rows[0]) and planned(rows[0]).ndim == 3):
            return None
        first, second, _ = shape_of(rows[0])
        length = next((size for size in (second, first) if size in self._lengths), None)
        return None if length is None else (rows[0], length, first * second)

    def _follow(self, node: Node) -> None:
        read = [each for each in read_by(node) if each in self.grids]
        if node.op == "output":
            self._mix(node, filter(self._needs_to_be_exact, read))
            self._mix(node, filter(self._sorted.holds, read))
        elif not read:
            self._begin(node)
            self._sorted.follow_blank(node)
        elif node.target is operator.getitem and not isinstance(planned(read[0]), torch.Tensor):
            self.grids[node] = self.grids[read[0]]
            if read[0] in self.packed:
                self.packed[node] = Packed({read[0]: self.grids[node][0]})
            self._sorted.follow_item(node, read[0])
        elif not _may_write(node):
            self._mix(node, read)
        elif self._sorted.is_for(node, read):
            self._mix(node, [] if self._sorted.follow(node, read, self._rule) else read)
        elif not self._rule(node, read):
            self._mix(node, read)

    def _begin(self, node: Node) -> None:
        found = None if node in self._whole else self._candidate(node)
        if found is None or found[2] != self._most_tokens[found[1]]:  # A table of positions has the same length.
            return
        source, sizes = found[0], sizes_in(found[0])[:2]
        while changes_dtype_only(source):
            source = source.all_input_nodes[0]
        axes = iter((FIRST, SECOND))
        factors = (*(() if size == 1 else (next(axes),) for size in sizes), ())
        sizes = tuple(size for size in sizes if size != 1)
        grid = Grid(
            self._sources.setdefault(source, Tokens(sizes, planned(source).device)),
            factors,
            sizes,
            (WHOLE,) * len(sizes),
        )
        if all(grid.moved(dims, 3) for _, dims in dims_of(node)):
            self.grids[node], self.packed[node] = [grid], Packed(dict.fromkeys(rows_of_layer(node), grid))

    def _mix(self, node: Node, operands: Iterable[Node]) -> None:
        """The node is to get these as they would be without skipping."""
        for operand in operands:
            needs = self._needs_to_be_exact(operand)
            if needs is not None:
                self.needs.setdefault(node, []).extend(dict.fromkeys(needs.values()))
                self.exact |= needs.keys()
            else:
                self._mixed += [(node, operand, each.tokens) for each in self._unspecified(operand)]

    def _unspecified(self, node: Node) -> list[Grid]:
        return [each for each in self.grids.get(node, ()) if not each.is_zero]

    def _needs_to_be_exact(self, node: Node, depth: int = 6) -> dict[Node, Need] | None:
        """A value is exact if data has overwritten its skipped tokens, as before a pool or a convolution.

        The result has that need for each node from there to this one.
        """
        grids = self._unspecified(node)
        if not grids:
            return {}
        if len(grids) > 1 or not depth or self._sorted.holds(node):
            return None
        if (filled := self.finder.fill_of(node)) is not None:
            return {node: Need(Reading.IS_NOT_FILLED, grids[0], (filled[1],))}
        for factor in tensor_inputs(node) if info(node).op.name == "mul" else ():
            if _varies_along(factor, grids[0]) and isinstance(way := self.finder.way_to(factor, node), Data):
                return {node: Need(Reading.IS_NOT_ZEROED, grids[0], (way,))}
        sources = [each for each in read_by(node) if each in self.grids]
        is_unary = len(sources) == 1 and not rows_of_layer(node)
        before = self._needs_to_be_exact(sources[0], depth - 1) if is_unary else None
        return before | {node: before[sources[0]]} if before else None

    def _rule(self, node: Node, read: list[Node]) -> bool:
        """Give the node its grids and needs. False if it mixes all that it reads."""
        name, first = info(node).op.name, read[0]
        if node.target in (take_rows, cross_entropy, linear_cross_entropy) or name in ("cross_entropy", "nll_loss"):
            return self._loss(node, read)
        if node.target is attention_by_hand or name == "scaled_dot_product_attention":
            return self._attention(node, read)
        if name == "multi_head_attention_forward":
            return self._multi_head_attention(node, read)
        if is_reshape(node):
            grids = [each.reshaped(sizes_in(first), sizes_in(node)) for each in self.grids[first]]
            if None in grids or read != [node.args[0]]:
                return False
            self.grids[node] = list(filter(None, grids))
            self._pack(node, [(first, [])])
            return True
        if name == "getitem":
            return self._index(node, read)
        dims = dims_of(node)
        if name == "softmax" and dims and self._softmax(node, dims[0][1].index(None)):
            return True
        self._combine(node, read, dims)
        return True

    def _combine(self, node: Node, read: list[Node], dims: Dims) -> None:
        """For an op that `dims` describe."""
        ndim, found, summed = len(sizes_in(node)), [], []
        keeps_zeros = info(node).op.keeps_numbers or changes_dtype_only(node) or rate_of_dropout(node) is not None
        mixed = set(read).difference(each for each, _ in dims)
        for operand, places in dims:
            for grid in self.grids.get(operand, ()):
                letters = {places[dim]: grid.factors[dim] for dim in grid.dims}
                if any(isinstance(each, str) for each in letters) and None not in letters:
                    summed.append((operand, grid, (letters, grid.cuts)))
                elif (moved := grid.moved(places, ndim)) is None:
                    mixed.add(operand)
                elif keeps_zeros or not grid.is_zero:
                    found.append((operand, moved))
        for operand, grid, place in summed:  # Each unspecified term must be multiplied by zero.
            zero = next((other for _, other, own in summed if other.is_zero and own == place), None)
            if zero is None:
                mixed.add(operand)
            else:
                zero.tokens.join(grid.tokens)
        self._mix(node, sorted(mixed))
        self._give(node, [grid for operand, grid in found if operand not in mixed])
        if not (mixed or summed):
            self._pack(node, dims)

    def _give(self, node: Node, grids: list[Grid]) -> None:
        """Grids that lie alike are of the same tokens."""
        by_place: dict[Any, Grid] = {}
        for grid in grids:
            by_place.setdefault((grid.tokens.sizes, *grid[1:]), grid).tokens.join(grid.tokens)
        if by_place:
            self.grids[node] = list(by_place.values())

    def _pack(self, node: Node, dims: Dims) -> None:
        """Have a node run packed, if that is worth it and each operand can follow."""
        grid, *others = self.grids.get(node) or [None]  # type: ignore[list-item]
        if grid is None or others or grid.is_zero or not grid.is_whole or first_tensor(node) is None:
            return
        is_product = bool(rows_of_layer(node)) or info(node).op.name in ("addmm", "mm", "matmul")
        if not (is_product or any(each in self.packed for each, _ in dims)):
            return
        packed, ndim = Packed({}), len(grid.factors)
        for operand, places in dims:
            if own := self.grids.get(operand):
                if len(own) > 1 or own[0].is_zero:
                    return
                packed.operands[operand] = own[0]
            elif any(dim in grid.dims and size != 1 for dim, size in zip(places, sizes_in(operand), strict=True)):
                extra = ndim - len(places)
                if extra < 0 or any(places[dim - extra] != dim for dim in grid.dims if dim >= extra):
                    return
                packed.operands[operand] = grid
        if is_reshape(node) or info(node).op.name in EXPANDS:
            packed.sizes = _packed_sizes(node, grid)
            if packed.sizes is None:
                return
        self.packed[node] = packed

    def _index(self, node: Node, read: list[Node]) -> bool:
        found = index_by_dim(node)
        if found is None or read != [node.args[0]]:
            return False
        (x,), (entries, places), after = read, found, sizes_in(node)
        is_advanced = any(isinstance(each, Node) and is_tensor(each) for each in entries)
        grids = []
        for grid in self.grids[x]:
            kept = None if is_advanced else _sliced(grid, entries, places, sizes_in(x), after)
            if kept is None:
                return len(self.grids[x]) == 1 and self._pick(node, grid, entries)
            grids.append(kept)
        self._give(node, grids)
        self._pack(node, [(x, places)])
        return True

    def _pick(self, node: Node, grid: Grid, entries: list[Any]) -> bool:
        """For an index that takes some tokens, such as each sequence's first or last."""
        leading = max(grid.dims) + 1
        shape = sizes_in(node.all_input_nodes[0])
        if not all(shape[dim] == 1 or grid.axis_at(dim) is not None for dim in range(leading)):
            return False
        index = []
        for entry in entries[:leading]:
            is_fixed = not isinstance(entry, slice) or _cut_of(entry) is not None
            index.append(_cut_of(entry) if isinstance(entry, slice) else self.finder.way_to(entry, node))
            if not is_fixed or index[-1] is None:
                return False
        self.needs[node] = [Need(Reading.IS_PICKED, grid._replace(factors=grid.factors[:leading]), tuple(index))]
        return True

    def _loss(self, node: Node, read: list[Node]) -> bool:
        args: Any = node.args
        x, class_dim, reduction = read[0], 1, "none"
        if node.target is take_rows:
            class_dim, (labels, ignored) = -1, args[1].args[0].args
        elif node.target is linear_cross_entropy:
            class_dim, labels, (ignored, reduction) = -1, args[3], args[5:7]
        elif node.target is cross_entropy:
            labels, _, ignored, reduction = args[1:5]
        else:
            names = dict.fromkeys(("input", "target", "weight", "size_average"))
            _, labels, _, _, ignored, old, reduction = arguments(
                node, **names, ignore_index=-100, reduce=None, reduction="mean"
            )
            reduction = reduction if old is None else "none"
        way = self.finder.way_to(labels, node)
        if read != [*args[:1]] or len(self.grids[x]) > 1 or self.grids[x][0].is_zero or not isinstance(way, Data):
            return False
        ndim = planned(x).ndim
        places = [None if dim == class_dim % ndim else dim - (dim > class_dim % ndim) for dim in range(ndim)]
        grid = self.grids[x][0].moved(places, ndim - 1)
        rows = tuple(size for size, place in zip(shape_of(x), places, strict=True) if place is not None)
        if grid is None or planned(labels).is_floating_point() or shape_of(labels) != rows or type(ignored) is not int:
            return False
        self.needs[node] = [Need(Reading.HAS_LABEL, grid, (way, ignored))]
        if reduction != "none" and grid.is_whole and x in self.packed:
            self.packed[node] = Packed({x: self.grids[x][0], labels: grid})
        return True

    def _attention(self, node: Node, read: list[Node]) -> bool:
        query, key, value, mask = arguments(node, **ATTENTION_ARGUMENTS)[:4]
        ndim = len(sizes_in(node))
        if mask in read or any(len(sizes_in(each)) != ndim for each in (query, key, value)):
            return False
        fills = self.finder.fills_in(mask, node)
        if node.kwargs.get("is_filled"):
            fills = [Fill(SWALLOWS_SCORES, each.value, is_true=False) for each in fills]
        rows = [*range(ndim - 1), None]
        queries = [each.moved(rows, ndim) for each in self._unspecified(query)]
        if None in queries:
            return False
        self._give(node, list(filter(None, queries)))
        self._attend(node, [key, value], [*range(ndim - 2), ndim - 1, None], fills, self.grids.get(node, []))
        if query in self.packed and node in self.grids:  # Whichever kernel it takes, its result is packed again.
            self.packed[node] = Packed({})
        return True

    def _multi_head_attention(self, node: Node, read: list[Node]) -> bool:
        """Its tensors are (length, batch, width), and its scores are taken to be (batch, query, key)."""
        query, key, value = node.args[:3]
        mask = node.args[14] if len(node.args) > 14 else node.kwargs.get("key_padding_mask")
        way = self.finder.way_to(mask, node)
        has_weights = planned(node)[1] is not None and any(each.args[1:] == (1,) and each.users for each in node.users)
        if not {query, key, value}.issuperset(read) or len(sizes_in(node)) != 3 or has_weights:
            return False
        queries = [each.moved([0, 1, None], 3) for each in self._unspecified(query)]  # type: ignore[arg-type]
        if None in queries:
            return False
        self._give(node, list(filter(None, queries)))
        is_boolean = isinstance(way, Data) and planned(mask).dtype is torch.bool
        fills = [Fill(-torch.inf, way) if is_boolean else Fill(way)] if isinstance(way, Data) else []
        self._attend(node, [key, value], [1, 0], fills, [])  # type: ignore[list-item]
        return True

    def _attend(self, node: Node, sources: list[Node], dims: list[Any], fills: list[Fill], queries: list[Grid]) -> None:
        """`dims` has the place in the scores of each dimension of the keys and values."""
        ndim = 1 + max(dim for dim in dims if dim is not None)
        grids = [each.moved([*dims, None], ndim) for source in sources for each in self._unspecified(source)]
        if not grids:
            return
        first = grids[0]
        are_alike = first and all(each and (each.factors, each.cuts) == (first.factors, first.cuts) for each in grids)
        if not (fills and first and are_alike and first.axis_at(-1) is not None and len(queries) < 2):
            self._mix(node, [each for each in sources if each in self.grids])
            return
        for grid in filter(None, grids):
            first.tokens.join(grid.tokens)
        self.needs[node] = [Need(Reading.ATTENDS, first, tuple(fills), next(iter(queries), None))]

    def _softmax(self, node: Node, dim: int) -> bool:
        """For attention that is written out. Its weights are zero at the keys that a fill has hidden."""
        x = scores = node.all_input_nodes[0]
        found = [at for at, each in enumerate(self.grids[x]) if each.factors[dim]]
        while changes_dtype_only(scores) or is_reshape(scores):
            scores = scores.all_input_nodes[0]
        grids, fills = self.grids[x], self.finder.fills_in(scores, node)
        if len(found) != 1 or len(grids) > 2 or not fills or any(each.is_zero for each in grids):
            return False
        (at,), before = found, self.grids.get(scores, [])
        axis = grids[at].axis_at(dim)
        if axis is None or len(before) != len(grids) or (~axis,) not in before[at].factors:
            return False
        key_dim = before[at].factors.index((~axis,)) - len(before[at].factors)
        self.needs[node] = [
            Need(Reading.ATTENDS, before[at], tuple(fills), next(iter(before[:at] + before[at + 1 :]), None), key_dim)
        ]
        self.grids[node] = [each._replace(is_zero=place == at) for place, each in enumerate(grids)]
        return True


def is_reshape(node: Node) -> bool:
    if node.target is not with_rows and info(node).op.name not in _RESHAPES:
        return False
    return not info(node).op.in_place and planned(node).dtype is planned(node.all_input_nodes[0]).dtype


def read_by(node: Node) -> list[Node]:
    """The operands whose numbers an op depends on."""
    is_size = not is_tensor(node) and (info(node).op.name in _SIZES or node.target is getattr)
    if is_size or node.target is in_shape_of_logits:
        return []
    return node.all_input_nodes if node.op == "output" or is_opaque(node) else tensor_inputs(node)


def _number_of_keys(node: Node) -> int | None:
    name = info(node).op.name
    if node.target is attention_by_hand or name == "scaled_dot_product_attention":
        return shape_of(arguments(node, query=None, key=None)[1])[-2]
    if name == "multi_head_attention_forward":
        return shape_of(node.args[1])[0]  # type: ignore[arg-type]
    return shape_of(node)[-1] if name == "softmax" and len(sizes_in(node)) > 2 else None


def _may_write(node: Node) -> bool:
    """Whether all that a node writes to could as well be a copy, since nothing reads it later by another way."""
    target = written_by(node)
    if target is None:
        return not writes_of(node)
    dtype = planned(target).dtype  # The values and the indices that one op gives are no aliases.
    earlier = [each for each in aliases_of(target) if each < node and getattr(planned(each), "dtype", dtype) is dtype]
    is_private = all(each.op.startswith("call") and all(user <= node for user in each.users) for each in earlier)
    return is_private and writes_of(node) == [target] and target is node.args[0]


def _varies_along(factor: Node, grid: Grid) -> bool:
    sizes = sizes_in(factor)
    extra = len(grid.factors) - len(sizes)
    return all(dim >= extra and sizes[dim - extra] != 1 for dim in grid.dims)


def _cut_of(entry: slice) -> tuple[Any, ...] | None:
    cut = entry.start, entry.stop, entry.step
    return None if any(isinstance(each, Node) for each in cut) else cut


def _sliced(grid: Grid, entries: list[Any], places: list[Any], before: Any, after: Any) -> Grid | None:
    """The grid after a basic index, unless that picks single tokens."""
    sizes, cuts = list(grid.sizes), list(grid.cuts)
    for dim in grid.dims:
        entry, axis = entries[dim], grid.axis_at(dim)
        if not isinstance(entry, slice) or after[places[dim]] == 1:
            return None
        if entry.start in (None, 0) and entry.step in (None, 1) and after[places[dim]] == before[dim]:
            continue
        if axis is None or cuts[axis] != WHOLE or (cut := _cut_of(entry)) is None:
            return None
        sizes[axis], cuts[axis] = after[places[dim]], cut
    return grid._replace(sizes=tuple(sizes), cuts=tuple(cuts)).moved(places, len(after))


def _packed_sizes(node: Node, grid: Grid) -> list[int] | None:
    """A reshape's or an expansion's sizes, in which -1 stands for the dimension that has the rows."""
    last, sizes = ~(len(grid.sizes) - 1), []
    for size, own in zip(sizes_in(node), grid.factors, strict=True):
        fixed = torch.Size(each for each in own if each > 0).numel()
        sizes.append(-1 if last in own else fixed if own else size)
    return sizes if all(isinstance(each, int) and each for each in sizes) else None
