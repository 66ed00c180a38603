"""Decides for each call of a function whether it runs, is captured, or is replayed."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from ampfx._errors import ArgumentTypeError, brief, warn
from ampfx._torch.modes import count_dispatch_modes, transforms_ops
from ampfx._torch.tensors import base_of, versions_of
from ampfx.kernels.runtime._cuda_graphs import is_capturing
from ampfx.model._outputs import map_tensors
from ampfx.optim._cuda_graphs import LISTENER
from ampfx.replay._graph import Graph, Setting, on_side_stream
from ampfx.replay._host_state import random_states, torchs_settings
from ampfx.replay._obstacles import Obstacle, obstacle_of
from ampfx.replay._reach import Place, first_line
from ampfx.replay._steps import Rehearsal
from ampfx.replay._values import Values, why_not_inputs

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
REHEARSALS, MOST_GRAPHS = 2, 16
_MOST_NEW_IN_A_ROW = 32
_MOST_UNREST, _REPLAYS_FOR_A_CHANGE = 8, 10  # A change costs about as much as that many replays save.
_DRAWS = ("rand", "randn", "randint", "randperm", "random", "uniform", "choice", "bernoulli")


def cuda_graph(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """A decorator that replays a whole training step from a CUDA graph, after a few ordinary calls.

    The function takes CUDA tensors, in any containers, and has a graph for each of up to 16 shapes and values of its
    other arguments. Its results are detached copies. A change to anything else that it reads leads to a new capture.
    What cannot be captured runs as it is, with one warning. Without a GPU, this gives the function itself.
    """
    if not callable(function):
        raise ArgumentTypeError(
            f"cuda_graph takes a function, but got {brief(function)}. Write @ampfx.cuda_graph, without arguments."
        )
    if not torch.cuda.is_available():
        return function
    replayer = _Replayer(function)

    @functools.wraps(function, updated=())
    def graphed(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if torch.compiler.is_compiling() or not replayer.may_replay():
            return function(*args, **kwargs)
        return replayer.call((args, kwargs))  # type: ignore[no-any-return]

    return graphed


class _Replayer:
    """The graphs of one function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._settings: dict[tuple[int, ...], Setting] = {}
        """By the ids of the objects among the arguments, such as `self`."""
        self._captures = True
        self._new_in_a_row = 0
        self._unrest = 0.0
        """Changes on the host that replays have not yet made up for."""

    def may_replay(self) -> bool:
        if not (self._captures or any(each.graphs for each in self._settings.values())):
            self._settings.clear()
            return False
        return LISTENER.get() is None and not (is_capturing() or count_dispatch_modes() or transforms_ops())

    def call(self, call: Any) -> Any:
        arguments = Values(call)
        setting = self._settings.get(tuple(map(id, arguments.objects)))
        if setting is None and self._captures:
            setting = self._new_setting(arguments)
        if setting is None:
            return self._run(call)
        key = None  # What has changed may be put back by the function itself, as by a `model.train()`.
        if setting.host.change() is None:
            key = arguments.form, setting.gradients.dtypes(), torchs_settings()
            if key in setting.graphs and not setting.graphs[key].is_current:
                setting = self._new_setting(arguments)
        if key in setting.graphs:
            self._new_in_a_row, self._unrest = 0, max(0, self._unrest - 1 / _REPLAYS_FOR_A_CHANGE)
            return setting.graphs[key].replay(arguments.tensors)
        if not (self._captures and setting.devices):
            return self._run(call)
        obstacle = setting.reach.obstacle or self._obstacle_in(arguments, setting, key)
        if obstacle is None and len(setting.rehearsals.get(key, ())) < REHEARSALS:
            return self._rehearse(call, arguments, setting, key)
        obstacle = obstacle or self._capture(call, arguments, setting, key)
        if obstacle is None:
            return setting.graphs[key].replay(arguments.tensors)
        result = self._run(call)  # An error of the function's own comes first.
        self._give_up(obstacle)
        return result

    def _run(self, call: Any) -> Any:
        return self._function(*call[0], **call[1])

    def _new_setting(self, arguments: Values) -> Setting:
        key = tuple(map(id, arguments.objects))
        if self._settings.pop(key, None) is None:
            for each in arguments.objects:
                if type(each).__weakrefoffset__:
                    weakref.finalize(each, self._settings.pop, key, None)
        self._settings[key] = setting = Setting(self._function, arguments)
        if not setting.devices:
            self._new_in_a_row += 1
            self._captures = self._new_in_a_row < _MOST_NEW_IN_A_ROW
        return setting

    def _obstacle_in(self, arguments: Values, setting: Setting, key: Any) -> Obstacle | None:
        self._new_in_a_row = 0 if key in setting.rehearsals else self._new_in_a_row + 1
        reason = why_not_inputs(arguments.tensors)
        if len({*setting.devices, *(each.device for each in arguments.tensors if each.is_cuda)}) > 1:
            reason = "it uses several GPUs"
        elif len(setting.graphs) >= MOST_GRAPHS:
            reason = f"it has {MOST_GRAPHS} graphs, and these arguments fit none. Pad them to fewer shapes"
        elif self._new_in_a_row > _MOST_NEW_IN_A_ROW:
            reason = (
                f"{_MOST_NEW_IN_A_ROW} calls in a row had new arguments. Pad them to a few shapes, and pass a number "
                "that changes as a CUDA tensor"
            )
        return None if reason is None else Obstacle(reason)

    def _rehearse(self, call: Any, arguments: Values, setting: Setting, key: Any) -> Any:
        """An ordinary call. It counts towards a capture if it leaves the host as it was."""
        rehearsal, (device,) = Rehearsal(setting.host.weights), setting.devices
        if key in setting.rehearsals:  # Dynamo may guard on a view's base, which a capture's inputs lack.
            aliases = {id(each): each.detach() for each in arguments.tensors if base_of(each) is not each}
            call = map_tensors(call, lambda each: aliases.get(id(each), each)) if aliases else call
        versions, draws = versions_of(arguments.tensors), random_states(setting.reach.generators)
        with on_side_stream(device, rehearsal):
            result = self._run(call)
            for scaler in rehearsal.scalers:
                scaler._settle()
        if not rehearsal.scalers and any(each.requires_grad for each in Values(result).tensors):
            self._give_up(Obstacle("its result needs a gradient. Call scaler.backward inside, or detach the result"))
            return result
        if rehearsal.obstacle is not None:
            self._give_up(rehearsal.obstacle)
        elif Values(call).form != arguments.form or versions != versions_of(arguments.tensors):
            self._give_up(Obstacle("it changes an argument. Change a copy, and return that"))
        elif (change := setting.host.change()) is not None:
            self._note_unrest(_changing(change))
            self._new_setting(arguments)
        elif draws != random_states(setting.reach.generators):
            source = next(filter(None, map(setting.reach.names.get, _DRAWS)), None)
            self._note_unrest(Obstacle("it draws random numbers on the host. Draw them on the GPU", source))
        elif key is not None:
            setting.rehearsals.setdefault(key, []).append(rehearsal)
        return map_tensors(result, torch.Tensor.detach)

    def _capture(self, call: Any, arguments: Values, setting: Setting, key: Any) -> Obstacle | None:
        try:
            setting.graphs[key] = Graph(self._function, call, arguments, setting, setting.rehearsals.pop(key)[-1])
        except Exception as error:
            return obstacle_of(error, setting.reach.files)
        return None

    def _note_unrest(self, obstacle: Obstacle) -> None:
        self._unrest += 1
        if self._unrest > _MOST_UNREST:
            self._give_up(obstacle)

    def _give_up(self, obstacle: Obstacle) -> None:
        """Graphs that exist go on being replayed."""
        self._captures = False
        name, source = getattr(self._function, "__name__", "a function"), obstacle.source
        source = source if source and source.file else first_line(self._function)
        warn(f"{name} runs without a CUDA graph, because of {source} ({source.text}): {obstacle.reason}.")


def _changing(place: Place) -> Obstacle:
    return Obstacle(
        f"{place.path} keeps changing, and a replay would neither see nor make that change. Move that line out of "
        "the function, or keep the value in a CUDA tensor and change that in place",
        place.source,
    )
