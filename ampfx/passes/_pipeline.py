"""The order of the passes, in four stages. To add a pass, write its file and add a line here."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import NamedTuple

from torch.fx import GraphModule

from ampfx._errors import brief
from ampfx._torch.fx import recompile_now
from ampfx.passes._fake_values import sharing_fake_values
from ampfx.passes._node_info import NotPlannableError, all_graphs
from ampfx.passes._origins import mark_origins
from ampfx.passes.canonicalize._fuse_gelu import fuse_gelu
from ampfx.passes.canonicalize._fuse_rms_norm import fuse_rms_norm
from ampfx.passes.casts._insert_casts import insert_casts
from ampfx.passes.casts._narrow_norms import narrow_norms
from ampfx.passes.casts._plan import plan
from ampfx.passes.linear._fuse_adapters import fuse_adapters
from ampfx.passes.linear._fuse_splits import fuse_splits
from ampfx.passes.linear._fuse_weight_casts import fuse_weight_casts
from ampfx.passes.linear._group_layers import group_linear_layers
from ampfx.passes.linear._lower_to_fp8 import lower_to_fp8
from ampfx.passes.linear._pad_matmuls import pad_matmuls
from ampfx.passes.lower._channels_last import channels_last
from ampfx.passes.lower._choose_attention_kernels import choose_attention_kernels
from ampfx.passes.lower._compile_flex_attention import compile_flex_attention
from ampfx.passes.lower._defer_logits import defer_logits
from ampfx.passes.lower._emulate_half import emulate_bf16, emulate_fp16
from ampfx.passes.lower._fast_activations import fast_activations
from ampfx.passes.lower._fast_attention import fast_attention
from ampfx.passes.lower._fast_dropout import fast_dropout
from ampfx.passes.lower._fast_embeddings import fast_embeddings
from ampfx.passes.lower._fast_norms import fast_norms
from ampfx.passes.lower._fuse_attention import fuse_attention
from ampfx.passes.lower._fuse_batch_norm import fuse_batch_norm
from ampfx.passes.lower._fuse_cross_entropy import fuse_cross_entropy
from ampfx.passes.lower._fuse_linear_cross_entropy import fuse_linear_cross_entropy
from ampfx.passes.lower._fuse_rotary import fuse_rotary
from ampfx.passes.lower._keep_reads_of_state import keep_reads_of_state
from ampfx.passes.lower._protect_second_derivatives import protect_second_derivatives
from ampfx.passes.lower._remove_casts import remove_casts
from ampfx.passes.lower._run_checkpoints import run_checkpoints
from ampfx.passes.lower._simplify_attention import simplify_attention
from ampfx.passes.lower._use_grouped_mm import use_grouped_mm
from ampfx.passes.lower._widen_depthwise import widen_depthwise
from ampfx.passes.protect._protect_biases import protect_biases
from ampfx.passes.protect._protect_cancellation import protect_cancellation
from ampfx.passes.protect._protect_gates import protect_gates
from ampfx.passes.protect._protect_gradient_sums import protect_gradient_sums
from ampfx.passes.protect._protect_limits import protect_limits
from ampfx.passes.protect._protect_phases import protect_phases
from ampfx.passes.protect._protect_powers import protect_powers
from ampfx.passes.protect._protect_reductions import protect_reductions
from ampfx.passes.protect._protect_saturation import protect_saturation
from ampfx.passes.protect._protect_scores import protect_scores
from ampfx.passes.protect._protect_writes import protect_writes


class Pass(NamedTuple):
    """A function that analyses or rewrites a graph in place. Its name is the public name of the pass."""

    run: Callable[[GraphModule], None]
    optional: bool = True
    """`disable_passes` may name it."""
    at_o3: bool = True
    enters_subgraphs: bool = False
    """It follows values into nested graphs itself. Other passes are run on each graph in turn."""
    part_of: Callable[[GraphModule], None] | None = None
    """The pass whose name turns this one off too. It then has no public name of its own."""

    @property
    def name(self) -> str:
        return (self.part_of or self.run).__name__


# All later stages read the origins. A hand-written op is replaced first, so that it is planned as torch's own is.
CANONICALIZE = (
    Pass(mark_origins, optional=False, enters_subgraphs=True),
    Pass(fuse_gelu),
    Pass(fuse_rms_norm),
)

# These pin nodes to fp32, so they precede the plan. `protect_writes` reads the pins of those before it, and
# `protect_gradient_sums` adds aliases that would hide the others' patterns.
PROTECT = (
    Pass(protect_limits, optional=False, at_o3=False),
    Pass(protect_saturation, at_o3=False),
    Pass(protect_gates, at_o3=False, part_of=protect_saturation),
    Pass(protect_phases, at_o3=False),
    Pass(protect_reductions, at_o3=False),
    Pass(protect_cancellation, at_o3=False, part_of=protect_reductions),
    Pass(protect_biases, at_o3=False, part_of=protect_scores),
    Pass(protect_powers, at_o3=False, part_of=protect_scores),
    Pass(protect_scores, at_o3=False),
    Pass(protect_writes),
    Pass(protect_gradient_sums),
)

# After this stage each node's dtype is final, and each operand has a cast of its own.
CASTS = (
    Pass(narrow_norms, at_o3=False),
    Pass(plan, optional=False, enters_subgraphs=True),
    Pass(insert_casts, optional=False),
)

# These change the dtype of no result.
LOWER = (
    # Attention's parts must have one reader each, so it is matched before casts are shared.
    Pass(fuse_attention),
    Pass(choose_attention_kernels, optional=False),
    Pass(simplify_attention),
    Pass(remove_casts),
    Pass(defer_logits),
    Pass(pad_matmuls),  # The head's loss takes over its fields.
    Pass(fuse_linear_cross_entropy),
    Pass(fuse_cross_entropy),
    Pass(lower_to_fp8, optional=False, enters_subgraphs=True),
    Pass(fuse_adapters),
    Pass(fuse_weight_casts),
    Pass(use_grouped_mm),
    Pass(fuse_rotary),
    Pass(fast_norms),
    Pass(fast_activations),
    Pass(fast_dropout),
    Pass(fast_attention),
    Pass(fast_embeddings),
    Pass(channels_last),
    Pass(fuse_batch_norm),  # Its kernel needs that layout.
    # These wrap whichever product or convolution is left.
    Pass(widen_depthwise),
    Pass(emulate_fp16),
    Pass(emulate_bf16),
    # A node with several results is no longer a layer to the other passes.
    Pass(fuse_splits),
    Pass(group_linear_layers),
    Pass(protect_second_derivatives),
    Pass(compile_flex_attention),
    Pass(keep_reads_of_state, optional=False),
    Pass(run_checkpoints, optional=False),  # Last, because the other passes know a checkpoint by Dynamo's node.
)

PASSES = (*CANONICALIZE, *PROTECT, *CASTS, *LOWER)
OPTIONAL = tuple(each.name for each in PASSES if each.optional and each.part_of is None)


class PassError(Exception):
    """A crash in a pass, which is a fault of ampfx's. The graph is left half rewritten."""

    def __init__(self, name: str, cause: Exception) -> None:
        super().__init__(f"ampfx's pass {name} failed ({brief(cause)})")
        self.name = name


@sharing_fake_values()
def run_passes(graph: GraphModule, *, everything_half: bool, disabled: Collection[str] = ()) -> None:
    """Rewrite a graph whose nodes have their `NodeInfo`, in place."""
    graphs = list(all_graphs(graph))
    for each in PASSES:
        if each.name in disabled or (everything_half and not each.at_o3):
            continue
        try:
            for part in [graph] if each.enters_subgraphs else graphs:
                size = len(part.graph.nodes)
                each.run(part)
                if len(part.graph.nodes) != size:  # Most passes only mark nodes, or find nothing.
                    part.graph.lint()
        except NotPlannableError:
            raise
        except Exception as error:
            raise PassError(each.name, error) from error
    for part in graphs:
        recompile_now(part)
