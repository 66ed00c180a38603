"""Dynamo's variables, which stand for Python's values while it traces."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node, Proxy

from ampfx._torch.dynamo import traced_pass
from ampfx._torch.tensors import tree_flatten

CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device)

Variable = Any
"""A `VariableTracker`."""


def traced_local(name: str) -> Variable:
    """The variable of this name in the function that is being traced."""
    return traced_pass().current_tx.symbolic_locals[name]


def variable_for(value: Any, source: Any = None) -> Variable:
    """`value` may hold variables. With Dynamo's expression for it, it is guarded on once it is read."""
    return torch._dynamo.variables.VariableTracker.build(traced_pass().current_tx, value, source)


def variable_for_object(value: object) -> Variable:
    """For an object that exists only in the trace."""
    return torch._dynamo.variables.UserDefinedObjectVariable(value)


def object_in(variable: Variable) -> object | None:
    """The value, if it is an instance of an ordinary Python class."""
    return variable.value if type(variable) is torch._dynamo.variables.UserDefinedObjectVariable else None


def is_ordinary(kind: Any) -> bool:
    """Whether all that an instance of this class holds is in its `__dict__`."""
    return kind.__new__ is object.__new__ and not getattr(kind, "__slots__", ())


def is_unread(variable: Variable) -> bool:
    """Whether this is a number or a string that the trace has only handed on. Reading it would cost a guard."""
    return not variable.is_realized() and variable.peek_type() in (int, float, str)


def is_constant(variable: Variable) -> bool:
    return _type_of(variable) in CONSTANTS and variable.is_python_constant()


def flatten(variable: Variable) -> tuple[list[Variable], Any]:
    """What a nest of tuples, lists and dicts holds, and its `TreeSpec`."""
    return tree_flatten(_unpacked(variable), is_leaf=lambda each: type(each) not in (tuple, list, dict))


def _unpacked(variable: Variable) -> Any:
    if is_unread(variable):
        return variable
    variable = variable.realize()
    kind = _type_of(variable)
    if kind is tuple or kind is list:
        return kind(map(_unpacked, variable.items))
    if kind is dict and all(is_constant(key.vt) for key in variable.items):
        return {key.vt.as_python_constant(): _unpacked(value) for key, value in variable.items.items()}
    return variable


def _type_of(variable: Variable) -> type | None:
    try:
        return variable.python_type()  # type: ignore[no-any-return]
    except NotImplementedError:
        return None


def reachable_from(variables: list[Variable]) -> Iterator[Variable]:
    """These and all that they hold, also in attributes that the trace has set."""
    stored, seen = traced_pass().side_effects.store_attr_mutations, dict[int, Any]()
    while variables:
        found: list[Variable] = []
        torch._dynamo.variables.VariableTracker.visit(found.append, variables, seen)
        yield from found
        variables = [value for each in found for value in stored.get(each, {}).values()]


def node_of(variable: Variable) -> Node | None:
    """For a tensor or a size that varies."""
    proxy = vars(variable).get("proxy")
    return outer_node(proxy.node) if isinstance(proxy, Proxy) else None


def outer_node(node: Node) -> Node:
    """The node itself, or for an input of a checkpoint's graph the one outside that is handed to it."""
    for tracer in reversed(traced_pass().tracers[1:]) if node.op == "placeholder" else ():
        node = next((outer.node for outer, inner in tracer.lifted_freevars.items() if inner.node is node), node)
    return node
