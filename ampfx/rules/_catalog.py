"""From a callable or a name to its entry in the op lists."""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
import operator
from collections.abc import Hashable
from typing import Any

import torch

from ampfx._errors import ArgumentError, brief, nearest
from ampfx._torch.ops import OpOverload, OpOverloadPacket, is_dispatched, qualified_name, schemas
from ampfx.rules import _lists


class Kind(enum.Enum):
    """The rule that gives an op its dtype. `_lists.py` describes each list."""

    ALLOW = "allow"
    DENY = "deny"
    FOLLOW = "follow"
    PROMOTE = "promote"
    BATCHNORM = "batchnorm"
    LOOKUP = "lookup"
    CAST = "cast"
    FACTORY = "factory"
    VIEW = "view"  # `Tensor.view`, which is inert unless it reinterprets bits
    INERT = "inert"
    OPAQUE = "opaque"  # not torch's: it may compute, write and alias anything
    BACKWARD = "backward"
    UNLISTED = "unlisted"


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    """What the lists know about one callable."""

    name: str
    kind: Kind
    in_place: bool = False
    written: tuple[tuple[int, str], ...] = ()
    """Position and name of each argument that an extension op writes to."""

    inplace_at: int | None = None
    """The position of its `inplace` argument, if it has one."""
    arguments: tuple[str, ...] = ()
    """The names in its schema, for an op whose dtypes are found by trying it. Empty for any other."""
    keeps_numbers: bool = False
    """It is a view or a copy of its first operand."""

    def writes_first(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether this call writes to its first argument."""
        if self.inplace_at is None:
            return self.in_place
        return (args[self.inplace_at] if len(args) > self.inplace_at else kwargs.get("inplace")) is True

    @property
    def is_extension(self) -> bool:
        return "::" in self.name

    @property
    def spelling(self) -> str:
        """Its name as people write it, such as `add_`."""
        return f"{self.name}_" if self.in_place and self.name != "setitem" else self.name

    @property
    def takes_shape(self) -> bool:
        """Whether it reads only the shape, dtype and device of its first operand."""
        return self.name.startswith("new_") or self.name.endswith("_like")


UNCAST = (Kind.INERT, Kind.OPAQUE)
"""The kinds of call that run on the dtypes that arrive."""

DENY_REASONS = {name: reason for reason, names in _lists.DENY.items() for name in names}
DENY_FP16_REASONS = {name: reason for reason, names in _lists.DENY_FP16.items() for name in names}

KINDS: dict[str, Kind] = {
    name: kind
    for kind, names in (
        (Kind.INERT, _lists.INERT),
        (Kind.VIEW, ["view"]),
        (Kind.BACKWARD, ["backward", "grad"]),
        (Kind.FACTORY, _lists.FACTORY),
        (Kind.CAST, _lists.CAST),
        (Kind.LOOKUP, _lists.LOOKUP),
        (Kind.BATCHNORM, _lists.BATCHNORM),
        (Kind.PROMOTE, [*_lists.PROMOTE, "setitem", "copy"]),
        (Kind.FOLLOW, [*_lists.FOLLOW, *DENY_FP16_REASONS]),
        (Kind.DENY, DENY_REASONS),
        (Kind.ALLOW, _lists.ALLOW),
    )
    for name in names
}

_BINARY = {"add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "matmul"}
_OPERATORS = _BINARY | {"neg", "pos", "abs", "eq", "ne", "lt", "le", "gt", "ge", "getitem", "setitem"}
_MOVABLE = (Kind.ALLOW, Kind.DENY, Kind.FOLLOW, Kind.PROMOTE, Kind.UNLISTED)
_PYTHONS_OWN = ("_operator", "builtins", "math")
# Their functions are Python code that a mode sees as one call, so the lists cannot reach the ops inside.
_COMPOSITE_HOMES = ("torch.nn.functional", "torch.functional", "torch._lowrank", "torch._lobpcg")
_NAMESPACES = (torch.nn.functional, torch, torch.Tensor, torch.linalg, torch.special, torch.fft)


def _plain_name(name: str) -> tuple[str, bool]:
    """An op's name in the lists, and whether this spelling writes in place."""
    in_place = False
    if name.startswith("__") and name.endswith("__"):
        core = name[2:-2]
        if core[:1] in ("r", "i") and core[1:] in _BINARY:
            name, in_place = core[1:], core[0] == "i"
        elif core in _OPERATORS:
            name = core
    elif name.endswith("_"):
        name, in_place = name[:-1], True
    return _lists.ALIASES.get(name, name), in_place or name == "setitem"


def _aten(name: str) -> Any:
    found = None if name.startswith("__") else getattr(torch.ops.aten, name, None)
    return found if isinstance(found, OpOverloadPacket) and is_dispatched(found) else None


def _returns_view(op: Any) -> bool:
    aliases = [result.alias_info for schema in schemas(op) for result in schema.returns]
    return any(alias is not None and not alias.is_write for alias in aliases)


def _argument_names(op: Any) -> tuple[str, ...]:
    return tuple(argument.name for argument in schemas(op)[0].arguments)


def named(raw_name: str, computes: bool) -> Op:
    """The entry for one of torch's names. `computes` says that it is an op even if ATen has none of that name."""
    name, in_place = _plain_name(raw_name)
    kind = KINDS.get(name)
    if name in _lists.KERNELS and (aten := _aten(name)) is not None:
        return Op(name, Kind.UNLISTED, arguments=_argument_names(aten))
    keeps_numbers = name in _lists.VIEWS or name in _lists.COPIES
    if kind is None:
        aten = _aten(name) or _aten(raw_name)
        # A complex view has no half form, and a broadcast of half to sparse has few kernels.
        keeps_numbers = aten is not None and name != "view_as_complex" and _returns_view(aten)
        kind = Kind.UNLISTED if (computes or aten is not None) and not keeps_numbers else Kind.INERT
    return Op(name, kind, in_place, keeps_numbers=keeps_numbers)


def is_stand_in(function: object) -> bool:
    return isinstance(function, (OpOverload, OpOverloadPacket)) and qualified_name(function) in _lists.STAND_INS


def _extension(op: Any, name: str) -> Op:
    if name in _lists.STAND_INS:
        return named(_lists.STAND_INS[name], computes=True)
    if _returns_view(op) or name.startswith(("c10d", "_c10d", "profiler", "prim::", "fsdp", "_dtensor", "streams")):
        return Op(name, Kind.INERT)
    arguments = [pair for schema in schemas(op) for pair in enumerate(schema.arguments)]
    written = {(at, arg.name) for at, arg in arguments if arg.alias_info is not None and arg.alias_info.is_write}
    # An op that gives and writes nothing is there for its side effect, which a trial would repeat.
    computes = written or any(schema.returns for schema in schemas(op))
    return Op(name, Kind.UNLISTED, written=tuple(sorted(written)), arguments=_argument_names(op) if computes else ())


@functools.lru_cache(maxsize=8192)
def op_of(function: Any) -> Op:
    """The entry for a torch function, a tensor method, a Python operator or a `torch.ops` op."""
    if isinstance(function, (OpOverload, OpOverloadPacket)):
        name = qualified_name(function)
        return named(name[6:], computes=True) if name.startswith("aten::") else _extension(function, name)
    name = getattr(function, "__name__", "")
    if function is getattr(operator, name, None):
        return named(f"__{name.rstrip('_')}__", computes=False)
    if function is torch.nn.functional.unfold or function is torch.nn.functional.fold:
        return Op({"unfold": "im2col", "fold": "col2im"}[name], Kind.UNLISTED)
    home = getattr(function, "__module__", None) or "torch"
    if home.partition(".")[0] not in ("torch", *_PYTHONS_OWN):
        return Op(name, Kind.OPAQUE)
    if home.startswith((*_PYTHONS_OWN, "torch.distributed", "torch.nn.init")):
        return Op(name, Kind.INERT, in_place=home == "torch.nn.init")
    op = named(name, computes=home in _COMPOSITE_HOMES or name in ("lu", "unique"))
    options = function.__code__.co_varnames[: function.__code__.co_argcount] if inspect.isfunction(function) else ()
    return dataclasses.replace(op, inplace_at=options.index("inplace")) if "inplace" in options else op


@functools.cache
def _interceptable() -> frozenset[Any]:
    return frozenset(f for functions in torch.overrides.get_overridable_functions().values() for f in functions)


def _is_intercepted(function: Any) -> bool:
    if isinstance(function, (type(torch.mm), type(torch.Tensor.mm), OpOverload, OpOverloadPacket)):
        return True
    # Some, such as F.tanh, only call the op of their own name.
    is_alias = getattr(function, "__module__", "") == "torch.nn.functional" and hasattr(torch.Tensor, function.__name__)
    return is_alias or (isinstance(function, Hashable) and function in _interceptable())


def _find(name: str) -> Any:
    """The callable that a name stands for, such as "softmax", "F.gelu", "linalg.det" or "torchvision::nms"."""
    path = name.replace("::", ".").removeprefix("torch.").removeprefix("ops.")
    for prefix in ("F.", "nn.functional.", "functional."):
        path = path.removeprefix(prefix)
    for root in (*_NAMESPACES, torch.ops.aten, torch.ops):
        try:
            found = operator.attrgetter(path)(root)
        except (AttributeError, RuntimeError):
            continue
        if callable(found) and not isinstance(found, type):
            return found
    return None


def op_name(entry: object, option: str) -> str:
    """The list name of an op that the user gave to `allow` or `deny`."""
    if isinstance(entry, torch.nn.Module) or (isinstance(entry, type) and issubclass(entry, torch.nn.Module)):
        raise ArgumentError(
            f"{option} takes ops, but got the module {brief(entry)}. Name its op, such as torch.nn.functional.linear, "
            "or use keep_fp32 for modules."
        )
    function = _find(entry) if isinstance(entry, str) else getattr(entry, "_opoverload", entry)
    if function is None and isinstance(entry, str):
        listed = [name for name, kind in KINDS.items() if kind in _MOVABLE]
        raise ArgumentError(f"{option} takes torch ops, but none is named {entry!r}. {nearest(entry, listed)}")
    if _is_intercepted(function):
        op = op_of(function)
        if op.kind in _MOVABLE:
            return op.name
        if op.kind is Kind.BATCHNORM:
            raise ArgumentError(
                f"{option} cannot move {op.name}, which has a rule of its own. Use keep_batchnorm_fp32 or keep_fp32."
            )
    raise ArgumentError(
        f"{option} takes ops that compute and that torch lets ampfx intercept, but {brief(entry)} is not one. "
        "Name the torch ops that it calls, or run it under ampfx.fp32()."
    )
