"""The declaration of a fused op, and its eager form.

A kernel module, `_numba.py` or `_triton.py` in the op's folder, has two functions:

    forward(*results, statistics, *args)      fills the tensors that `outputs` has made
    backward(*grads, kept, needs, *args)      gives the gradients of the first arguments

`kept` is the statistics and, if the op saves it, the first result. `needs` tells which arguments want a gradient. Of
several results, any but the first may be None, and so may any gradient.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
import importlib.util
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch

from ampfx._torch.dynamo import graph_break, never_captured
from ampfx._torch.modes import no_dispatch_modes, transforms_ops
from ampfx._torch.tensors import is_plain
from ampfx.kernels.runtime import _autograd
from ampfx.kernels.runtime._autograd import OptionalTensor
from ampfx.kernels.runtime._first_use import REFERENCE, FirstUseCheck, sample_tensor
from ampfx.kernels.runtime._pages import in_huge_pages
from ampfx.kernels.runtime._recorder import count_observers
from ampfx.kernels.runtime._replay import MOST_SIGNATURES, Replayed, may_replay, signature_of

SMALLEST = 1 << 15
"""With fewer elements than this, a kernel's launch from Python costs more than it saves."""

FIRST_USE = FirstUseCheck()
_COMPILERS = {"cpu": "Numba", "cuda": "Triton"}
Outputs = tuple[Any, ...]


@functools.cache
def _is_installed(compiler: str) -> bool:
    try:
        return importlib.util.find_spec(compiler.lower()) is not None
    except (ImportError, ValueError):
        return False


def dense(tensor: OptionalTensor) -> OptionalTensor:
    return None if tensor is None else tensor.contiguous()


def broadcasts_to(tensor: torch.Tensor, shape: Sequence[int]) -> bool:
    sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
    return tensor.ndim <= len(shape) and all(own in (1, wanted) for own, wanted in sizes)


@dataclasses.dataclass(eq=False)
class FusedOp:
    """An op that has kernels of ampfx's own. A call runs them where they apply, and its definition elsewhere."""

    name: str
    """That of its folder in `layers`, and of `ampfx_<name>` in a profile."""
    definition: Callable[..., Any]
    """The op in torch ops."""
    outputs: Callable[..., Outputs]
    """The empty results, and last any statistics for backward. The kernels fill these, so it is also the fake."""
    samples: Callable[..., Iterable[tuple[Any, ...]]]
    """For a call's arguments, small ones of the same dtypes. Together they take every branch of the kernels."""
    takes: Callable[..., bool] = lambda *args: True
    """Whether the kernels are right for these shapes and options."""
    devices: tuple[str, ...] = ("cpu",)
    smallest: int = SMALLEST
    variant: Callable[..., Hashable] = lambda *args: None
    """What else than the arguments' dtypes a kernel is compiled for, and `samples` follows."""
    keeps: Callable[..., Sequence[Any]] = lambda outputs, *args: args
    """The arguments that backward gets. They may be others, at which the definition has the same derivatives."""
    saves_result: Callable[..., bool] = lambda *args: False

    def __post_init__(self) -> None:
        self.__name__ = self.name  # fx names a node after its target.
        self._function: Any = type(f"ampfx_{self.name}", (_FusedFunction,), {})
        self._modules: dict[str, Any] = {}
        self._forward = Replayed(lambda kernels, *args: self.run_forward(kernels, args))
        self._chosen: dict[Any, Any] = {}
        """The kernels for each signature that they have taken on a GPU."""

    def has_kernels(self, device: torch.device) -> bool:
        return device.type in self.devices and _is_installed(_COMPILERS[device.type])

    def pays_for(self, tensor: torch.Tensor) -> bool:
        """Whether a first argument is worth a kernel. One whose size varies may be, and is judged at each call."""
        size = tensor.numel()
        return (not isinstance(size, int) or size >= self.smallest) and self.has_kernels(tensor.device)

    def supports(self, *args: Any) -> bool:
        """Whether a call is one for the kernels. Its tensors may be fake. On a GPU, a definition is never faster."""
        first = args[0]
        return (self.has_kernels(first.device) if first.is_cuda else self.pays_for(first)) and self.takes(*args)

    def __call__(self, *args: Any) -> Any:
        kernels = self.choose(args)
        return self.definition(*args) if kernels is None else results_in(self.run(kernels, *args))

    def choose(self, args: Sequence[Any]) -> Any:
        """The kernel module for a call, or None if it is one for the definition."""
        first = args[0]
        if not is_plain(first):
            return None
        key = (first.device, signature_of(args)) if may_replay(first) and not transforms_ops() else None
        kernels = self._chosen.get(key) or (self.kernels_for(args) if self.supports(*args) else None)
        if key is not None and kernels is not None:
            if len(self._chosen) >= MOST_SIGNATURES:
                self._chosen.clear()
            self._chosen[key] = kernels
        return kernels

    def run(self, kernels: Any, *args: Any) -> Outputs:
        """The eager form. It is an autograd Function, because a call of a library op costs several times as much."""
        if args[0].is_cuda and not torch.is_grad_enabled():
            return self.launch(kernels, args)
        return self._function.apply(self, kernels, *args)  # type: ignore[no-any-return]

    def kernels_for(self, args: Sequence[Any]) -> Any:
        """The checked kernel module for real arguments, or None if they must go to the definition."""
        device = args[0].device
        variant = [self.name, device, self.variant(*args)]
        for arg in args:
            if isinstance(arg, torch.Tensor):
                if not is_plain(arg) or arg.device != device:
                    return None
                variant.append(arg.dtype)
            elif arg is None or isinstance(arg, torch.dtype):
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
            forms = results_in(self.run(kernels, *args)), self.definition(*args)
            got, want = (_with_gradients(results, inputs) for results in forms)
            for one, other in zip(got, want, strict=True):
                tolerance = max(torch.finfo(other.dtype).eps, 1e-4) * other.float().norm()
                if not (one.float() - other.float()).norm() <= tolerance:  # A NaN fails too.
                    raise ArithmeticError("its result differs from the reference's")

    def launch(self, kernels: Any, args: Sequence[Any]) -> Outputs:
        """`run_forward`, replayed if it can be."""
        if may_replay(args[0]):
            return self._forward(args[0].device, kernels, *args)  # type: ignore[no-any-return]
        return tuple(_unwatched(self.run_forward, kernels, args))

    def run_forward(self, kernels: Any, args: Sequence[Any]) -> Outputs:
        outputs = self.outputs(*args)
        in_huge_pages(outputs[0])
        kernels.forward(*outputs, *args)
        return outputs

    def save(self, ctx: Any, args: Sequence[Any], outputs: Outputs) -> None:
        if outputs[-1] is not None:
            ctx.mark_non_differentiable(outputs[-1])
        ctx.set_materialize_grads(False)
        kept = outputs[-1], outputs[0] if self.saves_result(*args) else None
        _autograd.save(ctx, self.keeps(outputs, *args), kept)


