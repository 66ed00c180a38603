"""Finds out whether an attention mask hides nothing, or only later keys, and remembers the answer.

A GPU's fastest attention kernel takes no mask, and skips half of its work if it is told `is_causal`. Reading a mask
waits for the device, so that is done once for each set of inputs from which the mask is built.
"""

from __future__ import annotations

import dataclasses
import enum
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ampfx._torch.modes import no_dispatch_modes
from ampfx._torch.tensors import is_module_state, is_plain, is_unwritten, version_of, watch_for_writes
from ampfx.kernels.runtime._cuda_graphs import is_for_replays

HIDES = -1e4
"""After softmax, a score with this added to it has no weight at all."""
SWALLOWS_SCORES = -(2.0**28)
"""A score that this is added to is rounded away: from here on, fp32 numbers are 32 apart."""
_MOST_REMEMBERED = 1024
_NUMBERS = itertools.count()
_call_number = 0


class Pattern(enum.Enum):
    """A mask that needs no tensor."""

    FULL = "full"
    CAUSAL = "causal"


Mask = torch.Tensor | Pattern | None


@dataclasses.dataclass
class _Memory:
    """What is known of one storage."""

    number: int
    writes: int = 0
    is_from_graph: bool = False


_MEMORIES: Any = WeakIdKeyDictionary()
BUILDERS: list[MaskBuilder] = []
"""A graph names one by its place here."""


def without_pattern(mask: Any, is_causal: bool) -> tuple[Any, bool]:
    """A mask that may be a `Pattern`, as torch's `attn_mask` and `is_causal`."""
    return (None, mask is Pattern.CAUSAL) if isinstance(mask, Pattern) else (mask, is_causal)


def start_call() -> None:
    """A model is being called. Its inputs may have been written to since the last call, through `.data` even."""
    global _call_number
    _call_number = next(_NUMBERS)


def pattern_of(mask: torch.Tensor) -> Pattern | None:
    """For a boolean or an additive mask of queries by keys. This waits for the device."""
    return pattern_from(*pattern_flags(mask).tolist())


def pattern_flags(mask: torch.Tensor) -> torch.Tensor:
    """Whether a mask is full, and whether it is causal."""
    sees, hides = (mask, ~mask) if mask.dtype is torch.bool else (mask == 0, mask <= HIDES)
    earlier = torch.ones(mask.shape[-2:], dtype=torch.bool, device=mask.device).tril_()
    return torch.stack([sees.all(), torch.where(earlier, sees, hides).all()])


def pattern_from(is_full: Any, is_causal: Any) -> Pattern | None:
    return Pattern.FULL if is_full else Pattern.CAUSAL if is_causal else None


def _is_readable(mask: torch.Tensor) -> bool:
    return is_plain(mask) and not mask.requires_grad and not is_for_replays()


class MaskBuilder:
    """The part of a graph that builds a mask. Called with its inputs, it gives the mask's pattern, or else the mask."""

    def __init__(self, build: Callable[..., torch.Tensor], reads: Sequence[bool]) -> None:
        self.build = build
        self.number = len(BUILDERS)
        BUILDERS.append(self)
        self.reads = reads
        """For each input, whether its numbers matter, and not only its shape."""
        self._known: dict[tuple[Any, ...], tuple[Pattern | None, list[int]]] = {}

    def __call__(self, *inputs: Any) -> Mask:
        read = self._read_in(inputs)
        if not all(map(is_plain, read)) or (read and is_for_replays()):  # A replay sees what is written to them later.
            return self.build(*inputs)
        key, writes = tuple(map(_identity, inputs, self.reads)), list(map(_count_writes, read))
        known = self._known.get(key)
        if known is not None and known[0] is not None and known[1] == writes:
            return known[0]
        # A selective checkpoint must see the same ops in its recomputation, which finds the answer remembered.
        with no_dispatch_modes():
            mask = self.build(*inputs)
            if (known is not None and known[0] is None) or not _is_readable(mask):
                return mask  # The mask itself is right whatever has been written since.
            pattern = pattern_of(mask)
            self.remember(inputs, pattern, writes)
        return pattern or mask

    def _read_in(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        return [each for each, reads in zip(inputs, self.reads, strict=True) if reads and torch.is_tensor(each)]

    def remember(self, inputs: Sequence[Any], pattern: Pattern | None, writes: list[int] | None = None) -> None:
        """Keep what reading the mask of these inputs has just found."""
        read = self._read_in(inputs)
        for tensor in filter(is_module_state, read):
            watch_for_writes(tensor)
        writes = list(map(_count_writes, read)) if writes is None else writes
        if len(self._known) >= _MOST_REMEMBERED:
            self._known.clear()
        self._known[tuple(map(_identity, inputs, self.reads))] = pattern, writes


read_mask = MaskBuilder(lambda mask: mask, (True,))
"""For a mask that has been built already."""


def note_from_graph(mask: torch.Tensor) -> None:
    """A graph is returning this mask, which its author might have left out had the code not been traced."""
    _memory_of(mask).is_from_graph = True


def is_from_graph(mask: torch.Tensor) -> bool:
    return is_plain(mask) and _memory_of(mask).is_from_graph


def _memory_of(tensor: torch.Tensor) -> _Memory:
    return _MEMORIES.setdefault(tensor.untyped_storage(), _Memory(next(_NUMBERS)))  # type: ignore[no-any-return]


def _identity(value: Any, is_read: bool) -> Any:
    if not isinstance(value, torch.Tensor):
        return repr(value)
    kind = value.shape, value.dtype, value.device
    if not is_read:
        return kind
    return kind, _memory_of(value).number, value.storage_offset(), value.stride(), version_of(value)


def _count_writes(tensor: torch.Tensor) -> int:
    """A number that changes with the writes that a tensor's version misses."""
    if not is_module_state(tensor):
        return next(_NUMBERS) if tensor.is_inference() else _call_number
    memory = _memory_of(tensor)
    memory.writes += not is_unwritten(tensor)
    return memory.writes
