"""Has large products with a weight multiply in FP8, and notes for each other half product why it does not.

q = linear(x16, wq.to(bfloat16))      ->      q = linear(x16, Layer(wq), Precision(fp8="tensorwise"))
"""

from __future__ import annotations

import torch
from torch.fx import GraphModule, Node

from ampfx._dtypes import HALF
from ampfx._hardware import has_fp8
from ampfx.kernels.layers.linear import Precision
from ampfx.kernels.layers.linear._fp8 import ALIGNMENT
from ampfx.passes._node_info import ENDS_MODEL, all_graphs, info, planned
from ampfx.passes._patterns import before_cast_to_half, is_dense_float, shape_of
from ampfx.passes._rewrite import begin_rewrite
from ampfx.passes.linear._node import add_linear, linear_of, set_fields, spelling_of
from ampfx.passes.linear._roles import Roles
from ampfx.rules._catalog import Kind
from ampfx.rules._marks import Feed

NARROWEST = 1024
"""Of a weight's two sides. In torchao's timings on an H100, FP8 tied with bf16 at 512, and gained from here on."""
_NAME = "lower_to_fp8"


def lower_to_fp8(graph: GraphModule) -> None:
    nodes = [node for part in all_graphs(graph) for node in part.graph.nodes]
    products = [node for node in nodes if info(node).policy.fp8 and _is_half_product(node)]
    if not products:
        return
    roles = Roles(nodes, ends_model=graph.meta.get(ENDS_MODEL, False))
    # All are judged before any is rewritten.
    for node, why_not in [(node, _why_not(node, roles)) for node in products]:
        if why_not is None and not _rewrite(node):
            why_not = "the model writes to one of its operands"
        if why_not is not None:
            info(node).aside = "; ".join(filter(None, (info(node).aside, f"not FP8: {why_not}")))


def _is_half_product(node: Node) -> bool:
    return info(node).op.kind is Kind.ALLOW and info(node).decision.dtype in HALF


def _why_not(node: Node, roles: Roles) -> str | None:
    found = spelling_of(node)
    if "attention" in info(node).op.name:
        return "it is attention"
    if found is None:
        return "it is no linear layer"
    x, weight = found[0], found[1].weight
    if not all(map(is_dense_float, (x, weight))):
        return "an operand is sparse, nested or of a subclass"
    sizes, feeds = planned(weight).shape, [info(before_cast_to_half(each)).feed for each in (x, weight)]
    if feeds[1] is not Feed.WEIGHTS or len(sizes) != 2:
        return "its second factor is no matrix of weights"
    if feeds[0] is Feed.WEIGHTS:
        return "both its factors are weights"
    if not all(isinstance(size, int) for size in sizes):
        return "its weight's size varies"
    if (role := roles.why_not(node, x)) is not None:
        return role
    if min(sizes) < NARROWEST:
        return f"it is too small to gain, with a side under {NARROWEST:,}"
    if linear_of(node, has_bias=False) is None or not all(shape_of(x)):
        return "its input is empty or broadcast"
    return None


def _rewrite(node: Node) -> bool:
    whole, policy = linear_of(node), info(node).policy
    found, spelled = whole or linear_of(node, has_bias=False), spelling_of(node)
    assert found is not None
    assert spelled is not None
    # Half of what a half cast takes, so O1 keeps it too.
    precision = Precision(not has_fp8(planned(node).device), keeps_cast=True, fp8=policy.fp8)
    multiple = ALIGNMENT if any(size % ALIGNMENT for size in found.values.sides) else 1
    found = found.changed(multiple=multiple)._replace(precision=precision)
    if whole is not None:
        return set_fields(found, _NAME) is not None
    rewrite = begin_rewrite(_NAME, [node])  # Its bias is a matrix.
    return rewrite is not None and rewrite.commit(
        rewrite.add(torch.add, add_linear(rewrite, found), spelled[1].bias), saves_result=False
    )
