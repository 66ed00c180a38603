"""Knows by what factor each `.grad` is scaled, so that each is unscaled exactly once whatever the order of calls."""

from __future__ import annotations

import array
import itertools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from ampfx._dtypes import FP32, HALF
from ampfx._interrupts import uninterrupted
from ampfx._torch.modes import no_grad_no_modes
from ampfx._torch.tensors import version_of
from ampfx.kernels.step._batches import Mode, is_dense, same_layout
from ampfx.kernels.step._table import upload
from ampfx.optim._half_weights import are_recorded, record_of, set_grad, widen_grad
from ampfx.optim._loss_scale import ScaleValue
from ampfx.optim._ranks import is_distributed, is_sharded, replicas_of
from ampfx.optim._step_graph import on_device
from ampfx.optim._unscale_batches import Alike, UnscaleBatches, separate_gradients, sort_gradients

# Plain tuples, since they are made for each tensor in each step.
_Mark = tuple[weakref.ref[torch.Tensor], ScaleValue]
"""A leaf, and the scale that its gradient carries."""
_Measurement = tuple[weakref.ref[torch.Tensor], torch.Tensor, int]
"""A gradient, the sums of squares of its batch, and the place of its own among them."""


class _Earlier(NamedTuple):
    """A true gradient that is yet to be added, with the `.grad` that it belongs to and that tensor's version."""

    true: torch.Tensor
    grad: weakref.ref[torch.Tensor]
    version: int


