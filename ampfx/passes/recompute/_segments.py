"""Chooses the stretches of a graph to recompute. Those that free the most bytes for their work go first."""

from __future__ import annotations

import collections
import dataclasses

from ampfx.passes.recompute._profile import Memory, NodeProfile, saved_bytes

_LONGEST = 400  # Nodes, which bounds the search.
_PRICES = [100 * 1.6**power for power in range(20)]  # Of a byte, in flops.


@dataclasses.dataclass
class Segment:
    """Nodes from `first` to `last`. One that has a cost is a checkpoint, and any other a single node as it was."""

    first: int
    last: int
    held: set[Memory]
    """What it keeps until backward."""
    cost: float = 0.0


class _Search:
    """A division of a graph into segments, which are merged step by step."""

    def __init__(self, profiles: list[NodeProfile], blocks: list[int | None]) -> None:
        self._profiles, self._blocks = profiles, blocks
        self._places = {each.node: at for at, each in enumerate(profiles)}
        self.segments = [Segment(at, at, each.saved) for at, each in enumerate(profiles)]
        self._holders = collections.Counter(memory for each in profiles for memory in each.saved)
        self.kept = saved_bytes(profiles)

    def merge_best(self, end: int, price: float, most_bytes: float) -> int:
        """Merge a segment with the run before it that pays best, if one pays. Gives the place of the next."""
        last = self._profiles[self.segments[end].last]
        if not last.saved:
            return end + 1
        released: collections.Counter[Memory] = collections.Counter()
        inputs: set[int] = set()
        saved: set[Memory] = set()
        written: set[Memory] = set()
        cost, old_cost, matmuls, best, profit = 0.0, 0.0, 0, None, 0.0
        for start in range(end, -1, -1):
            segment = self.segments[start]
            nodes = self._profiles[segment.first : segment.last + 1]
            if not nodes[0].can_rerun or self.segments[end].last - segment.first > _LONGEST:
                break
            if self._blocks[segment.first] != self._blocks[self.segments[end].last]:
                break
            for each in reversed(nodes):
                inputs.discard(self._places[each.node])
                inputs.update(map(self._places.__getitem__, each.node.all_input_nodes))
                saved |= each.saved
                written |= each.written
                if not (each is last and each.saves_before_work):
                    cost, matmuls = cost + each.cost, matmuls + each.is_matmul
            released.update(segment.held)
            old_cost += segment.cost
            if matmuls and sum(memory.size for memory in saved) > most_bytes:
                break
            if not nodes[0].cost or cost - old_cost > price * self.kept:
                continue
            held = {memory for at in inputs for memory in self._profiles[at].results}
            if not all(_stays(each, segment.first) or (each.is_state and each in written) for each in held):
                continue
            gain = sum(
                each.size for each, count in released.items() if count == self._holders[each] and each not in held
            )
            gain -= sum(each.size for each in held if not self._holders[each])
            if gain > 0 and gain * price - (cost - old_cost) > profit:
                profit = gain * price - (cost - old_cost)
                best = start, gain, Segment(segment.first, self.segments[end].last, held, max(cost, 1.0))
        if best is None:
            return end + 1
        start, gain, merged = best
        for segment in self.segments[start : end + 1]:
            self._holders.subtract(segment.held)
        self._holders.update(merged.held)
        self.segments[start : end + 1] = [merged]
        self.kept -= gain
        return start + 1


def _stays(memory: Memory, first: int) -> bool:
    """Whether backward can have it as the node at this place had it."""
    return memory.last_write < first and (memory.can_be_copied or not memory.may_change)


def choose_segments(profiles: list[NodeProfile], share: float, blocks: list[int | None]) -> tuple[list[Segment], int]:
    """The checkpoints, and the bytes that the graph then keeps."""
    search = _Search(profiles, blocks)
    target, most_bytes = share * search.kept, search.kept / 8
    while True:
        for price in _PRICES:
            at = 0
            while at < len(search.segments) and search.kept > target:
                at = search.merge_best(at, price, most_bytes)
        # Backward holds all of one segment at once. Once that is more than what is kept, longer ones gain nothing.
        if search.kept <= target or search.kept <= most_bytes:
            return [each for each in search.segments if each.cost], search.kept
        most_bytes *= 2
