"""Logits that are computed when they are first read."""

from __future__ import annotations

import copy
from typing import Any

import torch

from ampfx._errors import UsageError
from ampfx._torch.dynamo import never_captured
from ampfx._torch.tensors import NO_TORCH_FUNCTION, tree_map, without_memory
from ampfx.kernels.layers.linear_cross_entropy import Head, logits_of
from ampfx.kernels.runtime._autograd import OptionalTensor, gradients_by_definition
from ampfx.kernels.runtime._pages import converted

aten = torch.ops.aten


class _Numbers:
    """The operands of some logits until they are read, and then their values. Aliases share one."""

    def __init__(self, operands: tuple[Any, ...], dtype: torch.dtype) -> None:
        self.operands: tuple[Any, ...] | None = operands
        self._dtype, self._values = dtype, torch.empty(0)

    def read(self) -> torch.Tensor:
        if self.operands is not None:
            with torch.inference_mode(False), torch.no_grad():
                self._values, self.operands = converted(logits_of(*self.operands), self._dtype), None
        return self._values


class LazyLogits(torch.Tensor):
    """A tensor of logits that takes no memory until an op needs its numbers. Autograd sees an ordinary tensor."""

    __torch_function__ = NO_TORCH_FUNCTION
    _numbers: _Numbers

    @staticmethod
    @never_captured
    def __new__(cls, numbers: _Numbers, shape: Any, dtype: torch.dtype, device: torch.device) -> LazyLogits:
        made: LazyLogits = without_memory(cls, shape, dtype, device)
        made._numbers = numbers
        return made

    @classmethod
    @never_captured
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0] if args else None, kwargs or {}
        if isinstance(first, cls):
            if func in (aten.detach.default, aten.alias.default):
                return cls(first._numbers, first.shape, first.dtype, first.device)
            # Wrappers of a model clone and convert its outputs, whether or not anything will read them.
            dtype, operands = kwargs.get("dtype") or first.dtype, first._numbers.operands
            is_copy = func in (aten.clone.default, aten._to_copy.default) and dtype.is_floating_point
            if is_copy and operands is not None and kwargs.keys() <= {"dtype"}:
                return cls(_Numbers(operands, dtype), first.shape, dtype, first.device)
            if torch.Tag.inplace_view in func.tags:
                raise UsageError(
                    f"Lazy logits keep their shape, but {func} would change it in place. Clone them first."
                )
        read_args, read_kwargs = tree_map(
            lambda each: each._numbers.read() if isinstance(each, cls) else each, (args, kwargs)
        )
        return func(*read_args, **read_kwargs)

    def _ordinary(self) -> torch.Tensor:
        """For the methods that go to a tensor's memory without an op."""
        return self._numbers.read().detach().requires_grad_(self.requires_grad)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.view_as(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return copy.deepcopy(self._ordinary())


def _of_the_ordinary_tensor(name: str) -> Any:
    return lambda self, *args, **kwargs: getattr(self._ordinary(), name)(*args, **kwargs)


for _name in ("numpy", "tolist", "data_ptr", "untyped_storage", "__dlpack__", "__reduce_ex__"):
    setattr(LazyLogits, _name, _of_the_ordinary_tensor(_name))


class _Defer(torch.autograd.Function):
    """The node of lazy logits. It copies their operands, since a step may change the weights before they are read."""

    @staticmethod
    def forward(ctx: Any, hidden: Any, weight: Any, bias: Any, head: Head, dtype: torch.dtype) -> LazyLogits:
        copies = [
            None if each is None else each.detach().to(hidden.dtype, copy=True) for each in (hidden, weight, bias)
        ]
        ctx.operands = *copies, head
        ctx.set_materialize_grads(False)
        return LazyLogits(_Numbers(ctx.operands, dtype), (*hidden.shape[:-1], len(weight)), dtype, hidden.device)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: OptionalTensor) -> tuple[OptionalTensor, ...]:
        if grad is None:
            return (None,) * 5
        needs = ctx.needs_input_grad[:4]
        args = [
            each.detach().requires_grad_() if need else each for each, need in zip(ctx.operands, needs, strict=True)
        ]
        return *gradients_by_definition(logits_of, args, needs, grad), None


def lazy_logits(
    hidden: torch.Tensor, weight: torch.Tensor, bias: OptionalTensor, head: Head, dtype: torch.dtype
) -> Any:
    """`logits_of(...).to(dtype)`, computed when it is read."""
    return _Defer.apply(hidden, weight, bias, head, dtype)
