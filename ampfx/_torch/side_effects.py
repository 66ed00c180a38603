"""Dynamo's record of the changes that traced code makes to Python objects."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from typing import Any

import torch

from ampfx._torch.dynamo import traced_pass
from ampfx._torch.variables import Variable, is_constant

_MISSING = object()


def records_changes() -> bool:
    return bool(torch._dynamo.config.side_effect_replay_policy != "silent")


def changed_variables() -> list[Variable]:
    """Dynamo's variable for each object that the trace has written to."""
    return list(traced_pass().side_effects.mutation_user_stacks)


def changes(variables: Iterable[Variable]) -> dict[Variable, Any]:
    """For each of these that has changed, a value that tells its states apart.

    An attribute that has been changed back, as a context variable is, does not count.
    """
    record, found = traced_pass().side_effects, dict[Variable, Any]()
    for item in filter(record.mutation_user_stacks.__contains__, variables):
        stored = record.store_attr_mutations.get(item)
        if stored is None or "items" in vars(item):
            found[item] = len(record.mutation_user_stacks[item])
        elif new := tuple((name, now) for name in stored if (now := _new_value(item, name, stored[name])) is not None):
            found[item] = new
    return found


def _new_value(item: Variable, name: str, variable: Variable) -> Any:
    if not is_constant(variable):
        return variable
    value, old = variable.as_python_constant(), inspect.getattr_static(vars(item).get("value"), name, _MISSING)
    return None if type(old) is type(value) and old == value else (type(value), value)


def only_new_objects_differ(before: dict[Variable, Any]) -> bool:
    """Inside a checkpoint: whether each object from outside it is as it was when `changes` gave this."""
    now, is_new = changes(changed_variables()), torch._dynamo.variables.base.is_side_effect_safe
    return records_changes() and all(
        now.get(each) == before.get(each) or is_new(each.mutation_type) for each in now | before
    )
