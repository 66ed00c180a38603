"""A half matmul, convolution, attention or RNN on torch's fp32 kernel, for a CPU whose half kernel is slow or wrong.

The operands are widened and the result is rounded, so values and gradients overflow where a GPU's do. Autograd would
keep the widened copies until backward; saved-tensor hooks give it the half tensors instead.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from ampfx._dtypes import FP32, HALF
from ampfx._errors import UsageError
from ampfx._torch.autograd import profiled_as, top_saved_tensor_hooks
from ampfx._torch.dynamo import is_compiling
from ampfx._torch.modes import transforms_ops
from ampfx._torch.tensors import base_of, version_of
from ampfx.kernels.runtime._pages import converted, in_huge_pages


@functools.cache
def computed_in_fp32(function: Callable[..., Any], name: str, dtype: torch.dtype | None = None) -> Callable[..., Any]:
    """`function` with its result in `dtype`, or in that of its half operands. A profile shows `ampfx_<name>`."""

    def call(*args: Any, out: torch.Tensor | None = None, **kwargs: Any) -> Any:
        operands = _Operands(is_attention=name == "attention")
        args, kwargs = operands.widen(args), {key: operands.widen(value) for key, value in kwargs.items()}
        if transforms_ops():  # A compiler chooses for itself what to keep, and torch.func refuses hooks.
            result = function(*args, **kwargs)
        else:
            with (
                profiled_as(f"ampfx_{name}"),
                torch.autograd.graph.saved_tensors_hooks(operands.pack, _unpack),
            ):
                result = function(*args, **kwargs)
        result = rounded(result, dtype or operands.dtype)
        operands.release()
        return result if out is None else out.resize_(result.shape).copy_(result)

    call.__name__ = call.__qualname__ = f"{name}_in_fp32"
    return call


def rounded(result: Any, dtype: torch.dtype) -> Any:
    """An op's tensor, or each in its tuple, in this dtype."""
    if isinstance(result, torch.Tensor):
        return converted(result, dtype)
    return result if result is None else tuple(rounded(each, dtype) for each in result)


class _Operands:
    """The half operands of one call, each with its widened copy."""

    def __init__(self, *, is_attention: bool) -> None:
        self.dtype = FP32
        self._is_attention = is_attention
        self._pairs: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._saved: dict[int, _Saved] = {}
        # Only the innermost hooks run, so those of a checkpoint or an offloader are called from ours.
        self._outer_hooks = None if is_compiling() else top_saved_tensor_hooks(False)

    def widen(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self.widen, value))
        if not isinstance(value, torch.Tensor) or value.dtype not in HALF:
            return value
        if id(value) not in self._pairs:
            self.dtype, self._pairs[id(value)] = value.dtype, (value, converted(value, FP32))
        return self._pairs[id(value)][1]

    def pack(self, tensor: torch.Tensor) -> tuple[_Saved, Any]:
        """What autograd keeps in the place of `tensor`, and how to view that again."""
        base = base_of(tensor)
        for key, (half, wide) in self._pairs.items():
            if wide is base:
                if key not in self._saved:
                    self._saved[key] = _Saved(half, FP32, self._outer_hooks, wide.stride())
                self._saved[key].readers += 1
                return self._saved[key], (tensor.shape, tensor.stride(), tensor.storage_offset())
        # Anything else is a rearranged operand or a partial result, which a half kernel keeps in half too. The
        # exception is attention's log-sum-exp, which has one dimension less than the queries.
        stays = tensor.dtype is not FP32 or (self._is_attention and tensor.ndim < 4)
        return _Saved(tensor if stays else tensor.to(self.dtype), tensor.dtype, self._outer_hooks), None

    def release(self) -> None:
        """Autograd may hold on to the pack hook, and so to this object."""
        self._pairs.clear()
        self._saved.clear()


class _Saved:
    """A tensor that is kept for backward, and is given back in a wider dtype."""

    def __init__(self, tensor: torch.Tensor, dtype: torch.dtype, hooks: Any, strides: Any = None) -> None:
        self.readers = 0
        """How many nodes read an operand. An RNN's steps all read one weight, which is widened once for them."""
        self._dtype, self._hooks, self._strides = dtype, hooks, strides
        self._kept = tensor.detach() if hooks is None else hooks[0](tensor)
        self._version = version_of(tensor)
        self._wide: torch.Tensor | None = None
        self._reads = 0

    def widened(self) -> torch.Tensor:
        wide = self._wide
        if wide is None:
            kept = self._kept if self._hooks is None else self._hooks[1](self._kept)
            if self._strides is None:
                return kept.to(self._dtype)  # type: ignore[no-any-return]
            if self._hooks is None and version_of(kept) != self._version:  # Hooks switch torch's own check off.
                raise UsageError(
                    "one of the variables needed for gradient computation has been modified by an inplace operation: "
                    f"a {kept.dtype} operand of shape {tuple(kept.shape)}. Write to a clone of it instead."
                )
            blank = torch.empty_strided(kept.shape, self._strides, dtype=FP32, device=kept.device)
            wide = in_huge_pages(blank).copy_(kept.detach())
        self._reads += 1
        self._wide = wide if self._reads % self.readers else None
        return wide


def unpacked_for_counting(packed: Any) -> Any:
    """What an emulated op has put in autograd's keeping, or anything else as it is."""
    is_ours = type(packed) is tuple and len(packed) == 2 and isinstance(packed[0], _Saved)
    return packed[0]._kept if is_ours else packed


@torch.compiler.disable  # Compiled autograd would trace it.
def _unpack(packed: tuple[_Saved, Any]) -> torch.Tensor:
    saved, view = packed
    return saved.widened() if view is None else saved.widened().as_strided(*view)
