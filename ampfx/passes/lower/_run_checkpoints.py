"""Makes a captured checkpoint behave as `torch.utils.checkpoint` does.

Dynamo's node is meant for a compiler. Run as it is, it draws new dropout masks when it recomputes (torch 2.14), which
gives wrong gradients, or it does not checkpoint at all (torch 2.11): https://github.com/pytorch/pytorch/issues/160773

    tag_activation_checkpoint(body, x, w)      ->      run_checkpoint(body, x, w)
"""

from __future__ import annotations

from typing import Any

from torch.fx import GraphModule
from torch.utils.checkpoint import checkpoint

from ampfx._torch.dynamo import under_another_tracer
from ampfx._torch.fx import selective_options
from ampfx._torch.ops import checkpoint_op
from ampfx.passes._aliases import is_written
from ampfx.passes._node_info import checkpointed


def run_checkpoint(body: GraphModule, *args: Any, written: tuple[int, ...] = (), **options: Any) -> Any:
    if under_another_tracer():
        return checkpoint_op(body, *args, **options)
    # A checkpoint refuses inputs that were written to, such as batchnorm's count, so those go in by closure.
    held = {position: args[position] for position in written}

    def run(*inputs: Any) -> Any:
        return body.forward(*[held.get(position, value) for position, value in enumerate(inputs)])

    inputs = [None if position in held else value for position, value in enumerate(args)]
    return checkpoint(run, *inputs, use_reentrant=False, **selective_options(body))


def run_checkpoints(graph: GraphModule) -> None:
    for node in graph.graph.nodes:
        found = checkpointed(node)
        if found is not None:
            written = tuple(at for at, (placeholder, _) in enumerate(found[1]) if is_written(placeholder))
            node.target, node.kwargs = run_checkpoint, {**node.kwargs, "written": written}
