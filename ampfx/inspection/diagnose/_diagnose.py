"""`diagnose`."""

from __future__ import annotations

import dataclasses
import functools
import glob
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ampfx._dtypes import FP16, short_name
from ampfx._errors import ArgumentError, ArgumentTypeError, brief
from ampfx._hardware import without_tf32
from ampfx.inspection._model_copy import (
    copy_of_model,
    fresh_inputs,
    modules_that_drop,
    options_of,
    quietly,
    switch_off_dropout,
)
from ampfx.inspection._sample import sample_call, state_kept
from ampfx.inspection.diagnose._accuracy import Inaccurate, first_inaccurate
from ampfx.inspection.diagnose._diagnosis import Diagnosis, compared
from ampfx.inspection.diagnose._nonfinite import Cause, NonFinite, first_nonfinite
from ampfx.inspection.diagnose._repair import Repair, first_failure
from ampfx.inspection.diagnose._trial import SampleRunner, Trial
from ampfx.model._model_state import state_of
from ampfx.model._options import parse_dtype, parse_level
from ampfx.model._transform import root_of
from ampfx.optim._scaler import Scaler

TOLERANCE = 0.05
_MOST_CHECKS = 3
_MODULES_AT_ONCE = (1, 1, 1, 2, 4, 16, 64)
"""For each try at a result that is finite but wrong. Each needs a capture, so they grow."""


