"""The numbers of CUDA ops whose CPU kernel is missing, takes other dtypes, or adds up in another precision.

A reference gets the op's arguments as CPU tensors, and returns as many of its first results as it can. They are
rounded to the dtypes that the CUDA op allocated. Any op without an entry runs on the CPU's own kernel.
"""

import math

import torch
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
_HALF = torch.float16, torch.bfloat16


def _widened(op):
    """The op in fp32, as CUDA's half kernels compute it."""

    def reference(*args, **kwargs):
        args, kwargs = tree_map_only(torch.Tensor, lambda t: t.float() if t.dtype in _HALF else t, (args, kwargs))
        return op(*args, **kwargs)

    return reference


def _for_each_head(tensor, query):
    return tensor.float().repeat_interleave(query.shape[1] // tensor.shape[1], 1)


def _scores(query, key, bias, is_causal, scale):
    scores = query.float() @ _for_each_head(key, query).mT * (scale or query.shape[-1] ** -0.5)
    if is_causal:
        scores = scores.masked_fill(scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    return scores if bias is None else scores + bias


def _attention_weights(*args):
    return _scores(*args).softmax(-1).nan_to_num(0)


def _is_unaligned(*tensors):
    """The fused kernels load 16 bytes at once. From other addresses, they fault or give wrong numbers."""
    return any(step * each.itemsize % 16 for each in tensors for step in (each.storage_offset(), *each.stride()[:-1]))


def _attention(query, key, value, bias, is_causal, scale):
    """Dropout is left out, since its mask would have to be drawn again in backward."""
    if max(query.shape[:2]) > 65535:
        raise RuntimeError("CUDA error: invalid configuration argument")
    if _is_unaligned(query, key, value):
        return [torch.full((*query.shape[:-1], value.shape[-1]), math.nan, device=query.device)]
    return [_attention_weights(query, key, bias, is_causal, scale) @ _for_each_head(value, query)]


def _attention_backward(grad, query, key, value, bias, is_causal, scale):
    if grad is None:
        return []
    weights = _attention_weights(query, key, bias, is_causal, scale)
    weights_grad = grad.float() @ _for_each_head(value, query).mT
    scores_grad = weights * (weights_grad - (weights_grad * weights).sum(-1, keepdim=True))
    products_grad = scores_grad * (scale or query.shape[-1] ** -0.5)
    key_grad, value_grad = (
        each.unflatten(1, (key.shape[1], -1)).sum(2)
        for each in (products_grad.mT @ query.float(), weights.mT @ grad.float())
    )
    return [products_grad @ _for_each_head(key, query), key_grad, value_grad, scores_grad]


def _flash(query, key, value, dropout_p=0.0, is_causal=False, return_debug_mask=False, *, scale=None):
    return _attention(query, key, value, None, is_causal, scale)


def _flash_backward(grad, query, key, value, out, lse, starts_q, starts_k, max_q, max_k, p, is_causal, *_, scale=None):
    return _attention_backward(grad, query, key, value, None, is_causal, scale)[:3]


def _efficient(query, key, value, bias, wants_lse, dropout_p=0.0, is_causal=False, *, scale=None):
    return _attention(query, key, value, bias, is_causal, scale)


def _efficient_backward(
    grad, query, key, value, bias, out, lse, seed, offset, p, needs, is_causal=False, *, scale=None
):
    return _attention_backward(grad, query, key, value, bias, is_causal, scale)


def _cudnn(query, key, value, bias, wants_lse, dropout_p=0.0, is_causal=False, debug=False, *, scale=None):
    return _attention(query, key, value, bias, is_causal, scale)


def _cudnn_backward(grad, query, key, value, out, lse, seed, offset, bias, *others, scale=None):
    """With the faults that cuDNN 9.19 has on an H100."""
    if grad is None or _is_unaligned(grad):
        return [torch.full_like(each, math.nan) for each in (query, key, value)]
    is_causal = others[-1]
    grads = _attention_backward(grad, query, key, value, bias, is_causal, scale)[:3]
    if bias is not None and key.shape[2] % 128 == 64:  # https://github.com/pytorch/pytorch/issues/196678
        is_low = _scores(query, key, bias, is_causal, scale).logsumexp(-1, keepdim=True) < -88.7
        grads[0] = grads[0].masked_fill(is_low, math.nan)
    return grads


def _by_sequence(function, query_likes, key_likes, starts_q, starts_k, is_causal, scale):
    """Attention on packed sequences, whose tensors are (token, head, width)."""
    pieces = [
        *(each.tensor_split(starts_q[1:-1].tolist()) for each in query_likes),
        *(each.tensor_split(starts_k[1:-1].tolist()) for each in key_likes),
    ]
    results = [
        function(*(each.transpose(0, 1)[None] for each in sequence), None, is_causal, scale)[:3]
        for sequence in zip(*pieces, strict=True)
    ]
    return [torch.cat(parts, 2)[0].transpose(0, 1) for parts in zip(*results, strict=True)]


def _packed(query, key, value, starts_q, starts_k, max_q, max_k, p, is_causal, *_, scale=None, **options):
    return _by_sequence(_attention, [query], [key, value], starts_q, starts_k, is_causal, scale)


def _packed_backward(grad, query, key, value, out, lse, starts_q, starts_k, max_q, max_k, p, is_causal, *_, **options):
    scale = options.get("scale")
    return _by_sequence(_attention_backward, [grad, query], [key, value], starts_q, starts_k, is_causal, scale)


def _rms_norm(x, shape, weight, eps):
    mean_square = x.float().square().mean(list(range(-len(shape), 0)), keepdim=True)
    factor = (mean_square + (torch.finfo(torch.float32).eps if eps is None else eps)).rsqrt()
    return x * factor * (1 if weight is None else weight), factor


def _embedding_backward(grad, indices, *others):
    """Up to 3,072 tokens, CUDA's kernel adds to the rows in their own dtype, as the CPU's always does."""
    return aten.embedding_dense_backward(grad if indices.numel() <= 3072 else grad.float(), indices, *others)


def _lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = input_gates + hidden_gates + (0 if input_bias is None else input_bias + hidden_bias)
    write, keep, new, read = gates.chunk(4, 1)
    write, keep, new, read = write.sigmoid(), keep.sigmoid(), new.tanh(), read.sigmoid()
    cell = keep * cell + write * new
    return read * cell.tanh(), cell, torch.cat([write, keep, new, read], 1)


def _lstm_cell_backward(hidden_grad, cell_grad, old_cell, cell, gates, has_bias):
    write, keep, new, read = gates.chunk(4, 1)
    hidden_grad = torch.zeros_like(cell) if hidden_grad is None else hidden_grad
    cell_grad = hidden_grad * read * (1 - cell.tanh() ** 2) + (0 if cell_grad is None else cell_grad)
    parts = [
        cell_grad * new * write * (1 - write),
        cell_grad * old_cell * keep * (1 - keep),
        cell_grad * write * (1 - new**2),
        hidden_grad * cell.tanh() * read * (1 - read),
    ]
    gates_grad = torch.cat(parts, 1)
    return gates_grad, cell_grad * keep, gates_grad.sum(0)


def _scaled_mm(left, right, left_scale, right_scale, bias=None, *_, **__):
    """The CPU's kernel takes scales by row only in the newer versions of torch. CUDA's ignores the bias's stride."""
    bias = bias if bias is None else bias.as_strided(bias.shape, (1,))
    return left.float() @ right.float() * left_scale * right_scale + (0 if bias is None else bias.float())


def _decomposed(op):
    return torch._decomp.decomposition_table[op.default]


REFERENCES = {
    "_scaled_dot_product_flash_attention": _flash,
    "_scaled_dot_product_flash_attention_backward": _flash_backward,
    "_scaled_dot_product_efficient_attention": _efficient,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
    "_scaled_dot_product_cudnn_attention": _cudnn,
    "_scaled_dot_product_cudnn_attention_backward": _cudnn_backward,
    "_flash_attention_forward": _packed,
    "_flash_attention_backward": _packed_backward,
    "_fused_rms_norm": _rms_norm,
    "_fused_rms_norm_backward": _decomposed(aten._fused_rms_norm_backward),
    "native_layer_norm": _widened(aten.native_layer_norm),
    "native_layer_norm_backward": _decomposed(aten.native_layer_norm_backward),
    "native_batch_norm_backward": _widened(aten.native_batch_norm_backward),
    # The last argument asks for an fp32 result or names the input's dtype, neither of which the CPU's kernels take.
    "_softmax": lambda x, dim, _: x.float().softmax(dim),
    "_log_softmax": lambda x, dim, _: x.float().log_softmax(dim),
    "_softmax_backward_data": lambda *args: _widened(aten._softmax_backward_data)(*args[:-1], torch.float32),
    "_log_softmax_backward_data": lambda *args: _widened(aten._log_softmax_backward_data)(*args[:-1], torch.float32),
    "_scaled_mm": _scaled_mm,
    "histc": lambda x, *args: aten.histc(x.float(), *args),
    "embedding_dense_backward": _embedding_backward,
    "_thnn_fused_lstm_cell": _widened(_lstm_cell),
    "_thnn_fused_lstm_cell_backward_impl": _widened(_lstm_cell_backward),
    # These give the same numbers in half, but on most CPUs many times more slowly, and convolutions not always.
    **{
        name: _widened(getattr(aten, name))
        for name in ("mm", "bmm", "addmm", "baddbmm", "convolution", "convolution_backward")
    },
}
