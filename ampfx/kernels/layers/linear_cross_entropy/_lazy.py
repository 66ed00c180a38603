"""Logits that are computed when they are first read."""

from __future__ import annotations

import copy
import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ampfx._dtypes import FP32
from ampfx._errors import UsageError, is_users_hook
from ampfx._torch.dynamo import never_captured
from ampfx._torch.tensors import NO_TORCH_FUNCTION, tree_leaves, tree_map, without_memory
from ampfx.kernels.layers.linear_cross_entropy import Head, logits_of
from ampfx.kernels.runtime._autograd import OptionalTensor, gradients_by_definition
from ampfx.kernels.runtime._copies import with_shared_hooks
from ampfx.kernels.runtime._cuda_graphs import is_capturing
from ampfx.kernels.runtime._pages import converted

aten = torch.ops.aten


class _Numbers:
    """The way to compute some logits until they are read, and then their values. Aliases share one."""

    def __init__(self, compute: Callable[[], torch.Tensor], *, is_replayed: bool, is_borrowed: bool = False) -> None:
        self.compute: Callable[[], torch.Tensor] | None = compute
        self.is_borrowed = is_borrowed
        """`compute` gives a tensor that others hold too."""
        self._is_replayed, self._values, self._lock = is_replayed, torch.empty(0), threading.Lock()

    @property
    def follow_replays(self) -> bool:
        """Whether a CUDA graph refills their operands but holds no values, so that each read must compute them anew."""
        return self._is_replayed and self.compute is not None and not is_capturing()

    def read(self) -> torch.Tensor:
        with self._lock, torch.inference_mode(False), torch.no_grad():
            if self.compute is None:
                return self._values
            values = self.compute()
            values = values.clone(memory_format=torch.contiguous_format) if self.is_borrowed else values.contiguous()
            if not self.follow_replays:
                self._values, self.compute = values, None
            return values


