"""The companion of a transformed model."""

from __future__ import annotations

import collections
import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from ampfx._errors import ArgumentError, ArgumentTypeError, NonFiniteError, brief, check_flag
from ampfx.kernels.runtime._cuda_graphs import is_capturing
from ampfx.optim import _scaler_state
from ampfx.optim._backward import Backward
from ampfx.optim._cuda_graphs import LISTENER
from ampfx.optim._grad_scales import GRAD_SCALES
from ampfx.optim._iteration import Iteration
from ampfx.optim._leaves import leaves_of
from ampfx.optim._loss_scale import LossScale, ScaleValue, check_count, check_number, check_rule, check_scale
from ampfx.optim._monitor import Outcome, StepMonitor, StepResult
from ampfx.optim._optimizer_hooks import attach
from ampfx.optim._optimizer_state import check_optimizer, check_optimizers, params_of
from ampfx.optim._paths import bound_step, take_step, take_step_with_closure, why_general_path
from ampfx.optim._ranks import is_distributed, total_over_ranks
from ampfx.optim._registry import Model, ScalerRegistry, distinct
from ampfx.optim._scaler_state import ScalerState
from ampfx.optim._step import Step, StepInputs
from ampfx.optim._step_graph import Shape, backward_graph, on_device, step_graph
from ampfx.optim._step_passes import compiled
from ampfx.optim._update_plan import is_fused_type
from ampfx.rules._modes import outside_any_scope

_LOSSES_KEPT = 64


