"""What the scope does while Dynamo traces through it.

Each listed op goes into the graph as `scoped_call(token, ...)`, which Dynamo runs on fake tensors without tracing it.
So `x.dtype` folds to the dtype that the lists give, and tracing stays cheap. `unwrap` then turns the graph back into
the user's own ops, for the passes. In another tracer's graph the calls stay, and apply the lists when they run.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import threading
import time
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import torch
from torch.fx import GraphModule

from ampfx._dtypes import CASTABLE, FP32, HALF, fit
from ampfx._sources import Source, users_line
from ampfx._torch.dynamo import (
    allow_side_effects,
    constant_folded,
    graph_break,
    traced_frames,
    traced_place,
    traced_stack,
    traced_through_compile,
    tracing_custom_function,
)
from ampfx._torch.modes import (
    function_modes,
    pop_function_mode,
    push_function_mode,
)
from ampfx._torch.ops import HigherOrderOperator, flex_attention_op
from ampfx._torch.side_effects import changed_variables, changes, only_new_objects_differ
from ampfx.capture._eager_rules import EagerRules
from ampfx.capture._leaves import mark_leaf
from ampfx.capture._reasons import CHECKPOINT_WITH_SIDE_EFFECT
from ampfx.passes._node_info import add_info, all_graphs, call_target
from ampfx.rules import _lists
from ampfx.rules._catalog import UNCAST, Kind, op_of
from ampfx.rules._limits import asks_finfo
from ampfx.rules._marks import Feeds, FeedsByAutograd
from ampfx.rules._modes import author_key, only_scope
from ampfx.rules._operands import Args, Kwargs
from ampfx.rules._policy import Policy, policy_of

Route = Literal[
    "as it is", "scoped", "factory", "write", "write cast", "higher order", "flex", "type", "new leaf", "method", "end"
]
"""How to trace a call. Dynamo guards on a named constant each time that it meets one, and on a literal never."""
_MANY_ROUNDS, _MOST_REPEATED_OPS = 32, 800
OWN_COMPILE = "it is left to the model's own torch.compile"

_TOKENS: dict[tuple[Any, int], int] = {}
_CALLS: list[tuple[Any, int]] = []
_THREAD = threading.local()


class CaptureLimitError(Exception):
    """Raised to stop a capture that has grown too large or too slow, or that cannot end at a graph break."""


class Limits(NamedTuple):
    """The bounds of one capture."""

    most_ops: int
    deadline: float
    """In the thread's own processor time, which a busy machine or a suspended job does not use up."""
    why_late: str
    loops: set[Source]
    """The model's lines that have been found in a long loop."""


@dataclasses.dataclass
class Capture:
    """One running capture of ours."""

    policy: Policy
    module: torch.nn.Module
    """The module whose method is being traced."""
    limits: Limits
    own_compiles: dict[Any, None] | None
    """Collects what is left to the model's own `torch.compile`. None if Inductor is to compile it all anyway."""
    failed_passes: dict[str, str]
    """The optional passes that crashed in an earlier try, each with its warning."""
    feeds: Feeds
    """Those of the call that is being captured."""
    is_root: bool = False
    """The module is the one that was transformed, and the user has called it."""
    is_method: bool = False
    """The frame is the module's method, or the rest of it after a break, and no function that it calls."""
    is_in_loop: bool = False
    """A method such as `generate` has called it."""
    needs_leaves: bool = False
    """An earlier try has found that a `requires_grad_()` matters."""
    near_finfo: set[Source] = dataclasses.field(default_factory=set)
    """The lines of the ops that were traced below a function that calls `torch.finfo`."""
    checkpoints: list[dict[Any, Any]] = dataclasses.field(default_factory=list)
    """For each that Dynamo is inside, the changes to objects before it."""
    ops: int = 0
    visits: collections.Counter[Any] = dataclasses.field(default_factory=collections.Counter)
    """How often each op has been traced, by its module and the place in each frame."""
    traced_at: float | None = None
    """When the passes were done."""
    exceeded: str | None = None
    stack: list[Any] = dataclasses.field(default_factory=list)
    rules: EagerRules = dataclasses.field(default_factory=lambda: EagerRules(Feeds(), in_graph=True))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        before, _THREAD.capture = running_capture(), self
        try:
            yield
        finally:
            _THREAD.capture = before

    def start_again(self) -> None:
        self.ops, self.exceeded = 0, None
        self.visits.clear()

    def count_op(self) -> None:
        self.ops += 1
        if self.ops > self.limits.most_ops:
            self.exceeded = f"it unrolls past {self.limits.most_ops:,} ops"
        elif time.thread_time() > self.limits.deadline:
            self.exceeded = self.limits.why_late
        if self.exceeded:
            self.stack = traced_stack()
            raise CaptureLimitError(self.exceeded)

    def is_in_long_loop(self) -> bool:
        """Whether the op that is being traced has come round too often, as in a loop over tiles or time steps."""
        place = traced_place()
        self.visits[place] += 1
        if self.visits[place] == 1:
            return False
        line = traced_line()
        if self.visits[place] > _MANY_ROUNDS and self.visits.total() - len(self.visits) > _MOST_REPEATED_OPS:
            self.limits.loops.add(line)
        return line in self.limits.loops


