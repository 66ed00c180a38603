"""Knows by what factor each `.grad` is scaled, so that each is unscaled exactly once whatever the order of calls."""

from __future__ import annotations

import array
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from ampfx._dtypes import FP32, HALF
from ampfx._torch.modes import no_grad_no_modes
from ampfx.kernels.step._batches import Mode, is_dense, same_layout
from ampfx.kernels.step._table import upload
from ampfx.masters._master_weight import master_of, set_grad
from ampfx.passes.step._step_graph import on_device
from ampfx.training._loss_scale import ScaleValue
from ampfx.training._ranks import is_sharded, replicas_of
from ampfx.training._unscale_batches import UnscaleBatches


class _Measurement(NamedTuple):
    """The place of one gradient's sum of squares among those of its batch."""

    grad: weakref.ref[torch.Tensor]
    squares: torch.Tensor
    row: int


class GradScaleTracker:
    """The record of which gradients are scaled, and by what. Any other `.grad` is true. It keeps no tensor alive."""

    def __init__(self) -> None:
        self._scaled: dict[int, tuple[weakref.ref[torch.Tensor], ScaleValue]] = {}
        self._measured: dict[int, _Measurement] = {}
        """What unscaling found in a gradient. Clipping by value could hide an overflow from the step."""

    @property
    def is_empty(self) -> bool:
        return not (self._scaled or self._measured)

    def _forget_dead(self) -> None:
        tables: tuple[dict[int, Any], ...] = self._scaled, self._measured
        for table in tables:
            for key, entry in list(table.items()):
                if entry[0]() is None:
                    table.pop(key, None)

    def mark(self, leaves: Iterable[torch.Tensor], scale: ScaleValue) -> None:
        self._scaled.update({id(leaf): (weakref.ref(leaf), scale) for leaf in leaves})

    def _scale_of(self, leaf: torch.Tensor) -> ScaleValue | None:
        reference, scale = self._scaled.get(id(leaf), (None, None))
        return scale if reference is not None and reference() is leaf else None

    def _unmark(self, leaves: Iterable[torch.Tensor]) -> None:
        for leaf in leaves:
            self._scaled.pop(id(leaf), None)

    @no_grad_no_modes
    def before_backward(
        self, leaves: Sequence[torch.Tensor], scale: ScaleValue | None, *, unscales_at_once: bool
    ) -> dict[int, torch.Tensor]:
        """Make the present gradients fit to be added to at this scale. Returns those set aside instead, unscaled."""
        self._forget_dead()
        aside: dict[int, torch.Tensor] = {}
        batches, ratios = UnscaleBatches(), {}
        for leaf in leaves:
            grad, master = leaf.grad, master_of(leaf)
            carried = self._scale_of(leaf)
            replicas = replicas_of(master)
            if grad is not None:
                self._measured.pop(id(leaf), None)
                # DDP takes only half gradients for half weights, and a half gradient has no room to be scaled up.
                lacks_room = scale is not None and leaf.dtype in HALF and (unscales_at_once or master is None)
                awkward = grad.requires_grad or (grad.is_sparse and leaf.dtype in HALF)
                if replicas is not None or (lacks_room and carried is not scale) or (awkward and (scale or master)):
                    with torch.enable_grad():
                        wide = grad if master is None else grad.float()
                        aside[id(leaf)] = wide if carried is None else wide * on_device(carried.inverse, wide.device)
                    leaf.grad = None
                    if replicas is not None and replicas.finds_unused and replicas.syncing and not grad.is_sparse:
                        set_grad(leaf, torch.zeros_like(leaf))  # DDP remembers that an earlier batch used this weight.
                else:
                    if master is not None:
                        master.widen_grad()
                    if carried is not scale:
                        if id(carried) not in ratios:
                            ratios[id(carried)] = _ratio(scale, carried)
                        batches.add(leaf, Mode.WRITE, leaf.grad, leaf.grad, ratios[id(carried)])  # type: ignore[arg-type]
            if replicas is not None:
                leaf.grad_dtype = leaf.dtype
        batches.run()
        self._unmark(leaves)
        return aside

    @no_grad_no_modes
    def after_backward(
        self, leaves: Sequence[torch.Tensor], aside: dict[int, torch.Tensor], scale: ScaleValue | None, *, unscale: bool
    ) -> None:
        """Add what was set aside. Other new gradients are unscaled if asked, and marked if not."""
        masters = [master for master in map(master_of, leaves) if master is not None]
        for replicas in dict.fromkeys(map(replicas_of, masters)):
            if replicas is not None:
                replicas.reduce_earlier(aside)
        for master in masters:
            master.finish_backward()
        batches = UnscaleBatches()
        for leaf in leaves:
            earlier = aside.get(id(leaf))
            if leaf.grad is None and earlier is not None:
                set_grad(leaf, earlier)
            elif leaf.grad is not None and (earlier is not None or (unscale and scale is not None)):
                _add_unscaling(batches, leaf, leaf.grad, earlier, scale or ScaleValue.one(leaf.device))
            elif scale is not None and not unscale:
                self.mark([leaf], scale)
        self._remember(batches)

    @no_grad_no_modes
    def unscale(self, params: Sequence[torch.Tensor]) -> None:
        batches = UnscaleBatches()
        for param in params:
            scale = self._scale_of(param)
            if scale is not None and param.grad is not None:
                _add_unscaling(batches, param, param.grad, None, scale)
        self._remember(batches)
        self._unmark(params)

    def _remember(self, batches: UnscaleBatches) -> None:
        for owners, squares in zip(batches.owners, batches.run(), strict=True):
            for at, owner in enumerate(owners):
                self._measured[id(owner)] = _Measurement(weakref.ref(owner.grad), squares, at)  # type: ignore[arg-type]

    def plan_step(self, params: Sequence[torch.Tensor]) -> tuple[UnscaleBatches, torch.Tensor | None]:
        """A step's pass over its gradients, and a number that is NaN if unscaling has already met an overflow.

        It changes nothing. Once the pass has run, call `finish_step`.
        """
        batches = UnscaleBatches()
        earlier: dict[int, tuple[torch.Tensor, list[int]]] = {}
        one = None
        for param in params:
            scale = self._scale_of(param) if self._scaled else None
            grad = param.grad
            if grad is None:
                continue
            found = self._measured.get(id(param))
            if found is not None and found.grad() is grad:
                earlier.setdefault(id(found.squares), (found.squares, []))[1].append(found.row)
            if grad.is_sparse:  # Repeated rows must be added up before they are squared.
                batches.replace_grad(param, grad := (grad.float() if master_of(param) else grad).coalesce())
            elif type(grad) is not torch.Tensor and is_sharded(grad) and grad.placements != param.placements:  # type: ignore[attr-defined]
                batches.replace_grad(param, grad := grad.redistribute(placements=param.placements))  # type: ignore[attr-defined]
            if scale is not None:
                _add_unscaling(batches, param, grad, None, scale)
            else:
                one = one or ScaleValue.one(grad.device)
                batches.add(param, Mode.READ, grad, grad, one.inverse)
        flag = None
        for squares, rows in earlier.values():
            chosen = squares if len(rows) == len(squares) else squares[upload(array.array("q", rows), squares.device)]
            found_here = chosen.sum() * 0
            flag = found_here if flag is None else flag + on_device(found_here, flag.device)
        return batches, flag

    def finish_step(self, params: Sequence[torch.Tensor], batches: UnscaleBatches) -> None:
        """The pass that `plan_step` gave has run, so these gradients are true."""
        batches.assign_grads()
        if not self.is_empty:
            self._unmark(params)
            for param in params:
                self._measured.pop(id(param), None)


# These are facts about tensors, not about a scaler: one scaler may step what another's backward reached.
GRAD_SCALES = GradScaleTracker()


def _ratio(wanted: ScaleValue | None, carried: ScaleValue | None) -> torch.Tensor:
    if wanted is None or carried is None:
        return wanted.scale if wanted is not None else carried.inverse  # type: ignore[union-attr]
    return wanted.scale * on_device(carried.inverse, wanted.scale.device)


def _add_unscaling(
    batches: UnscaleBatches, leaf: torch.Tensor, grad: torch.Tensor, earlier: torch.Tensor | None, scale: ScaleValue
) -> None:
    """Arrange that `leaf.grad` becomes `earlier + grad / scale`, in fp32 for a weight of ours."""
    widens = grad.dtype in HALF and master_of(leaf) is not None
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
