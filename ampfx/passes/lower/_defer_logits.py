"""Marks the half logits that a model returns beside their loss. Its caller gets a copy that is made when it is read.

Training seldom reads them, and converting them to fp32 would be the largest copy of the step.
"""

from __future__ import annotations

import math

from torch.fx import GraphModule

from ampfx._dtypes import HALF
from ampfx.passes._aliases import aliases_of, is_written
from ampfx.passes._node_info import ENDS_MODEL, info, planned, traced
from ampfx.passes._patterns import is_dense_float, is_returned, may_rewrite, shape_of
from ampfx.passes.lower._fuse_cross_entropy import chain_before, losses_in

_NAME = "defer_logits"
_FEWEST_LOGITS = 1 << 21


def defer_logits(graph: GraphModule) -> None:
    for loss in losses_in(graph) if graph.meta.get(ENDS_MODEL) else ():
        for node in filter(is_returned, filter(is_dense_float, chain_before(loss.logits))):
            is_large = planned(node).dtype in HALF and math.prod(shape_of(node)) >= _FEWEST_LOGITS
            is_alone = [each for each in aliases_of(node) if is_returned(each) or each.op == "placeholder"] == [node]
            trains = traced(node).requires_grad and node.op != "placeholder"
            info(node).is_deferred = (
                is_large and is_alone and trains and may_rewrite(node, _NAME) and not is_written(node)
            )
