"""Has attention run within each packed sequence, where a batch's mask turns out to say no more than that."""

from __future__ import annotations

from typing import Any

from torch.fx import Node

from ampfx.kernels.layers.attention._by_hand import attention_by_hand
from ampfx.kernels.layers.packing import FIRST, SECOND
from ampfx.kernels.layers.packing._attention import attention_by_sequence, flash_by_sequence, pays_by_sequence
from ampfx.passes._node_info import info, planned
from ampfx.passes._patterns import arguments
from ampfx.passes.padding._analysis import ATTENTION_ARGUMENTS, Analysis, Reading
from ampfx.passes.padding._data import Data
from ampfx.passes.padding._grids import sizes_in

_HEADS = ((FIRST,), (), (SECOND,), ()), ((), (), (FIRST,), ())
"""The factors of (batch, head, length, width), also for a batch of one."""


def runs_by_sequence(analysis: Analysis, node: Node) -> bool:
    """Whether this is a self-attention whose mask is all data, and for which there is such a kernel."""
    if node not in analysis.packed or analysis.needs[node][0].reading is not Reading.ATTENDS:
        return False
    *tensors, mask, _, is_causal = arguments(node, **ATTENTION_ARGUMENTS)
    own = analysis.grids[node][0]
    for tensor in tensors:
        (grid, *others), sizes = analysis.grids.get(tensor, [own, own]), sizes_in(tensor)
        is_alike = grid.tokens.root is own.tokens.root and grid.is_whole and grid.factors == own.factors
        if others or not (is_alike and grid.factors in _HEADS and (grid.factors[0] or sizes[0] == 1)):
            return False
    heads = {sizes_in(each)[1] for each in tensors}
    if is_causal is not False or not isinstance(analysis.finder.way_to(mask, node), Data):
        return False
    options = {"is_by_hand": node.target is attention_by_hand, "is_compiled": info(node).policy.compiled}
    is_ordinary = len(heads) == 1 or node.kwargs.get("enable_gqa", False)
    return bool(is_ordinary) and pays_by_sequence(planned(tensors[0]), planned(tensors[2]), **options)


def call_by_sequence(
    node: Node, tensors: list[Node], lengths: Node, places: Node, dropout_p: Any, is_causal: bool, needs_zeros: bool
) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """The function and the arguments that take the place of this attention's."""
    if planned(node).is_cpu:
        options: dict[str, Any] = {name: node.kwargs[name] for name in ("scale", "enable_gqa") if name in node.kwargs}
        return (
            attention_by_sequence,
            (*tensors, lengths, dropout_p, is_causal, node.target is attention_by_hand),
            options,
        )
    return (
        flash_by_sequence,
        (*tensors, lengths, places, dropout_p, is_causal, node.kwargs.get("scale"), needs_zeros),
        {},
    )
