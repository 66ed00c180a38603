"""Writes the ops and Triton launches of a call as straight-line Python, which repeats them on like tensors.

    def script(given):
        v0, v1 = given; given.clear()
        v2 = v1.to(c0)
        v3 = c1(v0, v2.as_strided((8, 4), (1, 8)))      # torch.mm(x, weight.t())
        del v0, v2
        return [v3]

Views are no lines. Each tensor is known as a layout in the memory of a root, which is an input or an op's result, and
is made where an op needs it. The recorder holds no tensor, so a call takes no more memory than it would without it.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ampfx._torch.modes import TorchDispatchMode, count_dispatch_modes, no_dispatch_modes
from ampfx._torch.tensors import empty_on_current_gpu, is_plain, tree_leaves

RECORDER: contextvars.ContextVar[Recorder | None] = contextvars.ContextVar("ampfx recorder", default=None)
_NAME = re.compile(r"\bv\d+\b")
_VIEW = re.compile(r"\bv\d+\.as_strided\((?:[^()]|\([^()]*\))*\)")
_EMPTY = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
_BOUND = ("mm", "addmm", "bmm", "add", "mul", "sum", "cat", "where", "_foreach_copy_")
"""The frequent ops whose function in `torch` takes the same arguments, and costs half as much."""
_DEPENDS_ON_NUMBERS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}


class NotRecordableError(Exception):
    """Raised in a trial, before an op that a script could not repeat, or that would change an input."""


def count_observers() -> int:
    """The dispatch modes that could need other ops than an unwatched call's. A recorder wants those very ops."""
    count = count_dispatch_modes()
    return count and count - (RECORDER.get() is not None)


def forbid_recording() -> None:
    """For code that depends on more than a script knows of its tensors."""
    if (recorder := RECORDER.get()) is not None:
        recorder.spoil()


class Root(NamedTuple):
    """A variable of a script, and the layout of its tensor."""

    name: str
    layout: tuple[Any, ...]
    offset: int
    dtype: torch.dtype
    nbytes: int


def _layout_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tuple(tensor.shape), tensor.stride()


class Script:
    """The lines of one recording. It may read roots of an earlier one, which must then be handed on."""

    def __init__(self, inputs: list[str], constants: dict[str, Any]) -> None:
        self.inputs, self._constants = inputs, constants
        self.lines: list[str] = []
        self.result = "None"

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(_NAME.findall(" ".join([*self.lines, self.result]))))

    def _with_views_named(self) -> Iterator[str]:
        """Its lines, in which a view that is needed again is made only once."""
        counts = collections.Counter(_VIEW.findall(" ".join(self.lines)))
        names: dict[str, str] = {}
        for line in self.lines:
            for view in _VIEW.findall(line):
                if counts[view] > 1 and view not in names:
                    names[view] = f"v0{len(names)}"
                    yield f"{names[view]} = {view}"
            yield _VIEW.sub(lambda found: names.get(found[0], found[0]), line)

    def function(self, taken: Sequence[str] = (), kept: Sequence[str] | None = None) -> Callable[[list[Any]], Any]:
        """It empties a list of its inputs and then the `taken` roots. With `kept`, it also gives a list of those."""
        given = [*self.inputs, *taken]
        result = self.result if kept is None else f"{self.result}, [{', '.join(kept)}]"
        lines, alive = [f"return {result}"], set(_NAME.findall(result))
        for line in reversed([f"[{', '.join(given)}] = given; given.clear()", *self._with_views_named()]):
            dead = [name for name in dict.fromkeys(_NAME.findall(line)) if name not in alive]
            lines += [f"del {', '.join(dead)}", line] if dead else [line]
            alive.update(dead)
        if any("stream" in line for line in lines):
            lines.append("stream = current_stream()")
        names = dict(self._constants)
        exec(compile("\n    ".join(["def script(given):", *reversed(lines)]), "<ampfx script>", "exec"), names)
        return names.pop("script")  # type: ignore[no-any-return]


