"""The memory that training takes, from one recorded call, and what each option would save of it."""

from __future__ import annotations

import bisect
import collections
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from ampfx._torch.autograd import next_node_number
from ampfx._torch.tensors import local_part, tree_leaves
from ampfx.capture._call import UncapturedOp
from ampfx.capture._saved_activations import SavedCounter
from ampfx.inspection._recorder import Recorder
from ampfx.inspection._rows import module_pattern
from ampfx.model._model_state import ModelState
from ampfx.model._outputs import reachable_tensors
from ampfx.optim._coded_state import coded_bytes
from ampfx.optim._fp32_shadow import steps_weights_apart
from ampfx.optim._optimizer_state import half_weights_of
from ampfx.optim._update_plan import has_8bit_moments
from ampfx.passes._node_info import info
from ampfx.rules._catalog import Op
from ampfx.rules._operands import Args, Kwargs

_LISTED_MODULES = 5
_SHARE = 0.5


@dataclasses.dataclass(frozen=True)
class Memory:
    """Bytes on this rank. Activations are those of the sample, and grow with the batch."""

    weights: int
    masters: int
    """The fp32 copies of half weights that an optimizer on the general path holds at once, during its step."""
    gradients: int
    optimizer: int
    """The state of the optimizers that the scaler knows, and AdamW's for the weights that they lack."""
    activations: int
    """What backward needs, after any recomputation."""
    modules: dict[str, int]
    """Those that save most. Numbered ones, such as `layers.*.mlp`, are added up."""
    savings: dict[str, int]
    """About what each option that is off would take from the peak."""

    def lines(self) -> list[str]:
        parts = {name: getattr(self, name) for name in ("weights", "masters", "gradients", "optimizer", "activations")}
        if not self.masters:
            del parts["masters"]
        titles = {"": parts, "saved most by: ": self.modules, "would save: ": self.savings}
        return [
            title + ", ".join(f"{name or '(model)'} {size_text(size)}" for name, size in sizes.items())
            for title, sizes in titles.items()
            if sizes
        ]


def size_text(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 3)
    return f"{size / 1024**power:.{min(power, 1)}f} {('B', 'KiB', 'MiB', 'GiB')[power]}"


class MemoryRecorder(Recorder):
    """A recorder that also notes which module made each autograd node."""

    def __init__(self, root: torch.nn.Module) -> None:
        super().__init__(root)
        self.padding_notes: list[str] = []
        self._first = next_node_number()
        self._ends: list[int] = []
        self._makers: list[tuple[str, float | None]] = []
        """For the nodes up to each of `_ends`: their module, and in a graph the share of their bytes that it keeps."""
        self._checkpointed: list[tuple[str, Any]] = []
        self._logits = 0

    def _made_by(self, module: str, share: float | None) -> None:
        self._ends.append(next_node_number())
        self._makers.append((module, share))

    def after_op(self, op: Op, ran: UncapturedOp | None, args: Args, kwargs: Kwargs, result: Any) -> None:
        super().after_op(op, ran, args, kwargs, result)
        if ran is not None:
            self._made_by(self._names.get(id(ran.module), ""), None)

    def after_node(self, node: Node, module: str, result: Any) -> None:
        self._made_by(module, self.share_kept)
        if info(node).could_be_lazy:
            self._logits += result.numel()

    def after_checkpoint(self, first_number: int, module: str, inputs: Sequence[Any]) -> None:
        """It has been run as plain code, but in training it keeps only its inputs."""
        for at in range(bisect.bisect_right(self._ends, first_number), len(self._ends)):
            self._makers[at] = module, 0.0
        self._checkpointed += [(module, each) for each in inputs if torch.is_grad_enabled()]

    def memory(self, root: torch.nn.Module, model: ModelState, result: Any) -> Memory:
        counter = SavedCounter(itertools.chain(root.parameters(), root.buffers()))
        by_module: dict[str, float] = collections.defaultdict(float)
        in_graphs = 0
        for module, tensor in self._checkpointed:
            by_module[module_pattern(module)] += counter.bytes_of(tensor)
        for number, size in counter.by_node(reachable_tensors(result), self._first):
            at = bisect.bisect_right(self._ends, number)
            module, share = self._makers[at] if at < len(self._makers) else ("", None)
            by_module[module_pattern(module)] += size * (1 if share is None else share)
            in_graphs += size if share else 0
        most = sorted(by_module.items(), key=lambda item: -item[1])[:_LISTED_MODULES]

        params = [each for each in root.parameters() if not torch.nn.parameter.is_lazy(each)]
        trained = [each for each in params if each.requires_grad]
        states = {id(each): _state_bytes(each, model.scaler._optimizers()) for each in trained}
        is_wide = not any(map(has_8bit_moments, model.scaler._optimizers()))
        output_size = (model.options.output_dtype or model.options.dtype).itemsize
        savings = {
            "lazy_logits=True": self._logits * (output_size + 2),  # As they are returned, and as they are saved.
            "AdamW8bit": sum(max(states[id(each)] - coded_bytes(each), 0) for each in trained) * is_wide,
            f"activation_memory={_SHARE}": int(in_graphs * (1 - _SHARE)) * (model.options.activation_memory == 1),
        }
        return Memory(
            weights=sum(map(_bytes_of, params)),
            masters=max((_master_bytes(each) for each, _ in model.scaler._general_paths()), default=0),
            gradients=sum(map(_bytes_of, trained)),
            optimizer=sum(states.values()),
            activations=round(sum(by_module.values())),
            modules={name: round(size) for name, size in most if size},
            savings={name: size for name, size in savings.items() if size},
        )


def _bytes_of(tensor: torch.Tensor) -> int:
    return local_part(tensor).numel() * tensor.itemsize


def _master_bytes(optimizer: Any) -> int:
    sizes = [2 * _bytes_of(param) for param in half_weights_of(optimizer)]
    return max(sizes, default=0) if steps_weights_apart(optimizer) else sum(sizes)


def _state_bytes(param: torch.Tensor, optimizers: list[Any]) -> int:
    for optimizer in optimizers:
        if state := getattr(optimizer, "state", {}).get(param):
            return sum(_bytes_of(each) for each in tree_leaves(state) if isinstance(each, torch.Tensor) and each.ndim)
    return coded_bytes(param) if any(map(has_8bit_moments, optimizers)) else 8 * local_part(param).numel()
