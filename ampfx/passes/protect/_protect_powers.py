"""In fp16, keeps in fp32 a small matmul that reads squares, which have twice the range of what was squared.

mel = filters @ (re**2 + im**2)      # a power spectrum passes 65,504 at ordinary loudness
"""

from __future__ import annotations

from torch.fx import GraphModule, Node

from ampfx._dtypes import FP16
from ampfx.passes._node_info import info, is_view, planned, tensor_inputs
from ampfx.passes._patterns import arguments, is_number
from ampfx.passes.protect._pins import pin
from ampfx.rules import _lists
from ampfx.rules._provenance import is_filter

_REACH = 6


def protect_powers(graph: GraphModule) -> None:
    for node in graph.graph.nodes:
        if info(node).op.name in _lists.MATRIX_PRODUCTS and info(node).policy.half is FP16:
            factors = tensor_inputs(node)
            has_filter = any(planned(each).ndim == 2 and is_filter(planned(each)) for each in factors)
            if has_filter and any(_is_power(each, _REACH) for each in factors):
                pin(node, "it reads squares, which can be beyond fp16's range")


def _is_power(node: Node, reach: int) -> bool:
    op, sources = info(node).op, tensor_inputs(node)
    if op.name == "pow":
        exponent = arguments(node, input=None, exponent=None)[1]
        return is_number(exponent) and exponent >= 2
    if op.name == "square" or (op.name == "mul" and len(node.args) == 2 and node.args[0] is node.args[1]):
        return True
    passes_on = is_view(node) or op.keeps_numbers or op.name in ("add", "sum", "clamp", "to", "float")
    return bool(reach) and passes_on and any(_is_power(each, reach - 1) for each in sources)
