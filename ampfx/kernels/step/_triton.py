"""Launches the Triton programs. Each operation takes one or two launches, however many tensors it has."""

from __future__ import annotations

import array

import torch
import triton.language as tl

from ampfx._dtypes import BF16, FP16, FP32
from ampfx.kernels.runtime._cuda_graphs import cached_upload
from ampfx.kernels.runtime._triton import launch
from ampfx.kernels.step import _triton_8bit
from ampfx.kernels.step import _triton_programs as programs
from ampfx.kernels.step._batches import Gradients, Rule, ScaleRule, Settings, Weights
from ampfx.kernels.step._table import gradient_table, settings_table, upload, weight_table

# 1,024 elements give each of a program's 128 threads one 128-bit load of a half tensor.
UPDATE_BLOCK = 1024
UNSCALE_BLOCK = 2048
_STORED_AS = {FP32: tl.float32, FP16: tl.float16, BF16: tl.int16}


def seed(gradient: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    source = gradient.contiguous()
    result, size = torch.empty_like(source), source.numel()
    launch(programs.seed, -(-size // 128), source.device, source, scale, result, size, 128, threads=1)
    return result


def unscale(batch: Gradients, factor: torch.Tensor) -> torch.Tensor:
    device = batch.device
    mode, source_dtype, target_dtype = batch.variant
    table = gradient_table(batch, UNSCALE_BLOCK)
    partial_sums = torch.empty(max(table.blocks, 1), dtype=torch.float64, device=device)
    squares = torch.empty(table.rows, dtype=torch.float64, device=device)
    launch(
        programs.unscale,
        table.blocks,
        device,
        table.cells,
        table.owners,
        factor,
        partial_sums,
        table.rows,
        int(mode),
        _STORED_AS[source_dtype],
        _STORED_AS[target_dtype],
        UNSCALE_BLOCK,
    )
    launch(programs.sum_blocks, table.rows, device, table.cells, partial_sums, squares, table.rows, UNSCALE_BLOCK, 512)
    return squares


def update(batch: Weights, settings: list[Settings], total: torch.Tensor) -> None:
    device = batch.device
    rule, weight_dtype, grad_dtype = batch.variant
    table = weight_table(batch, UPDATE_BLOCK)
    coefficients = torch.empty(table.rows * programs.COEFFICIENTS.value, dtype=FP32, device=device)
    launch(
        programs.advance,
        table.rows,
        device,
        table.cells,
        settings_table(settings, device),
        total,
        coefficients,
        table.rows,
        int(Rule.ADAM if rule is Rule.ADAM_8BIT else rule),
        bool(batch.steps),
        threads=1,
    )
    program, rules = (_triton_8bit.update, ()) if rule is Rule.ADAM_8BIT else (programs.update, (int(rule),))
    launch(
        program,
        table.blocks,
        device,
        table.cells,
        table.owners,
        coefficients,
        total,
        table.rows,
        *rules,
        _STORED_AS[weight_dtype],
        _STORED_AS[grad_dtype],
        UPDATE_BLOCK,
    )


@cached_upload
def _rule_table(rule: ScaleRule, device: torch.device) -> torch.Tensor:
    return upload(array.array("d", rule), device)


def update_scale(scale: torch.Tensor, total: torch.Tensor, rule: ScaleRule) -> torch.Tensor:
    result = torch.empty_like(scale)
    launch(programs.update_scale, 1, scale.device, scale, total, _rule_table(rule, scale.device), result, threads=1)
    return result
