"""A graph after the passes, and what each run of it tells the scope."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ampfx._dtypes import FP32, HALF
from ampfx._sources import source_of
from ampfx._torch.autograd import in_function_forward, in_reentrant_backward, next_node_number
from ampfx._torch.fx import example_value, module_calls
from ampfx._torch.modes import transforms_ops
from ampfx.capture._call import RECORDING, Call, is_fallback, large_fallback, unasked_fp32
from ampfx.capture._compile import compile_graph
from ampfx.capture._saved_activations import GraphRun
from ampfx.capture._skipping import Choice, Skipping, could_skip
from ampfx.capture._taped_graph import settings_now, taped
from ampfx.kernels.layers.linear import Precision, linear, linear_layers
from ampfx.kernels.layers.linear_cross_entropy._lazy import returned_copy
from ampfx.kernels.runtime._cuda_graphs import is_for_replays
from ampfx.optim._half_weights import record_of
from ampfx.passes._aliases import aliases_of, is_written, written_in
from ampfx.passes._eager_nodes import take_out_eager_nodes
from ampfx.passes._node_info import (
    all_graphs,
    checkpointed,
    draws_numbers,
    info,
    is_added_cast,
    is_float,
    planned,
)
from ampfx.passes._patterns import sole_user
from ampfx.passes.lower._fuse_linear_cross_entropy import LAZY_OUTPUTS, LazyOutput
from ampfx.passes.recompute._checkpoint import snapshot
from ampfx.passes.recompute._recompute import Recomputing, recomputing
from ampfx.rules._catalog import Kind
from ampfx.rules._marks import Feed, evident_feed
from ampfx.rules._modes import current_scope, only_scope
from ampfx.rules._operands import tensors_in

_RUNS_BEFORE_CUTTING = 2
_FP8_EMULATED = (
    "FP8 is emulated here, since ampfx has it only on NVIDIA GPUs of compute capability 8.9 or more. The same "
    "roundings are computed in fp32, which predicts such a GPU's accuracy, and is slower than half."
)
_FP8_EAGER = (
    "this model is not compiled, so FP8 is slower than half: each scaling and cast is several kernels. Call "
    "torch.compile(model) after transform."
)


class PlannedGraph:
    """A rewritten graph. It holds no module and no weight: models of one class share it."""

    def __init__(self, graph: GraphModule, names: dict[int, str], share: float) -> None:
        """`share` is `activation_memory`."""
        self.skipping: Skipping[PlannedGraph] | None = None
        self.graph = graph
        self._share = share
        self._recomputing: Recomputing | None = None
        self.run: Callable[..., Any] = graph.forward
        self.is_compiled = self.has_cuda_graphs = self._takes_half_weights = False
        self.warnings: dict[str, str] = {}
        """What failed in its making, by topic. Each model that runs it warns once."""
        nodes = [node for part in all_graphs(graph) for node in part.graph.nodes]
        infos, self._draws = list(map(info, nodes)), any(map(draws_numbers, nodes))
        matmuls = [own for own in infos if own.op.kind is Kind.ALLOW]
        self.matmuls_in_half = sum(own.decision.dtype in HALF for own in matmuls)
        self.fused_heads = sum(own.holds_half_matmul for own in infos)
        self.fp8_recipes = {own.fp8 for own in infos if own.fp8 is not None}
        self.lazy_outputs: list[LazyOutput] = graph.meta[LAZY_OUTPUTS]
        self.unasked_fp32 = next(
            filter(None, (unasked_fp32(own.policy, own.op, own.decision) for own in matmuls)), None
        )
        self.large_fallback = next(filter(None, map(_large_fallback, nodes)), None)
        self._weight_uses = [
            (position, _uses(node))
            for position, node in enumerate(graph.graph.find_nodes(op="placeholder"))
            if isinstance(value := info(node).value, torch.nn.Parameter) and value.dtype in HALF and value.requires_grad
        ]
        placeholders = graph.graph.find_nodes(op="placeholder")
        values = [info(node).value for node in placeholders]
        self._trains_on_gpu = any(
            isinstance(each, torch.Tensor) and each.is_cuda and each.requires_grad for each in values
        )
        self._taped: Callable[..., Any] | None = None
        self._runs = 0
        outputs: Any = graph.graph.output_node().args[0]
        self._results = self.lazy_outputs[0].operands[0] if self.lazy_outputs else None
        self._deferred = [at for at, node in enumerate(outputs) if isinstance(node, Node) and info(node).is_deferred]
        self._output_feeds = _feeds_to_mark(outputs[: self._results])
        written = written_in(graph.graph)
        self._written = [at for at, node in enumerate(placeholders) if is_float(info(node).value) and node in written]
        self._input_feeds = [pair for pair in _feeds_to_mark(placeholders) if pair[0] in self._written]
        self._cast_weights = [
            (position, dtype)
            for position, node in enumerate(placeholders)
            if position not in self._written and (dtype := _only_cast(node))
        ]
        for node in nodes:
            info(node).module = next((names[key] for key in reversed(module_calls(node)) if key in names), "")

    def __call__(self, *args: Any) -> Any:
        """Run it, with the scope out of the way."""
        scope = current_scope()
        if scope is None:
            return self._with_lazy_logits(self._run(list(args)))
        scope.arrange_resumption()
        scope.note_read(args)
        if scope.call is not None:
            self._report_to(scope.call)
        with only_scope(None):
            choice = self._choice(scope, args)
            outputs = (choice.packed or self)._run_in(scope, choice.inputs or args)
            if choice.watch is not None:
                choice.watch(outputs)
            return outputs

    def _choice(self, scope: Any, args: Sequence[Any]) -> Choice[PlannedGraph]:
        """The form of this graph that skips this batch's padding, if there is one."""
        notes = None if scope.recorder is None else scope.recorder.padding_notes
        if self.skipping is None:
            if notes is not None:
                notes += could_skip(self.graph, args)
            return Choice()
        if scope.call is None or (scope.recorder is not None and notes is None):
            return Choice()
        obstacles = {
            "a CUDA graph has one number of rows": self.has_cuda_graphs or is_for_replays(),
            "a reentrant checkpoint must draw its dropout twice": self._draws and _may_be_replayed(),
        }
        obstacle = next((name for name, holds in obstacles.items() if holds), None)
        return self.skipping.choose(args, scope.call, notes, obstacle, is_outermost=scope.method is scope.call.method)

    def _run_in(self, scope: Any, args: Sequence[Any]) -> Any:
        if self._weight_uses and scope.counts_uses():
            for position, uses in self._weight_uses:
                if (record := record_of(args[position])) is not None:
                    record.count_uses(args[position], uses)
        inputs = list(args)
        if self._share < 1 and self._recomputing is None and not self.is_compiled and torch.is_grad_enabled():
            self._plan_eager_recomputation(inputs)
        if self.has_cuda_graphs and scope.call is not None:
            scope.call.before_replay(inputs)
        for position in () if self._recomputing is None else self._recomputing.copied:
            inputs[position] = snapshot(inputs[position])
        first_number = next_node_number()
        if scope.recorder is not None:
            share = 1.0 if self._recomputing is None else self._recomputing.kept / max(self._recomputing.saved, 1)
            outputs = scope.recorder.run_graph(self.graph, scope.method.module, inputs, share)
        else:
            if self._cast_weights and (self._takes_half_weights or not self.is_compiled):
                casts = scope.rules().casts
                # Blocks share a graph, each with weights of its own.
                if casts.expects_repeats or scope.has_run((self, id(inputs[self._cast_weights[0][0]]))):
                    casts.share_all(inputs, self._cast_weights)  # The graph's own casts then have nothing to do.
            outputs = self._run(inputs)
        if self._recomputing is not None and scope.call is not None:
            kept = None if self.is_compiled else self._recomputing.kept
            scope.call.graph_runs.append(
                GraphRun(range(first_number, next_node_number()), self._recomputing.saved, kept)
            )
        outputs = self._with_lazy_logits(outputs, is_recorded=scope.recorder is not None)
        if scope.call is not None:
            scope.call.note_results(outputs)
        for values, feeds in ((outputs, self._output_feeds), (args, self._input_feeds)):
            for position, feed in feeds:
                scope.feeds().mark(values[position], feed)
        if self._written:
            scope.rules().casts.note_writes(args[position] for position in self._written)
        return outputs

    def _report_to(self, call: Call) -> None:
        call.matmuls_in_half += self.matmuls_in_half + self.fused_heads
        call.fused_heads += self.fused_heads
        call.unasked_fp32 = call.unasked_fp32 or self.unasked_fp32
        call.large_fallback = call.large_fallback or self.large_fallback
        for topic, message in self.warnings.items():
            call.notices.once(topic, message)
        for recipe in self.fp8_recipes:
            call.has_fp8 = True
            if recipe.is_emulated:
                call.notices.once("fp8 emulated", _FP8_EMULATED)
            if not self.is_compiled and RECORDING.get() is None:  # `explain` goes round an outer torch.compile.
                call.notices.once("fp8 eager", _FP8_EAGER)

    def hand_to(
        self, inputs: list[Any], *, backend: Any, blocks: Collection[int], is_in_loop: bool, samples: Any = None
    ) -> None:
        """Have the graph run as the user's backend compiles it, each kind of these blocks once.

        In a loop such as `generate`'s it is given its weights in half, so that they are cast once for all its runs.
        `samples` are real inputs, if `inputs` are fake.
        """
        graph, self.graph = self.graph, _copy_of(self.graph)  # A backend may edit it, and `explain` still needs ours.
        self.run, plan, around = self.graph.forward, None, take_out_eager_nodes(graph)
        if self._share < 1 and torch.is_grad_enabled():
            plan = recomputing(graph, samples or inputs, self._share, is_compiled=True, blocks=blocks)
        # A CUDA graph would copy weights that are at a new address in each call.
        takes_half_weights = is_in_loop and not (torch.is_grad_enabled() or self.has_cuda_graphs)
        inputs, placeholders = list(inputs), graph.graph.find_nodes(op="placeholder")
        for position, dtype in self._cast_weights if takes_half_weights else ():
            node = placeholders[position]
            inputs[position] = node.meta["example_value"] = example_value(node).detach().to(dtype)
        self.run = around(compile_graph(backend, blocks, graph, inputs))
        self._recomputing, self.is_compiled, self._takes_half_weights = plan, True, takes_half_weights

    def _plan_eager_recomputation(self, inputs: Sequence[Any]) -> None:
        """At the first run, since only real tensors take the real kernels."""
        graph = _copy_of(self.graph)
        self._recomputing = recomputing(graph, inputs, self._share, is_compiled=False)
        self.run = graph.forward

    def _with_lazy_logits(self, outputs: Any, *, is_recorded: bool = False) -> Any:
        if not (self.lazy_outputs or self._deferred):
            return outputs
        values = list(outputs[: self._results])
        for at, operands, head in self.lazy_outputs:
            weights: list[Any] = [None if each is None else outputs[each] for each in operands]
            values[at] = head.lazily(outputs[at], *weights)
        # The next replay of a compiler's CUDA graph overwrites its results.
        is_lazy = bool(self._deferred) and not (is_recorded or self.has_cuda_graphs or transforms_ops())
        for at in self._deferred:
            values[at] = returned_copy(outputs[at], is_lazy=is_lazy)
        return tuple(values)

    def _run(self, inputs: list[Any]) -> Any:
        for position, dtype in self._cast_weights if self._takes_half_weights else ():
            if inputs[position].dtype is not dtype:
                inputs[position] = inputs[position].to(dtype)
        if self._trains_on_gpu and not self.is_compiled and self._share == 1 and (settings := settings_now()):
            self._runs += 1
            if self._runs > _RUNS_BEFORE_CUTTING:
                self._taped = self._taped or taped(self.graph)
                return self._taped(settings, *inputs)
        # A reentrant checkpoint's forward runs in the scope, and a compiler would not draw the same random numbers.
        replays = self.is_compiled and self._draws and _may_be_replayed()
        return (self.graph.forward if replays else self.run)(*inputs)


