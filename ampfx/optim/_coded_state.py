"""The entries of an optimizer's state that hold 8-bit moments: which weights get them, their checks and conversions."""

from __future__ import annotations

import math
from typing import Any

import torch

from ampfx._dtypes import FP32
from ampfx._errors import brief
from ampfx._torch.tensors import local_part
from ampfx.kernels.step._batches import is_dense, memory_order
from ampfx.kernels.step._moment_codes import (
    SCALES,
    Codes,
    are_sound,
    decode,
    encode,
    groups_in,
    zero_codes,
)
from ampfx.optim._ranks import is_sharded

CODES = ("exp_avg_codes", "exp_avg_sq_codes", "code_scales")
ORDER = "code_order"
"""The permutation of the weight's dimensions that its codes follow. The first of them counts the rows."""
_DTYPES = (torch.int8, torch.uint8, FP32)
_FEWEST_ELEMENTS, _SHORTEST_ROW = 4096, 8


def _rows_and_width(shape: torch.Size, order: list[int]) -> tuple[int, int]:
    sizes = [shape[dim] for dim in order]
    return (1, math.prod(sizes)) if len(sizes) < 2 else (sizes[0], math.prod(sizes[1:]))


def is_coded(param: torch.Tensor) -> bool:
    """Whether a weight gets 8-bit moments. A sharded one needs whole rows, so that its state can be sharded anew."""
    if param.numel() < _FEWEST_ELEMENTS or not is_dense(local_part(param)):
        return False
    if is_sharded(param):
        has_whole_rows = all(each.is_replicate() or each.is_shard(0) for each in param.placements)  # type: ignore[attr-defined]
        if not (has_whole_rows and param.ndim > 1 and local_part(param).is_contiguous()):
            return False
    return _rows_and_width(param.shape, memory_order(local_part(param)))[1] >= _SHORTEST_ROW


def coded_bytes(param: torch.Tensor) -> int:
    """The size of a weight's moments on this rank under AdamW8bit."""
    weight = local_part(param)
    if not is_coded(param):
        return 8 * weight.numel()
    rows, width = _rows_and_width(weight.shape, memory_order(weight))
    return rows * (2 * width + 4 * SCALES * groups_in(width))


def _distributed_like(param: Any, local: torch.Tensor) -> torch.Tensor:
    """This rank's rows as a DTensor, if the weight is one."""
    if not is_sharded(param):
        return local
    from torch.distributed.tensor import DTensor  # Not every build of torch has it.

    whole = torch.empty(len(param), *local.shape[1:], device="meta")
    return DTensor.from_local(local, param.device_mesh, param.placements, shape=whole.shape, stride=whole.stride())


def as_entries(param: torch.Tensor, moments: tuple[torch.Tensor, ...] | None, step: Any = 0) -> dict[str, torch.Tensor]:
    """The entries for moments of the weight's shape, or for zeros."""
    weight = local_part(param)
    order = memory_order(weight)
    rows, width = _rows_and_width(weight.shape, order)
    if moments is None:
        codes = zero_codes(rows, width, weight.device)
    else:
        first, second = (
            local_part(each).to(weight.device, FP32).permute(order).reshape(rows, width) for each in moments
        )
        codes = encode(first, second, torch.as_tensor(step, device=weight.device))
    entries = {name: _distributed_like(param, each) for name, each in zip(CODES, codes, strict=True)}
    return {**entries, ORDER: torch.tensor(order, device="cpu")}


def as_moments(state: dict[str, Any], param: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The fp32 moments that a state's codes stand for, in the weight's shape."""
    order, is_local = state[ORDER].tolist(), is_sharded(state[CODES[0]])
    shape = (local_part(param) if is_local else param).shape
    decoded = decode(Codes(*(local_part(state[name]).to(state[CODES[0]].device) for name in CODES)))
    moments = (each.reshape([shape[dim] for dim in order]).movedim(list(range(len(order))), order) for each in decoded)
    return tuple(_distributed_like(param, each.contiguous()) if is_local else each for each in moments)


def problem_with(state: dict[str, Any], param: torch.Tensor) -> str | None:
    """What a kernel would misread. It reads no number from a device."""
    for name in (*CODES, ORDER):
        value = state.get(name)
        if not isinstance(value, torch.Tensor) or value.layout is not torch.strided or value.is_meta:
            return f"{name} is {'missing' if value is None else brief(value)}"
    order = state[ORDER].tolist()
    if state[ORDER].dtype is not torch.int64 or state[ORDER].ndim != 1 or sorted(order) != list(range(param.ndim)):
        return f"{ORDER} is {order} and the weight is {tuple(param.shape)}"
    rows, width = _rows_and_width(param.shape, order)
    for name, dtype, shape in zip(
        CODES, _DTYPES, [(rows, width)] * 2 + [(rows, groups_in(width), SCALES)], strict=True
    ):
        value = state[name]
        if value.dtype is not dtype or value.shape != shape:
            return f"{name} is {value.dtype} of {tuple(value.shape)}, and not {dtype} of {shape}"
        if is_sharded(value) and not (is_sharded(param) and len(local_part(value)) == len(local_part(param))):
            return f"{name} is not sharded as its weight is"
    return None


def problem_with_numbers(state: dict[str, Any]) -> str | None:
    is_sound = are_sound(Codes(*(local_part(state[name]).to(state[CODES[0]].device) for name in CODES)))
    return None if is_sound else f"{CODES[2]} and its codes hold numbers that no step could have written"


def follows_memory(state: dict[str, Any], param: torch.Tensor) -> bool:
    """Whether the codes are in the order that the weight now has."""
    return bool(state[ORDER].tolist() == memory_order(local_part(param)))


def refitted(state: dict[str, Any], param: torch.Tensor) -> dict[str, torch.Tensor]:
    """The entries that must change, because the weight has moved or has another layout than when they were made."""
    if not follows_memory(state, param):
        return as_entries(param, as_moments(state, param), state["step"])
    return {name: moved for name in CODES if (moved := placed_like(param, state[name])) is not state[name]}


def placed_like(param: Any, rows: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor on the weight's device, and sharded as it is."""
    if is_sharded(param) and not is_sharded(rows):
        from torch.distributed.tensor import distribute_tensor

        rows = distribute_tensor(rows, param.device_mesh, param.placements, src_data_rank=None)
    return rows.to(param.device).contiguous()
