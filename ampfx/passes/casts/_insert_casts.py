"""Writes the plan into the graph, with one cast for each operand that is not in its op's dtype.

h = linear(x, w)     ->     h = linear(x.to(bfloat16), w.to(bfloat16))
y = exp(h)                  y = exp(h.to(float32))
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ampfx.passes._node_info import (
    add_call,
    call_target,
    info,
    is_float,
    is_opaque,
    planned,
    retyped,
    subgraphs_of,
    traced,
)
from ampfx.rules._apply import Builder, apply, with_fp32_inside
from ampfx.rules._operands import Args, Kwargs


class _InGraph(Builder):
    """The builder that writes nodes. It adds helpers before one node, and after it once its own call is made."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._next = node
        self.runs_eagerly = info(node).policy.eager

    def value(self, operand: Any) -> Any:
        return planned(operand)

    def cast(self, operand: Any, dtype: torch.dtype) -> Node:
        cast, value = self.call(torch.Tensor.to, operand, dtype), planned(operand)
        info(cast).value = retyped(value, dtype) if is_float(value) else None
        return cast

    def call(self, function: Any, *args: Any, **kwargs: Any) -> Node:
        with self._node.graph.inserting_before(self._next):
            # These fit a mask for half, and have its shape and dtype. A later pass may widen it again.
            like = {torch.where: 1, torch.sub: 0}.get(function)
            return add_call(self._node, function, args, kwargs, None if like is None else planned(args[like]))

    def finish(self, function: Any, args: Args, kwargs: Kwargs) -> Node:
        node = self._node
        if function is not info(node).function:
            node.op, node.target = call_target(function)
        node.args, node.kwargs = args, kwargs
        self._next = node.next
        return node


def insert_casts(graph: GraphModule) -> None:
    for node in list(graph.graph.nodes):
        own = info(node)
        if is_opaque(node):
            for boundary in (node, *[subgraph.graph.output_node() for subgraph in subgraphs_of(node)]):
                _restore_traced_dtypes(boundary)
        elif own.decision.dtype is not None:
            _rewrite(node, apply, own.policy, own.decision, own.op, own.function, node.args, node.kwargs)


def compute_in_fp32(node: Node) -> None:
    """For an op that has its casts already: widen its half operands, and round its result again."""
    own = info(node)
    _rewrite(node, with_fp32_inside, own.decision.dtype, own.op, own.function, node.args, dict(node.kwargs))
    own.decision = own.decision._replace(fp32_inside=True)


def _rewrite(node: Node, build: Callable[..., Node], *arguments: Any) -> None:
    """Make a node's call anew with `build(builder, *arguments)`."""
    users = list(node.users)
    result = build(_InGraph(node), *arguments)
    if result is not node:
        info(result).value, result.meta["example_value"] = info(node).value, traced(node)
        for user in users:
            user.replace_input_with(node, result)


def _restore_traced_dtypes(node: Node) -> None:
    for source in node.all_input_nodes:
        before, now = traced(source), planned(source)
        if is_float(now) and is_float(before) and now.dtype is not before.dtype:
            node.replace_input_with(source, _InGraph(node).cast(source, before.dtype))
