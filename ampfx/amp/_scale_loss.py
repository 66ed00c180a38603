"""`amp.scale_loss`, and the step hook that skips an optimizer's next step after an overflow."""

from __future__ import annotations

import contextlib
import dataclasses
import types
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from ampfx._errors import ArgumentError, ArgumentTypeError, brief
from ampfx._torch.modules import count_as_stepped, runs_step_hooks
from ampfx._torch.tensors import sparse_values
from ampfx.amp._state import STATE
from ampfx.optim._cuda_graphs import refuse_capture
from ampfx.optim._fp32_shadow import shadow_of
from ampfx.optim._leaves import leaves_of
from ampfx.optim._optimizer_hooks import STEP_GUARD, has_step_guard, step_in_fp32
from ampfx.optim._optimizer_state import check_optimizer, params_of, with_wrapped
from ampfx.rules._modes import outside_any_scope

_NORMAL = (
    "This is normal: the loss scale starts high, and is halved until the gradients fit. It is raised again every 2,000 "
    "clean steps, so expect this line now and then. Only many in a row are a fault, which ampfx.diagnose can find."
)


@dataclasses.dataclass
class _Pending:
    """What the backward passes since an optimizer's last step have decided about its next one."""

    skips: bool = False
    unchecked: int | None = None
    """The loss whose check was put off."""


_PENDING: weakref.WeakKeyDictionary[Any, _Pending] = weakref.WeakKeyDictionary()


def as_optimizers(optimizers: Any) -> list[Any]:
    found = list(optimizers) if isinstance(optimizers, (list, tuple)) else [optimizers]
    for optimizer in found:
        check_optimizer(optimizer)
        if not _hookable(optimizer):
            raise ArgumentTypeError(
                f"amp skips a step through torch's step hooks, but {brief(optimizer)} runs none. Pass a "
                "torch.optim.Optimizer, or an object that holds one as an attribute."
            )
    return found


def _hookable(optimizer: Any) -> list[Any]:
    """The optimizer, and those that it wraps."""
    return [each for each in with_wrapped(optimizer, set()) if runs_step_hooks(each)]


def attach(optimizers: list[Any], *, anew: bool = False) -> None:
    for optimizer in optimizers:
        for each in _hookable(optimizer):
            if each not in _PENDING:
                each.register_step_pre_hook(_before_step)
            if anew or each not in _PENDING:
                _PENDING[each] = _Pending()
        STATE.scaler.attach(optimizer)  # Its hook must follow ours.


@contextlib.contextmanager
def scale_loss(
    loss: torch.Tensor,
    optimizers: Any,
    loss_id: int = 0,
    model: torch.nn.Module | None = None,
    delay_unscale: bool = False,
    delay_overflow_check: bool = False,
) -> Iterator[torch.Tensor]:
    """Yield the scaled loss. When the block ends, the gradients are true, and the scale is adjusted.

    After an overflow, the next `step()` of each of these optimizers does nothing. `delay_unscale` puts all that off to
    a later block, and `delay_overflow_check` all but the unscaling. Each `loss_id` has its own scale.
    """
    if not STATE.is_enabled("scale_loss"):
        yield loss
        return
    if not isinstance(loss, torch.Tensor):
        raise ArgumentTypeError(f"The loss must be a tensor, but got {brief(loss)}. Pass the scalar itself.")
    if not isinstance(loss_id, int) or not 0 <= loss_id < len(STATE.loss_scalers):
        raise ArgumentError(
            f"loss_id must be below num_losses, which is {len(STATE.loss_scalers)}, but got {brief(loss_id)}. Pass "
            "num_losses to amp.initialize."
        )
    named, scaler = as_optimizers(optimizers), STATE.scaler
    scaled = _begin(loss, named, loss_id)
    leaves = leaves_of([loss]).leaves if scaler._is_scaling() and not delay_unscale else []
    try:
        yield scaled
    finally:
        for each in (each for optimizer in named for each in _hookable(optimizer)):
            _PENDING[each].unchecked = loss_id
        for optimizer in named:
            _guard_next_step(optimizer)
    if not delay_unscale:
        # Without a reduction, only this rank would see its overflow. The next reduction shows it to all.
        if not (delay_overflow_check or scaler._is_accumulating_locally()):
            _check(named, loss_id)
        scaler._unscale_all(leaves)


