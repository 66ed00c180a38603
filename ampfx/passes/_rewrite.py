"""The one way in which a pass puts a new call in the place of some nodes, and the checks that it must pass.

    rewrite = begin_rewrite("fuse_gelu", parts)
    if rewrite is not None:
        rewrite.commit(rewrite.add(F.gelu, x, remark="it was written out by hand"))

A pass only matches shapes in the graph. Whether the change keeps the program's meaning is decided here.
"""

from __future__ import annotations

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.fx import Node

from ampfx._dtypes import FP32
from ampfx._torch.fx import is_erased
from ampfx._torch.modes import symbolic_sizes
from ampfx._torch.tensors import FakeTensor, tree_leaves, tree_map
from ampfx.kernels.runtime._fused_op import FusedOp
from ampfx.passes._aliases import (
    aliases_of,
    hides_effects,
    is_written,
    may_alias,
    may_be_watched,
    running_stats_of,
    writes_of,
    written_by,
)
from ampfx.passes._fake_values import fake_result
from ampfx.passes._node_info import add_call, draws_numbers, info, is_float, is_tensor, planned, retyped, traced
from ampfx.passes._patterns import (
    changes_dtype_only,
    is_contiguous,
    mark,
    may_rewrite,
    memory_order,
    nodes_between,
    shape_of,
)
from ampfx.rules._catalog import Kind
from ampfx.rules._decide import UNTOUCHED
from ampfx.rules._operands import Args, Kwargs


def begin_rewrite(
    name: str, parts: Iterable[Node], *, shared: Iterable[Node] = (), kept: Node | None = None
) -> Rewrite | None:
    """A rewrite of `parts`, or None if one call at the place of the last of them cannot stand for them all.

    `shared` are further nodes that the call does without, but that stay if anything else reads them. `kept` is a
    part whose value the call gives too, for those who read it later.
    """
    own = set(parts)
    nodes = sorted(own.union(shared))
    inputs = {source for node in nodes for source in node.all_input_nodes if is_tensor(source)}.difference(nodes)
    is_safe = (
        all(may_rewrite(part, name) for part in own)
        and all(own.issuperset(part.users) for part in own if part not in (nodes[-1], kept))  # No second reader.
        and (kept is None or _can_be_given_later(kept, own, nodes[-1]))
        and _are_ordinary(nodes, inputs)
        and _write_only_their_own(nodes)
        and _nothing_interferes(nodes, inputs)
    )
    return Rewrite(name, nodes, kept) if is_safe else None


def call_instead(node: Node, function: Any, name: str, remark: str, **options: Any) -> None:
    """Have a node call another function of the same arguments. Nothing moves, so there is nothing to check."""
    node.op, node.target, node.kwargs = "call_function", function, {**node.kwargs, **options}
    mark(node, name, remark)


@contextlib.contextmanager
def _on_fake_tensors(near: Node) -> Iterator[None]:
    mode = next(each for each in tree_leaves(planned(near)) if isinstance(each, FakeTensor)).fake_mode
    # What a call asks of a varying size is no reason to capture again.
    unguarded = mode.shape_env.suppress_guards() if mode.shape_env else contextlib.nullcontext()
    # A checkpoint around the model would count what the call saves, and miss that in its recomputation.
    unseen = torch.autograd.graph.saved_tensors_hooks(lambda saved: None, lambda nothing: nothing)
    with torch.enable_grad(), mode, unguarded, unseen:
        yield


def fake_call(function: Any, args: Args, kwargs: Kwargs) -> Any:
    """The planned value of a call whose first argument is a tensor."""
    with _on_fake_tensors(args[0]), symbolic_sizes():
        return function(*planned(args), **planned(kwargs))


