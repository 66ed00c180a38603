"""Gives one call its dtype and the reason for it, from what the call alone shows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ampfx._dtypes import CASTABLE, FP16, FP32, HALF, MOST_HALF_SUMS, WIDE_INTEGERS, holds, is_exact, short_name
from ampfx._torch.modes import transforms_ops
from ampfx._torch.tensors import base_of, size_hint
from ampfx.kernels.layers.convolution._faults import fault, geometry_of
from ampfx.rules import _lists
from ampfx.rules._catalog import DENY_FP16_REASONS, DENY_REASONS, UNCAST, Kind, Op
from ampfx.rules._extensions import Signature, signature_for
from ampfx.rules._operands import Args, Kwargs, Role, destination, map_operands, tensors_in
from ampfx.rules._policy import Policy
from ampfx.rules._probe import NoMemoryToTryError, has_kernel
from ampfx.rules._provenance import Operand, Origin


class Decision(NamedTuple):
    """The dtype that one call is to run in, and why."""

    dtype: torch.dtype | None
    """The dtype that the op runs in; None leaves the call as it is."""
    reason: str
    fp32_inside: bool = False
    """Compute in fp32 and round the result to `dtype`, because the device's half kernel loses digits."""
    signature: Signature | None = None
    """For an extension op, whose operands and results each have a dtype of their own."""
    copies: bool = False
    """A cast that is overruled must still give a new tensor, as it may have in the fp32 model."""


UNTOUCHED = Decision(None, "")
NO_PARAMETER = "no parameter feeds it: positions and data keep their bits"
SATURATES = "it saturates in half, and a loss or an output may read it"
LONG_SUM = "it is part of a long sum, which loses digits in half"

_PRODUCTS_IN_FP32 = {
    Origin.DATA: NO_PARAMETER,
    Origin.BY_HAND: "its author cast every operand to fp32",
    Origin.FILTER: "a product with a small constant gains little in half, and its signal keeps its bits",
    Origin.GEOMETRY: "a product with a tiny matrix gains nothing in half, and coordinates keep their bits",
    Origin.DATA_BIAS: "it adds data, such as a position bias, which half would round",
}
_NO_MEMORY = "there was no memory to try it in half"
_SUMMED_IN_FP32 = "follows its table; its gradient is summed in fp32"
_SCALAR_OPTIONS = ("other", "value", "min", "max", "alpha", "weight", "fill_value", "nan", "posinf", "neginf")
_PROVEN = (Kind.ALLOW, Kind.FOLLOW, Kind.PROMOTE)


def decide(
    policy: Policy,
    op: Op,
    function: Any,
    args: Args,
    kwargs: Kwargs,
    origin: Origin,
    *,
    pinned: str | None = None,
    in_graph: bool = False,
) -> Decision:
    """The decision for one call.

    `pinned` is a pass's reason for fp32. `in_graph` says that passes look ahead, so that a local rule need not guess.
    """
    if op.kind in UNCAST or op.kind is Kind.BACKWARD:
        return UNTOUCHED
    if op.kind is Kind.CAST or op.kind is Kind.FACTORY:
        return _requested_dtype(policy, op, args, kwargs, origin, pinned)
    tensors = tensors_in(args, kwargs)
    floats = [tensor for tensor in tensors if tensor.dtype in CASTABLE]
    if not floats:
        return UNTOUCHED
    if op.kind is Kind.VIEW:
        target = kwargs.get("dtype", args[-1])
        reads_bits = isinstance(target, torch.dtype) and target.itemsize != 2 and floats[0].dtype in HALF
        return Decision(FP32, "it reads the bits of an fp32 number") if reads_bits else UNTOUCHED
    if op.kind is Kind.LOOKUP:
        if origin is Origin.WEIGHTS and not (policy.fp32_reason or pinned or op.name in policy.deny):
            return Decision(policy.half, "its rows start the half activations; its gradient is summed in fp32", True)
        return _lookup(op, tensors, floats[0])
    if op.kind is Kind.BATCHNORM:
        return _batchnorm(policy, op, function, args, kwargs, floats[0], pinned)
    if op.arguments and op.name not in policy.deny:
        return _extension(policy, op, function, args, kwargs, pinned)
    written = destination(op, args, kwargs)
    if written is not None:
        dtype = tensors_in((written,), {})[0].dtype
        if dtype in CASTABLE and all(tensor.dtype is not torch.float64 for tensor in tensors):
            proven = dtype is FP32 or op.kind in _PROVEN or kwargs.get("out") is not None
            sums = dtype in HALF and not policy.everything_half and scatters_a_sum(op, args, kwargs)
            inside = sums or (not proven and _why_not_half(function, dtype, floats, args, kwargs) is not None)
            return Decision(dtype, "in-place write: the destination's dtype wins", inside)
        return Decision(FP32, "its destination is not an fp32 or half tensor")
    reason = policy.fp32_reason or pinned or _fp32_reason(policy, op, args, kwargs, tensors, floats)
    if reason is not None:
        return Decision(FP32, reason)
    if op.name in policy.allow or (policy.everything_half and not op.is_extension):
        decision = _half_if_possible(policy, op, function, args, kwargs, floats)
    else:
        decision = _by_list(policy, op, args, kwargs, tensors, floats, origin, in_graph)
    if decision.dtype in HALF and (geometry := geometry_of(op.name, args, kwargs)) is not None:
        is_compiled = policy.compiled or (not in_graph and transforms_ops())
        if risk := fault(geometry, layout_is_known=not is_compiled):
            return Decision(decision.dtype, f"computed in fp32: torch's half CPU kernel can be wrong for {risk}", True)
    return decision


