"""What the passes know about each node, kept in `node.meta["ampfx"]`, and the graph helpers that they share."""

from __future__ import annotations

import dataclasses
import enum
import functools
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from ampfx._dtypes import CASTABLE
from ampfx._torch.fx import example_value, is_checkpoint_op
from ampfx._torch.tensors import is_functorch_wrapped, tree_leaves
from ampfx.kernels.layers.linear._fp8 import Recipe
from ampfx.passes._fake_values import fake_result
from ampfx.rules import _lists
from ampfx.rules._catalog import Kind, Op, named, op_of
from ampfx.rules._decide import UNTOUCHED, Decision
from ampfx.rules._marks import Feed
from ampfx.rules._operands import Args, Kwargs, operands_read
from ampfx.rules._policy import Policy

ENDS_MODEL = "ampfx_ends_model"
"""A key of a graph's `meta`: what it returns is the model's output."""
_NO_OP = Op("", Kind.INERT)
_ITEM = Op("", Kind.INERT, keeps_numbers=True)  # Of a tuple.
_RANDOM = re.compile(
    "dropout|attention|rand|bernoulli|normal$|uniform|multinomial|gumbel|rrelu|exponential|poisson$|lowrank|lobpcg"
)
_CAST = op_of(torch.Tensor.to)


class NotPlannableError(Exception):
    """Raised for a graph that the passes cannot be right about, so that its code goes to the scope."""


class Narrowing(enum.IntEnum):
    """When a norm is to give a half result."""

    NEVER = 0
    IF_INPUT_IS_HALF = 1
    ALWAYS = 2


@dataclasses.dataclass
class NodeInfo:
    """What the passes know about one node. Analyses write it, and rewrites read it."""

    policy: Policy
    op: Op = _NO_OP
    function: Any = None
    feed: Feed = Feed.DATA
    widened: bool = False
    """Its author cast this value to fp32."""
    is_constant: bool = False
    """This value is a parameter that is marked as wide, or a view of one."""
    is_narrowable: bool = False
    """This value is fp32 only because parameters are."""
    is_near_finfo: bool = False
    """Its constants may have come from `torch.finfo`."""
    pinned: str | None = None
    """A pass's reason to run this node in fp32."""
    remark: str | None = None
    """What a pass changed here, for `explain`."""
    aside: str | None = None
    """What `explain` adds to the reason."""
    rewrites: tuple[tuple[str, str], ...] = ()
    """The passes that made this node faster, each with what it did."""
    narrowing: Narrowing = Narrowing.NEVER
    channels_last: bool = False
    """It has that layout when the graph runs, although `value` is contiguous."""
    decision: Decision = UNTOUCHED
    value: Any = None
    """A fake value of the dtype that the plan gives this node."""
    holds_half_matmul: bool = False
    """This loss has been fused with the linear layer before it."""
    could_be_lazy: bool = False
    """This linear layer would be fused with its loss under `lazy_logits`."""
    fp8: Recipe | None = None
    """Set if this layer multiplies in FP8."""
    weights_per_row: int = 0
    """For a result of ampfx's linear node, the multiplications that each of its rows took."""
    is_deferred: bool = False
    """These logits reach the model's caller as a lazy copy."""
    runs_eagerly: bool = False
    """A compiler is not to get this node, nor what reads it."""
    draws: bool = False
    """A dropout has been fused into this op."""
    module: str = ""
    """The module that ran this node, relative to the one whose method was captured."""
    added: bool = False
    """ampfx wrote this node; the model's author did not."""

    @property
    def depends_on_parameter(self) -> bool:
        return self.feed is not Feed.DATA

    def __deepcopy__(self, memo: dict[int, Any]) -> NodeInfo:
        return dataclasses.replace(self)  # Fake values belong to their mode, and are never written to.


def info(node: Node) -> NodeInfo:
    return node.meta["ampfx"]  # type: ignore[no-any-return]


