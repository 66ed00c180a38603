"""`diagnose`."""

from __future__ import annotations

import glob
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ampfx._dtypes import FP16, short_name
from ampfx._errors import ArgumentError, ArgumentTypeError, brief
from ampfx._hardware import without_tf32
from ampfx._torch.tensors import is_plain_memory
from ampfx.inspection._model_copy import copy_of_model, fresh_inputs, options_of, quietly
from ampfx.inspection._sample import sample_call, state_kept
from ampfx.inspection.diagnose._diagnosis import Cause, Diagnosis, NonFinite, compared
from ampfx.inspection.diagnose._repair import Repair, first_failure, largest_of
from ampfx.inspection.diagnose._trial import SampleRunner, Trial
from ampfx.model._module_state import state_of
from ampfx.model._options import parse_dtype, parse_level
from ampfx.model._outputs import reachable_tensors
from ampfx.model._transform import root_of
from ampfx.training._scaler import Scaler

_MOST_CHECKS = 3


def diagnose(
    model: torch.nn.Module,
    args: tuple[Any, ...] | torch.Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    method: str = "forward",
    level: str | int = "O1",
    dtype: torch.dtype | str | None = None,
    loss: Callable[[Any], torch.Tensor] | None = None,
) -> Diagnosis:
    """Run a sample in fp32 and in half, compare them op by op, and say where a NaN began and how to repair it.

    It works on a copy, so the model stays as it is. `print` the result; pass its `keep_fp32` to `transform`, and its
    `init_scale` to `Scaler`.

    Args:
        model: A plain or a transformed model. A transformed one keeps its `keep_fp32`, op lists, passes and loss scale.
        args: The sample's positional arguments, or one tensor.
        kwargs: Its keyword arguments.
        method: The method to call.
        level: "O1", "O2" or "O3".
        dtype: The half type. By default a transformed model's own, or else the one that `transform` would choose.
        loss: Maps the output to a scalar. With it, the backward is compared too.
    """
    root = root_of(model, "diagnose")
    _, args, kwargs = sample_call(root, args, kwargs, method)
    if loss is not None and not callable(loss):
        raise ArgumentTypeError(
            f"loss must be a function of the model's output, or None, but got {brief(loss)}. Use, for example, "
            "loss=lambda output: output.loss."
        )

    def call(model_copy: torch.nn.Module) -> Any:
        function, own_args, own_kwargs = sample_call(model_copy, fresh_inputs(args), fresh_inputs(kwargs), method)
        return function(*own_args, **own_kwargs)

    return diagnose_call(root, call, loss, level, dtype, inputs=(args, kwargs))


def diagnose_call(
    root: torch.nn.Module,
    call: Callable[[torch.nn.Module], Any],
    loss: Callable[[Any], torch.Tensor] | None,
    level: object,
    dtype: object,
    *,
    inputs: object = None,
    tell: Callable[[str], object] = str,
) -> Diagnosis:
    """`call(model)` runs the sample, and `tell` hears of each stage."""
    level, state = parse_level(level), state_of(root)
    if level == "O0":
        raise ArgumentError('diagnose compares a half level with fp32, but "O0" is fp32. Use "O1", "O2" or "O3".')
    device = next((param.device for param in root.parameters()), torch.device("cpu"))
    half = parse_dtype(state.model.options.dtype if dtype is None and state is not None else dtype, device)
    is_scaled = half is FP16 and level != "O3"
    scale = Scaler().get_scale() if is_scaled else 1.0
    if is_scaled and state is not None and state.model.needs_scaling:
        scale = state.model.scaler.get_scale()

    options = options_of(root)
    # The fp32 run has torch's dropout, and both must draw the same masks.
    options |= {"dtype": half, "disable_passes": {*options.get("disable_passes", ()), "fast_dropout"}}
    with quietly(), state_kept(root, weights=False), torch.inference_mode(False):
        runner = SampleRunner(copy_of_model(root, "diagnose"), call, loss)
        repair = Repair(runner.model_copy, options.pop("keep_fp32", []), half)
        tell("running in fp32")
        runner.prepare("O0", [], capture=False)
        with without_tf32():
            plain = runner.run(1.0)
        tell(f"capturing and running in {short_name(half)}")
        runner.prepare(level, repair.kept, **options)
        first = runner.run(scale)

        found = _first_nonfinite(first, plain, half, root, inputs)
        last, advised = first, scale
        if plain.result_is_finite and plain.gradients_are_finite:
            tried = list(repair.kept)
            repair.make_room(first, plain)
            advised = repair.scale_for(first, plain) if is_scaled and loss is not None else scale
            if found is not None and found.cause == Cause.ROUNDING and repair.kept == tried:
                _mend(repair, first, plain)
            for left in reversed(range(_MOST_CHECKS if (repair.kept, advised) != (tried, scale) or found else 0)):
                tell("checking the repair")
                if repair.kept != tried:
                    runner.prepare(level, tried := list(repair.kept), **options)
                last = runner.run(advised)
                if _is_sound(last, plain) or not left:
                    break
                if is_scaled and last.result_is_finite and first_failure(last, plain) is None and left > 1:
                    advised /= 16
                elif not _mend(repair, last, plain):
                    break
    return Diagnosis(
        level=level,
        dtype=short_name(half),
        rows=compared(first, plain, half),
        first_nonfinite=found,
        keep_fp32=list(map(glob.escape, repair.kept)),
        init_scale=advised,
        verified=_is_sound(last, plain),
        scale=scale,
        losses={"fp32": plain.loss, "half": first.loss, "repaired": last.loss} if loss is not None else {},
    )


