"""Checks `transform`'s options, and fills in what the level implies."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ampfx import _hardware
from ampfx._dtypes import BF16, FP16, FP32, HALF
from ampfx._errors import ArgumentError, ArgumentTypeError, brief, check_flag, nearest
from ampfx.kernels.layers.linear._fp8 import RECIPES
from ampfx.passes._pipeline import OPTIONAL
from ampfx.passes.lower._fuse_linear_cross_entropy import NAME as FUSED_HEAD
from ampfx.rules._catalog import op_name

LEVELS = ("O0", "O1", "O2", "O3")
_DTYPES = {
    "fp16": FP16,
    "f16": FP16,
    "float16": FP16,
    "half": FP16,
    "bf16": BF16,
    "bfloat16": BF16,
    "fp32": FP32,
    "f32": FP32,
    "float32": FP32,
    "float": FP32,
    "fp64": torch.float64,
    "float64": torch.float64,
}


@dataclasses.dataclass(frozen=True)
class Options:
    """The validated options of `transform`. `_saved.py` lists those that a pickle holds."""

    level: str
    dtype: torch.dtype
    allow: frozenset[str]
    deny: frozenset[str]
    keep_batchnorm_fp32: bool
    master_weights: bool
    output_dtype: torch.dtype | None
    backend: Any
    capture: bool
    disable_passes: frozenset[str]
    lazy_logits: bool = False
    activation_memory: float = 1.0
    fp8: str | None = None
    skip_padding: bool = False

    @property
    def narrows_weights(self) -> bool:
        """Whether activations stay half where they meet an fp32 weight, and begin in half at an embedding."""
        return self.master_weights and self.level in ("O2", "O3")


def parse_level(level: object) -> str:
    text = str(level).strip().upper() if isinstance(level, (str, int)) and not isinstance(level, bool) else ""
    name = "O" + (text[1:] if len(text) == 2 and text[0] in "O0" else text)
    if name not in LEVELS:
        raise ArgumentError(
            f'level must be one of {", ".join(LEVELS)}, but got {brief(level)}. "O1" is the safe start, and "O2" is '
            "faster."
        )
    return name


def _dtype(value: object) -> object:
    return _DTYPES.get(value.strip().lower().removeprefix("torch."), value) if isinstance(value, str) else value


def parse_dtype(dtype: object, device: torch.device) -> torch.dtype:
    found = _hardware.default_dtype(device) if dtype is None else _dtype(dtype)
    if not isinstance(found, torch.dtype) or found not in HALF:
        raise ArgumentError(
            f'dtype must be torch.bfloat16 ("bf16"), torch.float16 ("fp16") or None, but got {brief(dtype)}. '
            'Leave it out for the device\'s own half type; for fp32, use the level "O0".'
        )
    return found


def _output_dtype(value: object) -> torch.dtype | None:
    found = _dtype(value)
    if found is not None and not (isinstance(found, torch.dtype) and found in _DTYPES.values()):
        raise ArgumentError(
            f"output_dtype must be a floating dtype or None, but got {brief(value)}. Use torch.float32, or None for "
            "outputs as they were computed."
        )
    return found


def as_list(name: str, value: Any) -> list[Any]:
    """One item or many, as a list."""
    if value is None:
        return []
    if isinstance(value, str) or callable(value):
        return [value]
    if isinstance(value, (bytes, Mapping, torch.Tensor)) or not isinstance(value, Iterable):
        raise ArgumentTypeError(f"{name} must be a list, but got {brief(value)}. Put the names in a list.")
    return list(value)


def _passes(value: object) -> frozenset[str]:
    names = as_list("disable_passes", value)
    for name in names:
        if name not in OPTIONAL:
            raise ArgumentError(
                f"disable_passes takes the names of optional passes ({', '.join(OPTIONAL)}), but got {brief(name)}. "
                + nearest(str(name), OPTIONAL)
            )
    return frozenset(names)


def _backend(backend: object, capture: bool) -> object:
    if not callable(backend) and backend != "eager":
        known = torch.compiler.list_backends(exclude_tags=())
        if backend not in known:
            raise ArgumentError(
                f'backend must be "eager", "inductor" or another torch.compile backend, but got {brief(backend)}. '
                + nearest(str(backend), known)
            )
    if not capture and backend != "eager":
        raise ArgumentError(
            f"A backend runs graphs, but got backend={brief(backend)} with capture=False. Drop one of them."
        )
    return backend


def resolve(
    device: torch.device,
    *,
    level: object,
    dtype: object,
    allow: object,
    deny: object,
    keep_batchnorm_fp32: object,
    master_weights: object,
    output_dtype: object,
    backend: object,
    capture: object,
    disable_passes: object,
    lazy_logits: object,
    activation_memory: object,
    fp8: object,
    skip_padding: object,
) -> Options:
    name = parse_level(level)
    allowed = frozenset(op_name(entry, "allow") for entry in as_list("allow", allow))
    denied = frozenset(op_name(entry, "deny") for entry in as_list("deny", deny))
    if allowed & denied:
        raise ArgumentError(
            f"An op is in one list, but allow and deny both name {min(allowed & denied)}. Drop it from one."
        )
    batchnorm = name != "O3" if keep_batchnorm_fp32 is None else check_flag("keep_batchnorm_fp32", keep_batchnorm_fp32)
    if name in ("O0", "O1") and not batchnorm:
        raise ArgumentError(
            f'keep_batchnorm_fp32=False needs half activations, but got the level {name}. Use "O2", or leave the '
            "option out."
        )
    captures = check_flag("capture", capture)
    options = Options(
        name,
        parse_dtype(dtype, device),
        allowed,
        denied,
        batchnorm,
        parse_master_weights(master_weights, name),
        _output_dtype(output_dtype),
        _backend(backend, captures),
        captures,
        _passes(disable_passes),
        check_flag("lazy_logits", lazy_logits),
        parse_share(activation_memory),
        parse_recipe(fp8),
        check_flag("skip_padding", skip_padding),
    )
    _check_combination(options)
    return options


def parse_master_weights(value: object, level: str) -> bool:
    """A script may pass the same options at every level, and O0 is fp32 with any."""
    return level != "O3" if value is None else check_flag("master_weights", value) or level == "O0"


def parse_share(share: object) -> float:
    if isinstance(share, bool) or not isinstance(share, numbers.Real) or not 0 <= float(share) <= 1:
        raise ArgumentError(
            f"activation_memory must be a number from 0 to 1, but got {brief(share)}. It is the share of saved "
            "activations to keep; try 0.5."
        )
    return float(share)


def parse_recipe(fp8: object) -> str | None:
    if isinstance(fp8, bool) or fp8 is None:
        return RECIPES[0] if fp8 else None
    if not isinstance(fp8, str) or fp8 not in RECIPES:
        raise ArgumentError(
            f'fp8 must be True, False, "tensorwise" or "rowwise", but got {brief(fp8)}. True is "tensorwise", the '
            'faster; "rowwise" copes better with outliers.'
        )
    return fp8


def _check_combination(options: Options) -> None:
    if options.fp8 and options.level == "O0":
        raise ArgumentError('fp8 needs a half level, but got "O0", which is fp32. Use "O1" or "O2", or leave fp8 out.')
    for name in ("fp8", "skip_padding"):
        if getattr(options, name) and not options.capture:
            raise ArgumentError(f"{name} needs graphs, but got capture=False. Drop one of them.")
    if options.activation_memory < 1 and not options.capture:
        raise ArgumentError(
            f"activation_memory needs graphs, but got {options.activation_memory} with capture=False. Drop one of them."
        )
    obstacles = {
        "capture=False": not options.capture,
        'the level "O0"': options.level == "O0",
        "that pass in disable_passes": FUSED_HEAD in options.disable_passes,
    }
    for obstacle in (name for name, holds in obstacles.items() if holds and options.lazy_logits):
        raise ArgumentError(f"lazy_logits needs the pass {FUSED_HEAD}, but got {obstacle}. Drop one of them.")
