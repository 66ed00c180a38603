"""The scaler's work as fx graphs. As built here they call the torch reference, one small op a node."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from ampfx.kernels.step import _reference


class Shape(NamedTuple):
    """All that a step's graph depends on: the device of each batch, and of the scale if it is dynamic."""

    gradients: tuple[torch.device, ...]
    weights: tuple[torch.device, ...] = ()
    scale: torch.device | None = None


def run_backward(loss: torch.Tensor, seed: torch.Tensor, options: dict[str, Any]) -> None:
    loss.backward(seed, **options)


def agree(squares: list[torch.Tensor], combine: Callable[[list[torch.Tensor]], torch.Tensor]) -> torch.Tensor:
    """One sum of squares for all batches and ranks."""
    return combine(squares)


def on_device(total: torch.Tensor, device: torch.device) -> torch.Tensor:
    # CUDA stages host memory before it returns. Other devices may read it later, when it has been freed.
    return total if total.device == device else total.to(device, non_blocking=device.type == "cuda")


def with_earlier_steps(total: torch.Tensor, earlier: torch.Tensor | None) -> torch.Tensor:
    """The scale backs off if any optimizer has overflowed since it last changed."""
    return total if earlier is None else total + earlier


def _call(graph: Graph, device: torch.device, function: Callable[..., Any], *args: Any) -> Node:
    node = graph.call_function(function, args)
    node.meta["device"] = device
    return node


def _squares(graph: Graph, devices: Sequence[torch.device], batches: Node, factors: Node) -> list[Node]:
    squares = []
    for at, device in enumerate(devices):
        batch, factor = _item(graph, batches, at, "gradients"), _item(graph, factors, at, "factor")
        values = _call(graph, device, _reference.multiply, batch, factor)
        values = _call(graph, device, _reference.accumulate, batch, values)
        squares.append(_call(graph, device, _reference.sum_squares, batch, values))
    return squares


def _item(graph: Graph, items: Node, at: int, name: str) -> Node:
    return graph.create_node("call_function", operator.getitem, (items, at), name=f"{name}_{at}")


def backward_graph(device: torch.device) -> GraphModule:
    """(loss, gradient, scale, options): backward, seeded with the scale."""
    graph = Graph()
    loss, gradient, scale, options = map(graph.placeholder, ("loss", "gradient", "scale", "options"))
    graph.call_function(run_backward, (loss, _call(graph, device, _reference.seed, gradient, scale), options))
    graph.output(None)
    return GraphModule(torch.nn.Module(), graph, "ScaledBackward")


def unscale_graph(shape: Shape) -> GraphModule:
    """(batches, factors) -> each batch's sums of squares."""
    graph = Graph()
    graph.output(_squares(graph, shape.gradients, graph.placeholder("batches"), graph.placeholder("factors")))
    return GraphModule(torch.nn.Module(), graph, "Unscale")


def step_graph(shape: Shape) -> GraphModule:
    """Unscale, check, clip, update and adjust the scale. Gives the sums of squares, totals, and the next scale."""
    graph = Graph()
    names = "batches", "factors", "combine", "updates", "settings", "scale", "rule", "earlier"
    batches, factors, combine, updates, settings, scale, rule, earlier = map(graph.placeholder, names)
    squares = _squares(graph, shape.gradients, batches, factors)
    total = graph.create_node("call_function", agree, (squares, combine), name="total")
    for at, device in enumerate(shape.weights):
        batch = _item(graph, updates, at, "weights")
        local = graph.call_function(on_device, (total, device))
        grads = _call(graph, device, _reference.clip, batch, settings, local)
        stepped = _call(graph, device, _reference.apply_rule, batch, settings, grads)
        _call(graph, device, _reference.write_weights, batch, stepped, local)
    since_change = next_scale = None
    if shape.scale is not None:
        since_change = graph.call_function(
            with_earlier_steps, (graph.call_function(on_device, (total, shape.scale)), earlier)
        )
        next_scale = _call(graph, shape.scale, _reference.update_scale, scale, since_change, rule)
    graph.output((squares, total, since_change, next_scale))
    return GraphModule(torch.nn.Module(), graph, "Step")
