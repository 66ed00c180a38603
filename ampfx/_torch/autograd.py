"""Autograd's engine, nodes and saved-tensor hooks."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.module_tracker import ModuleTracker

from ampfx._torch import private

forward_ad_enabled: Callable[[], bool] = private("_C._is_fwd_grad_enabled")
profiled_as = private("_C._profiler._RecordFunctionFast")  # A tenth of the cost of `record_function`.
next_node_number: Callable[[], int] = private("_C._autograd._get_sequence_nr")
top_saved_tensor_hooks: Callable[[bool], Any] = private("_C._autograd._top_saved_tensors_default_hooks")
keeps_graph: Callable[[], bool] = private("_C._autograd._get_current_graph_task_keep_graph")
_TRACKER = ModuleTracker()


def in_function_forward() -> bool:
    """Whether the caller is inside the forward of a custom autograd Function, such as a reentrant checkpoint."""
    return not (forward_ad_enabled() or torch.is_inference_mode_enabled())


def in_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def in_backward() -> bool:
    return bool(_TRACKER.is_bw)


def backward_returns_gradients() -> bool:
    """Whether the running backward is that of `autograd.grad`, or names its inputs."""
    return not torch.autograd._is_checkpoint_valid()  # type: ignore[no-untyped-call]


def in_reentrant_backward() -> bool:
    """Whether a backward is running model code again, and not for a non-reentrant checkpoint."""
    hooks = top_saved_tensor_hooks(False)
    is_recomputation = hooks is not None and getattr(hooks[1], "__qualname__", "").startswith("_recomputation_hook.")
    return in_backward() and not is_recomputation


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass: run `callback` at its end, after DDP's and FSDP's own callbacks."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(callback))


def is_checkpoint_hook(unpack: object) -> bool:
    """Whether this saved-tensor hook recomputes a non-reentrant checkpoint."""
    return getattr(unpack, "__qualname__", "").startswith("_checkpoint_hook.")


def only_accumulates(leaves: Sequence[Any], reader: Any) -> list[bool]:
    """Whether all that the running backward will do with a node's gradient for each leaf is to add it to its own."""
    grads = [leaf.grad if leaf.is_leaf else None for leaf in leaves]
    if not [grad for grad in grads if grad is not None]:
        return [False] * len(leaves)
    nodes = {id(getattr(node, "variable", None)): node for node, _ in reader.next_functions}
    will_run = torch._C._will_engine_execute_node  # type: ignore[attr-defined]
    try:
        return [
            type(grad) is torch.Tensor
            and not grad.is_sparse
            and grad.dtype is leaf.dtype
            and grad.is_contiguous()
            and not (leaf._backward_hooks or leaf._post_accumulate_grad_hooks)
            and id(leaf) in nodes
            and will_run(nodes[id(leaf)])
            for leaf, grad in zip(leaves, grads, strict=True)
        ]
    except RuntimeError:  # `autograd.grad` is to return one.
        return [False] * len(leaves)


def hooks_of(*tensors: torch.Tensor) -> list[Any]:
    """Those of `register_hook` and `register_post_accumulate_grad_hook`."""
    tables = [table for each in tensors for table in (each._backward_hooks, each._post_accumulate_grad_hooks) if table]
    return [hook for table in tables for hook in table.values()]


def take_over_hooks(tensor: torch.Tensor) -> dict[int, Any]:
    """The dictionary that `register_hook` will fill, for a new result of an op. Autograd will not call those hooks."""
    tensor._backward_hooks = collections.OrderedDict()
    return tensor._backward_hooks


@functools.cache
def _saved_names(kind: Any) -> tuple[str, ...]:
    return tuple(name for name in dir(kind) if name.startswith("_raw_saved_"))


def saved_by(node: Any) -> list[Any]:
    """What a node keeps for backward: tensors, or what a hook has packed them into. It unpacks nothing."""
    found: list[Any] = []
    for name in _saved_names(node.__class__):
        with contextlib.suppress(RuntimeError):  # A backward has freed them.
            saved = getattr(node, name)
            found += [each.data for each in (saved if isinstance(saved, tuple) else (saved,)) if each is not None]
    return found
