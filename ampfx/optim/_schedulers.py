"""Learning-rate schedulers: how far one has come, and the way back from steps that it should not have taken."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler


def with_parts(scheduler: Any) -> list[Any]:
    """A scheduler, and those that it runs in sequence or as a chain."""
    held = [each for value in vars(scheduler).values() if type(value) in (list, tuple) for each in value]
    return [scheduler, *(part for each in held if isinstance(each, LRScheduler) for part in with_parts(each))]


def steps_of(scheduler: Any) -> int:
    return next((each.last_epoch for each in with_parts(scheduler) if hasattr(each, "last_epoch")), 0)


def way_back(schedulers: Iterable[Any]) -> Callable[[], None]:
    """A function that puts these schedulers, and the options of their optimizers, back as they are now."""
    parts = [part for scheduler in schedulers for part in with_parts(scheduler)]
    groups = [group for part in parts for group in part.optimizer.param_groups]
    tables: list[Any] = [(table, copy.copy(table)) for table in (*map(vars, parts), *groups)]
    rates = [(group["lr"], group["lr"].clone()) for group in groups if isinstance(group["lr"], torch.Tensor)]

    def go_back() -> None:
        for table, earlier in tables:
            table.update(earlier)
        for rate, earlier_rate in rates:
            rate.copy_(earlier_rate)

    return go_back
