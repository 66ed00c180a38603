"""Runs a fused layer on its device's kernels, and on its definition in torch ops wherever those cannot be right.

A kernel module has `forward(*args) -> (result, *kept)` and `backward(grad, kept, needs, *args) -> gradients`. `kept`
are tensors for backward, `needs` tells which arguments want a gradient, and the gradients are those of the first ones.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from ampfx._errors import Notices, brief, is_out_of_memory
from ampfx._torch.dynamo import graph_break, never_captured
from ampfx._torch.modes import count_dispatch_modes, isolated, no_dispatch_modes, transforms_ops
from ampfx._torch.tensors import is_plain

SMALLEST = 1 << 15
"""With fewer elements than this, a kernel's launch from Python costs more than it saves."""

NOTICES = Notices()
_LIBRARIES = {"cpu": "numba", "cuda": "triton"}
_CHECKING = threading.RLock()


@functools.cache
def has_kernels(device_type: str) -> bool:
    """Whether the compiler for this kind of device is installed."""
    try:
        return device_type in _LIBRARIES and importlib.util.find_spec(_LIBRARIES[device_type]) is not None
    except (ImportError, ValueError):
        return False


class FusedOp:
    """`samples(*args)` gives small arguments of the same dtypes, on which a kernel is tried before its first use."""

    def __init__(
        self,
        name: str,
        reference: Callable[..., torch.Tensor],
        samples: Callable[..., tuple[Any, ...]],
        *,
        unread: Callable[[Sequence[bool]], Collection[int]] = lambda needs: (),
    ) -> None:
        self.name, self.reference, self.samples = name, reference, samples
        self.unread = unread
        """The arguments on whose numbers the wanted gradients do not depend. Backward gets them as meta tensors."""
        self._chosen: dict[tuple[Any, ...], Any] = {}
        self._function: Any = type(
            f"ampfx_{name}", (_FusedFunction,), {}
        )  # Profiles and anomaly reports show this name.

    def __call__(self, *args: Any) -> torch.Tensor:
        kernels = self.kernels_for(args)
        return self.reference(*args) if kernels is None else self._function.apply(self, kernels, *args)  # type: ignore[no-any-return]

    def kernels_for(self, args: tuple[Any, ...]) -> Any:
        """The kernel module for a call, or None if it must run on the reference."""
        device = args[0].device
        kinds = [device]
        for arg in args:
            if isinstance(arg, torch.Tensor):
                if not is_plain(arg) or arg.device != device:
                    return None
                kinds.append(arg.dtype)
            elif isinstance(arg, torch.dtype):
                kinds.append(arg)
        if transforms_ops() or not args[0].numel():
            return None
        key = tuple(kinds)
        if key not in self._chosen:
            with _CHECKING:
                self._chosen[key], failure = self._checked(device, args)
            if failure is not None:
                NOTICES.once(
                    self.name,
                    f"the kernel for {self.name} failed its first-use check on {device} ({brief(failure)}). The slower "
                    "torch reference runs in its place.",
                )
        return self._chosen[key]

    def _checked(self, device: torch.device, args: tuple[Any, ...]) -> tuple[Any, Exception | None]:
        if not has_kernels(device.type):
            return None, None
        try:
            kernels = importlib.import_module(f"ampfx.kernels.layers.{self.name}._{_LIBRARIES[device.type]}")
            with isolated():
                self.check(kernels, self.samples(*args))
        except Exception as error:  # Compilers raise many kinds.
            if is_out_of_memory(error):  # That is no fault of the kernel's, so the next call checks again.
                raise
            return None, error
        return kernels, None

    def check(self, kernels: Any, args: tuple[Any, ...]) -> None:
        """Raise if the kernels' result or gradients differ from the reference's by more than a rounding."""
        inputs = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.requires_grad]
        results = self._function.apply(self, kernels, *args), self.reference(*args)
        grad = sample_tensor(results[1].shape, results[1], 7).detach()
        got, want = ([result, *torch.autograd.grad(result, inputs, grad)] for result in results)
        for one, other in zip(got, want, strict=True):
            if (
                not (one.float() - other.float()).norm()
                <= max(torch.finfo(other.dtype).eps, 1e-4) * other.float().norm()
            ):
                raise ArithmeticError("its result differs from the reference's")


def sample_tensor(shape: Sequence[int], like: torch.Tensor, phase: int) -> torch.Tensor:
    """A sample in the dtype and on the device of a tensor, which draws no random numbers."""
    places = torch.arange(phase, phase + torch.Size(shape).numel(), device=like.device, dtype=torch.float32)
    return places.square().sin().view(shape).to(like.dtype).requires_grad_()


def gradients_by_reference(
    reference: Callable[..., torch.Tensor], args: Sequence[Any], needs: Sequence[bool], grad: torch.Tensor
) -> list[torch.Tensor | None]:
    """The gradients from torch ops, which can be differentiated again."""
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases, so that an argument that is also another, or was computed from one, is not counted twice.
        args = [arg.view_as(arg) if need else arg for arg, need in zip(args, needs, strict=True)]
        inputs = [arg for arg, need in zip(args, needs, strict=True) if need]
        found = iter(torch.autograd.grad(reference(*args), inputs, grad, create_graph=differentiable))
    return [next(found) if need else None for need in needs]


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
    @staticmethod
    def forward(ctx: Any, operation: FusedOp, kernels: Any, *args: Any) -> torch.Tensor:
        result, *kept = _unwatched(kernels.forward, *args)
        saved = [arg if isinstance(arg, torch.Tensor) else None for arg in args]
        ctx.operation, ctx.kernels = operation, kernels
        ctx.others = [None if isinstance(arg, torch.Tensor) else arg for arg in args]
        for at in operation.unread(ctx.needs_input_grad[2:]):
            if saved[at] is not None:
                arg, saved[at] = args[at], None
                ctx.others[at] = torch.empty_strided(arg.shape, arg.stride(), dtype=arg.dtype, device="meta")
        ctx.save_for_backward(*kept, *saved)
        return result  # type: ignore[no-any-return]

    @staticmethod
    @never_captured
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if torch.compiler.is_dynamo_compiling():  # Compiled autograd is tracing, and is to call this as it is.
            graph_break(msg="a kernel of ampfx's")
        tensors, needs = ctx.saved_tensors, ctx.needs_input_grad[2:]
        kept, saved = tensors[: -len(needs)], tensors[-len(needs) :]
        args = [other if tensor is None else tensor for tensor, other in zip(saved, ctx.others, strict=True)]
        if torch.is_grad_enabled() or not is_plain(grad):
            for at in ctx.operation.unread(needs):
                if (blank := args[at]) is not None:
                    args[at] = torch.zeros(blank.shape, dtype=blank.dtype, device=grad.device, requires_grad=needs[at])
            return None, None, *gradients_by_reference(ctx.operation.reference, args, needs, grad)
        grads = _unwatched(ctx.kernels.backward, grad, kept, needs, *args)
        return None, None, *grads, *[None] * (len(args) - len(grads))
