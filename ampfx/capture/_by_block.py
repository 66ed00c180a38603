"""Compiles what repeats in a stack of blocks once. The passes have seen the whole graph, so the cuts cost none of them.

    embed, block 0, block 1, ..., head      ->      first(...), blocks(...), blocks(...), ..., last(...)

The parts are called from one graph, so Dynamo is entered once, and its guards are those of the whole.
"""

from __future__ import annotations

import collections
import itertools
import operator
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.fx.node import map_arg

from ampfx._torch.frames import Compiler, compiler_of_module, uses_cuda_graphs
from ampfx._torch.fx import example_value, is_bookkeeping, selective_options, sets_grad_enabled
from ampfx._torch.modes import symbolic_sizes
from ampfx._torch.modules import own_modules
from ampfx._torch.tensors import FakeTensor
from ampfx.passes._aliases import is_written
from ampfx.passes._node_info import info
from ampfx.passes._parts import Part, block_of, part_of

Compile = Callable[[GraphModule, list[Any]], Any]
_FEWEST_BLOCKS = 8
_FEWEST_WEIGHTS = 4  # Entering the graph of a smaller block would cost more than running it.
_BLOCKS_IN_PART = 4  # Entering a compiled part costs the host half as much as a block's launches do.


def blocks_in(root: torch.nn.Module) -> list[torch.nn.Module]:
    """Those of each deep stack: many children of one class. Convolutions keep their layout only in one graph."""
    found = []
    for container in root.modules():
        counts = collections.Counter(map(type, own_modules(container).values()))
        for block in container.children():
            weights = list(block.parameters()) if counts[type(block)] >= _FEWEST_BLOCKS else []
            if len(weights) >= _FEWEST_WEIGHTS and all(weight.ndim < 4 for weight in weights):
                found.append(block)
    return found


def compiler_of_blocks(root: torch.nn.Module) -> Compiler | None:
    """The one that a user has given each block, as regional compilation does, if it can as well be given the model."""
    first, *others = [compiler_of_module(block) for block in blocks_in(root)] or [None]
    if first is None or uses_cuda_graphs(first.backend) or any(each != first for each in others):
        return None
    return first._replace(is_fullgraph=False)


def compile_by_block(graph: GraphModule, blocks: Collection[int], compile_part: Compile) -> Any:
    """`blocks` are ids of modules. None if the graph cannot be cut there, or too little of it repeats."""
    runs = _runs_of(graph, blocks) if blocks else []
    if len(runs) < 3 or not _can_be_cut(graph, runs):
        return None
    placeholders = graph.graph.find_nodes(op="placeholder")
    sizes = [node for node in placeholders if isinstance(example_value(node), torch.SymInt)]
    parts = [_with_dense_outputs(part_of(graph, run, sizes)) for run in runs]
    forms = [_form_of(part.body) for part in parts]
    if 3 * sum(map(len, set(forms))) > 2 * sum(map(len, forms)):
        return None

    whole, compiled = Graph(), {}
    nodes = {node: whole.placeholder(node.name) for node in placeholders}
    values = {node: example_value(node) for node in placeholders}
    mode = next(each.fake_mode for each in values.values() if isinstance(each, FakeTensor))
    for part, form in zip(parts, forms, strict=True):
        inputs = [values[node] for node in part.inputs]
        key = form, tuple(map(_kind_of, inputs))
        if key not in compiled:
            with mode, symbolic_sizes():
                results = part.body.forward(*inputs)
            compiled[key] = _as_function(compile_part(part.body, inputs)), results
        call = whole.call_function(compiled[key][0], tuple(map(nodes.get, part.inputs)))
        with mode, symbolic_sizes():
            values |= zip(part.outputs, map(_another, compiled[key][1]), strict=True)
        nodes |= {node: whole.call_function(operator.getitem, (call, at)) for at, node in enumerate(part.outputs)}
    whole.node_copy(graph.graph.output_node(), nodes.__getitem__)
    return GraphModule({}, whole).forward