def _may_be_replayed() -> bool:
    return in_function_forward() or in_reentrant_backward()


def _large_fallback(node: Node) -> str | None:
    own = info(node)
    if not is_fallback(own.op, own.decision):
        return None
    return large_fallback(own.op, own.decision, tensors_in(*planned((node.args, node.kwargs))), source_of(node))


def _copy_of(graph: GraphModule) -> GraphModule:
    copied = GraphModule(graph, copy.deepcopy(graph.graph))
    copied.meta |= graph.meta
    return copied


def _feeds_to_mark(nodes: Any) -> list[tuple[int, Feed]]:
    """By position, the feed of each value that does not show it."""
    infos = [(at, info(node)) for at, node in enumerate(nodes) if isinstance(node, Node)]
    tensors = [(at, own) for at, own in infos if isinstance(own.value, torch.Tensor)]
    return [(at, own.feed) for at, own in tensors if own.feed and own.feed is not evident_feed(own.value)]


def _only_cast(node: Node) -> torch.dtype | None:
    """The half type, if this is an fp32 weight that the graph reads through one cast alone."""
    cast, own = sole_user(node), info(node)
    is_weight = isinstance(own.value, torch.nn.Parameter) and own.value.dtype is FP32
    if not (is_weight and cast is not None and own.policy.allows("remove_casts")):
        return None
    if cast.target in (linear, linear_layers):  # FP8 rounds an fp32 weight only once.
        x, _, form = cast.args
        return None if x is node or Precision(*form).fp8 else planned(x).dtype  # type: ignore[misc]
    if not is_added_cast(cast):
        return None
    is_private = not is_written(cast) and all(user.op != "output" for each in aliases_of(cast) for user in each.users)
    return info(cast).value.dtype if is_private and info(cast).value.dtype in HALF else None


def _uses(weight: Node) -> int:
    count = 0
    for user in weight.users:
        found = checkpointed(user)
        count += 1 if found is None else sum(_uses(inner) for inner, outer in found[1] if outer is weight)
    return count
