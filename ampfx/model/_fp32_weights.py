"""`ampfx.fp32_weights`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from ampfx._dtypes import CASTABLE, FP32
from ampfx._errors import UsageError
from ampfx._interrupts import uninterrupted
from ampfx._torch.modes import no_grad_no_modes
from ampfx._torch.tensors import swap_data
from ampfx.masters._edits import detectors_of
from ampfx.masters._master_weight import MasterWeight, master_of, set_grad
from ampfx.model._model_state import ModelState
from ampfx.model._module_state import ModuleState, state_of
from ampfx.model._transform import root_of
from ampfx.model._weights import NewWeights, set_data
from ampfx.optim._ranks import is_inside_ddp, replicas_of


@contextlib.contextmanager
def fp32_weights(model: torch.nn.Module) -> Iterator[None]:
    """Context manager: inside it, each parameter is its exact fp32 master, as the same object.

    It is for code that edits or clones weights, such as merging LoRA, SAM or a schedule-free optimizer's `eval()`. On
    leaving, also by an exception, whatever the model then holds is halved again and keeps its low bits. It nests, and
    does nothing at O0 and O1.
    """
    root = root_of(model, "fp32_weights")
    states = [state for state in map(state_of, root.modules()) if state is not None and not state.is_in_fp32_weights]
    with contextlib.ExitStack() as blocks:
        for owner in dict.fromkeys(state.model for state in states if state.model.options.half_weights):
            blocks.callback(_Widened([state for state in states if state.model is owner]).halve)
        yield


class _Widened:
    """The modules of one transformed model, while their weights are fp32."""

    @uninterrupted
    @no_grad_no_modes
    def __init__(self, states: list[ModuleState]) -> None:
        self._model: ModelState = states[0].model
        self._model.adopt_half_weights()
        self._states = states
        # A tied weight is in several modules, and a module may be taken out of the model inside the block.
        self._modules = torch.nn.ModuleList(state.module for state in states)
        self._before = {id(param): param for param in self._modules.parameters()}
        self._masters = [master for master in map(master_of, self._before.values()) if master is not None]
        for detector in detectors_of(self._masters):
            detector.look()
        values = [master.value() for master in self._masters]  # Running out of memory here changes nothing.
        self._halves: list[tuple[MasterWeight, torch.nn.Parameter]] = []
        is_pinned = any(master.is_replayed or replicas_of(master) for master in self._masters)
        if is_pinned or _may_be_inside_ddp(self._model, self._modules):
            self._set_aside(values)
        else:
            for master, value in zip(self._masters, values, strict=True):
                set_data(master.param, value)
                master.low_bits = None
        for state in states:
            state.is_in_fp32_weights = True

    def _set_aside(self, values: list[torch.Tensor]) -> None:
        """DDP's hooks and a CUDA graph's addresses must stay. So the half weights wait in other objects."""
        for master, value in zip(self._masters, values, strict=True):
            other, grad = torch.nn.Parameter(value, master.param.requires_grad), master.param.grad
            other.grad, master.param.grad = None if grad is None else grad.float(), None
            swap_data(master.param, other)
            self._halves.append((master, other))
        self._model.ddp_cannot_reduce = True

    @uninterrupted
    @no_grad_no_modes
    def halve(self) -> None:
        for state in self._states:
            state.is_in_fp32_weights = False
        self._model.ddp_cannot_reduce = False
        if not any(state.attached for state in self._states):  # It was restored, or transformed anew.
            return
        resized = [master.param for master, half in self._halves if master.param.shape != half.shape]
        for master, other in self._halves:
            if master.param.shape == other.shape:
                swap_data(master.param, other)
                master.assign(other)
                set_grad(master.param.requires_grad_(other.requires_grad), other.grad)
        self._attach_new_modules()
        halved = {id(master.param) for master in self._masters}
        chosen = {
            id(param)
            for param in self._modules.parameters()
            if (id(param) in halved and param.dtype is FP32)
            or (id(param) not in self._before and param.dtype in CASTABLE)
        }
        kept = [module for module in self._modules.modules() if (own := state_of(module)) and own.fp32_reason]
        weights = NewWeights(self._modules, self._model.options, set(kept), only=chosen, halved_before=halved)
        for master in weights.write():
            self._model.watch(master)
        if resized:
            raise UsageError(
                f"A weight that DDP or a CUDA graph holds must keep its shape, but one became "
                f"{tuple(resized[0].shape)}. Wrap or capture the model again."
            )

    def _attach_new_modules(self) -> None:
        for module in self._modules.modules():
            state = state_of(module)
            if state is not None and state.model is self._model:
                for child in module.children():
                    if state_of(child) is None:
                        ModuleState(child, self._model, state.fp32_reason, is_root=False).attach()


def _may_be_inside_ddp(model: ModelState, modules: torch.nn.Module) -> bool:
    """Before its first forward, only a search of the heap can tell. That is slow, so a model's calls settle it."""
    return not model.has_run and is_inside_ddp(modules)
