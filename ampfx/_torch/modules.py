"""Modules, their wrappers, and optimizers."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable
from types import CodeType, FrameType
from typing import Any

import torch
import torch._dynamo
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.parallel import DistributedDataParallel

__all__ = ["BatchNorm"]

_OPTIMIZERS: Any = sys.modules[torch.optim.Optimizer.__module__]


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    return module._parameters


def own_buffers(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


def is_compiled_in_place(module: torch.nn.Module) -> bool:
    """Whether `module.compile()` was called."""
    return module._compiled_call_impl is not None


def own_modules(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


def parameters_in(modules: Iterable[torch.nn.Module]) -> list[torch.Tensor]:
    """Their own, with repeats."""
    return [param for module in modules for param in module._parameters.values() if param is not None]


def backward_hooks(modules: Iterable[torch.nn.Module]) -> list[Any]:
    """The hooks that see the gradients of these modules' inputs or outputs."""
    tables = [table for each in modules for table in (each._backward_hooks, each._backward_pre_hooks) if table]
    return [hook for table in tables for hook in table.values()]


def global_backward_hooks() -> list[Any]:
    home = torch.nn.modules.module
    return [*home._global_backward_hooks.values(), *home._global_backward_pre_hooks.values()]


def has_forward_pre_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_pre_hooks)


COMPILED_CALL = "_compiled_call_impl"
REPLICATE = "_replicate_for_data_parallel"


def unwrap_model(model: torch.nn.Module) -> torch.nn.Module:
    """The model inside DDP, DataParallel and torch.compile wrappers."""
    while True:
        if isinstance(model, torch._dynamo.OptimizedModule):
            model = model._orig_mod
        elif isinstance(model, (DistributedDataParallel, torch.nn.DataParallel)):
            model = model.module
        else:
            return model


def place_step_hooks(
    optimizer: Any, last_before: Callable[..., Any], first_after: Callable[..., Any] | None = None
) -> None:
    """Make hooks the closest to an optimizer's own step, on either side of it."""
    for table, hook, last in (
        (optimizer._optimizer_step_pre_hooks, last_before, True),
        (optimizer._optimizer_step_post_hooks, first_after, False),
    ):
        if hook is not None:
            table["ampfx"] = hook
            table.move_to_end("ampfx", last=last)


def step_without_hooks(optimizer: Any) -> Callable[..., Any]:
    """The `step` of an optimizer's class, as it was before torch made it run hooks."""
    return type(optimizer).step.__wrapped__  # type: ignore[no-any-return]


def runs_step_hooks(optimizer: object) -> bool:
    """Whether `optimizer.step` calls step hooks. A wrapper that skips `Optimizer.__init__` does not."""
    hooked = getattr(getattr(type(optimizer), "step", None), "hooked", False)
    return hooked and "_optimizer_step_pre_hooks" in vars(optimizer)


def runs_load_hooks(optimizer: object) -> bool:
    return "_optimizer_load_state_dict_pre_hooks" in vars(optimizer)


def step_hooks(optimizer: Any) -> tuple[list[Callable[..., Any]], list[Callable[..., Any]]]:
    """The hooks that run before and after an optimizer's step, in torch's order."""
    return (
        [*_OPTIMIZERS._global_optimizer_pre_hooks.values(), *optimizer._optimizer_step_pre_hooks.values()],
        [*optimizer._optimizer_step_post_hooks.values(), *_OPTIMIZERS._global_optimizer_post_hooks.values()],
    )


def has_own_step(optimizer: object) -> bool:
    """Whether something other than a scheduler has replaced `step` on this instance."""
    step = vars(optimizer).get("step")
    return step is not None and getattr(step, "__code__", None) is not _scheduler_step_code()


@functools.cache
def _scheduler_step_code() -> CodeType:
    optimizer = torch.optim.SGD([torch.zeros((), device="cpu")])
    torch.optim.lr_scheduler.ConstantLR(optimizer)
    return optimizer.step.__code__


def count_as_stepped(optimizer: Any) -> None:
    """Tell schedulers that the optimizer has had its step."""
    optimizer._opt_called = True


def is_fully_sharded(module: torch.nn.Module) -> bool:
    return hasattr(module, "_get_fsdp_state")


def running_ddp() -> DistributedDataParallel | None:
    """The DDP wrapper whose forward is running."""
    return DistributedDataParallel._active_ddp_module


def has_stale_buckets(wrapper: Any) -> bool:
    """Whether a weight's dtype has changed since DDP wrapped it. DDP's hook on its gradient is then gone."""
    buckets = wrapper.reducer._get_zeros_like_grad_buckets()
    return any(param.dtype is not bucket.buffer().dtype for bucket in buckets for param in bucket.parameters())


def module_being_called(frame: FrameType) -> torch.nn.Module | None:
    """The module whose `__call__` this frame is part of."""
    is_call = frame.f_code.co_name in ("_call_impl", "inner") and frame.f_globals is vars(torch.nn.modules.module)
    return frame.f_locals.get("self") if is_call else None
