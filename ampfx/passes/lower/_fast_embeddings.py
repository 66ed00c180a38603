"""On a CPU, has a large fp32 table's gradient made in huge pages. torch's takes a page fault for every 4 KiB of zeros.

F.embedding(ids, table)      ->      embedding_with_fp32_gradient(ids, table)
"""

from __future__ import annotations

import torch.nn.functional as F
from torch.fx import GraphModule

from ampfx._torch.tensors import size_hint
from ampfx.kernels.layers._embedding import embedding_with_fp32_gradient
from ampfx.kernels.runtime._pages import LARGE
from ampfx.passes._node_info import info, planned
from ampfx.passes._patterns import arguments, is_dense_float, may_rewrite
from ampfx.passes._rewrite import call_instead

_NAME = "fast_embeddings"


def fast_embeddings(graph: GraphModule) -> None:
    for node in graph.graph.find_nodes(op="call_function", target=F.embedding):
        table = arguments(node, input=None, weight=None)[1]
        if not (is_dense_float(table) and info(node).policy.eager and may_rewrite(node, _NAME)):
            continue
        value = planned(table)
        if value.is_cpu and value.requires_grad and size_hint(value.numel()) * value.itemsize >= LARGE:
            call_instead(node, embedding_with_fp32_gradient, _NAME, "its gradient is made in huge pages")
