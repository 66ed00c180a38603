"""Gives every node a dtype and a reason, by the op lists and by what earlier passes pinned. It rewrites nothing.

h = linear(x, w)        # bf16: allow list
h = batch_norm(h, ...)  # bf16 in and out; weights, statistics and arithmetic in fp32
y = exp(h)              # fp32: deny list
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ampfx._dtypes import CASTABLE, FP32, HALF
from ampfx._torch.tensors import tree_leaves, tree_map
from ampfx.passes._aliases import written_by
from ampfx.passes._node_info import (
    Narrowing,
    checkpointed,
    info,
    is_float,
    is_opaque,
    planned,
    retyped,
    subgraphs_of,
    tensor_inputs,
    traced,
)
from ampfx.passes._origins import origin_of
from ampfx.rules._catalog import Kind
from ampfx.rules._decide import Decision, cast_target, decide


def plan(graph: GraphModule) -> None:
    for node in graph.graph.nodes:
        own = info(node)
        if not node.op.startswith("call"):
            continue
        found = checkpointed(node)
        if found is not None:
            body, pairs = found
            for placeholder, argument in pairs:
                info(placeholder).value = planned(argument)
            plan(body)
            own.value = planned(body.graph.output_node().args[0])
        elif is_opaque(node):
            for subgraph in subgraphs_of(node):
                plan(subgraph)
        else:
            args, kwargs = planned(node.args), planned(node.kwargs)
            own.decision = _narrowed(node) or decide(
                own.policy, own.op, own.function, args, kwargs, origin_of(node), pinned=own.pinned, in_graph=True
            )
            own.value = _result(node, args, kwargs)


def _narrowed(node: Node) -> Decision | None:
    """The decision for a norm that `narrow_norms` marked."""
    own = info(node)
    if not own.narrowing:
        return None
    half, (x, *affine) = own.policy.half, tensor_inputs(node)
    if own.narrowing is Narrowing.IF_INPUT_IS_HALF and planned(x).dtype is not half:
        return None
    # A GPU's layer norm and RMS norm widen by themselves, given weights of the input's dtype. Casting those saves the
    # casts of the activations, which only a compiler would fuse. Its group norm keeps the statistics in half.
    wide = [n for n in affine if planned(n).dtype is not half]
    fits = planned(x).dtype is half and all(info(n).is_narrowable and not own.policy.compiled for n in wide)
    by_itself = fits and planned(x).is_cuda and own.op.name != "group_norm"
    own.rewrites += (("narrow_norms", "its result is half"),)
    return Decision(half, "fp32 arithmetic inside", fp32_inside=not by_itself)


def _result(node: Node, args: Any, kwargs: Any) -> Any:
    """The traced result, in the dtype that the op gives on its planned inputs."""
    own = info(node)
    before = traced(node)
    if node.target is operator.getitem and isinstance(args[0], (tuple, list)):
        return args[0][args[1]]
    floats = [leaf for leaf in tree_leaves(before) if is_float(leaf)]
    if not floats:
        return before
    if own.decision.signature is not None:
        return _with_dtypes(before, own.decision.signature.results)
    target = written_by(node)
    named = next((value for value in (*args, *kwargs.values()) if isinstance(value, torch.dtype)), None)
    sources = [n for n in node.all_input_nodes if is_float(info(n).value)]
    if target is not None:
        dtype = info(target).value.dtype
    elif own.op.kind in (Kind.CAST, Kind.FACTORY):
        unchanged = (
            args[0].dtype
            if own.op.name in ("to", "tensor", "as_tensor") and args and is_float(args[0])
            else floats[0].dtype
        )
        dtype = own.decision.dtype or cast_target(own.op, args, kwargs) or unchanged
    elif named is not None:
        dtype = FP32 if own.decision.dtype is FP32 and named in HALF and own.op.kind is not Kind.VIEW else named
    elif own.decision.dtype is not None:
        dtype = own.decision.dtype
    elif len(sources) > 1 and len(floats) == len(sources) and not isinstance(before, torch.Tensor):
        return type(before)(retyped(leaf, info(n).value.dtype) for leaf, n in zip(before, sources, strict=True))
    elif sources:
        dtype = info(sources[0]).value.dtype
    else:
        return before
    if dtype is floats[0].dtype or dtype not in CASTABLE:
        return before
    return tree_map(lambda leaf: retyped(leaf, dtype) if is_float(leaf) else leaf, before)


def _with_dtypes(result: Any, dtypes: tuple[torch.dtype, ...]) -> Any:
    """An extension op's result, with the dtypes that its trial gave. Without one, those that were traced."""
    if len(dtypes) != sum(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(result)):
        return result
    left = iter(dtypes)

    def convert(leaf: Any) -> Any:
        dtype = next(left) if isinstance(leaf, torch.Tensor) else None
        return retyped(leaf, dtype) if is_float(leaf) and dtype in CASTABLE else leaf

    return tree_map(convert, result)
