"""Keeps non-finite values out of batchnorm statistics. One overflow there would spoil every later evaluation."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from ampfx._torch.modes import no_grad_no_modes
from ampfx._torch.ops import copy_all


def has_running_stats(module: torch.nn.Module) -> bool:
    return all(isinstance(getattr(module, name, None), torch.Tensor) for name in ("running_mean", "running_var"))


class RunningStats:
    """The running statistics of some norms as they were before a forward, in one tensor for each device and dtype."""

    @no_grad_no_modes
    def __init__(self, norms: Iterable[torch.nn.Module]) -> None:
        groups: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
        for norm in norms:
            if norm.training:
                for buffer in (norm.running_mean, norm.running_var):
                    if type(buffer) is torch.Tensor and buffer.ndim == 1:
                        # `.data`, because backward has saved these buffers and checks that they were not written to.
                        groups.setdefault((buffer.device, buffer.dtype), []).append(buffer.data)
        self._groups = [
            (buffers, torch.cat(buffers), [len(buffer) for buffer in buffers]) for buffers in groups.values()
        ]

    def __bool__(self) -> bool:
        return bool(self._groups)

    @no_grad_no_modes
    def repair(self) -> None:
        """Put the earlier value wherever a statistic is not finite now."""
        for buffers, before, sizes in self._groups:
            now = torch.cat(buffers)
            copy_all(buffers, torch.where(now.isfinite(), now, before).split_with_sizes(sizes))
