"""What the passes that match patterns share."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from ampfx._dtypes import FP32, HALF
from ampfx._torch.tensors import FakeTensor, size_hint
from ampfx.kernels.runtime._fused_op import SMALLEST, FusedOp
from ampfx.passes._node_info import add_call, info, is_added_cast, is_float, planned
from ampfx.rules._catalog import Kind
from ampfx.rules._operands import Args

RESHAPES, TRANSPOSES = ("view", "reshape"), ("transpose", "permute", "movedim", "swapaxes")
_OPTIONS = ("alpha", "rounding_mode", "out")


def name_of(node: object) -> str:
    """The op's name, if this is a node that makes a new tensor."""
    if not isinstance(node, Node) or info(node).op.writes_first(node.args, node.kwargs):
        return ""
    return info(node).op.name


def arguments(node: Node, **defaults: Any) -> list[Any]:
    """A call's arguments, by the names and in the order of `defaults`."""
    return [
        node.args[at] if at < len(node.args) else node.kwargs.get(*item) for at, item in enumerate(defaults.items())
    ]


def for_each_axis(option: Any, count: int) -> tuple[int, ...] | None:
    """The constants of a convolution's or pool's option, which may give one number for all axes."""
    numbers = tuple(option) if isinstance(option, (tuple, list)) else (option,)
    if not all(type(number) is int for number in numbers) or len(numbers) not in (1, count):
        return None
    return numbers * (count // len(numbers))


def operands(node: object, name: str) -> tuple[Any, Any] | None:
    """The two sides of a plain `a + b`, `a / b` or the like, in the order in which they are written."""
    if not isinstance(node, Node) or name_of(node) != name or len(node.args) != 2 or set(node.kwargs) & {*_OPTIONS}:
        return None
    reflected = info(node).function.__name__.startswith(("__r", "rsub"))
    return node.args[::-1] if reflected else node.args  # type: ignore[return-value]


def both_ways(node: object, name: str) -> list[tuple[Any, Any]]:
    pair = operands(node, name)
    return [] if pair is None else [pair, pair[::-1]]


def is_number(value: object) -> bool:
    return type(value) in (int, float)


def changes_dtype_only(node: object) -> bool:
    """Whether this is a cast between fp32 and the half types that leaves device and layout alone."""
    if not isinstance(node, Node) or info(node).op.kind is not Kind.CAST or "memory_format" in node.kwargs:
        return False
    before, after = planned(node.args[0]), planned(node)
    return is_float(before) and is_float(after) and before.device == after.device


def is_returned(node: Node) -> bool:
    """Whether other code gets this value, and may put a hook on it. The graph's own ops must then go on reading it."""
    return any(user.op == "output" for user in node.users)


def before_widening(node: Node) -> Node:
    """The half value that a cast to fp32 reads, or the node itself if it is no such cast."""
    widens = changes_dtype_only(node) and planned(node).dtype is FP32 and planned(node.args[0]).dtype in HALF
    return node.all_input_nodes[0] if widens and not is_returned(node) else node


def before_cast_to_half(node: Node) -> Node:
    """The fp32 value that a cast of ampfx's reads, or the node itself if it is no such cast."""
    return node.all_input_nodes[0] if is_added_cast(node) and planned(node.args[0]).dtype is FP32 else node


def rate_of_dropout(node: Node) -> float | None:
    """For a plain dropout with a constant rate, which is 0 in evaluation."""
    if info(node).function is not F.dropout:
        return None
    _, p, training, in_place = arguments(node, input=None, p=0.5, training=True, inplace=False)
    return p * training if is_number(p) and isinstance(training, bool) and not in_place else None


def before_no_ops(node: Node) -> Node:
    """What a value was before any casts and dropouts that return their input."""
    source = node.args[0] if node.args else None
    if not (isinstance(source, Node) and is_float(planned(source))):
        return node
    has_options = len(node.args) + len(node.kwargs) > 2 or "copy" in node.kwargs
    is_same = changes_dtype_only(node) and planned(source).dtype is planned(node).dtype and not has_options
    return before_no_ops(source) if is_same or rate_of_dropout(node) == 0 else node


def path_from(first: Node, last: Node) -> list[Node]:
    """The nodes from `last` back along first arguments, without `first`."""
    return [] if last is first else [last, *path_from(first, last.args[0])]  # type: ignore[arg-type]


def nodes_between(first: Node, last: Node) -> list[Node]:
    """In the order of the graph, without those two."""
    found, node = [], first
    while node is not last and (node := node.next) is not last:
        found.append(node)
    return found


def sizes_of(reshape: Node) -> list[Any]:
    return list(reshape.args[1]) if isinstance(reshape.args[1], (tuple, list)) else list(reshape.args[1:])


def keeps_last_dim(node: Node) -> bool:
    """Whether this is a reshape of the leading dimensions alone, which is given each size."""
    if name_of(node) not in RESHAPES or len(node.args) < 2 or not is_dense_float(node.args[0]):
        return False
    return len(sizes_of(node)) == planned(node).ndim and shape_of(node)[-1:] == shape_of(node.all_input_nodes[0])[-1:]


def moved_dims(node: Node) -> list[int] | None:
    """For each dimension of a transposition's result, the input's that it is."""
    if len(node.all_input_nodes) > 1:
        return None
    sizes = torch.empty(tuple(range(planned(node).ndim)), device="meta")
    return list(info(node).function(sizes, *node.args[1:], **node.kwargs).shape)


def reads_only_sizes(node: Node) -> bool:
    return node.target in ("size", "dim") or (node.target is getattr and node.args[1] in ("shape", "ndim"))


def sole_user(node: Node | None) -> Node | None:
    return next(iter(node.users)) if node is not None and len(node.users) == 1 else None


def with_narrowing(node: Node) -> Node:
    """The cast to half that is all that reads a node, or else the node."""
    user = sole_user(node)
    narrows = user is not None and changes_dtype_only(user) and user.args[0] is node and planned(user).dtype in HALF
    return user if user is not None and narrows else node


def shape_of(node: Node) -> tuple[int, ...]:
    """As it was traced. Reading it adds no guard."""
    return tuple(map(size_hint, planned(node).shape))


def memory_order(node: Node) -> list[int]:
    """A value's dimensions of more than one element, from the outermost in memory."""
    strides = [size_hint(stride) for stride in planned(node).stride()]
    return sorted((dim for dim, size in enumerate(shape_of(node)) if size > 1), key=lambda dim: -strides[dim])


def is_contiguous(node: Node) -> bool:
    expected = 1
    for size, stride in zip(shape_of(node)[::-1], planned(node).stride()[::-1], strict=True):
        if size > 1 and size_hint(stride) != expected:
            return False
        expected *= size
    return True


def is_channels_last(node: Node) -> bool:
    """As it was traced, or as the pass of that name has left it."""
    return info(node).channels_last or (planned(node).ndim == 4 and memory_order(node) in ([0, 2, 3, 1], [2, 3, 1]))


def is_dense_float(node: object) -> bool:
    """Whether this is an ordinary tensor in fp32 or half: not sparse, nested or of a subclass."""
    value = planned(node) if isinstance(node, Node) else None
    return is_float(value) and type(value) is FakeTensor and value.layout is torch.strided and not value.is_nested


def may_be_large(*sizes: Any) -> bool:
    """Whether a tensor of these sizes can be worth a kernel. One whose size changes is judged again at each call."""
    return not all(isinstance(size, int) for size in sizes) or torch.Size(sizes).numel() >= SMALLEST


def may_rewrite(node: Node, rewrite: str) -> bool:
    """Not in a region that runs in fp32, and not an op on which the user or a protecting pass has decided."""
    own = info(node)
    return own.policy.allows(rewrite) and not own.pinned and own.op.name not in own.policy.deny


def may_use_kernel(node: Node, op: FusedOp, rewrite: str) -> bool:
    """A quick test before any matching: whether a fused op has a kernel that could pay for this node's result."""
    return (
        is_dense_float(node) and info(node).policy.eager and may_rewrite(node, rewrite) and op.pays_for(planned(node))
    )


def add_before(node: Node, function: Any, args: Args, value: Any = None, **kwargs: Any) -> Node:
    with node.graph.inserting_before(node):
        return add_call(node, function, args, kwargs, value)


def mark(node: Node, rewrite: str, text: str) -> None:
    """Tell `explain` what a pass did here."""
    info(node).rewrites += ((rewrite, text),)
