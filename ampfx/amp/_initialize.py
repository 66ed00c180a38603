"""`amp.initialize`: apex's options, as those of `transform`."""

from __future__ import annotations

import contextlib
import types
from typing import Any

import torch

from ampfx._dtypes import BF16, FP16, FP32, HALF
from ampfx._errors import ArgumentError, brief
from ampfx.amp._scale_loss import as_optimizers, attach
from ampfx.amp._state import STATE, LossScaler
from ampfx.model._attach import save_in_fp32
from ampfx.model._model_state import state_of
from ampfx.model._options import parse_dtype, parse_level
from ampfx.model._transform import root_of, transform
from ampfx.optim._half_weights import set_data, track
from ampfx.optim._loss_scale import check_count, check_scale
from ampfx.optim._ranks import is_distributed


def _flag(value: Any) -> Any:
    """Scripts pass these straight from argparse."""
    return {"True": True, "False": False}.get(value, value) if isinstance(value, str) else value


def _level(named: str, weights: object, patches: object) -> str:
    """The level that apex's two overrides amount to."""
    if weights not in (None, False, FP32, *HALF):
        raise ArgumentError(
            "cast_model_type must be torch.float16, torch.bfloat16, torch.float32, False or None, but got "
            f"{brief(weights)}. Leave it out for the level's own."
        )
    if weights in HALF:
        return {"O0": "O3", "O1": "O2"}.get(named, named)
    if weights is None and named in ("O2", "O3"):
        return named
    return "O1" if (named == "O1" if patches is None else patches) else "O0"


def _fixed_scale(value: Any, level: str) -> float | None:
    if value is None:
        return None if level in ("O1", "O2") else 1.0
    if isinstance(value, str) and value.strip().lower() == "dynamic":
        return None
    with contextlib.suppress(ValueError):
        value = float(value) if isinstance(value, str) else value
    return check_scale('loss_scale, unless "dynamic",', value)


def _transform_around_weights(model: torch.nn.Module, level: str, **options: Any) -> None:
    """Transform a model that has half weights, and leave each tensor as it is. Only O1 runs its fp32 layers in half."""
    before = [(each, each.data) for each in (*model.parameters(), *model.buffers())]
    dtypes = {module: {each.dtype for each in module.parameters()} for module in model.modules()}
    kept = [module for module, own in dtypes.items() if own == {FP32} and level != "O1"]
    options |= {"master_weights": False, "keep_fp32": kept}
    transform(model, level, **options)
    for tensor, data in before:
        if tensor.dtype is not data.dtype and isinstance(tensor, torch.nn.Parameter):
            set_data(tensor, data)
        else:
            tensor.data = data
    track(model.parameters())


def initialize(
    models: Any,
    optimizers: Any = None,
    enabled: bool = True,
    opt_level: str | int = "O1",
    cast_model_type: torch.dtype | bool | None = None,
    patch_torch_functions: bool | None = None,
    keep_batchnorm_fp32: bool | str | None = None,
    master_weights: bool | None = None,
    loss_scale: float | str | None = None,
    cast_model_outputs: torch.dtype | None = None,
    num_losses: int = 1,
    verbosity: int = 1,
    min_loss_scale: float | None = None,
    max_loss_scale: float = 2.0**24,
    *,
    dtype: torch.dtype | str | None = None,
) -> Any:
    """Transform one model or a list, and return it with the optimizers in the shapes in which they came.

    The options are apex's, and None means the level's value. Half is fp16 on a GPU and bf16 on a CPU, unless `dtype`
    chooses. A second call starts again from the fp32 weights.
    """
    result = models if optimizers is None else (models, optimizers)
    if not enabled:
        STATE.opt_properties, STATE.loss_scalers, STATE.half = types.SimpleNamespace(enabled=False), [], None
        return result
    roots = [root_of(model, "amp.initialize") for model in (models if isinstance(models, (list, tuple)) else [models])]
    steppers = [] if optimizers is None else as_optimizers(optimizers)
    named, cast_model_type = parse_level(opt_level), _flag(cast_model_type)
    level = _level(named, cast_model_type, _flag(patch_torch_functions))
    # With cast_model_type=False the script has stored each weight as it wants it.
    halves = [
        each.dtype for root in roots for each in root.parameters() if each.dtype in HALF and cast_model_type is False
    ]
    level = "O2" if halves and level == "O0" else level
    device = next((param.device for root in roots for param in root.parameters()), torch.device("cpu"))
    default = (
        cast_model_type if cast_model_type in HALF else halves[0] if halves else BF16 if device.type == "cpu" else FP16
    )
    half = parse_dtype(default if dtype is None else dtype, device)
    fixed = _fixed_scale(loss_scale, named if cast_model_type is False else level)
    lowest = None if min_loss_scale is None else check_scale("min_loss_scale", min_loss_scale)
    highest, count = check_scale("max_loss_scale", max_loss_scale), check_count("num_losses", num_losses, 1, 1)
    if lowest is not None and lowest > highest:
        raise ArgumentError(
            f"min_loss_scale must not exceed max_loss_scale, but got {lowest:g} and {highest:g}. Lower it."
        )

    options = {"keep_batchnorm_fp32": _flag(keep_batchnorm_fp32), "master_weights": _flag(master_weights)}
    if level == "O0":  # Scripts pass the same flags at every level, and apex let them.
        options = {name: None if isinstance(value, bool) else value for name, value in options.items()}
    if level == "O1" and options["master_weights"] is False:  # To apex that meant fp32 weights, without copies.
        options["master_weights"] = None
    options |= {name: [op for op, own in STATE.lists.items() if own == name] for name in ("allow", "deny")}
    for root in roots:
        run: Any = _transform_around_weights if halves else transform
        run(root, level, dtype=half, output_dtype=cast_model_outputs or FP32, scaler=STATE.scaler, **options)
        save_in_fp32(state_of(root))  # type: ignore[arg-type]
    attach(steppers, anew=True)
    STATE.loss_scalers = [LossScaler(fixed, lowest, highest) for _ in range(count)]
    STATE.verbosity, STATE.half, STATE.has_overflowed = verbosity, None if level == "O0" else half, False
    defaults = {"keep_batchnorm_fp32": level != "O3", "master_weights": level == "O2"}
    STATE.opt_properties = types.SimpleNamespace(
        enabled=True,
        opt_level=level,
        dtype=half,
        cast_model_type=False if cast_model_type is False else {"O0": FP32, "O1": None}.get(level, half),
        patch_torch_functions=level == "O1",
        **{name: value if options[name] is None else options[name] for name, value in defaults.items()},
        loss_scale="dynamic" if fixed is None else fixed,
    )
    if not is_distributed() or torch.distributed.get_rank() == 0:
        chosen = "".join(f"\n{name:22} : {value}" for name, value in vars(STATE.opt_properties).items())
        STATE.say(f"Selected optimization level {level}:{chosen}")
    return result
