"""All that ampfx attaches to one module, and its removal."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import torch

from ampfx._dtypes import FP32, HALF
from ampfx._torch.modules import APPLY, LOAD, REPLICATE, SAVE, own_parameters
from ampfx.masters._master_weight import MasterWeight, halve, record_of
from ampfx.model._method_wrapper import MethodWrapper, wrapped_method_names
from ampfx.model._overrides import ATTRIBUTE, ModuleOverride, remove_attributes
from ampfx.rules._policy import fp32_key
from ampfx.training._running_stats import has_running_stats

if TYPE_CHECKING:
    from ampfx.model._model_state import ModelState


def state_of(module: torch.nn.Module) -> ModuleState | None:
    return vars(module).get(ATTRIBUTE)


class ModuleState:
    """What ampfx keeps for one module: its policy, and the masters of its own weights.

    It refers to no other module, so a copy of a submodule does not bring the whole model along.
    """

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
        attributes[ATTRIBUTE] = self
        if self.is_script:
            if hasattr(module, "forward"):
                attributes["forward"] = MethodWrapper(self, "forward", module.forward)
            return
        names = wrapped_method_names(type(module))  # type: ignore[arg-type]
        if "forward" in attributes and "forward" not in names:  # Its class has none, and the instance was given one.
            names = ("forward", *names)
        for name in names:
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
        remove_attributes(vars(self.module))
        self.retire()

    def retire(self) -> None:
        """Another library may still hold and call a `MethodWrapper`. From now on that only passes the call on."""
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
