"""Finds a user's factory by its name, and reads what it returns."""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ampfx._errors import ArgumentError, nearest
from ampfx.inspection._model_copy import fresh_inputs
from ampfx.tuning._sample import Sample

HELP = """\
MODEL is file.py:factory or package.module:factory. The factory takes no argument, is called with --device as torch's
default device, and returns one of:

  model, inputs          inputs is a tensor, a tuple of arguments or a dict of keywords
  model, args, kwargs
  model, inputs, loss    loss(output) gives a scalar; without it, the output's .loss or a scalar output is used
  model, step            step(model) runs one batch and gives the loss
"""


def _module(place: str, name: str) -> ModuleType:
    if place.endswith(".py") or Path(place).name != place:
        path = Path(place).expanduser()
        if not path.is_file():
            raise ArgumentError(f"The model {name!r} names a file that does not exist. Check the path.")
        sys.path.insert(0, str(path.resolve().parent))
        own = f"_{path.stem}" if path.stem in sys.modules else path.stem
        loader = importlib.machinery.SourceFileLoader(own, str(path.resolve()))
        module = sys.modules[own] = importlib.util.module_from_spec(importlib.util.spec_from_loader(own, loader))  # type: ignore[arg-type]
        loader.exec_module(module)
        return module
    sys.path.insert(0, str(Path.cwd()))
    try:
        return importlib.import_module(place.strip("."))
    except ModuleNotFoundError as error:
        if not f"{place}.".startswith(f"{error.name}."):  # It is there, and imports something that is not.
            raise
        raise ArgumentError(f"The model {name!r} cannot be imported: {error}. Install it, or name its file.") from None


def find_factory(name: str) -> Callable[[], Any]:
    place, _, attribute = name.rpartition(":")
    if not place.strip(".") or not attribute.isidentifier():
        raise ArgumentError(f"A model is named as file.py:factory or package.module:factory, but got {name!r}.")
    module = _module(place, name)
    factory = getattr(module, attribute, None)
    if not callable(factory) or isinstance(factory, torch.nn.Module):
        own = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise ArgumentError(
            f"{place} has no function {attribute!r}. Define one that returns (model, inputs). {nearest(attribute, own)}"
        )
    try:
        inspect.signature(factory).bind()
    except TypeError as error:
        raise ArgumentError(f"A factory takes no argument, but {name} is {error}. Wrap it in one that does.") from None
    return factory  # type: ignore[no-any-return]


def build(name: str, factory: Callable[[], Any], device: str) -> Sample:
    torch.manual_seed(0)
    with torch.device(device):
        made = factory()
    model, *rest = made if isinstance(made, (tuple, list)) and made else [made]
    function = rest.pop() if rest and callable(rest[-1]) else None
    kwargs = dict(rest.pop()) if rest and isinstance(rest[-1], Mapping) else None
    args = rest.pop() if rest and isinstance(rest[-1], (tuple, list, torch.Tensor)) else None
    if not isinstance(model, torch.nn.Module) or rest or all(part is None for part in (function, kwargs, args)):
        kinds = ", ".join(type(part).__name__ for part in (made if isinstance(made, (tuple, list)) else [made]))
        raise ArgumentError(
            f"{name} must return (model, loss), where loss(model) runs one batch, or (model, inputs), but it returned "
            f"({kinds}). See --help."
        )
    if function is not None and args is None and kwargs is None:
        return Sample(model.to(device), function)
    inputs = ((args,) if isinstance(args, torch.Tensor) else tuple(args or ())), kwargs or {}

    def call(net: torch.nn.Module) -> Any:
        own_args, own_kwargs = fresh_inputs(inputs)
        return net(*own_args, **own_kwargs)

    return Sample(model.to(device), call, function, inputs)
