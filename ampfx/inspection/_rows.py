"""A row for each op that ran, in a graph or outside one."""

from __future__ import annotations

import collections
import dataclasses
import re
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ampfx._dtypes import FP32, HALF, short_name
from ampfx._sources import Source, source_of
from ampfx._torch.ops import flex_attention_op
from ampfx._torch.tensors import base_of, tree_leaves
from ampfx.capture._call import UncapturedOp
from ampfx.passes._node_info import info, is_added_cast, is_float, is_opaque, planned, subgraphs_of
from ampfx.rules._catalog import Kind
from ampfx.rules._decide import UNTOUCHED
from ampfx.rules._operands import Args

_OWN_CAST = "the model's own cast"
_INDEX = re.compile(r"(?<![^.])[0-9]+(?![^.])")


@dataclasses.dataclass(frozen=True)
class Row:
    """One op of a call, with its dtype and the reason for that."""

    module: str
    """The module's name in `named_modules()`; "" is the model itself."""
    op: str
    dtype: str
    """"fp32", "fp16" or "bf16"; or "fp8", for a layer that multiplies in that and gives half."""
    reason: str
    source: str
    """`file:line` of the user's code."""
    code: str
    casts: int
    """The casts that ampfx added for this op."""
    outside: str | None
    """Why the op ran outside a graph; None if a graph holds it."""
    rewrites: tuple[str, ...] = ()
    """The passes that made it faster."""
    inputs: tuple[int, ...] = ()
    """The places, among the rows, of the ops whose results it reads."""
    conversions: tuple[str, ...] = ()
    """What each of its casts converts, such as "a weight from fp32 to bf16"."""


def uncaptured_row(ran: UncapturedOp, module: str, args: Args, results: list[torch.Tensor]) -> Row | None:
    dtype, reason = ran.decision.dtype, ran.decision.reason
    if dtype is None and results:
        changes = ran.op.kind is Kind.CAST and getattr(args[0], "dtype", None) is not results[0].dtype
        dtype, reason = results[0].dtype, _OWN_CAST if changes else reason
    if dtype is None or not reason:
        return None
    row = _row(module, ran.op.spelling, short_name(dtype), reason, ran.source, len(ran.casts), ran.why)
    own = [(args[0], dtype)] if reason is _OWN_CAST else []
    return dataclasses.replace(row, conversions=tuple(_conversion(*each) for each in (*own, *ran.casts)))


def _conversion(value: torch.Tensor, dtype: torch.dtype, *, is_result: bool = False) -> str:
    what = "its result" if is_result else "a weight" if isinstance(base_of(value), torch.nn.Parameter) else "an input"
    # An op's planned value is already the rounded one.
    return f"{what} from {short_name(FP32 if is_result else value.dtype)} to {short_name(dtype)}"


def _row(module: str, op: str, dtype: str, reason: str, source: Source, casts: int, outside: str | None) -> Row:
    return Row(module, op, dtype, reason, str(source), source.text, casts, outside)


def graph_rows(graph: GraphModule, base: str) -> dict[Node, Row]:
    """The ops that compute on floating tensors. Views and shape arithmetic have no dtype to choose."""
    rows: dict[Node, Row] = {}
    counted: set[Node] = set()
    for node in graph.graph.nodes:
        own = info(node)
        is_one_op = not subgraphs_of(node) or own.function is flex_attention_op
        described = _describe(node) if node.op.startswith("call") and is_one_op else None
        if described is not None:
            around = [*node.all_input_nodes, result_of(node)]
            casts = {n for n in around if n is not node and is_added_cast(n) and info(n).remark is None} - counted
            counted |= casts
            module = ".".join(filter(None, (base, own.module)))
            op, dtype, reason = described
            reason = "; ".join([reason, *(f"{text} ({name})" for name, text in own.rewrites)])
            row = _row(module, op, dtype, reason, source_of(node), len(casts) + is_added_cast(node), None)
            pairs = [(each.args[0], each) for each in sorted(casts | ({node} if own.op.kind is Kind.CAST else set()))]
            conversions = tuple(
                _conversion(planned(source), planned(cast).dtype, is_result=source is node)
                for source, cast in pairs
                if is_float(planned(source)) and is_float(planned(cast))
                if source is node or planned(source).dtype is not planned(cast).dtype
            )
            rewrites = tuple(name for name, _ in own.rewrites)
            rows[node] = dataclasses.replace(row, rewrites=rewrites, conversions=conversions)
    return rows


def result_of(node: Node) -> Node:
    """The node that holds an op's result: its own, or the one that rounds what it computed in fp32."""
    users = list(node.users) if info(node).decision.fp32_inside else []
    rounds = len(users) == 1 and info(users[0]).added and info(users[0]).op.name in ("to", "rounded", "copy")
    is_half = rounds and getattr(planned(users[0]), "dtype", None) is not FP32  # Not the next op's widening.
    return users[0] if is_half and info(users[0]).remark is None else node


def _describe(node: Node) -> tuple[str, str, str] | None:
    own = info(node)
    name = own.op.spelling
    result: Any = next(filter(is_float, tree_leaves(planned(node))), None)
    if own.decision.dtype in HALF and own.op.kind is Kind.FOLLOW and getattr(result, "dtype", None) is FP32:
        return name, "fp32", "the call names fp32"
    if own.fp8 is not None:
        scales = "rowwise" if own.fp8.is_rowwise else "tensorwise"
        return name, "fp8", f"a large layer, with {scales} scales" + "; emulated in fp32" * own.fp8.is_emulated
    if own.decision.dtype is not None:
        return (
            name,
            short_name(own.decision.dtype),
            "; ".join(filter(None, (own.remark or own.decision.reason, own.aside))),
        )
    if result is None or (own.added and own.remark is None):
        return None
    if own.remark is not None or own.decision is not UNTOUCHED:
        return name, short_name(result.dtype), own.remark or own.decision.reason
    if is_opaque(node):
        return name, short_name(result.dtype), "Dynamo does not look into it, so it runs on the dtypes that arrive"
    changes = own.op.kind is Kind.CAST and planned(node.args[0]).dtype is not result.dtype
    return (name, short_name(result.dtype), _OWN_CAST) if changes else None


def fold(rows: list[Row]) -> list[tuple[Row, int]]:
    """Rows that differ only in the numbers in their module's name, as one row with a count."""
    groups: dict[tuple[Any, ...], list[Row]] = collections.defaultdict(list)
    for row in rows:
        groups[
            dataclasses.replace(row, module="", casts=0, inputs=(), conversions=()), tuple(_INDEX.split(row.module))
        ].append(row)
    folded = []
    for first, *others in groups.values():
        members = [first, *others]
        columns = zip(*(row.module.split(".") for row in members), strict=True)
        module = ".".join(_span(list(dict.fromkeys(parts))) for parts in columns)
        folded.append(
            (dataclasses.replace(first, module=module, casts=sum(row.casts for row in members)), len(members))
        )
    return folded


def module_pattern(name: str) -> str:
    return _INDEX.sub("*", name)


def _span(parts: list[str]) -> str:
    """One name, or numbers such as [0-3,5]."""
    if len(parts) == 1:
        return parts[0]
    runs: list[list[int]] = []
    for number in sorted(map(int, parts)):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return "[" + ",".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs) + "]"
