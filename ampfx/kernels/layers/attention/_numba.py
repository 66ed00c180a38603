"""Attention on a CPU, in fp32 from half inputs. Nothing but the inputs is kept: backward computes the scores again.

A thread takes one head of keys and values, widens it into scratch memory, and goes through the queries in strips. A
strip's scores stay in the cache, and stop at the last key that the mask lets it see.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ampfx._dtypes import FP32
from ampfx.kernels.layers.attention import empty_heads
from ampfx.kernels.layers.dropout import threshold_of
from ampfx.kernels.runtime._autograd import OptionalTensor
from ampfx.kernels.runtime._numba_jobs import (
    AS_FP32,
    BLOCKS,
    called,
    compiled,
    extras,
    f32s,
    i64s,
    inlined,
    kind_of,
    real,
    run,
    take_block,
)
from ampfx.kernels.runtime._pages import in_huge_pages
from ampfx.kernels.runtime._simd import (
    AS_MASK,
    SIMD_WIDTH,
    element,
    exp,
    get,
    if_below,
    largest,
    load,
    positions,
    put,
    splat,
    store,
    survivors,
    total,
)

_STRIP = 32  # Queries at a time.
_TILE = 2 * SIMD_WIDTH  # The columns that `_multiply` holds in registers, of four rows.
_HIDDEN, _SEEN = -3e4, -1e3  # Biases. Half of fp16's range hides a key.
_QUERY, _KEY, _VALUE, _MASK, _OUT, _QUERY_GRAD, _KEY_GRAD, _VALUE_GRAD, _MASK_GRAD, _NUMBERS = range(0, 50, 5)
_SCRATCH = _NUMBERS + 14


@inlined
def _padded(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


@inlined
def _row(tensor: Any, batch: int, head: int, row: int) -> int:
    address, kind, batch_stride, head_stride, row_stride = tensor
    return element(address, kind, batch * batch_stride + head * head_stride + row * row_stride)  # type: ignore[no-any-return]


@called
def _multiply(
    c: int,
    c_row: int,
    a: int,
    a_row: int,
    a_step: int,
    b: int,
    b_row: int,
    rows: int,
    columns: int,
    depth: int,
    adds: int,
) -> None:
    """`c = a @ b`, or `c += a @ b`, in scratch memory. `a` may have any strides."""
    for column in range(0, columns, _TILE):
        for row in range(0, rows, 4):
            c00 = c01 = c10 = c11 = c20 = c21 = c30 = c31 = splat(0)
            a0, a1 = f32s(a + 4 * row * a_row), f32s(a + 4 * (row + 1) * a_row)
            a2, a3 = f32s(a + 4 * (row + 2) * a_row), f32s(a + 4 * (row + 3) * a_row)
            for step in range(depth):
                b0, b1, at = get(b, step * b_row + column), get(b, step * b_row + column + SIMD_WIDTH), step * a_step
                c00, c01, c10, c11 = c00 + a0[at] * b0, c01 + a0[at] * b1, c10 + a1[at] * b0, c11 + a1[at] * b1
                c20, c21, c30, c31 = c20 + a2[at] * b0, c21 + a2[at] * b1, c30 + a3[at] * b0, c31 + a3[at] * b1
            _finish(c, row * c_row + column, c00, c01, adds)
            _finish(c, (row + 1) * c_row + column, c10, c11, adds)
            _finish(c, (row + 2) * c_row + column, c20, c21, adds)
            _finish(c, (row + 3) * c_row + column, c30, c31, adds)


@inlined
def _finish(c: int, at: int, left: Any, right: Any, adds: int) -> None:
    put(c, at, left + get(c, at) if adds else left)
    put(c, at + SIMD_WIDTH, right + get(c, at + SIMD_WIDTH) if adds else right)


@called
def _read(
    tensor: Any, batch: int, head: int, first: int, rows: int, width: int, factor: Any, to: int, height: int
) -> None:
    """Widen rows into scratch memory, padded with zeros to `height` rows and to whole tiles."""
    stride = _padded(width, _TILE)
    for row in range(height):
        source, end = _row(tensor, batch, head, first + row), width if row < rows else 0
        for at in range(0, stride, SIMD_WIDTH):
            put(to, row * stride + at, load(source, tensor[1], at, end, 0) * factor if at < end else splat(0))


@called
def _write(
    tensor: Any, batch: int, head: int, first: int, rows: int, width: int, factor: Any, of: int, stride: int
) -> None:
    for row in range(rows):
        target = _row(tensor, batch, head, first + row)
        for at in range(0, width, SIMD_WIDTH):
            store(target, tensor[1], at, width, get(of, row * stride + at) * factor)


@called
def _transpose(of: int, rows: int, width: int, to: int, stride: int) -> None:
    source, target, source_stride = f32s(of), f32s(to), _padded(width, _TILE)
    for first in range(0, rows, 8):
        for column in range(width):
            for row in range(8):
                target[column * stride + first + row] = source[(first + row) * source_stride + column]


@called
def _visible(mask: Any, batch: int, head: int, first: int, rows: int, keys: int, causal: int) -> int:
    """How many keys it takes to include all that a strip may see."""
    if causal or not mask[0]:
        return min(keys, first + rows) if causal else keys
    seen = 0
    for row in range(first, first + rows):
        source, at = _row(mask, batch, head, row), (keys - 1) // SIMD_WIDTH * SIMD_WIDTH
        while at > 0 and largest(load(source, mask[1], at, keys, -math.inf)) < _HIDDEN:
            at -= SIMD_WIDTH
        # Keys are hidden only beside one that is not: a row that is all very negative attends to all of them.
        seen = max(seen, at + SIMD_WIDTH if largest(load(source, mask[1], at, keys, -math.inf)) > _SEEN else keys)
    return min(keys, seen)


@called
def _exponentials(scores: int, columns: int, seen: int, mask_row: int, mask_kind: int) -> Any:
    """Turn a row of scores into softmax's numerators. Gives the inverse of their sum, or 0 if the row sees nothing."""
    peaks, sums = splat(-math.inf), splat(0)
    for at in range(0, seen, SIMD_WIDTH):
        value = get(scores, at) + load(mask_row, mask_kind, at, seen, 0) if mask_row else get(scores, at)
        value = if_below(positions(0), min(seen - at, SIMD_WIDTH), value, -math.inf)
        put(scores, at, value)
        peaks = if_below(peaks, value, value, peaks)
    peak = largest(peaks) if largest(peaks) > -math.inf else np.float32(0)
    for at in range(0, columns, SIMD_WIDTH):
        value = exp(get(scores, at) - peak) if at < seen else splat(0)
        put(scores, at, value)
        sums += value
    return np.float32(1) / total(sums) if total(sums) != 0 else np.float32(0)


