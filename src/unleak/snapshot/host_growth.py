"""Explains growth in the rows of the host's account that no object holds: free blocks, mappings and segments."""

import ctypes
from collections.abc import Iterator, Sequence

from unleak.edits import Action, Edit
from unleak.findings import Advice
from unleak.heap.shape import HOST
from unleak.heap.walk import Heap
from unleak.host_memory import LEAST_MAPPED
from unleak.protocol import Growth
from unleak.snapshot.spelling import Case, listed
from unleak.thresholds import diagnosis as thresholds

_WORD, _HEADER, _FLAGS, _PREVIOUS_IN_USE = 8, 16, 7, 1  # of a block in glibc's heap
_LARGEST_SMALL_OBJECT = 512  # Python takes larger ones from malloc
_MOST_ITEMS, _MOST_NEIGHBOURS = 2_000, 200
_SETTING = (
    f"`MALLOC_MMAP_THRESHOLD_={LEAST_MAPPED}` in the environment needs no edit: it takes large blocks out of the heap, "
    "at the cost of some speed."
)
_MALLOPT = Edit(Action.BEFORE, f"ctypes.CDLL(None).mallopt(-3, {LEAST_MAPPED})  # M_MMAP_THRESHOLD")
_HOLES = "malloc can neither reuse the free pieces between them nor give those back, so resident memory keeps rising."

UNPINNED = Advice(
    f"Free memory piles up in malloc's heap, between long-lived blocks that no Python variable holds. {_HOLES}",
    "If the shapes of your inputs keep changing, pad them to a few fixed shapes, since libraries keep a small record "
    f"for each. {_SETTING}",
)


def fragmentation(case: Case, others: Sequence[str]) -> Advice:
    """`case` is about the holder whose items pin the most, and `others` names those that do so too."""
    also = f", as do those of {listed([f'`{name}`' for name in others])}" if others else ""
    number = f"{case.verb.capitalize()} {case.spelled(case.wording.number, 'a plain number')}, or fill"
    return Advice(
        f"{case.keeps} small, long-lived blocks among large, short-lived ones. The items of `{case.holder}` fragment "
        f"the heap{also}: {_HOLES}",
        f"{number if case.as_number else 'Fill'} one array that is made before the loop. {_SETTING}",
        (*case.as_number, _MALLOPT),
    )


def outside(has_line: bool) -> Advice:
    what = "maps memory and never unmaps it" if has_line else "The program's private mappings keep growing"
    return Advice(
        f"{what}. It does not come from malloc, so it belongs to native code with an allocator of its own, to code "
        "that a compiler has generated, or to the stacks of threads.",
        f"Release what {'this call' if has_line else 'that code'} allocates, or allocate it once, before the loop.",
    )


def segments(has_line: bool) -> Advice:
    return Advice(
        f"{'leaves' if has_line else 'Each step leaves'} shared memory behind. The system charges it to the job until "
        "it is removed, although `top` does not show it for any process.",
        "Remove each segment once it has been read: `unlink()` a `SharedMemory` after `close()`, delete a file in "
        "/dev/shm, or close a memfd. Or reuse one segment.",
    )


def pinned_bytes(heap: Heap, holder: Growth, heaps: Sequence[range]) -> int:
    """The size of the large free blocks that lie behind what `holder` has gained. 0 if they are too few to tell.

    Only for a forked copy, in which no other thread changes the heap.
    """
    sites = [heap.sites[key] for key, gain in holder.gains.items() if key in heap.sites and gain.objects > 0]
    items = [obj for site in sites for obj in site.objects]
    stride, seen = len(items) // _MOST_ITEMS + 1, set[int]()
    blocks = (block for obj in items[::stride] for block in _blocks_of(heap, obj))
    holes = [_hole_behind(block, span, seen) for block in blocks for span in heaps if block in span]
    return sum(holes) * stride if sum(map(bool, holes)) >= thresholds.LEAST_PINNED_HOLES else 0


def _blocks_of(heap: Heap, obj: object) -> Iterator[int]:
    shape = heap.shape(obj)
    if (buffer := shape.buffer(obj)) and buffer.device == HOST and buffer.address > 0:
        yield buffer.address - _HEADER
    if type(obj) in (str, bytes) and shape.size(obj) > _LARGEST_SMALL_OBJECT:
        yield id(obj) - _HEADER


def _hole_behind(block: int, span: range, seen: set[int]) -> int:
    """Each block starts with its size, and says whether the one before it is free. No read leaves `span`."""
    size = 0
    for _ in range(_MOST_NEIGHBOURS):
        if block in seen or block + _HEADER > span.stop:
            break
        seen.add(block)
        word = ctypes.c_size_t.from_address(block + _WORD).value
        if size >= LEAST_MAPPED and not word & _PREVIOUS_IN_USE:
            return size
        size = word & ~_FLAGS
        block += size
    return 0
