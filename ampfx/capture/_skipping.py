"""`skip_padding` at run time: chooses a graph's padded or packed form for each batch, and says what it chose."""

from __future__ import annotations

import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch.fx import GraphModule

from ampfx._errors import UsageError, brief
from ampfx._progress import progress
from ampfx._torch.autograd import top_saved_tensor_hooks
from ampfx._torch.fx import example_value
from ampfx._torch.shapes import VaryingSizes
from ampfx._torch.tensors import expression_of
from ampfx.capture._call import Call
from ampfx.kernels.layers.packing._returned import count_gradients
from ampfx.passes.padding._pack import packed_graph
from ampfx.passes.padding._proof import Proof
from ampfx.passes.padding._selection import Form

_Planned = TypeVar("_Planned")
Guard = Callable[[Sequence[int]], bool]
_LEAST_UNWARNED = 0.5  # The share of a graph's work that runs packed.
_MOST_UNPROVEN = 64  # Runs before a warning. Blocks may share a graph.
_UNPROVEN = (
    "skip_padding runs a graph padded until a backward has shown that the code after it reads none of the padding."
)


def could_skip(graph: GraphModule, args: Sequence[Any]) -> list[str]:
    """What `explain` says of a model without the option."""
    try:
        proof = Proof(graph)
        return proof.what_could_be_skipped(proof.select(args))
    except Exception as error:
        return [f"skip_padding=True would have no effect: {_failure(error)}."]


def _failure(error: Exception) -> str:
    return f"ampfx failed to pack a graph ({brief(error)})"


@dataclasses.dataclass
class Choice(Generic[_Planned]):
    """How a batch runs."""

    packed: _Planned | None = None
    inputs: Sequence[Any] = ()
    watch: Callable[[Sequence[Any]], None] | None = None
    """Takes the padded graph's results."""


