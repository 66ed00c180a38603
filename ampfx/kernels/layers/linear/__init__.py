"""Linear layers on one input, as one autograd node around torch's matmuls.

    output            y = x @ w.t()            (tokens, out_features)
    input_gradient    sum of grad @ w          (tokens, in_features)
    weight_gradient   grad.t() @ x             (out_features, in_features), in the weight's own dtype

`Layer` and `Precision` say what goes with them: the weight's cast, padding, an adapter, a split result, or FP8.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F

from ampfx._dtypes import FP32
from ampfx._errors import UsageError
from ampfx._hardware import multiplies_into_fp32
from ampfx._torch.autograd import in_forward_mode, only_accumulates, profiled_as, top_saved_tensor_hooks
from ampfx._torch.dynamo import graph_break, never_captured
from ampfx._torch.tensors import is_fake
from ampfx.kernels.layers._emulation import computed_in_fp32
from ampfx.kernels.layers.linear._backward import gradients
from ampfx.kernels.layers.linear._form import TENSORS, Layer, Precision
from ampfx.kernels.layers.linear._forward import count_kept, results_of
from ampfx.kernels.runtime._autograd import OptionalTensor, gradients_by_definition, is_for_kernels, unread
from ampfx.kernels.runtime._pages import converted
from ampfx.kernels.runtime._replay import Replayed, may_replay

__all__ = ["Layer", "Precision", "linear", "linear_layers"]
_CAST_ALONE = Layer(None)[TENSORS + 1 :]


def _layers(tensors: Sequence[Any], fields: Sequence[tuple[Any, ...]]) -> list[Layer]:
    return [Layer(*tensors[TENSORS * at : TENSORS * (at + 1)], *own) for at, own in enumerate(fields)]


@Replayed
def _forward(fields: Any, precision: Precision, needs: Any, x: torch.Tensor, *tensors: Any) -> Any:
    results, kept = results_of(x, _layers(tensors, fields), precision, needs)
    return tuple(each.detach() for each in results), kept  # torch would refuse a write to a view.


@Replayed
def _backward(fields: Any, precision: Precision, needs: Any, has_fp32_sums: bool, x: Any, *others: Any) -> Any:
    """`others` are the layers' tensors, what each weight's gradient is added to, what was kept, and the gradients."""
    rest = iter(others)
    tensors, totals, kept = ([*islice(rest, count)] for count in (len(needs) - 1, len(fields), count_kept(len(fields))))
    return gradients(list(rest), x, _layers(tensors, fields), precision, needs, totals, kept)


class _Linear(torch.autograd.Function):
    """The layers' node. It keeps each weight as it is, which FSDP2 can then shard again."""

    @staticmethod
    def forward(ctx: Any, fields: Any, precision: Precision, x: torch.Tensor, *tensors: Any) -> Any:
        needs = ctx.needs_input_grad[2:]
        args = fields, precision, needs, x, *tensors
        results, kept = _forward(x.device, *args) if may_replay(x, tensors) else _forward.function(*args)
        read = list(tensors)
        ctx.options, read[1::TENSORS] = (
            (fields, precision, unread(x), [*map(unread, read[1::TENSORS])]),
            [None] * len(fields),
        )
        ctx.set_materialize_grads(False)
        reads_x = (True in needs[1::TENSORS] and not precision.fp8) or kept[2] is not None
        ctx.save_for_backward(x if reads_x else None, *read, *kept)
        return results

    @staticmethod
    @never_captured
    def backward(ctx: Any, *grads: OptionalTensor) -> tuple[OptionalTensor, ...]:
        if torch.compiler.is_dynamo_compiling():  # Compiled autograd is tracing, and is to call this as it is.
            graph_break(msg="a linear layer of ampfx's")
        (fields, precision, blank, biases), needs = ctx.options, ctx.needs_input_grad[2:]
        saved = ctx.saved_tensors
        x, tensors, kept = blank if saved[0] is None else saved[0], list(saved[1 : len(needs)]), saved[len(needs) :]
        tensors[1::TENSORS] = biases
        if precision.fp8 and torch.is_grad_enabled():
            raise UsageError(
                "An FP8 layer has no second derivative, but a backward through one got create_graph=True. Transform "
                "this model without fp8."
            )
        if not (precision.fp8 or is_for_kernels(grads)):

            def definition(x: torch.Tensor, *tensors: Any) -> list[torch.Tensor]:
                return results_of(x, _layers(tensors, fields), precision)[0]

            return None, None, *gradients_by_definition(definition, (x, *tensors), needs, *grads)
        is_replayed = may_replay(tensors[0], (*saved, *grads)) and not precision.fp8
        has_fp32_sums = is_replayed and multiplies_into_fp32(blank)
        # A device's backward runs on one thread, so adding to `.grad` needs none of the locking of autograd's own sum.
        adds = only_accumulates(tensors[::TENSORS], ctx) if has_fp32_sums else [False] * len(fields)
        totals = [each.grad if does else None for each, does in zip(tensors[::TENSORS], adds, strict=True)]
        args = fields, precision, needs, has_fp32_sums, x, *tensors, *totals, *kept, *grads
        return None, None, *(_backward(blank.device, *args) if is_replayed else _backward.function(*args))


def linear_layers(x: torch.Tensor, layers: Sequence[Sequence[Any]], form: Sequence[Any]) -> Sequence[torch.Tensor]:
    """The result of each layer, or its pieces. `x` is half. The others are the fields of `Layer`s and a `Precision`."""
    precision = Precision(*form)
    if precision.fp8 and not x.numel():
        precision = Precision()
    with profiled_as("ampfx_fp8_linear" if precision.fp8 else "ampfx_linear"):
        if not precision.fp8 and (not torch.is_grad_enabled() or in_forward_mode()):
            return results_of(x, [Layer(*each) for each in layers], precision)[0]
        tensors = [each for layer in layers for each in layer[:TENSORS]]
        return _Linear.apply(tuple([layer[TENSORS:] for layer in layers]), precision, x, *tensors)  # type: ignore[no-any-return]


def linear(x: torch.Tensor, layer: Sequence[Any], form: Sequence[Any]) -> torch.Tensor:
    """`linear_layers` for one result."""
    weight, bias, _, up, is_transposed, *fields = layer
    is_emulated, _, fp8 = form
    if up is None and not fp8 and tuple(fields) == _CAST_ALONE:
        # A checkpoint's recomputation stops once torch's layer has saved its operands, and so can leave out the matmul.
        is_watched = top_saved_tensor_hooks(False) is not None and not is_fake(x)
        if weight.dtype is not FP32 or not torch.is_grad_enabled() or is_watched:
            function, half = (
                computed_in_fp32(F.linear, "linear") if is_emulated else F.linear,
                converted(weight, x.dtype),
            )
            return function(x, half.t() if is_transposed else half, None if bias is None else bias.to(x.dtype))  # type: ignore[no-any-return]
    return linear_layers(x, [layer], form)[0]