class LazyLogits(torch.Tensor):
    """A tensor of logits that takes no memory until an op needs its numbers. Autograd sees an ordinary tensor."""

    __torch_function__ = NO_TORCH_FUNCTION
    _numbers: _Numbers
    _bypassed_by = ""
    """The option because of which the gradient of the model's own loss does not pass through this tensor."""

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
            numbers, dtype = first._numbers, kwargs.get("dtype") or first.dtype
            is_copy = func in (aten.clone.default, aten._to_copy.default) and dtype.is_floating_point
            compute = None if numbers.follow_replays else numbers.compute
            if is_copy and compute is not None and kwargs.keys() <= {"dtype"}:
                is_borrowed = numbers.is_borrowed and dtype is first.dtype
                own = _Numbers(lambda: converted(compute(), dtype), is_replayed=is_capturing(), is_borrowed=is_borrowed)
                copied = cls(own, first.shape, dtype, first.device)
                copied._bypassed_by = first._bypassed_by if func is aten._to_copy.default else ""
                return copied
            if torch.Tag.inplace_view in func.tags:
                raise UsageError(
                    f"Lazy logits keep their shape, but {func} would change it in place. Clone them first."
                )
            if numbers.follow_replays and func.is_view:
                return _lazy_views(first, lambda tensor: func(tensor, *args[1:], **kwargs))
            if numbers.follow_replays and func.overloadpacket.__name__.endswith("_"):
                raise UsageError(
                    f"Lazy logits from a CUDA graph are computed at each read, so what {func} writes would be lost. "
                    "Clone them first."
                )
        read_args, read_kwargs = tree_map(
            lambda each: each._numbers.read() if isinstance(each, cls) else each, (args, kwargs)
        )
        return func(*read_args, **read_kwargs)

    def register_hook(self, hook: Any) -> Any:
        if is_users_hook(hook):
            self._refuse_to_watch("a hook")
        return super().register_hook(hook)  # type: ignore[no-untyped-call]

    def retain_grad(self) -> None:
        self._refuse_to_watch("retain_grad()")
        super().retain_grad()

    def _refuse_to_watch(self, watcher: str) -> None:
        if self._bypassed_by and self.requires_grad:
            raise UsageError(
                f"With {self._bypassed_by}, the gradient of the model's own loss goes past this result, so {watcher} "
                f"on it would miss that. Transform without {self._bypassed_by}. For a loss of your own, clone it first."
            )

    def _ordinary(self) -> torch.Tensor:
        """For the methods that go to a tensor's memory without an op."""
        return self._numbers.read().detach().requires_grad_(self.requires_grad)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.view_as(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return copy.deepcopy(self._ordinary())


def lazy_tensor(compute: Callable[[], torch.Tensor], shape: Any, like: torch.Tensor, option: str) -> LazyLogits:
    """For a result that the model's own ops do not read, because of this option."""
    made = LazyLogits(_Numbers(compute, is_replayed=is_capturing()), shape, like.dtype, like.device)
    made._bypassed_by = option
    return made


def _lazy_views(base: LazyLogits, view: Callable[[torch.Tensor], Any]) -> Any:
    """The result of a view op, which is one tensor or a list, such that it too follows a CUDA graph's replays."""
    numbers, blanks = base._numbers, view(torch.empty(base.shape, dtype=base.dtype, device="meta"))

    def part(at: int) -> torch.Tensor:
        return tree_leaves(view(numbers.read().contiguous()))[at].contiguous()  # type: ignore[no-any-return]

    views = [
        LazyLogits(_Numbers(functools.partial(part, at), is_replayed=True), blank.shape, blank.dtype, base.device)
        for at, blank in enumerate(tree_leaves(blanks))
    ]
    return views[0] if isinstance(blanks, torch.Tensor) else views


def _of_the_ordinary_tensor(name: str) -> Any:
    return lambda self, *args, **kwargs: getattr(self._ordinary(), name)(*args, **kwargs)


for _name in ("numpy", "tolist", "data_ptr", "untyped_storage", "__dlpack__", "__reduce_ex__"):
    setattr(LazyLogits, _name, _of_the_ordinary_tensor(_name))


def _copy(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.detach().clone() if tensor.dtype is dtype else converted(tensor.detach(), dtype)


class _Defer(torch.autograd.Function):
    """The node of lazy logits. It copies their operands, since a step may change the weights before they are read."""

    @staticmethod
    def forward(ctx: Any, function: Any, dtypes: Any, dtype: torch.dtype, *operands: Any) -> LazyLogits:
        pairs = zip(operands, dtypes, strict=True)
        copies = [None if each is None else _copy(each, kept) for each, kept in pairs]
        ctx.function, ctx.copies = function, copies
        ctx.save_for_backward(*operands)
        ctx.set_materialize_grads(False)
        shape, like = (*operands[0].shape[:-1], len(operands[1])), operands[0].new_empty(0, dtype=dtype)
        return lazy_tensor(lambda: converted(function(*copies), dtype), shape, like, "lazy_logits")

    @staticmethod
    def backward(ctx: Any, grad: OptionalTensor) -> tuple[OptionalTensor, ...]:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        needs = ctx.needs_input_grad[3:]
        if torch.is_grad_enabled():  # A second derivative must reach the operands themselves.
            args = ctx.saved_tensors
        else:
            args = [
                each.detach().requires_grad_() if need else each for each, need in zip(ctx.copies, needs, strict=True)
            ]
        return None, None, None, *gradients_by_definition(ctx.function, args, needs, grad)


class LazyHead(NamedTuple):
    """The way from some hidden states to their logits."""

    head: Head
    half: torch.dtype
    dtype: torch.dtype
    """That of the logits."""
    transform: Callable[..., tuple[torch.Tensor]] | None
    """The layers before the head, which take the hidden states and their own weights."""

    def __call__(self, hidden: torch.Tensor, weight: torch.Tensor, bias: OptionalTensor, *others: Any) -> torch.Tensor:
        return logits_of(
            hidden if self.transform is None else self.transform(hidden, *others)[0], weight, bias, self.head
        )

    def lazily(self, hidden: torch.Tensor, weight: torch.Tensor, bias: OptionalTensor, *others: Any) -> Any:
        """The logits, computed when they are read."""
        dtypes = (
            hidden.dtype,
            self.half,
            FP32 if self.head.adds_bias_in_fp32 else self.half,
            *(each.dtype for each in others),
        )
        return _Defer.apply(self, dtypes, self.dtype, hidden, weight, bias, *others)


class _LazyCopy(torch.autograd.Function):
    """A contiguous copy that is made when it is read."""

    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor) -> LazyLogits:
        numbers = _Numbers(logits.detach().detach, is_replayed=is_capturing(), is_borrowed=True)
        return LazyLogits(numbers, logits.shape, logits.dtype, logits.device)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        return grad


def returned_copy(logits: torch.Tensor, *, is_lazy: bool) -> torch.Tensor:
    """Contiguous logits for the model's caller. If they are lazy, so is their conversion to fp32."""
    return with_shared_hooks(logits, _LazyCopy.apply(logits) if is_lazy else logits.contiguous())
