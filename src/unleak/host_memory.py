"""The account of the host's memory in one process. `device_memory.py` has that of a GPU.

    what the system charges: resident private and shared pages, and the shared segments that the process has made
      = held by the variables that the walk has found
      + in use, with no known holder                      ALLOCATED, and RESIDENT for what malloc does not count
      + free, but kept by malloc or by Python             FRAGMENTS
      + outside those allocators: private mappings        OUTSIDE
                                  segments, not mapped    SEGMENTS

Each row is judged by itself, so none can hide another. A buffer counts in full from the moment it is allocated, so
filling it makes no row grow. Pages of files are not charged, since the system can drop them.
"""

import bisect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from unleak.device_memory import Portion, row
from unleak.findings import HostAccount

ALLOCATED, RESIDENT = "allocated", "resident"
FRAGMENTS, OUTSIDE, SEGMENTS = (row("cpu", part) for part in (Portion.FRAGMENTS, Portion.OUTSIDE, Portion.SEGMENTS))
CHARGED = "cpu charged"  # the total, as it is read at the ends of steps

LEAST_MAPPED = 128 * 1024  # malloc maps fresh pages only for blocks of this size or more


class PageCounts(NamedTuple):
    """What the kernel counts for a process, in bytes. `top` shows the sum of the first three as RES."""

    private: int = 0
    shared: int = 0
    files: int = 0
    segments: int = 0

    @property
    def charged(self) -> int:
        return self.private + self.shared + self.segments


class SmallObjects(NamedTuple):
    """The bytes in Python's own allocator."""

    in_use: int
    in_arenas: int


class MallocHeaps(NamedTuple):
    """Where glibc keeps its blocks. The lists are sorted."""

    free: int
    spans: Sequence[range]
    absent: int  # of those, free or not: the bytes that are not resident
    mapped_blocks: Sequence[range]  # large ones, which are in no heap
    unwritten: int  # of those


class HostUse(NamedTuple):
    """One reading, made before the walk. None is for what could not be read."""

    pages: PageCounts
    allocated: int | None  # by malloc
    in_shared_mappings: int
    private_mappings: Sequence[range]  # sorted
    present: int  # of those. Unlike the kernel's count it has pages that were only read, as do the buffers within them
    heaps: MallocHeaps | None
    small_objects: SmallObjects | None


def split(
    use: HostUse, cached_pinned: int, walked: int, buffers: Iterable[range], absent: Callable[[range], int]
) -> tuple[dict[str, int], HostAccount]:
    """The size of every row, and the account for the report.

    The walk has found `walked` bytes, with `buffers` among them. `absent` gives the bytes that are not resident.
    The cache of pinned memory is in no row: it grows only until it has room for the batches that are under way.
    """
    pages, heaps, small = use.pages, use.heaps, use.small_objects or SmallObjects(0, 0)
    large = (span for span in buffers if len(span) >= LEAST_MAPPED and _is_in(span, use.private_mappings))
    unwritten = {span: absent(span) for span in large}
    beyond = use.in_shared_mappings - cached_pinned - walked
    rows = {} if use.allocated is None else {ALLOCATED: use.allocated + beyond}
    committed = use.present + sum(unwritten.values())
    if heaps and use.allocated is not None and use.small_objects:
        in_heaps, in_blocks = (
            sum(nbytes for span, nbytes in unwritten.items() if _is_in(span, regions))
            for regions in (heaps.spans, heaps.mapped_blocks)
        )
        in_allocators = use.allocated + heaps.free - heaps.absent - heaps.unwritten + small.in_arenas
        rows[RESIDENT] = rows[ALLOCATED] + small.in_use
        rows[FRAGMENTS] = max(heaps.free - max(heaps.absent - in_heaps, 0), 0) + small.in_arenas - small.in_use
        rows[OUTSIDE] = max(committed - in_heaps - in_blocks - in_allocators, 0)
    else:
        rows[RESIDENT] = committed + beyond
    rows[SEGMENTS] = pages.segments
    # Sizes of objects are estimates, so each figure gives way to those before it, and the sum is the kernel's.
    left = pages.private + pages.shared
    left -= (held := min(max(walked - sum(unwritten.values()), 0), left))
    left -= (free := min(rows.get(FRAGMENTS, 0) + cached_pinned, left))
    left -= (outside := min(rows.get(OUTSIDE, 0), left))
    account = HostAccount(pages.charged, held, left, free, outside, pages.segments, pages.files)
    return rows, account if OUTSIDE in rows else replace(account, free=None, outside=None)


def _is_in(span: range, regions: Sequence[range]) -> bool:
    index = bisect.bisect_right(regions, span.start, key=lambda region: region.start)
    return index > 0 and span.start in regions[index - 1]
