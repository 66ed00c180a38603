"""Makes one node of the linear layers on one input, such as those of q, k and v.

    q, k = linear(x, Layer(wq)), linear(x, Layer(wk))      ->      q, k = linear_layers(x, [Layer(wq), Layer(wk)])

Their matmuls then add up the input's gradient, their adapters share launches, and FP8 quantises the input once.
"""

from __future__ import annotations

from torch.fx import GraphModule, Node

from ampfx._dtypes import MOST_HALF_SUMS
from ampfx.passes._aliases import is_barrier, is_written
from ampfx.passes._node_info import info, is_view, planned
from ampfx.passes._patterns import mark, may_rewrite, path_from
from ampfx.passes._rewrite import erase_unread, hand_over
from ampfx.passes.linear._fuse_adapters import source_of_input
from ampfx.passes.linear._node import Linear, add_results, linear_of, set_fields
from ampfx.rules._substitutes import is_large

_NAME = "group_linear_layers"
_REACH = 16


def group_linear_layers(graph: GraphModule) -> None:
    groups: dict[tuple[object, ...], list[list[Linear]]] = {}
    barriers = 0
    for node in graph.graph.nodes:
        barriers += is_barrier(node)
        found, policy = linear_of(node), info(node).policy
        if found is None or found.layer.multiple > 1 or info(node).runs_eagerly or not may_rewrite(node, _NAME):
            continue
        if policy.activation_memory == 1 or found.precision.fp8:
            others = groups.setdefault((source_of_input(found), barriers, found.precision, policy), [])
            if others and _may_join(found, others[-1]):
                others[-1].append(found)
            else:
                others.append([found])
    for group in (group for others in groups.values() for group in others if len(group) > 1 and _pays(group)):
        _merge([each for each in (set_fields(_anew(each), _NAME) for each in group) if each is not None])


def _anew(found: Linear) -> Linear:
    """Its input may have been the result of a layer that has been replaced since."""
    return linear_of(found.node) or found


def _may_join(found: Linear, group: list[Linear]) -> bool:
    """Results that never meet may each get a backward of their own, and one node can run only once."""
    scales = {each.layer.scale for each in (found, *group) if each.layer.up is not None and not each.layer.is_projected}
    is_ready = all(_views_to_move(each, group[0].node) is not None for each in filter(None, found.layer.tensors))
    fits = len(group) < MOST_HALF_SUMS and len(scales) <= 1 and is_ready and not is_written(found.x)
    return fits and not _reached_from(found.node).isdisjoint(_reached_from(group[0].node))


def _views_to_move(node: Node, first: Node) -> list[Node] | None:
    """The views that must be made earlier for a weight to be there at `first`, or None if that is not enough."""
    if node < first:
        return []
    earlier = _views_to_move(node.all_input_nodes[0], first) if len(node.all_input_nodes) == 1 else None
    return [*earlier, node] if earlier is not None and is_view(node) else None


def _reached_from(node: Node) -> set[Node]:
    reached: set[Node] = set()
    front = {node}
    for _ in range(_REACH):
        front = {user for each in front for user in each.users if user.op != "output"} - reached
        reached |= front
    return reached


def _pays(group: list[Linear]) -> bool:
    if any(each.layer.up is not None or each.precision.fp8 for each in group):
        return True
    trains = planned(group[0].node).requires_grad and planned(group[0].x).requires_grad
    return bool(trains) and is_large(info(group[0].node).policy, *(planned(each.layer.weight) for each in group))


def _merge(group: list[Linear]) -> None:
    if len(group) < 2:
        return
    for weight in (weight for each in group for weight in filter(None, each.layer.tensors)):
        for view in _views_to_move(weight, group[0].node) or ():
            group[0].node.prepend(view)
    casts = [node for each in group for node in path_from(source_of_input(each), each.x)]
    for each, result in zip(group, add_results(group), strict=True):
        mark(result, _NAME, "it shares a node with the other layers on its input")
        hand_over(each.node, result)
    erase_unread(casts)
