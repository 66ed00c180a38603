"""The declaration of a fused op, and its eager form.

A kernel module, `_numba.py` or `_triton.py` in the op's folder, has two functions:

    forward(result, statistics, *args)        fills the tensors that `outputs` has made
    backward(grad, kept, needs, *args)        gives the gradients of the first arguments

`kept` is the statistics and, if the op saves it, the result. `needs` tells which arguments want a gradient.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from ampfx._torch.dynamo import graph_break, never_captured
from ampfx._torch.modes import count_dispatch_modes, no_dispatch_modes, transforms_ops
from ampfx._torch.tensors import is_plain
from ampfx.kernels.runtime import _autograd, _library
from ampfx.kernels.runtime._autograd import OptionalTensor
from ampfx.kernels.runtime._first_use import REFERENCE, FirstUseCheck, sample_tensor
from ampfx.kernels.runtime._pages import in_huge_pages

SMALLEST = 1 << 15
"""With fewer elements than this, a kernel's launch from Python costs more than it saves."""

FIRST_USE = FirstUseCheck()
_COMPILERS = {"cpu": "Numba", "cuda": "Triton"}
Outputs = tuple[torch.Tensor, OptionalTensor]


@functools.cache
def _is_installed(compiler: str) -> bool:
    try:
        return importlib.util.find_spec(compiler.lower()) is not None
    except (ImportError, ValueError):
        return False


def broadcasts_to(tensor: torch.Tensor, shape: Sequence[int]) -> bool:
    sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
    return tensor.ndim <= len(shape) and all(own in (1, wanted) for own, wanted in sizes)


