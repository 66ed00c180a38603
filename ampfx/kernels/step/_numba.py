"""Launches the Numba programs of the step."""

from __future__ import annotations

import array
import functools
from typing import Any

import torch

from ampfx.kernels.runtime._numba_jobs import SERIAL, kind_of, share, team_for
from ampfx.kernels.step import _numba_8bit
from ampfx.kernels.step import _numba_programs as programs
from ampfx.kernels.step._batches import Gradients, Rule, ScaleRule, Settings, Weights
from ampfx.kernels.step._table import Table, gradient_table, settings_table, weight_table


def _launch(program: Any, blocks: int, table: Table | None, *addresses: int) -> None:
    """Run a program over its blocks and then, if it has a table, once more alone."""
    rows = (table.rows, table.cells.data_ptr(), table.owners.data_ptr()) if table else (0, 0, 0)
    job = array.array("q", (0, blocks, *rows, 0, *addresses))
    share(program, job, team_for(blocks))
    if table:
        job[SERIAL] = 1
        share(program, job, 1)


def seed(gradient: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    source = gradient.contiguous()
    result, size = torch.empty_like(source), source.numel()
    _launch(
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
    _launch(program, table.blocks, table, factor.data_ptr(), partial_sums.buffer_info()[0], squares.data_ptr())
    return squares


@functools.cache
def _update_program(rule: int, weight: torch.dtype, grad: torch.dtype) -> Any:
    if rule == Rule.ADAM_8BIT:
        return _numba_8bit.update(kind_of(weight), kind_of(grad))
    return programs.update(int(rule), kind_of(weight), kind_of(grad))


def update(batch: Weights, settings: list[Settings], total: torch.Tensor) -> None:
    program = _update_program(*batch.variant)
    table, numbers = weight_table(batch, programs.BLOCK), settings_table(settings, batch.device)
    _launch(program, table.blocks, table, numbers.data_ptr(), total.data_ptr())


def update_scale(scale: torch.Tensor, total: torch.Tensor, rule: ScaleRule) -> torch.Tensor:
    result, numbers = torch.empty_like(scale), array.array("d", rule)
    _launch(
        programs.update_scale(),
        1,
        None,
        scale.data_ptr(),
        total.data_ptr(),
        numbers.buffer_info()[0],
        result.data_ptr(),
    )
    return result
