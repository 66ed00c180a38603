"""All that ampfx attaches to one module, and its removal."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import torch

from ampfx._dtypes import HALF
from ampfx._torch.modules import APPLY, LOAD, REPLICATE, SAVE, own_modules, own_parameters
from ampfx.masters._master_weight import MasterWeight, record_of
from ampfx.model._method_wrapper import MethodWrapper, wrapped_method_names
from ampfx.model._overrides import ATTRIBUTE, ModuleOverride, remove_attributes
from ampfx.optim._running_stats import has_running_stats
from ampfx.rules._policy import fp32_key

if TYPE_CHECKING:
    from ampfx.model._model_state import ModelState


def state_of(module: torch.nn.Module) -> ModuleState | None:
    return vars(module).get(ATTRIBUTE)


class ModuleState:
    """What ampfx keeps for one module: its policy, and the model that it is part of.

    It refers to no other module, so a copy of a submodule does not bring the whole model along.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        model: ModelState,
        fp32_reason: str | None,
        is_root: bool,
    ) -> None:
        self.module = module  # When a model is being unpickled, it has no attributes yet.
        self.model = model
        self.fp32_reason = fp32_reason
        self.is_root = is_root
        self.attached = True
        self.is_in_fp32_weights = False
        self.key = model.key if fp32_reason is None else fp32_key(model.key, fp32_reason)
        self.is_script = isinstance(module, torch.jit.ScriptModule)
        model.add_module_state(self)

    @functools.cached_property
    def is_torchs_own(self) -> bool:
        home = "" if self.is_script else getattr(type(self.module).forward, "__module__", None) or ""
        return home.startswith("torch.nn.")

    @functools.cached_property
    def is_single_op(self) -> bool:
        return self.is_torchs_own and (self.fp32_reason is not None or not any(self.module.children()))

    @functools.cached_property
    def norms_below(self) -> list[torch.nn.Module]:
        return [module for module in self.module.modules() if has_running_stats(module)]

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
        may_get_half_children = own_modules(module) and self.model.options.half_weights
        if own_parameters(module) or may_get_half_children:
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
        self.attached = False

    def records(self) -> dict[str, MasterWeight]:
        """The records of the parameters that the module has now. Pruning, tying and loading move and replace them."""
        found = {name: record_of(param) for name, param in own_parameters(self.module).items()}
        return {name: master for name, master in found.items() if master is not None and self.attached}

    def records_to_save(self) -> dict[str, MasterWeight]:
        """Those, and the records in any child that has no state of its own yet to save them."""
        new = (child.named_parameters(name) for name, child in self.module.named_children() if state_of(child) is None)
        below = {name: record_of(param) for pairs in new for name, param in pairs}
        return self.records() | {name: master for name, master in below.items() if master is not None}

    def adopt_new_parts(self, *, warns: bool = True) -> None:
        """Take in the half weights, and the children with half weights, that the module was given after `transform`."""
        if not self.attached:
            return
        for param in own_parameters(self.module).values():
            if type(param) is torch.nn.Parameter and param.dtype in HALF and record_of(param) is None:
                self.model.adopt(param, warns=warns)
        for child in self.module.children():
            if state_of(child) is None and any(param.dtype in HALF for param in child.parameters()):
                ModuleState(child, self.model, self.fp32_reason, is_root=False).attach()
