"""Has a norm on the way to a matmul give a half result. Its arithmetic stays fp32.

    h = layer_norm(x.to(float32), ...)       # fp32
    y = linear(h.to(bfloat16), w) + h        # fp32      ->      h = layer_norm(x, ...)      # bf16
                                                                 y = linear(h, w) + h        # bf16

An fp32 input, such as O1's residual stream, gets a half result only if nothing but matmuls would read it. A result that
a loss, an output or another op in fp32 reads stays fp32. The pass marks the norm, and `plan` gives it the dtype.
"""

from __future__ import annotations

import torch
from torch.fx import GraphModule, Node

from ampfx._dtypes import FP32, HALF, MOST_HALF_SUMS
from ampfx.passes._node_info import Narrowing, info, is_view, planned, tensor_inputs
from ampfx.passes._origins import origin_of
from ampfx.passes._patterns import arguments, changes_dtype_only, is_dense_float, may_rewrite, name_of
from ampfx.rules import _lists
from ampfx.rules._catalog import Kind
from ampfx.rules._provenance import Origin

_REACH = 8


def narrow_norms(graph: GraphModule) -> None:
    for node in graph.graph.nodes:
        if (
            name_of(node) not in _lists.NORMS
            or not may_rewrite(node, "narrow_norms")
            or not info(node).depends_on_parameter
        ):
            continue
        readers = _readers(node)
        if not readers or not all(map(is_dense_float, tensor_inputs(node))):
            continue
        if len(readers) <= MOST_HALF_SUMS and all(map(_reads_half, readers)):
            info(node).narrowing = Narrowing.ALWAYS
        elif all(_reads_half(reader) or _follows(reader) for reader in readers) and _reaches_matmul(node, _REACH):
            info(node).narrowing = Narrowing.IF_INPUT_IS_HALF
        if name_of(node) == "rms_norm" and info(node).narrowing:
            *others, eps = arguments(node, input=None, normalized_shape=None, weight=None, eps=None)
            node.args, node.kwargs = (*others, torch.finfo(FP32).eps if eps is None else eps), {}  # Not half's epsilon.


def _readers(node: Node) -> list[Node]:
    users = [user for user in node.users if node in tensor_inputs(user) and info(user).op.name != "size"]
    return [reader for user in users for reader in (_readers(user) if is_view(user) else [user])]


def _reads_half(node: Node) -> bool:
    if changes_dtype_only(node):
        return planned(node).dtype in HALF and may_rewrite(node, "narrow_norms")
    return info(node).op.kind is Kind.ALLOW and may_rewrite(node, "narrow_norms") and origin_of(node) is Origin.MODEL


def _follows(node: Node) -> bool:
    """Whether an op is content with half, or is another norm."""
    is_safe = info(node).op.kind in (Kind.FOLLOW, Kind.PROMOTE, Kind.BATCHNORM) or name_of(node) in _lists.NORMS
    return is_safe and may_rewrite(node, "narrow_norms")


def _reaches_matmul(node: Node, reach: int) -> bool:
    readers = _readers(node) if reach else []
    return any(map(_reads_half, readers)) or any(_follows(n) and _reaches_matmul(n, reach - 1) for n in readers)