def running_capture() -> Capture | None:
    return getattr(_THREAD, "capture", None)


def traced_line() -> Source:
    """As a node would give it. Dynamo leaves code that came from `exec` out of a node's stack."""
    frames = (frame for frame in reversed(traced_stack()) if frame.filename != "<string>")
    return users_line(Source(frame.filename, frame.lineno) for frame in frames)


@constant_folded
def leaves_to_its_compiler(compiled: Any) -> bool:
    """Whether to end the graph at code that has its own `torch.compile`, which Dynamo would trace through and undo."""
    capture = running_capture()
    if capture is None or capture.own_compiles is None:
        return False
    capture.own_compiles[compiled] = None
    return True


def is_left_to_own_compile() -> bool:
    """Whether the code that is being traced will end the graph for that reason."""
    return _THREAD.capture.own_compiles is not None and traced_through_compile() is not None


@constant_folded
def _flex_dtype(key: int) -> torch.dtype:
    """FlexAttention is attention like any other, and its kernel wants one dtype."""
    policy = policy_of(key)
    return FP32 if policy.fp32_reason or "scaled_dot_product_attention" in policy.deny else policy.half


@constant_folded
def _route(
    function: Any, key: int, depth: int, writes: bool, true_at: int, types: tuple[type, ...]
) -> tuple[Route, Any]:
    """The route, and a token or why the graph ends. `true_at` is the last argument's place if it is True, else -1."""
    capture, op = running_capture(), op_of(function)
    if capture is not None:
        # Dynamo would freeze the Function's backward, and lose its second derivative.
        if tracing_custom_function():
            return "end", "it is a custom autograd Function"
        if (compiled := traced_through_compile()) is not None and leaves_to_its_compiler(compiled.target):
            if not compiled.survives_break:
                capture.exceeded = "it calls code that has its own torch.compile"
                raise CaptureLimitError(capture.exceeded)
            return "end", OWN_COMPILE
        if function is torch.Tensor.requires_grad_:
            return "new leaf", capture.policy.skip_padding and not capture.needs_leaves
        if op.kind not in UNCAST:
            capture.count_op()
            if asks_finfo(frame.f_code for frame in traced_frames()):
                capture.near_finfo.add(traced_line())
            if capture.is_in_long_loop():
                return "end", "it is in a long loop, which a graph would unroll"
    if function is flex_attention_op:
        return "flex", author_key(key, depth)
    if isinstance(function, HigherOrderOperator) or function is torch.utils.checkpoint.checkpoint:
        return "higher order", 0
    subclass = any(kind not in (torch.Tensor, torch.nn.Parameter) for kind in types)
    if function is torch.Tensor.unflatten and not subclass:  # torch 2.11 would trace its Python, and fail at super().
        return "method", op.name
    if op.kind in (*UNCAST, Kind.BACKWARD) or op.name == "getitem" or subclass:
        return "as it is", 0
    if op.in_place or writes or op.inplace_at == true_at:  # Dynamo must see a write for itself.
        if op.name in _lists.PROMOTES_ITSELF and not writes:
            return "as it is", 0
        return ("write cast" if capture is None else "write"), 0
    call = function, author_key(key, depth)
    if call not in _TOKENS:  # Dynamo holds its own lock while it traces.
        _TOKENS[call] = len(_CALLS)
        _CALLS.append(call)
    return ("factory" if op.kind is Kind.FACTORY else "type" if op.name == "type" else "scoped"), _TOKENS[call]


@torch.compiler.allow_in_graph
def scoped_call(token: int, /, *args: Any, **kwargs: Any) -> Any:
    function, key = _CALLS[token]
    capture, policy, op = running_capture(), policy_of(key), op_of(function)
    rules = EagerRules(FeedsByAutograd()) if capture is None else capture.rules
    with only_scope(None):
        return rules.run(policy, rules.decide(policy, op, function, args, kwargs), op, function, args, kwargs)


@torch.compiler.allow_in_graph
def provisional_cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    with only_scope(None):
        return tensor.to(dtype)


_fit = constant_folded(lambda dtype, value: fit(dtype, value))


