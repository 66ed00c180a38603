"""Draws dropout's mask from a hash, so that none is kept. On a CPU torch draws it one number at a time, on one thread.

    F.dropout(x, 0.1)                              ->      dropout(x, 0.1)
    F.dropout(x16.float(), 0.1).to(bfloat16)       ->      dropout_in_fp32(x16, 0.1)      # As before peft's adapters.

The scope does the same, so the mask does not depend on which of them runs a piece of code.
"""

from __future__ import annotations

import torch.nn.functional as F
from torch.fx import GraphModule

from ampfx.kernels.layers.dropout import dropout_in_fp32
from ampfx.passes._node_info import info, planned
from ampfx.passes._patterns import arguments, before_widening, is_dense_float, may_be_large, with_narrowing
from ampfx.passes._rewrite import begin_rewrite, call_instead
from ampfx.rules._substitutes import substitute

_NAME, _REMARK = "fast_dropout", "its mask is hashed, and not kept"


def fast_dropout(graph: GraphModule) -> None:
    for node in [node for node in graph.graph.nodes if info(node).function is F.dropout and is_dense_float(node)]:
        x, p, training, in_place = arguments(node, input=None, p=0.5, training=True, inplace=False)
        function = substitute(info(node).policy, F.dropout, planned(node).device)
        if function is F.dropout or not (p and training and not in_place and may_be_large(*planned(node).shape)):
            continue
        half, last = before_widening(x), with_narrowing(node)
        is_round_trip = half is not x and planned(half).dtype is planned(last).dtype and training is True
        rewrite = begin_rewrite(_NAME, [node, last], shared=[x]) if is_round_trip else None
        result = rewrite and rewrite.add(dropout_in_fp32, half, p, like=node, remark=_REMARK)
        if not (rewrite and result and rewrite.commit(result, saves_result=False)):
            call_instead(node, function, _NAME, _REMARK)
