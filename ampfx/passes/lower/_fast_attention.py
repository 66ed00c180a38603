"""On a CPU, runs attention on our kernel. torch's backward is slower in half than in fp32, and its dropout slow.

    scaled_dot_product_attention(q, k, v, ...)      ->      attention(q, k, v, ..., heads_inside=True)

The same goes for the attention inside `nn.MultiheadAttention`.
"""

from __future__ import annotations

import torch.nn.functional as F
from torch.fx import GraphModule

from ampfx.kernels.layers.attention import attention
from ampfx.kernels.runtime._fused_op import has_kernels
from ampfx.passes._node_info import info, planned
from ampfx.passes._patterns import (
    arguments,
    call_instead,
    is_contiguous,
    is_dense_float,
    mark,
    may_be_large,
    memory_order,
)
from ampfx.rules._substitutes import substitute

_NAME = "fast_attention"


def fast_attention(graph: GraphModule) -> None:
    for node in graph.graph.nodes:
        function, policy = info(node).function, info(node).policy
        if function not in (F.scaled_dot_product_attention, F.multi_head_attention_forward):
            continue
        q, k, _, _, fifth = arguments(node, query=None, key=None, value=None, attn_mask=None, dropout_p=0.0)
        if not (is_dense_float(q) and is_dense_float(k) and planned(q).is_cpu):
            continue
        in_scope, options = substitute(policy, function, planned(q).device), dict(node.kwargs)
        if function is F.multi_head_attention_forward:  # It may add two keys, and its fifth argument is the heads.
            chosen, scores = in_scope, (*planned(q).shape[:-1], planned(k).shape[0] + 2, fifth)
        else:
            usable = policy.allows(_NAME) and policy.eager and has_kernels("cpu")
            chosen, scores = (
                in_scope if fifth or not usable else attention,
                (*planned(q).shape[:-1], planned(k).shape[-2]),
            )
            if is_contiguous(node) or (planned(node).ndim == 4 and memory_order(node) in ([0, 2, 1, 3], [2, 1, 3])):
                options["heads_inside"] = not is_contiguous(node)
            elif not fifth:
                continue
        if chosen is not function and may_be_large(*scores):
            call_instead(node, chosen, node.args, options)
            mark(node, _NAME, "a CPU kernel that keeps no scores")
