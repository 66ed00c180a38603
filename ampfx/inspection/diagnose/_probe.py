"""Measures every op of one run, forward and backward. It keeps a few numbers of each, and no activation."""

from __future__ import annotations

import dataclasses
import functools
import math
import re
from collections.abc import Sequence
from typing import Any

import torch

from ampfx._dtypes import HALF
from ampfx._torch.modes import no_function_modes
from ampfx._torch.tensors import is_plain_memory, sparse_values
from ampfx.inspection._recorder import Operands, Recorder
from ampfx.inspection._rows import Row
from ampfx.inspection.diagnose._fp8 import Fp8Numbers, measure_layer
from ampfx.rules._catalog import Kind, Op
from ampfx.rules._operands import Args

SAMPLES = 256
"""Elements of each tensor, at the same places in every run, from which error and underflow are estimated."""
_MOVES = re.compile("View|Transpose|TBackward|Permute|queeze|Clone|Alias|Reshape|Slice|Select|Split|Cat")


@dataclasses.dataclass
class Numbers:
    """A summary of one tensor's values, small enough to keep for every op."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    peak: float
    """The largest finite magnitude, without a mask's values."""
    has_nan: bool = False
    has_inf: bool = False
    has_minus_inf: bool = False
    has_mask: bool = False
    """It holds about the lowest number of its dtype, as `finfo(dtype).min` masks do."""
    sample: torch.Tensor | None = None

    @property
    def is_finite(self) -> bool:
        return not (self.has_nan or self.has_inf or self.has_minus_inf)

    def squares_against(self, exact: Numbers, factor: float = 1.0) -> tuple[float, float] | None:
        """Estimates of the squared norms of its difference from `factor` times `exact`, and of that, without masks."""
        if self.sample is None or exact.sample is None or self.shape != exact.shape:
            return None
        ordinary = exact.sample.isfinite() & (exact.sample > 0.49 * torch.finfo(exact.dtype).min)
        wanted, share = exact.sample[ordinary].double() * factor, len(self.sample) / math.prod(self.shape)
        return (self.sample[ordinary] - wanted).square().sum().item() / share, wanted.square().sum().item() / share

    def error_against(self, exact: Numbers, factor: float = 1.0) -> float | None:
        """The relative error, or None if the two cannot be compared or this one is not finite."""
        difference, size = self.squares_against(exact, factor) or (math.nan, 0.0)
        return (
            None if not math.isfinite(difference) else math.sqrt(difference / size) if size else float(difference > 0)
        )


def _spread(size: int, count: int, device: torch.device) -> torch.Tensor:
    """Evenly spread, and in step with no row length."""
    if size <= count:
        return torch.arange(size, device=device)
    return (torch.arange(count, dtype=torch.float64, device="cpu") * 0.6180339887498949 % 1 * size).long().to(device)


_cached_spread = functools.lru_cache(maxsize=256)(_spread)


def measure(tensor: torch.Tensor, samples: int = SAMPLES) -> Numbers:
    with no_function_modes():
        values = tensor.detach()
        if values.layout is not torch.strided or values.is_nested:
            values = sparse_values(values)
        if not values.numel() or values.is_meta or not is_plain_memory(values):
            return Numbers((), values.dtype, 0.0)
        values = values if values.element_size() > 1 else values.float()
        low, high = (end.item() for end in values.aminmax())
        found = Numbers(tuple(values.shape), values.dtype, max(-low, high))
        floor = 0.49 * torch.finfo(values.dtype).min
        if not floor < low <= high < math.inf:
            found.has_nan, found.has_inf = math.isnan(high), bool(values.isposinf().any())
            found.has_minus_inf, found.has_mask = bool(values.isneginf().any()), bool((values <= floor).any())
            found.peak = values.nan_to_num(0, 0, 0).masked_fill(values <= floor, 0).abs().max().item()
        if samples:
            places = (_cached_spread if samples == SAMPLES else _spread)(values.numel(), samples, values.device)
            found.sample = values.take(places).float().cpu()
        return found


@dataclasses.dataclass
class Reading:
    """What one op gave in one run."""

    kind: Kind
    value: Numbers | None
    operands: list[Numbers]
    origin: int | None = None
    """The row at which the non-finite numbers in its result began. An infinite mask has none."""
    reads_outside: bool = False
    """A non-finite operand came from no op: it is an input, a weight or a buffer."""
    gradient: Numbers | None = None
    """The gradient of its result."""
    weight_gradient: Numbers | None = None
    """The largest of the gradients that a matmul gave its weights."""
    half_peak: float = 0.0
    """The largest number of all the half tensors that its backward read or gave."""
    fp8: Fp8Numbers | None = None

    @property
    def gradient_peak(self) -> float:
        """The largest gradient that it holds if it runs in half. What it computes in fp32 on the way does not count."""
        return max(self.half_peak, *(each.peak if each else 0.0 for each in (self.gradient, self.weight_gradient)))