def scatters_a_sum(op: Op, args: Args, kwargs: Kwargs) -> bool:
    """Whether an op may add any number of values to one element, one after another."""
    accumulates = op.name == "index_put" and (kwargs.get("accumulate") is True or (len(args) > 3 and args[3] is True))
    return accumulates or op.name in _lists.SCATTERS


def values_written(op: Op, args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
    """The tensors that a call copies or adds into its first argument."""
    if not op.in_place or op.name not in ("setitem", "copy", "add", "sub", "fill"):
        return []
    return tensors_in(args[2 if op.name == "setitem" else 1 :], kwargs)


def writes_integers(op: Op, args: Args, kwargs: Kwargs) -> bool:
    """Whether a call writes integers that half could round, such as class indices."""
    return any(value.dtype in WIDE_INTEGERS for value in values_written(op, args, kwargs))


def fragile_constant(half: torch.dtype, op: Op, args: Args, kwargs: Kwargs) -> str | None:
    """Why a constant in this call rules out the half type, if one does."""
    if op.kind not in (Kind.FOLLOW, Kind.PROMOTE, Kind.FACTORY) or op.name in _lists.DROPOUTS:
        return None
    if op.name in ("setitem", "index_fill"):  # Its other integers are places.
        args = args[2 + (op.name == "index_fill") :]
    for value in (*args, *[kwargs[name] for name in _SCALAR_OPTIONS if name in kwargs]) if kwargs else args:
        if type(value) is float or (type(value) is int and op.kind is not Kind.FOLLOW):
            is_rounded_index = (
                type(value) is int and op.name in _lists.FILLS and value > 0 and not is_exact(half, value)
            )
            if is_rounded_index or not holds(half, value):
                return f"{short_name(half)} cannot hold the constant {value:.8g}"
        elif half is FP16 and isinstance(value, torch.SymFloat):
            return "a constant that changes between calls may not fit fp16"
    return None


def result_is_narrowable(policy: Policy, op: Op, args: Args, kwargs: Kwargs, operands: Sequence[Operand]) -> bool:
    """Whether a call only assembles weights, so that its result is fp32 for no better reason than they are."""
    if not (op.keeps_numbers or op.kind in (Kind.LOOKUP, Kind.CAST) or op.name in _lists.ASSEMBLING):
        return False
    floats = [each for each in operands if getattr(each.value, "dtype", FP32).is_floating_point]
    if not (floats and all(each.is_narrowable and not each.is_widened for each in floats)):
        return False
    return not (policy.fp32_reason or op.name in policy.deny or fragile_constant(policy.half, op, args, kwargs))


def _fp32_reason(
    policy: Policy, op: Op, args: Args, kwargs: Kwargs, tensors: list[torch.Tensor], floats: list[torch.Tensor]
) -> str | None:
    """Reasons for fp32 that hold at every level."""
    if op.name in policy.deny:
        return "deny= names it"
    for tensor in tensors:
        if tensor.dtype is torch.float64 or tensor.dtype.is_complex:
            return f"it has a {short_name(tensor.dtype)} operand"
        if tensor.layout is not torch.strided and not tensor.is_nested:
            return "it has a sparse operand"
    if policy.everything_half or op.name in policy.allow or any(tensor.dtype in HALF for tensor in floats):
        return fragile_constant(policy.half, op, args, kwargs)
    return None


def _no_kernel(device: str, dtype: torch.dtype) -> str:
    return f"{device} has no {short_name(dtype)} kernel for it"


def lacks_kernel(decision: Decision) -> bool:
    """Whether a call runs in fp32 only because torch could not, or might not, run it in half."""
    reasons = "kernel for it", "sparse operand", _NO_MEMORY
    return decision.dtype is FP32 and decision.reason.endswith(reasons)


def _why_not_half(
    function: Any, half: torch.dtype, floats: list[torch.Tensor], args: Args, kwargs: Kwargs
) -> str | None:
    try:
        return None if has_kernel(function, half, floats, args, kwargs) else _no_kernel(floats[0].device.type, half)
    except NoMemoryToTryError:
        return _NO_MEMORY


def _extension(policy: Policy, op: Op, function: Any, args: Args, kwargs: Kwargs, pinned: str | None) -> Decision:
    """fp32 if the op takes it and nothing asks for half. A kernel that needs half gets it even in an fp32 region."""
    for_fp32 = policy.fp32_reason or pinned
    for_half = "allow= names it" if op.name in policy.allow else None if op.is_extension else "a low-level kernel"
    prefers_half = for_half is not None and for_fp32 is None
    try:
        signature = signature_for(op, function, policy.half, args, kwargs, prefers_half=prefers_half)
    except NoMemoryToTryError:
        return Decision(FP32, _NO_MEMORY)
    half = next((dtype for dtype in signature.operands if dtype in HALF), None)
    floats = [tensor for tensor in tensors_in(args, kwargs) if tensor.dtype in CASTABLE]
    if op.is_extension and signature.operands.count(FP32) == len(floats):  # Only an `out_dtype` can be half.
        half = None
    if half is not None:
        reason = for_half if prefers_half and for_half else "its kernel needs half"
        return Decision(half, reason, signature=signature)
    refused = _no_kernel(floats[0].device.type, policy.half) if op.is_extension else for_half
    return Decision(FP32, for_fp32 or (for_half and refused) or "in no list", signature=signature)


def _half_if_possible(
    policy: Policy, op: Op, function: Any, args: Args, kwargs: Kwargs, floats: list[torch.Tensor]
) -> Decision:
    device = floats[0].device.type
    if op.name in ("numpy", "__array__", "view_as_complex"):
        return Decision(FP32, _no_kernel(device, policy.half))
    if op.kind not in _PROVEN and (why := _why_not_half(function, policy.half, floats, args, kwargs)):
        return Decision(FP32, why)
    reason = "allow= names it" if op.name in policy.allow else "O3: half wherever a kernel exists"
    # These CPU kernels add up weight gradients in half: 55% wrong over 16,384 rows.
    return Decision(policy.half, reason, device == "cpu" and op.name in ("layer_norm", "embedding_bag"))


def _by_list(
    policy: Policy,
    op: Op,
    args: Args,
    kwargs: Kwargs,
    tensors: list[torch.Tensor],
    floats: list[torch.Tensor],
    origin: Origin,
    in_graph: bool,
) -> Decision:
    if op.kind is Kind.ALLOW:
        if origin is Origin.MODEL or (origin is Origin.DATA_BIAS and kwargs.get("beta") == 0):
            return Decision(policy.half, "allow list")
        return Decision(FP32, _PRODUCTS_IN_FP32[origin])
    if op.kind is Kind.DENY:
        return Decision(FP32, f"deny list: {DENY_REASONS[op.name]}")
    if op.name == "index_put" and scatters_a_sum(op, args, kwargs):
        return Decision(FP32, f"deny list: {DENY_REASONS['index_add']}")
    if op.kind is Kind.UNLISTED:
        return Decision(FP32, "in no list")
    fp16 = policy.half is FP16
    if fp16 and op.name in DENY_FP16_REASONS:
        return Decision(FP32, f"deny list: {DENY_FP16_REASONS[op.name]}")
    if origin is Origin.WEIGHTS:
        floats = [tensor for tensor in floats if tensor.dtype in HALF]
    if not fp16 and op.name in _lists.PROMOTES_ITSELF:
        # As in torch, a scalar tensor does not widen the rest. In fp16 it may be out of range.
        floats = [tensor for tensor in floats if tensor.ndim] or floats
    dtype = floats[0].dtype
    if any(tensor.dtype is not dtype for tensor in floats):
        return Decision(FP32, "promote: its inputs differ, so the widest wins")
    if dtype in HALF:
        if op.name in _lists.SATURATING and not in_graph:
            return Decision(FP32, SATURATES)
        if op.name in _lists.TAKES_INTEGERS and any(tensor.dtype in WIDE_INTEGERS for tensor in tensors):
            return Decision(FP32, "an integer operand may be a position or a count, which half would round")
        if _gathers_many_times(op, args, tensors):
            return Decision(dtype, _SUMMED_IN_FP32, True)
        if fp16 and op.name == "mul" and len(args) == 2 and args[0] is args[1]:
            return Decision(FP32, "a square can leave fp16's range")
    return Decision(dtype, "follows its input")


def _lookup(op: Op, tensors: list[torch.Tensor], table: torch.Tensor) -> Decision:
    """The gradient of a row that is read many times would be summed in half."""
    reads = max((size_hint(t.numel()) for t in tensors if t.dtype in (torch.int64, torch.int32)), default=0)
    if reads > MOST_HALF_SUMS and table.dtype in HALF and table.requires_grad:
        # Picking a few rows out of a large activation, such as logits, is not worth a copy of it.
        is_weight = op.name == "embedding" or isinstance(base_of(table), torch.nn.Parameter)
        if is_weight or reads > min(map(size_hint, table.shape), default=0):
            return Decision(table.dtype, _SUMMED_IN_FP32, True)
    return Decision(None, "follows its table") if op.name == "embedding" else UNTOUCHED


def _gathers_many_times(op: Op, args: Args, tensors: list[torch.Tensor]) -> bool:
    """On a GPU, the gradient of `gather` and `index_select` is summed with atomics in the input's dtype."""
    if op.name not in ("gather", "index_select") or len(args) < 2 or len(tensors) != 2 or not args[0].requires_grad:
        return False
    places = args[0].shape[args[1]] if op.name == "index_select" and args[0].ndim else args[0].numel()
    return size_hint(tensors[1].numel()) > MOST_HALF_SUMS * size_hint(places)


def _batchnorm(
    policy: Policy, op: Op, function: Any, args: Args, kwargs: Kwargs, first: torch.Tensor, pinned: str | None
) -> Decision:
    if statistics_dtype(policy, op, function, args, kwargs) in HALF:
        return Decision(statistics_dtype(policy, op, function, args, kwargs), "batchnorm with half statistics")
    reason = policy.fp32_reason or pinned
    if reason is not None:
        return Decision(FP32, reason)
    return Decision(first.dtype, "batchnorm: fp32 weights, statistics and arithmetic")


def statistics_dtype(policy: Policy, op: Op, function: Any, args: Args, kwargs: Kwargs) -> torch.dtype:
    """The dtype of a batchnorm's running statistics, which its weights must share."""
    found = []

    def note(value: Any, role: Role) -> Any:
        if role is Role.KEPT and isinstance(value, torch.Tensor):
            found.append(value.dtype)
        return value

    map_operands(op, function, args, kwargs, note)
    if found:
        return found[0]
    return FP32 if policy.batchnorm_fp32 or policy.fp32_reason else policy.half


def cast_target(op: Op, args: Args, kwargs: Kwargs) -> torch.dtype | None:
    """The dtype that a cast or a factory call asks for, by naming it or by a tensor that has it."""
    values = (*args, *kwargs.values())
    for value in values:
        if isinstance(value, torch.dtype):
            return value
    like = values[1:2] if op.kind is Kind.CAST else values[:1]
    if (op.kind is Kind.CAST or op.takes_shape) and like and isinstance(like[0], torch.Tensor):
        return like[0].dtype
    return {"float": FP32, "half": FP16, "bfloat16": torch.bfloat16}.get(op.name)


def names_half(args: Args, kwargs: Kwargs) -> bool:
    """Whether a cast is given a half dtype. Its author may have named it, and then counts on a copy."""
    return any(isinstance(value, torch.dtype) and value in HALF for value in (*args, *kwargs.values()))


def _requested_dtype(
    policy: Policy, op: Op, args: Args, kwargs: Kwargs, origin: Origin, pinned: str | None
) -> Decision:
    """`t.to(x.dtype)` and `arange(n, dtype=x.dtype)` meant fp32 when they were written; some must stay so.

    `t.to(torch.bfloat16)` is the same call, and so gets the same answer.
    """
    target = cast_target(op, args, kwargs)
    if target is not policy.half or target is FP32 or op.name in ("half", "bfloat16") or "out" in kwargs:
        return UNTOUCHED
    if op.kind is Kind.CAST:
        if args[0].dtype in (target, torch.bool):
            return UNTOUCHED
        reason = policy.fp32_reason or pinned
        if reason is None and origin is Origin.DATA and not policy.everything_half:
            reason = NO_PARAMETER
        return UNTOUCHED if reason is None else Decision(FP32, reason, copies=names_half(args, kwargs))
    reason = policy.fp32_reason or pinned or fragile_constant(target, op, args, kwargs)
    if reason is None and not policy.everything_half:
        value: Any = kwargs.get("fill_value", args[-1] if args else None)
        constant = ("full" in op.name or "tensor" in op.name) and type(value) in (int, float, bool)
        reason = None if constant and is_exact(target, float(value)) else NO_PARAMETER
    return UNTOUCHED if reason is None else Decision(FP32, reason)
