"""Finds how much of the free memory in glibc's heap lies next to the blocks of one holder's items."""

import contextlib
import os
import struct
from collections.abc import Iterator, Sequence

from unleak.heap.walk import Heap
from unleak.host_memory import LEAST_MAPPED
from unleak.protocol import Growth
from unleak.thresholds.diagnosis import LEAST_PINNED_HOLES

_WORD = struct.calcsize("N")
_ALIGNMENT, _FLAGS, _PREVIOUS_IN_USE = 16, 7, 1
_MOST_ITEMS, _MOST_WORDS, _MOST_NEIGHBOURS = 4_000, 16, 100


def pinned_bytes(heap: Heap, holder: Growth, heaps: Sequence[range]) -> int:
    """The size of the large free blocks behind what `holder` has gained. 0 if they are too few to tell."""
    sites = [heap.sites[key] for key, gain in holder.gains.items() if key in heap.sites and gain.objects > 0]
    items = [obj for site in sites for obj in site.objects]
    stride = len(items) // _MOST_ITEMS + 1
    with contextlib.suppress(OSError), open("/proc/self/mem", "rb", buffering=0) as memory:  # a heap may have shrunk
        reader = _BlockReader(memory.fileno(), heaps)
        holes = [size for obj in items[::stride] for at in reader.blocks_of(obj) if (size := reader.hole_behind(at))]
        return sum(holes) * stride if len(holes) >= LEAST_PINNED_HOLES else 0
    return 0


class _BlockReader:
    """A block's address is what malloc returns. The word before has its size, and whether the last block is in use."""

    def __init__(self, memory: int, heaps: Sequence[range]) -> None:
        self._memory, self._heaps = memory, heaps
        self._seen: set[int] = set()

    def blocks_of(self, obj: object) -> Iterator[int]:
        """The object's own, and those that it points to: an array's data, and the C++ object behind a tensor."""
        words = self._words(id(obj), min(object.__sizeof__(obj) // _WORD, _MOST_WORDS))
        return filter(self._is_in_heap, (id(obj), *words[2:]))  # after its reference count and its class

    def hole_behind(self, block: int) -> int:
        """The first large free block that follows closely, unless it has been counted before."""
        size = 0
        for _ in range(_MOST_NEIGHBOURS):
            if block in self._seen or not (self._is_in_heap(block) and (header := self._words(block - _WORD, 1))):
                break
            self._seen.add(block)
            if size >= LEAST_MAPPED and not header[0] & _PREVIOUS_IN_USE:
                return size if self._words(block - 2 * _WORD, 1) == (size,) else 0  # a free block ends with its size
            size = header[0] & ~_FLAGS
            block += size
        return 0

    def _is_in_heap(self, address: int) -> bool:
        return not address % _ALIGNMENT and any(address in span for span in self._heaps)

    def _words(self, address: int, count: int) -> tuple[int, ...]:
        with contextlib.suppress(OSError, struct.error):
            return struct.unpack(f"{count}N", os.pread(self._memory, count * _WORD, address))
        return ()
