"""On a CPU without instructions for the half type, computes matmuls, convolutions, attention and RNNs in fp32.

    y = linear(x16, w16)      ->      y = linear(x16.to(float32), w16.to(float32)).to(bfloat16)

torch's half kernels are 3 to 40 times slower there. Backward still keeps only the half tensors.
"""

from __future__ import annotations

import torch
from torch.fx import GraphModule

from ampfx._dtypes import BF16, FP16, short_name
from ampfx._torch.fx import recompute_in_backward
from ampfx.kernels.layers.attention import attention, compiled_attention
from ampfx.kernels.layers.attention._by_hand import attention_by_hand
from ampfx.kernels.layers.linear import linear
from ampfx.passes._node_info import info, planned
from ampfx.passes._patterns import mark
from ampfx.passes._rewrite import call_instead
from ampfx.passes.casts._insert_casts import compute_in_fp32
from ampfx.rules._substitutes import EMULATIONS, emulated_attention, is_emulated


def emulate_fp16(graph: GraphModule) -> None:
    _emulate(graph, FP16)


def emulate_bf16(graph: GraphModule) -> None:
    _emulate(graph, BF16)


def _emulate(graph: GraphModule, dtype: torch.dtype) -> None:
    for node in [node for node in graph.graph.nodes if info(node).decision.dtype is dtype]:
        own = info(node)
        # These widen for themselves.
        if own.fp8 is not None or node.target in (attention, compiled_attention, attention_by_hand):
            continue
        if is_emulated(own.policy, own.op, own.decision, planned(node.args), planned(node.kwargs)):
            remark = f"computed in fp32 and rounded to {short_name(dtype)}"
            if node.target is linear:  # It has been told so.
                mark(node, EMULATIONS[dtype], remark)
            elif own.op.name == "multi_head_attention_forward" and own.policy.eager:
                call_instead(node, emulated_attention(node.target), EMULATIONS[dtype], remark)
            else:
                operands = node.all_input_nodes
                compute_in_fp32(node)
                for widened in set(node.all_input_nodes).difference(operands):  # A compiler's graph has plain casts.
                    recompute_in_backward(widened)
                    if own.op.name == "linear" and widened in node.args[:1] and planned(widened).ndim > 2:
                        # Else the layer copies strided rows itself, and backward keeps that fp32 copy.
                        widened.update_kwarg("memory_format", torch.contiguous_format)
                mark(node, EMULATIONS[dtype], remark)
