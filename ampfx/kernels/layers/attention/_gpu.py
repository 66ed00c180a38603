"""Runs attention on the GPU kernel that `choose_kernel` names, with operands in the form that it needs."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend

from ampfx._dtypes import HALF
from ampfx._torch.autograd import in_forward_mode
from ampfx._torch.modes import is_traced_by_compile
from ampfx._torch.ops import efficient_attention, flash_attention, with_globals
from ampfx._torch.tensors import is_plain, size_hint
from ampfx.kernels.layers.attention._choice import (
    CHOICES,
    CUDNN,
    CUDNN_TILE,
    EFFICIENT,
    FLASH,
    Call,
    choose_kernel,
    is_replayed_with_dropout,
)
from ampfx.kernels.layers.attention._definition import SecondDerivative, in_torch_ops
from ampfx.kernels.layers.attention._masks import BUILDERS, Mask, is_from_graph, read_mask, without_pattern
from ampfx.kernels.runtime._fused_op import broadcasts_to

_ALIGNMENT = 8  # Half numbers in the 16 bytes that the kernels load at once.
_MOST_ON_GRID = 65535  # The kernels put batch and heads on the axes of CUDA's grid that end there.


def gpu_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: Mask = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    is_by_hand: bool = False,
) -> torch.Tensor:
    """`F.scaled_dot_product_attention`, whose mask may be a `Pattern`.

    With `is_by_hand` it stands for the model's own ops, so it has a second derivative, and needs no kernel to be on.
    """
    attn_mask, is_causal = without_pattern(attn_mask, is_causal)
    call = Call(query, key, value, attn_mask, dropout_p, is_causal)
    if _is_ordinary(call, enable_gqa) and (is_by_hand or not _has_odd_widths(call)):
        return _attend(call, scale, is_by_hand)
    batch = _batch_of(call, enable_gqa)
    if batch is None:
        return F.scaled_dot_product_attention(*call, scale=scale, enable_gqa=enable_gqa)
    # torch would take its math path, whose result is contiguous and has a second derivative.
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    out = _attend(_in_four_dims(call, batch), scale, is_by_hand=not dropout_p)
    return out[..., : value.shape[-1]].reshape(*batch, query.shape[-2], value.shape[-1]).contiguous()


gpu_multi_head_attention = with_globals(F.multi_head_attention_forward, scaled_dot_product_attention=gpu_attention)


def _has_half_operands(call: Call) -> bool:
    """Any other call goes to torch, which runs it or says what is wrong with it."""
    query, mask = call.query, call.mask
    if not all(each is None or is_plain(each) or is_traced_by_compile(each) for each in call[:4]):
        return False
    has_mask_to_match = mask is None or (mask.ndim >= 2 and mask.dtype in (torch.bool, query.dtype))
    return query.dtype in HALF and has_mask_to_match and all(each.ndim >= 2 and each.numel() for each in call[:3])


def _is_ordinary(call: Call, enable_gqa: bool) -> bool:
    """Whether its tensors are (batch, head, length, width), as the kernels take them."""
    query, key, value, mask = call[:4]
    if not (
        _has_half_operands(call) and query.ndim == key.ndim == value.ndim == 4 and (mask is None or mask.ndim <= 4)
    ):
        return False
    if query.shape[0] != key.shape[0] or key.shape[:3] != value.shape[:3]:
        return False
    return not call.is_grouped or (enable_gqa and not query.shape[1] % key.shape[1])


def _has_odd_widths(call: Call) -> bool:
    """Only the flash kernel pads its heads itself, and it takes neither a mask nor values of another width."""
    widths = call.query.shape[3], call.value.shape[3]
    return any(each % _ALIGNMENT for each in widths) and (call.mask is not None or widths[0] != widths[1])


def _batch_of(call: Call, enable_gqa: bool) -> tuple[int, ...] | None:
    """The leading sizes of the result, if `_in_four_dims` can take this call."""
    query, key, value, mask = call[:4]
    if (
        not _has_half_operands(call)
        or in_forward_mode()
        or (key.shape[-1], key.shape[-2]) != (query.shape[-1], value.shape[-2])
    ):
        return None
    if _is_ordinary(call, enable_gqa):
        return query.shape[:2]
    largest = max(call[:3], key=lambda each: (size_hint(each.shape[:-2].numel()), each.ndim)).shape[:-2]
    fits = all(broadcasts_to(each, (*largest, *each.shape[-2:])) for each in call[:3])
    return (
        largest if fits and (mask is None or broadcasts_to(mask, (*largest, query.shape[-2], key.shape[-2]))) else None
    )


def _in_four_dims(call: Call, batch: tuple[int, ...]) -> Call:
    """With one dimension of sequences, one of heads, and widths that are padded with zeros."""

    def folded(tensor: torch.Tensor) -> torch.Tensor:
        heads = tensor.shape[-3] if tensor.ndim > 2 else 1
        return tensor.expand(*batch[:-1], heads, -1, -1).reshape(-1, heads, *tensor.shape[-2:])

    tensors = [
        F.pad(each, (0, -each.shape[-1] % _ALIGNMENT)) if each.shape[-1] % _ALIGNMENT else each for each in call[:3]
    ]
    query, key, value = map(folded, tensors)
    if key.shape[1] != value.shape[1] or key.shape[1] > query.shape[1]:
        query, key, value = (each.expand(-1, batch[-1], -1, -1) for each in (query, key, value))
    mask = call.mask if call.mask is None or call.mask.ndim <= 3 or len(batch) <= 2 else folded(call.mask)
    return Call(query, key, value, mask, *call[4:])


def _attend(call: Call, scale: float | None, is_by_hand: bool) -> torch.Tensor:
    for dim in (0, 1):
        if call.query.shape[dim] > _MOST_ON_GRID:
            return torch.cat([_attend(half, scale, is_by_hand) for half in _halves(call, dim)], dim)
    call = Call._make(
        (*map(aligned_heads, call[:3]), None if call.mask is None else _with_dense_rows(call.mask), *call[4:])
    )
    choice, sees_keys = choose_kernel(call), None
    if choice.kernel is EFFICIENT:
        call = _ungrouped(call)
    if (report := CHOICES.get()) is not None:
        report.append(choice.in_words(call))
    if choice.kernel is CUDNN:
        call, sees_keys = _without_blind_queries(call)
        call = _with_whole_tiles(call) if call.breaks_cudnn else call
    elif is_by_hand and choice.kernel not in (FLASH, EFFICIENT):
        return in_torch_ops(*call[:4], scale, call.is_causal)  # type: ignore[arg-type]
    out = _run(choice.kernel, call, scale)
    if out.grad_fn is not None and is_plain(out):
        if choice.kernel is CUDNN:  # The other kernels' backward makes a dense copy itself.
            out.grad_fn.register_prehook(_aligned_gradients)
        if is_by_hand:
            out = SecondDerivative.apply(out, *call[:4], scale, call.is_causal)
    return out if sees_keys is None else out * sees_keys


def _run(kernel: SDPBackend, call: Call, scale: float | None) -> torch.Tensor:
    """Pinned by calling the kernel's own op: `sdpa_kernel` would change the settings of all threads."""
    query, key, value, mask, *options = call
    if kernel is FLASH and not query.shape[3] % _ALIGNMENT:
        return flash_attention(query, key, value, *options, scale=scale)[0]  # type: ignore[no-any-return]
    if kernel is EFFICIENT:
        bias = None if mask is None else _padded_bias(mask, call)
        has_backward = torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in call[:4])
        # torch 2.11 would keep no logsumexp for a bias that alone trains. https://github.com/pytorch/pytorch/pull/188302
        return efficient_attention(query, key, value, bias, has_backward, *options, scale=scale)[0]
    # No kernel was passed over for this one, so it is torch's choice too.
    return F.scaled_dot_product_attention(*call, scale=scale, enable_gqa=call.is_grouped)


