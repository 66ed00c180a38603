"""Hands a rewritten graph to the user's own backend."""

from __future__ import annotations

import functools
import hashlib
import inspect
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule

from ampfx._torch.frames import compiler_options, lookup_backend, split_for_ddp
from ampfx._torch.ops import enabled_attention_kernels
from ampfx.capture._by_block import compile_by_block
from ampfx.passes._node_info import all_graphs


def compile_graph(backend: Any, blocks: Collection[int], graph: GraphModule, inputs: list[Any]) -> Any:
    """`blocks` are the ids of the modules whose calls are to share what is compiled for them."""
    compile_part = functools.partial(_compile, lookup_backend(backend))
    # DDP needs no split of its own then: each block's gradients are ready when its backward ends.
    return compile_by_block(graph, blocks, compile_part) or split_for_ddp(compile_part)(graph, inputs)


def _compile(backend: Any, graph: GraphModule, inputs: list[Any]) -> Any:
    # Inductor otherwise rounds only what it stores, and stores other values when a backward is to follow.
    with compiler_options(emulate_precision_casts=True, unsafe_marked_cacheable_functions=_cacheable(graph)):
        return backend(graph, inputs)


def _cacheable(graph: GraphModule) -> dict[str, str]:
    """For AOTAutograd's cache: ampfx's functions in the graph, each with all else that its trace depends on."""
    nodes = [node for part in all_graphs(graph) for node in part.graph.nodes]
    called = {node.target for node in nodes if inspect.isfunction(node.target)}
    settings = (
        _digest_of_source(),
        [str(node.meta.get("recompute")) for node in nodes],
        enabled_attention_kernels(),
        torch.backends.cuda.matmul.allow_fp16_accumulation,
        torch.cpu.get_capabilities(),
        torch.get_num_threads(),
    )
    digest = hashlib.sha256(repr(settings).encode()).hexdigest()
    own = {each for each in called if each.__module__.startswith("ampfx.")}
    has_others = any(each.__module__.partition(".")[0] not in ("ampfx", "torch") for each in called)
    # The cache knows a function by its name alone, and does not look into the body of a checkpoint.
    is_named = not has_others and not any(each.__closure__ for each in own)
    names = [f"{each.__module__}.{each.__name__}" for each in own] if is_named else []
    return dict.fromkeys(["ampfx", *sorted(names)], digest)


@functools.cache
def _digest_of_source() -> str:
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].rglob("*.py"))))).hexdigest()