def _as_function(compiled: Any) -> Callable[..., Any]:
    """fx would write a backend's own callable into the code by its name."""

    def part(*inputs: Any) -> Any:
        return compiled(*inputs)

    return part


def _runs_of(graph: GraphModule, blocks: Collection[int]) -> list[list[Node]]:
    """What comes before the blocks, each few blocks with the code that follows them, and what comes after the last."""
    nodes = [node for node in graph.graph.nodes if node.op not in ("placeholder", "output")]
    starts, current, end = [], None, 0
    for at, node in enumerate(nodes):
        block = block_of(next(iter(node.users), node) if node.op == "get_attr" else node, blocks)
        if node.target is operator.getitem and not isinstance(_value_of(node.args[0]), torch.Tensor) and at == end:
            block = current
        if block is not None:
            starts += [at] if block != current else []
            current, end = block, at + 1
    return [
        nodes[first:after]
        for first, after in itertools.pairwise(sorted({0, *starts[::_BLOCKS_IN_PART], end, len(nodes)}))
    ]


def _value_of(node: Any) -> Any:
    return info(node).value if isinstance(node, Node) and "ampfx" in node.meta else None


def _can_be_cut(graph: GraphModule, runs: list[list[Node]]) -> bool:
    """Only plain tensors and sizes may pass from one part to the next, and no setting of torch's."""
    inputs = map(example_value, graph.graph.find_nodes(op="placeholder"))
    if not all(type(value) in (FakeTensor, torch.SymInt) for value in inputs):
        return False
    for run in runs:
        inside, has_grad = set(run), torch.is_grad_enabled()
        for node in run:
            value = _value_of(node)
            is_plain = type(value) in (FakeTensor, torch.SymInt)
            if isinstance(value, torch.SymFloat) or (is_plain and has_free_unbacked_symbols(value)):
                return False
            if sets_grad_enabled(node.target):
                has_grad = bool(node.args[0])
            elif not node.users and value is None and not is_bookkeeping(node.target):
                return False
            is_passed_on = not inside.issuperset(node.users)
            if is_passed_on and (not is_plain or info(node).channels_last or _is_written_later(node, run[-1])):
                return False
        if has_grad != torch.is_grad_enabled():
            return False
    return True


def _is_written_later(node: Node, last: Node) -> bool:
    return isinstance(_value_of(node), torch.Tensor) and is_written(node, after=last)


def _with_dense_outputs(part: Part) -> Part:
    """A compiled part checks the strides of its inputs, and the compiler of the part before may choose them."""
    output: Any = part.body.graph.output_node()
    for node, original in zip(output.args[0], part.outputs, strict=True):
        if isinstance(value := _value_of(node), torch.Tensor) and any(each.op != "output" for each in original.users):
            with part.body.graph.inserting_before(output):
                dense = part.body.graph.call_method("contiguous", (node,))
            dense.meta["example_value"] = node.meta.setdefault("example_value", value)
            output.replace_input_with(node, dense)
    part.body.recompile()
    return part


def _form_of(graph: GraphModule) -> tuple[Any, ...]:
    """What two graphs have in common if they compute the same."""
    places = {node: f"%{at}" for at, node in enumerate(graph.graph.nodes)}
    form: list[Any] = [*selective_options(graph).values()]
    for node in graph.graph.nodes:
        if node.op == "get_attr":
            held = operator.attrgetter(node.target)(graph)
            form += ("(", *_form_of(held), ")") if isinstance(held, GraphModule) else [id(held)]
        else:
            arguments = repr(map_arg((node.args, node.kwargs), places.__getitem__))
            form.append(
                (node.op, None if node.op == "placeholder" else node.target, arguments, node.meta.get("recompute"))
            )
    return tuple(form)


def _kind_of(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return str(value)
    return str(
        (
            value.dtype,
            value.device,
            value.shape,
            value.stride(),
            value.requires_grad,
            isinstance(value, torch.nn.Parameter),
        )
    )


def _another(value: Any) -> Any:
    """A compiler would take one tensor that it is given twice for one input."""
    if not isinstance(value, torch.Tensor):
        return value
    return value.new_empty(value.shape).requires_grad_(value.requires_grad)
