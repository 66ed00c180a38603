"""The scope: a function mode that gives the op lists to code that no graph holds."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction

from ampfx._dtypes import HALF
from ampfx._sources import running_line
from ampfx._torch.autograd import (
    forward_ad_enabled,
    in_function_forward,
    is_checkpoint_hook,
    next_node_number,
    node_number,
    pop_saved_tensor_hooks,
    push_saved_tensor_hooks,
    top_saved_tensor_hooks,
)
from ampfx._torch.dynamo import is_compiled_code, never_captured
from ampfx._torch.modes import autocast_depth, running_function_asks_for_fp32
from ampfx._torch.tensors import base_of, tree_leaves
from ampfx.capture._call import Call, Recorder, uncaptured_op
from ampfx.capture._eager_rules import EagerRules
from ampfx.capture._traced import trace_call
from ampfx.masters._master_weight import master_of
from ampfx.rules._catalog import Kind, op_of
from ampfx.rules._modes import AUTHORS_FUNCTION, BaseScope, author_key, only_scope
from ampfx.rules._operands import tensors_in
from ampfx.rules._policy import fp32_key, policy_of


def _running_text() -> str:
    return running_line().text


class Resume(NamedTuple):
    """What a backward needs to enter the scope again as its forward had it."""

    key: int
    capturing: bool
    autocast_blocks: int
    """How many autocast blocks the model had entered."""

    def scope(self) -> Scope:
        scope = Scope(self.key, in_model=True, depth=-1)
        scope.capturing, scope.blocks_at_first_op, scope.counts_uses = self.capturing, self.autocast_blocks, False
        return scope


class Scope(BaseScope):
    # Defaults live on the class, which keeps the constructor cheap to run and to trace.
    capturing = False
    """Dynamo is watching the frames below, or has been switched off in them."""
    manager: Any = None
    not_captured: str | None = None
    """Why the running method was not given to Dynamo at all."""
    single_op = False
    """The running module is one of torch's single ops, in which a pass would see no more than the scope."""
    counts_uses = True
    call: Call | None = None
    recorder: Recorder | None = None
    module: torch.nn.Module | None = None
    """The innermost module whose method was entered outside a graph."""
    outer_hooks: Any = None
    blocks_at_first_op = 0
    _rules: EagerRules | None = None
    _functions: dict[int, Resume] | None = None

    @never_captured
    def __init__(self, key: int, *, in_model: bool, depth: int) -> None:
        super().__init__()
        self.key = key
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
        op = op_of(func)
        if op.kind is Kind.INERT or is_compiled_code(func, sys._getframe().f_back):
            result = func(*args, **kwargs)
            if self.recorder is not None:
                self.recorder.after_op(op, None, args, kwargs, result)
            return result
        if op.kind is Kind.UNLISTED and not any(tensor.is_floating_point() for tensor in tensors_in(args, kwargs)):
            return func(
                *args, **kwargs
            )  # Such as a checkpoint's own bookkeeping, which must not count as its first op.
        if op.kind is Kind.BACKWARD:
            self.hook_functions(tree_leaves(args[:1]))
            return func(*args, **kwargs)
        policy = policy_of(self.look())
        rules = self._rules = self._rules or EagerRules(_running_text)
        decision = rules.decide(policy, op, func, args, kwargs)
        if decision.dtype is not None:
            if self.call is not None:
                self.call.note_op(policy, op, decision, self)
            if self.counts_uses and builds_gradients():
                for tensor in tensors_in(args, kwargs):
                    if tensor.dtype in HALF and (master := master_of(base_of(tensor))) is not None:
                        master.count_uses(1)
        result = rules.run(policy, decision, op, func, args, kwargs)
        if self.recorder is not None:
            self.recorder.after_op(op, uncaptured_op(op, decision, args, kwargs, self), args, kwargs, result)
        return result

    def look(self) -> int:
        """The key of the policy in force. On the way, make sure that a backward through this point has the scope.

        A checkpoint's recomputation and a custom Function's backward run model code after the model has returned.
        """
        if self.depth < 0:  # A recomputation enters autocast blocks of its own before it reaches model code.
            self.depth = autocast_depth() - self.blocks_at_first_op
        hooks = top_saved_tensor_hooks(False)
        if hooks is not None and hooks[1] is not self.outer_hooks and is_checkpoint_hook(hooks[1]):
            _recompute_in_scope(hooks[0], hooks[1], self._resume())
        key = self.key
        if not forward_ad_enabled():  # Inside a Function's forward, or in inference mode.
            if running_function_asks_for_fp32():
                key = fp32_key(key, AUTHORS_FUNCTION)
            if not torch.is_inference_mode_enabled():
                self._functions = self._functions or {}
                self._functions.setdefault(next_node_number() - 1, self._resume()._replace(key=key))
        return author_key(key, self.depth)

    def _resume(self) -> Resume:
        return Resume(self.key, self.capturing, autocast_depth() - self.depth)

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


def builds_gradients() -> bool:
    """Whether ops that run now will have a backward, at once or through a reentrant checkpoint."""
    return torch.is_grad_enabled() or in_function_forward()


def _recompute_in_scope(pack: Any, unpack: Any, resume: Resume) -> None:
    """Take the place of a checkpoint's saved-tensor hooks. The checkpoint pops ours when it ends."""

    def unpack_in_scope(saved: Any) -> Any:
        with only_scope(resume.scope()):
            return unpack(saved)

    pop_saved_tensor_hooks()
    push_saved_tensor_hooks(pack, unpack_in_scope)
