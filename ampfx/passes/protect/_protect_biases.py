"""Keeps a bias of attention's scores in fp32. One that grows with the position, as ALiBi's does, needs its digits.

    scores = baddbmm(bias, q, k, alpha=a)      ->      scores = bmm(q * a, k) + bias      # a half product, an fp32 sum
    attention(q, k, v, bias.to(q.dtype))       ->      attention(q, k, v, bias)

Attention's own rule then shifts each row of the bias to a peak of 0, before it is rounded.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule, Node

from ampfx._dtypes import FP32
from ampfx.passes._node_info import info, planned
from ampfx.passes._origins import origin_of
from ampfx.passes._patterns import arguments, changes_dtype_only, is_number, name_of
from ampfx.passes._rewrite import begin_rewrite
from ampfx.passes.protect._pins import before_views, pin
from ampfx.rules import _lists
from ampfx.rules._operands import Role, map_operands
from ampfx.rules._provenance import Origin


def protect_biases(graph: GraphModule) -> None:
    for node in list(graph.graph.nodes):
        if name_of(node) in _lists.ATTENTION:
            map_operands(info(node).op, info(node).function, node.args, node.kwargs, _keep_wide)
        elif name_of(node) == "baddbmm" and origin_of(node) is Origin.DATA_BIAS:
            _split(node)


def _keep_wide(operand: Any, role: Role) -> Any:
    cast = before_views(operand) if role is Role.MASK and isinstance(operand, Node) else None
    if cast is not None and changes_dtype_only(cast) and planned(cast.args[0]).dtype is FP32:
        pin(cast, "it is a bias of attention's scores, which is shifted before it is rounded")
    return operand


def _split(node: Node) -> None:
    bias, first, second, beta, alpha = arguments(node, input=None, batch1=None, batch2=None, beta=1, alpha=1)
    is_plain = len(node.args) <= 3 and "out" not in node.kwargs and is_number(alpha) and is_number(beta) and beta
    rewrite = begin_rewrite("protect_scores", [node]) if is_plain else None
    if rewrite is not None:
        product = rewrite.add(torch.bmm, first if alpha == 1 else rewrite.add(torch.mul, first, alpha), second)
        total = rewrite.add(torch.add, product, bias, **({} if beta == 1 else {"alpha": beta}))
        rewrite.commit(total, saves_result=False)
