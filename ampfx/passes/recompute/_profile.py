"""A dry run of a graph, which finds what each node saves for backward and keeps none of it."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node
from torch.multiprocessing.reductions import StorageWeakRef

from ampfx._torch.fx import is_bookkeeping
from ampfx._torch.modes import isolated
from ampfx._torch.ops import flex_attention_op
from ampfx._torch.tensors import (
    local_part,
    size_hint,
    storage_id,
    tree_leaves,
    tree_map,
    value_hint,
    version_of,
    with_storage,
)
from ampfx.kernels.layers.packing._returned import refuse_gradients, returned
from ampfx.passes._aliases import hides_effects, is_written, writes_of, written_by
from ampfx.passes._flops import flops_of
from ampfx.passes._node_info import draws_numbers, info, is_opaque, planned
from ampfx.rules import _lists
from ampfx.rules._catalog import Kind

_FLOPS_PER_BYTE = 50  # A GPU does more in the time of moving one, but this also keeps recomputed matmuls few.
_LAUNCH = 1e4  # Flops.
_NEGLIGIBLE = 8  # An operand that is this many times smaller than the result.


@dataclasses.dataclass(eq=False)
class Memory:
    """One storage of the run."""

    size: int
    """0 for a weight, which is there whether or not it is saved."""
    last_write: int = -1
    """The place of the last node that wrote to it in place."""
    is_state: bool = False
    """It is a small input without a gradient, such as running statistics, of which a checkpoint can take a copy."""
    may_change: bool = False
    """It is an input or a buffer that backward does not read, so the caller is free to write to it before then."""
    can_be_copied: bool = True
    """The graph would do the same with a copy of it."""
    source: Memory | None = None
    """What a compiler keeps in its place: the one operand, no larger, from which a cheap op has made it."""


@dataclasses.dataclass
class NodeProfile:
    """What one node did in the run."""

    node: Node
    results: set[Memory] = dataclasses.field(default_factory=set)
    saved: set[Memory] = dataclasses.field(default_factory=set)
    written: set[Memory] = dataclasses.field(default_factory=set)
    cost: float = 0.0
    is_matmul: bool = False
    saves_before_work: bool = False
    """A checkpoint that ends with it stops before its kernel, as soon as it has all that was saved."""
    can_rerun: bool = False


def profile(graph: GraphModule, inputs: Sequence[Any], *, is_compiled: bool) -> list[NodeProfile]:
    """One for each node, in order. The inputs and the random state are left as they were."""
    placeholders = graph.graph.find_nodes(op="placeholder")
    devices = {each.device.index for each in inputs if isinstance(each, torch.Tensor) and each.is_cuda}
    run, grad_mode = _DryRun(graph, is_compiled), torch.is_grad_enabled()
    with (
        isolated(),
        torch.set_grad_enabled(grad_mode),
        torch.random.fork_rng(devices=sorted(devices)),
        torch.autograd.graph.saved_tensors_hooks(run.pack, lambda nothing: nothing),
    ):
        run.run(*[_stand_in(value, node) for value, node in zip(inputs, placeholders, strict=True)])
    run.env.clear()  # A result that nothing read is still there, and its autograd node holds the hook, and so the run.
    for memory in {memory for each in run.profiles for memory in each.saved}:
        memory.may_change = False
    for each in run.profiles if is_compiled else ():
        each.saved = {_kept_by_compiler(memory, for_matmul=each.is_matmul) for memory in each.saved}
    return run.profiles


def _kept_by_compiler(memory: Memory, *, for_matmul: bool) -> Memory:
    """A matmul's operand must be in memory anyway, so it is made again only if it is a widened copy."""
    while memory.source is not None and not (for_matmul and memory.source.size == memory.size):
        memory = memory.source
    return memory


def _stand_in(value: Any, node: Node) -> Any:
    """A hook that the graph registers, or a write, must not reach the real tensor."""
    if not isinstance(value, torch.Tensor):
        return value_hint(value) if isinstance(value, (torch.SymInt, torch.SymFloat)) else value
    alias = value.detach().requires_grad_(value.requires_grad)
    return alias.clone() if is_written(node) else alias


