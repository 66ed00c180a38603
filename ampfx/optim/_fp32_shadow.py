"""The general path for half weights: any optimizer steps on fp32 copies, which are then rounded stochastically.

Changing a parameter's own dtype for the step would cut it off from DDP's hooks. So the step runs on a shadow of the
optimizer, which holds the copies in their place. torch's optimizers get one weight at a time. Any other may compute
something from all its weights, such as a norm or a step size, and so gets them together.
"""

from __future__ import annotations

import collections
import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch

from ampfx._errors import UsageError
from ampfx._interrupts import uninterrupted
from ampfx._torch.modes import no_grad_no_modes
from ampfx._torch.modules import count_as_stepped, step_without_hooks
from ampfx._torch.tensors import local_part, version_of
from ampfx.kernels.step._rounding import rounded_like
from ampfx.optim._optimizer_state import half_weights_of, note_half_state, trains_in_half

_MAPPINGS = (dict, collections.defaultdict, collections.OrderedDict)
_ROUNDINGS = "rounding_steps"
"""The count of steps, for the noise. It is in the first group: an optimizer may take a weight's state for its own."""
_NEEDS_THE_WEIGHTS = {
    "is_second_order": "differentiates the gradients of the weights themselves",
    "parameters_as_bucket_view": "sends the half weights from its buckets, with parameters_as_bucket_view",
}


def shadow_of(optimizer: Any, **changed: Any) -> Any:
    """A shallow copy of an optimizer, with some other attributes."""
    shadow = object.__new__(type(optimizer))
    vars(shadow).update(vars(optimizer), **changed)
    return shadow


def steps_weights_apart(optimizer: Any) -> bool:
    """Whether the update of each weight is known to depend on no other."""
    home = inspect.unwrap(type(optimizer).step).__module__
    return home.startswith("torch.optim.") and not isinstance(optimizer, torch.optim.LBFGS)


@uninterrupted
@no_grad_no_modes
def step_one_at_a_time(optimizer: Any) -> None:
    """The step of an optimizer that `steps_weights_apart`, with the fp32 copies of one weight at a time."""
    step, number = step_without_hooks(optimizer), _next_step(optimizer)
    for group in optimizer.param_groups:
        if others := [param for param in group["params"] if not trains_in_half(param)]:
            step(shadow_of(optimizer, param_groups=[{**group, "params": others}]))
        for param in group["params"]:
            if trains_in_half(param) and param.grad is not None:
                wide = _widened(param)
                wide.grad = param.grad.float()
                state = collections.defaultdict(dict, {wide: optimizer.state.get(param, {})})
                step(shadow_of(optimizer, param_groups=[{**group, "params": [wide]}], state=state))
                if state[wide]:
                    optimizer.state[param] = state[wide]
                wide.grad = None
                _store(param, wide, number)
    optimizer.param_groups[0][_ROUNDINGS] = number


def _next_step(optimizer: Any) -> int:
    return int(optimizer.param_groups[0].get(_ROUNDINGS, 0)) + 1


def _widened(param: torch.Tensor) -> torch.Tensor:
    wide = torch.nn.Parameter(param.float(), param.requires_grad)
    vars(wide).update(vars(param))
    return wide


def _store(param: torch.Tensor, wide: torch.Tensor, step: int) -> None:
    weight = local_part(param)
    weight.copy_(rounded_like(weight, local_part(wide), torch.tensor(step, device="cpu")))


class Fp32Shadow:
    """A copy of an optimizer in which each half weight is an fp32 one, for the length of one step.

    If the step raises, the shadow is dropped and the weights are untouched.
    """

    def __init__(self, optimizer: Any) -> None:
        for option, why in _NEEDS_THE_WEIGHTS.items():
            if getattr(optimizer, option, False):
                raise UsageError(
                    f"An optimizer steps fp32 copies of half weights, but this {type(optimizer).__name__} {why}. "
                    "Use master_weights=True."
                )
        self._optimizer, self._step = optimizer, _next_step(optimizer)
        self._pairs: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._weights = set(map(id, half_weights_of(optimizer)))
        self._versions: list[int] = []
        self._copies: dict[int, Any] = {}
        self._originals: dict[int, Any] = {}
        self._containers: list[tuple[Any, Any]] = []
        self.shadow = no_grad_no_modes(self._copy_of)(optimizer)
        self._read_grads()

    def _pair(self, original: Any, copied: Any) -> Any:
        self._copies[id(original)], self._originals[id(copied)] = copied, original
        return copied

    def _copy_of(self, value: Any) -> Any:
        """A value with fp32 copies for the half weights anywhere in it, wrapped optimizers included."""
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, torch.Tensor):
            if id(value) not in self._weights:
                return value
            self._pairs.append((value, self._pair(value, _widened(value))))
            return self._pairs[-1][1]
        if type(value) is tuple:
            return tuple(map(self._copy_of, value))
        if isinstance(value, torch.optim.Optimizer) or value is self._optimizer:
            shadow = self._pair(value, object.__new__(type(value)))
            self._containers.append((vars(value), vars(shadow)))
            # A scheduler's `step` is bound to the original.
            vars(shadow).update({name: self._copy_of(item) for name, item in vars(value).items() if name != "step"})
            count_as_stepped(shadow)
            return shadow
        if type(value) is list or type(value) in _MAPPINGS:
            copied = self._pair(value, copy.copy(value))
            self._containers.append((value, copied))
            _fill(copied, value, self._copy_of)
            return copied
        return value

    def _original(self, value: Any) -> Any:
        if id(value) in self._originals:
            return self._originals[id(value)]
        if type(value) is tuple:
            return tuple(map(self._original, value))
        if type(value) is list or type(value) in _MAPPINGS:
            self._originals[id(value)] = value
            _fill(value, value, self._original)
        return value

    @no_grad_no_modes
    def _read_grads(self) -> None:
        for param, wide in self._pairs:
            wide.grad = None if param.grad is None else param.grad.float()
        self._versions = [version_of(param) for param, _ in self._pairs]

    @no_grad_no_modes
    def _write_weights(self) -> None:
        for (param, wide), version in zip(self._pairs, self._versions, strict=True):
            # A weight that changed meanwhile was stepped by an optimizer that the shadow could not reach.
            if version_of(param) == version:
                _store(param, wide, self._step)
            if wide.grad is None:
                param.grad = None

    def around(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """The closure, run on the weights that the optimizer has reached."""

        def evaluate() -> Any:
            self._write_weights()
            loss = closure()
            self._read_grads()
            return loss

        return evaluate

    @uninterrupted
    def commit(self) -> None:
        """Write the step's results to the weights and to the optimizer."""
        self._write_weights()
        for original, copied in self._containers:
            step = original.get("step") if isinstance(original, dict) and "step" not in copied else None
            _fill(original, copied, self._original)
            if callable(step):
                original["step"] = step
        self._optimizer.param_groups[0][_ROUNDINGS] = self._step
        note_half_state(self._optimizer)
        vars(self).clear()  # The shadow refers to this object; free the fp32 copies now.


def _fill(target: Any, source: Any, convert: Callable[[Any], Any]) -> None:
    if isinstance(target, list):
        target[:] = [convert(item) for item in source]
    else:
        items = [(convert(key), convert(item)) for key, item in source.items()]
        # A table of hooks that did not change must not be written to: torch is iterating over it.
        same = len(items) == len(target) and all(
            a is c and b is d for (a, b), (c, d) in zip(items, target.items(), strict=True)
        )
        if not same:
            target.clear()
            target.update(items)
