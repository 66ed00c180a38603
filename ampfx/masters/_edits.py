"""Notices that code other than ampfx has edited half weights in a way that loses bits.

A write through `.data` leaves no trace in a tensor's version, so the numbers themselves are compared: the first few of
each weight, gathered by one `cat`. From a GPU they are copied without a wait, and judged when they have arrived.
"""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from ampfx._torch.modes import no_grad_no_modes, transforms_ops, unseen_by_dispatch_modes
from ampfx._torch.tensors import guard_metadata, unowned_alias
from ampfx.kernels.runtime._cuda_graphs import is_capturing
from ampfx.masters._master_weight import MasterWeight

_MANY_EDITS = 5  # Fewer may be an initialisation or a clamp.


def detectors_of(masters: Iterable[MasterWeight | None]) -> list[EditDetector]:
    return list(filter(None, {master.detector: None for master in masters if master is not None}))


class _Group(NamedTuple):
    """The watched weights of one device."""

    masters: list[MasterWeight]
    heads: list[torch.Tensor]
    """They do not own their memory, so that a weight that is offloaded is freed."""
    dtypes: list[torch.dtype]
    samples: torch.Tensor
    """Two rows: the masters' samples, end to end, and room for the heads as they are now."""


class EditDetector:
    """A watch on the half weights of one model. It calls `report` with the first that an edit has cost bits."""

    def __init__(self, report: Callable[[torch.Tensor], None]) -> None:
        self._report = weakref.WeakMethod(report)  # Masters are global, and must not keep their model alive.
        self._masters: weakref.WeakKeyDictionary[MasterWeight, None] = weakref.WeakKeyDictionary()
        self._groups: list[_Group] = []
        self._is_unchanged: Callable[[], bool] = bool
        self._on_the_way: collections.deque[tuple[Any, _Group]] = collections.deque()
        self._is_stopped = False
        self.steps = 0
        self.has_just_stepped = False
        """Nothing has looked since a step, and the next step will."""

    def add(self, master: MasterWeight) -> None:
        master.detector, self._masters[master], self._is_unchanged = self, None, bool

    @no_grad_no_modes
    def look(self, *, wait: bool = False) -> None:
        """Compare the weights with their samples, and take new samples."""
        self.has_just_stepped = False
        with unseen_by_dispatch_modes():
            for group in self._current_groups():
                torch.cat(group.heads, out=group.samples[1])
                self._send(group)
                group.samples[0].copy_(group.samples[1])
            while self._on_the_way and not is_capturing() and (wait or self._on_the_way[0][0].query()):
                event, arrived = self._on_the_way.popleft()
                if wait:
                    event.synchronize()
                self._judge(arrived)

    @no_grad_no_modes
    def after_step(self) -> None:
        """Take new samples, of weights that ampfx has just written."""
        with unseen_by_dispatch_modes():
            for group in self._current_groups():
                torch.cat(group.heads, out=group.samples[0])
        self.has_just_stepped, self.steps = True, self.steps + 1

    def stop(self) -> None:
        """After its one report, or once the replays of a CUDA graph write the weights unseen."""
        self._is_stopped, self._groups = True, []

    def _current_groups(self) -> list[_Group]:
        if self._is_stopped or not self._masters or transforms_ops() or is_capturing():
            return []
        if not self._is_unchanged():
            self._regroup()
        return self._groups

    def _regroup(self) -> None:
        masters = [master for master in self._masters if master.is_current]
        by_device = collections.defaultdict(list)
        for master in masters:
            if (head := master.head()) is not None:
                sample = master.sample
                fits = sample is not None and (sample.shape, sample.device) == (head.shape, head.device)
                by_device[head.device].append((master, head, sample if fits else head))
        self._groups = []
        with torch.inference_mode(False):
            for rows in by_device.values():
                own, heads, before = map(list, zip(*rows, strict=True))
                samples = torch.cat(before).repeat(2, 1)
                for master, sample in zip(own, samples[0].split(list(map(len, heads))), strict=True):
                    master.sample = sample
                self._groups.append(
                    _Group(own, list(map(unowned_alias, heads)), [master.param.dtype for master in own], samples)
                )
        self._is_unchanged = _guard([master for group in self._groups for master in group.masters], masters)

    def _send(self, group: _Group) -> None:
        if not group.samples.is_cuda:
            self._judge(group._replace(samples=group.samples.cpu()))
            return
        host = torch.empty_like(group.samples, device="cpu", pin_memory=True).copy_(group.samples, non_blocking=True)
        self._on_the_way.append(
            (torch.cuda.current_stream(group.samples.device).record_event(), group._replace(samples=host))
        )

    def _judge(self, group: _Group) -> None:
        # An update that is rounded away altogether changes no number, but torch counts it.
        ends = [master for master in (group.masters[0], group.masters[-1]) if master.is_current]
        culprits = ends if all(master.edits_by_hand >= _MANY_EDITS for master in ends) else []
        if not torch.equal(*group.samples):
            parts = group.samples.split([len(head) for head in group.heads], 1)
            for master, dtype, bits in zip(group.masters, group.dtypes, parts, strict=True):
                if master.is_current and _loses_bits(*bits.view(dtype)):
                    culprits.append(master)
        report = self._report()
        if culprits and report is not None and not self._is_stopped:
            self.stop()
            report(culprits[0].param)


def _guard(watched: list[MasterWeight], masters: list[MasterWeight]) -> Callable[[], bool]:
    """A quick test that no weight has moved, changed its form or died. Only then may the heads be read."""
    addresses = [master.param.data_ptr() for master in watched]
    has_same_metadata = guard_metadata([master.param for master in masters]) if masters else lambda: True

    def is_unchanged() -> bool:
        if not has_same_metadata(*[master.param for master in masters]):
            return False
        return addresses == [master.param.data_ptr() for master in watched]

    return is_unchanged


def _loses_bits(before: torch.Tensor, after: torch.Tensor) -> bool:
    """Whether a change is a small step, of which rounding takes a share. New values, zeros and a clamp lose nothing."""
    before, after = before.float(), after.float()
    is_step = (after != before) & (after != 0) & (after != after.max()) & (after != after.min())
    if len(after) < 3:  # Each of its numbers is an extreme.
        is_step = (after != before) & (after != 0)
    return bool(is_step.any() and ((after - before) * is_step).norm() < 0.5 * (before * is_step).norm())
