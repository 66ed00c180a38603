"""Overrides of `nn.Module`'s own methods, which keep masters right under `.to()`, `state_dict` and DataParallel."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from ampfx._dtypes import FP32, HALF
from ampfx._torch.dynamo import never_captured
from ampfx._torch.modes import no_grad_no_modes
from ampfx._torch.modules import APPLY, LOAD, REPLICATE, SAVE, own_parameters
from ampfx.kernels.layers._rnn_weights import flatten_parameters
from ampfx.kernels.step._batches import same_layout
from ampfx.kernels.step._master_bits import join
from ampfx.masters._exported import export
from ampfx.masters._master_weight import MasterWeight, halve, record_of, set_grad
from ampfx.model._method_wrapper import MethodWrapper
from ampfx.model._replica import borrow_wrappers

if TYPE_CHECKING:
    from ampfx.model._module_state import ModuleState

ATTRIBUTE = "_ampfx"
"""Holds a module's `ModuleState`. Pickles name it."""


def remove_attributes(attributes: dict[str, Any]) -> None:
    attributes.pop(ATTRIBUTE, None)
    for name, value in list(attributes.items()):
        if isinstance(value, (MethodWrapper, ModuleOverride)) and value.name == name:
            if value.inner is None:
                del attributes[name]
            else:
                attributes[name] = value.inner


class ModuleOverride:
    """A callable in the place of one of `nn.Module`'s own methods on one instance."""

    def __init__(self, state: ModuleState, name: str, inner: Callable[..., Any] | None) -> None:
        self.state, self.name, self.inner = state, name, inner

    @never_captured
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.state.module
        original = self.inner or getattr(type(module), self.name).__get__(module)
        return _OVERRIDES[self.name](self.state, original, *args, **kwargs)


def _apply(
    state: ModuleState, original: Callable[..., Any], fn: Callable[..., torch.Tensor], *args: Any, **kwargs: Any
) -> Any:
    """`.to(device)` moves the masters too; a change of dtype starts from the master."""
    state.adopt_new_parts()
    before = {
        name: (each.param, each.param.data, each.valid_low_bits(), each.param.grad)
        for name, each in state.records().items()
    }
    try:
        for param, _, _, _ in before.values():
            param.grad = None  # torch would refuse an fp32 gradient on a half weight.
        result = original(fn, *args, **kwargs)
    finally:
        for name, (_, weight, low_bits, grad) in before.items():
            if own_parameters(state.module)[name].dtype in HALF:  # torch may have made a new Parameter.
                state.model.adopt(own_parameters(state.module)[name], warns=False)
            no_grad_no_modes(_carry_over)(own_parameters(state.module)[name], weight, low_bits, grad, fn)
    if before and isinstance(state.module, torch.nn.RNNBase):
        flatten_parameters(state.module)
    return result


def _carry_over(
    param: torch.Tensor,
    weight: torch.Tensor,
    low_bits: torch.Tensor | None,
    grad: torch.Tensor | None,
    fn: Callable[..., torch.Tensor],
) -> None:
    """Give a parameter that `fn` has converted its low bits and its gradient."""
    master, converted = record_of(param), param.dtype is not weight.dtype
    if converted and param.grad is None and param.grad_dtype is not param.dtype:
        param.grad_dtype = param.dtype
    if grad is not None:
        set_grad(param, fn(grad) if converted or grad.is_meta else grad.to(param.device))
    if converted and not weight.is_meta:
        value = join(weight, low_bits) if weight.dtype in HALF else weight
        if master is not None and param.dtype in HALF:
            master.assign(value)
        else:
            param.copy_(value)
    elif master is not None and master.low_bits is None:
        master.low_bits = low_bits
    if master is not None:
        master.valid_low_bits()
        if param.device != weight.device or not same_layout(param, weight):
            master.mark_written()


def _save(
    state: ModuleState, original: Callable[..., Any], destination: dict[str, Any], prefix: str, keep_vars: bool
) -> None:
    state.adopt_new_parts()
    original(destination, prefix, keep_vars)
    if keep_vars or not state.attached:
        return
    state.model.before_export(destination)
    for name, master in state.records().items():
        has_more_bits = master.low_bits is not None or (master.exact and state.model.options.half_weights)
        has_more_bits |= state.model.saves_fp32 and state.model.options.half_weights
        if has_more_bits and master.param.dtype in HALF and prefix + name in destination:
            destination[prefix + name] = export(master, destination, prefix + name)


def _load(
    state: ModuleState, original: Callable[..., Any], state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
) -> None:
    state.adopt_new_parts(warns=False)
    before = {name: (master, master.param) for name, master in state.records().items() if master.param.dtype in HALF}
    original(state_dict, prefix, *args, **kwargs)
    for name, (master, param) in before.items():
        value, now = state_dict.get(prefix + name), own_parameters(state.module).get(name)
        if now is not param:  # As with assign=True.
            _halve_assigned(state, name, master, is_anothers=now is value)
        elif isinstance(value, torch.Tensor) and value.shape == param.shape:
            source = record_of(value)
            master.assign(value if source is None else source.value())


def _halve_assigned(state: ModuleState, name: str, before: MasterWeight, *, is_anothers: bool) -> None:
    """A Parameter that was assigned as it is belongs to another model too, which must keep its fp32 weight."""
    given = own_parameters(state.module).get(name)
    if type(given) is not torch.nn.Parameter:
        return
    if given.dtype in HALF:
        state.model.adopt(given, warns=False)
    if given.dtype is not FP32 or not state.model.options.half_weights:
        return
    # Tied names have one record, and so get one new Parameter.
    param = before.replacement() if is_anothers else given
    if param is None:
        param = torch.nn.Parameter(given.detach(), given.requires_grad)
        before.replacement = weakref.ref(param)
    if record_of(param) is None:
        param.data, low_bits = halve(param.data, state.model.options.dtype, before.exact)
        state.model.watch(MasterWeight(param, before.exact, low_bits))
    setattr(state.module, name, param)


def _replicate(state: ModuleState, original: Callable[..., Any]) -> torch.nn.Module:
    """DataParallel's shallow copy must run its own weights, not the original's."""
    replica: torch.nn.Module = original()
    attributes, own = vars(replica), vars(state.module)
    wrappers = {name: value for name, value in own.items() if isinstance(value, MethodWrapper) and value.name == name}
    checks = {name: attributes[name] for name in ("check_input",) if name in attributes}  # It reads no weight.
    remove_attributes(attributes)
    for name in wrappers:
        attributes.pop(name, None)  # What a wrapper wrapped would hide the class's method.
    attributes |= checks
    borrow_wrappers(replica, state.module, wrappers)
    return replica


def _check_input(state: ModuleState, original: Callable[..., Any], input: torch.Tensor, batch_sizes: Any) -> None:
    """An RNN refuses input that is not in its weights' dtype. Here the op casts both, so only the shape matters."""
    dtype = next(state.module.parameters()).dtype
    mixed = input.dtype is not dtype and {input.dtype, dtype} <= {FP32, *HALF}
    original(torch.empty(input.shape, dtype=dtype, device="meta") if mixed else input, batch_sizes)


_OVERRIDES: dict[str, Callable[..., Any]] = {
    APPLY: _apply,
    SAVE: _save,
    LOAD: _load,
    REPLICATE: _replicate,
    "check_input": _check_input,
}
