"""Moves the cast of a large fp32 weight into its linear layer.

    y = linear(x16, w.to(bfloat16), b.to(bfloat16))      ->      y = cast_linear(x16, w, b)

Its matmul then writes the weight's gradient in fp32, with no pass to widen it.
"""

from __future__ import annotations

from torch.fx import GraphModule

from ampfx.kernels.layers._cast_linear import cast_linear
from ampfx.passes._node_info import info, planned
from ampfx.passes._patterns import before_cast_to_half, is_dense_float, name_of
from ampfx.passes._rewrite import begin_rewrite
from ampfx.rules._substitutes import FUSE_WEIGHT_CASTS, form_of_linear, operands_of_linear


def fuse_weight_casts(graph: GraphModule) -> None:
    for node in list(graph.graph.nodes):
        own = info(node)
        found = operands_of_linear(name_of(node), own.function, node.args, dict(node.kwargs))
        # The checkpoints of `activation_memory` drop the cast too.
        if found is None or own.fp8 is not None or own.policy.activation_memory < 1:
            continue
        x, cast, bias = found
        if not (is_dense_float(x) and is_dense_float(cast)):
            continue
        operands = x, before_cast_to_half(cast), bias and before_cast_to_half(bias)
        form = form_of_linear(own.policy, own.op, own.decision, *planned(operands))
        rewrite = form and begin_rewrite(FUSE_WEIGHT_CASTS, [node], shared=[cast])
        if form and rewrite:
            remark = "it writes its weight's gradient in fp32"
            fused = rewrite.add(
                cast_linear, *operands, *form, like=node, remark=remark, fake=lambda *args, node=node: planned(node)
            )
            rewrite.commit(fused, saves_result=False)
