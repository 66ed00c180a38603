"""Chooses a batch's rows, from the data that the analysis has named. It waits for the device once."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ampfx.kernels.layers.attention._masks import HIDES, Pattern, pattern_flags, pattern_from
from ampfx.kernels.layers.linear_cross_entropy._rows import Count, labelled_rows, take_rows
from ampfx.kernels.layers.packing import by_token
from ampfx.kernels.layers.packing._attention import starts_of
from ampfx.passes._node_info import info
from ampfx.passes.padding._analysis import Analysis, Need, Reading
from ampfx.passes.padding._data import Data, Inputs
from ampfx.passes.padding._grids import Grid, Tokens
from ampfx.passes.padding._sequences import runs_by_sequence

_MOST_KEPT = 0.94  # Above this share, gathering costs about what it saves.
_STEPS = 64  # Rows are rounded up to about this fraction of the tokens: a library builds a plan for each number.
_FP8_ROWS = 16


class Form(NamedTuple):
    """What a packed graph takes for granted."""

    patterns: tuple[Pattern | None, ...]
    """For each of a `Selector`'s masks, what it is among the real tokens of each sequence."""
    needs_zeros: bool
    """Some token that no query sees is read all the same."""


class Selection(NamedTuple):
    """What a batch's masks and labels say."""

    tokens: int
    skipped: int
    stray_labels: int = 0
    """The labels at tokens that no query sees."""
    is_blind: bool = False
    """A query that is kept has all its keys hidden by a finite number, and so attends to the padding too."""
    form: Form | None = None
    """None if the batch is to run padded."""
    inputs: Sequence[Any] = ()
    """Those that the packed graph takes behind the graph's own."""
    is_skipped: dict[Tokens, torch.Tensor] | None = None


class _Scores(NamedTuple):
    """What a mask does to attention's scores."""

    sees: torch.Tensor
    is_soft: torch.Tensor | None = None
    """Where it changes a score, but does not hide it."""
    is_blind: torch.Tensor | None = None
    """For each query, as in `Selection`."""


