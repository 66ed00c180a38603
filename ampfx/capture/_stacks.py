"""Has the blocks of a deep stack share their graphs, so that each is not traced again.

The module that calls the blocks, their owner, then runs in the scope, and each module that it calls is captured on its
own. Dynamo's guards decide which blocks a graph fits.

That cuts the model's graph, so a probe comes first: a capture in which only two blocks of each kind are traced, and
the others hand their input on. `_cuts` judges its graph, which never runs.
"""

from __future__ import annotations

import collections
import dataclasses
import weakref
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

import torch

from ampfx._dtypes import HALF
from ampfx._sources import Source, running_line
from ampfx._torch.autograd import in_function_forward, top_saved_tensor_hooks
from ampfx._torch.dynamo import traced_calls, traced_methods, traced_pass
from ampfx._torch.modules import own_modules
from ampfx.rules._catalog import Kind, Op
from ampfx.rules._operands import Args, Kwargs, tensors_in

FEWEST_BLOCKS = 8
_MOST_KINDS = 3
_FEWEST_WEIGHTS = 4  # A smaller block is traced quickly, and entering its graph would cost more than running it.
_TRACED = 2
SHARED = "it calls a stack of blocks, which share their graphs"

ORDINARY, OWNER, SAMPLE, LEFT_OUT = range(4)
"""The roles of a module's call in a capture."""
Form = tuple[bool, ...] | None
"""What a block returns: one tensor, or a tuple of tensors and Nones."""


NEW_BRANCH = "the code around a stack of blocks took a new branch, which the next call captures"


class Traced(NamedTuple):
    """The branches that a probe took: its ops' lines, and the ids of the modules that it called."""

    lines: frozenset[Source]
    modules: frozenset[int]


@dataclasses.dataclass
class Cut:
    """The decision that an owner's blocks share their graphs. It ends when the owner takes another branch."""

    traced: Traced
    holds: bool = True

    def ends_at_module(self, module: torch.nn.Module) -> bool:
        return id(module) not in self.traced.modules and any(True for _ in module.parameters()) and self._end()

    def ends_at_op(self, op: Op, args: Args, kwargs: Kwargs) -> bool:
        """Only a matmul, or what reads a half result, can be fragile."""
        is_half = op.kind is Kind.ALLOW or any(each.dtype in HALF for each in tensors_in(args, kwargs))
        return is_half and op.kind is not Kind.CAST and running_line() not in self.traced.lines and self._end()

    def _end(self) -> bool:
        """Not in a checkpoint, whose recomputation must run as its forward did."""
        can_end = top_saved_tensor_hooks(False) is None and not in_function_forward()
        self.holds &= not can_end
        return can_end


class Stacks:
    """One model's decisions, for each owner and each signature of the outermost call.

    A `frame` is where an owner leaves its graph if it has had a graph break before the blocks, and is None otherwise.
    """

    def __init__(self) -> None:
        self._cuts: weakref.WeakKeyDictionary[torch.nn.Module, dict[Any, Cut | None]] = weakref.WeakKeyDictionary()
        self._cache_methods: dict[Any, frozenset[CodeType]] = {}
        self.sharers: weakref.WeakKeyDictionary[torch.nn.Module, int] = weakref.WeakKeyDictionary()
        """For each module in such a block, how many others may each need a graph of the same code."""

    def _decisions(self, owner: torch.nn.Module, signature: Any, frame: CodeType | None) -> list[Cut | None]:
        cuts = self._cuts.get(owner)
        return [cuts[key, frame] for key in _covering(signature) if (key, frame) in cuts] if cuts else []

    def cut_of(self, owner: torch.nn.Module, signature: Any, frame: CodeType | None = None) -> Cut | None:
        cut = next(iter(self._decisions(owner, signature, frame)), None)
        return cut if cut is not None and cut.holds else None

    def is_decided(self, owner: torch.nn.Module, signature: Any, frame: CodeType | None) -> bool:
        return bool(self._decisions(owner, signature, frame))

    def cache_methods(self, signature: Any) -> frozenset[CodeType]:
        """They run in the scope. In a graph, a key-value cache would tie each block to its place in the stack."""
        return frozenset().union(*[self._cache_methods.get(key, ()) for key in _covering(signature)])

    def decide(self, stack: Stack, signature: Any, traced: Traced | None) -> None:
        """Without `traced`, the blocks stay in one graph."""
        cut = traced and Cut(traced._replace(modules=traced.modules.union(map(id, stack.blocks))))
        self._cuts.setdefault(stack.owner, {})[signature, stack.frame] = cut
        if cut:
            self._cache_methods[signature] = self._cache_methods.get(signature, frozenset()) | stack.cache_methods
            self.sharers.update({module: len(stack.blocks) for block in stack.blocks for module in block.modules()})

    def forget(self, stack: Stack, signature: Any) -> None:
        del self._cuts[stack.owner][signature, stack.frame]


