"""Rotary position embedding on a GPU."""

# ruff: noqa: N803
import torch
import triton
import triton.language as tl

from ampfx.kernels.layers.rotation import kernels_of
from ampfx.kernels.runtime._triton import launch, power_of_two, read, write

_TILE = 1024  # Of each half.


@triton.jit
def _first_halves(tensor: tl.tensor, strides: tl.tuple, place: tl.tuple) -> tl.tensor:
    return tensor + place[0] * strides[0] + place[1] * strides[1] + place[2] * strides[2] + place[3]


@triton.jit(do_not_specialize=["rows", "middle", "inner"])
def rotate(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    x_strides: tl.tuple,
    cos_strides: tl.tuple,
    sin_strides: tl.tuple,
    out_strides: tl.tuple,
    rows: tl.tensor,
    middle: tl.tensor,
    inner: tl.tensor,
    IS_TRANSPOSED: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    mask, outer = (row < rows) & (column < HALF), row // inner
    place = (outer // middle).to(tl.int64), (outer % middle).to(tl.int64), (row % inner).to(tl.int64), column
    x, out = _first_halves(x, x_strides, place), _first_halves(out, out_strides, place)
    cos, sin = _first_halves(cos, cos_strides, place), _first_halves(sin, sin_strides, place)
    first, second, down, up = read(x, mask), read(x + HALF, mask), -read(sin, mask), read(sin + HALF, mask)
    if IS_TRANSPOSED:
        down, up = up, down
    write(out, first * read(cos, mask) + second * down, mask)
    write(out + HALF, second * read(cos + HALF, mask) + first * up, mask)


def _rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, out: torch.Tensor, is_transposed: bool) -> None:
    # With heads innermost, as they are in memory, a tile reads few rows of the tables.
    middle, inner = (2, 1) if out.stride(1) < out.stride(2) else (1, 2)
    strides = [(each[0], each[middle], each[inner]) for each in map(torch.Tensor.stride, (x, cos, sin, out))]
    half = x.shape[3] // 2
    rows, columns = x.numel() // (2 * half), power_of_two(half)
    height = max(1, _TILE // columns)
    options = rows, x.shape[middle], x.shape[inner], is_transposed, half, height, columns
    launch(rotate, -(-rows // height), x.device, x, cos, sin, out, *strides, *options)


forward, backward = kernels_of(_rotate)
