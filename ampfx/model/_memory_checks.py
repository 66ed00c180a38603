"""Warns if `activation_memory` or `lazy_logits` has not done what it was asked to."""

from __future__ import annotations

import itertools

import torch

from ampfx._errors import Notices
from ampfx.capture._call import Call
from ampfx.capture._saved_activations import share_kept

_SLACK = 0.05
_MANY_LOGITS = 1 << 20


def check_lazy_logits(notices: Notices, call: Call, outputs: list[torch.Tensor]) -> None:
    if not call.fused_heads:
        is_large = any(each.numel() >= _MANY_LOGITS for each in outputs)
        (notices.once if is_large else notices.note)(
            "lazy" if is_large else "small lazy",
            "lazy_logits has had no effect. It needs the last linear layer and its cross-entropy in one graph, and "
            "nothing else there to read the logits. Have the model compute the loss, as by passing it the labels.",
        )


def check_share(
    share: float, notices: Notices, call: Call, model: torch.nn.Module, outputs: list[torch.Tensor]
) -> None:
    state = itertools.chain(model.parameters(), model.buffers())
    kept, outside = share_kept(outputs, call.first_number, call.graph_runs, state)
    if kept > share + _SLACK:
        why = "the rest are what recomputation starts from"
        if outside > _SLACK:
            why = f"{outside:.0%} are saved outside a graph, where nothing is recomputed"
        notices.once(
            "activation memory",
            f"activation_memory={share:g} was asked for, but the model keeps {kept:.0%} of its saved activations: "
            f"{why}. For less, use a smaller batch and accumulate gradients.",
        )
