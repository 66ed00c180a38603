"""The rewrites that the scope makes too, because they need no graph."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from ampfx import _hardware
from ampfx._dtypes import BF16, FP16, FP32, HALF
from ampfx._torch.ops import with_globals
from ampfx._torch.tensors import size_hint
from ampfx.kernels.layers._cast_linear import Linear
from ampfx.kernels.layers.attention import attention, multi_head_attention
from ampfx.kernels.layers.attention._gpu import attention_in_scope, gpu_attention, gpu_multi_head_attention
from ampfx.kernels.layers.convolution._faults import geometry_of, may_fail_twice_derived
from ampfx.kernels.layers.dropout import DROPOUT, dropout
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
FUSE_WEIGHT_CASTS = "fuse_weight_casts"
_FEWEST_WEIGHTS = {"cuda": 1 << 18, "cpu": 1 << 16}
"""With fewer, the layer's Python takes longer than the passes that it saves. A compiled graph has none."""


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


def operands_of_linear(name: str, function: Any, args: Args, kwargs: Kwargs) -> tuple[Any, Any, Any] | None:
    """The input, the weight and the bias of a call that is spelled as a linear layer."""
    if name == "linear":
        given = dict(zip(("input", "weight", "bias"), args, strict=False), **kwargs)
        return None if "out" in given else (given["input"], given["weight"], given.get("bias"))
    if name == "addmm" and len(args) == 3 and not kwargs:
        return args[1], args[2], args[0]
    is_product = name in ("matmul", "mm") and len(args) == 2 and not kwargs and function is not torch.Tensor.__rmatmul__
    return (args[0], args[1], None) if is_product else None


def form_of_linear(policy: Policy, op: Op, decision: Decision, x: Any, weight: Any, bias: Any) -> Linear | None:
    """How `cast_linear` is to run a layer with these operands, or None if it is not to."""
    if decision.dtype not in HALF or decision.fp32_inside or not policy.allows(FUSE_WEIGHT_CASTS):
        return None
    if weight.dtype is not FP32 or weight.ndim != 2 or evident_feed(weight) is not Feed.WEIGHTS or not x.ndim:
        return None
    is_transposed, sizes = op.name != "linear", tuple(map(size_hint, weight.shape))
    if bias is not None and tuple(map(size_hint, bias.shape)) != (sizes[is_transposed],):
        return None
    is_large = math.prod(sizes) >= _FEWEST_WEIGHTS.get(weight.device.type, math.inf)
    if not (weight.is_cuda if policy.compiled else is_large):  # A CPU's compiler fuses the casts itself.
        return None
    emulated = is_emulated(policy, op, decision, (x, weight), {})
    return Linear(is_transposed, emulated, keeps_cast=policy.narrows_weights and not emulated)
