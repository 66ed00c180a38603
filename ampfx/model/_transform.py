"""`transform` and `restore`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch.nn.parallel import DistributedDataParallel

from ampfx import _hardware
from ampfx._dtypes import FP16
from ampfx._errors import ArgumentError, ArgumentTypeError, UsageError, brief
from ampfx._torch.modules import unwrap_model
from ampfx.model._attach import attach, detach
from ampfx.model._keep_fp32 import fp32_modules
from ampfx.model._model_state import DDP_RULE, FSDP_REFUSAL, ModelState, ModuleState, state_of
from ampfx.model._options import resolve
from ampfx.model._weights import NewWeights
from ampfx.optim._ranks import is_sharded
from ampfx.optim._scaler import Scaler

_Model = TypeVar("_Model", bound=torch.nn.Module)


def transform(
    model: _Model,
    level: str | int = "O1",
    *,
    dtype: torch.dtype | str | None = None,
    keep_fp32: Iterable[str | type[torch.nn.Module]] = (),
    allow: Iterable[str | Callable[..., Any]] = (),
    deny: Iterable[str | Callable[..., Any]] = (),
    keep_batchnorm_fp32: bool | None = None,
    master_weights: bool | None = None,
    output_dtype: torch.dtype | None = torch.float32,
    scaler: Scaler | None = None,
    backend: str | Callable[..., Any] = "eager",
    capture: bool = True,
    disable_passes: Iterable[str] = (),
    lazy_logits: bool = False,
    activation_memory: float = 1.0,
    fp8: bool | str = False,
    skip_padding: bool = False,
) -> tuple[_Model, Scaler]:
    """Make `model` run in mixed precision, in place, and return it with its scaler.

    Parameter objects, state-dict keys and the model's class stay, so the optimizer may be made before or after.
    A second call starts again, with its own options alone. If it raises, the model is as it was.

    Args:
        model: Any module.
        level: "O0" is fp32. "O1" runs ops by the lists. "O2" also keeps activations in half from matmul to matmul.
            "O3" is half wherever a kernel exists, weights included.
        dtype: The half type. By default bf16, but fp16 on a GPU without native bf16.
        keep_fp32: Names, globs or types of modules whose weights and ops stay fp32.
        allow: Ops, as callables or names, to run in half in this model.
        deny: Ops to run in fp32 in this model.
        keep_batchnorm_fp32: Whether batchnorm's weights and statistics stay fp32. By default, except at O3.
        master_weights: Whether the parameters that train are fp32, as by default except at O3. If not, all are half,
            and `scaler.step` rounds them stochastically.
        output_dtype: The dtype of the floating tensors that the model returns; None leaves them as computed.
        scaler: A `Scaler` to use. By default the scale is dynamic for fp16 at O1 and O2, and 1 otherwise.
        backend: What runs the rewritten graphs: "eager", "inductor" or another torch.compile backend.
        capture: False gives the op lists alone, with no graphs and no start-up cost.
        disable_passes: Names of optional passes to leave out.
        lazy_logits: Whether logits that the model returns beside its loss are computed only when they are read.
        activation_memory: The share of saved activations to keep, from 0 to 1. Backward recomputes the others.
        fp8: Whether large linear layers multiply in FP8: True or "tensorwise", or "rowwise".
        skip_padding: Whether tokens that the attention mask hides from every query are left out. Results at those
            tokens are then unspecified, and a label or a gradient there is an error.
    """
    root = root_of(model, "transform")
    if isinstance(root, torch.jit.ScriptModule):
        raise ArgumentError(
            f"transform needs a model's Python code, but got the TorchScript module {root.original_name}. Pass the "
            "module from before torch.jit.script or torch.jit.trace."
        )
    if scaler is not None and not isinstance(scaler, Scaler):
        raise ArgumentTypeError(
            f"scaler must be an ampfx.Scaler or None, but got {brief(scaler)}. Make one with ampfx.Scaler(); it loads "
            "a GradScaler's state_dict()."
        )
    device = next((param.device for param in root.parameters()), torch.device("cpu"))
    options = resolve(
        device,
        level=level,
        dtype=dtype,
        allow=allow,
        deny=deny,
        keep_batchnorm_fp32=keep_batchnorm_fp32,
        master_weights=master_weights,
        output_dtype=output_dtype,
        backend=backend,
        capture=capture,
        disable_passes=disable_passes,
        lazy_logits=lazy_logits,
        activation_memory=activation_memory,
        fp8=fp8,
        skip_padding=skip_padding,
    )
    kept = fp32_modules(model, keep_fp32)
    if not options.master_weights and any(map(is_sharded, root.parameters())):
        raise UsageError(FSDP_REFUSAL)
    weights = NewWeights(root, options, kept)
    _refuse_under_ddp(model, weights, f"transform at {options.level}", "Call transform first, and then wrap the model.")
    model_state = ModelState(options, scaler or default_scaler(options.level, options.dtype))
    _warn(model_state, root, weights, device)  # Before any change: a warning may be set to raise.

    _detach(root)
    weights.write()
    model_state.has_changed_dtypes = bool(weights.changes)
    for module in root.modules():
        attach(ModuleState(module, model_state, kept.get(module), module is root))
    return model, model_state.scaler


def restore(model: _Model) -> _Model:
    """Make a transformed model the plain fp32 model again, in place, and return it."""
    root = root_of(model, "restore")
    if any(state_of(module) is not None for module in root.modules()):
        weights = NewWeights(root, None, {})
        _refuse_under_ddp(
            model, weights, "restore", "Restore a copy.deepcopy of the inner module, or delete the wrapper first."
        )
        _detach(root)
        weights.write()
    return model


def root_of(model: object, caller: str) -> torch.nn.Module:
    if not isinstance(model, torch.nn.Module):
        fix = "Pass the model itself; for several, call it for each."
        if isinstance(model, type) and issubclass(model, torch.nn.Module):
            fix = f"Build one first: {model.__name__}(...)."
        raise ArgumentTypeError(
            f"{caller} takes a torch.nn.Module, but got {type(model).__name__} {brief(model)}. {fix}"
        )
    return unwrap_model(model)


def default_scaler(level: str, dtype: torch.dtype) -> Scaler:
    return Scaler() if dtype is FP16 and level in ("O1", "O2") else Scaler(init_scale=1, dynamic=False)


def _detach(root: torch.nn.Module) -> None:
    for state in filter(None, map(state_of, root.modules())):
        detach(state)


def _refuse_under_ddp(model: torch.nn.Module, weights: NewWeights, action: str, fix: str) -> None:
    """A parameter whose dtype changes under DDP silently stops being synchronised.

    A wrapper leaves no sign on its module. One that is not given here and has not run yet is found at its first call.
    """
    changed = {id(tensor) for tensor, _ in weights.changes if isinstance(tensor, torch.nn.Parameter)}
    known = {state.model.replicas for state in map(state_of, model.modules()) if state is not None}
    wrappers = [*model.modules(), *(replicas.wrapper() for replicas in known if replicas is not None)]
    if any(
        isinstance(each, DistributedDataParallel) and not changed.isdisjoint(map(id, each.parameters()))
        for each in wrappers
    ):
        raise UsageError(f"{DDP_RULE}, but {action} would change this model's. {fix}")


def _warn(model_state: ModelState, root: torch.nn.Module, weights: NewWeights, device: torch.device) -> None:
    if not _hardware.may_move(device):  # Otherwise the first call will tell.
        model_state.warn_if_slow(device)
    if model_state.options.level == "O0":
        return
    notices = model_state.notices
    if weights.left_fp32:
        notices.once(
            "range",
            "these weights stay fp32; name their modules in keep_fp32 to keep their ops so too: "
            f"{', '.join(weights.left_fp32)}.",
        )
    doubles = [name for name, param in root.named_parameters() if param.dtype is torch.float64]
    if doubles:
        notices.once(
            "fp64", f"float64 weights, such as {doubles[0]}, and their ops stay float64. Call model.float() first."
        )
    scripts = [name for name, module in root.named_modules() if isinstance(module, torch.jit.ScriptModule)]
    if scripts:
        notices.once(
            "script", f"TorchScript modules, such as {scripts[0]}, stay in fp32: ampfx cannot reach their ops."
        )