class Selector:
    """The needs of one graph, each once."""

    def __init__(self, analysis: Analysis) -> None:
        self._symbols = analysis.finder.symbols
        self._needs = list(dict.fromkeys(map(_with_roots, analysis.all_needs())))
        self._attends = [need for need in self._needs if need.reading is Reading.ATTENDS]
        self.sets = list(dict.fromkeys(need.grid.tokens for need in self._attends))
        first = {node: _with_roots(own[0]) for node, own in analysis.needs.items() if own}
        self.mask_of = {node: need for node, need in first.items() if runs_by_sequence(analysis, node)}
        self.masks = list(dict.fromkeys(self.mask_of.values()))
        """Those of the attentions that could run on each sequence's own length."""
        self.labels: dict[Node, Need] = {node.args[1]: need for node, need in first.items() if node.target is take_rows}  # type: ignore[misc]
        """By the node that finds the labelled rows of a head."""
        ways = (way for need in self._attends for fill in need.data for way in fill[:2])
        self._chosen = list(
            dict.fromkeys(way for way in ways if isinstance(way, Data) and way.is_chosen and not way.is_nested)
        )
        self._patterns: list[Pattern | None] = []
        self._least_step = _FP8_ROWS if any(info(node).fp8 for node in analysis.packed) else 1

    def select(self, args: Sequence[Any]) -> Selection:
        inputs = Inputs(args, self._symbols)
        scores = {need: _scores_of(need, inputs) for need in self._attends}
        keys = {need: _by_place(own.sees, need.grid, inputs) for need, own in scores.items()}
        seen = {tokens: _any(own for need, own in keys.items() if need.grid.tokens is tokens) for tokens in self.sets}
        total = sum(each.numel() for each in seen.values())
        if all(each.is_cpu and each.all() for each in seen.values()):
            return Selection(total, 0)
        kept, stray, blind = self._kept(seen, scores, inputs)
        ignored = [(inputs.value(need.data[0]) == need.data[1]).reshape(-1) for need in self.labels.values()]
        counts = [each.sum() for each in (*kept.values(), *seen.values(), *ignored, *stray, *blind)]
        flags = [_among_real(scores[need], seen[need.grid.tokens], kept[need.grid.tokens]) for need in self.masks]
        flags += [pattern_flags(inputs.value(way)) for way in self._chosen]
        # Launched before the wait, so that the device has less to catch up on after it.
        orders = [(2 - kept[each].byte() - seen[each].byte()).flatten().argsort(stable=True) for each in self.sets]
        numbers = iter(torch.cat([torch.stack(counts), *flags]).tolist())
        n_kept, n_seen, n_ignored, n_stray, n_blind = (
            [next(numbers) for _ in each] for each in (kept, seen, ignored, stray, blind)
        )
        fits = [(next(numbers), next(numbers)) for _ in flags]
        # Among sequences of one token a mask fits both patterns, and the last batch's needs no other graph.
        patterns = self._patterns = [
            last if all(own) and last else pattern_from(*own)
            for own, last in itertools.zip_longest(fits, self._patterns[: len(self.masks)])
        ]
        for way, pattern in zip(self._chosen, patterns[len(self.masks) :], strict=True):
            way.builder.remember([*map(inputs.value, way.inputs)], pattern)
        found = Selection(total, total - sum(n_kept) + sum(n_stray), sum(n_stray), any(n_blind))
        rows = [order[: self._rounded(count, len(order))] for order, count in zip(orders, n_kept, strict=True)]
        if found.stray_labels or found.is_blind or sum(map(len, rows)) > _MOST_KEPT * total:
            return found

        given: list[Any] = []
        for own, each in zip(rows, seen.values(), strict=True):
            places = own.new_zeros(each.numel()).index_copy_(0, own, torch.arange(len(own), device=own.device))
            given += [len(own), own, places.view(each.shape)]
        for need in self.masks:
            real, count = seen[need.grid.tokens], len(rows[self.sets.index(need.grid.tokens)])
            lengths = real.sum(-1).reshape(-1)
            given.append(lengths.tolist() if real.is_cpu else starts_of(lengths, real.shape[-1], count))
        found = found._replace(is_skipped={tokens: ~each for tokens, each in kept.items()})
        given += found.is_skipped.values()  # type: ignore[union-attr]
        given += [labelled_rows(Count(each, count, None)) for each, count in zip(ignored, n_ignored, strict=True)]
        has_kernel = rows[0].is_cpu or torch.backends.cuda.flash_sdp_enabled()  # type: ignore[no-untyped-call]
        form = Form(tuple(each if has_kernel else None for each in patterns[: len(self.masks)]), n_kept != n_seen)
        return found._replace(form=form._replace(needs_zeros=form.needs_zeros and any(form.patterns)), inputs=given)

    def _kept(
        self, seen: dict[Tokens, torch.Tensor], scores: dict[Need, _Scores], inputs: Inputs
    ) -> tuple[dict[Tokens, torch.Tensor], list[torch.Tensor], list[torch.Tensor]]:
        """The tokens that some op reads, the labels that are at padding, and the blind queries that are kept."""
        kept, stray, blind = dict(seen), [], []
        for need in (need for need in self._needs if need not in scores):
            tokens, read = need.grid.tokens, _by_place(_read_by(need, inputs), need.grid, inputs)
            kept[tokens] = kept[tokens] | read
            if need.reading is Reading.HAS_LABEL:  # With left padding, the last pad predicts the first real token.
                keys = next(each for each in self._attends if each.grid.tokens is tokens)
                axis: Any = keys.grid.axis_at(keys.key_dim)
                is_before_real = seen[tokens].roll(-1, axis)
                is_before_real.select(axis, -1).zero_()
                stray.append(read & ~(seen[tokens] | is_before_real))
        for need, (_, _, is_blind) in scores.items():
            if is_blind is not None and need.queries is not None:
                blind.append(_by_place(is_blind, need.queries, inputs) & kept[need.queries.tokens])
            elif is_blind is not None:
                blind.append(is_blind)
        return kept, stray, blind

    def _rounded(self, count: int, tokens: int) -> int:
        """A compiler would take a single row for a constant."""
        step = max(self._least_step, 1 << (tokens // _STEPS >> 1).bit_length())
        return -(-max(count, 2) // step) * step


def _with_roots(need: Need) -> Need:
    grid, queries = (each and each._replace(tokens=each.tokens.root) for each in (need.grid, need.queries))
    return need._replace(grid=grid, queries=queries)  # type: ignore[arg-type]


def _any(flags: Iterable[torch.Tensor]) -> torch.Tensor:
    return functools.reduce(operator.or_, flags)


def _by_place(flags: torch.Tensor, grid: Grid, inputs: Inputs) -> torch.Tensor:
    """For each token, whether any of its flags is set."""
    sizes = [*map(inputs.size, grid.sizes)]
    own = by_token(flags, grid.factors, sizes)
    own = own.view(torch.uint8).amax([*range(len(sizes), own.ndim)]).view(torch.bool).expand(sizes)  # `any` is slower.
    if grid.is_whole:
        return own
    whole = own.new_zeros([*map(inputs.size, grid.tokens.sizes)])
    whole[grid.slices] = own
    return whole


def _scores_of(need: Need, inputs: Inputs) -> _Scores:
    """What lies between seen and hidden counts as seen for a key, and as hidden for a blind query."""
    bias: Any = 0.0
    for fill in need.data:
        value, condition = inputs.value(fill.value), inputs.value(fill.condition)
        if condition is not None:
            bias = torch.where(condition.bool(), *((value, bias) if fill.is_true else (bias, value)))
        elif value.dtype is torch.bool and len(need.data) == 1:
            return _Scores(value)
        else:
            bias = bias + value
    bias = bias.reshape(*[1] * (len(need.grid.factors) - bias.ndim), *bias.shape)
    sees, peaks = ~(bias <= HIDES / 2), bias.amax(need.key_dim, keepdim=True)
    return _Scores(sees, sees & (bias != 0), (peaks <= HIDES / 4) & (peaks > -torch.inf))


def _read_by(need: Need, inputs: Inputs) -> torch.Tensor:
    first: Any = need.data[0]
    if need.reading is Reading.HAS_LABEL:
        return inputs.value(first) != need.data[1]  # type: ignore[no-any-return]
    if need.reading is Reading.IS_NOT_ZEROED:
        return inputs.value(first) != 0  # type: ignore[no-any-return]
    if need.reading is Reading.IS_NOT_FILLED:
        return inputs.value(first.condition).bool() != first.is_true  # type: ignore[no-any-return]
    sizes = [inputs.size(need.grid.sizes[~own[0]]) if own else 1 for own in need.grid.factors]
    picked = torch.zeros(sizes, dtype=torch.bool, device=need.grid.tokens.device)
    picked[tuple(slice(*each) if isinstance(each, tuple) else inputs.value(each) for each in need.data)] = (
        picked.new_ones(())
    )
    return picked


def _among_real(scores: _Scores, seen: torch.Tensor, kept: torch.Tensor) -> torch.Tensor:
    """`pattern_flags` among the tokens that are seen. Any other that is kept must see no key."""
    length = seen.shape[-1]
    keys, queries = seen.reshape(-1, 1, 1, length), seen.reshape(-1, 1, length, 1)
    pairs, is_skipped = keys & queries, ~kept.reshape(queries.shape)
    earlier = torch.ones(length, length, dtype=torch.bool, device=seen.device).tril_()
    is_plain = torch.stack([((scores.sees == each) | is_skipped).all() for each in (pairs, pairs & earlier)])
    return is_plain if scores.is_soft is None else is_plain & ~(scores.is_soft & queries).any()
