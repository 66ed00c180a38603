"""Dynamo's record of the changes that traced code makes to Python objects."""

from __future__ import annotations

import inspect
from typing import Any

from torch._dynamo import config
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.base import is_side_effect_safe

_MISSING = object()


class SideEffectsSince:
    """A mark in that record, made inside a checkpoint."""

    def __init__(self) -> None:
        self._record: Any = InstructionTranslator.current_tx().output.side_effects
        self._counts = {id(item): len(stacks) for item, stacks in self._record.mutation_user_stacks.items()}
        self._attributes = {id(item): dict(stored) for item, stored in self._record.store_attr_mutations.items()}

    def are_undone(self) -> bool:
        """Whether each object from outside the checkpoint is as it was at the mark."""
        if config.side_effect_replay_policy == "silent":  # Dynamo then does not count them.
            return False
        return all(
            len(stacks) == self._counts.get(id(item)) or is_side_effect_safe(item.mutation_type) or self._is_back(item)
            for item, stacks in self._record.mutation_user_stacks.items()
        )

    def _is_back(self, item: Any) -> bool:
        stored, before = self._record.store_attr_mutations.get(item), self._attributes.get(id(item), {})
        for name, now in (stored or {}).items():
            if now is before.get(name):
                continue
            if name in before:
                old = _constant(before[name])
            else:
                old = inspect.getattr_static(getattr(item, "value", None), name, _MISSING)
            if type(old) not in (bool, int, float, str, type(None)) or _constant(now) != old:
                return False
        return bool(stored)


def _constant(variable: Any) -> Any:
    return variable.as_python_constant() if variable.is_python_constant() else _MISSING
