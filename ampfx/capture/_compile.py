"""Hands a rewritten graph to the user's own backend."""

from __future__ import annotations

from typing import Any

from torch.fx import GraphModule

from ampfx._torch.frames import compiler_options, lookup_backend, split_for_ddp


def compile_graph(backend: Any, graph: GraphModule, inputs: list[Any]) -> Any:
    # Inductor otherwise rounds only what it stores, and stores other values when a backward is to follow.
    with compiler_options(emulate_precision_casts=True):
        return split_for_ddp(lookup_backend(backend))(graph, inputs)
