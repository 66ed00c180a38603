"""Finds the layers that FP8's three bits of mantissa would harm, by what reads their result before the next layer."""

from __future__ import annotations

from torch.fx import Node

from ampfx._torch.tensors import tree_leaves
from ampfx.passes._aliases import written_by
from ampfx.passes._node_info import checkpointed, info, is_float, planned, tensor_inputs
from ampfx.passes._patterns import changes_dtype_only, is_dense_float, shape_of
from ampfx.rules import _lists
from ampfx.rules._catalog import Kind
from ampfx.rules._marks import Feed

_CHOICES = ("topk", "sort", "softmax", "softmin", "gumbel_softmax", "argmax", "argmin", "argsort", "multinomial")
_STEEP = _lists.STEEP | _lists.PERIODIC
_HEAD = "it is a head"


class Roles:
    """The judge of the layers in one graph and its checkpoints."""

    def __init__(self, nodes: list[Node], *, ends_model: bool) -> None:
        """`nodes` are those of all these graphs. With `ends_model`, what the outermost returns leaves the model."""
        self._ends_model = ends_model
        self._top = nodes[0].graph
        self._widths = {shape_of(node)[-1:] for node in self._top.find_nodes(op="placeholder") if _is_batch(node)}
        self._callers = {found[0].graph: node for node in nodes if (found := checkpointed(node))}

    def why_not(self, layer: Node, x: Node) -> str | None:
        """For a product of `x` and a weight."""
        readers, leaving, goes_on = self._follow(layer, x)
        names = [info(each).op.name for each in readers]
        choice = next((name for name in names if name in _CHOICES), None)
        if choice is not None and (goes_on or "topk" in names):
            return f"it is a router, whose result goes to {choice}"
        if choice is not None or _lists.LOSSES.intersection(names):
            return _HEAD
        if leaving and not goes_on:
            if self._ends_model:
                return _HEAD
            # A block's last layer gives the width that the block got, and attention's first ones split theirs.
            width = shape_of(layer)[-1:]
            if width not in {*self._widths, shape_of(x)[-1:]} and any(shape_of(each)[-1:] == width for each in leaving):
                return "it may be a head, whose result leaves the graph"
        fragile = next((each for each in readers if info(each).pinned or info(each).op.name in _STEEP), None)
        return None if fragile is None else f"it feeds fragile maths, at {info(fragile).op.spelling}"

    def _follow(self, layer: Node, x: Node) -> tuple[list[Node], list[Node], bool]:
        """The ops that read the result, what leaves the graph, and whether it reaches a layer or a residual sum."""
        readers: dict[Node, None] = {}
        waiting, leaving, goes_on = [layer], [], False
        while waiting:
            value = waiting.pop()
            for reader in self._readers_of(value):
                if reader.op == "output":
                    leaving += [value] * is_dense_float(value)
                elif _is_layer(reader) or _is_residual(reader, layer, x):
                    goes_on = True
                elif reader not in readers:
                    readers[reader] = None
                    if any(map(is_float, tree_leaves(planned(reader)))):
                        waiting.append(reader)
                    elif (target := written_by(reader)) is not None:
                        waiting.append(target)
        return list(readers), leaving, goes_on

    def _readers_of(self, value: Node) -> list[Node]:
        """Into and out of checkpoints. An op that reads only the value's shape is none."""
        found = []
        for user in value.users:
            if (inside := checkpointed(user)) is not None:
                found += [inner for inner, outer in inside[1] if outer is value]
            elif user.op == "output" and user.graph in self._callers:
                places = [at for at, each in enumerate(tree_leaves(user.args)) if each is value]
                found += [item for item in self._callers[user.graph].users if item.args[1] in places]
            elif user.op == "output":
                found += [user] * (user.graph is self._top)
            elif value in tensor_inputs(user):
                found.append(user)
        return found


def _is_batch(node: Node) -> bool:
    return is_dense_float(node) and planned(node).ndim > 1 and info(node).feed is not Feed.WEIGHTS


def _is_layer(node: Node) -> bool:
    own = info(node)
    return own.op.kind in (Kind.ALLOW, Kind.BATCHNORM) or own.op.name in _lists.NORMS or own.holds_half_matmul


def _is_residual(node: Node, layer: Node, x: Node) -> bool:
    """Whether it adds a value that was there before the layer's input. An adapter's term comes after that."""
    terms = [_uncast(each) for each in tensor_inputs(node)] if info(node).op.name in ("add", "addcmul", "lerp") else []
    earlier = [
        each for each in terms if each.graph is not layer.graph or each <= _uncast(x) or each.op == "placeholder"
    ]
    return any(_is_batch(each) and planned(each).numel() > shape_of(layer)[-1] for each in earlier) and len(terms) > 1


def _uncast(node: Node) -> Node:
    return _uncast(node.all_input_nodes[0]) if changes_dtype_only(node) else node
