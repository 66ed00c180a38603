"""What one outermost call of a model did: enough to warn of, and for `explain` all of it."""

from __future__ import annotations

import contextvars
import dataclasses
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch.fx import GraphModule

from ampfx._dtypes import CASTABLE, FP32, HALF
from ampfx._errors import Notices
from ampfx._sources import Source, running_line
from ampfx._torch.autograd import next_node_number
from ampfx._torch.tensors import size_hint, tree_leaves
from ampfx.capture._saved_activations import GraphRun
from ampfx.passes.linear._lower_to_fp8 import NARROWEST
from ampfx.rules import _lists
from ampfx.rules._apply import promotes_itself
from ampfx.rules._catalog import Kind, Op
from ampfx.rules._decide import Decision, lacks_kernel, writes_integers
from ampfx.rules._extensions import is_castable
from ampfx.rules._marks import Feed, evident_feed
from ampfx.rules._modes import AUTHORS_FUNCTION, AUTHORS_REGION
from ampfx.rules._operands import Args, Kwargs, destination, tensors_in
from ampfx.rules._policy import Policy

OUTER_TRACER = "an outer torch.compile or another tracer runs the model"
OUTER_TRACER_WARNING = (
    "under an outer torch.compile with fullgraph=True, or another tracer, this model gets the op lists but not the "
    "passes that protect fragile maths. For both, use torch.compile without fullgraph."
)
_LARGE = 1 << 20  # Elements.
_FP8_UNUSED = (
    "fp8 has had no effect on this call: no layer qualifies. It takes linear layers in a graph, with sides of at least "
    f"{NARROWEST:,}, apart from heads and routers. ampfx.explain gives each layer's reason."
)


class Capturer(Protocol):
    """What a call asks of its model's `CaptureManager`."""

    warnings: dict[str, str]

    def why_outside(self) -> str: ...


class RunningMethod(NamedTuple):
    """The innermost wrapped method that was entered outside a graph, and how it is being run."""

    module: torch.nn.Module | None = None
    original: torch.nn.Module | None = None
    """The module, or the one that DataParallel has made it a replica of."""
    is_capturing: bool = False
    """Dynamo is watching the frames below, or has been switched off in them."""
    manager: Capturer | None = None
    not_captured: str | None = None
    """Why the method was not given to Dynamo at all."""
    is_single_op: bool = False
    """The module is one of torch's single ops, in which a pass would see no more than the scope."""
    is_maintenance: bool = False
    """Neither it nor the methods around it are a forward or were given a tensor, as in the merge of an adapter."""


class UncapturedOp(NamedTuple):
    """An op that ran outside a graph."""

    module: torch.nn.Module | None
    op: Op
    decision: Decision
    casts: list[tuple[torch.Tensor, torch.dtype]]
    """Each operand that was cast, with its new dtype."""
    source: Source
    why: str


class Recorder(Protocol):
    """An observer that follows a call op by op, for `explain` and its kin."""

    padding_notes: list[str] | None
    """What `skip_padding` did, or would do. None if the observer must see each value in its padded shape."""

    def after_op(self, op: Op, ran: UncapturedOp | None, args: Args, kwargs: Kwargs, result: Any) -> None:
        """`ran` is None for an op that the lists say nothing of, such as a view."""

    def run_graph(
        self, graph: GraphModule, module: torch.nn.Module | None, args: Sequence[Any], share_kept: float
    ) -> Any: ...


RECORDING: contextvars.ContextVar[Recorder | None] = contextvars.ContextVar("ampfx", default=None)


def uncaptured_op(
    module: torch.nn.Module | None, op: Op, decision: Decision, args: Args, kwargs: Kwargs, why: str
) -> UncapturedOp:
    tensors, casts = tensors_in(args, kwargs), []
    promotes = (decision.dtype is FP32 and promotes_itself(op, tensors)) or (
        destination(op, args, kwargs) is not None and op.name in _lists.PROMOTES_ITSELF
    )
    if decision.signature is not None:
        given = filter(is_castable, tree_leaves((args, kwargs)))
        pairs = zip(given, decision.signature.operands, strict=False)
        casts = [
            (value, dtype) for value, dtype in pairs if isinstance(value, torch.Tensor) and value.dtype is not dtype
        ]
    elif decision.dtype is not None and op.kind not in (Kind.CAST, Kind.FACTORY, Kind.LOOKUP) and not promotes:
        operands = tensors[:1] if op.kind is Kind.BATCHNORM else tensors
        casts = [
            (each, decision.dtype) for each in operands if each.dtype in CASTABLE and each.dtype is not decision.dtype
        ]
    return UncapturedOp(module, op, decision, casts, running_line(), why)


def signature_of(module: torch.nn.Module, method: str, args: Args, kwargs: Kwargs) -> tuple[Any, ...]:
    """What most often sends a call down other branches."""
    given = [name for name, value in (*enumerate(args), *kwargs.items()) if value is not None and value is not False]
    return type(module), method, frozenset(given), module.training


