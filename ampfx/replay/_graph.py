"""One call of a function as a CUDA graph."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ampfx._errors import UsageError
from ampfx._interrupts import uninterrupted
from ampfx._torch.cuda_graphs import capturing
from ampfx._torch.ops import copy_all
from ampfx._torch.tensors import is_plain, versions_of
from ampfx.kernels.runtime._cuda_graphs import rehearsal
from ampfx.model._outputs import map_tensors
from ampfx.optim._cuda_graphs import LISTENER, Listener, refuse_own_step
from ampfx.optim._schedulers import way_back
from ampfx.replay._gradients import GradientHomes
from ampfx.replay._host_state import HostState
from ampfx.replay._reach import Reach
from ampfx.replay._steps import Rehearsal, Steps
from ampfx.replay._values import Values, stand_in_for


class Setting:
    """What the graphs of one function share for as long as nothing changes on the host."""

    def __init__(self, function: Callable[..., Any], arguments: Values) -> None:
        self.reach = Reach(function, arguments.objects)
        self.host = HostState(self.reach)
        self.gradients = GradientHomes(self.host.weights)
        self.devices = {each.device for each in (*arguments.tensors, *self.host.tensors) if each.is_cuda}
        self.rehearsals: dict[Any, list[Rehearsal]] = {}
        self.graphs: dict[Any, Graph] = {}
        self._held = [each for each in arguments.objects if not type(each).__weakrefoffset__]
        """It ends with any of the other objects. These stay, so that nothing else gets their ids."""


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all functions: each stream has its own cached memory, and its own workspace for cuBLAS."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


@contextlib.contextmanager
def on_side_stream(device: torch.device, listener: Listener) -> Iterator[None]:
    """The calls before a capture run on its stream, since autograd's nodes remember theirs."""
    own, side = torch.cuda.current_stream(device), _side_stream(device)
    side.wait_stream(own)
    token = LISTENER.set(listener)
    try:
        with torch.cuda.stream(side), rehearsal(), register_optimizer_step_pre_hook(refuse_own_step):
            yield
    finally:
        LISTENER.reset(token)
        own.wait_stream(side)


class Graph:
    """A captured call. A capture computes nothing, and leaves the host as it found it, even if it fails."""

    def __init__(
        self, function: Callable[..., Any], call: Any, arguments: Values, setting: Setting, rehearsed: Rehearsal
    ) -> None:
        """`call` is the positional and the keyword arguments."""
        (device,), reach, gradients = setting.devices, setting.reach, setting.gradients
        self._gradients, self._steps = gradients, Steps(rehearsed, reach.schedulers, device)
        self._steps.settle()
        self._inputs = list(map(stand_in_for, arguments.tensors))
        stand_ins = dict(zip(map(id, arguments.tensors), self._inputs, strict=True))
        args, kwargs = map_tensors(call, lambda each: stand_ins.get(id(each), each))
        self._at_entry = gradients.homes(() if "grad" in reach.names else rehearsed.dropped)
        self._graph = torch.cuda.CUDAGraph()
        for generator in reach.generators:
            if isinstance(generator, torch.Generator) and generator.device.type == "cuda":
                self._graph.register_generator_state(generator)
        pool = next((each._graph.pool() for each in setting.graphs.values()), None)

        earlier, versions, go_back = gradients.now(), versions_of(setting.host.tensors), way_back(reach.schedulers)
        earlier_overflow = gradients.overflow()
        gradients.assign(self._at_entry)
        gradients.note_overflow(None)
        try:
            with (
                on_side_stream(device, self._steps),
                capturing(self._graph, pool or torch.cuda.graph_pool_handle()),
            ):
                self._result = self._finish(function(*args, **kwargs))
        finally:
            go_back()
            gradients.assign(earlier)
            gradients.note_overflow(earlier_overflow)
            self._steps.settle(has_failed=True)
        pairs = zip(setting.host.tensors, versions, versions_of(setting.host.tensors), strict=True)
        self._written = [tensor for tensor, before, after in pairs if before != after]

    def _finish(self, result: Any) -> Any:
        """The end of the capture."""
        self._steps.end_capture()
        self._overflow, self._at_exit = self._gradients.overflow(), self._gradients.homes()
        self._gradients.move_to(self._at_exit)
        returned = Values(result)
        if returned.objects or not all(each.is_cuda and each.layout is torch.strided for each in returned.tensors):
            raise UsageError("it returns what cannot be copied. Return CUDA tensors, in tuples, dicts or dataclasses")
        return map_tensors(result, _with_numbers)

    @property
    def is_current(self) -> bool:
        return self._steps.are_current

    @uninterrupted
    def replay(self, tensors: list[torch.Tensor]) -> Any:
        self._steps.settle()
        self._steps.before_replay()
        self._gradients.move_to(self._at_entry)
        if tensors:
            copy_all(self._inputs, tensors)
        self._graph.replay()
        self._gradients.assign(self._at_exit)
        self._gradients.note_overflow(self._overflow)
        torch.autograd.graph.increment_version(self._written)
        result = map_tensors(self._result, torch.clone)  # The next replay of any graph may write there.
        self._steps.after_replay()
        return result


def _with_numbers(tensor: torch.Tensor) -> torch.Tensor:
    """Lazy logits would read the graph's memory later."""
    if is_plain(tensor):
        return tensor.detach()
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor.detach())
