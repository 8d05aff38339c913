"""Finds what holds the blocks of each leak: the path from a root, or the cycle, that most of them share."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from unleak.native.blocks import LiveBlocks
from unleak.native.copies import MemoryCopy
from unleak.native.events import BlamedStack, Fate
from unleak.native.pointers import PointerSearch
from unleak.native.roots import NativeRoot
from unleak.thresholds import native as thresholds


class GrowingStacks(NamedTuple):
    """The call stacks that allocate at one finding's blamed line."""

    stacks: frozenset[int]
    allocations: float  # the blocks that they gained: 0 for a table or a buffer that is enlarged


@dataclass(frozen=True)
class Holding:
    fate: Fate
    path: list[int]  # the blocks from the root to one that grows, or those around the cycle
    root: NativeRoot | None
    count: int  # of the growing blocks that share it
    bytes: int
    is_estimated: bool
    share: float  # of the growing blocks, those with the same root, or else the same fate
    is_doubtful: bool  # it rests on a word that may be stale


def sample(blocks: LiveBlocks, growing: GrowingStacks) -> tuple[list[int], int]:
    """A sample of the leaked blocks, and how many there are in all."""
    own = [block for block in blocks.growing if blocks.stacks[block] in growing.stacks]
    if not growing.allocations:
        largest = sorted(own, key=blocks.sizes.__getitem__)[-1:]
        return largest, len(largest)
    # Those that were freed later are working memory, and the oldest may be from before the growth.
    own = ([block for block in own if block in blocks.lasting] or own)[-math.ceil(growing.allocations) :]
    return own[:: math.ceil(len(own) / thresholds.MOST_BLOCKS) or 1], len(own)


class HoldingFinder:
    def __init__(
        self, copy: MemoryCopy, blocks: LiveBlocks, targets: Sequence[int], blamed: Callable[[int], BlamedStack]
    ) -> None:
        self.search = PointerSearch(copy, blocks, targets)
        self._copy, self._blocks = copy, blocks
        self._blamed = functools.cache(blamed)
        self._routes: dict[int, tuple[NativeRoot, tuple[Hashable, ...]]] = {}

    def made(self, block: int) -> BlamedStack:
        return self._blamed(self._blocks.stacks[block])

    def site(self, block: int) -> Hashable:
        made = self.made(block)
        return None if made.is_python_code else made.calls[0]

    def holding(self, sampled: list[int], total: int) -> Holding | None:
        """How most of the sampled blocks are held. None if no root leads to them but the copy is incomplete."""
        by_root: dict[Hashable, list[int]] = defaultdict(list)
        for block in sampled:
            by_root[self._root_key(block) if block in self.search.holders else None].append(block)
        key, sharing = max(by_root.items(), key=lambda item: len(item[1]))
        if key is None and not self._copy.is_whole:
            return None
        fate, path, agreeing = self._unreached(sharing) if key is None else (Fate.HELD, self._path(sharing), 1.0)
        share, root = agreeing * len(sharing) / len(sampled), self._route(path[0])[0] if key else None
        count = round(share * total)
        nbytes = count * sum(self._blocks.sizes[block] for block in sharing) // len(sharing)
        # Python's garbage collector links all its objects, so a path from one to another means nothing.
        objects = [place for place, block in enumerate(path[:-1]) if root and self.made(block).is_python_object]
        if objects:
            fate, root, path = Fate.HELD_BY_PYTHON, None, path[objects[-1] + 1 :]
        is_doubtful = bool(root and root.area.is_doubtful) or self._has_unlikely_word(path, sharing)
        return Holding(fate, path, root, count, nbytes, len(sampled) < total, share, is_doubtful)

    def _root_key(self, block: int) -> Hashable:
        """Groups blocks by their root. One variable, all threads' stacks, and all Python objects each count as one."""
        root, sites = self._route(block)
        return Fate.HELD_BY_PYTHON if None in sites else (root.area.storage, root.area.module, root.symbol()[0])

    def _has_unlikely_word(self, path: list[int], sharing: list[int]) -> bool:
        """Whether the path points into the middle of a block, unless most blocks have that, as in an intrusive list."""
        offsets = self.search.unlikely_offsets
        counts = Counter(offsets[block] for block in sharing if block in offsets)
        usual = {offset for offset, count in counts.items() if count >= max(thresholds.FEWEST_ITEMS, len(sharing) / 2)}
        return any(offsets[block] not in usual for block in path if block in offsets)

    def _route(self, block: int) -> tuple[NativeRoot, tuple[Hashable, ...]]:
        """The block's root, and the calls that allocated the blocks between. The nodes of a list or tree count once."""
        unknown: list[int] = []
        holder: int | NativeRoot = block
        while isinstance(holder, int) and holder not in self._routes:
            unknown.append(holder)
            holder = self.search.holders[holder]
        root, sites = self._routes[holder] if isinstance(holder, int) else (holder, ())
        for below in reversed(unknown):
            site = self.site(below)
            sites = sites[: sites.index(site) + 1] if site in sites else (*sites, site)
            self._routes[below] = root, sites
        return self._routes[block]

    def _path(self, sharing: list[int]) -> list[int]:
        """The shortest path among those that take the most common route."""

        def way(block: int) -> Hashable:
            root, sites = self._route(block)
            return root.area.thread, root.address, sites

        [(usual, _)] = Counter(map(way, sharing)).most_common(1)
        path = [min((block for block in sharing if way(block) == usual), key=self.search.costs.__getitem__)]
        while isinstance(holder := self.search.holders[path[-1]], int):
            path.append(holder)
        return path[::-1]

    def _unreached(self, sharing: list[int]) -> tuple[Fate, list[int], float]:
        """For blocks that no root leads to: whether most are in a cycle or lost, a typical path, and their share."""
        found: dict[Fate, list[list[int]]] = defaultdict(list)
        examined = sharing[:: math.ceil(len(sharing) / thresholds.MOST_CYCLE_SEARCHES)]
        for block in examined:
            cycle = self.search.cycle_above(block, lambda member: self.made(member).is_counted)
            found[Fate.CYCLE if cycle else Fate.LOST].append(cycle or self.search.lost_path(block))
        fate, paths = max(found.items(), key=lambda item: len(item[1]))
        [(usual, _)] = Counter(frozenset(map(self.site, path)) for path in paths).most_common(1)
        path = min((path for path in paths if frozenset(map(self.site, path)) == usual), key=len)
        return fate, path, len(paths) / len(examined)
