"""Puts fp32's limits in the place of those that `finfo` gave for a half tensor, by the rule in `rules/_limits.py`.

    scale.clamp(min=0.0078125)      ->      scale.clamp(min=1.1920929e-07)

Scores that are filled with fp16's lowest number stay as they are: nothing is added to it, so it hides as fp32's does.
"""

from __future__ import annotations

from typing import Any

from torch.fx import GraphModule, Node

from ampfx.passes._node_info import info, planned, tensor_inputs
from ampfx.passes._patterns import add_before
from ampfx.rules import _lists
from ampfx.rules._catalog import UNCAST
from ampfx.rules._limits import LOWEST_FP16, has_limit, with_fp32_limits
from ampfx.rules._marks import Feed


def protect_limits(graph: GraphModule) -> None:
    for node in list(graph.graph.nodes):
        own = info(node)
        if own.op.kind in UNCAST or not has_limit(own.policy, node.args, node.kwargs) or _fills_scores(node):
            continue

        def call(function: Any, *args: Any, near: Node = node) -> Node:
            return add_before(near, function, args, planned(args[0]))

        given = node.args, node.kwargs
        node.args, node.kwargs = with_fp32_limits(own.policy.half, own.op, *given, own.is_near_finfo, call)
        if (node.args, node.kwargs) != given:
            own.aside = "a limit from finfo is fp32's, as in the fp32 model"


def _fills_scores(node: Node) -> bool:
    is_fill = info(node).op.name in _lists.FILLS and LOWEST_FP16 in (*node.args, *node.kwargs.values())
    return is_fill and any(info(each).feed is Feed.ACTIVATIONS for each in tensor_inputs(node))
