"""Records the forward and the backward of a function of tensors as scripts, in a trial that leaves no trace."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ampfx.kernels.runtime._autograd import OptionalTensor
from ampfx.kernels.runtime._recorder import NotRecordableError, Recorder, Script

_MOST_HELD = 0.15
"""The inputs that a tape may hold only so that its function can run again, as a share of what backward needs."""
_LITTLE = 1 << 20  # Bytes.
Run = Callable[[list[Any]], Any]


class Tape(NamedTuple):
    """The scripts of a function for one signature."""

    forward: Run
    """Gives the outputs, and what is kept for backward."""
    backward: Run
    """Takes the outputs' gradients and what was kept."""
    accumulate: Run | None
    """Takes the weights' gradients so far before those, and adds to them."""
    exposed: int
    """How many of the first kept tensors other code can get at, and so may write to."""
    weights: list[int]
    constant_outputs: list[int]
    seeds: list[Any]
    """For each output, the strides of its gradient, or None if it gets none."""


@contextlib.contextmanager
def drawing_from(device: torch.device, state: OptionalTensor) -> Iterator[None]:
    """Inside, the device's generator starts from this state or its own. Afterwards it is as it was."""
    generator = torch.cuda.default_generators[device.index]
    now = generator.get_state()
    generator.set_state(now if state is None else state)
    try:
        yield
    finally:
        generator.set_state(now)


def record_tape(
    function: Callable[..., Any], inputs: Sequence[Any], seeds: dict[int, Any], device: torch.device
) -> Tape | None:
    """`seeds` has the strides of the outputs' gradients. None if the function cannot be taped, or should not be."""
    try:
        # Autograd's own threads would not know of the recorder.
        with drawing_from(device, None), torch.autograd.set_multithreading_enabled(False):
            return _Trial(function, inputs, seeds).tape()
    except (NotRecordableError, torch.OutOfMemoryError):
        return None


class _Source(torch.autograd.Function):
    """Stands for whatever made an input, and catches its gradient."""

    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor, caught: dict[int, Any], at: int) -> torch.Tensor:
        ctx.caught, ctx.at = caught, at
        ctx.set_materialize_grads(False)
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, grad: OptionalTensor) -> tuple[None, None, None]:
        ctx.caught[ctx.at] = grad
        return None, None, None


class _Trial:
    """A recorded forward on aliases of the inputs."""

    def __init__(self, function: Callable[..., Any], inputs: Sequence[Any], seeds: dict[int, Any]) -> None:
        self._recorder = recorder = Recorder(is_trial=True)
        self._caught: dict[int, Any] = {}
        values = [each.detach() if isinstance(each, torch.Tensor) else each for each in inputs]
        needs = [at for at, each in enumerate(inputs) if getattr(each, "requires_grad", False)]
        self._leaves = {at: values[at].requires_grad_() for at in needs}
        self._weights = [at for at in needs if inputs[at].is_leaf]
        for at in self._leaves.keys() - self._weights:
            values[at] = _Source.apply(values[at], self._caught, at)
        with recorder.recording(values) as self._forward:
            recorder.protected = set(self._forward.inputs)
            self._outputs = outputs = tuple(function(*values))
        self._forward.result = recorder.source(outputs, is_result=True)
        self._made = set(recorder.roots)
        roots = [recorder.root_of(each) if isinstance(each, torch.Tensor) else None for each in outputs]
        self._results = {root.name for root in roots if root is not None}
        if None in roots or not recorder.protected.isdisjoint(self._results):
            raise NotRecordableError
        # A broadcast layout has no room for a later gradient of another.
        strides = [(each.stride(), seeds.get(at)) for at, each in enumerate(outputs)]
        self._seeds = [own if seen and 0 in seen else seen for own, seen in strides]

    def _backward(self, totals: list[torch.Tensor]) -> tuple[Script, list[Any]]:
        """Its script, and the inputs' gradients. With `totals`, it adds the weights' to those."""
        pairs = zip(self._outputs, self._seeds, strict=True)
        grads = [None if seed is None else each.new_empty_strided(each.shape, seed).zero_() for each, seed in pairs]
        seeded = {each: grad for each, grad in zip(self._outputs, grads, strict=True) if grad is not None}
        found: dict[int, Any] = {}
        with self._recorder.recording([*totals, *grads]) as script:
            if totals:
                torch.autograd.backward([*seeded], [*seeded.values()], retain_graph=True)
            else:
                leaves = [*self._leaves.values()]
                own = torch.autograd.grad([*seeded], leaves, [*seeded.values()], retain_graph=True, allow_unused=True)
                found |= zip(self._leaves, own, strict=True)
        found |= self._caught
        self._caught.clear()
        result = [found.get(at) for at in range(len(self._forward.inputs))]
        script.result = self._recorder.source(result, is_result=True)
        return script, result

    def tape(self) -> Tape | None:
        backward, grads = self._backward([])
        weights, accumulate = [self._leaves[at] for at in self._weights], None
        if weights and all(grads[at] is not None for at in self._weights):
            del grads
            totals = [weight.new_empty(weight.shape) for weight in weights]
            for weight, total in zip(weights, totals, strict=True):
                weight.grad = total
            accumulate, _ = self._backward(totals)

        read = dict.fromkeys(backward.names + (accumulate.names if accumulate else []))
        kept = [name for name in read if name in self._made]
        exposed = [name for name in kept if name in self._forward.inputs or name in self._results]
        kept = exposed + [name for name in kept if name not in exposed]
        activations = {self._forward.inputs[at] for at in self._leaves.keys() - self._weights}
        needed = {name for name in kept if name in activations or name not in self._forward.inputs}
        if self._bytes_of(activations - needed) > max(_MOST_HELD * self._bytes_of(needed), _LITTLE):
            return None
        return Tape(
            self._forward.function(kept=kept),
            backward.function(kept),
            None if accumulate is None else accumulate.function(kept),
            len(exposed),
            self._weights,
            [at for at, each in enumerate(self._outputs) if not each.requires_grad],
            self._seeds,
        )

    def _bytes_of(self, names: set[str]) -> int:
        return sum(self._recorder.roots[name].nbytes for name in names)
