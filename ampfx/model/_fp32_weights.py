"""`ampfx.fp32_weights`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from ampfx._dtypes import FP32, HALF
from ampfx._interrupts import uninterrupted
from ampfx._torch.modes import no_grad_no_modes
from ampfx._torch.modules import own_parameters
from ampfx._torch.tensors import swap_data
from ampfx.kernels.step._rounding import rounded_like
from ampfx.model._attach import attach
from ampfx.model._keep_fp32 import keeps_fp32_weights
from ampfx.model._model_state import ModelState, ModuleState, state_of
from ampfx.model._transform import root_of
from ampfx.optim._half_weights import set_data, set_grad, track


@contextlib.contextmanager
def fp32_weights(model: torch.nn.Module) -> Iterator[None]:
    """Context manager: inside it, the parameters of a model with half weights are fp32, as the same objects.

    It is for code that edits or clones them, such as an EMA or weight decay by hand. On leaving, also by an exception,
    whatever the model then holds is rounded to half stochastically, as in a step. It nests, and does nothing with
    `master_weights`, where the parameters that train are fp32 already.
    """
    root = root_of(model, "fp32_weights")
    states = [state for state in map(state_of, root.modules()) if state is not None and not state.is_in_fp32_weights]
    with contextlib.ExitStack() as blocks:
        for owner in dict.fromkeys(state.model for state in states if state.model.has_half_weights):
            blocks.callback(_Widened([state for state in states if state.model is owner]).halve)
        yield


class _Widened:
    """The modules of one transformed model, while their weights are fp32."""

    @uninterrupted
    @no_grad_no_modes
    def __init__(self, states: list[ModuleState]) -> None:
        self._model: ModelState = states[0].model
        self._states = states
        # A tied weight is in several modules, and a module may be taken out of the model inside the block.
        self._modules = torch.nn.ModuleList(state.module for state in states)
        self._before = set(self._modules.parameters())
        # DDP's hooks and a CUDA graph's addresses must stay, so the half weights wait in other objects.
        self._others = {
            param: torch.nn.Parameter(param.float(), param.requires_grad)  # Running out of memory changes nothing.
            for param in self._modules.parameters()
            if type(param) is torch.nn.Parameter and param.dtype in HALF
        }
        for param, other in self._others.items():
            other.grad, param.grad = None if param.grad is None else param.grad.float(), None
            swap_data(param, other)
        for state in states:
            state.is_in_fp32_weights = True
        self._model.ddp_cannot_reduce = True

    @uninterrupted
    @no_grad_no_modes
    def halve(self) -> None:
        for state in self._states:
            state.is_in_fp32_weights = False
        self._model.ddp_cannot_reduce = False
        if not any(state.attached for state in self._states):  # It was restored, or transformed anew.
            return
        step = torch.tensor(self._model.next_rounding_step(), device="cpu")
        for param, half in self._others.items():
            if param.dtype is not FP32:
                continue
            if (param.shape, param.device) != (half.shape, half.device):
                set_data(param, param.to(half.dtype))
                track([param])
                continue
            swap_data(param, half)
            param.copy_(rounded_like(param, half, step))
            set_grad(param.requires_grad_(half.requires_grad), half.grad)
        self._halve_new_weights()

    def _halve_new_weights(self) -> None:
        options = self._model.options
        for module in self._modules.modules():  # A parent comes before its children, and gives them their state.
            state = state_of(module)
            if state is None or state.model is not self._model:
                continue
            for child in module.children():
                if state_of(child) is None:
                    attach(ModuleState(child, self._model, state.fp32_reason, is_root=False))
            new = [each for each in own_parameters(module).values() if each not in self._before]
            for param in () if state.fp32_reason or keeps_fp32_weights(module, options) else new:
                if type(param) is torch.nn.Parameter and param.dtype is FP32:
                    set_data(param, param.to(options.dtype))
                    track([param])