def results_in(outputs: Outputs) -> Any:
    """What a fused op returns: its one result, or a tuple of them."""
    return outputs[0] if len(outputs) == 2 else outputs[:-1]


def _with_gradients(results: Any, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    tensors = [results] if isinstance(results, torch.Tensor) else [each for each in results if each is not None]
    grads = [sample_tensor(each.shape, each, 7 + at).detach() for at, each in enumerate(tensors)]
    return [*tensors, *(torch.autograd.grad(tensors, inputs, grads) if inputs else ())]


def _unwatched(kernel: Callable[..., Sequence[Any]], *args: Any) -> Sequence[Any]:
    """Run a kernel's Python where no dispatch mode sees it, and show the modes only its results.

    A kernel writes through addresses, so a mode must not wrap or keep its tensors. Selective checkpointing would hand
    the recomputation a counter, or a sum, that the forward has already filled.
    """
    if not count_observers():
        return kernel(*args)
    with no_dispatch_modes():
        results = kernel(*args)
    return [None if result is None else result.detach() for result in results]


@Replayed
def _replayed_backward(kernels: Any, count: int, needs: Any, *values: Any) -> Any:
    return kernels.backward(*values[:count], values[count : count + 2], needs, *values[count + 2 :])


def _backward(kernels: Any, count: int, *values: Any) -> Any:
    """`values` are that many gradients, and the further arguments of the kernels' backward."""
    grads, (kept, needs, *args) = values[:count], values[count:]
    first = next(each for each in grads if each is not None)
    if may_replay(first):
        return _replayed_backward(first.device, kernels, count, needs, *grads, *kept, *args)
    return _unwatched(kernels.backward, *values)


class _FusedFunction(torch.autograd.Function):
    """The eager form's node. Each op has a subclass, whose name profiles and anomaly reports show."""

    @staticmethod
    def forward(ctx: Any, op: FusedOp, kernels: Any, *args: Any) -> Outputs:
        outputs = op.launch(kernels, args)
        ctx.op, ctx.kernels = op, kernels
        op.save(ctx, args, outputs)
        return outputs

    @staticmethod
    @never_captured
    def backward(ctx: Any, *grads: OptionalTensor) -> tuple[OptionalTensor, ...]:
        if torch.compiler.is_dynamo_compiling():  # Compiled autograd is tracing, and is to call this as it is.
            graph_break(msg="a kernel of ampfx's")
        kernel = functools.partial(_backward, ctx.kernels, len(grads) - 1)
        return None, None, *_autograd.gradients(ctx, grads[:-1], ctx.needs_input_grad[2:], ctx.op.definition, kernel)