def add_info(node: Node, policy: Policy) -> None:
    function = {"call_function": node.target, "call_method": getattr(torch.Tensor, str(node.target), None)}.get(node.op)
    op = _NO_OP if function is None else op_of(function)
    if op.kind is Kind.LOOKUP and op.name == "getitem" and not isinstance(traced(node.args[0]), torch.Tensor):
        op = _ITEM
    elif function is getattr and node.args[1] in _lists.VIEWS:
        op = named(str(node.args[1]), computes=False)
    # A new dict: Dynamo gives a branch's input the very `meta` of the node that is passed to it.
    node.meta = {**node.meta, "ampfx": NodeInfo(policy, op, function, value=example_value(node))}


def traced(argument: Any) -> Any:
    """An argument with the values that Dynamo traced in place of its nodes."""
    return map_arg(argument, example_value)


def planned(argument: Any) -> Any:
    """An argument with the planned values in place of its nodes."""
    return map_arg(argument, lambda node: info(node).value)


def retyped(value: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if is_functorch_wrapped(value):  # Its level has been left by now, so no op runs on it.
        raise NotPlannableError("it computes under vmap or another torch.func transform")
    with torch.enable_grad():
        return value if value.dtype is dtype else fake_result(torch.Tensor.to, value, dtype)  # type: ignore[no-any-return]


def is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in CASTABLE


def is_tensor(node: Node) -> bool:
    """Whether a node's value is a tensor, or holds one."""
    return any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(info(node).value))


def tensor_inputs(node: Node) -> list[Node]:
    """The tensors whose numbers this node computes on."""
    return operands_read(info(node).op, list(filter(is_tensor, node.all_input_nodes)))


def draws_numbers(node: Node) -> bool:
    """Whether this op may use a random generator."""
    return info(node).draws or _RANDOM.search(info(node).op.name) is not None


def is_view(node: Node) -> bool:
    """Whether this node passes its first input on, rearranged or copied but with the same floating numbers."""
    if not (info(node).op.keeps_numbers and node.args and isinstance(node.args[0], Node)):
        return False
    return any(map(is_float, tree_leaves(info(node).value))) and is_tensor(node.args[0])


def is_opaque(node: Node) -> bool:
    """Whether a node runs code that the lists say nothing of. Its inputs keep the dtypes that they were traced with."""
    if node.op != "call_function" or info(node).added or is_checkpoint_op(info(node).function):
        return node.op == "call_module"
    return info(node).op.kind is Kind.OPAQUE or bool(subgraphs_of(node))


def subgraphs_of(node: Node) -> list[GraphModule]:
    """The graphs that a higher-order op, such as a checkpoint, runs."""
    owner = node.graph.owning_module
    found = [getattr(owner, str(n.target), None) for n in node.all_input_nodes if n.op == "get_attr"]
    return [graph for graph in found if isinstance(graph, GraphModule)]


def checkpointed(node: Node) -> tuple[GraphModule, list[tuple[Node, Any]]] | None:
    """A checkpoint's graph, and each of its placeholders with the argument that it receives."""
    if not is_checkpoint_op(info(node).function):
        return None
    (body,) = subgraphs_of(node)
    return body, list(zip(body.graph.find_nodes(op="placeholder"), node.args[1:], strict=True))


def all_graphs(graph: GraphModule) -> Iterator[GraphModule]:
    """A graph and those nested in it."""
    return (module for module in graph.modules() if isinstance(module, GraphModule))


@functools.cache
def _method_names() -> dict[int, str]:
    return {id(getattr(torch.Tensor, name)): name for name in sorted(dir(torch.Tensor), key=len, reverse=True)}


def call_target(function: Any) -> tuple[str, Any]:
    """A node's `op` and `target` for a call of this function."""
    name = _method_names().get(id(function))
    if name is not None and getattr(torch.Tensor, name) is function:
        return "call_method", name
    return "call_function", function


def add_call(near: Node, function: Any, args: Args, kwargs: Kwargs, value: Any = None) -> Node:
    """Add a node at the graph's insertion point, with the module and source line of `near`."""
    node = near.graph.create_node(*call_target(function), args, kwargs)
    node.meta = {name: near.meta[name] for name in ("nn_module_stack", "stack_trace") if name in near.meta}
    node.meta["example_value"] = value
    node.meta["ampfx"] = NodeInfo(
        info(near).policy, op_of(function), function, info(near).feed, value=value, added=True
    )
    return node


def is_added_cast(node: Node) -> bool:
    return info(node).added and info(node).op is _CAST
