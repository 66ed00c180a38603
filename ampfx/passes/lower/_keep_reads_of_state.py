"""Keeps a compiler from reading a buffer again in backward, when it may hold other numbers.

Its partitioner recomputes cheap ops from the graph's inputs: https://github.com/pytorch/pytorch/issues/197039
"""

from __future__ import annotations

from torch.fx import GraphModule

from ampfx._torch.fx import graph_input, save_for_backward
from ampfx.passes._aliases import aliases_of, is_written
from ampfx.passes._node_info import info, is_tensor, subgraphs_of
from ampfx.rules._catalog import Kind


def keep_reads_of_state(graph: GraphModule) -> None:
    for node in graph.graph.find_nodes(op="placeholder"):
        found = graph_input(node)
        if found is None or not (is_tensor(node) and info(node).policy.compiled):
            continue
        # A buffer may be written after the graph has ended, and through `.data`, which nothing notices.
        if found.is_buffer or is_written(node):
            for reader in {user for alias in aliases_of(node) for user in alias.users}:
                if info(reader).op.kind not in (Kind.INERT, Kind.BATCHNORM) and not subgraphs_of(reader):
                    save_for_backward(reader)
