"""Counts the bytes that a call has saved for backward, by walking its autograd graph."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from ampfx._torch.autograd import node_number, saved_by
from ampfx._torch.tensors import local_part, storage_id, with_storage
from ampfx.kernels.layers._emulation import unpacked_for_counting


class GraphRun(NamedTuple):
    """One run of a graph under `activation_memory`."""

    numbers: range
    """Those of the autograd nodes that it made."""
    saved: int
    """The bytes that it would have saved without the option."""
    kept: int | None
    """None if a compiler has chosen."""


class SavedCounter:
    """A count of storages, each once. Those of `uncounted`, such as the weights, are left out."""

    def __init__(self, uncounted: Iterable[torch.Tensor]) -> None:
        self._seen: dict[int, object] = {}
        for tensor in uncounted:
            self.bytes_of(tensor)

    def bytes_of(self, value: object) -> int:
        is_tensor = isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value)
        tensor = with_storage(local_part(value)) if is_tensor else None  # type: ignore[arg-type]
        if tensor is None or storage_id(tensor) in self._seen:
            return 0
        self._seen[storage_id(tensor)] = tensor
        return tensor.untyped_storage().nbytes()

    def by_node(self, outputs: Iterable[torch.Tensor], since: int) -> Iterator[tuple[int, int]]:
        """The number and the bytes of each node, from number `since` on, that leads to these tensors."""
        waiting = [each.grad_fn for each in outputs if each.grad_fn is not None]
        nodes = set(waiting)
        while waiting:
            fresh = {child for child, _ in waiting.pop().next_functions if child is not None} - nodes
            fresh = {child for child in fresh if node_number(child) >= since}
            nodes |= fresh
            waiting += fresh
        for node in sorted(nodes, key=node_number):
            yield node_number(node), sum(self.bytes_of(unpacked_for_counting(each)) for each in saved_by(node))


def share_kept(
    outputs: list[torch.Tensor], since: int, runs: list[GraphRun], weights: Iterable[torch.Tensor]
) -> tuple[float, float]:
    """The share of its saved activations that a call keeps, and the share that it saved outside any graph."""
    kept, outside = sum(run.kept or 0 for run in runs), 0
    for number, size in SavedCounter(weights).by_node(outputs, since):
        run = next((run for run in runs if number in run.numbers), None) if size else None
        outside += size * (run is None)
        kept += size * (run is None or run.kept is None)
    saved = max(outside + sum(run.saved for run in runs), 1)
    return kept / saved, outside / saved
