"""Runs a sample through a model and leaves no trace of it."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ampfx._errors import ArgumentError, ArgumentTypeError, brief, nearest
from ampfx._torch.modules import own_buffers
from ampfx.model._model_state import state_of
from ampfx.optim._half_weights import record_of
from ampfx.rules._operands import Args, Kwargs


def sample_call(
    model: torch.nn.Module, args: object, kwargs: object, method: object
) -> tuple[Callable[..., Any], Args, Kwargs]:
    """The function to call and its arguments, checked."""
    if isinstance(args, torch.Tensor):
        args = (args,)
    if not isinstance(args, tuple):
        fix = "Pass it as kwargs=." if isinstance(args, Mapping) else "For one argument, write (argument,)."
        raise ArgumentTypeError(
            f"args must be a tuple or one tensor, but got {type(args).__name__} {brief(args)}. {fix}"
        )
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise ArgumentTypeError(
            f"kwargs must be a dict or None, but got {brief(kwargs)}. Pass a dict of keyword arguments."
        )
    function = getattr(model, method, None) if isinstance(method, str) else None
    if not callable(function):
        own = [name for name in dir(type(model)) if name == "forward" or not hasattr(torch.nn.Module, name)]
        raise ArgumentError(
            f"method must name a method of the model, but got {brief(method)}. {nearest(str(method), own)}"
        )
    return model if method == "forward" else function, args, dict(kwargs or {})


@contextlib.contextmanager
def state_kept(model: torch.nn.Module, *, weights: bool = True) -> Iterator[None]:
    """Afterwards weights, buffers, gradients and the random state are as they were, even if the block raises."""
    tensors = [tensor for tensor in (*model.parameters(), *model.buffers()) if not torch.nn.parameter.is_lazy(tensor)]
    # Copies stay on the host: a second set of weights may not fit on the device.
    copied = [not tensor.is_meta and (weights or not isinstance(tensor, torch.nn.Parameter)) for tensor in tensors]
    saved = [
        (t.data, t.detach().to("cpu", copy=True) if copy else None) for t, copy in zip(tensors, copied, strict=True)
    ]
    model_states = {state.model for state in map(state_of, model.modules()) if state is not None}
    statistics = [(model_state, dict(model_state.statistics)) for model_state in model_states]
    buffers = [(module, dict(own_buffers(module))) for module in model.modules()]
    params = [(param, param.grad, param.grad_dtype) for param in tensors if isinstance(param, torch.nn.Parameter)]
    uses = [(record, record.uses) for record in map(record_of, tensors) if record is not None]
    numpy = sys.modules.get("numpy")
    python_state, numpy_state = random.getstate(), numpy and numpy.random.get_state()
    devices = sorted({tensor.device.index for tensor in tensors if tensor.is_cuda})
    try:
        for param, _, _ in params:
            param.grad = None
        with torch.random.fork_rng(devices=devices):
            yield
    finally:
        for model_state, before in statistics:
            model_state.statistics = before
        random.setstate(python_state)
        if numpy is not None:
            numpy.random.set_state(numpy_state)
        for module, own in buffers:
            own_buffers(module).update(own)
        for tensor, (data, values) in zip(tensors, saved, strict=True):
            if values is not None and type(data) is torch.Tensor and data.layout is torch.strided:
                if tensor.data_ptr() != data.data_ptr() or tensor.shape != data.shape:
                    tensor.data = data
                if not torch.equal(data.cpu(), values):
                    data.copy_(values)
        for param, grad, dtype in params:
            param.grad = None
            if param.grad_dtype is not dtype:
                param.grad_dtype = dtype
            param.grad = grad
        for record, count in uses:
            record.uses = count
