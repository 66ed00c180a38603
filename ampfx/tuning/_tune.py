"""`tune`: starts from O2, and keeps each further option that makes the step faster, or makes it fit."""

from __future__ import annotations

import contextlib
import gc
import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ampfx import _hardware
from ampfx._dtypes import FP16, short_name
from ampfx._errors import ArgumentError, ArgumentTypeError, UsageError, brief, check_flag, is_out_of_memory
from ampfx._progress import progress_bar
from ampfx.inspection._model_copy import fresh_inputs, options_of, quietly
from ampfx.inspection._sample import sample_call, state_kept
from ampfx.inspection.diagnose._diagnose import TOLERANCE
from ampfx.inspection.explain._explain import explain_call
from ampfx.inspection.explain._memory import size_text
from ampfx.model._model_state import state_of
from ampfx.model._transform import root_of
from ampfx.tuning._gradients import GradientCheck
from ampfx.tuning._measure import interleave, ratios, seconds_for, started
from ampfx.tuning._sample import Sample
from ampfx.tuning._tuning import Candidate, Tuning
from ampfx.tuning._variants import PEER, WITH, Variant, base_of, is_peer, make, options_in

_LEAST_GAIN = 1.02  # A smaller one is noise, and not worth an option.
_FP8_TOLERANCE = 0.25
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 101
_SHARE_FOR_TIMING = 0.02  # Of the seconds, for each candidate.
_NO_TIME, _NO_MEMORY = "not tried: too little time was left", "out of memory"


def tune(
    model: torch.nn.Module,
    args: tuple[Any, ...] | torch.Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    method: str = "forward",
    loss: Callable[[Any], torch.Tensor] | None = None,
    max_memory: float | None = None,
    lossy: bool = False,
    seconds: float = 300,
) -> Tuning:
    """Time whole training steps on one batch, and find the fastest options whose gradients match fp32's.

    It works on copies, so the model and the random state stay as they are. Print the result for a table and the call to
    paste, or pass its `options` to `transform`.

    Args:
        model: Any module, on the device that it is to train on. A transformed one keeps its dtype and its op lists.
        args: A typical batch: a tuple, or one tensor.
        kwargs: Its keyword arguments.
        method: The name of the method to call.
        loss: Maps the output to a scalar. By default the output's own loss, or else its mean square.
        max_memory: The most bytes that weights, gradients, AdamW's state and a step may take together.
        lossy: Whether to try half weights, 8-bit optimizer state and FP8.
        seconds: The time to take. Once there is a result, a candidate is begun only if it is likely to end by then.
    """
    root = root_of(model, "tune")
    inputs = sample_call(root, args, kwargs, method)[1:]
    if loss is not None and not callable(loss):
        raise ArgumentTypeError(f"loss must be a function or None, but got {brief(loss)}. Pass one of the output.")

    def call(net: torch.nn.Module) -> Any:
        own_args, own_kwargs = fresh_inputs(inputs)
        return (net if method == "forward" else getattr(net, method))(*own_args, **own_kwargs)

    return tune_sample(Sample(root, call, loss), max_memory, lossy, seconds)


def check_limits(max_memory: object, seconds: object) -> None:
    for name, value, fix in (("max_memory", max_memory, "20 * 2**30 for 20 GiB"), ("seconds", seconds, "300")):
        is_number = isinstance(value, (int, float)) and not isinstance(value, bool)
        if not (is_number and value > 0) and (name, value) != ("max_memory", None):  # type: ignore[operator]
            kind = ArgumentError if is_number else ArgumentTypeError
            raise kind(f"{name} must be a number above 0, but got {brief(value)}. Pass, for example, {fix}.")


def tune_sample(
    sample: Sample, max_memory: float | None, lossy: bool, seconds: float, dtype: torch.dtype | None = None
) -> Tuning:
    check_limits(max_memory, seconds)
    check_flag("lossy", lossy)
    model = sample.model
    device = next((param.device for param in model.parameters() if param.requires_grad), None)
    if device is None or device.type not in ("cpu", "cuda"):
        found = "none" if device is None else f"them on {device}"
        raise ArgumentError(f"tune needs weights that train, on a CPU or a CUDA GPU, but found {found}. Change that.")
    with contextlib.ExitStack() as stack:
        tick = stack.enter_context(progress_bar("ampfx.tune", min(seconds, 1e9)))
        for context in (state_kept(model, weights=False), quietly(), torch.inference_mode(False), torch.enable_grad()):
            stack.enter_context(context)
        stack.enter_context(torch.cuda.device(device if device.type == "cuda" else -1))
        if not model.training:  # One that is in training mode may have parts that are meant not to be.
            for module in model.modules():
                stack.callback(setattr, module, "training", module.training)
                module.training = True
        return _Search(sample, device, dtype, max_memory or math.inf, seconds, tick).run(lossy)


