"""Runs a half activation as one kernel with the product that it gates, and on a GPU with the bias before it.

silu(gate) * up               ->      activation(gate, None, up, "silu")
gelu(linear(x, w, bias))      ->      activation(linear(x, w), bias, None, "gelu")
"""

from __future__ import annotations

from torch.fx import GraphModule, Node

from ampfx._dtypes import HALF
from ampfx.kernels.layers.activation import ACTIVATION, GELU, GELU_TANH, RELU
from ampfx.passes._node_info import planned
from ampfx.passes._patterns import (
    arguments,
    both_ways,
    is_dense_float,
    may_use_kernel,
    name_of,
    sole_user,
)
from ampfx.passes._rewrite import begin_rewrite
from ampfx.passes.linear._node import Linear, layer_with_bias, set_fields

_NAME = "fast_activations"


def fast_activations(graph: GraphModule) -> None:
    for node in [node for node in graph.graph.nodes if name_of(node) in ("gelu", "silu", "relu")]:
        if not may_use_kernel(node, ACTIVATION, _NAME) or planned(node).dtype not in HALF:
            continue
        name, (x, approximate) = name_of(node), arguments(node, input=None, approximate="none")
        name = {"none": GELU, "tanh": GELU_TANH}[approximate] if name == "gelu" else name
        layer = layer_with_bias(x, _NAME) if planned(node).is_cuda else None
        product = sole_user(node)
        gated = next(
            (b for a, b in both_ways(product, "mul") if a is node and b is not node and is_dense_float(b)), None
        )
        if product is None or gated is None or not _fuse([node, product], layer, gated, name):
            _fuse([node], layer, None, name)


def _fuse(parts: list[Node], layer: Linear | None, gated: Node | None, name: str) -> bool:
    rewrite = begin_rewrite(_NAME, parts)
    if rewrite is None:
        return False
    fused = ["its layer's bias"] * (layer is not None) + ["the product that it gates"] * (gated is not None)
    remark = f"one kernel with {' and '.join(fused)}" if fused else "one kernel"
    args = parts[0].all_input_nodes[0], layer and layer.layer.bias, gated, name
    is_done = rewrite.commit(rewrite.add(ACTIVATION, *args, like=parts[0], remark=remark), saves_result=name == RELU)
    if is_done and layer is not None:
        set_fields(layer.changed(bias=None), _NAME)
    return is_done
