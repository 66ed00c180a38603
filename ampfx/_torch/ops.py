"""Ops that have no public name, and the schemas of all ops."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.nn.attention import SDPBackend

from ampfx._torch import private

__all__ = ["HigherOrderOperator", "OpOverload", "OpOverloadPacket"]

_Function = TypeVar("_Function", bound=Callable[..., Any])

flex_attention_op = private("_higher_order_ops.flex_attention")
checkpoint_op = private("_higher_order_ops.wrap.tag_activation_checkpoint")
attention_backend: Callable[..., int] = private("_fused_sdp_choice")
attention_priorities: Callable[[], list[int]] = private("_C._get_sdp_priority_order")
flash_attention: Callable[..., Any] = private("_scaled_dot_product_flash_attention")
flash_attention_on_rows: Callable[..., Any] = private("ops.aten._flash_attention_forward")
"""Unlike `varlen_attn`, it has dropout, and the same arguments in each version of torch."""
efficient_attention: Callable[..., tuple[torch.Tensor, ...]] = private("_scaled_dot_product_efficient_attention")
scaled_mm: Callable[..., torch.Tensor] = private("_scaled_mm")
grouped_mm = private("_grouped_mm")


def enabled_attention_kernels() -> list[SDPBackend]:
    """Those that `sdpa_kernel` now allows, in its order."""
    return torch.nn.attention._cur_sdpa_kernel_backends(with_priority=True)  # type: ignore[no-any-return]


@contextlib.contextmanager
def attention_kernels_as(kernels: list[SDPBackend] | None) -> Iterator[None]:
    """Puts an earlier `enabled_attention_kernels` in force. `sdpa_kernel` alone would lose the others' order."""
    if kernels is None or kernels == enabled_attention_kernels():
        yield
        return
    order = attention_priorities()
    try:
        with torch.nn.attention.sdpa_kernel(kernels, set_priority=True):
            yield
    finally:
        torch._C._set_sdp_priority_order(order)


def embedding_backward(grad: torch.Tensor, indices: torch.Tensor, rows: int) -> torch.Tensor:
    """The sum of the gradients of each row. Unlike `index_add`, it gives the same bits each time on a GPU."""
    return torch.ops.aten.embedding_dense_backward(grad, indices, rows, -1, False)  # type: ignore[no-any-return]


def copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    torch._foreach_copy_(list(targets), list(sources))


add_to_all: Callable[..., None] = private("_foreach_add_")
multiply_all: Callable[..., None] = private("_foreach_mul_")
lerp_all: Callable[..., None] = private("_foreach_lerp_")
fused_adamw = functools.partial(private("_fused_adamw_"), amsgrad=False, maximize=False)
fused_sgd = functools.partial(
    private("_fused_sgd_"), weight_decay=0.0, dampening=0.0, maximize=False, is_first_step=False
)


def norm_of_each(tensors: list[torch.Tensor], dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    return torch._foreach_norm(tensors, 2, dtype=dtype)


def schemas(op: OpOverload | OpOverloadPacket) -> list[torch.FunctionSchema]:
    return [op._schema] if isinstance(op, OpOverload) else list(op._schemas.values())


def is_dispatched(op: OpOverloadPacket) -> bool:
    """Whether an op has kernels. TorchScript's builtins, such as `aten::device`, share the namespace and do not."""
    names = (f"{schema.name}.{schema.overload_name}".rstrip(".") for schema in schemas(op))
    return any(map(torch._C._dispatch_has_kernel, names))


def qualified_name(op: OpOverload | OpOverloadPacket) -> str:
    """Such as `aten::mm` or `torchvision::nms`."""
    return str((op.overloadpacket if isinstance(op, OpOverload) else op)._qualified_op_name)


def with_globals(function: _Function, **names: Any) -> _Function:
    """A copy of one of torch's Python functions in which some names mean other things. The original is untouched."""
    source: Any = function
    namespace = {**source.__globals__, **names, "__name__": __name__}
    copy = FunctionType(source.__code__, namespace, source.__name__, source.__defaults__, source.__closure__)
    copy.__kwdefaults__, namespace[source.__name__] = source.__kwdefaults__, copy  # It names itself to other modes.
    return copy  # type: ignore[return-value]


traceable_assert = private("_assert")


def cudnn_runs_rnns(device: torch.device) -> bool:
    return device.type == "cuda" and torch.backends.cudnn.enabled and torch._use_cudnn_rnn_flatten_weight()


cudnn_flatten_weights: Callable[..., torch.Tensor] = private("_cudnn_rnn_flatten_weight")


def torch_library() -> ctypes.CDLL:
    """torch's extension module, through which the symbols of its OpenMP runtime resolve."""
    return ctypes.CDLL(torch._C.__file__)
