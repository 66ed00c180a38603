"""What the modules of one transformed model share."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ampfx import _hardware
from ampfx._dtypes import FP16, FP32, HALF, short_name
from ampfx._errors import Notices, UsageError
from ampfx._torch.modules import is_fully_sharded, running_ddp
from ampfx.capture._call import OUTER_TRACER_WARNING, RECORDING, Call
from ampfx.capture._manager import CaptureManager
from ampfx.masters._edits import EditDetector
from ampfx.masters._master_weight import MasterWeight, record_of
from ampfx.model._gradient_readers import GradientReaders
from ampfx.model._memory_checks import check_lazy_logits, check_share
from ampfx.model._module_state import ModuleState, state_of
from ampfx.model._options import Options
from ampfx.optim._optimizer_hooks import watch_all_optimizers
from ampfx.optim._ranks import Replicas, is_distributed, is_sharded
from ampfx.optim._running_stats import RunningStats, has_running_stats
from ampfx.optim._scaler import Scaler
from ampfx.rules._policy import Policy, key_of

FSDP_FIX = 'Use "O1", whose fp32 shards are masters already; a MixedPrecisionPolicy makes the gathered weights half.'


class ModelState:
    """What the modules of one `transform` call share: its options, scaler, capture manager and warnings."""

    def __init__(self, options: Options, scaler: Scaler) -> None:
        self.options = options
        self.scaler = scaler
        self.key = key_of(_policy(options))
        self.notices = Notices()
        self.manager = CaptureManager(options.backend, options.disable_passes, self.modules)
        self.replicas: Replicas | None = None
        self.statistics: dict[Any, RunningStats] = {}
        self._module_states: weakref.WeakKeyDictionary[ModuleState, None] = weakref.WeakKeyDictionary()
        self._class_methods: dict[tuple[type, str], types.SimpleNamespace] = {}
        self.has_run = False
        self.has_memory_options = options.lazy_logits or options.activation_memory < 1
        self._checked_calls: set[Any] = set()
        self._warned_of_compile = False
        self._edits = EditDetector(self._report_edit)
        self._exporting: Callable[[], Any] = lambda: None
        self._steps_at_export = -2
        self.gradients = GradientReaders(self.notices, scaler) if self.needs_scaling else None
        self.has_half_weights = options.half_weights
        self.saves_fp32 = False
        """Its `state_dict` is fp32 even without masters, as apex's was."""
        self.at_first_call: Callable[[ModelState], None] | None = None
        """Set for a model that was unpickled, which may turn out to be only a part."""
        self.ddp_cannot_reduce = False
        """Its weights are inside `fp32_weights`, where DDP's hooks do not see them."""
        scaler._add_model(self)
        if options.half_weights:
            watch_all_optimizers(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> ModelState:
        return ModelState(self.options, copy.deepcopy(self.scaler, memo))

    @property
    def needs_scaling(self) -> bool:
        return self.options.dtype is FP16 and self.options.level in ("O1", "O2")

    @property
    def minds_fallbacks(self) -> bool:
        return self.options.capture and self.options.level in ("O1", "O2") and "fallback" not in self.notices.messages

    def add_module_state(self, state: ModuleState) -> None:
        self._module_states[state] = None

    def remove_module_state(self, state: ModuleState) -> None:
        self._module_states.pop(state, None)
        if not self._module_states:
            self.scaler._remove_model(self)
            if self.gradients is not None:
                self.gradients.remove_hooks()

    def class_method(self, kind: type, name: str) -> types.SimpleNamespace:
        """A holder of a method, for a class under `allow_in_graph`, whose attributes Dynamo cannot read."""
        return self._class_methods.setdefault((kind, name), types.SimpleNamespace(function=getattr(kind, name)))

    def modules(self) -> Iterator[torch.nn.Module]:
        return (state.module for state in self._module_states)

    def _roots(self) -> list[ModuleState]:
        return [state for state in self._module_states if state.is_root] or list(self._module_states)

    def named_parameters(self) -> Iterator[tuple[str, torch.Tensor]]:
        return (pair for state in self._roots()[:1] for pair in state.module.named_parameters())

    def adopt_half_weights(self) -> None:
        for root in self._roots():
            for module in root.module.modules():  # A parent comes before its children, and gives them their state.
                if (state := state_of(module)) is not None:
                    state.adopt_new_parts()

    def adopt(self, param: torch.nn.Parameter, *, warns: bool) -> None:
        """Give a record to a half weight that has none, so that its updates keep their low bits from now on."""
        if record_of(param) is not None:
            return
        master = MasterWeight(param, self.options.master_weights or not self.options.half_weights)
        master.arrived_in_half = not self.options.half_weights
        self.watch(master)
        if warns and self.options.master_weights:
            self.notices.once(
                "made in half",
                f"the new weight {self._name_of(param)} was made in half. If it was computed from other weights, it "
                "has lost their low bits. To keep those, make it inside `with ampfx.fp32_weights(model):`.",
            )

    def watch(self, master: MasterWeight) -> None:
        self.has_half_weights = True
        watch_all_optimizers(self)
        if master.exact:
            self._edits.add(master)

    def _name_of(self, param: torch.Tensor) -> str:
        return next((name for name, each in self.named_parameters() if each is param), f"of shape {tuple(param.shape)}")

    def _report_edit(self, param: torch.Tensor) -> None:
        fix = (
            'Edit it inside `with ampfx.fp32_weights(model):`, write to the values of state_dict(), or use "O1".'
            if self.options.half_weights
            else "Call .float() on its module first."
        )
        self.notices.once(
            "by hand",
            f"the half weight {self._name_of(param)} was edited outside an optimizer, where small changes round away. "
            + fix,
        )

    def before_export(self, state_dict: dict[str, Any]) -> None:
        """Look for edits once for each state dict. One that is read after every step, as by an EMA, must not wait."""
        if self._exporting() is not state_dict:
            is_routine = self._edits.steps == self._steps_at_export + 1
            self._steps_at_export = self._edits.steps
            with contextlib.suppress(TypeError):  # A plain dict has no weak reference.
                self._exporting = weakref.ref(state_dict)
            self._edits.look(wait=not is_routine)

    def before_scaled_backward(self) -> None:
        if self.gradients is not None:
            self.gradients.warn_of_hooks(self.modules())

    def warn_if_slow(self, device: torch.device) -> None:
        dtype = self.options.dtype
        if self.options.level != "O0" and not _hardware.is_native(device, dtype):
            other = next(half for half in HALF if half is not dtype)
            advice = (
                f'dtype="{short_name(other)}" is native here'
                if _hardware.is_native(device, other)
                else '"O0" may be faster, which `ampfx bench` can tell'
            )
            self.notices.once(
                "slow",
                f"this {device.type.upper()} has no native {short_name(dtype)}, so it works but is slow: its matmuls "
                f"are at best about as fast as fp32's; {advice}.",
            )

    def check_memory(self, call: Call, module: torch.nn.Module, outputs: list[torch.Tensor]) -> None:
        """After a call that a backward may follow."""
        outputs = [each for each in outputs if each.grad_fn is not None]
        if not outputs:
            return
        if self.options.lazy_logits:
            check_lazy_logits(self.notices, call, outputs)
        if self.options.activation_memory < 1 and call.signature not in self._checked_calls and RECORDING.get() is None:
            self._checked_calls.add(call.signature)
            check_share(self.options.activation_memory, self.notices, call, module, outputs)

    def note_outer_tracer(self) -> None:
        if self.options.level in ("O1", "O2") and RECORDING.get() is None:
            self.notices.once("outer", OUTER_TRACER_WARNING)

    def note_own_compile(self, compiled: Any) -> None:
        name = getattr(compiled, "__name__", "a function")
        topic = f"compiled {name}"
        if topic in self.notices.messages:
            return
        message = (
            f"{name} keeps its own torch.compile, so it gets the op lists but not the passes that protect fragile "
            'maths, and explain does not list its ops. For both, pass backend="inductor" to transform.'
        )
        # Such as flex_attention, in which the passes have nothing to protect.
        is_torchs = getattr(compiled, "__module__", "").startswith("torch.nn.attention")
        if is_torchs or self._warned_of_compile or self.options.level not in ("O1", "O2"):
            self.notices.note(topic, message)
        else:
            self._warned_of_compile = True
            self.notices.once(topic, message)

    def before_call(self, state: ModuleState, module: torch.nn.Module) -> None:
        """Checks that can only be made when the model runs: it may have been moved or wrapped since the transform."""
        if not self.has_run:
            params = [param for each in self.modules() for param in each.parameters(recurse=False)]
            if (
                self.options.half_weights
                and is_distributed()
                and (any(map(is_sharded, params)) or any(map(is_fully_sharded, self.modules())))
            ):
                raise UsageError(
                    f"FSDP2 cannot shard master weights, but this model is at {self.options.level}. {FSDP_FIX}"
                )
            self.has_run = True
            if params:
                self.warn_if_slow(params[0].device)
        for (kind, name), holder in self._class_methods.items():  # The class may have been patched.
            holder.function = getattr(kind, name)
        wrapper = running_ddp()
        if wrapper is not None and self.ddp_cannot_reduce:
            if wrapper.require_backward_grad_sync and torch.is_grad_enabled():
                raise UsageError(
                    "DDP cannot average the gradients of weights inside ampfx.fp32_weights, but the model was called "
                    "there with gradients. Leave the block first, or call it under no_sync() or torch.no_grad()."
                )
        elif wrapper is not None:
            if self.replicas is None or self.replicas.wrapper() is not wrapper:
                self.replicas = (
                    Replicas(wrapper, self.notices)
                    if any(each is state.module for each in wrapper.modules())
                    else self.replicas
                )
            syncing = wrapper.require_backward_grad_sync
            if self.replicas is not None and self.replicas.wrapper() is wrapper and torch.is_grad_enabled():
                self.replicas.syncing = syncing
        if self.gradients is not None and torch.is_grad_enabled():
            self.gradients.watch_weights(self.modules())
        # The first forward after a step leaves it to the next step. DataParallel's threads do too.
        if module is state.module and not (self._edits.has_just_stepped and torch.is_grad_enabled()):
            self._edits.look()
        self._edits.has_just_stepped = False

    def statistics_below(self, state: ModuleState, module: torch.nn.Module) -> RunningStats | None:
        """The statistics before a forward. A recomputation may have spoilt them since the last one."""
        if not state.norms_below:
            return None
        if _owns_statistics(state, module) and state in self.statistics:
            self.statistics.pop(state).repair()
        return RunningStats(
            state.norms_below if module is state.module else filter(has_running_stats, module.modules())
        )

    def keep_finite(self, state: ModuleState, module: torch.nn.Module, statistics: RunningStats) -> None:
        """Repair after this forward, and again at the next forward or step."""
        if statistics:
            statistics.repair()
            if _owns_statistics(state, module):
                self.statistics[state] = statistics


def _owns_statistics(state: ModuleState, module: torch.nn.Module) -> bool:
    """Of DataParallel's replicas, only the one on the model's own device shares its buffers."""
    return module is state.module or next(module.buffers()).device == next(state.module.buffers()).device


def _policy(options: Options) -> Policy:
    memory: dict[str, Any] = {"lazy_logits": options.lazy_logits, "activation_memory": options.activation_memory}
    if options.level == "O0":
        return Policy(FP32, fp32_reason="O0 runs everything in fp32", **memory)
    lists = options.level == "O3", options.keep_batchnorm_fp32, options.allow, options.deny
    compiled = options.backend != "eager"
    eager = options.capture and not compiled
    policy = Policy(options.dtype, *lists, disabled=options.disable_passes, eager=eager, compiled=compiled)
    return dataclasses.replace(policy, fp8=options.fp8, **memory)
