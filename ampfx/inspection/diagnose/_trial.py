"""One measured run of a copy of the model at one level, forward and backward."""

from __future__ import annotations

import collections
import dataclasses
import glob
from collections.abc import Callable
from typing import Any

import torch

from ampfx._dtypes import FP32
from ampfx._errors import ArgumentError, brief
from ampfx._torch.modes import autocast_depth
from ampfx.capture._scope import Scope
from ampfx.inspection._model_copy import model_states_of
from ampfx.inspection._rows import Row
from ampfx.inspection._sample import state_kept
from ampfx.inspection.diagnose._probe import Numbers, Probe, Reading, measure
from ampfx.model._outputs import reachable_tensors
from ampfx.model._transform import transform
from ampfx.optim._half_weights import set_grad
from ampfx.optim._leaves import leaves_of
from ampfx.optim._scaler import Scaler
from ampfx.rules._modes import only_scope
from ampfx.rules._policy import Policy, key_of

_IN_THE_LOSS = key_of(Policy(FP32, fp32_reason="it is in the loss, outside the model"))
_HIDE_RESULTS = (
    *("fuse_linear_cross_entropy", "fuse_adapters", "fuse_splits", "group_linear_layers"),
    *("fast_norms", "fast_activations"),
)
"""These passes leave some op without a result of its own to probe."""
_OUTPUT_SAMPLES, _GRADIENT_SAMPLES = 2**18, 2**14


@dataclasses.dataclass
class Trial:
    """The measurements of one run of the sample at one level."""

    rows: list[Row]
    readings: list[Reading]
    scale: float
    is_all_half: bool
    """At O3, an op casts its operands to half whatever its list."""
    loss: float | None = None
    result_is_finite: bool = True
    result_origin: int | None = None
    """The row at which a non-finite output or loss began, if one can be told."""
    gradients_are_finite: bool = True
    backward_origin: int | None = None
    outputs: list[tuple[Numbers, tuple[int, ...]]] = dataclasses.field(default_factory=list)
    """Each floating output and the loss, with the rows that made it."""
    gradients: dict[str, Numbers] = dataclasses.field(default_factory=dict)
    """The weights', by name, with the loss scale."""
    drew_on: set[str] = dataclasses.field(default_factory=set)
    """The kinds of device from whose generators the run drew numbers."""

    def origins(self) -> list[int]:
        return [at for at, reading in enumerate(self.readings) if reading.origin == at]

    def counterparts(self, other: Trial) -> list[Reading | None]:
        """For each row, the same op's reading in another run. A fused op, or another branch of the model, has none."""
        found: list[Reading | None] = [None] * len(self.rows)
        for fields in (("module", "op"), ("module", "op", "source")):
            theirs = _grouped(other.rows, fields)
            for key, places in _grouped(self.rows, fields).items():
                if len(places) != len(theirs[key]):
                    continue
                for own, at in zip(places, theirs[key], strict=True):
                    one, another = self.readings[own].value, other.readings[at].value
                    if one is not None and another is not None and one.shape == another.shape:
                        found[own] = other.readings[at]
        return found


def _grouped(rows: list[Row], fields: tuple[str, ...]) -> dict[tuple[str, ...], list[int]]:
    groups = collections.defaultdict(list)
    for at, row in enumerate(rows):
        groups[tuple(getattr(row, field) for field in fields)].append(at)
    return groups