@dataclasses.dataclass(eq=False)
class FusedOp:
    """An op that has kernels of ampfx's own. A call runs them where they apply, and its definition elsewhere."""

    name: str
    """That of its folder in `layers`, of `torch.ops.ampfx.<name>`, and of `ampfx_<name>` in a profile."""
    definition: Callable[..., torch.Tensor]
    """The op in torch ops. Its annotations give the schema, so it has no defaults."""
    outputs: Callable[..., Outputs]
    """The empty result, and any statistics that backward needs. The kernels fill these, so it is also the fake."""
    samples: Callable[..., Iterable[tuple[Any, ...]]]
    """For a call's arguments, small ones of the same dtypes. Together they take every branch of the kernels."""
    takes: Callable[..., bool] = lambda *args: True
    """Whether the kernels are right for these shapes and options."""
    devices: tuple[str, ...] = ("cpu",)
    smallest: int = SMALLEST
    unread: tuple[int, ...] = ()
    """The arguments on whose numbers no gradient depends, which are therefore not kept."""
    saves_result: Callable[..., bool] = lambda *args: False

    def __post_init__(self) -> None:
        self.__name__ = self.name  # fx names a node after its target.
        self._function: Any = type(f"ampfx_{self.name}", (_FusedFunction,), {})
        self._modules: dict[str, Any] = {}
        self.library_op = _library.register(self)

    def has_kernels(self, device: torch.device) -> bool:
        return device.type in self.devices and _is_installed(_COMPILERS[device.type])

    def pays_for(self, tensor: torch.Tensor) -> bool:
        """Whether a first argument is worth a kernel. One whose size varies may be, and is judged at each call."""
        size = tensor.numel()
        return (not isinstance(size, int) or size >= self.smallest) and self.has_kernels(tensor.device)

    def supports(self, *args: Any) -> bool:
        """Whether a call is one for the kernels. Its tensors may be fake."""
        return self.pays_for(args[0]) and self.takes(*args)

    def __call__(self, *args: Any) -> torch.Tensor:
        kernels = self.kernels_for(args) if is_plain(args[0]) and self.supports(*args) else None
        return self.definition(*args) if kernels is None else self.run(kernels, *args)[0]

    def run(self, kernels: Any, *args: Any) -> Outputs:
        """The eager form. It is an autograd Function, because a call of the library op costs several times as much."""
        return self._function.apply(self, kernels, *args)  # type: ignore[no-any-return]

    def kernels_for(self, args: Sequence[Any]) -> Any:
        """The checked kernel module for real arguments, or None if they must go to the definition."""
        device = args[0].device
        variant = [self.name, device]
        for arg in args:
            if isinstance(arg, torch.Tensor):
                if not is_plain(arg) or arg.device != device:
                    return None
                variant.append(arg.dtype)
            elif isinstance(arg, torch.dtype):
                variant.append(arg)
        if transforms_ops() or not args[0].numel() or not self.has_kernels(device):
            return None
        key = tuple(variant)
        compiler = FIRST_USE.passed.get(key) or FIRST_USE.choose(
            key, self.name, device, [_COMPILERS[device.type]], lambda compiler: self.check(self._module(compiler), args)
        )
        return None if compiler == REFERENCE else self._module(compiler)

    def _module(self, compiler: str) -> Any:
        if compiler not in self._modules:  # Importing it compiles its programs.
            self._modules[compiler] = importlib.import_module(f"ampfx.kernels.layers.{self.name}._{compiler.lower()}")
        return self._modules[compiler]

    def check(self, kernels: Any, like: Sequence[Any]) -> None:
        """Raise if the kernels' result or gradients differ from the definition's by more than a rounding."""
        for args in self.samples(*like):
            inputs = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.requires_grad]
            results = self.run(kernels, *args)[0], self.definition(*args)
            grad = sample_tensor(results[1].shape, results[1], 7).detach()
            got, want = ([result, *torch.autograd.grad(result, inputs, grad)] for result in results)
            for one, other in zip(got, want, strict=True):
                tolerance = max(torch.finfo(other.dtype).eps, 1e-4) * other.float().norm()
                if not (one.float() - other.float()).norm() <= tolerance:  # A NaN fails too.
                    raise ArithmeticError("its result differs from the reference's")

    def run_forward(self, kernels: Any, args: Sequence[Any]) -> Outputs:
        result, statistics = self.outputs(*args)
        kernels.forward(in_huge_pages(result), statistics, *args)
        return result, statistics

    def save(self, ctx: Any, args: Sequence[Any], result: torch.Tensor, statistics: OptionalTensor) -> None:
        if statistics is not None:
            ctx.mark_non_differentiable(statistics)
        _autograd.save(ctx, args, self.unread, (statistics, result if self.saves_result(*args) else None))


def _unwatched(kernel: Callable[..., Sequence[Any]], *args: Any) -> Sequence[Any]:
    """Run a kernel's Python where no dispatch mode sees it, and show the modes only its results.

    A kernel writes through addresses, so a mode must not wrap or keep its tensors. Selective checkpointing would hand
    the recomputation a counter, or a sum, that the forward has already filled.
    """
    if not count_dispatch_modes():
        return kernel(*args)
    with no_dispatch_modes():
        results = kernel(*args)
    return [None if result is None else result.detach() for result in results]


class _FusedFunction(torch.autograd.Function):
    """The eager form's node. Each op has a subclass, whose name profiles and anomaly reports show."""

    @staticmethod
    def forward(ctx: Any, op: FusedOp, kernels: Any, *args: Any) -> Outputs:
        result, statistics = _unwatched(op.run_forward, kernels, args)
        ctx.op, ctx.kernels = op, kernels
        op.save(ctx, args, result, statistics)
        return result, statistics

    @staticmethod
    @never_captured
    def backward(ctx: Any, grad: torch.Tensor, _: Any) -> tuple[OptionalTensor, ...]:
        if torch.compiler.is_dynamo_compiling():  # Compiled autograd is tracing, and is to call this as it is.
            graph_break(msg="a kernel of ampfx's")
        kernel = functools.partial(_unwatched, ctx.kernels.backward)
        return None, None, *_autograd.gradients(ctx, grad, ctx.needs_input_grad[2:], ctx.op.definition, kernel)
