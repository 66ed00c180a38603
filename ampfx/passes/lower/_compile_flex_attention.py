"""On a GPU, has Inductor make FlexAttention's kernel. Run as it is, the op holds every score in fp32.

    flex_attention(q, k, v, score_mod, block_mask, ...)      ->      fused_flex_attention(q, k, v, score_mod, ...)

A library that sees that it is being traced leaves out its own `torch.compile`, and counts on the tracer's.
"""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule

from ampfx._errors import brief, is_out_of_memory
from ampfx._torch.dynamo import mark_static
from ampfx._torch.ops import flex_attention_op
from ampfx.kernels.runtime._fused_op import FIRST_USE
from ampfx.passes._node_info import info, planned
from ampfx.passes._rewrite import call_instead

_NAME = "compile_flex_attention"
_COMPILED: dict[tuple[Any, ...], Callable[..., Any] | None] = {}
"""By the code of the two mods, so that all layers share a kernel. None where it could not be compiled."""


def compile_flex_attention(graph: GraphModule) -> None:
    for node in graph.graph.nodes:
        if node.target is not flex_attention_op:
            continue
        info(node).remark = "it is attention"
        if info(node).policy.eager and planned(node.args[0]).is_cpu:
            info(node).remark = "it is attention; on a CPU it holds every score, unless the model compiles it"
        elif info(node).policy.eager:
            call_instead(node, fused_flex_attention, _NAME, "compiled by Inductor")


def fused_flex_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    score_mod: GraphModule,
    block_mask: Any,
    scale: float,
    options: dict[str, Any],
    *captured: Any,
) -> Any:
    """torch's higher-order op, compiled. `captured` are the tensors that each mod reads."""
    *blocks, mask_mod = block_mask
    # Equal code may read different constants.
    mods = [mod if mod.graph.find_nodes(op="get_attr") else mod.code for mod in (score_mod, mask_mod)]
    variant = query.device, query.dtype, *mods
    if variant not in _COMPILED:
        _COMPILED.setdefault(variant, _compiled(score_mod, mask_mod))
    kernel = _COMPILED[variant]
    if kernel is not None:
        try:
            return kernel(query, key, value, blocks, scale, dict(options), *map(tuple, captured))
        except Exception as error:  # Compilers raise many kinds.
            if is_out_of_memory(error):
                raise
            _COMPILED[variant] = None
            FIRST_USE.notices.once(
                _NAME,
                f"FlexAttention could not be compiled ({brief(error)}), so it runs unfused and holds every score in "
                "memory. See that torch.compile(flex_attention) works on this machine.",
            )
    return flex_attention_op(query, key, value, score_mod, block_mask, scale, options, *captured)


def _compiled(score_mod: GraphModule, mask_mod: GraphModule) -> Callable[..., Any]:
    score, mask = score_mod.forward, mask_mod.forward

    def attend(
        query: Any, key: Any, value: Any, blocks: Any, scale: Any, options: Any, for_score: Any, for_mask: Any
    ) -> Any:
        for tensor in (query, key, value):  # The kernel is made for one number of heads and one width.
            mark_static(tensor, -3)
            mark_static(tensor, -1)
        block_mask = *blocks, lambda *indices: mask(*indices, *for_mask)
        return flex_attention_op(
            query, key, value, lambda *scored: score(*scored, *for_score), block_mask, scale, options
        )

    # Dynamo limits the graphs of each code object, so each pair of mods gets its own.
    own = types.FunctionType(attend.__code__.replace(), globals(), closure=attend.__closure__)
    return torch.compile(own, fullgraph=True)
