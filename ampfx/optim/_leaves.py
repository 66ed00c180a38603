"""Finds the leaves whose gradients a backward will write."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch


@dataclasses.dataclass
class BackwardLeaves:
    """What a backward from some tensors will write to."""

    leaves: list[torch.Tensor]
    complete: bool
    """No custom Function lies on the way. One may run a backward of its own, to leaves that the graph does not show."""
    has_reentrant_checkpoint: bool


def leaves_of(outputs: Iterable[torch.Tensor]) -> BackwardLeaves:
    reached = BackwardLeaves([], complete=True, has_reentrant_checkpoint=False)
    stack: list[Any] = []
    for output in outputs:
        if output.grad_fn is not None:
            stack.append(output.grad_fn)
        elif output.requires_grad:
            reached.leaves.append(output)
    seen = set(stack)
    while stack:
        node = stack.pop()
        edges = node.next_functions
        if not edges and hasattr(node, "variable"):
            reached.leaves.append(node.variable)
        elif isinstance(node, torch.autograd.function.BackwardCFunction):
            reached.complete = False
            reached.has_reentrant_checkpoint |= "Checkpoint" in type(node).__name__
        for child, _ in edges:
            if child is not None and child not in seen:
                seen.add(child)
                stack.append(child)
    return reached