def _is_sound(half: Trial, plain: Trial) -> bool:
    return half.result_is_finite and half.gradients_are_finite and first_failure(half, plain) is None


def _mend(repair: Repair, half: Trial, plain: Trial) -> bool:
    at = first_failure(half, plain)
    at = half.backward_origin if at is None else at
    return at is not None and repair.widen_around(half, at)


def _has_nonfinite(values: object) -> bool:
    tensors = [each for each in reachable_tensors(values) if each.is_floating_point() and is_plain_memory(each)]
    return not all(each.is_meta or each.isfinite().all() for each in tensors)


def _first_nonfinite(
    half: Trial, plain: Trial, dtype: torch.dtype, root: torch.nn.Module, inputs: object
) -> NonFinite | None:
    if not plain.result_is_finite:
        at, cause = plain.result_origin, Cause.FP32
        if at is None or plain.readings[at].reads_outside:
            module = root if at is None else root.get_submodule(plain.rows[at].module)
            if _has_nonfinite(list(module.parameters(recurse=at is None))):
                cause = Cause.WEIGHTS
            elif _has_nonfinite(inputs):
                cause = Cause.INPUT
            elif at is not None and not _is_masked(plain, at):
                cause = Cause.WEIGHTS if _has_nonfinite([*root.parameters(), *root.buffers()]) else Cause.INPUT
        return NonFinite.at(plain.rows, at, cause, "forward")

    limit, at = torch.finfo(dtype).max, first_failure(half, plain)
    if at is not None:
        own, other = half.readings[at], half.counterparts(plain)[at]
        largest = largest_of(half, own, other)
        # A fused op has no fp32 figure, and what overflowed in it is not among its finite numbers.
        is_unknown = other is None and half.rows[at].dtype != "fp32" and own.value is not None and not own.value.has_nan
        overflows = half.rows[at].dtype != "fp32" and (largest > limit or is_unknown)
        return NonFinite.at(half.rows, at, Cause.OVERFLOW if overflows else Cause.ROUNDING, "forward", largest)
    if not half.result_is_finite:
        return NonFinite.at(half.rows, None, Cause.ROUNDING, "forward")
    if not plain.gradients_are_finite:
        return NonFinite.at(plain.rows, plain.backward_origin, Cause.FP32, "backward")
    if not half.gradients_are_finite:
        largest = max((reading.gradient_peak for reading in plain.readings), default=0.0)
        cause = Cause.SCALE if 2 * largest * half.scale > limit and dtype is FP16 else Cause.ROUNDING
        return NonFinite.at(half.rows, half.backward_origin, cause, "backward", largest)
    return None


def _is_masked(trial: Trial, at: int) -> bool:
    """Whether all that an op read of the non-finite was a mask's -inf."""
    return not any(each.has_nan or each.has_inf for each in trial.readings[at].operands)
