"""The sums of a matrix's columns in fp32, which are a bias's gradient. torch's kernel runs far below the bandwidth."""

from __future__ import annotations

import torch

from ampfx._dtypes import FP32
from ampfx._torch.tensors import is_plain
from ampfx.kernels.runtime._first_use import sample_tensor, sample_width
from ampfx.kernels.runtime._fused_op import FusedOp

COLUMN_SUMS = FusedOp(
    "column_sums",
    lambda matrix: matrix.sum(0, dtype=FP32 if matrix.is_cuda else None),
    outputs=lambda matrix: (matrix.new_empty(matrix.shape[1], dtype=FP32), None),
    samples=lambda matrix: [(sample_tensor((37, sample_width(matrix.shape[1])), matrix, 0).detach(),)],
    takes=lambda matrix: matrix.stride(1) == 1,
    devices=("cuda",),
    smallest=1 << 22,  # On fewer, the second launch costs more than the first saves.
    variant=lambda matrix: sample_width(matrix.shape[1]),
)


def column_sums(matrix: torch.Tensor) -> torch.Tensor:
    """For a backward that needs no derivative of them."""
    fits = COLUMN_SUMS.pays_for(matrix) and is_plain(matrix) and COLUMN_SUMS.takes(matrix)
    kernels = COLUMN_SUMS.kernels_for([matrix]) if fits else None
    return COLUMN_SUMS.definition(matrix) if kernels is None else COLUMN_SUMS.run_forward(kernels, [matrix])[0]  # type: ignore[no-any-return]
