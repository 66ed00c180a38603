"""The shallow copies of a transformed model that `nn.DataParallel` makes for every call.

A module and its wrappers refer to each other, so a copy with wrappers of its own would keep its weights on the device
until the next garbage collection. A replica borrows the original's wrappers instead, through methods of its class.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ampfx._torch.dynamo import captured_below
from ampfx._torch.modules import own_parameters
from ampfx._torch.tensors import ordinary_alias, pass_as_parameter
from ampfx.rules._marks import is_wide, mark_wide

_ORIGINAL, _UNMARKED = "_ampfx_original", "_ampfx_unmarked"


class _Replica(torch.nn.Module):
    """The first base of each replica's class."""

    def __init_subclass__(cls) -> None:
        """The model's own hook, which may fill a registry, is not told of this class."""


def borrow_wrappers(
    replica: torch.nn.Module, original: torch.nn.Module, wrappers: Mapping[str, Callable[..., Any]]
) -> None:
    """Have a replica run its own weights through the original's wrappers."""
    replica.__class__ = _replica_class(type(replica), tuple(wrappers))  # type: ignore[arg-type]
    vars(replica).update({"_ampfx_wrappers": wrappers, _ORIGINAL: original, _UNMARKED: True})


def _original_of(module: torch.nn.Module) -> torch.nn.Module:
    """The module that this one is a replica of, or itself."""
    return vars(module).get(_ORIGINAL, module)  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=1024)
def _replica_class(kind: type, names: tuple[str, ...]) -> type:
    """One class for all calls, so that Dynamo's graphs serve them all."""
    namespace = {name: _method(name, getattr(kind, name)) for name in names}
    return type(kind)(  # type: ignore[misc, no-any-return]
        kind.__name__, (_Replica, kind), {**namespace, "__module__": kind.__module__, "__qualname__": kind.__qualname__}
    )


def _method(name: str, inherited: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._ampfx_wrappers[name].run(self, args, kwargs)

    # Without the attributes, by which Dynamo would skip a compiled method's wrapper, and this one with it.
    return captured_below(functools.update_wrapper(method, inherited, updated=()))


def mark_weights(replica: torch.nn.Module) -> None:
    """Let the rules and passes see a replica's weights for what they are. DataParallel makes them plain tensors."""
    if _UNMARKED not in vars(replica):
        return
    for module in replica.modules():
        vars(module).pop(_UNMARKED, None)
        for name, param in own_parameters(_original_of(module)).items():
            copy = getattr(module, name)
            if copy is not param:
                if copy.is_inference():
                    copy = vars(module)[name] = ordinary_alias(copy)
                pass_as_parameter(copy)
                mark_wide([copy], is_wide=is_wide(param))
