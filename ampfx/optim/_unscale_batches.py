"""Sorts gradients into the batches that the unscale kernels take.

The first step sorts them one by one and keeps a `_GradientPlan`. Later steps only compare them with it, in one call.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from ampfx._dtypes import CASTABLE, FP32
from ampfx._torch.tensors import guard_metadata, is_plain, local_part, sparse_values, storage_ids
from ampfx.kernels.step._batches import Gradients, Mode, is_dense
from ampfx.kernels.step._select import kernels_for
from ampfx.optim._half_weights import set_grad
from ampfx.optim._step_graph import Shape, on_device, unscale_graph
from ampfx.optim._step_passes import compiled

_MOST_PLANS = 32


class Alike(NamedTuple):
    """Leaves whose gradients are ordinary dense tensors of one dtype on one device, and those gradients."""

    leaves: list[torch.Tensor]
    grads: list[torch.Tensor]


class _GradientPlan(NamedTuple):
    """Which gradients are alike, and which are not ordinary, by their places. It holds no tensor."""

    holds_for: Callable[..., bool]
    alike: list[list[int]]
    others: list[int]


_PLANS: dict[tuple[Any, ...], _GradientPlan] = {}


def sort_gradients(leaves: Iterable[torch.Tensor]) -> tuple[list[Alike], list[torch.Tensor]]:
    """The leaves that have an ordinary gradient, and those that have another."""
    leaves = [leaf for leaf in leaves if leaf.grad is not None]
    grads: list[Any] = [leaf.grad for leaf in leaves]
    key = *map(id, leaves), *[grad.dtype for grad in grads[:1]]  # Half gradients are widened as they accumulate.
    plan = _PLANS.get(key)
    if plan is None or not plan.holds_for(*grads):
        if len(_PLANS) >= _MOST_PLANS:
            _PLANS.clear()
        plan = _PLANS[key] = _plan_for(grads)
    alike = [Alike([leaves[row] for row in rows], [grads[row] for row in rows]) for rows in plan.alike]
    return alike, [leaves[row] for row in plan.others]


def _plan_for(grads: list[torch.Tensor]) -> _GradientPlan:
    rows: dict[Any, list[int]] = collections.defaultdict(list)
    for row, grad in enumerate(grads):
        is_ordinary = is_plain(grad) and _is_for_kernels(grad) and not grad.requires_grad
        rows[(grad.device, grad.dtype) if is_ordinary else None].append(row)
    others = rows.pop(None, [])
    holds_for = guard_metadata(grads) if grads and all(map(is_plain, grads)) else lambda *grads: False
    return _GradientPlan(holds_for, list(rows.values()), others)


def _is_for_kernels(numbers: torch.Tensor) -> bool:
    return numbers.dtype in CASTABLE and is_dense(numbers) and type(numbers) is torch.Tensor and not numbers.is_neg()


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
    leaves = [leaf for leaf in leaves if leaf.grad is not None]
    grads: list[Any] = [leaf.grad for leaf in leaves]
    storages = storage_ids(grads)
    if len(set(storages)) == len(storages):
        return
    last_storage, end = None, 0
    places = [(storage, grads[at].data_ptr(), at) for at, storage in enumerate(storages) if storage is not None]
    for storage, start, at in sorted(places):
        if storage == last_storage and start < end and is_dense(grads[at]) and not grads[at].requires_grad:
            set_grad(leaves[at], grads[at].clone())
        else:  # Such as the next part of DDP's bucket.
            last_storage, end = storage, start + grads[at].nbytes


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
        targets = [numbers if target is source else target]
        self.add_alike(Alike([owner], [numbers]), mode, targets, factor, plain=_is_for_kernels(numbers))

    def add_alike(
        self, alike: Alike, mode: Mode, targets: list[torch.Tensor], factor: torch.Tensor, *, plain: bool = True
    ) -> None:
        first = alike.grads[0]
        key = mode, first.device, first.dtype, targets[0].dtype, plain, id(factor)
        at = self._index.get(key)
        if at is None:
            at = self._index[key] = len(self.batches)
            self.batches.append(Gradients(mode, [], [], plain))
            self.factors.append(on_device(factor if factor.dtype is FP32 else factor.float(), first.device))
            self.owners.append([])
        self.batches[at].sources += alike.grads
        self.batches[at].targets += targets
        self.owners[at] += alike.leaves

    def add_widened(self, alike: Alike, factor: torch.Tensor) -> None:
        """Their products are to be new gradients in fp32."""
        targets = [torch.empty_like(grad, dtype=FP32) for grad in alike.grads]
        self.new_grads |= zip(map(id, alike.leaves), zip(alike.leaves, targets, strict=True), strict=True)
        self.add_alike(alike, Mode.WRITE, targets, factor)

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
