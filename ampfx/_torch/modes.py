"""Function modes, dispatch modes and autocast's state."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

from ampfx._torch import private
from ampfx._torch.autograd import in_forward_mode
from ampfx._torch.dynamo import in_compile, in_functorch_transform, is_compiling, never_captured, under_another_tracer

_Function = TypeVar("_Function", bound=Callable[..., Any])


push_function_mode: Callable[[Any], None] = private("_C._push_on_torch_function_stack")
pop_function_mode: Callable[[], Any] = private("_C._pop_torch_function_stack")
count_function_modes: Callable[[], int] = private("_C._len_torch_function_stack")
count_dispatch_modes: Callable[[], int] = private("_C._len_torch_dispatch_stack")
no_function_modes = private("_C.DisableTorchFunction")
symbolic_sizes = private("_C._EnablePythonDispatcher")  # Without it, some ops on fake tensors need plain numbers.
function_modes: Callable[[], list[Any]] = private("overrides._get_current_function_mode_stack")
no_dispatch_modes = private("utils._python_dispatch._disable_current_modes")


def no_grad_no_modes(function: _Function) -> _Function:
    """Run ampfx's own tensor work without gradients, and out of reach of the scope and of Dynamo."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        grad_enabled = torch.is_grad_enabled()
        with no_function_modes():
            torch._C._set_grad_enabled(False)
            try:
                return function(*args, **kwargs)
            finally:
                torch._C._set_grad_enabled(grad_enabled)

    return never_captured(run)  # type: ignore[return-value]


def unseen_by_dispatch_modes() -> contextlib.AbstractContextManager[Any]:
    """For bookkeeping that a recomputation would not repeat, which a selective checkpoint must therefore not see."""
    return no_dispatch_modes() if count_dispatch_modes() else contextlib.nullcontext()


def autocast_devices() -> list[str]:
    """The device types for which autocast is switched on."""
    return [kind for kind in ("cpu", "cuda", "xpu", "mps") if torch.is_autocast_enabled(kind)]


def autocast_depth() -> int:
    """How many `torch.autocast` blocks, enabled or not, surround the caller."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def is_traced_by_compile(tensor: torch.Tensor) -> bool:
    """Whether this is torch.compile's stand-in for a plain tensor, outside any export or transform of `torch.func`."""
    return (
        not torch.compiler.is_dynamo_compiling()
        and type(tensor) is torch._subclasses.functional_tensor.FunctionalTensor
        and in_compile()
        and not (torch.compiler.is_exporting() or in_forward_mode())
        and not in_functorch_transform()
    )


def transforms_ops() -> bool:
    """Whether a tracer or forward-mode autograd has to see every op, so that a kernel of ours may not hide any."""
    return in_forward_mode() or is_compiling() or under_another_tracer()


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """For a trial run, with gradients, that no mode and no checkpoint may notice."""
    with (
        no_dispatch_modes(),
        no_function_modes(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved),
    ):
        yield


def running_function_asks_for_fp32() -> bool:
    """Whether the caller is inside a Function's `custom_fwd(cast_inputs=torch.float32)`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == "decorate_fwd" and frame.f_locals.get("cast_inputs") is torch.float32:
            return True
        frame = frame.f_back
    return False