@outside_any_scope
def _begin(loss: torch.Tensor, optimizers: list[Any], loss_id: int) -> torch.Tensor:
    refuse_capture("amp.scale_loss waits for the device")
    attach(optimizers)
    # An earlier loss's overflow has done its work. Left in the gradients, it would count against this loss too.
    for optimizer in [optimizer for optimizer, pending in _PENDING.items() if pending.skips]:
        for grad in (param.grad for param in params_of(optimizer) if param.grad is not None):
            values = sparse_values(grad) if grad.is_sparse else grad
            values.detach().zero_()
    scale = STATE.loss_scalers[loss_id].loss_scale()
    if scale != STATE.scaler.get_scale():
        STATE.scaler.update(scale)
    return STATE.scaler.scale(loss)  # type: ignore[no-any-return]


@outside_any_scope
def _check(optimizers: list[Any], loss_id: int) -> None:
    """Unscale these optimizers' gradients, and act on what is found."""
    overflowed = STATE.scaler._found_inf(optimizers)
    for each in (each for optimizer in optimizers for each in _hookable(optimizer)):
        _PENDING[each] = _Pending(skips=_PENDING[each].skips or overflowed)
    own = STATE.loss_scalers[loss_id]
    own.adjust(overflowed=overflowed)
    if overflowed:
        STATE.say(f"Gradient overflow.  Skipping step, loss scaler {loss_id} reducing loss scale to {own.loss_scale()}")
        if not STATE.has_overflowed:
            STATE.say(_NORMAL if own.dynamic else 'The scale is fixed. If this keeps coming, use loss_scale="dynamic".')
        STATE.has_overflowed = True


def _guard_next_step(optimizer: Any) -> None:
    """A hook cannot keep a step from running, and even without weights many count it. So this stands in for it once."""
    own = getattr(optimizer, "__dict__", None)
    if own is None or has_step_guard(optimizer):
        return
    before, unguarded = own.get("step"), optimizer.step

    @outside_any_scope
    def step_unless_skipped(self: Any, *args: Any, **kwargs: Any) -> Any:
        if own.get("step") is guard:  # Or else a scheduler has wrapped it meanwhile.
            own.pop("step") if before is None else own.update(step=before)
        hookable = _hookable(optimizer)
        skips = [_takes_skip(each) for each in hookable]
        if not any(skips):
            return unguarded(*args, **kwargs) if "step" in own else step_in_fp32(optimizer, *args, **kwargs)
        for each in hookable:
            count_as_stepped(each)
        return None

    vars(step_unless_skipped)[STEP_GUARD] = True
    guard = own["step"] = types.MethodType(step_unless_skipped, optimizer)


def _takes_skip(optimizer: Any) -> bool:
    if optimizer not in _PENDING:  # It is the fp32 shadow of one whose step has been allowed.
        return False
    unchecked = _PENDING[optimizer].unchecked
    if unchecked is not None and unchecked < len(STATE.loss_scalers):
        _check([optimizer], unchecked)
        STATE.scaler._unscale_all(())
    skips = _PENDING[optimizer].skips
    _PENDING[optimizer] = _Pending()
    return skips


@outside_any_scope
def _before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
    """For a step that the guard has not seen. To skip, hand it a shadow of the optimizer that has no weights."""
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if callable(closure):  # Its backward is yet to come, and torch's optimizers pass over a weight with no gradient.

        def checked() -> Any:
            loss = closure()
            if _takes_skip(optimizer):
                for param in params_of(optimizer):
                    param.grad = None
            return loss

        return ((args[0], checked, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": checked})
    if not _takes_skip(optimizer):
        return None
    idle = shadow_of(optimizer, param_groups=[{**group, "params": []} for group in optimizer.param_groups])
    return (idle, *args[1:]), kwargs


def master_params(optimizer: Any) -> Iterator[torch.Tensor]:
    """The parameters to clip. They are the model's own, whose gradients are true."""
    check_optimizer(optimizer)
    return iter(params_of(optimizer))
