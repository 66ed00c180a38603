"""Plans the fused update of torch's Adam, AdamW and SGD, on torch's own state. Planning changes nothing.

The kernels write through raw addresses, so each tensor's dtype, device and layout must be right at every step. The
first step validates them one by one and keeps an `UpdatePlan`. Later steps only compare them with it, in one call.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

from ampfx._dtypes import CASTABLE, FP32, HALF
from ampfx._errors import is_out_of_memory
from ampfx._hardware import widest_dtype
from ampfx._torch.modes import no_grad_no_modes
from ampfx._torch.tensors import FakeTensor, guard_metadata, local_part
from ampfx.kernels.runtime._cuda_graphs import is_capturing, refuse_cold_capture
from ampfx.kernels.step._batches import Rule, Settings, Weights, is_dense, same_layout
from ampfx.kernels.step._select import kernels_for
from ampfx.optim import _coded_state
from ampfx.optim._cuda_graphs import check_options_for_capture
from ampfx.optim._rule_state import MOMENTS, UNCORRECTED_STEP, counts_steps, missing_state

_Class = TypeVar("_Class", bound=type)
_FUSED_TYPES: set[type] = {torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD}
_PLAIN = (torch.nn.Parameter, torch.Tensor)
_PLANS: weakref.WeakKeyDictionary[Any, UpdatePlan] = weakref.WeakKeyDictionary()


def adapts(kind: _Class) -> _Class:
    """For a subclass of ours that changes nothing in the step."""
    _FUSED_TYPES.add(kind)
    return kind


def has_8bit_moments(optimizer: object) -> bool:
    """Such an optimizer has no update but the fused one, and looks after its own state."""
    return getattr(optimizer, "_has_8bit_moments", False)


def is_fused_type(optimizer: object) -> bool:
    return type(optimizer) in _FUSED_TYPES


@dataclasses.dataclass
class Update:
    """One step's input to the update kernel, with what must be done around its launch."""

    settings: list[Settings]
    batches: list[Weights]
    operands: list[_Operands]
    """One for each optimizer."""

    @property
    def devices(self) -> tuple[torch.device, ...]:
        return tuple(batch.device for batch in self.batches)

    def join(self, other: Update) -> Update:
        """Take in another optimizer's update."""
        for batch in other.batches:
            batch.groups = [len(self.settings) + group for group in batch.groups]
        return Update(self.settings + other.settings, self.batches + other.batches, self.operands + other.operands)

    def begin(self) -> None:
        """Hand each optimizer the state that was made for it. The gradients must be true by now."""
        for operands in self.operands:
            for param, made in operands.new_states.items():
                operands.optimizer.state[param].update(made)
            for copy, grad in operands.grad_copies:
                copy.copy_(grad)

    def finish(self) -> None:
        """Tell autograd that the weights changed, as an in-place op would."""
        for operands in self.operands:
            torch.autograd.graph.increment_version(operands.params)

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
        for operands in self.operands:
            for param in operands.had_no_state:
                operands.optimizer.state.pop(param, None)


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
        self.states: list[dict[str, Any]] = [optimizer.state.get(param) or {} for param in self.params]
        self.new_states: dict[torch.Tensor, dict[str, Any]] = {}
        self.had_no_state: list[torch.Tensor] = []
        self.grad_copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    def identity(self, rules: list[Rule]) -> tuple[Any, ...] | None:
        """What a plan rests on besides the tensors' metadata. None for subclasses, which are validated at each step."""
        if not set(map(type, self.params)).issubset(_PLAIN):
            return None
        return rules, self.groups

    def rule_for(self, row: int, rules: list[Rule]) -> Rule:
        """A weight whose state was made in one form keeps it."""
        state = self.states[row]
        may_be_coded = has_8bit_moments(self.optimizer) and "exp_avg" not in state
        if may_be_coded and (_coded_state.CODES[0] in state or _coded_state.is_coded(self.params[row])):
            return Rule.ADAM_8BIT
        return rules[self.groups[row]]

    def batch(self, rule: Rule, rows: list[int], *, are_plain: bool) -> Weights:
        def column(values: list[Any]) -> list[Any]:
            chosen = [values[row] for row in rows]
            return chosen if are_plain else list(map(local_part, chosen))

        def from_state(name: str) -> list[Any]:
            return column([state.get(name) for state in self.states])

        batch = Weights(rule, column(self.params), column(self.grads), groups=column(self.groups))
        if rule is Rule.ADAM_8BIT:
            batch.first_moments, batch.second_moments, batch.scales = map(from_state, _coded_state.CODES)
        elif rule is Rule.ADAM:
            batch.first_moments, batch.second_moments = map(from_state, MOMENTS[rule])
        elif rule is Rule.MOMENTUM:
            batch.first_moments = from_state("momentum_buffer")
        if counts_steps(rule, batch.weights[0]):
            batch.steps = from_state("step")
        return batch


