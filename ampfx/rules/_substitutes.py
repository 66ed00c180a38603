"""The rewrites that the scope makes too, because they need no graph."""

from __future__ import annotations

import functools
import math
import re
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from ampfx import _hardware
from ampfx._dtypes import BF16, FP16, FP32
from ampfx._torch.ops import with_globals
from ampfx._torch.tensors import size_hint
from ampfx.kernels.layers.attention import attention, multi_head_attention
from ampfx.kernels.layers.attention._gpu import attention_in_scope, gpu_attention, gpu_multi_head_attention
from ampfx.kernels.layers.convolution._faults import geometry_of, may_fail_twice_derived
from ampfx.kernels.layers.dropout import DROPOUT, dropout
from ampfx.kernels.layers.linear import Layer, Precision
from ampfx.rules._apply import on_fp32_kernel
from ampfx.rules._catalog import Kind, Op, op_of
from ampfx.rules._decide import Decision
from ampfx.rules._marks import Feed, evident_feed
from ampfx.rules._operands import Args, Kwargs, tensors_in
from ampfx.rules._policy import Policy

# Each with the passes that must be on for it.
SUBSTITUTES: dict[Any, tuple[Any, tuple[str, ...]]] = {
    F.dropout: (dropout, ("fast_dropout",)),
    F.scaled_dot_product_attention: (attention, ("fast_dropout", "fast_attention")),
    F.multi_head_attention_forward: (multi_head_attention, ("fast_dropout", "fast_attention")),
}
ON_GPU: dict[Any, Any] = {
    F.scaled_dot_product_attention: gpu_attention,
    F.multi_head_attention_forward: gpu_multi_head_attention,
}
_CPU = torch.device("cpu")
EMULATIONS = {FP16: "emulate_fp16", BF16: "emulate_bf16"}
_FEWEST_EMULATED = 2048  # Elements in all operands. Below that, the casts take longer than the slow kernel.
FUSE_WEIGHT_CASTS, PAD_MATMULS = "fuse_weight_casts", "pad_matmuls"
_FEWEST_WEIGHTS = {"cuda": 1 << 18, "cpu": 1 << 16}
"""With fewer, the layer's Python takes longer than the passes that it saves. A compiled graph has none."""
_MULTIPLE = 8
_FEWEST_PADDED, _NARROWEST_PADDED = 1 << 28, 64
"""Multiplications, and the length of the other sides. With less, the copies take longer than the slow kernel."""
_EINSUM = re.compile(r"(\.\.\.\w*|\w+)(\w),(?:\2(\w)|(\w)\2)->\1(\w)")


def substitute(policy: Policy, function: Any, device: torch.device) -> Any:
    """What runs in place of a function that draws random numbers.

    A checkpoint may run the same code once in the scope and once in a graph. Both ask here, so both draw one mask.
    """
    if device.type == "cuda" and function in ON_GPU:
        reads_mask = function is F.scaled_dot_product_attention and policy.eager and policy.allows("simplify_attention")
        return attention_in_scope if reads_mask else ON_GPU[function]
    ours, rewrites = SUBSTITUTES[function]
    return ours if policy.eager and all(map(policy.allows, rewrites)) and DROPOUT.has_kernels(device) else function


def guards_second_derivative(policy: Policy, op: Op, decision: Decision, args: Args, kwargs: Kwargs) -> bool:
    """Whether this is a convolution whose second derivative is to be computed in fp32."""
    if decision.dtype is not BF16 or decision.fp32_inside or policy.compiled:
        return False
    geometry = geometry_of(op.name, args, kwargs)
    return geometry is not None and may_fail_twice_derived(geometry) and policy.allows("protect_second_derivatives")


class _EmulatesMatmuls(TorchFunctionMode):
    """A mode in which each op of the allow list is computed in fp32 and rounded."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op = op_of(func)
        if op.kind is Kind.ALLOW:
            return on_fp32_kernel(op, func)(*args, **kwargs or {})
        return func(*args, **kwargs or {})


@functools.cache
def emulated_attention(function: Any) -> Any:
    """`nn.MultiheadAttention`'s one op, with each product inside it emulated, so that scores are rounded too."""
    opened = with_globals(function, has_torch_function=lambda tensors: False)

    def multi_head_attention_in_fp32(*args: Any, **kwargs: Any) -> Any:
        with _EmulatesMatmuls():
            return opened(*args, **kwargs)

    return multi_head_attention_in_fp32


