"""Plans the fused update of torch's Adam, AdamW and SGD, on torch's own state. Planning changes nothing.

The kernels write through raw addresses, so each tensor's dtype, device and layout must be right at every step. The
first step validates them one by one and keeps an `UpdatePlan`. Later steps only compare them with it, in one call.
"""

from __future__ import annotations

import collections
import dataclasses
import math
import numbers
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

from ampfx._dtypes import CASTABLE, FP32
from ampfx._errors import UsageError, brief, is_out_of_memory
from ampfx._hardware import widest_dtype
from ampfx._torch.modes import no_grad_no_modes
from ampfx._torch.tensors import FakeTensor, guard_metadata, is_plain, local_part
from ampfx.kernels.runtime._cuda_graphs import is_capturing, refuse_cold_capture
from ampfx.kernels.step._batches import LowBits, Rule, Settings, Weights, is_dense, same_layout
from ampfx.kernels.step._select import kernels_for
from ampfx.masters._edits import detectors_of
from ampfx.masters._master_weight import MasterWeight, master_of
from ampfx.training._cuda_graphs import check_options_for_capture

_Class = TypeVar("_Class", bound=type)
_FUSED_TYPES: set[type] = {torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD}
_MOMENTS = {Rule.SGD: (), Rule.MOMENTUM: ("momentum_buffer",), Rule.ADAM: ("exp_avg", "exp_avg_sq")}
_PLAIN = (torch.nn.Parameter, torch.Tensor)
_PLANS: weakref.WeakKeyDictionary[Any, UpdatePlan] = weakref.WeakKeyDictionary()


def adapts(kind: _Class) -> _Class:
    """For a subclass of ours that changes nothing in the step."""
    _FUSED_TYPES.add(kind)
    return kind


def is_fused_type(optimizer: object) -> bool:
    return type(optimizer) in _FUSED_TYPES


@dataclasses.dataclass
class Update:
    """One step's input to the update kernel, with what must be done around its launch."""

    settings: list[Settings]
    batches: list[Weights]
    operands: _Operands

    @property
    def devices(self) -> tuple[torch.device, ...]:
        return tuple(batch.device for batch in self.batches)

    def begin(self) -> None:
        """Hand the optimizer the state that was made for it. The gradients must be true by now."""
        for param, made in self.operands.new_states.items():
            self.operands.optimizer.state[param].update(made)
        for copy, grad in self.operands.grad_copies:
            copy.copy_(grad)

    def finish(self) -> None:
        """Tell autograd that the weights changed, as an in-place op would."""
        torch.autograd.graph.increment_version(self.operands.params)
        for master in filter(None, self.operands.masters):
            master.mark_written(resamples=False)
            master.finish_backward()
        for detector in self.operands.detectors:
            detector.after_step()
        if is_capturing():
            for master in filter(None, self.operands.masters):
                master.is_replayed = True
            for detector in self.operands.detectors:
                detector.stop()

    def all_or_nothing(self, launch: Callable[[], None]) -> None:
        """Run a step's launches. If they fail once some weights have been updated, the others are updated too."""
        try:
            launch()
        except BaseException as error:
            if not any(batch.is_updated for batch in self.batches):
                self.drop_first_state()
                raise
            launch()  # It passes over the batches that are done.
            if not is_out_of_memory(error):  # A loop that caught that would take the step again.
                raise

    def drop_first_state(self) -> None:
        """After a skip, take away again the state of the weights that had none."""
        for param in self.operands.had_no_state:
            self.operands.optimizer.state.pop(param, None)


class _Operands:
    """The tensors of the weights that have a gradient now, in columns with a row for each weight."""

    def __init__(self, optimizer: Any, true_grads: Mapping[int, torch.Tensor]) -> None:
        self.optimizer = optimizer
        self.params: list[torch.Tensor] = []
        self.groups: list[int] = []
        for index, group in enumerate(optimizer.param_groups):
            self.params += [param for param in group["params"] if param.grad is not None]
            self.groups += [index] * (len(self.params) - len(self.groups))
        self.grads: list[Any] = [true_grads.get(id(param), param.grad) for param in self.params]
        self.masters: list[MasterWeight | None] = list(map(master_of, self.params))
        self.states: list[dict[str, Any]] = [optimizer.state.get(param) or {} for param in self.params]
        self.detectors = detectors_of(self.masters)
        self.new_states: dict[torch.Tensor, dict[str, Any]] = {}
        self.had_no_state: list[torch.Tensor] = []
        self.grad_copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    def identity(self, rules: list[Rule]) -> tuple[Any, ...] | None:
        """What a plan rests on besides the tensors' metadata. None for subclasses, which are validated at each step."""
        if not set(map(type, self.params)).issubset(_PLAIN):
            return None
        exact = [master and master.exact for master in self.masters]
        return rules, self.groups, exact

    def batch(self, rule: Rule, kind: LowBits, rows: list[int], *, are_plain: bool) -> Weights:
        def column(values: list[Any]) -> list[Any]:
            chosen = [values[row] for row in rows]
            return chosen if are_plain else list(map(local_part, chosen))

        def from_state(name: str) -> list[Any]:
            return column([state.get(name) for state in self.states])

        batch = Weights(rule, kind, column(self.params), column(self.grads), groups=column(self.groups))
        if kind is not LowBits.NONE:
            batch.low_bits = column([master and master.low_bits for master in self.masters])
        if rule is not Rule.SGD:
            batch.first_moments = from_state(_MOMENTS[rule][0])
        if rule is Rule.ADAM:
            batch.second_moments, batch.steps = from_state("exp_avg_sq"), from_state("step")
        return batch


