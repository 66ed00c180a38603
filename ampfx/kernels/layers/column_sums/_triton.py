"""Column sums on a GPU."""

# ruff: noqa: N803
import torch
import triton
import triton.language as tl

from ampfx.kernels.runtime._tiles import first_tile, tiles_of, write_sums
from ampfx.kernels.runtime._triton import launch, read


@triton.jit(do_not_specialize=["rows"])
def sum_columns(
    matrix: tl.tensor,
    sums: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    group, start, step, column = first_tile(width, ROWS, COLUMNS)
    tile = tl.zeros((ROWS, COLUMNS), tl.float32)
    while start < rows:
        row = start + tl.arange(0, ROWS)[:, None]
        tile += read(matrix + row * stride + column, (row < rows) & (column < width))
        start += step
    write_sums(sums, tile, group, column, width)


def forward(out: torch.Tensor, statistics: None, matrix: torch.Tensor) -> None:
    tiles = tiles_of(*matrix.shape, True)
    sums = out.new_empty((tiles.groups, len(out)))
    launch(sum_columns, tiles.programs, matrix.device, matrix, sums, matrix.stride(0), *tiles.sizes)
    torch.sum(sums, 0, out=out)
