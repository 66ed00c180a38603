"""On a CPU without fp16 instructions, computes fp16 matmuls and convolutions in fp32.

    y = linear(x16, w16)      ->      y = linear(x16.to(float32), w16.to(float32)).to(float16)

Operands, results and gradients are still rounded to fp16, so they overflow and underflow where a GPU's do.
"""

from __future__ import annotations

from torch.fx import GraphModule

from ampfx.ops._catalog import Kind
from ampfx.ops._substitutes import emulated_attention, is_emulated
from ampfx.passes._insert_casts import compute_in_fp32
from ampfx.passes._notes import note, planned
from ampfx.passes._patterns import mark


def emulate_fp16(graph: GraphModule) -> None:
    for node in [node for node in graph.graph.nodes if note(node).op.kind is Kind.ALLOW]:
        own = note(node)
        widens_itself = own.decision.fp32_inside or (own.op.name == "scaled_dot_product_attention" and own.rewrites)
        if not widens_itself and is_emulated(
            own.policy, own.op, own.decision, planned(node.args), planned(node.kwargs)
        ):
            if own.op.name != "multi_head_attention_forward":
                compute_in_fp32(node)
            elif own.policy.eager:
                node.target = emulated_attention(node.target)
            else:
                continue
            mark(node, "emulate_fp16", "computed in fp32 and rounded to fp16")
