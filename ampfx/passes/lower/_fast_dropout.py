"""Draws dropout's mask from a hash, so that none is kept. On a CPU torch draws it one number at a time, on one thread.

    torch.nn.functional.dropout(x, 0.1)      ->      dropout(x, 0.1)

The scope does the same, so the mask does not depend on which of them runs a piece of code.
"""

from __future__ import annotations

import torch.nn.functional as F
from torch.fx import GraphModule

from ampfx.passes._node_info import info, planned
from ampfx.passes._patterns import arguments, is_dense_float, may_be_large
from ampfx.passes._rewrite import call_instead
from ampfx.rules._substitutes import substitute


def fast_dropout(graph: GraphModule) -> None:
    for node in [node for node in graph.graph.nodes if info(node).function is F.dropout and is_dense_float(node)]:
        _, p, training, in_place = arguments(node, input=None, p=0.5, training=True, inplace=False)
        function = substitute(info(node).policy, F.dropout, planned(node).device)
        if function is not F.dropout and p and training and not in_place and may_be_large(*planned(node).shape):
            call_instead(node, function, "fast_dropout", "its mask is hashed, and not kept")