class Rewrite:
    """The replacement of some nodes, while it is being built. The graph computes what it did until `commit`."""

    def __init__(self, name: str, nodes: list[Node], kept: Node | None) -> None:
        self.last, self._kept = nodes[-1], kept
        self._name, self._nodes = name, nodes
        self._added: list[Node] = []
        self._is_supported = True
        # Before the plan, the dtypes of values are only those that were traced.
        self._is_planned = any(info(node).decision is not UNTOUCHED for node in nodes)

    def add(
        self,
        function: Any,
        *args: Any,
        like: Node | None = None,
        remark: str | None = None,
        fake: Callable[..., Any] | None = None,
        **kwargs: Any,
    ) -> Node:
        """Add a call. Its value comes from running it on fake tensors, or from `fake` where that would be slow.

        With `like`, `explain` shows it as that op of the model's. A `remark` tells `explain` what the pass did.
        """
        values = planned(args), planned(kwargs)
        with _on_fake_tensors(self.last):
            if not self._is_planned:
                values = tree_map(lambda each: retyped(each, FP32) if is_float(each) else each, values)
            if isinstance(function, FusedOp):
                self._is_supported &= info(self.last).policy.eager and function.supports(*values[0])
                value = fake_result(function.outputs, *values[0])[0]
            else:
                value = fake_result(fake or function, *values[0], **values[1])
        with self.last.graph.inserting_before(self.last):
            node = add_call(like or self.last, function, args, kwargs, value)
        if like is not None:
            node.meta["ampfx"] = dataclasses.replace(info(like), value=value)
        if remark is not None:
            mark(node, self._name, remark)
        self._added.append(node)
        return node

    def item(self, results: Node, at: int) -> Node:
        return self.add(operator.getitem, results, at)

    def cast(self, operand: Node, dtype: torch.dtype) -> Node:
        return operand if planned(operand).dtype is dtype else self.add(torch.Tensor.to, operand, dtype)

    def commit(
        self, result: Node, kept: Node | None = None, *, saves_result: bool = True, keeps_layout: bool = True
    ) -> bool:
        """Put `result` in the place of the last part if that is safe, or else take the added nodes out again.

        `saves_result=False` says that backward does not read the result, and `keeps_layout=False` that nothing that
        reads it can tell its strides.
        """
        old, new = planned(self.last), planned(result)
        is_same = (
            shape_of(result) == shape_of(self.last)  # Nothing was broadcast.
            and (new.dtype is old.dtype or not self._is_planned)
            and (memory_order(result) == memory_order(self.last) or not keeps_layout)
        )
        if not (self._is_supported and is_same and self._saves_nothing_written(saves_result)):
            self.abandon()
            return False
        if result in self._added:
            info(result).value, result.meta["example_value"] = old, traced(self.last)
            info(result).channels_last = info(self.last).channels_last
        self.last.replace_all_uses_with(result)
        if kept is not None and self._kept is not None:
            info(kept).feed, kept.meta["example_value"] = info(self._kept).feed, traced(self._kept)
            self._kept.replace_all_uses_with(kept, lambda user: user not in self._nodes)
        casts = [source for node in self._nodes for source in node.all_input_nodes if changes_dtype_only(source)]
        erase_unread([*self._nodes, *casts, *filter(None, [kept])])
        return True

    def abandon(self) -> None:
        erase_unread(self._added)

    def _saves_nothing_written(self, saves_result: bool) -> bool:
        """Backward may read any input of the new calls, where the parts may have kept only values of their own."""
        saved = {source for node in self._added for source in node.all_input_nodes if is_tensor(source)}
        norms = [node for node in self._nodes if info(node).op.kind is Kind.BATCHNORM]
        saved = saved.difference(self._added, *map(running_stats_of, norms))
        if saves_result:
            saved.add(self.last)
        return not any(is_written(each, after=self.last) for each in saved)


def hand_over(old: Node, new: Node) -> None:
    """Have the readers of a node read a new one, which the caller has made to give the same value at that place."""
    old.replace_all_uses_with(new, lambda user: user is not new)
    erase_unread([old])


def erase_unread(nodes: Iterable[Node]) -> None:
    for node in sorted({node for node in nodes if not is_erased(node)}, reverse=True):
        if not node.users:
            node.graph.erase_node(node)


def _can_be_given_later(kept: Node, parts: set[Node], last: Node) -> bool:
    """The new call saves it, and gives it contiguous. Only the other readers' gradients will pass through it."""
    is_late = all(user > last for user in kept.users if user not in parts)
    return is_late and is_contiguous(kept) and not (is_written(kept) or may_be_watched(kept))


def _are_ordinary(nodes: list[Node], inputs: set[Node]) -> bool:
    """Dense tensors on one device: the parts in fp32 or half, and the inputs in those, integers or booleans."""
    results, operands = (
        [leaf for node in group for leaf in tree_leaves(planned(node)) if isinstance(leaf, torch.Tensor)]
        for group in (nodes, inputs)
    )
    tensors = [*results, *operands]
    return (
        all(type(each) is FakeTensor and each.layout is torch.strided and not each.is_nested for each in tensors)
        and len({each.device for each in tensors if each.ndim}) <= 1
        and all(map(is_float, results))
        and all(is_float(each) or not (each.is_floating_point() or each.is_complex()) for each in operands)
    )


def _write_only_their_own(nodes: list[Node]) -> bool:
    """The new call writes in place to nothing, so what a part wrote to must be out of all other code's reach."""
    for node in nodes:
        if info(node).op.kind is Kind.BATCHNORM:  # Its replacement updates the running statistics too.
            continue
        for target in writes_of(node):
            is_only_result = (
                info(target).added and target.target is operator.getitem and len(target.all_input_nodes[0].users) == 1
            )
            maker = target.all_input_nodes[0] if is_only_result else target
            is_fresh = maker.op.startswith("call") and not any(
                may_alias(maker, source) and source not in nodes for source in maker.all_input_nodes
            )
            is_fresh |= target in nodes and written_by(target) is not None  # What that wrote to is judged too.
            if not (is_fresh and set(nodes).issuperset(target.users)):
                return False
    return True


def _nothing_interferes(nodes: list[Node], inputs: set[Node]) -> bool:
    """The new call does all its reading, writing and drawing where the last part was, and so after what lay between."""
    between = [node for node in nodes_between(nodes[0], nodes[-1]) if node not in nodes]
    if any(map(hides_effects, between)) or (any(map(draws_numbers, nodes)) and any(map(draws_numbers, between))):
        return False
    written = {alias for node in between for target in writes_of(node) for alias in aliases_of(target)}
    if written & inputs:
        return False
    # Two inputs of the graph may be views of one tensor, which nothing in the graph shows.
    if _holds_graph_input(written) and any(_holds_graph_input(aliases_of(source)) for source in inputs):
        return False
    updated = {
        alias for node in nodes for target in writes_of(node) if target in inputs for alias in aliases_of(target)
    }
    return all(updated.isdisjoint(node.all_input_nodes) for node in between)


def _holds_graph_input(nodes: set[Node]) -> bool:
    return any(node.op == "placeholder" and is_float(planned(node)) for node in nodes)
