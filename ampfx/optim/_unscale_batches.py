"""Sorts gradients into the batches that the unscale kernels take."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import Any

import torch

from ampfx._dtypes import CASTABLE, FP32
from ampfx._torch.tensors import is_plain, local_part, sparse_values, storage_id
from ampfx.kernels.step._batches import Gradients, Mode, is_dense
from ampfx.kernels.step._select import kernels_for
from ampfx.optim._half_weights import set_grad
from ampfx.optim._step_graph import Shape, on_device, unscale_graph
from ampfx.optim._step_passes import compiled


def numbers_of(grad: torch.Tensor) -> torch.Tensor:
    """A gradient's numbers on this rank, as a real, strided tensor that shares its memory."""
    if type(grad) is not torch.Tensor:
        grad = local_part(grad)
    if grad.layout is not torch.strided:
        grad = sparse_values(grad)
    return torch.view_as_real(grad.conj() if grad.is_conj() else grad) if grad.is_complex() else grad


def separate_gradients(leaves: Iterable[torch.Tensor]) -> None:
    """Give a copy to each leaf whose gradient overlaps another's, and would be multiplied in place twice.

    Autograd hands out views of one tensor, as for `a.view(1, -1) + b.view(1, -1)`.
    """
    by_storage: dict[int, list[tuple[torch.Tensor, torch.Tensor]]] = collections.defaultdict(list)
    for leaf in leaves:
        if (grad := leaf.grad) is not None and is_plain(grad):
            by_storage[storage_id(grad)].append((leaf, grad))
    for sharers in by_storage.values():
        end = 0
        for leaf, grad in sorted(sharers, key=lambda pair: pair[1].data_ptr()) if len(sharers) > 1 else ():
            if grad.data_ptr() < end and is_dense(grad) and not grad.requires_grad:
                set_grad(leaf, grad.clone())
            else:  # Such as the next part of DDP's bucket.
                end = grad.data_ptr() + grad.nbytes


class UnscaleBatches:
    """Gradients to multiply, check and measure, each with the leaf that owns it. Adding one changes nothing."""

    def __init__(self) -> None:
        self.batches: list[Gradients] = []
        self.factors: list[torch.Tensor] = []
        self.owners: list[list[torch.Tensor]] = []
        self.new_grads: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        """Each leaf, by its id, whose `.grad` is to be another tensor once the kernels have filled that."""
        self._index: dict[tuple[Any, ...], int] = {}

    def add(
        self, owner: torch.Tensor, mode: Mode, source: torch.Tensor, target: torch.Tensor, factor: torch.Tensor
    ) -> None:
        """`factor` is an fp32 scalar, and must be the same object for gradients that are to share a launch."""
        numbers = numbers_of(source)
        target = numbers if target is source else target
        plain = (
            numbers.dtype in CASTABLE and is_dense(numbers) and type(numbers) is torch.Tensor and not numbers.is_neg()
        )
        key = mode, numbers.device, numbers.dtype, target.dtype, plain, id(factor)
        at = self._index.get(key)
        if at is None:
            at = self._index[key] = len(self.batches)
            self.batches.append(Gradients(mode, [], [], plain))
            self.factors.append(on_device(factor if factor.dtype is FP32 else factor.float(), numbers.device))
            self.owners.append([])
        self.batches[at].sources.append(numbers)
        self.batches[at].targets.append(target)
        self.owners[at].append(owner)

    def replace_grad(self, leaf: torch.Tensor, grad: torch.Tensor) -> None:
        self.new_grads[id(leaf)] = leaf, grad

    @property
    def devices(self) -> tuple[torch.device, ...]:
        return tuple(batch.device for batch in self.batches)

    def check_kernels(self) -> None:
        """Get each kernel's first-use check done, which may warn or run out of memory, before any gradient changes."""
        for batch in self.batches:
            kernels_for(batch.device).for_gradients(batch)

    def assign_grads(self) -> list[torch.Tensor]:
        """Give the leaves of the batches that have run their new gradients, and return those leaves."""
        pairs = zip(self.batches, self.owners, strict=True)
        done = [owner for batch, owners in pairs if batch.squares is not None for owner in owners]
        if self.new_grads:
            for owner in done:
                if id(owner) in self.new_grads:
                    set_grad(*self.new_grads[id(owner)])
        return done

    def run(self) -> None:
        """Launch the kernels. Whether that fails or not, `assign_grads` is to follow."""
        if self.batches:
            self.check_kernels()
            compiled(unscale_graph, Shape(self.devices)).forward(self.batches, self.factors)
