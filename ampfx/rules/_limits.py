"""Gives back fp32's limits to code that asks `torch.finfo` about a tensor that ampfx has made half.

    scale.clamp(min=finfo(w.dtype).eps)        # 0.0078 in bf16, where its author meant 1.2e-7
    scores + padding * finfo(x.dtype).min      # -65,504 in fp16, which neither hides a score nor has room for one

No mode sees `finfo`. So a constant counts as a limit if it equals one and a running function calls `finfo`.
"""

from __future__ import annotations

import dis
import functools
import itertools
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any

import torch

from ampfx._dtypes import FP16, FP32, HALF
from ampfx._errors import is_own_file
from ampfx.rules import _lists
from ampfx.rules._catalog import Op
from ampfx.rules._operands import Args, Kwargs
from ampfx.rules._policy import Policy

LOWEST_FP16 = torch.finfo(FP16).min


def _limits(dtype: torch.dtype) -> list[float]:
    limits = torch.finfo(dtype)
    return [*(limits.eps * sign + one for sign in (1, -1) for one in (0, 1, -1)), limits.tiny]


_IN_FP32 = {half: dict(zip(_limits(half), _limits(FP32), strict=True)) for half in HALF}
_IN_FP32[FP16][LOWEST_FP16] = torch.finfo(FP32).min


def has_limit(policy: Policy, args: Args, kwargs: Kwargs) -> bool:
    """A quick test of whether a call has a constant that equals a limit of the half type."""
    limits = () if policy.everything_half else _IN_FP32.get(policy.half, ())
    return any(type(value) is float and value in limits for value in (*args, *kwargs.values()))


def with_fp32_limits(
    half: torch.dtype, op: Op, args: Args, kwargs: Kwargs, is_asked: bool, call: Callable[..., Any]
) -> tuple[Args, Kwargs]:
    """The arguments that the fp32 model gave. `is_asked` is the answer of `asks_finfo`, and `call` runs a torch op."""
    if op.name in _lists.COMPARISONS and len(args) == 2 and type(args[1]) is float and args[1] == LOWEST_FP16:
        return (call(torch.clamp, args[0], LOWEST_FP16), args[1]), kwargs  # A mask may hold the lowest of either type.
    if not is_asked:
        return args, kwargs

    def restored(value: Any) -> Any:
        # A small factor is a scale, and a clamp to fp16's range guards the author's own cast.
        is_other_use = op.name.startswith("clamp") if value == LOWEST_FP16 else op.name in ("mul", "div")
        return value if is_other_use else _IN_FP32[half].get(value, value)

    return (
        tuple(restored(value) if type(value) is float else value for value in args),
        {name: restored(value) if type(value) is float else value for name, value in kwargs.items()},
    )


def asks_finfo(stack: Iterable[CodeType]) -> bool:
    """For the running functions, innermost first: whether one within the innermost module's method does."""
    outside = itertools.dropwhile(lambda code: is_own_file(code.co_filename), stack)
    in_method = itertools.takewhile(lambda code: not is_own_file(code.co_filename), outside)
    return any("finfo" in code.co_names and _asks_of_unnamed_dtype(code) for code in in_method)


@functools.lru_cache(maxsize=1024)
def _asks_of_unnamed_dtype(code: CodeType) -> bool:
    """`finfo(torch.float16)` means what it says."""
    names = [step.argval for step in dis.get_instructions(code) if step.opname.startswith("LOAD")]
    given = [names[at + 2 : at + 3] for at, name in enumerate(names) if name == "finfo"]
    return any(each not in (["float16"], ["bfloat16"], ["half"]) for each in given)
