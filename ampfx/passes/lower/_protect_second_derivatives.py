"""On a CPU with AMX, has second derivatives of a convolution computed in fp32 where torch's half kernel is wrong.

    y = conv2d(x, w)      ->      y = guarded_convolution(x, w)

The result and an ordinary backward stay on the half kernel.
"""

from __future__ import annotations

from torch.fx import GraphModule

from ampfx.kernels.layers.convolution._second_derivative import with_fp32_second_derivative
from ampfx.passes._node_info import info, planned
from ampfx.passes._rewrite import call_instead
from ampfx.rules._substitutes import guards_second_derivative


def protect_second_derivatives(graph: GraphModule) -> None:
    for node in graph.graph.nodes:
        own = info(node)
        if node.target is own.function and guards_second_derivative(
            own.policy, own.op, own.decision, planned(node.args), planned(node.kwargs)
        ):
            guarded = with_fp32_second_derivative(own.function, own.op.name)
            call_instead(node, guarded, "protect_second_derivatives", "a second derivative is computed in fp32")
