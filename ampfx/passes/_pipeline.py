"""The order of the passes. To add a pass, write its file and add a line here."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import NamedTuple

from torch.fx import GraphModule

from ampfx._torch.fx import recompile_now
from ampfx.passes._node_info import all_graphs
from ampfx.passes._origins import mark_origins
from ampfx.passes.canonicalize._fuse_gelu import fuse_gelu
from ampfx.passes.canonicalize._fuse_rms_norm import fuse_rms_norm
from ampfx.passes.casts._insert_casts import insert_casts
from ampfx.passes.casts._narrow_norms import narrow_norms
from ampfx.passes.casts._plan import plan
from ampfx.passes.lower._channels_last import channels_last
from ampfx.passes.lower._compile_flex_attention import compile_flex_attention
from ampfx.passes.lower._emulate_half import emulate_bf16, emulate_fp16
from ampfx.passes.lower._fast_activations import fast_activations
from ampfx.passes.lower._fast_attention import fast_attention
from ampfx.passes.lower._fast_dropout import fast_dropout
from ampfx.passes.lower._fast_norms import fast_norms
from ampfx.passes.lower._fuse_attention import fuse_attention
from ampfx.passes.lower._fuse_batch_norm import fuse_batch_norm
from ampfx.passes.lower._fuse_cross_entropy import fuse_cross_entropy
from ampfx.passes.lower._fuse_rotary import fuse_rotary
from ampfx.passes.lower._protect_second_derivatives import protect_second_derivatives
from ampfx.passes.lower._remove_casts import remove_casts
from ampfx.passes.lower._run_checkpoints import run_checkpoints
from ampfx.passes.lower._simplify_attention import simplify_attention
from ampfx.passes.lower._widen_depthwise import widen_depthwise
from ampfx.passes.protect._protect_gradient_sums import protect_gradient_sums
from ampfx.passes.protect._protect_phases import protect_phases
from ampfx.passes.protect._protect_reductions import protect_reductions
from ampfx.passes.protect._protect_saturation import protect_saturation
from ampfx.passes.protect._protect_scores import protect_scores
from ampfx.passes.protect._protect_writes import protect_writes


class Pass(NamedTuple):
    run: Callable[[GraphModule], None]
    optional: bool = True
    """`disable_passes` may name it."""
    at_o3: bool = True
    enters_subgraphs: bool = False
    """It follows values into nested graphs itself. Other passes are run on each graph in turn."""


PASSES = (
    Pass(mark_origins, optional=False, enters_subgraphs=True),
    Pass(fuse_gelu),
    Pass(fuse_rms_norm),
    Pass(protect_saturation, at_o3=False),
    Pass(protect_phases, at_o3=False),
    Pass(protect_reductions, at_o3=False),
    Pass(protect_scores, at_o3=False),
    Pass(protect_writes),
    Pass(protect_gradient_sums),
    Pass(narrow_norms, at_o3=False),
    Pass(plan, optional=False, enters_subgraphs=True),
    Pass(insert_casts, optional=False),
    Pass(fuse_attention),
    Pass(simplify_attention),
    Pass(remove_casts),
    Pass(fuse_cross_entropy),
    Pass(fuse_rotary),
    Pass(fast_norms),
    Pass(fast_activations),
    Pass(fast_dropout),
    Pass(fast_attention),
    Pass(channels_last),
    Pass(fuse_batch_norm),
    Pass(widen_depthwise),
    Pass(emulate_fp16),
    Pass(emulate_bf16),
    Pass(protect_second_derivatives),
    Pass(compile_flex_attention),
    Pass(run_checkpoints, optional=False),
)

OPTIONAL = tuple(step.run.__name__ for step in PASSES if step.optional)
RETIRED = ("fast_linear", "fast_convolution", "fast_pooling")
"""Pass names are public and pickled, so `disable_passes` still takes these."""


def run_passes(graph: GraphModule, *, everything_half: bool, disabled: Collection[str] = ()) -> None:
    """Rewrite a graph whose nodes have notes, in place."""
    graphs = list(all_graphs(graph))
    for step in PASSES:
        if step.run.__name__ in disabled or (everything_half and not step.at_o3):
            continue
        for part in [graph] if step.enters_subgraphs else graphs:
            step.run(part)
            part.graph.lint()
    for part in graphs:
        recompile_now(part)