class _Search:
    """At most two variants are in memory. Each takes turns with the first that ran, so that noise falls on both."""

    def __init__(
        self,
        sample: Sample,
        device: torch.device,
        dtype: torch.dtype | None,
        max_memory: float,
        seconds: float,
        tick: Callable[..., None],
    ) -> None:
        self._begun, self._seconds, self._tick = time.monotonic(), seconds, tick
        self._sample, self._device, self._max_memory = sample, device, max_memory
        state, own = state_of(sample.model), options_of(sample.model)
        self._dtype = dtype or (_hardware.default_dtype(device) if state is None else state.model.options.dtype)
        self._kept: dict[str, Any] = {
            name: sorted(own[name]) for name in ("keep_fp32", "allow", "deny", "disable_passes") if own.get(name)
        }
        self._candidates: list[Candidate] = []
        self._costs: dict[str, float] = {}
        """The seconds that each candidate took."""
        self._yardstick: tuple[Variant, float] | None = None
        self._hints: str | None = None
        """What `explain` says that options would save."""
        tick("taking fp32's gradients", 0)
        self._check = GradientCheck(sample.model, sample.training_loss, device.type)
        if not all(each.isfinite().all() for each in self._check.want):
            raise ArgumentError(
                "tune needs a batch whose gradients are finite in fp32, but this one's are not. Run ampfx.diagnose."
            )

    def run(self, lossy: bool) -> Tuning:
        self._try(PEER)
        best = self._try("O2")
        for name, hint in (("skip_padding", "skip_padding=True would"), ("lazy_logits", "lazy_logits=True")):
            best = self._with(best, name) if self._hints is None or hint in self._hints else best
        best = self._better(best, "O1" + best.name.removeprefix("O2"))
        for name in ("master_weights=False", "AdamW8bit") * lossy:
            best = self._with(best, name)
        keeping_all = best.name
        for share in (0.5, 0.25, 0.1):
            best = self._better(best, _with(keeping_all, f"activation_memory={share}")) if self._excess(best) else best
        if not _hardware.is_native(self._device, self._dtype):
            self._try("fp32")
        best = self._graphed(best)
        compiled = self._try(_as(best.name, "-inductor"))
        self._try(f"{PEER}-compiled")
        if lossy and _hardware.has_fp8(self._device):
            compiled = self._with(compiled, "fp8=tensorwise")
        return self._result(self._best_of(best, self._graphed(compiled)))

    def _with(self, best: Candidate, option: str) -> Candidate:
        return self._better(best, _with(best.name, option))

    def _graphed(self, best: Candidate) -> Candidate:
        """A CUDA graph cannot skip padding."""
        name = best.name.replace("skip_padding, ", "").removesuffix(f"{WITH}skip_padding")
        is_possible = self._device.type == "cuda" and best.refusal is None
        return self._better(best, name.replace(base_of(name), f"{base_of(name)}-graphed", 1)) if is_possible else best

    def _better(self, best: Candidate, name: str) -> Candidate:
        return self._best_of(best, self._try(name))

    def _best_of(self, old: Candidate, new: Candidate) -> Candidate:
        if new.refusal is None:
            return new if old.refusal or new.seconds * _LEAST_GAIN < old.seconds else old  # type: ignore[operator]
        is_same_level = new.name[:2] == old.name[:2]
        saves = is_same_level and 0 < self._excess(new) <= self._excess(old)
        return new if saves else old

    def _excess(self, candidate: Candidate) -> float:
        return math.inf if candidate.refusal == _NO_MEMORY else max((candidate.peak_bytes or 0) - self._max_memory, 0)

    def _try(self, name: str) -> Candidate:
        candidate, begun = Candidate(name), time.monotonic()
        self._candidates.append(candidate)
        has_result = any(each.refusal is None and not is_peer(each.name) for each in self._candidates[:-1])
        is_due = name in (PEER, "O2") or not (has_result or _is_compiled(name))
        if not is_due and begun + self._likely_cost(name) > self._begun + self._seconds:
            candidate.refusal = _NO_TIME
            return candidate
        self._tick(name, begun - self._begun)
        self._measure_safely(candidate)
        if candidate.refusal == _NO_MEMORY and self._yardstick is not None:
            self._yardstick, candidate.refusal = None, None
            self._measure_safely(candidate)
        self._costs[name] = time.monotonic() - begun
        return candidate

    def _likely_cost(self, name: str) -> float:
        """A first compilation takes several times as long as a capture, and has to find its tools."""
        alike = [cost for other, cost in self._costs.items() if _is_compiled(other) == _is_compiled(name)]
        return 1.2 * max(alike) if alike else 30 + 6 * max(self._costs.values())

    def _measure_safely(self, candidate: Candidate) -> None:
        try:
            self._measure(candidate)
        except Exception as error:  # Such as a missing compiler.
            failure = f"{type(error).__name__}: {error}".splitlines()[0]
            candidate.refusal = _NO_MEMORY if is_out_of_memory(error) else failure
        gc.collect()  # A module and its wrappers refer to each other.
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    def _measure(self, candidate: Candidate) -> None:
        name, device, loss = candidate.name, self._device.type, self._sample.training_loss
        how = name, self._sample.model, loss, device, self._dtype
        variant, _, candidate.peak_bytes = started(lambda: make(*how, **self._kept), device)
        self._time(candidate, variant)
        candidate.gradient_error = self._check.error_of(variant, is_scaled=self._dtype is FP16)
        if self._hints is None and not is_peer(name):
            plan = explain_call(variant.model, lambda: loss(variant.model))
            self._hints = " ".join([*plan.notes, *plan.memory.savings])
        self._refuse_wrong_gradients()
        if candidate.refusal is None and self._excess(candidate):
            candidate.refusal = "it takes more than max_memory"

    def _refuse_wrong_gradients(self) -> None:
        """Some, as a batchnorm network's at its first weights, are far from fp32's under autocast and ampfx alike."""
        errors = [(each, each.gradient_error) for each in self._candidates if each.gradient_error is not None]
        inherent = min((error for _, error in errors[:2] if math.isfinite(error)), default=0)
        for each, error in errors:
            limit = max(_FP8_TOLERANCE if "fp8" in each.name else TOLERANCE, 2 * inherent)
            if not error <= limit:
                each.refusal = f"its gradients are more than {limit:.0%} from fp32's"

    def _time(self, candidate: Candidate, variant: Variant) -> None:
        device, steps = self._device.type, {"own": variant.step}
        if self._yardstick is not None:
            steps["yardstick"] = self._yardstick[0].step
        one_round = sum(seconds_for(step, device) for step in steps.values())
        rounds = int(min(max(_SHARE_FOR_TIMING * self._seconds / one_round, _FEWEST_ROUNDS), _MOST_ROUNDS))
        times = interleave(steps, rounds, device, lambda: self._tick(candidate.name, time.monotonic() - self._begun))
        if self._yardstick is None:
            candidate.seconds = statistics.median(times["own"])
            self._yardstick = variant, candidate.seconds
        else:
            candidate.seconds = ratios(times["own"], times["yardstick"])["median"] * self._yardstick[1]

    def _result(self, best: Candidate) -> Tuning:
        if best.refusal is not None:
            peak = "" if best.peak_bytes is None else f", with a peak of {size_text(best.peak_bytes)}"
            fix = "Use a smaller batch, more max_memory or lossy=True." if self._excess(best) else "Run ampfx.diagnose."
            raise UsageError(
                f"tune has found no options that do. The nearest, {best.name}{peak}: {best.refusal}. {fix}"
            )
        options = options_in(best.name) | self._kept
        if self._dtype is not _hardware.default_dtype(self._device):
            options["dtype"] = short_name(self._dtype)
        return Tuning(options, best, self._candidates)


def _with(name: str, option: str) -> str:
    return f"{name}{', ' if WITH in name else WITH}{option}"


def _as(name: str, how: str) -> str:
    return name[:2] + how + name.removeprefix(base_of(name))


def _is_compiled(name: str) -> bool:
    return "-inductor" in name or "-compiled" in name
