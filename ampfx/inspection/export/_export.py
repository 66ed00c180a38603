"""`export`."""

from __future__ import annotations

import contextlib
import glob
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from ampfx._errors import ArgumentError, UsageError, warn
from ampfx._torch.dynamo import let_sizes_vary
from ampfx._torch.tensors import tree_leaves
from ampfx.inspection._model_copy import copy_of_model, fresh_inputs, model_states_of, options_of, quietly
from ampfx.inspection._recorder import Recorder
from ampfx.inspection._sample import sample_call, state_kept
from ampfx.inspection.export._standalone import Captured, standalone
from ampfx.model._model_state import state_of
from ampfx.model._options import Options
from ampfx.model._transform import root_of, transform
from ampfx.rules._operands import Args, Kwargs

_CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device)


def _as_it_is(graph: GraphModule, inputs: list[Any]) -> Any:
    """A backend. With one, the passes write none of ampfx's own kernels into the graph."""
    return graph.forward


class _Collector(Recorder):
    """A recorder that keeps each graph with the arguments and results of its run."""

    def __init__(self, root: torch.nn.Module) -> None:
        super().__init__(root)
        self.captured: list[Captured] = []

    def run_graph(
        self, graph: GraphModule, module: torch.nn.Module | None, args: Sequence[Any], share_kept: float
    ) -> Any:
        self.captured.append(Captured(graph, args, graph.forward(*args)))
        return self.captured[-1].results


def export(
    model: torch.nn.Module,
    args: tuple[Any, ...] | torch.Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    method: str = "forward",
) -> GraphModule:
    """A transformed model as one `GraphModule` of torch ops, with its casts and a copy of its weights.

    The result is called as the model was on this sample, needs no ampfx, and goes through `torch.export`. It has the
    model's present mode, and the branches that the sample took. The model stays as it is.
    """
    root = root_of(model, "export")
    model_states_of(root, "export")
    state = state_of(root)
    if state is None:
        raise ArgumentError(
            f"export needs a whole transformed model, but only part of this {type(root).__name__} is. Transform all of "
            "it, or export that part."
        )
    _, args, kwargs = sample_call(root, args, kwargs, method)
    _check_leaves((args, kwargs), "inputs")
    if state.model.options.fp8:
        warn("export gives this model's FP8 layers in half, as they are without that option.")
    with quietly(), state_kept(root, weights=False), torch.inference_mode(False), torch.enable_grad():
        with contextlib.suppress(UsageError):  # Some code is one graph only while its sizes are plain numbers.
            return _exported(
                _transformed_copy(root, state.model.options), args, kwargs, method, state.model.options, sizes_vary=True
            )
        return _exported(
            _transformed_copy(root, state.model.options), args, kwargs, method, state.model.options, sizes_vary=False
        )


def _transformed_copy(root: torch.nn.Module, own: Options) -> torch.nn.Module:
    options = options_of(root)
    options |= {"capture": True, "fp8": False, "keep_fp32": list(map(glob.escape, options["keep_fp32"]))}
    # They suit this device alone, or write ops of ampfx's own.
    options["disable_passes"] |= {
        "emulate_fp16",
        "emulate_bf16",
        "widen_depthwise",
        "fast_attention",
        "fuse_attention",
        "simplify_attention",
        "fuse_linear_cross_entropy",
        *("fuse_weight_casts", "pad_matmuls", "fuse_adapters", "fuse_splits", "group_linear_layers", "defer_logits"),
    }
    options |= {name: getattr(own, name) for name in ("dtype", "keep_batchnorm_fp32", "master_weights")}
    return transform(copy_of_model(root, "export"), own.level, backend=_as_it_is, output_dtype=None, **options)[0]


def _exported(
    model_copy: torch.nn.Module, args: Args, kwargs: Kwargs, method: str, own: Options, *, sizes_vary: bool
) -> GraphModule:
    function, args, kwargs = sample_call(model_copy, fresh_inputs(args), fresh_inputs(kwargs), method)
    for tensor in tree_leaves((args, kwargs)):
        if sizes_vary and isinstance(tensor, torch.Tensor):
            let_sizes_vary(tensor, range(tensor.ndim))
    collector = _Collector(model_copy)
    with state_kept(model_copy), collector.recording():
        result = function(*args, **kwargs)
    _check_one_graph(model_copy, collector)
    _check_leaves(result, "outputs")
    names = _names(getattr(model_copy, method), len(args))
    return standalone(model_copy, collector.captured, (names, args, kwargs), result, own.output_dtype)


def _names(method: Any, count: int) -> list[str]:
    """What the method calls its first positional arguments."""
    known = [
        each.name for each in inspect.signature(method).parameters.values() if each.kind <= each.POSITIONAL_OR_KEYWORD
    ]
    return [*known, *(f"arg{at}" for at in range(len(known), count))][:count]


def _check_leaves(value: Any, what: str) -> None:
    for leaf in tree_leaves(value):
        if not isinstance(leaf, (torch.Tensor, *_CONSTANTS)):
            raise ArgumentError(
                f"An exported model's {what} are tensors and constants, in tuples, lists, dicts or other registered "
                f"containers, but these hold a {type(leaf).__name__}. Leave it out (a key-value cache with "
                "use_cache=False), or wrap the model in a module that does."
            )


def _check_one_graph(model_copy: torch.nn.Module, collector: _Collector) -> None:
    stop = model_states_of(model_copy, "export")[0].manager.first_stop
    if stop is not None:
        place, why = f"{stop[0]} ({stop[0].text})", stop[1]
    elif collector.rows:
        place, why = f"{collector.rows[0].source} ({collector.rows[0].code})", str(collector.rows[0].outside)
    elif len(collector.captured) > 1:
        place, why = "a method that is not captured", "it calls several that are"
    else:
        return
    raise UsageError(
        f"export needs the model to be one graph, but it breaks at {place}: {why}. Rewrite that line in tensor ops, "
        "such as torch.where or torch.cond, or export a submodule."
    )