def diagnose(
    model: torch.nn.Module,
    args: tuple[Any, ...] | torch.Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    method: str = "forward",
    level: str | int | None = None,
    dtype: torch.dtype | str | None = None,
    loss: Callable[[Any], torch.Tensor] | None = None,
    tolerance: float = TOLERANCE,
) -> Diagnosis:
    """Run a sample in fp32 and in half, and say where a NaN or a wrong result began and how to repair it.

    It works on a copy, so the model stays as it is. `print` the result; pass its `keep_fp32` to `transform`, and its
    `init_scale` to `Scaler`.

    Args:
        model: A plain or a transformed model. A transformed one keeps its `keep_fp32`, op lists, passes and loss scale.
        args: The sample's positional arguments, or one tensor.
        kwargs: Its keyword arguments.
        method: The method to call.
        level: "O1", "O2" or "O3". By default a transformed model's own, or else "O1".
        dtype: The half type. By default a transformed model's own, or else the one that `transform` would choose.
        loss: Maps the output to a scalar. With it, the backward is compared too.
        tolerance: The relative error against fp32 that each output, and the gradients together, may have.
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

    return diagnose_call(root, call, loss, level, dtype, tolerance, inputs=(args, kwargs))


def diagnose_call(
    root: torch.nn.Module,
    call: Callable[[torch.nn.Module], Any],
    loss: Callable[[Any], torch.Tensor] | None,
    level: object,
    dtype: object,
    tolerance: object,
    *,
    inputs: object = None,
    tell: Callable[[str], object] = str,
) -> Diagnosis:
    """`call(model)` runs the sample, and `tell` hears of each stage."""
    state = state_of(root)
    own_level = "O1" if state is None or state.model.options.level == "O0" else state.model.options.level
    level, tolerance = parse_level(own_level if level is None else level), parse_tolerance(tolerance)
    if level == "O0":
        raise ArgumentError('diagnose compares a half level with fp32, but "O0" is fp32. Use "O1", "O2" or "O3".')
    device = next((param.device for param in root.parameters()), torch.device("cpu"))
    half = parse_dtype(state.model.options.dtype if dtype is None and state is not None else dtype, device)
    is_scaled = half is FP16 and level != "O3"
    default_scale = scale = Scaler().get_scale() if is_scaled else 1.0
    if is_scaled and state is not None and state.model.needs_scaling:
        scale = state.model.scaler.get_scale()

    options = _changed_options(root, level)
    with quietly(), state_kept(root, weights=False), torch.inference_mode(False):
        runner = SampleRunner(copy_of_model(root, "diagnose"), call, loss)
        repair = Repair(runner.model_copy, options.pop("keep_fp32", []), half)
        tell("running in fp32")
        plain = _in_fp32(runner, options)
        prepared = None

        def run(scale: float, stage: str = "checking the repair") -> Trial:
            nonlocal prepared
            tell(stage)
            if prepared != repair.kept:
                runner.prepare(level, prepared := list(repair.kept), dtype=half, **options)
            return runner.run(scale)

        first = run(scale, f"capturing and running in {short_name(half)}")
        found = first_nonfinite(first, plain, half, root, inputs)
        inaccurate = (
            first_inaccurate(first, plain, tolerance) if plain.result_is_finite and first.result_is_finite else None
        )
        last, advised, is_accurate = first, scale, inaccurate is None
        if plain.result_is_finite and plain.gradients_are_finite:
            last, advised = _make_finite(run, repair, first, plain, found, is_scaled)
            if _is_sound(last, plain) and (left := first_inaccurate(last, plain, tolerance)) is not None:
                inaccurate = inaccurate or dataclasses.replace(left, row=left.row if last.rows == first.rows else None)
                accurate = _make_accurate(functools.partial(run, advised), repair, last, plain, left, tolerance)
                last, is_accurate = accurate or last, accurate is not None
            else:
                is_accurate = True
    keep_fp32 = list(map(glob.escape, repair.kept))
    return Diagnosis(
        model=type(root).__name__,
        level=level,
        dtype=short_name(half),
        rows=compared(first, plain, half),
        first_nonfinite=found,
        keep_fp32=keep_fp32,
        init_scale=advised,
        verified=_is_sound(last, plain) and is_accurate,
        scale=scale,
        losses={"fp32": plain.loss, "half": first.loss, "repaired": last.loss} if loss is not None else {},
        first_inaccurate=inaccurate,
        tolerance=tolerance,
        _call=_as_code(level, half, {"keep_fp32": keep_fp32, **options}, None if advised == default_scale else advised),
    )


def parse_tolerance(tolerance: object) -> float:
    if isinstance(tolerance, bool) or not isinstance(tolerance, numbers.Real):
        raise ArgumentTypeError(f"tolerance must be a number, but got {brief(tolerance)}. Use, for example, 0.05.")
    if not float(tolerance) > 0:
        raise ArgumentError(
            f"tolerance is a relative error, and must be above 0, but got {brief(tolerance)}. Use, for example, 0.05 "
            "for 5%, or inf to look for non-finite numbers alone."
        )
    return float(tolerance)


def _changed_options(root: torch.nn.Module, level: str) -> dict[str, Any]:
    """The keywords of `transform` with which the model departs from the defaults, and that bear on its numbers."""
    state = state_of(root)
    if state is None:
        return {}
    given = options_of(root)
    options = {
        name: value if name in ("keep_fp32", "fp8") else sorted(value)
        for name, value in given.items()
        if name != "capture" and value
    }
    if not given["capture"]:
        options["capture"] = False
    own = state.model.options
    if own.level == level:
        names = "keep_batchnorm_fp32", "master_weights"
        options |= {name: getattr(own, name) for name in names if getattr(own, name) is (level == "O3")}
    return options


def _in_fp32(runner: SampleRunner, options: dict[str, Any]) -> Trial:
    """The run to compare with. The half runs must drop the same elements, which may add to their `options`."""
    runner.prepare("O0", [], capture=False)
    with without_tf32():
        plain = runner.run(1.0)
        dropping = modules_that_drop(plain.rows)
        if dropping and "cuda" in plain.drew_on:  # A GPU's masks depend on the dtype and the kernel.
            switch_off_dropout(runner.model_copy, dropping)
            return runner.run(1.0)
    if dropping and plain.drew_on:
        options["disable_passes"] = sorted({*options.get("disable_passes", ()), "fast_dropout"})
    return plain


def _make_finite(
    run: Callable[[float], Trial], repair: Repair, first: Trial, plain: Trial, found: NonFinite | None, is_scaled: bool
) -> tuple[Trial, float]:
    """Grow the repair until a run is finite, with a margin. Gives the last run, and its loss scale."""
    before, last = list(repair.kept), first
    repair.make_room(first, plain)
    scale = repair.scale_for(first, plain) if is_scaled and plain.loss is not None else first.scale
    if found is not None and found.cause == Cause.ROUNDING and repair.kept == before:
        _mend(repair, first, plain)
    for left in reversed(range(_MOST_CHECKS if (repair.kept, scale) != (before, first.scale) or found else 0)):
        last = run(scale)
        if _is_sound(last, plain) or not left:
            break
        if is_scaled and last.result_is_finite and first_failure(last, plain) is None and left > 1:
            scale /= 16
        elif not _mend(repair, last, plain):
            break
    # Only a finite run shows the gradients of fused ops, and of those that stay half.
    if is_scaled and plain.loss is not None and _is_sound(last, plain):
        exact = repair.scale_for(last, plain)
        if exact != scale and _is_sound(again := run(exact), plain):
            return again, exact
    return last, scale


def _make_accurate(
    run: Callable[[], Trial], repair: Repair, last: Trial, plain: Trial, found: Inaccurate, tolerance: float
) -> Trial | None:
    """Grow the repair until a run is within the tolerance, and give that run. If none is, undo the growth."""
    before = list(repair.kept)
    for count in _MODULES_AT_ONCE:
        at = len(last.rows) - 1 if found.row is None else found.row
        if at < 0 or not repair.widen_nearest(last, at, count, looks_ahead=found.of == "gradients"):
            break
        if not _is_sound(last := run(), plain):
            break
        if (left := first_inaccurate(last, plain, tolerance)) is None:
            return last
        found = left
    repair.kept = before
    return None


def _as_code(level: str, half: torch.dtype, options: dict[str, Any], scale: float | None) -> str:
    words = [f'"{level}"', f'dtype="{short_name(half)}"']
    words += [f"{name}={value!r}" for name, value in options.items() if value != []]
    if scale is not None:
        power = math.log2(scale)
        words.append(f"scaler=ampfx.Scaler(init_scale={f'2**{power:g}' if power.is_integer() else scale})")
    return f"ampfx.transform(model, {', '.join(words)})"


def _is_sound(half: Trial, plain: Trial) -> bool:
    return half.result_is_finite and half.gradients_are_finite and first_failure(half, plain) is None


def _mend(repair: Repair, half: Trial, plain: Trial) -> bool:
    at = first_failure(half, plain)
    at = half.backward_origin if at is None else at
    return at is not None and repair.widen_around(half, at)
