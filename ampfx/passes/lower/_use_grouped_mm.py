"""Puts torch's grouped matmul in the place of a library's loop over experts, where the plan has made it bf16.

    y = library.grouped_mm_fallback(x16, w.to(bfloat16), offs)      ->      y = _grouped_mm(x16, w.to(bfloat16), offs)

The library took the loop while it was traced, because it saw an fp32 weight. The loop waits for the device.
"""

from __future__ import annotations

import torch
from torch.fx import GraphModule

from ampfx import _hardware
from ampfx._dtypes import BF16
from ampfx._torch.ops import grouped_mm
from ampfx.passes._node_info import info, planned
from ampfx.passes._patterns import arguments, is_contiguous, may_rewrite, name_of, shape_of
from ampfx.passes._rewrite import call_instead
from ampfx.rules._catalog import is_stand_in

_NAME = "use_grouped_mm"
_ALIGNMENT = 8  # Elements: its kernels need rows of a multiple of 16 bytes.


def use_grouped_mm(graph: GraphModule) -> None:
    for node in graph.graph.nodes:
        if not (name_of(node) == "grouped_mm" and is_stand_in(node.target) and may_rewrite(node, _NAME)):
            continue
        x, weight, offsets = arguments(node, input=None, weight=None, offs=None)
        is_aligned = is_contiguous(x) and all(size % _ALIGNMENT == 0 for size in shape_of(weight)[1:])
        has_kernel = info(node).decision.dtype is BF16 and _hardware.is_native(planned(x).device, BF16)
        if has_kernel and is_aligned and planned(offsets).dtype is torch.int32:
            node.args, node.kwargs = (x, weight, offsets), {}
            call_instead(node, grouped_mm, _NAME, "one grouped matmul, in the place of a loop")
