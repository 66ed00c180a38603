"""All that ampfx attaches to one module, and its removal."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import torch

from ampfx._torch.modules import REPLICATE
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
        self.has_run_forward = False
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
        if isinstance(module, torch.nn.RNNBase):
            overrides.append("check_input")
        for name in overrides:
            attributes[name] = ModuleOverride(self, name, attributes.get(name))

    @staticmethod
    def adopt_copies(root: torch.nn.Module) -> None:
        """Give shallow copies, as Accelerate's regional compilation makes, wrappers that run their own attributes."""
        for module in root.modules():
            if (state := state_of(module)) is not None and state.module is not module:
                remove_attributes(vars(module))
                ModuleState(module, state.model, state.fp32_reason, state.is_root).attach()

    def detach(self) -> None:
        remove_attributes(vars(self.module))
        self.retire()

    def retire(self) -> None:
        """Another library may still hold and call a `MethodWrapper`. From now on that only passes the call on."""
        self.model.remove_module_state(self)
        self.attached = False

    def save_in_fp32(self) -> None:
        """Have `state_dict` give half weights in fp32, as apex's did."""
        if self.model.has_half_weights:
            self.model.saves_fp32, attributes = True, vars(self.module)
            attributes["state_dict"] = ModuleOverride(self, "state_dict", attributes.get("state_dict"))
