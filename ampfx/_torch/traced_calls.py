"""A module's call in Dynamo's running trace: the nodes that it adds, and what it reads and changes.

A *source* is Dynamo's expression for a value, such as `L['self']._modules['3']`. Guards are made of sources.
"""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Node, Proxy
from torch.overrides import TorchFunctionMode

from ampfx._torch.dynamo import traced_modules, traced_pass, value_of_source
from ampfx._torch.side_effects import changed_variables, changes, records_changes
from ampfx._torch.variables import CONSTANTS, Variable, node_of, reachable_from, variable_for

_LOCAL = re.compile(r"\bL\['(\w+)'\]")


class NotRepeatableError(Exception):
    """Raised for a call whose trace may depend on more than its module and its arguments."""


class Reads(NamedTuple):
    """What a trace has read of one module. The keys are sources."""

    module: Any
    guards: list[Any]
    constants: dict[Any, Any]
    tensors: dict[Any, Node]


class TracedCall:
    """The call of a module that Dynamo is about to trace."""

    def __init__(self, module: Variable) -> None:
        self.module: torch.nn.Module = module.value
        self.modules = traced_modules()
        self._output, self._source = traced_pass(), module.source
        self._graph = self._output.current_tracer.graph
        self._last = next(iter(reversed(self._graph.nodes)), None)
        self._values: dict[Any, Any] = {}
        self._moves: dict[Any, dict[Any, Any]] = {}

    def surroundings(self, operands: list[Node]) -> tuple[Any, ...]:
        """The function modes, and the state of each changed object that a module can read without being handed it."""
        changed = _older_objects_changed()
        # The module itself does not show what the trace has done to it.
        if self._source is None or not records_changes() or any(self.is_attribute(each.source) for each in changed):
            raise NotRepeatableError
        shared = list(reachable_from([each for each in changed if self._is_within_reach(each.source)]))
        if not set(operands).isdisjoint(map(node_of, shared)):  # The trace would not show by which way it came.
            raise NotRepeatableError
        return *changes(shared).items(), *self._output.current_tx.symbolic_torch_function_state.mode_stack

    def _is_within_reach(self, source: Any) -> bool:
        """Whether this is a global, or part of a module or a function."""
        local = _LOCAL.search(source.name)
        return local is None or callable(self._output.local_scope.get(local[1]))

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
        wrap = torch._dynamo.variables.builder.wrap_fx_proxy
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
        while source is not None and self._source.name in source.name:
            if source == self._source:
                return True
            source = getattr(source, "base", None)
        return False

    def reads(self, parts: list[torch.nn.Module]) -> Reads:
        """What the trace has read of the module so far. `parts` are the modules in it."""
        tracked = self._output.side_effects
        if any(each in tracked and not self.is_attribute(tracked[each].source) for each in parts):
            raise NotRepeatableError  # Dynamo has met that part under another name, and guards on it by that.
        guards = [each for each in self._output.guards if self.is_attribute(each.originating_source)]
        values = {each.originating_source: self._value_of(each.originating_source) for each in guards}
        tensors = {source: self._input_at(source).node for source, value in values.items() if torch.is_tensor(value)}
        constants = {source: value for source, value in values.items() if type(value) in CONSTANTS}
        return Reads(
            self._source, [each for each in guards if each.originating_source not in tensors], constants, tensors
        )

    def has_read(self, value: object) -> bool:
        """After `reads`, for an object that the module holds."""
        return value in self._output.side_effects or any(each is value for each in self._values.values())

    def read_likewise(self, reads: Reads) -> list[Proxy]:
        """Guard on this module as on the one that was read, and give its tensors in the place of that one's."""
        moved = functools.partial(self._moved, reads.module)
        if any(self._value_of(moved(source)) != value for source, value in reads.constants.items()):
            raise NotRepeatableError
        guards = []
        for guard in reads.guards:
            source, create = moved(guard.originating_source), guard.create_fn
            if (other := getattr(create, "keywords", {}).get("source_b")) is not None:  # Both are one object.
                create = functools.partial(create, source_b=moved(other))
                if self._value_of(source) is not self._value_of(moved(other)):
                    raise NotRepeatableError
            guards.append(type(guard)(source, create, stack=guard.stack, user_stack=guard.user_stack))
        self._output.guards.update(guards)
        return [self._input_at(moved(source)) for source in reads.tensors]

    def attribute_like(self, reads: Reads, source: Any) -> Variable:
        """This module's attribute in the place of one of the module that was read."""
        moved = self._moved(reads.module, source)
        return variable_for(self._value_of(moved), moved)

    def _moved(self, module: Any, source: Any) -> Any:
        """The same expression, with this module in the place of another."""
        known = self._moves.setdefault(module, {module: self._source})
        if source not in known:
            parts = {field.name: getattr(source, field.name) for field in dataclasses.fields(source) if field.init}
            inner = {name: self._moved(module, part) for name, part in parts.items() if hasattr(part, "make_guard")}
            known[source] = type(source)(**parts | inner) if module.name in source.name else source
        return known[source]

    def _value_of(self, source: Any) -> Any:
        try:
            return value_of_source(source, self._values)
        except AttributeError:  # torch 2.11 guards in this way on an attribute that is not there.
            return None

    def _input_at(self, source: Any) -> Proxy:
        variable = variable_for(self._value_of(source), source).realize()
        if node_of(variable) is None:
            raise NotRepeatableError
        return variable.proxy  # type: ignore[no-any-return]


def _older_objects_changed() -> dict[Variable, Any]:
    """Not the function modes: the scope undoes its changes, and what they mean to a call is known apart."""
    older = (each for each in changed_variables() if each.source is not None and "ModeStack" not in type(each).__name__)
    return changes(each for each in older if not isinstance(vars(each).get("value"), TorchFunctionMode))
