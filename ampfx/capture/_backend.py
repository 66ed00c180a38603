"""Dynamo's backend: runs the passes on each captured graph, and then runs the graph with the scope out of the way."""

from __future__ import annotations

import copy
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ampfx._dtypes import FP32, HALF
from ampfx._errors import brief
from ampfx._torch.autograd import in_function_forward, in_reentrant_backward
from ampfx._torch.dynamo import share_graph_between_instances
from ampfx._torch.frames import DynamoRestart, lookup_backend, split_for_ddp
from ampfx._torch.fx import enables_autocast, graph_input
from ampfx._torch.modes import no_function_modes
from ampfx.capture._call import unasked_fp32
from ampfx.capture._traced import running_capture, unwrap
from ampfx.masters._master_weight import exact_weight, master_of
from ampfx.passes._aliases import is_written, written_by
from ampfx.passes._node_info import (
    NotPlannableError,
    all_graphs,
    checkpointed,
    draws_numbers,
    info,
    is_added_cast,
    is_float,
)
from ampfx.passes._patterns import sole_user
from ampfx.passes._pipeline import run_passes
from ampfx.rules._catalog import Kind
from ampfx.rules._marks import Feed, Feeds, evident_feed
from ampfx.rules._modes import current_scope, only_scope


class PlannedGraph:
    """A rewritten graph. It holds no module and no weight: models of one class share it."""

    def __init__(self, graph: GraphModule, names: dict[int, str]) -> None:
        self.graph = graph
        self.run: Callable[..., Any] = graph.forward
        self.is_compiled = False
        self.warnings: dict[str, str] = {}
        """What failed in its making, by topic. Each model that runs it warns once."""
        infos = [info(node) for part in all_graphs(graph) for node in part.graph.nodes]
        self._draws = any(draws_numbers(node) for part in all_graphs(graph) for node in part.graph.nodes)
        matmuls = [own for own in infos if own.op.kind is Kind.ALLOW]
        self.matmuls_in_half = sum(own.decision.dtype in HALF for own in matmuls)
        self.unasked_fp32 = next(
            filter(None, (unasked_fp32(own.policy, own.op, own.decision) for own in matmuls)), None
        )
        self._weight_uses = [
            (position, _uses(node))
            for position, node in enumerate(graph.graph.find_nodes(op="placeholder"))
            if isinstance(value := info(node).value, torch.nn.Parameter) and value.dtype in HALF and value.requires_grad
        ]
        placeholders = graph.graph.find_nodes(op="placeholder")
        self._masters_read = [position for position, node in enumerate(placeholders) if info(node).reads_master]
        self._output_feeds = _feeds_to_mark(graph.graph.output_node().args[0])
        self._written = [
            position for position, node in enumerate(placeholders) if is_float(info(node).value) and is_written(node)
        ]
        self._input_feeds = [pair for pair in _feeds_to_mark(placeholders) if pair[0] in self._written]
        self._cast_weights = [
            (position, dtype)
            for position, node in enumerate(placeholders)
            if position not in self._written and (dtype := _only_cast(node))
        ]
        for part in all_graphs(graph):
            for node in part.graph.nodes:
                # Dynamo keys its stack by each module's id, and adds "@n" for a module's later calls.
                stack = [
                    int(key.partition("@")[0]) for key in node.meta.get("nn_module_stack") or () if key[:1].isdigit()
                ]
                info(node).module = next((names[key] for key in reversed(stack) if key in names), "")

    def __call__(self, *args: Any) -> Any:
        scope = current_scope()
        if scope is not None:
            scope.arrange_resumption()
            scope.note_read(args)
            if scope.call is not None:
                scope.call.note_graph(self)
            if self._weight_uses and scope.counts_uses():
                with no_function_modes():
                    for position, uses in self._weight_uses:
                        master = master_of(args[position])
                        if master is not None:
                            master.count_uses(uses)
        # A reentrant checkpoint's forward runs in the scope, and a compiler would not draw the same random numbers.
        replays = self.is_compiled and self._draws and (in_function_forward() or in_reentrant_backward())
        with only_scope(None):
            inputs = self.with_masters(args) if self._masters_read else args
            if scope is not None and not self.is_compiled and scope.has_run(self) and scope.recorder is None:
                inputs = list(inputs)
                for position, dtype in self._cast_weights:  # The graph's own cast then has nothing to do.
                    inputs[position] = scope.rules().casts.cast(inputs[position], dtype)
            if scope is not None and scope.recorder is not None:
                outputs = scope.recorder.run_graph(self.graph, scope.method.module, inputs)
            else:
                outputs = (self.graph.forward if replays else self.run)(*inputs)
            for values, feeds in ((outputs, self._output_feeds), (args, self._input_feeds)) if scope else ():
                for position, feed in feeds:
                    scope.feeds().mark(values[position], feed)
            if scope is not None and self._written:
                scope.rules().casts.note_writes(args[position] for position in self._written)
        return outputs

    def with_masters(self, args: Sequence[Any]) -> list[Any]:
        return [exact_weight(value) if position in self._masters_read else value for position, value in enumerate(args)]


