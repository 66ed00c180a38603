"""Points the step's fused operations at their device's kernels.

unscale(batch, factor)      ->      self.triton_cuda_0.unscale(batch, factor)
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule

from ampfx.kernels.step import _reference
from ampfx.kernels.step._select import kernels_for
from ampfx.passes.step._fuse_step import fuse_step

_OPERATIONS = (_reference.seed, _reference.unscale, _reference.update, _reference.update_scale)


def lower_step(graph: GraphModule) -> None:
    for node in list(graph.graph.nodes):
        if node.target in _OPERATIONS:
            kernels = kernels_for(node.meta["device"])
            name = re.sub(r"\W", "_", f"{kernels.name}_{node.meta['device']}".lower())
            setattr(graph, name, kernels)
            with graph.graph.inserting_before(node):
                owner = graph.graph.create_node("get_attr", name)
            node.op, node.target, node.args = "call_method", node.target.__name__, (owner, *node.args)
    graph.recompile()


@functools.lru_cache(maxsize=256)
def compiled(build: Callable[[Any], GraphModule], shape: Any) -> GraphModule:
    """One of the step's graphs, fused and lowered."""
    graph = build(shape)
    fuse_step(graph)
    lower_step(graph)
    return graph
