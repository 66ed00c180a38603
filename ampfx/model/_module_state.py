"""All that ampfx attaches to one module, and its removal."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from ampfx._dtypes import FP32, HALF
from ampfx._torch.dynamo import never_captured
from ampfx._torch.modes import no_grad_no_modes
from ampfx._torch.modules import APPLY, LOAD, REPLICATE, SAVE, own_parameters
from ampfx.kernels.layers._rnn_weights import flatten_parameters
from ampfx.kernels.step._master_bits import join
from ampfx.masters._master_weight import MasterWeight, halve, record_of, set_grad
from ampfx.model._method_wrapper import MethodWrapper, wrapped_method_names
from ampfx.model._replica import borrow_wrappers
from ampfx.rules._policy import fp32_key
from ampfx.training._running_stats import has_running_stats

if TYPE_CHECKING:
    from ampfx.model._model_state import ModelState

_ATTRIBUTE = "_ampfx"


def state_of(module: torch.nn.Module) -> ModuleState | None:
    return vars(module).get(_ATTRIBUTE)


class ModuleState:
    """It saves no reference to another module, so a copy of a submodule does not bring the whole model along."""

    def __init__(
        self,
        module: torch.nn.Module,
        model: ModelState,
        fp32_reason: str | None,
        is_root: bool,
        masters: dict[str, MasterWeight],
    ) -> None:
        self.module = module  # When a model is being unpickled, it has no attributes yet.
        self.model = model
        self.fp32_reason = fp32_reason
        self.is_root = is_root
        self.attached = True
        self.masters = masters
        self.key = model.key if fp32_reason is None else fp32_key(model.key, fp32_reason)
        self.is_script = isinstance(module, torch.jit.ScriptModule)
        model.add_module_state(self)

    @functools.cached_property
    def is_single_op(self) -> bool:
        home = "" if self.is_script else getattr(type(self.module).forward, "__module__", None) or ""
        return home.startswith("torch.nn.") and (self.fp32_reason is not None or not any(self.module.children()))

    @functools.cached_property
    def norms_below(self) -> list[torch.nn.Module]:
        return [module for module in self.module.modules() if has_running_stats(module)]

    @functools.cached_property
    def sample_masters(self) -> list[MasterWeight]:
        """The first and the last of the half weights here and below that train."""
        records = [record for param in self.module.parameters() if param.requires_grad and (record := record_of(param))]
        return records[:1] + records[-1:]

    def attach(self) -> None:
        module, attributes = self.module, vars(self.module)
        attributes[_ATTRIBUTE] = self
        if self.is_script:
            if hasattr(module, "forward"):
                attributes["forward"] = MethodWrapper(self, "forward", module.forward)
            return
        names = wrapped_method_names(type(module))  # type: ignore[arg-type]
        for name in names if "forward" in names or "forward" not in attributes else ("forward", *names):
            if callable(attributes.get(name, callable)):
                attributes[name] = MethodWrapper(self, name, attributes.get(name))
        overrides = [REPLICATE]
        if own_parameters(module):
            overrides += [APPLY, SAVE, LOAD]
        if isinstance(module, torch.nn.RNNBase):
            overrides.append("check_input")
        for name in overrides:
            attributes[name] = ModuleOverride(self, name, attributes.get(name))

    def detach(self) -> None:
        _remove_attributes(vars(self.module))
        self.retire()

    def retire(self) -> None:
        """Another library may have wrapped a `MethodWrapper` and still call it. From now on it only passes the call on."""
        self.model.remove_module_state(self)
        self.attached, self.masters = False, {}

    def records(self) -> dict[str, MasterWeight]:
        """The records of the parameters that the module has now. Pruning, tying and loading move and replace them."""
        found = {name: record_of(param) for name, param in own_parameters(self.module).items()}
        if self.attached:
            kept = {name: master for name, master in self.masters.items() if name not in found}  # Moved elsewhere.
            self.masters = kept | {name: master for name, master in found.items() if master is not None}
        return {name: master for name, master in found.items() if master is not None and self.attached}

    def adopt(self, name: str, *, halves: bool = False) -> None:
        """Give a record to the parameter that now has this name, if it is half or is to become so."""
        param, options = own_parameters(self.module).get(name), self.model.options
        if type(param) is not torch.nn.Parameter:
            return
        master = record_of(param)
        if master is None and (param.dtype in HALF or (halves and param.dtype is FP32)):
            master = MasterWeight(param, options.master_weights or not options.half_weights)
            if param.dtype is FP32:
                param.data, master.low_bits = halve(param.data, options.dtype, master.exact)
        if master is not None:
            self.masters[name] = master

    def __reduce__(self) -> tuple[Any, ...]:
        from ampfx._saved import load_site

        return load_site, (1, self.module, self.model, self.fp32_reason, self.is_root, self.masters, self.attached)


def _remove_attributes(attributes: dict[str, Any]) -> None:
    attributes.pop(_ATTRIBUTE, None)
    for name, value in list(attributes.items()):
        if isinstance(value, (MethodWrapper, ModuleOverride)) and value.name == name:
            if value.inner is None:
                del attributes[name]
            else:
                attributes[name] = value.inner


class ModuleOverride:
    """Stands in for one of `nn.Module`'s own methods on one instance."""

    def __init__(self, state: ModuleState, name: str, inner: Callable[..., Any] | None) -> None:
        self.state, self.name, self.inner = state, name, inner

    @never_captured
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.state.module
        original = self.inner or getattr(type(module), self.name).__get__(module)
        return _OVERRIDES[self.name](self.state, original, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        from ampfx._saved import load_override

        return load_override, (1, self.state, self.name, self.inner)


def _apply(
    state: ModuleState, original: Callable[..., Any], fn: Callable[..., torch.Tensor], *args: Any, **kwargs: Any
) -> Any:
    """`.to(device)` moves the masters too; a change of dtype starts from the master."""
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
            state.adopt(name)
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
        set_grad(param, fn(grad) if converted else grad.to(param.device))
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


def _save(
    state: ModuleState, original: Callable[..., Any], destination: dict[str, Any], prefix: str, keep_vars: bool
) -> None:
    original(destination, prefix, keep_vars)
    for name, master in state.records().items() if not keep_vars else ():
        if master.exact and master.param.dtype in HALF and prefix + name in destination:
            destination[prefix + name] = master.exported(destination, prefix + name)


def _load(
    state: ModuleState, original: Callable[..., Any], state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
) -> None:
    records = state.records()
    original(state_dict, prefix, *args, **kwargs)
    for name, master in records.items():
        value = state_dict.get(prefix + name)
        if own_parameters(state.module).get(name) is not master.param:  # As with assign=True.
            state.adopt(name, halves=master.param.dtype in HALF)
        elif isinstance(value, torch.Tensor) and value.shape == master.param.shape and master.param.dtype in HALF:
            master.assign(master.value() if value is master.param else value)


def _replicate(state: ModuleState, original: Callable[..., Any]) -> torch.nn.Module:
    """DataParallel's shallow copy must run its own weights, not the original's."""
    replica: torch.nn.Module = original()
    attributes, own = vars(replica), vars(state.module)
    wrappers = {name: value for name, value in own.items() if isinstance(value, MethodWrapper) and value.name == name}
    checks = {name: attributes[name] for name in ("check_input",) if name in attributes}  # It reads no weight.
    _remove_attributes(attributes)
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