def _feeds_to_mark(nodes: Any) -> list[tuple[int, Feed]]:
    """By position, the feed of each value that does not show it."""
    infos = [(at, info(node)) for at, node in enumerate(nodes) if isinstance(node, Node)]
    tensors = [(at, own) for at, own in infos if isinstance(own.value, torch.Tensor)]
    return [(at, own.feed) for at, own in tensors if own.feed and own.feed is not evident_feed(own.value)]


def _only_cast(node: Node) -> torch.dtype | None:
    """The half type, if this is an fp32 weight that the graph reads through one cast alone."""
    cast, own = sole_user(node), info(node)
    is_weight = isinstance(own.value, torch.nn.Parameter) and own.value.dtype is FP32 and not own.reads_master
    if not (is_weight and cast is not None and is_added_cast(cast) and own.policy.allows("remove_casts")):
        return None
    is_factor = all(info(user).op.kind is Kind.ALLOW and written_by(user) is not cast for user in cast.users)
    return info(cast).value.dtype if is_factor and info(cast).value.dtype in HALF else None


def _uses(weight: Node) -> int:
    count = 0
    for user in weight.users:
        found = checkpointed(user)
        count += 1 if found is None else sum(_uses(inner) for inner, outer in found[1] if outer is weight)
    return count


class Backend:
    """The callable that Dynamo hands each graph to. `lower` is the user's own backend, which runs after the passes."""

    def __init__(self, lower: Any, disabled: frozenset[str]) -> None:
        self._lower = lower
        self._disabled = disabled
        self.__name__ = "ampfx"
        self.breaks: dict[tuple[str, int], str] = {}
        """Why Dynamo broke a graph, by file and line. Kept here because the graphs outlive the model that made them."""

    def __call__(self, graph: GraphModule, inputs: list[Any]) -> PlannedGraph:
        capture = running_capture()
        assert capture is not None
        _check(graph)
        share_graph_between_instances(lambda forward: type(forward).__module__.startswith("ampfx."))
        unwrap(graph, capture.policy)
        _read_feeds(graph, capture.feeds)
        run_passes(
            graph, everything_half=capture.policy.everything_half, disabled={*self._disabled, *capture.failed_passes}
        )
        planned = PlannedGraph(graph, {id(module): name for name, module in capture.module.named_modules()})
        planned.warnings |= capture.failed_passes
        capture.traced_at = time.thread_time()
        if self._lower != "eager":
            # A backend may edit the graph that it gets, and `explain` still needs ours.
            planned.graph = GraphModule(graph, copy.deepcopy(graph.graph))
            planned.run = planned.graph.forward
            try:
                planned.run = split_for_ddp(lookup_backend(self._lower))(graph, planned.with_masters(inputs))
                planned.is_compiled = True
            except DynamoRestart:
                raise
            except Exception as error:
                failure = (
                    f"the backend {brief(getattr(self._lower, 'compiler_name', self._lower))} failed ({brief(error)})"
                )
                planned.warnings["backend"] = f"{failure}, so that graph runs eagerly, with its casts."
        return planned


def _read_feeds(graph: GraphModule, feeds: Feeds) -> None:
    """An fp32 input does not show whether a parameter has fed it, before a graph break. The call's marks do."""
    for node in graph.graph.find_nodes(op="placeholder"):
        value, found = info(node).value, graph_input(node)
        if found is None or not isinstance(value, torch.Tensor) or isinstance(value, torch.nn.Parameter):
            continue
        if found.is_in_place_of_parameter:
            info(node).feed = Feed.WEIGHTS
        elif (value.dtype is FP32 or value.is_complex()) and not found.is_buffer:
            feed = info(node).feed = feeds.of(found.value)
            found.guard(functools.partial(_has_feed, feed), f"its feed is {feed.name}")


def _has_feed(feed: Feed, value: Any) -> bool:
    scope = current_scope()
    return scope is not None and isinstance(value, torch.Tensor) and scope.feeds().of(value) is feed


def _check(graph: GraphModule) -> None:
    for part in all_graphs(graph):
        for node in part.graph.nodes:
            if enables_autocast(node):
                raise NotPlannableError("it turns torch.autocast on itself")


@functools.lru_cache(maxsize=64)
def _shared(lower: Any, disabled: frozenset[str]) -> Backend:
    return Backend(lower, disabled)


def backend_for(lower: Any, disabled: frozenset[str]) -> Backend:
    """Models with the same options get the same backend, so that Dynamo reuses their graphs."""
    return _shared(lower, disabled) if isinstance(lower, str) else Backend(lower, disabled)
