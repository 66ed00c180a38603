"""Tells a dtype that an author named from one that is only copied from another tensor."""

from __future__ import annotations

import re
from collections.abc import Callable

import torch

from ampfx._dtypes import FP32, HALF
from ampfx.rules._catalog import Op
from ampfx.rules._operands import Args, Kwargs

_NAMES_FP32 = re.compile(r"float(?!16)|fp?32", re.IGNORECASE)
_NAMES_HALF = re.compile(r"\.b?float16|\.half\b")


def widens_by_hand(op: Op, args: Args, kwargs: Kwargs, source_line: Callable[[], str]) -> bool:
    """Whether this cast asks for fp32 by name.

    At run time `w.to(torch.float32)` and `w.to(x.dtype)` are the same call. Where it changes nothing, only the source
    tells them apart; without source the answer is the safe one.
    """
    if op.name == "float":
        return True
    if not any(value is FP32 for value in (*args, *kwargs.values())):
        return False
    if args[0].dtype in HALF:
        return True
    line = source_line()
    return not line or _NAMES_FP32.search(line) is not None


def narrows_by_hand(op: Op, source_line: Callable[[], str]) -> bool:
    """Whether a cast or a factory call asks for a half type by name."""
    return op.name in ("half", "bfloat16") or _NAMES_HALF.search(source_line()) is not None


def main_operands(op: Op, tensors: list[torch.Tensor]) -> list[int]:
    """Which of a matmul's tensors are multiplied, as against a bias or a mask."""
    floats = [at for at, tensor in enumerate(tensors) if tensor.is_floating_point()]
    if op.name == "scaled_dot_product_attention":
        return floats[:3]
    return [at for at in floats if tensors[at].ndim > 1] or floats
