"""What can be skipped in one graph, and what `explain` says of that."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ampfx._sources import source_of
from ampfx._torch.modes import transforms_ops, unseen_by_dispatch_modes
from ampfx._torch.tensors import is_plain, size_hint, tree_leaves
from ampfx.passes._node_info import info, planned
from ampfx.passes._patterns import shape_of
from ampfx.passes.padding._analysis import Analysis, Reading
from ampfx.passes.padding._checkpoints import flattened
from ampfx.passes.padding._dims import rows_of_layer
from ampfx.passes.padding._selection import Selection, Selector
from ampfx.rules._catalog import Kind


class Proof:
    """The analysis of a lowered graph, which stays as it is."""

    def __init__(self, graph: GraphModule) -> None:
        self.analysis = analysis = Analysis(flattened(graph))
        self.selector = Selector(analysis)
        flat = analysis.graph.graph
        work = {node: _work_of(node) for node in flat.nodes if info(node).op.kind is Kind.ALLOW}
        self.share = sum(work[node] for node in work if node in analysis.packed) / max(sum(work.values()), 1)
        """Of the work in its linear layers, what runs packed."""
        outputs: Any = flat.output_node().args[0]
        self.unspecified = [
            (position, grid)
            for position, node in enumerate(outputs)
            for grid in analysis.grids.get(node, ())
            if not (grid.is_zero or node in analysis.exact)
        ]
        """The results that are so at the skipped tokens, by position."""
        self.why_declined = None
        for node in analysis.declined[-1:]:
            reader = f"{info(node).op.spelling or node.name} at {source_of(node)}"
            self.why_declined = (
                f"skip_padding leaves {1 - self.share:.0%} of the work in a graph's linear layers padded, since "
                f"{reader} may read the padding."
            )

    def select(self, args: Sequence[Any]) -> Selection | None:
        are_plain = all(is_plain(args[at]) for at in self.analysis.finder.tensors_read)
        if not (self.share and are_plain) or transforms_ops():
            return None
        with torch.no_grad(), unseen_by_dispatch_modes():
            return self.selector.select(args)

    def what_was_skipped(self, found: Selection) -> str:
        if found.is_blind:
            return (
                "skip_padding ran this batch padded: a token whose result is read has all its keys hidden by a finite "
                "number, and so attends to the padding too."
            )
        if found.form is None:
            return f"skip_padding ran this batch padded: {found.skipped:,} of its {found.tokens:,} tokens are too few."
        attentions = sum(need.reading is Reading.ATTENDS for need in self.analysis.all_needs())
        patterns = dict(zip(self.selector.masks, found.form.patterns, strict=True))
        by_sequence = sum(patterns[need] is not None for need in self.selector.mask_of.values())
        return (
            f"skip_padding skipped {self._saving(found)}. {by_sequence} of {attentions} attentions ran on each "
            "sequence's own length."
        )

    def what_could_be_skipped(self, found: Selection | None) -> list[str]:
        if found is None or not (found.form or found.stray_labels):
            return []
        condition = f", once the {found.stray_labels:,} labels at padding are ignored" * bool(found.stray_labels)
        return [f"skip_padding=True would skip {self._saving(found)}{condition}."]

    def _saving(self, found: Selection) -> str:
        share = found.skipped / found.tokens * self.share
        return f"{found.skipped:,} of this batch's {found.tokens:,} tokens, or {share:.0%} of the work in linear layers"


def _work_of(node: Node) -> int:
    """For a linear layer, its multiplications."""
    rows = rows_of_layer(node) or node.all_input_nodes[:1] * (info(node).op.name == "grouped_mm")
    rows = rows or node.all_input_nodes[1:2] * (info(node).op.name == "addmm")
    results = (each for each in tree_leaves(planned(node)) if isinstance(each, torch.Tensor))
    return sum(shape_of(rows[0])[-1] * math.prod(map(size_hint, each.shape)) for each in results) if rows else 0
