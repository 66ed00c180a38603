"""Follows one call of a model op by op, in graphs and outside them, and notes which op fed which."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node
from torch.utils.weak import WeakIdKeyDictionary

from ampfx._dtypes import short_name
from ampfx._torch.autograd import next_node_number
from ampfx._torch.modes import no_function_modes
from ampfx._torch.tensors import base_of
from ampfx.capture._call import RECORDING, UncapturedOp
from ampfx.inspection._rows import Row, graph_rows, result_of, uncaptured_row
from ampfx.kernels.layers.attention._choice import CHOICES
from ampfx.passes._flops import flops_of
from ampfx.passes._node_info import checkpointed, info, subgraphs_of
from ampfx.rules._catalog import Kind, Op
from ampfx.rules._lists import ATTENTION
from ampfx.rules._operands import Args, Kwargs, destination, tensors_in


def floats_in(*values: Any) -> list[torch.Tensor]:
    return [tensor for tensor in tensors_in(values, {}) if tensor.is_floating_point()]


@dataclasses.dataclass
class Operands:
    """What an op read. It holds no tensor."""

    sources: list[tuple[int, ...]]
    """For each floating operand, the rows that made it."""
    constants: list[float]


class Recorder:
    """An observer of one call, which makes a row for each op and notes which rows fed it."""

    def __init__(self, root: torch.nn.Module) -> None:
        self.rows: list[Row] = []
        self.graphs: dict[GraphModule, None] = {}
        self.share_kept = 1.0
        """Of what the running graph saves, by `activation_memory`."""
        self.flops: collections.Counter[str] = collections.Counter()
        """Of the ops on the allow list, by the dtype of their rows."""
        self.padding_notes: list[str] | None = None
        self._names = {id(module): name for name, module in root.named_modules()}
        self._sources: Any = WeakIdKeyDictionary()
        self._kernels: list[str] = []
        """Those that attention has chosen since the last row."""

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        token, choices = RECORDING.set(self), CHOICES.set(self._kernels)
        try:
            yield
        finally:
            RECORDING.reset(token)
            CHOICES.reset(choices)

    def sources_of(self, tensor: torch.Tensor) -> tuple[int, ...]:
        if tensor not in self._sources:
            self._sources[tensor] = self.from_outside(tensor)
        return self._sources[tensor]  # type: ignore[no-any-return]

    def from_outside(self, tensor: torch.Tensor) -> tuple[int, ...]:
        """The sources of a tensor that no row made, such as a weight. A subclass may give it a negative number."""
        return ()

    def operands(self, op: Op, args: Args, kwargs: Kwargs) -> Operands:
        values = (*args, *kwargs.values())
        read = floats_in(*values[: {Kind.CAST: 1, Kind.FACTORY: 0}.get(op.kind)])
        return Operands(list(map(self.sources_of, read)), [value for value in values if type(value) is float])

    def add(self, row: Row, op: Op, operands: Operands, results: Sequence[torch.Tensor]) -> None:
        inputs = tuple(dict.fromkeys(at for sources in operands.sources for at in sources if at >= 0))
        for result in results:
            base = base_of(result)
            if op.in_place and base is not result and base in self._sources:  # A write through a view.
                self._sources[base] = (*self._sources[base][-3:], len(self.rows))
            self._sources[result] = (len(self.rows),)
        ran_on = [f"it ran on {kernel}" for kernel in self._kernels[-1:] if op.name in ATTENTION]
        self._kernels.clear()
        self.rows.append(dataclasses.replace(row, inputs=inputs, reason="; ".join([row.reason, *ran_on])))

    def pass_on(self, op: Op, args: Args, result: Any) -> None:
        """For a view, a copy or a cast of ours, which has no row."""
        makes = op.kind is Kind.FACTORY or op.takes_shape
        fresh = [] if makes else [each for each in floats_in(result) if each not in self._sources]
        sources = floats_in(*args[:1])
        if sources:
            for each in fresh:
                self._sources[each] = self.sources_of(sources[0])

    def after_op(self, op: Op, ran: UncapturedOp | None, args: Args, kwargs: Kwargs, result: Any) -> None:
        with no_function_modes():
            written = destination(op, args, kwargs)
            results = floats_in(result if written is None else written)
            row = None if ran is None else uncaptured_row(ran, self._names.get(id(ran.module), ""), args, results)
            if ran is None or row is None:
                self.pass_on(op, args, result)
            else:
                if op.kind is Kind.ALLOW:
                    self.count_work(row, op.name, args, kwargs, result)
                self.add(row, op, self.operands(op, args, kwargs), results)

    def count_work(self, row: Row, name: str, args: Args, kwargs: Kwargs, result: Any) -> None:
        for first in floats_in(result)[:1]:
            self.flops[row.dtype] += flops_of(name, floats_in(*args, *kwargs.values()), first)

    def after_fp8(self, args: Args, result: torch.Tensor) -> None:
        """For a subclass: the last row is an FP8 layer, which `linear` has run on these arguments."""

    def after_node(self, node: Node, module: str, result: Any) -> None:
        """For a subclass: a call in a graph has run."""

    def after_checkpoint(self, first_number: int, module: str, inputs: Sequence[Any]) -> None:
        """For a subclass: a checkpoint in a graph has run, and made the autograd nodes from this number on."""

    def run_graph(
        self, graph: GraphModule, module: torch.nn.Module | None, args: Sequence[Any], share_kept: float
    ) -> Any:
        self.graphs[graph], self.share_kept = None, share_kept
        return _Run(self, graph, self._names.get(id(module), "")).run(*args)


class _Run(Interpreter):
    """An fx interpreter that tells a `Recorder` of each node that it runs."""

    def __init__(self, recorder: Recorder, graph: GraphModule, base: str) -> None:
        super().__init__(graph)
        self.extra_traceback = False
        self._recorder, self._base = recorder, base
        self._rows = graph_rows(graph, base)
        self._waiting: dict[Node, tuple[Row, Op, Operands]] = {}

    def run_node(self, node: Node) -> Any:
        if not node.op.startswith("call"):
            return super().run_node(node)
        (args, kwargs), op, recorder = self.fetch_args_kwargs_from_env(node), info(node).op, self._recorder
        module = ".".join(filter(None, (self._base, info(node).module)))
        if checkpointed(node) is not None:
            first_number = next_node_number()
            result = _Run(recorder, args[0], self._base).run(*args[1:])
            recorder.after_checkpoint(first_number, module, args[1:])
            return result
        if node in self._rows:
            self._waiting[result_of(node)] = self._rows[node], op, recorder.operands(op, args, kwargs)
        result = getattr(self, node.op)(node.target, args, kwargs)
        for subgraph in subgraphs_of(node):  # Such as the branches of a `torch.cond`, which cannot be followed.
            for inner, row in graph_rows(subgraph, self._base).items():
                recorder.add(row, info(inner).op, Operands([], []), [])
        if info(node).holds_half_matmul:
            recorder.flops[short_name(args[0].dtype)] += 2 * args[0].numel() * len(args[1])
        elif info(node).weights_per_row:
            recorder.flops[self._rows[node].dtype] += 2 * result.shape[:-1].numel() * info(node).weights_per_row
        elif node in self._rows and op.kind is Kind.ALLOW:
            recorder.count_work(self._rows[node], op.name, args, kwargs, result)
        if node in self._waiting:
            recorder.add(*self._waiting.pop(node), floats_in(args[0] if op.name == "setitem" else result))
            if info(node).fp8 is not None:
                recorder.after_fp8(args, result)
        else:
            recorder.pass_on(op, args, result)
        recorder.after_node(node, module, result)
        return result
