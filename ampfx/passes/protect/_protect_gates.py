"""Keeps a gate or a decay in fp32 if a value is multiplied by such factors many times over.

bf16 rounds 0.999 to 1, and so a state that should fade by a fifth in 200 steps does not fade at all.

    keep = sigmoid(h)                    # half     ->     keep = sigmoid(h)                    # fp32
    state = keep[t] * state + u[t]       # eight times or more

The same holds for a gate that is raised to a high power, and for a constant factor just below 1.
"""

from __future__ import annotations

from typing import Any

from torch.fx import GraphModule, Node

from ampfx._dtypes import LONG_CHAIN
from ampfx.passes._node_info import info, is_view, tensor_inputs
from ampfx.passes._patterns import is_number
from ampfx.passes.protect._pins import pin
from ampfx.rules import _lists
from ampfx.rules._catalog import Kind
from ampfx.rules._marks import Feed

_REASON = "a gate or a decay is applied many times, which multiplies its rounding error"
_SLOW_DECAY = 0.9
_MULTIPLY, _PASS_ON = ("mul", "addcmul", "lerp"), ("add", "sub", "where")


def protect_gates(graph: GraphModule) -> None:
    gates: set[Node] = set()
    steps: dict[Node, int] = {}  # The most gates that a value has passed through, with nothing but sums between.
    for node in graph.graph.nodes:
        steps[node] = max((steps[state] + gated for state, gated in _states(node, gates)), default=0)
        if _is_gate(node, gates):
            gates.add(node)

    chain: set[Node] = set()
    exact: set[Node] = set()
    for node in reversed(graph.graph.nodes):
        if steps[node] and (node in chain or (steps[node] >= LONG_CHAIN and info(node).op.name in _MULTIPLY)):
            chain.update(state for state, _ in _states(node, gates))
        elif not (node in exact or (node in gates and _is_high_power(node))):
            continue
        exact.update(gates.intersection(node.all_input_nodes))
        if node.op.startswith("call") and not is_view(node):
            pin(node, _REASON)


def _is_gate(node: Node, gates: set[Node]) -> bool:
    """A saturating function, an exponential or a weight, or a value that is made from those and data alone."""
    own = info(node)
    if not own.depends_on_parameter or own.op.name in _lists.LAYERS:
        return False
    if not node.op.startswith("call"):
        return own.feed is Feed.WEIGHTS
    return own.op.name in (*_lists.SATURATING, "exp", "exp2") or gates.issuperset(filter(_is_fed, tensor_inputs(node)))


def _states(node: Node, gates: set[Node]) -> list[tuple[Node, bool]]:
    """The values that this node carries on, each with whether it multiplies that by a gate."""
    own, inputs = info(node), tensor_inputs(node) if node.op.startswith("call") else []
    if own.op.name in _MULTIPLY:
        found = []
        for at, state in enumerate(node.args):
            others = node.args[:at] + node.args[at + 1 :]
            if isinstance(state, Node):
                is_gated = any(_is_slow_decay(each) or (isinstance(each, Node) and each in gates) for each in others)
                is_added = own.op.name == "addcmul" and not at
                is_scaled = own.op.name == "mul" and not any(map(_is_fed, others))
                found += [(state, is_gated and not is_added)] if is_gated or is_added or is_scaled else []
        return found
    passes_on = own.op.name in _PASS_ON or own.op.kind is Kind.CAST or is_view(node)
    return [(each, False) for each in inputs] if passes_on else []


def _is_fed(value: object) -> bool:
    return isinstance(value, Node) and info(value).depends_on_parameter


def _is_slow_decay(value: object) -> bool:
    return type(value) is float and _SLOW_DECAY <= value < 1


def _is_high_power(node: Node) -> bool:
    exponent: Any = node.args[1] if info(node).op.name == "pow" and len(node.args) == 2 else 0
    return not is_number(exponent) or abs(exponent) >= LONG_CHAIN