def is_emulated(policy: Policy, op: Op, decision: Decision, args: Args, kwargs: Kwargs) -> bool:
    """Whether a half matmul is to be computed in fp32 and rounded, because the CPU lacks its dtype."""
    dtype = decision.dtype
    if op.kind is not Kind.ALLOW or dtype not in EMULATIONS or decision.fp32_inside or _hardware.is_native(_CPU, dtype):
        return False
    tensors = tensors_in(args, kwargs)
    if not (policy.allows(EMULATIONS[dtype]) and tensors and tensors[0].is_cpu) or any(t.is_nested for t in tensors):
        return False
    sizes = [tensor.numel() for tensor in tensors]
    return not all(isinstance(size, int) for size in sizes) or sum(sizes) >= _FEWEST_EMULATED


def spelled_as_linear(name: str, function: Any, args: Args, kwargs: Kwargs) -> tuple[Any, Layer] | None:
    """The input and the layer of a call that is spelled as a linear layer, whatever its operands' shapes."""
    if name == "linear":
        given = dict(zip(("input", "weight", "bias"), args, strict=False), **kwargs)
        return None if "out" in given else (given["input"], Layer(given["weight"], given.get("bias")))
    if name == "addmm" and len(args) == 3 and not kwargs:
        return args[1], Layer(args[2], args[0], is_transposed=True)
    if name in ("matmul", "mm") and len(args) == 2 and not kwargs:
        x, weight = args[::-1] if function is torch.Tensor.__rmatmul__ else args
        return x, Layer(weight, is_transposed=True)
    is_einsum = name == "einsum" and len(args) == 3 and isinstance(args[0], str)
    match = _EINSUM.fullmatch(args[0].replace(" ", "")) if is_einsum else None
    if match and match[5] in (match[3], match[4]):
        letters = match[1].removeprefix("...") + match[2] + match[5]
        return (
            (args[1], Layer(args[2], is_transposed=match[3] is not None)) if len(set(letters)) == len(letters) else None
        )
    return None


def has_linear_shapes(x: torch.Tensor, layer: Layer) -> bool:
    """Whether the weight is a matrix that fits the input, and any bias a vector that fits the weight."""
    if layer.weight.ndim != 2 or not x.ndim:
        return False
    outputs, inputs = map(size_hint, layer.sides)
    fits_bias = layer.bias is None or tuple(map(size_hint, layer.bias.shape)) == (outputs,)
    return fits_bias and size_hint(x.shape[-1]) == inputs > 0 and outputs > 0


def precision_of(policy: Policy, op: Op, decision: Decision, x: torch.Tensor, layer: Layer) -> Precision:
    emulated = is_emulated(policy, op, decision, (x, layer.weight), {})
    return Precision(emulated, keeps_cast=policy.narrows_weights and not emulated)


def is_large(policy: Policy, *weights: torch.Tensor) -> bool:
    """Whether the layers of these weights are worth a node of ampfx's. A CPU's compiler needs none."""
    if policy.compiled:
        return weights[0].is_cuda
    return sum(size_hint(each.numel()) for each in weights) >= _FEWEST_WEIGHTS.get(weights[0].device.type, math.inf)


def casts_its_weight(policy: Policy, layer: Layer) -> bool:
    is_wide = layer.weight.dtype is FP32 and evident_feed(layer.weight) is Feed.WEIGHTS
    return is_wide and policy.allows(FUSE_WEIGHT_CASTS) and is_large(policy, layer.weight)


def padding_multiple(policy: Policy, like: torch.Tensor, rows: Any, *sides: Any) -> int:
    """What both sides of a product's second factor are to be multiples of. The rows of the first need not be."""
    if not (like.is_cuda and policy.allows(PAD_MATMULS) and all(isinstance(size, int) for size in sides)):
        return 1
    pays = size_hint(rows) * math.prod(sides) >= _FEWEST_PADDED and min(sides) >= _NARROWEST_PADDED
    return _MULTIPLE if pays and any(size % _MULTIPLE for size in sides) else 1
