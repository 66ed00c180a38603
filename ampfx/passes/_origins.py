"""Marks each node by the rule in `rules/_provenance.py`: whether a parameter feeds it, and whether it was widened."""

from __future__ import annotations

import torch
from torch.fx import GraphModule, Node

from ampfx._torch.tensors import tree_leaves
from ampfx.passes._aliases import aliases_of, written_by
from ampfx.passes._node_info import checkpointed, info, is_float, planned, subgraphs_of, tensor_inputs, traced
from ampfx.passes._patterns import shape_of
from ampfx.rules import _provenance
from ampfx.rules._catalog import Kind
from ampfx.rules._decide import cast_target, result_is_narrowable
from ampfx.rules._marks import Feed, evident_feed
from ampfx.rules._provenance import Operand, Origin, feed_of_result, result_is_widened


def mark_origins(graph: GraphModule) -> None:
    for node in graph.graph.nodes:
        value = info(node).value
        if node.op in ("placeholder", "get_attr") and isinstance(value, torch.Tensor):
            info(node).feed = info(node).feed or evident_feed(value)
    _propagate(graph)


def origin_of(node: Node) -> Origin:
    """Where the operands of a node come from."""
    own = info(node)
    is_cast = own.op.kind in (Kind.CAST, Kind.FACTORY)
    if own.op.kind is Kind.ALLOW or (
        is_cast and cast_target(own.op, planned(node.args), planned(node.kwargs)) is own.policy.half
    ):
        return _provenance.origin_of(own.op, _operands(node))
    if own.policy.narrows_weights and _provenance.narrows_weights(own.op, _operands(node)):
        return Origin.WEIGHTS
    return Origin.MODEL  # No other rule asks.


def is_constant_filter(node: Node) -> bool:
    return info(node).op.kind is Kind.ALLOW and _provenance.is_constant_filter(info(node).op, _operands(node))


def _operands(node: Node) -> list[Operand]:
    """In the order of the arguments, with repeats: attention may read one tensor three times, and then its mask."""
    read = set(tensor_inputs(node))
    sources = [
        info(each) for each in tree_leaves((node.args, dict(node.kwargs))) if isinstance(each, Node) and each in read
    ]
    return [
        Operand(each.value, each.feed, each.widened, _is_parameter(each.value), each.is_narrowable, each.is_constant)
        for each in sources
    ]


def _is_parameter(value: object) -> bool:
    return isinstance(value, torch.Tensor) and evident_feed(value) is Feed.WEIGHTS


def _propagate(graph: GraphModule) -> None:
    for node in graph.graph.nodes:
        if not node.op.startswith("call"):
            continue
        own, operands = info(node), _operands(node)
        results = [leaf for leaf in tree_leaves(own.value) if isinstance(leaf, torch.Tensor)]
        # Indices and counts computed from activations are positions like any others.
        is_numeric = any(each.is_floating_point() or each.is_complex() for each in results) or not results
        own.feed = feed_of_result(own.op, [each.feed for each in operands]) if is_numeric else Feed.DATA
        own.widened = result_is_widened(own.op, traced(node.args), traced(node.kwargs), operands)
        own.is_narrowable = result_is_narrowable(own.policy, own.op, traced(node.args), traced(node.kwargs), operands)
        own.is_constant = own.op.keeps_numbers and any(each.is_constant for each in operands[:1])
        target = written_by(node)
        if target is not None and own.feed > info(target).feed:
            for alias in aliases_of(target):
                info(alias).feed = own.feed
        _enter_subgraphs(node)


def _enter_subgraphs(node: Node) -> None:
    found = checkpointed(node)
    if found is None:
        for graph in subgraphs_of(node):
            _pass_feeds(node, graph)
            mark_origins(graph)
        return
    body, pairs = found
    for placeholder, argument in pairs:
        if isinstance(argument, Node):
            info(placeholder).feed = info(argument).feed
            info(placeholder).widened = info(argument).widened
            info(placeholder).is_narrowable = info(argument).is_narrowable
            info(placeholder).is_constant = info(argument).is_constant
    _propagate(body)


def _pass_feeds(node: Node, body: GraphModule) -> None:
    """A branch's or a loop's inputs are the last of the op's tensors, in order, where their sizes agree."""
    given = [each for each in tree_leaves(node.args) if isinstance(each, Node) and each.op != "get_attr"]
    for placeholder, argument in zip(body.graph.find_nodes(op="placeholder")[::-1], given[::-1], strict=False):
        if all(map(is_float, planned((placeholder, argument)))) and shape_of(placeholder) == shape_of(argument):
            info(placeholder).feed = info(argument).feed
