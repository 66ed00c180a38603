"""The general path at O2: any optimizer steps on fp32 copies for the half weights.

Changing a parameter's own dtype for the step would cut it off from DDP's hooks. So the step runs on a shadow of the
optimizer, which holds the copies in their place. If it raises, the shadow is dropped and the weights are untouched.
"""

from __future__ import annotations

import collections
import copy
from collections.abc import Callable
from typing import Any

import torch

from ampfx._errors import UsageError
from ampfx._interrupts import uninterrupted
from ampfx._torch.modes import no_grad_no_modes
from ampfx._torch.modules import count_as_stepped
from ampfx._torch.tensors import version_of
from ampfx.masters._edits import detectors_of
from ampfx.masters._master_weight import MasterWeight, master_of
from ampfx.optim._optimizer_state import note_half_state

_MAPPINGS = (dict, collections.defaultdict, collections.OrderedDict)
_NEEDS_THE_WEIGHTS = {
    "is_second_order": 'differentiates the gradients of the weights themselves. Use "O1"',
    "parameters_as_bucket_view": 'sends the half weights from its buckets. Turn that option off, or use "O1"',
}


class Fp32Shadow:
    """A copy of an optimizer in which each half weight is an fp32 one, for the length of one step."""

    def __init__(self, optimizer: Any) -> None:
        for option, why in _NEEDS_THE_WEIGHTS.items():
            if getattr(optimizer, option, False):
                raise UsageError(
                    f"At O2 an optimizer steps fp32 copies of the weights, but this {type(optimizer).__name__} {why}."
                )
        self._optimizer = optimizer
        self._pairs: list[tuple[MasterWeight, torch.Tensor]] = []
        self._versions: list[int] = []
        self._copies: dict[int, Any] = {}
        self._originals: dict[int, Any] = {}
        self._containers: list[tuple[Any, Any]] = []
        self.shadow = no_grad_no_modes(self._copy_of)(optimizer)
        self._detectors = detectors_of(master for master, _ in self._pairs)
        for detector in self._detectors:
            detector.look()
        self._read_grads()

    def _pair(self, original: Any, copied: Any) -> Any:
        self._copies[id(original)], self._originals[id(copied)] = copied, original
        return copied

    def _copy_of(self, value: Any) -> Any:
        """A value with fp32 copies for the half weights anywhere in it, wrapped optimizers included."""
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, torch.Tensor):
            master = master_of(value)
            if master is None:
                return value
            fp32_param = torch.nn.Parameter(master.value(), value.requires_grad)
            vars(fp32_param).update(vars(value))
            self._pairs.append((master, fp32_param))
            return self._pair(value, fp32_param)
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
        for master, fp32_param in self._pairs:
            grad = master.param.grad
            fp32_param.grad = None if grad is None else grad.float()
        self._versions = [version_of(master.param) for master, _ in self._pairs]

    def _write_weights(self) -> None:
        for (master, fp32_param), version in zip(self._pairs, self._versions, strict=True):
            # A weight that changed meanwhile was stepped by an optimizer that the shadow could not reach.
            if version_of(master.param) == version and (fp32_param.requires_grad or fp32_param.grad is not None):
                master.store_update(fp32_param)
            if fp32_param.grad is None:
                master.param.grad = None
            master.finish_backward()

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
        for detector in self._detectors:
            detector.after_step()
        for original, copied in self._containers:
            step = original.get("step") if isinstance(original, dict) and "step" not in copied else None
            _fill(original, copied, self._original)
            if callable(step):
                original["step"] = step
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
