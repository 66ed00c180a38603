"""Launches the Numba programs of the step."""

from __future__ import annotations

import array
import functools
from typing import Any

import torch

from ampfx.kernels import _numba_programs as programs
from ampfx.kernels._batches import Gradients, ScaleRule, Settings, Weights
from ampfx.kernels._numba_jobs import kind_of, launch
from ampfx.kernels._table import gradient_table, settings_table, weight_table


def seed(gradient: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    source = gradient.contiguous()
    result, size = torch.empty_like(source), source.numel()
    launch(
        programs.seed(), -(-size // programs.BLOCK), None, source.data_ptr(), scale.data_ptr(), result.data_ptr(), size
    )
    return result


@functools.cache
def _unscale_program(mode: int, source: torch.dtype, target: torch.dtype) -> Any:
    return programs.unscale(int(mode), kind_of(source), kind_of(target))


def unscale(batch: Gradients, factor: torch.Tensor) -> torch.Tensor:
    program = _unscale_program(*batch.variant)
    table = gradient_table(batch, programs.BLOCK)
    partial_sums = array.array("d", bytes(8 * table.blocks))
    squares = torch.empty(table.rows, dtype=torch.float64, device="cpu")
    launch(program, table.blocks, table, factor.data_ptr(), partial_sums.buffer_info()[0], squares.data_ptr())
    return squares


@functools.cache
def _update_program(rule: int, rest: int, weight: torch.dtype, grad: torch.dtype) -> Any:
    return programs.update(int(rule), int(rest), kind_of(weight), kind_of(grad))


def update(batch: Weights, settings: list[Settings], total: torch.Tensor) -> None:
    program = _update_program(*batch.variant)
    table, numbers = weight_table(batch, programs.BLOCK), settings_table(settings, batch.device)
    launch(program, table.blocks, table, numbers.data_ptr(), total.data_ptr())


def update_scale(scale: torch.Tensor, total: torch.Tensor, rule: ScaleRule) -> torch.Tensor:
    result, numbers = torch.empty_like(scale), array.array("d", rule)
    launch(
        programs.update_scale(),
        1,
        None,
        scale.data_ptr(),
        total.data_ptr(),
        numbers.buffer_info()[0],
        result.data_ptr(),
    )
    return result
