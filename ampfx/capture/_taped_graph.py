"""Cuts a graph that trains on a GPU without a compiler into parts, each of which can become one autograd node.

A part ends after any value that other code can get at, since a hook on that must see all of its gradient.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from ampfx._torch.autograd import top_saved_tensor_hooks
from ampfx._torch.fx import is_bookkeeping, recompile_now
from ampfx._torch.modes import count_dispatch_modes, transforms_ops
from ampfx._torch.ops import enabled_attention_kernels
from ampfx._torch.tensors import size_hint, tree_leaves
from ampfx.capture._taped_part import TapedPart
from ampfx.kernels.layers.attention._gpu import gpu_attention
from ampfx.kernels.layers.linear import Layer, linear
from ampfx.kernels.layers.packing._attention import flash_by_sequence
from ampfx.kernels.runtime._cuda_graphs import is_for_replays
from ampfx.kernels.runtime._fused_op import FusedOp
from ampfx.passes._aliases import WATCHERS, hides_effects, written_in
from ampfx.passes._node_info import draws_numbers, info
from ampfx.passes._parts import part_of

_FEWEST_NODES, _MOST_NODES = 6, 128
_LAYERS = tuple(f"ampfx.kernels.layers.{name}" for name in ("linear", "norm", "activation", "rotation", "dropout"))
_OTHERS = gpu_attention, flash_by_sequence


class Settings(NamedTuple):
    """All but its inputs that chooses the kernels of a part."""

    device: torch.device
    attention: tuple[Any, ...]
    others: tuple[bool, ...]


def settings_now() -> Settings | None:
    """None if a call has an observer that must see each layer, or has no use for a tape."""
    is_watched = count_dispatch_modes() or top_saved_tensor_hooks(False) or torch.is_anomaly_enabled()
    if is_watched or transforms_ops() or is_for_replays() or not torch.is_grad_enabled():
        return None
    others = torch.are_deterministic_algorithms_enabled(), torch.backends.cuda.matmul.allow_fp16_accumulation
    return Settings(torch.device("cuda", torch.cuda.current_device()), tuple(enabled_attention_kernels()), others)


def taped(graph: GraphModule) -> Callable[..., Any]:
    """The graph's function. It takes `Settings` before its inputs."""
    whole, written = Graph(), written_in(graph.graph)
    settings = whole.placeholder("settings")
    runs = {part[0]: part for run in _runs_of(graph.graph) for part in _parts_of(run, written)}
    nodes: dict[Node, Node] = {}
    inside: set[Node] = set()
    for node in graph.graph.nodes:
        if node in runs:
            part = part_of(graph, runs[node])
            inside.update(runs[node])
            function = _as_function(TapedPart(part.body.forward, draws=any(map(draws_numbers, runs[node]))))
            call = whole.call_function(function, (settings, *map(nodes.get, part.inputs)))
            nodes |= {each: whole.call_function(operator.getitem, (call, at)) for at, each in enumerate(part.outputs)}
        elif node not in inside:
            nodes[node] = whole.node_copy(node, nodes.__getitem__)
    module = GraphModule(graph, whole)
    recompile_now(module)
    return module.forward


def _as_function(part: TapedPart) -> Callable[..., Any]:
    def taped_part(*inputs: Any) -> Any:
        return part(*inputs)

    return taped_part


def _tensors_of(node: Node) -> list[torch.Tensor]:
    value = info(node).value if "ampfx" in node.meta else None
    return [each for each in tree_leaves(value) if isinstance(each, torch.Tensor)]


def _is_differentiable(node: Node) -> bool:
    return any(each.requires_grad for each in _tensors_of(node))


def _is_weight(node: Node) -> bool:
    return isinstance(info(node).value, torch.nn.Parameter) and _is_differentiable(node)


def _may_be_taped(node: Node) -> bool:
    if not node.op.startswith("call") or is_bookkeeping(node.target) or "ampfx" not in node.meta:
        return False
    if any(each.op == "placeholder" and len(each.users) > 1 and _is_weight(each) for each in node.all_input_nodes):
        return False  # A part would add its share to `.grad` before the others have been added to that share.
    if node.target is linear and Layer(*node.args[1]).may_be_strided:  # type: ignore[misc]
        return False  # Its gradient may come padded, which a script would not know.
    own, home = info(node), getattr(node.target, "__module__", None) or ""
    if home.startswith("ampfx."):
        name = node.target.name if isinstance(node.target, FusedOp) else home.rpartition(".")[2]
        return not own.fp8 and (node.target in _OTHERS or f"ampfx.kernels.layers.{name}" in _LAYERS)
    is_pure = not (hides_effects(node) or own.op.is_extension or own.op.name in WATCHERS)
    is_on_gpu = all(each.is_cuda for each in _tensors_of(node))
    return is_pure and is_on_gpu and (own.value is not None or bool(node.users))


def _runs_of(graph: Graph) -> Iterator[list[Node]]:
    run: list[Node] = []
    is_over = False
    for node in graph.nodes:
        is_item = bool(run) and node.target is operator.getitem and node.args[0] in run and not _is_tensor(node.args[0])
        if not is_item and (is_over or not _may_be_taped(node)):
            yield from filter(None, [run])
            run, is_over = [], False
        if _may_be_taped(node):
            run.append(node)
            is_over |= _is_differentiable(node) and not all(map(_may_be_taped, node.users))
    yield from filter(None, [run])


def _is_tensor(node: Any) -> bool:
    return isinstance(info(node).value, torch.Tensor)


def _parts_of(run: list[Node], written: set[Node]) -> Iterator[list[Node]]:
    """A run that is too long, or cannot be one node, is cut where least passes through."""
    while len(run) >= _FEWEST_NODES:
        end = len(run)
        while end >= _FEWEST_NODES and (end > _MOST_NODES or not _is_one_node(run[:end], written)):
            most = min(end, _MOST_NODES)
            end = min(range(most - 1, most // 2 - 1, -1), key=lambda at: _bytes_passed_on(run[:at]))
        if end >= _FEWEST_NODES:
            yield run[:end]
        run = run[end:]


def _bytes_passed_on(run: list[Node]) -> float:
    inside = set(run)
    passed = [node for node in run if not inside.issuperset(node.users)]
    if not all(map(_is_tensor, passed)):
        return float("inf")
    tensors = [info(node).value for node in passed]
    return sum(size_hint(each.numel()) * each.itemsize for each in tensors)


def _is_one_node(run: list[Node], written: set[Node]) -> bool:
    """Whether some result depends on all that needs a gradient. Separate branches may get separate backward passes."""
    inside = set(run)
    inputs = {each for node in run for each in node.all_input_nodes if each not in inside}
    outputs = [node for node in run if not inside.issuperset(node.users)]
    sources = {each: {each} for each in inputs if _is_differentiable(each)}
    needed = set(sources)
    for node in filter(_is_differentiable, run):
        sources[node] = {source for each in node.all_input_nodes for source in sources.get(each, ())}
    is_whole = bool(needed) and any(sources.get(node) == needed for node in outputs)
    # A part sums its own gradients of an input first, which would round differently after a later node's.
    shared = (each for each in needed if len(inside.intersection(each.users)) > 1)
    has_same_sums = not any(user > run[-1] for each in shared for user in each.users)
    return is_whole and has_same_sums and all(map(_is_tensor, outputs)) and written.isdisjoint([*inputs, *outputs])
