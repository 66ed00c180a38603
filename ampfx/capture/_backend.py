"""Dynamo's backend: runs the passes on each captured graph, and then the user's own backend."""

from __future__ import annotations

import functools
import time
from typing import Any

import torch
from torch.fx import GraphModule

from ampfx._dtypes import FP32
from ampfx._errors import brief
from ampfx._sources import source_of
from ampfx._torch.dynamo import guard_on, share_graph_between_instances
from ampfx._torch.frames import DynamoRestart, uses_cuda_graphs
from ampfx._torch.fx import enables_autocast, ends_at_graph_break, graph_input
from ampfx._torch.modules import unwrap_model
from ampfx.capture._by_block import blocks_in
from ampfx.capture._expand import expand_repeats
from ampfx.capture._leaves import remove_leaf_marks
from ampfx.capture._planned_graph import PlannedGraph
from ampfx.capture._skipping import Skipping
from ampfx.capture._traced import running_capture, unwrap
from ampfx.passes._node_info import (
    ENDS_MODEL,
    NotPlannableError,
    all_graphs,
    info,
)
from ampfx.passes._pipeline import run_passes
from ampfx.passes.lower._fuse_linear_cross_entropy import LAZY_OUTPUTS
from ampfx.rules._catalog import Kind
from ampfx.rules._lists import NORMS
from ampfx.rules._marks import Feed, Feeds, is_wide
from ampfx.rules._modes import current_scope
from ampfx.rules._provenance import is_filter


class Backend:
    """The callable that Dynamo hands each graph to. `lower` is the user's own backend, which runs after the passes."""

    def __init__(self, lower: Any, disabled: frozenset[str], is_fullgraph: bool) -> None:
        self._lower, self._is_fullgraph = lower, is_fullgraph
        self._disabled = disabled
        self.__name__ = "ampfx"
        self.breaks: dict[tuple[str, int], str] = {}
        """Why Dynamo broke a graph, by file and line. Kept here because the graphs outlive the model that made them."""

    def __call__(self, graph: GraphModule, inputs: list[Any]) -> PlannedGraph:
        capture = running_capture()
        assert capture is not None
        expand_repeats(graph)
        remove_leaf_marks(graph)
        _check(graph)
        share_graph_between_instances(lambda forward: type(forward).__module__.startswith("ampfx."))
        unwrap(graph, capture.policy)
        for node in (node for part in all_graphs(graph) for node in part.graph.nodes) if capture.near_finfo else ():
            info(node).is_near_finfo = source_of(node) in capture.near_finfo
        _read_feeds(graph, capture.feeds)
        _find_wide_weights(graph)
        disabled = {*self._disabled, *capture.failed_passes}
        returns = not ends_at_graph_break(graph)
        graph.meta |= {LAZY_OUTPUTS: [], ENDS_MODEL: capture.is_root and returns}
        run_passes(graph, everything_half=capture.policy.everything_half, disabled=disabled)
        names = {id(each): name for name, each in capture.module.named_modules()}
        plan = functools.partial(PlannedGraph, names=names, share=capture.policy.activation_memory)
        planned = plan(graph)
        if capture.policy.skip_padding:
            planned.skipping = Skipping(graph, plan, ends_method=capture.is_method and returns)
        planned.warnings |= capture.failed_passes
        capture.traced_at = time.thread_time()
        if self._lower != "eager":
            planned.has_cuda_graphs = uses_cuda_graphs(self._lower)
            # A CUDA graph is recorded for the addresses of its weights, and a user may ask for one graph.
            is_whole = planned.has_cuda_graphs or self._is_fullgraph
            blocks = set() if is_whole else {id(unwrap_model(block)) for block in blocks_in(capture.module)}
            compile_it = functools.partial(
                PlannedGraph.hand_to, backend=self._lower, blocks=blocks, is_in_loop=capture.is_in_loop
            )
            try:
                compile_it(planned, inputs)
                if planned.skipping is not None:
                    planned.skipping.compile = compile_it
            except DynamoRestart:
                raise
            except Exception as error:
                name = getattr(self._lower, "compiler_name", self._lower)
                failure = f"the backend {brief(name)} failed ({brief(error)})"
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
            guard_on(found.source, functools.partial(_has_feed, feed), f"its feed is {feed.name}")


def _find_wide_weights(graph: GraphModule) -> None:
    """A fake parameter does not show whether it is wide, and another model that shares the graph may differ in that."""
    narrows = any(info(node).policy.narrows_weights for part in all_graphs(graph) for node in part.graph.nodes)
    for node in graph.graph.find_nodes(op="placeholder"):
        own, found = info(node), graph_input(node)
        if found is None or not isinstance(own.value, torch.nn.Parameter) or own.value.dtype is not FP32:
            continue
        ops = [info(user).op for user in node.users]
        may_narrow = narrows and any(
            op.kind not in (Kind.ALLOW, Kind.DENY, Kind.BATCHNORM) or op.name in NORMS for op in ops
        )
        own.is_constant = is_wide(found.value)
        own.is_narrowable = may_narrow and not own.is_constant
        if may_narrow or own.is_constant or (not own.value.requires_grad and is_filter(own.value)):
            guard_on(
                found.source,
                functools.partial(_is_wide, own.is_constant),
                f"it is {'' if own.is_constant else 'not '}a wide weight",
            )


def _is_wide(expected: bool, weight: Any) -> bool:
    return is_wide(weight) is expected


def _has_feed(feed: Feed, value: Any) -> bool:
    scope = current_scope()
    return scope is not None and isinstance(value, torch.Tensor) and scope.feeds().of(value) is feed


def _check(graph: GraphModule) -> None:
    for part in all_graphs(graph):
        for node in part.graph.nodes:
            if enables_autocast(node):
                raise NotPlannableError("it turns torch.autocast on itself")


@functools.lru_cache(maxsize=64)
def _shared(lower: Any, disabled: frozenset[str], is_fullgraph: bool) -> Backend:
    return Backend(lower, disabled, is_fullgraph)


def backend_for(lower: Any, disabled: frozenset[str], is_fullgraph: bool) -> Backend:
    """Models with the same options get the same backend, so that Dynamo reuses their graphs."""
    return _shared(lower, disabled, is_fullgraph) if isinstance(lower, str) else Backend(lower, disabled, is_fullgraph)