@called
def _differentiate(
    scores: int, slopes: int, columns: int, inverse: Any, seed: int, start: int, threshold: int, gain: Any
) -> None:
    """For one row: numerators become the weights that forward used, and their gradients those of the scores."""
    products = splat(0)
    for at in range(0, columns, SIMD_WIDTH):
        if threshold:
            put(slopes, at, get(slopes, at) * survivors(seed, start + at, threshold) * gain)
        products += get(scores, at) * get(slopes, at)
    mean = total(products) * inverse
    for at in range(0, columns, SIMD_WIDTH):
        chance = get(scores, at) * inverse
        put(slopes, at, chance * (get(slopes, at) - mean))
        put(scores, at, chance * survivors(seed, start + at, threshold) * gain if threshold else chance)


@compiled
def _program(job: Any) -> None:
    """Backward if there is a query gradient to write; `out` is then the incoming gradient."""
    query, key, value, mask, out = (
        extras(job, _QUERY, 5),
        extras(job, _KEY, 5),
        extras(job, _VALUE, 5),
        extras(job, _MASK, 5),
        extras(job, _OUT, 5),
    )
    query_grad, mask_grad = extras(job, _QUERY_GRAD, 5), extras(job, _MASK_GRAD, 5)
    key_heads, group, queries, keys, width, value_width, scale, causal, seed, threshold, gain, slots, memory, room = (
        extras(job, _NUMBERS, 14)
    )
    base = memory + 4 * room * take_block(i64s(slots))
    k, k_t, v, v_t, k_grad, v_grad, q, o, scores, slopes = extras(job, _SCRATCH, 10)
    k, k_t, v, v_t, k_grad, v_grad = base + k, base + k_t, base + v, base + v_t, base + k_grad, base + v_grad
    q, o, scores, slopes = base + q, base + o, base + scores, base + slopes
    span, wide, value_wide, one = (
        _padded(keys, _TILE),
        _padded(width, _TILE),
        _padded(value_width, _TILE),
        np.float32(1),
    )
    stride, backward = span + SIMD_WIDTH, query_grad[0] != 0
    no, yes, unit = np.int64(0), np.int64(1), np.int64(1)  # As literals, each would compile its callee again.

    while True:
        block = take_block(job)
        if block >= job[BLOCKS]:
            return
        batch, key_head = divmod(block, key_heads)
        _read(key, batch, key_head, no, keys, width, one, k, span)
        _read(value, batch, key_head, no, keys, value_width, one, v, span)
        _transpose(k, span, width, k_t, stride)
        if backward:
            _transpose(v, span, value_width, v_t, stride)
            _read(key, batch, key_head, no, no, width, one, k_grad, span)
            _read(value, batch, key_head, no, no, value_width, one, v_grad, span)
        for head in range(key_head * group, (key_head + 1) * group):
            for first in range(0, queries, _STRIP):
                rows = min(_STRIP, queries - first)
                height, seen = _padded(rows, 4), _visible(mask, batch, head, first, rows, keys, causal)
                columns = _padded(seen, _TILE)
                _read(query, batch, head, first, rows, width, real(scale), q, height)
                _multiply(scores, stride, q, wide, unit, k_t, stride, height, columns, width, no)
                if backward:
                    _read(out, batch, head, first, rows, value_width, one, o, height)
                    _multiply(slopes, stride, o, value_wide, unit, v_t, stride, height, columns, value_width, no)
                for row in range(rows):
                    line, start = (
                        scores + 4 * row * stride,
                        ((batch * key_heads * group + head) * queries + first + row) * keys,
                    )
                    own = min(seen, first + row + 1) if causal else seen
                    inverse = _exponentials(line, columns, own, _row(mask, batch, head, first + row), mask[1])
                    if backward:
                        _differentiate(
                            line, slopes + 4 * row * stride, columns, inverse, seed, start, threshold, real(gain)
                        )
                        continue
                    for at in range(0, columns, SIMD_WIDTH):
                        chance = get(line, at) * inverse
                        put(
                            line,
                            at,
                            chance * survivors(seed, start + at, threshold) * real(gain) if threshold else chance,
                        )
                if not backward:
                    _multiply(o, value_wide, scores, stride, unit, v, value_wide, height, value_wide, seen, no)
                    _write(out, batch, head, first, rows, value_width, one, o, value_wide)
                    continue
                _multiply(v_grad, value_wide, scores, unit, stride, o, value_wide, seen, value_wide, rows, yes)
                _multiply(k_grad, wide, slopes, unit, stride, q, wide, seen, wide, rows, yes)
                _multiply(q, wide, slopes, stride, unit, k, wide, height, wide, seen, no)
                _write(query_grad, batch, head, first, rows, width, real(scale), q, wide)
                if mask_grad[0]:
                    _write(mask_grad, batch, head, first, rows, seen, one, slopes, stride)
        if backward:
            _write(extras(job, _KEY_GRAD, 5), batch, key_head, no, keys, width, one, k_grad, wide)
            _write(extras(job, _VALUE_GRAD, 5), batch, key_head, no, keys, value_width, one, v_grad, value_wide)


