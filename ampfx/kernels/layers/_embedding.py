"""An embedding whose gradient is summed in fp32.

torch's CPU kernel adds each token's gradient to a half row in turn, which is 66% wrong after 1,000 tokens a row.
CUDA's adds to half rows too, for up to 3,072 tokens.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from ampfx._torch.modes import is_traced_by_compile, transforms_ops
from ampfx._torch.ops import embedding_backward
from ampfx._torch.tensors import size_hint
from ampfx.kernels.runtime._pages import in_huge_pages


class _Embedding(torch.autograd.Function):
    """A lookup whose backward sums in fp32 only the rows that were read."""

    @staticmethod
    def forward(ids: torch.Tensor, table: torch.Tensor, padding: int | None) -> torch.Tensor:
        return F.embedding(ids, table)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        ids, table, ctx.padding = inputs
        ctx.shape = table.shape
        ctx.save_for_backward(ids)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[None, torch.Tensor, None]:
        (ids,) = ctx.saved_tensors
        rows, width = ids.flatten().long(), ctx.shape[1]
        # Equal tokens share a slot. `unique` would need fewer slots, but waits for a GPU.
        slots = torch.searchsorted(rows.sort().values, rows)
        sums = embedding_backward(grad.reshape(-1, width).float(), slots, rows.shape[0]).to(grad.dtype)[slots]
        if ctx.padding is not None:  # Before the rows are written: a compiler would copy the table for a later write.
            sums = sums.masked_fill((rows == ctx.padding % ctx.shape[0]).unsqueeze(1), 0)
        # Equal tokens write equal rows, so their order does not matter.
        return None, in_huge_pages(grad.new_empty(ctx.shape)).zero_().index_copy_(0, rows, sums), None


def embedding_in_torch_ops(input: Any, weight: Any, *args: Any, **kwargs: Any) -> Any:
    """The same with a cast of the whole table, for a graph that must hold torch ops alone."""
    return F.embedding(input, weight.float(), *args, **kwargs).type_as(weight)


def embedding_with_fp32_gradient(
    input: torch.Tensor,
    weight: torch.Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> torch.Tensor:
    """`F.embedding` for a half table, or a large one."""
    if sparse or not torch.is_grad_enabled():
        return F.embedding(input, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)
    if max_norm is not None:
        # This renormalises the rows in place. CUDA's kernel finds a token's repeats only along the last dimension.
        F.embedding(input.flatten(), weight.detach(), None, max_norm, norm_type)
    # On a small table the cast is cheaper than the slots. Compiled for a GPU, it takes fewer launches too.
    is_compiled = is_traced_by_compile(input) and is_traced_by_compile(weight) and weight.is_cpu
    plain = is_compiled or (type(input) is torch.Tensor and not transforms_ops())
    if scale_grad_by_freq or not plain or size_hint(weight.shape[0]) <= 2 * size_hint(input.numel()):
        return F.embedding(input, weight.float(), padding_idx, None, norm_type, scale_grad_by_freq).to(weight.dtype)
    return _Embedding.apply(input, weight, padding_idx)  # type: ignore[no-any-return]
