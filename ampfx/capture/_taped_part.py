"""Runs a part of a graph on a GPU as one autograd node, whose forward and backward are recorded scripts.

They launch the very kernels that the part would, in the same order, so the numbers are the same to the bit. What the
scripts were not recorded for, such as a second derivative, runs the part itself again with the same random numbers.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ampfx._errors import UsageError
from ampfx._torch.autograd import keeps_graph, only_accumulates
from ampfx._torch.dynamo import graph_break, never_captured
from ampfx._torch.modes import autocast_devices
from ampfx._torch.ops import attention_kernels_as
from ampfx._torch.tensors import is_plain, versions_of
from ampfx.capture._tape import Tape, drawing_from, record_tape
from ampfx.kernels.runtime._autograd import OptionalTensor, gradients_by_definition, is_for_kernels
from ampfx.kernels.runtime._replay import ORDINARY, signature_of
from ampfx.rules._modes import set_autocast

_CALLS_BEFORE_RECORDING, _MOST_SIGNATURES = 3, 64


@dataclasses.dataclass
class _Calls:
    """What is known of the calls with one signature."""

    count: int = 0
    seeds: dict[int, Any] = dataclasses.field(default_factory=dict)
    tape: Tape | None = None


class TapedPart:
    """A function of tensors, which writes to none of them. A call takes `Settings` and the inputs."""

    def __init__(self, body: Callable[..., Any], *, draws: bool) -> None:
        self.body, self.draws = body, draws
        self.is_on = True
        self._calls: dict[Any, _Calls] = {}

    def __call__(self, settings: Any, *inputs: Any) -> Any:
        if not self.is_on:
            return self.body(*inputs)
        try:
            key = settings, signature_of(inputs)
            calls = self._calls.get(key)
        except (TypeError, RuntimeError):  # An input cannot be hashed, or has no strides.
            self.is_on = False
            return self.body(*inputs)
        if calls is not None and calls.tape is not None:
            return _TapeNode.apply(self, calls.tape, settings, *inputs)
        tensors = [each for each in inputs if isinstance(each, torch.Tensor)]
        if not all(type(each) in ORDINARY and is_plain(each) and each.device == settings.device for each in tensors):
            return self.body(*inputs)
        if calls is None:
            if len(self._calls) >= _MOST_SIGNATURES:
                self._calls = {key: each for key, each in self._calls.items() if each.tape is not None}
            if len(self._calls) < _MOST_SIGNATURES:
                self._calls[key] = _Calls()
            return self.body(*inputs)
        calls.count += 1
        if calls.count < _CALLS_BEFORE_RECORDING or not calls.seeds:
            return self._watched(calls, self.body(*inputs))
        calls.tape = record_tape(self.body, inputs, calls.seeds, settings.device)
        self.is_on = calls.tape is not None
        return self(settings, *inputs)

    def _watched(self, calls: _Calls, outputs: Sequence[Any]) -> Sequence[Any]:
        """Learn which outputs get a gradient, and in which layout."""
        for at, output in enumerate(outputs):
            if isinstance(output, torch.Tensor) and output.grad_fn is not None:
                output.grad_fn.register_prehook(functools.partial(self._note_seed, calls.seeds, at, output.output_nr))
        return outputs

    @never_captured
    def _note_seed(self, seeds: dict[int, Any], at: int, number: int, grads: Sequence[OptionalTensor]) -> None:
        if not is_for_kernels(grads):
            self.is_on = False
        elif (grad := grads[number]) is not None:
            seeds[at] = grad.stride() if is_plain(grad) else None


class _TapeNode(torch.autograd.Function):
    """A part's node."""

    @staticmethod
    def forward(ctx: Any, part: TapedPart, tape: Tape, settings: Any, *inputs: Any) -> Any:
        ctx.draws = torch.cuda.default_generators[settings.device.index].get_state() if part.draws else None
        outputs, kept = tape.forward([*inputs])
        ctx.part, ctx.tape, ctx.settings = part, tape, settings
        ctx.inputs, ctx.versions = inputs, _versions(inputs)
        ctx.save_for_backward(*kept[: tape.exposed])
        ctx.kept = kept[tape.exposed :]  # Backward frees each as soon as it can.
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[outputs[at] for at in tape.constant_outputs])
        return outputs

    @staticmethod
    @never_captured
    def backward(ctx: Any, *grads: OptionalTensor) -> tuple[OptionalTensor, ...]:
        if torch.compiler.is_dynamo_compiling():  # Compiled autograd is tracing, and is to call this as it is.
            graph_break(msg="a part of a graph of ampfx's")
        tape, kept, inputs = ctx.tape, [*ctx.saved_tensors, *(ctx.kept or ())], ctx.inputs
        if inputs is None:
            raise RuntimeError("Trying to backward through the graph a second time. Specify retain_graph=True.")
        if not keeps_graph():
            ctx.kept = ctx.inputs = None
        has_grads = [each is not None for each in grads]
        if not any(has_grads):
            return (None,) * (3 + len(inputs))
        is_expected = has_grads == [each is not None for each in tape.seeds]
        if not (is_expected and is_for_kernels(grads)) or torch.is_autocast_enabled("cuda"):
            kept.clear()
            ctx.part.is_on = False
            return None, None, None, *_by_running_again(ctx, inputs, grads)
        given = [*map(_laid_out, grads, tape.seeds), *kept]
        weights = [inputs[at] for at in tape.weights]
        del kept, inputs
        if tape.accumulate is None or not all(only_accumulates(weights, ctx)):
            return None, None, None, *tape.backward(given)
        given[:0] = [each.grad for each in weights]
        return None, None, None, *tape.accumulate(given)


def _versions(inputs: Sequence[Any]) -> list[int]:
    return versions_of([each for each in inputs if type(each) in ORDINARY])


def _laid_out(grad: OptionalTensor, strides: Any) -> OptionalTensor:
    if grad is None or (grad.stride() == strides and not grad.data_ptr() % 16):
        return grad
    return grad.new_empty_strided(grad.shape, strides).copy_(grad)


def _by_running_again(ctx: Any, inputs: Sequence[Any], grads: Sequence[OptionalTensor]) -> list[OptionalTensor]:
    if _versions(inputs) != ctx.versions:
        raise UsageError(
            "This backward needs the inputs and weights of the forward as they were, but one has been modified by an "
            "inplace operation since. Modify a copy, or do so after the backward."
        )

    def definition(*args: Any) -> Any:
        with drawing_from(ctx.settings.device, ctx.draws), attention_kernels_as(list(ctx.settings.attention)):
            devices = autocast_devices()
            set_autocast(devices, enabled=False)
            try:
                return ctx.part.body(*args)
            finally:
                set_autocast(devices, enabled=True)

    return gradients_by_definition(definition, inputs, ctx.needs_input_grad[3:], *grads)
