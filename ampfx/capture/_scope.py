"""The scope: a function mode that gives the op lists to code that no graph holds."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction

from ampfx._dtypes import HALF
from ampfx._sources import python_stack
from ampfx._torch.autograd import (
    forward_ad_enabled,
    in_function_forward,
    is_checkpoint_hook,
    next_node_number,
    node_number,
    top_saved_tensor_hooks,
)
from ampfx._torch.dynamo import is_compiled_code, never_captured
from ampfx._torch.modes import autocast_depth, running_function_asks_for_fp32
from ampfx._torch.tensors import base_of, tree_leaves
from ampfx.capture._call import Call, Recorder, RunningMethod, uncaptured_op
from ampfx.capture._eager_rules import EagerRules
from ampfx.capture._late_widening import UsersTensors, widen_in_place, writes_data
from ampfx.capture._traced import trace_call
from ampfx.optim._half_weights import record_of
from ampfx.rules._apply import EAGERLY
from ampfx.rules._catalog import UNCAST, Kind, Op, op_of
from ampfx.rules._limits import asks_finfo, has_limit, with_fp32_limits
from ampfx.rules._marks import Feeds
from ampfx.rules._modes import AUTHORS_FUNCTION, BaseScope, author_key, only_scope
from ampfx.rules._operands import tensors_in
from ampfx.rules._policy import Policy, fp32_key, policy_of

_MAKE_FLOATS = Kind.CAST, Kind.FACTORY, Kind.BACKWARD


class Resume(NamedTuple):
    """The state of a scope in a forward, with which a backward can enter it again."""

    key: int
    is_capturing: bool
    autocast_blocks: int
    """How many autocast blocks the model had entered."""
    feeds: Feeds
    users_own: UsersTensors | None

    def scope(self) -> Scope:
        scope = Scope(self.key, in_model=True, depth=-1)
        scope.method, scope.resumed = RunningMethod(is_capturing=self.is_capturing), self
        scope._feeds, scope.users_own = self.feeds, self.users_own
        return scope


class Scope(BaseScope):
    """The function mode that is active throughout a model's call. It casts the operands of each op that it sees."""

    # Defaults live on the class, which keeps the constructor cheap to run and to trace.
    method = RunningMethod()
    call: Call | None = None
    """None in a backward, under an outer compiler, and outside a model."""
    recorder: Recorder | None = None
    resumed: Resume | None = None
    """Set in a backward."""
    users_own: UsersTensors | None = None
    """Set in a call and in its backward, whose recomputation must widen the same tensors."""
    _feeds: Feeds | None = None
    _rules: EagerRules | None = None
    _graphs: set[object] | None = None
    _functions: dict[int, Resume] | None = None

    @never_captured
    def __init__(self, key: int, *, in_model: bool, depth: int) -> None:
        super().__init__()
        self.key = key
        """Of the policy in force. It stands apart from `method`, because Dynamo traces its changes and guards on it."""
        self.in_model = in_model
        """False for `ampfx.fp32()` around code outside any model."""
        self.depth = depth
        """How many autocast blocks surround the model; -1 until the first op of a backward."""

    @never_captured
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs is None:
            kwargs = {}
        if torch.compiler.is_dynamo_compiling():
            return trace_call(self, func, types, args, kwargs)
        op, recorder = op_of(func), self.recorder
        if op.kind in UNCAST or is_compiled_code(func, sys._getframe(1)):
            result = func(*args, **kwargs)
            if op.name in ("register_hook", "retain_grad") and self.call is not None:
                self.call.tensor_hooks.append(args[1] if len(args) > 1 else kwargs.get("hook"))
            if self._rules is not None:
                self._rules.note_writes(op, args, kwargs)
            if _may_be_float(result) if isinstance(result, torch.Tensor) else op.keeps_numbers:
                self.rules().follow(policy_of(self.key), op, args, kwargs, result)
                self._note_results(result)
            if recorder is not None:
                recorder.after_op(op, None, args, kwargs, result)
            return result
        if recorder is None and op.kind not in _MAKE_FLOATS and not any(map(_may_be_float, (*args, *kwargs.values()))):
            return func(*args, **kwargs)
        # Such as a checkpoint's own bookkeeping, which must not count as its first op.
        if op.kind is Kind.UNLISTED and not any(tensor.is_floating_point() for tensor in tensors_in(args, kwargs)):
            result = func(*args, **kwargs)
            self.rules().follow(policy_of(self.key), op, args, kwargs, result)  # Its operands may be complex.
            return result
        if op.kind is Kind.BACKWARD:
            self.hook_functions(tree_leaves(args[:1]))
            self.forget_casts()
            return func(*args, **kwargs)
        self.arrange_resumption()
        policy, rules = policy_of(self.policy_key()), self.rules()
        if has_limit(policy, args, kwargs):
            is_asked = asks_finfo(frame.f_code for frame in python_stack())
            args, kwargs = with_fp32_limits(policy.half, op, args, kwargs, is_asked, EAGERLY.call)
        if op.in_place and _protects_write(policy, op, args):
            self._prepare_write(op, args, kwargs)
        decision = rules.decide(policy, op, func, args, kwargs, is_maintenance=self.method.is_maintenance)
        if decision.dtype is not None:
            if self.call is not None:
                self.call.note_op(policy, op, decision, self.method, args, kwargs)
            if self.counts_uses():
                for tensor in tensors_in(args, kwargs):
                    if tensor.dtype in HALF and (record := record_of(weight := base_of(tensor))) is not None:
                        record.count_uses(weight, 1)
        result = rules.run(policy, decision, op, func, args, kwargs)
        self._note_results(result)
        if recorder is not None:
            why = "it is outside the model" if self.call is None else self.call.why_outside(self.method)
            recorder.after_op(
                op, uncaptured_op(self.method.module, op, decision, args, kwargs, why), args, kwargs, result
            )
        return result

    def _prepare_write(self, op: Op, args: Any, kwargs: Any) -> None:
        """Widen the half destination of an in-place op that writes data."""
        if self.users_own is None or not writes_data(self.feeds(), op, args, kwargs):
            return
        if not widen_in_place(self.feeds(), args[0], self.users_own) and self.call is not None:
            self.call.note_write(op, args, kwargs)

    def _note_results(self, result: Any) -> None:
        if self.call is not None and self.call.results is not None:
            self.call.note_results(result if isinstance(result, (tuple, list)) else (result,))

    @property
    def signature(self) -> Any:
        return None if self.call is None else self.call.signature

    def feeds(self) -> Feeds:
        self._feeds = self._feeds or Feeds()
        return self._feeds

    def rules(self) -> EagerRules:
        self._rules = self._rules or EagerRules(self.feeds())
        return self._rules

    def has_run(self, graph: object) -> bool:
        """Whether this call has asked of a graph before."""
        self._graphs = self._graphs or set()
        has_run = graph in self._graphs
        self._graphs.add(graph)
        return has_run

    def forget_casts(self) -> None:
        """A step may follow, whose kernels write to the weights unseen."""
        if self._rules is not None:
            self._rules.casts.forget()

    def note_read(self, values: Iterable[Any]) -> None:
        """A graph is about to read these."""
        if self._rules is not None and self._rules.sums.chains:
            self._rules.sums.note_read(values)

    def policy_key(self) -> int:
        """The key of the policy in force, with the requests for fp32 that the model's author has made."""
        return author_key(self._key_in_function(), self._outer_depth())

    def counts_uses(self) -> bool:
        """Whether a use of a weight now adds a term to its gradient. A recomputation's were counted in the forward."""
        return self.resumed is None and (torch.is_grad_enabled() or in_function_forward())

    def arrange_resumption(self) -> None:
        """See that a backward through this point enters the scope again. It may replace the saved-tensor hooks.

        A checkpoint's recomputation and a custom Function's backward run model code after the model has returned.
        """
        self._outer_depth()
        hooks = top_saved_tensor_hooks(False)
        if (
            hooks is not None
            and hooks[1] is not (self.call and self.call.outer_unpack)
            and is_checkpoint_hook(hooks[1])
        ):
            _recompute_in_scope(hooks[0], hooks[1], self._resume(self.key))
        if in_function_forward():
            self._functions = self._functions or {}
            number = next_node_number() - 1
            if number not in self._functions:
                self._functions[number] = self._resume(self._key_in_function())

    def _outer_depth(self) -> int:
        # A recomputation enters autocast blocks of its own before it reaches model code.
        if self.depth < 0 and self.resumed is not None:
            self.depth = autocast_depth() - self.resumed.autocast_blocks
        return self.depth

    def _key_in_function(self) -> int:
        # Forward-mode autograd is off inside a Function's forward and in inference mode, and is cheap to ask about.
        asks = not forward_ad_enabled() and running_function_asks_for_fp32()
        return fp32_key(self.key, AUTHORS_FUNCTION) if asks else self.key

    def _resume(self, key: int) -> Resume:
        if self._rules is not None:  # A recomputation counts terms from nothing, and must reach the same dtypes.
            self._rules.sums.chains.clear()
        return Resume(key, self.method.is_capturing, autocast_depth() - self.depth, self.feeds(), self.users_own)

    @property
    def saw_functions(self) -> bool:
        return bool(self._functions)

    def hook_functions(self, outputs: Iterable[Any]) -> None:
        """Have the custom Functions that this scope saw, and that lead to these tensors, run their backward in it."""
        functions = self._functions
        if not functions:
            return
        first = min(functions)
        stack = [
            output.grad_fn for output in outputs if isinstance(output, torch.Tensor) and output.grad_fn is not None
        ]
        seen = set(stack)
        while stack and functions:
            node = stack.pop()
            number = node_number(node)
            if isinstance(node, BackwardCFunction) and number in functions:
                resume = functions.pop(number)
                node.register_prehook(lambda grads, resume=resume: only_scope(resume.scope()).__enter__())
            if number >= first:
                fresh = {child for child, _ in node.next_functions if child is not None} - seen
                seen |= fresh
                stack += fresh


def _protects_write(policy: Policy, op: Op, args: Any) -> bool:
    is_half = bool(args) and isinstance(args[0], torch.Tensor) and args[0].dtype is policy.half
    return is_half and not (policy.everything_half or op.name in policy.allow or "protect_writes" in policy.disabled)


def _may_be_float(value: Any) -> bool:
    """An integer parameter counts: it may be a quantized weight."""
    if isinstance(value, torch.Tensor):
        return value.dtype.is_floating_point or value.dtype.is_complex or type(value) is not torch.Tensor
    return (
        any(map(_may_be_float, value)) if isinstance(value, (tuple, list)) else isinstance(value, (float, torch.dtype))
    )


def _recompute_in_scope(pack: Any, unpack: Any, resume: Resume) -> None:
    """Take the place of a checkpoint's saved-tensor hooks. The checkpoint pops ours when it ends."""

    def unpack_in_scope(saved: Any) -> Any:
        with only_scope(resume.scope()):
            return unpack(saved)

    hooks = torch.autograd.graph.saved_tensors_hooks(pack, unpack_in_scope)
    hooks.__exit__()
    hooks.__enter__()
