"""Decides which of torch's GPU kernels takes a call of attention. It reads sizes and settings, and launches nothing."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import functools
from typing import NamedTuple

import torch
from torch.backends import cuda
from torch.nn.attention import SDPBackend

from ampfx._torch.autograd import in_function_forward, in_reentrant_backward
from ampfx._torch.modes import isolated
from ampfx._torch.ops import attention_backend, attention_priorities
from ampfx._torch.tensors import size_hint
from ampfx.kernels.runtime._cuda_graphs import is_capturing

CUDNN, FLASH = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION
EFFICIENT, MATH = SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH
_NAMES = {
    CUDNN: "the cuDNN kernel",
    FLASH: "the flash kernel",
    EFFICIENT: "the memory-efficient kernel",
    MATH: "torch's math path, which holds all scores",
}
_BY_NUMBER = {kernel.value: kernel for kernel in _NAMES}
CUDNN_TILE = 128
"""The keys that cuDNN's backward works on at once."""
_MOST_PLANS, _MOST_PLANS_OF_WHOLE_TILES = 2, 16
_PLANS: dict[tuple[object, ...], set[tuple[int | None, int, int]]] = collections.defaultdict(set)
"""For each form of layer, the sizes that cuDNN has been given."""


class Call(NamedTuple):
    """The arguments of `F.scaled_dot_product_attention`, in their order. Tensors are (batch, head, length, width)."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    mask: torch.Tensor | None
    dropout_p: float
    is_causal: bool

    @property
    def is_grouped(self) -> bool:
        return bool(self.key.shape[1] != self.query.shape[1])

    @property
    def breaks_cudnn(self) -> bool:
        """Whether cuDNN's backward gives NaN for a query with low scores, since it scores the rest of its last tile 0.

        https://github.com/pytorch/pytorch/issues/196678
        """
        return not self.is_causal and bool(self.key.shape[2] % CUDNN_TILE == CUDNN_TILE // 2)


class Choice(NamedTuple):
    """The kernel for one call."""

    kernel: SDPBackend
    why_not_cudnn: str | None = None
    """Set if torch would have given the call to cuDNN."""

    def in_words(self, call: Call) -> str:
        traits = {"causal": call.is_causal, "with a mask": call.mask is not None, "grouped keys": call.is_grouped}
        words = ", ".join([_NAMES[self.kernel], *(trait for trait, holds in traits.items() if holds)])
        return words if self.why_not_cudnn is None else f"{words} (not on cuDNN, {self.why_not_cudnn})"


CHOICES: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("ampfx attention kernels", default=None)
"""Where a report collects each choice, in words."""


def choose_kernel(call: Call) -> Choice:
    """The first kernel in torch's order that `sdpa_kernel` allows, and that is right and quick to start for this call.

    Equal calls get equal answers, in any grad mode and for as long as the process lives: a checkpoint's recomputation
    depends on that. Without such a fused kernel the answer is MATH, whether or not that is allowed.
    """
    _rank_kernels()
    params, objection = cuda.SDPAParams(*call, call.is_grouped), None
    for kernel in map(_BY_NUMBER.get, attention_priorities()):
        if kernel is CUDNN and cuda.can_use_cudnn_attention(params):
            objection = _objection_to_cudnn(call)
            if objection is None:
                return Choice(CUDNN)
        if kernel is FLASH and cuda.can_use_flash_attention(params):
            return Choice(FLASH, objection)
        if kernel is EFFICIENT and _is_efficient(call):
            return Choice(EFFICIENT, objection)
        if kernel is MATH and cuda.math_sdp_enabled():
            break
    # With no other kernel left, a plan or padded keys cost less than all the scores would.
    return Choice(MATH if objection is None else CUDNN)


def has_fused_kernel(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> bool:
    """Whether torch can attend without holding the scores, with any mask. The tensors may be fake."""
    return _is_efficient(Call(query, key, value, None, 0.0, False))


def is_replayed_with_dropout(dropout_p: float) -> bool:
    """Whether a reentrant checkpoint may run this call twice: without gradients in the scope, and then in a graph.

    Each kernel draws its own dropout mask, so both runs must choose the same kernel.
    """
    return bool(dropout_p) and (in_function_forward() or in_reentrant_backward())


@functools.cache
def _rank_kernels() -> None:
    """torch puts cuDNN first, on the devices where it does, only when it makes its own first choice."""
    with isolated(), contextlib.suppress(RuntimeError):  # That the user has turned off all that could take this call.
        attention_backend(*[torch.empty(1, 1, 8, 8, dtype=torch.float16, device="cuda")] * 3)


def _is_efficient(call: Call) -> bool:
    """Whether the memory-efficient kernel takes a call, once its keys are repeated."""
    if call.is_grouped:
        key, value = (each[:, :1].expand(-1, call.query.shape[1], -1, -1) for each in (call.key, call.value))
        call = call._replace(key=key, value=value)
    return bool(cuda.can_use_efficient_attention(cuda.SDPAParams(*call, False)))


def _objection_to_cudnn(call: Call) -> str | None:
    (batch, heads, queries, width), keys = call.query.shape, call.key.shape[2]
    if not (isinstance(queries, int) and isinstance(keys, int)):
        return "which builds a plan for each length"
    if call.breaks_cudnn:
        return f"whose backward can give NaN for {keys} keys"
    if queries == 1:  # Decoding never repeats a length. https://github.com/NVIDIA/cudnn-frontend/issues/1072
        return "which is no use for one query"
    if call.mask is not None and call.mask.is_floating_point() and is_replayed_with_dropout(call.dropout_p):
        return "which could not run again if this bias then has a gradient"
    # A plan takes about a second to build. Fixed and rounded lengths pay that back; those that vary freely do not.
    is_whole = not (queries % CUDNN_TILE or keys % CUDNN_TILE)
    layer = call.query.device, call.query.dtype, size_hint(heads), size_hint(width), call.is_causal, call.mask is None
    planned = _PLANS[(*layer, queries == keys, is_whole)]
    sizes = batch if isinstance(batch, int) else None, queries, keys
    if sizes not in planned:
        if is_capturing() or len(planned) >= (_MOST_PLANS_OF_WHOLE_TILES if is_whole else _MOST_PLANS):
            return "which would build a plan for these sizes too"
        planned.add(sizes)
    return None