@dataclasses.dataclass
class SampleRunner:
    """A copy of the model, and how to run the sample through it."""

    model_copy: torch.nn.Module
    call: Callable[[torch.nn.Module], Any]
    loss: Callable[[Any], torch.Tensor] | None

    def prepare(self, level: str, keep_fp32: list[str], **options: Any) -> None:
        options["disable_passes"] = [*options.get("disable_passes", ()), *_HIDE_RESULTS]
        transform(
            self.model_copy, level, keep_fp32=list(map(glob.escape, keep_fp32)), scaler=Scaler(enabled=False), **options
        )

    def run(self, scale: float) -> Trial:
        probe = Probe(self.model_copy)
        trial = Trial(
            probe.rows, probe.readings, scale, model_states_of(self.model_copy, "diagnose")[0].options.level == "O3"
        )
        with (
            state_kept(self.model_copy, weights=False),
            torch.inference_mode(False),
            torch.set_grad_enabled(self.loss is not None),
        ):
            generators = self._generators()
            try:
                loss = self._forward(probe, trial)
            except ArgumentError:
                raise
            except Exception:
                latest = next((each for each in reversed(probe.readings) if each.value and each.value.has_nan), None)
                if latest is None:  # Some ops refuse a NaN. Any other error is the model's own.
                    raise
                trial.result_is_finite, trial.result_origin = False, latest.origin
            else:
                if loss is not None and trial.result_is_finite:
                    self._backward(loss, probe, trial)
            finally:
                probe.let_go()
            trial.drew_on = {
                device.type for device, now in self._generators().items() if not now.equal(generators[device])
            }
        return trial

    def _generators(self) -> dict[torch.device, torch.Tensor]:
        devices = {param.device for param in self.model_copy.parameters() if param.is_cuda}
        return {
            torch.device("cpu"): torch.get_rng_state(),
            **{each: torch.cuda.get_rng_state(each) for each in devices},
        }

    def _forward(self, probe: Probe, trial: Trial) -> torch.Tensor | None:
        with probe.recording():
            output = self.call(self.model_copy)
        loss = None if self.loss is None else self._loss_of(output, probe)
        trial.loss = None if loss is None else loss.item()
        results = [each for each in reachable_tensors((output, loss), depth=5) if each.is_floating_point()]
        trial.outputs = [(measure(each, _OUTPUT_SAMPLES), probe.sources_of(each)) for each in results]
        for result in reachable_tensors(output) if loss is None else [loss]:
            found = measure(result, 0) if result.is_floating_point() else None
            origin = None if found is None or found.is_finite else probe.origin_of(result)
            # A mask's -inf in an output is meant.
            if found is not None and (origin is not None or found.has_nan or (not found.is_finite and not result.ndim)):
                trial.result_is_finite = False
                trial.result_origin = next(iter(trial.origins()), None) if origin is None else origin
                break
        return loss

    def _loss_of(self, output: Any, probe: Probe) -> torch.Tensor:
        assert self.loss is not None
        scope = Scope(_IN_THE_LOSS, in_model=False, depth=autocast_depth())
        scope.recorder = probe
        with only_scope(scope):
            loss = self.loss(output)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1 or not loss.is_floating_point():
            what = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else brief(loss)
            raise ArgumentError(
                f"loss must map the model's output to one floating number, but it gave {what}. Use, for example, "
                "loss=lambda output: output.loss."
            )
        if not loss.requires_grad:
            raise ArgumentError(
                "The loss must depend on a weight that trains, but this one has no gradient. Unfreeze the model, or "
                "leave loss out to check the forward alone."
            )
        return loss

    def _backward(self, loss: torch.Tensor, probe: Probe, trial: Trial) -> None:
        # The loss may have weights of its own, or read the original model's.
        leaves = {
            id(leaf): (leaf, leaf.grad) for leaf in (*leaves_of([loss]).leaves, *self.model_copy.parameters())
        }.values()
        try:
            for leaf, _ in leaves:
                leaf.grad = None
            (loss.float() * trial.scale).backward()
            grads = [leaf.grad for leaf, _ in leaves if leaf.grad is not None and leaf.is_floating_point()]
            trial.gradients_are_finite = all(measure(grad, 0).is_finite for grad in grads)
            for name, param in self.model_copy.named_parameters():
                if param.grad is not None and param.is_floating_point():
                    trial.gradients[name] = measure(param.grad, _GRADIENT_SAMPLES)
        finally:
            for leaf, grad in leaves:
                set_grad(leaf, grad)
        trial.backward_origin = None if trial.gradients_are_finite else probe.backward_origin