def trace_call(scope: Any, function: Any, types: tuple[type, ...], args: Args, kwargs: Kwargs) -> Any:
    """Dynamo traces this for every torch call, so it is kept short."""
    writes = (kwargs.get("out") is not None or kwargs.get("inplace") is True) if kwargs else False
    route, token = _route(
        function, scope.key, scope.depth, writes, len(args) - 1 if args and args[-1] is True else -1, types
    )
    if route == "as it is":
        return function(*args, **kwargs)
    # Another mode, such as a default device, must see a factory call.
    if route == "scoped" or (route == "factory" and not function_modes()):
        return scoped_call(token, *args, **kwargs)
    if route == "method":
        return getattr(args[0], token)(*args[1:], **kwargs)
    if route == "new leaf":
        # Dynamo would end the graph here too, but only after it has traced all the rest, in each function around it.
        if not args[0].requires_grad:
            if token and torch.is_grad_enabled() and args[1:] in ((), (True,)) and not kwargs:
                mark_leaf(args[0])
                return args[0]
            graph_break(msg="it makes a tensor require a gradient")
        return function(*args, **kwargs)
    if route == "type":  # `x.type()` and `x.type(torch.FloatTensor)` cannot be written into a graph as they are.
        return scoped_call(token, *args, **kwargs) if isinstance(args[-1], torch.dtype) else function(*args, **kwargs)
    if route == "higher order" and function is torch.utils.checkpoint.checkpoint and args:  # It may pass modules on.
        args = (_in_scope(scope, _with_undone_side_effects(args[0]) if _is_capturing() else args[0]), *args[1:])
    elif route == "higher order":
        args = tuple([_in_scope(scope, value) if callable(value) else value for value in args])
    elif route == "flex":  # Its mods stay out of the scope: the kernel computes them in fp32.
        args = (*[each.to(_flex_dtype(token)) if each.dtype in CASTABLE else each for each in args[:3]], *args[3:])
    elif route == "end":
        graph_break(msg=token)
    elif route != "factory":
        out = kwargs.get("out")
        target = args[0] if out is None else out
        if isinstance(target, torch.Tensor) and target.dtype in CASTABLE:
            args = tuple([_written(value, target.dtype, route == "write cast") for value in args])
            kwargs = {name: _written(value, target.dtype, route == "write cast") for name, value in kwargs.items()}
    return function(*args, **kwargs)


def _in_scope(scope: Any, body: Any) -> Any:
    """A mode is off inside the call that it handles, and so in the body of a checkpoint or a `torch.cond`."""

    def run(*args: Any, **kwargs: Any) -> Any:
        allow_side_effects(_push, scope)
        result = body(*args, **kwargs)
        allow_side_effects(_pop)
        return result

    return run


_is_capturing = constant_folded(lambda: running_capture() is not None)
_mark_side_effects = constant_folded(lambda: _THREAD.capture.checkpoints.append(changes(changed_variables())))
_side_effects_are_undone = constant_folded(lambda: only_new_objects_differ(_THREAD.capture.checkpoints.pop()))


def _with_undone_side_effects(body: Any) -> Any:
    """Dynamo lets a checkpoint change no object. One that is changed back, as a context variable is, does no harm."""

    def run(*args: Any, **kwargs: Any) -> Any:
        _mark_side_effects()
        result = allow_side_effects(body, *args, **kwargs)
        if not _side_effects_are_undone():
            graph_break(msg=CHECKPOINT_WITH_SIDE_EFFECT)
        return result

    return run


def _push(scope: Any) -> None:
    push_function_mode(scope)


def _pop() -> None:
    pop_function_mode()


def _written(value: Any, dtype: torch.dtype, fits_constants: bool) -> Any:
    if isinstance(value, torch.Tensor):
        return provisional_cast(value, dtype) if value.dtype != dtype and value.dtype in CASTABLE else value
    return _fit(dtype, value) if fits_constants and dtype in HALF and type(value) is float else value


def unwrap(graph: GraphModule, policy: Policy) -> None:
    """Turn a traced graph into the user's own ops, and give each node its `NodeInfo`."""
    for part in all_graphs(graph):
        for node in list(part.graph.nodes):
            if node.target is provisional_cast:
                node.replace_all_uses_with(node.args[0])
                part.graph.erase_node(node)
            elif node.target is scoped_call:
                function, key = _CALLS[node.args[0]]
                name = op_of(function).name.replace("::", "_")
                with part.graph.inserting_before(node):
                    plain = part.graph.create_node(*call_target(function), node.args[1:], node.kwargs, name=name)
                plain.meta = node.meta
                node.replace_all_uses_with(plain)
                part.graph.erase_node(node)
                add_info(plain, policy_of(key))
            else:
                add_info(node, policy)
