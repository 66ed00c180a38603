"""The general path at O2: any optimizer steps on fp32 stand-ins for the half weights.

Changing a parameter's own dtype for the step would cut it off from DDP's hooks. So the step runs on a shadow of the
optimizer, which holds the stand-ins in their place. If it raises, the shadow is dropped and the weights are untouched.
"""

from __future__ import annotations

import collections
import copy
from collections.abc import Callable
from typing import Any

import torch

from ampfx._torch.modes import plainly
from ampfx._torch.modules import count_as_stepped
from ampfx._torch.tensors import version_of
from ampfx.masters._master_weight import Master, master_of

_MAPPINGS = (dict, collections.defaultdict, collections.OrderedDict)


class StandIns:
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._pairs: list[tuple[Master, torch.Tensor]] = []
        self._versions: list[int] = []
        self._twins: dict[int, Any] = {}
        self._originals: dict[int, Any] = {}
        self._containers: list[tuple[Any, Any]] = []
        self.shadow = plainly(self._twin)(optimizer)
        self._read_grads()

    def _pair(self, original: Any, twin: Any) -> Any:
        self._twins[id(original)], self._originals[id(twin)] = twin, original
        return twin

    def _twin(self, value: Any) -> Any:
        """A value with stand-ins for the half weights anywhere in it, wrapped optimizers included."""
        if id(value) in self._twins:
            return self._twins[id(value)]
        if isinstance(value, torch.Tensor):
            master = master_of(value)
            if master is None:
                return value
            stand_in = torch.nn.Parameter(master.value(), value.requires_grad)
            vars(stand_in).update(vars(value))
            self._pairs.append((master, stand_in))
            return self._pair(value, stand_in)
        if type(value) is tuple:
            return tuple(map(self._twin, value))
        if isinstance(value, torch.optim.Optimizer):
            shadow = self._pair(value, object.__new__(type(value)))
            self._containers.append((vars(value), vars(shadow)))
            # A scheduler's `step` is bound to the original.
            vars(shadow).update({name: self._twin(item) for name, item in vars(value).items() if name != "step"})
            count_as_stepped(shadow)
            return shadow
        if type(value) is list or type(value) in _MAPPINGS:
            twin = self._pair(value, copy.copy(value))
            self._containers.append((value, twin))
            _fill(twin, value, self._twin)
            return twin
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

    @plainly
    def _read_grads(self) -> None:
        for master, stand_in in self._pairs:
            grad = master.param.grad
            stand_in.grad = None if grad is None else grad.float()
        self._versions = [version_of(master.param) for master, _ in self._pairs]

    def _write_weights(self) -> None:
        for (master, stand_in), version in zip(self._pairs, self._versions, strict=True):
            # A weight that changed meanwhile was stepped by an optimizer that the shadow could not reach.
            if version_of(master.param) == version and (stand_in.requires_grad or stand_in.grad is not None):
                master.store_update(stand_in)
            if stand_in.grad is None:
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

    def commit(self) -> None:
        """Write the step's results to the weights and to the optimizer."""
        self._write_weights()
        for original, twin in self._containers:
            step = original.get("step") if isinstance(original, dict) and "step" not in twin else None
            _fill(original, twin, self._original)
            if callable(step):
                original["step"] = step
        vars(self).clear()  # The shadow refers to this object; free the stand-ins now.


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
