"""For each dimension of an op's operands, the one of its result that it becomes, place by place.

A dimension along which the op mixes, moves or drops numbers has None, and one that a product sums over has a letter. An
op that is not listed here mixes all.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.fx import Node

from ampfx._torch.tensors import tree_leaves
from ampfx.kernels.layers.activation import ACTIVATION
from ampfx.kernels.layers.linear import Layer, linear, linear_layers
from ampfx.kernels.layers.norm import norm
from ampfx.kernels.layers.rotation import ROTATION
from ampfx.passes._node_info import info, is_tensor, tensor_inputs
from ampfx.passes._patterns import TRANSPOSES, arguments, moved_dims
from ampfx.passes.padding._grids import sizes_in
from ampfx.rules._catalog import Kind

Dims = list[tuple[Node, list[Any]]]
EXPANDS = ("expand", "expand_as", "broadcast_to")
_POINTWISE = (
    *("dropout", "alpha_dropout", "contiguous", "clone", "detach", "where", "masked_fill", "isfinite", "floor_divide"),
    *("long", "int", "bool", "double", "gelu", "silu", "leaky_relu", "softplus", "hardswish", "log_sigmoid"),
    *("__and__", "__or__", "__xor__", "__invert__"),
)
_ALONG = {
    **dict.fromkeys(("softmax", "log_softmax", "cumsum", "cumprod", "flip", "narrow", "gather", "scatter"), (1, None)),
    **dict.fromkeys(("sort", "argsort", "glu"), (1, -1)),
    "topk": (2, -1),
    "chunk": (2, 0),
    "split": (2, 0),
    "cat": (1, 0),
    "normalize": (2, 1),
    **dict.fromkeys(("roll", "repeat_interleave", "norm", "linalg_vector_norm", "linalg_norm"), (2, None)),
    **dict.fromkeys(("sum", "mean", "amax", "amin", "max", "min", "var", "std", "logsumexp", "prod"), (1, None)),
    **dict.fromkeys(("any", "all", "argmax", "argmin", "select"), (1, None)),
    "unbind": (1, 0),
}
"""Ops that work along some dimensions, with the position of that argument and its default."""


@functools.cache
def _is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() and not name.startswith("__") else None
    overloads = [] if packet is None else [getattr(packet, each) for each in packet.overloads()]
    return name in _POINTWISE or any(torch.Tag.pointwise in each.tags for each in overloads)


def rows_of_layer(node: Node) -> list[Node]:
    """If it is a linear layer or a norm, its operands that have a row for each token."""
    name = info(node).op.name
    if node.target in (linear, linear_layers):
        layers: Any = [node.args[1]] if node.target is linear else node.args[1]
        return [node.args[0], *(each.down for each in (Layer(*own) for own in layers) if each.is_projected)]  # type: ignore[list-item]
    if node.target is norm:
        return list(filter(None, node.args[:3:2]))  # type: ignore[arg-type]
    is_layer = name in ("linear", "layer_norm", "rms_norm") and node.args and _is_one_tensor(node.args[0])
    return [node.args[0]] if is_layer else []  # type: ignore[list-item]


def _is_one_tensor(node: Any) -> bool:
    return isinstance(node, Node) and isinstance(info(node).value, torch.Tensor)


def dims_of(node: Node) -> Dims:
    """An operand that is left out is mixed whole."""
    op, ndim, read = info(node).op, len(sizes_in(node)), tensor_inputs(node)
    name = op.name
    if rows := rows_of_layer(node):
        if "norm" not in name and node.target is not norm:
            return _aligned(rows, ndim, mixed=1)
        shape = node.args[5] if node.target is norm else arguments(node, input=None, normalized_shape=None)[1]
        return _aligned(rows, ndim, mixed=len(tree_leaves(shape)))
    if node.target is ROTATION or node.target is ACTIVATION:
        return _aligned(list(filter(is_tensor, node.all_input_nodes)), ndim, mixed=1)
    if op.is_extension or not read:
        return []
    if name in ("matmul", "mm", "bmm", "addmm", "baddbmm", "einsum"):
        return _product(node, name, ndim)
    is_binary = name in ("max", "min") and len(read) > 1
    if name in _ALONG and not is_binary:
        return _along(node, name, read, ndim)
    if op.kind is Kind.CAST or _is_pointwise(name) or is_binary or name in EXPANDS:
        return _aligned(read, ndim)
    if name in (*TRANSPOSES, "t", "T", "mT") and (order := moved_dims(node)) is not None:
        return [(read[0], [order.index(dim) for dim in range(ndim)])]
    if name == "stack" and type(added := arguments(node, tensors=None, dim=0)[1]) is int:
        return [(each, [dim for dim in range(ndim) if dim != added % ndim]) for each in read]
    if name == "pad":
        return _aligned(read, ndim, mixed=len(arguments(node, input=None, pad=None)[1]) // 2)
    if name == "one_hot":
        return [(read[0], list(range(ndim - 1)))]
    return []


def _aligned(operands: list[Node], ndim: int, mixed: int = 0) -> Dims:
    """As in broadcasting, but for this many last dimensions."""
    return [
        (each, [dim if dim < ndim - mixed else None for dim in range(ndim - len(sizes_in(each)), ndim)])
        for each in operands
    ]


def _along(node: Node, name: str, read: list[Node], ndim: int) -> Dims:
    at, default = _ALONG[name]
    given = node.args[at] if at < len(node.args) else node.kwargs.get("dim", node.kwargs.get("dims", default))
    dims = tree_leaves(given)
    read = [each for each in read if name != "cat" or sizes_in(each) != (0,)]  # A cache begins so.
    if name == "cat" and [*map(sizes_in, read)] == [sizes_in(node)]:
        return _aligned(read, ndim)
    before = len(sizes_in(read[0])) if read else 0
    if "axis" in node.kwargs or not (before and dims and all(type(each) is int for each in dims)):
        return []
    mixed, result = {each % before for each in dims}, sizes_in(node)
    kept = [dim for dim in range(before) if dim not in mixed]
    if ndim not in (before, len(kept)):
        return []
    places = [None if dim in mixed else dim if ndim == before else kept.index(dim) for dim in range(before)]
    # An index may have fewer rows than the tensor that it reads.
    return [
        (each, places)
        for each in read
        if len(own := sizes_in(each)) == before and all(own[dim] == result[places[dim]] for dim in kept)  # type: ignore[index]
    ]


def _product(node: Node, name: str, ndim: int) -> Dims:
    if name == "einsum":
        equation, *factors = tree_leaves(node.args)
        inputs, arrow, output = str(equation).replace(" ", "").partition("->")
        terms = inputs.split(",")
        if not arrow or "." in inputs or len(terms) != len(factors) or any(len(set(t)) < len(t) for t in terms):
            return []
        return [
            (each, [output.index(letter) if letter in output else letter for letter in term])
            for each, term in zip(factors, terms, strict=True)
        ]
    has_bias = "add" in name
    factors = list(node.args[has_bias : has_bias + 2])
    if len(factors) < 2 or not all(_is_one_tensor(each) and len(sizes_in(each)) > 1 for each in factors):
        return []
    one, other = factors[::-1] if info(node).function.__name__ == "__rmatmul__" else factors
    *found, (_, left), (_, right) = _aligned([*node.args[:has_bias], one, other], ndim)  # type: ignore[list-item]
    return [*found, (one, [*left[:-1], "k"]), (other, [*right[:-2], "k", right[-1]])]


def full_index(index: Any, ndim: int) -> list[Any]:
    """An index without an ellipsis, and with an entry for each dimension."""
    entries: list[Any] = list(index) if isinstance(index, tuple) else [index]
    at = entries.index(...) if ... in entries else len(entries)
    entries[at : at + 1] = [slice(None)] * (ndim - sum(each is not None and each is not ... for each in entries))
    return entries


def index_by_dim(node: Node) -> tuple[list[Any], list[int | None]] | None:
    """For `x[index]`, the entry for each dimension of `x` and its place in the result. None if entries span several."""
    entries = full_index(node.args[1], len(sizes_in(node.all_input_nodes[0])))
    is_mask = (_is_one_tensor(each) and info(each).value.dtype in (torch.bool, torch.uint8) for each in entries)
    if any(is_mask) or any(isinstance(each, (list, bool)) for each in entries):
        return None
    places: list[int | None] = []
    made = 0
    for entry in entries:
        places += [] if entry is None else [made if isinstance(entry, slice) else None]
        made += entry is None or isinstance(entry, slice)
    return [each for each in entries if each is not None], places
