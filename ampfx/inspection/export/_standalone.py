"""Builds a module that needs no ampfx from a rewritten graph, the weights that it read, and the call that ran it."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node, Proxy
from torch.fx.node import map_arg
from torch.fx.proxy import GraphAppendingTracer

from ampfx._dtypes import CASTABLE
from ampfx._errors import UsageError
from ampfx._torch.fx import call_with_containers, is_bookkeeping, is_grad_mode_switch, sets_grad_enabled
from ampfx._torch.ops import traceable_assert
from ampfx._torch.tensors import tree_leaves
from ampfx.kernels.layers._embedding import embedding_in_torch_ops, embedding_with_fp32_gradient
from ampfx.passes._node_info import checkpointed, info, traced
from ampfx.rules._operands import Args, Kwargs
from ampfx.rules._substitutes import ON_GPU


class Captured(NamedTuple):
    """One run of a rewritten graph."""

    graph: GraphModule
    args: Sequence[Any]
    results: Sequence[Any]


class _Builder:
    """The exported graph and its attributes, while they are copied from captured graphs."""

    def __init__(self, model_copy: torch.nn.Module) -> None:
        self.graph = Graph()
        self.attributes: dict[str, Any] = {}
        self.known: dict[int, Any] = {}
        """The node for each real value of the call, by its id."""
        self._names = {
            id(tensor): name for name, tensor in (*model_copy.named_parameters(), *model_copy.named_buffers())
        }
        self._grad_enabled = True
        self._tracer = GraphAppendingTracer(self.graph)

    def proxies(self, value: Any) -> Any:
        return map_arg(value, lambda node: Proxy(node, self._tracer))  # type: ignore[arg-type, return-value]

    def attribute(self, value: Any) -> Node:
        name = self._names.get(id(value), f"constant_{len(self.attributes)}")
        is_weight = isinstance(value, torch.nn.Parameter)  # A new one, without the hooks that ampfx gave it.
        self.attributes[name] = torch.nn.Parameter(value.detach(), value.requires_grad) if is_weight else value
        return self.graph.get_attr(name)

    def node_for(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and id(value) not in self.known:
            self.known[id(value)] = self.attribute(value if id(value) in self._names else value.detach().clone())
        return self.known[id(value)] if isinstance(value, torch.Tensor) else value

    def require(self, one: Any, other: Any, what: str) -> None:
        message = f"This graph was exported for {what} == {other!r}. Export it again with a sample like this one."
        self.graph.call_function(traceable_assert, (self.graph.call_function(operator.eq, (one, other)), message))

    def inputs_of(self, captured: Captured, given: dict[int, str]) -> list[Any]:
        """The graph's arguments. A size that may vary is read from its input, and one that may not is checked."""
        pairs = list(zip(captured.graph.graph.find_nodes(op="placeholder"), captured.args, strict=True))
        sizes: dict[str, Node] = {}
        for placeholder, value in pairs:
            if id(value) not in given:
                continue
            for dim, size in enumerate(traced(placeholder).shape):
                node = self.graph.call_method("size", (self.known[id(value)], dim))
                if str(size).isdigit():
                    self.require(node, value.shape[dim], f"{given[id(value)]}.size({dim})")
                sizes.setdefault(str(size), node)
        varying = (
            sizes.get(str(traced(node))) if isinstance(traced(node), torch.SymInt) else None for node, _ in pairs
        )
        return [size or self.node_for(value) for size, (_, value) in zip(varying, pairs, strict=True)]

    def copy(self, source: GraphModule, inputs: Sequence[Any]) -> Any:
        """Add a graph's nodes, with its checkpoints written out. Gives its results."""
        made: dict[Node, Any] = dict(zip(source.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in source.graph.nodes:
            if node.op == "get_attr" and not all(map(checkpointed, node.users)):
                made[node] = self.attribute(operator.attrgetter(node.target)(source))
            elif node.op.startswith("call"):
                made[node] = self._call(node, made)
        return map_arg(source.graph.output_node().args[0], made.get)

    def _call(self, node: Node, made: dict[Node, Any]) -> Any:
        # A switch of mode would outlast the call, and does not survive pickling. What it would cut off is detached.
        if is_grad_mode_switch(node.target):
            self._grad_enabled = node.args == (True,) if sets_grad_enabled(node.target) else "exit" in str(node.target)
        if is_grad_mode_switch(node.target) or is_bookkeeping(node.target):
            return None

        def operand(source: Node) -> Any:
            is_cut = not self._grad_enabled and isinstance(info(source).value, torch.Tensor)
            return self.graph.call_method("detach", (made[source],)) if is_cut else made.get(source)

        args, kwargs = map_arg(node.args, operand), map_arg(node.kwargs, operand)
        inside = checkpointed(node)
        if inside is not None:
            return self.copy(inside[0], args[1:])
        if node.target is operator.getitem and isinstance(args[0], (tuple, list)):
            return args[0][args[1]]  # type: ignore[index]
        if node.target is embedding_with_fp32_gradient:
            return embedding_in_torch_ops(*self.proxies(args), **self.proxies(kwargs)).node  # type: ignore[attr-defined]
        target = info(node).function if node.target in ON_GPU.values() else node.target
        if getattr(target, "__module__", "").partition(".")[0] == "ampfx":
            raise UsageError(f"export writes torch ops alone, but {info(node).op.name} has no such form. Leave it out.")
        copy = self.graph.create_node(node.op, target, args, kwargs, name=node.name)
        copy.stack_trace = node.stack_trace
        return copy


def standalone(
    model_copy: torch.nn.Module,
    runs: list[Captured],
    call: tuple[list[str], Args, Kwargs],
    result: Any,
    output_dtype: torch.dtype | None,
) -> GraphModule:
    """`call` is the names of the positional arguments, those arguments, and the keywords."""
    builder, (names, args, kwargs), given = _Builder(model_copy), call, {}
    graph, named = builder.graph, {**dict(zip(names, args, strict=True)), **kwargs}
    leaves = [(name, leaf) for name, value in named.items() for leaf in tree_leaves(value)]
    placeholders = [graph.placeholder(re.sub(r"\W", "_", f"{name}_{at}")) for at, (name, _) in enumerate(leaves)]
    for (name, leaf), node in zip(leaves, placeholders, strict=True):
        if isinstance(leaf, torch.Tensor):
            builder.known[id(leaf)], given[id(leaf)] = node, name
        elif leaf is not None:
            builder.require(node, leaf, name)
    sizes: dict[int, Node] = {}
    for run in runs:
        for value, node in zip(run.results, builder.copy(run.graph, builder.inputs_of(run, given)), strict=True):
            builder.known[id(value)] = node
            sizes |= {value: node} if type(value) is int else {}

    @functools.cache
    def converted(node: Node, dtype: torch.dtype) -> Node:
        changes = output_dtype not in (None, dtype) and dtype in CASTABLE
        return graph.call_method("to", (node, output_dtype)) if changes else node

    outputs = [
        converted(builder.node_for(leaf), leaf.dtype) if isinstance(leaf, torch.Tensor) else sizes.get(leaf, leaf)
        for leaf in tree_leaves(result)
    ]
    graph.output(outputs)
    call_with_containers(graph, list(named), args, kwargs, result)
    module = GraphModule(builder.attributes, graph, type(model_copy).__name__)
    return module.train(model_copy.training)