@dataclasses.dataclass
class Call:
    """The record of one outermost call of a model."""

    manager: Capturer
    notices: Notices
    minds_fallbacks: bool
    """A matmul outside a graph is worth a warning."""
    outer_unpack: Any
    """The saved-tensor hook around the model. A checkpoint there recomputes by calling the model again."""
    before_replay: Callable[[Sequence[Any]], None]
    """To be called with the inputs of a graph that the compiler runs as a CUDA graph."""
    signature: Any = None
    """What tells this call from those that may run other code."""
    root: torch.nn.Module | None = None
    """The transformed model, if this is a call of it and not of a part."""
    method: RunningMethod | None = None
    """The one that the user has called."""
    tensor_hooks: list[Any] = dataclasses.field(default_factory=list)
    """The hooks that were registered on activations, with None for a `retain_grad()`."""
    results: list[weakref.ref[torch.Tensor]] | None = None
    """In fp16, what graphs and ops have returned, on any of which a hook may be registered later."""
    first_number: int = dataclasses.field(default_factory=next_node_number)
    """That of its first autograd node."""
    graph_runs: list[GraphRun] = dataclasses.field(default_factory=list)
    matmuls_in_half: int = 0
    fused_heads: int = 0
    has_fp8: bool = False
    unasked_fp32: str | None = None
    """The reason that a matmul ran in fp32 although nobody asked for that."""
    large_fallback: str | None = None
    """The warning of a large op that ran in fp32 for want of a half kernel."""
    fallback: str | None = None
    """Where, and why, a matmul first ran outside a graph."""
    rounded_integers: Source | None = None
    """Where integers were first written into a half tensor that could not be widened."""

    def note_op(
        self, policy: Policy, op: Op, decision: Decision, method: RunningMethod, args: Args, kwargs: Kwargs
    ) -> None:
        if is_fallback(op, decision) and self.large_fallback is None:
            self.large_fallback = large_fallback(op, decision, tensors_in(args, kwargs), running_line())
        if op.kind is Kind.ALLOW:
            self.matmuls_in_half += decision.dtype in HALF
            self.unasked_fp32 = self.unasked_fp32 or unasked_fp32(policy, op, decision)
            matters = decision.dtype in HALF and op.name not in _lists.RECURRENT and not method.is_single_op
            if matters and self.fallback is None and method.not_captured != OUTER_TRACER and self.minds_fallbacks:
                self.fallback = f"{running_line()} ({self.why_outside(method)})"

    def note_results(self, values: Iterable[Any]) -> None:
        if self.results is not None:
            self.results += [weakref.ref(each) for each in values if isinstance(each, torch.Tensor)]

    def note_write(self, op: Op, args: Args, kwargs: Kwargs) -> None:
        """For a write to a half tensor that could not be widened."""
        if self.rounded_integers is None and writes_integers(op, args, kwargs):
            self.rounded_integers = running_line()

    def why_outside(self, method: RunningMethod) -> str:
        return self.manager.why_outside() if method.is_capturing else method.not_captured or "it was not captured"

    def warn(self, is_whole_model: bool, asked_for_fp8: bool) -> None:
        """Warn of the fallbacks that the call met, after it has returned."""
        for topic, message in list(self.manager.warnings.items()):  # Another thread may be capturing.
            self.notices.once(topic, message)
        if self.fallback is not None:
            self.notices.once(
                "fallback",
                f"part of the model runs outside a graph, first at {self.fallback}. It trains in half as "
                "usual, but only a graph can protect all fragile maths. If that code has any, put it under "
                "ampfx.fp32(); otherwise there is nothing to do. ampfx.explain lists its ops.",
            )
        if self.large_fallback is not None:
            self.notices.once("large fp32", self.large_fallback)
        if self.rounded_integers is not None:
            self.notices.once(
                "integers",
                f"integers are written into a half tensor at {self.rounded_integers}, which cannot be widened, since "
                "other code holds its memory. bf16 rounds those above 256, and fp16 those above 2,048. Make that "
                "tensor with dtype=torch.float32.",
            )
        if asked_for_fp8 and self.root is not None and self.matmuls_in_half and not self.has_fp8:
            self.notices.once("fp8 unused", _FP8_UNUSED)
        if is_whole_model and self.unasked_fp32 is not None and not self.matmuls_in_half:
            self.notices.once(
                "fp32", f"no matmul or convolution of this model runs in half: {self.unasked_fp32}. See ampfx.explain."
            )


def unasked_fp32(policy: Policy, op: Op, decision: Decision) -> str | None:
    """The reason for a matmul in fp32, unless the user chose that through ampfx."""
    asked = op.name in policy.deny or policy.fp32_reason not in (None, AUTHORS_REGION, AUTHORS_FUNCTION)
    return None if decision.dtype in HALF or asked else decision.reason or "its operands are not fp32"


def is_fallback(op: Op, decision: Decision) -> bool:
    """Whether a call runs in fp32 for want of a half kernel or of a rule, and not to protect its numbers."""
    return decision.dtype is FP32 and (lacks_kernel(decision) or (op.is_extension and decision.reason == "in no list"))


def large_fallback(op: Op, decision: Decision, tensors: list[torch.Tensor], source: Source) -> str | None:
    """The warning for such a call, if it has an operand that is large and a weight."""
    weights = [each for each in tensors if evident_feed(each) is Feed.WEIGHTS]
    if max((size_hint(each.numel()) for each in weights), default=0) < _LARGE:
        return None
    advice = f'If its kernel takes half, pass allow=["{op.name}"]' if op.is_extension else "See ampfx.explain"
    return f"{op.name} at {source} runs in fp32, on a large weight: {decision.reason}. {advice}."
