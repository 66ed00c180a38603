"""A module's call in Dynamo's running trace: the nodes that it adds, and what it reads and changes.

A *source* is Dynamo's expression for a value, such as `L['self']._modules['3']`. Guards are made of sources.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Node, Proxy
from torch.overrides import TorchFunctionMode

from ampfx._torch.dynamo import traced_modules, traced_pass, value_of_source
from ampfx._torch.side_effects import changed_variables, changes, records_changes
from ampfx._torch.variables import Variable, is_ordinary, node_of, reachable_from, variable_for

_MODULE_TABLES = "_modules", "_parameters", "_buffers"
_LOCAL = re.compile(r"\bL\['(\w+)'\]")


class NotRepeatableError(Exception):
    """Raised for a call whose trace may depend on more than its module and its arguments."""


class Reads:
    """What a trace has read of one module, by the guards that it has left on it."""

    def __init__(self, call: TracedCall) -> None:
        self.source, self._call, self._tracked = call.source, call, traced_pass().side_effects
        self.tensors: dict[Any, Node] = {}
        """By source."""
        self._names: dict[int, set[Any]] = collections.defaultdict(set)
        self._guards: dict[int, set[str]] = collections.defaultdict(set)
        for guard in [each for each in traced_pass().guards if call.is_attribute(each.originating_source)]:
            source, given = guard.originating_source, getattr(guard.create_fn, "keywords", {})
            if source.name.endswith(".grad"):  # No twin would be compared in that.
                raise NotRepeatableError
            if torch.is_tensor(value := call.value_of(source)):
                self.tensors[source] = call.input_at(source).node
            self._guards[id(value)].add(guard.create_fn_name())
            self._names[id(value)] |= {given[name] for name in ("attr", "key") if name in given}
            for step in itertools.takewhile(lambda each: each != call.source, _chain(source)):
                self._names[id(call.value_of(step.base))].add(getattr(step, "member", getattr(step, "index", None)))

    def has(self, value: object) -> bool:
        return id(value) in self._guards or value in self._tracked

    def attributes_of(self, value: Any) -> list[str] | None:
        """Those that were read. None if the trace may have gone by its identity, or read more than guards show."""
        if not torch.is_tensor(value):
            is_own = value not in self._tracked or self._call.is_attribute(self._tracked[value].source)
            guards = self._guards.get(id(value), ())
            if not (is_ordinary(type(value)) and is_own and "TYPE_MATCH" in guards and "ID_MATCH" not in guards):
                return None
        held = getattr(value, "__dict__", {})
        names = self._names[id(value)] | self._names[id(held)]
        if not all(isinstance(name, str) or name is None for name in names):  # It has gone through all of them.
            names = set(held)
        # Dynamo leaves no guard on an attribute whose object it knows as a global.
        known = [name for name, each in held.items() if name in _MODULE_TABLES or each in self._tracked]
        return sorted({*known, *filter(None, names)})


class TracedCall:
    """The call of a module that Dynamo is about to trace."""

    def __init__(self, module: Variable) -> None:
        self.module: torch.nn.Module = module.value
        self.modules = traced_modules()
        self._output, self.source = traced_pass(), module.source
        self._graph = self._output.current_tracer.graph
        self._last = next(iter(reversed(self._graph.nodes)), None)
        self._values: dict[Any, Any] = {}
        self._moves: dict[Any, dict[Any, Any]] = {}

    def surroundings(self, operands: list[Node]) -> tuple[Any, ...]:
        """The function modes, and the state of each changed object that a module can read without being handed it."""
        changed = _older_objects_changed()
        # The module itself does not show what the trace has done to it.
        if self.source is None or not records_changes() or any(self.is_attribute(each.source) for each in changed):
            raise NotRepeatableError
        shared = list(reachable_from([each for each in changed if self._is_within_reach(each.source)]))
        if not set(operands).isdisjoint(map(node_of, shared)):  # The trace would not show by which way it came.
            raise NotRepeatableError
        return *changes(shared).items(), *self._output.current_tx.symbolic_torch_function_state.mode_stack

    def _is_within_reach(self, source: Any) -> bool:
        """Whether this is a global, or part of a module or a function."""
        local = _LOCAL.search(source.name)
        return local is None or callable(self._output.local_scope.get(local[1]))

    def has_changed(self, objects: list[Any]) -> bool:
        """Whether the trace has written to any of these parts of the model, by whatever name."""
        sources = [each.source for each in _older_objects_changed() if _LOCAL.search(each.source.name)]
        changed = {id(self.value_of(each)) for each in sources if self._is_within_reach(each)}
        return not changed.isdisjoint(map(id, objects))

    def effects(self) -> dict[Any, Any]:
        """What differs once the traced code has changed an older object, added a hook or drawn a Python number."""
        hooks = len(self._output.side_effects.tensor_hooks) + len(self._output.backward_state)
        return _older_objects_changed() | {"hooks": hooks, "numbers": len(self._output.random_calls)}

    def take_nodes(self) -> list[Node]:
        """Those that have been traced since the call began, or since they were last taken."""
        nodes = []
        for node in reversed(self._graph.nodes):
            if self._last is not None and not node > self._last:
                break
            nodes.append(node)
        self._last = nodes[0] if nodes else self._last
        return [node for node in reversed(nodes) if node.op != "placeholder"]

    def add_node(
        self, target: Callable[..., Any], inputs: list[Proxy], values: list[Any]
    ) -> tuple[Node, list[Variable]]:
        """A call with these fake results, and a variable for each."""
        proxy = self._output.create_proxy("call_function", target, tuple(inputs), {})
        wrap: Any = torch._dynamo.variables.builder.wrap_fx_proxy
        return proxy.node, wrap(self._output.current_tx, proxy, example_value=tuple(values)).items

    def held_by(self, node: Node) -> Any:
        """The graph or the constant that a `get_attr` node stands for."""
        owner = node.graph.owning_module
        return self._output.nn_modules[node.target] if owner is None else getattr(owner, str(node.target))

    def outer_proxy(self, node: Node) -> Proxy:
        """For a node that was traced before this call, outside any checkpoint."""
        if node.graph is not self._output.root_tracer.graph:
            raise NotRepeatableError
        return Proxy(node, self._output.root_tracer)

    def is_attribute(self, source: Any) -> bool:
        """Whether a source leads through the module."""
        return source is not None and self.source.name in source.name and self.source in _chain(source)

    def tensors_like(self, reads: Reads) -> list[Proxy]:
        """This module's, in the place of those that were read of another."""
        return [self.input_at(self._moved(reads.source, source)) for source in reads.tensors]

    def attribute_like(self, reads: Reads, source: Any) -> Variable:
        """Likewise for one constant."""
        moved = self._moved(reads.source, source)
        return variable_for(self.value_of(moved), moved)

    def holder_with(self, reads: Reads) -> Any:
        """The source of the nearest object that holds both this module and another."""
        others = set(_chain(reads.source))
        for source in _chain(self.source):
            # Dynamo takes no guard of ours on a dict.
            if source in others and not isinstance(self.value_of(source), dict):
                return source
        raise NotRepeatableError

    def _moved(self, module: Any, source: Any) -> Any:
        """The same expression, with this module in the place of another."""
        known = self._moves.setdefault(module, {module: self.source})
        if source not in known:
            parts = {field.name: getattr(source, field.name) for field in dataclasses.fields(source) if field.init}
            inner = {name: self._moved(module, part) for name, part in parts.items() if hasattr(part, "make_guard")}
            known[source] = type(source)(**parts | inner) if module.name in source.name else source
        return known[source]

    def value_of(self, source: Any) -> Any:
        try:
            return value_of_source(source, self._values)
        except AttributeError:  # torch 2.11 guards in this way on an attribute that is not there.
            return None

    def input_at(self, source: Any) -> Proxy:
        """The graph's input for a tensor, on which Dynamo then guards."""
        variable = variable_for(self.value_of(source), source).realize()
        if node_of(variable) is None:
            raise NotRepeatableError
        return variable.proxy  # type: ignore[no-any-return]


def _chain(source: Any) -> Iterator[Any]:
    """A source, the one that it is an attribute or an item of, and so on."""
    while source is not None:
        yield source
        source = getattr(source, "base", None)


def _older_objects_changed() -> dict[Variable, Any]:
    """Not the function modes: the scope undoes its changes, and what they mean to a call is known apart."""
    older = (each for each in changed_variables() if each.source is not None and "ModeStack" not in type(each).__name__)
    return changes(each for each in older if not isinstance(vars(each).get("value"), TorchFunctionMode))