class UpdatePlan:
    """Which weights share each launch, and the metadata that all tensors had when they were validated.

    It holds no tensor, so state that is moved or dropped between steps is freed.
    """

    def __init__(self, identity: Any, launches: list[tuple[Rule, LowBits, list[int]]], batches: list[Weights]) -> None:
        self._identity, self._launches = identity, launches
        self._is_as_validated = guard_metadata(_tensors_in(batches))
        self._addresses = _addresses_in(batches)

    def batches_for(self, operands: _Operands, identity: Any) -> list[Weights] | None:
        """This step's batches, or None if anything has changed."""
        if identity != self._identity:
            return None
        batches = [operands.batch(*launch, are_plain=True) for launch in self._launches]
        # Weights that have moved may now share memory.
        return (
            batches
            if self._is_as_validated(*_tensors_in(batches)) and _addresses_in(batches) == self._addresses
            else None
        )


def _addresses_in(batches: list[Weights]) -> list[list[int]]:
    return [list(map(torch.Tensor.data_ptr, batch.weights)) for batch in batches]


def _tensors_in(batches: list[Weights]) -> list[torch.Tensor]:
    tensors: list[torch.Tensor] = []
    for batch in batches:
        tensors += (
            batch.weights + batch.grads + batch.low_bits + batch.first_moments + batch.second_moments + batch.steps
        )
    return tensors


@no_grad_no_modes
def plan_update(
    optimizer: Any, max_norm: float = math.inf, true_grads: Mapping[int, torch.Tensor] | None = None
) -> Update | str:
    """The optimizer's next update, or the reason that it cannot be fused. All that can fail has been done by then.

    `true_grads` are the tensors into which gradients are about to be unscaled, by the id of their weight.
    """
    reason = _why_not_options(optimizer)
    if reason is not None:
        return reason
    groups = [
        _settings(group, not isinstance(optimizer, torch.optim.SGD), max_norm) for group in optimizer.param_groups
    ]
    rules, operands = [rule for rule, _ in groups], _Operands(optimizer, true_grads or {})
    identity, plan = operands.identity(rules), _PLANS.get(optimizer)
    batches = None if plan is None else plan.batches_for(operands, identity)
    if batches is None:
        reason = _why_not_tensors(operands)
        if reason is not None:
            return reason
        if is_capturing() and _lacks_tensors(operands, rules):  # Each replay would make them anew.
            refuse_cold_capture("this optimizer has not stepped these weights yet")
        launches = _prepare(operands, rules)
        batches = [operands.batch(*launch, are_plain=identity is not None) for launch in launches]
        for batch in batches:
            kernels_for(batch.device).for_weights(batch)
        if identity is not None and batches:
            _PLANS[optimizer] = UpdatePlan(identity, launches, batches)
    settings, is_captured = [settings for _, settings in groups], is_capturing()
    needs_triton = is_captured or any(isinstance(each.lr, torch.Tensor) for each in settings)
    if needs_triton and not all(kernels_for(batch.device).is_capturable(batch) for batch in batches):
        return "a capture, and a learning rate on the device, need Triton's kernels"
    if is_captured:
        check_options_for_capture(optimizer)
    for detector in operands.detectors:
        detector.look()
    return Update(settings, batches, operands)


def why_not_fused(optimizer: Any) -> str | None:
    """Why `plan_update` would refuse an optimizer as it is now, or None. It allocates nothing."""
    return _why_not_options(optimizer) or _why_not_tensors(_Operands(optimizer, {}))


def _why_not_options(optimizer: Any) -> str | None:
    if not is_fused_type(optimizer):
        return "only torch's own Adam, AdamW and SGD are fused"
    for group in optimizer.param_groups:
        for option in ("amsgrad", "differentiable", "dampening"):
            if group.get(option):
                return f"{option} is not fused"
        # Schedulers keep copies of the learning rate in the group too.
        options = group.get("eps"), group["weight_decay"], group.get("momentum"), *group.get("betas", ())
        if any(isinstance(value, torch.Tensor) for value in options):
            return "an option that is a tensor is not fused, unless it is the learning rate"
    return None


def _why_not_tensors(operands: _Operands) -> str | None:
    addresses = []
    for param, grad, master in zip(operands.params, operands.grads, operands.masters, strict=True):
        weight = local_part(param)
        if type(weight) not in (*_PLAIN, FakeTensor):
            return "it has a tensor subclass among its weights"
        if grad.layout is not torch.strided or weight.layout is not torch.strided:
            return "it has a sparse gradient"
        if (weight.dtype is not FP32 and master is None) or grad.dtype not in CASTABLE:
            return f"it has a {weight.dtype} weight that ampfx does not manage"
        if not is_dense(weight):
            return "it has a weight that is not one run of memory"
        if type(weight) is not FakeTensor and weight.numel():
            addresses.append(weight.data_ptr())
    return "two of its weights share memory" if len(set(addresses)) < len(addresses) else None