def signature_of(module: torch.nn.Module, method: str, args: Args, kwargs: Kwargs) -> tuple[Any, ...]:
    """What most often sends a call down other branches."""
    given = [name for name, value in (*enumerate(args), *kwargs.items()) if value is not None and value is not False]
    return type(module), method, frozenset(given), module.training


def _covering(signature: Any) -> tuple[Any, ...]:
    """Evaluation runs a part of what training does."""
    return (signature,) if signature is None else (signature, (*signature[:-1], True))


class Stack:
    """What a probe has found of one owner's blocks."""

    def __init__(self, owner: torch.nn.Module, frame: CodeType | None) -> None:
        self.owner, self.frame = owner, frame
        self.blocks: dict[torch.nn.Module, None] = {}
        self.form: Form | bool = False
        """False while no block has returned, or if one returned something else."""
        self.cache_types: set[type] = set()
        self.cache_methods: set[CodeType] = set()
        self.cache_lines: set[Source] = set()
        self.left_out_in: Any = None
        """The pass of Dynamo's in which a block was last left out. It starts again after a graph break."""


class Probe:
    """The part that stacks have in one capture. It becomes a probe when it leaves a block out."""

    def __init__(self, stacks: Stacks, module: torch.nn.Module, signature: Any, frame: CodeType | None) -> None:
        self._decisions, self._module, self._signature, self._frame = stacks, module, signature, frame
        self._ranks = dict(_blocks_below(module))
        self._cache_methods = stacks.cache_methods(signature)
        self._stacks: dict[torch.nn.Module, Stack] = {}
        self._current: Stack | None = None

    def role_of_call(self) -> int:
        """For the forward that Dynamo is about to trace."""
        calls = traced_calls()
        if not calls:
            return ORDINARY
        module, owner = calls[-1], [self._module, *calls][-2]
        if self._decisions.cut_of(module, self._signature):
            return OWNER
        frame = self._frame if owner is self._module else None
        if module not in self._ranks or self._decisions.is_decided(owner, self._signature, frame):
            return ORDINARY
        stack = self._current = self._stacks.setdefault(owner, Stack(owner, frame))
        stack.blocks[module] = None
        if self._ranks[module] < _TRACED or stack.form is False:
            return SAMPLE
        stack.left_out_in = traced_pass()
        return LEFT_OUT

    @property
    def stack(self) -> Stack:
        """That of the block which Dynamo has last entered."""
        assert self._current is not None
        return self._current

    def is_in_cache(self, line: Any) -> bool:
        """Whether the graph must end before the op that is being traced. `line()` gives its place in the source."""
        types = self._current.cache_types if self._current else ()
        for code, kind in traced_methods() if types or self._cache_methods else ():
            if code in self._cache_methods:
                return True
            if kind in types:
                self.stack.cache_methods.add(code)
                self.stack.cache_lines.add(line())
                break
        return False

    def probed(self, *, in_this_pass: bool = False) -> list[Stack]:
        """The stacks of which blocks have been left out."""
        stacks = [stack for stack in self._stacks.values() if stack.left_out_in is not None]
        return [stack for stack in stacks if not in_this_pass or stack.left_out_in is traced_pass()]

    def forget(self) -> None:
        self._stacks.clear()
        self._current, self._cache_methods = None, self._decisions.cache_methods(self._signature)


class ProbedError(Exception):
    """Raised in place of a probe's graph. It holds the stacks whose blocks can share graphs."""

    def __init__(self, can_share: list[Stack], traced: Traced) -> None:
        self.can_share, self.traced = can_share, traced


def ids_of_blocks(root: torch.nn.Module) -> set[int]:
    return {id(block) for block, _ in _blocks_below(root)}


def _blocks_below(root: torch.nn.Module) -> Iterator[tuple[torch.nn.Module, int]]:
    """Each block of a deep stack, with the number of those of its kind before it."""
    for container in root.modules():
        if len(own_modules(container)) < FEWEST_BLOCKS:
            continue
        by_class = collections.defaultdict(list)
        for child in container.children():
            by_class[type(child)].append(child)
        for blocks in by_class.values():
            kinds = list(map(_kind_of, blocks)) if len(blocks) >= FEWEST_BLOCKS and _is_worth_a_graph(blocks[0]) else []
            if 0 < len(set(kinds)) <= _MOST_KINDS:
                yield from ((block, kinds[:at].count(kinds[at])) for at, block in enumerate(blocks))


def _is_worth_a_graph(block: torch.nn.Module) -> bool:
    """Convolutions are left in one graph, through which they keep their layout."""
    weights = [param for param in block.parameters() if not torch.nn.parameter.is_lazy(param)]
    return len(weights) >= _FEWEST_WEIGHTS and all(weight.ndim < 4 for weight in weights)


def _kind_of(block: torch.nn.Module) -> tuple[Any, ...]:
    """Floats count, such as a rate of stochastic depth: Dynamo would make one that differs an input of the graph."""
    return tuple(
        (
            type(module),
            tuple(getattr(param, "data", param).shape for param in module.parameters(recurse=False)),
            tuple(value for value in vars(module).values() if type(value) is float),
        )
        for module in block.modules()
    )
