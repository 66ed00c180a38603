"""The two ways to a scaled backward: `scaler.backward(loss)` and `scaler.scale(loss).backward()`."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch

from ampfx._dtypes import FP32, HALF
from ampfx._interrupts import uninterrupted
from ampfx._torch.autograd import after_backward, in_backward
from ampfx.optim._grad_scales import GRAD_SCALES, ratio_of
from ampfx.optim._iteration import Iteration
from ampfx.optim._leaves import BackwardLeaves, leaves_of
from ampfx.optim._loss_scale import ScaleValue
from ampfx.optim._ranks import is_distributed
from ampfx.optim._registry import ScalerRegistry, distinct
from ampfx.optim._step_graph import backward_graph, on_device
from ampfx.optim._step_passes import compiled

# The passes now running, of any scaler: a backward from one model's loss often reaches another's weights.
_RUNNING: weakref.WeakSet[_Pass] = weakref.WeakSet()


def scaled_backward_is_running() -> bool:
    return len(_RUNNING) > 0


class _Pass:
    """One backward, from the moment before it writes a gradient to the moment after."""

    _is_open = False

    @uninterrupted
    def __init__(
        self, owner: Backward, reached: BackwardLeaves | None, scale: ScaleValue | None, *, unscale: bool
    ) -> None:
        self._owner, self._scale, self._unscale = owner, scale, unscale
        if scale is not None:
            for model in owner.registry.models:
                model.before_scaled_backward(reached.leaves if reached else [])
        # DDP and FSDP write gradients of parameters that this rank's graph does not reach.
        adds_members = reached is None or not reached.complete or is_distributed()
        # A graph that was cut, as by GradCache, may go on in a hook's own backward.
        cuts = [leaf for leaf in reached.leaves if not isinstance(leaf, torch.nn.Parameter)] if reached else []
        adds_members = adds_members or (unscale and bool(cuts))
        self._leaves = distinct(reached.leaves if reached else (), owner.known_leaves() if adds_members else ())
        owner.note_leaves(self._leaves, scale if reached and reached.has_reentrant_checkpoint and unscale else None)
        self._aside = GRAD_SCALES.before_backward(self._leaves, scale, unscales_at_once=unscale)
        self._is_open = True
        _RUNNING.add(self)

    def at_its_scale(self, gradient: torch.Tensor, scale: ScaleValue | None) -> torch.Tensor | None:
        """The gradient of an output that joins this backward, if that has another scale."""
        if scale is self._scale or gradient is None:
            return None
        return gradient * on_device(ratio_of(self._scale, scale), gradient.device)

    def extend(self, reached: BackwardLeaves | None) -> None:
        """Another scaled output joins this backward."""
        known = set(map(id, self._leaves))
        more = distinct(
            reached.leaves if reached else (), () if reached and reached.complete else self._owner.known_leaves()
        )
        more = [leaf for leaf in more if id(leaf) not in known]
        self._aside |= GRAD_SCALES.before_backward(more, self._scale, unscales_at_once=self._unscale)
        self._leaves += more
        self._owner.remember(self._leaves)

    def __del__(self) -> None:
        """A backward that raises drops its callbacks unrun. The gradients that it did write are scaled all the same."""
        self.finish()

    @uninterrupted
    def finish(self) -> None:
        is_open, self._is_open = self._is_open, False
        if not is_open:
            return
        _RUNNING.discard(self)
        if is_distributed():  # FSDP has swapped the modules' parameters by now.
            self._leaves = distinct(self._leaves, self._owner.registry.parameters())
            self._owner.remember(self._leaves)
        GRAD_SCALES.after_backward(self._leaves, self._aside, self._scale, unscale=self._unscale)
        if self._aside and not self._unscale:
            self._owner.iteration.note_true(leaf for leaf in self._leaves if id(leaf) in self._aside)


class Backward:
    """A scaler's way of running backward passes, and its memory of which leaves the last one reached."""

    def __init__(self, registry: ScalerRegistry) -> None:
        self.registry = registry
        self.iteration = Iteration()
        self.unscales_at_once = False
        """A backward through `scaled` leaves true gradients too."""
        self._sharded: list[weakref.ref[torch.Tensor]] = []
        self._covered: frozenset[int] = frozenset()
        self._scale_elsewhere: ScaleValue | None = None
        self._pass: weakref.ref[_Pass] | None = None

    def finish_failed(self) -> None:
        """A device's autograd thread may hold on to a backward that has raised, and so keep its pass from ending."""
        running = self._pass() if self._pass else None
        if running is not None and not in_backward():
            running.finish()

    def known_leaves(self) -> Iterable[torch.Tensor]:
        return [
            *self.registry.parameters(),
            *(leaf for reference in self._sharded if (leaf := reference()) is not None),
        ]

    def remember(self, leaves: list[torch.Tensor]) -> None:
        """FSDP's shards are not among a module's parameters between forward and backward."""
        self._sharded = [weakref.ref(leaf) for leaf in leaves if hasattr(leaf, "device_mesh")]
        self._covered = frozenset(map(id, leaves)) if self._scale_elsewhere else self._covered

    def note_leaves(self, leaves: list[torch.Tensor], scale_elsewhere: ScaleValue | None) -> None:
        self._scale_elsewhere = scale_elsewhere
        self._covered = frozenset(map(id, leaves)) if scale_elsewhere else frozenset()

    def meet(self, params: list[torch.Tensor]) -> None:
        """An optimizer is new. If the last backward may have reached its weights unseen, their gradients are scaled."""
        if self._scale_elsewhere is not None:
            unseen = [param for param in params if param.grad is not None and id(param) not in self._covered]
            GRAD_SCALES.mark(unseen, self._scale_elsewhere)
            self._covered |= frozenset(map(id, unseen))

    def run(self, loss: torch.Tensor, scale: ScaleValue | None, options: dict[str, Any]) -> None:
        if scale is None and GRAD_SCALES.is_empty and not (self.registry.may_have_half_weights() or is_distributed()):
            self.note_leaves([], None)
            loss.backward(**options)  # There is nothing to unscale, and nothing to widen.
            return
        reached = None
        if scale is not None:
            reached = leaves_of([loss])
            inputs = options.get("inputs")
            if inputs is not None:
                inputs = options["inputs"] = [inputs] if isinstance(inputs, torch.Tensor) else list(inputs)
                for tensor in inputs:
                    if isinstance(tensor, torch.Tensor) and tensor.grad_fn is not None:
                        tensor.retain_grad()  # As backward itself would.
                        reached.leaves.append(tensor)
        running = _Pass(self, reached, scale, unscale=True)
        try:
            if scale is None:
                loss.backward(**options)
            else:
                gradient = options.pop("gradient", None)
                wide = loss.float() if loss.dtype in HALF else loss
                gradient = torch.ones_like(wide) if gradient is None else gradient.to(wide.dtype)
                compiled(backward_graph, loss.device).forward(
                    wide, gradient, on_device(scale.state, loss.device), options
                )
        finally:
            running.finish()

    def scaled(self, output: torch.Tensor, reached: BackwardLeaves | None, scale: ScaleValue | None) -> torch.Tensor:
        """`output * scale`. A backward through it leaves scaled gradients, which `GRAD_SCALES` tracks."""
        wide = output.to(FP32) if output.dtype in HALF else output
        result = wide.clone() if scale is None else wide * on_device(scale.scale, output.device)
        if result.requires_grad:
            result.register_hook(lambda gradient: self._begin(reached, scale, gradient))
        else:
            self.iteration.may_have_scaled_gradients = True
        return result

    def _begin(
        self, reached: BackwardLeaves | None, scale: ScaleValue | None, gradient: torch.Tensor
    ) -> torch.Tensor | None:
        self.iteration.may_have_scaled_gradients = True
        running = self._pass() if self._pass else None
        if running is not None and running in _RUNNING:  # Several scaled outputs meet in one backward.
            running.extend(reached)
            return running.at_its_scale(gradient, scale)
        running = _Pass(self, reached, scale, unscale=self.unscales_at_once)
        self._pass = weakref.ref(running)
        after_backward(running.finish)
        return None
