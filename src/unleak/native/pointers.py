"""Searches a copy for what points to a block. There are no types, so any aligned word may be a pointer.

Some such words are stale. So the search takes the cheapest path to each block, and a word that points to an unlikely
place in a block costs more. One stale word then captures only the blocks close to it, and not all that it reaches.
"""

import functools
import heapq
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator

from unleak.native import roots
from unleak.native.blocks import LiveBlocks
from unleak.native.copies import MemoryCopy
from unleak.native.roots import NativeRoot, Storage
from unleak.session.tracing import WORD
from unleak.thresholds import native as thresholds

_HEADER_BYTES = 32  # reference counts, an array's length, or the links of Python's collector
_HASH_GROUP = 16  # control bytes that follow the one for each bucket, at the end of Rust's hash table


class PointerSearch:
    def __init__(self, copy: MemoryCopy, blocks: LiveBlocks, targets: Collection[int]) -> None:
        self._copy, self._blocks = copy, blocks
        self._low, self._high = blocks.starts[0], blocks.extent(-1)[1] + 1
        self.holders: dict[int, int | NativeRoot] = {}  # of each block that was reached
        self.unlikely_offsets: dict[int, int] = {}  # where its holder points into a block, if not to a likely place
        self.costs = [math.inf] * len(blocks.starts)
        self._search(set(targets))

    def _search(self, targets: set[int]) -> None:
        queue: list[tuple[float, int, int]] = []
        order = itertools.count()

        def offer(holder: int | NativeRoot, so_far: float, word: int, block: int) -> None:
            if so_far + (step := self._cost(word, block)) < self.costs[block]:
                self.costs[block], self.holders[block] = so_far + step, holder
                heapq.heappush(queue, (so_far + step, next(order), block))
                if step == thresholds.DOUBTFUL_COST:
                    self.unlikely_offsets[block] = word - self._blocks.starts[block]
                else:
                    self.unlikely_offsets.pop(block, None)

        for area in roots.areas(self._copy, self._blocks):
            base = thresholds.STACK_COST if area.storage is Storage.STACK else 0
            base += thresholds.DOUBTFUL_COST if area.is_doubtful else 0
            # Backwards, so that of two frames with the same pointer the outer one is its holder.
            for index in reversed([i for i, word in enumerate(area.words) if self._low <= word < self._high]):
                if (block := self._blocks.at(area.words[index])) is not None:
                    offer(NativeRoot(area, index), base, area.words[index], block)
        while queue and targets:
            cost, _, holder = heapq.heappop(queue)
            if cost == self.costs[holder]:
                targets.discard(holder)
                for word, block in self._pointers(holder):
                    offer(holder, cost, word, block)

    def _pointers(self, holder: int) -> Iterator[tuple[int, int]]:
        low, high, at = self._low, self._high, self._blocks.at
        for word in [word for word in self._copy.words(*self._blocks.extent(holder)) if low <= word < high]:
            if (block := at(word)) is not None:
                yield word, block

    def _cost(self, word: int, block: int) -> int:
        offset = word - self._blocks.starts[block]
        if not offset:
            return 1
        buckets = self._blocks.sizes[block] - offset - _HASH_GROUP
        is_table = buckets > 0 and buckets.bit_count() == 1 and offset % buckets == 0
        return 2 if is_table or (offset <= _HEADER_BYTES and offset % WORD == 0) else thresholds.DOUBTFUL_COST

    def places(self, holder: int, block: int) -> list[int]:
        """The addresses of the holder's words that point into the block."""
        (start, end), (low, high) = self._blocks.extent(holder), self._blocks.extent(block)
        return [start + WORD * i for i, word in enumerate(self._copy.words(start, end)) if low <= word <= high]

    @functools.cached_property
    def _referrers(self) -> dict[int, list[int]]:
        """Among the blocks that no root reaches. A pointer into the block itself is that of a short string or so."""
        referrers = defaultdict(list)
        for holder in (block for block, cost in enumerate(self.costs) if cost == math.inf):
            for word, block in self._pointers(holder):
                cost = self._cost(word, block)
                if self.costs[block] == math.inf and cost < (2 if block == holder else thresholds.DOUBTFUL_COST):
                    referrers[block].append(holder)
        return dict(referrers)

    def _above(self, block: int) -> Iterator[tuple[int, int]]:
        """The nearest blocks that lead to an unreached one, each with the block that it points to on the way."""
        seen: set[int] = set()
        queue = deque([block])
        while queue and len(seen) < thresholds.MOST_BLOCKS:
            below = queue.popleft()
            for holder in self._referrers.get(below, ())[: thresholds.MOST_BLOCKS]:
                if holder not in seen:
                    seen.add(holder)
                    queue.append(holder)
                    yield holder, below

    def cycle_above(self, block: int, preferred: Callable[[int], bool]) -> list[int]:
        """The members of a short cycle that holds an unreached block, each pointing to the next. Or none."""
        candidates = list(dict.fromkeys([block, *(holder for holder, _ in self._above(block))]))
        candidates.sort(key=lambda candidate: not preferred(candidate))
        for member in candidates[: thresholds.MOST_CYCLE_SEARCHES]:
            onward = _until(self._above(member), member)
            # A plain block that points to itself is the head of an empty list.
            if member in onward and (onward[member] != member or preferred(member)):
                cycle = [member]
                while onward[cycle[-1]] != member:
                    cycle.append(onward[cycle[-1]])
                return cycle
        return []

    def lost_path(self, block: int) -> list[int]:
        """From a block to which nothing points, or the furthest that was looked at, down to an unreached one."""
        onward = {holder: below for holder, below in self._above(block) if holder != block}
        path = [next(reversed(onward), block)]
        while path[-1] != block:
            path.append(onward[path[-1]])
        return path


def _until(pairs: Iterable[tuple[int, int]], last: int) -> dict[int, int]:
    found = {}
    for key, value in pairs:
        found[key] = value
        if key == last:
            break
    return found
