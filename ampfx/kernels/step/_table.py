"""The table of addresses through which one launch reaches all the tensors of a batch.

It is int64 and stored column by column. Every tensor is cut into blocks, and one program works on one block.
"""

from __future__ import annotations

import array
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ampfx._errors import UsageError
from ampfx.kernels.runtime._cuda_graphs import cached_upload, is_capturing, keep_for_replays
from ampfx.kernels.step import _moment_codes
from ampfx.kernels.step._batches import Gradients, Settings, Weights

SIZE, FIRST_BLOCK = 0, 1
SOURCE, TARGET = 2, 3
WEIGHT, GRAD, FIRST_MOMENT, SECOND_MOMENT, STEP, GROUP_SCALES, GROUP, WIDTH = range(2, 10)

SETTINGS = len(Settings._fields)
LR, SIGN, L2, DECAY, BETA1, BETA2, EPS, NESTEROV, MAX_NORM = range(SETTINGS)


class Table(NamedTuple):
    """The sizes and addresses of a batch's tensors, on their device."""

    cells: torch.Tensor
    owners: torch.Tensor
    """For each block, the row of its tensor, as int32."""
    rows: int
    blocks: int


class UploadedSettings(list[Settings]):
    """Settings whose numbers a CUDA graph reads from a table that is filled before each replay."""

    def __init__(self, settings: list[Settings], numbers: torch.Tensor) -> None:
        super().__init__(settings)
        self.numbers = numbers


def upload(values: array.array[int] | array.array[float], device: torch.device) -> torch.Tensor:
    """Host numbers as a tensor on the device. From pinned memory the copy does not wait for earlier work."""
    dtype = {"q": torch.int64, "i": torch.int32, "f": torch.float32, "d": torch.float64}[values.typecode]
    host = torch.frombuffer(values, dtype=dtype) if values else torch.empty(0, dtype=dtype, device="cpu")
    if device.type not in ("cuda", "xpu"):  # MPS refuses to pin memory, and must not read it after it is freed.
        return host.to(device)
    pinned = host.pin_memory()
    if is_capturing():  # Each replay copies from there again.
        keep_for_replays(pinned)
    return pinned.to(device, non_blocking=True)


@cached_upload
def _blocks(sizes: tuple[int, ...], block: int, device: torch.device) -> tuple[array.array[int], torch.Tensor]:
    counts = [-(-size // block) for size in sizes]
    owners = array.array("i")
    for row, count in enumerate(counts):
        owners.extend(array.array("i", [row]) * count)
    return array.array("q", [*sizes, *itertools.accumulate(counts[:-1], initial=0)]), upload(owners, device)


def _table(
    columns: Sequence[Sequence[torch.Tensor]], last: Sequence[int], block: int, sizes: tuple[int, ...] = ()
) -> Table:
    tensors = columns[0]
    device = tensors[0].device
    first, owners = _blocks(sizes or tuple(map(torch.Tensor.numel, tensors)), block, device)
    cells = first[:]
    for column in columns:
        addresses = list(map(torch.Tensor.data_ptr, column))
        if 0 in addresses and any(each.numel() and not each.data_ptr() for each in column):
            raise UsageError(
                "A step needs the memory of each weight, gradient and state tensor, but the storage of one has been "
                "freed. Bring offloaded tensors back before the step."
            )
        cells.extend(addresses or [0] * len(tensors))
    cells.extend(last)
    return Table(upload(cells, device), owners, len(tensors), len(owners))


def gradient_table(batch: Gradients, block: int) -> Table:
    return _table((batch.sources, batch.targets), (), block)


def weight_table(batch: Weights, block: int) -> Table:
    """With 8-bit moments, a size counts groups and not elements."""
    if not batch.scales:
        return _table(batch.columns, batch.groups, block)
    widths = [codes.shape[1] for codes in batch.first_moments]
    sizes = tuple(scales.numel() // _moment_codes.SCALES for scales in batch.scales)
    return _table(batch.columns, batch.groups + widths, block // _moment_codes.GROUP, sizes)


def settings_table(settings: list[Settings], device: torch.device) -> torch.Tensor:
    """float64, a row for each group: Adam's bias correction loses digits if its betas are rounded to fp32."""
    numbers = list(itertools.chain.from_iterable(settings))
    tensors: dict[int, Any] = {at: number for at, number in enumerate(numbers) if isinstance(number, torch.Tensor)}
    if isinstance(settings, UploadedSettings):
        table = settings.numbers
    else:
        table = upload(array.array("d", [0 if at in tensors else number for at, number in enumerate(numbers)]), device)
    for at, tensor in tensors.items():
        table[at].copy_(tensor)
    return table
