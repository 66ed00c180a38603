"""Keeps in fp32 both sides of a difference that is known to cancel: an expanded square.

    z.pow(2).sum(1) - 2 * z @ codes.T + codes.pow(2).sum(1)      # a distance
    blur(x * y) - blur(x) * blur(y)                              # a variance or a covariance

Each term is far larger than the result, so half's rounding of the terms can exceed it. The mark of the kind is one
tensor that reaches one term as a sum of products, and another term as a matmul or as a product of sums.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import NamedTuple

from torch.fx import GraphModule, Node

from ampfx.passes._aliases import written_by
from ampfx.passes._node_info import info, is_view, tensor_inputs
from ampfx.passes._origins import is_constant_filter
from ampfx.passes._patterns import is_number
from ampfx.passes.protect._pins import pin
from ampfx.rules import _lists
from ampfx.rules._catalog import Kind

_REASON = "it is a term of an expanded square, and the terms cancel"
_REACH = 12
# What lies between a term and a tensor, from the term down.
_SUM, _SQUARE, _PRODUCT, _NORM, _MATMUL, _DIAGONAL = "sqpnmd"
_SQUARED_LENGTHS = (_SUM + _SQUARE, _SQUARE + _NORM, _DIAGONAL + _MATMUL)
_MOMENTS = (*_SQUARED_LENGTHS, _SUM + _PRODUCT)
_PRODUCTS_OF_SUMS = (_SQUARE + _SUM, _PRODUCT + _SUM)
_FORMS = (*_MOMENTS, *_PRODUCTS_OF_SUMS, _MATMUL)


class _Path(NamedTuple):
    """One way from a term down to a tensor."""

    form: str
    nodes: tuple[Node, ...]
    """From the term on, and without the tensor."""


def protect_cancellation(graph: GraphModule) -> None:
    nodes = [node for node in graph.graph.nodes if info(node).depends_on_parameter]
    if not any(_step(node) in (_SQUARE, _PRODUCT, _DIAGONAL) for node in nodes):
        return
    for node in nodes:
        if not _is_sum(node) or (len(node.users) == 1 and _is_sum(next(iter(node.users)))):
            continue
        sums, terms = _terms(node)
        paths: dict[Node, list[_Path]] = collections.defaultdict(list)
        for term in terms:
            for tensor, path in _paths(term, _Path("", ()), set(), is_term=True):
                paths[tensor].append(path)
        for found in paths.values():
            for part in _cancelling(found, sums):
                if not is_view(part):
                    pin(part, _REASON)


def _is_sum(node: Node) -> bool:
    return info(node).op.name in ("add", "sub") or info(node).op.name in _lists.ADDS_A_PRODUCT


def _terms(top: Node) -> tuple[list[Node], list[Node]]:
    """The additions that make one sum, and their terms. An `addmm` is both."""
    sums, terms = [top], []
    for node in sums:
        adds_product = info(node).op.name in _lists.ADDS_A_PRODUCT
        terms += [node] if adds_product else []
        for operand in tensor_inputs(node)[: 1 if adds_product else None]:
            is_used_up = len(operand.users) == 1 or written_by(node) is operand
            (sums if _is_sum(operand) and is_used_up else terms).append(operand)
    return sums, terms


def _step(node: Node) -> str | None:
    """What a node does to the form of a path: "" for nothing, and None if no path goes through it."""
    own, inputs = info(node), tensor_inputs(node) if node.op.startswith("call") else []
    name = own.op.name
    if name in _lists.AVERAGES or is_constant_filter(node):
        return _SUM
    if name == "square" or (name == "pow" and node.args[1:] == (2,)):
        return _SQUARE
    if name == "mul" and len(node.args) == 2 and node.args[0] is node.args[1]:
        return _SQUARE
    if name == "mul" and sum(bool(getattr(info(each).value, "ndim", 0)) for each in inputs) == 2:
        return _PRODUCT
    if name in _lists.MATRIX_PRODUCTS:
        return _MATMUL
    if name in ("diag", "diagonal"):
        return _DIAGONAL
    if name in ("norm", "linalg_norm", "linalg_vector_norm"):
        return _NORM
    passes_on = name in ("mul", "div", "neg", "cat", "stack", "pad", "repeat") or own.op.kind is Kind.CAST
    return "" if passes_on or is_view(node) else None


def _paths(node: Node, above: _Path, seen: set[tuple[Node, str]], *, is_term: bool) -> Iterator[tuple[Node, _Path]]:
    if above.form in _FORMS:
        yield node, above
    step = _step(node)
    if step is None or (node, above.form) in seen or len(above.nodes) == _REACH:
        return
    seen.add((node, above.form))
    path = _Path(above.form + step, (*above.nodes, node))
    adds_product = info(node).op.name in _lists.ADDS_A_PRODUCT
    if any(form.startswith(path.form) for form in _FORMS) and (is_term or not adds_product):
        for source in tensor_inputs(node)[adds_product:]:
            yield from _paths(source, path, seen, is_term=False)


def _cancelling(paths: list[_Path], sums: list[Node]) -> set[Node]:
    """Of the paths from the terms of one sum to one tensor, the nodes of those that cancel."""
    found: set[Node] = set()
    for moment in (path for path in paths if path.form in _MOMENTS):
        for other in paths:
            is_partner = other.form in _PRODUCTS_OF_SUMS or (other.form == _MATMUL and moment.form in _SQUARED_LENGTHS)
            nodes = (*moment.nodes, *other.nodes)
            if is_partner and other.nodes[0] is not moment.nodes[0] and any(map(_negates, (*sums, *nodes))):
                found.update(nodes)
    return found


def _negates(node: Node) -> bool:
    if info(node).op.name in ("sub", "neg"):
        return True
    factors = [node.kwargs.get("alpha"), *(node.args if info(node).op.name in ("mul", "div") else ())]
    return any(is_number(factor) and factor < 0 for factor in factors)  # type: ignore[operator]