def _described(tensor: OptionalTensor) -> list[Any]:
    if tensor is None:
        return [None, AS_FP32, 0, 0, 0]
    tensor = tensor if tensor.stride(3) == 1 else tensor.contiguous()
    return [tensor, AS_MASK if tensor.dtype is torch.bool else kind_of(tensor.dtype), *tensor.stride()[:3]]


def _run(tensors: Sequence[Any], scale: float, causal: bool, p: float, seed: Any) -> None:
    q, k, v, mask, *results = tensors
    (batches, heads, queries, width), (_, key_heads, keys, value_width) = q.shape, v.shape
    if mask is not None:
        row = mask.expand(*mask.shape[:-1], keys)
        mask = (row if row.stride(-1) == 1 else row.contiguous()).expand(batches, heads, queries, keys)
    span, wide, value_wide = (_padded(size, _TILE) for size in (keys, width, value_width))
    stride, backward = span + SIMD_WIDTH, results[1] is not None
    # In the order in which the program names them.
    areas = [span * wide, width * stride, span * value_wide, backward * value_width * stride]
    areas += [backward * span * wide, backward * span * value_wide, _STRIP * wide, _STRIP * value_wide]
    areas += [_STRIP * stride, backward * _STRIP * stride]
    offsets = [4 * sum(areas[:at]) for at in range(len(areas))]
    blocks, threads = batches * key_heads, torch.get_num_threads()
    memory, slots = q.new_empty((threads, sum(areas)), dtype=FP32), q.new_zeros((), dtype=torch.int64)
    numbers = key_heads, heads // key_heads, queries, keys, width, value_width, float(scale), causal
    numbers += (0 if seed is None else int(seed), threshold_of(p), 1 / (1 - p), slots, memory, sum(areas))  # type: ignore[assignment]
    operands = [cell for tensor in (q, k, v, mask, *results) for cell in _described(tensor)]
    run(_program, blocks, *operands, *numbers, *offsets, threads=threads)


def forward(out: torch.Tensor, statistics: None, q: Any, k: Any, v: Any, mask: OptionalTensor, *options: Any) -> None:
    _run((q, k, v, mask, out, None, None, None, None), *options[:-1])


def backward(
    grad: torch.Tensor,
    kept: Any,
    needs: Sequence[bool],
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: OptionalTensor,
    *options: Any,
) -> tuple[OptionalTensor, ...]:
    # In each input's layout, so that undoing its transposition is only a view.
    grads = [in_huge_pages(empty_heads(each, each.shape[3], each.stride(1) < each.stride(2))) for each in (q, k, v)]
    mask_grad = q.new_zeros((*q.shape[:3], k.shape[2]), dtype=FP32) if needs[3] else None
    _run((q, k, v, mask, grad, *grads, mask_grad), *options[:-1])
    return *grads, None if mask is None or mask_grad is None else mask_grad.sum_to_size(mask.shape).to(mask.dtype)