class Scaler:
    """A loss scaler that also unscales and checks the gradients, and steps optimizers.

    Use `backward` and `step`, or the calls of `torch.amp.GradScaler`. A dynamic scale is multiplied by `backoff_factor`
    after a non-finite step and by `growth_factor` after `growth_interval` clean ones, between `min_scale` and
    `max_scale`. After `max_skipped` non-finite steps in a row, `step` raises `NonFiniteError`. With `enabled=False`
    nothing is scaled or skipped. Ranks in `process_group` share one skip decision, norm and scale. `device` is
    GradScaler's argument, and changes nothing: the scale goes where the loss is.
    """

    __module__ = "ampfx"

    def __init__(
        self,
        device: str | torch.device | None = None,
        init_scale: float = 2**16,
        growth_factor: float = 2,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
        *,
        min_scale: float = 2**-4,
        max_scale: float = 2**24,
        dynamic: bool = True,
        max_skipped: int = 100,
        process_group: torch.distributed.ProcessGroup | None = None,
    ) -> None:
        if not isinstance(device, (str, torch.device, type(None))):
            raise ArgumentTypeError(
                f'device must be a name such as "cuda", or None, but got {brief(device)}. Name init_scale=.'
            )
        enabled = bool(enabled) if type(enabled) is int else enabled
        rule = check_rule(growth_factor, backoff_factor, growth_interval, min_scale, max_scale)
        self._scale = LossScale(check_scale("init_scale", init_scale), rule, dynamic=check_flag("dynamic", dynamic))
        self._enabled = check_flag("enabled", enabled)
        if not enabled:
            self._scale = LossScale(1.0, rule, dynamic=False)
        self._max_skipped = check_count("max_skipped", max_skipped, 1, 100)
        if process_group is not None and not isinstance(process_group, torch.distributed.ProcessGroup):
            raise ArgumentTypeError(
                f"process_group must be a ProcessGroup or None, but got {brief(process_group)}. "
                "Use, for example, torch.distributed.group.WORLD."
            )
        self._group = process_group
        self._registry = ScalerRegistry()
        self._backward = Backward(self._registry)
        self._monitor = StepMonitor()
        self._losses: collections.deque[torch.Tensor] = collections.deque(maxlen=_LOSSES_KEPT)
        self._stepped = False
        self._calls_update: bool | None = None
        """Whether the loop calls `update` after its steps. None until it has shown that."""

    @outside_any_scope
    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        """Run a scaled backward and unscale. On return every `.grad` is true. Takes `Tensor.backward`'s keywords."""
        if not isinstance(loss, torch.Tensor):
            raise ArgumentTypeError(
                f"The loss must be a tensor, but got {brief(loss)}. Pass the scalar itself, such as output.loss."
            )
        if loss.numel() != 1 and kwargs.get("gradient") is None:
            raise ArgumentError(
                f"The loss must be one number, but its shape is {tuple(loss.shape)}. Reduce it, as with loss.mean(), "
                "or pass gradient=."
            )
        if self._iteration.is_claiming:
            self._iteration.stop_claiming(self._registry.parameters())
        scale = self._begin(loss, is_next=True)
        self._iteration.has_backward = True
        self._backward.run(loss, scale, kwargs)

    @outside_any_scope
    def scale(self, outputs: Any) -> Any:
        """Multiply a tensor, or each in an iterable, by the scale. Gradients stay scaled until `unscale_` or `step`."""
        if isinstance(outputs, torch.Tensor):
            return self._scaled(outputs)
        if isinstance(outputs, (str, Mapping)) or not isinstance(outputs, Iterable):
            raise ArgumentTypeError(
                f"scale takes a tensor or an iterable of tensors, but got {brief(outputs)}. Pass the loss itself."
            )
        scaled = [self.scale(output) for output in outputs]
        return tuple(scaled) if isinstance(outputs, tuple) else scaled

    def _scaled(self, output: torch.Tensor) -> torch.Tensor:
        reached = leaves_of([output]) if self._is_scaling() else None
        weights = [leaf for leaf in reached.leaves if isinstance(leaf, torch.nn.Parameter)] if reached else []
        before = self._iteration
        if self._calls_update is None and before.has_scale and before.has_stepped_all(weights):
            self._calls_update = False
        is_in_users_graph = self._scale.is_in_cuda_graph and LISTENER.get() is None
        is_next = before.has_backward or is_in_users_graph or not before.stepped or self._calls_update is False
        scale = self._begin(output, is_next=is_next)
        self._iteration.has_scale = True
        if scale is not None and not self._backward.unscales_at_once:
            self._iteration.expect_scaled(scale, [*self._registry.parameters(), *weights])
        return self._backward.scaled(output, reached, scale)

    def _begin(self, loss: torch.Tensor, *, is_next: bool) -> ScaleValue | None:
        """The scale for a new backward; None if it is always 1."""
        if (listener := LISTENER.get()) is not None:
            listener.meet(self)
        self._backward.finish_failed()
        if self._stepped:
            self._stepped = False
            self._losses.clear()
        if loss.numel() == 1:
            self._losses.append(loss.detach())
        if is_next:
            if self._iteration.stepped:
                self._end_iteration()
            self._scale.commit()
        return None if self._scale.is_one else self._scale.current(loss.device)

    @outside_any_scope
    def unscale_(self, optimizer: torch.optim.Optimizer) -> None:
        """Make this optimizer's gradients true. Those that already are stay as they are."""
        self.attach(optimizer)
        params = params_of(optimizer)
        self._iteration.claim(params, are_now_unscaled=True)
        GRAD_SCALES.unscale(params)
        if self._scale.dynamic and self._iteration.has_scale and optimizer not in self._iteration.stepped:
            self._iteration.only_unscaled[optimizer] = GRAD_SCALES.measured(params)

    def _end_iteration(self) -> None:
        if self._iteration.is_claiming:
            self._iteration.claim(self._registry.parameters())
        self._backward.iteration = Iteration()

    @property
    def _iteration(self) -> Iteration:
        return self._backward.iteration

    @outside_any_scope
    def step(
        self,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        closure: Callable[[], Any] | None = None,
        *args: Any,
        max_grad_norm: float | None = None,
        **kwargs: Any,
    ) -> StepResult:
        """Check the gradients, clip them to a 2-norm of `max_grad_norm`, and update. A non-finite step is skipped.

        A list of optimizers has one norm and one clip, and all of them skip or none. A `closure` recomputes the loss
        and calls `scaler.backward`. Further arguments go to `optimizer.step`. The result has `.skipped` and
        `.grad_norm`.
        """
        max_norm = math.inf
        if max_grad_norm is not None:
            max_norm = check_number("max_grad_norm", max_grad_norm, "a positive number or None", lambda x: x > 0, 1.0)
        optimizers = check_optimizers(optimizer)
        closures, own_steps = zip(*(bound_step(each, closure, args, kwargs) for each in optimizers), strict=True)
        closure = closures[0]
        if closure is not None and len(optimizers) > 1:
            raise ArgumentError(
                f"A closure belongs to one optimizer, but got {len(optimizers)}. Call it yourself before the step."
            )
        self.attach(*optimizers)
        if (listener := LISTENER.get()) is not None:
            listener.before_step(optimizers)
        if self._iteration.is_like_grad_scaler and not self._iteration.stepped.isdisjoint(optimizers):
            self._calls_update = False  # GradScaler would refuse this second step.
        if closure is not None and is_fused_type(optimizers[0]):  # These evaluate it once, first.
            with torch.enable_grad():
                closure()
            closure = None
        inputs = self._inputs(optimizers, max_norm)
        if closure is None:
            self._iteration.claim(inputs.params, are_now_unscaled=True)
            stepped = take_step(inputs, list(own_steps), can_skip=self._enabled)
        else:
            stepped = take_step_with_closure(inputs, own_steps[0], closure, can_skip=self._enabled)
        for each, reason in stepped.why_not_fused.items():
            self._iteration.stepped.add(each)
            self._iteration.only_unscaled.pop(each, None)
            self._registry.optimizers[each] = reason
        self._stepped = True
        self._registry.repair_statistics()
        if self._enabled and stepped.outcome is not None:
            if not is_capturing():
                self._report(stepped.outcome)
            elif listener is not None:
                listener.after_step(self, stepped.outcome)
            else:
                self._monitor.count_in_graph(stepped.total)
        return StepResult(stepped.total, self._enabled)

    def _inputs(self, optimizers: list[Any], max_norm: float = math.inf) -> StepInputs:
        params = distinct(*map(params_of, optimizers))
        group = self._group or self._registry.group_with_strays(params)
        return StepInputs(optimizers, params, self._scale, group, max_norm, self._losses)

    def attach(self, *optimizers: torch.optim.Optimizer) -> None:
        """Have these optimizers step half weights in fp32 and round them stochastically, and keep their state in fp32.

        `step` does that too. Call it before `optimizer.load_state_dict`, and before a plain `optimizer.step()`.
        """
        for optimizer in optimizers:
            check_optimizer(optimizer)
        if (listener := LISTENER.get()) is not None:
            listener.meet(self)
        self._backward.finish_failed()
        for optimizer in optimizers:
            attach(optimizer)
            if optimizer not in self._registry.optimizers:
                self._backward.meet(params_of(optimizer))
                self._registry.optimizers[optimizer] = why_general_path(optimizer)

    @outside_any_scope
    def update(self, new_scale: float | torch.Tensor | None = None) -> None:
        """Let the scale change now, or set it. Without this call it changes when the next iteration begins."""
        value = None if new_scale is None or not self._enabled else check_scale("new_scale", new_scale)
        if self._iteration.stepped:
            self._calls_update = True
        for optimizer, parts in self._iteration.only_unscaled.items():  # The loop has left their step out.
            if parts:
                inputs = self._inputs([optimizer])
                total = torch.cat([on_device(part, parts[0].device) for part in parts]).sum()
                self._scale.count(
                    total_over_ranks(total, None, [], inputs.params, inputs.group) if is_distributed() else total
                )
        if self._iteration.stepped or self._iteration.only_unscaled:
            self._end_iteration()
        if value is not None:
            old = self._scale
            self._scale = LossScale(value, old.rule, dynamic=old.dynamic, clean_steps=old.read(pending=False)[1])
            self._scale.succeed(old)
        self._scale.commit()

    @outside_any_scope
    def get_scale(self) -> float:
        """The scale in force. After `backward` and `step`, that of the next backward. This waits for the device."""
        waits_for_update = self._iteration.is_like_grad_scaler and self._calls_update is not False
        return self._scale.read(pending=not waits_for_update)[0]

    def get_growth_factor(self) -> float:
        return self._scale.rule.growth_factor

    def set_growth_factor(self, new_factor: float) -> None:
        self._change_rule(growth_factor=new_factor)

    def get_backoff_factor(self) -> float:
        return self._scale.rule.backoff_factor

    def set_backoff_factor(self, new_factor: float) -> None:
        self._change_rule(backoff_factor=new_factor)

    def get_growth_interval(self) -> int:
        return self._scale.rule.growth_interval

    def set_growth_interval(self, new_interval: int) -> None:
        self._change_rule(growth_interval=new_interval)

    @outside_any_scope
    def _change_rule(self, **changed: Any) -> None:
        self._scale.rule = check_rule(*self._scale.rule._replace(**changed))
        if self._scale.since_change is not None:  # A step has gone by the old rule.
            self._scale.count(self._scale.since_change)

    def is_enabled(self) -> bool:
        return self._enabled

    def stats(self) -> dict[str, float]:
        """Numbers for a logger, with an `overflow/<name>` for each parameter at fault in the last skipped step.

        This waits for the device.
        """
        monitor = self._monitor
        monitor.catch_up(wait=True)
        culprits = self._registry.names(monitor.last_skipped.culprits()) if monitor.last_skipped else []
        counts = {"steps_taken": monitor.taken, "steps_skipped": monitor.skipped, "skipped_in_a_row": monitor.in_a_row}
        return {"scale": self.get_scale(), **counts, **{f"overflow/{name}": 1 for name in culprits}}

    def state_dict(self) -> dict[str, Any]:
        """Plain numbers, which GradScaler can load too; `{}` if the scaler is disabled."""
        return _scaler_state.to_dict(self._state()) if self._enabled else {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load what this class or GradScaler saved. A damaged state is an error, and changes nothing."""
        if not self._enabled or (isinstance(state_dict, Mapping) and not state_dict):
            return  # A disabled scaler saves nothing, and knows nothing of the scale.
        state = _scaler_state.from_dict(state_dict, self._state())
        # A bf16 run's fixed scale of 1 must not switch off the scaling of an fp16 run that resumes from it.
        if state.scale.is_one and any(model.needs_scaling for model in self._registry.models):
            state = state._replace(scale=self._scale)
        self._set_state(state)

    # What the other parts of ampfx may call. They leave the fields alone.

    def _add_model(self, model: Model) -> None:
        self._registry.models[model] = None

    def _remove_model(self, model: Model) -> None:
        self._registry.models.pop(model, None)

    def _count_steps(self) -> int:
        """Those taken and those skipped. This waits for the device."""
        state = self._state()
        return state.taken + state.skipped

    def _is_scaling(self) -> bool:
        return not self._scale.is_one

    def _is_accumulating_locally(self) -> bool:
        """Whether a model's last forward ran under DDP's `no_sync`."""
        return any(model.replicas is not None and not model.replicas.syncing for model in self._registry.models)

    def _unscale_after_each_backward(self) -> None:
        """From now on, `scale(loss).backward()` leaves true gradients."""
        self._backward.unscales_at_once = True

    def _unscale_all(self, leaves: Iterable[torch.Tensor]) -> None:
        """Make true the gradients of these leaves, and of every model and optimizer of this scaler."""
        self._end_iteration()
        if GRAD_SCALES.has_marks:
            GRAD_SCALES.unscale(distinct(leaves, self._registry.parameters()))

    def _report(self, outcome: Outcome) -> None:
        """Count a step once the device has judged it, and raise if too many have been skipped."""
        self._monitor.add(outcome)
        self._monitor.catch_up()
        if self._monitor.in_a_row >= self._max_skipped and self._monitor.last_skipped is not None:
            raise NonFiniteError(self._describe_failure())

    def _settle(self, *, has_failed: bool = False) -> None:
        """Leave nothing pending on the host, as between replays: each gradient is true, and the scale is the newest.

        After a capture that has failed, nothing has happened that could be pending.
        """
        if has_failed:
            self._backward.iteration = Iteration()
        self._unscale_all(())
        self._registry.repair_statistics()
        self._losses.clear()
        if not is_capturing():
            self._scale.commit()

    def _captured_options(self) -> tuple[Any, ...]:
        """What a CUDA graph of its work has frozen."""
        return self._scale.identity, self._backward.unscales_at_once

    def _found_inf(self, optimizers: Iterable[Any]) -> bool:
        """Unscale and check these optimizers' gradients, with one wait for the device and no step."""
        optimizers = list(optimizers)
        for optimizer in optimizers:
            self._iteration.claim(params_of(optimizer), are_now_unscaled=True)
        totals = [Step(self._inputs([optimizer])).run().total for optimizer in optimizers]
        self._registry.repair_statistics()
        return not math.isfinite(sum(on_device(total, totals[0].device) for total in totals))

    def _graphs(self, devices: tuple[torch.device, ...]) -> list[GraphModule]:
        """The graphs of a backward and a step, for weights on these devices."""
        step = compiled(step_graph, Shape(devices, devices, devices[0] if self._scale.dynamic else None))
        return [compiled(backward_graph, devices[0]), step] if self._is_scaling() else [step]

    def _optimizers(self) -> list[Any]:
        return list(self._registry.optimizers)

    def _general_paths(self) -> list[tuple[Any, str]]:
        """The optimizers that are not fused, each with the reason."""
        reasons = ((each, last or why_general_path(each)) for each, last in self._registry.optimizers.items())
        return [(optimizer, reason) for optimizer, reason in reasons if reason is not None]

    def _state(self) -> ScalerState:
        self._monitor.catch_up(wait=True)
        return ScalerState(self._scale, self._max_skipped, self._monitor.taken, self._monitor.skipped)

    def _set_state(self, state: ScalerState) -> None:
        state.scale.succeed(self._scale)
        self._scale, self._max_skipped = state.scale, state.max_skipped
        self._monitor.start_from(state.taken, state.skipped)

    def _describe_failure(self) -> str:
        outcome, count = self._monitor.last_skipped, self._monitor.in_a_row
        assert outcome is not None
        self._monitor.forget_run()
        start = f"{count} steps in a row were not finite, and were skipped; the weights are from the last good step."
        if not outcome.loss_was_finite():
            return (
                f"{start} The loss itself is not finite, which no loss scale can mend. Check the inputs for inf and "
                "NaN. If the model overflows in fp16, use bf16, or name the module in keep_fp32."
            )
        names = self._registry.names(outcome.culprits())
        where = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
        which = (
            f"the gradient of {where}"
            if names
            else "a gradient on another rank, or one that was clipped before the step,"
        )
        return (
            f"{start} The loss is finite, but {which} is not, at a loss scale of {self.get_scale():g}. Look for an op "
            "without a finite derivative, such as sqrt at 0. In fp16, name the module in keep_fp32, or lower the scale."
        )

    def __getstate__(self) -> dict[str, Any]:
        """A process group cannot be saved; models join the copy again as they are loaded."""
        saved = {"enabled": self._enabled, "state": _scaler_state.to_dict(self._state())}
        return saved | ({"unscales_at_once": True} if self._backward.unscales_at_once else {})

    def __setstate__(self, saved: dict[str, Any]) -> None:
        Scaler.__init__(self, enabled=saved["enabled"])
        self._backward.unscales_at_once = saved.get("unscales_at_once", False)
        self._set_state(_scaler_state.from_dict(saved["state"], self._state()))

    def __deepcopy__(self, memo: dict[int, Any]) -> Scaler:
        copied = copy.copy(self)
        copied._group = self._group
        return copied

    def __repr__(self) -> str:
        return f"Scaler(scale={self.get_scale():g}, dynamic={self._scale.dynamic}, enabled={self._enabled})"
