"""Knows by what factor each `.grad` is scaled, so that each is unscaled exactly once whatever the order of calls."""

from __future__ import annotations

import array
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
from ampfx.optim._half_weights import record_of, set_grad, widen_grad
from ampfx.optim._loss_scale import ScaleValue
from ampfx.optim._ranks import is_sharded, replicas_of
from ampfx.optim._step_graph import on_device
from ampfx.optim._unscale_batches import UnscaleBatches, separate_gradients


class _Measurement(NamedTuple):
    """The place of one gradient's sum of squares among those of its batch."""

    grad: weakref.ref[torch.Tensor]
    squares: torch.Tensor
    row: int


class _Mark(NamedTuple):
    """The scale that one leaf's gradient carries."""

    leaf: weakref.ref[torch.Tensor]
    scale: ScaleValue
    earlier: tuple[torch.Tensor, weakref.ref[torch.Tensor], int] | None = None
    """A true gradient that is yet to be added, with the `.grad` that it belongs to and that tensor's version."""

    def earlier_for(self, grad: torch.Tensor) -> torch.Tensor | None:
        """None once `zero_grad` has been called."""
        if self.earlier is None:
            return None
        earlier, reference, version = self.earlier
        return earlier if reference() is grad and version_of(grad) == version else None


class GradScaleTracker:
    """The record of which gradients are scaled, and by what. Any other `.grad` is true. It keeps no leaf alive.

    A mark is set before anything that can fail, and is dropped only when its kernel has run. So after any exception
    each gradient is either true or still marked.
    """

    def __init__(self) -> None:
        self._scaled: dict[int, _Mark] = {}
        self._measured: dict[int, _Measurement] = {}
        """What unscaling found in a gradient. Clipping by value could hide an overflow from the step."""

    @property
    def is_empty(self) -> bool:
        return not (self._scaled or self._measured)

    def _forget_dead(self) -> None:
        tables: tuple[dict[int, Any], ...] = self._scaled, self._measured
        for table in tables:
            for key, (reference, *_) in list(table.items()):
                if reference() is None:
                    table.pop(key, None)

    def mark(self, leaves: Iterable[torch.Tensor], scale: ScaleValue | None) -> None:
        """With None, as true."""
        for leaf in leaves:
            if scale is None:
                self._scaled.pop(id(leaf), None)
            else:
                self._scaled[id(leaf)] = _Mark(weakref.ref(leaf), scale)
                self._measured.pop(id(leaf), None)  # That was of the numbers that it held before.

    def is_marked(self, leaf: torch.Tensor) -> bool:
        return self._mark_of(leaf) is not None

    def measured(self, params: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The sums of squares that unscaling has found in these gradients."""
        earlier: dict[int, tuple[torch.Tensor, list[int]]] = {}
        for param in params if self._measured else ():
            found = self._measured.get(id(param))
            if found is not None and param.grad is not None and found.grad() is param.grad:
                earlier.setdefault(id(found.squares), (found.squares, []))[1].append(found.row)
        return [
            squares if len(rows) == len(squares) else squares[upload(array.array("q", rows), squares.device)]
            for squares, rows in earlier.values()
        ]

    def _mark_of(self, leaf: torch.Tensor) -> _Mark | None:
        mark = self._scaled.get(id(leaf))
        return mark if mark is not None and mark.leaf() is leaf else None

    @no_grad_no_modes
    def before_backward(
        self, leaves: Sequence[torch.Tensor], scale: ScaleValue | None, *, unscales_at_once: bool
    ) -> dict[int, torch.Tensor]:
        """Make the present gradients fit to be added to at this scale. Returns those set aside instead, unscaled."""
        self._forget_dead()
        if any(mark.earlier for mark in self._scaled.values()):  # The last backward failed to add them.
            self.unscale([leaf for leaf in leaves if (mark := self._mark_of(leaf)) and mark.earlier])
        aside: dict[int, torch.Tensor] = {}
        in_their_place: list[tuple[torch.Tensor, torch.Tensor | None]] = []
        batches, ratios = UnscaleBatches(), {}
        for leaf in leaves:
            grad, is_ours, mark = leaf.grad, record_of(leaf) is not None, self._mark_of(leaf)
            if grad is None:
                continue
            carried, replicas = mark and mark.scale, replicas_of(leaf)
            # DDP takes only half gradients for half weights, and a half gradient has no room to be scaled up.
            lacks_room = scale is not None and leaf.dtype in HALF and (unscales_at_once or not is_ours)
            awkward = grad.requires_grad or (grad.is_sparse and leaf.dtype in HALF)
            if replicas is not None or (lacks_room and carried is not scale) or (awkward and (scale or is_ours)):
                with torch.enable_grad():
                    wide = grad.float() if is_ours else grad
                    aside[id(leaf)] = wide if carried is None else wide * on_device(carried.inverse, wide.device)
                # DDP remembers that an earlier batch used this weight.
                needs_zeros = replicas is not None and replicas.finds_unused and replicas.syncing and not grad.is_sparse
                in_their_place.append((leaf, torch.zeros_like(leaf) if needs_zeros else None))
                continue
            if is_ours:
                widen_grad(leaf)
            if carried is not scale:
                if id(carried) not in ratios:
                    ratios[id(carried)] = ratio_of(scale, carried)
                batches.add(leaf, Mode.WRITE, leaf.grad, leaf.grad, ratios[id(carried)])  # type: ignore[arg-type]
        try:
            batches.run()
        finally:
            self.mark(batches.assign_grads(), scale)
        for leaf, blank in in_their_place:
            set_grad(leaf, blank)
        for leaf in leaves:
            self._measured.pop(id(leaf), None)
            if replicas_of(leaf) is not None:
                leaf.grad_dtype = leaf.dtype
        self.mark(leaves, None)  # `after_backward` marks them again.
        return aside

    @no_grad_no_modes
    def after_backward(
        self, leaves: Sequence[torch.Tensor], aside: dict[int, torch.Tensor], scale: ScaleValue | None, *, unscale: bool
    ) -> None:
        """Add what was set aside. Other new gradients are unscaled if asked, and marked if not."""
        try:
            for replicas in filter(None, dict.fromkeys(map(replicas_of, leaves))):
                replicas.reduce_earlier(aside)
        finally:
            waiting = []
            separate_gradients(leaves)
            for leaf in leaves:
                grad, earlier = leaf.grad, aside.get(id(leaf))
                if grad is None and earlier is not None:
                    set_grad(leaf, earlier)
                elif grad is not None and earlier is not None:
                    pending = earlier, weakref.ref(grad), version_of(grad)
                    self._scaled[id(leaf)] = _Mark(weakref.ref(leaf), scale or ScaleValue.one(leaf.device), pending)
                    waiting.append(leaf)
                elif scale is not None and (grad is not None or not unscale):
                    self._scaled[id(leaf)] = _Mark(weakref.ref(leaf), scale)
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
        for param in params:
            mark, grad = self._mark_of(param), param.grad
            if mark is not None and grad is not None:
                _add_unscaling(batches, param, grad, mark.earlier_for(grad), mark.scale)
        try:
            batches.run()
        finally:
            self._note_unscaled(batches)
        self.mark(params, None)

    def _note_unscaled(self, batches: UnscaleBatches) -> None:
        self.mark(batches.assign_grads(), None)
        for batch, owners in zip(batches.batches, batches.owners, strict=True):
            if batch.squares is not None:
                for row, owner in enumerate(owners):
                    self._measured[id(owner)] = _Measurement(weakref.ref(owner.grad), batch.squares, row)  # type: ignore[arg-type]

    def plan_step(self, params: Sequence[torch.Tensor]) -> tuple[UnscaleBatches, torch.Tensor | None]:
        """A step's pass over its gradients, and a number that is NaN if unscaling has already met an overflow.

        It changes nothing. Once the pass has run, call `finish_step`.
        """
        batches = UnscaleBatches()
        one = None
        for param in params:
            mark, grad = self._mark_of(param) if self._scaled else None, param.grad
            if grad is None:
                continue
            if grad.is_sparse:  # Repeated rows must be added up before they are squared.
                batches.replace_grad(param, grad := (grad.float() if record_of(param) else grad).coalesce())
            elif type(grad) is not torch.Tensor and is_sharded(grad) and grad.placements != param.placements:  # type: ignore[attr-defined]
                batches.replace_grad(param, grad := grad.redistribute(placements=param.placements))  # type: ignore[attr-defined]
            if mark is not None:
                _add_unscaling(batches, param, grad, mark.earlier_for(param.grad), mark.scale)  # type: ignore[arg-type]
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
            for param in params:
                self._measured.pop(id(param), None)


# These are facts about tensors, not about a scaler: one scaler may step what another's backward reached.
GRAD_SCALES = GradScaleTracker()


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
