"""What ampfx keeps for a transformed model, and for each of its modules."""

from __future__ import annotations

import copy
import dataclasses
import functools
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ampfx import _hardware
from ampfx._dtypes import FP16, FP32, HALF, short_name
from ampfx._errors import Notices, UsageError
from ampfx._torch.modes import no_grad_no_modes, transforms_ops
from ampfx._torch.modules import has_stale_buckets, is_fully_sharded, running_ddp
from ampfx._torch.tensors import version_of
from ampfx.capture._call import OUTER_TRACER_WARNING, RECORDING, Call
from ampfx.capture._manager import CaptureManager
from ampfx.model._gradient_readers import GradientReaders
from ampfx.model._graphed_gradients import ReplayedWeights
from ampfx.model._memory_checks import check_lazy_logits, check_share
from ampfx.model._options import Options
from ampfx.model._weights import too_exact_for
from ampfx.optim._half_weights import record_of, set_data, track
from ampfx.optim._ranks import Replicas, is_distributed, is_sharded, replicas_of
from ampfx.optim._running_stats import RunningStats, has_running_stats
from ampfx.optim._scaler import Scaler
from ampfx.rules._marks import mark_wide
from ampfx.rules._policy import Policy, fp32_key, key_of

FSDP_REFUSAL = (
    'FSDP2 shards fp32 weights, but got master_weights=False, which is also the default of O3. Use "O2"; a '
    "MixedPrecisionPolicy makes the gathered weights half."
)
DDP_RULE = "Weights must not change dtype inside DistributedDataParallel"
ATTRIBUTE = "_ampfx"
"""Holds a module's `ModuleState`. Pickles name it."""
_MANY_WRITES = 3  # Fewer may be an initialisation and a load.


