"""On a GPU, pads the sides of a large matmul that are no multiples of 8. Results keep their shapes.

    y = linear(x16, w.to(bfloat16))      ->      y = linear(x16, Layer(w, multiple=8))
    s = a16 @ b16                        ->      s = padded_matmul(a16, b16, 8)

A weight is padded as it is cast. Logits go to their loss as they lie, and their gradient comes back padded.
"""

from __future__ import annotations

import math

from torch.fx import GraphModule, Node

from ampfx._dtypes import HALF
from ampfx.kernels.layers.linear._padding import padded_matmul
from ampfx.passes._aliases import hides_effects, is_written, may_alias
from ampfx.passes._node_info import info, planned
from ampfx.passes._patterns import (
    changes_dtype_only,
    is_dense_float,
    keeps_last_dim,
    may_rewrite,
    name_of,
    operands,
    shape_of,
)
from ampfx.passes._rewrite import begin_rewrite
from ampfx.passes.linear._node import linear_of, set_fields
from ampfx.rules._substitutes import PAD_MATMULS, padding_multiple

_NARROWEST = 256
_REMARK = "its sides are padded for the fast kernels"


def pad_matmuls(graph: GraphModule) -> None:
    for node in list(graph.graph.nodes):
        found, own = linear_of(node), info(node)
        if found is not None:
            multiple = padding_multiple(own.policy, planned(node), math.prod(shape_of(node)[:-1]), *found.values.sides)
            if multiple > 1:
                is_strided = not is_written(node) and _takes_any_strides(node)
                set_fields(found.changed(multiple=multiple, may_be_strided=is_strided), PAD_MATMULS, _REMARK)
        elif name_of(node) in ("matmul", "bmm") and may_rewrite(node, PAD_MATMULS) and own.decision.dtype in HALF:
            _pad_batches(node)


def _pad_batches(node: Node) -> None:
    pair = operands(node, name_of(node))
    if pair is None or not all(is_dense_float(each) and planned(each).ndim > 1 for each in pair):
        return
    rows, sides = math.prod(shape_of(node)[:-1]), planned(pair[1]).shape[-2:]
    # Both factors and the result are copied, which pays only if each matrix is large in both directions.
    multiple = (
        padding_multiple(info(node).policy, planned(node), rows, *sides)
        if min(*shape_of(pair[0])[-2:], shape_of(node)[-1]) >= _NARROWEST
        else 1
    )
    rewrite = begin_rewrite(PAD_MATMULS, [node]) if multiple > 1 else None
    if rewrite is not None:
        rewrite.commit(rewrite.add(padded_matmul, *pair, multiple, like=node, remark=_REMARK), saves_result=False)


def _takes_any_strides(node: Node) -> bool:
    """Whether all that reads a value makes a new tensor, or a view that rows with gaps between them allow."""
    for user in node.users:
        if user.op == "output":
            fits = info(node).is_deferred
        elif may_alias(user, node):
            fits = (keeps_last_dim(user) or changes_dtype_only(user)) and _takes_any_strides(user)
        else:
            fits = not hides_effects(user) and not info(user).op.is_extension
        if not fits:
            return False
    return True
