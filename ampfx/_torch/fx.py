"""What Dynamo writes into a graph, and fx's code generation."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint

from ampfx._torch.ops import checkpoint_op


def example_value(node: torch.fx.Node) -> Any:
    """The fake value that Dynamo traced for a node."""
    return node.meta.get("example_value")


def is_erased(node: torch.fx.Node) -> bool:
    return node._erased


def recompile_now(graph: torch.fx.GraphModule) -> None:
    """Dynamo's graphs write their code lazily, and a `forward` that was taken before that stays slow."""
    graph.recompile()
    torch.fx._lazy_graph_module._LazyGraphModule.force_recompile(graph)


def ends_at_graph_break(graph: torch.fx.GraphModule) -> bool:
    return bool(graph.compile_subgraph_reason.graph_break)  # type: ignore[union-attr]


def is_checkpoint_op(target: object) -> bool:
    """Whether a node's target runs its subgraph once, on the node's other arguments."""
    return target is checkpoint_op


def selective_options(body: torch.fx.GraphModule) -> dict[str, Any]:
    """The `context_fn` that a captured checkpoint was given, as a keyword argument."""
    return {"context_fn": body.meta["_checkpoint_context_fn"]} if "_checkpoint_context_fn" in body.meta else {}


def recompute_in_backward(node: torch.fx.Node) -> None:
    """Have a compiler's partitioner keep this node's input for backward, and not its result."""
    node.meta |= {"recompute": torch.utils.checkpoint.CheckpointPolicy.MUST_RECOMPUTE, "ac_graph_id": 0}


def save_for_backward(node: torch.fx.Node) -> None:
    """Have a compiler's partitioner never run this node again in backward."""
    node.meta |= {"recompute": torch.utils.checkpoint.CheckpointPolicy.MUST_SAVE, "ac_graph_id": 0}


def enables_autocast(node: torch.fx.Node) -> bool:
    """Whether a node enters a block that casts to half."""
    if node.target is not torch.amp._enter_autocast:  # type: ignore[attr-defined]
        return False
    given = dict(zip(("device_type", "dtype", "enabled"), node.args, strict=False))
    return bool(given.get("enabled", True)) and given.get("dtype") is not torch.float32


def sets_grad_enabled(target: object) -> bool:
    return target is torch._C._set_grad_enabled


def is_bookkeeping(target: object) -> bool:
    """Whether a node only counts a use of torch's API, or enters or leaves a block that asks for fp32."""
    return target in (torch._C._log_api_usage_once, torch.amp._enter_autocast, torch.amp._exit_autocast)  # type: ignore[attr-defined]


def call_with_containers(graph: torch.fx.Graph, names: list[str], args: Any, kwargs: Any, result: Any) -> None:
    """Have a graph of flat inputs and outputs take, and give, the containers of this call."""
    structure = torch.utils._pytree.tree_structure
    info = torch.fx.graph._PyTreeInfo(names, structure((args, kwargs)), structure(result))
    graph.set_codegen(torch.fx.graph._PyTreeCodeGen(info))


def is_grad_mode_switch(target: object) -> bool:
    return sets_grad_enabled(target) or "inference_mode" in getattr(target, "__name__", "")


class GraphInput(NamedTuple):
    """Where Dynamo found the tensor behind a placeholder."""

    value: Any
    source: Any

    @property
    def is_buffer(self) -> bool:
        return "._buffers[" in self.source.name

    @property
    def is_in_place_of_parameter(self) -> bool:
        return "._parameters[" in self.source.name or self.source.name.endswith(".weight")


def graph_input(placeholder: torch.fx.Node) -> GraphInput | None:
    found = placeholder.meta.get("grapharg")
    is_tensor = found is not None and found.source is not None and not found.pass_arg_as_tensor
    return GraphInput(found.example, found.source) if is_tensor else None  # type: ignore[union-attr]


def drop_unread_outputs_of_bodies(graph: torch.fx.GraphModule) -> None:
    """Dynamo has a checkpoint's graph give every value, and at the end takes out those that nobody reads."""
    torch._dynamo.dce_extra_outputs.dce_hop_extra_outputs(graph)


def module_stack(node: torch.fx.Node) -> dict[str, Any]:
    return node.meta.get("nn_module_stack") or {}


def module_calls(node: torch.fx.Node) -> list[int]:
    """The ids of the modules whose calls a node was traced in, outermost first."""
    # Dynamo keys its stack by each module's id, and adds "@n" for a module's later calls.
    return [int(key.partition("@")[0]) for key in module_stack(node) if key[:1].isdigit()]


def modules_of_twin(stack: dict[str, Any] | None, depth: int, twins: dict[str, str]) -> dict[str, Any]:
    """A stack of modules' calls past the first `depth`, with other modules in the place of those with these ids."""
    inner = ((*key.partition("@"), entry) for key, entry in list((stack or {}).items())[depth:])
    return {twins.get(module, module) + at + count: entry for module, at, count, entry in inner}