class ModelState:
    """What the modules of one `transform` call share: its options, scaler, capture manager and warnings."""

    def __init__(self, options: Options, scaler: Scaler) -> None:
        self.options = options
        self.scaler = scaler
        self.key = key_of(_policy(options))
        self.notices = Notices()
        self.manager = CaptureManager(options.backend, options.disable_passes, self.modules)
        self.replicas: Replicas | None = None
        self.replayed = ReplayedWeights()
        self.statistics: dict[Any, RunningStats] = {}
        self._module_states: weakref.WeakKeyDictionary[ModuleState, None] = weakref.WeakKeyDictionary()
        self._class_methods: dict[tuple[type, str], types.SimpleNamespace] = {}
        self.has_run = False
        self.has_memory_options = options.lazy_logits or options.activation_memory < 1
        self._checked_calls: set[Any] = set()
        self._warned_of_compile = False
        self.gradients = GradientReaders(self.notices, scaler) if self.needs_scaling else None
        self.has_changed_dtypes = False
        self._frozen_halves: list[weakref.ref[Any]] = []
        """With master weights, the parameters that must be widened if they come to train."""
        self._watched: tuple[torch.Tensor, int, int] | None = None
        """Without them, one half weight, with its version and the number of calls before which that has changed."""
        self._rounding_step = 0, 0
        self.saves_fp32 = False
        """Its `state_dict` is fp32 even with half weights, as apex's was."""
        self.at_first_call: list[Callable[[], None]] = []
        """What could not be done while it was unpickled, since its modules were not whole yet."""
        self.ddp_cannot_reduce = False
        """Its weights are inside `fp32_weights`, where DDP's hooks do not see them."""
        scaler._add_model(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> ModelState:
        return ModelState(self.options, copy.deepcopy(self.scaler, memo))

    @property
    def needs_scaling(self) -> bool:
        return self.options.dtype is FP16 and self.options.level in ("O1", "O2")

    @property
    def has_half_weights(self) -> bool:
        return not self.options.master_weights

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

    def modules(self) -> list[torch.nn.Module]:
        return [state.module for reference in self._module_states.keyrefs() if (state := reference()) is not None]

    def _roots(self) -> list[ModuleState]:
        return [state for state in self._module_states if state.is_root] or list(self._module_states)

    def named_parameters(self) -> Iterator[tuple[str, torch.Tensor]]:
        return (pair for state in self._roots()[:1] for pair in state.module.named_parameters())

    def next_rounding_step(self) -> int:
        """A number for the noise of an edit by hand. It goes by the scaler's steps, so that a resumed run agrees."""
        steps, (before, edits) = self.scaler._count_steps(), self._rounding_step
        self._rounding_step = steps, edits + 1 if steps == before else 1
        return -((steps << 10) + self._rounding_step[1])

    def before_scaled_backward(self, leaves: list[torch.Tensor]) -> None:
        if self.gradients is not None:
            self.gradients.warn_of_hooks(self.modules(), leaves)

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
            self._before_first_call()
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
            self._join(wrapper, state.module)
        if not torch.is_grad_enabled():
            return
        if self._frozen_halves and wrapper is None and module is state.module:
            self._widen_unfrozen()
        if self._watched is not None:
            self._warn_of_plain_steps(*self._watched)
        if self.gradients is not None:
            self.gradients.watch_weights(self.modules())

    def _before_first_call(self) -> None:
        params = list(dict.fromkeys(param for state in self._roots() for param in state.module.parameters()))
        has_fsdp = is_distributed() and (any(map(is_sharded, params)) or any(map(is_fully_sharded, self.modules())))
        if has_fsdp and self.has_half_weights:
            raise UsageError(FSDP_REFUSAL)
        self.has_run = True
        halves = [each for each in params if type(each) is torch.nn.Parameter and each.dtype in HALF and not has_fsdp]
        if self.has_half_weights:
            track(halves)
            self._watched = next(((each, version_of(each), 0) for each in halves if each.requires_grad), None)
        elif self.options.level != "O0":
            self._frozen_halves = list(map(weakref.ref, halves))
        if params:
            self.warn_if_slow(params[0].device)

    def mark_gathered_weights(self, module: torch.nn.Module) -> None:
        """At a sharded module's first call. FSDP2 has put new parameters in it, which it keeps from now on."""
        kept = [each for each in module.modules() if getattr(state_of(each), "fp32_reason", None)]
        stay_fp32 = {id(param) for each in kept for param in each.parameters(recurse=False)}
        trains = any(param.requires_grad for _, param in self.named_parameters())
        mark_wide(too_exact_for(self.options.dtype, module, stay_fp32, trains=trains))

    def _join(self, wrapper: torch.nn.parallel.DistributedDataParallel, module: torch.nn.Module) -> None:
        """This call is inside a forward of DDP, which may be of another model."""
        if self.replicas is None or self.replicas.wrapper() is not wrapper:
            if not any(each is module for each in wrapper.modules()):
                return
            if self.has_changed_dtypes and has_stale_buckets(wrapper):
                raise UsageError(
                    f"{DDP_RULE}, but this model's have, so their gradients would not be averaged. Call transform "
                    "first, and then wrap the model."
                )
            self.replicas = Replicas(wrapper, self.notices)
        if torch.is_grad_enabled():
            self.replicas.syncing = wrapper.require_backward_grad_sync

    @no_grad_no_modes
    def _widen_unfrozen(self) -> None:
        trained = [each for ref in self._frozen_halves if (each := ref()) is not None and each.requires_grad]
        if trained and not transforms_ops():
            for param in trained:
                if param.dtype in HALF and replicas_of(param) is None:
                    set_data(param, param.float())
                    self.has_changed_dtypes = True
            self._frozen_halves = [ref for ref in self._frozen_halves if not getattr(ref(), "requires_grad", True)]

    def _warn_of_plain_steps(self, weight: torch.Tensor, version: int, writes: int) -> None:
        record, writes = record_of(weight), writes + (version_of(weight) != version)
        self._watched = None if record is None or record.is_attached else (weight, version_of(weight), writes)
        if self._watched is not None and writes >= _MANY_WRITES:
            self.notices.once(
                "plain steps",
                "this model's half weights are updated without its scaler, so small updates round away. Call "
                "scaler.step(optimizer), or scaler.attach(optimizer) once, or use master_weights=True.",
            )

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


def state_of(module: torch.nn.Module) -> ModuleState | None:
    return vars(module).get(ATTRIBUTE)


class ModuleState:
    """What ampfx keeps for one module: its policy, and the model that it is part of.

    It refers to no other module, so a copy of a submodule does not bring the whole model along.
    """

    def __init__(self, module: torch.nn.Module, model: ModelState, fp32_reason: str | None, is_root: bool) -> None:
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

    def retire(self) -> None:
        """Another library may still hold and call a `MethodWrapper`. From now on that only passes the call on."""
        self.model.remove_module_state(self)
        self.attached = False


def adopt_copies(root: torch.nn.Module) -> None:
    """Give shallow copies, as Accelerate's regional compilation makes, wrappers that run their own attributes."""
    for module in root.modules():
        if (state := state_of(module)) is not None and state.module is not module:
            attributes, own = vars(module), ModuleState(module, state.model, state.fp32_reason, state.is_root)
            wrappers = {name: each for name, each in attributes.items() if _is_wrapper_of(state, each)}
            attributes |= {name: type(each)(own, each.name, each.inner) for name, each in wrappers.items()}
            attributes[ATTRIBUTE] = own


def _is_wrapper_of(state: ModuleState, value: Any) -> bool:
    return type(value).__module__.startswith("ampfx.") and getattr(value, "state", None) is state


def _owns_statistics(state: ModuleState, module: torch.nn.Module) -> bool:
    """Of DataParallel's replicas, only the one on the model's own device shares its buffers."""
    return module is state.module or next(module.buffers()).device == next(state.module.buffers()).device


def _policy(options: Options) -> Policy:
    memory: dict[str, Any] = {
        name: getattr(options, name) for name in ("lazy_logits", "activation_memory", "skip_padding")
    }
    compiled = options.backend != "eager"
    if options.level == "O0":
        return Policy(FP32, fp32_reason="O0 runs everything in fp32", compiled=compiled, **memory)
    lists = options.level == "O3", options.keep_batchnorm_fp32, options.allow, options.deny
    eager = options.capture and not compiled
    policy = Policy(options.dtype, *lists, disabled=options.disable_passes, eager=eager, compiled=compiled)
    return dataclasses.replace(policy, fp8=options.fp8, narrows_weights=options.narrows_weights, **memory)
