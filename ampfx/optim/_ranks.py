"""Keeps ranks in agreement: one skip decision, one norm, and gradients that DDP has averaged."""

from __future__ import annotations

import array
import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from ampfx._dtypes import FP32, HALF
from ampfx._errors import Notices
from ampfx._torch.ops import copy_all
from ampfx.kernels.step._table import upload
from ampfx.optim._half_weights import record_of, track

_MANY_USES = 32
_BUCKET = 1 << 23  # Elements in one all-reduce.


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def is_sharded(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


class Replicas:
    """A companion of one DDP wrapper, which does for half weights what that leaves undone."""

    def __init__(self, wrapper: Any, notices: Notices) -> None:
        self._notices = notices
        self.wrapper = weakref.ref(wrapper)
        self.group = wrapper.process_group
        self.finds_unused = bool(wrapper.find_unused_parameters)
        self.syncing = True
        """The last forward ran outside `no_sync`."""
        self._unsynced = False
        ignored = set(wrapper.parameters_to_ignore)
        params = [param for name, param in wrapper.module.named_parameters() if name not in ignored]
        self.ids = frozenset(map(id, params))
        self._halves = [param for param in params if param.dtype in HALF and param.requires_grad]
        track(self._halves)
        for param in self._halves:
            if (record := record_of(param)) is not None:
                record.replicas = self
            if param.grad is None:
                param.grad_dtype = param.dtype

    def note_uses(self, uses: int) -> None:
        if uses > _MANY_USES:
            self._notices.once(
                "half sums",
                f"a half weight is used more than {_MANY_USES} times for one gradient, and under DDP those gradients "
                "are summed in half, which loses digits. Use master_weights=True, or name its module in keep_fp32.",
            )

    def reduce_earlier(self, earlier: dict[int, torch.Tensor]) -> None:
        """Average the fp32 gradients of earlier batches, which were set aside where DDP does not see them."""
        if not self.syncing:
            self._unsynced = True
            return
        if not self._unsynced:
            return
        self._unsynced = False
        bucket: list[torch.Tensor] = []
        size = 0
        for param in self._halves:
            if param.requires_grad:
                # Every rank must send the same tensors, also those that it did not use.
                held = (
                    earlier[id(param)].to_dense().float()
                    if id(param) in earlier
                    else torch.zeros_like(param, dtype=FP32)
                )
                if id(param) in earlier or param.grad is not None:
                    earlier[id(param)] = held
                bucket.append(held)
                size += held.numel()
            if size >= _BUCKET:
                self._average(bucket)
                bucket, size = [], 0
        if bucket:
            self._average(bucket)

    def _average(self, tensors: list[torch.Tensor]) -> None:
        flat = torch.cat([tensor.flatten() for tensor in tensors]).div_(dist.get_world_size(self.group))
        dist.all_reduce(flat, group=self.group)
        parts = flat.split([tensor.numel() for tensor in tensors])
        copy_all(tensors, [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)])


def replicas_of(param: torch.Tensor) -> Replicas | None:
    """The companion of a half weight's DDP wrapper, while that lives."""
    record = record_of(param)
    replicas = None if record is None else record.replicas
    return replicas if replicas is not None and replicas.wrapper() is not None else None


def total_over_ranks(
    squares: torch.Tensor,
    flag: torch.Tensor | None,
    owners: Sequence[torch.Tensor],
    params: Sequence[torch.Tensor],
    group: Any,
) -> torch.Tensor:
    """The sum of `squares` over the whole model, the same on every rank.

    `owners` are the parameters that `squares` belong to, and `params` all of the optimizer's. A DTensor's shards are
    added up; any other tensor is taken to be a replica, and counts once.
    """
    meshes = {param.device_mesh for param in params if is_sharded(param)}  # type: ignore[attr-defined]
    if group is not None:
        groups = [group]
    elif len(meshes) == 1:
        groups = meshes.pop().get_all_groups()
    else:
        groups = [dist.group.WORLD] if meshes else []
    ranks = math.prod(dist.get_world_size(each) for each in groups)
    if ranks > 1 and owners:
        shares = array.array("f" if squares.dtype is FP32 else "d", [_shards(owner) / ranks for owner in owners])
        squares = squares * upload(shares, squares.device)
    total = squares.sum() if flag is None else squares.sum() + flag
    for each in groups:
        total = _summed(total, each)
    return total


def _summed(total: torch.Tensor, group: Any) -> torch.Tensor:
    """FSDP2's CPU offload leaves gradients on the host, where NCCL cannot reduce them."""
    served = [entry.partition(":")[0] for entry in dist.get_backend_config(group).split(",")]  # As "cuda:nccl".
    sent = total if total.device.type in served else total.to(served[0])
    dist.all_reduce(sent, group=group)
    return sent.to(total.device)


def _shards(param: Any) -> int:
    if not is_sharded(param):
        return 1
    return math.prod(
        param.device_mesh.size(dim) for dim, place in enumerate(param.placements) if not place.is_replicate()
    )