class Recorder(TorchDispatchMode):
    """A mode that writes scripts. In a trial it raises at what it cannot record; otherwise the call goes on."""

    def __init__(self, *, is_trial: bool) -> None:
        super().__init__()
        self.is_spoilt = False
        self.roots: dict[str, Root] = {}
        self.constants: dict[str, Any] = {}
        self.protected: set[str] = set()
        """The roots that a trial must not write to."""
        self._is_trial, self._numbers = is_trial, itertools.count()
        self._script = Script([], {})
        self._by_tensor: Any = WeakIdKeyDictionary()
        """Each one's root, and whether it is that root itself."""
        self._by_storage: Any = WeakIdKeyDictionary()
        """For the tensors that autograd makes without an op. None where inputs share memory."""

    @contextlib.contextmanager
    def recording(self, inputs: Sequence[Any]) -> Iterator[Script]:
        """Inside, the thread's ops go into a new script on these values. Its `result` is left to the caller."""
        names = [self._add_root(each).name if isinstance(each, torch.Tensor) else "_" for each in inputs]
        self._script, token = Script(names, self.constants), RECORDER.set(self)
        try:
            with self:
                yield self._script
        finally:
            RECORDER.reset(token)

    def _add_root(self, tensor: torch.Tensor) -> Root:
        name, storage = f"v{next(self._numbers)}", tensor.untyped_storage()
        root = self.roots[name] = Root(
            name, _layout_of(tensor), int(tensor.storage_offset()), tensor.dtype, storage.nbytes()
        )
        self._by_tensor[tensor] = root, True
        self._by_storage[storage] = None if storage in self._by_storage else root
        return root

    def root_of(self, tensor: torch.Tensor) -> Root | None:
        known = self._by_tensor.get(tensor) or (self._by_storage.get(tensor.untyped_storage()),)
        return known[0] if known[0] is not None and known[0].dtype is tensor.dtype else None  # type: ignore[no-any-return]

    def spoil(self) -> None:
        self.is_spoilt = True
        if self._is_trial:
            raise NotRecordableError

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operands = _tensors((args, kwargs))
        if self.is_spoilt or not self._may_record(func, args, kwargs, operands):
            self.spoil()
            return func(*args, **kwargs)
        sources = [self.source(each) for each in args], {name: self.source(each) for name, each in kwargs.items()}
        result = func(*args, **kwargs)
        results = _tensors(result)
        is_read_back = results and all(each.is_cpu for each in results) and any(each.is_cuda for each in operands)
        if is_read_back or not all(is_plain(each) and not each.is_complex() for each in results):
            self.spoil()
            return result
        bases = {(id(each.untyped_storage()), each.dtype): each for each in reversed(operands)}
        new = []
        for each in results:
            if (base := bases.get((id(each.untyped_storage()), each.dtype))) is None:
                new.append(each)
            elif each not in self._by_tensor:
                self._by_tensor[each] = self.root_of(base), False
        if new or result is None or func._schema.is_mutable:
            call = self._call(func, args, kwargs, sources, result)
            names = {id(each): self._add_root(each).name for each in new}
            self._script.lines.append(f"{_targets(result, names)} = {call}" if new else call)
        return result

    def _may_record(self, func: Any, args: Any, kwargs: dict[str, Any], operands: list[torch.Tensor]) -> bool:
        is_lookup = func is torch.ops.aten.index.Tensor and all(each.itemsize > 1 for each in operands[1:])  # No mask.
        has_fixed_sizes = is_lookup or _DEPENDS_ON_NUMBERS.isdisjoint(func.tags)
        if not (func.namespace == "aten" and has_fixed_sizes and all(map(is_plain, operands))):
            return False
        given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
        names = [each.name for each in func._schema.arguments if each.alias_info and each.alias_info.is_write]
        written = _tensors([given.get(name) for name in (*names, "running_mean", "running_var")])
        return self.protected.isdisjoint(getattr(self.root_of(each), "name", "") for each in written)

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any], sources: Any, result: Any) -> str:
        name, (positional, named) = func.overloadpacket.__name__, sources
        if name in _EMPTY and result.is_cuda and result.device.index == torch.cuda.current_device():
            return self.call_of(empty_on_current_gpu, *_layout_of(result), result.dtype)
        if name == "_to_copy" and kwargs.keys() == {"dtype"} and kwargs["dtype"] is not args[0].dtype:
            return f"{positional[0]}.to({named['dtype']})"
        is_bound = name in _BOUND and isinstance(args[0], (torch.Tensor, list))
        given = [*positional, *(f"{key}={source}" for key, source in named.items())]
        return f"{self.source(getattr(torch, name) if is_bound else func)}({', '.join(given)})"

    def call_of(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> str:
        given = [*map(self.source, args), *(f"{name}={self.source(each)}" for name, each in kwargs.items())]
        return f"{self.source(function)}({', '.join(given)})"

    @contextlib.contextmanager
    def paused(self) -> Iterator[list[str]]:
        """For a call that is no op of torch's. Gives the script's lines, to which the caller adds its own."""
        token = RECORDER.set(None)
        try:
            with no_dispatch_modes():
                yield self._script.lines
        finally:
            RECORDER.reset(token)

    def address_of(self, tensor: torch.Tensor) -> str:
        if (root := self.root_of(tensor)) is None:
            self.spoil()
            return "0"
        offset = (tensor.storage_offset() - root.offset) * tensor.itemsize
        return f"{root.name}.data_ptr()" + (f" + {offset}" if offset else "")

    def source(self, value: Any, *, is_result: bool = False) -> str:
        """An expression for a value. A result that was no root becomes a tensor of its own, and no view."""
        if isinstance(value, torch.Tensor):
            if (root := self.root_of(value) if is_plain(value) else None) is None:
                self.spoil()
                return "None"
            text, layout, offset = root.name, _layout_of(value), value.storage_offset() - root.offset
            if offset or layout != root.layout:
                start = f", {text}.storage_offset() + {offset}" if offset else ""
                text = f"{text}.as_strided({layout[0]}, {layout[1]}{start})"
            return f"{text}.detach()" if is_result and self._by_tensor.get(value) != (root, True) else text
        if type(value) in (list, tuple) and _tensors(value):
            items = "".join(f"{self.source(each, is_result=is_result)}, " for each in value)
            return f"[{items}]" if type(value) is list else f"({items})"
        if value is None or type(value) in (int, bool):
            return repr(value)
        if type(value) in (list, tuple) and all(type(each) is int for each in value):
            return repr(value)
        name = f"c{id(value)}"
        self.constants[name] = value
        return name


def _tensors(value: Any) -> list[torch.Tensor]:
    return [each for each in tree_leaves(value) if isinstance(each, torch.Tensor)]


def _targets(result: Any, names: dict[int, str]) -> str:
    if isinstance(result, (list, tuple)):
        return f"[{', '.join(_targets(each, names) for each in result)}]"
    return names.get(id(result), "_")
