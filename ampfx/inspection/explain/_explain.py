"""`explain`."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ampfx._dtypes import short_name
from ampfx._hardware import uses_tf32
from ampfx.inspection._model_copy import model_states_of
from ampfx.inspection._rows import Row
from ampfx.inspection._sample import sample_call, state_kept
from ampfx.inspection.explain._memory import MemoryRecorder
from ampfx.inspection.explain._plan import Plan
from ampfx.inspection.explain._step import kernels_in, step_notes
from ampfx.kernels.runtime._fused_op import FIRST_USE
from ampfx.model._model_state import state_of
from ampfx.model._transform import root_of
from ampfx.rules import _lists

_TF32 = {"conv": ("convolutions", "cudnn"), "rnn": ("RNNs", "cudnn"), "matmul": ("matmuls", "cuda.matmul")}


def explain(
    model: torch.nn.Module,
    args: tuple[Any, ...] | torch.Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    method: str = "forward",
) -> Plan:
    """Run a transformed model once on a sample, and return what it ran: each op's dtype, reason and source line.

    Weights, buffers, gradients and the random state are left as they were. `print` the result for a table.
    """
    root = root_of(model, "explain")
    model_states_of(root, "explain")
    function, args, kwargs = sample_call(root, args, kwargs, method)
    return explain_call(root, lambda: function(*args, **kwargs))


def explain_call(root: torch.nn.Module, call: Callable[[], object]) -> Plan:
    model_states, recorder = model_states_of(root, "explain"), MemoryRecorder(root)
    with state_kept(root), recorder.recording():
        memory = recorder.memory(root, model_states[0], call())
    weights: collections.Counter[str] = collections.Counter()
    for param in root.parameters():
        weights[short_name(param.dtype)] += param.numel()
    options, scaler = model_states[0].options, model_states[0].scaler
    devices = tuple(dict.fromkeys(param.device for param in root.parameters())) or (torch.device("cpu"),)
    step = scaler._graphs(devices)
    notes = [text for each in model_states for topic, text in each.notices.messages.items() if topic != "fallback"]
    if state_of(root) is None:
        notes.append("only part of this model has been transformed. The rest runs as it is, and is not listed.")
    unmasked = "skip_padding has had no effect: no graph has an attention whose mask it can follow from the inputs."
    is_silent = options.skip_padding and not any(each.startswith("skip_padding") for each in notes)
    notes += recorder.padding_notes or [unmasked] * is_silent
    notes += FIRST_USE.notices.messages.values()
    notes += _tf32_notes(recorder.rows, devices)
    if options.disable_passes:
        notes.append(f"these passes are turned off: {', '.join(sorted(options.disable_passes))}.")
    return Plan(
        model=type(root).__name__,
        level=options.level,
        dtype="fp32" if options.level == "O0" else short_name(options.dtype),
        graphs=list(recorder.graphs),
        rows=list(map(_with_why_not_fp8, recorder.rows)) if options.fp8 else recorder.rows,
        kernels=kernels_in(step),
        step_graphs=step,
        weights=dict(weights),
        memory=memory,
        fp8_share=recorder.flops["fp8"] / max(recorder.flops.total(), 1) if options.fp8 else None,
        notes=notes + step_notes(scaler, devices),
    )


def _with_why_not_fp8(row: Row) -> Row:
    if row.outside is None or row.dtype == "fp32" or row.op not in _lists.ALLOW:
        return row
    return dataclasses.replace(row, reason=f"{row.reason}; not FP8: it is outside a graph")


def _tf32_notes(rows: list[Row], devices: tuple[torch.device, ...]) -> list[str]:
    """What torch's settings make of the products that the plan calls fp32."""
    products = {row.op for row in rows if row.dtype == "fp32" and row.op in _lists.ALLOW}
    kinds = {
        "conv" if "conv" in op else "rnn" if op in _lists.RECURRENT and "cell" not in op else "matmul"
        for op in products
    }
    return [
        f"{_TF32[kind][0]} in fp32 round their factors to TF32, which has fp16's precision. For true fp32, set "
        f"torch.backends.{_TF32[kind][1]}.allow_tf32 = False."
        for kind in sorted(kinds)
        if any(uses_tf32(device, kind) for device in devices)
    ]
