"""On a GPU, takes from attention the mask and the repeated keys that keep it off its fastest kernel.

    mask = arange(n)[:, None] >= arange(n)                  mask = chosen_mask(..., n)    # causal, as last time
    k, v = repeat_kv(k, 8), repeat_kv(v, 8)         ->
    gpu_attention(q, k, v, mask)                            gpu_attention(q, k, v, mask, enable_gqa=True)

While they are traced, libraries build a mask that they would otherwise have checked and left out. The check is made
again here, when the graph runs. A compiler's graph cannot choose then, so its mask goes only if it is a constant.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule, Node

from ampfx._dtypes import HALF
from ampfx._torch.modes import isolated
from ampfx.kernels.layers.attention._by_hand import attention_by_hand
from ampfx.kernels.layers.attention._gpu import chosen_mask, gpu_attention, is_square_mask
from ampfx.kernels.layers.attention._masks import Pattern, note_from_graph, pattern_of, without_pattern
from ampfx.passes._node_info import info, planned
from ampfx.passes._patterns import (
    add_before,
    arguments,
    changes_dtype_only,
    is_dense_float,
    mark,
    may_rewrite,
    name_of,
    shape_of,
)
from ampfx.passes._rewrite import begin_rewrite
from ampfx.passes.lower._mask_builders import Recipe, builder_of, erase_unread, recipe_for
from ampfx.rules._probe import made_up

_NAME = "simplify_attention"
_ARGUMENTS = {"query": None, "key": None, "value": None, "attn_mask": None, "dropout_p": 0.0, "is_causal": False}


def simplify_attention(graph: GraphModule) -> None:
    masks: dict[tuple[Any, ...], Any] = {}
    unread: list[Node] = []
    for node in [node for node in graph.graph.nodes if _is_gpu_attention(node)]:
        q, k, v, mask, dropout_p, is_causal = arguments(node, **_ARGUMENTS)
        options = {name: value for name, value in node.kwargs.items() if name not in _ARGUMENTS}
        is_eager, simpler = info(node).policy.eager, None
        if isinstance(mask, Node) and is_causal is False and is_square_mask(*planned((mask, q, k))):
            recipe = recipe_for(mask, node)
            simpler = _mask_for(recipe, mask, node, dropout_p, masks)
            if simpler is not None:
                mask, unread = simpler, [*unread, *recipe.steps]
        mask, is_causal = without_pattern(mask, is_causal)
        if simpler is not None:
            node.args, node.kwargs = (q, k, v, mask, dropout_p, is_causal), options
            remark = "its mask goes if it is causal or hides nothing" if is_eager else "it needs no mask"
            mark(node, _NAME, remark)
        _keep_keys_grouped(node, {**options, "enable_gqa": True})
    erase_unread(unread)
    _note_returned_masks(graph.graph.output_node())


def _keep_keys_grouped(node: Node, options: dict[str, Any]) -> None:
    q, k, v, mask, dropout_p, is_causal = arguments(node, **_ARGUMENTS)
    keys, values = _before_repeating(k, q), _before_repeating(v, q)
    if not (keys and values and shape_of(keys[-1])[1] == shape_of(values[-1])[1]):
        return
    rewrite = begin_rewrite(_NAME, [node], shared=[*keys[:-1], *values[:-1]])
    if rewrite is not None:
        k, v = (rewrite.cast(chain[-1], planned(q).dtype) for chain in (keys, values))
        args = q, k, v, mask, dropout_p, is_causal
        remark, value = "its keys stay grouped if they can", planned(node)
        rewrite.commit(
            rewrite.add(node.target, *args, like=node, remark=remark, fake=lambda *_, **__: value, **options)
        )


def _note_returned_masks(output: Node) -> None:
    """Attention that runs in the scope, as under transformers' checkpointing, is to read these too."""
    for node in output.all_input_nodes:
        value = planned(node)
        is_mask = isinstance(value, torch.Tensor) and value.is_cuda and value.dtype is torch.bool and value.ndim == 4
        if is_mask and node.op != "placeholder" and info(node).policy.eager:
            add_before(output, note_from_graph, (node,))


