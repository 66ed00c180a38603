"""Registers a fused op with `torch.library`, so that a compiler can trace it and keep it whole.

ampfx::<name>(*args) -> (result, statistics)
ampfx::<name>_backward(grad, kept, needs, *args) -> the gradients that are needed
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ampfx._errors import UsageError
from ampfx.kernels.runtime._autograd import OptionalTensor, gradients
from ampfx.kernels.runtime._fused_op import FusedOp


def register(op: FusedOp) -> Any:
    """Define both ops of a fused op with one result, and return the forward one. Annotations give the schema."""
    arguments = torch.library.infer_schema(op.definition, mutates_args=()).partition(") -> ")[0].removeprefix("(")

    def kernels_for(args: Sequence[Any]) -> Any:
        kernels = op.kernels_for(args) if op.takes(*args) else None
        if kernels is None:
            raise UsageError(
                f"A compiled graph needs a working kernel for ampfx::{op.name}, but there is none for these arguments. "
                "Find its pass with ampfx.explain, and name that in disable_passes."
            )
        return kernels

    def as_tensors(result: Any, statistics: OptionalTensor = None) -> tuple[torch.Tensor, torch.Tensor]:
        return result, result.new_empty(0) if statistics is None else statistics

    def fake_backward(grad: Any, kept: Any, needs: Sequence[bool], *args: Any) -> list[torch.Tensor]:
        return [torch.empty_like(arg) for arg, need in zip(args, needs, strict=True) if need]

    def run_backward(grad: torch.Tensor, kept: Any, needs: Sequence[bool], *args: Any) -> list[torch.Tensor]:
        found = op.kernels_for(args).backward(grad, kept, needs, *args)
        needed = [each for each, need in zip(found, needs, strict=False) if need]
        # A compiler trusts the fake's strides, and that no result is an alias of an argument.
        return [
            each if each.stride() == blank.stride() and each is not grad else blank.copy_(each)
            for each, blank in zip(needed, fake_backward(grad, kept, needs, *args), strict=True)
        ]

    forward = torch.library.custom_op(
        f"ampfx::{op.name}",
        lambda *args: as_tensors(*op.run_forward(kernels_for(args), args)),
        mutates_args=(),
        schema=f"({arguments}) -> (Tensor, Tensor)",
    )
    backward = torch.library.custom_op(
        f"ampfx::{op.name}_backward",
        run_backward,
        mutates_args=(),
        schema=f"(Tensor grad, Tensor?[] kept, bool[] needs, {arguments}) -> Tensor[]",
    )
    forward.register_fake(lambda *args: as_tensors(*op.outputs(*args)))
    backward.register_fake(fake_backward)

    def call_backward(grad: torch.Tensor, kept: Any, needs: Sequence[bool], *args: Any) -> list[OptionalTensor]:
        found = iter(backward(grad, list(kept), list(needs), *args))
        return [next(found) if need else None for need in needs]

    forward.register_autograd(
        lambda ctx, grad, _: tuple(gradients(ctx, [grad], ctx.needs_input_grad, op.definition, call_backward)),
        setup_context=lambda ctx, inputs, output: op.save(ctx, inputs, output),
    )
    return getattr(torch.ops.ampfx, op.name).default
