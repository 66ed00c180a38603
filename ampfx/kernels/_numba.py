"""Launches the Numba programs on torch's own threads.

A second pool would compete with torch's, whose threads spin for a while after each op, and would not survive a fork.
So a program is handed to the OpenMP runtime that torch has loaded, with `torch.get_num_threads()` threads.
"""

from __future__ import annotations

import array
import ctypes
import functools
import threading
from typing import Any

import torch
from numba.core.registry import cpu_target

from ampfx import _torch
from ampfx._dtypes import BF16, FP16, FP32
from ampfx.kernels import _numba_programs as programs
from ampfx.kernels._batches import Gradients, ScaleRule, Settings, Weights
from ampfx.kernels._table import Table, gradient_table, settings_table, weight_table

_BLOCKS_PER_THREAD = 4  # With fewer, waking a thread costs more than it saves.


def _kind(dtype: torch.dtype) -> int:
    if dtype is FP16:
        triple, _, features = cpu_target.target_context.codegen().magic_tuple()
        if "+f16c" not in features and not triple.startswith(("aarch64", "arm64")):
            raise NotImplementedError("this CPU has no instructions that convert fp16")
    return {FP32: programs.SINGLE, FP16: programs.HALF, BF16: programs.BRAIN}[dtype]


@functools.cache
def _openmp() -> Any:
    """`GOMP_parallel`, which GNU's, LLVM's and Intel's runtimes export, or None."""
    try:
        parallel = _torch.torch_library().GOMP_parallel
    except (AttributeError, OSError):
        return None
    parallel.argtypes, parallel.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
    return parallel


@functools.cache
def _callable(address: int) -> Any:
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)  # ctypes releases the GIL for the call.


def launch(program: Any, blocks: int, table: Table | None, *extras: int) -> None:
    """Run a program over its blocks and then, if it has a table, once more alone."""
    rows = (table.rows, table.cells.data_ptr(), table.owners.data_ptr()) if table else (0, 0, 0)
    job = array.array("q", (0, blocks, *rows, 0, *extras))
    address, run = job.buffer_info()[0], _callable(program.address)
    threads = min(torch.get_num_threads(), blocks // _BLOCKS_PER_THREAD)
    if threads < 2:
        run(address)
    elif _openmp() is not None:
        # The full team: OpenMP ends the threads that a smaller one leaves out, and torch would start them again.
        _openmp()(program.address, address, torch.get_num_threads(), 0)
    else:
        helpers = [threading.Thread(target=run, args=(address,)) for _ in range(threads - 1)]
        for helper in helpers:
            helper.start()
        try:
            run(address)
        finally:
            for helper in helpers:
                helper.join()
    if table:
        job[programs.SERIAL] = 1
        run(address)


def seed(gradient: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    source = gradient.contiguous()
    result, size = torch.empty_like(source), source.numel()
    launch(
        programs.seed(), -(-size // programs.BLOCK), None, source.data_ptr(), scale.data_ptr(), result.data_ptr(), size
    )
    return result


@functools.cache
def _unscale_program(mode: int, source: torch.dtype, target: torch.dtype) -> Any:
    return programs.unscale(int(mode), _kind(source), _kind(target))


def unscale(batch: Gradients, factor: torch.Tensor) -> torch.Tensor:
    program = _unscale_program(*batch.variant)
    table = gradient_table(batch, programs.BLOCK)
    partial_sums = array.array("d", bytes(8 * table.blocks))
    squares = torch.empty(table.rows, dtype=torch.float64, device="cpu")
    launch(program, table.blocks, table, factor.data_ptr(), partial_sums.buffer_info()[0], squares.data_ptr())
    return squares


@functools.cache
def _update_program(rule: int, rest: int, weight: torch.dtype, grad: torch.dtype) -> Any:
    return programs.update(int(rule), int(rest), _kind(weight), _kind(grad))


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