class _DryRun(Interpreter):
    """An fx interpreter that makes a `NodeProfile` of each node."""

    def __init__(self, graph: GraphModule, is_compiled: bool) -> None:
        super().__init__(graph)
        self._is_compiled = is_compiled
        self.extra_traceback = False
        self.profiles: list[NodeProfile] = []
        self._memories: dict[int, tuple[StorageWeakRef, Memory]] = {}

    def _memories_in(self, value: Any) -> set[Memory]:
        found = set()
        for leaf in tree_leaves(value):
            tensor = with_storage(local_part(leaf)) if isinstance(leaf, torch.Tensor) else None
            if tensor is not None:
                if storage_id(tensor) not in self._memories:  # The reference keeps its id from being used again.
                    storage = tensor.untyped_storage()
                    self._memories[storage_id(tensor)] = StorageWeakRef(storage), Memory(storage.nbytes())
                found.add(self._memories[storage_id(tensor)][1])
        return found

    def pack(self, tensor: torch.Tensor) -> None:
        self.profiles[-1].saved |= self._memories_in(tensor)

    def run_node(self, node: Node) -> Any:
        self.profiles.append(own := NodeProfile(node))
        operands = [
            each for each in tree_leaves(self.fetch_args_kwargs_from_env(node)) if isinstance(each, torch.Tensor)
        ]
        versions = list(map(version_of, operands))
        if is_opaque(node) and info(node).function is not flex_attention_op:  # It may do what must be done only once.
            result = tree_map(_zeros_for, planned(node))
        else:
            result = super().run_node(node)
        own.results = self._memories_in(result)
        if node.op == "placeholder":
            for memory in own.results:
                memory.is_state = result.ndim < 2 and not result.requires_grad
                memory.is_state &= not self._is_compiled or _is_only_updated(node)
                memory.may_change = not isinstance(planned(node), torch.nn.Parameter)
                memory.size *= memory.may_change
        elif node.op.startswith("call"):
            changed = [each for each, before in zip(operands, versions, strict=True) if version_of(each) != before]
            own.written = self._memories_in((changed, [self.env[each] for each in writes_of(node)]))
            for memory in own.written:
                memory.last_write = len(self.profiles) - 1
            self._estimate(own, operands, result)
        for memory in own.written if own.can_rerun else self._memories_in(operands):
            memory.can_be_copied = False
        return result

    def _estimate(self, own: NodeProfile, operands: list[torch.Tensor], result: Any) -> None:
        node, op, read = own.node, info(own.node).op, self._memories_in(operands)
        own.can_rerun = not (
            hides_effects(node)
            or is_bookkeeping(node.target)
            or info(node).holds_half_matmul
            or node.target in (returned, refuse_gradients)
            or op.name in ("register_hook", "retain_grad", "requires_grad")
            or (op.is_extension and op.kind is Kind.INERT)
            or "generator" in node.kwargs
        )
        if own.results - read or own.written:
            results = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
            moved = sum(each.numel() * each.itemsize for each in (*operands, *results))
            own.cost = _LAUNCH + _FLOPS_PER_BYTE * moved
            own.is_matmul = op.kind is Kind.ALLOW and len(operands) > 1 and bool(results)
            if own.is_matmul:
                own.cost += flops_of(op.name, operands, results[0])
                saves_result = "attention" in op.name or op.name in _lists.RECURRENT
                own.saves_before_work = not (saves_result or op.is_extension or info(node).fp8)
            elif own.can_rerun and not draws_numbers(node):
                for memory in own.results - read:
                    large = [each for each in read if each.size * _NEGLIGIBLE > memory.size]
                    memory.source = large[0] if len(large) == 1 and large[0].size <= memory.size else None


def _is_only_updated(state: Node) -> bool:
    """A compiled checkpoint takes no copy of its state, so no result may depend on that."""
    return all(
        info(user).op.kind is Kind.BATCHNORM or (written_by(user) is state and not user.users) for user in state.users
    )


def _zeros_for(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        zeros = torch.zeros(tuple(map(size_hint, value.shape)), dtype=value.dtype, device=value.device)
        return zeros.requires_grad_(value.requires_grad).clone()
    return size_hint(value) if isinstance(value, torch.SymInt) else value


def saved_bytes(profiles: list[NodeProfile]) -> int:
    return sum(memory.size for memory in {memory for each in profiles for memory in each.saved})
