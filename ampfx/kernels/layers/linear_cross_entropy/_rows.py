"""Finds the rows that have a label, so that a head can leave out the others.

Their number must reach the host. It is copied there when the graph begins, and awaited only at the head, by which time
the device has long been working on the layers between. None stands for all rows.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from ampfx._torch.modes import transforms_ops, unseen_by_dispatch_modes
from ampfx._torch.tensors import is_plain
from ampfx.kernels.runtime._autograd import OptionalTensor
from ampfx.kernels.runtime._cuda_graphs import is_for_replays

_MULTIPLE = {"cuda": 64, "cpu": 16}  # A library builds a plan for each number of rows.
_MOST_KEPT = 0.9  # Above this share, gathering costs about what it saves.


class Count(NamedTuple):
    """A count of labels that is on its way to the host."""

    is_ignored: torch.Tensor
    ignored_rows: torch.Tensor | int
    copied: torch.cuda.Event | None


def start_count(labels: torch.Tensor, ignored: int) -> Count | None:
    """A CUDA graph has one number of rows for all its replays."""
    if not is_plain(labels) or transforms_ops() or (labels.is_cuda and is_for_replays()):
        return None
    with unseen_by_dispatch_modes():
        is_ignored = labels.reshape(-1) == ignored
        number = is_ignored.sum().to("cpu", non_blocking=True)
        return Count(
            is_ignored, number, torch.cuda.current_stream(labels.device).record_event() if labels.is_cuda else None
        )


def labelled_rows(count: Count | None) -> OptionalTensor:
    """Their places, with some ignored rows that round their number up."""
    if count is None:
        return None
    if count.copied is not None:
        count.copied.synchronize()
    with unseen_by_dispatch_modes():
        rows, multiple = len(count.is_ignored), _MULTIPLE[count.is_ignored.device.type]
        kept = max(1, -(-(rows - int(count.ignored_rows)) // multiple)) * multiple
        return None if kept > _MOST_KEPT * rows else count.is_ignored.view(torch.uint8).argsort(stable=True)[:kept]


def take_rows(tensor: torch.Tensor, rows: OptionalTensor, inner_dims: int) -> torch.Tensor:
    flat = tensor.flatten(0, -1 - inner_dims)
    return flat if rows is None else flat.index_select(0, rows)


def put_rows(losses: torch.Tensor, rows: OptionalTensor, labels: torch.Tensor) -> torch.Tensor:
    """Each row's loss, in the shape of all the labels."""
    whole = losses if rows is None else losses.new_zeros(labels.numel()).index_copy(0, rows, losses)
    return whole.view(labels.shape)