def _settings(group: dict[str, Any], adam: bool, max_norm: float) -> tuple[Rule, Settings]:
    lr, decay, sign = group["lr"], group["weight_decay"], -1.0 if group["maximize"] else 1.0
    if isinstance(lr, torch.Tensor):
        lr = lr.item() if lr.is_cpu else lr.reshape(()).to(widest_dtype(lr.device))
    if not adam:
        rule = Rule.MOMENTUM if group["momentum"] else Rule.SGD
        return rule, Settings(lr, sign, decay, beta1=group["momentum"], nesterov=group["nesterov"], max_norm=max_norm)
    l2, factor = (0.0, 1 - lr * decay) if group["decoupled_weight_decay"] else (decay, 1.0)
    beta1, beta2 = group["betas"]
    return Rule.ADAM, Settings(lr, sign, l2, factor, beta1, beta2, group["eps"], max_norm=max_norm)


def _lacks_tensors(operands: _Operands, rules: list[Rule]) -> bool:
    rows = zip(operands.params, operands.groups, operands.states, strict=True)
    lacks_low_bits = any(master and master.exact and master.low_bits is None for master in operands.masters)
    return lacks_low_bits or any(_missing_state(rules[group], state, param) for param, group, state in rows)


def _prepare(operands: _Operands, rules: list[Rule]) -> list[tuple[Rule, LowBits, list[int]]]:
    """Make whatever tensor is missing or unfit for the kernels, and sort the rows into launches."""
    launches: dict[tuple[Any, ...], list[int]] = collections.defaultdict(list)
    for row, (param, master) in enumerate(zip(operands.params, operands.masters, strict=True)):
        rule, weight, grad = rules[operands.groups[row]], local_part(param), local_part(operands.grads[row])
        if not same_layout(grad, weight):
            operands.grads[row] = torch.empty_like(weight, dtype=grad.dtype)
            operands.grad_copies.append((operands.grads[row], grad))
        state = operands.states[row]
        if made := _missing_state(rule, state, param):
            operands.states[row], operands.new_states[param] = {**state, **made}, made
            if not state:
                operands.had_no_state.append(param)
        kind = LowBits.NONE if master is None else master.low_bits_for_update()[0]
        launches[rule, kind, weight.device, weight.dtype, grad.dtype].append(row)
    return [(rule, kind, rows) for (rule, kind, *_), rows in launches.items()]


def _check_state(rule: Rule, state: dict[str, Any], param: torch.Tensor) -> None:
    """Refuse state that torch's own step could not use. A kernel would read it, or past it, without a word."""
    names = (*_MOMENTS[rule], "step") if rule is Rule.ADAM else _MOMENTS[rule]
    present = [name for name in names if state.get(name) is not None]
    problems = [f"{name} is missing" for name in names if present and name not in present]
    for name in present:
        value = state[name]
        if name == "step":
            count = value.item() if is_plain(value) and value.numel() == 1 and value.is_cpu else value
            is_count = (
                count.numel() == 1
                if torch.is_tensor(count)
                else isinstance(count, numbers.Real) and 0 <= float(count) < math.inf
            )
            problems += [] if is_count else [f"step is {brief(value)}"]
        elif not (isinstance(value, torch.Tensor) and value.is_floating_point() and value.layout is torch.strided):
            problems.append(f"{name} is {brief(value)}")
        elif value.shape != param.shape:
            problems.append(f"{name} is {tuple(value.shape)} and the weight is {tuple(param.shape)}")
        elif value.is_meta and not param.is_meta:
            problems.append(f"{name} is on the meta device")
    if problems:
        raise UsageError(
            f"Optimizer state must be whole and have its weight's shape, but {problems[0]}. Load the state that was "
            "saved with this model, or make a new optimizer."
        )


def _missing_state(rule: Rule, state: dict[str, Any], param: torch.Tensor) -> dict[str, torch.Tensor]:
    """The entries that a weight's state lacks, or has in another dtype, device or layout than the kernels need."""
    _check_state(rule, state, param)
    weight, made = local_part(param), {}
    step = state.get("step")
    # As with torch's fused=True, the count lives on the device, where a skipped step can leave it alone.
    if rule is Rule.ADAM and not (
        isinstance(step, torch.Tensor) and step.dtype is FP32 and step.device == weight.device
    ):
        made["step"] = (
            torch.zeros((), dtype=FP32, device=weight.device)
            if step is None
            else torch.as_tensor(step).to(weight.device, FP32)
        )
    for name in _MOMENTS[rule]:
        moment = state.get(name)
        if moment is None:
            made[name] = torch.zeros_like(param, dtype=FP32)
        elif not (moment.dtype is FP32 and moment.device == param.device and same_layout(local_part(moment), weight)):
            made[name] = torch.empty_like(param, dtype=FP32).copy_(moment)
    return made
