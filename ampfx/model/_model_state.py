"""What the modules of one transformed model share."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from ampfx import _hardware
from ampfx._dtypes import FP16, FP32, HALF, short_name
from ampfx._errors import Notices, UsageError
from ampfx._torch.modules import is_fully_sharded, running_ddp
from ampfx.capture._call import OUTER_TRACER_WARNING, RECORDING
from ampfx.capture._manager import CaptureManager
from ampfx.model._module_state import ModuleState, state_of
from ampfx.model._options import Options
from ampfx.rules._policy import Policy, key_of
from ampfx.training._backward import scaled_backward_is_running
from ampfx.training._optimizer_hooks import watch_all_optimizers
from ampfx.training._ranks import Replicas, is_distributed, is_sharded
from ampfx.training._running_stats import RunningStats, has_running_stats
from ampfx.training._scaler import Scaler

FSDP_FIX = 'Use "O1", whose fp32 shards are masters already; a MixedPrecisionPolicy makes the gathered weights half.'
_MANY_EDITS = 5  # Fewer are an initialisation or a clamp.


class ModelState:
    """What the modules of one `transform` call share: its options, scaler, capture manager and warnings."""

    def __init__(self, options: Options, scaler: Scaler) -> None:
        self.options = options
        self.scaler = scaler
        self.key = key_of(_policy(options))
        self.notices = Notices()
        self.replicas: Replicas | None = None
        self.statistics: dict[Any, RunningStats] = {}
        self._module_states: weakref.WeakKeyDictionary[ModuleState, None] = weakref.WeakKeyDictionary()
        self._checked = False
        self._warned_of_compile = False
        self._backward_hooks: list[Any] | None = None
        scaler._add_model(self)
        if options.half_weights:
            watch_all_optimizers()

    @functools.cached_property
    def manager(self) -> CaptureManager:
        return CaptureManager(self.options.backend, self.options.disable_passes)

    @property
    def needs_scaling(self) -> bool:
        return self.options.dtype is FP16 and self.options.level in ("O1", "O2")

    @property
    def has_half_weights(self) -> bool:
        return self.options.half_weights

    @property
    def minds_fallbacks(self) -> bool:
        return self.options.capture and self.options.level in ("O1", "O2") and "fallback" not in self.notices.messages

    def add_module_state(self, state: ModuleState) -> None:
        self._module_states[state] = None

    def remove_module_state(self, state: ModuleState) -> None:
        self._module_states.pop(state, None)
        if not self._module_states:
            self.scaler._remove_model(self)
            for hook in self._backward_hooks or ():
                hook.remove()

    def modules(self) -> Iterator[torch.nn.Module]:
        return (state.module for state in self._module_states)

    def _roots(self) -> list[ModuleState]:
        return [state for state in self._module_states if state.is_root] or list(self._module_states)

    def named_parameters(self) -> Iterator[tuple[str, torch.Tensor]]:
        return (pair for state in self._roots()[:1] for pair in state.module.named_parameters())

    def adopt_half_weights(self) -> None:
        for root in self._roots():
            for module in root.module.modules():
                state = state_of(module)
                halves = [name for name, param in module.named_parameters(recurse=False) if param.dtype in HALF]
                if halves and state is None:
                    state = ModuleState(module, self, None, is_root=False, masters={})
                    state.attach()
                for name in halves:
                    state.adopt(name)  # type: ignore[union-attr]
                    watch_all_optimizers()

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

    def before_call(self, state: ModuleState) -> None:
        """Checks that can only be made when the model runs: it may have been moved or wrapped since the transform."""
        if not self._checked:
            params = [param for module in self.modules() for param in module.parameters(recurse=False)]
            if (
                self.options.half_weights
                and is_distributed()
                and (any(map(is_sharded, params)) or any(map(is_fully_sharded, self.modules())))
            ):
                raise UsageError(
                    f"FSDP2 cannot shard master weights, but this model is at {self.options.level}. {FSDP_FIX}"
                )
            self._checked = True
            if params:
                self.warn_if_slow(params[0].device)
        wrapper = running_ddp()
        if wrapper is not None:
            if self.replicas is None or self.replicas.wrapper() is not wrapper:
                self.replicas = (
                    Replicas(wrapper, self.notices)
                    if any(module is state.module for module in wrapper.modules())
                    else self.replicas
                )
            syncing = wrapper.require_backward_grad_sync
            if self.replicas is not None and self.replicas.wrapper() is wrapper and torch.is_grad_enabled():
                self.replicas.syncing = syncing
        if self._backward_hooks is None and self.needs_scaling and torch.is_grad_enabled():
            self._watch_backward()
        if self.options.master_weights and "by hand" not in self.notices.messages:
            self._check_for_updates_by_hand(state)

    def _check_for_updates_by_hand(self, state: ModuleState) -> None:
        sample = [master for master in state.sample_masters if master.param.dtype in HALF]
        if sample and all(master.edits_by_hand >= _MANY_EDITS for master in sample):
            self.notices.once(
                "by hand",
                "half weights are being updated outside an optimizer, where small updates round away. Step with a "
                'torch optimizer, keep an EMA in a plain fp32 model that reads state_dict(), or use "O1".',
            )

    def _watch_backward(self) -> None:
        trained = [p for module in self.modules() for p in module.parameters(recurse=False) if p.requires_grad]
        watched = {id(p): p for p in trained[:1] + trained[len(trained) // 2 :][:1] + trained[-1:]}
        notices, scaler = self.notices, weakref.ref(self.scaler)

        def check(param: torch.Tensor) -> None:
            owner = scaler()
            if not scaled_backward_is_running() and owner is not None and owner._is_scaling():
                notices.once(
                    "unscaled",
                    "a backward through an fp16 model ran without the scaler, so small gradients underflow to zero. "
                    "Call scaler.backward(loss) and scaler.step(optimizer), or use bf16.",
                )

        self._backward_hooks = [param.register_post_accumulate_grad_hook(check) for param in watched.values()]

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
    if options.level == "O0":
        return Policy(FP32, fp32_reason="O0 runs everything in fp32")
    lists = options.level == "O3", options.keep_batchnorm_fp32, options.allow, options.deny
    compiled = options.backend != "eager"
    eager = options.capture and not compiled
    return Policy(options.dtype, *lists, disabled=options.disable_passes, eager=eager, compiled=compiled)