class GradScaleTracker:
    """The record of which gradients are scaled, and by what. Any other `.grad` is true. It keeps no leaf alive.

    A mark is set before anything that can fail, and is dropped only when its kernel has run. So after any exception
    each gradient is either true or still marked.
    """

    def __init__(self) -> None:
        self._scaled: dict[int, _Mark] = {}
        self._earlier: dict[int, _Earlier] = {}
        """For some of the marked leaves."""
        self._measured: dict[int, _Measurement] = {}
        """What unscaling found in a gradient. Clipping by value could hide an overflow from the step."""

    @property
    def is_empty(self) -> bool:
        return not (self._scaled or self._measured)

    @property
    def has_marks(self) -> bool:
        return bool(self._scaled)

    def _forget_dead(self) -> None:
        tables: tuple[dict[int, Any], ...] = self._scaled, self._measured
        for table in tables:
            _drop(table, [key for key, entry in list(table.items()) if entry[0]() is None])
        _drop(self._earlier, self._earlier.keys() - self._scaled.keys())

    def mark(self, leaves: Sequence[torch.Tensor], scale: ScaleValue | None) -> None:
        """With None, as true."""
        _drop(self._earlier, map(id, leaves))
        if scale is None:
            _drop(self._scaled, map(id, leaves))
        else:
            self._scaled |= {id(leaf): (weakref.ref(leaf), scale) for leaf in leaves}
            _drop(self._measured, map(id, leaves))  # Those were of the numbers that they held before.

    def scales_of(self, leaves: Sequence[torch.Tensor]) -> list[ScaleValue | None]:
        """The scale that each gradient carries; None if it is true."""
        marks = zip(leaves, map(self._scaled.get, map(id, leaves)), strict=True)
        return [mark[1] if mark is not None and mark[0]() is leaf else None for leaf, mark in marks]

    def _sorted(self, leaves: Sequence[torch.Tensor]) -> list[tuple[ScaleValue | None, list[Alike], list[Any]]]:
        """For each scale that their gradients carry, what `sort_gradients` makes of those."""
        scales = self.scales_of(leaves)
        return [
            (scale, *sort_gradients([leaf for leaf, own in zip(leaves, scales, strict=True) if own is scale]))
            for scale in dict.fromkeys(scales)
        ]

    def note_measured(self, leaves: Sequence[Any], squares: torch.Tensor) -> None:
        """`squares` has a sum for each of their gradients, or one for all."""
        rows = zip(leaves, itertools.cycle(range(len(squares))), strict=False)
        self._measured |= {id(leaf): (weakref.ref(leaf.grad), squares, row) for leaf, row in rows}

    def measured(self, params: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The sums of squares that unscaling has found in these gradients."""
        earlier: dict[int, tuple[torch.Tensor, list[int]]] = {}
        for param in params if self._measured else ():
            if (found := self._measured.get(id(param))) is not None:
                grad, squares, row = found
                if param.grad is not None and grad() is param.grad:
                    earlier.setdefault(id(squares), (squares, []))[1].append(row)
        return [
            squares if len(rows) >= len(squares) else squares[upload(array.array("q", rows), squares.device)]
            for squares, rows in earlier.values()
        ]

    @no_grad_no_modes
    def before_backward(
        self, leaves: Sequence[torch.Tensor], scale: ScaleValue | None, *, unscales_at_once: bool
    ) -> dict[int, torch.Tensor]:
        """Make the present gradients fit to be added to at this scale. Returns those set aside instead, unscaled."""
        self._forget_dead()
        if self._earlier:  # The last backward failed to add them.
            self.unscale([leaf for leaf in leaves if id(leaf) in self._earlier])
        aside: dict[int, torch.Tensor] = {}
        in_their_place: list[tuple[torch.Tensor, torch.Tensor | None]] = []
        batches = UnscaleBatches()
        for carried, groups, others in self._sorted([leaf for leaf in leaves if leaf.grad is not None]):
            ratio = None if carried is scale else ratio_of(scale, carried)
            for alike in groups:
                if {leaf.dtype for leaf in alike.leaves} != {FP32}:
                    others += alike.leaves
                elif ratio is not None:
                    batches.add_alike(alike, Mode.WRITE, alike.grads, ratio)
            for leaf in others:
                grad, is_ours, replicas = leaf.grad, record_of(leaf) is not None, replicas_of(leaf)
                # DDP takes only half gradients for half weights, and a half gradient has no room to be scaled up.
                lacks_room = scale is not None and leaf.dtype in HALF and (unscales_at_once or not is_ours)
                awkward = grad.requires_grad or (grad.is_sparse and leaf.dtype in HALF)
                if replicas is not None or (lacks_room and carried is not scale) or (awkward and (scale or is_ours)):
                    with torch.enable_grad():
                        wide = grad.float() if is_ours else grad
                        aside[id(leaf)] = wide if carried is None else wide * on_device(carried.inverse, wide.device)
                    # DDP remembers that an earlier batch used this weight.
                    has_unused = replicas is not None and replicas.finds_unused and replicas.syncing
                    in_their_place.append((leaf, torch.zeros_like(leaf) if has_unused and not grad.is_sparse else None))
                    continue
                if is_ours:
                    widen_grad(leaf)
                if ratio is not None:
                    batches.add(leaf, Mode.WRITE, leaf.grad, leaf.grad, ratio)
        try:
            batches.run()
        finally:
            self.mark(batches.assign_grads(), scale)
        for leaf, blank in in_their_place:
            set_grad(leaf, blank)
        _drop(self._measured, map(id, leaves))
        for leaf in filter(replicas_of, _halves_under_ddp(leaves)):
            leaf.grad_dtype = leaf.dtype
        self.mark(leaves, None)  # `after_backward` marks them again.
        return aside

    @no_grad_no_modes
    def after_backward(
        self, leaves: Sequence[torch.Tensor], aside: dict[int, torch.Tensor], scale: ScaleValue | None, *, unscale: bool
    ) -> None:
        """Add what was set aside. Other new gradients are unscaled if asked, and marked if not."""
        try:
            for replicas in filter(None, dict.fromkeys(map(replicas_of, _halves_under_ddp(leaves)))):
                replicas.reduce_earlier(aside)
        finally:
            separate_gradients(leaves)
            if scale is not None:
                new = [leaf for leaf in leaves if id(leaf) not in aside]
                self.mark([leaf for leaf in new if leaf.grad is not None] if unscale else new, scale)
            waiting = []
            for leaf in [leaf for leaf in leaves if id(leaf) in aside]:
                if (grad := leaf.grad) is None:
                    set_grad(leaf, aside[id(leaf)])
                else:
                    self.mark([leaf], scale or ScaleValue.one(leaf.device))
                    self._earlier[id(leaf)] = _Earlier(aside[id(leaf)], weakref.ref(grad), version_of(grad))
                    waiting.append(leaf)
        self.unscale(leaves if unscale and scale is not None else waiting)
        if aside and scale is not None and not unscale:
            self._scale_again([leaf for leaf in leaves if id(leaf) in aside], scale)

    def _scale_again(self, leaves: list[torch.Tensor], scale: ScaleValue) -> None:
        """A backward that ampfx does not see may add more scaled gradients to these."""
        batches = UnscaleBatches()
        for leaf in leaves:
            if (grad := leaf.grad) is not None and grad.dtype is FP32 and not grad.requires_grad:
                batches.add(leaf, Mode.WRITE, grad, grad, scale.scale)
        try:
            batches.run()
        finally:
            self.mark(batches.assign_grads(), scale)

    @uninterrupted
    @no_grad_no_modes
    def unscale(self, params: Sequence[torch.Tensor]) -> None:
        batches = UnscaleBatches()
        for scale, groups, others in self._sorted(params) if self._scaled else ():
            if scale is not None:
                for leaf in (*others, *self._add_alike(batches, groups, scale)):
                    _add_unscaling(batches, leaf, leaf.grad, self._earlier_for(leaf), scale)
        try:
            batches.run()
        finally:
            self._note_unscaled(batches)
        self.mark(params, None)

    def _add_alike(self, batches: UnscaleBatches, groups: list[Alike], scale: ScaleValue | None) -> list[Any]:
        """Have these gradients unscaled, or without a scale only measured. Gives the leaves that must go one by one."""
        left = []
        for alike in groups:
            if scale is None:
                batches.add_alike(alike, Mode.READ, alike.grads, ScaleValue.one(alike.grads[0].device).inverse)
            elif not self._earlier and alike.grads[0].dtype is FP32:
                batches.add_alike(alike, Mode.WRITE, alike.grads, scale.inverse)
            elif not self._earlier and are_recorded(alike.leaves):
                batches.add_widened(alike, scale.inverse)
            else:
                left += alike.leaves
        return left

    def _earlier_for(self, leaf: torch.Tensor) -> torch.Tensor | None:
        """None once `zero_grad` has been called."""
        earlier, grad = self._earlier.get(id(leaf)), leaf.grad
        is_current = earlier and grad is not None and earlier.grad() is grad and earlier.version == version_of(grad)
        return earlier.true if earlier and is_current else None

    def _note_unscaled(self, batches: UnscaleBatches) -> None:
        self.mark(batches.assign_grads(), None)
        for batch, owners in zip(batches.batches, batches.owners, strict=True):
            if batch.squares is not None:
                self.note_measured(owners, batch.squares)

    def plan_step(self, params: Sequence[torch.Tensor]) -> tuple[UnscaleBatches, torch.Tensor | None]:
        """A step's pass over its gradients, and a number that is NaN if unscaling has already met an overflow.

        It changes nothing. Once the pass has run, call `finish_step`.
        """
        batches, one = UnscaleBatches(), None
        for scale, groups, others in self._sorted(params):
            for param in (*others, *self._add_alike(batches, groups, scale)):
                grad = param.grad
                if grad.is_sparse:  # Repeated rows must be added up before they are squared.
                    batches.replace_grad(param, grad := (grad.float() if record_of(param) else grad).coalesce())
                elif is_sharded(grad) and grad.placements != param.placements:
                    batches.replace_grad(param, grad := grad.redistribute(placements=param.placements))
                if scale is not None:
                    _add_unscaling(batches, param, grad, self._earlier_for(param), scale)
                else:
                    one = one or ScaleValue.one(grad.device)
                    batches.add(param, Mode.READ, grad, grad, one.inverse)
        flag = None
        for squares in self.measured(params):
            found_here = squares.sum() * 0
            flag = found_here if flag is None else flag + on_device(found_here, flag.device)
        return batches, flag

    def finish_step(self, batches: UnscaleBatches) -> None:
        """The pass that `plan_step` gave has run, or has failed. The gradients that it reached are true."""
        if self._scaled or batches.new_grads:
            self.mark(batches.assign_grads(), None)

    def forget(self, params: Sequence[torch.Tensor]) -> None:
        """A step has judged these gradients."""
        if not self.is_empty:
            self.mark(params, None)
            _drop(self._measured, map(id, params))


# These are facts about tensors, not about a scaler: one scaler may step what another's backward reached.
GRAD_SCALES = GradScaleTracker()


def _drop(table: dict[int, Any], keys: Iterable[int]) -> None:
    for key in keys if table else ():
        table.pop(key, None)


def _halves_under_ddp(leaves: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Those that may be."""
    return [leaf for leaf in leaves if leaf.dtype in HALF] if is_distributed() else []


def ratio_of(wanted: ScaleValue | None, carried: ScaleValue | None) -> torch.Tensor:
    if wanted is None or carried is None:
        return wanted.scale if wanted is not None else carried.inverse  # type: ignore[union-attr]
    return wanted.scale * on_device(carried.inverse, wanted.scale.device)


def _add_unscaling(
    batches: UnscaleBatches, leaf: torch.Tensor, grad: torch.Tensor, earlier: torch.Tensor | None, scale: ScaleValue
) -> None:
    """Arrange that `leaf.grad` becomes `earlier + grad / scale`, in fp32 for a weight of ours."""
    widens = grad.dtype in HALF and record_of(leaf) is not None
    dense = grad.layout is torch.strided and type(grad) is torch.Tensor and is_dense(grad) and not grad.is_complex()
    if not grad.requires_grad:
        if earlier is None and not widens:
            return batches.add(leaf, Mode.WRITE, grad, grad, scale.inverse)
        fits = earlier is None or (
            earlier.dtype is FP32 and not (earlier.requires_grad or earlier.is_sparse) and same_layout(earlier, grad)
        )
        if dense and fits:
            target = torch.empty_like(grad, dtype=FP32) if earlier is None else earlier
            batches.replace_grad(leaf, target)
            return batches.add(leaf, Mode.WRITE if earlier is None else Mode.ADD, grad, target, scale.inverse)
    with torch.enable_grad():  # After `create_graph=True`, the true gradient must stay differentiable.
        wide = grad.float() if grad.dtype in HALF else grad
        true = wide * on_device(scale.inverse, grad.device)
        if earlier is not None:
            true = true + earlier if earlier.is_sparse else earlier + true
        true = true if widens else true.to(grad.dtype)
    batches.replace_grad(leaf, true)
    measured = true.detach()
    return batches.add(leaf, Mode.READ, measured, measured, scale.inverse)
