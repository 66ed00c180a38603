"""Which nodes may share memory, and which write to it. Where it cannot tell, the answer is yes."""

from __future__ import annotations

from torch.fx import Graph, Node

from ampfx._torch.fx import is_checkpoint_op, is_grad_mode_switch
from ampfx._torch.tensors import tree_leaves
from ampfx.passes._node_info import checkpointed, info, is_opaque, is_tensor, planned, subgraphs_of
from ampfx.rules import _lists
from ampfx.rules._catalog import Kind
from ampfx.rules._operands import Role, destination, map_operands

WATCHERS = ("register_hook", "retain_grad", "requires_grad")


def written_by(node: Node) -> Node | None:
    """The node that this one writes to in place, and gives back."""
    found = destination(info(node).op, node.args, node.kwargs)
    return found if isinstance(found, Node) else None


def writes_of(node: Node) -> list[Node]:
    """All the inputs that a node may write to."""
    own, inside = info(node), checkpointed(node)
    if inside is not None:
        written = written_in(inside[0].graph)
        return [outer for inner, outer in inside[1] if isinstance(outer, Node) and inner in written]
    if own.op.kind is Kind.OPAQUE and is_opaque(node):
        return list(filter(is_tensor, node.all_input_nodes))
    found = [destination(own.op, node.args, node.kwargs)]
    found += [node.args[at] if at < len(node.args) else node.kwargs.get(name) for at, name in own.op.written]
    if own.op.kind is Kind.BATCHNORM:
        found += running_stats_of(node)
    if own.op.name in ("embedding", "embedding_bag") and (
        node.kwargs.get("max_norm") or float in map(type, node.args[3:4])
    ):
        found += node.all_input_nodes  # It renormalises its table.
    return [each for each in tree_leaves(found) if isinstance(each, Node)]


def running_stats_of(node: Node) -> list[Node]:
    """The buffers that a batchnorm updates."""
    found = []

    def collect(operand: object, role: Role) -> object:
        if role is Role.KEPT and isinstance(operand, Node):
            found.append(operand)
        return operand

    map_operands(info(node).op, info(node).function, node.args, node.kwargs, collect)
    return found


def may_alias(node: Node, source: Node) -> bool:
    """Whether a node's result may share memory with one of its inputs."""
    op = info(node).op
    if written_by(node) is source:
        return True
    if is_opaque(node) or is_checkpoint_op(info(node).function) or op.name in _lists.VIEWS_OF_EACH:
        return is_tensor(node) and is_tensor(source)
    if not node.args or node.args[0] is not source:
        return False
    if op.kind is Kind.CAST:
        return getattr(planned(node), "dtype", None) is getattr(planned(source), "dtype", False)
    # An extension op that is inert returns a view by its schema, or waits for a collective.
    is_view = (op.keeps_numbers and op.name not in _lists.COPIES) or (op.is_extension and op.kind is Kind.INERT)
    return (is_view or op.name in _lists.MAY_RETURN_INPUT) and is_tensor(node)


def aliases_of(node: Node) -> set[Node]:
    """A node, what it is a view of, and all other views of those."""
    found, waiting = {node}, [node]
    while waiting:
        each = waiting.pop()
        near = {source for source in each.all_input_nodes if may_alias(each, source)}
        near |= {user for user in each.users if may_alias(user, each)}
        waiting += near - found
        found |= near
    return found


def is_written(node: Node, after: Node | None = None) -> bool:
    """Whether the graph may write to this value's memory once it has been made, or after another node."""
    start, aliases = after or node, aliases_of(node)
    readers = {user for alias in aliases for user in alias.users if user > start}
    return any(not aliases.isdisjoint(writes_of(user)) for user in readers)


def may_be_watched(node: Node) -> bool:
    """Whether other code can get this value, or an alias, and put a hook on it or ask for its gradient."""
    readers = {user for alias in aliases_of(node) for user in alias.users}
    return any(each.op == "output" or hides_effects(each) or info(each).op.name in WATCHERS for each in readers)


def written_in(graph: Graph) -> set[Node]:
    """All the nodes whose memory a graph may write to. Asking of each input would walk a deep graph for each."""
    found: set[Node] = set()
    for target in (target for node in graph.nodes for target in writes_of(node)):
        found |= set() if target in found else aliases_of(target)
    return found


def hides_effects(node: Node) -> bool:
    """Whether a node may change any value or the grad mode, and not only its inputs."""
    return is_grad_mode_switch(node.target) or is_opaque(node) or bool(subgraphs_of(node))


def is_barrier(node: Node) -> bool:
    """Whether some value that is read before this node may differ, or differ in its gradient, when read after it."""
    return hides_effects(node) or bool(writes_of(node))