def _halves(call: Call, dim: int) -> list[Call]:
    call = _ungrouped(call) if dim else call
    mask = None if call.mask is None else call.mask.expand(*call.query.shape[:2], -1, -1)
    parts = [(None, None) if each is None else each.chunk(2, dim) for each in (*call[:3], mask)]
    return [Call._make((*tensors, *call[4:])) for tensors in zip(*parts, strict=True)]


def _ungrouped(call: Call) -> Call:
    if not call.is_grouped:
        return call
    key, value = (each.repeat_interleave(call.query.shape[1] // each.shape[1], 1) for each in (call.key, call.value))
    return call._replace(key=key, value=value)


def aligned_heads(heads: torch.Tensor) -> torch.Tensor:
    """A tensor whose rows are dense, and start on multiples of 16 bytes. cuDNN misreads any other, without an error."""
    *strides, innermost = heads.stride()
    is_aligned = not any(each % _ALIGNMENT for each in (heads.storage_offset(), *strides))
    if innermost == 1 and (is_aligned or heads.shape[3] % _ALIGNMENT):  # torch pads an odd width into a copy anyway.
        return heads
    return heads.transpose(1, 2).clone(memory_format=torch.contiguous_format).transpose(1, 2)


def _aligned_gradients(grads: tuple[torch.Tensor | None, ...]) -> tuple[torch.Tensor | None, ...]:
    return tuple(None if each is None else aligned_heads(each) for each in grads)


def _with_dense_rows(mask: torch.Tensor) -> torch.Tensor:
    """A mask that the fused kernels take. A boolean one is made into a new bias anyway, so it may start anywhere."""
    is_dense = mask.stride(-1) == 1 and (mask.dtype is torch.bool or not mask.storage_offset() % _ALIGNMENT)
    return mask if is_dense else mask.clone(memory_format=torch.contiguous_format)


def _as_bias(mask: torch.Tensor, call: Call) -> torch.Tensor:
    """An additive mask with an entry for each key."""
    mask = mask.expand(*mask.shape[:-1], call.key.shape[2])
    return torch.where(mask, 0.0, call.query.new_full((), -math.inf)) if mask.dtype is torch.bool else mask


def _padded_bias(mask: torch.Tensor, call: Call) -> torch.Tensor:
    """A mask as the memory-efficient kernel reads it: with aligned rows, and in the shape of the scores."""
    bias, keys = _as_bias(mask, call), call.key.shape[2]
    *strides, innermost = bias.stride()
    if innermost != 1 or not all(isinstance(each, int) and not each % _ALIGNMENT for each in strides):
        bias = F.pad(bias, (0, _ALIGNMENT - keys % _ALIGNMENT))[..., :keys]
    return bias.expand(*call.query.shape[:3], keys)


def _without_blind_queries(call: Call) -> tuple[Call, torch.Tensor | None]:
    """A call in which each query sees some key, and which queries did so before.

    The others are to give zeros, as in fp32. With torch 2.11, cuDNN lets them attend to all the hidden keys.
    """
    mask = call.mask
    if mask is None:
        return call, None
    sees_keys = mask.any(-1, keepdim=True) if mask.dtype is torch.bool else mask.amax(-1, keepdim=True) != -math.inf
    return call._replace(mask=torch.where(sees_keys, mask, mask.dtype is torch.bool)), sees_keys


def _with_whole_tiles(call: Call) -> Call:
    """A call with hidden keys that fill cuDNN's last tile."""
    extra = CUDNN_TILE // 2
    bias = _as_bias(call.query.new_zeros(call.query.shape[2], 1) if call.mask is None else call.mask, call)
    key, value = (F.pad(each, (0, 0, 0, extra)) for each in (call.key, call.value))
    return call._replace(key=key, value=value, mask=F.pad(bias, (0, extra), value=-math.inf))


def chosen_mask(builder: int, dropout_p: float, *inputs: Any) -> Mask:
    """The pattern of the mask that a `MaskBuilder` builds, or else the mask. With replayed dropout, always the mask."""
    return (BUILDERS[builder].build if is_replayed_with_dropout(dropout_p) else BUILDERS[builder])(*inputs)


def built_mask(builder: int, dropout_p: float, *inputs: Any) -> torch.Tensor:
    """`chosen_mask`, for a mask that is known to have no pattern."""
    return BUILDERS[builder].build(*inputs)


def is_square_mask(mask: Any, query: torch.Tensor, key: torch.Tensor) -> bool:
    """Whether a mask is one of queries by keys, which all heads share. Any other is not worth reading."""
    if not isinstance(mask, torch.Tensor) or mask.ndim < 2 or mask.requires_grad or query.ndim != 4:
        return False
    shape, wanted = (list(map(size_hint, sizes)) for sizes in (mask.shape, (query.shape[-2], key.shape[-2])))
    return shape[-2:] == wanted and (mask.ndim == 2 or shape[-3] == 1 or size_hint(mask.stride(-3)) == 0)


def attention_in_scope(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: Mask = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> torch.Tensor:
    """`gpu_attention` for code in no graph, which has made its own choice of mask or none.

    The mask is read only if it was a graph that built it, or if a graph must choose the same kernel.
    """
    if isinstance(attn_mask, torch.Tensor) and attn_mask.dtype is torch.bool and not is_causal:
        is_worth_reading = is_from_graph(attn_mask) or is_replayed_with_dropout(dropout_p)
        if is_worth_reading and is_square_mask(attn_mask, query, key):
            attn_mask = read_mask(attn_mask)
    return gpu_attention(query, key, value, attn_mask, dropout_p, is_causal, **options)