class UpdatePlan:
    """Which weights share each launch, and the metadata that all tensors had when they were validated.

    It holds no tensor, so state that is moved or dropped between steps is freed.
    """

    def __init__(self, identity: Any, launches: list[tuple[Rule, list[int]]], batches: list[Weights]) -> None:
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
    return list(itertools.chain.from_iterable(column for batch in batches for column in batch.columns))


@no_grad_no_modes
def plan_update(
    optimizer: Any,
    max_norm: float = math.inf,
    true_grads: Mapping[int, torch.Tensor] | None = None,
    *,
    in_own_step: bool = False,
) -> Update | str:
    """The optimizer's next update, or the reason that it cannot be fused. All that can fail has been done by then.

    `true_grads` are the tensors into which gradients are about to be unscaled, by the id of their weight.
    """
    reason = (None if in_own_step else _why_not_type(optimizer)) or _why_not_options(optimizer)
    if reason is not None:
        return reason
    groups = settings_of(optimizer, max_norm)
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
    return Update(settings, batches, [operands])


def why_not_fused(optimizer: Any) -> str | None:
    """Why `plan_update` would refuse an optimizer as it is now, or None. It allocates nothing."""
    return _why_not_type(optimizer) or _why_not_options(optimizer) or _why_not_tensors(_Operands(optimizer, {}))


def _why_not_type(optimizer: Any) -> str | None:
    return None if is_fused_type(optimizer) else "only torch's own Adam, AdamW and SGD, and ampfx's, are fused"


def _why_not_options(optimizer: Any) -> str | None:
    for group in optimizer.param_groups:
        for option in ("amsgrad", "differentiable", "dampening"):
            if group.get(option):
                return f"{option} is not fused"
        if not group.get("bias_correction", True) and any(param.dtype in HALF for param in group["params"]):
            return "without bias correction it counts no steps, which the rounding of half weights needs"
        # Schedulers keep copies of the learning rate in the group too.
        options = group.get("eps"), group["weight_decay"], group.get("momentum"), *group.get("betas", ())
        if any(isinstance(value, torch.Tensor) for value in options):
            return "an option that is a tensor is not fused, unless it is the learning rate"
    return None


def _why_not_tensors(operands: _Operands) -> str | None:
    addresses = []
    for param, grad in zip(operands.params, operands.grads, strict=True):
        weight = local_part(param)
        if type(weight) not in (*_PLAIN, FakeTensor):
            return "it has a tensor subclass among its weights"
        if grad.layout is not torch.strided or weight.layout is not torch.strided:
            return "it has a sparse gradient"
        if weight.dtype not in CASTABLE or grad.dtype not in CASTABLE:
            return f"it has a {weight.dtype} weight"
        if not is_dense(weight):
            return "it has a weight that is not one run of memory"
        if type(weight) is not FakeTensor and weight.numel():
            addresses.append(weight.data_ptr())
    return "two of its weights share memory" if len(set(addresses)) < len(addresses) else None


def settings_of(optimizer: Any, max_norm: float) -> list[tuple[Rule, Settings]]:
    """For each of its groups."""
    return [_settings(group, not isinstance(optimizer, torch.optim.SGD), max_norm) for group in optimizer.param_groups]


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
    return any(
        missing_state(operands.rule_for(row, rules), operands.states[row], param)
        for row, param in enumerate(operands.params)
    )


def _prepare(operands: _Operands, rules: list[Rule]) -> list[tuple[Rule, list[int]]]:
    """Make whatever tensor is missing or unfit for the kernels, and sort the rows into launches."""
    launches: dict[tuple[Any, ...], list[int]] = collections.defaultdict(list)
    for row, param in enumerate(operands.params):
        rule, weight, grad = operands.rule_for(row, rules), local_part(param), local_part(operands.grads[row])
        if not same_layout(grad, weight):
            operands.grads[row] = torch.empty_like(weight, dtype=grad.dtype)
            operands.grad_copies.append((operands.grads[row], grad))
        state = operands.states[row]
        made = missing_state(rule, state, param)
        if rule is Rule.ADAM and not operands.optimizer.param_groups[operands.groups[row]].get("bias_correction", True):
            made["step"] = torch.full((), UNCORRECTED_STEP, dtype=FP32, device=weight.device)
        if made:
            operands.states[row], operands.new_states[param] = {**state, **made}, made
            if not state:
                operands.had_no_state.append(param)
        launches[rule, weight.device, weight.dtype, grad.dtype].append(row)
    return [(rule, rows) for (rule, *_), rows in launches.items()]
