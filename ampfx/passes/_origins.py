"""Marks the values that a parameter feeds, and those that their author widened.

angles = positions @ frequencies        # fed: no, so the plan keeps it in fp32
hidden = linear(x, weight)              # fed: yes
router = hidden.float() @ gate.float()  # both operands widened, so the plan keeps it in fp32
"""

from __future__ import annotations

import torch
from torch.fx import GraphModule, Node

from ampfx._sources import source_of
from ampfx._torch.tensors import tree_leaves
from ampfx.passes._node_info import checkpointed, info, is_float, subgraphs_of, tensor_inputs, traced, written_by
from ampfx.rules._catalog import Kind
from ampfx.rules._decide import Origin, depends_on_parameter
from ampfx.rules._provenance import main_operands, narrows_by_hand, widens_by_hand


def mark_origins(graph: GraphModule) -> None:
    _mark_inputs(graph)
    _propagate(graph)


def _mark_inputs(graph: GraphModule) -> None:
    for node in graph.graph.nodes:
        value = info(node).value
        if node.op in ("placeholder", "get_attr") and isinstance(value, torch.Tensor):
            info(node).depends_on_parameter = depends_on_parameter(value)


def _propagate(graph: GraphModule) -> None:
    for node in graph.graph.nodes:
        if not node.op.startswith("call"):
            continue
        own = info(node)
        inputs = [info(n) for n in tensor_inputs(node)]
        leaves = [leaf for leaf in tree_leaves(own.value) if isinstance(leaf, torch.Tensor)]
        # Indices and counts computed from activations are positions like any others.
        numeric = any(leaf.is_floating_point() or leaf.is_complex() for leaf in leaves) or not leaves
        own.depends_on_parameter = numeric and (
            any(n.depends_on_parameter for n in inputs) or any(leaf.requires_grad for leaf in leaves)
        )
        if own.op.kind is Kind.CAST and (own.op.name == "float" or any(isinstance(a, torch.dtype) for a in _all(node))):
            own.widened = _widens_by_hand(node)
        elif own.op.kind is not Kind.ALLOW:
            floats = [n for n in inputs if is_float(n.value) or isinstance(n.value, (tuple, list))]
            own.widened = bool(floats) and all(n.widened for n in floats) and _only_rescales(node)
        target = written_by(node)
        while target is not None and own.depends_on_parameter and not info(target).depends_on_parameter:
            info(target).depends_on_parameter = True
            target = next(iter(tensor_inputs(target)), None) if info(target).op.kind is not Kind.PROMOTE else None
        _enter_subgraphs(node)


def _widens_by_hand(node: Node) -> bool:
    return widens_by_hand(info(node).op, traced(node.args), traced(node.kwargs), lambda: source_of(node).text)


def _all(node: Node) -> tuple[object, ...]:
    return (*node.args, *node.kwargs.values())


def _only_rescales(node: Node) -> bool:
    op = info(node).op
    return op.kind in (Kind.INERT, Kind.VIEW, Kind.CAST) or op.name in ("getitem", "mul", "div", "neg", "normalize")


def _enter_subgraphs(node: Node) -> None:
    found = checkpointed(node)
    if found is None:
        for graph in subgraphs_of(node):
            mark_origins(graph)
        return
    body, pairs = found
    for placeholder, argument in pairs:
        if isinstance(argument, Node):
            info(placeholder).depends_on_parameter, info(placeholder).widened = (
                info(argument).depends_on_parameter,
                info(argument).widened,
            )
    _propagate(body)


def origin_of(node: Node) -> Origin:
    """Where the operands of a node come from."""
    if info(node).op.kind is Kind.ALLOW:
        operands = [n for n in tree_leaves(_all(node)) if isinstance(n, Node) and is_float(info(n).value)]
        main = main_operands(info(node).op, [info(n).value for n in operands])
        if main and all(info(operands[at]).widened for at in main):
            return Origin.BY_HAND
    if info(node).op.kind in (Kind.CAST, Kind.FACTORY) and narrows_by_hand(info(node).op, lambda: source_of(node).text):
        return Origin.BY_HAND
    return Origin.MODEL if any(info(n).depends_on_parameter for n in tensor_inputs(node)) else Origin.DATA