def _is_gpu_attention(node: Node) -> bool:
    if node.target not in (gpu_attention, attention_by_hand) or not may_rewrite(node, _NAME):
        return False
    tensors = arguments(node, query=None, key=None, value=None)
    is_plain = all(is_dense_float(each) and planned(each).is_cuda and planned(each).ndim == 4 for each in tensors)
    return is_plain and info(node).decision.dtype in HALF


def _mask_for(
    recipe: Recipe, mask: Node, reader: Node, dropout_p: Any, made: dict[tuple[Any, ...], Any]
) -> Node | Pattern | None:
    """What attention gets in the place of its mask. Layers that build the same mask share it."""
    builder, inputs = builder_of(recipe, mask), tuple(recipe.inputs)
    # The scope reads only boolean masks, since it cannot tell a learned bias that is still zero from a constant.
    rate = 0.0 if planned(mask).dtype is torch.bool else dropout_p
    key = builder, inputs, rate, None if recipe.is_certain else reader
    if key not in made:
        if info(reader).policy.eager:
            made[key] = add_before(reader, chosen_mask, (builder.number, rate, *inputs))
        else:
            made[key] = _constant_pattern(builder.build, recipe)
    return made[key]  # type: ignore[no-any-return]


def _constant_pattern(build: Any, recipe: Recipe) -> Pattern | None:
    values = planned(tuple(recipe.inputs))
    sizes = [size for value in values for size in getattr(value, "shape", ())]
    if any(recipe.inputs.values()) or not all(isinstance(size, int) for size in sizes):
        return None
    with isolated():
        return pattern_of(build(*[made_up(value, value.dtype) for value in values]))


def _before_repeating(tensor: Node, query: Node) -> list[Node]:
    """The nodes from attention's keys back to the fewer heads that they repeat, or none if they repeat nothing."""
    chain = [tensor]
    while changes_dtype_only(chain[-1]) or name_of(chain[-1]) == "contiguous" or _swaps_last_two(chain[-1]):
        chain.append(chain[-1].all_input_nodes[0])
    if sum(map(_swaps_last_two, chain)) % 2:  # Fused attention transposes again the keys that the model transposed.
        return []
    last = chain[-1]
    if name_of(last) == "repeat_interleave":
        source, repeats, dim = arguments(last, input=None, repeats=None, dim=None)
        chain += [source] if type(repeats) is int and dim in (1, -3) else []
    elif name_of(last) in ("reshape", "flatten") and name_of(expanded := last.args[0]) == "expand":
        widened = expanded.all_input_nodes[0]  # type: ignore[union-attr]
        chain += [expanded, widened, widened.args[0]] if _adds_axis_of_repeats(widened, expanded) else []  # type: ignore[list-item]
    if chain[-1] is last or not is_dense_float(chain[-1]):
        return []
    fewer, repeated = planned(chain[-1]).shape, shape_of(tensor)
    has_fixed_heads = len(fewer) == 4 and isinstance(fewer[1], int) and isinstance(planned(query).shape[1], int)
    others_agree = has_fixed_heads and all(shape_of(chain[-1])[dim] == repeated[dim] for dim in (0, 2, 3))
    return chain if others_agree and fewer[1] < repeated[1] == shape_of(query)[1] else []


def _swaps_last_two(node: Node) -> bool:
    if name_of(node) == "transpose":
        return set(node.args[1:]) in ({-1, -2}, {2, 3})
    return name_of(node) == "mT"


def _adds_axis_of_repeats(widened: Node, expanded: Any) -> bool:
    """Whether these are `x[:, :, None]` or `x.unsqueeze(2)`, and its expansion along that axis alone."""
    if name_of(widened) == "getitem":
        index = widened.args[1]
        whole = isinstance(index, tuple) and all(each in (None, Ellipsis, slice(None)) for each in index)
    else:
        whole = name_of(widened) == "unsqueeze"
    if not (whole and is_dense_float(widened.args[0]) and planned(expanded).ndim == 5):
        return False
    before, after, source = shape_of(widened), shape_of(expanded), shape_of(widened.all_input_nodes[0])
    return before == (*source[:2], 1, *source[2:]) == (*after[:2], 1, *after[3:])
