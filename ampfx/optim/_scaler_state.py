"""The scaler's saved state. Format 1 is GradScaler's five keys and some more, so each loads the other's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ampfx._errors import ArgumentError, ArgumentTypeError, brief, check_flag
from ampfx.optim._loss_scale import LossScale, check_count, check_rule, check_scale

VERSION = 1
_GRAD_SCALER_KEYS = ("scale", "growth_factor", "backoff_factor", "growth_interval", "_growth_tracker")
_OWN_KEYS = ("min_scale", "max_scale", "dynamic", "max_skipped", "steps_taken", "steps_skipped")
_FIX = "Load what scaler.state_dict() or GradScaler.state_dict() returned, or go on without it."


class ScalerState(NamedTuple):
    """All that a scaler saves."""

    scale: LossScale
    max_skipped: int
    taken: int = 0
    skipped: int = 0


def to_dict(state: ScalerState) -> dict[str, Any]:
    scale, clean_steps = state.scale.read()
    return {
        "version": VERSION,
        "scale": scale,
        "_growth_tracker": clean_steps,
        **state.scale.rule._asdict(),
        "dynamic": state.scale.dynamic,
        "max_skipped": state.max_skipped,
        "steps_taken": state.taken,
        "steps_skipped": state.skipped,
    }


def from_dict(saved: object, present: ScalerState) -> ScalerState:
    """The state that `saved` describes. What GradScaler does not save is taken from `present`."""
    if not isinstance(saved, Mapping):
        raise ArgumentTypeError(f"A scaler's state must be a dict, but got {brief(saved)}. {_FIX}")
    is_ours = any(key in saved for key in ("version", *_OWN_KEYS))
    version = saved.get("version", VERSION)
    if type(version) is not int or version != VERSION:
        raise ArgumentError(
            f"This ampfx reads scaler states of version {VERSION}, but got version {brief(version)}. "
            "Upgrade ampfx to load it."
        )
    needed = (*_GRAD_SCALER_KEYS, "version", *_OWN_KEYS) if is_ours else _GRAD_SCALER_KEYS
    missing = [key for key in needed if key not in saved]
    if missing:
        raise ArgumentError(f"A scaler's state must have all its keys, but this one lacks {', '.join(missing)}. {_FIX}")
    rule = present.scale.rule
    defaults = {
        "min_scale": rule.min_scale,
        "max_scale": rule.max_scale,
        "dynamic": True,
        "max_skipped": present.max_skipped,
    }
    values = {**defaults, "steps_taken": 0, "steps_skipped": 0, **saved}
    try:
        scale = LossScale(
            check_scale("scale", values["scale"]),
            check_rule(*(values[name] for name in rule._fields)),
            dynamic=check_flag("dynamic", values["dynamic"]),
            clean_steps=check_count("_growth_tracker", values["_growth_tracker"], 0, 0),
        )
        counts = [check_count(name, values[name], 0, 0) for name in ("steps_taken", "steps_skipped")]
        return ScalerState(scale, check_count("max_skipped", values["max_skipped"], 1, 100), *counts)
    except ArgumentError as error:
        problem = str(error).partition(". Use, for example")[0].rstrip(".")
        raise ArgumentError(f"The scaler's state is damaged: {problem}. {_FIX}") from None