class Probe(Recorder):
    """A recorder that also measures each op's result and gradient."""

    def __init__(self, root: torch.nn.Module) -> None:
        super().__init__(root)
        self.readings: list[Reading] = []
        self.backward_origin: int | None = None
        """The row whose backward first gave a non-finite gradient."""
        self._outside: list[Numbers] = []
        self._hooked: set[Any] = set()

    def from_outside(self, tensor: torch.Tensor) -> tuple[int, ...]:
        self._outside.append(measure(tensor, 0))
        return (-len(self._outside),)

    def _numbers(self, source: int) -> Numbers | None:
        return self._outside[-source - 1] if source < 0 else self.readings[source].value

    def origin_of(self, tensor: torch.Tensor) -> int | None:
        origins = (self.readings[source].origin for source in self.sources_of(tensor) if source >= 0)
        return min((origin for origin in origins if origin is not None), default=None)

    def add(self, row: Row, op: Op, operands: Operands, results: Sequence[torch.Tensor]) -> None:
        # An attention's further operands are masks, or weights that are of no danger.
        main = operands.sources[: 3 if "attention" in op.name else None][op.name == "baddbmm" :]
        read = [numbers for sources in main for numbers in map(self._numbers, sources) if numbers is not None]
        reading = Reading(op.kind, measure(results[0]) if results else None, read)
        if reading.value is not None and not reading.value.is_finite:
            self._trace(reading, operands)
        if results and results[0].grad_fn is not None:
            self._watch_backward(reading, results[0])
        self.readings.append(reading)
        super().add(row, op, operands, results)

    def after_fp8(self, args: Args, result: torch.Tensor) -> None:
        self.readings[-1].fp8 = measure_layer(args, result)

    def _trace(self, reading: Reading, operands: Operands) -> None:
        assert reading.value is not None
        sources = [source for each in operands.sources for source in each]
        spoilt = [source for source in sources if (numbers := self._numbers(source)) and not numbers.is_finite]
        earlier = [origin for source in spoilt if source >= 0 and (origin := self.readings[source].origin) is not None]
        is_meant = any(map(math.isinf, operands.constants)) or (spoilt and not reading.value.has_inf)
        if earlier:
            reading.origin = min(earlier)
        elif reading.value.has_nan or not is_meant or (spoilt and reading.kind is Kind.ALLOW):
            reading.origin, reading.reads_outside = len(self.readings), any(source < 0 for source in spoilt)

    def _watch_backward(self, reading: Reading, result: torch.Tensor) -> None:
        index = len(self.readings)

        def note(numbers: Numbers) -> None:
            reading.half_peak = max(reading.half_peak, numbers.peak if numbers.dtype in HALF else 0.0)
            if self.backward_origin is None and not numbers.is_finite:
                self.backward_origin = index

        def arrives(grad: torch.Tensor | None) -> None:
            if grad is not None:
                reading.gradient = measure(grad)
                note(reading.gradient)

        def computed(grads: Sequence[torch.Tensor | None], _: Any) -> None:
            for grad in grads:
                if grad is not None and grad.is_floating_point():
                    note(measure(grad, 0))

        def to_weights(places: list[int], grads: Sequence[torch.Tensor | None], _: Any) -> None:
            found = [reading.weight_gradient, *(measure(grad) for at in places if (grad := grads[at]) is not None)]
            ranked = sorted(filter(None, found), key=lambda each: (not each.is_finite, each.peak))
            reading.weight_gradient = ranked[-1] if ranked else None

        result.register_hook(arrives)
        stack = [result.grad_fn]
        while stack:  # Every autograd node that is new since the rows before, so also the casts around this op.
            node: Any = stack.pop()
            if node is not None and node not in self._hooked and node.next_functions:
                self._hooked.add(node)
                stack += [child for child, _ in node.next_functions]
                # The gradient that an activation's cast gives is measured where it arrives, at the op that made it.
                is_cast = "Copy" in node.name() and any(
                    child and child.next_functions for child, _ in node.next_functions
                )
                if not (is_cast or _MOVES.search(node.name())):
                    node.register_hook(computed)
                leaves = [getattr(child, "variable", None) for child, _ in node.next_functions]
                places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, torch.nn.Parameter)]
                if places and reading.kind is Kind.ALLOW:
                    node.register_hook(functools.partial(to_weights, places))

    def let_go(self) -> None:
        self._hooked.clear()
        self.graphs.clear()
