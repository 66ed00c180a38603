"""Runs stacks of convolutions in the channels-last layout, which their half kernels prefer.

    h = relu(batch_norm(conv2d(x, w)))          h = relu(batch_norm(conv2d(to_channels_last(x), to_channels_last(w))))
    h = max_pool2d(h, 2)                ->      h = to_contiguous(max_pool2d(h, 2))
    y = h.view(n, -1)                           y = h.view(n, -1)

A value stays channels-last only if every op that reads it is blind to layout. Any other gets its layout back where it
is made, so its views, its aliases, dropout's masks and the model's outputs are as they were. Weights keep theirs.
"""

from __future__ import annotations

import collections
import math

from torch.fx import GraphModule, Node

from ampfx._dtypes import HALF
from ampfx._hardware import is_native
from ampfx.kernels.layers.convolution._faults import channels_last_fault, geometry_of
from ampfx.kernels.layers.convolution._layout import to_channels_last, to_contiguous
from ampfx.passes._aliases import may_alias, written_by
from ampfx.passes._node_info import add_call, info, planned
from ampfx.passes._patterns import (
    add_before,
    arguments,
    changes_dtype_only,
    for_each_axis,
    is_contiguous,
    is_dense_float,
    mark,
    may_be_large,
    may_rewrite,
    shape_of,
)
from ampfx.rules import _lists

_NAME = "channels_last"


def channels_last(graph: GraphModule) -> None:
    stacks: dict[Node, list[Node]] = {}  # For each op that would get channels-last input, all those joined to it.
    kept: set[Node] = set()
    for node in graph.graph.nodes:
        sources = [source for source in node.all_input_nodes if source in kept]
        if not (_is_worthy_convolution(node) or (sources and _is_blind(node))):
            continue
        joined = {id(stacks[source]): stacks[source] for source in sources}.values()
        stack = [node, *(member for earlier in joined for member in earlier)]
        stacks |= dict.fromkeys(stack, stack)
        if _has_layout(node) and (not _may_alias(node) or node.args[0] in kept) and not _escapes(node):
            kept.add(node)

    # Alone, a convolution gains less than the two changes of layout cost.
    gains = collections.Counter(
        id(stack) for node, stack in stacks.items() if info(node).op.name in (*_lists.IMAGE_CONVOLUTIONS, "max_pool2d")
    )
    for node, stack in stacks.items():
        if gains[id(stack)] < 2:
            continue
        info(node).channels_last = node in kept
        if info(node).op.name in _lists.IMAGE_CONVOLUTIONS:
            for at, operand in enumerate(node.args[:2]):
                if operand not in kept:
                    node.update_arg(at, add_before(node, to_channels_last, (operand,), planned(operand)))
            mark(node, _NAME, "in channels-last layout")
        else:  # Otherwise the gradient that flows back to such an operand would be channels-last.
            for operand in node.all_input_nodes:
                if operand not in kept and _has_layout(operand) and operand is not written_by(node):
                    node.replace_input_with(operand, add_before(node, to_channels_last, (operand,), planned(operand)))
        if node not in kept and _has_layout(node) and not _may_alias(node):
            with graph.graph.inserting_after(node):
                restored = add_call(node, to_contiguous, (node,), {}, planned(node))
            node.replace_all_uses_with(restored, delete_user_cb=lambda user, restored=restored: user is not restored)  # type: ignore[misc]


def _is_image(node: object) -> bool:
    return isinstance(node, Node) and is_dense_float(node) and planned(node).ndim == 4 and is_contiguous(node)


def _has_layout(node: Node) -> bool:
    """With one channel or one pixel, the two layouts are the same."""
    return _is_image(node) and shape_of(node)[1] > 1 and math.prod(shape_of(node)[2:]) > 1


def _is_worthy_convolution(node: Node) -> bool:
    if (
        info(node).op.name not in _lists.IMAGE_CONVOLUTIONS
        or len(node.args) < 2
        or not all(map(_is_image, (node, *node.args[:2])))
    ):
        return False
    value = planned(node)
    if not (may_rewrite(node, _NAME) and info(node).policy.eager and value.dtype in HALF):
        return False  # Inductor chooses layouts itself.
    geometry = geometry_of(info(node).op.name, planned(node.args), planned(node.kwargs))
    if geometry is not None and channels_last_fault(geometry):
        return False
    x, weight, out = (shape_of(each) for each in (*node.args[:2], node))  # type: ignore[arg-type]
    # An fp32 kernel that stands in for a half one would otherwise reorder both operands itself.
    if math.prod(weight[2:]) == 1 or value.is_cuda or not is_native(value.device, value.dtype):
        pays = value.is_cpu or value.is_cuda
    else:  # A CPU pays for transposing the weights, and their gradient, by transposing fewer activations.
        pays = value.is_cpu and math.prod(x) + math.prod(out) >= 2 * math.prod(weight)
    return pays and (may_be_large(*x) or may_be_large(*out))


def _is_blind(node: Node) -> bool:
    """Whether an op gives the same numbers for any layout of its inputs, and its result's can be put right."""
    name = info(node).op.name
    if name in _lists.IMAGE_CONVOLUTIONS:
        return _is_worthy_convolution(node)
    if name == "avg_pool2d" and is_dense_float(node) and not planned(node).is_cpu:
        # In torch 2.11, CUDA's channels-last backward ignores the padding:
        # https://github.com/pytorch/pytorch/issues/188344
        padding = arguments(node, input=None, kernel_size=None, stride=None, padding=0)[-1]
        if for_each_axis(padding, 2) != (0, 0):
            return False
    if name == "mean":
        return is_dense_float(node) and shape_of(node) in (
            shape_of(node.all_input_nodes[0])[:2] + ones for ones in ((), (1, 1))
        )
    return (
        (name in _lists.LAYOUT_BLIND or changes_dtype_only(node))
        and _is_image(node)
        and "out" not in node.kwargs
        and bool(node.args)
    )


def _may_alias(node: Node) -> bool:
    return isinstance(node.args[0], Node) and may_alias(node, node.args[0])


def _escapes(node: Node) -> bool:
    """Whether an op that could tell the layout reads this value, or an alias of it."""
    for user in node.users:
        is_alias = _is_blind(user) and _may_alias(user) and user.args[0] is node
        if not (_is_blind(user) or info(user).op.name == "size") or (is_alias and _escapes(user)):
            return True
    return False
