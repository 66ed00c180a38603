"""On a CPU, runs attention on our kernel. torch's backward is slower in half than in fp32, and its dropout slow.

    scaled_dot_product_attention(q, k, v, ...)      ->      attention(q, k, v, ..., heads_inside=True)

The same goes for the attention inside `nn.MultiheadAttention`. A compiler gets the first as `ampfx::attention`.
"""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch.fx import GraphModule, Node

from ampfx.kernels.layers.attention import ATTENTION, attention, compiled_attention
from ampfx.passes._node_info import info, planned
from ampfx.passes._patterns import (
    arguments,
    is_contiguous,
    is_dense_float,
    may_be_large,
    memory_order,
)
from ampfx.passes._rewrite import call_instead
from ampfx.rules._substitutes import substitute

_NAME = "fast_attention"
_NAMES = _NAME, "fast_dropout"


def fast_attention(graph: GraphModule) -> None:
    for node in graph.graph.nodes:
        function = info(node).function
        if function not in (F.scaled_dot_product_attention, F.multi_head_attention_forward):
            continue
        q, k = arguments(node, query=None, key=None)
        if not (is_dense_float(q) and is_dense_float(k) and ATTENTION.has_kernels(planned(q).device)):
            continue
        # With dropout it must be what the scope would run, which draws the same mask.
        chosen, options = substitute(info(node).policy, function, planned(q).device), {}
        if function is F.multi_head_attention_forward:
            heads = arguments(node, query=None, key=None, value=None, embed_dim_to_check=None, num_heads=None)[-1]
            scores = *planned(q).shape[:-1], planned(k).shape[0] + 2, heads  # It may add two keys.
        else:
            scores, options = (*planned(q).shape[:-1], planned(k).shape[-2]), _layout_of_result(node)
            if info(node).policy.compiled:
                chosen = compiled_attention if options and all(map(info(node).policy.allows, _NAMES)) else function
            elif not arguments(node, query=None, key=None, value=None, attn_mask=None, dropout_p=0.0)[-1]:
                chosen = (
                    attention if options and info(node).policy.eager and info(node).policy.allows(_NAME) else function
                )
        if chosen is not function and may_be_large(*scores):
            call_instead(node, chosen, _NAME, "a CPU kernel that keeps no scores", **options)


def _layout_of_result(node: Node) -> dict[str, Any]:
    """The option with which our kernel gives torch's strides, or none if it cannot."""
    if is_contiguous(node):
        return {"heads_inside": False}
    is_transposed = planned(node).ndim == 4 and memory_order(node) in ([0, 2, 1, 3], [2, 1, 3])
    return {"heads_inside": True} if is_transposed else {}