class Skipping(Generic[_Planned]):
    """The packed forms of one graph. Each is made when a batch first needs it."""

    def __init__(self, graph: GraphModule, plan: Callable[[GraphModule], _Planned], *, ends_method: bool) -> None:
        self._ends_method, self._unproven = ends_method, 0
        self._gradients: weakref.WeakKeyDictionary[Any, dict[int, int]] = weakref.WeakKeyDictionary()
        """By the module that the user calls: for each unspecified result, the skipped tokens that got a gradient."""
        self.compile: Callable[..., None] | None = None
        """Takes a packed graph, its fake inputs, and real ones as `samples`."""
        self._plan = plan
        self._forms: dict[Form, list[tuple[Guard, _Planned]]] = {}
        self._failure: str | None = None
        try:
            self._proof = Proof(graph)
        except Exception as error:
            self._failure = _failure(error)

    def choose(
        self, args: Sequence[Any], call: Call, notes: list[str] | None, obstacle: str | None, *, is_outermost: bool
    ) -> Choice[_Planned]:
        """`notes` are those of `explain`. `obstacle` is a reason to run padded."""
        tell = call.notices.once if torch.is_grad_enabled() else call.notices.note
        gradients = None
        if self._failure is None:
            proof = self._proof
            if proof.why_declined is not None:
                (tell if proof.share < _LEAST_UNWARNED else call.notices.note)(proof.why_declined, proof.why_declined)
            if not proof.share:
                return Choice()
            if proof.unspecified and not (is_outermost and self._ends_method):
                gradients = self._gradients.setdefault(call.method and call.method.original, {})
                # A checkpoint around the graph must get the same form again, whatever a backward shows meanwhile.
                if any(gradients.values()) or not torch.is_grad_enabled() or top_saved_tensor_hooks(True):
                    obstacle = "code after a graph break may read the padding"
        if obstacle := self._failure or obstacle:
            tell(obstacle, f"skip_padding has had no effect: {obstacle}.")
            return Choice()
        found = self._proof.select(args)
        if found is not None and found.stray_labels:
            raise UsageError(
                f"With skip_padding, tokens that the attention mask hides are not computed, but {found.stray_labels:,} "
                "of them have a label. Set those labels to the ignored index, as by labels.masked_fill(attention_mask "
                "== 0, -100), or transform without skip_padding."
            )
        if found and found.form and gradients is not None and len(gradients) < len(self._proof.unspecified):
            self._unproven += 1
            if notes is not None:
                notes.append(_UNPROVEN)
            elif self._unproven == _MOST_UNPROVEN:
                tell(_UNPROVEN, _UNPROVEN)
            return Choice(watch=functools.partial(self._watch, gradients, found.is_skipped))
        if found is not None and notes is not None:
            notes.append(self._proof.what_was_skipped(found))
        if found is None or found.form is None:
            return Choice()
        try:
            return Choice(self._graph_for(found.form, args, found.inputs), [*args, *found.inputs])
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self._failure = _failure(error)
            return self.choose(args, call, notes, None, is_outermost=is_outermost)

    def _watch(self, gradients: dict[int, int], is_skipped: Any, results: Sequence[Any]) -> None:
        """No graph shows what the model's other code reads of these results, but its backward does."""
        for number, (position, grid) in enumerate(self._proof.unspecified):
            for result in results[position : position + 1]:
                tell = functools.partial(gradients.__setitem__, number)
                count_gradients(result, grid.factors, grid.slices, is_skipped[grid.tokens.root], tell)

    def _graph_for(self, form: Form, args: Sequence[Any], given: Sequence[Any]) -> _Planned:
        analysis, selector, known = self._proof.analysis, self._proof.selector, self._forms.setdefault(form, [])
        sizes = [*(args[at] for at in analysis.finder.symbols.values()), *given[: 3 * len(selector.sets) : 3]]
        for holds, made in known:
            if holds(sizes):
                return made
        graph = packed_graph(analysis, selector, form)
        made = self._plan(graph)
        if self.compile is None:
            known.append((lambda sizes: True, made))
            return made
        varying, fakes = self._fake_inputs(args, given)
        for node, fake in zip(graph.graph.find_nodes(op="placeholder"), fakes, strict=False):
            node.meta["example_value"] = fake
        with varying.compiling(), progress("compiling the model without its padding"):
            self.compile(made, fakes, samples=[*args, *given][: len(fakes)])
        known.append((varying.guard(), made))
        return made

    def _fake_inputs(self, args: Sequence[Any], given: Sequence[Any]) -> tuple[VaryingSizes, list[Any]]:
        """With the sizes that vary for Dynamo, and the numbers of rows."""
        sizes, analysis, selector = VaryingSizes(), self._proof.analysis, self._proof.selector
        symbols = {symbol: expression_of(sizes.add(args[at])) for symbol, at in analysis.finder.symbols.items()}

        def size(expression: Any, value: int) -> Any:
            return value if isinstance(expression, int) else sizes.size(expression.xreplace(symbols), value)

        def fake(traced: Any, value: Any) -> Any:
            if not isinstance(traced, torch.Tensor):
                return size(expression_of(traced), value)
            shape, strides = (
                [*map(size, map(expression_of, own), values)]
                for own, values in ((traced.shape, value.shape), (traced.stride(), value.stride()))
            )
            return sizes.tensor(value, shape, strides)

        traced = map(example_value, analysis.graph.graph.find_nodes(op="placeholder"))
        fakes, rest, grids = [*map(fake, traced, args)], iter(given), {}
        for tokens in selector.sets:
            count, rows, places = sizes.add(next(rest)), next(rest), next(rest)
            grid = grids[tokens] = [*map(size, tokens.sizes, places.shape)]
            fakes += [count, sizes.tensor(rows, [count], [1]), sizes.tensor(places, grid, [*grid[1:], 1])]
        for need in selector.masks:
            fakes.append(sizes.tensor(next(rest), [2 * math.prod(grids[need.grid.tokens][:-1]) + 1], [1]))
        return sizes, fakes
