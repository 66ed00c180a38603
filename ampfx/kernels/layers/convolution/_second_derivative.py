"""torch's own half convolution, whose gradients come from fp32 when they are to be differentiated again."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from ampfx._torch.modes import transforms_ops
from ampfx._torch.tensors import is_plain
from ampfx.kernels.layers.convolution._faults import geometry_of, may_fail_twice_derived
from ampfx.kernels.runtime._autograd import gradients_by_definition


def _in_fp32(convolve: Callable[..., torch.Tensor], x: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor:
    return convolve(x.float(), weight.float(), None if bias is None else bias.float()).to(x.dtype)


@functools.cache
def with_fp32_second_derivative(function: Any, name: str) -> Callable[..., torch.Tensor]:
    def guarded_convolution(input: Any, weight: Any, bias: Any = None, *args: Any, **kwargs: Any) -> torch.Tensor:
        def convolve(*operands: Any) -> torch.Tensor:
            return function(*operands, *args, **kwargs)  # type: ignore[no-any-return]

        geometry = geometry_of(name, (input, weight, bias, *args), kwargs) if torch.is_grad_enabled() else None
        if geometry is None or not may_fail_twice_derived(geometry):
            return convolve(input, weight, bias)
        if transforms_ops() or not (is_plain(input) and is_plain(weight)):
            return _in_fp32(convolve, input, weight, bias)
        result = convolve(input, weight, bias)
        return _Fork.apply(convolve, result, input, weight, bias) if input.requires_grad else result  # type: ignore[no-any-return]

    return guarded_convolution


class _Fork(torch.autograd.Function):
    """An identity that hands the gradient on to torch's backward or, under `create_graph`, around it."""

    @staticmethod
    def forward(ctx: Any, convolve: Any, result: torch.Tensor, *operands: Any) -> torch.Tensor:
        ctx.convolve = convolve
        ctx.save_for_backward(*operands)
        return result.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if not torch.is_grad_enabled():
            return None, grad, None, None, None
        reference = functools.partial(_in_fp32, ctx.convolve)
        return None, None, *gradients_by_definition(reference, ctx.saved_tensors, ctx.needs_input_grad[2:], grad)
