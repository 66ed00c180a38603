"""On CUDA, moves the cast of a large fp32 weight into its linear layer.

    y = linear(x16, w.to(bfloat16))      ->      y = cast_linear(x16, w)

Backward then keeps no half copy of the weight, and its matmul writes the gradient in fp32, with no pass to widen it.
"""

from __future__ import annotations

import math

from torch.fx import GraphModule, Node

from ampfx._dtypes import FP32, HALF
from ampfx.kernels.layers._cast_linear import cast_linear
from ampfx.passes._node_info import info, is_added_cast, planned
from ampfx.passes._patterns import arguments, is_dense_float, name_of, shape_of
from ampfx.passes._rewrite import begin_rewrite
from ampfx.rules._marks import Feed

_NAME = "fuse_weight_casts"
_FEWEST_WEIGHTS = 1 << 20
"""With fewer, the layer's Python takes longer than the pass that it saves. A compiled graph has none."""


def fuse_weight_casts(graph: GraphModule) -> None:
    for node in list(graph.graph.nodes):
        name, policy = name_of(node), info(node).policy
        if info(node).fp8 is not None:
            continue
        if name == "linear":
            x, cast, bias = arguments(node, input=None, weight=None, bias=None)
        elif name == "addmm" and len(node.args) == 3 and not node.kwargs:
            bias, x, cast = node.args
        else:
            continue
        # A checkpoint drops the cast too, and can stop before torch's own matmul.
        if policy.activation_memory < 1 or info(node).decision.fp32_inside or not _is_cast_weight(cast):
            continue
        is_large = policy.compiled or math.prod(shape_of(cast)) >= _FEWEST_WEIGHTS
        if not (is_large and is_dense_float(x) and (bias is None or shape_of(bias) == shape_of(node)[-1:])):
            continue
        rewrite = begin_rewrite(_NAME, [cast, node])
        if rewrite is not None:
            remark = "it keeps no cast of its weight, and writes that gradient in fp32"
            operands, fake = (x, cast.args[0], bias), lambda *args, node=node, **kwargs: planned(node)
            fused = rewrite.add(
                cast_linear, *operands, is_transposed=name == "addmm", like=node, remark=remark, fake=fake
            )
            rewrite.commit(fused, saves_result=False)


def _is_cast_weight(node: object) -> bool:
    if not (isinstance(node, Node) and is_added_cast(node) and planned(node).dtype in HALF):
        return False
    weight = planned(node.args[0])
    is_input = node.all_input_nodes[0].op == "placeholder" and info(node.all_input_nodes[0]).feed is Feed.WEIGHTS
    return bool(is_input and weight.dtype is FP32 and weight.is_cuda and weight.ndim == 2)
