"""A bf16 convolution on a CPU."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from ampfx.kernels._numba_matrices import sum_rows, transposed
from ampfx.kernels._numba_products import Launch, Operand, Product, Window
from ampfx.kernels._numba_squares import SIDE
from ampfx.kernels._pages import in_huge_pages
from ampfx.kernels.layers._convolution import Axis
from ampfx.kernels.layers._linear import Optional

Axes = tuple[Axis, Axis]
Shape = Sequence[int]


def _offsets(axis: Axis, size: int, taps: int, stride: int, backward: bool = False) -> Any:
    """For each tap and each result, the input that it reads. Backward, for each input the result that read it."""
    results = np.arange(axis.results(size, taps), dtype=np.int64)
    inputs = results * axis.stride - axis.padding + np.arange(taps)[:, None] * axis.dilation
    tap, result = np.nonzero((inputs >= 0) & (inputs < size))
    table = np.full((taps, size if backward else len(results)), -1, np.int64)
    place, target = (inputs[tap, result], result) if backward else (result, inputs[tap, result])
    table[tap, place] = 2 * stride * target
    return table


def _is_stacked(weight: Shape) -> bool:
    """A tap of a few channels is too short a sum. So each pixel gets those below it as more channels."""
    return weight[1] < SIDE // 2 and weight[2] * weight[3] > 1


def _pixels(images: torch.Tensor) -> torch.Tensor:
    """A tensor whose memory has the images in channels-last layout."""
    if images.is_contiguous(memory_format=torch.channels_last):
        return images
    return transposed(images.flatten(2))


def _input_pixels(x: torch.Tensor, weight: Shape, axes: Axes) -> torch.Tensor:
    if not _is_stacked(weight):
        return _pixels(x)
    down, along = axes
    padded = F.pad(x.contiguous(), (along.padding,) * 2 + (down.padding,) * 2)
    stacked = padded.unfold(2, down.dilation * (weight[2] - 1) + 1, down.stride)[..., :: down.dilation]
    return transposed(stacked.permute(0, 2, 1, 4, 3).reshape(-1, weight[1] * weight[2], padded.shape[3]))


def _input(slot: int, x: Shape, weight: Shape, axes: Axes, across: bool) -> Operand:
    """`_input_pixels`, as the taps read them."""
    (images, channels, height, width), (rows, columns), (down, along), joined = x, weight[2:], axes, 1
    if _is_stacked(weight):  # A row of neighbouring pixels is then one tap.
        channels, height, width = channels * rows, down.results(height, rows), width + 2 * along.padding
        rows, down, along, joined = 1, Axis(), along._replace(padding=0), columns if along.dilation == 1 else 1
    window = Window(
        _offsets(down, height, rows, width * channels), _offsets(along, width - joined + 1, columns // joined, channels)
    )
    return Operand(slot, images, height * width * channels, joined * channels, across, window)


@functools.lru_cache(maxsize=1024)
def _forward(x: Shape, weight: Shape, axes: Axes, has_bias: bool, threads: int) -> tuple[Launch, Shape]:
    inputs = _input(0, x, weight, axes, False)
    taps = Window(columns=[[2 * tap * inputs.channels] for tap in range(inputs.taps)])
    filters = Operand(1, weight[0], inputs.taps * inputs.channels, inputs.channels, False, taps)
    launch = Launch([Product(inputs, filters, 2, 3 if has_bias else None)], threads)
    return launch, (x[0], weight[0], *inputs.pixels[1:])


@functools.lru_cache(maxsize=1024)
def _backward(grad: Shape, x: Shape, weight: Shape, axes: Axes, needs: Sequence[bool], threads: int) -> Launch:
    (images, outputs, height, width), inputs, products = grad, weight[1], []
    slopes, strides = Operand(0, images, height * width * outputs, outputs, False), (width * outputs, outputs)
    if needs[1]:
        window = Window(*(_offsets(Axis(), size, 1, stride) for size, stride in zip(grad[2:], strides, strict=True)))
        products.append(Product(slopes._replace(across=True, window=window), _input(1, x, weight, axes, True), 4))
    if needs[0]:
        window = Window(*(_offsets(*each, True) for each in zip(axes, x[2:], weight[2:], strides, strict=True)))
        # The weight is an image for each tap, with a pixel for each output. They fill whole squares, as channels do.
        taps = weight[2] * weight[3]
        places = [2 * taps * inputs * output for output in range(outputs)] + [-1] * (-outputs % SIDE)
        filters = Operand(2, taps, inputs, inputs, True, Window(columns=[places]))
        products.append(Product(slopes._replace(window=window), filters, 3))
    return Launch(products, threads)


def _images(like: torch.Tensor, shape: Shape) -> torch.Tensor:
    return in_huge_pages(torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last))


def _contiguous(images: torch.Tensor) -> torch.Tensor:
    """Of channels-last images, as a tensor that is no view."""
    return transposed(images.flatten(2).mT).view(images.shape).detach()


def forward(
    x: torch.Tensor, weight: torch.Tensor, bias: Optional, axes: Axes, channels_last: bool
) -> tuple[torch.Tensor]:
    launch, shape = _forward(x.shape, weight.shape, axes, bias is not None, torch.get_num_threads())
    out, filters = _images(x, shape), transposed(weight.flatten(1, 2)) if _is_stacked(weight.shape) else _pixels(weight)
    launch(_input_pixels(x, weight.shape, axes), filters, out, None if bias is None else bias.contiguous())
    return (out if channels_last else _contiguous(out),)


def backward(
    grad: torch.Tensor,
    kept: Any,
    needs: Sequence[bool],
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: Optional,
    axes: Axes,
    channels_last: bool,
) -> tuple[Optional, ...]:
    """Each gradient has its operand's layout."""
    shape, slopes = weight.shape, _pixels(grad)
    x_grad = weight_grad = bias_grad = pixels = filters = None
    if needs[0]:
        x_grad, filters = _images(grad, x.shape), _pixels(weight)
    if needs[1]:
        weight_grad, pixels = _images(grad, shape), _input_pixels(x, shape, axes)
    if needs[2]:
        rows = slopes.as_strided((grad.numel() // shape[0], shape[0]), (shape[0], 1))
        bias_grad = sum_rows(rows, grad.new_empty(shape[0]))
    launch = _backward(grad.shape, x.shape, shape, axes, tuple(needs[:2]), torch.get_num_threads())
    launch(slopes, pixels, filters, x_grad, weight_grad)
    del pixels, filters
    if weight_grad is not None and _is_stacked(shape):
        weight_grad = transposed(weight_grad.permute(0, 2, 3, 1).view(shape[0], shape[3], -1)).view(shape)
    elif weight_grad is not None and weight.is_contiguous():
        weight_grad = _contiguous(weight_grad)
    return _contiguous(x_grad) if x_grad is not None and x.is_contiguous() else x_grad, weight_grad, bias_grad
